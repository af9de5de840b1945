"""Cuts split arguments into rows, and checks that results have them."""

import mmap
import re
from typing import Any

import numpy as np

from trimtab.devices import system
from trimtab.errors import UsageError
from trimtab.values import arrays, tree
from trimtab.values.contents import Contents
from trimtab.values.overlap import extent
from trimtab.values.tree import CONTAINERS, LIST, TUPLE

OTHER_WAYS = "Say how pieces are joined with combine='sum', 'mean' or a function."
_LEAVE_OUT = f"Return only the parts that have those rows, if the rest is not needed. {OTHER_WAYS}"
_FROM_THE_END = "If the rows are on the last axis of both, give the axis in split= as -1."
_ONE_ROW = "A piece may have just one row, whose axis squeeze() would remove."
_JOIN_LISTS = (
    "A list that holds arrays is taken as several results. If it has an item for each row, pass"
    " combine=lambda parts: sum(parts, [])."
)


def lengths(value: Any, axis: int, name: str) -> list[tuple[str, int]]:
    """The number of rows in each thing that would be cut, with its name."""
    found: list[tuple[str, int]] = []
    path: list[Any] = []

    def visit(node: Any, kind: str) -> Any:
        if arrays.is_array(kind) and node.ndim:
            if not -node.ndim <= axis < node.ndim:
                shape = tuple(node.shape)
                raise UsageError(
                    f"split=: {_place(name, path)} has shape {shape}, so no axis {axis}"
                )
            found.append((_place(name, path), node.shape[axis]))
        elif _is_rows(node, kind):
            found.append((_place(name, path), len(node)))
        elif kind in CONTAINERS:
            return tree.OPEN
        return node

    tree.walk(value, visit, path=path)
    return found


def cut(value: Any, axis: int, rows: slice) -> Any:
    def visit(node: Any, kind: str) -> Any:
        if arrays.is_array(kind):
            return arrays.of(node).rows(node, axis % node.ndim, rows) if node.ndim else node
        if _is_rows(node, kind):
            return node[rows]
        return tree.OPEN if kind in CONTAINERS else node

    return tree.walk(value, visit, path=[])


def check_result(result: Any, axis: int, rows: int, name: str) -> None:
    """Raise unless `result` could be concatenated with those of other pieces."""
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
        elif kind in CONTAINERS:
            is_column.append(kind is LIST and len(node) == rows)
            return tree.OPEN
        elif node is None:
            return node
        else:
            found = f"is a single {type(node).__name__}"
        raise UsageError(
            f"{name}() was given {rows} rows along axis {axis}, but {_place('the result', path)}"
            f" {found}, so the results of pieces could not be concatenated. {advice}"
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


def may_be_samples(value: Any) -> bool:
    """Whether it holds a list of like arrays. Cut along an axis, each would be in every piece."""
    found = []

    def visit(node: Any, kind: str) -> Any:
        if kind is LIST and node and all(arrays.is_array(tree.kind_of(item)) for item in node):
            found.append(len({(item.dtype, item.ndim) for item in node}) == 1)
        return tree.OPEN if kind in CONTAINERS else node

    tree.walk(value, visit)
    return any(found)


def _place(name: str, path: list[Any]) -> str:
    return name + "".join(f"[{key!r}]" for key in path)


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
