"""Turns values into a snapshot: nodes for the header, and a list of arrays to copy."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import numpy as np

from trimtab.calls.grids import Grid
from trimtab.checkpoints import arrays, generators, loaders, memory, objects, stored
from trimtab.checkpoints.arrays import Unsupported
from trimtab.checkpoints.file import ALIGNMENT, Bytes, Node
from trimtab.errors import UsageError
from trimtab.values import tree

if TYPE_CHECKING:
    from trimtab.checkpoints.start import Start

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
        #: Some of its arrays are in files, and so keep what a run that is killed has done to them.
        self.has_files = False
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
        self._seen: dict[tuple[int, Any], tuple[Any, Node]] = {}
        self._shared = 0
        self._source = state
        #: While a change to an attribute is added: it gives the nodes of the program's own objects.
        self._refer: Callable[[Any], Node] | None = None
        self.generators: list[tuple[Node, Place, Any]] = []
        self._kept: list[memory.Origin] = []
        self._loose: list[tuple[Node, Any]] = []
        try:
            self.state = self._node(dict(state), (), exposed=True)
        except RecursionError:
            raise UsageError(
                "state contains itself, or is nested too deeply; save it through a (get, set) pair"
            ) from None
        self._covered = {*self._offsets, *(key for key, exposed in self._seen if not exposed)}
        self._in_state = {key for key, _ in self._seen}
        if start is not None:
            start.check_parameters(self)
            start.trace(self.generators)

    @property
    def gpu(self) -> Any:
        """The device of its first tensor that is not on the host."""
        return next(iter(self._devices), None)

    def add(self, value: Any, refer: Callable[[Any], Node] | None = None) -> Node:
        """The node for a plain value that is no part of the state. `refer` is asked first."""
        outer, self._refer = self._refer, refer
        try:
            return self._node(value, (), exposed=False)
        finally:
            self._refer = outer

    def attempt(self, add: Callable[[], Node], most_bytes: int | None) -> Node:
        """Add what may not be saveable. If it raises `Unsupported`, nothing is left of it."""
        tables: list[Any] = [self._offsets, self._seen, self._copies, self._loose]
        lengths, nbytes = list(map(len, tables)), self.nbytes
        try:
            node = add()
            if most_bytes is not None and self.nbytes - nbytes > most_bytes:
                raise Unsupported("too large")
        except (Unsupported, UsageError, RecursionError):
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem() if isinstance(table, dict) else table.pop()
            self.nbytes = nbytes
            raise Unsupported("not saveable") from None
        return node

    def placed(self, array: Any, is_kept: bool) -> Node:
        """The node for an array that an object holds."""
        node = self._array(array) if isinstance(array, np.ndarray) else self._tensor(array, ())
        if not is_kept:
            self._loose.append((node, array))
        return node

    def keep(self, origin: memory.Origin) -> None:
        self._kept.append(origin)

    def blocks(self) -> list[dict[str, Any]]:
        """The memory that its arrays share. Call it when all of them have been added."""
        assert self._start is not None
        return memory.plan(self._loose, self._kept, self._start.windows) if self._loose else []

    def holds(self, value: Any) -> bool:
        return id(value) in self._in_state

    def covers(self, value: Any) -> bool:
        """Whether some object's `state_dict` has it, or it is an array that `state` has."""
        if tree.kind_of(value) is not tree.TENSOR:
            return id(value) in self._covered
        from trimtab.checkpoints import tensors

        return tensors.identity(value) in self._covered

    def listed(self, *, with_objects: bool) -> set[int]:
        """The ids of what is restored in place as part of `state`."""
        found = {key for key, exposed in self._seen if exposed is True} | {id(self._source)}
        return found if with_objects else found - set(map(id, self.owners().values()))

    def owners(self) -> dict[str, Any]:
        """The objects whose attributes are saved too, by their places."""
        found = self.objects.items()
        return {place_text(p): access.owner for p, access in found if access.owner is not None}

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
        key = id(value), self._refer or exposed
        if (seen := self._seen.get(key)) is None and self._refer is not None:
            if (node := self._refer(value)) is not None:
                self._seen[key] = value, node
                return node
            seen = self._seen.get((id(value), True))
        if seen is not None:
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
        self._seen[key] = value, node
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
        if exposed and (access := stored.access(value)):
            self.has_files = True
            return self._object(value, access, place, exposed)
        if MAPPINGS.get(name) is cls and (node := self._mapping(value, place, exposed)):
            return node
        if cls is Grid:
            return self._sequence(tuple(value), place, exposed)
        if (SEQUENCES.get(name) is not cls or cls is tuple) and (access := objects.access(value)):
            return self._object(value, access, place, exposed)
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
        if cls is type(Path()):
            return {"type": "path", "text": str(value)}
        if cls is range:
            return {"type": "range", "parts": self.add([value.start, value.stop, value.step])}
        if cls is timedelta:
            return {"type": "timedelta", "parts": [value.days, value.seconds, value.microseconds]}
        # The text of a time has its offset, but not the rules of a zone.
        if cls is date or (cls is datetime and isinstance(value.tzinfo, timezone | None)):
            return {"type": cls.__name__, "text": value.isoformat()}
        name = tree.base_names(value)[0]
        if name == "torch.Size":
            return {"type": name, "parts": list(value)}
        if name == "torch.dtype":
            return {"type": name, "name": str(value).removeprefix("torch.")}
        raise Unsupported(f"of type {name.removeprefix('builtins.')}")

    def _items(self, keys: Iterable[Any], values: Any, place: Place, exposed: bool) -> list[Node]:
        classes = set(map(type, values))  # At C speed, for a long history or a generator's words.
        if classes <= _AS_THEY_ARE or (classes == {int} and max(map(abs, values)) < _LONG):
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

    def _object(self, value: Any, access: objects.Access, place: Place, exposed: bool) -> Node:
        name = type(value).__name__
        node: Node = {"type": "object", "kind": access.kind, "checked": access.checked}
        if recipe := access.generator and generators.recipe(value):
            node["recipe"] = recipe
            if self._refer is None:
                self.generators.append((node, place, value))
            else:
                node["new"] = True
        elif self._refer is not None:
            raise Unsupported(access.kind)
        elif self._start is not None:
            self._start.check(name, access, place)
        if self._refer is None:
            self.objects[place], self.fixed[place] = access, (name, access.signature)
        if loaders.is_known(value):
            node["loader"] = True
        node["signature"] = access.signature
        node["value"] = self._node(access.get(), place, exposed=exposed and access.is_container)
        if access.extras is not None:
            node["extras"] = self._node(access.extras(), place, exposed=False)
        return node

    def _array(self, array: Any) -> Node:
        self.has_files |= isinstance(array, np.memmap) and array.mode in ("r+", "w+")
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
        start, is_dense = self._start, node["type"] in ("array", "tensor")
        if not exposed:
            if is_dense and self._refer is not None:
                self._loose.append((node, value))
            return node
        self.exposed.append((node["type"], place, value))
        node["in_place"] = start is None or start.arrays.get(id(value)) is value
        if start is None:
            return node
        if node["in_place"] and start.places[id(value)] != place:
            node["from"] = place_text(start.places[id(value)])
        if not is_dense:
            return node
        origin = start.origins[id(value)] if node["in_place"] else None
        is_kept = origin is not None and origin.span == memory.span(value)
        if origin and node["type"] == "tensor":
            # It is the same object after its `.data` is set, but has other memory.
            node["rebound"] = not is_kept
        if origin and is_kept and memory.is_writable(value):
            self._kept.append(origin)
        else:
            self._loose.append((node, value))
        return node
