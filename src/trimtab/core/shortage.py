"""Chooses among waiting, paging and the CPU, for a call of which no GPU can hold even one row."""

import math
from typing import NamedTuple

from trimtab.core import offers, paging, sizing
from trimtab.core.cores import Cores
from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Task

#: Others seldom leave within a shorter wait than this.
BRIEF_S = 0.1


class Way(NamedTuple):
    #: The card that comes nearest, and whether it would do if other processes left.
    gpu: Gpu
    could_fit: bool
    #: How long that is worth waiting for.
    patience: float
    #: After that, a paged run. With none, the call uses the CPU if it may.
    paged: offers.Offer | None


def way_on(
    task: Task,
    allowed: list[Gpu],
    cores: Cores,
    gpus: dict[int, Gpu],
    now: float,
    working: int = 0,
) -> Way:
    """`working` is the body's memory, if the caller knows better than the core."""
    work = task.work

    def needed(gpu: Gpu) -> int:
        own = sizing.arguments(task, gpu, 1) + working // work.rows
        return max(own, sizing.minimum(task, gpu))

    could_fit = [g for g in allowed if needed(g) <= g.room(task) + g.ceiling - g.capacity]
    gpu = max(could_fit or allowed, key=lambda gpu: gpu.capacity)
    # Nobody knows when the others will leave. Waiting as long as the other way would lose is never
    # more than twice as bad as the right choice.
    if (paged := paging.choose(task, allowed, cores, gpus, now)) is not None:
        loss = paging.loss(task, paged, gpus, now)
        patience = loss if loss >= BRIEF_S else 0.0
    elif work.devices & ON_HOST:
        patience = _cpu_loss(task, gpu, cores, gpus, now)
    else:
        # Paging that is likely to fail is still better than a refusal.
        able = [each for each in allowed if sizing.may_page(task, each)]
        patience, paged = math.inf, paging.best_offer(task, able, gpus, now)
    if paged is not None and task.progress is not None and task.progress.is_paging:
        patience = 0.0  # It has waited once already, and each piece would wait anew.
    elif work.wait is not None:
        patience = work.wait
    return Way(gpu, bool(could_fit), patience, paged)


def _cpu_loss(task: Task, gpu: Gpu, cores: Cores, gpus: dict[int, Gpu], now: float) -> float:
    """Seconds that `gpu` is known to save over the CPU."""
    on_gpu = offers.from_gpu(task, gpu, task.work.rows, gpus, now)
    on_cpu = offers.from_cpu(task, cores, task.work.rows, cores.spare, gpus)
    if on_gpu.body is None or on_cpu.body is None:
        return 0.0
    return on_cpu.seconds - on_gpu.seconds
