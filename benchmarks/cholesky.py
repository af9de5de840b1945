"""The Cholesky example on the CPU, beside SciPy's threaded LAPACK."""

import time
from collections.abc import Callable

import numpy as np
import scipy.linalg
import threadpoolctl
from harness import WORKERS, Result, alternate, example

import trimtab as tt

SIZE = 6144
TILE = 768

tiled = example("cholesky")
original = tiled.positive_definite(SIZE)


def timed(factor: Callable[[np.ndarray], None]) -> float:
    matrix = original.copy()
    time.sleep(0.3)  # OpenBLAS's threads spin for a while after the other contender's work.
    start = time.perf_counter()
    factor(matrix)
    seconds = time.perf_counter() - start
    assert tiled.residual(original, matrix) < 1e-13
    return seconds


def with_trimtab(matrix: np.ndarray) -> None:
    with tt.Runtime(cpus=WORKERS, gpus=0):
        tiled.cholesky(matrix, TILE)


def with_lapack(matrix: np.ndarray) -> None:
    """At its best: in place, in Fortran order, with no checks and no clearing of the other half."""
    with threadpoolctl.threadpool_limits(WORKERS):
        scipy.linalg.lapack.dpotrf(matrix.T, lower=False, overwrite_a=True, clean=False)


if __name__ == "__main__":
    ours, theirs = alternate(lambda: timed(with_trimtab), lambda: timed(with_lapack), rounds=7)
    work = SIZE**3 / 3 / 1e9
    print(
        Result(
            f"tiled Cholesky, n = {SIZE}",
            ours=f"{work / ours:.1f} GFlop/s",
            peer=f"LAPACK: {work / theirs:.1f} GFlop/s",
            figure=theirs / ours,
            at_least=1.0,
        )
    )
