"""Turns values into a snapshot: nodes for the header, and a list of arrays to copy."""

import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from trimtab.checkpoints import arrays, objects
from trimtab.checkpoints.arrays import Unsupported
from trimtab.checkpoints.file import ALIGNMENT, Bytes, Node
from trimtab.errors import UsageError
from trimtab.values import tree

#: The only classes that a checkpoint can name.
SEQUENCES: Final = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
MAPPINGS: Final = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
FACTORIES: Final = {cls.__name__: cls for cls in (int, float, str, list, set, dict, deque)}

_AS_THEY_ARE = frozenset({type(None), bool, float, str})
#: Python refuses to print very long integers in decimal.
_LONG = 1 << 63
#: Bytes up to this length, such as keys, go in the header.
_SHORT = 256

#: A value's place, as its container's place and its key. Text is made only for a message.
Place: TypeAlias = tuple[Any, ...]


def place_text(place: Place) -> str:
    return f"{place_text(place[0])}[{place[1]!r}]" if place else "state"


class Snapshot:
    """It refers to the program's arrays until `fill` has copied them."""

    def __init__(self, state: Mapping[Any, Any], start: "Start | None" = None) -> None:
        self._start = start
        self.nbytes = 0
        #: The objects that it cannot build, but only fill.
        self.objects: dict[Place, objects.Access] = {}
        #: For each of them, what loading cannot change: its class's name and its signature.
        self.fixed: dict[Place, tuple[str, dict[str, str]]] = {}
        #: The arrays, tensors and handles outside such objects, with their nodes' types.
        self.exposed: list[tuple[str, Place, Any]] = []
        self._devices: dict[Any, None] = {}
        self._copies: list[tuple[Node, Any]] = []
        self._offsets: dict[Hashable, int] = {}
        #: With each value, to keep its id from being reused.
        self._seen: dict[tuple[int, bool], tuple[Any, Node]] = {}
        self._shared = 0
        try:
            self.state = self._node(dict(state), (), exposed=True)
        except RecursionError:
            raise UsageError(
                "state contains itself, or is nested too deeply; save it through a (get, set) pair"
            ) from None

    @property
    def gpu(self) -> Any:
        """The device of its first tensor that is not on the host."""
        return next(iter(self._devices), None)

    def add(self, value: Any) -> Node:
        """The node for a plain value that is no part of the state."""
        return self._node(value, (), exposed=False)

    def holds(self, value: Any) -> bool:
        return any((id(value), exposed) in self._seen for exposed in (True, False))

    def fill(self, data: Bytes) -> Bytes:
        for node, source in self._copies:
            if node["type"] == "array":
                arrays.view(node, data)[...] = source
        if sources := [pair for pair in self._copies if pair[0]["type"] == "tensor"]:
            from trimtab.checkpoints import tensors

            tensors.wait(list(self._devices))
            for node, source in sources:
                tensors.copy(tensors.view(node, data), source)
        return data

    def _node(self, value: Any, place: Place, *, exposed: bool) -> Node:
        cls = type(value)
        if cls in _AS_THEY_ARE or (cls is int and -_LONG <= value < _LONG):
            return value
        if (seen := self._seen.get((id(value), exposed))) is not None:
            # Marked, so that it is one object again when restored.
            if "id" not in seen[1]:
                self._shared = seen[1]["id"] = self._shared + 1
            return seen[1]
        try:
            node = self._new_node(value, place, exposed)
        except Unsupported as what:
            raise UsageError(
                f"{place_text(place)} is {what}, which a checkpoint cannot hold; in its place, give"
                " a (get, set) pair of functions that convert it to and from plain values or arrays"
            ) from None
        self._seen[id(value), exposed] = value, node
        return node

    def _new_node(self, value: Any, place: Place, exposed: bool) -> Node:
        cls, kind = type(value), tree.kind_of(value)
        name = cls.__name__
        if kind is tree.ARRAY:
            return self._mark(self._array(value), value, place, exposed)
        if kind is tree.TENSOR:
            return self._mark(self._tensor(value, place), value, place, exposed)
        if kind is tree.HANDLE:
            inner = self._node(objects.peek(value), place, exposed=exposed)
            return self._mark({"type": "handle", "value": inner}, value, place, exposed)
        if MAPPINGS.get(name) is cls and (node := self._mapping(value, place, exposed)):
            return node
        if (SEQUENCES.get(name) is not cls or cls is tuple) and (access := objects.access(value)):
            return self._object(name, access, place, exposed)
        if SEQUENCES.get(name) is cls or (kind is tree.TUPLE and hasattr(cls, "_fields")):
            return self._sequence(value, place, exposed)
        return self._leaf(value)

    def _leaf(self, value: Any) -> Node:
        cls = type(value)
        if cls is int:
            return {"type": "int", "hex": hex(value)}
        if cls is complex:
            return {"type": "complex", "parts": [value.real, value.imag]}
        if cls is bytes and len(value) <= _SHORT:
            return {"type": "bytes", "hex": value.hex()}
        if cls in (bytes, bytearray):
            return {"type": cls.__name__, "value": self._array(np.frombuffer(value, np.uint8))}
        if isinstance(value, np.generic):
            return arrays.describe_scalar(value)
        name = tree.base_names(value)[0]
        if name == "torch.Size":
            return {"type": name, "parts": list(value)}
        if name == "torch.dtype":
            return {"type": name, "name": str(value).removeprefix("torch.")}
        raise Unsupported(f"of type {name.removeprefix('builtins.')}")

    def _items(self, keys: Iterable[Any], values: Any, place: Place, exposed: bool) -> list[Node]:
        if _AS_THEY_ARE.issuperset(map(type, values)):  # At C speed, for a long history.
            return list(values)
        pairs = zip(keys, values, strict=True)
        return [self._node(value, (place, key), exposed=exposed) for key, value in pairs]

    def _sequence(self, value: Any, place: Place, exposed: bool) -> Node:
        name = type(value).__name__
        node: Node = {"type": name, "items": self._items(range(len(value)), value, place, exposed)}
        if hasattr(value, "_fields"):
            node.update(type="namedtuple", name=name, fields=list(value._fields))
        elif isinstance(value, deque):
            node.update(maxlen=value.maxlen)
        return node

    def _mapping(self, value: Any, place: Place, exposed: bool) -> Node:
        """None if it has a factory that only the program can supply."""
        node: Node = {"type": type(value).__name__}
        if (factory := getattr(value, "default_factory", None)) is not None:
            if factory not in FACTORIES.values():
                return None
            node["factory"] = factory.__name__
        node["keys"] = self._items(value, value, place, exposed=False)
        node["items"] = self._items(value, value.values(), place, exposed)
        if hasattr(value, "_metadata"):  # Modules keep the versions of their layouts here.
            node["metadata"] = self.add(value._metadata)
        return node

    def _object(self, name: str, access: objects.Access, place: Place, exposed: bool) -> Node:
        if self._start is not None:
            self._start.check(name, access, place)
        self.objects[place], self.fixed[place] = access, (name, access.signature)
        node: Node = {"type": "object", "kind": access.kind, "checked": access.checked}
        node["signature"] = access.signature
        node["value"] = self._node(access.get(), place, exposed=exposed and access.is_container)
        if access.extras is not None:
            node["extras"] = self._node(access.extras(), place, exposed=False)
        return node

    def _array(self, array: Any) -> Node:
        return self._store(arrays.describe(array), array, id(array))

    def _tensor(self, tensor: Any, place: Place) -> Node:
        from trimtab.checkpoints import tensors

        tensors.check(tensor)
        if tensor.is_sparse:
            parts = [self.add(tensor._indices()), self.add(tensor._values())]
            shape, coalesced = list(tensor.shape), tensor.is_coalesced()
            return {"type": "sparse", "shape": shape, "coalesced": coalesced, "parts": parts}
        if not tensor.is_cpu:
            self._devices[tensor.device] = None
        node = self._store(tensors.describe(tensor), tensor, tensors.identity(tensor))
        if node["requires_grad"]:
            node["grad"] = self._node(tensor.grad, place, exposed=False)
        return node

    def _store(self, node: Node, source: Any, identity: Hashable) -> Node:
        if identity not in self._offsets:
            self._offsets[identity] = self.nbytes
            self.nbytes += source.nbytes + -source.nbytes % ALIGNMENT
            self._copies.append((node, source))
        node["offset"] = self._offsets[identity]
        return node

    def _mark(self, node: Node, value: Any, place: Place, exposed: bool) -> Node:
        """Note whether the loop edits this array, has moved it, or has put it in another's place.

        Restoring does likewise. The array that was replaced may be in use elsewhere, as when the
        best weights so far start out as the model's own.
        """
        if exposed:
            self.exposed.append((node["type"], place, value))
            node["in_place"] = self._start is None or self._start.arrays.get(id(value)) is value
            if self._start and node["in_place"] and self._start.places[id(value)] != place:
                node["from"] = place_text(self._start.places[id(value)])
        return node


class Start:
    """What the state held when the loop began, which is what a resumed run will have."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._kinds = {place: access.kind for place, access in snapshot.objects.items()}
        self._fixed = snapshot.fixed
        self.arrays = weakref.WeakValueDictionary({id(a): a for _, _, a in snapshot.exposed})
        self.places = {id(a): place for _, place, a in snapshot.exposed}

    def check(self, name: str, access: objects.Access, place: Place) -> None:
        """Refuse an object that a resumed run could not load, while that costs little work."""
        if self._kinds.get(place) != access.kind or self._fixed[place][0] != name:
            raise UsageError(
                f"{place_text(place)} is {access.kind} that was not there when the loop began, so a"
                " resumed run would have nothing to load it into; create it before the loop, or"
                " keep its contents as plain values"
            )
        if self._fixed[place][1] != access.signature:
            raise UsageError(
                f"{place_text(place)} has other parameters than when the loop began, so a resumed"
                " run could not load it; give it all of them before the loop, and hold some back"
                " with requires_grad_(False)"
            )
