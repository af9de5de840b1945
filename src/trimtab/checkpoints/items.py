"""The loop's iterable: its length, and the way to the item that comes next."""

import gc
import itertools
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from trimtab.checkpoints import digests, libraries, loaders, scope
from trimtab.checkpoints.draws import Draws, rest_of
from trimtab.values import tree

#: Iterating with one of these, or with none, is the same as indexing from 0.
_BY_INDEX = (list.__iter__, tuple.__iter__, np.ndarray.__iter__, Sequence.__iter__, None)
#: Iterators whose `__reduce__` gives what they iterate over.
_WRAPPERS: tuple[type, ...] = (enumerate, type(iter([])), type(iter(())), type(iter(set())))
#: Iterators that call nothing but the iterators in them.
_PLAIN = frozenset(
    {enumerate, zip, itertools.islice, itertools.count, itertools.product, itertools.repeat}
    | {type(iter(each)) for each in ([0], (0,), range(1), {0: 0}, {0: 0}.values(), {0: 0}.items())}
)
_LOADER = "torch.utils.data.dataloader."
_SAMPLED = 1000
#: A longer list or tuple is taken for data, and not for the arguments of a `zip` or a `chain`.
_MOST_CHAINED = 16
_MOST_WRAPPERS = 200


def source(iterable: Any) -> Any:
    """What is inside any progress bars and `enumerate`."""
    if "tqdm.std.tqdm" in tree.base_names(iterable):
        return source(iterable.iterable)
    return source(iterable.__reduce__()[1][0]) if type(iterable) in _WRAPPERS else iterable


def behind(iterable: Any) -> tuple[list[Any], list[Any]]:
    """The loaders and generators that its items come from, and the iterators on the way to them."""
    sources, iterators = [], []
    seen: set[int] = set()
    queue = deque([] if type(iterable) in (list, tuple) else [iterable])
    while queue and len(seen) < _MOST_WRAPPERS:
        value = queue.popleft()
        if id(value) in seen or libraries.is_constant(value):
            continue
        seen.add(id(value))
        if scope.is_iterator(value):
            iterators.append(value)
        if libraries.is_a(value, "tqdm.std.tqdm"):
            queue.append(value.iterable)
        elif scope.is_source(value):
            sources.append(value)
        elif type(value) is types.GeneratorType and (frame := value.gi_frame):
            named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
            queue += [*gc.get_referents(value), *gc.get_referents(frame), *named]
        elif scope.is_iterator(value) or type(value) is types.CellType:
            queue += gc.get_referents(value)
        elif type(value) in (list, tuple) and len(value) <= _MOST_CHAINED:
            queue += value
    return sources, iterators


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
    except (TypeError, OverflowError, RuntimeError):  # Lightning's loaders raise the last.
        return None


def is_indexed(iterable: Any) -> bool:
    """Whether its finished items can be skipped without making them."""
    by_index = getattr(type(iterable), "__iter__", None) in _BY_INDEX
    is_sequence = by_index or tree.kind_of(iterable) is tree.TENSOR
    return isinstance(iterable, range) or (is_sequence and length(iterable) is not None)


class Reader:
    """Makes a loop's iterator, and notes what another run needs in order to replay it."""

    def __init__(self, iterable: Iterable[Any], draws: Draws) -> None:
        self._iterable, self.draws = iterable, draws
        #: A digest of the first item, to show a replay that has gone another way.
        self.first: int | None = None

    def after(self, count: int) -> tuple[Iterator[Any], int]:
        """An iterator after `count` items, and how many there were to skip."""
        iterable = self._iterable
        if is_indexed(iterable):
            if isinstance(iterable, range):
                return iter(iterable[count:]), count
            return _by_index(iterable, count) if count else iter(iterable), count
        iterator = raw = iter(iterable)
        if not _is_settled(iterable):
            iterator = self.draws.follow(raw, count, lambda: behind(raw)[1])
        iterator = self._noting_first(iterator)
        return iterator, sum(1 for _ in itertools.islice(iterator, count))

    def _noting_first(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for item in rest_of(iterator):
            if self.first is None:
                self.first = digests.of_item(item)
            yield item


def comes_from_workers(iterable: Any) -> bool:
    """Whether other processes make its items, so that waiting for one changes nothing here."""
    bases = tree.base_names(inner := source(iterable))
    if f"{_LOADER}DataLoader" in bases:
        return bool(inner.num_workers)
    return f"{_LOADER}_MultiProcessingDataLoaderIter" in bases


def _is_settled(iterable: Any) -> bool:
    """Whether a replay gives the same items from any point on, whatever the bodies have drawn."""
    inner = source(iterable)
    if type(inner) in (list, tuple, range, dict) or loaders.shuffles_up_front(inner):
        return True
    sources, iterators = behind(inner)
    return not sources and type(inner) in _PLAIN and _PLAIN.issuperset(map(type, iterators))


def _by_index(sequence: Any, index: int) -> Iterator[Any]:
    while index < len(sequence):  # A list may grow meanwhile.
        yield sequence[index]
        index += 1
