"""Cuts an array into tiles by slicing alone, and arranges their handles in a grid."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from trimtab import units
from trimtab.errors import UsageError
from trimtab.values import arrays, files, tree

Index = tuple[slice, ...]


class Grid(tuple[Any, ...]):
    """Nested tuples that also take several indices at once. A task gets one of the tiles."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return (len(self), *(self[0].shape if self and type(self[0]) is Grid else ()))

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if type(key) is tuple and key else (key,)
        try:
            found = super().__getitem__(first)
        except IndexError:
            raise IndexError(f"index {first} is outside an axis of {len(self)} tiles") from None
        if rest and self and type(super().__getitem__(0)) is not Grid:
            raise IndexError("there are more indices than the grid has axes")
        if type(first) is slice:
            return Grid([row[*rest] for row in found] if rest else found)
        return found[*rest] if rest else found


class Window:
    """A tile of an array whose slices may be copies, as those of a file are."""

    #: Few libraries let threads share a file, and two tiles may be parts of one chunk.
    _lock = threading.RLock()

    def __init__(self, source: Any, index: Index) -> None:
        self.source, self.index = source, index
        self.shape = tuple(cut.stop - cut.start for cut in index)

    def read(self) -> Any:
        with self._lock, self._explaining("read", ""):
            return self.source[self.index]

    def check_writable(self) -> None:
        if (file := files.of(self.source)) is not None and (why := file.why_read_only()):
            raise files.FileError(f"{self} cannot be updated, since {why}. It is as it was.")

    def write(self, values: Any) -> None:
        with self._lock, self._explaining("write", " It may be partly written."):
            if (file := files.of(self.source)) is None:
                self.source[self.index] = values
            else:
                file.store(self.index, values)

    def __str__(self) -> str:
        where = ", ".join(f"{cut.start}:{cut.stop}" for cut in self.index)
        return f"the tile [{where}] of a {type(self.source).__name__}"

    @contextmanager
    def _explaining(self, verb: str, state: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_file = files.is_closed(self.source) or files.of(self.source) is not None
            if not is_file or isinstance(error, MemoryError):
                raise
            why = files.why_failed(self.source, error)
            raise files.FileError(f"could not {verb} {self}: {why}.{state}") from error

    def part(self, index: Index) -> Window:
        pairs = zip(self.index, index, strict=True)
        return Window(
            self.source, tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)
        )

    def overlaps(self, other: Window) -> bool:
        pairs = zip(self.index, other.index, strict=True)
        return all(a.start < b.stop and b.start < a.stop for a, b in pairs)

    def __reduce__(self) -> Any:
        raise UsageError(
            f"a tile of a {type(self.source).__name__} cannot leave this process, since its updates"
            " would not reach the original; load the array, and make tiles of that"
        )


def window_on(array: Any) -> Window:
    """On all of it."""
    if type(array) is Window:
        return array
    return Window(array, tuple(slice(0, operator.index(length)) for length in array.shape))


def has_views(array: Any) -> bool:
    return arrays.is_array(tree.kind_of(array))


def loaded(obj: Any) -> Any:
    """An array's elements, if a copy of the object might not hold them, as with one in a file."""
    found = files.unshared(obj.read() if type(obj) is Window else obj)
    if (file := files.of(found)) is not None and files.is_labelled(file):
        return found.compute() if files.is_lazy(file) else found
    is_array = hasattr(obj, "dtype") and getattr(obj, "shape", None)
    if file is not None or (is_array and tree.kind_of(obj) is tree.OPAQUE):
        with suppress(TypeError, LookupError, NotImplementedError):  # It takes no slices.
            return window_on(obj).read()
    return found


def cuts(array: Any, shape: int | Iterable[int]) -> list[list[slice]]:
    """For each axis, the slices of tiles of that shape. The last may be shorter."""
    if files.is_closed(array):
        raise files.FileError("tiles() got a Dataset from a closed file")
    name, lengths = type(array).__name__, tuple(getattr(array, "shape", None) or ())
    if not lengths:
        raise UsageError(f"tiles() needs a handle on an array with axes, and not on this {name}")
    if arrays.wants_gradient(array):
        raise UsageError(
            "the tiles of a tensor that requires grad would not pass their gradients on to it; use"
            " tt.data(tensor.detach())"
        )
    sizes = list(shape) if isinstance(shape, Iterable) else [shape] * len(lengths)
    if len(sizes) != len(lengths):
        raise UsageError(
            f"tiles({shape!r}) needs a tile's length along each axis of an array of shape"
            f" {lengths}, or one length for all"
        )
    sizes = [units.parse_count(size, "a tile's length", least=1) for size in sizes]
    try:
        if type(array) is not Window:
            array[(slice(0, 0),) * len(lengths)]
    except Exception as error:
        raise UsageError(f"tiles() cannot slice this {name} along its axes: {error!r}") from error
    return [
        [slice(start, min(start + size, length)) for start in range(0, length, size)]
        for length, size in zip(lengths, sizes, strict=True)
    ]


def build(axes: Sequence[list[slice]], tile: Callable[[Index], Any], index: Index = ()) -> Any:
    return Grid(build(axes[1:], tile, (*index, cut)) for cut in axes[0]) if axes else tile(index)
