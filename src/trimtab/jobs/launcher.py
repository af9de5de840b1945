"""What a job's supervisor and a sweep's runner have in common."""

import abc
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from trimtab.errors import TrimtabError
from trimtab.jobs import outcomes, records
from trimtab.jobs.records import Record, State
from trimtab.jobs.signals import CUTTING_OFF, Inbox, name_of
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import MAX_REASON, Report
from trimtab.units import printable

#: Exit statuses of the launcher's own: EX_TEMPFAIL, that of `timeout`, and a shell's two.
WAITED_TOO_LONG, RAN_TOO_LONG, CANNOT_RUN, NOT_FOUND = 75, 124, 126, 127

#: It hears why the job has to wait, once it has its place, and an empty text as it starts.
News = Callable[[str], None]

_PAUSED_S = 0.5


class Stopped(Exception):
    """The job ended before it started."""

    def __init__(self, state: State, status: int, why: str) -> None:
        self.state, self.status, self.why = state, status, why


class Launcher(abc.ABC):
    def __init__(self, record: Record, claim: Claim) -> None:
        self._record, self._claim = record, claim
        self._has_run = False

    def run(self, inbox: Inbox, news: News = lambda reason: None) -> int:
        """The exit status, negative for a signal."""
        record, self._inbox, self._news = self._record, inbox, news
        self._orders = list(map(os.fspath, record.order_files))
        try:
            self._follow_others()
            record.state, record.exit_status = self._work()
        except Stopped as stopped:
            record.state, record.exit_status = stopped.state, stopped.status
            self._say(stopped.why)
        except TrimtabError as error:
            record.state, record.exit_status = "failed", 2
            self._say(str(error))
        try:
            self._close()  # Before its entry goes, or it would look cut off.
        except TrimtabError as error:
            self._say(str(error))
        self._claim.release()
        records.prune()
        return record.exit_status

    @abc.abstractmethod
    def _work(self) -> tuple[State, int]: ...

    def _close(self) -> None:
        self._record.close()

    def _follow_others(self) -> None:
        """Wait for the jobs that it comes after. One that was cut off may yet be resumed."""
        record, claim = self._record, self._claim

        def is_over(found: list[tuple[Record, outcomes.Outcome]]) -> bool:
            outcomes.check_dependencies(found)
            left = [(job, ended) for job, ended in found if ended in outcomes.UNFINISHED]
            if left:
                more = f", and {len(left) - 1} more" * (len(left) > 1)
                to_be = "be resumed and " * (left[0][1] == "interrupted")
                reason = f"{outcomes.label(left[0][0])} to {to_be}finish{more}"[:MAX_REASON]
                if reason != claim.entry.reason:
                    claim.publish(announce=False, reason=printable(reason)[:MAX_REASON])
                    self._tell(reason)
            return not left

        if record.after:
            try:
                outcomes.wait(outcomes.dependencies(record), is_over, self._rest)
            except TrimtabError as error:
                self._has_run = True  # Resuming it would not help.
                raise Stopped("failed", 2, str(error)) from None
            record.after = []
            record.save()
            claim.publish(announce=False, reason="")

    def _tell(self, reason: str) -> None:
        self._news(reason)
        self._say(f"waiting for {reason}")

    def _rest(self, seconds: float) -> None:
        """While it is queued. A paused job leaves the line, and goes on here once it is resumed."""
        self._inbox.wait(seconds)
        if not (self._inbox.has_any or any(map(os.path.exists, self._orders))):
            return
        self._check_stop()
        if self._record.is_paused:
            claim, entry = self._claim, self._claim.entry
            claim.stop_waiting()
            claim.publish(report=Report(paused=True))
            self._news("`trimtab resume`")
            while self._record.is_paused:
                self._inbox.wait(_PAUSED_S)
                self._check_stop()
            claim.publish(report=entry.report, reason=entry.reason)

    def _check_stop(self) -> None:
        if self._record.is_cancelled:
            raise Stopped("cancelled", -signal.SIGTERM, "cancelled while queued")
        for number in self._inbox.take():
            state: State = "open" if number in CUTTING_OFF else "cancelled"
            raise Stopped(state, -number, f"ended by {name_of(number)} while queued")

    def _say(self, text: str) -> None:
        with suppress(OSError):  # The terminal may have gone.
            line = printable(f"trimtab: {self._record.title}: {text}") + "\n"
            code_page = os.device_encoding(2) if os.name == "nt" else None  # Of a console.
            os.write(2, line.encode(code_page or "utf-8", "backslashreplace"))
