"""Chooses a device for one call by earliest expected finish, as StarPU's dmda does.

An *offer* is what one device is expected to take for the call: its queue, copies and body.
"""

from dataclasses import dataclass

from trimtab.core import sizing
from trimtab.core.cores import Cores
from trimtab.core.costs import Curve
from trimtab.core.memory import SIDE_BY_SIDE, Gpu
from trimtab.core.model import HOST, ON_HOST, SOONEST, TRIAL, Datum, Task
from trimtab.core.task_groups import CPU_SLOWDOWN

#: Until the CPU has been timed, it may take this many times as long as a card's kernels.
_WORST_SLOWDOWN = 500
#: Timing the CPU may cost this many seconds, plus a share of the time spent on such work.
_EXPLORE_S = 1.0
_EXPLORE_SHARE = 0.05
#: The GPU has had this many timed runs before the CPU is tried for no other reason.
_SETTLED = 3
#: The CPU joins in a call that is in pieces only if the GPUs have this many seconds of it left.
_WORTH_HELP_S = 1.0
#: A split call is a long stream if it has more than this many pieces for each GPU.
_LONG_STREAM = 16


@dataclass(slots=True)
class Offer:
    device: int
    rows: int
    #: It can take the rows now.
    free: bool
    #: How many runs it has at once.
    width: int
    wait: float
    copies: float
    #: The body's time; None if it is unmeasured.
    body: float | None
    curve: Curve | None
    #: It is running something unmeasured.
    exploring: bool
    threads: int = 0
    paged: bool = False

    @property
    def seconds(self) -> float:
        return self.copies + (self.body or 0.0)

    @property
    def period(self) -> float:
        """The time from one such run to the next. A GPU's copies overlap its kernels."""
        return self.seconds if self.device == HOST else max(self.copies, self.body or 0.0)

    @property
    def finish(self) -> float:
        return self.wait + self.seconds

    @property
    def why(self) -> str:
        return TRIAL if self.body is None else SOONEST


def from_gpu(
    task: Task, gpu: Gpu, rows: int, gpus: dict[int, Gpu], now: float, *, paged: bool = False
) -> Offer:
    work = task.work
    curve = work.family.curve(gpu.paged_kind if paged else gpu.kind) if work.family else None
    copies = gpu.upload.seconds(sizing.upload(task, gpu, rows))
    for use in task.uses:
        datum = use.datum
        if not use.is_resident(whole=rows == work.rows):
            copies += _download_seconds(datum, gpus)
        elif datum not in gpu.replicas:
            upload = gpu.upload.seconds(datum.size_on(gpu.device)) / _sharers(datum)
            copies += upload * rows / work.rows
            holder = None if datum.valid & ON_HOST else gpus[datum.valid.bit_length() - 1]
            if holder is not None and not holder.forwards(use, gpu.device):
                copies += _download_seconds(datum, gpus)
    body = curve.seconds(*work.point(rows)) if curve else None
    shared = not paged and sizing.shares_card(task, gpu, body)
    starts_now = shared and gpu.has_shared_slot
    return Offer(
        gpu.device,
        rows,
        free=starts_now or gpu.has_free_slot,
        width=SIDE_BY_SIDE if shared else 1,
        wait=0.0 if starts_now else gpu.backlog(now, unmeasured=0.0),
        copies=copies,
        body=body,
        curve=curve,
        exploring=not starts_now
        and any(run.plan.seconds is None and not run.children for run in gpu.runs),
        paged=paged,
    )


