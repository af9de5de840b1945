"""A trace laid out in lanes, for drawing. On one lane, no two spans overlap."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple

import numpy as np

from trimtab.backends.base import device_name
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.breakdown import _waits_for_memory
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace, select
from trimtab.trace.schema import Events

#: A mark has no length. A pause is time in which something could not go on.
Kind = Literal["run", "copy", "pause", "mark"]

_EVENTS: Final[dict[str, tuple[Kind, str]]] = {
    "queued": ("pause", "in the queue"),
    "paced": ("pause", "submission paused"),
    "context": ("pause", "starting CUDA"),
    "wait": ("pause", "waiting for memory"),
    "oom": ("mark", "out of memory"),
    "split": ("mark", "split to fit"),
    "page": ("mark", "paged to fit"),
    "cpu": ("mark", "fell back to the CPU"),
    "refused": ("mark", "did not fit"),
    "lost": ("mark", "card lost"),
    "failed": ("mark", "task failed"),
}
#: Every job passes through the queue. A stay shorter than this is not worth a lane.
_BRIEF_QUEUE_S = 0.05


class Spans(NamedTuple):
    """By their start. What does not apply to a lane is 0, which is also the empty text."""

    start: Array
    end: Array
    #: The task's number; for a copy or an eviction, the datum's.
    number: Array
    name: Array
    why: Array
    outcome: Array
    shape: Array
    #: The size of the data, or the memory that was needed; and the room that there was.
    nbytes: Array
    room_bytes: Array
    is_critical: Array
    #: Where a run was.
    device: Array
    #: For running out of memory: the allocation that failed, and what was free. 0 if unknown.
    asked_bytes: Array
    free_bytes: Array
    #: How many things the span stands for. Its other fields are those of one of them.
    many: Array


@dataclass
class Lane:
    label: str
    kind: Kind
    #: What each span is, unless it is a run.
    what: str
    device: int
    spans: Spans
    #: For runs, their rows in the trace's table.
    rows: Array


def lanes(analysis: Analysis) -> Iterator[Lane]:
    """Device by device: its workers, its copy engines, and what befell it."""
    is_critical = np.isin(analysis.kernels.task, analysis.critical_path[1])
    for device in (0, *analysis.trace.gpus):
        yield from _workers(analysis, device, is_critical)
        yield from _engines(analysis, device)
        yield from _events(analysis, device)
        yield from _evictions(analysis, device)


def critical_lanes(analysis: Analysis) -> Iterator[Lane]:
    """The critical path's tasks again, side by side. The longest run of each stands for it."""
    kernels = analysis.kernels
    rows = np.flatnonzero(np.isin(kernels.task, analysis.critical_path[1]))
    rows = rows[np.lexsort((-kernels.seconds[rows], ~kernels.is_ok[rows]))]
    rows = np.sort(rows[np.unique(kernels.task[rows], return_index=True)[1]])
    spans = _runs(analysis, rows, np.ones(len(kernels.task), bool))
    return _packed(Lane("critical path", "run", "", -1, spans, rows))


def last_runs(analysis: Analysis) -> Array:
    """For each task, the row of its run that started last; -1 if it has none."""
    found = np.full(analysis.graph.count + 1, -1)
    np.maximum.at(found, analysis.kernels.task, np.arange(len(analysis.kernels.task)))
    return found[:-1]


def _workers(analysis: Analysis, device: int, is_critical: Array) -> Iterator[Lane]:
    runs = analysis.trace.runs
    for worker, rows in _groups(np.flatnonzero(runs.device == device), runs.worker):
        label = device_name(device) if device else f"cpu worker {worker}"
        packed = _packed(Lane(label, "run", "", device, _runs(analysis, rows, is_critical), rows))
        if worker < 0 and not device:  # A simulation does not say which core.
            packed = (replace(lane, label=f"cpu worker {n}") for n, lane in enumerate(packed))
        yield from packed


def _runs(analysis: Analysis, rows: Array, is_critical: Array) -> Spans:
    runs, kernels = analysis.trace.runs, analysis.kernels
    return _spans(
        runs.start[rows],
        runs.end[rows],
        number=runs.task[rows],
        name=kernels.name[rows],
        why=runs.why[rows],
        outcome=runs.outcome[rows],
        shape=runs.shape[rows],
        nbytes=runs.nbytes[rows],
        is_critical=is_critical[rows],
        device=runs.device[rows],
    )


