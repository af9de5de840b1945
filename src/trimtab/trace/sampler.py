"""Samples what some processes use of the CPU, for a trace."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from trimtab.devices import processes, system
from trimtab.trace.recorder import Recorder, clock
from trimtab.trace.schema import GIL_WAIT_NS, UNKNOWN

#: Samples are this far apart: a thousandth of the trace's age, within these bounds. They are
#: further apart if they would take more than this share of a core.
_INTERVAL_S = (0.04, 0.25)
_MOST_COST, _LONGEST_S = 0.02, 5.0


class Sampler:
    def __init__(self, recorder: Recorder, cores: Iterable[int]) -> None:
        self._recorder, self._cores = recorder, list(cores)
        self._began = time.monotonic()
        self._threads: dict[int, tuple[int, int]] = {}
        self._ran = self._queued = self._detailed_at = 0
        self._cost = 0.0
        #: The threads that record. No work is held up when they wait for a core.
        self.ignored: set[int | None] = set()

    def sample(self, members: Sequence[psutil.Process], seconds: float) -> None:
        """Of other processes, which have used these `seconds` with those that have ended."""
        now = clock()
        ran, *details = self._details(members)
        # Threads give exact times, but miss those that came and went between samples.
        self._ran = max(self._ran + ran, int(seconds * 1e9))
        self._recorder.add("cpu_samples", now, self._ran, UNKNOWN, *details)

    def sample_self(self, late: int) -> None:
        """Each file that is read costs a wait for the GIL, so few are while it is in demand."""
        now, ran, details = clock(), time.process_time_ns(), [UNKNOWN] * 5
        if late < GIL_WAIT_NS or now - self._detailed_at > _LONGEST_S * 1e9 / 5:
            _, *details = self._details([psutil.Process()])
            self._detailed_at = clock()
        self._recorder.add("cpu_samples", now, ran, late, *details)

    def pause(self, cost_s: float) -> float:
        """How long to wait after a sample that took this much CPU time. One dear one is excused."""
        cost, self._cost = min(cost_s, self._cost), cost_s
        least, most = _INTERVAL_S
        interval = min(max((time.monotonic() - self._began) / 1000, least), most)
        return max(interval, min(cost / _MOST_COST, _LONGEST_S))

    def _details(self, members: Iterable[psutil.Process]) -> tuple[int, ...]:
        """The threads' time since the last call, and the last columns of a sample."""
        before, self._threads = self._threads, {}
        total = resident = busiest = 0
        for member in members:
            with suppress(*processes.UNREADABLE):
                self._threads |= system.thread_times(member)
                resident += member.memory_info().rss
        for thread, (ran, queued) in self._threads.items():
            if thread in self.ignored:
                continue
            ran_before, queued_before = before.get(thread, (0, 0))
            if ran >= ran_before:  # Else a new thread has its number.
                ran, queued = ran - ran_before, queued - queued_before
            total, self._queued = total + ran, self._queued + queued
            busiest = max(busiest, ran + queued)
        busy = int(system.busy_seconds(self._cores) * 1e9)
        return total, self._queued, busy, busiest, len(self._threads), resident or UNKNOWN
