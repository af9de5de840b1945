"""What is left of a job whose launcher and keeper have both been killed.

Nobody holds its entry's lock any more, but its processes still use what it reserved.
"""

import os
from contextlib import suppress

import psutil
from msgspec.structs import replace

from trimtab import reporting
from trimtab.devices import processes
from trimtab.ledger.entries import MOST_PROCESSES, Entry

#: A process's start is known to within this.
_CLOCK_S = 1.0


def remains(entry: Entry, written: float) -> Entry | None:
    """The dead `entry`, last written at that wall time, as it stands; None if nothing is left."""
    if not entry.job or entry.report.started is None or entry.pid_space != processes.pid_space():
        return None
    left = [pid for pid in entry.report.processes if _is_listed(pid, entry.uid, written)]
    if not left and entry.uid == processes.own_uid():
        left = [process.pid for process in by_environment(entry.job)]
    if not left:
        return None
    report = replace(entry.report, processes=tuple(left[:MOST_PROCESSES]), ends=None)
    return replace(entry, orphaned=True, request=None, reason="", gpu_range=None, report=report)


def by_environment(job: str) -> list[psutil.Process]:
    """This user's processes that have inherited the job's variable, whenever they started."""
    found = []
    for process in psutil.process_iter():
        with suppress(*processes.UNREADABLE):
            folder = process.environ().get(reporting.JOB_VARIABLE, "")
            if os.path.basename(folder) == job and processes.owner(process) == processes.own_uid():
                found.append(process)
    return found


def _is_listed(pid: int, uid: int, written: float) -> bool:
    """One that has started since the list was written only has the same pid."""
    with suppress(*processes.UNREADABLE, OverflowError):
        process = psutil.Process(pid)
        is_same = process.create_time() < written + _CLOCK_S and processes.owner(process) == uid
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False
