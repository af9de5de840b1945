"""Cuts split arguments into rows, and joins the results of the pieces."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trimtab.errors import UsageError
from trimtab.runtime import tree
from trimtab.runtime.survey import Survey
from trimtab.runtime.tree import ARRAY, CONTAINERS, LIST, TENSOR, TUPLE

_OTHER_WAYS = "Say how pieces are joined with combine='sum', 'mean' or a function."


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


def check_result(result: Any, axis: int, rows: int, name: str, path: str = "the result") -> None:
    """Raise unless `result` could be concatenated with those of other pieces."""
    kind = tree.kind_of(result)
    if kind is TENSOR or kind is ARRAY:
        if -result.ndim <= axis < result.ndim and result.shape[axis] == rows:
            return
        found = f"has shape {tuple(result.shape)}"
    elif _is_result_rows(result, kind):
        if len(result) == rows:
            return
        found = f"has {len(result)} items"
    elif kind in CONTAINERS:
        for key, child in zip(tree.keys(result, kind), tree.children(result, kind), strict=True):
            check_result(child, axis, rows, name, f"{path}[{key!r}]")
        return
    elif result is None:
        return
    else:
        found = f"is a single {type(result).__name__}"
    raise UsageError(
        f"{name}() was given {rows} rows along axis {axis}, but {path} {found}, so the results of"
        f" pieces could not be concatenated. {_OTHER_WAYS}"
    )


def combine(how: str | Callable[..., Any], parts: list[Any], rows: list[int], axis: int) -> Any:
    if callable(how):
        return how(parts)  # Even for one part, since it may give something of another sort.
    if len(parts) == 1:
        return parts[0]
    if how == "concat":
        return _leafwise(parts, lambda leaves: _concat(leaves, axis), rows_are_leaves=True)
    if how == "sum":
        return _leafwise(parts, _sum)
    shares = [count / sum(rows) for count in rows]
    return _leafwise(parts, lambda leaves: _sum(list(map(operator.mul, leaves, shares))))


def _is_rows(value: Any, kind: str) -> bool:
    """A list of texts or of token lists is a column of rows. One that holds arrays is not."""
    if kind is TUPLE:
        is_flat = all(tree.kind_of(item) not in CONTAINERS for item in value)
        return is_flat and not hasattr(value, "_fields") and _has_no_arrays(value)
    return isinstance(value, range) or (kind is LIST and _has_no_arrays(value))


def _is_result_rows(value: Any, kind: str) -> bool:
    # A tuple is how a function returns several things.
    return kind is LIST and _has_no_arrays(value)


def _has_no_arrays(value: Any) -> bool:
    return not Survey(value).loose


def _leafwise(
    parts: list[Any], join: Callable[[list[Any]], Any], *, rows_are_leaves: bool = False
) -> Any:
    first = parts[0]
    kind = tree.kind_of(first)
    if all(part is None for part in parts):
        return None
    if any(part is None or tree.kind_of(part) is not kind for part in parts):
        raise UsageError(f"the pieces returned different sorts of value. {_OTHER_WAYS}")
    if kind not in CONTAINERS or (rows_are_leaves and _is_result_rows(first, kind)):
        return join(parts)
    names = tree.keys(first, kind)
    columns = [dict(zip(tree.keys(p, kind), tree.children(p, kind), strict=True)) for p in parts]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise UsageError(f"the pieces returned different keys or lengths. {_OTHER_WAYS}")
    joined = [
        _leafwise([column[name] for column in columns], join, rows_are_leaves=rows_are_leaves)
        for name in names
    ]
    return tree.rebuild(first, kind, joined)


def _concat(leaves: list[Any], axis: int) -> Any:
    if isinstance(leaves[0], list):
        return [row for leaf in leaves for row in leaf]
    if isinstance(leaves[0], np.ndarray):
        masked = isinstance(leaves[0], np.ma.MaskedArray)
        return (np.ma.concatenate if masked else np.concatenate)(leaves, axis)
    return sys.modules["torch"].cat(leaves, axis)


def _sum(leaves: list[Any]) -> Any:
    return functools.reduce(operator.add, leaves)
