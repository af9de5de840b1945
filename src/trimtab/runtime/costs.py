"""Keeps the core's cost curves in the history."""

import threading

from trimtab.core.costs import Curve, Family, Point
from trimtab.devices import nvml
from trimtab.history import History, Measurement

#: Families kept in memory. Past this, the oldest are only in the history.
_FAMILIES = 4096

#: Where each family has had its first call. That outlasts a runtime, but not the process.
_warm: dict[tuple[str, str], int] = {}


class Costs:
    def __init__(self) -> None:
        self.history = History()
        self._lock = threading.Lock()
        self._loaded: set[str] = set()
        self._families: dict[tuple[str, str], Family] = {}

    def family(self, code: str, name: str) -> Family:
        family = self._families.get((code, name))
        if family is not None:
            return family
        with self._lock:
            if code not in self._loaded:
                self._loaded.add(code)
                for row in filter(_is_possible, self.history.load(code)):
                    point = Point(row.size, row.samples, row.first)
                    self._get(code, row.family).curve(row.curve).points[row.shape] = point
            return self._get(code, name)

    def copies(self, card: str, direction: str) -> Curve:
        return self.family("copies", card).curve(direction)

    def unsaved(self) -> list[Measurement]:
        """What the history lacks. Only ask while the core is not being stepped."""
        rows = []
        for key, family in list(self._families.items()):
            _warm[key] = _warm.get(key, 0) | family.warm
            for name, curve in family.curves.items():
                if curve.changed:
                    curve.changed = False
                    rows += [
                        Measurement(*key, name, shape, point.size, point.samples[:], point.first)
                        for shape, point in curve.points.items()
                    ]
        return rows

    def _get(self, code: str, name: str) -> Family:
        family = self._families.get((code, name))
        if family is None:
            if len(self._families) >= _FAMILIES:
                del self._families[next(iter(self._families))]
            family = self._families[code, name] = Family(name)
            family.warm = _warm.get((code, name), 0)
        return family


def _is_possible(row: Measurement) -> bool:
    """A peak above any card's size is damage. It would keep pieces at one row, for good."""
    if not row.curve.startswith("memory on ") or not (cards := nvml.cards()):
        return True
    return max(row.samples, default=0) <= max(card.total for card in cards.values())
