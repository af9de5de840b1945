"""The program's side of a runtime: numbers calls, orders them, and hands them to the engine."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from trimtab.calls import describe, failures
from trimtab.calls.call import Argument, Call, Layout
from trimtab.calls.context import RUNNING, capture_modes
from trimtab.calls.definition import PLAIN, Definition, Function
from trimtab.calls.future import Future
from trimtab.calls.handles import Handle, Store
from trimtab.core.model import FENCE, MAX_UNFINISHED, ON_HOST, Task, Use, Work
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit, TrimtabError, UsageError
from trimtab.lanes import attempt
from trimtab.runtime.engine import Engine
from trimtab.values import tree

_FAMILIAR = 4096
_ANY_CORE = Work(ON_HOST)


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
        self._familiar: dict[tuple[Any, ...] | None, Work] = {}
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
        options = definition.options
        if RUNNING.tracing is not None:
            raise TrimtabError("a body that calls tasks cannot be traced")
        outer = RUNNING.call
        if outer is None:
            if self._count >= self._check_at:
                self._keep_pace()
        elif outer.future._submitter is not self:
            outer = None
        values = (*args, *kwargs.values()) if kwargs else args
        task = Task(work, (), (), None if outer is None else RUNNING.run)
        task.awaited = blocking
        modes = None
        if "torch" in sys.modules:
            modes = capture_modes()
            if outer is None and RUNNING.call is None:
                LIMITS.note_caller()
        call = Call(self, task, definition, function, values, tuple(kwargs), modes)
        simple = not (options.split or options.updates or options.cpus or definition.wants_gpu)
        inputs: dict[Task, None] = {}
        for value in values:
            if type(value) is Future and value._submitter is self:
                inputs[value._task] = None
            elif type(value) not in tree.SCALAR_TYPES:
                simple = False
        if not simple:
            if inputs or outer is not None or not self._submit_familiar(call):
                self._submit_in_full(call, outer)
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
        call = Call(self, task, definition, definition.code.cpu, values, keywords, capture_modes())

        def unless_owned(leaf: Any, kind: str) -> Any:
            return leaf._object if kind is tree.HANDLE and leaf._store.owner is not self else leaf

        with self._gate:
            self._check_open(RUNNING.call)
            call.values = tree.substitute(values, unless_owned)
            call.arguments = describe.scan(call)
            call.layout = Layout(describe.stores_of(call.arguments))
            try:
                task.work, task.uses = describe.describe(call, self.engine)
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

    def follow(self, future: concurrent.futures.Future[Any]) -> Future:
        """A task that ends when `future` does, with its outcome, and needs no worker."""
        engine, fence = self.engine, self._fence(())
        fence.task.blockers = 1
        with self._gate:
            self._check_open(RUNNING.call)
            self._send(fence, None)

        def pass_on(_: object) -> None:
            cause, size = None, 0
            try:
                size = attempt.publish(fence, future.result())
            except BaseException as error:
                cause = error
            engine.send(engine.core.unblock, fence.task, cause, size)

        future.add_done_callback(pass_on)
        return fence.future

    def share(self, values: list[Any], *, moves_arrays: bool) -> list[Handle[Any]]:
        """Handles that stand for plain, read-only arguments, until they are dropped."""
        store = Store(values)
        store.take(self, moves_arrays=moves_arrays)
        with self._gate:
            self.engine.stores[id(store.datum)] = store
        return [Handle(value, store) for value in values]

    def reclaim(self, store: Store) -> None:
        """Wait for the tasks on `store`, bring it home, and give it back to the program."""
        outer = RUNNING.call
        with self._gate:
            fence = None
            if store.owner is self and not self._closed.is_set():
                if outer is not None and outer.future._submitter is self:
                    _check_nested_use(outer, store, writes=False, reclaims=True)
                fence = self._send_fence(store, self._conflicts(store, writes=True))
                last_use = store.last_use
        if fence is not None:
            fence.future._await()
            with self._gate:
                store.failure = store.failure or store.datum.cause or self.engine.broken
                if store.last_use == last_use:
                    store.give_back()

    def abandon(self, store: Store, handle: Handle[Any]) -> None:
        """A handle is being collected. The program may still hold its object, and expects updates.

        This can run in any thread at any moment, so it takes no lock.
        """
        if self.engine.fleet.lanes and all(other is handle for other in store.handles):
            self.engine.send(self._release, store)

    def close(self, *, wait: bool, cancel: bool, interrupted: bool = False) -> None:
        outer = RUNNING.call
        if wait and outer is not None and outer.future._submitter is self:
            raise UsageError("a task cannot wait for its own runtime to close; use wait=False")
        with self._gate:
            self.closing = True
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
            self._wait_until(lambda: not self._unfinished())
            with self._gate:
                stores = [store for store in engine.stores.values() if store.owner is self]
                for store in stores if engine.fleet.lanes else ():
                    self._send(self._fence([store]), None)
            while True:
                self._wait_until(lambda: not self._unfinished())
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

    def _likeness(self, call: Call) -> tuple[Any, ...] | None:
        """What a call's description depends on, if it has only scalars and simple handles."""
        definition = call.definition
        likeness: list[Any] = [definition, definition.code.cuda, call.keywords, call.modes]
        likeness.append(call.task.awaited)
        for value in call.values:
            if type(value) is Handle:
                store = value._store
                if store.owner is not self or store.likeness is None:
                    return None
                if store.has_overlapped and store.overlaps:
                    return None
                likeness.append(store.likeness)
            elif type(value) in tree.SCALAR_TYPES:
                likeness.append(type(value))
            else:
                return None
        return tuple(likeness)

    def _submit_familiar(self, call: Call) -> bool:
        """Submit a call like an earlier one that only the CPU could run, without examining it."""
        with self._gate:
            work = self._familiar.get(self._likeness(call))
            if work is None:
                return False
            if self.closing or self.engine.broken is not None:
                self._check_open(None)
            stores: dict[Store, bool] = {}
            roles = call.definition.roles(len(call.values), call.keywords)
            for place, value in enumerate(call.values):
                if type(value) is Handle and not stores.get(value._store):
                    stores[value._store] = roles[place].updates
            call.layout, call.task.work = Layout(stores), work
            call.task.uses = describe.host_uses(stores)
            self._note_uses(stores)
            self._send(call, None)
        return True

    def _submit_in_full(self, call: Call, outer: Call | None) -> None:
        task = call.task
        arguments = describe.scan(call)
        if any(a.survey.futures for a in arguments):
            arguments = self._adopt_futures(call, arguments)
        for argument in arguments:
            if argument.role.updates:
                check_updated(call, argument)
        stores = describe.stores_of(arguments)
        call.arguments, call.layout = arguments, Layout(stores)
        for store in stores:
            for other in (store, *store.overlaps) if store.overlaps else (store,):
                if other.owner is not None and other.owner is not self:
                    other.reclaim()
        with self._gate:
            self._check_open(outer)
            for store, writes in stores.items():
                if outer is not None:
                    _check_nested_use(outer, store, writes=writes)
                self._own(store)
            task.uses = describe.host_uses(stores)
            if task.inputs:
                task.opaque = True
                call.layout.handoff = describe.handoff(arguments)
            else:
                self._describe(call)
            for store, writes in stores.items():
                if store.overlaps and (others := self._conflicts(store, writes=writes)):
                    self._send_fence(store, others)
            self._note_uses(stores)
            self._send(call, outer)

    def _describe(self, call: Call) -> None:
        task = call.task
        try:
            task.work, task.uses = describe.describe(call, self.engine)
        except DoesNotFit as error:
            task.cause = error  # It comes through the future, as it would for a full card.
            return
        is_plain = task.work.devices == ON_HOST and not call.definition.options.split
        if is_plain and (likeness := self._likeness(call)) is not None:
            if len(self._familiar) >= _FAMILIAR:
                self._familiar.clear()
            self._familiar[likeness] = task.work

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
            is_own = type(leaf) is Future and leaf._submitter is self
            return self.follow(leaf) if kind is tree.FUTURE and not is_own else leaf

        futures = [future for argument in arguments for future in argument.survey.futures]
        if not all(type(future) is Future and future._submitter is self for future in futures):
            call.values = tree.substitute(call.values, adopt)
            arguments = describe.scan(call)
        tasks = (vars(f)["_task"] for argument in arguments for f in argument.survey.futures)
        call.task.inputs = tuple(dict.fromkeys(tasks))
        return arguments

    def _own(self, store: Store) -> None:
        if store.owner is None:
            store.take(None)
            self.engine.stores[id(store.datum)] = store
            store.owner = self  # Last, so that it is taken afresh after Ctrl-C.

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

    def _fence(self, stores: Iterable[Store]) -> Call:
        """A call that waits for the tasks on `stores`, brings them home, and drops replicas."""
        layout = Layout(dict.fromkeys(stores, True))
        outer = RUNNING.call
        parent = RUNNING.run if outer is not None and outer.future._submitter is self else None
        task = Task(FENCE, (), tuple(Use(store.datum, True) for store in layout.stores), parent)
        call = Call(self, task, PLAIN, PLAIN.code.function, (), (), None)
        call.layout = layout
        return call

    def _release(self, store: Store) -> None:
        if store.owner is self:
            self.engine.accept(self._fence([store]), numbered=False)

    def _send(self, call: Call, outer: Call | None) -> None:
        call.number = self._count + 1
        if outer is not None:
            call.ancestry = (*outer.lineage(), (RUNNING.run, call.number))
        # With no call between these two, Ctrl-C cannot leave the count wrong.
        self._count += 1
        self.engine.post_call(call)
        self.engine.ring_once()

    def _check_open(self, outer: Call | None) -> None:
        if self.engine.broken is not None:
            raise self.engine.broken
        if self.closing and outer is None:
            raise TrimtabError("cannot schedule new futures after shutdown")

    def _keep_pace(self) -> None:
        """Wait if the program is too far ahead, and work out when it next could be."""
        if self._unfinished() >= MAX_UNFINISHED:
            began = time.perf_counter_ns()
            self._wait_until(lambda: self._unfinished() < MAX_UNFINISHED)
            if self.engine.recording is not None:
                self.engine.recording.event("paced", began, time.perf_counter_ns())
        self._check_at = self._count + MAX_UNFINISHED - self._unfinished()

    def _unfinished(self) -> int:
        # In this order, a call that the engine accepts meanwhile is counted twice, not missed.
        return max(0, self._count - self.engine.accepted) + len(self.engine.calls)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        engine = self.engine
        with engine.progress:
            engine.watchers += 1
            try:
                engine.progress.wait_for(condition)
            finally:
                engine.watchers -= 1


