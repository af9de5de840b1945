"""One call on a worker: parcels in, a blocking call of the hosted runtime, and parcels out."""

import contextvars
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distributed import Reschedule, get_worker
from distributed.core import Status

from trimtab.backends.registry import Modes
from trimtab.calls.definition import PLAIN, Definition
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.cluster import generators
from trimtab.cluster.classes import States
from trimtab.cluster.host import Host
from trimtab.cluster.parcels import Parcel, pack, pack_error, unpack, unpack_body
from trimtab.cluster.residents import Resident
from trimtab.errors import TrimtabError
from trimtab.lanes.draws import IS_REMOTE_PIECE, RepeatedDraws
from trimtab.runtime.estimate import estimate
from trimtab.values import tree
from trimtab.values.contents import Contents


class Link(NamedTuple):
    """Stands for one of a call's inputs, among its arguments."""

    kind: Literal["result", "handle", "shared"]
    slot: int
    #: Which of the objects in a handle's version.
    root: int = 0
    #: For a shared argument, the same in all the calls of one `map` or split call.
    user: int = 0


class Arguments(NamedTuple):
    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    #: The parts of the plain values that are updated.
    parts: list[Any]
    modes: Modes | None
    copies: generators.Copies


@dataclass(frozen=True)
class Order:
    cluster: str
    number: int
    name: str
    #: The definition or plain function, with the call's classes; if large, the input that has it.
    body: Parcel | int
    #: Other calls may use the same copy of the body.
    reusable: bool
    arguments: Parcel
    #: Context variables: the module that holds one, if any does, and it with its value.
    settings: list[tuple[str | None, bytes]]
    #: The inputs that it makes new versions of.
    updates: tuple[int, ...]
    #: It is a blocking call, whose failure leaves its handles usable.
    awaited: bool
    estimate: bool
    #: Its body is a task, and no plain function.
    is_task: bool
    #: It is one of the calls that the program's was cut into.
    is_piece: bool

    def __repr__(self) -> str:
        return f"<call {self.number} of {self.name}()>"


def run(order: Order, *inputs: Parcel) -> Parcel | list[Parcel]:
    """The result, followed by the new versions if there are any.

    A failure is returned and not raised, since the objects keep what was written until then.
    """
    attempt = _Attempt(order, inputs)
    failure = next((parcel.failure for parcel in inputs if parcel.failure), None)
    result = failure and Parcel(b"", failure)
    result = result or contextvars.copy_context().run(attempt.run, _host(order))
    outputs = attempt.outputs(result)
    return outputs if order.updates else outputs[0]


def _host(order: Order) -> Host:
    worker = get_worker()
    host = worker.plugins.get(order.cluster)
    if isinstance(host, Host):
        return host
    if worker.status is not Status.running:
        raise Reschedule
    raise TrimtabError(f"the worker {worker.address} hosts no runtime for this cluster")


