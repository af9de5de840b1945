"""What the page's scripts draw, cut down to what a browser takes in its stride."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Final

import numpy as np

from trimtab.diagnosis import lanes, spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.gauges import Gauge, gauges
from trimtab.diagnosis.lanes import Lane, Spans
from trimtab.diagnosis.report import Json
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import select

#: In a whole page: runs, copies and events; and the points of one gauge.
MOST_SPANS: Final = 1_000_000
_MOST_POINTS = 100_000
#: For each trace.
MOST_LANES: Final = 512
MOST_KERNELS: Final = 200
_OVERVIEW_BINS = 300
#: Sizes within this many of a doubling share a point of a kernel's chart.
_OCTAVE_STEPS = 4


def traces(analyses: Sequence[Analysis], names: Sequence[str]) -> Iterator[Json]:
    sizes = [_size(analysis) for analysis in analyses]
    longest = max(analysis.trace.seconds for analysis in analyses) or 1.0
    for analysis, name, size in zip(analyses, names, sizes, strict=True):
        notes: list[str] = []
        share = MOST_SPANS * size // max(1, sum(sizes)) if sum(sizes) > MOST_SPANS else size
        points = max(1000, _MOST_POINTS // len(analyses))
        kernels, unlisted = _kernels(analysis)
        yield {
            "name": name,
            "seconds": analysis.trace.seconds,
            "cores": analysis.trace.header.cores,
            "gpus": {gpu.device: gpu.name for gpu in analysis.trace.gpus.values()},
            "texts": analysis.trace.texts,
            **_timeline(analysis, share, notes),
            "gauges": [_thinned(gauge, points) for gauge in gauges(analysis)],
            "kernels": kernels,
            "unlisted": unlisted,
            "use": _use(analysis, np.linspace(0, longest, _OVERVIEW_BINS + 1)),
            "notes": notes,
        }


def _size(analysis: Analysis) -> int:
    """No fewer than its spans."""
    trace = analysis.trace
    rows = len(trace.runs.task) + len(trace.copies.datum) + len(trace.events.kind)
    return rows + len(analysis.critical_path[1]) + int(np.count_nonzero(trace.drops.evicted))


def _timeline(analysis: Analysis, most: int, notes: list[str]) -> Json:
    """All lanes share one table, in which each has a range of rows."""
    every = chain(lanes.critical_lanes(analysis), lanes.lanes(analysis))
    shown = list(islice(every, MOST_LANES))
    if hidden := sum(1 for _ in every):
        notes.append(f"Only the first {MOST_LANES} lanes are drawn, of {MOST_LANES + hidden:,}.")
    cell = _cell(shown, most, analysis.trace.seconds)
    if cell:
        notes.append(
            f"A page holds at most {MOST_SPANS:,} runs, copies and events, so short neighbours were"
            " merged, and stay so at any zoom. The export of --perfetto has each one."
        )
    columns: dict[str, list[Array]] = {name: [] for name in (*Spans._fields, "busy")}
    listed, first = [], 0
    for lane in shown:
        merged, busy = _merged(lane.spans, cell)
        for name, column in (*merged._asdict().items(), ("busy", busy)):
            columns[name].append(column)
        facts = {"label": lane.label, "kind": lane.kind, "what": lane.what, "device": lane.device}
        listed.append(facts | {"first": first, "last": (first := first + len(busy))})
    table = {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in columns.items()}
    for name in ("name", "why", "outcome", "shape", "device"):
        table[name] = table[name].astype(np.int32)
    return {"lanes": listed, "spans": table | {"busy": table["busy"].astype(np.float32)}}


def _cell(shown: Sequence[Lane], most: int, seconds: float) -> float:
    """The length of time to merge over, so that few enough spans are left. 0 for no merging."""
    total = sum(len(lane.spans.start) for lane in shown)
    if total <= max(most, len(shown)):
        return 0.0
    cell = max(seconds, 1e-9) / total / 8
    while cell <= seconds and sum(len(_firsts(lane.spans, cell)) for lane in shown) > most:
        cell *= 1.5
    return cell


def _firsts(its: Spans, cell: float) -> Array:
    """Short neighbours that start in one cell go together."""
    is_long = its.end - its.start > cell
    is_apart = (np.diff(np.floor(its.start / cell)) > 0) | is_long[1:] | is_long[:-1]
    return np.flatnonzero(np.append(True, is_apart))


def _merged(its: Spans, cell: float) -> tuple[Spans, Array]:
    """With the time in each span that was busy."""
    busy = its.end - its.start
    if not cell:
        return its, busy
    firsts = _firsts(its, cell)
    merged = select(its, firsts)._replace(
        end=np.maximum.reduceat(its.end, firsts), many=np.add.reduceat(its.many, firsts)
    )
    return merged, np.add.reduceat(busy, firsts)


def _thinned(gauge: Gauge, most: int) -> Gauge:
    """Memory keeps its peaks, and use its means."""
    count = len(gauge.edges) - 1
    if count <= most:
        return gauge
    step = -(-count // most)
    firsts = np.arange(0, count, step)
    edges = gauge.edges[np.append(firsts, count)]
    if gauge.unit == "bytes":
        total = np.nan_to_num(np.sum(list(gauge.series.values()), axis=0), nan=-1)
        total = np.pad(total, (0, -count % step), constant_values=-2)
        peaks = firsts + total.reshape(-1, step).argmax(axis=1)
        series = {name: values[peaks] for name, values in gauge.series.items()}
    else:
        seconds = np.diff(gauge.edges) * gauge.is_known
        lengths = np.add.reduceat(seconds, firsts)
        lengths[lengths <= 0] = np.nan
        series = {
            name: np.add.reduceat(np.nan_to_num(values) * seconds, firsts) / lengths
            for name, values in gauge.series.items()
        }
    return replace(gauge, edges=edges, series=series)


def _use(analysis: Analysis, edges: Array) -> list[float | None]:
    """The percentage of its busiest device that was in use. None after its end."""
    trace, usage, runs = analysis.trace, analysis.usage, analysis.trace.runs
    cores, shares = max(1, trace.header.cores), [np.zeros(len(edges) - 1)]
    for device in np.unique(runs.device):
        own = (runs.device == device)[analysis.kernels.of_run]
        running = spans.mean_active(analysis.kernels.starts[own], analysis.kernels.ends[own], edges)
        shares.append(running / (1 if device else cores))
    if len(usage.seconds):
        for share in (usage.cores / cores, usage.gpu_use):
            total = np.append(0, np.cumsum(share * usage.seconds))
            shares.append(np.diff(np.interp(edges, usage.edges, total)) / np.diff(edges))
    use = (np.max(shares, axis=0).clip(0, 1) * 100).round().tolist()
    return [u if time < trace.seconds else None for u, time in zip(use, edges, strict=False)]


def _kernels(analysis: Analysis) -> tuple[list[Json], int]:
    """Those that took the longest, with their times by device and size; and how many are left."""
    kernels, runs = analysis.kernels, analysis.trace.runs
    totals = np.bincount(kernels.name, kernels.seconds * kernels.is_ok)
    counts = np.bincount(kernels.name, kernels.is_ok)
    ranked = [int(name) for name in np.argsort(-totals, kind="stable") if counts[name]]
    listed: dict[int, Any] = {
        name: {
            "name": name,
            "seconds": float(totals[name]),
            "runs": int(counts[name]),
            "points": [],
        }
        for name in ranked[:MOST_KERNELS]
    }
    rows = np.flatnonzero(kernels.is_ok & np.isin(kernels.name, list(listed)))
    # A brief run has no size of its own, but has that of any other of its kind.
    of_kind = spans.most(kernels.kind, runs.nbytes, len(kernels.kind))[kernels.kind[rows]]
    sizes = np.where(runs.nbytes[rows] > 0, runs.nbytes[rows], of_kind).clip(0)
    steps = np.round(np.log2(sizes + 0.5) * _OCTAVE_STEPS)
    groups = spans.numbered(kernels.name[rows], runs.device[rows], steps)
    order = np.argsort(groups, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(rows) else ():
        run = rows[own[0]]
        low, usual, high = np.quantile(kernels.seconds[rows[own]], (0.1, 0.5, 0.9)).tolist()
        listed[kernels.name[run]]["points"].append(
            {
                "device": int(runs.device[run]),
                "nbytes": float(np.median(sizes[own])),
                "runs": len(own),
                "low": low,
                "usual": usual,
                "high": high,
            }
        )
    return list(listed.values()), len(ranked) - len(listed)
