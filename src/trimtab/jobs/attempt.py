"""One run of a job's command, from its grant until all its processes have gone."""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import psutil

from trimtab import documents, reporting
from trimtab.devices import nvml, visible
from trimtab.devices.errors import paging_could_cure, tells_of_gpu_memory
from trimtab.history import Usage
from trimtab.jobs import batch, environment, paging_reports, progress, tree
from trimtab.jobs.boot import _trimtab_child as child
from trimtab.jobs.boot._trimtab_cards import OVERRIDE_FILE
from trimtab.jobs.boot._trimtab_paging import UNPAGED_FILE
from trimtab.jobs.eta import Estimator
from trimtab.jobs.holding import Holding
from trimtab.jobs.intercept import ACCOUNT_VARIABLE
from trimtab.jobs.monitor import Monitor
from trimtab.jobs.planning import Plan
from trimtab.jobs.records import Record, State
from trimtab.jobs.signals import CUTTING_OFF
from trimtab.jobs.tree import Ending, Launch, Tree
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import MOST_PROCESSES, Bytes, Grant, Report
from trimtab.ledger.files import LedgerError
from trimtab.ledger.paging import Paging
from trimtab.units import brief

if TYPE_CHECKING:
    from trimtab.jobs.intercept.account import Account
    from trimtab.jobs.tracing import JobTrace

