"""Which stream of each global generator a thread draws from.

Scopes form a tree, as calls do. A body uses its caller's stream until it seeds, saves or restores.
One that the main thread is waiting for, with no other running, then *holds* the shared stream, so
a sequential program's draws are never routed. Bodies that start meanwhile are set *apart* instead.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from trimtab.backends.generators.base import SOURCES, Source, fresh_seed
from trimtab.core.model import Run

#: A stream remembers this many of the states that were saved from it.
_MOST_SAVED = 4096

#: Puts submissions and seedings in one order, across threads and runtimes.
tick = itertools.count(1).__next__


@dataclass(slots=True)
class Stream:
    own: Any
    #: If it goes on from the caller's: the state that it took, and the one that it left there.
    taken: Hashable = None
    left: Hashable = None
    #: While it goes on from a state that the body chose: that state's hash.
    seed: int | None = None
    #: The hash of each state that the body has saved, with `seed` at that time.
    saved: dict[int, int | None] = field(default_factory=dict)


class Scope:
    def __init__(self, run: Run | None = None, origin: Scope | None = None) -> None:
        #: None once its body has ended, and for the program's own threads.
        self.run = run
        self.is_task = run is not None
        self.is_mains = origin is MAIN if run is not None else False
        self.parent = origin if origin is not None and origin.is_task else None
        self.closed_at: float = float("inf")
        self.streams: dict[Source, Stream] = {}
        self.is_apart = False
        #: It has drawn from a stream that it seeded, so it would draw the same again.
        self.repeats = False
        #: When each stream was last set, as a `tick`; and the states that seeded tasks of its own
        #: have ended with, which wait for its other tasks to end.
        self.set_at: dict[Source, int] = {}
        self.pending: dict[Source, Hashable] = {}
        #: Seedings of generators that do not exist yet, each as what repeats it for the caller.
        self.deferred: list[Callable[[], None]] = []
        #: The states of its caller's streams, to put back if it is to be run again.
        self.before: list[tuple[Source, Any, Hashable]] = []

    def lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


#: Where calls come from, if not from a task: the main thread, or another. The first also keeps the
#: shared streams' records.
MAIN, OTHER = Scope(), Scope()


class Submission(Protocol):
    _origin: Scope


class Carrier(Protocol):
    """Takes a scope along to the threads on which a library works for a body."""

    def carry(self, scope: Scope | None) -> None: ...

    def carried(self) -> Scope | None: ...


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        #: No other lock is taken with this one held.
        self.lock = threading.RLock()
        self.holder: Scope | None = None
        #: The scopes that a body's start affects: the holder, and any that has the shared streams'
        #: states in `before`.
        self.watchers: set[Scope] = set()
        #: The open scopes that may draw from private streams, and the sources that look for those.
        self.private: set[Scope] = set()
        self.routed: set[Source] = set()
        self.carrier: Carrier | None = None


PROCESS = _Process()
#: The running bodies.
BODIES: dict[Run, Submission] = {}
#: The threads that bodies have started.
STARTED: weakref.WeakKeyDictionary[threading.Thread, Scope] = weakref.WeakKeyDictionary()


class _Here(threading.local):
    def __init__(self) -> None:
        # `current_thread` would make an object for a library's thread, and keep it for good.
        thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
        self.is_foreign = thread is None or isinstance(thread, threading._DummyThread)
        self.run: Run | None = None
        #: A body has none until it needs one.
        self.scope = None if thread is None else STARTED.get(thread)
        #: Of the calls that this thread makes outside a body.
        self.origin = self.scope or (MAIN if thread is threading.main_thread() else OTHER)


HERE = _Here()


def current() -> Scope | None:
    """This thread's scope, if it has one yet."""
    scope = HERE.scope
    if scope is None and HERE.is_foreign and PROCESS.carrier is not None:
        scope = PROCESS.carrier.carried()
    return scope if scope is not None and scope.run is not None else None


def opened() -> Scope | None:
    """The same, made now if need be. None outside a task."""
    if PROCESS.pid != os.getpid():  # `random` seeds itself before later handlers of a fork run.
        after_fork()
    if HERE.run is not None:
        if HERE.scope is None:
            HERE.scope = Scope(HERE.run, BODIES[HERE.run]._origin)
        if PROCESS.carrier is not None:
            PROCESS.carrier.carry(HERE.scope)
    return current()


def find(source: Source) -> Any:
    """The generator that this thread draws from; None for the shared one."""
    return find_for(current(), source)