def _engines(analysis: Analysis, device: int) -> Iterator[Lane]:
    copies = analysis.trace.copies
    # A copy is listed under the GPU that receives it, or else under the one that sends it.
    own = np.flatnonzero(np.where(copies.target, copies.target, copies.source) == device)
    for source, rows in _groups(own[np.argsort(copies.start[own], kind="stable")], copies.source):
        what = "download" if source == device else "copy" if source else "upload"
        label = f"from {device_name(source)}" if what == "copy" else f"{what}s"
        its = select(copies, rows)
        spans = _spans(its.start, its.end, number=its.datum, nbytes=its.nbytes)
        yield from _packed(
            Lane(f"{device_name(device)} {label}", "copy", what, device, spans, rows)
        )


def _events(analysis: Analysis, device: int) -> Iterator[Lane]:
    trace, events = analysis.trace, analysis.trace.events
    for code, (kind, what) in _EVENTS.items():
        is_own = (events.kind == trace.number(code)) & (events.device == device)
        if code == "queued":
            is_own &= events.end - events.start > _BRIEF_QUEUE_S
        if not len(rows := np.flatnonzero(is_own)):
            continue
        its = select(events, rows[np.lexsort((events.start[rows], events.task[rows]))])
        if code == "wait":
            its = its._replace(end=_waits_for_memory(replace(trace, events=its), analysis.graph)[1])
        its = select(its, np.argsort(its.start, kind="stable"))
        spans = _spans(
            its.start,
            its.end if kind == "pause" else its.start,
            number=its.task,
            name=np.append(trace.tasks.name, 0)[analysis.graph.rows(its.task)],
            nbytes=its.needed_bytes,
            room_bytes=its.room_bytes,
            **(_failed_allocations(trace, its) if code == "oom" else {}),
        )
        label = f"{device_name(device)} {what}" if device else what
        yield Lane(label, kind, what, device, _united(spans) if kind == "pause" else spans, rows)


def _failed_allocations(trace: Trace, ooms: Events) -> dict[str, Array]:
    """An event `free` follows its `oom` at once, if the allocator's message had the sizes."""
    asked, free = np.zeros((2, len(ooms.task)), np.int64)
    told = select(trace.events, trace.events.kind == trace.number("free"))
    told = select(told, np.isin(told.device, ooms.device))
    # A card's failures are recorded by one thread, so no other comes between the two.
    rows = ooms.start.searchsorted(told.start, "right") - 1
    is_its = (rows >= 0) & (ooms.task[rows] == told.task)
    asked[rows[is_its]], free[rows[is_its]] = told.needed_bytes[is_its], told.room_bytes[is_its]
    return {"asked_bytes": asked, "free_bytes": free}


def _evictions(analysis: Analysis, device: int) -> Iterator[Lane]:
    drops = analysis.trace.drops
    if len(rows := np.flatnonzero((drops.device == device) & (drops.evicted > 0))):
        its = select(drops, rows[np.argsort(drops.time[rows], kind="stable")])
        spans = _spans(its.time, its.time, number=its.datum, nbytes=its.nbytes)
        yield Lane(f"{device_name(device)} evictions", "mark", "eviction", device, spans, rows)


def _spans(start: Array, end: Array, **known: Array) -> Spans:
    blank = dict.fromkeys(Spans._fields, np.zeros(len(start), np.int8))
    many = np.ones(len(start), np.int32)
    return Spans(**blank | known | {"start": start, "end": end, "many": many})


def _groups(rows: Array, keys: Array) -> Iterator[tuple[int, Array]]:
    """The rows of each key, still in their order."""
    rows = rows[np.argsort(keys[rows], kind="stable")]
    values, firsts = np.unique(keys[rows], return_index=True)
    return zip(values.tolist(), np.split(rows, firsts[1:]), strict=False)


def _united(spans: Spans) -> Spans:
    """Thousands of tasks may wait at once, so those that overlap become one span."""
    reach = np.maximum.accumulate(spans.end)
    firsts = np.flatnonzero(np.append(True, spans.start[1:] >= reach[:-1]))
    united: Spans = select(spans, firsts)
    return united._replace(
        end=np.maximum.reduceat(spans.end, firsts), many=np.add.reduceat(spans.many, firsts)
    )


def _packed(lane: Lane) -> Iterator[Lane]:
    """As few lanes as keep the spans apart."""
    start, end = lane.spans.start, lane.spans.end
    places = np.zeros(len(start), np.int64)
    if (start[1:] < end[:-1]).any():
        free: list[int] = []
        taken: list[tuple[float, int]] = []
        for row, (begins, ends) in enumerate(zip(start.data, end.data, strict=True)):
            while taken and taken[0][0] <= begins:
                heapq.heappush(free, heapq.heappop(taken)[1])
            places[row] = place = heapq.heappop(free) if free else len(taken)
            heapq.heappush(taken, (ends, place))
    for place, own in _groups(np.arange(len(start)), places):
        label = f"{lane.label} ({place + 1})" if place else lane.label
        yield replace(lane, label=label, spans=select(lane.spans, own), rows=lane.rows[own])
