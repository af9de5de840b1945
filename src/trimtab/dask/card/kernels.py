"""NumPy's operations, on tensors. A kernel takes the arguments of the function that it stands for.

NumPy decides every result's dtype, and operands are cast first, so PyTorch's own promotion plays no
part. A kernel never writes to its arguments. Whatever it raises, the task is run again on the CPU,
so the errors that a program sees are NumPy's.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from dask.array import reductions
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from trimtab.dask.card.table import DTYPES, UFUNCS, Unsupported, UnsupportedType, entry_of

_TORCH = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_NUMPY = {theirs: ours for ours, theirs in _TORCH.items()}

Axes = int | Sequence[int] | None


def dtype_of(x: Any) -> np.dtype[Any]:
    if isinstance(x, Tensor):
        return _NUMPY[x.dtype]
    if isinstance(x, np.generic) or type(x) in (bool, int, float, complex):
        return np.asarray(x).dtype
    raise Unsupported(f"on a {type(x).__name__}")


def _is_weak(x: Any) -> bool:
    """Python's numbers take the precision of the arrays beside them."""
    return type(x) in (int, float, complex)


def _require(dtype: np.dtype[Any], kinds: str = "biufc") -> None:
    if dtype not in _TORCH or dtype.kind not in kinds:
        raise UnsupportedType(f"on {dtype}")


def _array(x: Any) -> Tensor:
    if not isinstance(x, Tensor) or not x.ndim:
        raise Unsupported("on a single number")
    return x


def _cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    _require(dtype)
    # What NaN becomes as an integer depends on the machine, and dropping an imaginary part warns.
    if dtype.kind not in {"f": "bfc", "c": "c"}.get(dtype_of(x).kind, "biufc"):
        raise UnsupportedType(f"from {dtype_of(x)} to {dtype}")
    return x.to(_TORCH[dtype])


def _operands(values: Sequence[Any], dtypes: Sequence[np.dtype[Any]]) -> list[Tensor]:
    """Numbers become tensors too, since CUDA divides by a host's number through its reciprocal."""
    devices = [x.device for x in values if isinstance(x, Tensor)]
    if not devices:
        raise Unsupported("on a single number")
    made = []
    for x, dtype in zip(values, dtypes, strict=True):
        if isinstance(x, Tensor):
            made.append(_cast(x, dtype))
            continue
        _require(dtype)
        if type(x) is int and not -(1 << 63) <= x < 1 << 63:
            raise Unsupported("with so great an integer")
        with np.errstate(all="raise"):
            number = np.array(x, dtype).item()
        made.append(torch.full((), number, dtype=_TORCH[dtype], device=devices[0]))
    return made


# Memory order. A function that is given a chunk may rely on it, as `view` and compiled code do.


def _in_order(x: Tensor, strides: Sequence[int]) -> Tensor:
    """With its axes nested as those strides are. It is copied only if they are not yet."""
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
    return x.permute(order).contiguous().permute([order.index(a) for a in range(x.ndim)])


