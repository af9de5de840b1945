"""What the benchmarks share: fair repetition, a fresh history, and one line for each result."""

import gc
import os
import runpy
import statistics
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

WORKERS = 2
TRIMTAB = str(Path(sys.executable).with_name("trimtab"))

# Every run starts with nothing learned, and leaves the user's history alone.
_home = tempfile.TemporaryDirectory()
os.environ["TRIMTAB_HOME"] = _home.name
os.environ["TRIMTAB_LEDGER"] = os.path.join(_home.name, "ledger")


def example(name: str) -> types.SimpleNamespace:
    path = Path(__file__).parent.parent / "examples" / f"{name}.py"
    return types.SimpleNamespace(**runpy.run_path(str(path)))


def card_label() -> str:
    import torch

    return "emulated" if "emulated" in torch.cuda.get_device_name(0).lower() else "real"


def alternate(*timers: Callable[[], float], rounds: int) -> list[float]:
    """Each timer's median. They take turns, so a drift in the machine's speed hits all alike."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for timer, samples in zip(timers, times, strict=True):
            gc.collect()
            samples.append(timer())
    return [statistics.median(samples) for samples in times]


@dataclass
class Result:
    name: str
    ours: str
    peer: str
    figure: float
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        columns = f"{self.name:40} {self.ours:20} {self.peer:24} {self.figure:6.3f}"
        if self.at_most is not None:
            target, met = f"at most {self.at_most}", self.figure <= self.at_most
        elif self.at_least is not None:
            target, met = f"at least {self.at_least}", self.figure >= self.at_least
        else:
            return columns
        return f"{columns} ({target}: {'met' if met else 'MISSED'})"
