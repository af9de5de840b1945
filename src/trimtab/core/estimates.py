"""What the core expects of a task that has not been submitted."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trimtab.core import offers, paging, shortage, sizing
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, ON_HOST, Task
from trimtab.core.scheduler import Scheduler

How = Literal["whole", "pieces", "paged", "cpu", "wait"]


@dataclass(frozen=True, slots=True)
class Measured:
    """A task's working memory, as measurements predict it."""

    nbytes: int
    #: Calls of this size have been measured.
    same_size: bool
    #: No trace on fake tensors is needed: this very call, or two sizes, have been measured.
    firm: bool


class Place(NamedTuple):
    #: A GPU has room for the whole call now.
    fits: bool
    #: The likeliest offer for it, if it does not wait.
    offer: offers.Offer | None
    how: How | None


def measured(core: Scheduler, task: Task) -> Measured | None:
    family = task.work.family
    shape, size = sizing.peak_point(task, task.work.rows)
    if family is None:
        return None
    found = []
    for gpu in core.gpus.values():
        curve = family.peaks(gpu.kind)
        if (nbytes := curve.peak(shape, size)) is not None:
            same_size = size in curve.sizes()
            firm = bool(curve.count(shape)) if same_size else len(curve.sizes()) > 1
            alike = not family.is_novel(task.work.numbers)
            found.append(Measured(nbytes, same_size and alike, firm and alike))
    return max(found, key=lambda each: (each.firm, each.nbytes), default=None)


def note_trace(task: Task, nbytes: int) -> None:
    if task.work.family is not None:
        task.work.family.traced.add(*sizing.peak_point(task, task.work.rows), nbytes)


def place(core: Scheduler, task: Task, working: int, now: float) -> Place:
    work = task.work
    allowed = [g for g in core.gpus.values() if work.devices >> g.device & 1 and not g.lost]
    able = [gpu for gpu in allowed if sizing.minimum(task, gpu) <= gpu.capacity]
    whole = [g for g in able if sizing.arguments(task, g, work.rows) + working <= g.capacity]
    in_pieces = able if work.rows > 1 else []
    if in_pieces and (work.most_rows or not whole):
        return Place(bool(whole), _in_pieces(core, task, in_pieces, now), "pieces")
    waits = False
    if allowed and not whole:
        way = shortage.way_on(task, allowed, core.cores, core.gpus, now, working)
        waits = way.could_fit and way.patience >= shortage.BRIEF_S
        if way.paged is not None and not (waits and way.patience == math.inf):
            return Place(False, paging.whole_call(task, way.paged), "wait" if waits else "paged")
    made = [offers.from_gpu(task, gpu, work.rows, core.gpus, now) for gpu in whole]
    if work.devices & ON_HOST:
        made.append(offers.from_cpu(task, core.cores, work.rows, core.cores.total, core.gpus))
    # As in placement, an unmeasured GPU comes first, and an unmeasured CPU last.
    rank = {True: 0, False: 2}
    best = min(
        made,
        key=lambda o: (rank[o.device != HOST] if o.body is None else 1, o.finish),
        default=None,
    )
    how: How | None = None if best is None else "cpu" if best.device == HOST else "whole"
    return Place(bool(whole), best, "wait" if waits else how)


def _in_pieces(core: Scheduler, task: Task, gpus: list[Gpu], now: float) -> offers.Offer:
    """One offer for all the pieces, on the card that would take most of them."""
    made = [
        offers.from_gpu(task, gpu, sizing.next_rows(task, gpu, len(gpus)), core.gpus, now)
        for gpu in gpus
    ]
    timed = [offer for offer in made if offer.body is not None]
    if not timed:
        return min(made, key=lambda offer: offer.finish)
    best = min(timed, key=lambda offer: offer.period / offer.rows)
    rows = task.work.rows
    return replace(best, rows=rows, wait=0.0, copies=0.0, body=offers.drain_seconds(timed, rows))
