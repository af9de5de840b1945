"""Takes a job through its life: queue, run, learn, and perhaps try again."""

import os
import select
import signal
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median

from trimtab.errors import TrimtabError
from trimtab.history import History
from trimtab.jobs import planning, progress, records, summary
from trimtab.jobs.attempt import Attempt
from trimtab.jobs.planning import Plan
from trimtab.jobs.records import Record, State
from trimtab.jobs.signals import SPREAD_S, Inbox, name_of
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Report
from trimtab.units import format_duration, format_size, printable

#: Exit statuses of the launcher's own. The first is EX_TEMPFAIL, and the last two are a shell's.
WAITED_TOO_LONG, CANNOT_RUN, NOT_FOUND = 75, 126, 127

_RUNS_READ = 20
#: A reason for waiting that keeps changing is repeated this seldom.
_RETELL_S = 30.0
#: A job that ends this soon after a signal is taken to have ended of it. systemd allows as much.
_OBEYS_S = 90.0
#: These come of a shutdown or a lost connection, so the job can be resumed.
_CUTTING_OFF = {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}


class _Stopped(Exception):
    """The job ended before it started."""

    def __init__(self, state: State, status: int, why: str) -> None:
        self.state, self.status, self.why = state, status, why


class Supervisor:
    def __init__(self, record: Record, claim: Claim, environment: dict[str, str]) -> None:
        """Raises UsageError if the job could never start."""
        self._record, self._claim, self._history = record, claim, History()
        self._runs = self._history.load_runs(record.key, _RUNS_READ)
        slot = claim.entry.name if record.named or record.limits.max_concurrent else ""
        self._plan = planning.plan(record.limits, slot, self._runs, claim, environment)
        self._queued, self._has_run, self._unpaged = 0.0, False, ""

    def run(self, inbox: Inbox, in_line: Callable[[], None] = lambda: None) -> int:
        """The exit status, negative for a signal. `in_line` is called once it has its place."""
        record, self._inbox, self._in_line = self._record, inbox, in_line
        try:
            record.state, record.exit_status = self._attempts()
        except _Stopped as stopped:
            record.state, record.exit_status = stopped.state, stopped.status
            self._say(stopped.why)
        except TrimtabError as error:
            record.state, record.exit_status = "failed", 2
            self._say(str(error))
        if record.state == "failed" and record.resumes and not self._has_run:
            record.state = "open"  # It is no less cut off than before.
        if record.state != "open":
            record.environment = {}
        try:
            record.save()  # Before its entry goes, or it would look cut off.
        except TrimtabError as error:
            self._say(str(error))
        self._claim.release()
        records.prune()
        return record.exit_status

    def _attempts(self) -> tuple[State, int]:
        record, plan = self._record, self._plan
        for note in plan.notes:
            self._say(note)
        stdin = _Input()
        tries_left = record.limits.retries or 0
        while True:
            attempt = self._attempt(self._queue(plan))
            usage = attempt.usage(state := self._outcome(attempt))
            self._history.save_run(record.key, usage)
            record.paging = attempt.paging
            verdict = "was cut off" if state == "open" else state
            for line in summary.lines(attempt, usage, verdict, self._queued):
                self._say(line)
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
            self._claim.give_back()

    def _queue(self, plan: Plan) -> Plan:
        """Wait for a grant, and return the plan that it is for."""
        began, limits, claim = time.monotonic(), self._record.limits, self._claim
        earlier = progress.read(self._record.folder)
        fraction = earlier.fraction if earlier and earlier.source != "call" else None
        lasts = median(d) * (1 - (fraction or 0)) if (d := self._durations(plan)) else None
        claim.publish(announce=False, report=Report(progress=fraction, lasts=lasts))
        told_at = -_RETELL_S

        def tell(reason: str) -> None:
            nonlocal told_at
            self._in_line()
            if time.monotonic() - told_at > _RETELL_S:
                told_at = time.monotonic()
                hint = f" ({plan.hint})" if plan.hint and "gpu" in claim.entry.short else ""
                self._say(f"waiting for {reason}{hint}")

        patience = plan.patience
        while claim.wait(plan.request, patience, tell, pause=self._pause) is None:
            waited = f"waited {format_duration(time.monotonic() - began)} for {claim.entry.reason}"
            if limits.fallback and plan.request.gpus and "gpu" in claim.lacking:
                self._say(f"running on the CPU: {waited}")
                plan, patience = plan.on_cpu(), limits.wait
            elif limits.wait is not None:
                raise _Stopped("failed", WAITED_TOO_LONG, f"gave up: {waited}")
        self._in_line()
        self._pause(0)
        self._queued = time.monotonic() - began
        return plan

    def _pause(self, seconds: float) -> None:
        self._inbox.wait(seconds)
        if self._record.cancel_file.exists():
            raise _Stopped("cancelled", -signal.SIGTERM, "cancelled while queued")
        for number in self._inbox.take():
            state: State = "open" if number in _CUTTING_OFF else "cancelled"
            raise _Stopped(state, -number, f"ended by {name_of(number)} while queued")

    def _attempt(self, plan: Plan) -> Attempt:
        attempt = Attempt(
            self._record, plan, self._claim, self._durations(plan), self._say, self._unpaged
        )
        if attempt.is_paged and plan.paging_cause:
            self._say(f"it is paged, since {plan.paging_cause}; --no-page turns that off")
        try:
            attempt.start(self._inbox, self._queued)
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            # The program itself was found before it was queued.
            cause = "it or its interpreter is missing" if status == NOT_FOUND else error.strerror
            why = f"cannot run {self._record.command[0]!r}: {cause}"
            raise _Stopped("failed", status, why) from None
        self._has_run = True
        attempt.finish()
        self._unpaged = attempt.unpaged
        return attempt

    def _outcome(self, attempt: Attempt) -> State:
        status, now = attempt.ending.status, time.monotonic()
        received = [number for number, when in attempt.signalled.items() if now - when < _OBEYS_S]
        if self._record.cancel_file.exists():
            return "cancelled"
        if not received and {-status, status - 128} & _CUTTING_OFF:
            time.sleep(SPREAD_S)  # In a shutdown, the launcher's turn may be yet to come.
            received += self._inbox.take()
        if _CUTTING_OFF.intersection(received):
            return "open"  # Even with status 0, as from a program that saves and leaves.
        if signal.SIGINT in received and status:
            return "cancelled"
        return "failed" if status else "finished"

    def _durations(self, plan: Plan) -> list[float]:
        return planning.durations(self._runs, on_gpu=bool(plan.request.gpus))

    def _say(self, text: str) -> None:
        with suppress(OSError):  # The terminal may have gone.
            line = f"trimtab: {self._claim.entry.name}: {printable(text)}\n"
            os.write(2, line.encode(errors="backslashreplace"))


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
            if sys.platform != "win32" and stat.S_ISFIFO(os.fstat(0).st_mode):
                poll = select.poll()
                poll.register(0, select.POLLIN)
                return any(events & select.POLLIN for _, events in poll.poll(0))
        return False
