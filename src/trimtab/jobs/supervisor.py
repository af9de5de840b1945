"""Takes a job through its life: queue, run, learn, and perhaps try again."""

import os
import select
import signal
import stat
import sys
import time
from contextlib import suppress
from statistics import median

from msgspec.structs import replace

from trimtab.history import RUNS_KEPT, History, Usage
from trimtab.jobs import planning, progress, summary
from trimtab.jobs.asking import Asking
from trimtab.jobs.attempt import Attempt
from trimtab.jobs.launcher import (
    CANNOT_RUN,
    NOT_FOUND,
    RAN_TOO_LONG,
    WAITED_TOO_LONG,
    Launcher,
    Stopped,
)
from trimtab.jobs.planning import Plan
from trimtab.jobs.records import Record, State
from trimtab.jobs.signals import CUTTING_OFF, SPREAD_S
from trimtab.jobs.sweeps import Member
from trimtab.jobs.tree import Tree
from trimtab.ledger.claim import RETURN_S, Claim
from trimtab.ledger.entries import Report
from trimtab.units import format_duration, format_size

#: A reason for waiting that keeps changing is repeated this seldom.
_RETELL_S = 30.0
#: A job that ends this soon after a signal is taken to have ended of it. systemd allows as much.
_OBEYS_S = 90.0
#: A sweep's next job forks as it waits, since that takes a tenth of a short job's time. After so
#: long, the memory is worth more.
_SPARE_S = 1.0


