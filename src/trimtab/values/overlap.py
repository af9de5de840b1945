"""Finds arrays that share memory, whether they are NumPy's or PyTorch's.

NumPy's test of two arrays is exact, and `Index` picks the few pairs that need it. Address ranges
alone cannot: all columns of a matrix span nearly the same range. But modulo the length of a row,
each column has addresses of its own. So an array is *folded* into a box, with one interval for its
addresses and one for their remainders by each stride in turn. Arrays that share a byte have boxes
that intersect, whichever strides were used, so the choice of strides affects only the speed.
"""

import itertools
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np

from trimtab.values import arrays

#: The exact test is NP-hard. Past this much effort, two arrays are taken to overlap.
_MAX_WORK: Any = 10_000  # NumPy's annotation allows only its two special values.
#: Comparing with this many extents is cheaper than folding them.
_FEW = 8
#: Each stride can double an extent's boxes, and each set of strides folds all extents anew.
_MAX_STRIDES, _MAX_FOLDINGS = 6, 8

T = TypeVar("T")
#: The length and stride of each axis, by falling stride. An element's bytes count as an axis.
_Axes = list[tuple[int, int]]
#: A half-open interval in each dimension.
_Box = tuple[tuple[int, int], ...]
_Strides = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Extent:
    """The addresses of an array's elements. CUDA's addresses never coincide with the host's."""

    low: int
    high: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    memory: Callable[[], object | None] = field(compare=False)

    def is_freed(self) -> bool:
        """From then on, its addresses may be any other array's."""
        return self.memory() is None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # For NumPy's overlap test only, which never reads the memory.
        return {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }

    def overlaps(self, other: "Extent") -> bool:
        if self.high <= other.low or other.high <= self.low or self.is_freed() or other.is_freed():
            return False
        try:
            return np.shares_memory(np.asarray(self), np.asarray(other), max_work=_MAX_WORK)
        except np.exceptions.TooHardError:
            return True


def extent(leaf: Any) -> Extent | None:
    """None if `leaf` has no memory to share."""
    kind = arrays.of(leaf)
    if (found := kind.addresses(leaf)) is None:
        return None
    address, itemsize, strides = found
    shape = tuple(leaf.shape)
    if not (address and itemsize and math.prod(shape)):
        return None
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = address + sum(span for span in spans if span < 0)
    high = address + sum(span for span in spans if span > 0) + itemsize
    return Extent(low, high, address, shape, strides, itemsize, kind.weak_memory(leaf))


def is_broadcast(leaf: Any) -> bool:
    """Whether some of an array's elements share memory, which those of a copy would not."""
    found = arrays.of(leaf).addresses(leaf)
    strides = found[2] if found is not None and 0 not in leaf.shape else ()
    return 0 in strides and any(n > 1 for n, s in zip(leaf.shape, strides, strict=True) if not s)


def extents(leaves: Iterable[Any]) -> list[Extent]:
    return [found for found in map(extent, leaves) if found is not None]


class Index(Generic[T]):
    """Extents with their owners, searchable by the memory that they cover."""

    def __init__(self) -> None:
        #: Disjoint, and in order of address.
        self._regions: list[_Region] = []
        self._entries: dict[int, tuple[Extent, T, _Strides]] = {}
        self._tickets = itertools.count()

    def add(self, where: Extent, owner: T) -> tuple[int, int, int]:
        """Returns what `remove` takes."""
        ticket, strides = next(self._tickets), _strides(where)
        self._entries[ticket] = (where, owner, strides)
        found = self._find(where.low, where.high)
        region = _merged(self._regions[found], where)
        self._regions[found] = [region]
        region.add(strides, ticket, where)
        return where.low, where.high, ticket

    def remove(self, low: int, high: int, ticket: int) -> None:
        _, _, strides = self._entries.pop(ticket)
        found = self._find(low, high)
        [region] = self._regions[found]
        region.remove(strides, ticket)
        if not region.count:
            del self._regions[found]

    def overlapping(self, where: Extent) -> Iterator[T]:
        """The owner of each extent that shares memory with `where`, oldest first."""
        tickets: list[int] = []
        for region in self._regions[self._find(where.low, where.high)]:
            for group in region.groups.values():
                tickets += group.candidates(where)
        for other, owner, _ in [self._entries[ticket] for ticket in sorted(tickets)]:
            if where.overlaps(other):
                yield owner

    def _find(self, low: int, high: int) -> slice:
        """The regions that intersect a range of addresses."""
        start = bisect_right(self._regions, low, key=_HIGH)
        return slice(start, bisect_left(self._regions, high, start, key=_LOW))


