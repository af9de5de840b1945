"""Cuts split arguments into rows, and checks that results have them."""

import mmap
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trimtab.devices import system
from trimtab.errors import UsageError
from trimtab.values import tree
from trimtab.values.contents import Contents
from trimtab.values.overlap import extent
from trimtab.values.tree import ARRAY, CONTAINERS, LIST, TENSOR, TUPLE

OTHER_WAYS = "Say how pieces are joined with combine='sum', 'mean' or a function."
_LEAVE_OUT = f"Return only the parts that have those rows, if the rest is not needed. {OTHER_WAYS}"
_FROM_THE_END = "If the rows are on the last axis of both, give the axis in split= as -1."
_ONE_ROW = "A piece may have just one row, whose axis squeeze() would remove."
_JOIN_LISTS = (
    "A list that holds arrays is taken as several results. If it has an item for each row, pass"
    " combine=lambda parts: sum(parts, [])."
)


def lengths(value: Any, axis: int, path: str) -> Iterator[tuple[str, int]]:
    """The number of rows in each thing that would be cut, with its name."""
    kind = tree.kind_of(value)
    if kind is TENSOR or kind is ARRAY:
        if not value.ndim:
            return
        if not -value.ndim <= axis < value.ndim:
            raise UsageError(f"split=: {path} has shape {tuple(value.shape)}, so no axis {axis}")
        yield path, value.shape[axis]
    elif _is_rows(value, kind):
        yield path, len(value)
    elif kind in CONTAINERS:
        for key, child in zip(tree.keys(value, kind), tree.children(value, kind), strict=True):
            yield from lengths(child, axis, f"{path}[{key!r}]")


def cut(value: Any, axis: int, rows: slice) -> Any:
    kind = tree.kind_of(value)
    if kind is TENSOR or kind is ARRAY:
        return value[(slice(None),) * (axis % value.ndim) + (rows,)] if value.ndim else value
    if _is_rows(value, kind):
        return value[rows]
    if kind in CONTAINERS:
        return tree.rebuild(value, kind, [cut(c, axis, rows) for c in tree.children(value, kind)])
    return value


def check_result(
    result: Any, axis: int, rows: int, name: str, path: str = "the result", advice: str = OTHER_WAYS
) -> None:
    """Raise unless `result` could be concatenated with those of other pieces."""
    kind = tree.kind_of(result)
    if kind is TENSOR or kind is ARRAY:
        if -result.ndim <= axis < result.ndim and result.shape[axis] == rows:
            return
        found = f"has shape {tuple(result.shape)}"
        if axis > 0 and result.shape[-1:] == (rows,):
            advice = _FROM_THE_END
        elif rows == 1:
            advice = f"{_ONE_ROW} {advice}"
    elif is_result_rows(result, kind):
        if len(result) == rows:
            return
        found = f"has {len(result)} items"
    elif kind in CONTAINERS:
        within = _JOIN_LISTS if kind is LIST and len(result) == rows else _LEAVE_OUT
        for key, child in zip(tree.keys(result, kind), tree.children(result, kind), strict=True):
            inner = advice if advice is _JOIN_LISTS else within
            check_result(child, axis, rows, name, f"{path}[{key!r}]", inner)
        return
    elif result is None:
        return
    else:
        found = f"is a single {type(result).__name__}"
    raise UsageError(
        f"{name}() was given {rows} rows along axis {axis}, but {path} {found}, so the results of"
        f" pieces could not be concatenated. {advice}"
    )


def check_addable(result: Any, combine: str, name: str, path: str = "the result") -> None:
    """Raise unless `result` could be added to those of other pieces."""
    kind = tree.kind_of(result)
    if kind in CONTAINERS:
        if not {int, float}.issuperset(map(type, children := tree.children(result, kind))):
            for key, child in zip(tree.keys(result, kind), children, strict=True):
                check_addable(child, combine, name, f"{path}[{key!r}]")
    elif isinstance(result, str | bytes) or not (result is None or hasattr(result, "__add__")):
        raise UsageError(
            f"{name}() has combine={combine!r}, but {path} is a {type(result).__name__}, which"
            " cannot be added up over pieces. Leave it out, or give combine= a function."
        )


def explain_mismatch(
    error: BaseException, name: str, rows: int, whole: int, cut: list[str]
) -> None:
    """An argument that was left out of `split` goes unnoticed until the call is cut."""
    is_of_shapes = isinstance(error, RuntimeError | ValueError | IndexError)
    if is_of_shapes and re.search(rf"\b{whole}\b", str(error)):
        error.add_note(
            f"trimtab ran {name}() on {rows} of the {whole} rows of {', '.join(cut)}. Name in"
            " split= every parameter that has those rows."
        )


def _is_rows(value: Any, kind: str) -> bool:
    """A list of texts or of token lists is a column of rows. One that holds arrays is not."""
    if kind is TUPLE:
        is_flat = all(tree.kind_of(item) not in CONTAINERS for item in value)
        return is_flat and not hasattr(value, "_fields") and _has_no_arrays(value)
    return isinstance(value, range) or (kind is LIST and _has_no_arrays(value))


def is_result_rows(value: Any, kind: str) -> bool:
    # A tuple is how a function returns several things.
    return kind is LIST and _has_no_arrays(value)


def _has_no_arrays(value: Any) -> bool:
    return not Contents(value).loose


def forget_pages(piece: Any) -> None:
    """Keep the finished rows of a memory-mapped file from adding up in this process's memory."""
    for array in Contents(piece).arrays:
        # Copy-on-write pages are the only place where their changes are kept.
        if isinstance(array, np.memmap) and array.mode != "c" and (where := extent(array)):
            mapping: Any = array
            while isinstance(mapping, np.ndarray):
                mapping = mapping.base
            if isinstance(mapping, mmap.mmap):
                origin = np.frombuffer(mapping, np.uint8).ctypes.data
                system.unmap_pages(mapping, where.low - origin, where.high - origin)
