"""Reads a trace into arrays. What a crash or a full disk has spoilt is skipped and counted."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trimtab import documents
from trimtab.errors import UsageError
from trimtab.trace import files, schema
from trimtab.trace.schema import (
    FORMAT,
    LONGEST_NS,
    MOST_BYTES,
    MOST_GPUS,
    OPTIONAL_TABLES,
    TABLES,
    TIMES,
    UNKNOWN,
    Header,
    Line,
)
from trimtab.units import brief, format_size, printable

#: Far above what a recorder's full tables come to.
_LONGEST_LINE, _LONGEST_HEADER = 256 << 20, 1 << 20
#: A long trace has millions of short lines, which are made into arrays this many bytes at a time.
_BATCH_BYTES = 1 << 20
#: A time may be a little before the beginning, as that of a task that was under way.
_EARLIEST_NS = 3600 * 10**9
_TEXTS = ("name", "outcome", "why", "shape", "kind", "operators")
_DEVICES = ("device", "source", "target")
#: These are kept in 32 bits where they fit, since no arithmetic is done with them.
_SMALL = {*_TEXTS, *_DEVICES, "task", "producer", "parent", "datum", "writes", "worker", "movable"}
#: Durations and counts, which a recorder may not know.
_AMOUNTS = ("cpu", "ran", "late", "queued", "busy", "busiest", "threads", "frees", "lost")
_ROWS = ("rows", "halo_rows")
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)


@dataclass
class Trace:
    path: str
    header: Header
    #: Each once. The columns that hold texts index this.
    texts: list[str]
    gpus: dict[int, schema.Gpu]
    #: In program order.
    tasks: schema.Tasks
    inputs: schema.Inputs
    uses: schema.Uses
    #: By their start, brief ones too.
    runs: schema.Runs
    copies: schema.Copies
    drops: schema.Drops
    events: schema.Events
    paging: schema.Paging
    pieces: schema.Pieces
    cpu_samples: schema.CpuSamples
    gpu_samples: schema.GpuSamples
    #: From its beginning to the last that it tells of.
    seconds: float
    is_closed: bool
    dropped: int
    damaged_lines: int
    _numbers: dict[str, int] = field(default_factory=dict)

    def number(self, text: str) -> int:
        """To compare a column of texts with. No cell has it if the trace lacks the text."""
        self._numbers = self._numbers or {text: n for n, text in enumerate(self.texts)}
        return self._numbers.get(text, UNKNOWN)


def select(table: Any, rows: Any) -> Any:
    """The same table, with some of its rows."""
    return type(table)(*(column[rows] for column in table))


def read(path: str) -> Trace:
    try:
        with open(path, "rb") as file:
            return _read(path, _header(path, file), file)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None


def companions(trace: Trace) -> list[str]:
    """The traces that a job's own runtimes wrote, oldest first."""
    if not trace.header.companion or not (name := Path(Path(trace.header.companion).name)).name:
        return []
    found, pattern = [], f"{glob.escape(name.stem)}*{glob.escape(name.suffix)}"
    for path in filter(Path.is_file, Path(trace.path).parent.glob(pattern)):
        with suppress(OSError, UsageError), path.open("rb") as file:
            header = _header(str(path), file)
            if header.job == trace.header.job and header.source == "runtime":
                found.append((header.unix_time, str(path)))
    return [path for _, path in sorted(found)]


def _header(path: str, file: BinaryIO) -> Header:
    line = file.readline(_LONGEST_HEADER)
    signature = files.SIGNATURE.match(line)
    if signature is None or not (version := re.match(rb"\d{1,9}", line[signature.end() :])):
        why = 'its first line is not {"trimtab_trace": ...} in UTF-8' if line else "it is empty"
        raise UsageError(f"{path!r} is not a trimtab trace: {why}")
    try:
        documents.check_format(int(version[0]), FORMAT)
    except documents.Unusable as error:
        raise UsageError(f"cannot read the trace {path!r}: {error}") from None
    try:
        header = msgspec.json.decode(line.decode("utf-8-sig"), type=Header)
        for name, table in TABLES.items():
            if name in OPTIONAL_TABLES:
                header.columns.setdefault(name, list(table._fields))
            if lacking := set(table._fields) - set(header.columns.get(name, ())):
                raise ValueError(f"the table {name} has no column {min(lacking)}")
    except _UNREADABLE as error:
        raise UsageError(
            f"the header of the trace {path!r} is damaged: {brief(str(error))}"
        ) from None
    for name in ("host", "cpu", "program"):
        setattr(header, name, printable(getattr(header, name)))
    return header


def _batches(path: str, file: BinaryIO) -> Iterator[list[bytes]]:
    batch, nbytes = [], 0
    while line := file.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise UsageError(f"the trace {path!r} has a line of over {format_size(_LONGEST_LINE)}")
        if files.SIGNATURE.match(line):
            raise UsageError(f"{path!r} holds several traces; give each a file of its own")
        if not line.isspace():
            batch.append(line)
        if (nbytes := nbytes + len(line)) > _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _decoded(header: Header, text: bytes) -> Line | None:
    try:
        line = msgspec.json.decode(text, type=Line)
    except _UNREADABLE:
        return None
    is_ragged = any(
        len(cells) % len(header.columns[name])
        for name, cells in line.tables.items()
        if name in TABLES
    )
    return None if is_ragged or (line.ended or 0) - header.began > LONGEST_NS else line


