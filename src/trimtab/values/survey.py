"""Finds the columns in a call's split arguments, and all that cutting could get wrong.

A *column* has an item for each row. A container is taken as a *structure* of columns, unless it
could as well be a list of *samples*.
"""

import re
from collections.abc import Iterator, Sized
from itertools import chain
from typing import Any, NamedTuple

from trimtab.errors import UsageError
from trimtab.values import arrays, columns, reachable, tree
from trimtab.values.contents import NOTHING, Contents
from trimtab.values.tree import CONTAINERS, DATACLASS, DICT, LIST, MAPPING, SCALAR, TUPLE
from trimtab.values.usage import Usage

#: Single values, which mean the same in every piece.
_SINGLE = frozenset(
    {"datetime.date", "datetime.time", "datetime.timedelta", "datetime.tzinfo", "numbers.Number"}
    | {"decimal.Decimal", "uuid.UUID", "pathlib.PurePath", "pathlib._local.PurePath", "re.Pattern"}
    | {"numpy.dtype", "builtins.ellipsis", "collections.UserString"}
    | {"pandas.api.typing.NAType", "pandas._libs.missing.NAType"}
)
_PACKED = "torch.nn.utils.rnn.PackedSequence"
#: By the name of a class of mapping: an attribute that is None, or has an item for each row.
_ROW_ATTRIBUTES = {"transformers.tokenization_utils_base.BatchEncoding": "_encodings"}
#: A container with more items than this is hardly taken apart by position or by name.
_MOST_FIELDS = 16
_NUMBERS_AND_TEXTS = tree.SCALAR_TYPES - {bytes}
_DIGITS = re.compile(r"\d+")
_PLAIN = frozenset({dict, list, tuple})
_OWN_PARAMETER = "pass what is not to be cut in a parameter of its own"
_SAY_WHICH = "stack samples, or pass each column in a parameter of its own"


class Column(NamedTuple):
    place: str
    rows: int
    #: An array or a list, which must have the call's rows. Any other only keeps it from being cut.
    is_strict: bool
    #: It has its rows however the containers in the argument are meant.
    is_certain: bool


class _Doubt(NamedTuple):
    """A container that could be a structure or samples."""

    place: str
    what: str
    #: How many rows it would have by the reading that is not followed.
    other_rows: frozenset[int]
    #: Whether a certain column, or else a concatenated result, can show that reading to be wrong.
    column_tells: bool = True
    result_tells: bool = True


