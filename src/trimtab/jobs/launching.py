"""The ways in which a job begins: here, in the background, or again after it was cut off."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from trimtab import ranks, reporting
from trimtab.devices import processes
from trimtab.errors import TrimtabError, UsageError
from trimtab.jobs import environment, limits, records
from trimtab.jobs.boot._trimtab_paging import PAGE_VARIABLE
from trimtab.jobs.records import Record
from trimtab.jobs.signals import Inbox
from trimtab.jobs.supervisor import CANNOT_RUN, NOT_FOUND, Supervisor
from trimtab.ledger import files
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import MAX_NAME, Entry
from trimtab.units import parse_path

#: What an unattended supervisor answers: it has the job, or another one has.
IN_LINE, TAKEN = "in line", "taken"


class CannotRun(TrimtabError):
    def __init__(self, program: str) -> None:
        exists = os.path.dirname(program) != "" and os.path.exists(program)
        self.status = CANNOT_RUN if exists else NOT_FOUND
        super().__init__(f"cannot run {program!r}: {'not executable' if exists else 'not found'}")


def check_program(program: str) -> None:
    """Now, rather than after hours in the queue."""
    if shutil.which(program) is None:
        raise CannotRun(program)


def describe(
    command: list[str], name: str | None, flags: Mapping[str, object], trace: str | None = None
) -> Record:
    """A new job's record, which has no id or folder yet."""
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
    check_program(command[0])
    rank = ranks.current()
    if trace is not None:
        from trimtab.trace.files import check

        trace = os.path.abspath(parse_path(trace, "--trace"))
        check(Path(trace := trace if rank is None else ranks.trace_path(rank, trace)))
    outer = reporting.job_id()
    is_inside = bool(outer) and any(e.job == outer for e in files.read_all(files.location()))
    if is_inside and asked.page is None and os.environ.get(PAGE_VARIABLE):
        asked = replace(asked, page=True)  # Like any other child of a paged job.
    kept, withheld = environment.to_keep(os.environ)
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
        nested=is_inside or rank is not None,
        trace=trace,
        submitted=time.time(),
    )


def run(record: Record) -> int:
    """The job's exit status, negative for a signal."""
    inbox = Inbox()
    claim = Claim("job", record.name)
    supervisor = Supervisor(record, claim, dict(os.environ))
    _enter(record, claim)
    return supervisor.run(inbox)


def detach(record: Record) -> None:
    claim = Claim("job", record.name)
    Supervisor(record, claim, dict(os.environ))  # For its errors, while somebody is there to see.
    _enter(record, claim)
    claim.release()
    try:
        _hand_over(record, environment.anchored(os.environ), "start")
    except TrimtabError:
        # The user is told that it has not started, so `resume` must not start it later.
        record.state, record.exit_status, record.environment = "failed", 2, {}
        record.save()
        raise


def resume() -> Iterator[tuple[str, Record | None, str]]:
    """Queue the jobs that were cut off. Gives each one's id, its record, and what went wrong."""
    found = []
    for job in records.ids():
        try:
            found.append(records.load(job))
        except TrimtabError as error:
            yield job, None, str(error)
    for record in sorted(found, key=lambda record: record.submitted):
        try:
            is_cut_off = record.is_resumable and not live_entries(record)
            if is_cut_off and _hand_over(
                record, environment.for_resuming(record.environment), "resume"
            ):
                yield record.id, record, ""
        except TrimtabError as error:
            yield record.id, record, str(error)


def live_entries(record: Record) -> list[Entry]:
    """The entries that stand for a job, in this ledger or the one that it was started in."""
    folders = {files.location(), Path(record.ledger)}
    everything = (entry for folder in folders for entry in files.read_all(folder))
    return [e for e in everything if e.job == record.id and e.uid == processes.own_uid()]


def _enter(record: Record, claim: Claim) -> None:
    """The entry comes first, or the record would be that of a job that was cut off."""
    record.id = records.new_id()
    try:
        claim.publish(job=record.id)
        record.submitted = time.time()
        record.save()
    except TrimtabError:
        claim.release()
        shutil.rmtree(record.folder, ignore_errors=True)
        raise


def _hand_over(record: Record, variables: Mapping[str, str], how: str) -> bool:
    """Start a supervisor that has no terminal. False if the job turns out to have one."""
    try:
        with open(record.log, "ab", opener=records.private) as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trimtab.jobs.unattended", how, record.id],
                cwd=record.cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
    except OSError as error:
        raise TrimtabError(f"cannot use {error.filename!r}: {error.strerror}") from None
    assert process.stdout is not None
    with process.stdout:
        answer = process.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
    if answer not in (IN_LINE, TAKEN):
        raise TrimtabError(answer or f"its supervisor failed; see {str(record.log)!r}")
    return answer == IN_LINE
