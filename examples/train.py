"""Fine-tune a real model with an ordinary training loop, and compare it with plain PyTorch.

The model learns which topic of Python's help a paragraph is from. `make demo` runs it.
"""

import itertools
import random
import re
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torchmetrics.classification import MulticlassAUROC

import trimtab as tt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("compound", "debugger", "formatstrings", "string-methods")
STEPS = 12
BATCH_ROWS = 8
TOKENS = 32
#: Devices round differently, and each step builds on the last.
TOLERANCE = 1e-3

Batch = dict[str, torch.Tensor]


class Step(NamedTuple):
    loss: float
    device: str
    auroc: float


def train(batches: list[Batch], *, with_trimtab: bool) -> Iterator[Step]:
    model = load_model()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=3e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=len(batches))
    metric = MulticlassAUROC(len(TOPICS))

    def step(model: Any, optimizer: Any, metric: Any, batch: Batch) -> tuple[float, str]:
        output = model(**batch)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        metric.update(output.logits.detach().softmax(1), batch["labels"])
        return output.loss.item(), str(output.loss.device)

    state: list[Any] = [model, optimizer, metric]
    if with_trimtab:  # All that trimtab asks for. Handles keep the state on the card.
        step = tt.task(step, updates=("model", "optimizer", "metric"), on="gpu")
        state = [tt.data(each) for each in state]

    for batch in batches:
        loss, device = step(*state, batch)
        scheduler.step()
        yield Step(loss, device, metric.compute().item())


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Run `make demo-emulated`, which provides one.")
    card = torch.cuda.get_device_name(0)
    print(f"Card:     {card} ({'emulated' if 'emulated' in card.lower() else 'real'})")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    batches = load_batches()
    print(f"Work:     {STEPS} steps of fine-tuning {MODEL}, with clipping, a schedule and a metric")
    print("          step  ran on    loss  PyTorch's   AUROC so far  PyTorch's")

    gaps = []
    runs = train(batches, with_trimtab=True), train(batches, with_trimtab=False)
    for number, (ours, plain) in enumerate(zip(*runs, strict=True), 1):
        losses = f"{ours.loss:.4f} {plain.loss:10.4f}"
        aurocs = f"{ours.auroc:14.3f} {plain.auroc:10.3f}"
        print(f"          {number:4}  {ours.device:7} {losses} {aurocs}", flush=True)
        gaps.append(abs(ours.loss - plain.loss))
        if not gaps[-1] <= TOLERANCE:
            sys.exit(f"The loss differs from plain PyTorch's by {gaps[-1]:.1e}.")
    # AUROC counts pairs that are in order, so rounding can swap a pair and move it by a notch.
    if not abs(ours.auroc - plain.auroc) <= 2 * TOLERANCE:
        sys.exit(f"The metric is {ours.auroc:.4f}, and plain PyTorch's is {plain.auroc:.4f}.")
    print(
        f"Result:   the same {len(gaps)} losses as plain PyTorch on the CPU, within {max(gaps):.1e}"
    )


def load_model() -> Any:
    torch.manual_seed(0)  # For the new classification head.
    # With no dropout, the losses do not depend on which device's generator is used.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(TOPICS), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model.base_model.embeddings.requires_grad_(False)  # Most words never occur in so little text.
    return model.train()


def load_batches() -> list[Batch]:
    """Each batch has as many paragraphs of each topic, and no paragraph is used twice."""
    shuffler, by_topic = random.Random(0), []
    for topic in TOPICS:
        found = {" ".join(text.split()) for text in re.split(r"\n\s*\n", topics[topic])}
        prose = sorted(text for text in found if len(text) > 80 and text[0].isalpha())
        by_topic.append(shuffler.sample(prose, STEPS * BATCH_ROWS // len(TOPICS)))
    texts = list(itertools.chain.from_iterable(zip(*by_topic, strict=True)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    columns = tokenizer(
        texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    columns["labels"] = torch.arange(len(texts)) % len(TOPICS)
    starts = range(0, len(texts), BATCH_ROWS)
    return [
        {name: c[start : start + BATCH_ROWS] for name, c in columns.items()} for start in starts
    ]


if __name__ == "__main__":
    main()
