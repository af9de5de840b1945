"""Joins the results of a call's pieces as they arrive, so that the result exists only once."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimtab.errors import UsageError
from trimtab.values import arrays, columns, tree
from trimtab.values.split import OTHER_WAYS, is_result_rows

_NOTHING: Any = object()


class _Column:
    """Stands in the total for a result of another library's, which is joined all at once."""

    def __init__(self, kind: columns.Kind, cls: type) -> None:
        self.kind, self.cls = kind, cls
        self.parts: dict[int, Any] = {}


class Joiner:
    def __init__(self, how: str | Callable[..., Any], axis: int, rows: int) -> None:
        self.rows = self._rows_left = rows
        self.lock = threading.Lock()
        self.total: Any = _NOTHING
        self._how, self._axis = how, axis
        self._parts: dict[int, Any] = {}
        #: For each place whose total is kept in float32: the parts' own type.
        self._narrow: dict[tuple[Any, ...], Any] = {}
        self._has_columns = False

    def add(self, start: int, rows: int, part: Any) -> None:
        """Pieces arrive in any order. Call with the lock held."""
        if callable(self._how):
            self._parts[start] = part
        else:
            self.total = self._merge(part, slice(start, start + rows))
            self._rows_left -= rows
            if self._narrow and not self._rows_left:
                self.total = self._narrowed()
            if self._has_columns and not self._rows_left:
                self.total = tree.substitute(self.total, self._joined)

    def result(self) -> Any:
        """The joined value, or for a function the list of parts to give it."""
        if callable(self._how):
            return [self._parts[start] for start in sorted(self._parts)]
        return self.total

    def _joined(self, leaf: Any, kind: str) -> Any:
        if not isinstance(leaf, _Column):
            return leaf
        assert leaf.kind.join is not None
        parts = [leaf.parts[start] for start in sorted(leaf.parts)]
        return leaf.kind.join(parts, columns.axis_of(leaf.kind.shape(parts[0]), self._axis) or 0)

    def _collect(self, total: Any, part: Any, kind: columns.Kind, start: int) -> _Column:
        column = _Column(kind, type(part)) if total is _NOTHING else total
        if column.cls is not type(part):
            raise UsageError(f"the pieces returned different sorts of value. {OTHER_WAYS}")
        axis = columns.axis_of(kind.shape(part), self._axis) or 0
        column.parts[start], self._has_columns = kind.place(part, axis, start), True
        return column

    def _narrowed(self) -> Any:
        path: list[Any] = []

        def narrowed(node: Any, kind: str) -> Any:
            if (dtype := self._narrow.get(tuple(path))) is None:
                return tree.OPEN if kind in tree.CONTAINERS else node
            return arrays.of(node).cast(node, dtype) if arrays.is_array(kind) else dtype.type(node)

        return tree.walk(self.total, narrowed, path=path)

    def _merge(self, part: Any, rows: slice) -> Any:
        path: list[Any] = []
        #: For each container on the path, what the total has in it, by key.
        totals: list[dict[Any, Any]] = []

        def visit(node: Any, kind: str) -> Any:
            del totals[len(path) :]
            total = totals[-1][path[-1]] if path else self.total
            is_first = total is _NOTHING
            if not is_first and (
                tree.kind_of(total) is not kind or (total is None) != (node is None)
            ):
                raise UsageError(f"the pieces returned different sorts of value. {OTHER_WAYS}")
            if node is None:
                return None
            if self._how == "concat" and is_result_rows(node, kind):
                total = [None] * self.rows if is_first else total
                total[rows] = node
                return total
            if kind not in tree.CONTAINERS:
                if self._how == "concat":
                    if (column := columns.joinable(node, kind)) is not None:
                        return self._collect(total, node, column, rows.start)
                    return self._concatenate(total, node, rows)
                node = self._widened(node, kind, tuple(path), is_first=is_first)
                if self._how == "mean":
                    node = node * ((rows.stop - rows.start) / self.rows)
                return node if is_first else _add(total, node)
            if isinstance(node, Counter) and self._how == "sum":
                total = type(node)() if is_first else total
                total.update(node)  # A key that a piece lacks counts as zero.
                return total
            names = tree.keys(node, kind)
            so_far = dict.fromkeys(names, _NOTHING)
            if not is_first:
                so_far = dict(zip(tree.keys(total, kind), tree.children(total, kind), strict=True))
            if so_far.keys() != set(names):
                raise UsageError(f"the pieces returned different keys or lengths. {OTHER_WAYS}")
            totals.append(so_far)
            return tree.OPEN

        return tree.walk(part, visit, path=path)

    def _widened(self, part: Any, kind: str, place: tuple[Any, ...], *, is_first: bool) -> Any:
        """In half precision, a total stops growing once it is a few hundred times a part."""
        if arrays.is_array(kind):
            wide = arrays.of(part).widen(part)
        else:
            wide = np.float32(part) if isinstance(part, np.float16) else part
        if wide is not part and is_first:
            self._narrow[place] = part.dtype
        elif wide is part and self._narrow and hasattr(part, "dtype"):
            self._narrow.pop(place, None)
        return wide

    def _concatenate(self, total: Any, part: Any, rows: slice) -> Any:
        axis = self._axis % part.ndim
        shape = (*part.shape[:axis], self.rows, *part.shape[axis + 1 :])
        if total is _NOTHING:
            total = arrays.of(part).empty(part, shape)
        elif tuple(total.shape) != shape:
            raise UsageError(
                f"the pieces returned shapes that differ off the split axis: {tuple(part.shape)}"
                f" cannot be part of {tuple(total.shape)}. If the length depends on the rows, as"
                " that of generated text does, pad it to a fixed one inside the task, or return a"
                f" list with a text or a list for each row. {OTHER_WAYS}"
            )
        elif total.dtype != part.dtype:
            total = arrays.of(total).promote(total, part.dtype)
        total[(slice(None),) * axis + (rows,)] = part
        return total


def _add(total: Any, part: Any) -> Any:
    """`+` would broadcast other shapes, leave out or blank other labels, and chain sequences."""
    if isinstance(part, Sequence):
        raise UsageError(f"the pieces' {type(part).__name__}s cannot be added up. {OTHER_WAYS}")
    shapes = [tuple(getattr(each, "shape", ())) for each in (total, part)]
    if all(shapes) and shapes[0] != shapes[1]:
        raise UsageError(f"the pieces returned shapes {shapes[0]} and {shapes[1]}. {OTHER_WAYS}")
    if not all(a.equals(b) for a, b in zip(_labels(total), _labels(part), strict=False)):
        raise UsageError(
            "the pieces returned different labels. Reindex them inside the task, or return a"
            f" Counter. {OTHER_WAYS}"
        )
    return total + part


def _labels(value: Any) -> list[Any]:
    """Those of pandas and of xarray."""
    package = type(value).__module__.partition(".")[0]
    if package == "xarray":
        return list(getattr(value, "indexes", {}).values())
    return list(getattr(value, "axes", ())) if package == "pandas" else []
