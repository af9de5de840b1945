"""Samples what a job's processes use, and keeps them on their cores."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from trimtab.devices import nvml, processes
from trimtab.devices.processes import UNREADABLE
from trimtab.jobs import tree
from trimtab.ledger.entries import Grant

#: A job that has used neither CPU nor GPU for this long is stalled.
STALLED_S = 30.0
#: Below the first share of a core or a card it is idle, and above the second busy.
_IDLE, _BUSY = 0.02, 0.8
#: Samples are this far apart: a tenth of the job's age, within these bounds. They are further
#: apart if they would take more than this share of a core.
_INTERVAL_S = (0.1, 1.0)
_MOST_COST = 0.004


class Monitor:
    def __init__(self, grant: Grant) -> None:
        self.began = self._sampled_at = self._active_at = time.monotonic()
        self.due = self.began + _INTERVAL_S[0]
        #: The latest figures.
        self.cores = 0.0
        self.memory = self.gpu_memory = 0
        #: Totals and peaks.
        self.cpu_seconds = 0.0
        self.peak_memory = self.peak_gpu_memory = self.peak_mapped = 0
        #: Seconds in which its cards were busy, in which only its CPUs were, and neither.
        self.phases = {"gpu": 0.0, "cpu": 0.0, "idle": 0.0}
        #: Seconds of the first kind in which a core was busy too, as if it were spinning.
        self.spun = 0.0
        self.grant = grant
        self._free_before = {uuid: nvml.free_bytes(uuid) or 0 for uuid in grant.cards}
        self._cost = 0.0
        self._exact_due = self._glance_due = self._glanced_at = self.began
        #: Since the last sample: how long its cards were busy, and a process ran beside that.
        self._busy_s = self._beside_s = 0.0
        self.members: Sequence[psutil.Process] = ()

    @property
    def is_stalled(self) -> bool:
        return self._sampled_at - self._active_at > STALLED_S

    @property
    def gpu_busy(self) -> float:
        return self.phases["gpu"] / (sum(self.phases.values()) or 1)

    def note_activity(self) -> None:
        self._active_at = time.monotonic()

    def excuse(self, seconds: float) -> None:
        """The launcher has spent this on a trace, which is no reason to sample less often."""
        self._cost += seconds if self._cost else 0.0

    def glance(self, root: int) -> None:
        """Between samples, look at the cards, since NVML tells only of the last moment."""
        if self._free_before and (now := time.monotonic()) >= self._glance_due:
            began = time.thread_time()
            self._sample_cards(root, now)
            self.excuse(cost := time.thread_time() - began)
            self._glance_due = now + min(cost / _MOST_COST, _INTERVAL_S[1])

    def finish(self) -> None:
        self._add_to_phases(self._glanced_at - self._sampled_at)

    def sample(self, root: int) -> None:
        """Measure the descendants of `root`."""
        now = time.monotonic()
        elapsed, self._sampled_at = now - self._sampled_at, now
        members = self.members = tree.descendants(root)
        before = self.cpu_seconds
        self._sample_host(root, members, now)
        self.cores = (self.cpu_seconds - before) / elapsed
        if self.grant.cores:
            self._confine(members)
        self._sample_cards(root, now)
        busy = self._add_to_phases(elapsed)
        if busy > _IDLE or self.cores > _IDLE:
            self._active_at = now
        # The launcher's whole cost since the last sample, whatever it went on.
        cost, self._cost = time.thread_time() - self._cost if self._cost else 0, time.thread_time()
        interval = min(max((now - self.began) / 10, _INTERVAL_S[0]), _INTERVAL_S[1])
        self.due = now + max(interval, min(cost / _MOST_COST, STALLED_S / 3))

    def move(self, root: int, grant: Grant) -> None:
        """Follow a new grant, which may have other cores."""
        before, self.grant = self.grant, grant
        if grant.cores and grant.cores != before.cores:
            for member in tree.descendants(root):
                with suppress(*UNREADABLE):
                    if sys.platform == "win32":
                        member.cpu_affinity(list(grant.cores))
                    elif hasattr(os, "sched_setaffinity"):
                        for thread in member.threads():
                            os.sched_setaffinity(thread.id, grant.cores)

    def is_on(self, uuid: str, root: int) -> bool:
        return any(processes.descends_from(root, holder.pid) for holder in nvml.holders(uuid))

    def held(self, uuid: str, root: int) -> int | None:
        """The memory that the descendants of `root` have on a card; None if they are not on it."""
        holders = nvml.holders(uuid)
        ours = [holder for holder in holders if processes.descends_from(root, holder.pid)]
        own = sum(holder.nbytes for holder in ours)
        if not own and any(not (h.nbytes and processes.lineage(h.pid)) for h in holders):
            # In a container or on Windows, all that can be seen is the card filling up.
            grown = self._free_before[uuid] - (nvml.free_bytes(uuid) or 0)
            own = max(0, min(grown, self.grant.cards[uuid]))
        return own if own or ours else None

    def _add_to_phases(self, elapsed: float) -> float:
        """Returns the share of that time in which its cards were busy."""
        busy = min(self._busy_s / elapsed, 1.0) if elapsed else 0.0
        self.phases["gpu"] += busy * elapsed
        self.phases["cpu" if self.cores > _IDLE else "idle"] += (1 - busy) * elapsed
        self.spun += elapsed if min(busy, self.cores) > _BUSY else self._beside_s
        self._busy_s = self._beside_s = 0.0
        return busy

    def _sample_host(self, root: int, members: Sequence[psutil.Process], now: float) -> None:
        private = mapped = 0
        for member in members:
            with suppress(*UNREADABLE):
                info = member.memory_info()
                # Mapped files do not count, since the kernel can drop them.
                mapped = max(mapped, shared := getattr(info, "shared", 0))
                private += info.rss - shared
        self.cpu_seconds = max(self.cpu_seconds, processes.cpu_seconds(root, members))
        self.peak_mapped = max(self.peak_mapped, mapped)
        if psutil.POSIX and len(members) > 1 and private > self.peak_memory:
            # Forked workers share pages. Counting each page once is slow, so it is done seldom.
            if now < self._exact_due:
                return
            began = time.thread_time()
            private = min(private, sum(map(_proportional_size, members)))
            self._exact_due = now + (time.thread_time() - began) / _MOST_COST
        self.memory = private
        self.peak_memory = max(self.peak_memory, private)

    def _sample_cards(self, root: int, now: float) -> None:
        """The busiest card counts, of those on which the job has memory."""
        busy, self.gpu_memory = 0.0, 0
        for uuid in self._free_before:
            if (own := self.held(uuid, root)) is not None:
                self.gpu_memory = max(self.gpu_memory, own)
                busy = max(busy, nvml.utilisation(uuid) or 0.0)
        self.peak_gpu_memory = max(self.peak_gpu_memory, self.gpu_memory)
        elapsed, self._glanced_at = now - self._glanced_at, now
        self._busy_s += busy * elapsed
        if busy > _BUSY and any(map(_wants_a_core, self.members)):
            self._beside_s += elapsed

    def _confine(self, members: Sequence[psutil.Process]) -> None:
        """Affinity is inherited, but a process may widen its own, as mpirun and taskset do."""
        cores = set(self.grant.cores)
        if sys.platform == "win32":  # There a thread's affinity lies within its process's.
            for member in members:
                with suppress(*UNREADABLE):
                    if not (has := set(member.cpu_affinity())) <= cores:
                        member.cpu_affinity(list(has & cores or cores))
            return
        if not hasattr(os, "sched_setaffinity"):
            return
        is_over = self.cores > 1.1 * len(cores)
        for member in members:
            with suppress(*UNREADABLE):
                if is_over or not os.sched_getaffinity(member.pid) <= cores:
                    for thread in member.threads():
                        if not (has := os.sched_getaffinity(thread.id)) <= cores:
                            os.sched_setaffinity(thread.id, has & cores or cores)


def _wants_a_core(process: psutil.Process) -> bool:
    """On a crowded machine, a process that spins gets only part of one."""
    with suppress(*UNREADABLE):
        return process.status() == psutil.STATUS_RUNNING
    return False


def _proportional_size(process: psutil.Process) -> int:
    with suppress(*UNREADABLE):
        info = process.memory_full_info()
        return int(getattr(info, "pss", info.rss))
    return 0
