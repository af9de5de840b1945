"""For a trace: when one GPU's kernels and copies ran, from its events."""

from dataclasses import dataclass
from typing import Any

from trimtab.backends.base import Card, Event
from trimtab.lanes.base import Span


@dataclass(slots=True)
class Interval:
    """Some work on a stream."""

    #: When it was queued, by the host's clock.
    queued: int
    began: Event
    ended: Any = None

    @property
    def seconds(self) -> float:
        return self.began.elapsed_time(self.ended) / 1000


class Clocks:
    """One for each sort of work, since each is used by one thread."""

    def __init__(self, card: Card) -> None:
        sorts = ("kernels", "arguments", "results", "uploads", "downloads")
        self._clocks = {sort: card.clock() for sort in sorts}

    def span(self, sort: str, interval: Interval, after: Span | None = None) -> Span:
        """`after` is work on another stream that it waited for, however early it was queued."""
        interval.ended.synchronize()
        earliest = max(interval.queued, after[1] if after else 0)
        return self._clocks[sort].span((interval.began, interval.ended), earliest)
