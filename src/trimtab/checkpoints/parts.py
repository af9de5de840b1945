"""The objects that can be reached through the attributes of some roots, and what each holds.

A survey is made as a loop begins and again at each save, and `changes.py` saves the difference.
"""

import dataclasses
import enum
import itertools
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Final, Generic, TypeAlias

import numpy as np

from trimtab.calls.handles import Handle
from trimtab.checkpoints import digests, generators, libraries, memory, objects
from trimtab.checkpoints.libraries import FRAME, MODULE, OPTIMIZER
from trimtab.values import tree

#: An array up to this size is saved whether it has changed or not, since a random one may differ
#: on the next run. A larger one is saved only if it has changed.
SMALL: Final = 1 << 20
#: A container with more items is compared as a whole, without going into them: in state, in data.
#: In data, one with more than the first is only sampled.
_LONG, _LONG_DATA = 10_000, 100
_MOST_OF_DATA = 5_000
_IMMUTABLE_TYPE = 1 << 8
HOOKS: Final = " hooks"

#: An attribute's name, a registry and a name in it, a position or key in a container, or the name
#: by which a function knows a generator.
Key: TypeAlias = str


class Kind(enum.Enum):
    OBJECT = "object"
    CONTAINER = "container"
    ARRAY = "array"
    GENERATOR = "generator"
    #: Restored as part of `state`, so it is only referred to.
    LISTED = "listed"
    #: It cannot be looked into, but a digest shows most changes.
    OPAQUE = "opaque"
    INERT = "inert"


_kinds: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(slots=True, eq=False)
class Part:
    value: Any
    cls: type
    kind: Kind
    #: Where it was first found.
    parent: "Part | None"
    key: Key
    #: It belongs to an iterable, so most of it is data that is not saved.
    is_data: bool
    #: Nor is it read in full, as it is in an object of the program's own that `state` lists.
    is_sampled: bool = False
    #: What it holds: constants, and parts.
    slots: dict[Key, Any] = dataclasses.field(default_factory=dict)
    #: Stands for contents that are not in `slots`.
    digest: Any = None
    origin: memory.Origin | None = None
    weak: Any = None

    def path(self) -> list[Key]:
        return [part.key for part in self.lineage()][::-1]

    def name(self) -> str:
        root, *keys = self.path()
        return root + "".join(map(_key_text, keys))

    def lineage(self) -> Iterator["Part"]:
        part: Part | None = self
        while part is not None:
            yield part
            part = part.parent


