"""A sweep's jobs. Each is a value, and a row in one table; it gets a folder once it starts.

The rows have one length, so each job writes its own in place, which a full disk still allows.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, get_args

import msgspec

from trimtab import documents
from trimtab.jobs import each, records
from trimtab.jobs.records import Record, State
from trimtab.ledger.entries import Tally
from trimtab.units import MOST_SECONDS, brief

_VALUES, _TABLE = "values.json", "jobs.txt"
_MOST_VALUE_BYTES = 256 << 20
#: It divides a disk's sector, so that a power cut tears no row.
_ROW_BYTES = 32
_MEMBER_ID = re.compile(r"([0-9a-f]{8})n([1-9][0-9]{0,5})")
_STATES: dict[bytes, State] = {state.encode(): state for state in get_args(State)}


class Row(NamedTuple):
    state: State = "open"
    exit_status: int | None = None
    seconds: float | None = None

    def encode(self) -> bytes:
        status = "-" if self.exit_status is None else self.exit_status
        seconds = "-" if self.seconds is None else f"{self.seconds:.4g}"
        return f"{self.state:<9} {status:>11} {seconds:>9}\n".encode()


class Member(Record, kw_only=True):
    """One job of a sweep. Of its record, only the row is stored."""

    sweep: Record
    index: int
    value: str

    @property
    def title(self) -> str:
        return f"{self.name} {brief(self.value)}"

    @property
    def folder(self) -> Path:
        return self.sweep.folder / self.id

    @property
    def error_log(self) -> Path:
        return self.folder / "errors.log"

    @property
    def order_files(self) -> list[Path]:
        return [self.cancel_file, self.pause_file, *self.sweep.order_files]

    @property
    def is_cancelled(self) -> bool:
        return self.cancel_file.exists() or self.sweep.is_cancelled

    @property
    def is_paused(self) -> bool:
        return self.pause_file.exists() or self.sweep.is_paused

    @property
    def key(self) -> str:
        """What one job of a sweep needs is the best guess for the next."""
        return self.sweep.key

    @property
    def own_key(self) -> str:
        return json.dumps([self.key, self.value])

    def reloaded(self) -> "Member":
        with _table(self.sweep) as file:
            file.seek(self.index * _ROW_BYTES)
            return member(self.sweep, self.index, self.value, _decode(file.read(_ROW_BYTES)))

    def save(self) -> None:
        set_rows(self.sweep, [self.index], Row(self.state, self.exit_status, self.seconds))


def create(sweep: Record, values: Sequence[str]) -> None:
    """Before its record is saved."""
    contents = {_VALUES: json.dumps(values).encode(), _TABLE: Row().encode() * len(values)}
    try:
        for name, data in contents.items():
            with open(sweep.folder / name, "wb", opener=records.private) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise records.unwritable(error) from None


def values(sweep: Record) -> list[str]:
    path = sweep.folder / _VALUES
    with records.explained(path):
        found = documents.parse(path, _MOST_VALUE_BYTES)
        is_whole = isinstance(found, list) and len(found) == sweep.count
        if not (is_whole and all(isinstance(value, str) for value in found)):
            raise documents.Unusable(f"it is not a list of {sweep.count} values")
        records.check_texts(["".join(found)])
    return list(found)


def rows(sweep: Record) -> list[Row]:
    with _table(sweep) as file:
        data = file.read()
    lines = [data[start : start + _ROW_BYTES] for start in range(0, len(data), _ROW_BYTES)]
    decoded = {line: _decode(line) for line in set(lines)}
    return [decoded[line] for line in lines]


def set_rows(sweep: Record, indices: Iterable[int], row: Row) -> None:
    with _table(sweep, "r+b") as file:
        for index in indices:
            file.seek(index * _ROW_BYTES)
            file.write(row.encode())
        os.fsync(file.fileno())


def member(sweep: Record, index: int, value: str, row: Row) -> Member:
    own = {
        "id": member_id(sweep, index),
        "command": [each.filled(argument, value) for argument in sweep.command],
        "trace": sweep.trace and each.filled(sweep.trace, value),
        "after": [],
        "count": 0,
        **row._asdict(),
    }
    return Member(**msgspec.structs.asdict(sweep) | own, sweep=sweep, index=index, value=value)


def members(sweep: Record, *states: State) -> Iterator[Member]:
    """Those in any of `states`, or else all."""
    for index, (value, row) in enumerate(zip(values(sweep), rows(sweep), strict=True)):
        if row.state in states or not states:
            yield member(sweep, index, value, row)


def listing(sweep: Record, *states: State) -> Iterator[tuple[str, str, Row]]:
    """The same as `members`, as ids, values and rows, which are much quicker to make."""
    for index, (value, row) in enumerate(zip(values(sweep), rows(sweep), strict=True)):
        if row.state in states or not states:
            yield member_id(sweep, index), value, row


def member_id(sweep: Record, index: int) -> str:
    return f"{sweep.id}n{index + 1}"


def load(job: str) -> Record | None:
    """The job, the sweep or the job of a sweep that has this id, if there is one."""
    match = _MEMBER_ID.fullmatch(job)
    if not records.exists(match[1] if match else job):
        return None
    if match is None:
        return records.load(job)
    sweep, index = records.load(match[1]), int(match[2]) - 1
    if index >= sweep.count:
        return None
    return member(sweep, index, values(sweep)[index], Row()).reloaded()


def tally(table: Sequence[Row]) -> Tally:
    counts = Counter(row.state for row in table)
    ran = [row.seconds for row in table if row.seconds and row.state in ("finished", "failed")]
    mean = math.fsum(ran) / len(ran) if ran else None
    return Tally(len(table), counts["finished"], counts["failed"], counts["cancelled"], mean)


def close(sweep: Record) -> None:
    """Give a sweep of which nothing runs the state that its jobs add up to."""
    table = rows(sweep)
    if sweep.is_cancelled or sweep.state != "open":
        waiting = (index for index, row in enumerate(table) if row.state == "open")
        set_rows(sweep, waiting, Row("failed" if sweep.state == "failed" else "cancelled"))
    states = {row.state for row in rows(sweep)}
    worst: tuple[State, ...] = ("open", "failed", "cancelled", "finished")
    is_cut_short = sweep.is_cancelled and "cancelled" in states
    sweep.state = "cancelled" if is_cut_short else next(s for s in worst if s in states)


@contextmanager
def _table(sweep: Record, mode: str = "rb") -> Iterator[BinaryIO]:
    path = sweep.folder / _TABLE
    with records.explained(path), open(path, mode, buffering=0) as file:
        if os.fstat(file.fileno()).st_size != sweep.count * _ROW_BYTES:
            raise documents.Unusable(f"it does not have {sweep.count} rows")
        yield file  # type: ignore[misc]


def _decode(line: bytes) -> Row:
    """A damaged row counts as a failure: the job is not passed over, nor run again unasked."""
    try:
        state, status, text = line.split()
        seconds = None if text == b"-" else float(text)
        if seconds is None or 0 <= seconds <= MOST_SECONDS:
            return Row(_STATES[state], None if status == b"-" else int(status), seconds)
    except (KeyError, ValueError):
        pass
    return Row("failed")
