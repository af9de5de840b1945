"""Puts a snapshot's values back, into the program's own objects wherever it has them."""

import functools
import importlib
from collections import deque, namedtuple
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from trimtab.calls.context import RUNNING
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.checkpoints import arrays, objects
from trimtab.checkpoints.capture import FACTORIES, MAPPINGS, SEQUENCES, Snapshot, place_text
from trimtab.checkpoints.file import Bytes, Node
from trimtab.values import tree


class Restorer:
    """Each `live` argument is what the program has in a value's place, or None.

    With `edit`, it is changed to match. Without, it only says where new tensors go. `now` is the
    program's state. Without it, new tensors stay on the host.
    """

    def __init__(self, data: Bytes, now: Snapshot | None = None) -> None:
        self._data, self._now = data, now
        #: For what the loop has moved to another place.
        self._homes = {(kind, place_text(p)): a for kind, p, a in (now.exposed if now else ())}
        self._edits: list[Callable[[], object]] = []
        self._edited: set[int] = set()
        self._shared: dict[int, Any] = {}

    def value(self, node: Node) -> Any:
        return self._restore(node, None, edit=False)

    def load_objects(self, node: Node, state: MutableMapping[Any, Any]) -> None:
        """The half that runs the program's code, and so may fail. It edits nothing else."""
        restored = self._restore(node, dict(state), edit=True)
        if not isinstance(restored, Mapping):
            raise ValueError("its state is not a mapping")
        self._edits.append(lambda: _refill(state, restored))

    def edit_the_rest(self) -> None:
        for edit in self._edits:
            edit()

    def _restore(self, node: Node, live: Any, *, edit: bool) -> Any:
        if not isinstance(node, dict):
            return node
        if "id" not in node:
            return self._build(node, live, edit)
        if node["id"] not in self._shared:
            self._shared[node["id"]] = self._build(node, live, edit)
        return self._shared[node["id"]]

    def _build(self, node: Node, live: Any, edit: bool) -> Any:
        if "from" in node:
            live = self._homes.get((node["type"], node["from"]))
        match node["type"]:
            case "array":
                return self._array(node, live, edit)
            case "tensor":
                return self._tensor(node, live, edit)
            case "object":
                return self._object(node, live, edit)
            case "handle":
                old = live.get() if isinstance(live, Handle) else None
                new = self._restore(node["value"], old, edit=edit)
                return live if live and new is old else REGISTRY.handle(new, RUNNING.run)
            case "sparse":
                from trimtab.checkpoints import tensors

                indices, values = (self._tensor(part, live, False) for part in node["parts"])
                new = tensors.sparse(indices, values, node)
                if not (edit and node["in_place"] and getattr(live, "is_sparse", False)):
                    return new
                return self._later(live, new, tensors.copy)
            case name if name in MAPPINGS:
                return self._mapping(node, live, edit)
            case name if name in SEQUENCES or name == "namedtuple":
                return self._sequence(node, live, edit)
            case "bytearray":
                new = bytearray(arrays.view(node["value"], self._data))
                return self._later(live, new, _refill) if edit and type(live) is bytearray else new
        return self._leaf(node)

    def _leaf(self, node: Node) -> Any:
        match node["type"]:
            case "int":
                return int(node["hex"], 16)
            case "complex":
                return complex(*node["parts"])
            case "bytes" if "hex" in node:
                return bytes.fromhex(node["hex"])
            case "bytes":
                return arrays.view(node["value"], self._data).tobytes()
            case "scalar":
                return arrays.scalar(node)
            case "torch.Size":
                return importlib.import_module("torch").Size(node["parts"])
            case "torch.dtype":
                from trimtab.checkpoints import tensors

                return tensors.dtype(node["name"])
        raise ValueError(f"it holds a value of the unknown type {node['type']!r}")

    def _later(self, live: Any, new: Any, edit: Callable[[Any, Any], object]) -> Any:
        self._edited.add(id(live))
        self._edits.append(lambda: edit(live, new))
        return live

    def _is_free(self, live: Any) -> bool:
        """One object may stand in two places that have come to hold different values."""
        return id(live) not in self._edited

    def _array(self, node: Node, live: Any, edit: bool) -> Any:
        stored = arrays.view(node, self._data)
        if edit and node["in_place"] and self._is_free(live) and arrays.can_take(live, node):
            return self._later(live, stored, np.copyto)
        return stored.copy(order="K")

    def _tensor(self, node: Node, live: Any, edit: bool) -> Any:
        from trimtab.checkpoints import tensors

        stored = tensors.view(node, self._data)
        if edit and node["in_place"] and self._is_free(live) and tensors.can_take(live, node):
            self._later(live, node["requires_grad"], tensors.set_learning)
            if "grad" in node:
                self._later(live, self._restore(node["grad"], live, edit=False), tensors.set_grad)
            return self._later(live, stored, tensors.copy)
        device = None
        if self._now and tree.kind_of(live) is tree.TENSOR:
            device = live.device
        elif self._now and node["gpu"]:
            device = self._now.gpu
        new = stored.to(device or "cpu", copy=True)
        if node["requires_grad"]:
            tensors.set_grad(new.requires_grad_(), self._restore(node["grad"], new, edit=False))
        return new

    def _object(self, node: Node, live: Any, edit: bool) -> Any:
        access = objects.access(live)
        if access is None or access.kind != node["kind"]:
            raise ValueError(f"it holds {node['kind']}, and the state has none in its place")
        if access.is_container:
            parts = self._restore(node["value"], access.get(), edit=edit)
            if edit:
                self._edits.append(lambda: access.set(parts))
            else:
                access.set(parts)
            return live
        restorer = Restorer(self._data) if access.takes_host else self
        values = [restorer._restore(node["value"], access.get(), edit=False)]
        if "extras" in node:
            values.append(restorer.value(node["extras"]))
        access.set(*values)
        return live

    def _mapping(self, node: Node, live: Any, edit: bool) -> Any:
        new: Any = MAPPINGS[node["type"]]()
        old = dict(live) if isinstance(live, Mapping) else {}
        for key, item in zip(map(self.value, node["keys"]), node["items"], strict=True):
            new[key] = self._restore(item, old.get(key), edit=edit)
        if "factory" in node:
            new.default_factory = FACTORIES[node["factory"]]
        if "metadata" in node:
            new._metadata = self.value(node["metadata"])
        if edit and type(live) is type(new) and self._is_free(live):
            return self._later(live, new, _refill)
        return new

    def _sequence(self, node: Node, live: Any, edit: bool) -> Any:
        old = list(live) if isinstance(live, Sequence) else []
        items = [
            self._restore(item, old[index] if index < len(old) else None, edit=edit)
            for index, item in enumerate(node["items"])
        ]
        new: Any
        if node["type"] == "namedtuple":
            fields = tuple(node["fields"])
            same = getattr(live, "_fields", None) == fields
            new = (type(live) if same else _namedtuple(node["name"], fields))._make(items)
        elif node["type"] == "deque":
            new = deque(items, node["maxlen"])
        else:
            new = SEQUENCES[node["type"]](items)
        if not edit or type(live) is not type(new):
            return new
        if isinstance(new, tuple | frozenset):
            return live if list(map(id, old)) == list(map(id, items)) and old else new
        fits = getattr(live, "maxlen", None) == node.get("maxlen")
        return self._later(live, new, _refill) if fits and self._is_free(live) else new


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class like the program's. `namedtuple` takes nothing but identifiers."""
    return namedtuple(name, fields, rename=True)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, MutableMapping | set):
        container.update(contents)
    else:
        container.extend(contents)
