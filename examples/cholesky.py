"""Tiled Cholesky factorisation, on whatever cores and GPUs there are.

The loops are those of the sequential algorithm. The order of the tasks, where each runs, and the
movement of tiles all follow from which tiles each task reads and updates.

    python examples/cholesky.py --size 4096 --tile 512

With `--checkpoints FOLDER`, a run that is cut off goes on from the last column that it saved.
"""

import argparse
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

import trimtab as tt

Matrix = np.ndarray[Any, np.dtype[np.float64]]

#: Triangles are worked on in panels this wide, which skips most of their zeros.
PANEL = 128


@tt.task(updates=("a", "inverse"))
def potrf(a: Matrix, inverse: Matrix) -> None:
    """Factor a diagonal tile, and invert the factor.

    NumPy has no triangular solve, and SciPy's holds the GIL. With the inverse, the solves below
    become matrix products.
    """
    if len(a) <= PANEL // 2:
        a[...] = np.linalg.cholesky(a)
        inverse[...] = np.tril(np.linalg.inv(a))
        return
    top, low = slice(len(a) // 2), slice(len(a) // 2, None)
    potrf.__wrapped__(a[top, top], inverse[top, top])
    a[low, top] = a[low, top] @ inverse[top, top].T
    a[low, low] -= a[low, top] @ a[low, top].T
    potrf.__wrapped__(a[low, low], inverse[low, low])
    inverse[low, top] = -inverse[low, low] @ a[low, top] @ inverse[top, top]


@potrf.variant("cuda")
def _(a: Any, inverse: Any) -> None:
    import torch

    a.copy_(torch.linalg.cholesky(a))
    identity = torch.eye(len(a), dtype=a.dtype, device=a.device)
    inverse.copy_(torch.linalg.solve_triangular(a, identity, upper=False))


@tt.task(updates="b")
def trsm(inverse: Matrix, b: Matrix) -> None:
    for start in reversed(range(0, len(inverse), PANEL)):
        stop = start + PANEL
        b[:, start:stop] = b[:, :stop] @ inverse[start:stop, :stop].T


@trsm.variant("cuda")
def _(inverse: Any, b: Any) -> None:
    b.copy_(b @ inverse.T)


@tt.task(updates="c")
def syrk(a: Matrix, c: Matrix) -> None:
    c -= a @ a.T


@syrk.variant("cuda")
def _(a: Any, c: Any) -> None:
    c.addmm_(a, a.T, alpha=-1)


@tt.task(updates="c")
def gemm(a: Matrix, b: Matrix, c: Matrix) -> None:
    c -= a @ b.T


@gemm.variant("cuda")
def _(a: Any, b: Any, c: Any) -> None:
    c.addmm_(a, b.T, alpha=-1)


def cholesky(matrix: Matrix, tile: int, checkpoints: str | None = None, every: str = "1min") -> int:
    """Overwrite the lower triangle with that of the factor.

    Returns how many columns of tiles a checkpoint had already dealt with.
    """
    whole = tt.data(matrix)
    tiles = whole.tiles(tile)

    columns: Iterable[int] = range(len(tiles))
    if checkpoints is not None:
        lower = [list(tiles[i, : i + 1]) for i in range(len(tiles))]
        columns = tt.resumable(columns, checkpoints, every, state={"tiles": lower})
    skipped = len(tiles)
    for k in columns:
        skipped = min(skipped, k)
        inverse = tt.data(np.zeros((min(tile, len(matrix) - k * tile),) * 2))
        potrf.submit(tiles[k, k], inverse)
        for i in range(k + 1, len(tiles)):
            trsm.submit(inverse, tiles[i, k])
        for j in range(k + 1, len(tiles)):
            syrk.submit(tiles[j, k], tiles[j, j])
            for i in range(j + 1, len(tiles)):
                gemm.submit(tiles[i, k], tiles[j, k], tiles[i, j])
    whole.get()
    return skipped


def positive_definite(size: int) -> Matrix:
    matrix = np.random.default_rng(0).random((size, size))
    return matrix + matrix.T + 2 * size * np.eye(size)


def residual(original: Matrix, factored: Matrix) -> float:
    """The relative error of L · Lᵀ, along a random direction."""
    lower, probe = np.tril(factored), np.random.default_rng(1).standard_normal(len(original))
    expected = original @ probe
    return float(np.linalg.norm(lower @ (lower.T @ probe) - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description="Factor a random matrix, tile by tile.")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--every", default="1min", help="the time between checkpoints")
    options = parser.parse_args()
    if min(options.size, options.tile) < 1:
        parser.error("--size and --tile must be at least 1")
    original = positive_definite(options.size)
    matrix = original.copy()
    start = time.perf_counter()
    skipped = cholesky(matrix, options.tile, options.checkpoints, options.every)
    seconds = time.perf_counter() - start
    if skipped:
        print(f"resumed after {skipped} columns of tiles")
    rate = max(0, options.size - skipped * options.tile) ** 3 / 3 / seconds / 1e9
    print(f"{seconds:.2f} s, {rate:.1f} GFlop/s, residual {residual(original, matrix):.1e}")


if __name__ == "__main__":
    main()
