"""Stencils on a field that is bigger than the cards, on one that fits, and files that are streamed.

It uses up to two cards, real or emulated, and holds each to a budget. An emulated card computes on
the host's cores, so there the timed kernels only take a set time, and the bus is slowed to match.
"""

import itertools
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
import timed_kernel
import torch
import zarr
from harness import Result, alternate, card_label

import trimtab as tt

LABEL = card_label()
IS_REAL = LABEL == "real"
GPUS = min(2, torch.cuda.device_count())
#: A real allocator deals in segments of up to 20 MiB, so there every size is this many times more.
MIB = (8 if IS_REAL else 1) << 20
STEPS, WIDTH = 16, 4096
#: For emulated cards, in bytes a second: the bus while a file is timed, and a step's kernels.
BUS, KERNELS = 50e6, 1e9


def heat(u: Any) -> None:
    u[1:-1] = 0.5 * u[1:-1] + 0.25 * (u[:-2] + u[2:])


def timed_heat(u: torch.Tensor) -> None:
    if IS_REAL:
        return heat(u)
    timed_kernel.busy(u.nbytes / KERNELS)
    return heat(u[:, :1])


def stencil(body: Callable[[Any], None]) -> Any:
    task = tt.task(heat, split="u", updates="u", halo=1, on="gpu")
    task.variant("cuda")(body)
    return task


