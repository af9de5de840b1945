"""How the time grows with four times as many parts of one object. In proportion would be 4."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from harness import WORKERS, Result, alternate

import trimtab as tt

TARGET = 5
#: Short work is repeated for this long.
ROUND_S = 1.0

#: Given a count, it makes the objects, and returns the work to time.
Case = Callable[[int], Callable[[], object]]


def columns(count: int) -> Callable[[], object]:
    """They interleave in memory, so their bounds all overlap though their elements do not."""
    array = np.zeros((16, count))
    return lambda: [tt.data(column) for column in array.T]


def layers(count: int) -> Callable[[], object]:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))
    return lambda: [tt.data(module) for module in model.modules()]


@tt.task
def tails(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array[1:] for array in arrays]


def views(count: int) -> Callable[[], object]:
    return partial(tails, [np.zeros(8) for _ in range(count)])


def seconds(case: Case, count: int) -> float:
    """Of all the process's threads, and with the clean-up, so that no work is put off unseen."""
    spent: list[float] = []
    while sum(spent) < ROUND_S:
        work = case(count)
        start = time.process_time()
        with tt.Runtime(cpus=WORKERS, gpus=0):
            work()
        spent.append(time.process_time() - start)
    return sum(spent) / len(spent)


if __name__ == "__main__":
    cases: list[tuple[str, Case, int]] = [
        ("handles on columns", columns, 500),
        ("handles on layers", layers, 100),
        ("returned views", views, 500),
    ]
    for name, case, count in cases:
        few, many = alternate(*(partial(seconds, case, n) for n in (count, 4 * count)), rounds=3)
        times = f"{4 * count}: {many * 1e3:.1f} ms", f"{count}: {few * 1e3:.1f} ms"
        print(Result(f"4 times the {name}", *times, many / few, at_most=TARGET))
