"""Handles, and the registry that finds which of them share objects or memory."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from trimtab.calls import copying, failures, grids
from trimtab.calls.store import Store
from trimtab.core.model import Run
from trimtab.errors import UsageError
from trimtab.values import arrays, overlap, tree
from trimtab.values.contents import Contents

T = TypeVar("T", covariant=True)


class Handle(Generic[T]):
    """An object that the runtime tracks and moves. Make one with `trimtab.data`."""

    __slots__ = ("__weakref__", "_object", "_store")

    def __init__(self, obj: T, store: Store) -> None:
        self._object = obj
        self._store = store
        store.handles[id(self)] = weakref.ref(self)

    def get(self, *, keep: bool = False) -> T:
        """Wait for every task submitted on this handle, and return the original object.

        It is then up to date, back where it came from, and the caller's to edit until the next
        submit. With `keep`, wait only for the tasks that update it, and return a copy to read. The
        handle's data then stays where it is.
        """
        store = self._store
        obj: Any = REGISTRY.copy(store, self._object) if keep else self._object
        if not keep or store.failure is not None or store.datum.cause is not None:
            REGISTRY.reclaim(store)
        if store.failure is not None:
            failures.see(store.failure)
            raise store.failure
        found: T = obj.read() if type(obj) is grids.Window else obj
        return found

    def tiles(self, shape: int | Iterable[int]) -> grids.Grid:
        """A grid of handles on the array's tiles of that shape, indexed as `grid[i, j]`.

        The last tiles along an axis may be shorter. This handle stays usable, and tasks on it are
        ordered with those on its tiles.
        """
        return REGISTRY.tiles(self._store, self._object, shape)

    def __repr__(self) -> str:
        return f"<trimtab handle of {type(self._object).__name__}>"

    def __reduce__(self) -> Any:
        raise UsageError("a handle cannot be pickled or copied; use handle.get() for its object")

    def __del__(self) -> None:
        # This can run on any thread at any moment, so nothing here takes a lock or iterates.
        store = self._store
        store.handles.pop(id(self), None)
        if not store.handles and (owner := store.owner) is not None:
            owner.abandon(store)


class Loan(Handle[T]):
    """Stands for a plain argument. If a run moves the object, it goes home as that run ends."""

    __slots__ = ()


tree.register(f"{__name__}.Handle", tree.HANDLE)


class _Registry:
    """Every store of the program's: by object, by tensor and by memory."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: Held while a runtime takes a store, and while one is copied.
        self.taking = threading.RLock()
        #: Both by the ids of a scope and an object. A tensor leads to the last store that had it.
        self._by_object = weakref.WeakValueDictionary[tuple[int, int], Store]()
        self._by_tensor = weakref.WeakValueDictionary[tuple[int, int], Store]()
        self._index: overlap.Index[weakref.ref[Store]] = overlap.Index()
        #: Entries of dead stores. A finaliser can run at any moment, so it only appends here.
        self._dead: list[list[tuple[int, int, int]]] = []

    def handle(self, obj: Any, scope: Run | None, cls: type[Handle[Any]] = Handle) -> Handle[Any]:
        store = self._by_object.get((id(scope), id(obj)))
        if store is not None and store.datum.cause is not None:
            self.reclaim(store)
            store = None
        if store is None:
            store = self._store_for(obj, scope)
            self._by_object[id(scope), id(obj)] = store
        return cls(obj, store)

    def take(self, store: Store) -> None:
        store.take()
        store.listed = None
        self._enter(store, store.whole)

    def reclaim(self, store: Store) -> None:
        """Wait for the tasks on it, and bring it home."""
        owner = store.owner
        if owner is not None:
            owner.reclaim(store)
        else:
            for other in store.neighbours():
                # A reader too, since the program may now edit what that has a replica of.
                if other.owner is not None:
                    other.owner.reclaim(other)
        if store.failure is not None:
            self._forget(store)  # A new handle on the same object starts afresh.

    def copy(self, store: Store, obj: Any) -> Any:
        """An up-to-date copy of one of its objects. It is void if the store has failed."""
        while True:
            with self.taking:
                data = {each: each.datum for each in (store, *store.neighbours())}
                owners = {each: owner for each in data if (owner := each.owner) is not None}
            first = next(iter(owners.values()), None)
            for each, owner in owners.items():
                if owner is not first:
                    self.reclaim(each)
            with nullcontext([]) if first is None else first.hold(store) as tiles, self.taking:
                # Otherwise another thread has given one to a runtime since, and nothing holds it.
                if all(each.datum is datum for each, datum in data.items()):
                    return self._copy_held(store, obj, tiles)

    def _copy_held(self, store: Store, obj: Any, tiles: list[Store]) -> Any:
        if store.failure or store.datum.cause:
            return None
        owner = store.owner
        copy = copying.copy_at_home(obj) if owner is None else owner.copy(store, obj)
        for tile in tiles:
            part = self._copy_held(tile, next(iter(tile.roots.values())), [])
            if (failure := tile.failure or tile.datum.cause) is not None:
                store.fail(failure)
            elif copy is not None:
                copy[tile.index] = part
        return copy

    def tiles(self, store: Store, array: Any, shape: int | Iterable[int]) -> grids.Grid:
        if tree.kind_of(array) is tree.TENSOR:
            for holder in self.holders([array], store.scope):
                if holder.owner is not None:
                    self.reclaim(holder)  # Its views must be of the memory that it has at home.
        if (failure := store.failure or store.datum.cause) is not None:
            failures.see(failure)
            raise failure
        axes, has_views = grids.cuts(array, shape), grids.has_views(array)
        source, wholes = store.source or store, (weakref.ref(store), *store.wholes)
        earlier = [] if has_views else source.neighbours()

        def tile(index: grids.Index) -> Handle[Any]:
            part = array[index] if has_views else grids.window_on(array).part(index)
            handle = self.handle(part, store.scope)
            own = handle._store
            own.wholes, own.index, own.scope_stores = wholes, index, store.scope_stores
            if own.scope_stores is not None:
                own.scope_stores.add(own)
            if not has_views:  # No addresses show what a window overlaps.
                own.source = source
                own.note_overlap(source)
                for other in earlier:
                    if other.source is source and part.overlaps(*other.roots.values()):
                        own.note_overlap(other)
            return handle

        grid: grids.Grid = grids.build(axes, tile)
        return grid

    def end_scope(self, store: Store) -> None:
        """The run that made it is ending, and its tasks must not outlast that run's arguments."""
        self.reclaim(store)
        self._forget(store)
        store.scope, store.scope_stores, store.extents = None, None, []

    def holders(self, tensors: list[Any], scope: Run | None) -> list[Store]:
        """The stores that have any of these very tensors."""
        found: dict[Store, None] = {}
        for tensor in tensors if self._by_tensor else ():
            store = self._by_tensor.get((id(scope), id(tensor)))
            if store is not None and store not in found:
                found |= dict.fromkeys([store, *store.neighbours()])
        keys = set(map(id, tensors)) if found else set()
        return [store for store in found if not store.parts.isdisjoint(keys)]

    def is_held(self, node: Any) -> bool:
        """Whether a runtime has it, through a handle that the program made."""
        key = (id(None), id(node))
        store = self._by_object.get(key) or self._by_tensor.get(key)
        return store is not None and store.owner is not None and id(node) in store.whole.seen

    def after_fork(self) -> None:
        """The child makes handles of its own. Freeing the parent's GPU memory could abort it."""
        inherited = list(self._by_object.values())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
        for store in inherited:
            store.index_entries.clear()
            store.extents = []
        _Registry.__init__(self)

    def _store_for(self, obj: Any, scope: Run | None) -> Store:
        contents = Contents(obj)
        sharers = self.holders(contents.tensors, scope)
        weights = {id(tensor) for tensor in contents.tensors if arrays.wants_gradient(tensor)}
        partners = [other for other in sharers if not other.parts.isdisjoint(weights)]
        # Their tasks may have these tensors on a GPU, where nothing shows whose memory they are.
        if busy := [s for s in sharers if s.owner is not None and (s.last_write or s in partners)]:
            for other in busy:
                self.reclaim(other)
            contents = Contents(obj)
        partners = [other for other in partners if other.failure is None]
        if len(partners) == 1 and id(obj) in partners[0].parts:
            partners[0].roots[id(obj)] = obj  # A layer of a model that has a handle.
            return partners[0]
        store = Store([obj])
        store.scope = scope
        weakref.finalize(store, self._dead.append, store.index_entries).atexit = False
        for other in partners:  # Those with the same parameters move together.
            self._forget(other)
            for reference in list(other.handles.values()):
                if (handle := reference()) is not None:
                    store.roots[id(handle._object)] = handle._object
                    self._by_object[id(scope), id(handle._object)] = handle._store = store
                    store.handles[id(handle)] = reference
        whole = Contents(list(store.roots.values())) if partners else contents
        store.listed = whole.seen
        self._enter(store, whole)
        return store

    def _enter(self, store: Store, whole: Contents) -> None:
        extents = overlap.extents(whole.leaves)
        with self._lock:
            for tensor in whole.tensors:
                self._by_tensor[id(store.scope), id(tensor)] = store
            if extents == store.extents and not any(where.is_freed() for where in store.extents):
                return
            self._leave_index(store)
            store.extents = extents
            store.self_overlapping = False
            for where in extents:
                for reference in self._index.overlapping(where):
                    other = reference()
                    if other is store:
                        store.self_overlapping = True
                    elif other is not None and other.scope is store.scope:
                        store.note_overlap(other)
                store.index_entries.append(self._index.add(where, weakref.ref(store)))

    def _forget(self, store: Store) -> None:
        with self._lock:
            self._leave_index(store)
            store.listed = {}
            for key in store.roots:
                if self._by_object.get((id(store.scope), key)) is store:
                    del self._by_object[id(store.scope), key]

    def _leave_index(self, store: Store) -> None:
        while self._dead:
            for ticket in self._dead.pop():
                self._index.remove(*ticket)
        while store.index_entries:
            self._index.remove(*store.index_entries.pop())
        for other in store.neighbours():
            other.overlaps.pop(store, None)
            store.overlaps.pop(other, None)


REGISTRY = _Registry()
