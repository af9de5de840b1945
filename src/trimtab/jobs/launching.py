"""The ways in which a job begins: here, or in the background."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from trimtab import ranks, reporting
from trimtab.devices import programs, slurm
from trimtab.errors import TrimtabError, UsageError
from trimtab.jobs import batch, each, environment, limits, outcomes, records, sweeps
from trimtab.jobs.boot._trimtab_paging import PAGE_VARIABLE
from trimtab.jobs.finding import Finder
from trimtab.jobs.launcher import CANNOT_RUN, NOT_FOUND, Launcher
from trimtab.jobs.records import Record
from trimtab.jobs.signals import Inbox
from trimtab.jobs.supervisor import Supervisor
from trimtab.ledger import files
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import MAX_NAME
from trimtab.units import parse_path, printable

#: What an unattended supervisor answers: it has the job, or another one has.
IN_LINE, TAKEN = "in line", "taken"

How = Literal["start", "resume", "retry"]


class CannotRun(TrimtabError):
    def __init__(self, program: str) -> None:
        exists = os.path.dirname(program) != "" and os.path.exists(program)
        self.status = CANNOT_RUN if exists else NOT_FOUND
        super().__init__(f"cannot run {program!r}: {'not executable' if exists else 'not found'}")


def _check_program(program: str, *, is_sweep: bool) -> None:
    """Now, rather than after hours in the queue."""
    if not (is_sweep and each.MARK in program) and programs.find(program) is None:
        raise CannotRun(program)


def describe(
    command: list[str],
    name: str | None,
    flags: Mapping[str, object],
    trace: str | None = None,
    after: Sequence[str] = (),
    values: Sequence[str] = (),
) -> Record:
    """The record of a new job, or with `values` of a sweep. It has no id or folder yet."""
    if not command:
        raise UsageError("no command given; try: trimtab run -- python train.py")
    if name is not None and not 0 < len(name.strip()) <= MAX_NAME:
        raise UsageError(f"--name must have from 1 to {MAX_NAME} characters")
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current folder no longer exists") from None
    # Never an argument, since other users see the name.
    known_as = os.path.basename(command[0]) if name is None else name
    asked = limits.resolve(flags, known_as, Path(cwd))
    _check_program(command[0], is_sweep=bool(values))
    if values:
        each.check(command, trace, values)
    earlier = outcomes.now(Finder().latest(after)) if after else []
    outcomes.check_dependencies(earlier)
    rank = ranks.current()
    if trace is not None:
        from trimtab.trace.files import check

        trace = os.path.abspath(parse_path(trace, "--trace"))
        trace = trace if rank is None else ranks.trace_path(rank, trace)
        check(Path(each.filled(trace, values[0]) if values else trace))
    outer = reporting.job_id()
    is_inside = bool(outer) and any(e.job == outer for e in files.read_all(files.location()))
    if is_inside and asked.page is None and os.environ.get(PAGE_VARIABLE):
        asked = replace(asked, page=True)  # Like any other child of a paged job.
    # Slurm alone starts its jobs again, so their variables are of no use.
    kept, withheld = environment.to_keep({} if slurm.job() else os.environ)
    return Record(
        id="",
        state="open",
        name=known_as,
        named=name is not None,
        command=command,
        cwd=cwd,
        limits=asked,
        environment=kept,
        withheld=withheld,
        ledger=str(files.location()),
        nested=is_inside or rank is not None or bool(slurm.job()),
        slurm_job=slurm.job(),
        trace=trace,
        submitted=time.time(),
        after=[job.id for job, ended in earlier if ended in outcomes.UNFINISHED],
        count=len(values),
    )


def launcher_of(record: Record, claim: Claim, *, is_watched: bool = False) -> Launcher:
    """Raises UsageError if the job could never start."""
    _check_program(record.command[0], is_sweep=bool(record.count))
    if not record.count:
        return Supervisor(record, claim, dict(os.environ))
    from trimtab.jobs.runner import Runner

    return Runner(record, claim, shows_output=is_watched)


def run(record: Record, values: Sequence[str] = ()) -> int:
    """The job's exit status, negative for a signal."""
    inbox = Inbox()
    claim = Claim("job", record.name)
    launcher = launcher_of(record, claim, is_watched=True)
    _enter(record, claim, values)
    if remark := batch.remark():
        print(printable(f"trimtab: {record.title}: {remark}"), file=sys.stderr, flush=True)
    return launcher.run(inbox)


def detach(record: Record, values: Sequence[str] = ()) -> None:
    batch.check_can_detach()
    claim = Claim("job", record.name)
    launcher_of(record, claim)  # For its errors, while somebody is there to see.
    _enter(record, claim, values)
    claim.release()
    try:
        hand_over(record, environment.anchored(os.environ), "start")
    except TrimtabError:
        # The user is told that it has not started, so `resume` must not start it later.
        record.state, record.exit_status, record.environment = "failed", 2, {}
        if values:
            sweeps.close(record)
        record.save()
        raise


def _enter(record: Record, claim: Claim, values: Sequence[str]) -> None:
    """The entry comes first, or the record would be that of a job that was cut off."""
    record.id = records.new_id()
    try:
        claim.publish(job=record.id)
        if values:
            sweeps.create(record, values)
        record.submitted = time.time()
        record.save()
    except TrimtabError:
        claim.release()
        shutil.rmtree(record.folder, ignore_errors=True)
        raise


def hand_over(record: Record, variables: Mapping[str, str], how: How) -> bool:
    """Start a supervisor that has no terminal. False if the job turns out to have one."""
    try:
        with open(record.log, "ab", opener=records.private) as log:
            process = programs.start_module(
                "trimtab.jobs.unattended",
                how,
                record.id,
                cwd=record.cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                detached=True,
            )
    except OSError as error:
        raise TrimtabError(f"cannot use {error.filename!r}: {error.strerror}") from None
    assert process.stdout is not None
    answer = ""
    with process.stdout:
        for line in process.stdout:
            answer = line.decode(errors="replace").strip() or answer
            if answer in (IN_LINE, TAKEN):
                break  # On Windows, its console's process may have a copy of the pipe.
    if answer not in (IN_LINE, TAKEN):
        raise TrimtabError(answer or f"its supervisor failed; see {str(record.log)!r}")
    return answer == IN_LINE
