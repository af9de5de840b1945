"""The containers that arguments and results are made of.

General libraries for this need each class registered, and rebuild everything that they walk.
Here any mapping or dataclass must open, and a container that holds nothing of interest must stay
the same object.
"""

import copy
import dataclasses
import enum
import functools
import types
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Final

import numpy as np

SCALAR: Final = "scalar"  # immutable, and holds no array
TENSOR: Final = "tensor"
ARRAY: Final = "array"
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

# By name, so that looking at a value never imports torch.
_NAMED = {
    "torch.Tensor": TENSOR,
    "torch.nn.modules.module.Module": STATEFUL,
    "torch.optim.optimizer.Optimizer": STATEFUL,
    "torch.optim.lr_scheduler.LRScheduler": STATEFUL,
    "torch.amp.grad_scaler.GradScaler": STATEFUL,
    "torch.Size": SCALAR,
    "torch.dtype": SCALAR,
    "torch.device": SCALAR,
    "trimtab.calls.handles.Handle": HANDLE,
}
_BY_BASE: tuple[tuple[Any, str], ...] = (
    ((*SCALAR_TYPES, np.generic, enum.Enum, range, slice, frozenset, type), SCALAR),
    (np.ndarray, ARRAY),
    (Future, FUTURE),
    (tuple, TUPLE),
    (list, LIST),
    ((dict, UserDict), DICT),
    (Mapping, MAPPING),
    ((types.FunctionType, types.MethodType, types.BuiltinFunctionType), CALLABLE),
    (functools.partial, CALLABLE),
)


def kind_of(value: object) -> str:
    cls: Any = type(value)
    return _classify(cls)[0]


def base_names(value: object) -> tuple[str, ...]:
    """The full names of the classes that `value` is an instance of."""
    cls: Any = type(value)
    return _classify(cls)[1]


@functools.lru_cache(maxsize=4096)
def _classify(cls: Any) -> tuple[str, tuple[str, ...]]:
    names = tuple(f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
    kinds = [_NAMED[name] for name in names if name in _NAMED]
    kinds += [kind for bases, kind in _BY_BASE if issubclass(cls, bases)]
    kinds.append(DATACLASS if dataclasses.is_dataclass(cls) else OPAQUE)
    return kinds[0], names


def only_scalars(values: Iterable[Any]) -> bool:
    """A check at C speed, which spares walking a long list of numbers or texts."""
    return SCALAR_TYPES.issuperset(map(type, values))


def keys(node: Any, kind: str) -> list[Any]:
    if kind in (TUPLE, LIST):
        return list(range(len(node)))
    if kind in (DICT, MAPPING):
        return list(node)
    names = list(getattr(node, "__dict__", ()))
    if kind is not STATEFUL:
        slots = (
            name
            for cls in type(node).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
        )
        names += [name for name in slots if hasattr(node, name)]
    return names


def children(node: Any, kind: str) -> Any:
    """A container's values, in the order of its `keys`."""
    if kind in (TUPLE, LIST):
        return node
    if kind in (DICT, MAPPING):
        return list(node.values())
    if kind is not STATEFUL:
        return [getattr(node, name) for name in keys(node, kind)]
    return list(vars(node).values())


def rebuild(node: Any, kind: str, values: list[Any]) -> Any:
    """A container like `node` with other values."""
    if kind is TUPLE:
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    if kind is MAPPING:
        return type(node)(dict(zip(node, values, strict=True)))
    twin = copy.copy(node)
    refill(twin, kind, keys(node, kind), values)
    return twin


def refill(node: Any, kind: str, names: list[Any], values: list[Any]) -> None:
    """Replace what a mutable container holds."""
    if kind is LIST:
        node[:] = values
    elif kind is DICT:
        if list(map(id, node)) != list(map(id, names)):
            node.clear()
        for name, value in zip(names, values, strict=True):
            node[name] = value
    elif kind is not STATEFUL:
        for name, value in zip(names, values, strict=True):
            object.__setattr__(node, name, value)  # It may be frozen.
    else:
        state = vars(node)
        for name in state.keys() - set(names):
            del state[name]
        state.update(zip(names, values, strict=True))


def substitute(value: Any, replace: Callable[[Any, str], Any]) -> Any:
    """`value` with each leaf replaced. Only the containers whose contents change are new."""
    kind = kind_of(value)
    if kind not in CONTAINERS:
        return replace(value, kind)
    seen: dict[int, tuple[Any, Any]] = {}
    return _substitute(value, kind, replace, seen)


def _substitute(
    node: Any, kind: str, replace: Callable[[Any, str], Any], seen: dict[int, tuple[Any, Any]]
) -> Any:
    if kind is SCALAR:
        return node
    if id(node) in seen:
        return seen[id(node)][1]
    seen[id(node)] = (node, node)
    if kind not in CONTAINERS:
        result = replace(node, kind)
    elif only_scalars(old := children(node, kind)):
        return node
    else:
        new = [_substitute(child, kind_of(child), replace, seen) for child in old]
        same = all(a is b for a, b in zip(old, new, strict=True))
        result = node if same else rebuild(node, kind, new)
    seen[id(node)] = (node, result)
    return result
