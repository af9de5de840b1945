"""Joins the results of a call's pieces as they arrive, so that the result exists only once."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from trimtab.errors import UsageError
from trimtab.values import tree
from trimtab.values.reachable import Snapshot
from trimtab.values.split import OTHER_WAYS, is_result_rows

_NOTHING: Any = object()


class Joiner:
    def __init__(self, how: str | Callable[..., Any], axis: int, rows: int) -> None:
        self.rows = rows
        self.lock = threading.Lock()
        self.total: Any = _NOTHING
        #: [parameter, its pieces' gradients, how they cleared its old one], by its id.
        self.gradients: dict[int, list[Any]] = {}
        #: The settings that those pieces filled in, as (object, attribute, text).
        self.settings: list[tuple[Any, str, str]] = []
        self.strangers: Snapshot | None = None
        #: What the first piece to add gradients found, and the others must find too.
        self.facts: dict[str, list[Any]] = {}
        self._how, self._axis = how, axis
        self._parts: dict[int, Any] = {}

    def add(self, start: int, rows: int, part: Any) -> None:
        """Pieces arrive in any order. Call with the lock held."""
        if callable(self._how):
            self._parts[start] = part
        else:
            self.total = self._merge(self.total, part, slice(start, start + rows))

    def result(self) -> Any:
        """The joined value, or for a function the list of parts to give it."""
        if callable(self._how):
            return [self._parts[start] for start in sorted(self._parts)]
        return self.total

    def _merge(self, total: Any, part: Any, rows: slice) -> Any:
        kind, is_first = tree.kind_of(part), total is _NOTHING
        if not is_first and (tree.kind_of(total) is not kind or (total is None) != (part is None)):
            raise UsageError(f"the pieces returned different sorts of value. {OTHER_WAYS}")
        if part is None:
            return None
        if self._how == "concat" and isinstance(part, list) and is_result_rows(part, kind):
            total = [None] * self.rows if is_first else total
            total[rows] = part
            return total
        if kind not in tree.CONTAINERS:
            return self._leaf(total, part, rows)
        if isinstance(part, Counter) and self._how == "sum" and not is_first:
            total.update(part)  # A key that a piece lacks counts as zero.
            return total
        names = tree.keys(part, kind)
        so_far = dict.fromkeys(names, _NOTHING)
        if not is_first:
            so_far = dict(zip(tree.keys(total, kind), tree.children(total, kind), strict=True))
        if so_far.keys() != set(names):
            raise UsageError(f"the pieces returned different keys or lengths. {OTHER_WAYS}")
        children = zip(names, tree.children(part, kind), strict=True)
        return tree.rebuild(part, kind, [self._merge(so_far[n], c, rows) for n, c in children])

    def _leaf(self, total: Any, part: Any, rows: slice) -> Any:
        if self._how != "concat":
            if self._how == "mean":
                part = part * ((rows.stop - rows.start) / self.rows)
            return part if total is _NOTHING else total + part
        axis = self._axis % part.ndim
        shape = (*part.shape[:axis], self.rows, *part.shape[axis + 1 :])
        if total is _NOTHING:
            total = _empty_like(part, shape)
        elif tuple(total.shape) != shape:
            raise UsageError(
                f"the pieces returned shapes that differ off the split axis: {tuple(part.shape)}"
                f" cannot be part of {tuple(total.shape)}. If the length depends on the rows, as"
                " that of generated text does, pad it to a fixed one inside the task, or return a"
                f" list with a text or a list for each row. {OTHER_WAYS}"
            )
        elif total.dtype != part.dtype:
            total = _promoted(total, part.dtype)
        total[(slice(None),) * axis + (rows,)] = part
        return total


def _empty_like(part: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(part, np.ndarray):
        return np.empty_like(part, shape=shape, subok=isinstance(part, np.ma.MaskedArray))
    return part.new_empty(shape)


def _promoted(total: Any, dtype: Any) -> Any:
    if isinstance(total, np.ndarray):
        return total.astype(np.result_type(total.dtype, dtype), copy=False)
    return total.to(sys.modules["torch"].promote_types(total.dtype, dtype))
