"""The loop's iterable: its length, and the way to the item that comes next."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from trimtab.values import tree

#: Iterating with one of these, or with none, is the same as indexing from 0.
_BY_INDEX = (list.__iter__, tuple.__iter__, np.ndarray.__iter__, Sequence.__iter__, None)
#: Iterators whose `__reduce__` gives what they iterate over.
_WRAPPERS: tuple[type, ...] = (enumerate, type(iter([])), type(iter(())), type(iter(set())))
_LOADER = "torch.utils.data.dataloader."
_SAMPLED = 1000


def source(iterable: Any) -> Any:
    """What is inside any progress bars and `enumerate`."""
    if "tqdm.std.tqdm" in tree.base_names(iterable):
        return source(iterable.iterable)
    return source(iterable.__reduce__()[1][0]) if type(iterable) in _WRAPPERS else iterable


def sample(items: Any) -> int | None:
    """A checksum of evenly spaced items, if they are names or numbers that cost nothing to read."""
    is_array = tree.kind_of(items) in (tree.ARRAY, tree.TENSOR) and items.ndim == 1
    if not (is_array or type(items) in (list, tuple, range)) or not (count := length(items)):
        return None
    some = items[:: count // _SAMPLED + 1]
    texts = list(map(_text, some.tolist() if is_array else some))
    return None if None in texts else zlib.crc32(ascii(texts).encode())


def _text(item: Any) -> str | None:
    """Floats have none, since another device may round them differently."""
    if isinstance(item, tuple):
        texts = list(map(_text, item))
        return None if None in texts else ascii(texts)
    if isinstance(item, int | np.integer):
        return hex(item)
    return str(item) if isinstance(item, str | PurePath) else None


def length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, OverflowError):
        return None


def skip(iterable: Iterable[Any], count: int) -> tuple[Iterator[Any], int]:
    """An iterator after `count` items, and how many there were to skip."""
    if isinstance(iterable, range):
        return iter(iterable[count:]), count
    is_indexed = getattr(type(iterable), "__iter__", None) in _BY_INDEX
    if (is_indexed or tree.kind_of(iterable) is tree.TENSOR) and length(iterable) is not None:
        return _by_index(iterable, count), count
    iterator = iter(iterable)
    return iterator, sum(1 for _ in itertools.islice(iterator, count))


def comes_from_workers(iterable: Any) -> bool:
    """Whether other processes make its items, so that waiting for one changes nothing here."""
    bases = tree.base_names(inner := source(iterable))
    if f"{_LOADER}DataLoader" in bases:
        return bool(inner.num_workers)
    return f"{_LOADER}_MultiProcessingDataLoaderIter" in bases


def _by_index(sequence: Any, index: int) -> Iterator[Any]:
    while index < len(sequence):  # A list may grow meanwhile.
        yield sequence[index]
        index += 1
