"""trimtab's own costs beside a card that is as fast as a real one.

Kernels only take time, so an emulated card's pace is not that of the cores under it.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import timed_kernel
import torch
from harness import Result, alternate, card_label

import trimtab as tt

MiB = 1 << 20
IS_REAL = card_label() == "real"
CAP = (1024 if IS_REAL else 128) * MiB
#: How many times slower than the card the CPU is.
SLOWDOWN = 300


def timed(work: Callable[[], object], clock: Callable[[], float]) -> Callable[[], float]:
    def timer() -> float:
        start = clock()
        work()
        wait()
        return clock() - start

    return timer


def wait() -> None:
    (event := torch.cuda.Event(blocking=True)).record()
    event.synchronize()


def report(name: str, ours: float, peer: str, theirs: float, at_most: float) -> None:
    times = f"{ours * 1e3:.1f} ms", f"{peer}: {theirs * 1e3:.1f} ms"
    print(Result(f"{name} ({card_label()})", *times, ours / theirs, at_most=at_most))


def pinned_upload() -> None:
    x, upload = torch.ones(CAP, pin_memory=True), tt.task(lambda x: None, on="gpu")
    with tt.Runtime(gpus=1):
        works = lambda: upload(x), lambda: x.cuda(non_blocking=True)
        ours, theirs = alternate(*(timed(w, time.process_time) for w in works), rounds=15)
    report("CPU time of a pinned upload", ours, "by hand", theirs, 1.1)


def stream(*, pinned: bool) -> None:
    """An update in place of ten times the cap, whose kernel takes as long as its upload."""
    x = torch.zeros(10 * CAP // 4, pin_memory=True)
    given = x if pinned else torch.zeros(len(x))
    parts = x.chunk(80)
    buffers = [torch.empty_like(parts[0], device="cuda") for _ in range(3)]
    copy_in, copy_out = torch.cuda.Stream(), torch.cuda.Stream()
    upload = timed(lambda: [buffers[0].copy_(p, non_blocking=True) for p in parts], time.monotonic)
    [stage] = alternate(upload, rounds=3)

    def increment(rows: torch.Tensor) -> None:
        timed_kernel.busy(stage * len(rows) / len(x))
        rows[:1].add_(1)  # An emulated card would do the arithmetic on the host's cores.

    def by_hand(*, runs_ahead: bool) -> None:
        """Three buffers, so that an upload, a kernel and a download all run at once."""
        kernels, freed = torch.cuda.current_stream(), []
        for index, part in enumerate(parts):
            buffer = buffers[index % 3]
            with torch.cuda.stream(copy_in):
                if index >= 3:
                    freed[index - 3].wait() if runs_ahead else freed[index - 3].synchronize()
                buffer.copy_(part, non_blocking=True)
            kernels.wait_stream(copy_in)
            increment(buffer)
            copy_out.wait_stream(kernels)
            with torch.cuda.stream(copy_out):
                part.copy_(buffer, non_blocking=True)
            freed.append(copy_out.record_event(torch.cuda.Event(blocking=True)))
        kernels.wait_stream(copy_out)

    task = tt.task(increment, split="rows", updates="rows", on="gpu")
    with tt.Runtime(gpus=1, gpu_memory=CAP):
        works = [partial(task, given), *(partial(by_hand, runs_ahead=a) for a in (True, False))]
        ours, *theirs = alternate(*(timed(work, time.monotonic) for work in works), rounds=5)
    name = f"10 times the cap, {'pinned' if pinned else 'pageable'}"
    report(name, ours, "by hand", min(theirs), 1.05)


def take(seconds: float) -> None:
    """That long on a card, and as much longer on the CPU as it is slower."""
    if tt.device() == "cpu":
        time.sleep(seconds * SLOWDOWN)
    else:
        timed_kernel.busy(seconds)


def choice(name: str, work: Callable[[str], object]) -> None:
    def first_run(on: str) -> Callable[[], float]:
        def timer() -> float:
            with tempfile.TemporaryDirectory() as home:
                os.environ["TRIMTAB_HOME"] = home
                with tt.Runtime(gpus=1, gpu_memory=CAP):
                    return timed(lambda: work(on), time.monotonic)()

        return timer

    ours, theirs = alternate(first_run("any"), first_run("gpu"), rounds=3)
    report(f"{name}, on='any'", ours, "on='gpu'", theirs, 1.05)


def split_call(on: str) -> None:
    x = torch.zeros(4096, CAP // 4096)
    tt.task(lambda x: take(3 * len(x) / 4096), split="x", on=on)(x)


def training(on: str) -> None:
    step = tt.task(lambda model: take(0.01), updates="model", on=on)
    model = tt.data(torch.nn.Linear(64, 64))
    for _ in range(100):
        step(model)


if __name__ == "__main__":
    logging.getLogger("trimtab").setLevel(logging.ERROR)
    timed_kernel.cycles_per_second()
    pinned_upload()
    stream(pinned=True)
    stream(pinned=False)
    choice("A split call", split_call)
    choice("100 steps", training)
