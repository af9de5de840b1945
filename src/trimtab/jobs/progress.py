"""Reads what a job says of its progress."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trimtab.reporting import SUFFIXES, Source

#: A program may append, so only this much of the file's end is read.
_TAIL_BYTES = 256
#: Speeds are worked out from the numbers, which would overflow if they could be of any size.
_LEAST, _MOST = 1e-30, 1e30
_NUMBER = r"([0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|\.[0-9]+)"
_LINE = re.compile(rf"{_NUMBER}(?:\s*(%)|(?:\s*/\s*|\s+of\s+|\s+){_NUMBER})")


class Reading(NamedTuple):
    source: Source
    done: float
    total: float
    #: When it was written, by the wall clock.
    written: float

    @property
    def fraction(self) -> float:
        return min(1.0, self.done / self.total)

    @property
    def is_of_whole(self) -> bool:
        """Whether it is sure to be of the whole job, and not of one stage."""
        return self.source in ("program", "loop")


def parse(text: str) -> tuple[float, float] | None:
    """From the last line, if that is `DONE TOTAL`, `DONE/TOTAL` or `PERCENT%`."""
    lines = text.strip().splitlines()
    match = _LINE.fullmatch(lines[-1].strip()) if lines else None
    if match is None:
        return None
    done, total = float(match[1]), 100.0 if match[2] else float(match[3])
    return (done * (done >= _LEAST), total) if done <= _MOST and _LEAST <= total <= _MOST else None


def read(folder: Path) -> Reading | None:
    """None if the job has said nothing, or is in the middle of saying it."""
    for source, suffix in SUFFIXES.items():
        with suppress(OSError), open(folder / f"progress{suffix}", "rb", opener=_at_once) as file:
            status = os.fstat(file.fileno())
            file.seek(max(0, status.st_size - _TAIL_BYTES))
            numbers = parse(file.read(_TAIL_BYTES).decode("utf-8-sig", "replace"))
            if numbers or source != "bar":  # Between bars, the file is empty.
                return numbers and Reading(source, *numbers, min(status.st_mtime, time.time()))
    return None


def kept(folder: Path) -> float | None:
    """How far a job that is not running had got."""
    reading = read(folder)
    return reading.fraction if reading and reading.is_of_whole else None


def _at_once(path: str, flags: int) -> int:
    """Opening a pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def clear(folder: Path) -> None:
    for suffix in SUFFIXES.values():
        with suppress(OSError):
            (folder / f"progress{suffix}").unlink()
