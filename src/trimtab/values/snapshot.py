"""The Python state of some objects: seeing that it has changed, and putting it back.

That is what their containers and attributes refer to, and their classes. Arrays' elements are the
back ends' business. A call on a resident model checks all of it, so the checks run at C speed.
"""

import types
from collections import deque
from collections.abc import Iterable
from itertools import chain, compress
from operator import is_, is_not
from typing import Any

from trimtab.values import reachable, tree

#: A container of more scalars than this is watched only by its length.
_LONG = 1024

_UNSET: Any = object()

Changes = list[tuple[Any, Any]]


class State:
    """Watches the containers among some objects, and the attributes of the others."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._tables: list[Any] = []
        self._objects: list[Any] = []
        for node in nodes:
            self._add(node)
        self._slotted = [node for node in self._objects if tree.slots(type(node))]  # type: ignore[arg-type]
        self._empty = [table for table in self._tables if not len(table)]
        self._filled = list(filter(len, self._tables))
        views = [dict.values(t) if isinstance(t, dict) else t for t in self._filled]
        self._views = [v for v in views if len(v) <= _LONG or not tree.only_scalars(v)]
        self._lengths = list(map(len, self._filled))
        self._values = list(self._read())
        #: Lists that have taken the place of others since, each with a copy, by id.
        self._new_lists: dict[int, tuple[list[Any], list[Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._tables)

    def changes(self) -> Changes | None:
        """Each (old, new) value since it was last asked; None if items have come or gone."""
        if any(map(len, self._empty)) or list(map(len, self._filled)) != self._lengths:
            return None
        for now, before in self._new_lists.values():
            if _identities(now) != _identities(before):
                return None
        if all(map(is_, self._read(), self._values)):
            return []
        old, new = self._values, list(self._read())
        if len(old) != len(new):
            return None
        self._values = new
        pairs = compress(zip(old, new, strict=True), map(is_not, old, new))
        changes = [(a, b) for a, b in pairs if not _is_equal(a, b)]
        for before, after in changes:
            if type(after) is list:
                self._new_lists.pop(id(before), None)
                self._new_lists[id(after)] = after, after[:]
        return changes

    def snapshot(self) -> "Snapshot":
        return Snapshot(
            [*self._tables, *(new for new, _ in self._new_lists.values())],
            self._objects,
            self._slotted,
        )

    def _read(self) -> Iterable[Any]:
        values = chain.from_iterable(self._views)
        if self._slotted:
            return chain(values, *(tree.attributes(node).values() for node in self._slotted))
        return values

    def _add(self, node: Any) -> None:
        cls = type(node)
        if issubclass(cls, dict | list | set | deque):
            self._tables.append(node)
            if cls.__module__ in ("builtins", "collections"):
                return
        kind = tree.kind_of(node)
        if kind is tree.TENSOR:
            self._tables.append(node.__dict__)
        elif kind in tree.CONTAINERS or kind is tree.STATEFUL or reachable.is_plain_object(node):
            self._objects.append(node)
            attributes = getattr(node, "__dict__", node)
            if attributes is not node and type(attributes) is dict:
                self._tables.append(attributes)
                if kind is tree.MAPPING or kind is tree.DICT:  # Its items are in one of these.
                    self._tables += [v for v in attributes.values() if isinstance(v, dict | list)]


class Snapshot:
    def __init__(self, tables: list[Any], objects: list[Any], slotted: list[Any]) -> None:
        self._tables, self._objects = tables, objects
        self._filled = list(filter(len, tables))
        self._copies = [t.copy() if type(t) is dict else _copy(t) for t in self._filled]
        self._classes = list(map(type, objects))
        self._slots = [(node, dict(tree.attributes(node))) for node in slotted]

    def restore(self, *, but_for_settings: bool = False) -> bool:
        """True if anything had changed."""
        changed = False
        copies = dict(zip(map(id, self._filled), self._copies, strict=True))
        for table in self._tables:
            old = copies.get(id(table), {} if isinstance(table, dict) else [])
            if but_for_settings and isinstance(table, dict):
                unset = [key for key, value in old.items() if value is None]
                old.update({key: table[key] for key in unset if is_setting(table.get(key))})
            if _identities(_copy(table)) != _identities(old):
                changed = True
                _refill(table, old)
        for node, cls in zip(self._objects, self._classes, strict=True):
            if type(node) is not cls:  # As a parametrisation does.
                changed = True
                object.__setattr__(node, "__class__", cls)
        for node, old in self._slots:
            # One by one, since a class in C may have members that cannot be set.
            now = tree.attributes(node)
            for name in tree.slots(type(node)):  # type: ignore[arg-type]
                before, after = old.get(name, _UNSET), now.get(name, _UNSET)
                if before is not after and not _is_equal(before, after):
                    changed = True
                    if before is _UNSET:
                        object.__delattr__(node, name)
                    else:
                        object.__setattr__(node, name, before)
        return changed


def is_setting(value: Any) -> bool:
    """Whether `value`, put where None stood, is a choice made on first use rather than a tally.

    A Hugging Face model fills in its config's `problem_type` when it first sees labels.
    """
    return type(value) is str


def is_number(value: Any) -> bool:
    """Or a list of numbers, such as a scheduler's rates. A flag is none."""
    values = value if type(value) in (list, tuple) and value else [value]
    return {int, float}.issuperset(map(type, values))


def _is_equal(old: Any, new: Any) -> bool:
    """For the values that are made anew each time that they are computed or looked up."""
    cls = type(old)
    return cls is type(new) and (cls in tree.SCALAR_TYPES or cls is types.MethodType) and old == new


def _copy(table: Any) -> Any:
    return dict(tree.storage_class(table).items(table)) if isinstance(table, dict) else list(table)


def _identities(table: Any) -> list[int]:
    return list(map(id, [*table, *table.values()] if isinstance(table, dict) else table))


def _refill(table: Any, old: Any) -> None:
    if isinstance(table, dict):
        tree.refill(table, tree.DICT, list(old), list(old.values()))
    elif isinstance(table, list):
        tree.refill(table, tree.LIST, [], old)
    else:
        table.clear()
        (table.update if isinstance(table, set) else table.extend)(old)
