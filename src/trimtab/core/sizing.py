"""How much of a task a GPU can hold, and what to reserve for it."""

from bisect import bisect_right

from trimtab.core.memory import Gpu
from trimtab.core.model import Plan, Task, Use

#: Pieces aim for this share of the free memory, since one that fails is wasted.
_FILL = 0.85
#: With nothing known of the body, a first piece's rows take at most this share of it.
_PROBE_FILL = 1 / 8
#: A piece after a failure is this many times smaller. It is measured, so the next can grow.
_SHRINK = 8
#: A prediction this close to the room makes running out of memory plausible.
_TIGHT = 0.8


def minimum(task: Task, gpu: Gpu) -> int:
    """What the smallest run needs for certain. A prediction never rules a GPU out."""
    floor = task.progress.floor if task.progress else 0
    work = task.work
    return max(floor, arguments(task, gpu, 1) + work.declared_bytes // work.rows)


def arguments(task: Task, gpu: Gpu, rows: int) -> int:
    """Bytes of replicas and uploads for a run of `rows` rows."""
    resident, _ = _divide(task, rows)
    return sum(use.datum.size_on(gpu.device) for use in resident) + _upload(task, gpu, rows)


def working(task: Task, gpu: Gpu, rows: int) -> int | None:
    """The body's own memory: measured, else declared, else unknown."""
    work = task.work
    declared = work.declared_bytes * rows // work.rows
    measured = work.family.peaks(gpu.kind).peak(*work.point(rows)) if work.family else None
    if measured is None:
        return declared or None
    return max(measured, declared)


def next_rows(task: Task, gpu: Gpu) -> int:
    """How many rows the next run on `gpu` takes."""
    work, progress = task.work, task.progress
    if work.rows == 1:
        return 1
    room = gpu.room(task.uses)
    most = work.rows
    if progress is not None:
        start, stop = progress.todo[0]
        most = stop - start
        if progress.failures:
            failed = progress.failures[-1]
            if progress.probing:
                most = min(most, 1 if progress.sole else failed // _SHRINK)
            else:
                most = min(most, int(failed / 2 * max(1, room / max(1, progress.failed_room))))
    if most == work.rows and arguments(task, gpu, most) + (working(task, gpu, most) or 0) <= room:
        return most
    most = min(most, work.rows - 1)
    free = room - arguments(task, gpu, 1) + work.row_bytes

    def share(rows: int) -> float:
        body = working(task, gpu, rows)
        if body is None:
            return rows * work.row_bytes / _PROBE_FILL
        # The next piece's rows arrive while this one computes.
        return (2 * rows * work.row_bytes + body) / _FILL

    return max(1, bisect_right(range(1, most + 1), float(free), key=share))


def plan(task: Task, gpu: Gpu, rows: int) -> Plan:
    work = task.work
    resident, borrowed = _divide(task, rows)
    taken = arguments(task, gpu, rows)
    body = working(task, gpu, rows)
    shape, size = work.point(rows)
    peaks = work.family.peaks(gpu.kind) if work.family else None
    sole = task.progress is not None and task.progress.sole
    alone = sole or peaks is None or not peaks.covers(size)
    return Plan(
        resident=resident,
        borrowed=borrowed,
        upload_bytes=_upload(task, gpu, rows),
        # Results about as big as the arguments are the likeliest unknown.
        working_bytes=min(taken, size) if body is None else body,
        measure=alone or peaks is None or peaks.count(shape) < 2,
        alone=alone,
        sole=sole,
        risky=alone or taken + (body or 0) > _TIGHT * gpu.capacity,
    )


def _divide(task: Task, rows: int) -> tuple[tuple[Use, ...], tuple[Use, ...]]:
    whole = rows == task.work.rows
    resident = tuple(use for use in task.uses if use.moves and (whole or not use.cut))
    return resident, tuple(use for use in task.uses if use not in resident)


def _upload(task: Task, gpu: Gpu, rows: int) -> int:
    work = task.work
    if rows == work.rows:
        return work.plain_bytes - work.plain_native.get(gpu.device, 0)
    return work.piece_bytes + rows * work.row_bytes
