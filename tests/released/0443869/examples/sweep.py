"""Sweep a 5-D field forwards and backwards along one axis, streaming it along the last.

The field is a file in Fortran order, as a simulation would write it, and may be far bigger than
the cards or the host. Each line along the first axis is a tridiagonal system, solved in place.

    python examples/sweep.py --shape 64 32 32 16 256
    mpirun -n 2 python examples/sweep.py --mpi

With --mpi, which needs mpi4py, each rank sweeps its own slabs on its share of the node.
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


@tt.task(split={"field": -1}, updates="field")
def diffuse(field: Any, pivots: Any) -> None:
    """The Thomas algorithm. The same lines work on NumPy arrays and on CUDA tensors."""
    field[0] /= pivots[0]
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


def slab(shape: tuple[int, ...], index: int) -> Any:
    return np.random.default_rng(index).random(shape[:-1], np.float32)


def error_in(swept: Any, original: Any) -> float:
    """How far one slab is from satisfying its equations."""
    padded = np.pad(swept, [(1, 1)] + [(0, 0)] * 3)
    left = (1 + 2 * COUPLING) * padded[1:-1] - COUPLING * (padded[:-2] + padded[2:])
    return float(np.abs(left - original).max())


def sweep(shape: tuple[int, ...], slabs: range) -> tuple[float, float, float]:
    """Gives the seconds that these slabs took, their sum afterwards, and their largest error."""
    with tempfile.TemporaryDirectory() as folder:
        path, own_shape = Path(folder) / "field", (*shape[:-1], len(slabs))
        field = np.memmap(path, np.float32, "w+", shape=own_shape, order="F")
        for place, index in enumerate(slabs):
            field[..., place] = slab(shape, index)
        start = time.perf_counter()
        diffuse(field, pivots_of(shape[0]))
        seconds = time.perf_counter() - start
        error = max(error_in(field[..., p], slab(shape, index)) for p, index in enumerate(slabs))
        total = float(field.sum(dtype=np.float64))
        del field
    return seconds, total, error


def main() -> None:
    parser = argparse.ArgumentParser(description="Sweep a 5-D field that is kept in a file.")
    parser.add_argument("--shape", type=int, nargs=5, default=[64, 32, 32, 16, 64])
    parser.add_argument("--mpi", action="store_true", help="divide the last axis among the ranks")
    given = parser.parse_args()
    shape = tuple(given.shape)
    if min(shape) < 1:
        parser.error("every length in --shape must be at least 1")
    if given.mpi:
        from mpi4py.MPI import COMM_WORLD as world

        slabs = range(world.rank, shape[-1], world.size)
        parts = world.gather(sweep(shape, slabs) if slabs else (0.0, 0.0, 0.0))
    else:
        parts = [sweep(shape, range(shape[-1]))]
    if parts:  # Only rank 0 has them.
        seconds, totals, errors = zip(*parts, strict=True)
        print(
            f"{math.prod(shape) * 4 / 2**20:.0f} MiB in {max(seconds):.2f} s;"
            f" sum {sum(totals):.2f}; largest error {max(errors):.1e}"
        )


if __name__ == "__main__":
    main()
