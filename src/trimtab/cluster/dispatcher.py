"""The program's side of a cluster: checks calls, packs them, and links them to their inputs."""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import itertools
import threading
import time
import uuid
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from trimtab.api import current
from trimtab.api.remote import Remote
from trimtab.backends.registry import capture_modes
from trimtab.calls import checks
from trimtab.calls.call import Argument, Call, Layout, stores_of
from trimtab.calls.context import RUNNING
from trimtab.calls.definition import Definition, Function
from trimtab.calls.handles import Handle
from trimtab.calls.store import Store
from trimtab.cluster import generators, graph, host, originals, spreading, variables
from trimtab.cluster.graph import Graph, Value
from trimtab.cluster.holdings import Holdings
from trimtab.cluster.parcels import Linked, Parcel, pack
from trimtab.cluster.worker import Arguments, Link, Order
from trimtab.core.model import MAX_UNFINISHED, ON_HOST, Task, Work
from trimtab.errors import TrimtabError, UsageError
from trimtab.logs import log
from trimtab.runtime.estimate import Estimate
from trimtab.runtime.submission import Submitter
from trimtab.values import introspect, models, overlap, reachable, tree
from trimtab.values.contents import Contents

#: Below this, sending something with every call costs less than an input of its own.
_SMALL_BYTES = 1 << 16
#: How many plain models stay on the workers after their calls, in case they come again.
_KEPT = 4
#: Calls in flight for each of the workers' threads.
_PER_THREAD = 4


class _Roster(NamedTuple):
    workers: int
    threads: int
    #: Some workers have a GPU and some have none.
    mixed: bool
    read_at: float


class _Shared(Linked):
    """Stands for a plain argument that is known by its bytes."""

    def __init__(self, value: Value, classes: dict[type, None], user: int) -> None:
        self.value, self.classes, self.user = value, classes, user


