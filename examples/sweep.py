"""Diffuse a 5-D field for some steps, streaming it along its last axis.

The field is a file in Fortran order, as a simulation would write it, and may be far bigger than
the cards or the host. A step is explicit along the last axis, so each slice needs its neighbours.
Along the first it is implicit: a sweep forwards and backwards solves a tridiagonal system.

    python examples/sweep.py --shape 64 32 32 16 256 --steps 20
    mpirun -n 2 python examples/sweep.py --mpi

With --mpi, which needs mpi4py, each rank steps its own slices on its share of the node.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import trimtab as tt

#: One implicit step of diffusion: (1 + 2c) u[i] - c (u[i-1] + u[i+1]) = the old u[i].
COUPLING = 0.4
#: The share of the difference between two neighbouring slices that flows in a step.
FLOW = 0.2


@tt.task(split={"field": -1}, updates="field", halo=1)
def diffuse(field: Any, pivots: Any) -> None:
    """The same lines work on NumPy arrays and on CUDA tensors."""
    flow = FLOW * (field[..., 1:] - field[..., :-1])
    field[..., :-1] += flow
    field[..., 1:] -= flow
    field[0] /= pivots[0]  # The Thomas algorithm.
    for i in range(1, len(field)):
        field[i] += COUPLING * field[i - 1]
        field[i] /= pivots[i]
    for i in reversed(range(len(field) - 1)):
        field[i] += COUPLING / pivots[i] * field[i + 1]


diffuse.variant("cuda")(diffuse.__wrapped__)


def pivots_of(length: int) -> Any:
    pivots = np.full(length, 1 + 2 * COUPLING, np.float32)
    for i in range(1, length):
        pivots[i] -= COUPLING**2 / pivots[i - 1]
    return pivots


def initial(shape: tuple[int, ...], index: int) -> Any:
    return np.random.default_rng(index).random(shape[:-1], np.float32)


def sweep(shape: tuple[int, ...], own: range, steps: int) -> tuple[float, float, float]:
    """Gives the seconds that these slices took, their sum afterwards, and their largest error."""
    # A rank also steps the slices that can reach its own in that time, so it needs no messages.
    held = range(max(0, own.start - steps), min(shape[-1], own.stop + steps))
    pivots, kept = pivots_of(shape[0]), slice(own.start - held.start, own.stop - held.start)
    with tempfile.TemporaryDirectory() as folder:
        path, held_shape = Path(folder) / "field", (*shape[:-1], len(held))
        field = np.memmap(path, np.float32, "w+", shape=held_shape, order="F")
        for place, index in enumerate(held):
            field[..., place] = initial(shape, index)
        plane = np.array(field[:, 0, 0, 0])
        start = time.perf_counter()
        diffuse.iterate(steps, field, pivots)
        seconds = time.perf_counter() - start
        for _ in range(steps):  # The middle axes are independent, so one plane is a fair sample.
            diffuse.__wrapped__(plane, pivots)
        error = float(np.abs(field[:, 0, 0, 0] - plane).max())
        total = float(field[..., kept].sum(dtype=np.float64))
        del field
    return seconds, total, error


def main() -> None:
    parser = argparse.ArgumentParser(description="Diffuse a 5-D field that is kept in a file.")
    parser.add_argument("--shape", type=int, nargs=5, default=[64, 32, 32, 16, 64])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--mpi", action="store_true", help="divide the last axis among the ranks")
    given = parser.parse_args()
    shape, steps = tuple(given.shape), given.steps
    if min(*shape, steps) < 1:
        parser.error("--steps and every length in --shape must be at least 1")
    if given.mpi:
        from mpi4py.MPI import COMM_WORLD as world

        own = range(*(shape[-1] * rank // world.size for rank in (world.rank, world.rank + 1)))
        parts = world.gather(sweep(shape, own, steps) if own else (0.0, 0.0, 0.0))
    else:
        parts = [sweep(shape, range(shape[-1]), steps)]
    if parts:  # Only rank 0 has them.
        seconds, totals, errors = zip(*parts, strict=True)
        print(
            f"{math.prod(shape) * 4 / 2**20:.0f} MiB in {max(seconds):.2f} s;"
            f" sum {sum(totals):.2f}; largest error {max(errors):.1e}"
        )


if __name__ == "__main__":
    main()
