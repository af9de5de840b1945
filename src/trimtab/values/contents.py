"""One walk over a value, which finds out all that the runtime needs to know of it."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from trimtab.values import arrays, models, reachable, tree
from trimtab.values.tree import ARRAY, CALLABLE, CONTAINERS, DICT, FUTURE, HANDLE, STATEFUL, TENSOR

#: Shapes that go into a signature; a longer list of arrays is told apart by its size.
_SIGNATURE_LEAVES = 16


class Contents:
    """What a value holds. *Loose* parts are those outside any module or optimiser."""

    tensor_bytes = array_bytes = largest_tensor_bytes = 0
    #: What its cost depends on: types and dtypes, shapes, and one number for its size.
    dtypes = shapes = ""
    size = 0
    #: Each is None, or words for a message. Something that cannot go to a GPU; an array that a
    #: variant could not get as a tensor; a loose object whose state cannot be saved; a layer whose
    #: output depends on the other rows of a batch; a module that another library moves.
    immovable: str | None = None
    unconvertible: str | None = None
    opaque: str | None = None
    batch_norm: str | None = None
    managed: str | None = None
    _uncopyable: str | None = None
    #: Where its first loose tensor lives, and its first tensor of any sort.
    loose_device: int | None = None
    first_device: int | None = None
    has_host_tensors = False
    _depth = 0

    def __init__(self, value: Any) -> None:
        #: Every tensor but the gradients, which come and go, and must not be kept alive.
        self.tensors: list[Any] = []
        #: The loose NumPy arrays; and all loose tensors and arrays, in order.
        self.arrays: list[Any] = []
        self.loose: list[Any] = []
        #: The NumPy arrays at any depth.
        self.all_arrays: list[Any] = []
        #: The outermost modules; and all optimisers, schedulers and scalers.
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        #: Objects of unknown classes, and functions, at any depth. Neither ever moves.
        self.foreign: list[Any] = []
        self.functions: list[Any] = []
        self._loose_foreign: set[int] = set()
        self.handles: list[Any] = []
        self.futures: list[Future[Any]] = []
        #: The ids of the tensors that stay on the host wherever the rest goes.
        self.host_bound: set[int] = set()
        #: Bytes of tensors that live on a GPU, by the core's number for it.
        self.native: dict[int, int] = {}
        #: Everything reached, by id. Holding the objects keeps the ids unique.
        self.seen: dict[int, Any] = {}
        tree.walk(value, self._visit, self.seen)

    @property
    def leaves(self) -> list[Any]:
        return self.tensors + self.arrays

    def gradients(self) -> list[Any]:
        """Those that its tensors have now."""
        found = self.marks.gradients() if self.marks else ()
        return [grad for grad in found if id(grad) not in self.seen]

    def gradient_bytes(self) -> int:
        return self.marks.gradient_bytes() if self.marks else 0

    def movable_bytes(self, *, arrays: bool) -> int:
        return self.tensor_bytes + self.gradient_bytes() + (self.array_bytes if arrays else 0)

    @cached_property
    def marks(self) -> arrays.Marks | None:
        return arrays.of(self.tensors[0]).marks(self.tensors) if self.tensors else None

    @cached_property
    def hidden(self) -> list[Any]:
        """Its foreign objects, and what only they lead to."""
        return list(reachable.reach(self.foreign, stop=self.holds))

    @cached_property
    def back_references(self) -> reachable.BackReferences:
        if not self.tensors or not (self.foreign or self.functions):
            return reachable.BackReferences()
        return reachable.back_references([*self.functions, *self.foreign], self.holds)

    @property
    def uncopyable(self) -> str | None:
        """Why a copy with its tensors elsewhere would not behave as it does."""
        return self.lost_in_copy or self.back_references.direct

    @property
    def lost_in_copy(self) -> str | None:
        """The same, even if the copy's functions were given closures of their own."""
        return self._uncopyable or self.managed or self.back_references.indirect

    def parts(self) -> Iterable[Any]:
        """All that it holds, but for loose foreign objects, whose state cannot be saved."""
        loose = self._loose_foreign
        return (
            (n for key, n in self.seen.items() if key not in loose) if loose else self.seen.values()
        )

    def keep_home(self, earlier: Contents) -> None:
        """Its tensors are away from home, which is where `earlier` found them."""
        self.native, self.has_host_tensors = earlier.native, earlier.has_host_tensors
        self.loose_device, self.first_device = earlier.loose_device, earlier.first_device

    def shares_tensors(self, other: Contents) -> bool:
        return any(id(tensor) in other.seen for tensor in self.tensors)

    def holds(self, node: Any) -> bool:
        """Whether it is one of the parts that move or are copied."""
        return id(node) in self.seen and tree.kind_of(node) not in (tree.OPAQUE, CALLABLE)

    def _visit(self, node: Any, kind: str) -> Any:
        if kind in CONTAINERS:
            return self._container(node, kind)
        if kind is TENSOR:
            self._tensor(node)
        elif kind is HANDLE:
            self.handles.append(node)
        elif kind is STATEFUL:
            self._stateful(node)
        elif kind is ARRAY:
            self.all_arrays.append(node)
            if not self._depth:
                self._array(node)
        elif kind is FUTURE:
            self.futures.append(node)
        elif kind is CALLABLE:
            self.functions.append(node)
        elif not (self._depth and type(node) is set and tree.only_scalars(node)):
            self.foreign.append(node)
            if not self._depth:
                self._loose_foreign.add(id(node))
                name = f"a {type(node).__name__}"
                self.opaque = self.opaque or name
                if hasattr(type(node), "shape") and hasattr(type(node), "ndim"):
                    self.unconvertible = self.unconvertible or name
        return node

    def _container(self, node: Any, kind: str) -> Any:
        if self._depth and kind is DICT and not node:
            return node  # As are most of a module's.
        values = tree.children(node, kind)
        if kind is DICT and not tree.only_scalars(names := list(node)):
            for name in names:  # An optimiser's state is keyed by tensors.
                tree.walk(name, self._visit, self.seen)
        elif tree.only_scalars(values):
            if not self._depth:
                self.size += len(values)
                self._sign("", f"[{len(values)}]")
            return node
        if kind is tree.TUPLE and (name := arrays.HOST_BOUND_FIELDS.get(tree.base_names(node)[0])):
            self.host_bound.add(id(getattr(node, name)))
        return tree.OPEN

    def _inside(self, parts: Any) -> None:
        self._depth += 1
        for part in parts:
            if part.__class__ not in tree.SCALAR_TYPES:
                tree.walk(part, self._visit, self.seen)
        self._depth -= 1

    def _tensor(self, tensor: Any) -> None:
        self.tensors.append(tensor)
        kind = arrays.of(tensor)
        nbytes, dtype, device, obstacle, uncopyable = kind.info(tensor)
        self.immovable = self.immovable or obstacle
        self._uncopyable = self._uncopyable or uncopyable
        if not dtype:
            return
        self.tensor_bytes += nbytes
        if nbytes > self.largest_tensor_bytes:
            self.largest_tensor_bytes = nbytes
        if self.first_device is None:
            self.first_device = device
        if not device:
            self.has_host_tensors = True
        else:
            grad = kind.gradient(tensor)
            self.native[device] = self.native.get(device, 0) + nbytes * (1 + (grad is not None))
        if not self._depth:
            if self.loose_device is None:
                self.loose_device = device
            self._loose(tensor, nbytes, dtype)
        if attributes := tensor.__dict__:
            self._inside(list(attributes.values()))

    def _array(self, array: Any) -> None:
        self.arrays.append(array)
        info = arrays.of(array).info(array)
        if info.obstacle is None:
            self.array_bytes += info.nbytes
        self.unconvertible = self.unconvertible or info.obstacle
        self._loose(array, info.nbytes, info.dtype)

    def _loose(self, leaf: Any, nbytes: int, dtype: str) -> None:
        self.loose.append(leaf)
        self.size += nbytes
        self._sign(f"{dtype}/{leaf.ndim} ", str(tuple(leaf.shape)))

    def _stateful(self, node: Any) -> None:
        kind = models.of(node)
        info, start = kind.info(node), len(self.tensors)
        self.immovable = self.immovable or info.obstacle
        self._uncopyable = self._uncopyable or info.uncopyable
        self.managed = self.managed or info.managed
        self.host_bound.update(map(id, info.host_bound))
        if not info.is_module:
            self.optimizers.append(node)
        elif kind.uses_batch_statistics(node):
            self.batch_norm = self.batch_norm or type(node).__name__
        self._inside(info.parts)
        if not self._depth:
            self.dtypes += f"{type(node).__name__} "
            if info.is_module:
                self.modules.append(node)
                self.dtypes += kind.signature(node, self.tensors[start:])

    def _sign(self, dtypes: str, shapes: str) -> None:
        if len(self.loose) <= _SIGNATURE_LEAVES and len(self.shapes) < 20 * _SIGNATURE_LEAVES:
            self.dtypes += dtypes
            self.shapes += shapes


NOTHING = Contents(None)
