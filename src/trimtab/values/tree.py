"""The containers that arguments and results are made of, and `walk`, which goes through them.

General libraries for this need each class registered, and rebuild everything that they walk.
Here any mapping or dataclass must open, and a container that holds nothing of interest must stay
the same object.
"""

import copy
import dataclasses
import enum
import functools
import types
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from operator import is_
from typing import Any, Final

import numpy as np

SCALAR: Final = "scalar"  # immutable, and holds no array
TENSOR: Final = "tensor"  # an array that can live on a GPU
ARRAY: Final = "array"  # an array that cannot, and goes there only as a tensor
HANDLE: Final = "handle"
FUTURE: Final = "future"
TUPLE: Final = "tuple"
LIST: Final = "list"
DICT: Final = "dict"  # can be copied, then edited
MAPPING: Final = "mapping"  # must be built anew
DATACLASS: Final = "dataclass"
STATEFUL: Final = "stateful"  # a module, an optimiser or the like: moved whole, never cut
CALLABLE: Final = "callable"
OPAQUE: Final = "opaque"

CONTAINERS: Final = frozenset({TUPLE, LIST, DICT, MAPPING, DATACLASS})
SCALAR_TYPES: Final = frozenset({type(None), bool, int, float, complex, str, bytes})

#: What a visitor returns to have `walk` go into a container.
OPEN: Final = object()

Visitor = Callable[[Any, str], Any]

#: By the name of a class, so that looking at a value never imports its library: the kind, and what
#: loads the back end's adapter for it.
_registered: dict[str, tuple[str, Callable[[], Any] | None]] = {}
_BY_BASE: tuple[tuple[Any, str], ...] = (
    ((*SCALAR_TYPES, np.generic, enum.Enum, range, slice, frozenset, type), SCALAR),
    (Future, FUTURE),
    (tuple, TUPLE),
    (list, LIST),
    ((dict, UserDict), DICT),
    (Mapping, MAPPING),
    ((types.FunctionType, types.MethodType, types.BuiltinFunctionType), CALLABLE),
    (functools.partial, CALLABLE),
)
_BUILT_IN = (dict, list, tuple)
#: Classes of mappings that make or load a value each time that it is asked for.
_lazy_mappings: set[type] = set()


def register(name: str, kind: str, load: Callable[[], Any] | None = None) -> None:
    _registered[name] = kind, load
    _classify.cache_clear()
    adapter.cache_clear()


def kind_of(value: Any) -> str:
    cls: Any = type(value)
    kind = _classify(cls)[0]
    return kind if kind is not MAPPING or _holds_its_values(value) else OPAQUE


def base_names(value: object) -> tuple[str, ...]:
    """The full names of the classes that `value` is an instance of."""
    cls: Any = type(value)
    return _classify(cls)[1]


def short_name(name: str) -> str:
    """Only the package and the class, since libraries move classes between their modules."""
    return f"{name.partition('.')[0]}.{name.rpartition('.')[2]}"


@functools.lru_cache(maxsize=4096)
def adapter(cls: Any) -> Any:
    """The back end's object that knows instances of a registered class."""
    load = next(_registered[name][1] for name in _classify(cls)[1] if name in _registered)
    return load and load()


