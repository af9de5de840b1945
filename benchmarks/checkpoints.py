"""What saving 100 MB every 10 s costs a training loop, beside the same loop without saving.

The loop keeps every core busy, so the writer's time counts too. The last save is included.

    python benchmarks/checkpoints.py [--seconds 30] [--rounds 3]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from harness import WORKERS, Result, alternate

import trimtab as tt

EVERY_S = 10
#: With their gradients and Adam's two moments, these layers come to 100 MB.
LAYERS, WIDTH = 6, 1021

torch.set_num_threads(WORKERS)
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
batch = torch.randn(64, WIDTH)


def timed(steps: Iterable[int]) -> float:
    start = time.perf_counter()
    for _ in steps:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return time.perf_counter() - start


def with_checkpoints(count: int, sizes: list[int]) -> Callable[[], float]:
    def timer() -> float:
        # Not in /tmp, which may be held in memory.
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            state = {"model": model, "optimizer": optimizer}
            seconds = timed(tt.resumable(range(count), folder, EVERY_S, state))
            sizes.extend(path.stat().st_size for path in Path(folder).glob("*.trimtab"))
        return seconds

    return timer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3 * EVERY_S, help="of each loop")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    timed(range(10))
    count = max(1, round(options.seconds * 40 / timed(range(40))))
    sizes: list[int] = []
    timers = with_checkpoints(count, sizes), lambda: timed(range(count))
    ours, plain = alternate(*timers, rounds=options.rounds)
    name = f"saving {min(sizes) / 1e6:.0f} MB every {EVERY_S} s"
    times = f"{ours:.2f} s", f"without: {plain:.2f} s"
    print(Result(name, *times, figure=ours / plain, at_most=1.03))
