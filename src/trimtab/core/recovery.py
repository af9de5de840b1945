"""What a task does when GPU memory falls short.

A task that can be cut tries a much smaller piece, and then a single row. One that cannot tries
once more with the card to itself. After that its floor is above what the card has, and it goes
to a bigger card, waits for other processes, uses the CPU, or is refused.
"""

import math
from bisect import insort

from trimtab.core import sizing
from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Run, Task

#: After a failure, waiting lasts until there is this much more room, which bounds the attempts.
_GROWTH = 1.25


def give_back(run: Run) -> None:
    """Put the rows of a run that did not happen back on its task's list."""
    progress = run.task.progress
    if progress is None:
        return
    insort(progress.todo, (run.start, run.start + run.rows))
    merged = progress.todo[:1]
    for start, stop in progress.todo[1:]:
        if start == merged[-1][1]:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    progress.todo = merged


def learn(run: Run, gpu: Gpu, wanted: int, error: BaseException) -> None:
    """Take in a failure, where the body is known to have asked for `wanted` bytes."""
    task = run.task
    progress = task.track()
    room = min(run.plan.room, gpu.room(task.uses))
    if run.rows == 1:
        progress.floor = max(progress.floor, sizing.arguments(task, gpu, 1) + wanted)
        if run.plan.sole:
            more = min(int(room * _GROWTH), gpu.ceiling)
            progress.floor = max(progress.floor, room + 1, more)
    progress.sole = progress.probing or run.rows == 1
    progress.probing = True
    progress.failures.append(run.rows)
    progress.failed_room = room
    progress.first_error = progress.first_error or error


def patience(task: Task, gain: float) -> float:
    """How long `task` waits for memory that others hold, if a GPU would save `gain` seconds."""
    if task.work.wait is not None:
        return task.work.wait
    # Nobody knows when the others will leave. Waiting as long as the CPU would lose is never
    # more than twice as bad as the right choice.
    return gain if task.work.devices & ON_HOST else math.inf
