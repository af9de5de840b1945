"""Which rows a piece of a stencil gets, and which of them it keeps.

A piece's *own* rows are those that it computes. Its *window* adds the halo on each side. A periodic
window may begin below 0 or end past the last row, and then wraps around.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trimtab.errors import UsageError
from trimtab.values import arrays, columns, split, survey, tree
from trimtab.values.files import index
from trimtab.values.ranges import Ranges


class Halo(NamedTuple):
    #: The rows on each side that a row depends on, and those of the whole call.
    width: int
    rows: int
    periodic: bool

    def window(self, own: slice) -> slice:
        start, stop = own.start - self.width, own.stop + self.width
        return slice(start, stop) if self.periodic else slice(max(0, start), min(self.rows, stop))

    def inner(self, own: slice) -> slice:
        """Where the own rows are in their window."""
        start = self.window(own).start
        return slice(own.start - start, own.stop - start)

    def segments(self, own: slice) -> list[slice]:
        """The window, as slices of the whole."""
        window, found = self.window(own), []
        position = window.start
        while position < window.stop:
            start = position % self.rows
            stop = min(self.rows, start + window.stop - position)
            found.append(slice(start, stop))
            position += stop - start
        return found

    def positions(self, own: slice) -> Any:
        """The same as one index: a slice, or an array if the window wraps around."""
        first, *rest = self.segments(own)
        return np.r_[first, *rest] if rest else first

    def unneeded(self, finished: Ranges) -> list[tuple[int, int]]:
        """The rows that are in the window of no unfinished row."""
        width, rows = self.width, self.rows
        if finished.covers(0, rows):
            return [(0, rows)]
        first, last = 0, rows
        if self.periodic:
            gaps = finished.gaps(0, rows)
            first, last = max(0, gaps[-1][1] + width - rows), min(rows, gaps[0][0] - width + rows)
        inner = ((a + width if a else first, b - width if b < rows else last) for a, b in finished)
        return [(start, stop) for start, stop in inner if start < stop]


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """A new array like the first, even if that is the only one."""
    first, lengths = parts[0], [part.shape[axis] for part in parts]
    shape = (*first.shape[:axis], sum(lengths), *first.shape[axis + 1 :])
    whole, start = arrays.of(first).empty(first, shape), 0
    for part, length in zip(parts, lengths, strict=True):
        whole[index(axis, slice(start, start + length))] = part
        start += length
    return whole


def wrap(parts: Sequence[Any], axis: int, known: dict[int, Any]) -> Any:
    """One value, from what `split.cut` gave for each segment. `known` has arrays by their first."""
    first = parts[0]
    kind = survey.seen_as(first, tree.kind_of(first))
    if arrays.is_array(kind):
        if first.ndim and id(first) not in known:
            known[id(first)] = concatenate(parts, axis % first.ndim)
        return known.get(id(first), first)
    if isinstance(first, range):
        return list(chain(*parts))
    if kind in tree.CONTAINERS and survey.rows_contents(first, kind) is None:
        children = zip(*(tree.children(part, kind) for part in parts), strict=True)
        return tree.rebuild(first, kind, [wrap(each, axis, known) for each in children])
    if type(first) in (list, tuple):
        return type(first)(chain(*parts))
    if survey.is_single(first, kind):
        return first
    if (column := columns.kind_of(first)) is None or column.join is None:
        raise UsageError(
            f"periodic=True cannot wrap a {type(first).__name__} around; pass an array or a list"
        )
    shape = column.shape(first)
    return column.join(parts, columns.axis_of(shape, axis) or 0) if shape else first


def trim(result: Any, axis: int, halo: Halo, own: slice) -> Any:
    """The own rows of a result that `split.check_result` has passed."""
    inner, start = halo.inner(own), halo.window(own).start

    def visit(node: Any, kind: str) -> Any:
        if split.is_result_rows(node, kind) or arrays.is_array(kind):
            return split.cut(node, axis, inner)
        if (column := columns.joinable(node, kind)) is not None:
            own_axis = columns.axis_of(column.shape(node), axis) or 0
            return column.take(column.place(node, own_axis, start), own_axis, inner)
        return tree.OPEN if kind in tree.CONTAINERS else node

    return tree.walk(result, visit)