@dataclass(slots=True)
class _Region:
    """Extents whose address ranges are chained together, as those of one array's views are."""

    low: int
    high: int
    count: int = 0
    groups: dict[_Strides, "_Group"] = field(default_factory=dict)

    def add(self, strides: _Strides, ticket: int, where: Extent) -> None:
        if strides not in self.groups:
            self.groups[strides] = _Group(strides)
        self.groups[strides].add(ticket, where)
        self.count += 1

    def remove(self, strides: _Strides, ticket: int) -> None:
        self.groups[strides].remove(ticket)
        if not self.groups[strides].extents:
            del self.groups[strides]
        self.count -= 1


_LOW, _HIGH, _COUNT = attrgetter("low"), attrgetter("high"), attrgetter("count")


def _merged(regions: list[_Region], where: Extent) -> _Region:
    """One region for `regions` and `where`. The fullest is reused, so that extents seldom move."""
    if not regions:
        return _Region(where.low, where.high)
    fullest = max(regions, key=_COUNT)
    fullest.low, fullest.high = min(where.low, regions[0].low), max(where.high, regions[-1].high)
    for region in regions:
        if region is not fullest:
            for strides, group in region.groups.items():
                for ticket, other in group.extents.items():
                    fullest.add(strides, ticket, other)
    return fullest


class _Group:
    """The extents of one region that have the same strides."""

    __slots__ = ("_foldings", "_strides", "extents")

    def __init__(self, strides: _Strides) -> None:
        self._strides = strides
        self.extents: dict[int, Extent] = {}
        #: By the strides that they use. Each is built when a search first needs it.
        self._foldings: dict[_Strides, _Folding] = {}

    def add(self, ticket: int, where: Extent) -> None:
        self.extents[ticket] = where
        for folding in self._foldings.values():
            folding.add(ticket, where)

    def remove(self, ticket: int) -> None:
        where = self.extents.pop(ticket)
        for folding in self._foldings.values():
            folding.remove(ticket, where)

    def candidates(self, where: Extent) -> Iterable[int]:
        """The tickets of all that overlap `where`, and of few others."""
        if len(self.extents) <= _FEW:
            return self.extents
        # The strides of `where` count too: only a column's own tells it from parts of rows.
        strides = tuple(sorted({*self._strides, *_strides(where)}, reverse=True)[:_MAX_STRIDES])
        if strides not in self._foldings and len(self._foldings) >= _MAX_FOLDINGS:
            strides = self._strides
        if strides not in self._foldings:
            self._foldings[strides] = _Folding(strides, self._strides, self.extents)
        return self._foldings[strides].search(where)


class _Folding:
    """A group's extents as boxes, folded by one set of strides."""

    def __init__(self, strides: _Strides, own: _Strides, extents: dict[int, Extent]) -> None:
        self._strides = strides
        #: Any will do, but few boxes wrap round if it is near the start of the array.
        self._origin = min(where.low for where in extents.values())
        #: What is searched for is narrow modulo the strides that only it has, and may span the
        #: whole group in other dimensions. So those strides go first.
        self._order = sorted(range(len(strides) + 1), key=lambda d: not d or strides[d - 1] in own)
        self._grid = _Grid(0)
        for ticket, where in extents.items():
            self.add(ticket, where)

    def add(self, ticket: int, where: Extent) -> None:
        for box in self._boxes(where):
            self._grid.add(box, ticket)

    def remove(self, ticket: int, where: Extent) -> None:
        for box in self._boxes(where):
            self._grid.remove(box, ticket)

    def search(self, where: Extent) -> set[int]:
        found: set[int] = set()
        for box in self._boxes(where):
            self._grid.search(box, found)
        return found

    def _boxes(self, where: Extent) -> set[_Box]:
        """For each byte's offset x, some box holds (x, x % s0, x % s0 % s1, ...), reordered."""
        axes, low = _axes(where), where.low - self._origin
        parts = [([(low, where.high - self._origin)], low)]
        for modulus in self._strides:
            axes, period = _fold(axes, modulus)
            span, folded = _span(axes), []
            for intervals, offset in parts:
                start = offset % period
                folded.append(([*intervals, (start, min(start + span, modulus))], start))
                if start + span > modulus:  # The rest wraps round to zero.
                    folded.append(([*intervals, (0, start + span - modulus)], start - modulus))
            parts = folded
        return {tuple([intervals[d] for d in self._order]) for intervals, _ in parts}


