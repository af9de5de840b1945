"""Tiled Cholesky on the CPU, beside SciPy's threaded LAPACK."""

import inspect
import time
from collections.abc import Callable
from functools import partial

import blas
import numpy as np
import scipy.linalg
import threadpoolctl
from harness import WORKERS, Result, alternate, example

import trimtab as tt

SIZE = 6144
TILE, BLAS_TILE = 768, 1024

tiled = example("cholesky")
original = tiled.positive_definite(SIZE)


def timed(factor: Callable[[np.ndarray], np.ndarray]) -> float:
    matrix = original.copy()
    time.sleep(0.3)  # OpenBLAS's threads spin for a while after the other contender's work.
    start = time.perf_counter()
    factored = factor(matrix)
    seconds = time.perf_counter() - start
    assert tiled.residual(original, factored) < 1e-13
    return seconds


def with_trimtab(matrix: np.ndarray) -> np.ndarray:
    with tt.Runtime(cpus=WORKERS, gpus=0):
        tiled.cholesky(matrix, TILE)
    return matrix


def with_blas_kernels(matrix: np.ndarray) -> np.ndarray:
    with tt.Runtime(cpus=WORKERS, gpus=0):
        blas.cholesky(matrix, BLAS_TILE)
    return matrix


def with_scipy(matrix: np.ndarray) -> np.ndarray:
    """As it is usually called, which copies the matrix and clears the other triangle."""
    with threadpoolctl.threadpool_limits(WORKERS):
        return scipy.linalg.cholesky(matrix, lower=True, check_finite=False)


def with_dpotrf(matrix: np.ndarray) -> np.ndarray:
    """LAPACK at its best: in place, in Fortran order, and nothing else."""
    with threadpoolctl.threadpool_limits(WORKERS):
        scipy.linalg.lapack.dpotrf(matrix.T, lower=False, overwrite_a=True, clean=False)
    return matrix


def kernel_speeds() -> str:
    """Each kernel alone on one core, which bounds what any order of them can reach."""
    tile = original[:BLAS_TILE, :BLAS_TILE].copy()

    def speed(task: Callable[..., None], *read: np.ndarray, operations: int) -> float:
        kernel, updated, start = inspect.unwrap(task), tile.copy(), time.perf_counter()
        kernel(*read, updated)
        return operations / (time.perf_counter() - start) / 1e9

    with threadpoolctl.threadpool_limits(1):
        gemm, trsm, syrk = alternate(
            partial(speed, blas.gemm, tile, tile, operations=2 * BLAS_TILE**3),
            partial(speed, blas.trsm, tile, operations=BLAS_TILE**3),
            partial(speed, blas.syrk, tile, operations=BLAS_TILE**3),
            rounds=15,
        )
    return f"GFlop/s on one core: dgemm {gemm:.0f}, dtrsm {trsm:.0f}, dsyrk {syrk:.0f}"


if __name__ == "__main__":
    ways = (with_trimtab, with_blas_kernels, with_scipy, with_dpotrf)
    times = alternate(*(partial(timed, way) for way in ways), rounds=7)
    work = SIZE**3 / 3 / 1e9
    for kernels, ours in zip(("NumPy", "BLAS"), times[:2], strict=True):
        for peer, theirs in zip(("linalg.cholesky", "bare dpotrf"), times[2:], strict=True):
            speeds = f"{work / ours:.1f} GFlop/s", f"{peer}: {work / theirs:.1f}"
            name = f"Cholesky, n = {SIZE}, {kernels} kernels"
            print(Result(name, *speeds, figure=theirs / ours, at_least=1.1))
    print(kernel_speeds())
