"""The trace of a job: what its processes are seen to use, from outside."""

import shlex
import time
from pathlib import Path

import psutil

from trimtab.devices import nvml, processes, system
from trimtab.jobs import tree
from trimtab.jobs.monitor import Monitor
from trimtab.jobs.records import Record
from trimtab.jobs.sweeps import Member
from trimtab.ledger.paging import Paging
from trimtab.trace import files
from trimtab.trace.recorder import FLUSH_S, Recorder, clock
from trimtab.trace.sampler import Sampler
from trimtab.trace.schema import UNKNOWN, Header, Setup

#: Finding a job's processes means reading about all others, so it is done only this often.
_LISTING_S = 1.0


def companion(record: Record) -> Path:
    """Where the job's own runtimes, if it has any, write their traces."""
    assert record.trace is not None
    return files.tagged(Path(record.trace), "tasks")


class JobTrace(Recorder):
    """One for each attempt. It has no thread, since the supervisor forks."""

    def __init__(
        self, record: Record, monitor: Monitor, queued_s: float, *, fell_back: bool, intercept: bool
    ) -> None:
        assert record.trace is not None
        cores = monitor.grant.cores or system.cores()
        header = Header(source="job", cores=len(monitor.grant.cores) or system.cpu_budget())
        header.program, header.job = shlex.join(record.command), record.id
        header.companion = companion(record).name
        asked = record.limits.gpu_memory or 0
        header.setup = Setup(
            cpus=len(monitor.grant.cores),
            most_cpus=system.cpu_budget(),
            memory=record.limits.memory or 0,
            # A retry may have been granted more than was asked for.
            gpu_memory=asked and max([asked, *monitor.grant.cards.values()]),
            sweep=record.sweep.id if isinstance(record, Member) else "",
            max_concurrent=record.limits.max_concurrent or 0,
            intercept=intercept,
        )
        super().__init__(Path(record.trace), header, began=clock() - int(queued_s * 1e9))
        self._monitor, self._sampler = monitor, Sampler(self, cores)
        self.event("queued", header.began, now := clock())
        if fell_back:
            self.event("cpu", now, now)
        for card in map(nvml.cards().__getitem__, monitor.grant.cards):
            self.add_gpu(card.index + 1, card.name, card.total)
        self._sampler.sample([], 0.0)
        self._members: list[psutil.Process] = []
        self._paging, self._paged_at = Paging(), now
        self.due = self._written = self._listing_due = time.monotonic()

    def sample(self, root: int) -> None:
        began = time.thread_time()
        if (now := time.monotonic()) >= self._listing_due:
            self._members = tree.descendants(root)
            self._listing_due = now + min((now - self._monitor.began) / 4, _LISTING_S)
        members, listed = self._members, time.thread_time()
        self._sampler.sample(members, processes.cpu_seconds(root, members))
        for uuid in self._monitor.grant.cards:
            card, held = nvml.cards()[uuid], self._monitor.held(uuid, root)
            use, free = nvml.utilisation(uuid), nvml.free_bytes(uuid)
            percent = UNKNOWN if use is None else 0 if held is None else round(use * 100)
            outside = UNKNOWN if free is None else max(0, card.total - free - (held or 0))
            sizes = (UNKNOWN, UNKNOWN, held or 0, outside)
            self.add("gpu_samples", card.index + 1, clock(), percent, *sizes, UNKNOWN)
        if now - self._written > FLUSH_S:
            self._written = now
            self.flush()
        self.due = now + self._sampler.pause(time.thread_time() - listed)
        self._monitor.excuse(time.thread_time() - began)

    def note_paging(self, total: Paging) -> None:
        before, since, self._paged_at = self._paging, self._paged_at, clock()
        if total != before:
            self._paging = total
            self.paged(
                since,
                self._paged_at,
                uploaded=total.uploaded_bytes - before.uploaded_bytes,
                downloaded=total.downloaded_bytes - before.downloaded_bytes,
                seconds_lost=max(0.0, total.lost_s - before.lost_s),
                peak_out=total.out_bytes,
                needed=total.needed_bytes,
                on_cpu=total.cpu_operators,
            )

    def finish(self, *, ran_out: bool, failed: bool, could_page: bool) -> None:
        kinds = {"job-failed": failed, "oom": ran_out, "could-page": ran_out and could_page}
        for kind in filter(kinds.get, kinds):
            self.event(kind, now := clock(), now)
        self.close()
