"""Collects rows from any thread, and writes them from one.

Adding a row is one `list.extend`, which is atomic and never waits. If the disk falls so far behind
that a table is full, rows are dropped and counted.
"""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Final

import msgspec

from trimtab.devices import system
from trimtab.logs import log
from trimtab.trace import files
from trimtab.trace.schema import TABLES, Gpu, Header, Line
from trimtab.units import printable

#: The most cells that a table holds until it is written.
MOST_CELLS: Final = 1 << 20
FLUSH_S: Final = 0.25
_MOST_TEXTS, _LONGEST_TEXT = 1 << 14, 500

clock = time.perf_counter_ns


class Recorder:
    def __init__(self, path: Path, header: Header, began: int | None = None) -> None:
        self.path = path
        self.tables: dict[str, list[int]] = {name: [] for name in TABLES}
        self.dropped = 0
        #: The numbers of recent texts. Number 0 is the empty text.
        self.numbers: dict[str, int] = {}
        self._next_number = count(1).__next__
        self._texts: list[tuple[int, str]] = []
        self._gpus: list[Gpu] = []
        self._told_dropped = 0
        self._has_failed = self._is_mid_line = False
        header.columns = {name: list(table._fields) for name, table in TABLES.items()}
        header.program, header.companion = _short(header.program), printable(header.companion)
        if header.source != "simulation":
            header.began, header.unix_time = began or clock(), time.time()
            header.host, header.pid, header.cpu = (
                socket.gethostname(),
                os.getpid(),
                system.cpu_name(),
            )
        self._file = open(files.create(path), "wb", buffering=0)  # noqa: SIM115
        self._write(header)

    def add(self, table: str, *row: int) -> None:
        cells = self.tables[table]
        if len(cells) < MOST_CELLS:
            cells += row
        else:
            self.dropped += 1

    def text(self, text: str) -> int:
        number = self.numbers.get(text)
        if number is None:
            if len(self._texts) >= _MOST_TEXTS:
                return 0
            if len(self.numbers) >= _MOST_TEXTS:
                self.numbers.clear()
            number = self._next_number()
            self._texts.append((number, _short(text)))
            self.numbers[text] = number
        return number

    def event(
        self, kind: str, start: int, end: int, task: int = 0, device: int = 0, *sizes: int
    ) -> None:
        """`sizes` are the memory that was needed, and the room that there was."""
        self.add("events", self.text(kind), task, device, start, end, *(sizes or (0, 0)))

    def paged(
        self,
        start: int,
        end: int,
        task: int = 0,
        device: int = 0,
        *,
        uploaded: int,
        downloaded: int,
        seconds_lost: float,
        peak_out: int,
        needed: int,
        on_cpu: Sequence[str] = (),
    ) -> None:
        """The copies and the loss are those since `start`, not the process's totals."""
        moved = (uploaded, downloaded, round(seconds_lost * 1e9))
        operators = self.text(" ".join(on_cpu)) if on_cpu else 0
        self.add("paging", task, device, start, end, *moved, peak_out, needed, operators)

    def add_gpu(self, device: int, name: str, memory: int) -> None:
        self._gpus.append(Gpu(device, _short(name), memory))

    def flush(self, ended: int | None = None) -> None:
        tables = {name: _take(cells) for name, cells in self.tables.items() if cells}
        if not (tables or ended is not None or self.dropped != self._told_dropped):
            return
        line = Line(dict(self._texts[:]), self._gpus[:], tables, self.dropped, ended)
        if self._write(line):
            del self._texts[: len(line.texts)], self._gpus[: len(line.gpus)]
            self._told_dropped = line.dropped
        else:
            self.dropped += sum(len(c) // len(TABLES[name]._fields) for name, c in tables.items())

    def close(self, ended: int | None = None) -> None:
        self.flush(clock() if ended is None else ended)
        self._file.close()

    def _write(self, line: Header | Line) -> bool:
        """A full disk is no reason to stop the work that is being traced."""
        data = memoryview(b"\n" * self._is_mid_line + msgspec.json.encode(line) + b"\n")
        try:
            while data:
                data = data[self._file.write(data) :]
                self._is_mid_line = bool(data)
        except OSError as error:
            if not self._has_failed:
                problem = f"the trace {str(self.path)!r} is incomplete: {error.strerror}"
                log.warning("%s", problem)
            self._has_failed = True
            return False
        return True


@contextmanager
def during(recorder: Recorder | None, kind: str) -> Iterator[None]:
    """Record the block as an event, if there is a trace."""
    start = clock()
    try:
        yield
    finally:
        if recorder is not None:
            recorder.event(kind, start, clock())


def _take(cells: list[int]) -> list[int]:
    taken = cells[:]
    del cells[: len(taken)]
    return taken


def _short(text: str) -> str:
    return printable(text[:_LONGEST_TEXT])