def _in_order_of(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Where operands disagree, PyTorch follows the first. NumPy's iterator says what NumPy does."""
    if all(x.is_contiguous() for x in operands):
        return result.contiguous()
    never_read = [
        as_strided(np.empty(1, np.uint8), [min(n, 2) for n in x.shape], x.stride())
        for x in operands
    ]
    return _in_order(result, np.nditer([*never_read, None], ["zerosize_ok"]).operands[-1].strides)


# Element by element.


def _loop(ufunc: np.ufunc, values: Sequence[Any], kinds: str) -> list[Tensor]:
    if len(values) != ufunc.nin:
        raise Unsupported("with out=")
    given = [type(x) if _is_weak(x) else dtype_of(x) for x in values]
    dtypes = ufunc.resolve_dtypes((*given, None))[:-1]
    # On scalars, operators warn when integers overflow, and may give Python's complex numbers.
    is_single = not any(isinstance(x, Tensor) and x.ndim for x in values)
    for dtype in dtypes:
        _require(dtype, kinds)
        if is_single and dtype.kind not in "bf":
            raise Unsupported("on a single number")
        if dtype != dtypes[0]:
            raise Unsupported(f"on {dtypes[0]} and {dtype}")
    return _operands(values, dtypes)


def elementwise(ufunc: np.ufunc, *values: Any) -> Tensor:
    name, kinds = UFUNCS[ufunc]
    operands, function = _loop(ufunc, values, kinds), getattr(torch, name)
    if operands[0].is_complex() and name in ("add", "sub", "neg"):
        # PyTorch multiplies by one on the way, which turns the other part of an infinity into NaN.
        real, imag = [x.real for x in operands], [x.imag for x in operands]
        return _in_order_of(torch.complex(function(*real), function(*imag)), operands)
    return _in_order_of(function(*operands), operands)


def power(is_operator: bool, base: Any, exponent: Any) -> Tensor:
    """NumPy has short cuts for some exponents, whose special values differ from those of `pow`."""
    if not _is_weak(exponent):
        raise Unsupported("with an exponent that is no Python number")
    if dtype_of(_array(base)).kind in "iu" and type(exponent) is int and exponent == 2:
        return base.square()  # type: ignore[no-any-return]
    _require(dtype_of(base), "f")
    x, y = _loop(np.power, (base, exponent), "f")
    if exponent == 2:
        return x.square()
    if exponent == 0.5 and is_operator:
        return x.sqrt()
    if abs(exponent - 0.5) < 1e-6:  # It may be a half once it has been rounded.
        raise Unsupported("with this exponent")
    return torch.pow(x, y)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    dtype = np.result_type(*(each if _is_weak(each) else dtype_of(each) for each in (x, y)))
    if dtype.kind in "fc" and any(type(each) is int and abs(each) > 1 << 53 for each in (x, y)):
        raise Unsupported("with so great an integer")  # It would be rounded twice.
    condition, x, y = _operands((_array(condition), x, y), (np.dtype(bool), dtype, dtype))
    return _in_order_of(torch.where(condition, x, y), (condition, x, y))


def enforce_dtype(*values: Any, enforce_dtype: Any, enforce_dtype_function: Any) -> Tensor:
    """Dask puts this around an operation that takes the result of a whole reduction."""
    entry = entry_of(enforce_dtype_function, {})
    assert entry is not None
    result: Tensor = globals()[entry.kernel](*entry.given, *values)
    if dtype_of(result) != enforce_dtype:
        raise UnsupportedType(f"to {enforce_dtype}")
    return result


# Rearranging and converting.


def astype(x: Any, astype_dtype: Any, copy: bool = True) -> Tensor:
    dtype = np.dtype(astype_dtype)
    if dtype.metadata:
        raise Unsupported("to a dtype with metadata")
    return _cast(_array(x), dtype)


def real(x: Any) -> Tensor:
    return _array(x).real


def imag(x: Any) -> Tensor:
    return _array(x).imag if _array(x).is_complex() else torch.zeros_like(x)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    return _array(x).permute(tuple(reversed(range(x.ndim)) if axes is None else axes))


def getitem(x: Any, index: Any) -> Tensor:
    parts = index if type(index) is tuple else (index,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        raise Unsupported("with an index that is no slice")
    if any(type(part) is slice and (part.step or 1) < 0 for part in parts):
        raise Unsupported("with a negative step")
    # NumPy checks the index, on an array that takes no memory.
    np.broadcast_to(0, _array(x).shape)[parts]
    return _array(x[parts])


def concatenate(arrays: Any, axes: Sequence[int] = ()) -> Tensor:
    if not isinstance(arrays, list | tuple):
        return _array(arrays)
    parts = [concatenate(a, axes[1:]) if len(axes) > 1 else _array(a) for a in arrays]
    dtype = np.result_type(*map(dtype_of, parts))
    parts, axis = [_cast(part, dtype) for part in parts], axes[0]
    if len(parts) == 1 and -parts[0].ndim <= axis < parts[0].ndim:
        return parts[0]
    if all(part.shape[axis] == 1 for part in parts):
        # They are about to be reduced, which is far quicker if each stays in one block.
        return torch.stack([part.squeeze(axis) for part in parts]).movedim(0, axis)
    return torch.cat(parts, axis)


# Reductions.


def _axes(x: Any, axis: Axes) -> tuple[int, ...]:
    ndim = _array(x).ndim
    axes = np.lib.array_utils.normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)
    if not axes:  # To PyTorch, that means all.
        raise Unsupported("over no axis")
    return tuple(axes)


def _reduced(result: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    result = _in_order(result, x.stride())
    return result if keepdims else result.squeeze(axes)


def total(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    axes = _axes(x, axis)
    dtype = np.zeros(1, dtype_of(x)).sum().dtype if dtype is None else np.dtype(dtype)
    _require(dtype, "iufc")
    if all(x.shape[each] == 1 for each in axes):  # As after each product. A reduction is slower.
        return _cast(x if keepdims else x.squeeze(axes), dtype).add(0)
    return _reduced(_cast(x, dtype).sum(axes, keepdim=True, dtype=_TORCH[dtype]), x, axes, keepdims)


def total_of_numbers(
    x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    if dtype_of(_array(x)).kind in "fc":
        x = torch.where(x.isnan(), x.new_zeros(()), x)
    return total(x, axis, dtype, keepdims=keepdims)


def extreme(name: str, x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    _require(dtype_of(x), "iuf")
    axes = _axes(x, axis)
    return _reduced(getattr(torch, name)(x, axes, keepdim=True), x, axes, keepdims)


def truth(name: str, x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    axes = _axes(x, axis)
    result = getattr(torch, name)(_cast(x, np.dtype(bool)), axes, keepdim=True)
    return _reduced(result, x, axes, keepdims)


def _count_and_sum(x: Any, summing: Any, counting: Any, axis: Axes) -> tuple[Tensor, Any]:
    """Dask passes the functions that tell `mean` from `nanmean`."""
    axes = _axes(x, axis)
    if summing is np.nansum and counting is reductions.nannumel:
        return total(~x.isnan(), axes, keepdims=True), total_of_numbers
    if summing is not np.sum or counting is not reductions.numel:
        raise Unsupported("with a sum of its own")
    if axis is not None and np.min(axis) < 0:
        raise Unsupported("over a negative axis")  # Dask counts those otherwise.
    shape = [1 if each in axes else length for each, length in enumerate(x.shape)]
    count = math.prod(x.shape[each] for each in axes)
    return torch.full(shape, count, dtype=torch.int64, device=x.device), total


def mean_chunk(
    x: Any,
    sum: Any = np.sum,
    numel: Any = reductions.numel,
    dtype: Any = "f8",
    *,
    axis: Axes,
    keepdims: bool,
) -> dict[str, Tensor]:
    if keepdims is not True or dtype is None:
        raise Unsupported("with these arguments")
    _require(np.dtype(dtype), "fc")
    count, add_up = _count_and_sum(x, sum, numel, axis)
    return {"n": _cast(count, np.dtype(dtype)), "total": add_up(x, axis, dtype, keepdims=True)}


def moment_chunk(
    x: Any,
    order: int = 2,
    sum: Any = np.sum,
    numel: Any = reductions.numel,
    dtype: Any = "f8",
    *,
    implicit_complex_dtype: bool = False,
    axis: Axes,
    keepdims: bool,
) -> dict[str, Tensor]:
    _require(dtype_of(x), "iuf")
    if order != 2 or implicit_complex_dtype or keepdims is not True or dtype is None:
        raise Unsupported("with these arguments")
    _require(np.dtype(dtype), "f")
    count, add_up = _count_and_sum(x, sum, numel, axis)
    summed = add_up(x, axis, dtype, keepdims=True)
    deviation = elementwise(np.subtract, x, elementwise(np.true_divide, summed, count))
    moment = add_up(deviation.square(), axis, dtype, keepdims=True)
    return {"total": summed, "n": count, "M": moment[..., None]}


# Products.


def _factors(*values: Any) -> list[Tensor]:
    dtype = np.result_type(*(dtype_of(_array(x)) for x in values))
    _require(dtype, "fc")  # CUDA has no product of integers.
    if dtype.char in "fF" and _rounds_factors():
        raise UnsupportedType(f"on {dtype} while PyTorch may use TF32")
    return [_cast(x, dtype) for x in values]


def _rounds_factors() -> bool:
    # Since torch 2.9, the old flag raises if the program has used the new one.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision not in ("ieee", "none")


def chunk_matmul(a: Any, b: Any) -> Tensor:
    return _array(torch.matmul(*_factors(a, b))).contiguous()[..., None, :]


def add_products(
    parts: Any, axis: Sequence[int], dtype: Any = None, keepdims: bool | None = None
) -> Tensor:
    if type(parts) is list:
        if len(parts) > 1 and dtype is not None:
            if not all(np.can_cast(dtype_of(part), dtype, "same_kind") for part in parts):
                raise Unsupported(f"to {dtype}")
            parts = [_cast(_array(part), np.dtype(dtype)) for part in parts]
        parts = reduce(lambda a, b: elementwise(np.add, a, b), parts)
    if keepdims:
        return _array(parts)
    if parts.shape[axis[0]] != 1:
        raise Unsupported("on chunks of this shape")
    return _array(parts.squeeze(axis[0]))


def chunk_tensordot(a: Any, b: Any, axes: Sequence[Sequence[int]], is_sparse: bool) -> Tensor:
    a, b = _factors(a, b)
    # PyTorch would broadcast an axis of length one.
    if is_sparse or [a.shape[i] for i in axes[0]] != [b.shape[i] for i in axes[1]]:
        raise Unsupported("on chunks of this shape")
    product = torch.tensordot(a, b, (list(axes[0]), list(axes[1])))
    index: list[slice | None] = [slice(None)] * product.ndim
    for axis in sorted(axes[0]):
        index.insert(axis, None)
    return _array(product[tuple(index)])


def chunk_einsum(
    *operands: Any, subscripts: str, ncontract_inds: int, kernel_dtype: Any, optimize: Any = False
) -> Tensor:
    # To optimise, NumPy may sum some of them in their own, lower precision.
    is_mixed = optimize is not False and len(set(map(dtype_of, operands))) > 1
    if kernel_dtype is not None or is_mixed:
        raise Unsupported("with several dtypes")
    product = torch.einsum(subscripts, *_factors(*operands)).contiguous()
    return _array(product.reshape(product.shape + (1,) * ncontract_inds))


# Fourier transforms.


def fft(name: str, x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    dtype = dtype_of(_array(x))
    if dtype.kind in "biu":
        dtype = np.dtype(np.float64)
    if name != "rfft":
        dtype = np.result_type(dtype, np.complex64)
    _require(dtype, "f" if name == "rfft" else "c")
    is_single = dtype.char in "fF"
    # NumPy does these in double precision, and rounds the result. Those that it scales, it does in
    # single precision, with errors in the small elements that no other algorithm repeats.
    if is_single and (norm or "backward") != ("forward" if name[0] == "i" else "backward"):
        raise UnsupportedType("in single precision")
    strides, x = x.stride(), _cast(x, np.result_type(dtype, np.float64))
    if name == "irfft":
        # NumPy ignores the imaginary parts that a real signal cannot have. cuFFT may not.
        n = 2 * (x.shape[axis] - 1) if n is None else n
        x = x.clone()
        x.imag.select(axis, 0).zero_()
        if n % 2 == 0 and 0 <= n // 2 < x.shape[axis]:
            x.imag.select(axis, n // 2).zero_()
    if n is not None and n < 1:
        raise Unsupported("of no points")
    result: Tensor = getattr(torch.fft, name)(x, n, axis, norm)
    if is_single:
        result = result.to(torch.float32 if name == "irfft" else torch.complex64)
    return _in_order(result.resolve_conj(), strides)


def fftn(
    name: str, x: Any, s: Sequence[int] | None = None, axes: Axes = None, norm: str | None = None
) -> Tensor:
    """One axis at a time, as NumPy does."""
    if s is not None and (axes is None or None in s):
        raise Unsupported("with these arguments")  # NumPy warns of them.
    every = _axes(x, axes)
    *others, last = zip([None] * len(every) if s is None else s, every, strict=True)
    if name == "irfft":
        for n, axis in others:
            x = fft("ifft", x, n, axis, norm)
        return fft(name, x, *last, norm)
    result = fft(name, x, *last, norm)
    for n, axis in reversed(others):
        result = fft(name.removeprefix("r"), result, n, axis, norm)
    return result


def fft2(
    name: str,
    x: Any,
    s: Sequence[int] | None = None,
    axes: Axes = (-2, -1),
    norm: str | None = None,
) -> Tensor:
    return fftn(name, x, s, axes, norm)
