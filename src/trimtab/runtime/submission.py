"""The program's side of a runtime: numbers calls, orders them, and hands them to the engine."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trimtab.backends import registry
from trimtab.calls import checks, copying, describe, failures
from trimtab.calls.call import Argument, Call, Layout, stores_of
from trimtab.calls.context import RUNNING
from trimtab.calls.definition import PLAIN, Definition, Function
from trimtab.calls.future import Future
from trimtab.calls.handles import REGISTRY, Handle, Loan
from trimtab.calls.store import Store
from trimtab.core.model import BARRIER, FENCE, MAX_UNFINISHED, ON_HOST, Quota, Task, Use, Work
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit, TrimtabError, UsageError
from trimtab.lanes import body
from trimtab.runtime import inline, ownership, tickets
from trimtab.runtime.engine import Engine
from trimtab.runtime.familiar import Familiar
from trimtab.runtime.windows import Windows
from trimtab.values import tree

_ANY_CORE = Work(ON_HOST)
_MAY_HOLD_HANDLES = tree.CONTAINERS | {tree.HANDLE}


class Submitter:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closing = False
        #: The number of calls when Ctrl-C last cut a wait short.
        self._interrupted_at = -1
        self._closed = threading.Event()
        #: Held while a call gets its number and its place in the inbox, and never while waiting.
        self._gate = threading.RLock()
        self._count = self._check_at = 0
        self._familiar, self._inline = Familiar(), inline.Inline(engine, self._gate)
        # A task that waits gives up its core, so with no quota all would read their tiles at once.
        self._windows, self._window_quota = Windows(), Quota()
        # Closing has a thread of its own, so that Ctrl-C cannot cut it short. It starts with the
        # engine, since Python starts none while the program exits.
        self._close_asked = threading.Event()
        self._closer = threading.Thread(target=self._wind_up, name="trimtab-closer", daemon=True)

    def start(self) -> None:
        try:
            self.engine.start()
        except KeyboardInterrupt:
            self.engine.stop()
            raise
        try:
            self._closer.start()
        except KeyboardInterrupt:
            self._close_asked.set()
            raise

    def call(self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a task, wait, and return its result."""
        if self.engine.tickets and RUNNING.call is None and RUNNING.tracing is None:
            future = self._submit_or_run(definition, args, kwargs)
            if future._state is inline.ENDED:
                return future._result
        else:
            future = self.submit(definition, definition.code.cpu, args, kwargs, blocking=True)
        try:
            return future.result()
        except BaseException:
            if not future.done() and not future.cancel():  # The wait was interrupted.
                call = self.engine.calls.get(future._task)
                self.abort(future._task, concurrent.futures.CancelledError())
                self.note_interrupt()
                if call is not None and ownership.moves_plain(call):
                    future._await()  # The program must not find its objects on a card.
            raise
        finally:
            if future.done():
                # The traceback leads back here. A cycle would keep the handles on their card.
                future._exception = future._task.cause = None
            del future

    def submit(
        self,
        definition: Definition,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        blocking: bool = False,
        work: Work = _ANY_CORE,
    ) -> Future:
        """`work` holds for a call whose arguments are all scalars, or futures of scalars."""
        running = RUNNING.__dict__  # Faster than two attributes.
        if running["tracing"] is not None:
            raise TrimtabError("a body that calls tasks cannot be traced")
        outer, options = running["call"], definition.options
        if outer is None:
            if self._count >= self._check_at:
                self._keep_pace()
        elif outer.future._owner is not self:
            outer = None
        values = (*args, *kwargs.values()) if kwargs else args
        task = Task(work, (), (), None if outer is None else RUNNING.run)
        task.awaited = blocking
        modes = None
        if registry.GPU_LIBRARY in sys.modules:
            modes = registry.capture_modes()
            if outer is None and RUNNING.call is None:
                LIMITS.note_caller()
        call = Call(
            self, task, definition, function, values, tuple(kwargs) if kwargs else (), modes
        )
        simple = not (options.updates or options.split or options.cpus)
        if simple and (options.on != "any" or definition.code.cuda is not None):
            simple = not definition.wants_gpu
        inputs: dict[Task, None] = {}
        for value in values:
            if type(value) is Future and value._owner is self:
                inputs[value._task] = None
            elif type(value) not in tree.SCALAR_TYPES:
                simple = False
        if not simple:
            if inputs or outer is not None or not self._submit_familiar(call):
                self._submit_in_full(call, outer, call.scan(values))
            return call.future
        if inputs:
            task.inputs = tuple(inputs)
        with self._gate:
            if self.closing or self.engine.broken is not None:
                self._check_open(outer)
            self._send(call, outer)
        return call.future

    def examine(
        self, definition: Definition, values: tuple[Any, ...], keywords: tuple[str, ...]
    ) -> Call:
        """Describe a call without submitting it, or taking its handles from the program."""
        task = Task(_ANY_CORE)
        call = Call(
            self, task, definition, definition.code.cpu, values, keywords, registry.capture_modes()
        )

        def unless_owned(leaf: Any, kind: str) -> Any:
            return leaf._object if kind is tree.HANDLE and leaf._store.owner is not self else leaf

        with self._gate:
            self._check_open(RUNNING.call)
            call.values = tree.substitute(values, unless_owned)
            arguments = call.arguments = call.scan(call.values)
            call.layout = Layout(stores_of(arguments))
            for argument in arguments:
                argument.in_place = True  # A call would lend what cannot be copied.
            try:
                task.work, task.uses = self.engine.describe(call, arguments)
            except DoesNotFit as error:
                task.cause = error
        return call

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C was the last that it heard of the program, which then wants to exit."""
        return self._interrupted_at >= self._count

    def note_interrupt(self) -> None:
        self._interrupted_at = max(self._interrupted_at, self._count)

    def abort(self, task: Task, cause: BaseException) -> None:
        self.engine.send(self.engine.core.abort, task, cause)

    def waiting_for(self, future: Future) -> None:
        """A task that waits must not keep the only worker. For its own children it never does."""
        call, engine = RUNNING.call, self.engine
        if call is None:
            if threading.current_thread() is not threading.main_thread():
                engine.send(engine.from_threads.append, future._task)
        elif not future.done() and future._task.parent is not RUNNING.run:
            submitter_of(call).follow(future)

    def follow(self, future: concurrent.futures.Future[Any]) -> Future:
        """A task that ends when `future` does, with its outcome, and needs no worker."""
        engine, fence = self.engine, self._fence((), BARRIER)
        fence.task.blockers = 1
        with self._gate:
            self._check_open(RUNNING.call)
            self._send(fence, None)

        def pass_on(_: object) -> None:
            cause, size = None, 0
            try:
                size = body.publish(fence, future.result())
            except BaseException as error:
                cause = error
            engine.send(engine.core.unblock, fence.task, cause, size)

        future.add_done_callback(pass_on)
        return fence.future

    def share(self, values: list[Any], *, moves_arrays: bool) -> list[Handle[Any]]:
        """Handles that stand for plain, read-only arguments, until they are dropped."""
        store = Store(values)
        store.take(moves_arrays=moves_arrays)
        store.owner = self
        with self._gate:
            self.engine.stores[id(store.datum)] = store
        return [Loan(value, store) for value in values]

    def reclaim(self, store: Store) -> None:
        """Wait for the tasks on `store`, bring it home, and give it back to the program."""
        outer = RUNNING.call
        if self.engine.broken is not None and store.owner is self:  # As it is in a forked child.
            store.failure = store.failure or self.engine.broken
            return store.give_back()
        with self._gate:
            fence = None
            if store.owner is self and not self._closed.is_set():
                if outer is not None and outer.future._owner is self:
                    checks.check_nested_use(outer, store, writes=True)
                ownership.hand_over(store, None, is_idle=self._is_idle(store))
                fence = self._send_fence(store, self._conflicts(store, writes=True))
                last_use = store.last_use
        if fence is not None:
            fence.future._await()
            with self._gate:
                store.failure = store.failure or store.datum.cause or self.engine.broken
                if store.last_use == last_use:
                    store.give_back()

    @contextmanager
    def hold(self, store: Store) -> Iterator[list[Store]]:
        outer, released = RUNNING.call, concurrent.futures.Future[None]()
        waits, after = list[Call](), None
        try:
            with self._gate:
                owned = [each for each in (store, *store.neighbours()) if each.owner is self]
                tiles, others = store.newer_neighbours(self)
                if self.engine.broken is None and (outer is not None or not self.closing):
                    if outer is not None and outer.future._owner is self:
                        for each in (store, *tiles, *others):
                            checks.check_nested_use(outer, each, writes=False)
                    for other in others:  # Those are read at home.
                        ownership.hand_over(other, None, is_idle=self._is_idle(other))
                        waits.append(self._fence([other]))
                    # A barrier on a store that has failed would not wait.
                    sound = [each for each in owned if each.datum.cause is None]
                    before, after = (self._fence(sound, BARRIER) for _ in range(2))
                    waits.append(before)
                    after.task.inputs = (self.follow(released)._task,)
                    for fence in (*waits, after):
                        self._send(fence, None)
            for each in owned if after is None else ():
                self.reclaim(each)
            for fence in waits:
                fence.future._await()
            for other in (*tiles, *others):
                if (cause := other.failure or other.datum.cause) is not None:
                    store.fail(cause)
            yield tiles
        finally:
            released.set_result(None)
        if after is not None:
            after.future._await()  # Or the next call would take the program's lines for a task's.

    def copy(self, store: Store, obj: Any) -> Any:
        return copying.copy_of(store, obj)

    def abandon(self, store: Store) -> None:
        """The program may still hold its objects, and expects their updates."""
        if store.resident is not None and self.engine.broken is None:
            store.resident.abandon()
        if store.resident is not None or self.engine.tickets:
            self.engine.send(self._release, store)

    def close(self, *, wait: bool, cancel: bool, interrupted: bool = False) -> None:
        outer = RUNNING.call
        if wait and outer is not None and outer.future._owner is self:
            raise UsageError("a task cannot wait for its own runtime to close; use wait=False")
        with self._gate:
            self.closing = self._inline.closed = True
            if interrupted:
                self._interrupted_at = sys.maxsize
        if cancel:
            self.engine.send(lambda: self.engine.cancel_pending(running_too=interrupted))
        self._close_asked.set()
        if wait:
            self.wait_closed(None)

    def _wind_up(self) -> None:
        """Finish every call, bring every handle's object home, and stop the engine."""
        engine = self.engine
        self._close_asked.wait()
        engine.ring()  # Ctrl-C may have come between a call and its ring.
        try:
            self._wait_for_fewer(1)
            with self._gate:
                stores = [store for store in engine.stores.values() if store.owner is self]
                for store in stores if engine.fleet.lanes else ():
                    self._send(self._fence([store]), None)
            while True:
                self._wait_for_fewer(1)
                with self._gate:
                    if not self._unfinished():  # A `get` may have added a fence meanwhile.
                        for store in stores:
                            if store.owner is self:
                                store.failure = store.failure or engine.broken
                                store.give_back()
                        break
            engine.stop()
            failures.report(self)
        finally:
            self._closed.set()

    def wait_closed(self, timeout: float | None) -> bool:
        closed = self._closed.wait(timeout)
        if closed:
            # A thread that frees a tensor while the interpreter shuts down aborts the process.
            self._closer.join()
        return closed

    def _submit_familiar(self, call: Call) -> bool:
        """Submit a call like an earlier one that only the CPU could run, without examining it."""
        with self._gate:
            if not self._familiar.describe(call):
                return False
            if self.closing or self.engine.broken is not None:
                self._check_open(None)
            self._note_uses(call.layout.stores)
            self._send(call, None)
        return True

    def _submit_or_run(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future:
        """A blocking call of the program's, which may be like one that has left a ticket."""
        values, engine = (*args, *kwargs.values()) if kwargs else args, self.engine
        is_busy = engine.inline is not None or self._count > engine.accepted
        if is_busy or _MAY_HOLD_HANDLES.isdisjoint(map(tree.kind_of, values)):
            return self.submit(definition, definition.code.cpu, args, kwargs, blocking=True)
        task = Task(_ANY_CORE)
        task.awaited = True
        function, modes = definition.code.cpu, registry.capture_modes()
        call = Call(self, task, definition, function, values, tuple(kwargs), modes)
        call.number = self._count + 1
        if (arguments := self._inline.run(call)) is not None:
            LIMITS.note_caller()
            if not self._submit_familiar(call):
                self._submit_in_full(call, None, arguments)
        return call.future

    def _submit_in_full(self, call: Call, outer: Call | None, arguments: list[Argument]) -> None:
        task, fleet = call.task, self.engine.fleet
        if has_windows := self._windows.wrap(call, arguments, self.call):
            arguments = call.scan(call.values)
        if any(a.contents.futures for a in arguments):
            arguments = self._adopt_futures(call, arguments)
        for argument in arguments:
            if argument.role.updates:
                checks.check_updated(call, argument)
        if self.bring_home(arguments):
            arguments = call.scan(call.values)
        if call.definition.checked:
            ownership.lend_plain(call, arguments, fleet)
        # A plain argument never moves while its caller runs.
        may_block = task.awaited or call.definition.options.on not in ("any", "cpu")
        stores = stores_of(arguments)
        lent = [h._store for a in arguments for h in a.contents.handles if type(h) is Loan]
        call.arguments = arguments
        layout = call.layout = Layout(stores)
        if has_windows and outer is None:
            layout.quota = self._window_quota
        for store in stores:
            for other in (store, *store.neighbours()):
                if other.owner is not None and (
                    other.owner is not self or ownership.has_parts(other, store)
                ):
                    REGISTRY.reclaim(other)
        with self._gate:
            self._check_open(outer)
            for store, writes in stores.items():
                if outer is not None:
                    checks.check_nested_use(outer, store, writes=writes)
                self._own(store)
            if stores and call.definition.checked:
                ownership.choose_in_place(call, fleet, may_move_plain=may_block)
            task.uses = describe.host_uses(layout)
            if task.inputs:
                task.opaque = True
                layout.handoff = describe.handoff(arguments)
            else:
                self._describe(call)
            ordered = stores | dict.fromkeys(layout.in_place, True) if layout.in_place else stores
            for store, writes in ordered.items():
                if store.has_tensors:
                    ownership.hand_over(store, call, is_idle=self._is_idle(store))
                if store.has_overlapped and (others := self._conflicts(store, writes=writes)):
                    self._send_fence(store, others)
            self._note_uses(ordered)
            may_repeat = task.awaited and outer is None and self.engine.recording is None
            may_repeat &= call.layout.blocks is None
            call.ticket_key = tickets.key(call, arguments) if may_repeat else None
            self._send(call, outer)
        if may_block and not task.awaited and any(s in layout.in_place for s in lent):
            call.future._await()

    def bring_home(self, arguments: list[Argument]) -> bool:
        """Take their plain tensors back from any handles. True if they must be looked at again."""
        return ownership.bring_plain_home(arguments, self._is_idle)

    def _is_idle(self, store: Store) -> bool:
        """Whether no task has its objects, so that the program may have been using them."""
        engine = self.engine
        if store.owner is not self:
            return not store.datum.pending
        return store.last_use <= engine.accepted and not (store.datum.pending or engine.inline)

    def _describe(self, call: Call) -> None:
        task = call.task
        try:
            task.work, task.uses = self.engine.describe(call, call.arguments)
        except DoesNotFit as error:
            task.cause = error  # It comes through the future, as it would for a full card.
            return
        self._familiar.note(call)

    def _note_uses(self, stores: dict[Store, bool]) -> None:
        """Before the call is sent. If Ctrl-C comes between, a use too many does no harm."""
        number = self._count + 1
        for store, writes in stores.items():
            store.last_use = number
            if writes:
                store.last_write = number

    def _adopt_futures(self, call: Call, arguments: list[Argument]) -> list[Argument]:
        """Make every future among the arguments one of this runtime's, and an input of the task."""

        def adopt(leaf: Any, kind: str) -> Any:
            is_own = type(leaf) is Future and leaf._owner is self
            return self.follow(leaf) if kind is tree.FUTURE and not is_own else leaf

        futures = [future for argument in arguments for future in argument.contents.futures]
        if not all(type(future) is Future and future._owner is self for future in futures):
            call.values = tree.substitute(call.values, adopt)
            arguments = call.scan(call.values)
        tasks = (vars(f)["_task"] for argument in arguments for f in argument.contents.futures)
        call.task.inputs = tuple(dict.fromkeys(tasks))
        return arguments

    def _own(self, store: Store) -> None:
        if store.owner is None:
            with REGISTRY.taking:
                REGISTRY.take(store)
                self.engine.stores[id(store.datum)] = store
                store.owner = self  # Last, so that it is taken afresh after Ctrl-C.
        elif store.signature is None and self._is_idle(store):
            store.tracked.refresh()

    def _conflicts(self, store: Store, *, writes: bool) -> list[Store]:
        """The stores in the same memory whose tasks must end, at home, before `store` is used."""
        return [
            other
            for other, fenced in list(store.overlaps.items())
            if other.owner is self and (other.last_use if writes else other.last_write) > fenced
        ]

    def _send_fence(self, store: Store, others: list[Store]) -> Call:
        self._send(fence := self._fence([store, *others]), None)
        for other in others:
            store.overlaps[other] = other.overlaps[store] = fence.number
        return fence

    def _fence(self, stores: Iterable[Store], work: Work = FENCE) -> Call:
        """A call that waits for the tasks on `stores`, brings them home, and drops replicas.

        A `BARRIER` only waits, and only for their updates.
        """
        layout = Layout(dict.fromkeys(stores, work is FENCE))
        outer = RUNNING.call
        parent = RUNNING.run if outer is not None and outer.future._owner is self else None
        task = Task(work, (), tuple(Use(s.datum, work is FENCE) for s in layout.stores), parent)
        call = Call(self, task, PLAIN, PLAIN.code.function, (), (), None)
        call.layout = layout
        return call

    def _release(self, store: Store) -> None:
        self.engine.tickets.clear()
        if store.owner is self and not store.handles:
            self.engine.accept(self._fence([store]), numbered=False)

    def _send(self, call: Call, outer: Call | None) -> None:
        engine, call.number = self.engine, self._count + 1
        if outer is not None:
            call.ancestry = (*outer.lineage(), (RUNNING.run, call.number))
        # With no call between these two, Ctrl-C cannot leave the count wrong.
        self._count += 1
        engine.post_call(call)
        if engine.is_bell_silent():
            engine.ring()

    def _check_open(self, outer: Call | None) -> None:
        if self.engine.broken is not None:
            raise self.engine.broken
        if self.closing and outer is None:
            raise TrimtabError("cannot schedule new futures after shutdown")

    def _keep_pace(self) -> None:
        """Wait if the program is too far ahead, and work out when it next could be."""
        if self._unfinished() >= MAX_UNFINISHED:
            began = time.perf_counter_ns()
            self._wait_for_fewer(MAX_UNFINISHED)
            if self.engine.recording is not None:
                self.engine.recording.event("paced", began, time.perf_counter_ns())
        self._check_at = self._count + MAX_UNFINISHED - self._unfinished()

    def _unfinished(self) -> int:
        # In this order, a call that the engine accepts meanwhile is counted twice, not missed.
        engine = self.engine
        running = engine.inline is not None
        return running + max(0, self._count - engine.accepted) + len(engine.calls)

    def _wait_for_fewer(self, count: int) -> None:
        """Until fewer calls than that are unfinished."""
        engine = self.engine
        with engine.progress:
            engine.watchers.append(count)
            try:
                engine.progress.wait_for(lambda: self._unfinished() < count)
            finally:
                engine.watchers.remove(count)


def submitter_of(call: Call) -> Submitter:
    owner: Any = call.future._owner
    return owner  # type: ignore[no-any-return]