class Supervisor(Launcher):
    def __init__(self, record: Record, claim: Claim, environment: dict[str, str]) -> None:
        """Raises UsageError if the job could never start."""
        super().__init__(record, claim)
        self._history, self._environment = History(), environment
        self._is_member = isinstance(record, Member)
        self._plan = self._make_plan()
        self._queued, self._unpaged = 0.0, ""
        #: Processes that are ready to start its command, and until when they are kept.
        self._spare: Tree | None = None
        self._spare_until = 0.0
        self._is_plan_stale = bool(record.after)

    def _make_plan(self) -> Plan:
        record, limits = self._record, self._record.limits
        slot = self._claim.entry.name if record.named or limits.max_concurrent else ""
        self._runs, self._own_runs = self._history.load_runs(record.key, RUNS_KEPT), []
        if isinstance(record, Member):
            self._own_runs = self._history.load_runs(record.own_key, RUNS_KEPT)
            self._runs = self._own_runs or self._runs
            limits = planning.for_sweep(limits, self._runs, record.sweep.count)
            slot = slot or f"sweep {record.sweep.id}"
        return planning.plan(limits, slot, self._runs, self._claim, self._environment)

    def _work(self) -> tuple[State, int]:
        record = self._record
        plan = self._make_plan() if self._is_plan_stale else self._plan
        for note in plan.notes:
            self._say(note)
        stdin = _Input()
        tries_left, record.seconds = record.limits.retries or 0, None
        while True:
            attempt = self._attempt(self._queue(plan))
            usage = attempt.usage(state := self._outcome(attempt))
            record.paging, record.seconds = attempt.paging, (record.seconds or 0) + attempt.seconds
            verdict = "was cut off" if state == "open" else state
            lines = summary.remarks(attempt, usage)
            if state != "finished" or not self._is_member:
                lines = summary.figures(attempt, usage, verdict, self._queued) + lines
            self._claim.give_back()  # The next job need not wait for the rest.
            attempt.tree.close()
            self._learn(usage)
            for line in lines:
                self._say(line)
            if attempt.is_over_time:
                return state, RAN_TOO_LONG
            next_plan = None
            if state == "failed":
                next_plan = planning.after_running_out(
                    attempt.plan, usage, record.limits, tries_left
                )
            if next_plan is not None and not stdin.rewind():
                self._say("not tried again, since what it read from its input is gone")
                next_plan = None
            if next_plan is None:
                return state, attempt.ending.status
            plan, tries_left = next_plan, tries_left - 1
            nbytes = plan.request.gpu_memory
            self._say(f"trying again {f'with {format_size(nbytes)}' if nbytes else 'on the CPU'}")

    def _new_tree(self) -> Tree:
        if sys.platform == "win32":
            from trimtab.jobs.windows_tree import WindowsTree

            return WindowsTree(self._inbox)
        from trimtab.jobs.keeper import KeptTree

        return KeptTree(self._record.cancel_file, self._inbox, self._claim.file.fd)

    def _rest(self, seconds: float) -> None:
        if time.monotonic() > self._spare_until:
            self._drop_spare()
        super()._rest(seconds)

    def _drop_spare(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None

    def _close(self) -> None:
        record = self._record
        self._drop_spare()
        if record.state == "failed" and record.resumes and not (self._has_run or self._is_member):
            record.state = "open"  # It is no less cut off than before.
        super()._close()

    def _learn(self, usage: Usage) -> None:
        record = self._record
        self._history.save_run(record.key, usage)
        # One that is unlike the rest of its sweep has a history of its own from then on.
        if isinstance(record, Member) and (self._own_runs or usage.ran_out_at is not None):
            self._history.save_run(record.own_key, usage)

    def _queue(self, plan: Plan) -> Plan:
        """Wait for a grant, and return the plan that it is for."""
        began, limits, claim = time.monotonic(), self._record.limits, self._claim
        fraction = progress.kept(self._record.folder)
        lasts = median(d) * (1 - (fraction or 0)) if (d := self._durations(plan)) else None
        report = Report(progress=fraction, lasts=lasts)
        claim.publish(announce=False, report=report, priority=limits.priority or 0)
        self._rest(0)
        if self._is_member:
            with suppress(OSError):
                self._spare, self._spare_until = self._new_tree(), began + _SPARE_S
        told_at = -_RETELL_S

        def tell(reason: str) -> None:
            nonlocal told_at
            hint = f" ({plan.hint})" if plan.hint and "gpu" in claim.entry.short else ""
            self._news(reason + hint)
            if time.monotonic() - told_at > _RETELL_S and not self._is_member:
                told_at = time.monotonic()
                self._say(f"waiting for {reason}{hint}")

        patience = plan.patience
        while True:
            claim.entry = replace(claim.entry, gpu_range=plan.gpu_range)
            asking = Asking(plan.request, self._say, makes_do=plan.is_guess and patience is None)
            if claim.wait(plan.request, patience, tell, pause=self._rest, adapt=asking) is not None:
                break
            waited = f"waited {format_duration(time.monotonic() - began)} for {claim.entry.reason}"
            is_its_turn = not (self._is_member and {"slot", "cores"}.intersection(claim.lacking))
            if limits.fallback and plan.request.gpus and "gpu" in claim.lacking and is_its_turn:
                self._say(f"running on the CPU: {waited}")
                plan, patience = plan.on_cpu(), limits.wait
            elif limits.wait is not None and not self._waits_for_its_sweep():
                raise Stopped("failed", WAITED_TOO_LONG, f"gave up: {waited}")
            else:
                patience = max(patience or 0, RETURN_S)
        if claim.entry.gpu_range is not None:
            claim.publish(gpu_range=None)  # It can give nothing back until its pager runs.
        self._check_stop()
        self._queued = time.monotonic() - began
        return plan

    def _waits_for_its_sweep(self) -> bool:
        sweep = self._claim.entry.sweep
        return bool(sweep) and any(entry.sweep == sweep for entry in self._claim.others())

    def _attempt(self, plan: Plan) -> Attempt:
        attempt = Attempt(
            self._record, plan, self._claim, self._durations(plan), self._say, self._unpaged
        )
        if attempt.is_paged and plan.paging_cause:
            self._say(f"it is paged, since {plan.paging_cause}; --no-page turns that off")
        try:
            processes, self._spare = self._spare or self._new_tree(), None
            attempt.start(processes, self._queued)
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            # The program itself was found before it was queued.
            cause = "it or its interpreter is missing" if status == NOT_FOUND else error.strerror
            why = f"cannot run {self._record.command[0]!r}: {cause}"
            raise Stopped("failed", status, why) from None
        self._has_run = True
        self._news("")
        attempt.finish()
        self._unpaged = attempt.unpaged
        return attempt

    def _outcome(self, attempt: Attempt) -> State:
        status, now = attempt.ending.status, time.monotonic()
        fatal = {-status, status - 128}
        received = [
            n for n, when in attempt.signalled.items() if now - when < _OBEYS_S or n in fatal
        ]
        if self._record.is_cancelled:
            return "cancelled"
        if attempt.is_over_time:
            return "failed"
        if not received and fatal & CUTTING_OFF:
            time.sleep(SPREAD_S)  # In a shutdown, the launcher's turn may be yet to come.
            received += self._inbox.take()
        if CUTTING_OFF.intersection(received):
            return "open"  # Even with status 0, as from a program that saves and leaves.
        if signal.SIGINT in received and status:
            return "cancelled"
        return "failed" if status else "finished"

    def _durations(self, plan: Plan) -> list[float]:
        return planning.durations(self._runs, on_gpu=bool(plan.request.gpus))


class _Input:
    """Standard input, as far as another try needs it."""

    def __init__(self) -> None:
        self._offset: int | None = None
        self._is_fed = self._has_data()
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(0).st_mode):
                self._offset = os.lseek(0, 0, os.SEEK_CUR)

    def rewind(self) -> bool:
        if self._offset is not None:
            os.lseek(0, self._offset, os.SEEK_SET)
        return not (self._is_fed or self._has_data())

    def _has_data(self) -> bool:
        with suppress(OSError):
            if stat.S_ISFIFO(os.fstat(0).st_mode):
                if sys.platform == "win32":
                    from trimtab.devices import windows

                    return windows.has_data(0)
                poll = select.poll()
                poll.register(0, select.POLLIN)
                return any(events & select.POLLIN for _, events in poll.poll(0))
        return False
