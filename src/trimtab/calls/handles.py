"""Handles, and the stores behind them that hold their objects' replicas."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trimtab.calls import failures
from trimtab.core.model import HOST, Datum, Run, Use
from trimtab.errors import UsageError
from trimtab.lanes import guards
from trimtab.values import overlap, tree
from trimtab.values.contents import NOTHING, Contents

if TYPE_CHECKING:
    from trimtab.backends.torch.replica import Mirror
    from trimtab.backends.torch.streams import Handoff
    from trimtab.runtime.submission import Submitter

T = TypeVar("T", covariant=True)


class Handle(Generic[T]):
    """An object that the runtime tracks and moves. Make one with `trimtab.data`."""

    __slots__ = ("__weakref__", "_object", "_store")

    def __init__(self, obj: T, store: Store) -> None:
        self._object = obj
        self._store = store
        store.handles.add(self)

    def get(self) -> T:
        """Wait for every task submitted on this handle, and return the original object.

        It is then up to date, has no replicas, and is the caller's to edit until the next submit.
        """
        self._store.reclaim()
        if self._store.failure is not None:
            failures.see(self._store.failure)
            raise self._store.failure
        return self._object

    def __repr__(self) -> str:
        return f"<trimtab handle of {type(self._object).__name__}>"

    def __reduce__(self) -> Any:
        raise UsageError("a handle cannot be pickled or copied; use handle.get() for its object")

    def __del__(self) -> None:
        store = self._store
        if store.owner is not None:
            store.owner.abandon(store, self)


class Store:
    """The objects that move as one: usually a single handle's, or a model's and its optimiser's."""

    def __init__(self, roots: list[Any], *, private: bool = False) -> None:
        self.roots = roots
        #: It holds one call's plain arguments, so that all its pieces share an upload.
        self.private = private
        self.handles: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
        #: Who has it, from a submit until `get`.
        self.owner: Submitter | None = None
        self.datum = Datum()
        #: Reading and updating it on the host. Made once, since every such task has the same.
        self.uses: tuple[Use, ...] = ()
        #: For a lone NumPy array, or an object with no arrays: its type and shape, and what a task
        #: that only reads it is given.
        self.likeness: str | None = None
        self.read_only: Any = None
        #: Its replicas have no gradients, and share no memory with its objects.
        self.weights_only = False
        #: No update can change what it consists of.
        self.is_one_array = False
        self.replicas: dict[int, Mirror] = {}
        self.handoff: Handoff | None = None
        #: The whole and each root, as they were when the runtime took them.
        self.whole = NOTHING
        self.surveys: dict[int, Contents] = {}
        #: Its NumPy arrays are tensors in its replicas.
        self.moves_arrays = False
        #: Some of its arrays share memory with each other, which their replicas would not.
        self.self_overlapping = False
        #: The numbers of the calls that last used it and last wrote to it.
        self.last_use = self.last_write = 0
        #: Other stores with some of the same memory, and the number of the last fence between them.
        self.overlaps: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()
        #: That has not always been empty. This is quicker to ask.
        self.has_overlapped = False
        #: The run that made it, while that lasts. Its memory may be part of that run's arguments,
        #: whose handles are already ordered against everything outside.
        self.scope: Run | None = None
        self.failure: BaseException | None = None
        self._current: dict[tuple[int, int], Contents] = {}
        self.extents: list[overlap.Extent] = []
        self.tickets: list[tuple[int, int, int]] = []

    def take(
        self,
        owner: Submitter | None,
        *,
        moves_arrays: bool | None = None,
        surveys: list[Contents] | None = None,
    ) -> None:
        """Look at the objects afresh, since the caller may have edited them."""
        surveys = surveys or [Contents(root) for root in self.roots]
        self.surveys = dict(zip(map(id, self.roots), surveys, strict=True))
        self.whole = whole = (
            Contents(self.roots) if len(self.roots) > 1 else self.survey(self.roots[0])
        )
        if whole.handles or whole.futures:
            raise UsageError("the object of a handle cannot contain handles or futures")
        self._current = {(HOST, key): survey for key, survey in self.surveys.items()}
        self.moves_arrays = not whole.tensors if moves_arrays is None else moves_arrays
        native = {index + 1: nbytes for index, nbytes in whole.native.items()}
        size = whole.movable_bytes(arrays=self.moves_arrays)
        self.datum = Datum(size, native, cause=self.failure)
        self.uses = (Use(self.datum, False), Use(self.datum, True))
        self.likeness, self.read_only = None, self.roots[0]
        self.is_one_array = len(self.roots) == 1 and tree.kind_of(self.roots[0]) is tree.ARRAY
        if self.is_one_array or not (whole.leaves or whole.opaque):
            self.likeness = f"{type(self.read_only).__name__} {whole.dtypes}{whole.shapes}"
            if self.is_one_array:
                self.read_only = guards.frozen(self.read_only)
        self.handoff = None
        if whole.native:
            from trimtab.backends.torch.streams import Handoff

            self.handoff = Handoff(whole.native)
        if moves_arrays is None:
            REGISTRY.index(self)
        self.last_use = self.last_write = 0
        for other in self.overlaps:
            self.overlaps[other] = other.overlaps[self] = 0
        self.owner = owner

    def reclaim(self) -> None:
        """Wait for the tasks on it, and bring it home."""
        owner = self.owner
        if owner is not None:
            owner.reclaim(self)
        else:
            for other in list(self.overlaps):
                if other.owner is not None and other.last_write:
                    other.owner.reclaim(other)
        if self.failure is not None:
            REGISTRY.forget(self)  # A new handle on the same object starts afresh.

    def give_back(self) -> None:
        self.failure = self.failure or self.datum.cause
        self.owner = None

    def end_scope(self) -> None:
        """The run that made it is ending, and its tasks must not outlast that run's arguments."""
        self.reclaim()
        REGISTRY.forget(self)
        self.scope, self.extents = None, []

    def survey(self, root: Any) -> Contents:
        """`root` as it was when taken. Safe to ask for while a task is changing it."""
        return self.surveys[id(root)]

    def current(self, root: Any, device: int) -> tuple[Any, Contents]:
        """The copy of `root` on `device`, as it is now. Only for a run that may use it."""
        value = root if device == HOST else self.replicas[device].twin(root)
        survey = self._current.get((device, id(root)))
        if survey is None:
            survey = self._current[device, id(root)] = Contents(value)
        return value, survey

    def changed(self) -> None:
        if self._current and not self.is_one_array:
            self._current = {}

    def drop(self, device: int) -> None:
        self._current = {key: s for key, s in list(self._current.items()) if key[0] != device}
        self.replicas.pop(device, None)


