"""Records one GPU's kernels and copies, at the times that its events give."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from trimtab.backends.torch import cuda
from trimtab.backends.torch.timing import StreamClock
from trimtab.calls.call import Call
from trimtab.core.commands import Copy
from trimtab.core.model import HOST, Run
from trimtab.runtime.recording import Recording
from trimtab.trace.recorder import clock

if TYPE_CHECKING:
    from trimtab.lanes.gpu import Flight


class GpuRecording:
    def __init__(self, recording: Recording, device: int) -> None:
        self._recording, self._device = recording, device
        # Each is used by one thread.
        self._kernels, self._arguments, self._results = StreamClock(), StreamClock(), StreamClock()
        self._copies = {HOST: StreamClock(), device: StreamClock()}
        self._room = 0

    @contextmanager
    def copying(self, copy: Copy, stream: torch.cuda.Stream) -> Iterator[None]:
        queued, began = clock(), cuda.mark(stream, timed=True)
        yield
        (ended := cuda.mark(stream, timed=True)).synchronize()
        span = self._copies[copy.target].span((began, ended), queued)
        datum, nbytes = copy.datum.number, copy.datum.size_on(self._device)
        self._recording.add("copies", datum, copy.source, copy.target, *span, nbytes)

    def finished(
        self, flight: Flight, stream: torch.cuda.Stream, result_bytes: int, room: int
    ) -> None:
        """Its results have just been fetched on `stream`."""
        assert flight.upload is not None and flight.began is not None and flight.ended is not None
        recording, attempt = self._recording, flight.attempt
        run, device = attempt.run, self._device
        if flight.download_began is not None:
            (ended := cuda.mark(stream, timed=True)).synchronize()
            download = self._results.span((flight.download_began, ended), flight.download_queued)
        if room != self._room:
            self._room = room
            recording.now("room", 0, device, 0, room)
        if run.plan.upload_bytes:
            span = self._arguments.span(flight.upload, flight.upload_queued)
            recording.add("copies", 0, HOST, device, *span, run.plan.upload_bytes)
        span = self._kernels.span((flight.began, flight.ended), flight.queued)
        working_bytes = flight.planned_bytes if flight.peak is None else flight.peak
        recording.ran(attempt.call, run, 0, span, "ok", flight.cpu, working_bytes, result_bytes)
        if flight.download_began is not None:
            recording.add("copies", 0, device, HOST, *download, flight.download_bytes)

    def failed(self, call: Call, run: Run, queued: int, outcome: str, wanted: int) -> None:
        """By the host's clock, since the run's last event was never recorded."""
        now = clock()
        self._recording.ran(call, run, 0, (queued or now, now), outcome)
        if outcome == "oom":
            self._recording.now("oom", run.task.order, self._device, wanted, run.plan.room)
