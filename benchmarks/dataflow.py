"""Results that stay on the card, and contributions to one handle that run at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import trimtab_emulator as emulator
from harness import WORKERS, Result, alternate
from threadpoolctl import threadpool_limits

import trimtab as tt

LINKS, CHAIN_BYTES = 10, 4 << 20
CONTRIBUTIONS, ROWS, COLUMNS = 20, 8000, 500


@tt.task(on="gpu")
def relax(x: torch.Tensor) -> torch.Tensor:
    return (x + x.roll(1)) / 2


def gram(total: np.ndarray, rows: np.ndarray) -> None:
    total += rows.T @ rows


def bytes_on_the_bus() -> int:
    cards = map(emulator.stats, range(torch.cuda.device_count()))
    return sum(card["h2d_bytes"] + card["d2h_bytes"] for card in cards)


def chain() -> Result:
    x = expected = torch.rand(CHAIN_BYTES // 4)
    before = bytes_on_the_bus()
    with tt.Runtime():
        for _ in range(LINKS):
            x = relax.submit(x)
    moved = bytes_on_the_bus() - before
    for _ in range(LINKS):
        expected = relax.__wrapped__(expected)
    torch.testing.assert_close(x.result(), expected)
    sizes = f"{moved >> 20} MiB", f"the least: {2 * CHAIN_BYTES >> 20} MiB"
    return Result(f"{LINKS} chained futures (emulated)", *sizes, moved / 2 / CHAIN_BYTES, 1.2)


def submitted(rows: np.ndarray, option: str) -> float:
    task, total = tt.task(gram, cpus=1, **{option: "total"}), np.zeros((COLUMNS, COLUMNS))
    with tt.Runtime(cpus=WORKERS, gpus=0):
        start, handle = time.perf_counter(), tt.data(total)
        for _ in range(CONTRIBUTIONS):
            task.submit(handle, rows)
        handle.get()
        seconds = time.perf_counter() - start
    np.testing.assert_allclose(total[0], CONTRIBUTIONS * (rows[:, 0] @ rows))
    return seconds


def ideal(rows: np.ndarray) -> float:
    """The plain loop on one core, shared evenly among all."""
    total = np.zeros((COLUMNS, COLUMNS))
    with threadpool_limits(1):
        start = time.perf_counter()
        for _ in range(CONTRIBUTIONS):
            gram(total, rows)
        return (time.perf_counter() - start) / WORKERS


def by_hand(rows: np.ndarray) -> float:
    """On plain threads, which shows how near to the ideal this machine's cores can come."""

    def partial_sum(_: int) -> np.ndarray:
        total = np.zeros((COLUMNS, COLUMNS))
        for _ in range(CONTRIBUTIONS // WORKERS):
            gram(total, rows)
        return total

    with threadpool_limits(1), ThreadPoolExecutor(WORKERS) as pool:
        start = time.perf_counter()
        sum(pool.map(partial_sum, range(WORKERS)))
        return time.perf_counter() - start


def accumulations() -> Result:
    rows = np.random.default_rng(0).random((ROWS, COLUMNS))
    timers = (partial(submitted, rows, option) for option in ("accumulates", "updates"))
    peers = partial(by_hand, rows), partial(ideal, rows)
    ours, in_turn, threads, best = alternate(*timers, *peers, rounds=7)
    times = f"{ours:.2f} s", f"updates=: {in_turn / best:.2f}, threads: {threads / best:.2f}"
    return Result(f"{CONTRIBUTIONS} accumulations, over the ideal (real)", *times, ours / best, 1.1)


if __name__ == "__main__":
    print(chain())
    print(accumulations())