def _read(path: str, header: Header, file: BinaryIO) -> Trace:
    blocks: dict[str, list[Any]] = {name: [] for name in TABLES}
    whole, damaged = Line(), 0
    for batch in _batches(path, file):
        lines = [line for text in batch if (line := _decoded(header, text)) is not None]
        found, sound = _blocks(header, lines)
        damaged += len(batch) - sound
        for name, block in found.items():
            blocks[name].append(block)
        # Even from a line whose rows are skipped, since later rows refer to its texts.
        for line in lines:
            whole.texts |= line.texts
            whole.gpus += line.gpus
            whole.dropped, whole.ended = max(whole.dropped, line.dropped), line.ended
    tables = {name: _table(header, name, blocks.pop(name)) for name in TABLES}
    texts = _renumber(whole.texts, tables)
    tables["runs"] = _with_brief(tables["runs"], tables.pop("brief_runs"), texts)
    tables["tasks"] = select(tables["tasks"], np.unique(tables["tasks"].task, return_index=True)[1])
    for name in ("cpu_samples", "gpu_samples"):
        tables[name] = select(tables[name], np.argsort(tables[name].time, kind="stable"))
    devices = {int(device) for column in _columns(tables, _DEVICES) for device in np.unique(column)}
    gpus = {device: schema.Gpu(device, "", 0) for device in devices - {0}}
    gpus |= {g.device: schema.Gpu(g.device, printable(g.name), g.memory) for g in whole.gpus}
    last = max(float(column.max(initial=0.0)) for column in _columns(tables, TIMES))
    return Trace(
        path,
        header,
        texts,
        dict(sorted(gpus.items())),
        **tables,
        seconds=max(last, ((whole.ended or 0) - header.began) / 1e9),
        is_closed=whole.ended is not None,
        dropped=whole.dropped,
        damaged_lines=damaged,
    )


def _blocks(header: Header, lines: list[Line]) -> tuple[dict[str, list[Any]], int]:
    """Each table's columns, from the lines that have no impossible row; and how many those are."""
    is_sound, found = np.ones(len(lines), bool), {}
    for name, table in TABLES.items():
        columns, parts = header.columns[name], [line.tables.get(name, ()) for line in lines]
        lengths = np.array(list(map(len, parts)), np.int64)
        cells = np.fromiter(chain.from_iterable(parts), np.int64, lengths.sum())
        block = {field: cells[columns.index(field) :: len(columns)] for field in table._fields}
        owners = np.repeat(np.arange(len(lines)), lengths // len(columns))
        for field_name, column in block.items():
            least, most = _bounds(header, field_name)
            is_sound[owners[(column < least) | (column > most)]] = False
        if "end" in block:
            is_sound[owners[block["end"] < block["start"]]] = False
        found[name] = block, owners
    kept = {
        name: [_tidy(name, field, column[is_sound[owners]]) for field, column in block.items()]
        for name, (block, owners) in found.items()
    }
    return kept, int(is_sound.sum())


def _bounds(header: Header, column: str) -> tuple[int, int]:
    if column in TIMES:
        return header.began - _EARLIEST_NS, header.began + LONGEST_NS
    if column in _DEVICES:
        return 0, MOST_GPUS
    if column.endswith("bytes"):
        return -MOST_BYTES, MOST_BYTES  # Some are differences, as the room on a card that is full.
    if column in _ROWS:
        return 0, MOST_BYTES
    if column in _AMOUNTS:
        return UNKNOWN, 1 << 62
    return (UNKNOWN, 100) if column == "percent" else (-(1 << 63), (1 << 63) - 1)


def _tidy(table: str, name: str, column: Any) -> Any:
    if name.endswith("bytes"):
        return column.clip(UNKNOWN if table.endswith("samples") else 0)
    return _narrow(column) if name in _SMALL else column


def _narrow(column: Any) -> Any:
    narrow = column.astype(np.int32)
    return narrow if (narrow == column).all() else column


def _table(header: Header, name: str, blocks: list[list[Any]]) -> Any:
    columns = []
    for field_name in TABLES[name]._fields:
        # Each block gives up its columns in turn, so that no table is held twice.
        column = np.concatenate([np.zeros(0, np.int32), *(block.pop(0) for block in blocks)])
        column = column if field_name in _SMALL else column.astype(np.int64, copy=False)
        is_time = field_name in TIMES
        columns.append(np.maximum(column - header.began, 0) / 1e9 if is_time else column)
    return TABLES[name](*columns)


def _renumber(given: dict[int, str], tables: dict[str, Any]) -> list[str]:
    """Make the columns of texts index one list. A text that is missing is the empty one."""
    places = {"": 0, "ok": 1, "only": 2}
    numbers = np.array([*sorted(given), np.iinfo(np.int64).max], np.int64)
    spelt = (printable(given[number]) for number in sorted(given))
    new = np.array([*(places.setdefault(text, len(places)) for text in spelt), 0], np.int64)
    for column in _columns(tables, _TEXTS):
        found = np.searchsorted(numbers, column)
        column[:] = np.where(numbers[found] == column, new[found], 0)
    return list(places)


def _with_brief(runs: schema.Runs, quick: schema.BriefRuns, texts: list[str]) -> schema.Runs:
    usual = {"outcome": texts.index("ok"), "why": texts.index("only"), "threads": 1, "cpu": UNKNOWN}
    order = np.argsort(np.concatenate([runs.start, quick.start]), kind="stable")
    columns = []
    for name, column in zip(runs._fields, runs, strict=True):
        rest = getattr(quick, name, None)
        rest = np.full(len(quick.task), usual.get(name, 0), column.dtype) if rest is None else rest
        columns.append(np.concatenate([column, rest])[order])
    return schema.Runs(*columns)


def _columns(tables: dict[str, Any], names: tuple[str, ...]) -> Iterator[Any]:
    return (getattr(t, name) for t in tables.values() for name in names if name in t._fields)
