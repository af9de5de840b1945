"""Cancels, pauses and resumes jobs, by files in their folders that their launchers watch."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trimtab.errors import TrimtabError, UsageError
from trimtab.jobs import outcomes, presence, sweeps, tree
from trimtab.jobs.records import Record
from trimtab.ledger.entries import Entry

_CANCEL_S = tree.CANCEL_S + 5
#: Paging out a whole card takes a while.
_PAUSE_S = 60.0
_POLL_S = 0.05


def cancel(jobs: Sequence[Record]) -> None:
    """Returns once all their processes have gone."""
    for record in jobs:
        _leave(record, record.cancel_file, "cancel")

    def has_gone(own: list[Entry]) -> bool:
        presence.end_orphans(own)
        return not own

    _wait(jobs, has_gone, _CANCEL_S, "is cancelled but has not ended; its launcher may be stopped")
    for record in jobs:
        if (latest := record.reloaded()).state == "open":
            latest.state = "cancelled"
            if latest.count:
                sweeps.close(latest)
            latest.close()


def pause(jobs: Sequence[Record]) -> None:
    """Returns once all their processes have stopped."""
    for record in jobs:
        _leave(record, record.pause_file, "pause")
    why = "has not paused; its launcher may be stopped, or from an older trimtab"
    _wait(jobs, lambda own: all(e.report.paused for e in _launched(own)), _PAUSE_S, why)


def unpause(jobs: Sequence[Record]) -> None:
    """Returns once each is running, or in line for what it has lent out."""
    for record in jobs:
        if isinstance(record, sweeps.Member) and record.sweep.is_paused:
            raise UsageError(f"{outcomes.label(record.sweep)} is paused as a whole; resume that")
    for record in jobs:
        record.pause_file.unlink(missing_ok=True)

    def goes_on(own: list[Entry]) -> bool:
        paused = (sweeps.load(entry.job) for entry in _launched(own) if entry.report.paused)
        return all(job is None or job.is_paused for job in paused)

    _wait(jobs, goes_on, _CANCEL_S, "is still paused; its launcher may be stopped")


def _launched(own: list[Entry]) -> list[Entry]:
    """Without a sweep's runner, which has nothing to pause."""
    return [entry for entry in own if entry.report.tally is None and not entry.orphaned]


def _leave(record: Record, path: Path, verb: str) -> None:
    try:
        record.folder.mkdir(mode=0o700, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        raise TrimtabError(f"cannot {verb} job {record.id}: {error.strerror}") from None


def _wait(
    jobs: Sequence[Record], is_done: Callable[[list[Entry]], bool], seconds: float, why: str
) -> None:
    deadline = time.monotonic() + seconds
    while True:
        live = presence.entries(jobs)
        if not (jobs := [record for record in jobs if not is_done(live.get(record.id, []))]):
            return
        if time.monotonic() > deadline:
            raise TrimtabError(f"job {jobs[0].id} {why}")
        time.sleep(_POLL_S)
