"""Where the time went: each device's, from the first task's submission to the last one's end."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.graph import Graph
from trimtab.diagnosis.kernels import Kernels
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace

#: What a device may be doing. When it is idle, the first of these that holds is the reason.
USES: Final = {
    "work": "running tasks",
    "startup": "starting CUDA",
    "copies": "waiting for copies",
    "memory": "waiting for memory that others held",
    "scheduling": "idle with tasks ready",
    "dependencies": "waiting for earlier tasks",
    "submission": "waiting for the program to submit",
    "tail": "idle while the last tasks ran",
}
#: Time is gone through in slices of this many changes, which bounds the memory.
_SLICE = 1 << 20

Spans = tuple[Array, Array]


class Breakdown:
    def __init__(self, trace: Trace, graph: Graph, kernels: Kernels) -> None:
        runs = trace.runs
        self._trace, self._kernels = trace, kernels
        self.start = float(min(trace.tasks.time.min(initial=np.inf), runs.start.min()))
        self.end = float(runs.end.max())
        self.seconds = self.end - self.start
        has_run = graph.last_start >= 0
        started = graph.last_start[has_run]
        ready = np.minimum(graph.ready[has_run], started)
        submitted = np.minimum(trace.tasks.time[has_run], ready)
        self._ready, self._blocked = (ready, started), (submitted, ready)
        self._last_submitted = submitted.max(initial=self.start)
        self._short = _waits_for_memory(trace, graph)
        devices = [int(device) for device in np.unique(runs.device)]
        #: For each device that ran something, its seconds by use. A CPU's are its cores' mean.
        self.devices = {device: dict.fromkeys(USES, 0.0) for device in devices}
        for edges in self._slices():
            self._add(edges)
        done = np.bincount(runs.device, kernels.ideal + 1e-12)
        #: Each device's share of the work. Idling matters as much as the device does.
        self.weights = {device: float(done[device] / done.sum()) for device in devices}
        self.overall = {
            use: sum(self.weights[device] * self.devices[device][use] for device in devices)
            for use in USES
        }

    def _slices(self) -> Iterator[Array]:
        kernels, copies, events = self._kernels, self._trace.copies, self._trace.events
        changes = [kernels.starts, kernels.ends, copies.start, copies.end, events.start, events.end]
        changes += [*self._blocked, *self._short, np.array([self.start, self.end])]
        times = np.unique(np.concatenate(changes).clip(self.start, self.end))
        for first in range(0, len(times) - 1, _SLICE):
            yield times[first : first + _SLICE + 1]

    def _add(self, edges: Array) -> None:
        trace, kernels, times, lengths = self._trace, self._kernels, edges[:-1], np.diff(edges)
        runs, copies, events = trace.runs, trace.copies, trace.events

        def any_of(starts: Array, ends: Array) -> Array:
            return spans.active(starts, ends, times) > 0

        starting = events.kind == trace.number("context")
        reasons = {
            "startup": any_of(events.start[starting], events.end[starting]),
            "copies": np.zeros(0),
            "memory": any_of(*self._short),
            "scheduling": any_of(*self._ready),
            "dependencies": any_of(*self._blocked),
            "submission": times < self._last_submitted,
            "tail": np.ones(len(times), bool),
        }
        # Tasks that are ready then are a GPU's, however little of the work it does.
        on_gpu = runs.device > 0
        gpus_stalled = any_of(copies.start, copies.end)
        gpus_stalled &= ~any_of(runs.start[on_gpu], runs.end[on_gpu])
        for device, uses in self.devices.items():
            own = (runs.device == device)[kernels.of_run]
            widths = kernels.width[kernels.of_run[own]]
            busy = spans.active(kernels.starts[own], kernels.ends[own], times, widths)
            busy = np.clip(busy / (1 if device else max(1, trace.header.cores)), 0, 1)
            its = (copies.source == device) | (copies.target == device)
            if not device:
                its = (copies.target == device) & (copies.datum > 0)
            reasons["copies"] = any_of(copies.start[its], copies.end[its])
            if not device:
                reasons["copies"] = (reasons["copies"] | gpus_stalled) & reasons["scheduling"]
            uses["work"] += float((busy * lengths).sum())
            idle = (1 - busy) * lengths
            for use, holds in reasons.items():
                uses[use] += float(idle[holds].sum())
                idle[holds] = 0


def _waits_for_memory(trace: Trace, graph: Graph) -> Spans:
    """A wait lasts until its task next runs, or fails."""
    events, runs = trace.events, trace.runs
    waits = events.kind == trace.number("wait")
    tasks, starts = events.task[waits], events.start[waits]
    theirs = np.isin(runs.task, tasks)
    who = np.concatenate([tasks, runs.task[theirs]])
    when = np.concatenate([starts, runs.start[theirs]])
    order = np.lexsort((when, who))
    who, when, is_wait = who[order], when[order], order < len(tasks)
    last = np.append(graph.ended, -np.inf)[graph.rows(who)]
    last = np.where(last >= when, last, trace.seconds)
    ends = np.where(np.append(who[1:], -1)[: len(who)] == who, np.roll(when, -1), last)
    return when[is_wait], ends[is_wait]
