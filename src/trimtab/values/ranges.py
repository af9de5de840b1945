"""A set of rows, kept as ranges."""

from collections.abc import Iterator

#: A message lists at most this many ranges.
_LISTED = 12


class Ranges:
    def __init__(self) -> None:
        #: In order, with a gap between any two.
        self._ranges: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._ranges)

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def __str__(self) -> str:
        listed = ", ".join(f"{start}:{stop}" for start, stop in self._ranges[:_LISTED])
        more = len(self._ranges) - _LISTED
        return f"{listed} and {more} more ranges" if more > 0 else listed

    def add(self, start: int, stop: int) -> None:
        touched = [(start, stop), *((a, b) for a, b in self if a <= stop and start <= b)]
        apart = [(a, b) for a, b in self if a > stop or start > b]
        self._ranges = sorted([*apart, (min(touched)[0], max(b for _, b in touched))])

    def covers(self, start: int, stop: int) -> bool:
        return any(a <= start and stop <= b for a, b in self)

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of that range which it lacks."""
        found = []
        for a, b in self:
            if start < min(a, stop):
                found.append((start, min(a, stop)))
            start = max(start, b)
        return [*found, (start, stop)] if start < stop else found
