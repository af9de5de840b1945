"""The history file. It only makes decisions better, so trouble with it never stops work."""

import json
import os
import socket
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import platformdirs

from trimtab import documents
from trimtab.units import MOST_BYTES, MOST_SECONDS, brief, parse_path

T = TypeVar("T")

#: Stored as SQLite's `user_version`.
FORMAT = 1
_MAX_ROWS = 100_000
RUNS_KEPT = 20
_LOCK_TIMEOUT_S = 2.0
_TROUBLE = (
    sqlite3.Error,
    OSError,
    ValueError,
    TypeError,
    RecursionError,
    msgspec.MsgspecError,
    documents.Unusable,
)

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS costs (
    code TEXT NOT NULL,
    family TEXT NOT NULL,
    curve TEXT NOT NULL,
    shape TEXT NOT NULL,
    size INTEGER NOT NULL,
    samples TEXT NOT NULL,
    first REAL,
    saved REAL NOT NULL,
    PRIMARY KEY (code, family, curve, shape)
);
CREATE INDEX IF NOT EXISTS costs_by_age ON costs (saved);
CREATE TABLE IF NOT EXISTS runs (job TEXT NOT NULL, usage TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS runs_by_job ON runs (job);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_TRIM_RUNS = (
    "DELETE FROM runs WHERE rowid IN"
    " (SELECT rowid FROM runs {} ORDER BY rowid DESC LIMIT -1 OFFSET ?)"
)

_Amount = Annotated[int, msgspec.Meta(ge=0, le=MOST_BYTES)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MOST_SECONDS)]
#: Seconds or bytes.
_Sample = Annotated[float, msgspec.Meta(ge=0, le=float(MOST_BYTES))]


class Measurement(NamedTuple):
    code: str
    family: str
    curve: str
    shape: str
    size: _Amount
    samples: list[_Sample]
    first: _Sample | None


class Usage(msgspec.Struct, frozen=True):
    """What one run of a job took."""

    seconds: _Seconds
    cpu_seconds: _Seconds
    memory: _Amount
    #: The cards that it was given, and its peak on the fullest.
    gpus: _Amount
    gpu_memory: _Amount
    succeeded: bool
    #: It did not go on from an earlier run's checkpoint.
    from_start: bool = True
    #: It leased GPU memory through the library.
    leases: bool = False
    #: If it died of GPU memory, how much it had on each card.
    ran_out_at: _Amount | None = None
    #: It ran out in a PyTorch that can be paged.
    pageable: bool = False
    #: If the launcher paged it and pages moved, the GPU memory that would have ended that.
    needed_gpu_memory: _Amount = 0


def home() -> Path:
    folder = os.environ.get("TRIMTAB_HOME")
    if not folder:
        return platformdirs.user_state_path("trimtab")
    return Path(parse_path(folder, "TRIMTAB_HOME")).absolute()


class History:
    def __init__(self) -> None:
        # One file for each host: their speeds differ, and SQLite's locks are unsafe over NFS.
        self.path = home() / f"history-{socket.gethostname()}.sqlite"
        self._warned = False

    def load(self, code: str) -> list[Measurement]:
        query = "SELECT code, family, curve, shape, size, samples, first FROM costs WHERE code = ?"
        with self._tolerating_trouble():
            if self.path.exists():
                with closing(self._connect()) as database:
                    return list(self._sound(_measurement, database.execute(query, (code,))))
        return []

    def save(self, measurements: Iterable[Measurement]) -> None:
        now = time.time()
        rows = [(*m[:5], json.dumps(m.samples), m.first, now) for m in measurements]
        if not rows:
            return
        with self._tolerating_trouble():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(self._connect()) as database, database:
                database.executemany("REPLACE INTO costs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
                database.execute(
                    "DELETE FROM costs WHERE rowid IN"
                    " (SELECT rowid FROM costs ORDER BY saved DESC LIMIT -1 OFFSET ?)",
                    (_MAX_ROWS,),
                )

    def load_runs(self, job: str, most: int) -> list[Usage]:
        """The latest first."""
        query = "SELECT usage FROM runs WHERE job = ? ORDER BY rowid DESC LIMIT ?"
        with self._tolerating_trouble():
            if self.path.exists():
                with closing(self._connect()) as database:
                    return list(self._sound(_usage, database.execute(query, (job, most))))
        return []

    def save_run(self, job: str, usage: Usage) -> None:
        with self._tolerating_trouble():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(self._connect()) as database, database:
                fields = msgspec.to_builtins(usage)
                row = (job, json.dumps({**fields, "crc": _checksum(fields)}))
                database.execute("INSERT INTO runs VALUES (?, ?)", row)
                # Its own go first, so that a sweep does not push out all other jobs.
                database.execute(_TRIM_RUNS.format("WHERE job = ?"), (job, RUNS_KEPT))
                if database.execute("SELECT count(*) FROM runs").fetchone()[0] > _MAX_ROWS:
                    database.execute(_TRIM_RUNS.format(""), (_MAX_ROWS,))

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            documents.check_format(version or FORMAT, FORMAT)
            if not version:
                database.executescript(_SCHEMA)
        except BaseException:
            database.close()
            raise
        return database

    def _sound(self, parse: Callable[[Any], T], rows: Iterable[Any]) -> Iterator[T]:
        for row in rows:
            with self._tolerating_trouble("a damaged row of the history"):
                yield parse(row)

    @contextmanager
    def _tolerating_trouble(self, what: str = "the history") -> Iterator[None]:
        try:
            yield
        except _TROUBLE as error:
            if not self._warned:
                from trimtab.logs import log  # Only now, to keep `trimtab run` quick.

                self._warned = True
                is_damaged = type(error) is sqlite3.DatabaseError
                cause = brief(str(error)) + "; delete it to start anew" * is_damaged
                log.warning("going on without %s in %s: %s", what, self.path, cause)


def _measurement(row: Any) -> Measurement:
    *key, samples, first = row
    return msgspec.convert([*key, json.loads(samples), first], Measurement)


def _usage(row: Any) -> Usage:
    """A peak that is too low would be enforced, so a possible value is not good enough."""
    fields = msgspec.json.decode(row[0], type=dict)
    if "crc" in fields and fields.pop("crc") != _checksum(fields):
        raise ValueError("its checksum is wrong")
    return msgspec.convert(fields, Usage)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