class Survey:
    """`add` each split argument, then ask. `concatenates`: the result must have the rows too."""

    def __init__(self, body: Usage, *, concatenates: bool) -> None:
        self.columns: list[Column] = []
        self._body, self._concatenates = body, concatenates
        self._obstacle: str | None = None
        self._doubts: list[_Doubt] = []
        #: What would go whole to each piece, with its length, which must not be the call's.
        self._uncut: list[tuple[str, int]] = []
        #: The columns that are neither arrays nor lists, each with its place, kind and axis.
        self._others: list[tuple[str, Any, columns.Kind, int]] = []
        #: The mappings whose keys could be the names of fields or of samples, each with its place.
        self._named: list[tuple[str, Any]] = []

    def add(self, name: str, value: Any, axis: int, contents: Contents | None = None) -> None:
        """`contents` are those of `value`, if they are at hand."""
        before = len(self.columns)
        self._visit(value, name, axis, True, contents)
        is_bare = len(self.columns) == before and (kind := tree.kind_of(value)) in CONTAINERS
        if is_bare and any(child is not None for child in tree.children(value, kind)):
            self._object(name, value, f"holds nothing that can be cut; {_OWN_PARAMETER}")

    @property
    def is_empty(self) -> bool:
        return not (self.columns or self._obstacle)

    @property
    def first(self) -> Column:
        """The column that gives the call its rows."""
        return min(self.columns, key=lambda column: not column.is_strict)

    def why_not(self, usage: Usage) -> str | None:
        if reason := self.why_uncounted():
            return reason
        for place, node, kind, axis in self._others:
            if reason := kind.obstacle(node, axis, usage):
                return f"`{place}`, a {type(node).__name__}, {reason}"
        for place, node in self._named:
            keys, children = tree.keys(node, DICT), tree.children(node, DICT)
            if usage.loops_over(keys) and _are_alike(children) and not self._has_beside(place):
                return (
                    f"the body loops over the like items of `{place}`, which may be samples rather"
                    f" than columns; {_SAY_WHICH}"
                )
        return None

    def _has_beside(self, place: str) -> bool:
        """Whether a column outside that container vouches for the rows."""
        return any(c.is_certain and not c.place.startswith(f"{place}[") for c in self.columns)

    def why_uncounted(self) -> str | None:
        """Why the columns that were found may not be the call's, or not all of them."""
        if self._obstacle or not self.columns:
            return self._obstacle
        first = self.first
        for doubt in self._doubts:
            is_told = doubt.column_tells and any(column.is_certain for column in self.columns)
            if first.rows in doubt.other_rows or not (
                is_told or (doubt.result_tells and self._concatenates)
            ):
                return (
                    f"`{doubt.place}` is {doubt.what}, which may be samples rather than columns;"
                    f" {_SAY_WHICH}"
                )
        for column in self.columns:
            if column.rows != first.rows:
                return f"{out_of_step(first, column)}; {_OWN_PARAMETER}"
        for place, length in self._uncut:
            if length == first.rows:
                return (
                    f"`{place}` has an item for each row, but cannot be cut; pass a list or array"
                )
        return None

    def _visit(
        self, node: Any, place: str, axis: int, is_certain: bool, contents: Contents | None = None
    ) -> None:
        kind = seen_as(node, tree.kind_of(node))
        if arrays.is_array(kind):
            if ndim := node.ndim:
                if not -ndim <= axis < ndim:
                    shape = tuple(node.shape)
                    raise UsageError(f"split=: {place} has shape {shape}, so no axis {axis}")
                self.columns.append(Column(place, node.shape[axis], True, is_certain))
        elif isinstance(node, range):
            self.columns.append(Column(place, len(node), True, is_certain))
        elif kind in CONTAINERS:
            if (found := rows_contents(node, kind, contents)) is None:
                self._structure(node, kind, place, axis, is_certain)
            else:
                is_doubted = bool(found.foreign) and self._doubt_rows(node, node, place, axis)
                self.columns.append(
                    Column(place, len(node), not is_doubted, is_certain and not is_doubted)
                )
            if type(node) not in _PLAIN and kind is not DATACLASS:
                self._attributes(node, kind, place)
        elif isinstance(node, bytes):
            self._uncut.append((place, len(node)))
        elif not is_single(node, kind):
            self._other(node, place, axis, is_certain)

    def _other(self, node: Any, place: str, axis: int, is_certain: bool) -> None:
        if (kind := columns.kind_of(node)) is None:
            return self._object(place, node, _why_unknown(node))
        if (shape := _shape(node)) is None:
            return self._object(place, node, "does not tell its length")
        if not shape:
            return None
        if (own_axis := columns.axis_of(shape, axis)) is None:
            return self._object(place, node, f"has no axis {axis}")
        if kind.items is not None and self._doubt_rows(node, kind.items(node), place, axis):
            is_certain = False
        self.columns.append(Column(place, shape[own_axis], False, is_certain))
        self._others.append((place, node, kind, own_axis))
        return None

    def _object(self, place: str, node: Any, reason: str) -> None:
        self._obstacle = self._obstacle or f"`{place}`, a {type(node).__name__}, {reason}"

    def _doubt_rows(self, node: Any, items: Any, place: str, axis: int) -> bool:
        """A sequence that is cut by item would be a structure, if those items were columns."""
        if tree.only_scalars(items):
            return False
        shapes = [shape for item in items if (shape := _shape(item))]
        if not shapes:
            return False
        lengths = {shape[columns.axis_of(shape, axis) or 0] for shape in shapes}
        what = f"a {type(node).__name__} of items that have rows of their own"
        # If they are in step, a result could have either's rows.
        in_step = len(lengths) == 1
        self._doubts.append(
            _Doubt(place, what, frozenset(lengths if in_step else ()), result_tells=not in_step)
        )
        return True

    def _structure(self, node: Any, kind: str, place: str, axis: int, is_certain: bool) -> None:
        if kind is TUPLE and _PACKED in tree.base_names(node):
            return self._object(place, node, "interleaves its rows; pack them inside the task")
        keys, children = tree.keys(node, kind), tree.children(node, kind)
        is_named = kind is DATACLASS or hasattr(type(node), "_fields")
        is_named = is_named or self._are_fields(keys, kind, place)
        is_doubted = not is_named and (len(keys) > _MOST_FIELDS or _are_alike(children))
        before = len(self.columns)
        for key, child in zip(keys, children, strict=True):
            if type(child) not in _NUMBERS_AND_TEXTS:
                self._visit(child, f"{place}[{key!r}]", axis, is_certain and not is_doubted)
        if len(self.columns) == before:
            if kind is DATACLASS and (hasattr(node, "__getitem__") or hasattr(node, "__iter__")):
                self._object(place, node, _why_unknown(node))
            elif is_doubted and not (self._concatenates and kind in (LIST, TUPLE)):
                self._object(place, node, "may have an item for each of some samples; pass arrays")
            elif kind is not DATACLASS and not hasattr(type(node), "_fields"):
                self._uncut.append((place, len(keys)))
        elif is_doubted:
            kinds = {tree.kind_of(child) for child in children if child is not None}
            of_arrays = all(map(arrays.is_array, kinds))
            items = "like arrays" if of_arrays else "like items"
            is_flat = not any(_is_structure(child) for child in children)
            doubt = _Doubt(place, f"a {type(node).__name__} of {items}", frozenset({len(keys)}))
            self._doubts.append(
                doubt._replace(
                    column_tells=self._concatenates or not (of_arrays and kind is LIST),
                    result_tells=is_flat,
                )
            )
        elif kind in (DICT, MAPPING) and not self._concatenates:
            self._named.append((place, node))
        return None

    def _are_fields(self, keys: list[Any], kind: str, place: str) -> bool:
        if kind is LIST or kind is TUPLE:
            return self._body.unpacks(place, len(keys))
        if _are_names(keys):
            return len(keys) <= _MOST_FIELDS or self._body.looks_up(keys) > 0
        return self._body.looks_up(keys) == len(keys)

    def _attributes(self, node: Any, kind: str, place: str) -> None:
        """A subclass of a container may keep more than its items, and a piece gets all of that."""
        attributes = tree.attributes(node)
        if not attributes or attributes is node:
            return
        items = set(map(id, tree.children(node, kind)))
        by_row = row_attribute(node)
        for name, value in attributes.items():
            if name == by_row:
                self.columns.append(Column(f"{place}.{name}", len(value), False, False))
                continue
            for part in reachable.reach([value], stop=lambda part: id(part) in items):
                part_kind = tree.kind_of(part)
                if part_kind not in CONTAINERS:
                    lengths = _shape(part) or ()
                elif (
                    kind is LIST
                    or kind is TUPLE
                    or items.isdisjoint(map(id, tree.children(part, part_kind)))
                ):
                    lengths = (len(tree.keys(part, part_kind)),)
                else:
                    continue  # It is where the mapping keeps its items.
                self._uncut += [(f"{place}.{name}", length) for length in lengths]


