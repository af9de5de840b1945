"""The history file. It only makes decisions better, so trouble with it never stops work."""

import json
import logging
import math
import os
import socket
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import platformdirs

#: Stored as SQLite's `user_version`.
FORMAT = 1
_MAX_ROWS = 100_000
_LOCK_TIMEOUT_S = 2.0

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
PRAGMA user_version = {FORMAT};
COMMIT;
"""

log = logging.getLogger("trimtab")


class Measurement(NamedTuple):
    code: str
    family: str
    curve: str
    shape: str
    size: int
    samples: list[float]
    first: float | None


def home() -> Path:
    folder = os.environ.get("TRIMTAB_HOME")
    return (
        Path(folder).expanduser().absolute() if folder else platformdirs.user_state_path("trimtab")
    )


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
                    return [_parse(*row) for row in database.execute(query, (code,))]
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

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise ValueError(f"it has format {version}, from a newer trimtab")
            if not version:
                database.executescript(_SCHEMA)
        except BaseException:
            database.close()
            raise
        return database

    @contextmanager
    def _tolerating_trouble(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            if not self._warned:
                self._warned = True
                log.warning("going on without the history in %s: %s", self.path, error)


def _parse(
    code: str, family: str, curve: str, shape: str, size: int, samples: str, first: float | None
) -> Measurement:
    values = [float(sample) for sample in json.loads(samples)]
    if not all(0 <= value < math.inf for value in (*values, size, first or 0)):
        raise ValueError("it holds a measurement that is not a size or a time")
    return Measurement(code, family, curve, shape, size, values, first)
