"""Stock Dask programs on a card, against the same work as hand-written tasks with variants.

An emulated card is no faster than the CPU, so both sides are held to the card.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import dask.array as da
import numpy as np
import torch
import trimtab_emulator as emulator
from harness import WORKERS, Result, alternate

import trimtab as tt
from trimtab.api.task import Task
from trimtab.dask import get, worth

SIDE, TILE, ROWS = 2048, 1024, 512
TILES = range(SIDE // TILE)


def variant(cpu: Callable[..., object], cuda: Callable[..., object]) -> Task:
    task = tt.task(cpu, on="gpu")
    task.variant("cuda")(cuda)
    return task


def with_library(body: Callable[..., object]) -> Task:
    return variant(lambda *args: body(np, *args), lambda *args: body(torch, *args))


product = with_library(lambda xp, a, b: a @ b.T)
activate = with_library(lambda xp, parts: xp.tanh(sum(parts[1:], parts[0]) / SIDE))
spectrum = with_library(lambda xp, x: xp.log1p(abs(xp.fft.rfft(x)) ** 2).sum(0))
contract = with_library(lambda xp, a, b: xp.einsum("ij,jk->ik", a, b))
largest = with_library(lambda xp, parts: xp.amax(xp.exp(-sum(parts[1:], parts[0]) / SIDE), 1))


def kernel_matrix(x: np.ndarray) -> da.Array:
    lazy = da.from_array(x, TILE)
    return np.tanh(lazy @ lazy.T / SIDE)


def kernel_matrix_by_hand(x: np.ndarray) -> np.ndarray:
    a = tt.data(x).tiles(TILE)
    grid = [
        [activate.submit([product.submit(a[i, k], a[j, k]) for k in TILES]) for j in TILES]
        for i in TILES
    ]
    return np.block([[tile.result() for tile in row] for row in grid])


def power(x: np.ndarray) -> da.Array:
    return np.log1p(abs(da.fft.rfft(da.from_array(x, (ROWS, -1)))) ** 2).sum(0)


def power_by_hand(x: np.ndarray) -> np.ndarray:
    return sum(spectrum.map(np.split(x, SIDE // ROWS)))


def row_maxima(x: np.ndarray) -> da.Array:
    lazy = da.from_array(x, TILE)
    return np.exp(-da.einsum("ij,jk->ik", lazy, lazy) / SIDE).max(1)


def row_maxima_by_hand(x: np.ndarray) -> np.ndarray:
    a = tt.data(x).tiles(TILE)
    grid = [
        [largest.submit([contract.submit(a[i, k], a[k, j]) for k in TILES]) for j in TILES]
        for i in TILES
    ]
    return np.concatenate([np.max([tile.result() for tile in row], 0) for row in grid])


def bytes_on_the_bus() -> int:
    card = emulator.stats(0)
    return card["h2d_bytes"] + card["d2h_bytes"]


def timed(program: Callable[[], np.ndarray], expected: np.ndarray, moved: list[int]) -> float:
    with tt.Runtime(cpus=WORKERS, gpus=1):
        before, start = bytes_on_the_bus(), time.perf_counter()
        result = program()
        seconds = time.perf_counter() - start
    moved.append(bytes_on_the_bus() - before)
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    return seconds


def compare(name: str, lazy: da.Array, by_hand: Callable[[], np.ndarray]) -> Iterator[Result]:
    expected, moved = lazy.compute(scheduler="sync"), ([], [])
    programs = partial(lazy.compute, scheduler=get), by_hand
    timers = (partial(timed, each, expected, m) for each, m in zip(programs, moved, strict=True))
    ours, theirs = alternate(*timers, rounds=9)
    most, least = max(moved[0]), min(moved[1])
    sizes = f"{most / 2**20:.1f} MiB", f"by hand: {least / 2**20:.1f} MiB"
    yield Result(f"Dask's {name}, bytes (emulated)", *sizes, most / least, 1.1)
    times = f"{ours * 1e3:.0f} ms", f"by hand: {theirs * 1e3:.0f} ms"
    yield Result(f"Dask's {name}, time (emulated)", *times, ours / theirs, 1.1)


if __name__ == "__main__":
    worth.prefers_card = True
    # Like NumPy, and unlike the variant, the card does a float32 FFT in double precision.
    for label, dtype, stock, written in [
        ("product", np.float32, kernel_matrix, kernel_matrix_by_hand),
        ("einsum", np.float32, row_maxima, row_maxima_by_hand),
        ("FFT", np.float64, power, power_by_hand),
        ("float32 FFT", np.float32, power, power_by_hand),
    ]:
        data = np.random.default_rng(0).random((SIDE, SIDE), dtype)
        print(*compare(label, stock(data), partial(written, data)), sep="\n")
