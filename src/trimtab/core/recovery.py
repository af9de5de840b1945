"""What a task does when GPU memory falls short.

A task that can be cut tries a much smaller piece, and then a single row. One that cannot tries
once more with the card to itself. After that its *floor*, the least memory that it is known to
need, exceeds the card's. Then it goes to a bigger card, waits for other processes, is paged, uses
the CPU, or is refused.
"""

from bisect import insort

from trimtab.core import sizing
from trimtab.core.memory import Gpu
from trimtab.core.model import CARD_LOST, HOST, ON_HOST, Progress, Run, Task

#: After a failure, waiting lasts until there is this much more room, which bounds the attempts.
_GROWTH = 1.25
#: A failure is put down to others if the room has fallen below this share of what was planned for.
_SHRUNK = 0.8
#: After a kernel has refused a run's rows, the next has this many times fewer.
_FEWER_ROWS = 4


def return_rows(run: Run) -> None:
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
    if run.device == HOST:
        progress.has_cpu_piece = False


def learn(run: Run, gpu: Gpu, wanted: int, error: BaseException, *, oversize: bool) -> None:
    """Take in a failure, where the body is known to need `wanted` bytes.

    `oversize`: one of its operators needs more than the card has, so paging cannot help.
    """
    task = run.task
    progress = task.track()
    if task.work.family is not None:
        task.work.family.ran_out = True
    if is_outdated(run):
        return
    progress.setbacks += 1
    progress.first_error = progress.first_error or error
    if run.plan.paged and run.rows > 1:
        progress.paged_rows = run.rows // 2
        return
    if run.rows == 1 and (oversize or (run.plan.guarded and run.plan.sole)):
        progress.paged_floor = int(gpu.paged_room * _GROWTH) + 1
        if oversize and task.work.family is not None:
            floors = task.work.family.paged_floors(gpu.kind)
            floors.add(*sizing.floor_point(task), gpu.paged_room + 1)
    room = min(run.plan.room, gpu.room(task))
    if task.work.rows > 1 and room < run.plan.room * _SHRUNK:
        # Another process took the memory, so the failure does not call for smaller pieces.
        one_row = sizing.arguments(task, gpu, 1) + 2 * (sizing.working(task, gpu, 1) or 0)
        progress.floor = max(progress.floor, min(one_row, run.plan.room))
        return
    progress.failed_wanted = wanted
    if run.rows == 1:
        shown = sizing.arguments(task, gpu, 1) + wanted
        progress.floor = max(progress.floor, shown)
        if run.plan.sole:
            more = min(int(room * _GROWTH), gpu.ceiling)
            progress.floor = max(progress.floor, room + 1, more)
        # Later calls need not fail too, unless this one was far from filling the card.
        if task.work.family is not None and progress.floor > room and 2 * shown > room:
            task.work.family.floors(gpu.kind).add(*sizing.floor_point(task), max(shown, room + 1))
    progress.sole = progress.probing or run.rows == 1
    progress.failures.append(run.rows)
    progress.successes = 0
    progress.failed_room = room


def limit_rows(run: Run) -> None:
    progress = run.task.track()
    if not is_outdated(run):
        progress.setbacks += 1
        progress.gpu_rows = max(1, run.rows // _FEWER_ROWS)


def note_row_limit(run: Run) -> None:
    """A piece has finished. If fewer rows were the cure, later calls start with as few."""
    limit, family = run.task.track().gpu_rows, run.task.work.family
    if run.device and limit and run.rows <= limit and family is not None:
        family.most_rows = limit


def note_overflow(run: Run, gpu: Gpu) -> None:
    """A run that was expected to fit has been paged. Later calls plan for that."""
    run.plan.paged = True
    if (family := run.task.work.family) is not None:
        family.ran_out = True
        family.floors(gpu.kind).add(*sizing.floor_point(run.task), run.plan.room + 1)


def note_paged_piece(run: Run, gpu: Gpu) -> None:
    """If bigger pieces had failed, later calls start at this size."""
    work = run.task.work
    if work.family is not None and run.rows == run.task.track().paged_rows:
        work.family.paged_fill = run.rows * work.row_bytes / max(1, gpu.paged_room)


def is_outdated(run: Run) -> bool:
    """Whether `run` was planned before its task's last failure, and would only repeat it."""
    progress = run.task.progress
    return progress is not None and (progress.needs_whole or run.plan.setbacks != progress.setbacks)


def note_card_loss(run: Run, error: BaseException) -> None:
    """`run` was executing when its card broke, and may be what broke it."""
    task = run.task
    progress = task.track()
    progress.losses |= 1 << run.device
    again = progress.losses.bit_count() > 1
    progress.first_error = progress.first_error or error
    # The CPU is where a bad index gives a clean error. A long stream gets one more chance on a GPU.
    if task.work.devices & ON_HOST and (run.whole or again):
        task.work.devices, task.why = ON_HOST, CARD_LOST
    elif again:
        task.cause = task.cause or error


def start_again_whole(task: Task) -> None:
    old = task.track()
    task.work.rows = 1
    task.progress = Progress([(0, 1)], first_error=old.first_error)
