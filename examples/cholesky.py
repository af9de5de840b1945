"""Tiled Cholesky factorisation, on whatever cores and GPUs there are.

The loops are those of the sequential algorithm. The order of the tasks, where each runs, and the
movement of tiles all follow from which tiles each task reads and updates.

    python examples/cholesky.py --size 4096 --tile 512
"""

import argparse
import time
from typing import Any

import numpy as np

import trimtab as tt

Matrix = np.ndarray[Any, np.dtype[np.float64]]

#: Triangular solves are split into matrix products down to this size.
LEAF = 96


@tt.task(updates="a")
def potrf(a: Matrix) -> None:
    a[...] = np.linalg.cholesky(a)


@potrf.variant("cuda")
def _(a: Any) -> None:
    import torch

    a.copy_(torch.linalg.cholesky(a))


@tt.task(updates="b")
def trsm(factor: Matrix, b: Matrix) -> None:
    """b ← b · factor⁻ᵀ"""
    solve_in_place(factor, b)


@trsm.variant("cuda")
def _(factor: Any, b: Any) -> None:
    import torch

    b.copy_(torch.linalg.solve_triangular(factor.T, b, upper=True, left=False))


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


def solve_in_place(factor: Matrix, b: Matrix) -> None:
    """NumPy has no triangular solve, and SciPy's holds the GIL, so this uses matrix products."""
    if len(factor) <= LEAF:
        b[...] = b @ np.linalg.inv(factor).T
        return
    half = len(factor) // 2
    solve_in_place(factor[:half, :half], b[:, :half])
    b[:, half:] -= b[:, :half] @ factor[half:, :half].T
    solve_in_place(factor[half:, half:], b[:, half:])


def cholesky(matrix: Matrix, tile: int) -> None:
    """Overwrite the lower triangle of `matrix` with its factor."""
    cuts = [slice(start, start + tile) for start in range(0, len(matrix), tile)]
    tiles = [[tt.data(matrix[i, j]) for j in cuts[: row + 1]] for row, i in enumerate(cuts)]
    for k in range(len(tiles)):
        potrf.submit(tiles[k][k])
        for i in range(k + 1, len(tiles)):
            trsm.submit(tiles[k][k], tiles[i][k])
        for i in range(k + 1, len(tiles)):
            syrk.submit(tiles[i][k], tiles[i][i])
            for j in range(k + 1, i):
                gemm.submit(tiles[i][k], tiles[j][k], tiles[i][j])
    for row in tiles:
        for handle in row:
            handle.get()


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
    options = parser.parse_args()
    if min(options.size, options.tile) < 1:
        parser.error("--size and --tile must be at least 1")
    original = positive_definite(options.size)
    matrix = original.copy()
    start = time.perf_counter()
    cholesky(matrix, options.tile)
    seconds = time.perf_counter() - start
    rate = options.size**3 / 3 / seconds / 1e9
    print(f"{seconds:.2f} s, {rate:.1f} GFlop/s, residual {residual(original, matrix):.1e}")


if __name__ == "__main__":
    main()