def check_updated(call: Call, argument: Argument) -> None:
    name, survey = argument.role.name, argument.survey
    task_name = call.definition.code.name
    if survey.futures:
        raise UsageError(
            f"{task_name}() updates `{name}`, which is a future that other tasks may read;"
            " pass tt.data(future.result()) instead"
        )
    plain = not survey.handles or survey.leaves or survey.opaque
    if plain and argument.value is not None and not call.task.awaited:
        raise UsageError(
            f"{task_name}() updates `{name}`, so submit and map need a handle for it, which orders"
            f" the tasks that use it: pass h = tt.data({name}), and read the result with h.get()."
            f" Or call {task_name}(...) directly, which takes plain values."
        )


def _check_nested_use(outer: Call, store: Store, *, writes: bool, reclaims: bool = False) -> None:
    """A task's place in the program is fixed when it is submitted, and so is what it may see."""
    if store.scope is RUNNING.run:
        return
    # Its place among the tasks of the program, or of the enclosing run, that the handle is from.
    since = next((n for scope, n in outer.lineage() if scope is store.scope), 0)
    if writes or reclaims or (store.owner is not None and store.last_write >= since):
        raise UsageError(
            f"{outer.definition.code.name}() uses a handle that was made outside it, which would"
            " put tasks out of order; pass the handle to it as an argument, and use the object"
            " that it receives"
        )