class _Attempt:
    def __init__(self, order: Order, inputs: Sequence[Parcel]) -> None:
        self._order, self._inputs = order, inputs
        self._results: dict[int, Future[Any]] = {}
        #: Its own copy of each version that it updates: the handles, and their objects' parts.
        self._copies: dict[int, tuple[list[Handle[Any]], list[Any]]] = {}
        self._parts: list[Any] = []
        self._lent: Sequence[Any] = ()

    def run(self, host: Host) -> Parcel:
        order, result, failure = self._order, None, None
        host.tell("started", order.number)
        try:
            outcome = self._start(host)
            if (error := outcome.exception()) is None:
                result = outcome.result()
        except Reschedule:
            raise
        except Exception as raised:
            error = raised
        if error is not None:
            failure = pack_error(error)
            for parcel in self._inputs:
                parcel.resident = None  # The body may have written to it.
        if order.is_piece and isinstance(error, RepeatedDraws):
            return Parcel(
                b"", failure
            )  # The call starts again, so its rows must stay as they were.
        try:
            returned = result, self._parts, generators.states(self._lent)
            return Parcel(pack(returned, f"the result of {order.name}()"), failure)
        except TrimtabError as obstacle:
            return Parcel(b"", failure or pack_error(obstacle))

    def outputs(self, result: Parcel) -> list[Parcel]:
        versions = [self._inputs[slot].data for slot in self._order.updates]
        if self._copies:
            what = f"what {self._order.name}() updated"
            try:
                copies = (self._copies[slot] for slot in self._order.updates)
                versions = [pack(([h.get() for h in held], parts), what) for held, parts in copies]
            except Exception as error:  # Then none of its updates count.
                result = Parcel(b"", result.failure or pack_error(error))
        failure = None if self._order.awaited else result.failure
        return [result, *(Parcel(data, failure) for data in versions)]

    def _start(self, host: Host) -> Future[Any]:
        body, states = self._body(host)
        states.apply()
        given: Arguments = unpack(self._order.arguments.data, self._follow)
        self._parts = given.parts
        values = given.values
        if self._results:
            values = tree.substitute(
                values, lambda x, kind: x.result() if kind is tree.FUTURE else x
            )
        count = len(values) - len(given.keywords)
        args, kwargs = values[:count], dict(zip(given.keywords, values[count:], strict=True))
        for module, setting in self._order.settings:
            if module is None or module in sys.modules:
                variable, value = unpack(setting)
                variable.set(value)
        self._prepare_draws(host, body, given.copies)
        with _applied(given.modes):
            if not isinstance(body, Definition):
                return host.submit(PLAIN, body, args, kwargs)
            if self._order.estimate:
                return _done(estimate(host.submitter(body), body, args, kwargs))
            return host.submit(body, body.code.cpu, args, kwargs)

    def _prepare_draws(self, host: Host, body: Any, copies: generators.Copies) -> None:
        """Last, since unpickling may import a module that seeds."""
        number, self._lent = self._order.number, copies.lent
        IS_REMOTE_PIECE.set(self._order.is_piece)
        if host.globals is not None:
            host.globals.stir(number)
        generators.stir(copies.stirred, number)
        if copies.stirs_captured:
            task = (body, body.code.cpu) if isinstance(body, Definition) else (PLAIN, body)
            generators.stir(generators.captured_by(*task), number)

    def _body(self, host: Host) -> tuple[Any, States]:
        body = self._order.body
        if isinstance(body, int):
            with (parcel := self._inputs[body]).lock:
                found = parcel.resident = parcel.resident or unpack_body(parcel.data)
            return found
        if self._order.reusable:
            return host.body(bytes(body.data))
        return unpack_body(body.data, self._follow)

    def _follow(self, link: Link) -> Any:
        slot, parcel = link.slot, self._inputs[link.slot]
        if link.kind == "result":
            self._results[slot] = _done(unpack(parcel.data)[0])
            return self._results[slot]
        if link.kind == "shared":
            with parcel.lock:
                found = parcel.resident
                if found is None or not found.serves(link.user):
                    value = unpack(parcel.data)
                    generators.stir(generators.held_by([Contents(value)]), self._order.number)
                    found = parcel.resident = Resident(value, link.user)
            return found.argument
        if slot not in self._order.updates:
            with parcel.lock:
                found = parcel.resident = parcel.resident or _handles(unpack(parcel.data)[0])
            return found[link.root]
        if slot not in self._copies:
            roots, parts = unpack(parcel.data)
            self._copies[slot] = _handles(roots), parts
        return self._copies[slot][0][link.root]


def _handles(roots: list[Any]) -> list[Handle[Any]]:
    return [REGISTRY.handle(root, None) for root in roots]


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@contextmanager
def _applied(modes: Modes | None) -> Iterator[None]:
    if modes is None:
        yield
        return
    import torch

    # `applied` leaves the GPU's setting alone until CUDA has started.
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    try:
        if modes.autocast is not None:
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", modes.autocast[1])
        with modes.applied():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
