"""The state of the machine and its jobs, as `trimtab status --json` gives it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec import to_builtins
from msgspec.structs import replace

from trimtab.devices import nvml, processes
from trimtab.errors import TrimtabError
from trimtab.jobs import outcomes, presence, progress, records, sweeps
from trimtab.jobs.records import Record
from trimtab.ledger import forecast
from trimtab.ledger.accounts import Account
from trimtab.ledger.books import SILENT_S, Books
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Entry, Tally

Json = dict[str, Any]

_MOST_ENDED = 10
#: Two grants that collide are both in the ledger for less than this.
_COLLISION_S = 0.05


def overview(*, in_full: bool = False) -> Json:
    claim = Claim("reserve", "status")
    claim.entry = replace(claim.entry, parent="")  # The whole machine, even from inside a job.
    began = time.time()
    books = claim.look(nvml.cards())
    if any(account.available < 0 for account in books.accounts.values()):
        time.sleep(_COLLISION_S)
        books = claim.look(nvml.cards())
    # A job that starts or ends between the two readings must not look as if it had been cut off.
    # One from the future is of no such job: the clock has been set back since.
    own = {r.id: r for r in records.readable() if not began <= r.submitted <= time.time()}
    entries = sorted(books.others, key=lambda entry: entry.since)
    launched = [entry for entry in entries if entry.kind == "job" and entry.job]
    starts = forecast.expected_starts(books)
    mine = [entry for entry in launched if entry.uid == processes.own_uid()]
    live = {entry.job for entry in mine if not entry.orphaned} | {
        e.sweep for e in mine if not e.orphaned
    }
    own_sweeps = {job: record for job, record in own.items() if record.count}
    runners = {e.file: e for e in launched if e.report.tally or (e in mine and e.job in own_sweeps)}
    jobs = [
        _job(entry, books, starts.get(entry.file))
        | _private(_record_of(entry, own) if entry in mine else None)
        for entry in launched
        if entry.file not in runners
    ]
    over = [record for record in own.values() if record.id not in live]
    recent = [record for record in over if not record.is_resumable]
    left_out = [] if in_full else recent[_MOST_ENDED:]
    shown = [record for record in over if record.is_resumable] + recent[
        : len(recent) - len(left_out)
    ]
    runner_of = {entry.job: entry for entry in runners.values() if entry in mine}
    listed = [r for r in own_sweeps.values() if r.id in live] + [r for r in shown if r.count]
    memory = psutil.virtual_memory()
    return {
        "cards": [_card(account) for account in books.accounts.values()],
        "cores": {
            "total": psutil.cpu_count(),
            "reserved": sorted(books.room().busy_cores),
        },
        "memory": {
            "total_bytes": memory.total,
            "reserved_bytes": sum(entry.grant.memory for entry in books.memory_holders),
            "used_bytes": memory.total - memory.available,
        },
        "jobs": jobs,
        "sweeps": [
            *(_sweep(record, runner_of.get(record.id), jobs, in_full) for record in listed),
            *(
                _others_sweep(e, jobs)
                for e in runners.values()
                if e not in mine or e.job not in own
            ),
        ],
        "leases": [_lease(entry, books) for entry in entries if entry.kind != "job"],
        "ended": [outcome(r, outcomes.outcome(r, {})) for r in shown if not r.count],
        "not_shown": {
            "total": len(left_out),
            "failed": sum(record.state == "failed" for record in left_out),
        },
    }


def outcome(record: Record, ended: outcomes.Outcome) -> Json:
    """A job or a sweep that is not under way."""
    if record.count:
        return _sweep(record, None, [], in_full=False) | {"exit_status": int(ended != "finished")}
    return {
        "id": record.id,
        "name": record.name,
        "state": ended,
        "exit_status": record.exit_status,
        "progress": progress.kept(record.folder),
        "paging": to_builtins(record.paging),
        **_private(record),
    }


def _card(account: Account) -> Json:
    card = account.card
    return {
        "index": card.index,
        "uuid": card.uuid,
        "name": card.name,
        "total_bytes": card.total,
        "reserved_bytes": account.reserved.total(),
        "used_bytes": card.total - (nvml.free_bytes(card.uuid) or 0),
        "outside_bytes": account.outside,
        "available_bytes": max(0, account.available),
    }


def _holding(entry: Entry, books: Books) -> Json:
    known = {uuid: n for uuid, n in entry.grant.cards.items() if uuid in books.accounts}
    return {
        "name": entry.name,
        "user": processes.user_name(entry.uid),
        "reason": f"waiting for {entry.reason}" if entry.reason else None,
        "gpus": [
            {
                "index": books.accounts[uuid].card.index,
                "reserved_bytes": nbytes,
                "used_bytes": books.accounts[uuid].used[entry.holder],
            }
            for uuid, nbytes in known.items()
        ],
    }


def _lease(entry: Entry, books: Books) -> Json:
    return {"pid": entry.pid, "job": entry.parent or None, **_holding(entry, books)}


def _job(entry: Entry, books: Books, start: float | None) -> Json:
    report, now = entry.report, time.monotonic()
    state = "stalled" if report.stalled else "running"
    if entry.request is not None or report.started is None:
        is_silent = entry.request is not None and now - entry.beat > SILENT_S
        state = "stopped" if is_silent else "queued"
    if entry.orphaned or report.paused:
        state = "orphaned" if entry.orphaned else "paused"
    elif state != "queued" and presence.is_stopped(entry):
        state = "stopped"
    left = [round(max(0.0, end - now), 2) for end in report.ends or ()]
    return {
        "id": entry.job,
        "state": state,
        "sweep": entry.sweep or None,
        "priority": entry.priority,
        **_holding(entry, books),
        "cores": list(entry.grant.cores),
        "cores_used": report.cores,
        "memory_reserved_bytes": entry.grant.memory,
        "memory_used_bytes": report.memory,
        "elapsed_s": round(max(0.0, now - (report.started or entry.since)), 2),
        "progress": report.progress,
        "eta_s": left[0] if left else None,
        "eta_range_s": left[1:] or None,
        "start_in_s": None if start is None else round(max(0.0, start - now), 2),
        "paging": to_builtins(report.paging),
    }


def _private(record: Record | None) -> Json:
    """What only the job's owner can see."""
    has_log = record is not None and record.log.exists()
    return {
        "command": record and record.command,
        "log": str(record.log) if record is not None and has_log else None,
        "slurm_job": (record and record.slurm_job) or None,
    }