def field(nbytes: int, width: int = WIDTH) -> np.ndarray:
    return np.random.default_rng(0).random((nbytes // 4 // width, width), np.float32)


def plain(u: np.ndarray, steps: int) -> np.ndarray:
    column = u[:, :1].copy()
    for _ in range(steps):
        heat(column)
    return column


def set_bus(rate: float | str) -> None:
    if not IS_REAL:
        import trimtab_emulator

        for gpu in range(GPUS):
            trimtab_emulator.set_bandwidth(gpu, rate)


def bus_bytes() -> int:
    import trimtab_emulator

    return sum(s["h2d_bytes"] + s["d2h_bytes"] for s in map(trimtab_emulator.stats, range(GPUS)))


def too_big(folder: Path, width: int) -> Result:
    start = field(48 * MIB, width)
    u = np.memmap(folder / "field", start.dtype, "w+", shape=start.shape)
    u[...] = start
    rows = []

    def counted(u: torch.Tensor) -> None:
        rows.append(u.nbytes)
        heat(u)

    before = 0 if IS_REAL else bus_bytes()
    with tt.Runtime(gpus=GPUS, gpu_memory=12 * MIB):
        began = time.perf_counter()
        stencil(counted).iterate(STEPS, u)
        seconds = time.perf_counter() - began
        assert np.allclose(u[:, :1], plain(start, STEPS), atol=1e-5)
        if IS_REAL:  # It has no counters for its bus, so the time stands for the traffic.
            step, began = stencil(heat), time.perf_counter()
            for _ in range(STEPS):
                step(u)
            calls = time.perf_counter() - began
            times = f"{seconds:.2f} s", f"{STEPS} calls: {calls:.2f} s"
            return Result(f"{STEPS} steps, too big (real)", *times, seconds / calls, at_most=0.5)
    moved = (bus_bytes() - before) / STEPS / MIB
    computed = f"{sum(rows) / STEPS / u.nbytes:.2f} times the rows"
    name = f"bus MiB a step, {len(u)} rows (emulated)"
    return Result(name, f"{moved:.1f} MiB", computed, moved, 12 if width == WIDTH else None)


def by_hand(u: np.ndarray, steps: int) -> None:
    """One slab for each card, whose edges go straight to its neighbour after each step."""
    whole, ends = torch.from_numpy(u), [len(u) * gpu // GPUS for gpu in range(GPUS + 1)]
    windows = [slice(max(0, ends[gpu] - 1), ends[gpu + 1] + 1) for gpu in range(GPUS)]
    slabs = [whole[rows].to(f"cuda:{gpu}") for gpu, rows in enumerate(windows)]
    for _ in range(steps):
        for slab in slabs:
            with torch.cuda.device(slab.device):
                timed_heat(slab)
        for left, right in itertools.pairwise(slabs):
            left[-1].copy_(right[1])
            right[0].copy_(left[-2])
    for gpu, slab in enumerate(slabs):
        whole[ends[gpu] : ends[gpu + 1]].copy_(slab[int(gpu > 0) :][: ends[gpu + 1] - ends[gpu]])


def resident() -> Result:
    start, task = field(48 * MIB), stencil(timed_heat)
    expected = plain(start, STEPS)

    def timer(run: Callable[[np.ndarray], None]) -> Callable[[], float]:
        def timed() -> float:
            u = start.copy()
            began = time.perf_counter()
            run(u)
            seconds = time.perf_counter() - began
            assert np.allclose(u[:, :1], expected, atol=1e-5)
            torch.cuda.empty_cache()
            return seconds

        return timed

    with tt.Runtime(gpus=GPUS):
        timers = timer(lambda u: task.iterate(STEPS, u)), timer(lambda u: by_hand(u, STEPS))
        ours, theirs = alternate(*timers, rounds=3 if IS_REAL else 7)
    times = f"{ours:.2f} s", f"by hand: {theirs:.2f} s"
    return Result(f"{STEPS} steps that fit ({LABEL})", *times, ours / theirs, at_most=1.1)


@tt.task(split="x", updates="x", on="gpu")
def increment(x: Any, rate: float) -> None:
    x[...] += 1


@increment.variant("cuda")
def _(x: torch.Tensor, rate: float) -> None:
    timed_kernel.busy(x.nbytes / rate)
    x[:, 0].add_(1)


def create(kind: str, path: Path, nbytes: int) -> Any:
    shape, chunks = (nbytes // 4 // WIDTH, WIDTH), (MIB // 4 // WIDTH, WIDTH)
    if kind == "HDF5":
        file = h5py.File(path, "w").create_dataset("x", shape, "f4", chunks=chunks)
    else:
        file = zarr.create_array(path, shape=shape, dtype="f4", chunks=chunks, compressors=None)
    block = np.ones((4 * chunks[0], WIDTH), "f4")
    for start in range(0, shape[0], len(block)):
        file[start : start + len(block)] = block
    return file


def stream(file: Any, card: int, rate: float) -> tuple[float, int]:
    """Seconds, and the most memory that the process held."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    before = file[-1, 0]
    with tt.Runtime(gpus=1, gpu_memory=card):
        began = time.perf_counter()
        increment(file, rate)
        seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    assert file[0, 0] == file[-1, 0] == before + 1
    return seconds, peak[0]


def file_seconds(file: Any) -> float:
    """Reading it and writing it back, with no more done."""
    rows, began = 4 * file.chunks[0], time.perf_counter()
    for start in range(0, file.shape[0], rows):
        file[start : start + rows] = file[start : start + rows]
    return time.perf_counter() - began


def bus_rate() -> float:
    pinned = torch.empty(16 * MIB, dtype=torch.uint8, pin_memory=True)
    on_card = pinned.cuda()
    began = time.perf_counter()
    on_card.copy_(pinned)
    torch.cuda.synchronize()
    return pinned.nbytes / (time.perf_counter() - began)


def streamed(kind: str, folder: Path) -> list[Result]:
    card = (8 if IS_REAL else 12) * MIB
    file, nbytes = create(kind, folder / kind, 10 * card), 10 * card

    def paced(name: str, bus: float | str, target: float | None) -> Result:
        """The kernels take as long as the slower of the file and the bus."""
        set_bus(bus)
        slowest = max(file_seconds(file), nbytes / bus_rate())
        seconds, _ = stream(file, card, nbytes / slowest)
        times = f"{seconds:.2f} s", f"one stage: {slowest:.2f} s"
        return Result(f"{kind}, {name} ({LABEL})", *times, seconds / slowest, target)

    results = [paced("10 times the card", BUS, 1.2)]
    if not IS_REAL:  # A file of 100 times a real budget would take too long to write.
        results.append(paced("on a bus of 12 GB/s", "12GB/s", None))
        less = stream(file, card, KERNELS)[1]
        more = stream(create(kind, folder / f"big {kind}", 10 * nbytes), card, KERNELS)[1]
        sizes = f"{more >> 20} MiB", f"at 10 times: {less >> 20} MiB"
        results.append(Result(f"{kind}, memory at 100 times (emulated)", *sizes, more / less, 1.1))
    return results


if __name__ == "__main__":
    logging.getLogger("trimtab").setLevel(logging.ERROR)
    timed_kernel.cycles_per_second()
    # Thick rows leave no room for a wide halo.
    for width in (WIDTH,) if IS_REAL else (WIDTH, 4 * WIDTH, 16 * WIDTH, 64 * WIDTH):
        with tempfile.TemporaryDirectory() as folder:
            print(too_big(Path(folder), width), flush=True)
    print(resident(), flush=True)
    for kind in ("HDF5", "Zarr"):
        with tempfile.TemporaryDirectory() as folder:
            print(*streamed(kind, Path(folder)), sep="\n", flush=True)
