"""What the samples say was in use. Arrays have a row for each interval between two samples."""

from dataclasses import dataclass, replace

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace, select

#: Threads are crowded if they wait for a core this share of the time that they want one.
_CROWDED = 0.25
#: A card or a thread is idle if it works for less than this share of the time.
IDLE = 0.2
#: The driver keeps a little of each card. From this share on, it is other programs.
_NEIGHBOURS = 0.1
#: A single sample may put the run's own memory down to others, as it comes or goes.
_LAST_SAMPLES = 3


@dataclass
class CardUsage:
    device: int
    memory: int
    #: The share of the time with a kernel running, by the driver; NaN if it does not say.
    driver_use: Array
    #: The same, or by the trace's own runs if that is more.
    use: Array
    live_bytes: Array
    cached_bytes: Array
    held_bytes: Array
    outside_bytes: Array
    #: How often memory went back to the driver, as far as can be seen.
    frees: Array
    #: Whether PyTorch emptied its cache for lack of room; and whether trimtab had it do so.
    was_flushed: Array
    was_returned: Array

    @property
    def neighbours_bytes(self) -> int:
        """What other programs held for most of the time, or 0 if there seem to be none."""
        held = int(np.median(self.outside_bytes))
        # Another job of the same program holds as much as this one, however little that is.
        is_much = held > _NEIGHBOURS * self.memory > 0 or held >= self.held_bytes.max() > 0
        return held if is_much else 0

    def at_the_end(self) -> "CardUsage":
        """With only the neighbours that it had as it last held memory."""
        outside = self.outside_bytes
        if self.held_bytes.any():
            outside = outside[self.held_bytes > 0]
        return replace(self, outside_bytes=outside[-_LAST_SAMPLES:])


class Usage:
    def __init__(self, trace: Trace) -> None:
        samples, runs = trace.cpu_samples, trace.runs
        self.edges = samples.time
        self.seconds = np.diff(samples.time)
        nanoseconds = np.maximum(self.seconds, 1e-6) * 1e9
        #: In cores: used by the work, wanted by it in vain, and used by others.
        self.cores = _growth(samples.time, samples.ran) / nanoseconds
        self.queued = _growth(samples.time, samples.queued) / nanoseconds
        self.others = _growth(samples.time, samples.busy) / nanoseconds - self.cores
        self.is_crowded = self.queued > _CROWDED * (self.cores + self.queued)
        self.busiest = samples.busiest[1:] / nanoseconds
        self.late_s = _filled(samples.time, samples.late)[1:] / 1e9
        on_cpu = runs.device == 0
        self.cpu_runs = spans.mean_active(runs.start[on_cpu], runs.end[on_cpu], self.edges)
        sampled = np.unique(trace.gpu_samples.device) if len(self.seconds) else ()
        self.cards = [self._card(trace, int(device)) for device in sampled if device]
        #: That of the busiest card.
        self.gpu_use = np.max([self.seconds * 0, *(card.use for card in self.cards)], axis=0)

    def mean(self, values: Array, among: Array | None = None) -> float:
        seconds = self.seconds if among is None else self.seconds * among
        return float((values * seconds).sum() / seconds.sum()) if seconds.sum() else 0.0

    def waited(self, starts: Array, ends: Array) -> Array:
        """For each span, the most of it that can have gone on waiting for a core."""
        if not len(self.seconds):
            return np.zeros(len(starts))
        edges, waits = self.edges, self.queued * self.seconds
        total = np.append(0, np.cumsum(waits))
        evenly = np.interp(ends, edges, total) - np.interp(starts, edges, total)
        # Among crowded threads, all the waiting between two samples may befall one span.
        total = np.append(0, np.cumsum(waits * self.is_crowded))
        first = (edges.searchsorted(starts) - 1).clip(0)
        at_once = total[edges.searchsorted(ends).clip(max=len(waits))] - total[first]
        found: Array = np.minimum(np.maximum(evenly, at_once), ends - starts)
        return found

    def _card(self, trace: Trace, device: int) -> CardUsage:
        samples, runs = select(trace.gpu_samples, trace.gpu_samples.device == device), trace.runs
        # A card is sampled just after the CPU, and not until it is used.
        nearest = samples.time.searchsorted(self.edges).clip(max=len(samples.time) - 1)
        is_there = np.append(self.edges[1:], np.inf) > samples.time[0]
        at = select(samples, nearest)
        driver_use = np.where(at.percent < 0, np.nan, at.percent / 100 * is_there)[1:]
        own = runs.device == device
        running = spans.mean_active(runs.start[own], runs.end[own], self.edges).clip(0, 1)
        sizes = (at.live_bytes, at.cached_bytes, at.held_bytes, at.outside_bytes)
        live, cached, held, outside = ((size * is_there)[1:] for size in sizes)
        frees = np.diff(at.frees).clip(0)
        if (at.frees < 0).all():  # A fall to nothing is the end of a process.
            frees = (np.diff(at.held_bytes) < 0) & (at.held_bytes[1:] > 0)
        events = select(trace.events, trace.events.device == device)
        causes = (
            np.diff(np.sort(events.start[events.kind == kind]).searchsorted(at.time, "right")) > 0
            for kind in map(trace.number, ("cache-flushed", "cache-returned"))
        )
        use, memory = np.fmax(driver_use, running), trace.gpus[device].memory
        amounts = live, cached, held, outside, frees * 1
        return CardUsage(device, memory, driver_use, use, *amounts, *causes)


def _growth(times: Array, totals: Array) -> Array:
    """Of a running total, which only damage makes fall."""
    return np.diff(_filled(times, totals)).clip(0)


def _filled(times: Array, values: Array) -> Array:
    """With what is unknown taken from the samples on either side."""
    known = values >= 0
    filled: Array = np.interp(times, times[known], values[known]) if known.any() else values * 0
    return filled
