"""The loop's iterable: its length, and the way to the item that comes next."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trimtab.runtime import tree

#: Iterating with one of these, or with none, is the same as indexing from 0.
_BY_INDEX = (list.__iter__, tuple.__iter__, np.ndarray.__iter__, Sequence.__iter__, None)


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
    is_loader = "torch.utils.data.dataloader.DataLoader" in tree.base_names(iterable)
    return is_loader and iterable.num_workers > 0


def _by_index(sequence: Any, index: int) -> Iterator[Any]:
    while index < len(sequence):  # A list may grow meanwhile.
        yield sequence[index]
        index += 1
