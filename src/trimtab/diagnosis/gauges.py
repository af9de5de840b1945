"""What was in use over time, for drawing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trimtab.backends.base import device_name
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.spans import Array
from trimtab.diagnosis.usage import CardUsage
from trimtab.trace.reading import Trace, select


@dataclass
class Gauge:
    title: str
    unit: Literal["cores", "%", "bytes"]
    device: int
    #: Each value holds from one edge to the next.
    edges: Array
    #: They add up. Where a sample is unknown, all are NaN.
    series: dict[str, Array]
    #: All that there is, or 0 if that is unknown.
    limit: float = 0
    #: The limit is what the job reserved, rather than all of the device.
    is_share: bool = False

    @property
    def is_known(self) -> Array:
        known: Array = ~np.isnan(next(iter(self.series.values())))
        return known


def gauges(analysis: Analysis) -> Iterator[Gauge]:
    trace, usage = analysis.trace, analysis.usage
    if trace.header.source == "simulation":
        yield from filter(None, (_replicas(trace, device) for device in trace.gpus))
    if not len(usage.seconds):
        return
    cores = {"this run": usage.cores.clip(0), "others": usage.others.clip(0)}
    yield Gauge("CPU use", "cores", 0, usage.edges, cores, trace.header.cores)
    # Use is of the time before a sample. Memory is taken to stay as it is until the next.
    after = np.append(usage.edges[1:], trace.seconds)
    for card in usage.cards:
        if not np.isnan(card.driver_use).all():
            use = {"by the driver": card.driver_use * 100}
            yield Gauge(f"{device_name(card.device)} use", "%", card.device, usage.edges, use, 100)
        # A runtime does not sample a card until it uses it, though others may hold memory there.
        first = trace.gpu_samples.time[trace.gpu_samples.device == card.device][0]
        is_sampled = np.append(after[1:-1], np.inf) > first
        title = f"{device_name(card.device)} memory"
        parts = {name: np.where(is_sampled, part, np.nan) for name, part in _memory(card).items()}
        if analysis.job and 0 < (share := analysis.job.gpu_memory) < card.memory:
            parts.pop("outside", None)  # They have the rest of the card.
            yield Gauge(title, "bytes", card.device, after, parts, share, is_share=True)
        else:
            yield Gauge(title, "bytes", card.device, after, parts, card.memory)
    resident = trace.cpu_samples.resident_bytes[1:]
    if (resident > 0).any():
        parts = {"resident": np.where(resident > 0, resident, np.nan)}
        share = analysis.job.memory if analysis.job else 0
        yield Gauge("host memory", "bytes", 0, after, parts, share, is_share=bool(share))


def _memory(card: CardUsage) -> dict[str, Array]:
    live, cached, held = card.live_bytes.clip(0), card.cached_bytes.clip(0), card.held_bytes.clip(0)
    parts = {"live": live, "cached": cached, "context": (held - live - cached).clip(0)}
    if (card.live_bytes < 0).any():  # From outside a process, only the sum can be seen.
        parts = {"held": held}
    if (card.outside_bytes < 0).all():  # The driver does not say.
        return parts
    return parts | {"outside": card.outside_bytes.clip(0)}


def _replicas(trace: Trace, device: int) -> Gauge | None:
    """A simulation has no samples, but all that its cards hold was copied there."""
    copies = select(trace.copies, trace.copies.target == device)
    drops = select(trace.drops, trace.drops.device == device)
    if not len(copies.start):
        return None
    edges = np.unique(np.concatenate([[0, trace.seconds], copies.start, drops.time]))
    changes = np.concatenate([copies.start, drops.time])
    sizes = np.concatenate([copies.nbytes, -drops.nbytes])
    live = spans.active(changes, np.full(len(changes), np.inf), edges[:-1], sizes)
    title = f"{device_name(device)} memory"
    return Gauge(title, "bytes", device, edges, {"live": live}, trace.gpus[device].memory)
