"""How jobs have ended, and waiting until they have: for `trimtab wait`, and for `--after`."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Final, Literal

from trimtab.errors import TrimtabError
from trimtab.jobs import batch, presence, sweeps
from trimtab.jobs.records import Record
from trimtab.jobs.signals import name_of
from trimtab.ledger import files
from trimtab.ledger.entries import Entry

Outcome = Literal["under way", "interrupted", "left to Slurm", "finished", "failed", "cancelled"]
UNFINISHED: Final = ("under way", "interrupted")

_MOST_NAMED = 10
#: The ledger is read when it changes, and also this often, for deaths.
_LOOK_S = 1.0
#: Those readings take at most this share of a core; ones that follow a change, this share.
_IDLE_COST, _BUSY_COST = 0.0005, 0.01


def outcome(record: Record, live: dict[str, list[Entry]]) -> Outcome:
    """`live` must have been read before `record`, which is saved before its entry goes."""
    if record.state != "open":
        return record.state
    is_queued = isinstance(record, sweeps.Member) and presence.launcher(record.sweep, live)
    if is_queued or any(not entry.orphaned for entry in live.get(record.id, ())):
        return "under way"
    if record.slurm_job and not record.is_cancelled:
        return "left to Slurm"
    return "interrupted" if record.is_resumable else "cancelled"


def now(jobs: Sequence[Record]) -> list[tuple[Record, Outcome]]:
    live = presence.entries(jobs)
    fresh = [record.reloaded() if record.state == "open" else record for record in jobs]
    return [(record, outcome(record, live)) for record in fresh]


def wait(
    jobs: Sequence[Record],
    is_over: Callable[[list[tuple[Record, Outcome]]], bool],
    pause: Callable[[float], None] = time.sleep,
) -> list[tuple[Record, Outcome]]:
    folder, began = files.location(), time.monotonic()
    while True:
        spent, stamp = time.thread_time(), files.stamp(folder)
        if is_over(found := now(jobs)):
            return found
        jobs, cost = [record for record, _ in found], time.thread_time() - spent
        soonest, latest = cost / _BUSY_COST, max(_LOOK_S, cost / _IDLE_COST)
        looked_at, rested = time.monotonic(), 0.0
        while rested < soonest or (rested < latest and files.stamp(folder) == stamp):
            pause(max(files.glance_s(time.monotonic() - began), min(soonest, _LOOK_S)))
            rested = time.monotonic() - looked_at


def label(record: Record) -> str:
    return f"{'sweep' if record.count else 'job'} {record.id} ({record.title})"


def verdict(state: str, status: int | None) -> str:
    if not status or (state == "cancelled" and status < 0):
        return state
    if status >= 1 << 31:  # Windows' own, which are known by their hexadecimal form.
        return f"{state} with status 0x{status:X}"
    return f"{state} by {name_of(-status)}" if status < 0 else f"{state} with status {status}"


def in_words(record: Record, ended: Outcome) -> str:
    """What follows its label."""
    words = ended if ended in ("finished", "failed") else f"was {ended}"
    if not record.count:
        return verdict(words, record.exit_status if ended == "failed" else None)
    tally = sweeps.tally(sweeps.rows(record))
    counts = {"failed": tally.failed, "cancelled": tally.cancelled}
    others = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return f"{words}: {tally.finished:,} of {tally.total:,} jobs finished{others}"


def lines(record: Record, ended: Outcome) -> list[str]:
    """How it has ended, after the first failures of a sweep."""
    failed = islice(sweeps.members(record, "failed"), _MOST_NAMED) if record.count else ()
    advice = {"interrupted": f"; `trimtab resume {record.id}` goes on with it"}
    if record.count:
        again = f"; `trimtab retry {record.id}` queues the rest again"
        advice |= {"failed": again, "cancelled": again}
    if record.slurm_job:
        advice = {} if ended == "finished" else {ended: f"; {batch.whose(record)}"}
    return [
        *(f"{label(job)} {in_words(job, 'failed')}" for job in failed),
        f"{label(record)} {in_words(record, ended)}{advice.get(ended, '')}",
    ]


def check_dependencies(found: Sequence[tuple[Record, Outcome]]) -> None:
    for record, ended in found:
        if ended not in (*UNFINISHED, "finished"):
            raise TrimtabError(
                f"not started: it comes after {label(record)}, which {in_words(record, ended)}"
            )


def dependencies(record: Record) -> list[Record]:
    found = []
    for job in record.after:
        if (earlier := sweeps.load(job)) is None:
            raise TrimtabError(f"not started: it comes after job {job}, whose record has gone")
        found.append(earlier)
    return found
