"""What a card itself decides: its overheads, the speed of copies, and real kernels.

Only the lines that the other benchmarks have too have targets.
"""

import copy
import logging
import time
from collections.abc import Callable

import timed_kernel
import torch
from harness import Result, alternate, card_label

import trimtab as tt
from trimtab.backends.torch import cuda
from trimtab.devices import nvml
from trimtab.units import format_size

MiB = 1 << 20
CAP = 128 * MiB


def say(name: str, ours: str, peer: str = "") -> None:
    print(f"{f'{name} ({card_label()})':40} {ours:20} {peer}")


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return timer


def overheads() -> None:
    """First, while the process has no context."""
    card = cuda.card(0)
    free, double = nvml.free_bytes(card.uuid), tt.task(lambda x: x * 2, on="gpu")
    with tt.Runtime(gpus=1):
        say("the first call", f"{timed(lambda: double(torch.ones(1)))():.2f} s")
    kept, left = torch.cuda.memory_reserved(), nvml.free_bytes(card.uuid)
    say("workspaces kept after closing", format_size(kept))
    if free is not None and left is not None:
        allowed = f"allowed for: {format_size(nvml.context_bytes(card.total))}"
        say("those and the context", format_size(free - left), allowed)


def copies() -> None:
    x = torch.ones(64 * MiB)
    pinned, upload = x.pin_memory(), tt.task(lambda x: None, on="gpu")
    with tt.Runtime(gpus=1):
        works = lambda: upload(x), x.cuda, pinned.cuda
        rates = [x.nbytes / 1e9 / seconds for seconds in alternate(*map(timed, works), rounds=5)]
    peer = f"by hand: {rates[1]:.1f}, from pinned memory: {rates[2]:.1f}"
    say("an upload", f"{rates[0]:.1f} GB/s", peer)


def streaming() -> None:
    """The kernel takes as long as a plain upload of its rows."""
    x = torch.ones(10 * CAP // 4)
    parts = x.chunk(40)
    [stage] = alternate(timed(lambda: [part.cuda().numel() for part in parts]), rounds=3)

    def increment(x: torch.Tensor) -> None:
        timed_kernel.busy(stage * x.nbytes / (10 * CAP))
        x += 1

    def by_hand() -> None:
        for part in parts:
            increment(on_card := part.cuda())
            part.copy_(on_card)

    task = tt.task(increment, split="x", updates="x", on="gpu")
    with tt.Runtime(gpus=1, gpu_memory=CAP):
        ours, theirs = alternate(timed(lambda: task(x)), timed(by_hand), rounds=3)
    assert x.min() == x.max() == 7
    times = f"{ours:.2f} s", f"one stage: {stage:.2f} s"
    print(Result(f"10 times the cap ({card_label()})", *times, ours / stage, at_most=1.15))
    say("the same, by hand with no overlap", f"{theirs:.2f} s")


def estimates() -> None:
    """Scratch memory inside kernels is what a trace cannot see."""
    nn = torch.nn
    convolutions = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)
    cases = {
        "convolutions": (nn.Sequential(*convolutions), torch.randn(32, 3, 96, 96)),
        "attention": (nn.TransformerEncoderLayer(256, 4, 1024), torch.randn(256, 32, 256)),
    }

    @tt.task(updates="model", on="gpu")
    def learn(model: torch.nn.Module, x: torch.Tensor) -> None:
        model(x).square().mean().backward()

    for name, (model, x) in cases.items():
        with tt.Runtime(gpus=1):
            traced = learn.estimate(model, x)
            learn(copy.deepcopy(model), x)
            measured = learn.estimate(model, x)
        ours, peer = (f"{e.source}: {format_size(e.peak_bytes or 0)}" for e in (traced, measured))
        say(f"the peak of {name}", ours, peer)


if __name__ == "__main__":
    logging.getLogger("trimtab").setLevel(logging.ERROR)
    overheads()
    timed_kernel.cycles_per_second()
    copies()
    streaming()
    estimates()
