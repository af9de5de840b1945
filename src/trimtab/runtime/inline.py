"""Runs a blocking call on the caller's own thread, when it repeats one that the core has placed.

A training loop makes the same call again and again, on data that is already where it runs. Asking
the core and passing between threads would cost more than a small kernel does. So a call that went
well leaves a *ticket*, with which like calls run at once in the same place, for half a second. Then
one goes through the core again, which keeps its measurements and its view of the card fresh.

The core does not hear of an inline run, unless something else happens meanwhile or the run fails.
Then the engine has the core *adopt* it, and it goes on as any other.
"""

import _signal  # type: ignore[import-not-found]
import dataclasses
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab.calls import checks, describe, splittable, stateful
from trimtab.calls.call import Argument, Call, Layout
from trimtab.calls.handles import Handle
from trimtab.core.model import HOST, ON_HOST, TRIAL, Plan, Run, Use, Work
from trimtab.core.scheduler import Scheduler
from trimtab.devices.threads import LIMITS
from trimtab.runtime.fleet import Fleet
from trimtab.values.contents import NOTHING
from trimtab.values.join import Joiner

_LIFE_S = 0.5
#: With a choice of CPU and GPU, the core has tried both by the time it has chosen one this often.
_SETTLED = 4
_MOST_TICKETS = 256
_SIGINT = int(signal.SIGINT)


@dataclass(slots=True)
class Ticket:
    work: Work
    uses: tuple[Use, ...]
    layout: Layout
    device: int
    threads: int
    plan: Plan
    #: Like calls in a row that the core has put on this device.
    streak: int
    issued: float = field(default_factory=time.monotonic)
    expires: float = 0.0
    #: Where the data was, and the card's books, when the call had ended.
    state: object = None
    #: The memory in which the last run saved its way back.
    saved: list[Any] = field(default_factory=list)


def likeness(call: Call, arguments: Sequence[Argument]) -> object:
    """All that a call's description depends on; None if it cannot run inline."""
    definition = call.definition
    found: list[Any] = [definition, definition.code.cuda, call.keywords, call.modes]
    has_handle = False
    for argument in arguments:
        plain = argument.contents
        if plain is NOTHING:
            found.append(type(argument.value))
            continue
        if argument.value.__class__ is not Handle:
            if argument.role.updates or plain.futures or plain.modules or plain.optimizers:
                return None
            found += (plain.dtypes, plain.shapes, plain.size, plain.immovable, plain.unconvertible)
            found += (plain.loose_device, *plain.native, plain.uncopyable)
        for handle in plain.handles:
            store = handle._store
            if type(handle) is not Handle or not store.has_tensors:
                return None
            if store.has_overlapped and store.overlaps:
                return None
            whole, own = store.whole, store.contents(handle._object)
            found += (store.datum, own.dtypes, own.shapes, whole.tensor_bytes, whole.immovable)
            if not argument.role.updates:
                found.append(stateful.why_in_place(whole, may_move=True))
            has_handle = True
    return tuple(found) if has_handle else None


