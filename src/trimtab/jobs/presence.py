"""Whether a job is under way, which only the ledger can tell, and how it gets one launcher."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from trimtab.devices import processes
from trimtab.jobs import tree
from trimtab.jobs.records import Record
from trimtab.ledger import files, orphans
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Entry

_MOST_COLLISIONS = 10
#: The longest that a keeper may take to end a job, as when a big process is slow to die.
_KEEPER_S = 15.0


def entries(jobs: Iterable[Record]) -> dict[str, list[Entry]]:
    """By id, this user's in this ledger and those of `jobs`. A sweep's include its jobs'."""
    found: dict[str, list[Entry]] = {}
    for folder in {files.location(), *(Path(record.ledger) for record in jobs)}:
        for entry in files.read_all(folder):
            if entry.uid == processes.own_uid():
                for job in filter(None, (entry.job, entry.sweep)):
                    found.setdefault(job, []).append(entry)
    return found


def launcher(record: Record, live: dict[str, list[Entry]] | None = None) -> Entry | None:
    """The entry of the job's launcher, or of the sweep's runner."""
    own = (entries([record]) if live is None else live).get(record.id, ())
    return next((e for e in own if e.job == record.id and not e.orphaned), None)


def lasting_launcher(record: Record) -> Entry | None:
    """One that has just been killed keeps its entry until its keeper has ended the job, so wait."""
    deadline = time.monotonic() + _KEEPER_S
    while (entry := launcher(record)) and time.monotonic() < deadline:
        has_died = processes.status(entry.pid) in (None, psutil.STATUS_ZOMBIE)
        if not has_died or entry.pid_space != processes.pid_space():
            break
        time.sleep(0.02)
    return entry


def is_stopped(entry: Entry) -> bool:
    """Whether a signal has stopped its launcher, or any of its processes."""
    states = map(processes.status, (entry.pid, *entry.report.processes))
    return entry.pid_space == processes.pid_space() and psutil.STATUS_STOPPED in states


def end_orphans(own: Iterable[Entry]) -> None:
    """End what killed launchers have left running of these jobs."""
    left = [entry for entry in own if entry.orphaned]
    known = set(tree.find_all(pid for entry in left for pid in entry.report.processes))

    def find() -> list[psutil.Process]:
        known.update(process for entry in left for process in orphans.by_environment(entry.job))
        known.update(
            child for p in filter(tree.is_alive, list(known)) for child in tree.descendants(p.pid)
        )
        return [
            process for process in known if tree.is_alive(process) and process.pid != os.getpid()
        ]

    if left:
        tree.end(find, lambda: tree.CANCEL_S)


def take_over(record: Record, claim: Claim) -> bool:
    """Enter the ledger as this job, unless another has. Of two that race, one sees the other."""

    def rivals() -> list[Entry]:
        own = entries([record]).get(record.id, ())
        return [e for e in own if e.job == record.id and e.file != claim.entry.file]

    for _ in range(_MOST_COLLISIONS):
        end_orphans(found := rivals())
        if not found:
            claim.publish(announce=False)
            if not rivals():
                return True
            claim.release()
        time.sleep(os.urandom(1)[0] / 5000)
    return False
