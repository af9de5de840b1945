"""All that is worked out from one trace."""

from functools import cached_property

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.breakdown import Breakdown
from trimtab.diagnosis.graph import Graph
from trimtab.diagnosis.kernels import Kernels
from trimtab.diagnosis.usage import Usage
from trimtab.simulator import bounds
from trimtab.trace.reading import Trace

#: For the bound, kinds are pooled if their times on each device are in these many ratios or fewer.
_MOST_ROWS = 200


class Analysis:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        #: How the job was set up that the trace is of, or was made in; None if that is unknown.
        self.job = trace.header.setup if trace.header.source == "job" else None
        #: Of a job: the analyses of its own runtimes.
        self.runtimes: list[Analysis] = []
        #: The memory of its largest card, or 0 if that is unknown.
        self.card_memory = max((gpu.memory for gpu in trace.gpus.values()), default=0)
        #: How many tasks ran. The graph also has waits, such as a handle's `get()`.
        self.tasks = len(np.unique(trace.runs.task))
        self.job_failed = trace.number("job-failed") in trace.events.kind
        self.times_out_of_memory = int((trace.events.kind == trace.number("oom")).sum())
        self.graph = Graph(trace)
        self.kernels = Kernels(trace, self.graph)
        self.usage = Usage(trace)
        #: None if no task ran, as in the trace of an unmodified program.
        self.breakdown = (
            Breakdown(trace, self.graph, self.kernels) if len(trace.runs.task) else None
        )

    @cached_property
    def critical_path(self) -> tuple[float, list[int]]:
        """With each task on the device that was best at it, and its pieces all side by side."""
        count, kernels = self.graph.count, self.kernels
        return self.graph.longest_chain(
            spans.most(kernels.task, kernels.ideal, count + 1)[:-1].clip(0)
        )

    @cached_property
    def area(self) -> float:
        """The time if the work could be spread at will over the devices that were timed on it."""
        kernels, runs = self.kernels, self.trace.runs
        if not kernels.ideal.any():
            return 0.0
        devices, column = np.unique(runs.device, return_inverse=True)
        kinds = int(kernels.kind.max()) + 1
        cells = kernels.kind * len(devices) + column
        width = np.bincount(cells, kernels.width)[cells] / np.bincount(cells)[cells]
        usual = spans.least(cells, kernels.usual + 1e-12, kinds * len(devices)).reshape(kinds, -1)
        taken = spans.least(cells, (kernels.usual + 1e-12) * width, usual.size).reshape(kinds, -1)
        slowness = taken / usual.min(axis=1, keepdims=True)
        work = slowness * (np.bincount(kernels.kind, kernels.ideal, kinds)[:, None] + 1e-12)
        widths = [1 if device else max(1, self.trace.header.cores) for device in devices]
        return bounds.area(_pooled(work, slowness).tolist(), widths)

    @property
    def lower_bound(self) -> float:
        """No order of the same tasks, at the speeds that were seen, would be quicker."""
        took = 0.0 if self.breakdown is None else self.breakdown.seconds
        return min(took, max(self.critical_path[0], self.area))

    @cached_property
    def undisturbed(self) -> spans.Array:
        """Each run's time, without what waiting for a core or for pages can have added."""
        runs = self.trace.runs
        seconds = (self.kernels.seconds - self.usage.waited(runs.start, runs.end)).clip(0)
        return np.where(np.isin(runs.task, self.trace.paging.task), 0.0, seconds)

    @cached_property
    def copy_seconds(self) -> spans.Array:
        """The same for each copy, but no less than it would take at the rate of the quick ones."""
        copies = self.trace.copies
        seconds, nbytes = copies.end - copies.start, np.maximum(copies.nbytes, 1)
        alike = spans.numbered(copies.source, copies.target, np.log2(nbytes).round())
        quick = np.minimum(seconds, nbytes * spans.quantiles(alike, seconds / nbytes, 0.1))
        found: spans.Array = np.maximum(
            quick, seconds - self.usage.waited(copies.start, copies.end)
        )
        return found

    @cached_property
    def driver(self) -> str | None:
        """What made the tasks for most of the time, if not the program: `iterate` or `dask`."""
        if (breakdown := self.breakdown) is None:
            return None
        kinds = (kind for kind in ("iterate", "dask") if 2 * self.lasted(kind) > breakdown.seconds)
        return next(kinds, None)

    @cached_property
    def unfit(self) -> spans.Array:
        """The tasks that failed because no device had room for them."""
        events, number = self.trace.events, self.trace.number
        refused, failed = (events.task[events.kind == number(k)] for k in ("refused", "failed"))
        found: spans.Array = np.intersect1d(refused, failed)
        return found

    @cached_property
    def early_startup(self) -> float:
        """The time spent starting CUDA before the first task was submitted."""
        return 0.0 if self.breakdown is None else self.lasted("context", self.breakdown.start)

    def lasted(self, kind: str, until: float = np.inf) -> float:
        """For how long an event of this kind was going on."""
        events = self.trace.events
        own = events.kind == self.trace.number(kind)
        return spans.covered(events.start[own].clip(max=until), events.end[own].clip(max=until))

    def functions(self, tasks: spans.Array) -> set[str]:
        """The names of the tasks with these numbers."""
        known = self.trace.tasks
        return {
            self.trace.texts[name] for name in np.unique(known.name[np.isin(known.task, tasks)])
        }

    def name(self, run: int) -> str:
        return f"{self.trace.texts[self.kernels.name[run]] or 'a task'}()"

    def width(self, device: int) -> float:
        """How many runs share the loss when one on `device` is slow."""
        if self.breakdown is None or device not in self.breakdown.devices:
            return 1.0
        busy = self.breakdown.devices[device]["work"] / max(self.breakdown.seconds, 1e-9)
        at_once = 1 if device else max(1.0, busy * self.trace.header.cores)
        return at_once / max(self.breakdown.weights[device], 1e-9)


def _pooled(work: spans.Array, slowness: spans.Array) -> spans.Array:
    """Fewer rows for the bound to go through, by adding up those that favour the same devices."""
    if len(work) <= _MOST_ROWS:
        return work
    steps = np.log2(slowness)
    while (rows := spans.numbered(*np.floor(steps).T)).max() >= _MOST_ROWS and np.any(
        steps[np.isfinite(steps)] >= 1
    ):
        steps /= 2
    return np.stack([np.bincount(rows, column) for column in work.T], axis=1)
