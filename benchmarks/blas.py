"""Cholesky's kernels as SciPy's own BLAS and LAPACK calls, in place and without the GIL.

SciPy's Python wrappers hold the GIL and copy views, so these go through its table for Cython. A
tile in C order is its transpose to Fortran, hence "upper" for what is the lower triangle here.
"""

import ctypes

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

import trimtab as tt

_api = ctypes.PyDLL(None)
_api.PyCapsule_GetName.restype = ctypes.c_char_p
_api.PyCapsule_GetPointer.restype = ctypes.c_void_p


def _routine(name: str):
    capsule = ctypes.py_object({**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name])
    function = ctypes.CFUNCTYPE(None)(
        _api.PyCapsule_GetPointer(capsule, _api.PyCapsule_GetName(capsule))
    )

    def call(*values: object) -> None:
        arguments = []
        for value in values:
            if isinstance(value, np.ndarray):
                stride = ctypes.c_int(value.strides[0] // value.itemsize)
                arguments += [ctypes.c_void_p(value.ctypes.data), ctypes.byref(stride)]
            elif isinstance(value, bytes):
                arguments.append(value)
            else:
                kind = ctypes.c_int if isinstance(value, int) else ctypes.c_double
                arguments.append(ctypes.byref(kind(value)))
        function(*arguments)

    return call


dpotrf, dtrsm, dsyrk, dgemm = map(_routine, ("dpotrf", "dtrsm", "dsyrk", "dgemm"))


@tt.task(updates="a")
def potrf(a: np.ndarray) -> None:
    dpotrf(b"U", len(a), a, 0)


@tt.task(updates="b")
def trsm(a: np.ndarray, b: np.ndarray) -> None:
    dtrsm(b"L", b"U", b"T", b"N", len(a), len(b), 1.0, a, b)


@tt.task(updates="c")
def syrk(a: np.ndarray, c: np.ndarray) -> None:
    dsyrk(b"U", b"T", len(c), a.shape[1], -1.0, a, 1.0, c)


@tt.task(updates="c")
def gemm(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    dgemm(b"T", b"N", len(b), len(a), a.shape[1], -1.0, b, a, 1.0, c)


def cholesky(matrix: np.ndarray, tile: int) -> None:
    tiles = tt.data(matrix).tiles(tile)
    for k in range(len(tiles)):
        potrf.submit(tiles[k, k])
        for i in range(k + 1, len(tiles)):
            trsm.submit(tiles[k, k], tiles[i, k])
        for j in range(k + 1, len(tiles)):
            syrk.submit(tiles[j, k], tiles[j, j])
            for i in range(j + 1, len(tiles)):
                gemm.submit(tiles[i, k], tiles[j, k], tiles[i, j])
    tiles[-1, -1].get()
