"""What the core expects of a task that has not been submitted."""

from dataclasses import dataclass, replace

from trimtab.core import offers, sizing
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, ON_HOST, Task
from trimtab.core.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class Measured:
    """A task's working memory, as measurements predict it."""

    nbytes: int
    #: Calls of this size have been measured.
    same_size: bool
    #: No trace on fake tensors is needed: this very call, or two sizes, have been measured.
    firm: bool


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


def place(
    core: Scheduler, task: Task, working: int, now: float
) -> tuple[bool, offers.Offer | None]:
    """Whether a GPU has room for the whole call now, and the likeliest offer for it."""
    work = task.work
    allowed = [g for g in core.gpus.values() if work.devices >> g.device & 1 and not g.lost]
    whole = [g for g in allowed if sizing.arguments(task, g, work.rows) + working <= g.capacity]
    in_pieces = [g for g in allowed if work.rows > 1 and sizing.minimum(task, g) <= g.capacity]
    if in_pieces and not whole:
        return False, _in_pieces(core, task, in_pieces, now)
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
    return bool(whole), best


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
