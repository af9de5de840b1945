"""How much of a task a GPU can hold, and what to reserve for it."""

from bisect import bisect_right

from trimtab.core.costs import Curve
from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Plan, Progress, Task, Use

#: Pieces aim for this share of the free memory, since one that fails is wasted.
_FILL = 0.85
#: With nothing known of the body, a first piece's rows take at most this share of it.
_PROBE_FILL = 1 / 8
#: A piece after a failure is this many times smaller. It is measured, so the next can grow.
_SHRINK = 8
#: A prediction this close to the room makes running out of memory plausible.
_TIGHT = 0.8
#: Fake tensors do not show the scratch memory inside operators.
_TRACE_MARGIN = 1.25
#: Pieces whose rows are on the card at once: one computes while others arrive and leave.
_PIPELINE = 4
#: A stream gives each GPU this many pieces, so that filling and draining the pipeline cost
#: little, unless that would make them smaller than is worth a copy.
_PIECES_PER_GPU = 32
_LEAST_PIECE_BYTES = 256 << 10
#: A stencil's piece is to be this many halos long, even if no other then fits beside it.
_HALOS = 8
#: A piece is at most this many times the biggest that has been measured.
_MAX_EXTRAPOLATION = 16
#: An update whose peak is unknown might not fit if its arguments take this share of the card. A
#: smaller one nearly always does, and is spared the cost of starting the pager.
_SIZEABLE = 1 / 16
#: Shorter bodies take turns. They only launch kernels, and so overlap as it is.
_WORTH_SHARING_S = 0.05


def minimum(task: Task, gpu: Gpu) -> int:
    """What the smallest run needs for certain. A prediction never rules an empty GPU out."""
    floor = task.progress.floor if task.progress else 0
    work = task.work
    own = arguments(task, gpu, 1) + work.declared_bytes // work.rows
    if gpu.shared and work.family is not None:
        # Others' reservations will end, so wait rather than try what measurements say will fail.
        peak = work.family.peaks(gpu.kind).peak(*peak_point(task, 1)) or 0
        if (measured := arguments(task, gpu, 1) + peak) <= gpu.ceiling:
            own = max(own, measured)
    return max(floor, own, _earlier_floor(task, gpu))


def floor_point(task: Task) -> tuple[str, int]:
    shape, size = task.work.point(1)
    return f"{shape} with {[n for n in task.work.numbers.values() if isinstance(n, int)]}", size


def _earlier_floor(task: Task, gpu: Gpu) -> int:
    """What the failures of earlier calls like this one have shown."""
    work = task.work
    floor = _floor_on(work.family.floors(gpu.kind), task) if work.family else 0
    # Work that has no other way is always tried.
    if floor <= gpu.ceiling or work.devices & ON_HOST or pages_well(task, gpu):
        return floor
    return gpu.ceiling


def _floor_on(floors: Curve, task: Task) -> int:
    point = floors.points.get(floor_point(task)[0]) if floors.points else None
    if point is None or not point.samples:
        return 0
    # If some such call did fit, the need depends on the data, and the next may well fit too.
    return int(min(point.samples[-1], point.first or point.samples[-1]))


def may_page(task: Task, gpu: Gpu) -> bool:
    """False if a paged run is sure to meet an operator that is too big for the card."""
    work, floor = task.work, task.progress.paged_floor if task.progress else 0
    least = max(floor, work.largest_bytes, work.row_bytes * (work.rows > 1), 1)
    return work.pages and least <= gpu.paged_room


def pages_well(task: Task, gpu: Gpu) -> bool:
    """Whether that is unlikely too. The biggest tensor may well meet another like it."""
    work = task.work
    if not may_page(task, gpu):
        return False
    earlier = _floor_on(work.family.paged_floors(gpu.kind), task) if work.family else 0
    return max(earlier, 2 * work.largest_bytes) <= gpu.paged_room


