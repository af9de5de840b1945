"""What paging would cost a call that no GPU has room for, and whether that beats the CPU.

A paged run has its card to itself, and its tensors pass between the card and the host as its
operators need them. Only one operator's operands must fit at a time.
"""

import math
from dataclasses import replace

from trimtab.core import offers, sizing
from trimtab.core.cores import Cores
from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Task
from trimtab.core.offers import Offer
from trimtab.core.task_groups import CPU_SLOWDOWN

#: A piece's own rows take at most this share of the card, since its operators need them and more.
_ROWS_FILL = 1 / 4
#: Until paging has been timed, it is taken to lose this long to starting the pager.
_START_S = 1.0


def choose(
    task: Task, allowed: list[Gpu], cores: Cores, gpus: dict[int, Gpu], now: float
) -> Offer | None:
    """The offer of a paged run, if that is the soonest way to do without more memory."""
    able = [gpu for gpu in allowed if sizing.pages_well(task, gpu)]
    paged = best_offer(task, able, gpus, now)
    if paged is None or not task.work.devices & ON_HOST:
        return paged
    cpu = offers.from_cpu(task, cores, task.work.rows, cores.spare, gpus)
    return paged if _beats_cpu(task, gpus[paged.device], paged, cpu) else None


def best_offer(task: Task, able: list[Gpu], gpus: dict[int, Gpu], now: float) -> Offer | None:
    made = [_offer(task, gpu, gpus, now) for gpu in able]
    # Until all are timed, the bus is the only measure that they share.
    is_timed = all(offer.body is not None for offer in made)

    def per_row(offer: Offer) -> float:
        body = offer.body if is_timed else _streaming(task, gpus[offer.device], offer.rows)
        return (offer.wait + offer.copies + (body or 0.0)) / offer.rows

    return min(made, key=lambda offer: (not offer.free, per_row(offer)), default=None)


def whole_call(task: Task, offer: Offer) -> Offer:
    """One offer for all the runs like `offer` that the call takes."""
    runs = task.work.rows / offer.rows
    body = None if offer.body is None else offer.body * runs
    return replace(offer, rows=task.work.rows, copies=offer.copies * runs, body=body)


def loss(task: Task, offer: Offer, gpus: dict[int, Gpu], now: float) -> float:
    """Seconds that paging is expected to lose to the same card with room enough."""
    gpu, rows = gpus[offer.device], task.work.rows
    paged, roomy = whole_call(task, offer), offers.from_gpu(task, gpu, rows, gpus, now)
    if paged.body is not None and roomy.body is not None:
        return paged.body - roomy.body
    start = 0.0 if paged.body is not None or task.work.devices & ON_HOST else _START_S
    return start + _streaming(task, gpu, offer.rows) * rows / offer.rows


def _offer(task: Task, gpu: Gpu, gpus: dict[int, Gpu], now: float) -> Offer:
    return offers.from_gpu(task, gpu, _rows(task, gpu), gpus, now, paged=True)


def _rows(task: Task, gpu: Gpu) -> int:
    """The size of piece that copies least.

    Each piece fetches again the weights that do not fit, so rows go through them together, until
    their own memory would cost more to page than the weights do.
    """
    work, progress, room = task.work, task.progress, gpu.paged_room
    most = min((progress and progress.paged_rows) or work.rows, sizing.kernel_rows(task))
    start, stop = progress.todo[0] if progress else (0, work.rows)
    if work.row_bytes:
        fill = work.family.paged_fill if work.family else math.inf
        most = min(most, round(room * min(fill, _ROWS_FILL) / work.row_bytes))
    sizes = [max(1, most >> shift) for shift in range(most.bit_length() or 1)]
    return min(stop - start, min(sizes, key=lambda rows: _streaming(task, gpu, rows) / rows))


def _streaming(task: Task, gpu: Gpu, rows: int) -> float:
    """The least time that a run spends on the bus. What it makes must go out and come back."""
    given = sizing.arguments(task, gpu, rows)
    needed = max(given + (sizing.working(task, gpu, rows) or 0), sizing.minimum(task, gpu))
    excess = max(0, needed - gpu.paged_room)
    return excess * gpu.upload.per_byte + max(0, excess - given) * gpu.download.per_byte


def _beats_cpu(task: Task, gpu: Gpu, offer: Offer, cpu: Offer) -> bool:
    work, paged = task.work, whole_call(task, offer)
    streaming = _streaming(task, gpu, offer.rows) * work.rows / offer.rows
    if cpu.body is not None:
        return paged.finish + (streaming if paged.body is None else 0.0) <= cpu.finish
    # As everywhere, unmeasured work goes to a GPU. The CPU is not tried halfway through a call.
    if paged.body is None or cpu.exploring or (task.progress and task.progress.rows_done):
        return True
    first = cpu.curve.first_call(work.shape) if cpu.curve else None
    guess = CPU_SLOWDOWN * max(0.0, paged.body - streaming) if first is None else first
    return cpu.copies + guess > max(paged.finish, offers.exploring_budget(task))
