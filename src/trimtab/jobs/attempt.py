"""One run of a job's command, from its grant until all its processes have gone."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from trimtab import documents, reporting
from trimtab.devices import nvml
from trimtab.devices.errors import tells_of_gpu_memory, tells_of_torch_memory
from trimtab.history import Usage
from trimtab.jobs import environment, paging_reports, progress
from trimtab.jobs.boot import _trimtab_child as child
from trimtab.jobs.boot._trimtab_paging import UNPAGED_FILE
from trimtab.jobs.eta import Estimator
from trimtab.jobs.monitor import Monitor
from trimtab.jobs.planning import Plan
from trimtab.jobs.records import FORMAT, Record, State
from trimtab.jobs.signals import Inbox
from trimtab.jobs.tree import Ending, Launch, Tree
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Bytes, Grant, Report, Request
from trimtab.ledger.files import LedgerError
from trimtab.ledger.paging import Paging
from trimtab.units import brief

if TYPE_CHECKING:
    from trimtab.jobs.tracing import JobTrace

#: How often progress is read, and a job that has yet to reserve a card is heard.
_LISTEN_S = 0.25
_LONGEST_S = 1e11
_MOST_REPORT_BYTES = 1 << 20


class LastWords(msgspec.Struct, frozen=True):
    """What one Python process of the job reported as it ended."""

    peak: Bytes
    ooms: int
    error: str
    torch: bool
    #: Its Python and its PyTorch are ones that can be paged.
    pageable: bool = False


class Attempt:
    def __init__(
        self,
        record: Record,
        plan: Plan,
        claim: Claim,
        durations: Sequence[float],
        say: Callable[[str], None],
        unpaged: str = "",
    ) -> None:
        self.record, self.plan = record, plan
        self.last_words: list[LastWords] = []
        self.seconds = 0.0
        self.is_paged = plan.pages(claim.entry.grant)
        #: None until pages move, whether the launcher or the program asked for that.
        self.paging: Paging | None = None
        #: Why one of its processes could not be paged, in this attempt or one before it.
        self.unpaged = unpaged
        #: When the launcher last got each signal.
        self.signalled: dict[int, float] = {}
        self._claim, self._say = claim, say
        self._is_gated = plan.gated
        self._told = ""
        self._trace: JobTrace | None = None
        #: Leases or jobs have been seen inside it; and GPU memory that none of them covers.
        self._has_members = self._uses_card_itself = False
        #: What it has given up while it waits for its card.
        self._lent = Grant()
        # Until the job reports again, it is taken to be where it was.
        self._restored = claim.entry.report.progress
        self._estimator = Estimator(() if self._restored else durations, time.monotonic())
        self._listened_at = time.monotonic()

    @property
    def grant(self) -> Grant:
        return self._claim.entry.grant

    def start(self, inbox: Inbox, queued_s: float) -> None:
        """Raises OSError if the command cannot be run."""
        record = self.record
        progress.clear(record.folder)
        for stale in record.folder.glob("gpu-*"):
            stale.unlink()
        variables = environment.for_job(self.plan, self.grant, record.folder, record.limits.memory)
        self.monitor = Monitor(self.grant)
        if record.trace is not None:
            from trimtab.jobs import tracing

            variables[reporting.TRACE_VARIABLE] = str(tracing.companion(record))
            fell_back = self.plan.fell_back
            self._trace = tracing.JobTrace(record, self.monitor, queued_s, fell_back=fell_back)
        launch = Launch(record.command, variables, self.grant.cores, record.cancel_file)
        self.tree = _start(launch, inbox, self._claim.file.fd)
        self._publish()

    def finish(self) -> None:
        monitor, trace = self.monitor, self._trace
        while (ending := self.tree.wait(self._pause())) is None:
            self._note_signals()
            if trace is not None and time.monotonic() >= trace.due:
                trace.sample(self.tree.root)
            is_first_news = self._listen()
            if time.monotonic() >= monitor.due:
                self._sample()
                self._hear_of_paging()
                self._publish()
            else:
                monitor.glance(self.tree.root)
                if is_first_news:
                    self._publish()
            if self._is_gated:
                with suppress(LedgerError):
                    self._mind_gate()
        self._note_signals()
        monitor.finish()
        self.ending: Ending = ending
        self.seconds = time.monotonic() - monitor.began
        for path in self.record.folder.glob(f"{child.REPORT_PREFIX}*"):
            with suppress(OSError, documents.Unusable):
                words = documents.parse(path, _MOST_REPORT_BYTES)
                self.last_words.append(documents.convert(words, LastWords, FORMAT))
        self._hear_of_paging()
        if trace is not None:
            trace.finish(ran_out=self.ran_out)

    @property
    def errors(self) -> list[str]:
        return [words.error for words in self.last_words if words.error]

    @property
    def ran_out(self) -> bool:
        """Whether it died of GPU memory. Some frameworks print the error and exit with 1."""
        if self.ending.status <= 0 or self.signalled:
            return False
        is_silent = self.ending.status == 1 and not self.errors
        caught = is_silent and any(words.ooms for words in self.last_words)
        return caught or any(map(tells_of_gpu_memory, self.errors))

    @property
    def is_pageable(self) -> bool:
        """Whether it ran out in a PyTorch that can be paged, rather than in another library."""
        told = [error for error in self.errors if tells_of_gpu_memory(error)]
        is_torch = not told or any(map(tells_of_torch_memory, told))
        can_page = not self.unpaged and any(words.pageable for words in self.last_words)
        return self.ran_out and is_torch and can_page

    @property
    def room(self) -> int:
        """What programs outside the ledger left of each of its cards, as it got them."""
        outside = self._claim.entry.outside
        rooms = (nvml.cards()[uuid].total - outside.get(uuid, 0) for uuid in self.grant.cards)
        return min(rooms, default=0)

    def usage(self, state: State) -> Usage:
        monitor, ending = self.monitor, self.ending
        leases = self._has_members and not self._uses_card_itself
        # A program that pages by itself will do so again, with no help from the launcher.
        paging = self.paging if self.is_paged and not leases else None
        return Usage(
            seconds=self.seconds,
            cpu_seconds=max(monitor.cpu_seconds, ending.cpu_seconds),
            memory=max(monitor.peak_memory, ending.biggest_process - monitor.peak_mapped),
            gpus=len(self.grant.cards),
            gpu_memory=max([monitor.peak_gpu_memory, *(words.peak for words in self.last_words)]),
            succeeded=state == "finished",
            from_start=not (self.record.resumes or self._estimator.began_midway),
            leases=leases,
            ran_out_at=min(self.grant.cards.values(), default=0) if self.ran_out else None,
            pageable=self.is_pageable,
            needed_gpu_memory=0 if paging is None else paging.needed_bytes,
        )

    def _pause(self) -> float:
        due = self.monitor.due if self._trace is None else min(self.monitor.due, self._trace.due)
        return min(_LISTEN_S, due - time.monotonic())

    def _note_signals(self) -> None:
        while self.tree.signals:
            self.signalled[self.tree.signals.pop(0)] = time.monotonic()

    def _sample(self) -> None:
        monitor = self.monitor
        if self._uses_card_itself or not self.grant.cards:
            monitor.sample(self.tree.root)
            return
        covered = self._covered()
        monitor.sample(self.tree.root)
        total = min(nvml.cards()[uuid].total for uuid in self.grant.cards)
        # A context outlasts a lease.
        beyond = monitor.gpu_memory - nvml.context_bytes(total)
        self._uses_card_itself = beyond > covered and beyond > self._covered()

    def _covered(self) -> int:
        """The GPU memory that leases and jobs inside this one have reserved."""
        with suppress(LedgerError):
            members = [entry for entry in self._claim.others() if entry.parent == self.record.id]
            self._has_members |= bool(members)
            return sum(sum(e.grant.cards.values()) + sum(e.base.values()) for e in members)
        return 0

    def _listen(self) -> bool:
        """Take in the job's progress. True if it is the first of this run."""
        now, before = time.monotonic(), self._estimator.latest
        reading = progress.read(self.record.folder)
        if reading is not None and reading != before:
            # The file's time is exact, unless it comes from a file server with another clock.
            when = max(self._listened_at, now - (time.time() - reading.written))
            self._estimator.note(when, reading)
            if before is None or reading.done != before.done:
                self.monitor.note_activity()
        self._listened_at = now
        return before is None and reading is not None

    def _hear_of_paging(self) -> None:
        folder, cards = self.record.folder, self.grant.cards
        if not (cards or self.is_paged):
            return
        if self.is_paged and not self.unpaged and (path := folder / UNPAGED_FILE).is_file():
            with suppress(OSError, documents.Unusable):
                text = documents.contents(path, _MOST_REPORT_BYTES).decode(errors="replace")
                self.unpaged = brief(text) or "it gave no cause"
                self._say(f"running unpaged: {self.unpaged}")
        context = nvml.context_bytes(max((nvml.cards()[uuid].total for uuid in cards), default=0))
        self.paging = paging_reports.total(folder, len(cards), context) or self.paging
        if self._trace is not None and self.paging is not None:
            self._trace.note_paging(self.paging)

    def _publish(self) -> None:
        now, monitor, estimator = time.monotonic(), self.monitor, self._estimator
        is_waiting = self._claim.entry.request is not None
        if is_waiting:
            monitor.note_activity()
        forecast = None if monitor.is_stalled or is_waiting else estimator.forecast(now)
        ends = None if forecast is None else [min(now + s, _LONGEST_S) for s in forecast]
        report = Report(
            started=monitor.began,
            cores=round(monitor.cores, 2),
            memory=monitor.memory,
            stalled=monitor.is_stalled,
            progress=self._restored if estimator.latest is None else estimator.fraction,
            ends=None if ends is None else (ends[0], ends[1], ends[2]),
            paging=self.paging,
        )
        with suppress(LedgerError):  # A report is not worth a running job.
            self._claim.publish(announce=False, report=report)

    def _mind_gate(self) -> None:
        """Reserve its card for a job that was not expected to use it, but does."""
        folder, claim = self.record.folder, self._claim
        is_blocked = (folder / child.ASK_FILE).exists()
        if not (is_blocked or self._uses_card_itself):
            return
        self._uses_card_itself = True
        cards, lent = tuple(self.grant.cards), self._lent
        nbytes = self.plan.part_of_card
        outcome = claim.attempt(
            Request(len(lent.cores), lent.cores, lent.memory, len(cards), cards, gpu_memory=nbytes)
        )
        if isinstance(outcome, Grant):
            self._is_gated = False
            self.monitor.grant = self.grant
            (folder / f"{child.ANSWER_PREFIX}{min(outcome.cards.values())}").touch(0o600)
            return
        if is_blocked and (self.grant.cores or self.grant.memory):
            # Whoever has the card may be waiting for these.
            self._lent = self.grant
            claim.publish(grant=Grant(cards=self.grant.cards, slot=self.grant.slot))
        if not self._told:
            self._told = claim.entry.reason
            self._say(f"it has begun to use a GPU, and is waiting for {self._told}")


def _start(launch: Launch, inbox: Inbox, lock: int | None) -> Tree:
    if hasattr(os, "fork"):
        from trimtab.jobs.keeper import KeptTree

        return KeptTree(launch, inbox, lock)
    from trimtab.jobs.plain_tree import PlainTree

    return PlainTree(launch, inbox)