def arguments(task: Task, gpu: Gpu, rows: int) -> int:
    """Bytes of replicas and uploads for a run of `rows` rows."""
    resident, _ = _divide(task, rows)
    return sum(use.datum.size_on(gpu.device) for use in resident) + upload(task, gpu, rows)


def working(task: Task, gpu: Gpu, rows: int) -> int | None:
    """The body's own memory: measured, else traced, else declared, else unknown."""
    work = task.work
    declared = work.declared_bytes * rows // work.rows
    if work.family is not None:
        point = peak_point(task, rows)
        if (measured := work.family.peaks(gpu.kind).peak(*point)) is not None:
            return max(measured, declared)
        if (traced := work.family.traced.peak(*point)) is not None:
            return max(int(traced * _TRACE_MARGIN), declared)
    return declared or None


def peak_point(task: Task, rows: int) -> tuple[str, int]:
    """Where a run lies on the curve of peak memory.

    The key includes the bytes held, since a training step whose gradients and optimiser state
    already exist allocates less than the first step did.
    """
    shape, size = task.work.point(rows)
    held = task.work.plain_bytes + sum(use.datum.size for use in task.uses)
    return f"{shape} of {held} bytes", size


def fits_whole(task: Task, gpu: Gpu) -> bool:
    rows = task.work.rows
    return arguments(task, gpu, rows) + (working(task, gpu, rows) or 0) <= gpu.room(task)


def shares_card(task: Task, gpu: Gpu, seconds: float | None) -> bool:
    """Whether it is known to be small, and is worth running beside other such tasks."""
    work, family = task.work, task.work.family
    if not work.shares_card or task.progress or task.parent or family is None or family.ran_out:
        return False
    if not work.declared_bytes:
        is_measured = family.peaks(gpu.kind).covers(work.size) and not family.is_novel(work.numbers)
        if seconds is None or not is_measured:
            return False
    need = arguments(task, gpu, 1) + (working(task, gpu, 1) or 0)
    is_long = seconds is None or seconds >= _WORTH_SHARING_S
    return is_long and need <= gpu.budget // 2


