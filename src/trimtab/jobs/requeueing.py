"""Queues jobs again: those that were cut off, and those that failed."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from trimtab.errors import TrimtabError, UsageError
from trimtab.jobs import batch, environment, launching, outcomes, presence, records, sweeps
from trimtab.jobs.records import Record
from trimtab.jobs.sweeps import Member, Row

#: A job's id, its record unless that is damaged, and what went wrong.
Requeued = tuple[str, Record | None, str]

_RUNNER_S = 15.0


def resume(jobs: Sequence[Record] | None = None) -> Iterator[Requeued]:
    """Of `jobs`, or else of all, those that were cut off, oldest first."""
    found = [job.sweep if isinstance(job, Member) else job for job in jobs or ()]
    for job in records.ids() if jobs is None else ():
        try:
            found.append(records.load(job))
        except TrimtabError as error:
            yield job, None, str(error)
    for record in sorted(found, key=lambda record: record.submitted):
        try:
            # One of Slurm's is passed over, unless it was asked for and so needs an answer.
            if not (record.is_resumable or (record.slurm_job and jobs is not None)):
                continue
            if not presence.lasting_launcher(record) and _start(record, "resume"):
                yield record.id, record, ""
        except TrimtabError as error:
            yield record.id, record, str(error)


def retry(jobs: Sequence[Record]) -> Iterator[Requeued]:
    """Those that failed, and of a sweep also those that were cancelled."""
    failed = [job for record in jobs for job in _failed(record)]
    if not failed:
        states = (
            f"{outcomes.label(job)} {_why_not(job, ended)}" for job, ended in outcomes.now(jobs)
        )
        raise UsageError(f"nothing to retry: {next(states)}")
    groups: dict[str, list[Record]] = {}
    for job in failed:
        groups.setdefault(job.sweep.id if isinstance(job, Member) else job.id, []).append(job)
    for group in sorted(groups.values(), key=lambda group: group[0].submitted):
        members = [job for job in group if isinstance(job, Member)]
        try:
            _retry_members(members) if members else _retry(group[0])
        except TrimtabError as error:
            yield from ((job.id, job, str(error)) for job in group)
        else:
            yield from ((job.id, job, "") for job in group)


def missing_secrets(record: Record) -> list[str]:
    """The variables that a job's present launcher has gone without."""
    entry = presence.launcher(record)
    with suppress(psutil.Error, OSError):
        if entry is not None:
            has = psutil.Process(entry.pid).environ()
            return [name for name in record.withheld if name not in has]
    return [name for name in record.withheld if name not in os.environ]


def _failed(record: Record) -> list[Record]:
    if record.count:
        # An earlier retry may have queued jobs, and then failed to start the runner.
        if not (record.is_resumable or presence.launcher(record)):
            return list(sweeps.members(record, "failed", "cancelled", "open"))
        return list(sweeps.members(record, "failed", "cancelled"))
    is_cancelled = isinstance(record, Member) and record.state == "cancelled"
    return [record] if record.state == "failed" or is_cancelled else []


def _why_not(job: Record, ended: outcomes.Outcome) -> str:
    if ended == "under way":
        return "has had no failure so far"
    hints = {
        "interrupted": "; `trimtab resume` goes on with it",
        "left to Slurm": f"; {batch.whose(job)}",
    }
    return outcomes.in_words(job, ended) + hints.get(ended, "")


def _check_can_start(record: Record) -> None:
    batch.check_can_restart(record)
    if record.nested:
        raise UsageError("it ran inside another job, or as one of several ranks")
    if not record.environment:
        raise UsageError("its environment was not kept; start it again with `trimtab run`")
    outcomes.check_dependencies(outcomes.now(outcomes.dependencies(record)))


def _retry(record: Record) -> None:
    _check_can_start(record)
    deadline = time.monotonic() + _RUNNER_S
    # Its last launcher may not have left the ledger yet.
    while not _start(record, "retry") and record.reloaded().state != "open":
        if time.monotonic() > deadline or record.reloaded().ended != record.ended:
            raise TrimtabError("another launcher has it")


def _retry_members(members: Sequence[Member]) -> None:
    sweep = members[0].sweep.reloaded()
    if sweep.is_cancelled and presence.launcher(sweep):
        raise TrimtabError("its sweep is being cancelled")
    if not presence.launcher(sweep):
        _check_can_start(sweep)
    for job in members:
        job.cancel_file.unlink(missing_ok=True)
    sweeps.set_rows(sweep, (job.index for job in members), Row())
    # A runner takes the file away as it reads the table again, unless it ends first.
    try:
        sweep.retry_file.touch(0o600)
    except OSError as error:
        raise records.unwritable(error) from None
    deadline = time.monotonic() + _RUNNER_S
    while sweep.retry_file.exists():
        if not presence.launcher(sweep) and _start(sweep, "retry"):
            return
        if time.monotonic() > deadline:
            raise TrimtabError("it is queued, but its sweep's runner does not answer")
        time.sleep(0.05)


def _start(record: Record, how: launching.How) -> bool:
    batch.check_can_restart(record)
    variables = environment.for_resuming(record.environment)
    return launching.hand_over(record, variables, how)