@functools.lru_cache(maxsize=4096)
def _classify(cls: Any) -> tuple[str, tuple[str, ...]]:
    names = tuple(f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
    kinds = [_registered[name][0] for name in names if name in _registered]
    if hasattr(cls, "shape") and hasattr(cls, "__matmul__") and issubclass(cls, dict):
        kinds.append(OPAQUE)  # A sparse matrix.
    kinds += [kind for bases, kind in _BY_BASE if issubclass(cls, bases)]
    kinds.append(DATACLASS if dataclasses.is_dataclass(cls) else OPAQUE)
    return kinds[0], names


def _holds_its_values(mapping: Any) -> bool:
    """False for the likes of an open archive, which walking would read whole, and to no purpose."""
    if type(mapping) not in _lazy_mappings:
        try:
            if all(mapping[key] is mapping[key] for key in mapping):
                return True
        except Exception:  # It is closed, perhaps. The body can say so, if it uses it.
            return False
        _lazy_mappings.add(type(mapping))
    return False


def walk(
    value: Any, visit: Visitor, seen: dict[int, Any] | None = None, path: list[Any] | None = None
) -> Any:
    """Call `visit(node, kind)` on `value`, and on what is in each container that it opens.

    It returns `OPEN`, or what is to stand in the node's place. A container is rebuilt only if
    something in it was replaced. Scalars are passed over, and an object is visited once: `seen`
    has what stands for each, by id.

    With a `path`, every place is visited, scalars too, and the list holds the keys that lead there.
    """
    kind = kind_of(value)
    if path is None:
        if kind is SCALAR:
            return value
        if seen is None:
            seen = {}
        elif id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = value
    result = visit(value, kind)
    if result is OPEN:
        new = old = children(value, kind)
        if path is not None:
            new = []
            for key, child in zip(keys(value, kind), old, strict=True):
                path.append(key)
                new.append(walk(child, visit, None, path))
                path.pop()
        elif not only_scalars(old):
            new = [walk(child, visit, seen) for child in old]
        result = value if new is old or all(map(is_, old, new)) else rebuild(value, kind, new)
    if seen is not None:
        seen[id(value)] = result
    return result


def substitute(value: Any, replace: Visitor) -> Any:
    """`value` with each leaf replaced. Only the containers whose contents change are new."""
    kind = kind_of(value)
    if kind not in CONTAINERS:
        return replace(value, kind)
    return walk(value, lambda node, kind: OPEN if kind in CONTAINERS else replace(node, kind))


def only_scalars(values: Iterable[Any]) -> bool:
    """A check at C speed, which spares walking a long list of numbers or texts."""
    return SCALAR_TYPES.issuperset(map(type, values))


def keys(node: Any, kind: str) -> list[Any]:
    if kind is TUPLE or kind is LIST:
        return list(range(len(node)))
    if kind is DICT or kind is MAPPING:
        return list(storage_class(node).keys(node))
    return list(attributes(node))


def children(node: Any, kind: str) -> Any:
    """A container's values, in the order of its `keys`."""
    if kind is TUPLE or kind is LIST:
        return node
    if kind is DICT or kind is MAPPING:
        return list(storage_class(node).values(node))
    return list(attributes(node).values())


def attributes(node: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots. Do not edit the result."""
    found: dict[str, Any] = getattr(node, "__dict__", {})
    cls: Any = type(node)
    if names := slots(cls):
        return found | {name: getattr(node, name) for name in names if hasattr(node, name)}
    return found


@functools.lru_cache(maxsize=4096)
def slots(cls: Any) -> tuple[str, ...]:
    if issubclass(cls, tuple):
        return ()  # Those of a struct sequence are its items.
    return tuple(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )


def storage_class(mapping: Any) -> Any:
    """The class whose methods reach its items, past a subclass that forbids or converts them."""
    if type(mapping) is not dict and isinstance(mapping, OrderedDict):
        return OrderedDict
    return dict if isinstance(mapping, dict) else type(mapping)


def blank(node: Any, kind: str) -> Any:
    """A mutable object of the same class, to `fill`. Its constructor could want anything."""
    cls: Any = type(node)
    if isinstance(node, dict):
        twin = dict.__new__(cls)
        if getattr(node, "__dict__", None) is node:
            object.__setattr__(twin, "__dict__", twin)
        return twin
    if kind is LIST:
        return list.__new__(cls)
    return object.__new__(cls) if kind is STATEFUL else copy.copy(node)


def fill(target: Any, source: Any, kind: str, convert: Callable[[Any], Any]) -> None:
    """Make `target` hold what `source` does, with each key, value and attribute converted."""
    names, values = keys(source, kind), children(source, kind)
    if kind is DICT and not only_scalars(names):
        names = list(map(convert, names))
    refill(target, kind, names, values if only_scalars(values) else list(map(convert, values)))
    if isinstance(source, dict | list) and type(source) not in _BUILT_IN:
        _copy_attributes(target, source, lambda _, value: convert(value))


def refill(node: Any, kind: str, names: list[Any], values: list[Any]) -> None:
    """Replace what a mutable container holds."""
    if kind is LIST:
        list.__setitem__(node, slice(None), values)
    elif kind is DICT:
        cls = storage_class(node)
        if node and list(map(id, cls.keys(node))) != list(map(id, names)):
            cls.clear(node)
        for name, value in zip(names, values, strict=True):
            cls.__setitem__(node, name, value)
    else:
        state = getattr(node, "__dict__", {})
        for name in state.keys() - set(names):
            del state[name]
        _set_attributes(node, dict(zip(names, values, strict=True)))


def rebuild(node: Any, kind: str, values: list[Any]) -> Any:
    """A container like `node` with other values."""
    cls = type(node)
    if cls in _BUILT_IN:
        return cls(zip(node, values, strict=True) if cls is dict else values)
    names, old = keys(node, kind), children(node, kind)
    changes = {id(a): b for a, b in zip(old, values, strict=True) if a is not b}
    if kind is TUPLE:
        is_struct = hasattr(cls, "n_sequence_fields")
        twin = cls(values) if is_struct else tuple.__new__(cls, values)
    elif kind is not MAPPING:
        refill(twin := blank(node, kind), kind, names, values)
        if not isinstance(node, dict | list):
            return twin
    elif attributes(node) and not any(id(a) in changes for a in old if kind_of(a) is SCALAR):
        twin = object.__new__(cls)  # Its values are somewhere among its attributes.
    else:
        return cls(dict(zip(names, values, strict=True)))
    by_name = {name: (a, b) for name, a, b in zip(names, old, values, strict=True)}

    def follow(name: str, value: Any) -> Any:
        """Some classes keep each item as an attribute too."""
        if name in by_name and by_name[name][0] is value:
            return by_name[name][1]
        return walk(value, lambda part, kind: OPEN if kind in CONTAINERS else part, changes)

    _copy_attributes(twin, node, follow)
    return twin


def _copy_attributes(target: Any, source: Any, convert: Callable[[str, Any], Any]) -> None:
    if (found := attributes(source)) and found is not source:
        _set_attributes(target, {name: convert(name, value) for name, value in found.items()})


def _set_attributes(node: Any, values: dict[str, Any]) -> None:
    """Past `__setattr__`, since it may be frozen, or a module. `values` is used up."""
    cls: Any = type(node)
    for name in slots(cls):
        if name in values:
            object.__setattr__(node, name, values.pop(name))
    if values:
        vars(node).update(values)
