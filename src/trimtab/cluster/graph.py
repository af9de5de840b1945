"""Hands calls to Dask, and settles their futures.

All of it runs on one thread, to which the others post. A call is sent once Dask knows all its
inputs, which is at once unless one is another executor's future. It is settled only after its
inputs are, so a failure or a cancellation reaches every dependent, whatever the workers did.
"""

from __future__ import annotations

import asyncio
import itertools
import operator
import re
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext
from typing import Any

import dask
from dask.task_spec import DataNode, Task, TaskRef

from trimtab.calls import failures
from trimtab.cluster import worker
from trimtab.cluster.parcels import Parcel, unpack
from trimtab.core.model import Datum
from trimtab.devices.pool import Pool, SerialPool
from trimtab.errors import TrimtabError
from trimtab.logs import log

#: Dask advises scattering large data. But only what is in the graph outlives a worker.
_NO_ADVICE = {"distributed.admin.large-graph-warning-threshold": "1PiB"}
_LARGE_BYTES = 1 << 20


class Value:
    """A result, a version of a handle, or a shared argument."""

    def __init__(self, parcel: Parcel | None = None, *, home: Any = None) -> None:
        #: What the program has provided, until a call first needs it.
        self.parcel = parcel
        #: Dask's future of a parcel.
        self.remote: Any = None
        #: It is what the program provided, and no task's work.
        self.original = self.settled = parcel is not None
        self.failure: BaseException | None = None
        #: The calls that take it, until it is settled.
        self.consumers: list[Call] = []
        #: The card in the program's process that its tensors belong on.
        self.home = home
        #: For a version, where its handle looks for a failure.
        self.datum: Datum | None = None

    @property
    def known(self) -> bool:
        return self.remote is not None or self.parcel is not None

    @property
    def lost(self) -> bool:
        """Dask will not restore it, as after `client.restart()`."""
        return getattr(self.remote, "status", None) in ("cancelled", "error")


class Future(failures.Noticed):
    """A standard future. As an argument, its result goes straight from worker to worker."""

    def __init__(self, graph: Graph, number: int, value: Value) -> None:
        super().__init__()
        self._graph, self._number, self._value = graph, number, value

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._graph.post(self._graph.cancelled, self._number)
        return True

    def _start(self) -> bool:
        """False if it was cancelled. Then `wait` and `as_completed` are told."""
        with self._condition:
            if self._state in ("PENDING", "CANCELLED"):
                self.set_running_or_notify_cancel()
            return not self.cancelled()

    def _invoke_callbacks(self) -> None:
        invoke = super()._invoke_callbacks  # type: ignore[misc]
        if self.cancelled():
            invoke()
        elif self._done_callbacks:  # type: ignore[attr-defined]
            self._graph.helpers.run(invoke)  # A callback may take any time.


class Call:
    def __init__(
        self,
        graph: Graph,
        order: worker.Order,
        inputs: list[Value],
        resources: dict[str, int] | None,
        home: Any,
    ) -> None:
        self.order, self.inputs, self.resources = order, inputs, resources
        self.result = Value(home=home)
        self.future = Future(graph, order.number, self.result)
        #: In the order of `order.updates`.
        self.versions = [Value() for _ in order.updates]
        #: Takes the result and the parts of its plain updated arguments, and gives the result.
        self.write_back: Callable[[list[Any], Any], Any] | None = None
        #: Takes the states that the generators among its arguments have ended with.
        self.end_loan: Callable[[list[bytes]], None] | None = None
        #: What else counts it as unfinished.
        self.tallies: list[set[int]] = []
        #: The inputs that Dask does not know yet, and those that are not settled.
        self.unknown: set[Value] = set()
        self.unsettled: set[Value] = set()
        self.sent = False
        self.outcome: Parcel | None = None
        #: Why it is given up, with no update. A body's own failure is in its outcome instead.
        self.error: BaseException | None = None


