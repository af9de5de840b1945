"""Embed paragraphs with a real model, on a card that is too small for the batch.

Run it with `make demo`, or `make demo TEXT=file`.
"""

import argparse
import logging
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from rich.progress import Progress

import trimtab as tt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 128  # The length that the model was trained on.
DEFAULT_PARAGRAPHS = 300
MOST_TEXT_BYTES = 20_000_000
#: A real card is held to this. It is more than the emulated one has, for cuBLAS's workspaces.
CAP_BYTES = 256 << 20
TOLERANCE = 1e-4

Batch = dict[str, torch.Tensor]


@torch.no_grad()
def embed(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """The mean of each text's token vectors, at unit length."""
    mask = batch["attention_mask"].unsqueeze(-1)
    mean = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return torch.nn.functional.normalize(mean, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Embed paragraphs on a card too small for them.")
    parser.add_argument(
        "text", nargs="?", type=Path, help="a UTF-8 file; by default, Python's help"
    )
    texts = paragraphs(parser.parse_args().text)
    print(f"Card:     {prepare_card()}")
    model, batch = load(texts)
    print(f"Work:     {len(texts)} paragraphs through {MODEL}")
    print(f"PyTorch:  {try_plain(model, batch)}")

    notes = Notes()
    start = time.perf_counter()
    # On a terminal, trimtab shows a bar of its own.
    with Progress(disable=sys.stderr.isatty()) as progress:
        bar, pieces = progress.add_task("trimtab: ", total=len(texts)), []

        def advance(module: Any, inputs: Any, output: Any) -> None:
            pieces.append((tt.device(), len(output[0])))
            progress.advance(bar, len(output[0]))

        with model.register_forward_hook(advance):
            vectors = tt.task(embed, split="batch")(model, batch)  # All that trimtab asks for.
    seconds = time.perf_counter() - start

    for note in notes.messages:
        print(f"          {note}")
    devices = " and ".join(sorted({device for device, _ in pieces}))
    largest = max(rows for _, rows in pieces)
    print(f"          {len(pieces)} piece(s) of up to {largest} rows on {devices}, {seconds:.1f} s")
    difference = (vectors - on_the_cpu(model, batch)).abs().max().item()
    if not difference <= TOLERANCE:
        sys.exit(f"The vectors differ from plain PyTorch's by {difference:.1e}.")
    print(
        f"Result:   the same {tuple(vectors.shape)} vectors as on the CPU, within {difference:.1e}"
    )


def paragraphs(path: Path | None) -> list[str]:
    """Paragraphs end at blank lines. In a file with none, each line is one."""
    if path is None:
        found = re.split(r"\n\s*\n", "\n\n".join(topics.values()))
        prose = (" ".join(text.split()) for text in found if text[:1].isalpha())
        return list(dict.fromkeys(text for text in prose if len(text) > 200))[:DEFAULT_PARAGRAPHS]
    try:
        if path.stat().st_size > MOST_TEXT_BYTES:
            sys.exit(f"{str(path)!r} is too big: the demo takes up to {MOST_TEXT_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        sys.exit(f"Cannot read {str(path)!r}: {error.strerror}.")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        sys.exit(f"{str(path)!r} is not UTF-8 text; save it as UTF-8.")
    if not text:
        sys.exit(f"{str(path)!r} has no text.")
    found = re.split(r"\n\s*\n", text)
    return [" ".join(part.split()) for part in (found if len(found) > 1 else text.split("\n"))]


def prepare_card() -> str:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. Run `make demo-emulated`, which provides one.")
    card = torch.cuda.get_device_properties(0)
    if card.total_memory > CAP_BYTES:
        for index in range(torch.cuda.device_count()):
            total = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(CAP_BYTES / total, index)
    sort = "emulated" if "emulated" in card.name.lower() else "real"
    size = min(card.total_memory, CAP_BYTES) >> 20
    return f"{card.name} ({sort}), {'capped at ' * (card.total_memory > CAP_BYTES)}{size} MiB"


def load(texts: list[str]) -> tuple[torch.nn.Module, Batch]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(MODEL).eval(), batch


def try_plain(model: torch.nn.Module, batch: Batch) -> str:
    try:
        embed(model.cuda(), {name: tensor.cuda() for name, tensor in batch.items()})
        outcome = "this batch is small enough to fit"
    except torch.OutOfMemoryError as error:
        outcome = f"torch.OutOfMemoryError: {'. '.join(str(error).split('. ')[:2])}."
    model.cpu()
    torch.cuda.empty_cache()
    return outcome


def on_the_cpu(model: torch.nn.Module, batch: Batch, step: int = 32) -> torch.Tensor:
    starts = range(0, len(batch["input_ids"]), step)
    parts = ({name: t[start : start + step] for name, t in batch.items()} for start in starts)
    return torch.cat([embed(model, part) for part in parts])


class Notes(logging.Handler):
    """Keeps what trimtab logs, to print it below the progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []
        logging.getLogger("trimtab").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


if __name__ == "__main__":
    main()