class Tickets:
    def __init__(self, core: Scheduler, fleet: Fleet) -> None:
        self._core, self._fleet = core, fleet
        self._tickets: dict[object, Ticket] = {}
        #: Until when the last one that was used is valid.
        self.busy_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._tickets)

    def clear(self) -> None:
        """They keep objects alive, so this goes with giving any back."""
        self._tickets = {}

    def clear_expired(self) -> None:
        old = time.monotonic() - _LIFE_S
        self._tickets = {key: each for key, each in self._tickets.items() if each.issued > old}

    def issue(self, call: Call, run: Run) -> None:
        """In the engine's step, once the core has heard that `run` has finished."""
        task, layout, plan = run.task, call.layout, run.plan
        old = self._tickets.pop(call.likeness, None)
        is_private = any(store.private for store in layout.stores) or layout.accumulates
        if task.cause or task.progress or is_private or layout.aliased or layout.as_it_is:
            return
        if len(self._tickets) >= _MOST_TICKETS:
            self.clear()
        uses = (*plan.resident, *plan.from_host) if run.device else describe.host_uses(layout)
        streak = old.streak + 1 if old is not None and old.device == run.device else 1
        only = tuple(use.datum for use in plan.resident if use.datum.valid == 1 << run.device)
        plan = dataclasses.replace(plan, only_copies=only, measure=False, inline=True)
        ticket = Ticket(task.work, uses, layout, run.device, run.threads, plan, streak)
        self._tickets[call.likeness] = ticket
        if self._may_repeat(ticket, run):
            ticket.expires, ticket.state = ticket.issued + _LIFE_S, self._state(ticket)

    def find(self, call: Call, arguments: Sequence[Argument]) -> Ticket | None:
        """On the program's thread. Ask `holds` too, with the engine's lock."""
        ticket = self._tickets.get(call.likeness)
        if ticket is None or time.monotonic() > ticket.expires:
            return None
        work, layout, options = ticket.work, ticket.layout, call.definition.options
        if ticket.device and self._fleet.leases[ticket.device].is_stale():
            return None
        if work.numbers and work.family and work.family.is_novel(describe.numbers(arguments)):
            return None
        if options.updates and checks.is_aliased(arguments, layout.stores):
            return None
        if options.split:
            if splittable.count_rows(call, arguments) != layout.rows:
                return None
            if work.rows > 1 and splittable.why_not(call, arguments, aliased=False):
                return None
        return ticket

    def holds(self, ticket: Ticket) -> bool:
        self.busy_until = ticket.expires
        return self._state(ticket) == ticket.state

    def _may_repeat(self, ticket: Ticket, run: Run) -> bool:
        work, layout, plan = ticket.work, ticket.layout, run.plan
        if work.devices & ON_HOST and work.devices != ON_HOST and ticket.streak < _SETTLED:
            return False
        if run.why is TRIAL:
            return False
        if run.device == HOST:
            # The program's thread has no limit on its threads, so the runtime must have none.
            return layout.handoff is None and LIMITS.is_unlimited(run.threads)
        if plan.from_host or plan.measure or plan.alone or self._core.gpus[run.device].shared:
            return False
        if layout.handoff is not None and layout.destination != run.device:
            return False
        return not (plan.risky and any(layout.stores.values()))

    def _state(self, ticket: Ticket) -> object:
        data = [(use.datum.valid, use.datum.cause is None) for use in ticket.uses]
        if ticket.device == HOST:
            return data
        gpu = self._core.gpus[ticket.device]
        return data, gpu.stored, gpu.capacity, gpu.leased, gpu.lost is None


def prepare_for_core(call: Call, run: Run) -> None:
    """The core changes what it is given, which this call has been sharing with its ticket."""
    run.task.work, run.plan = dataclasses.replace(run.task.work), dataclasses.replace(run.plan)
    call.layout = dataclasses.replace(call.layout)
    if (parts := call.layout.parts) is not None:
        options = call.definition.options
        call.layout.parts = Joiner(options.combine, next(iter(options.split.values())), parts.rows)


class Uninterrupted:
    """Puts a first Ctrl-C off until the block ends, so that no update is left half applied.

    `signal`'s own functions convert their results to enums, which takes longer than the rest.
    """

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._handler: Any = None
        self._pending: tuple[Any, ...] | None = None
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(_signal.getsignal(_SIGINT)):
            self._handler = _signal.signal(_SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            replaced = _signal.signal(_SIGINT, self._handler)
            if replaced != self._note:  # The body has set one of its own.
                _signal.signal(_SIGINT, replaced)
            if self._pending is not None:
                self._handler(*self._pending)

    def _note(self, *signal_and_frame: Any) -> None:
        if self._pending is None:
            self._pending = signal_and_frame
        else:
            self._pending = None
            self._handler(*signal_and_frame)
