"""Puts a snapshot's values back, into the program's own objects wherever it has them."""

import importlib
from collections import deque, namedtuple
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from datetime import date, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.calls.context import RUNNING
from trimtab.calls.grids import Grid
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.checkpoints import arrays, generators, memory, objects, stored
from trimtab.checkpoints.capture import FACTORIES, MAPPINGS, SEQUENCES, Snapshot, place_text
from trimtab.checkpoints.file import Bytes, Node
from trimtab.values import tree


class Restorer:
    """Each `live` argument is what the program has in a value's place, or None.

    With `edit`, it is changed to match. Without, it only says where new tensors go. `now` is the
    program's state. Without it, new tensors stay on the host.
    """

    def __init__(
        self,
        data: Bytes,
        now: Snapshot | None = None,
        blocks: memory.Blocks | None = None,
        gpu: Any = None,
    ) -> None:
        self._data, self._now, self._blocks = data, now, blocks
        self._gpu = (now and now.gpu) or gpu
        #: For what the loop has moved to another place.
        self._homes = {(kind, place_text(p)): a for kind, p, a in (now.exposed if now else ())}
        self._homes |= {("object", place_text(p)): g for _, p, g in (now.generators if now else ())}
        self._edits: list[Callable[[], object]] = []
        self._extras: list[Callable[[], object]] = []
        self._edited: set[int] = set()
        self._shared: dict[int, Any] = {}
        self._resolve: Callable[[Node], Any] | None = None
        #: What takes back the edits that had to be made before the objects were loaded.
        self.undo: list[Callable[[], object]] = []
        self.generators: list[Callable[[], object]] = []
        #: The ids of the objects whose `load_state_dict` is not to be called.
        self.unloaded: set[int] = set()

    def value(self, node: Node) -> Any:
        return self._restore(node, None, edit=False)

    def new(self, node: Node, old: Any, resolve: Callable[[Node], Any]) -> Any:
        """An attribute's new value. `resolve` gives the program's objects that it refers to."""
        outer, self._resolve = self._resolve, resolve
        try:
            return self._restore(node, old, edit=False)
        finally:
            self._resolve = outer

    def refill(self, live: Any, node: Node) -> list[Callable[[], object]]:
        """The edits that give an array its values, or none if it is unlike the saved one."""
        if node["type"] == "array":
            fits = arrays.can_take(live, node)
            return [partial(np.copyto, live, arrays.view(node, self._data))] if fits else []
        from trimtab.checkpoints import tensors

        if not tensors.can_take(live, node):
            return []
        edits: list[Callable[[], object]] = [
            partial(tensors.update, live, tensors.view(node, self._data)),
            partial(tensors.set_learning, live, node["requires_grad"]),
        ]
        if "grad" in node:
            grad = self._restore(node["grad"], live, edit=False)
            edits.append(partial(tensors.set_grad, live, grad))
        return edits

    def rebind(self, live: Any, node: Node) -> Any:
        """Give a tensor other memory at once, since loading a module needs its shape."""
        from trimtab.checkpoints import tensors

        new = self._tensor(node, live, edit=False)
        old = live.detach().requires_grad_(live.requires_grad)
        self.undo += [
            partial(tensors.set_grad, live, live.grad),
            partial(tensors.rebind, live, old),
        ]
        tensors.rebind(live, new)
        tensors.set_grad(live, new.grad)
        self._edited.add(id(live))
        return live

    def load_objects(self, node: Node, state: MutableMapping[Any, Any]) -> None:
        """The half that runs the program's code, and so may fail. `undo` has its other edits."""
        restored = self._restore(node, dict(state), edit=True)
        if not isinstance(restored, Mapping):
            raise ValueError("its state is not a mapping")
        for set_extras in self._extras:
            set_extras()
        self._edits.append(lambda: _refill(state, restored))

    def edit_the_rest(self) -> None:
        for edit in self._edits:
            edit()

    def set_generators(self) -> None:
        """Once more, last of all, since a loader draws from them as it finds its position."""
        for put in self.generators:
            put()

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
            case "reference" | "instance" | "member" if self._resolve:
                return self._resolve(node)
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
            case "path":
                return Path(node["text"])
            case "range":
                return range(*self.value(node["parts"]))
            case "timedelta":
                return timedelta(*node["parts"])
            case "date":
                return date.fromisoformat(node["text"])
            case "datetime":
                return datetime.fromisoformat(node["text"])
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
        view = self._view(node, stored, None)
        return stored.copy(order="K") if view is None else view

    def _view(self, node: Node, stored: Any, device: Any) -> Any:
        found = self._blocks.view(node, stored, device) if self._blocks and "view" in node else None
        if found is None:
            return None
        view, fill = found
        # The memory of a home is the program's, and is not edited until nothing can fail.
        self._edits.append(fill)
        return view

    def _tensor(self, node: Node, live: Any, edit: bool) -> Any:
        from trimtab.checkpoints import tensors

        stored = tensors.view(node, self._data)
        if edit and node["in_place"] and tree.kind_of(live) is tree.TENSOR:
            # Format 1 does not say, but a tensor has no other way to change its shape.
            is_reshaped = list(live.shape) != node["shape"] and tensors.is_leaf(live)
            if self._is_free(live) and node.get("rebound", is_reshaped):
                return self.rebind(live, node)
            if self._is_free(live) and (edits := self.refill(live, node)):
                self._edited.add(id(live))
                self._edits += edits
                return live
        device = None
        if self._now and tree.kind_of(live) is tree.TENSOR:
            device = live.device
        elif self._now and node["gpu"]:
            device = self._gpu
        if (new := self._view(node, stored, device)) is None:
            new = stored.to(device or "cpu", copy=True)
        if node.get("parameter"):
            new = tensors.as_parameter(new)
        if node["requires_grad"]:
            tensors.set_grad(new.requires_grad_(), self._restore(node["grad"], new, edit=False))
        return new

    def _object(self, node: Node, live: Any, edit: bool) -> Any:
        if node.get("new"):
            live = generators.build(node["recipe"], self._gpu)
        access = stored.access(live) or objects.access(live)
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
        if id(live) not in self.unloaded:
            access.set(value := restorer._restore(node["value"], access.get(), edit=False))
            if access.generator:
                self.generators.append(partial(access.set, value))
        if access.set_extras is not None:
            self._extras.append(partial(access.set_extras, restorer.value(node["extras"])))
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
        elif node["type"] == "tuple" and type(live) is Grid:
            new = Grid(items)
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


@cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class like the program's. `namedtuple` takes nothing but identifiers."""
    return namedtuple(name, fields, rename=True)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, MutableMapping | set):
        container.update(contents)
    else:
        container.extend(contents)