def next_rows(task: Task, gpu: Gpu, gpus: int) -> int:
    """How many rows the next run on `gpu` takes, if the task has this many GPUs."""
    work, progress = task.work, task.progress
    if work.rows == 1:
        return 1
    room = gpu.room(task)
    most = min(work.rows if progress is None else _limit(progress, room), kernel_rows(task))
    most = min(most, work.most_rows or most)
    if most == work.rows and fits_whole(task, gpu):
        return most
    rows = _piece_rows(task, gpu, room)
    if work.rows * work.row_bytes > room:
        even = max(work.rows // (_PIECES_PER_GPU * gpus), _LEAST_PIECE_BYTES // work.row_bytes)
        rows = min(rows, even)
    if rows < _HALOS * work.halo:
        rows = max(rows, min(_HALOS * work.halo, _piece_rows(task, gpu, room, overlapping=False)))
    # Pieces of one size reuse each other's memory, with no new allocation from the driver.
    last = progress.sizes.get(gpu.device, 0) if progress else 0
    return max(1, min(last if rows / 2 < last < rows else rows, most, work.rows - 1))


def kernel_rows(task: Task) -> int:
    """The most rows that a GPU's kernels are known to take."""
    work, progress = task.work, task.progress
    return (progress and progress.gpu_rows) or (work.family and work.family.most_rows) or work.rows


def _limit(progress: Progress, room: int) -> int:
    """The most rows that the next run may have, after the failures so far."""
    start, stop = progress.todo[0]
    # A failure may have been transient, so its limit expires, with exponential back-off.
    if not progress.failures or progress.successes >= 4 << len(progress.failures):
        return stop - start
    failed = progress.failures[-1]
    if progress.probing:
        # The body got only as far as its first big allocation, and will want several like it.
        shrink = max(_SHRINK, _SHRINK * progress.failed_wanted // max(1, room))
        return min(stop - start, 1 if progress.sole else failed // shrink)
    return min(stop - start, int(failed / 2 * max(1, room / max(1, progress.failed_room))))


def _piece_rows(task: Task, gpu: Gpu, room: int, *, overlapping: bool = True) -> int:
    work = task.work
    free = room - arguments(task, gpu, 1) + work.row_bytes

    def share(rows: int) -> float:
        body, piece = working(task, gpu, rows), rows * work.row_bytes
        if body is None:
            return piece / _PROBE_FILL
        if not overlapping:
            return (piece + body) / _FILL
        results = min(body, piece)  # Those of two earlier pieces may still be on their way out.
        return (_PIPELINE * piece + body + 2 * results) / _FILL

    rows = bisect_right(range(1, work.rows), float(free), key=share)
    sizes = work.family.peaks(gpu.kind).sizes() if work.family else []
    if not sizes:
        return rows
    biggest = max(1, sizes[-1] * work.rows // max(1, work.size))
    if len(sizes) == biggest == 1 and 2 * work.row_bytes <= free:
        rows = max(rows, 2)  # One row alone does not show how much of its memory is fixed.
    return min(rows, biggest * _MAX_EXTRAPOLATION)


def plan(task: Task, gpu: Gpu, rows: int, *, paged: bool = False, shared: bool = False) -> Plan:
    work = task.work
    resident, from_host = _divide(task, rows)
    taken = arguments(task, gpu, rows)
    body = working(task, gpu, rows)
    shape, size = peak_point(task, rows)
    peaks = work.family.peaks(gpu.kind) if work.family else None
    sole = paged or (task.progress is not None and task.progress.sole)
    is_novel = work.family is not None and work.family.is_novel(work.numbers)
    is_measured = peaks is not None and peaks.covers(size)
    alone = not shared and (sole or is_novel or not is_measured)
    has_failed = work.family is not None and work.family.ran_out
    needed = taken + (body or 0)
    is_doubtful = has_failed or needed > _TIGHT * gpu.capacity
    is_at_stake = work.has_effects or taken > _SIZEABLE * gpu.capacity
    might_not_fit = is_doubtful or (alone and is_at_stake) or work.irreversible
    # A call that can be cut has a cheaper way on, and one that only reads is cheap to repeat.
    changes = work.updates or work.has_effects or work.irreversible
    wants_guard = work.rows == 1 and (might_not_fit if changes else needed > gpu.ceiling)
    can_guard = pages_well if work.devices & ON_HOST and not work.irreversible else may_page
    return Plan(
        resident=resident,
        from_host=from_host,
        upload_bytes=upload(task, gpu, rows),
        # Results about as big as the arguments are the likeliest unknown.
        working_bytes=min(taken, size) if body is None else body,
        measure=alone or peaks is None or peaks.count(shape) < 2,
        alone=alone,
        shared=shared,
        sole=sole,
        point=(shape, size),
        setbacks=task.progress.setbacks if task.progress else 0,
        risky=alone or is_doubtful,
        guarded=paged or (wants_guard and can_guard(task, gpu)),
        familiar=not is_novel and (is_measured or _has_been_paged(task, gpu, rows)),
        paged=paged,
    )


def _has_been_paged(task: Task, gpu: Gpu, rows: int) -> bool:
    family = task.work.family
    curve = family.curves.get(gpu.paged_kind) if family else None
    return curve is not None and task.work.point(rows)[0] in curve.points


def _divide(task: Task, rows: int) -> tuple[tuple[Use, ...], tuple[Use, ...]]:
    whole = rows == task.work.rows
    resident = tuple(use for use in task.uses if use.is_resident(whole=whole))
    return resident, tuple(use for use in task.uses if use not in resident)


def upload(task: Task, gpu: Gpu, rows: int) -> int:
    """Bytes that are copied in for one run alone."""
    work = task.work
    if rows == work.rows:
        return work.plain_bytes - work.plain_native.get(gpu.device, 0)
    return work.piece_bytes + rows * work.row_bytes
