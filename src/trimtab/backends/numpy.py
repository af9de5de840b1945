"""NumPy's arrays."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from trimtab.values.arrays import ArrayInfo, Marks

#: Booleans, integers, floats and complex numbers that tensors can have too.
_TENSOR_DTYPES = frozenset("?bBhHiIlLqQefdFD")


class NumPyArrays:
    def info(self, array: Any) -> ArrayInfo:
        return ArrayInfo(array.nbytes, array.dtype.str, 0, obstacle(array))

    def signature(self, array: Any) -> None:
        return None

    def addresses(self, array: Any) -> tuple[int, int, tuple[int, ...]]:
        return array.ctypes.data, array.itemsize, array.strides

    def weak_memory(self, array: Any) -> Callable[[], object | None]:
        return weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)

    def wants_gradient(self, array: Any) -> bool:
        return False

    is_computed = wants_gradient

    def on_host(self, array: Any) -> Any:
        return array

    to_numpy = on_host

    def gradient(self, array: Any) -> None:
        return None

    def sources(self, array: Any) -> list[Any]:
        return []

    def rows(self, array: Any, axis: int, rows: slice) -> Any:
        return array[(slice(None),) * axis + (rows,)]

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        return np.empty_like(like, shape=shape, subok=isinstance(like, np.ma.MaskedArray))

    def promote(self, array: Any, dtype: Any) -> Any:
        return array.astype(np.result_type(array.dtype, dtype), copy=False)

    def widen(self, array: Any) -> Any:
        return array.astype(np.float32) if array.dtype == np.float16 else array

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype)

    def copy(self, array: Any) -> Any:
        return array.copy("K")

    def read_only(self, array: Any) -> Any:
        return frozen(array)

    def marks(self, arrays: list[Any], *, stand_ins: bool = False) -> Marks:
        raise NotImplementedError("a write to a read-only view fails, so there is none to look for")


def frozen(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def obstacle(array: Any) -> str | None:
    """Why no tensor can stand for it."""
    name = type(array).__name__
    if name not in ("ndarray", "memmap"):
        return "a masked array" if name == "MaskedArray" else f"an array of class {name}"
    return dtype_obstacle(array)


def dtype_obstacle(array: Any) -> str | None:
    return None if array.dtype.char in _TENSOR_DTYPES else f"an array of {array.dtype}"