def from_cpu(task: Task, cores: Cores, rows: int, threads: int, gpus: dict[int, Gpu]) -> Offer:
    work = task.work
    threads = min(work.cpus or max(1, threads), cores.total)
    curve, body = None, None
    if work.family:
        curve = work.family.curve(cores.kinds[threads])
        # A time with another number of threads is a far better guess than none.
        for count in (threads, 1, cores.total):
            body = work.family.curve(cores.kinds[count]).seconds(*work.point(rows))
            if body is not None:
                break
    free = cores.spare > 0
    return Offer(
        HOST,
        rows,
        free=free,
        width=max(1, cores.total // threads),
        wait=0.0 if free else (body or 0.0) * (1 + len(cores.ready)) / cores.total,
        copies=sum(_download_seconds(use.datum, gpus) for use in task.uses),
        body=body,
        curve=curve,
        exploring=any(run.task.work.family is work.family for run in cores.active),
        threads=threads,
    )


def cpu_piece(
    task: Task, cores: Cores, on_gpus: list[Offer], backlog: int, gpus: dict[int, Gpu]
) -> Offer | None:
    """A piece that the CPU would finish well before the GPUs got to the end, if there is one."""
    progress, timed = task.track(), [offer for offer in on_gpus if offer.body is not None]
    drain = drain_seconds(timed, backlog)
    if progress.has_cpu_piece or cores.spare <= 0 or drain < _WORTH_HELP_S:
        return None
    best = min(timed, key=lambda offer: offer.period / offer.rows)
    start, stop = progress.todo[0]
    rows = min(best.rows, stop - start, progress.cpu_rows or stop)
    while rows:
        # Each GPU's threads need a core to feed it.
        offer = from_cpu(task, cores, rows, cores.spare - len(on_gpus), gpus)
        guess = _WORST_SLOWDOWN * (best.body or 0.0) * rows / best.rows
        if offer.copies + (guess if offer.body is None else offer.body) <= drain / 2:
            return offer
        rows //= 2
    return None


def choose(task: Task, offers: list[Offer], backlog: int) -> Offer | None:
    """The offer to take now, if any. `backlog` counts the ready rows of work like this."""
    known = [offer for offer in offers if offer.body is not None]
    gpus = sum(offer.device != HOST for offer in offers)
    for offer in sorted(offers, key=lambda offer: (offer.device == HOST, offer.finish)):
        if offer.body is not None or not offer.free:
            continue
        # In a long stream, waiting for the first measurements would leave the pipeline empty.
        streaming = offer.rows < task.work.rows and backlog > _LONG_STREAM * gpus * offer.rows
        worth = _worth_trying_cpu if offer.device == HOST else _worth_trying_gpu
        drain = drain_seconds(known, backlog)
        if (streaming or not offer.exploring) and worth(task, offer, offers, drain, backlog):
            return offer
    rows = offers[0].rows  # Pieces may differ in size, so compare them at one.
    known.sort(key=lambda offer: offer.wait + offer.seconds * rows / offer.rows)
    for offer in known:
        # A slower device helps if it is done before the others would have got to the end.
        others = [other for other in known if other is not offer]
        if offer.free and (offer is known[0] or offer.finish <= drain_seconds(others, backlog)):
            return offer
    return None


def drain_seconds(offers: list[Offer], backlog: int) -> float:
    if not offers:
        return 0.0
    rate = sum(offer.width * offer.rows / max(offer.period, 1e-9) for offer in offers)
    first = min(offers, key=lambda offer: offer.finish)
    return first.finish + max(0, backlog - first.rows) / rate


def _worth_trying_gpu(
    task: Task, offer: Offer, offers: list[Offer], drain: float, backlog: int
) -> bool:
    first = offer.curve.first_call(task.work.point(offer.rows)[0]) if offer.curve else None
    # A slow first call may have been all compiling, so there is a second, though not at a
    # moment when it could hold up a batch that the CPU is about to finish.
    in_batch = any(o.device == HOST and o.body is not None and o.exploring for o in offers)
    return first is None or not in_batch or first <= drain


def _worth_trying_cpu(
    task: Task, offer: Offer, offers: list[Offer], drain: float, backlog: int
) -> bool:
    work = task.work
    timed = [other for other in offers if other.body is not None]
    worst = CPU_SLOWDOWN if work.is_host_code else _WORST_SLOWDOWN
    if not timed or work.family is None:
        return backlog > worst * (len(offers) - 1) * work.rows
    best = min(timed, key=lambda other: other.seconds)
    first = offer.curve.first_call(work.shape) if offer.curve else None
    # While a body only launches kernels, or runs Python, the card's pace does not show.
    in_kernels = 1 - work.family.host_share
    slowdown = CPU_SLOWDOWN + in_kernels * (worst - CPU_SLOWDOWN)
    guess = offer.copies + (slowdown * (best.body or 0.0) if first is None else first)
    settled = best.curve is not None and best.curve.count(work.shape) >= _SETTLED
    return guess <= drain or (settled and guess <= exploring_budget(task))


def exploring_budget(task: Task) -> float:
    """The seconds that may go on timing the CPU, for no other reason than to know."""
    family = task.work.family
    return _EXPLORE_S + _EXPLORE_SHARE * (family.spent if family else 0.0)


def _download_seconds(datum: Datum, gpus: dict[int, Gpu]) -> float:
    if datum.valid & ON_HOST:
        return 0.0
    return gpus[datum.valid.bit_length() - 1].download.seconds(datum.size) / _sharers(datum)


def _sharers(datum: Datum) -> int:
    """How many tasks share a copy's cost: the pending ones, and those since the last copy.

    Otherwise a model that takes longer to upload than one call saves would never move.
    """
    return max(1, datum.pending + datum.uses_since_move)