class _Registry:
    """Every store of the program's, by object and by memory."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_object: weakref.WeakValueDictionary[tuple[int, int], Store] = (
            weakref.WeakValueDictionary()
        )
        self._index: overlap.Index[weakref.ref[Store]] = overlap.Index()
        #: Entries of dead stores. A finaliser can run at any moment, so it only appends here.
        self._dead: list[list[tuple[int, int, int]]] = []

    def handle(self, obj: Any, scope: Run | None) -> Handle[Any]:
        store = self._by_object.get((id(scope), id(obj)))
        if store is not None and store.datum.cause is not None:
            store.reclaim()
            store = None
        if store is None:
            store = Store([obj])
            store.whole = Contents(obj)
            store.scope = scope
            weakref.finalize(store, self._dead.append, store.tickets).atexit = False
            self.index(store)
            self._join_partners(store)
            for root in store.roots:
                self._by_object[id(scope), id(root)] = store
        return Handle(obj, store)

    def index(self, store: Store) -> None:
        extents = overlap.extents(store.whole.leaves)
        if extents == store.extents:
            return
        with self._lock:
            self._unindex(store)
            store.extents = extents
            store.self_overlapping = False
            for where in extents:
                for reference in self._index.overlapping(where):
                    other = reference()
                    if other is store:
                        store.self_overlapping = True
                    elif other is not None and other.scope is store.scope:
                        store.has_overlapped = other.has_overlapped = True
                        store.overlaps[other] = other.overlaps[store] = 0
                store.tickets.append(self._index.add(where, weakref.ref(store)))

    def forget(self, store: Store) -> None:
        with self._lock:
            self._unindex(store)
            for root in store.roots:
                if self._by_object.get(key := (id(store.scope), id(root))) is store:
                    del self._by_object[key]

    def _unindex(self, store: Store) -> None:
        while self._dead:
            for ticket in self._dead.pop():
                self._index.remove(*ticket)
        while store.tickets:
            self._index.remove(*store.tickets.pop())
        for other in list(store.overlaps):
            other.overlaps.pop(store, None)
        store.overlaps.clear()

    def _join_partners(self, store: Store) -> None:
        """Take in the stores that have the same parameters, so that all move together."""
        weights = {id(tensor) for tensor in store.whole.tensors if tensor.requires_grad}
        partners = [o for o in list(store.overlaps) if not weights.isdisjoint(o.whole.seen)]
        for other in partners:
            other.reclaim()
            if other.failure is not None:
                continue
            self.forget(other)
            for handle in list(other.handles):
                if not any(root is handle._object for root in store.roots):
                    store.roots.append(handle._object)
                handle._store = store
                store.handles.add(handle)
        if partners:
            store.whole = Contents(store.roots)
            store.extents = []
            self.index(store)


REGISTRY = _Registry()
