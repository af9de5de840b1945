"""Which calls may run inline, where, and for how long. `inline.py` says why."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab.calls import checks, describe, splittable, stateful
from trimtab.calls.call import Argument, Call, Layout, stores_of
from trimtab.calls.handles import Handle
from trimtab.core.model import HOST, ON_HOST, TRIAL, Plan, Run, Use, Work
from trimtab.core.scheduler import Scheduler
from trimtab.devices.threads import LIMITS
from trimtab.runtime.fleet import Fleet
from trimtab.values import arrays, tree
from trimtab.values.contents import NOTHING
from trimtab.values.join import Joiner

_LIFE_S = 5.0
#: A longer call gains nothing, and Ctrl-C would have to wait for it.
_LONGEST_S = 0.25
#: How often an inline call looks whether other processes have come to want the card.
_GLANCE_S = 0.1
#: With a choice of CPU and GPU, the core has tried both by the time it has chosen one this often.
_SETTLED = 4
_MOST_TICKETS = 256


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
    expires: float = 0.0
    #: Where the data was, and the card's books, when the call had ended.
    state: object = None
    #: The memory in which the last run saved its way back.
    saved: list[Any] = field(default_factory=list)


def key(call: Call, arguments: Sequence[Argument]) -> object:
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
            found += (plain.loose_device, *plain.native, plain.uncopyable, plain.opaque)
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


def quick_key(call: Call) -> object:
    """The same, quickly, for a call that only reads handles, bare host tensors and scalars."""
    definition = call.definition
    if definition.options.updates or definition.options.split:
        return None
    found: list[Any] = [definition, definition.code.cuda, call.keywords, call.modes]
    for value in call.values:
        cls = type(value)
        if cls is Handle:
            store = value._store
            if store.has_overlapped or store.datum.pending:
                return None
            store.tracked.refresh()
            found += (store.datum, id(value._object), store.tracked.version)
        elif cls in tree.SCALAR_TYPES:
            found.append(cls)
        elif tree.kind_of(value) is tree.TENSOR and (alike := arrays.of(value).signature(value)):
            found.append(alike)
        else:
            return None
    return tuple(found)


class Tickets:
    def __init__(self, core: Scheduler, fleet: Fleet) -> None:
        self._core, self._fleet = core, fleet
        self._tickets: dict[object, Ticket] = {}
        #: Those for calls that a `Repeat` can run, by their quick keys.
        self._quick: dict[object, Ticket] = {}
        self._glanced = 0.0
        #: Until when the last one that was used is valid.
        self.busy_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._tickets)

    def clear(self) -> None:
        """They keep objects alive, so this goes with giving any back."""
        self._tickets, self._quick = {}, {}

    def issue(self, call: Call, run: Run, seconds: float) -> None:
        """In the engine's step, once the core has heard that `run` has finished."""
        task, layout, plan = run.task, call.layout, run.plan
        old = self._tickets.pop(call.ticket_key, None)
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
        self._tickets[call.ticket_key] = ticket
        if seconds < _LONGEST_S and self._may_repeat(ticket, run):
            ticket.expires, ticket.state = time.monotonic() + _LIFE_S, self._state(ticket)

    def find(self, call: Call, arguments: Sequence[Argument]) -> Ticket | None:
        """On the program's thread. Ask `holds` too, with the engine's lock."""
        for store in stores_of(arguments):
            if store.owner is not call.future._owner or store.datum.pending:
                return None
            store.tracked.refresh()
        call.ticket_key = key(call, arguments)
        ticket = self._tickets.get(call.ticket_key)
        if ticket is None or not self._is_current(ticket, call):
            return None
        work, layout, options = ticket.work, ticket.layout, call.definition.options
        if options.updates and checks.is_aliased(arguments, layout.stores):
            return None
        if options.split:
            if splittable.count_rows(call, arguments) != layout.rows:
                return None
            if work.rows > 1 and splittable.why_not(call, arguments, aliased=False):
                return None
        return ticket

    def find_quick(self, key: object, call: Call) -> Ticket | None:
        ticket = self._quick.get(key)
        return ticket if ticket is not None and self._is_current(ticket, call) else None

    def add_quick(self, key: object, ticket: Ticket) -> None:
        if len(self._quick) >= _MOST_TICKETS:
            self._quick = {}
        self._quick[key] = ticket

    def holds(self, ticket: Ticket) -> bool:
        self.busy_until = ticket.expires
        return self._state(ticket) == ticket.state

    def _is_current(self, ticket: Ticket, call: Call) -> bool:
        now, work = time.monotonic(), ticket.work
        if now > ticket.expires:
            return False
        if ticket.device and now > self._glanced + _GLANCE_S:
            if self._fleet.leases[ticket.device].is_stale():
                return False
            self._glanced = now
        return not (work.numbers and work.family and work.family.is_novel(describe.numbers(call)))

    def _may_repeat(self, ticket: Ticket, run: Run) -> bool:
        work, layout, plan = ticket.work, ticket.layout, run.plan
        if work.devices & ON_HOST and work.devices != ON_HOST and ticket.streak < _SETTLED:
            return False
        if run.why is TRIAL:
            return False
        if run.device == HOST:
            # The program's thread has no limit on its threads, so the runtime must have none.
            return layout.handoff is None and LIMITS.is_unlimited(run.threads)
        if plan.from_host or plan.measure or plan.alone or plan.paged:
            return False
        if self._core.gpus[run.device].shared:
            return False
        if layout.handoff is not None and layout.destination != run.device:
            return False
        return not (plan.risky and any(layout.stores.values()))

    def _state(self, ticket: Ticket) -> object:
        data = [(u.datum.valid, u.datum.forwarded, u.datum.cause is None) for u in ticket.uses]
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