class _Grid:
    """Boxes, sorted into cells by where they start in one dimension. A cell sorts by the next."""

    __slots__ = ("_boxes", "_dimension", "_levels")

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        #: For each power of two in width, which bounds how far back to look: the numbers of the
        #: cells that are in use, in order, and those cells.
        self._levels: dict[int, tuple[list[int], dict[int, _Grid]]] = {}
        #: Past the last dimension, the boxes themselves, with their tickets.
        self._boxes: set[tuple[_Box, int]] = set()

    def add(self, box: _Box, ticket: int) -> None:
        if self._dimension == len(box):
            self._boxes.add((box, ticket))
            return
        level, number = self._cell_of(box)
        numbers, cells = self._levels.setdefault(level, ([], {}))
        if number not in cells:
            insort(numbers, number)
            cells[number] = _Grid(self._dimension + 1)
        cells[number].add(box, ticket)

    def remove(self, box: _Box, ticket: int) -> bool:
        """True if it is now empty."""
        if self._dimension == len(box):
            self._boxes.remove((box, ticket))
            return not self._boxes
        level, number = self._cell_of(box)
        numbers, cells = self._levels[level]
        if cells[number].remove(box, ticket):
            del cells[number], numbers[bisect_left(numbers, number)]
            if not cells:
                del self._levels[level]
        return not self._levels

    def search(self, box: _Box, found: set[int]) -> None:
        """Add the tickets of the boxes that intersect `box` to `found`."""
        if self._dimension == len(box):
            found.update(ticket for other, ticket in self._boxes if _intersect(box, other))
            return
        low, high = box[self._dimension]
        for level, (numbers, cells) in self._levels.items():
            start = bisect_left(numbers, (low - (2 << level)) >> level)
            for number in numbers[start : bisect_right(numbers, (high - 1) >> level)]:
                cells[number].search(box, found)

    def _cell_of(self, box: _Box) -> tuple[int, int]:
        """A box is at least one cell wide, and less than two."""
        low, high = box[self._dimension]
        level = (high - low).bit_length() - 1
        return level, low >> level


def _intersect(one: _Box, other: _Box) -> bool:
    return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other, strict=True))


def _axes(where: Extent) -> _Axes:
    """The fewest axes that give the bytes of `where`, counting from its lowest address."""
    given = zip(map(abs, where.strides), where.shape, strict=True)
    axes: _Axes = []
    for stride, length in sorted([(1, where.itemsize), *given]):
        if not stride or length == 1:
            continue
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        else:
            axes.append((length, stride))
    return axes[::-1]


def _strides(where: Extent) -> _Strides:
    """Those that leave gaps. A contiguous array has none."""
    return tuple([stride for _, stride in _axes(where) if stride > 1][:_MAX_STRIDES])


def _span(axes: _Axes) -> int:
    return 1 + sum([(length - 1) * stride for length, stride in axes])


def _fold(axes: _Axes, modulus: int) -> tuple[_Axes, int]:
    """Axes that span at most `modulus`, and cover the remainders of all that `axes` cover.

    They repeat with the period that is also returned, which divides `modulus`.
    """
    inner, period = [axis for axis in axes if axis[1] % modulus], modulus
    while _span(inner) > period:
        period = math.gcd(period, inner.pop(0)[1])
    return [(modulus // period, period)] * (period < modulus) + inner, period


def written_overlap(written: list[Any], others: list[Any]) -> bool:
    """Whether one of `written` shares memory with a different array from either list."""
    index: Index[None] = Index()
    distinct = {id(leaf): leaf for leaf in written}
    for where in extents(distinct.values()):
        if any(True for _ in index.overlapping(where)):
            return True
        index.add(where, None)
    rest = extents(leaf for leaf in others if id(leaf) not in distinct)
    return any(True for where in rest for _ in index.overlapping(where))


def index_of(leaves: Iterable[Any]) -> Index[None]:
    index: Index[None] = Index()
    for where in extents(leaves):
        index.add(where, None)
    return index


def is_in(index: Index[Any], leaf: Any) -> bool:
    """Whether an array shares memory with any in `index`."""
    where = extent(leaf)
    return where is not None and any(True for _ in index.overlapping(where))
