"""Fine-tune a real model, while another process takes the card and gives it back.

The model learns which topic of Python's help a paragraph is from. Without a GPU, run it as

    trimtab-emulate --memory 768MiB -- python examples/finetune.py --neighbour 30
"""

import argparse
import contextlib
import logging
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Self

import torch
import transformers

import trimtab as tt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("debugger", "formatstrings", "string-methods", "specialnames")
PARAGRAPHS_PER_TOPIC = 48
HELD_OUT = 48
TOKENS = 32
BATCH_ROWS = 8

#: An ordinary PyTorch program. On a line of input it takes what is free on every card, and it ends
#: when its time is up or its input is closed.
NEIGHBOUR = """
import select, sys, torch

if sys.stdin.readline():
    held = []
    for card in range(torch.cuda.device_count()):
        size = torch.cuda.mem_get_info(card)[0]
        while size >= 1 << 20:
            try:
                held.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{card}"))
            except torch.OutOfMemoryError:
                size //= 2
    print(sum(map(len, held)), flush=True)
    select.select([sys.stdin], [], [], float(sys.argv[1]))
"""

Batch = dict[str, torch.Tensor]


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # With no dropout, the losses do not depend on which device's generator is used.
        self.encoder = transformers.AutoModel.from_pretrained(
            MODEL, add_pooling_layer=False, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        self.encoder.embeddings.requires_grad_(False)  # Most words never occur in so little text.
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(TOPICS))

    def forward(self, batch: Batch) -> torch.Tensor:
        mask = batch["attention_mask"]
        vectors = self.encoder(batch["input_ids"], mask).last_hidden_state
        scores: torch.Tensor = self.head((vectors * mask[..., None]).sum(1) / mask.sum(1)[:, None])
        return scores


def learn(model: Classifier, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    loss = torch.nn.functional.cross_entropy(model(batch), batch["topic"])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()  # Last, so that there are no gradients to move between devices.
    return loss.item()


@tt.task(updates=("model", "optimizer"))
def step(model: Classifier, optimizer: torch.optim.Optimizer, batch: Batch) -> tuple[float, str]:
    return learn(model, optimizer, batch), tt.device()


@tt.task(split="batch", combine="mean")
@torch.no_grad()
def accuracy(model: Classifier, batch: Batch) -> torch.Tensor:
    scores: torch.Tensor = model(batch)
    return (scores.argmax(1) == batch["topic"]).float().mean()


def main() -> None:
    options = parse_arguments()
    logging.basicConfig(stream=sys.stdout, format="%(name)s: %(message)s")
    with contextlib.ExitStack() as stack:
        neighbour = stack.enter_context(Neighbour(options.neighbour)) if options.neighbour else None
        checkpoint = options.checkpoint or Path(
            stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint.pt"
        )
        training, held_out = load_text()
        classifier, adam = load_model()
        model, optimizer = tt.data(classifier), tt.data(adam)
        train, evaluate = step.options(on=options.on), accuracy.options(on=options.on)

        print(f"held-out accuracy {evaluate(model, held_out):.0%}")
        for number, batch in enumerate(batches(training, options.steps), 1):
            loss, device = train(model, optimizer, batch)
            print(f"step {number:3}  loss {loss:.5f}  on {device}", flush=True)
            if number == options.steps // 3:
                # `get` brings the state to the host, so for a moment the card is anyone's.
                torch.save([model.get().state_dict(), optimizer.get().state_dict()], checkpoint)
                torch.cuda.empty_cache()
                print("saved a checkpoint")
                if neighbour:
                    neighbour.move_in()
            if neighbour and number == 2 * options.steps // 3:
                neighbour.move_out()
        print(f"held-out accuracy {evaluate(model, held_out):.0%}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a model on a card that others use too.")
    parser.add_argument("--steps", type=int, default=36, help="at least 3; by default 36")
    parser.add_argument(
        "--on", choices=("any", "gpu", "cpu"), default="any", help="with gpu, steps wait for a card"
    )
    parser.add_argument("--checkpoint", type=Path, help="where to save, after a third of the steps")
    parser.add_argument(
        "--neighbour",
        type=float,
        default=0,
        metavar="SECONDS",
        help="another process takes all free GPU memory for the second third, or this long at most",
    )
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be at least 3")
    if not 0 <= options.neighbour <= 86_400:
        parser.error("--neighbour must be from 0 to 86400 seconds")
    if (options.neighbour or options.on == "gpu") and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; trimtab-emulate provides one")
    return options


def load_text() -> tuple[Batch, Batch]:
    """Paragraphs to train on, and others to test with."""
    shuffler, examples = random.Random(0), []
    for label, topic in enumerate(TOPICS):
        found = {" ".join(text.split()) for text in re.split(r"\n\s*\n", topics[topic])}
        prose = sorted(text for text in found if len(text) > 80 and text[0].isalpha())
        shuffler.shuffle(prose)
        examples += [(text, label) for text in prose[:PARAGRAPHS_PER_TOPIC]]
    shuffler.shuffle(examples)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [text for text, _ in examples]
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
    columns = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    columns["topic"] = torch.tensor([label for _, label in examples])
    return rows(columns, slice(HELD_OUT, None)), rows(columns, slice(HELD_OUT))


def load_model() -> tuple[Classifier, torch.optim.Optimizer]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    model = Classifier().train()
    groups = [
        {"params": model.encoder.encoder.parameters(), "lr": 5e-5},
        {"params": model.head.parameters(), "lr": 5e-3},
    ]
    return model, torch.optim.AdamW(groups)


def batches(columns: Batch, count: int) -> Iterator[Batch]:
    for start in range(0, count * BATCH_ROWS, BATCH_ROWS):
        yield rows(columns, torch.arange(start, start + BATCH_ROWS) % len(columns["topic"]))


def rows(columns: Batch, which: slice | torch.Tensor) -> Batch:
    return {name: column[which] for name, column in columns.items()}


class Neighbour:
    """Another process. It starts early, since importing torch takes longer than a checkpoint."""

    def __init__(self, seconds: float) -> None:
        command = [sys.executable, "-c", NEIGHBOUR, str(seconds)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.wait()

    def move_in(self) -> None:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        taken = int(self.process.stdout.readline())
        print(f"process {self.process.pid} took {taken >> 20} MiB of GPU memory")

    def move_out(self) -> None:
        self.process.communicate()
        print(f"process {self.process.pid} has ended")


if __name__ == "__main__":
    main()