class Graph:
    def __init__(self, client: Any, token: str) -> None:
        self._client, self._token = client, token
        self._calls: dict[int, Call] = {}
        self._uploads = itertools.count()
        self._values: weakref.WeakSet[Value] = weakref.WeakSet()
        self._logged: set[str] = set()
        #: Guards the calls' tallies, and is notified when one ends.
        self.progress = threading.Condition()
        self.helpers = Pool("helper", self._crash)
        self._thread = SerialPool("cluster", self._crash)
        self.post(lambda: None)  # Starts it, before several threads could each start one.

    # From any thread.

    def post(self, handler: Callable[..., None], *args: Any) -> None:
        self._thread.run(handler, *args)

    def hear(self, event: tuple[float, Any]) -> None:
        """A message from a worker."""
        kind, *details = event[1]
        self.post(self._started if kind == "started" else self._log, *details)

    def stop(self) -> None:
        """Call once every call has ended. Futures that outlive it keep nothing on the workers."""
        self._thread.close()
        for value in list(self._values):
            value.remote = None
        self.helpers.close()
        failures.report(self)

    # On its own thread.

    def accept(self, call: Call) -> None:
        self._calls[call.order.number] = call
        call.unknown = {value for value in call.inputs if not value.known}
        call.unsettled = {value for value in call.inputs if not value.settled}
        for value in call.unsettled:
            value.consumers.append(call)
        failures = (value.failure for value in call.inputs if value.failure is not None)
        self._advance(call, next(failures, None))

    def provide(self, value: Value, parcel: Parcel | None, error: BaseException | None) -> None:
        """Another executor's future has ended."""
        value.parcel, value.failure = parcel, error
        self._settle(value)

    def cancelled(self, number: int) -> None:
        if (call := self._calls.get(number)) is not None:
            call.future._start()
            self._advance(call, CancelledError())

    def cancel_all(self, running_too: bool) -> None:
        for call in list(self._calls.values()):
            if not call.future.cancel() and running_too:
                self._advance(call, CancelledError())

    def _started(self, number: int) -> None:
        if (call := self._calls.get(number)) is not None and call.error is None:
            call.future._start()

    def _log(self, level: int, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.log(level, "%s", text, extra={"relayed": True})

    def _arrived(self, call: Call, outcome: Parcel | None, error: BaseException | None) -> None:
        call.outcome = outcome
        self._advance(call, error)

    def _advance(self, call: Call, error: BaseException | None) -> None:
        if call.order.number not in self._calls:
            return
        if error is None and call.error is None and not (call.sent or call.unknown):
            try:
                self._send(call)
            except Exception as obstacle:
                error = self.explained(obstacle)
        if error is not None and call.error is None:
            self._give_up(call, error)
        if not call.unsettled and (call.error is not None or call.outcome is not None):
            self._finish(call)

    def _notify(self, call: Call, value: Value) -> None:
        if value.known:
            call.unknown.discard(value)
        if value.settled:
            call.unsettled.discard(value)
        self._advance(call, value.failure)

    def _send(self, call: Call) -> None:
        order, call.sent = call.order, True
        self._upload([value for value in call.inputs if value.remote is None])
        # Dask learns durations, and spreads work, by the first part of a key.
        group = f"{re.sub('[^A-Za-z0-9_]', '', order.name) or 'task'}-{self._token}"
        key = (group, order.number)
        inputs = (TaskRef(value.remote.key) for value in call.inputs if value.remote is not None)
        # Otherwise all the readers of a model would queue where it first arrived.
        anywhere = not order.updates and all(value.original for value in call.inputs)
        tasks: dict[Any, Any] = {
            key: Task(key, worker.run, order, *inputs, _data_producer=anywhere)
        }
        outputs = [call.result, *call.versions]
        keys: list[Any] = [key]
        if order.updates:
            keys = [(f"output-{self._token}", order.number, i) for i in range(len(outputs))]
            tasks |= {k: Task(k, operator.getitem, TaskRef(key), i) for i, k in enumerate(keys)}
        size = len(order.arguments.data) + (
            0 if isinstance(order.body, int) else len(order.body.data)
        )
        self._compute(tasks, keys, outputs, size, call.resources)
        collecting = self._collect(call, call.result.remote)
        asyncio.run_coroutine_threadsafe(collecting, self._client.loop.asyncio_loop)
        for value in outputs:
            for consumer in value.consumers:
                self.post(self._notify, consumer, value)

    def _upload(self, values: list[Value]) -> None:
        """As part of the graph, from which Dask restores them when a worker dies."""
        for value in values:
            assert value.parcel is not None
            key = (f"data-{self._token}", next(self._uploads))
            self._compute(
                {key: DataNode(key, value.parcel)}, [key], [value], len(value.parcel.data)
            )
            value.parcel = None

    def _compute(
        self,
        tasks: dict[Any, Any],
        keys: list[Any],
        values: list[Value],
        size: int,
        resources: dict[str, int] | None = None,
    ) -> None:
        with dask.config.set(_NO_ADVICE) if size > _LARGE_BYTES else nullcontext():
            remotes = self._client.get(tasks, keys, sync=False, resources=resources)
        for value, remote in zip(values, remotes, strict=True):
            value.remote = remote
            self._values.add(value)

    async def _collect(self, call: Call, remote: Any) -> None:
        """On the client's event loop."""
        try:
            self.post(self._arrived, call, await remote, None)
        except BaseException as error:
            self.post(self._arrived, call, None, self.explained(error))

    def explained(self, error: BaseException) -> BaseException:
        if self._client.status == "running":
            return error
        explained = TrimtabError(f"the Dask client is {self._client.status}, so the call is lost")
        explained.__cause__ = error
        return explained

    def _give_up(self, call: Call, error: BaseException) -> None:
        """Dask drops a task once nobody wants it or any of its dependents."""
        call.error = error
        for value in (call.result, *call.versions):
            if value.remote is not None:
                value.remote.release()
                value.remote = None
            if value is call.result or not call.order.awaited:
                _fail(value, error)
            for consumer in value.consumers:
                self.post(self._advance, consumer, error)

    def _finish(self, call: Call) -> None:
        del self._calls[call.order.number]
        if not call.future._start() and call.error is None:
            self._give_up(call, CancelledError())
        result, error = None, call.error
        if error is None:
            result, error = _open(call)
        for slot, version in zip(call.order.updates, call.versions, strict=True):
            if call.error is not None:
                old = call.inputs[slot]
                version.remote, version.parcel, version.original = (
                    old.remote,
                    old.parcel,
                    old.original,
                )
                version.failure = version.failure or old.failure
                self._values.add(version)
            elif error is not None and not call.order.awaited:
                _fail(version, error)
            self._settle(version)
        call.result.failure = error
        self._settle(call.result)
        call.inputs, call.outcome, call.write_back, call.end_loan = [], None, None, None
        if error is None:
            call.future.set_result(result)
        elif not call.future.cancelled():
            if call.order.is_task and not (call.order.awaited or call.order.estimate):
                failures.note(self, call.order.name, error)
            call.future.set_exception(error)
        with self.progress:
            for tally in call.tallies:
                tally.discard(call.order.number)
            self.progress.notify_all()

    def _settle(self, value: Value) -> None:
        value.settled = True
        for consumer in value.consumers:
            self.post(self._notify, consumer, value)
        value.consumers = []

    def _crash(self, error: BaseException) -> None:
        """A fault in trimtab itself. Fail every call, rather than leave the program waiting."""
        broken = TrimtabError(f"trimtab failed internally: {error!r}")
        broken.__cause__ = error
        log.error("%s", broken, exc_info=error)
        for call in list(self._calls.values()):
            self.post(self._advance, call, broken)


def _fail(value: Value, error: BaseException) -> None:
    value.failure = error
    if value.datum is not None and value.datum.cause is None:
        value.datum.cause = error


def _open(call: Call) -> tuple[Any, BaseException | None]:
    """The result and the exception in a call's outcome."""
    outcome, result = call.outcome, None
    assert outcome is not None
    try:
        if len(outcome.data):
            home = call.result.home if call.write_back is None else None
            result, parts, states = unpack(outcome.data, home=home)
            if call.write_back is not None and parts:
                result = call.write_back(parts, result)
            if call.end_loan is not None:
                call.end_loan(states)
        return result, None if outcome.failure is None else unpack(outcome.failure)
    except Exception as error:
        return None, error