def out_of_step(first: Column, other: Column) -> str:
    return f"{first.place} has {first.rows} rows and {other.place} has {other.rows}"


def row_attribute(node: Any) -> str | None:
    name = next((_ROW_ATTRIBUTES[b] for b in tree.base_names(node) if b in _ROW_ATTRIBUTES), None)
    return name if name and vars(node).get(name) is not None else None


def rows_contents(node: Any, kind: str, known: Contents | None = None) -> Contents | None:
    """What a list or tuple holds, if it is a column, as one of texts or of token lists is.

    One that holds arrays is a structure, and so is a tuple of containers.
    """
    if kind is TUPLE:
        if hasattr(node, "_fields") or any(tree.kind_of(item) in CONTAINERS for item in node):
            return None
    elif kind is not LIST:
        return None
    if known is None:
        # These checks run at C speed.
        types = set(map(type, node))
        if types <= tree.SCALAR_TYPES or (types == {list} and tree.only_scalars(chain(*node))):
            return NOTHING
        known = Contents(node)
    return None if known.loose else known


def seen_as(node: Any, kind: str) -> str:
    """Zarr's arrays and groups are dataclasses, but their fields are not their data."""
    is_zarr = kind is DATACLASS and any(name.startswith("zarr.") for name in tree.base_names(node))
    return tree.OPAQUE if is_zarr else kind


def is_single(node: Any, kind: str) -> bool:
    if kind is SCALAR:
        return not isinstance(node, frozenset | slice)
    return not _SINGLE.isdisjoint(tree.base_names(node))


def _is_structure(node: Any) -> bool:
    kind = seen_as(node, tree.kind_of(node))
    return kind in CONTAINERS and rows_contents(node, kind) is None


def _shape(node: Any) -> tuple[int, ...] | None:
    """That of an array, or of a column that is no list."""
    kind = seen_as(node, tree.kind_of(node))
    if kind is SCALAR or kind in CONTAINERS:
        return None
    try:
        if arrays.is_array(kind):
            return tuple(node.shape)
        return None if (column := columns.kind_of(node)) is None else column.shape(node)
    except Exception:  # Its file is closed, perhaps. The body can say so, if it uses it.
        return None


def _why_unknown(node: Any) -> str:
    if isinstance(node, set | frozenset):
        return "has no order to cut it by; pass a list"
    if isinstance(node, Iterator):
        return "can be read only once; pass a list"
    if isinstance(node, Sized):
        return f"is of no kind that can be cut; pass a list or arrays, or {_OWN_PARAMETER}"
    return f"may hold rows, and cannot be cut; {_OWN_PARAMETER}"


def _are_names(keys: list[Any]) -> bool:
    """Whether a mapping's keys look like those of fields, and not like 7, "a.png" or "img7"."""
    if not all(isinstance(key, str) and key.isidentifier() for key in keys):
        return False
    is_numbered = bool(keys) and _DIGITS.search(keys[-1]) is not None
    return not is_numbered or len({_DIGITS.sub("", key) for key in keys}) > 1


def _are_alike(items: Any) -> bool:
    """Whether they could be samples of one sort, of which some may be missing."""
    present = [item for item in items if item is not None]
    return all(_is_like(present[0], item) for item in present[1:])


def _is_like(first: Any, other: Any) -> bool:
    kind = tree.kind_of(first)
    if arrays.is_array(kind):
        is_array = tree.kind_of(other) is kind
        return is_array and first.dtype == other.dtype and first.ndim == other.ndim
    if type(first) is not type(other):
        return False
    if kind is LIST or kind is TUPLE:
        return not (first and other) or _is_like(first[0], other[0])
    if kind in CONTAINERS:
        return not set(tree.keys(first, kind)).isdisjoint(tree.keys(other, kind))
    return True
