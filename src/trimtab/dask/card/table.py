"""The chunk functions that may run on a card. Each has a kernel that gives what NumPy does.

This module does not import torch, so it only names the kernels.
"""

import math
import operator
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class Entry(NamedTuple):
    #: A function of `kernels.py`, and the arguments that it gets before the call's own.
    kernel: str
    given: tuple[Any, ...] = ()
    #: About how many copies of its chunk NumPy makes in the same time. Zero if it only rearranges
    #: or converts, which is no reason to go to a card.
    passes: int = 1
    reduces: bool = False
    #: The kinds of result that stand only if they are finite. Which elements are NaN, infinite or
    #: neither would depend on the algorithm.
    finite: str = ""


#: In passes: a transcendental function or an FFT, a few temporaries, and a product of matrices.
_SLOW, _SEVERAL, _PRODUCT = 16, 4, 1000
_TRANSCENDENTAL = "exp expm1 log log2 log10 log1p sin cos tan tanh hypot"

#: For each ufunc: PyTorch's name for it, and the kinds of NumPy's loops that it matches.
UFUNCS: dict[np.ufunc, tuple[str, str]] = {
    np.add: ("add", "iufc"),
    np.subtract: ("sub", "iufc"),
    np.multiply: ("mul", "iufc"),
    np.true_divide: ("div", "f"),
    np.negative: ("neg", "iufc"),
    np.absolute: ("abs", "iufc"),
    np.conjugate: ("conj_physical", "fc"),
    np.square: ("square", "iuf"),
    np.maximum: ("maximum", "iuf"),
    np.minimum: ("minimum", "iuf"),
    np.arcsin: ("asin", "f"),
    np.arccos: ("acos", "f"),
    np.arctan: ("atan", "f"),
    np.arctan2: ("atan2", "f"),
    np.equal: ("eq", "biuf"),
    np.not_equal: ("ne", "biuf"),
    np.less: ("lt", "iuf"),
    np.less_equal: ("le", "iuf"),
    np.greater: ("gt", "iuf"),
    np.greater_equal: ("ge", "iuf"),
    np.invert: ("bitwise_not", "biu"),
    **{
        getattr(np, name): (name, kinds)
        for names, kinds in {
            f"sqrt floor ceil {_TRANSCENDENTAL}": "f",
            "isnan isinf isfinite": "fc",
            "bitwise_and bitwise_or bitwise_xor": "biu",
            "logical_and logical_or": "b",
            "logical_not": "biuf",
        }.items()
        for name in names.split()
    },
}

OPERATORS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.neg: np.negative,
    operator.abs: np.absolute,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.invert: np.invert,
}

#: Within `dask.array`. Most are private, so one that a version lacks is left out.
_OF_DASK = {
    "routines._matmul": Entry("chunk_matmul", passes=_PRODUCT, finite="c"),
    "routines._chunk_sum": Entry("add_products"),
    "routines._tensordot": Entry("chunk_tensordot", passes=_PRODUCT, finite="c"),
    "einsumfuncs.chunk_einsum": Entry("chunk_einsum", passes=_PRODUCT, finite="fc"),
    "reductions.chunk_min": Entry("extreme", ("amin",), reduces=True),
    "reductions.chunk_max": Entry("extreme", ("amax",), reduces=True),
    "reductions.mean_chunk": Entry("mean_chunk", reduces=True),
    "reductions.moment_chunk": Entry("moment_chunk", passes=_SEVERAL, reduces=True),
    "core._enforce_dtype": Entry("enforce_dtype"),
    "core._concatenate2": Entry("concatenate", passes=0),
    "chunk.astype": Entry("astype", passes=0),
    "chunk.getitem": Entry("getitem", passes=0),
}

TABLE: dict[Any, Entry] = {
    **{ufunc: Entry("elementwise", (ufunc,)) for ufunc in UFUNCS},
    **{
        ufunc: Entry("elementwise", (ufunc,), _SLOW)
        for ufunc in UFUNCS
        if ufunc.__name__ in _TRANSCENDENTAL.split() or ufunc.__name__.startswith("arc")
    },
    **{symbol: Entry("elementwise", (ufunc,)) for symbol, ufunc in OPERATORS.items()},
    operator.pow: Entry("power", (True,), _SLOW),
    np.power: Entry("power", (False,), _SLOW),
    np.where: Entry("where", passes=_SEVERAL),
    np.sum: Entry("total", reduces=True),
    np.nansum: Entry("total_of_numbers", passes=_SEVERAL, reduces=True),
    np.min: Entry("extreme", ("amin",), reduces=True),
    np.max: Entry("extreme", ("amax",), reduces=True),
    np.any: Entry("truth", ("any",), reduces=True),
    np.all: Entry("truth", ("all",), reduces=True),
    **{
        getattr(np.fft, name + ending): Entry(f"fft{ending}", (name,), _SLOW, finite="fc")
        for name in ("fft", "ifft", "rfft", "irfft")
        for ending in ("", "2", "n")
    },
    np.real: Entry("real", passes=0),
    np.imag: Entry("imag", passes=0),
    np.transpose: Entry("transpose", passes=0),
    operator.getitem: Entry("getitem", passes=0),
}
for _path, _entry in _OF_DASK.items():
    _module, _, _name = _path.partition(".")
    if (_function := getattr(import_module(f"dask.array.{_module}"), _name, None)) is not None:
        TABLE[_function] = _entry

# By id, since a program's callable may be unhashable, or equal to anything.
_BY_ID = {id(function): entry for function, entry in TABLE.items()}

DTYPES = tuple(map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16")))


class Unsupported(Exception):
    """A kernel would not give what NumPy does for these arguments. Its text says which."""


class UnsupportedType(Unsupported):
    """The same, for any arrays of their dtypes."""


def entry_of(function: Any, kwargs: Mapping[str, Any]) -> Entry | None:
    entry = _BY_ID.get(id(function))
    if entry is not None and entry.kernel == "enforce_dtype":  # It calls another.
        inner = _BY_ID.get(id(kwargs.get("enforce_dtype_function")))
        return entry if inner and inner.kernel in ("elementwise", "power", "where") else None
    return entry


def _overlaps(array: Any) -> bool:
    """Whether it has more elements than fit in the memory that it spans, broadcasting aside."""
    if array.flags.forc:
        return False
    axes = [(n, abs(step)) for n, step in zip(array.shape, array.strides, strict=True) if step]
    span = sum((n - 1) * step for n, step in axes) + array.itemsize
    return bool(math.prod(n for n, _ in axes) * array.itemsize > span)


def obstacle(value: Any) -> str | None:
    """Why no kernel may be given this input, as an array or as a number."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if value.dtype not in DTYPES or value.dtype.metadata:
            return f"on {value.dtype}"
        if not value.size:
            return "on an empty chunk"
        # An upload would copy each window in full, which may take many times the array's memory.
        return "on sliding windows" if _overlaps(value) else None
    if value is None or type(value) in (bool, int, float, complex):
        return None
    return f"on a {type(value).__name__}"
