"""Copies in flight. Those that cross one bus share it fairly, and none outruns its route."""

import math
from collections import Counter
from typing import Generic, TypeVar

from trimtab.simulator.files import Route

T = TypeVar("T")

#: Less than a byte is rounding.
_DONE_BYTES = 1e-3


class _Flow(Generic[T]):
    __slots__ = ("crossings", "label", "left", "limit", "rate")

    def __init__(self, label: T, route: Route, nbytes: int) -> None:
        self.label, self.left = label, float(nbytes)
        self.limit = self.rate = route.bytes_per_s
        self.crossings = Counter(route.buses)


class Buses(Generic[T]):
    def __init__(self, rates: dict[str, float]) -> None:
        self._rates = rates
        self._flows: list[_Flow[T]] = []
        self._now = 0.0
        #: When the next copy ends, if no other starts first.
        self.next_end = math.inf

    def start(self, now: float, label: T, route: Route, nbytes: int) -> None:
        self._advance(now)
        self._flows.append(_Flow(label, route, nbytes))
        self._share()

    def finish(self) -> list[T]:
        """Go on to `next_end`, and return the copies that end then."""
        first = min(self._flows, key=lambda flow: flow.left / flow.rate)
        self._advance(self.next_end)
        ended = [flow for flow in self._flows if flow is first or flow.left < _DONE_BYTES]
        self._flows = [flow for flow in self._flows if flow not in ended]
        self._share()
        return [flow.label for flow in ended]

    def _advance(self, now: float) -> None:
        for flow in self._flows:
            flow.left = max(0.0, flow.left - flow.rate * (now - self._now))
        self._now = now

    def _share(self) -> None:
        """Max-min fairness: settle the most limited copy, and share out what it leaves."""
        spare, open_flows = dict(self._rates), list(self._flows)
        while open_flows:
            load: dict[str, int] = {}
            for flow in open_flows:
                for bus, count in flow.crossings.items():
                    load[bus] = load.get(bus, 0) + count
            for flow in open_flows:
                flow.rate = min([flow.limit, *(spare[bus] / load[bus] for bus in flow.crossings)])
            open_flows.remove(slowest := min(open_flows, key=lambda flow: flow.rate))
            for bus, count in slowest.crossings.items():
                spare[bus] -= count * slowest.rate
        self.next_end = self._now + min((f.left / f.rate for f in self._flows), default=math.inf)