def _record_of(entry: Entry, own: dict[str, Record]) -> Record | None:
    with suppress(TrimtabError):
        return sweeps.load(entry.job) if entry.sweep else own.get(entry.job)
    return None


def _sweep(record: Record, runner: Entry | None, jobs: Sequence[Json], in_full: bool) -> Json:
    own = {job["id"]: job for job in jobs if job["sweep"] == record.id}
    tally, listed = Tally(record.count), []
    with suppress(TrimtabError):  # `resume` and `retry` say what is wrong with it.
        tally = sweeps.tally(sweeps.rows(record))
        listed = list(sweeps.listing(record, *(() if in_full else ("failed",))))
    ended = outcomes.outcome(record, {})
    state = _sweep_state(runner, list(own.values())) if runner else ended
    members = [
        {
            "id": job,
            "value": value,
            "state": own[job]["state"] if job in own else _row_state(row, state),
            "exit_status": row.exit_status,
            "elapsed_s": own[job]["elapsed_s"] if job in own else row.seconds,
        }
        for job, value, row in listed
    ]
    return {
        "id": record.id,
        "name": record.name,
        "user": processes.user_name(processes.own_uid()),
        "state": state,
        **_progress(tally, runner, list(own.values())),
        "command": record.command,
        "slurm_job": record.slurm_job or None,
        "failures": [member for member in members if member["state"] == "failed"],
        "jobs": members if in_full else None,
    }


def _others_sweep(runner: Entry, jobs: Sequence[Json]) -> Json:
    own = [job for job in jobs if job["sweep"] == runner.job]
    return {
        "id": runner.job,
        "name": runner.name,
        "user": processes.user_name(runner.uid),
        "state": _sweep_state(runner, own),
        **_progress(runner.report.tally or Tally(0), runner, own),
        **dict.fromkeys(("command", "slurm_job", "failures", "jobs")),
    }


def _sweep_state(runner: Entry, jobs: Sequence[Json]) -> str:
    states = {job["state"] for job in jobs}
    if presence.is_stopped(runner):
        return "stopped"
    if runner.report.paused or states == {"paused"}:
        return "paused"
    return "queued" if runner.report.started is None or states == {"queued"} else "running"


def _row_state(row: sweeps.Row, sweep_state: str) -> str:
    if row.state != "open":
        return row.state
    return sweep_state if sweep_state in ("interrupted", "left to Slurm", "cancelled") else "queued"


def _progress(tally: Tally, runner: Entry | None, jobs: Sequence[Json]) -> Json:
    running = [job for job in jobs if job["state"] in ("running", "stalled", "stopped")]
    waiting = max(0, tally.total - tally.finished - tally.failed - tally.cancelled - len(running))
    reasons = (job["reason"] for job in jobs if job["reason"] and not running)
    own_reason = f"waiting for {runner.reason}" if runner and runner.reason else None
    return {
        "reason": next(reasons, own_reason),
        "counts": {
            "total": tally.total,
            "waiting": waiting,
            "running": len(running),
            "finished": tally.finished,
            "failed": tally.failed,
            "cancelled": tally.cancelled,
        },
        "eta_s": _sweep_eta(tally.mean_s, running, waiting),
    }


def _sweep_eta(mean: float | None, running: Sequence[Json], waiting: int) -> float | None:
    """If as many go on running at once, and the rest are like those that have ended."""
    whole = [job["elapsed_s"] + job["eta_s"] for job in running if job["eta_s"] is not None]
    if mean is None and whole:
        mean = sum(whole) / len(whole)
    if mean is None or not running:
        return None
    left = [max(0, mean - j["elapsed_s"]) if j["eta_s"] is None else j["eta_s"] for j in running]
    # The last to start takes its whole time, however many cores are free by then.
    last = min(left) + mean if waiting else 0
    return round(float(max(*left, last, (sum(left) + waiting * mean) / len(running))), 2)
