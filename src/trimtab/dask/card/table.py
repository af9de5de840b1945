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
    #: It only rearranges or converts, which is no reason to go to a card.
    is_light: bool = False
    #: The kinds of result that stand only if they are finite. Which elements are NaN, infinite or
    #: neither would depend on the algorithm.
    finite: str = ""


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
            "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh hypot floor ceil": "f",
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
    "routines._matmul": Entry("chunk_matmul", finite="c"),
    "routines._chunk_sum": Entry("add_products"),
    "routines._tensordot": Entry("chunk_tensordot", finite="c"),
    "einsumfuncs.chunk_einsum": Entry("chunk_einsum", finite="fc"),
    "reductions.chunk_min": Entry("extreme", ("amin",)),
    "reductions.chunk_max": Entry("extreme", ("amax",)),
    "reductions.mean_chunk": Entry("mean_chunk"),
    "reductions.moment_chunk": Entry("moment_chunk"),
    "core._enforce_dtype": Entry("enforce_dtype"),
    "core._concatenate2": Entry("concatenate", is_light=True),
    "chunk.astype": Entry("astype", is_light=True),
    "chunk.getitem": Entry("getitem", is_light=True),
}

TABLE: dict[Any, Entry] = {
    **{ufunc: Entry("elementwise", (ufunc,)) for ufunc in UFUNCS},
    **{symbol: Entry("elementwise", (ufunc,)) for symbol, ufunc in OPERATORS.items()},
    operator.pow: Entry("power", (True,)),
    np.power: Entry("power", (False,)),
    np.where: Entry("where"),
    np.sum: Entry("total"),
    np.nansum: Entry("total_of_numbers"),
    np.min: Entry("extreme", ("amin",)),
    np.max: Entry("extreme", ("amax",)),
    np.any: Entry("truth", ("any",)),
    np.all: Entry("truth", ("all",)),
    **{
        getattr(np.fft, name + ending): Entry(f"fft{ending}", (name,), finite="fc")
        for name in ("fft", "ifft", "rfft", "irfft")
        for ending in ("", "2", "n")
    },
    np.real: Entry("real", is_light=True),
    np.imag: Entry("imag", is_light=True),
    np.transpose: Entry("transpose", is_light=True),
    operator.getitem: Entry("getitem", is_light=True),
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
