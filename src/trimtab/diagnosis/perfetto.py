"""Exports traces as Trace Event JSON, which Perfetto opens. Events are written as they are made."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trimtab.diagnosis import lanes
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.gauges import gauges
from trimtab.diagnosis.lanes import Lane, Spans
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace
from trimtab.units import printable

Event = dict[str, Any]

_AT_A_TIME = 1 << 12
#: A longer time with no trace going on is cut to this, so that floats still hold nanoseconds.
_LONGEST_GAP_S = 3600.0
#: An arrow needs a slice with an inside to start or end in.
_SHORTEST_WITH_ARROWS_NS = 4


def write(file: BinaryIO, analyses: Sequence[Analysis]) -> None:
    # Perfetto tells threads apart by their number alone, and flows by theirs.
    threads, flows = count(len(analyses) + 1), count(1)
    offsets = _offsets([analysis.trace for analysis in analyses])
    events = (
        event
        for pid, (analysis, offset) in enumerate(zip(analyses, offsets, strict=True), 1)
        for event in _Process(analysis, pid, offset).events(threads, flows)
    )
    separator = b'{"traceEvents":[\n'
    while batch := list(islice(events, _AT_A_TIME)):
        file.write(separator + msgspec.json.encode(batch)[1:-1])
        separator = b",\n"
    file.write(b"\n]}\n")


def _offsets(traces: Sequence[Trace]) -> list[int]:
    """When each began, in nanoseconds after the first. A simulation begins at 0."""
    offsets, origin, reach = [0] * len(traces), 0.0, -_LONGEST_GAP_S
    for began, index in sorted((trace.header.unix_time, i) for i, trace in enumerate(traces)):
        if began > 0:
            origin = max(origin, began - reach - _LONGEST_GAP_S)
            offsets[index] = round((began - origin) * 1e9)
            reach = max(reach, began - origin + traces[index].seconds)
    return offsets


class _Process:
    def __init__(self, analysis: Analysis, pid: int, offset: int) -> None:
        self._study, self._pid, self._offset = analysis, pid, offset

    def events(self, threads: Iterator[int], flows: Iterator[int]) -> Iterator[Event]:
        trace = self._study.trace
        name = printable(trace.path) + (f" on {trace.header.host}" if trace.header.host else "")
        yield from self._named("process", self._pid, name)
        tracks = np.zeros(len(trace.runs.task), np.int64)
        for lane in lanes.lanes(self._study):
            yield from self._named("thread", tid := next(threads), lane.label)
            yield from self._slices(lane, tid)
            if lane.kind == "run":
                tracks[lane.rows] = tid
        yield from self._flows(tracks, flows)
        yield from self._counters()

    def _named(self, what: str, tid: int, name: str) -> Iterator[Event]:
        event = {"ph": "M", "pid": self._pid, "tid": tid}
        yield event | {"name": f"{what}_name", "args": {"name": name}}
        yield event | {"name": f"{what}_sort_index", "args": {"sort_index": tid}}

    def _slices(self, lane: Lane, tid: int) -> Iterator[Event]:
        texts, spans = self._study.trace.texts, lane.spans
        start = self._ns(spans.start)
        # Slices that touch could overlap once their microseconds are rounded, so each gives 1 ns.
        length = (self._ns(spans.end) - start - 1).clip(0)
        for span in map(Spans._make, _rows(spans._replace(start=start / 1e3, end=length / 1e3))):
            yield {
                "name": lane.what or texts[span.name] or "a task",
                "cat": lane.kind,
                "pid": self._pid,
                "tid": tid,
                "ts": span.start,
                **({"ph": "i", "s": "t"} if lane.kind == "mark" else {"ph": "X", "dur": span.end}),
                "args": {key: value for key, value in _facts(lane, span, texts).items() if value},
            }

    def _flows(self, tracks: Array, ids: Iterator[int]) -> Iterator[Event]:
        """From a task's last run to the first of each that depends on it."""
        graph, runs = self._study.graph, self._study.trace.runs
        first_runs = np.full(graph.count + 1, len(tracks))
        np.minimum.at(first_runs, self._study.kernels.task, np.arange(len(tracks)))
        pairs = np.unique(graph.later.astype(np.int64) * graph.count + graph.earlier)
        last_runs = lanes.last_runs(self._study)
        # An end is bound to the slice that is around it. The extra row is for tasks with no run.
        start, end = (np.append(self._ns(times), 0) for times in (runs.start, runs.end))
        middle, has_inside = (start + end) // 2, end - start >= _SHORTEST_WITH_ARROWS_NS
        common = {"name": "dependency", "cat": "dependency", "pid": self._pid}
        for first in range(0, len(pairs), _AT_A_TIME):
            later, earlier = np.divmod(pairs[first : first + _AT_A_TIME], graph.count)
            tail, head = last_runs[earlier], first_runs[later]
            kept = has_inside[tail] & has_inside[head] & (middle[tail] < middle[head])
            tail, head = tail[kept], head[kept]
            ends = tracks[tail], middle[tail] / 1e3, tracks[head], middle[head] / 1e3
            for (source, left, target, arrived), flow in zip(_rows(ends), ids, strict=False):
                yield {**common, "ph": "s", "id": flow, "tid": source, "ts": left}
                yield {**common, "ph": "f", "bp": "e", "id": flow, "tid": target, "ts": arrived}

    def _counters(self) -> Iterator[Event]:
        for gauge in gauges(self._study):
            common = {"ph": "C", "name": f"{gauge.title} ({gauge.unit})", "pid": self._pid}
            columns = [self._ns(gauge.edges[:-1]) / 1e3, *gauge.series.values()]
            for time, *values in _rows([column[gauge.is_known] for column in columns]):
                yield {**common, "ts": time, "args": dict(zip(gauge.series, values, strict=True))}

    def _ns(self, seconds: Array) -> Array:
        return np.rint(seconds * 1e9).astype(np.int64) + self._offset


def _facts(lane: Lane, span: Any, texts: list[str]) -> Event:
    if lane.kind == "run":
        return {
            "task": span.number,
            "why": texts[span.why],
            "outcome": texts[span.outcome],
            "shape": texts[span.shape],
            "bytes": span.nbytes,
            "critical_path": span.is_critical,
        }
    if lane.kind == "copy" or lane.what == "eviction":
        return {"datum": span.number, "bytes": span.nbytes}
    return {
        "task": span.number,
        "function": texts[span.name],
        "needed_bytes": span.nbytes,
        "room_bytes": span.room_bytes,
        "count": span.many > 1 and span.many,
    }


def _rows(columns: Sequence[Array]) -> Iterable[tuple[Any, ...]]:
    """As Python's own numbers, of which only a few exist at a time."""
    for first in range(0, len(columns[0]), _AT_A_TIME):
        yield from zip(*(c[first : first + _AT_A_TIME].tolist() for c in columns), strict=True)