#: How often progress is read, and a job that has yet to reserve a card is heard.
_LISTEN_S = 0.25
_ENDING = {signal.SIGINT, *CUTTING_OFF}
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, getattr(signal, "SIGTRAP", 0)}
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
    #: It had imported a library that can use GPUs.
    knows_of_gpus: bool = False
    #: If its limit could change, what that was when an allocation last failed.
    failed_at: Bytes = 0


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
        #: None unless it is intercepted.
        self.account: Account | None = None
        #: The account shows an allocation that failed, and that nothing made up for.
        self.lacked_memory = False
        self.seconds = 0.0
        self.is_paged = plan.pages(claim.entry.grant)
        #: None until pages move, whether the launcher or the program asked for that.
        self.paging: Paging | None = None
        #: Why one of its processes could not be paged, in this attempt or one before it.
        self.unpaged = unpaged
        #: When the launcher last got each signal.
        self.signalled: dict[int, float] = {}
        self._claim, self._say = claim, say
        self.is_over_time = False
        self._has_warned = self._has_seen_srun = False
        #: While it is paused: its processes, and since when. And how long earlier pauses took.
        self._stopped: list[psutil.Process] | None = None
        self._paused_at = self._paused_s = 0.0
        #: It has been told to end during a pause; and when it last looked for such signals.
        self._is_saving, self._obeyed_at = False, 0.0
        self._trace: JobTrace | None = None
        #: Leases or jobs have been seen inside it; and GPU memory that none of them covers.
        self._has_members = self._uses_card_itself = False
        # Until the job reports again, it is taken to be where it was.
        self._restored = claim.entry.report.progress
        self._estimator = Estimator(() if self._restored else durations, time.monotonic())
        self._listened_at = time.monotonic()

    @property
    def grant(self) -> Grant:
        return self._claim.entry.grant

    def start(self, processes: Tree, queued_s: float) -> None:
        """Raises OSError if the command cannot be run."""
        record = self.record
        progress.clear(record.folder)
        for stale in record.folder.glob("gpu-*"):
            stale.unlink()
        self._holding = Holding(record, self.plan, self._claim, self._say)
        # Like any other child, a job inside an intercepted one is intercepted unless it says no.
        asked = record.limits.intercept
        if asked or (asked is None and ACCOUNT_VARIABLE in os.environ):
            self.account = self._open_account()
        limit = self._holding.limit.nbytes
        variables = environment.for_job(
            self.plan, self.grant, record.folder, record.limits.memory, limit, self.account
        )
        self.monitor = Monitor(self.grant)
        if record.trace is not None:
            from trimtab.jobs import tracing

            variables[reporting.TRACE_VARIABLE] = str(tracing.companion(record))
            fell_back, intercept = self.plan.fell_back, self.account is not None
            self._trace = tracing.JobTrace(
                record, self.monitor, queued_s, fell_back=fell_back, intercept=intercept
            )
        self.tree = processes
        self._publish()  # First, so that it is looked for if the launcher is killed at once.
        processes.start(Launch(record.command, variables, self.grant.cores))

    def finish(self) -> None:
        monitor, trace = self.monitor, self._trace
        while (ending := self.tree.wait(self._rest())) is None:
            self._note_signals()
            if trace is not None and time.monotonic() >= trace.due:
                trace.sample(self.tree.root)
            is_first_news = self._listen()
            if time.monotonic() >= monitor.due:
                self._sample()
                self._hear_of_paging()
                self._warn_of_cards()
                self._look_for_srun()
                self._publish()
            else:
                monitor.glance(self.tree.root)
                if is_first_news:
                    self._publish()
            with suppress(LedgerError):
                self._steer()
            if self.account is not None:
                self.account.hold_to(self._limit)
        self._note_signals()
        monitor.finish()
        self.ending: Ending = ending
        self.seconds = self._running_s
        self._hear_last_words()
        self._hear_of_paging()
        self._warn_of_cards()
        if trace is not None:
            trace.finish(
                ran_out=self.ran_out, failed=ending.status != 0, could_page=self.could_page
            )

    @property
    def errors(self) -> list[str]:
        return [words.error for words in self.last_words if words.error]

    @property
    def knows_of_gpus(self) -> bool:
        return self._has_warned or any(words.knows_of_gpus for words in self.last_words)

    @property
    def ran_out(self) -> bool:
        """Whether it died of GPU memory. Some frameworks print the error and exit with 1."""
        if not self.ending.status or self.signalled or self._was_ended:
            return False
        # Compiled programs fail of it in any way: by `abort`, or by using the null pointer.
        if self.ending.status < 0:
            return self.lacked_memory and -self.ending.status in _CRASHES
        is_silent = self.ending.status == 1 and not self.errors
        caught = is_silent and any(words.ooms for words in self.last_words)
        return caught or self.lacked_memory or any(map(tells_of_gpu_memory, self.errors))

    @property
    def is_pageable(self) -> bool:
        """Whether it ran out in a PyTorch that can be paged, rather than in another library."""
        told = [error for error in self.errors if tells_of_gpu_memory(error)]
        is_torch = not told or any(map(paging_could_cure, told))
        can_page = not self.unpaged and any(words.pageable for words in self.last_words)
        return self.ran_out and is_torch and can_page and not self.lacked_memory

    @property
    def could_page(self) -> bool:
        """Whether `--page` is worth suggesting."""
        return self.is_pageable and self.record.limits.page is None and not self.is_paged

    @property
    def room(self) -> int:
        """What programs outside the ledger left of each of its cards, as it got them."""
        outside = self._claim.entry.outside
        rooms = (nvml.cards()[uuid].total - outside.get(uuid, 0) for uuid in self.grant.cards)
        return min(rooms, default=0)

    def usage(self, state: State) -> Usage:
        monitor, ending = self.monitor, self.ending
        held = min(self.grant.cards.values(), default=0)
        limit = max([words.failed_at for words in self.last_words], default=0)
        if self.account is not None and self.lacked_memory:
            limit = max(limit, self.account.failed_at)
        limit = limit or self._holding.limit.nbytes
        leases = self._has_members and not self._uses_card_itself
        # A program that pages by itself will do so again, with no help from the launcher.
        paging = self.paging if self.is_paged and not leases else None
        return Usage(
            seconds=self.seconds,
            cpu_seconds=max(monitor.cpu_seconds, ending.cpu_seconds),
            memory=max(monitor.peak_memory, ending.biggest_process - monitor.peak_mapped),
            gpus=len(self.grant.cards),
            gpu_memory=max([self._peak_gpu_memory, *(words.peak for words in self.last_words)]),
            succeeded=state == "finished",
            from_start=not (self.record.resumes or self._estimator.began_midway),
            leases=leases,
            ran_out_at=max(limit, held) if self.ran_out else None,
            pageable=self.is_pageable,
            needed_gpu_memory=0 if paging is None else paging.needed_bytes,
        )

    @property
    def _peak_gpu_memory(self) -> int:
        return max(self.monitor.peak_gpu_memory, 0 if self.account is None else self.account.peak)

    @property
    def _limit(self) -> int:
        """For all its processes together. A pager's limit falls before its job's grant does."""
        return max(self._holding.limit.nbytes, min(self.grant.cards.values(), default=0))

    def _open_account(self) -> "Account":
        from trimtab.jobs.intercept.account import Account  # Only now, to keep launches quick.

        cards, limit = self.grant.cards, self._holding.limit
        # Programs keep the card's size and take fractions of it, so it cannot follow the limit.
        total = max(limit.most, self.plan.most_gpu_memory if self.plan.is_guess else 0)
        size = min((nvml.cards()[uuid].total for uuid in cards), default=0)
        context = min(nvml.context_bytes(size), (total or size) // 2)
        account = Account(self.record.folder, cards, total, context)
        account.hold_to(self._limit)
        limit.on_change = account.allow
        return account

    def _hear_last_words(self) -> None:
        in_torch = set()
        for path in self.record.folder.glob(f"{child.REPORT_PREFIX}*"):
            with suppress(OSError, documents.Unusable):
                words = documents.convert(documents.parse(path, _MOST_REPORT_BYTES), LastWords, 1)
                self.last_words.append(words)
                if words.torch:
                    in_torch.add(path.name.removeprefix(child.REPORT_PREFIX))
        if self.account is not None:
            # PyTorch and its pager recover in ways that only their own last words can tell.
            self.lacked_memory = any(str(pid) not in in_torch for pid in self.account.failed)
            self.account.close()

    @property
    def _was_ended(self) -> bool:
        return self.is_over_time or self.record.is_cancelled

    @property
    def _running_s(self) -> float:
        until = time.monotonic() if self._stopped is None else self._paused_at
        return until - self.monitor.began - self._paused_s

    @property
    def _time_left(self) -> float:
        if (limit := self.record.limits.time) is None or self._was_ended:
            return math.inf
        return limit - (self.record.seconds or 0) - self._running_s

    def _rest(self) -> float:
        due = self.monitor.due if self._trace is None else min(self.monitor.due, self._trace.due)
        left = self._time_left if self._stopped is None else math.inf
        return min(_LISTEN_S, self._holding.patience, due - time.monotonic(), left)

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
        elif reading is None:
            self._estimator.end_bar()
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
        if is_waiting := is_waiting or self._stopped is not None:
            monitor.note_activity()
        forecast = None if monitor.is_stalled or is_waiting else estimator.forecast(now)
        ends = None if forecast is None else [min(now + s, _LONGEST_S) for s in forecast]
        report = Report(
            started=monitor.began,
            cores=round(monitor.cores, 2),
            memory=monitor.memory,
            stalled=monitor.is_stalled,
            paused=self._stopped is not None and self.record.is_paused,
            gpu_busy=round(monitor.gpu_busy, 2),
            progress=self._restored if estimator.latest is None else estimator.fraction,
            ends=None if ends is None else (ends[0], ends[1], ends[2]),
            paging=self.paging,
            processes=tuple(member.pid for member in monitor.members[:MOST_PROCESSES]),
        )
        with suppress(LedgerError):  # A report is not worth a running job.
            self._claim.publish(announce=False, report=report)

    def _warn_of_cards(self) -> None:
        if self._has_warned or not (self.grant.cards or self.plan.hides_cards):
            return
        others = (uuid for uuid in nvml.cards() if uuid not in self.grant.cards)
        if (setting := self._override()) is not None:
            indices = ", ".join(str(nvml.cards()[uuid].index) for uuid in self.grant.cards)
            has = f"keeps to the job's GPU {indices}" if indices else "the job has no card"
            self._say(f"it sets {visible.VARIABLE} to {brief(setting)!r}, but {has}")
            self._has_warned = True
        elif stray := next((u for u in others if self.monitor.is_on(u, self.tree.root)), None):
            self._say(
                f"it uses GPU {nvml.cards()[stray].index}, which it has not reserved; if it sets"
                f" {visible.VARIABLE}, take that out"
            )
            self._has_warned = True

    def _look_for_srun(self) -> None:
        if batch.has_srun(self.monitor.members):
            self.monitor.note_activity()  # Its tasks may be busy, so it has not stalled.
            if not self._has_seen_srun:
                self._say(f"its figures leave out what srun runs: {batch.ABOUT_SRUN}")
            self._has_seen_srun = True

    def _override(self) -> str | None:
        """What the program has chosen, if that would have given it other cards."""
        with suppress(OSError, documents.Unusable):
            if (path := self.record.folder / OVERRIDE_FILE).is_file():
                setting = documents.contents(path, _MOST_REPORT_BYTES).decode(errors="replace")
                seen = visible.parse(setting, nvml.cards().values())
                if seen.problem or any(card.uuid not in self.grant.cards for card in seen.cards):
                    return setting or None
        return None

    def _steer(self) -> None:
        """Obey the user, and the limit on its time, and keep its grant in step with its needs."""
        record, holding = self.record, self._holding
        is_cancelled = record.is_cancelled
        self.is_over_time |= self._time_left <= 0
        has_signal = max(self.signalled.get(number, 0) for number in _ENDING) > self._obeyed_at
        # Python cannot be interrupted while an operator or a call to the driver waits for memory.
        in_driver = self.account is not None and self.account.is_waited_for
        is_stuck = has_signal and signal.SIGINT in self.signalled
        is_stuck = is_stuck and (holding.is_blocked or in_driver)
        if is_cancelled or self.is_over_time or is_stuck:
            self.tree.end()
        self._obeyed_at, is_paused = time.monotonic(), record.is_paused
        self._is_saving = is_paused and (self._is_saving or has_signal)
        is_ending = is_cancelled or self.is_over_time or self._is_saving
        if is_ending and self._stopped is not None:
            holding.forgo_cores()  # It needs to run in order to save.
            holding.take_back()
            self._go_on()
        elif is_paused and not is_ending:
            self._pause()
        elif self._stopped is not None:
            if holding.take_back():
                self._go_on()
            elif self._claim.entry.report.paused:
                self._publish()
        elif holding.is_gated:
            if (is_blocked := holding.limit.is_asked_for) or self._uses_card_itself:
                self._uses_card_itself = True
                holding.reserve_card(is_blocked=is_blocked)
        else:
            needed = 0 if self.paging is None else self.paging.needed_bytes
            holding.peak = max(self._peak_gpu_memory, needed)
            holding.adjust()
        self.monitor.move(self.tree.root, self.grant)

    def _pause(self) -> None:
        if self._stopped is None:
            if not self._holding.empty_card():
                return
            self._stopped, self._paused_at = tree.stop(self.tree.root), time.monotonic()
        if not self._claim.entry.report.paused:
            self._holding.lend_cores()
            self._publish()

    def _go_on(self) -> None:
        if (stopped := self._stopped) is not None:
            self.monitor.move(self.tree.root, self.grant)
            if not self._was_ended:  # Otherwise they are woken as they are told to end.
                tree.let_go_on(stopped)
            paused_s, self._stopped = time.monotonic() - self._paused_at, None
            self._paused_s += paused_s
            self._estimator.skip(paused_s)
            self._publish()
