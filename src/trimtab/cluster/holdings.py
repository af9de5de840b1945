"""The handles that a cluster has, each with its latest version."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from trimtab.calls import copying
from trimtab.calls.handles import REGISTRY
from trimtab.calls.store import Store
from trimtab.cluster import originals
from trimtab.cluster.graph import Graph, Value
from trimtab.cluster.parcels import Parcel, pack, unpack
from trimtab.devices.pool import SerialPool
from trimtab.logs import log


@dataclass(eq=False)
class Holding:
    version: Value
    #: The caller's objects, in the order that every version has its copies of them.
    parts: list[Any]
    #: Their classes that go by value.
    classes: dict[type, None]
    #: The numbers of its unfinished calls.
    calls: set[int] = field(default_factory=set)
    updated: bool = False


class Holdings:
    """The `owner` of those handles' stores."""

    def __init__(self, graph: Graph, gate: threading.RLock) -> None:
        self._graph, self._gate = graph, gate
        self._held: dict[Store, Holding] = {}
        #: Set in a forked child.
        self.broken: BaseException | None = None
        self._sweeper = SerialPool("sweeper", lambda error: log.error("%s", error, exc_info=error))
        self._sweeper.run(lambda: None)  # A finaliser could not start the thread safely.

    def make_way(self, store: Store, *, writes: bool) -> None:
        """Wait for what must come home first: from other runtimes, and through the same memory."""
        for other in (store, *store.neighbours()):
            owner: Any = other.owner
            if owner is not None and owner is not self:
                REGISTRY.reclaim(other)
            holding = self._held.get(other)
            if holding is not None and other is not store and (holding.updated or writes):
                self._release(other)

    def take(self, store: Store) -> Holding:
        """Call with the gate held."""
        if store not in self._held:
            REGISTRY.take(store)
            roots = list(store.roots.values())
            parts = originals.parts(roots)
            what = f"a handle's {type(roots[0]).__name__}"
            classes: dict[type, None] = {}
            data = pack((roots, parts), what, copied=classes)
            self._held[store] = Holding(Value(Parcel(data)), parts, classes)
            self._held[store].version.failure = store.failure
            store.owner = self  # type: ignore[assignment]
        return self._held[store]

    def update(self, store: Store, version: Value) -> None:
        """Call with the gate held."""
        holding = self._held[store]
        holding.version, holding.updated, version.datum = version, True, store.datum
        store.last_write = 1  # So that `get` on an overlapping handle comes here.

    def reclaim(self, store: Store) -> None:
        """Wait for the tasks on `store`, bring it home, and give it back to the program."""
        if self.broken is not None:
            raise self.broken
        while (holding := self._held.get(store)) is not None:
            version, failure = holding.version, None
            with self._graph.progress:
                self._graph.progress.wait_for(lambda: not holding.calls)
            try:
                remote = version.remote
                parts = None if version.original or not remote else unpack(remote.result().data)[1]
            except Exception as error:
                parts, failure = None, self._graph.explained(error)
            with self._gate:
                if self._held.get(store) is holding and holding.version is version:
                    self._give_back(store, parts, version.failure or failure)

    @contextmanager
    def hold(self, store: Store) -> Iterator[list[Store]]:
        """A version never changes, so nothing has to be held back."""
        if self.broken is not None:
            raise self.broken
        tiles, others = store.newer_neighbours(self)
        for other in others:
            REGISTRY.reclaim(other)
        held = [h for each in (store, *tiles) if (h := self._held.get(each)) and h.updated]
        with self._graph.progress:
            self._graph.progress.wait_for(lambda: not any(holding.calls for holding in held))
        yield tiles

    def copy(self, store: Store, obj: Any) -> Any:
        """The latest version of `obj`, which stays on its worker too."""
        if self.broken is not None:
            raise self.broken
        with self._gate:
            holding = self._held.get(store)
            version = None if holding is None or not holding.updated else holding.version
        if holding is None or version is None:
            return copying.copy_at_home(obj)
        with self._graph.progress:
            self._graph.progress.wait_for(lambda: not holding.calls)
        try:
            remote = version.remote
            if version.failure is None and (version.original or not remote):
                return copying.copy_at_home(obj)
            if version.failure is None:
                return unpack(remote.result().data)[0][list(store.roots).index(id(obj))]
            store.fail(version.failure)
        except Exception as error:
            store.fail(version.failure or self._graph.explained(error))
        return None

    def abandon(self, store: Store) -> None:
        """Its last handle has gone. This can run at any moment, so it takes no lock."""
        if self.broken is None:
            self._sweeper.run(self._release, store)

    def close(self) -> None:
        for store in list(self._held):
            self.reclaim(store)
        self._sweeper.close()

    def _release(self, store: Store) -> None:
        """Like `reclaim`, but readers are not waited for: they have their own copy."""
        with self._gate:
            holding = self._held.get(store)
            if holding is not None and not holding.updated:
                self._give_back(store, None, None)
        if holding is not None and holding.updated:
            self.reclaim(store)

    def _give_back(self, store: Store, parts: list[Any] | None, failure: Any) -> None:
        try:
            if parts is not None:
                originals.write_back(list(store.roots.values()), self._held[store].parts, parts)
        except Exception as error:
            failure = failure or error
        del self._held[store]
        store.failure = store.datum.cause = store.failure or failure
        store.give_back()