class Survey:
    """`listed` has the ids of the values that `state` restores by itself."""

    def __init__(
        self, roots: Mapping[str, Any], listed: Collection[int], *, is_data: bool = False
    ) -> None:
        self._listed, self._is_data = listed, is_data
        #: By id, with each part after its parent.
        self.parts: dict[int, Part] = {}
        #: Those whose objects stand in their places.
        self.handles: list[Handle[Any]] = []
        self._queue: deque[Part] = deque()
        self._data_left = _MOST_OF_DATA
        #: The `state` of each optimiser among the roots, which its `state_dict` has.
        self._moments = {id(r.state) for r in roots.values() if libraries.is_a(r, OPTIMIZER)}
        self.roots = {
            name: self._part(root, None, name, is_data or objects.is_iterable(root))
            for name, root in roots.items()
        }
        while self._queue:
            part = self._queue.popleft()
            try:
                read = self._items if part.kind is Kind.CONTAINER else self._attributes
                held = part.slots = read(part)
            except Exception:  # The program never asked for it to be read.
                part.kind, part.digest = Kind.OPAQUE, digests.of_anything(part.value)
                continue
            for key, value in held.items():
                if type(value) not in tree.SCALAR_TYPES and not libraries.is_constant(value):
                    held[key] = self._part(value, part, key, False)

    def find(self, path: list[Key]) -> Part | None:
        part: Any = self.roots.get(path[0])
        for key in path[1:]:
            part = part.slots.get(key) if isinstance(part, Part) else None
        return part if isinstance(part, Part) else None

    def release(self) -> None:
        """Hold nothing of the program's, so that it can free what it likes.

        An id may then come to mean another object. That does no harm: the first one was freed, so
        nothing else refers to it, and it can be restored as the second. Modules and parameters are
        told apart all the same, since an optimiser knows them by their order.
        """
        for part in self.parts.values():
            if part.kind is Kind.OBJECT:
                with suppress(TypeError):
                    part.weak = weakref.ref(part.value)
            part.value = None
        self.handles.clear()

    def _part(self, value: Any, parent: Part | None, key: Key, is_data: bool) -> Part:
        if issubclass(type(value), Handle) and not (is_data or (parent and parent.is_data)):
            self.handles.append(value)
            value = objects.peek(value)
        if (part := self.parts.get(id(value))) is not None:
            return part
        if parent is not None:
            is_data = parent.is_data or libraries.is_a(value, *libraries.DATA)
        kind = Kind.LISTED if parent and id(value) in self._listed else kind_of(value)
        if is_data and kind in (Kind.OBJECT, Kind.CONTAINER):
            self._data_left -= 1
            kind = kind if self._data_left > 0 else Kind.INERT
        part = self.parts[id(value)] = Part(value, type(value), kind, parent, key, is_data)
        if is_data:
            is_inherited = parent.is_sampled if parent else self._is_data
            part.is_sampled = is_inherited or libraries.is_a(value, *libraries.DATA)
        if kind in (Kind.OBJECT, Kind.CONTAINER) or (kind is Kind.ARRAY and tree.attributes(value)):
            self._queue.append(part)
        elif kind is Kind.OPAQUE:
            part.digest = digests.of_anything(value)
            with suppress(Exception):  # A proxy may raise at any look.
                for name, each in generators.behind(value).items():
                    part.slots[f":{name}"] = self._part(each, part, f":{name}", False)
        return part

    def _attributes(self, part: Part) -> dict[Key, Any]:
        obj = part.value
        found = {f".{name}": value for name, value in libraries.attributes(obj).items()}
        bases = tree.base_names(obj)
        if MODULE in bases:
            own = vars(obj)
            for name in libraries.REGISTRIES:
                if isinstance(registry := own.get(name), dict):
                    found.update({f".{name}/{key}": value for key, value in registry.items()})
            if "._non_persistent_buffers_set" in found:
                found["._non_persistent_buffers_set"] = frozenset(obj._non_persistent_buffers_set)
            found[HOOKS] = libraries.count_hooks(obj)
        elif OPTIMIZER in bases and id(getattr(obj, "state", None)) in self._moments:
            for name in (".state", ".param_groups", ".defaults"):
                found.pop(name, None)
        return found

    def _items(self, part: Part) -> dict[Key, Any]:
        container, count = part.value, len(part.value)
        own = objects.attribute_dict(container)
        found: dict[Key, Any] = {} if own is None else {".__dict__": own}
        if part.is_sampled and count > _LONG:
            some = list(itertools.islice(contents(container)[1], 0, None, count // _LONG_DATA))
            part.digest = count, [v if libraries.is_constant(v) else id(v) for v in some]
            return found
        keys, values = map(list, contents(container))  # Another thread may be changing it.
        if tree.only_scalars(keys) and tree.only_scalars(values):
            part.digest = keys, values
        elif count > (_LONG_DATA if part.is_data else _LONG):
            sample = None if part.is_sampled else digests.of_anything(container)
            part.digest = hash(tuple(map(id, values))), sample
        elif isinstance(container, dict):
            for index, (key, value) in enumerate(zip(keys, values, strict=False)):
                if libraries.is_constant(key):
                    found[f"[{key!r}]"] = value
                else:
                    found[f"[key {index}]"], found[f"[value {index}]"] = key, value
        else:
            if isinstance(container, tuple | frozenset):
                part.digest = [v if libraries.is_constant(v) else id(v) for v in values]
            found.update({f"[{index}]": value for index, value in enumerate(values)})
        return found


def kind_of(value: Any) -> Kind:
    try:
        return _kind_of(value)
    except Exception:  # A proxy may raise at any look.
        return Kind.OPAQUE


def _kind_of(value: Any) -> Kind:
    cls: Any = type(value)
    if (kind := _kinds.get(cls)) is None:
        kind = _kinds[cls] = _kind_of_class(value)
    if kind is Kind.ARRAY:
        return kind if libraries.is_plain_array(value) else Kind.OPAQUE
    if kind is Kind.OBJECT and not libraries.is_a(value, MODULE, OPTIMIZER):
        is_service = not objects.is_iterable(value) and libraries.runs_a_thread(value)
        return Kind.INERT if is_service else kind
    return Kind.INERT if kind is Kind.OPAQUE and libraries.is_inert(value) else kind


def _kind_of_class(value: Any) -> Kind:
    cls = type(value)
    if cls is np.memmap:
        return Kind.INERT  # Its contents are in a file of their own.
    if not issubclass(cls, Mapping) and tree.kind_of(value) in (tree.TENSOR, tree.ARRAY):
        return Kind.ARRAY
    if issubclass(cls, list | tuple | dict | set | frozenset | deque):
        return Kind.CONTAINER
    if generators.of(value):
        return Kind.GENERATOR
    if cls is types.SimpleNamespace or libraries.is_a(value, MODULE, "argparse.Namespace"):
        return Kind.OBJECT
    if libraries.is_standard(value) or libraries.is_inert(value) or libraries.is_a(value, FRAME):
        return Kind.OPAQUE
    # A class written in C has more than attributes. It is immutable, or has its own `__new__`.
    for base in cls.__mro__[:-1]:
        has_own_new = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if base is not Generic and (base.__flags__ & _IMMUTABLE_TYPE or has_own_new):
            return Kind.OPAQUE
    return Kind.OBJECT


def contents(container: Any) -> tuple[Collection[Any], Iterable[Any]]:
    """Its keys, if it has any, and its values, past the methods of a subclass."""
    if isinstance(container, dict):
        cls: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return cls.keys(container), cls.values(container)
    bases: tuple[Any, ...] = list, tuple, set, frozenset, deque
    return (), next(base for base in bases if isinstance(container, base)).__iter__(container)


def refill(container: Any, keys: list[Any], values: list[Any]) -> None:
    if isinstance(container, dict | list):
        tree.refill(
            container, tree.DICT if isinstance(container, dict) else tree.LIST, keys, values
        )
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(values)


def seeds(part: Part) -> list[Key]:
    """An iterable's seeds. One that was drawn at random settles the order of every pass."""
    is_iterable = part.is_data and part.kind is Kind.OBJECT
    return [k for k, v in part.slots.items() if is_iterable and "seed" in k and type(v) is int]


def is_registered(key: Key) -> bool:
    """Whether it is a module's parameter, buffer or child, on which its `state_dict` depends."""
    return "/" in key or key == "._non_persistent_buffers_set"


def put(obj: Any, key: Key, value: Any) -> None:
    """Past `__setattr__`, since the object may be frozen, or a module."""
    name, _, item = key[1:].partition("/")
    if item:
        vars(obj)[name][item] = value
    elif name in tree.slots(type(obj)):  # type: ignore[arg-type]
        object.__setattr__(obj, name, value)
    else:
        vars(obj)[name] = set(value) if is_registered(key) else value


def drop(obj: Any, key: Key) -> None:
    name, _, item = key[1:].partition("/")
    if name in tree.slots(type(obj)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            object.__delattr__(obj, name)
    else:
        (vars(obj)[name] if item else vars(obj)).pop(item or name, None)


def slot_name(part: Part, key: Key) -> str:
    return f"the hooks of {part.name()}" if key == HOOKS else part.name() + _key_text(key)


def _key_text(key: Key) -> str:
    """As the program would write it."""
    if key[0] == ":":
        return f"'s {key[1:]}"
    return f".{key.partition('/')[2]}" if key[0] == "." and "/" in key else key
