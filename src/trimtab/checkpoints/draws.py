"""The random numbers that an iterable draws as it goes, as one that chains its epochs does.

Replaying it skips the bodies, and their draws. So where it draws from a generator that a body has
used since, that generator's state is noted, to be put back at the same item.

What an indexed dataset draws, as for augmentation, settles only the batch that it is making. Such
notes are needed only while that batch may be waiting in a queue, so the older ones are dropped.
"""

import itertools
import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from trimtab.checkpoints import loaders, probes

T = TypeVar("T")

#: A note takes up to 5 kB.
MOST_NOTES = 1000
#: The most batches that an iterable is taken to read ahead.
_MOST_AHEAD = 32
_MOST_GENERATORS = 16
#: The index of an item, the name of a generator, and its state before that item was made.
Note: TypeAlias = tuple[int, str, Any]


class Draws:
    """`own` has the program's generators by name."""

    def __init__(self, own: dict[str, Any]) -> None:
        found = probes.of_globals()
        for name, obj in list(own.items())[:_MOST_GENERATORS]:
            if probe := probes.of(obj):
                found[name] = probe
        self._names, self._probes = list(found), list(found.values())
        self._getters = [probe.get for probe in self._probes]
        self._lasting: list[Note] = []
        #: For each of the latest items for which only a dataset drew, its notes.
        self._recent: deque[list[Note]] = deque(maxlen=_MOST_AHEAD)
        self.overflowed = False
        #: What each generator's state would be if no body had run, or None if that is not known.
        self._alone: list[Any] = []
        #: The states as this item began, or as the datasets have left them if nothing else drew.
        self._fetched: list[Any] | None = None

    def notes(self) -> list[Note]:
        return sorted(itertools.chain(self._lasting, *self._recent), key=operator.itemgetter(0))

    def load(self, notes: Iterable[Any]) -> None:
        self._lasting = [(int(index), str(name), state) for index, name, state in notes]

    def follow(
        self, iterator: Iterator[T], replayed: int, inside: Callable[[], list[Any]]
    ) -> Iterator[T]:
        """The same items. Notes are put back for the first `replayed`, and taken for the rest.

        `inside` gives the iterators that `iterator` is reading from at the time.
        """
        index, self._alone = 0, self._states()
        notes = [note for note in self._lasting[::-1] if note[0] < replayed]
        self._lasting = notes[::-1]
        while not self.overflowed:
            while notes and notes[-1][0] == index:
                _, name, state = notes.pop()
                if name in self._names:
                    self._probes[self._names.index(name)].set(state)
            before = self._fetched = self._states()
            try:
                item = next(iterator)
            except StopIteration:
                return
            if not _are_equal(before, after := self._states()):
                new = self._collisions(index, before, after)
                if new and index >= replayed:
                    self._keep(new, _are_equal(self._fetched, after), inside)
            yield item
            index += 1
        yield from rest_of(iterator)

    def _states(self) -> list[Any]:
        return list(map(operator.call, self._getters))

    def _collisions(self, index: int, before: list[Any], after: list[Any]) -> list[Note]:
        """Notes for the generators that this item drew from, and that a replay would miss."""
        found = []
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            if _are_equal(old, new):
                continue
            if not _are_equal(old, self._alone[number]):
                found.append((index, self._names[number], old))
            self._alone[number] = new
        return found

    def _keep(self, notes: list[Note], is_fetched: bool, inside: Callable[[], list[Any]]) -> None:
        if is_fetched:
            self._recent.append(notes)
            self._alone = [None] * len(self._alone)  # A replay without them goes another way.
            return
        self._lasting += notes
        self.overflowed = len(self._lasting) > MOST_NOTES
        loaders.wrap_fetching(inside(), self._fetch)

    def _fetch(self, fetch: Callable[[], T]) -> T:
        is_alone = _are_equal(self._fetched, self._states())
        batch = fetch()
        self._fetched = self._states() if is_alone else None
        return batch


def rest_of(iterator: Iterator[T]) -> Iterator[T]:
    """Its items, without calling its `__iter__`, which may start it again, or closing it."""
    return map(next, itertools.repeat(iterator))


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # They hold arrays.
        return pickle.dumps(a) == pickle.dumps(b)
