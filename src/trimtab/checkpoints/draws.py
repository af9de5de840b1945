"""The random numbers that an iterable draws as it goes, as one that chains its epochs does.

Replaying it skips the bodies, and their draws. So where it draws from a generator that a body has
used since, that generator's state is noted, to be put back at the same item.
"""

import ctypes
import itertools
import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trimtab.checkpoints import generators, rng

T = TypeVar("T")

#: A note takes up to 5 kB.
MOST_NOTES = 1000
_MOST_GENERATORS = 16
#: The bytes of a Mersenne Twister: its words, and its position in them.
_Twister = ctypes.c_char * (4 * 624 + 4)


class _Source(NamedTuple):
    #: Called twice for each item, so it must be quick. `==` compares its results.
    get: Callable[[], Any]
    #: It keeps alive the generator whose memory `get` may read.
    set: Callable[[Any], object]


class Draws:
    """`own` has the program's generators by name."""

    def __init__(self, own: dict[str, Any]) -> None:
        sources = _global_sources()
        for name, obj in list(own.items())[:_MOST_GENERATORS]:
            if source := _source(obj):
                sources[name] = source
        self._names, self._sources = list(sources), list(sources.values())
        #: The index of an item, the name of a generator, and its state before that item was made.
        self.notes: list[tuple[int, str, Any]] = []
        self.overflowed = False
        #: What each generator's state would be if no body had run.
        self._alone: list[Any] = []

    def load(self, notes: Iterable[Any]) -> None:
        self.notes = [(int(index), str(name), state) for index, name, state in notes]

    def follow(self, iterator: Iterator[T], replayed: int) -> Iterator[T]:
        """The same items. Notes are put back for the first `replayed`, and taken for the rest."""
        index, getters = 0, [source.get for source in self._sources]
        self._alone = list(map(operator.call, getters))
        notes = [note for note in self.notes[::-1] if note[0] < replayed]
        self.notes = notes[::-1]
        while not self.overflowed:
            while notes and notes[-1][0] == index:
                _, name, state = notes.pop()
                if name in self._names:
                    self._sources[self._names.index(name)].set(state)
            before = list(map(operator.call, getters))
            try:
                item = next(iterator)
            except StopIteration:
                return
            if not _are_equal(before, after := list(map(operator.call, getters))):
                self._note(index, before, after, is_new=index >= replayed)
            yield item
            index += 1
        yield from rest_of(iterator)

    def _note(self, index: int, before: list[Any], after: list[Any], *, is_new: bool) -> None:
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            if _are_equal(old, new):
                continue
            if is_new and not _are_equal(old, self._alone[number]):
                self.notes.append((index, self._names[number], old))
            self._alone[number] = new
        self.overflowed = len(self.notes) > MOST_NOTES


def rest_of(iterator: Iterator[T]) -> Iterator[T]:
    """Its items, without calling its `__iter__`, which may start it again, or closing it."""
    return map(next, itertools.repeat(iterator))


def _global_sources() -> dict[str, _Source]:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    found = {"python": _source(random.getstate.__self__), "numpy": _source(bits)}  # type: ignore[attr-defined]
    if torch := rng.imported_torch():
        found["torch"] = _source(torch.default_generator)
    return {name: source for name, source in found.items() if source}


def _source(obj: Any) -> _Source | None:
    """A Mersenne Twister is read from memory, since its own methods take fifty times as long."""
    if type(obj) is np.random.MT19937:
        raw = _Twister.from_address(obj.ctypes.state_address)
        return _Source(partial(bytes, raw), partial(_put_numpy, obj))
    if type(obj) is random.Random and sys.implementation.name == "cpython":
        raw = _Twister.from_address(id(obj) + object.__basicsize__)
        *words, position = obj.getstate()[1]
        if np.frombuffer(bytes(raw), np.uint32).tolist() == [position, *words]:
            return _Source(partial(bytes, raw), partial(_put_python, obj))
    generator = generators.of(obj)
    return generator and _Source(generator.get, generator.set)


def _put_numpy(bits: Any, state: bytes) -> None:
    *words, position = np.frombuffer(state, np.uint32).tolist()
    bits.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": min(position, 624)}}


def _put_python(generator: random.Random, state: bytes) -> None:
    position, *words = np.frombuffer(state, np.uint32).tolist()
    generator.setstate((generator.VERSION, (*words, position), None))


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # They hold arrays.
        return pickle.dumps(a) == pickle.dumps(b)
