"""Finds arrays that share memory, whether they are NumPy's or PyTorch's."""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from trimtab.values.contents import is_dense

#: The exact test is NP-hard. Past this much effort, two arrays are taken to overlap.
_MAX_WORK: Any = 10_000  # NumPy's annotation allows only its two special values.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Extent:
    """The addresses of an array's elements. CUDA's addresses never coincide with the host's."""

    low: int
    high: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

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
        if self.high <= other.low or other.high <= self.low:
            return False
        try:
            return np.shares_memory(np.asarray(self), np.asarray(other), max_work=_MAX_WORK)
        except np.exceptions.TooHardError:
            return True


def extent(leaf: Any) -> Extent | None:
    """None if `leaf` has no memory to share."""
    if isinstance(leaf, np.ndarray):
        address, itemsize, strides = leaf.ctypes.data, leaf.itemsize, leaf.strides
    elif is_dense(leaf):
        address, itemsize = leaf.data_ptr(), leaf.element_size()
        strides = tuple(stride * itemsize for stride in leaf.stride())
    else:
        return None
    shape = tuple(leaf.shape)
    if not (address and itemsize and math.prod(shape)):
        return None
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = address + sum(span for span in spans if span < 0)
    high = address + sum(span for span in spans if span > 0) + itemsize
    return Extent(low, high, address, shape, strides, itemsize)


def is_broadcast(leaf: Any) -> bool:
    """Whether some of an array's elements share memory, which those of a copy would not."""
    if isinstance(leaf, np.ndarray):
        strides = leaf.strides if leaf.size else ()
    else:
        strides = leaf.stride() if leaf.numel() else ()
    return 0 in strides and any(n > 1 for n, s in zip(leaf.shape, strides, strict=True) if not s)


def extents(leaves: Iterable[Any]) -> list[Extent]:
    return [found for found in map(extent, leaves) if found is not None]


class Index(Generic[T]):
    """Extents with their owners, searchable by address."""

    def __init__(self) -> None:
        # One sorted list for each power of two in length, which bounds how far back to look.
        self._levels: dict[int, list[tuple[int, int, Extent, T]]] = {}
        self._tickets = itertools.count()

    def add(self, where: Extent, owner: T) -> tuple[int, int, int]:
        """Returns what `remove` takes."""
        level, ticket = (where.high - where.low).bit_length(), next(self._tickets)
        insort(self._levels.setdefault(level, []), (where.low, ticket, where, owner))
        return level, where.low, ticket

    def remove(self, level: int, low: int, ticket: int) -> None:
        entries = self._levels[level]
        del entries[bisect_left(entries, (low, ticket))]

    def overlapping(self, where: Extent) -> Iterator[T]:
        for level, entries in self._levels.items():
            start = bisect_left(entries, (where.low - (1 << level),))
            for _, _, other, owner in entries[start : bisect_left(entries, (where.high,))]:
                if where.overlaps(other):
                    yield owner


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
