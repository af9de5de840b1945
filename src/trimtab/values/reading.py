"""Reads a file ahead of a call's pieces, in *bands*: runs of rows that hold whole chunks.

A band is kept until no piece needs it. So each chunk is read once, whatever the pieces' sizes, and
however often they overlap or run again.
"""

import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trimtab.devices.pool import SerialPool
from trimtab.logs import log
from trimtab.values.files import FileArray, index
from trimtab.values.ranges import Ranges

#: A band has about this many bytes, unless one run of chunks has more.
BAND_BYTES = 2 << 20
#: Chunks that are so long on the split axis cannot be held, and are read in parts.
MOST_BAND_BYTES = 256 << 20


class Reader:
    def __init__(self, file: FileArray, axis: int) -> None:
        self._file, self._axis, self._rows = file, axis, file.shape[axis]
        row_bytes = file.nbytes // self._rows
        chunk = min(file.chunk_rows(axis), self._rows)
        is_aligned = chunk == 1 or chunk * row_bytes <= MOST_BAND_BYTES
        #: Writes must begin and end at multiples of this.
        self.step = chunk if is_aligned else 1
        #: Hold it to write. A write to part of a chunk stores all of it anew.
        self.turn: AbstractContextManager[Any] = nullcontext() if is_aligned else threading.Lock()
        nbytes = BAND_BYTES if is_aligned else MOST_BAND_BYTES // 8
        self._band = self.step * max(1, nbytes // (self.step * row_bytes))
        self._bands: dict[int, Future[Any]] = {}
        self._released = Ranges()
        self._lock = threading.Lock()
        self._thread = SerialPool("read", log.error)

    def read(self, rows: slice) -> list[Any]:
        """Views, in order, which other pieces share."""
        size = self._band
        first, end, count = rows.start // size, -(-rows.stop // size), -(-self._rows // size)
        with self._lock:
            bands = [self._request(number) for number in range(first, end)]
            for number in range(end, min(count, 2 * end - first + 1)):
                # One that has been released is needed no more, and may be being written.
                if not self._released.covers(number, number + 1):
                    self._request(number)
        starts = range(first * size, end * size, size)
        return [
            band.result()[index(self._axis, slice(max(0, rows.start - start), rows.stop - start))]
            for start, band in zip(starts, bands, strict=True)
        ]

    def release(self, start: int, stop: int) -> None:
        """No piece needs these rows any more."""
        size = self._band
        first, end = -(-start // size), -(-stop // size) if stop == self._rows else stop // size
        if first < end:
            with self._lock:
                self._released.add(first, end)
                self._bands = {n: band for n, band in self._bands.items() if not first <= n < end}

    def close(self) -> None:
        """Afterwards the program may close the file."""
        for band in self._bands.values():
            band.cancel()
        self._bands = {}
        self._thread.close()

    def _request(self, number: int) -> Future[Any]:
        if number not in self._bands:
            self._bands[number] = Future()
            self._thread.run(self._load, number * self._band, self._bands[number])
        return self._bands[number]

    def _load(self, start: int, band: Future[Any]) -> None:
        if band.set_running_or_notify_cancel():
            rows = slice(start, min(self._rows, start + self._band))
            try:
                with self.turn:
                    band.set_result(self._file.read(self._axis, rows))
            except BaseException as error:
                band.set_exception(error)
