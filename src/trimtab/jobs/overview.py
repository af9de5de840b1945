"""The state of the machine and its jobs, as `trimtab status --json` gives it."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import psutil
from msgspec import to_builtins
from msgspec.structs import replace

from trimtab.devices import nvml, processes
from trimtab.jobs import progress, records
from trimtab.jobs.records import Record
from trimtab.ledger import forecast
from trimtab.ledger.accounts import Account
from trimtab.ledger.books import SILENT_S, Books
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Entry

Json = dict[str, Any]

_MOST_ENDED = 10
#: Two grants that collide are both in the ledger for less than this.
_COLLISION_S = 0.05


def overview() -> Json:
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
    jobs = [entry for entry in entries if entry.kind == "job" and entry.job]
    starts = forecast.expected_starts(books)
    live = {entry.job for entry in jobs if entry.uid == processes.own_uid()}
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
        "jobs": [
            _job(entry, books, starts.get(entry.file))
            | _private(own.get(entry.job) if entry.uid == processes.own_uid() else None)
            for entry in jobs
        ],
        "leases": [_lease(entry, books) for entry in entries if entry.kind != "job"],
        "ended": list(_ended([record for record in own.values() if record.id not in live])),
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
        "reason": f"waiting for {entry.reason}" if entry.request and entry.reason else None,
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
    left = [round(max(0.0, end - now), 2) for end in report.ends or ()]
    return {
        "id": entry.job,
        "state": state,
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
    }


def _ended(found: list[Record]) -> Iterator[Json]:
    """Every job that can be resumed, and the latest of the others."""
    cut_off = [record for record in found if record.is_resumable]
    others = (record for record in found if record not in cut_off)
    for record in (*cut_off, *islice(others, _MOST_ENDED)):
        reading = progress.read(record.folder)
        still_open = "interrupted" if record.is_resumable else "cancelled"
        yield {
            "id": record.id,
            "name": record.name,
            "state": still_open if record.state == "open" else record.state,
            "exit_status": record.exit_status,
            "progress": reading.fraction if reading and reading.source != "call" else None,
            "paging": to_builtins(record.paging),
            **_private(record),
        }
