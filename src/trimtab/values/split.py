"""Cuts split arguments into rows, and checks that results have them."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from trimtab.errors import UsageError
from trimtab.values import arrays, columns, mapping, survey, tree
from trimtab.values.contents import Contents
from trimtab.values.tree import CONTAINERS, LIST

#: The rows of a call whose arguments do not tell how many it has. It is never cut.
UNCOUNTED = sys.maxsize
OTHER_WAYS = "Say how pieces are joined with combine='sum', 'mean' or a function."
_LEAVE_OUT = f"Return only the parts that have those rows, if the rest is not needed. {OTHER_WAYS}"
_FROM_THE_END = "If the rows are on the last axis of both, give the axis in split= as -1."
_ONE_ROW = "A piece may have just one row, whose axis squeeze() would remove."
_JOIN_OTHERS = (
    "Only arrays, lists, frames and series are. Return one, or give combine= a function of the list"
    " of parts, such as scipy.sparse.vstack."
)
_HALO = (
    "With halo=, each part of the result must have a row for each row that the body gets, since"
    " only some are kept. Return or update such an array, and reduce it in another task."
)
_JOIN_LISTS = (
    "A list that holds arrays is taken as several results. If it has an item for each row, pass"
    " combine=lambda parts: sum(parts, [])."
)


def cut_all(values: Iterable[Any], axes: Iterable[int | None], rows: slice) -> list[Any]:
    """Some rows of those that have an axis, in which a `Survey` has found no obstacle.

    An array that is there twice gets one view, since copies of two would not share their memory.
    """
    views: dict[tuple[int, int], Any] = {}
    pairs = zip(values, axes, strict=True)
    return [value if axis is None else cut(value, axis, rows, views) for value, axis in pairs]


def cut(value: Any, axis: int, rows: slice, known: dict[tuple[int, int], Any] | None = None) -> Any:
    views = {} if known is None else known

    def visit(node: Any, kind: str) -> Any:
        if arrays.is_array(kind):
            if not node.ndim:
                return node
            if (key := (id(node), axis % node.ndim)) not in views:
                views[key] = arrays.of(node).rows(node, key[1], rows)
            return views[key]
        if isinstance(node, range):
            return node[rows]
        if survey.seen_as(node, kind) in CONTAINERS:
            if survey.rows_contents(node, kind) is not None:
                return _items(node, kind, rows)
            if type(node) is not dict and (name := survey.row_attribute(node)):
                items = [cut(child, axis, rows, views) for child in tree.children(node, kind)]
                node = tree.rebuild(node, kind, items)
                vars(node)[name] = vars(node)[name][rows]
                return node
            return tree.OPEN
        column = None if survey.is_single(node, kind) else columns.kind_of(node)
        if column is not None and (shape := column.shape(node)):
            return column.take(node, columns.axis_of(shape, axis) or 0, rows)
        return node

    return tree.walk(value, visit, path=[])


def _items(node: Any, kind: str, rows: slice) -> Any:
    """A slice of a list or tuple, of the same class. Python's own would be a plain one."""
    cls = type(node)
    base: Any = list if kind is LIST else tuple
    if cls is base or hasattr(cls, "n_sequence_fields"):
        return node[rows]
    items = base.__getitem__(node, rows)
    piece = base.__new__(cls, items)
    if kind is LIST:
        list.extend(piece, items)
    for name, value in tree.attributes(node).items():
        object.__setattr__(piece, name, value)
    return piece


def check_result(result: Any, axis: int, rows: int, name: str, *, halo: bool = False) -> None:
    """Raise unless `result` could be concatenated with those of other pieces."""
    if rows == UNCOUNTED:
        return
    path: list[Any] = []
    #: For each container on the path, whether it is a list with an item for each row.
    is_column: list[bool] = []

    def visit(node: Any, kind: str) -> Any:
        del is_column[len(path) :]
        advice = _JOIN_LISTS if any(is_column) else _LEAVE_OUT if path else OTHER_WAYS
        if arrays.is_array(kind):
            if -node.ndim <= axis < node.ndim and node.shape[axis] == rows:
                return node
            found = f"has shape {tuple(node.shape)}"
            if axis > 0 and node.shape[-1:] == (rows,):
                advice = _FROM_THE_END
            elif rows == 1:
                advice = f"{_ONE_ROW} {advice}"
        elif is_result_rows(node, kind):
            if len(node) == rows:
                return node
            found = f"has {len(node)} items"
        elif (column := columns.joinable(node, kind)) is not None:
            shape = column.shape(node)
            if (own_axis := columns.axis_of(shape, axis)) is not None and shape[own_axis] == rows:
                return node
            found = f"has shape {shape}"
        elif kind in CONTAINERS:
            is_column.append(kind is LIST and len(node) == rows)
            return tree.OPEN
        elif node is None:
            return node
        else:
            found = f"is a single {type(node).__name__}"
            if kind is tree.OPAQUE and columns.kind_of(node) is not None:
                found, advice = f"is a {type(node).__name__}", _JOIN_OTHERS
        raise UsageError(
            f"{name}() was given {rows} rows along axis {axis}, but {_place('the result', path)}"
            f" {found}, so the results of pieces could not be concatenated."
            f" {_HALO if halo else advice}"
        )

    tree.walk(result, visit, path=path)


def check_addable(result: Any, combine: str, name: str) -> None:
    """Raise unless `result` could be added to those of other pieces."""
    path: list[Any] = []

    def visit(node: Any, kind: str) -> Any:
        if kind in CONTAINERS:
            are_numbers = {int, float}.issuperset(map(type, tree.children(node, kind)))
            return node if are_numbers else tree.OPEN
        if isinstance(node, str | bytes) or not (node is None or hasattr(node, "__add__")):
            raise UsageError(
                f"{name}() has combine={combine!r}, but {_place('the result', path)} is a"
                f" {type(node).__name__}, which cannot be added up over pieces. Leave it out, or"
                " give combine= a function."
            )
        return node

    tree.walk(result, visit, path=path)


def _place(name: str, path: list[Any]) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


def explain_mismatch(
    error: BaseException, name: str, rows: int, whole: int, cut: list[str]
) -> None:
    """An argument that was left out of `split` goes unnoticed until the call is cut."""
    if is_mismatch(error, whole):
        error.add_note(
            f"trimtab ran {name}() on {rows} of the {whole} rows of {', '.join(cut)}. Name in"
            " split= every parameter that has those rows."
        )


def is_mismatch(error: BaseException, whole: int) -> bool:
    """Whether a piece seems to have met something with all the rows."""
    is_of_shapes = isinstance(error, RuntimeError | ValueError | IndexError | TypeError)
    return is_of_shapes and bool(re.search(rf"\b{whole}\b", str(error)))


def is_result_rows(value: Any, kind: str) -> bool:
    # A tuple is how a function returns several things.
    return kind is LIST and survey.rows_contents(value, kind) is not None


def mapped(values: Any) -> list[Any]:
    """The arrays among them that are memory-mapped files."""
    return [array for array in Contents(values).arrays if isinstance(array, np.memmap)]


def forget_pages(piece: Any) -> None:
    """Keep the finished rows of a memory-mapped file from adding up in this process's memory."""
    for array in mapped(piece):
        mapping.forget_pages(array)