def find_for(scope: Scope | None, source: Source) -> Any:
    apart = None
    while scope is not None:
        if (stream := scope.streams.get(source)) is not None:
            return stream.own
        if scope.is_apart:
            apart = scope
        scope = scope.parent
    if apart is None:
        return None
    return apart.streams.setdefault(source, Stream(source.new(fresh_seed()))).own


def saving(source: Source) -> Any:
    """The generator whose state this thread is about to read. Call it with the source's lock."""
    if (scope := opened()) is None:
        return None
    stream = stream_of(scope, source, goes_on=True)
    if stream.own is not None:
        stream.saved[hash(source.get(stream.own))] = stream.seed
        if len(stream.saved) > _MOST_SAVED:
            # Not the first, which is the likeliest to be restored at the end.
            del stream.saved[next(itertools.islice(stream.saved, 1, None))]
    return stream.own


@contextmanager
def setting(source: Source) -> Iterator[Any]:
    """The generator that this thread seeds or restores in the block."""
    scope = opened()
    with source.lock:
        stream = None if scope is None else stream_of(scope, source, goes_on=False)
        if scope is None or stream is None or stream.own is None:
            yield None
            note_set(MAIN, source, tick())
        else:
            note_draws(scope, source)
            yield stream.own
            state = hash(source.get(stream.own))
            stream.seed = stream.saved.get(state, state)
        if scope is not None:
            note_set(scope, source, tick())


def note_set(scope: Scope, source: Source, when: int) -> None:
    scope.set_at[source] = when
    scope.pending.pop(source, None)


def note_draws(scope: Scope, source: Source) -> None:
    stream = scope.streams[source]
    if stream.seed is not None and not scope.repeats:
        scope.repeats = hash(source.get(stream.own)) != stream.seed


def stream_of(scope: Scope, source: Source, *, goes_on: bool) -> Stream:
    """`goes_on`: a new one is to give the numbers that its caller's would have."""
    if (stream := scope.streams.get(source)) is not None:
        return stream
    if holds(scope):
        stream = Stream(None, source.get(None))
    else:
        route(scope, [source])
        callers = find_for(scope, source)
        stream = Stream(source.new(fresh_seed()))
        if goes_on:
            # The caller's is moved elsewhere, or others would draw the same numbers meanwhile.
            stream.left = source.get(stream.own)
            stream.taken = source.exchange(callers, stream.left)
            source.exchange(stream.own, stream.taken)
    scope.streams[source] = stream
    return stream


def holds(scope: Scope) -> bool:
    """Whether it has the shared streams to itself. It takes them if it can."""
    with PROCESS.lock:
        run = scope.run
        may = run is not None and scope.is_mains and run.task.awaited and run.whole
        if may and PROCESS.holder is None and scope not in PROCESS.private:
            # A body that starts now either is counted, or finds the watcher.
            PROCESS.watchers.add(scope)
            if len(BODIES) == 1:
                PROCESS.holder = scope
        return PROCESS.holder is scope


def route(scope: Scope, sources: list[Source]) -> None:
    """Have those sources look for private streams, for as long as `scope` is open."""
    with PROCESS.lock:
        if scope.run is not None:
            PROCESS.private.add(scope)
            for source in set(sources) - PROCESS.routed:
                source.route(True)
                PROCESS.routed.add(source)


def close(scope: Scope) -> None:
    with PROCESS.lock:
        scope.run, scope.closed_at = None, tick()
        if PROCESS.holder is scope:
            PROCESS.holder = None
        PROCESS.watchers.discard(scope)
        PROCESS.private.discard(scope)
        while PROCESS.routed and not PROCESS.private:
            PROCESS.routed.pop().route(False)


def add(source: Source) -> None:
    with PROCESS.lock:
        SOURCES.append(source)
        for scope in [scope for scope in PROCESS.private if scope.is_apart]:
            route(scope, [source])


def after_fork() -> None:
    """The child's one thread goes on with its streams, which become the shared ones."""
    if PROCESS.pid == os.getpid():
        return
    scope, routed = current(), PROCESS.routed
    PROCESS.pid, PROCESS.lock, PROCESS.holder = os.getpid(), threading.RLock(), None
    PROCESS.watchers, PROCESS.private, PROCESS.routed = set(), set(), set()
    for source in SOURCES:
        source.after_fork()
    for source in routed:
        # A child cannot use its parent's cards.
        if not source.device and (own := find_for(scope, source)) is not None:
            source.exchange(None, source.get(own))
        source.route(False)
    BODIES.clear()
    MAIN.pending.clear()
    HERE.run, HERE.scope, HERE.origin, HERE.is_foreign = None, None, MAIN, False
