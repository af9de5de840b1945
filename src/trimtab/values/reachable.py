"""Looks inside objects of unknown classes, which never move with a task."""

import copy
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from trimtab.values import tree
from trimtab.values.tree import CALLABLE, CONTAINERS, OPAQUE, SCALAR, STATEFUL

#: Such an object can lead to all of a program, so the search has limits.
_DEPTH = 6
_MOST_NODES = 5000
_MOST_ARRAY_BYTES = 1 << 20


def reach(roots: Iterable[Any], *, into_modules: bool = True) -> Iterator[Any]:
    """`roots` and what they lead to, nearest first."""
    queue = deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_NODES:
        node, depth = queue.popleft()
        if id(node) in seen or tree.kind_of(node) is SCALAR:
            continue
        seen[id(node)] = node
        yield node
        is_open = depth < _DEPTH and (into_modules or tree.kind_of(node) is not STATEFUL)
        if is_open and not tree.only_scalars(inner := contents(node)):
            queue.extend((child, depth + 1) for child in inner)


def tensors(roots: Iterable[Any]) -> list[Any]:
    return [node for node in reach(roots) if tree.kind_of(node) is tree.TENSOR]


def is_plain_object(node: Any) -> bool:
    """An instance whose state is its attributes, and is no lock, logger or file."""
    package = type(node).__module__.partition(".")[0]
    is_own = package not in sys.stdlib_module_names or type(node) is types.SimpleNamespace
    return (
        tree.kind_of(node) is OPAQUE and package != "trimtab" and (is_own or package == "__main__")
    )


def holds_host_model(node: Any) -> bool:
    """Whether an attribute of such an object is a module with weights on the host."""
    torch = sys.modules.get("torch")
    if torch is None or not is_plain_object(node):
        return False
    values = list(getattr(node, "__dict__", {}).values())
    modules = [value for value in values if issubclass(type(value), torch.nn.Module)]
    return any(weight.is_cpu for module in modules for weight in islice(module.parameters(), 1))


def is_setting(value: Any) -> bool:
    """Whether `value`, put where None stood, is a choice made on first use rather than a tally.

    A Hugging Face model fills in its config's `problem_type` when it first sees labels.
    """
    return type(value) is str


class Snapshot:
    """The attributes of such objects, what their containers hold, and their small arrays."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        for node in reach(roots):
            state = vars(node) if is_plain_object(node) and hasattr(node, "__dict__") else node
            if isinstance(state, dict | list | set | deque):
                self._containers.append((state, copy.copy(state)))
            elif (array := _small_host_array(node)) is not None:
                self._arrays.append((array, array.tobytes()))

    def __bool__(self) -> bool:
        return bool(self._containers or self._arrays)

    def restore(self, *, but_for_settings: bool = False) -> bool:
        """True if anything had changed."""
        changed = False
        for state, old in self._containers:
            if but_for_settings and isinstance(state, dict):
                unset = [key for key, value in old.items() if value is None]
                old.update({key: state[key] for key in unset if is_setting(state.get(key))})
            if _identities(state) != _identities(old):
                changed = True
                state.clear()
                (state.update if isinstance(state, dict | set) else state.extend)(old)
        for array, data in self._arrays:
            if array.tobytes() != data:
                changed = True
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
        return changed


def _small_host_array(node: Any) -> Any:
    if tree.kind_of(node) is tree.TENSOR:
        try:
            node = node.detach().numpy()
        except (TypeError, RuntimeError):  # It is on a GPU, or is of a sort that NumPy lacks.
            return None
    is_small = isinstance(node, np.ndarray) and node.nbytes <= _MOST_ARRAY_BYTES
    return node if is_small and node.flags.writeable and not node.dtype.hasobject else None


def _identities(state: Any) -> list[int]:
    return list(map(id, [*state, *state.values()] if isinstance(state, dict) else state))


def contents(node: Any) -> Any:
    kind = tree.kind_of(node)
    if kind in CONTAINERS or kind is STATEFUL or is_plain_object(node):
        return tree.children(node, kind)
    if kind is CALLABLE and isinstance(node, types.MethodType):
        return [node.__self__]
    return list(node) if isinstance(node, deque | set) else ()