class Dispatcher(Remote):
    def __init__(self, client: Any, gpu_memory: int | None, trace: str | None) -> None:
        token = uuid.uuid4().hex
        self._client, self._name = client, f"trimtab-{token}"
        client.register_plugin(host.Janitor(self._name, client.id), name=self._name)
        try:
            client.register_plugin(host.Host(self._name, gpu_memory, trace), name=self._name)
        except Exception:
            self._leave_workers()
            raise
        self._graph = Graph(client, token)
        client.subscribe_topic(self._name, self._graph.hear)
        #: Held while a call takes its handles' versions and gets its place among the others.
        self._gate = threading.RLock()
        self._holdings = Holdings(self._graph, self._gate)
        self._numbers, self._users = itertools.count(), itertools.count()
        self._lender = generators.Lender()
        self._unfinished: set[int] = set()
        self._by_digest: weakref.WeakValueDictionary[bytes, Value] = weakref.WeakValueDictionary()
        self._kept: deque[Value] = deque(maxlen=_KEPT)
        self._roster: _Roster | None = None
        #: For the calls that cannot leave this process.
        self._local: Submitter | None = None
        self._kept_home: set[str] = set()
        self._closing = threading.Event()
        self._closer = threading.Thread(target=self._wind_up, name="trimtab-closer", daemon=True)
        self._closer.start()

    def submit(
        self,
        definition: Definition,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> concurrent.futures.Future[Any]:
        values = (*args, *kwargs.values())
        return self._send(self._examine(definition, function, values, tuple(kwargs), False))

    def call(self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, future = (*args, *kwargs.values()), None
        call = self._examine(definition, definition.code.cpu, values, tuple(kwargs), True)
        try:
            if definition.options.split and (cuts := self._cuts(call)):
                with suppress(spreading.MustRunWhole):
                    return spreading.run(self, call, cuts)
            future = self._send(call)
            return future.result()
        except KeyboardInterrupt:
            self.interrupted = future is None or not future.done()
            if future is not None:
                future.cancel()
            raise
        finally:
            del future, call

    def send_piece(
        self, definition: Definition, values: list[Any], keywords: tuple[str, ...]
    ) -> concurrent.futures.Future[Any]:
        function = definition.code.cpu
        call = self._examine(definition, function, tuple(values), keywords, True)
        return self._send(call, is_piece=True)

    def estimate(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Estimate:
        def unless_owned(leaf: Any, kind: str) -> Any:
            return leaf._object if kind is tree.HANDLE and leaf._store.owner is None else leaf

        values = tree.substitute((*args, *kwargs.values()), unless_owned)
        call = self._examine(definition, definition.code.cpu, values, tuple(kwargs), True, True)
        found: Estimate = self._send(call, estimate=True).result()
        return found

    def share(
        self, definition: Definition, values: list[Any], keywords: tuple[str, ...]
    ) -> list[Any]:
        roles = definition.roles(len(values), keywords)
        shared = list(values)
        for index, role in enumerate(roles):
            contents = Contents(values[index])
            if role.axis is not None or role.updates or contents.handles or contents.futures:
                continue
            if contents.seen:
                classes: dict[type, None] = {}
                data = pack(values[index], f"the argument `{role.name}`", copied=classes)
                if contents.tensors or len(data) > _SMALL_BYTES:
                    value = self._by_content(data, originals.home_of(contents))
                    shared[index] = _Shared(value, classes, next(self._users))
        return shared

    def window(self) -> int:
        return _PER_THREAD * max(1, self._workers().threads)

    def close(self, *, wait: bool, cancel: bool, interrupted: bool = False) -> None:
        if self._holdings.broken is not None:
            return
        self.interrupted |= interrupted
        self._closing.set()
        if cancel:
            self._graph.post(self._graph.cancel_all, interrupted)
        if wait:
            self.wait_closed(None)

    def wait_closed(self, timeout: float | None) -> bool:
        self._closer.join(timeout)
        return not self._closer.is_alive()

    def forked(self, error: BaseException) -> None:
        self._holdings.broken = error

    def _wind_up(self) -> None:
        """Finish every call, bring every handle's object home, and leave the workers as found."""
        self._closing.wait()
        with self._gate:  # For a call that is being sent.
            pass
        with self._graph.progress:
            self._graph.progress.wait_for(lambda: not self._unfinished)
        if self._local is not None:
            self._local.close(wait=True, cancel=False)
        self._holdings.close()
        if self._client.status == "running":
            self._leave_workers()
            self._client.unsubscribe_topic(self._name)
        self._graph.stop()

    def _leave_workers(self) -> None:
        # A worker that has just died cannot answer, and one that is starting has no such plugin.
        with suppress(OSError, KeyError):
            self._client.unregister_worker_plugin(self._name)
        with suppress(OSError):
            self._client.set_metadata(self._name, None)
            self._client.unregister_scheduler_plugin(self._name)

    def _check_open(self) -> None:
        if self._holdings.broken is not None:
            raise self._holdings.broken
        if self._closing.is_set():
            raise TrimtabError("cannot schedule new futures after shutdown")
        if self._client.status != "running":
            raise TrimtabError(f"the Dask client of this cluster is {self._client.status}")

    def _examine(
        self,
        definition: Definition,
        function: Function,
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        awaited: bool,
        estimate: bool = False,
    ) -> Call:
        """The call as a local runtime describes it, so that the same checks apply."""
        if RUNNING.tracing is not None:
            raise TrimtabError("a body that calls tasks cannot be traced")
        self._check_open()
        self.interrupted = False
        if len(self._unfinished) >= MAX_UNFINISHED:
            with self._graph.progress:
                self._graph.progress.wait_for(lambda: len(self._unfinished) < MAX_UNFINISHED)
        task = Task(Work(ON_HOST))
        task.awaited = awaited
        owner: Any = self
        call = Call(owner, task, definition, function, values, keywords, capture_modes())
        call.arguments = call.scan(values)
        call.layout = Layout(stores_of(call.arguments))
        for argument in call.arguments:
            if argument.role.updates and not estimate:
                checks.check_updated(call, argument)
        for store, writes in call.layout.stores.items():
            self._holdings.make_way(store, writes=writes)
        return call

    def _take_handles(self, call: Call) -> bool:
        """Call with the gate held. Returns whether the call can leave this process."""
        self._check_open()
        for store in call.layout.stores:
            self._holdings.take(store)
        if call.definition.options.updates:
            _check_captured(call)
            is_aliased = checks.is_aliased(call.arguments, call.layout.stores)
            return not (is_aliased or self._has_hidden_views(call))
        return True

    def _has_hidden_views(self, call: Call) -> bool:
        """Pickle also parts the views inside modules and other objects, which no contents lists."""
        if not any(s.foreign or s.tensors for a in call.arguments for s in a.all_contents()):
            return False
        parts: dict[bool, list[Any]] = {True: [], False: []}
        for argument in call.arguments:
            if not isinstance(argument.value, _Shared):
                parts[argument.role.updates] += originals.parts([argument.value])
        for store, writes in call.layout.stores.items():
            parts[writes] += self._holdings.take(store).parts
        return overlap.written_overlap(*map(originals.arrays, parts.values()))

    def _cuts(self, call: Call) -> list[slice]:
        workers = self._workers().workers
        with self._gate:
            self._take_handles(call)
            updated = any(self._holdings.take(store).updated for store in call.layout.stores)
        return spreading.plan(call, workers, updated)

    def _send(
        self, call: Call, *, estimate: bool = False, is_piece: bool = False
    ) -> concurrent.futures.Future[Any]:
        needs_gpu = call.definition.options.on not in ("any", "cpu")
        resources = {host.GPU: 1} if needs_gpu and self._workers().mixed else None
        with self._gate:
            if self._take_handles(call) or estimate:
                return self._send_away(call, resources, estimate, is_piece)
        return self._keep_home(call)

    def _send_away(
        self, call: Call, resources: Any, estimate: bool, is_piece: bool
    ) -> graph.Future:
        definition, inputs = call.definition, _Inputs(self._graph, self._holdings)
        name = introspect.name_of(
            call.function if not definition.checked else definition.code.function
        )
        updated = [] if estimate else [a.value for a in call.arguments if a.role.updates]
        plain = [found for value in updated for found in originals.without_handles(value)]
        parts = originals.parts(plain) if call.task.awaited else []
        values = tuple(self._resident(call, argument, bool(parts)) for argument in call.arguments)
        copies = generators.Copies() if estimate else self._lender.copies(call)
        given = Arguments(values, call.keywords, parts, call.modes, copies)
        try:
            data = pack(given, f"the arguments of {name}()", inputs.link, inputs.classes)
        except UsageError:
            for argument, value in zip(call.arguments, values, strict=True):  # Which is it?
                pack(value, f"the argument `{argument.role.name}` of {name}()", lambda _: None)
            raise
        arguments = Parcel(data)
        links, function = inputs.links, definition if definition.checked else call.function
        data = pack((function, list(inputs.classes)), f"{name}()", inputs.link)
        reusable = definition.checked and inputs.links == links
        is_large = reusable and len(data) > _SMALL_BYTES
        body = inputs.slot(self._by_content(data, None)) if is_large else Parcel(data)
        written = [s for s, writes in call.layout.stores.items() if writes and not estimate]
        updates = tuple(inputs.slot(self._holdings.take(store).version) for store in written)
        number = next(self._numbers)
        order = Order(
            cluster=self._name,
            number=number,
            name=name,
            body=body,
            reusable=reusable,
            arguments=arguments,
            settings=_settings(),  # Last, since packing the rest finds the variables that it uses.
            updates=updates,
            awaited=call.task.awaited,
            estimate=estimate,
            is_task=definition.checked,
            is_piece=is_piece,
        )
        sent = graph.Call(self._graph, order, list(inputs.values), resources, _home(call, inputs))
        if parts:
            sent.write_back = functools.partial(originals.write_back, plain, parts)
        if copies.lent:
            sent.end_loan = self._lender.lend(copies.lent, sent.future).end
        sent.tallies = [self._unfinished, *(self._holdings.take(s).calls for s in inputs.stores)]
        for store, version in zip(written, sent.versions, strict=True):
            self._holdings.update(store, version)
        for tally in sent.tallies:
            tally.add(number)
        self._graph.post(self._graph.accept, sent)
        return sent.future

    def _keep_home(self, call: Call) -> concurrent.futures.Future[Any]:
        """Copies of arrays that overlap would not, so the call runs where the arrays are."""
        with self._gate:
            self._check_open()
            local = self._local = self._local or current.start(None, None, None)
        if (name := call.definition.code.name) not in self._kept_home:
            self._kept_home.add(name)
            log.warning(
                "%s() runs in this process and not on the cluster, because an array that it updates"
                " shares memory with another of its arguments.",
                name,
            )
        count = len(call.values) - len(call.keywords)
        kwargs = dict(zip(call.keywords, call.values[count:], strict=True))
        args, awaited = call.values[:count], call.task.awaited
        return local.submit(call.definition, call.function, args, kwargs, blocking=awaited)

    def _resident(self, call: Call, argument: Argument, updates_plain: bool) -> Any:
        """A read-only model is known by its bytes, so it is sent and uploaded only once."""
        role, contents = argument.role, argument.contents
        is_model = models.is_module(argument.value) and contents.tensors
        is_alone = not (updates_plain or role.updates or contents.handles or contents.futures)
        if not (is_model and is_alone and role.axis is None and call.definition.checked):
            return argument.value
        if generators.held_by([contents]):  # Its bytes change with each draw.
            return argument.value
        classes: dict[type, None] = {}
        data = pack(argument.value, f"the argument `{role.name}`", copied=classes)
        return _Shared(self._by_content(data, None), classes, next(self._users))

    def _by_content(self, data: bytes, home: Any) -> Value:
        digest = hashlib.sha256(data).digest() + str(home).encode()
        with self._gate:
            value = self._by_digest.get(digest)
            if value is None or value.lost:
                value = self._by_digest[digest] = Value(Parcel(data), home=home)
            if value in self._kept:
                self._kept.remove(value)
            self._kept.append(value)
        return value

    def _workers(self) -> _Roster:
        if self._roster is None or time.monotonic() - self._roster.read_at > host.FRESH_S:
            self._check_open()
            threads = self._client.nthreads()
            nodes = self._client.get_metadata(self._name, {}).values()
            sorts = {seat["gpu"] for node in nodes for seat in node.values()}
            self._roster = _Roster(
                len(threads), sum(threads.values()), len(sorts) > 1, time.monotonic()
            )
        return self._roster


class _Inputs:
    """What one call's arguments refer to."""

    def __init__(self, graph: Graph, holdings: Holdings) -> None:
        self._graph, self._holdings = graph, holdings
        #: Each with its slot.
        self.values: dict[Value, int] = {}
        self.stores: set[Store] = set()
        #: Those that go by value.
        self.classes: dict[type, None] = {}
        self.links = 0

    def slot(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def link(self, target: Any) -> Link:
        self.links += 1
        if isinstance(target, _Shared):
            self.classes |= target.classes
            return Link("shared", self.slot(target.value), user=target.user)
        if isinstance(target, Handle):
            store = target._store
            self._holdings.make_way(store, writes=False)  # It may be a captured one.
            self.stores.add(store)
            root = list(store.roots).index(id(target._object))
            holding = self._holdings.take(store)
            self.classes |= holding.classes
            return Link("handle", self.slot(holding.version), root)
        if isinstance(target, graph.Future) and target._graph is self._graph:
            return Link("result", self.slot(target._value))
        value = Value()
        target.add_done_callback(functools.partial(_provide, self._graph, value))
        return Link("result", self.slot(value))


def _check_captured(call: Call) -> None:
    """The body and the arguments travel apart, so on a worker it would reach a copy of its own."""
    code = call.definition.code
    updated = [c for a in call.arguments if a.role.updates for c in a.all_contents() if c.tensors]
    for name, value in introspect.captured(code.cuda or code.cpu) if updated else ():
        if reachable.leads_to(value, lambda part: any(c.holds(part) for c in updated)):
            raise UsageError(
                f"{code.name}() updates parameters that it also reaches through the"
                f" {type(value).__name__} `{name}`, which is no argument and so would not go to a"
                f" worker with them; pass `{name}` as an argument, and name it in updates="
            )


def _provide(graph: Graph, value: Value, future: concurrent.futures.Future[Any]) -> None:
    try:
        parcel, error = Parcel(pack((future.result(), []), "a future's result")), None
    except BaseException as raised:
        parcel, error = None, raised
    graph.post(graph.provide, value, parcel, error)


def _settings() -> list[tuple[str | None, bytes]]:
    found = []
    for module, variable, value in variables.current():
        try:
            found.append((module, pack((variable, value), f"the value of {variable.name!r}")))
        except UsageError:
            if module is None:  # A task uses it. Others are mostly a library's own business.
                raise
    return found


def _home(call: Call, inputs: _Inputs) -> Any:
    """Results come back where the first tensor argument lives."""
    parts = [contents for argument in call.arguments for contents in argument.all_contents()]
    if not any(contents.tensors for contents in parts):
        return next((value.home for value in inputs.values if value.home is not None), None)
    if not any(contents.native for contents in parts):
        return None
    return originals.home_of(Contents([argument.unwrapped() for argument in call.arguments]))
