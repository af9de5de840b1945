"""Runs a sweep: starts a supervisor for each job in turn, which queues as any other job does.

Only the next job waits in the ledger. It is ready by the time that another ends.
"""

import os
import signal
import sys
import time
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from trimtab.devices import nvml
from trimtab.errors import TrimtabError
from trimtab.jobs import logs, outcomes, sweeps
from trimtab.jobs.launcher import Launcher
from trimtab.jobs.members import MemberProcess
from trimtab.jobs.records import Record, State
from trimtab.jobs.signals import CANCELLING, CUTTING_OFF, is_broken_pipe
from trimtab.jobs.supervisor import Supervisor
from trimtab.jobs.sweeps import Member, Row
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Report

if sys.platform == "win32":
    from trimtab.jobs.spawned_member import MOST_AT_ONCE, Process
else:
    from trimtab.jobs.forked_member import MOST_AT_ONCE, Process

_POLL_S = 1.0
#: Counting the table takes at most this share of a core.
_TALLY_COST = 0.01


@dataclass(slots=True)
class _Child:
    job: Member
    process: MemberProcess
    #: How far its logs had got before this run.
    logs: logs.Logs
    is_waiting: bool = True
    reason: str = ""
    is_wanted_again: bool = False


class Runner(Launcher):
    def __init__(self, record: Record, claim: Claim, *, shows_output: bool) -> None:
        """Raises UsageError if no job could ever start."""
        super().__init__(record, claim)
        Supervisor(sweeps.member(record, 0, "", Row()), claim, dict(os.environ))
        #: Whether somebody is watching, and gets each job's output as it ends.
        self._shows_output = shows_output
        self._pending: deque[int] = deque()
        #: By the pipe on which each says why it waits, and then that it has started.
        self._children: dict[int, _Child] = {}
        self._signal = 0
        self._has_told = self._has_lost_output = False
        self._is_counted, self._tally_due = False, 0.0

    def _work(self) -> tuple[State, int]:
        record = self._record
        self._values, self._has_run = sweeps.values(record), True
        nvml.close()
        # Without a terminal, Python would keep a job's output from its log until a buffer fills.
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        self._claim.publish(report=Report(started=time.monotonic()))
        self._read_table()
        self._count()
        self._news("")
        try:
            while self._children or (self._pending and not self._is_ending):
                self._step()
        finally:
            self._pass_on(signal.SIGTERM)
            while self._children:
                self._hear(next(iter(self._children)))
        sweeps.close(record)
        for line in outcomes.lines(record, outcomes.outcome(record, {})):
            self._say(line)
        return record.state, -self._signal or int(
            record.state != "finished" or self._has_lost_output
        )

    def _close(self) -> None:
        sweeps.close(self._record)
        super()._close()

    @property
    def _is_ending(self) -> bool:
        return bool(self._signal) or self._record.is_cancelled

    def _step(self) -> None:
        has_room = len(self._children) < MOST_AT_ONCE and not any(
            child.is_waiting and not child.job.pause_file.exists()
            for child in self._children.values()
        )
        count = len(self._children)
        while has_room and self._pending and len(self._children) == count and not self._is_ending:
            self._start(self._pending.popleft())
        self._count()
        if self._children:
            for pipe in self._inbox.wait(_POLL_S, *self._children):
                self._hear(pipe)
        for number in self._inbox.take():
            if number in CANCELLING:
                self._signal, self._record.state = number, "cancelled"
            elif number in CUTTING_OFF:
                self._signal = self._signal or number
            self._pass_on(number)
        if self._record.retry_file.exists() and not self._is_ending:
            self._read_table()
        self._explain_wait()

    def _read_table(self) -> None:
        self._record.retry_file.unlink(missing_ok=True)
        self._is_counted = False
        table = sweeps.rows(self._record)
        self._pending = deque(index for index, row in enumerate(table) if row.state == "open")

    def _count(self) -> None:
        """For other users, who cannot read the table."""
        if not self._is_counted and time.monotonic() >= self._tally_due:
            began, entry = time.thread_time(), self._claim.entry
            report = replace(entry.report, tally=sweeps.tally(sweeps.rows(self._record)))
            self._claim.publish(announce=False, report=report)
            self._is_counted = True
            self._tally_due = time.monotonic() + (time.thread_time() - began) / _TALLY_COST

    def _start(self, index: int) -> None:
        job = sweeps.member(self._record, index, self._values[index], Row()).reloaded()
        for child in self._children.values():
            if child.job.index == index:
                child.is_wanted_again = True  # It may have ended, and been retried, unheard.
                return
        if job.state != "open":
            return
        earlier = logs.Logs(job, from_end=True)
        try:
            process = Process(job)
        except OSError as error:
            raise TrimtabError(f"cannot start job {job.id}: {error.strerror}") from None
        self._children[process.news] = _Child(job, process, earlier)

    def _hear(self, pipe: int) -> None:
        child = self._children[pipe]
        if said := child.process.read():
            child.reason = said.decode(errors="replace").splitlines()[-1]
            child.is_waiting &= bool(child.reason)
            return
        self._children.pop(pipe).process.close()
        self._is_counted = False
        if child.is_wanted_again:
            self._pending.appendleft(child.job.index)
        elif child.job.reloaded().state == "open" and child.is_waiting and not self._is_ending:
            # It could not even queue, as on a full disk, and neither would the rest.
            self._say(f"job {child.job.id} was cut off before it started. {child.reason}".strip())
            self._pending.clear()
        if self._shows_output:
            try:
                child.logs.show()
            except OSError as error:
                self._shows_output = False
                if not is_broken_pipe(error):  # That is as after `| head`.
                    self._has_lost_output = True
                    logs_of = f"`trimtab logs {self._record.id}`"
                    self._say(f"cannot write its output: {error.strerror}; {logs_of} has it all")

    def _pass_on(self, number: int) -> None:
        """One that does not end the sweep would end a job that waits."""
        for child in self._children.values():
            if number in CUTTING_OFF or self._signal or not child.is_waiting:
                child.process.send(number, is_waiting=child.is_waiting)

    def _explain_wait(self) -> None:
        """Once, when none of its jobs runs and the next waits for somebody else."""
        reasons = [child.reason for child in self._children.values()]
        if len(reasons) == 1 and reasons[0] and self._record.id not in reasons[0]:
            if not self._has_told:
                self._say(f"waiting for {reasons[0]}")
            self._has_told = True
