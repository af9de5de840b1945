"""The random numbers that an iterable draws as it goes, as one that chains its epochs does.

Replaying it skips the bodies, and their draws. So where it draws from a generator that a body has
used since, that generator's state is noted, to be put back at the same item.
"""

import ctypes
import itertools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trimtab.checkpoints import generators, rng

T = TypeVar("T")

#: A note takes up to 5 kB.
MOST_NOTES = 1000
_MOST_GENERATORS = 16
#: The bytes of a Mersenne Twister: its words, and its position in them.
_TWISTER = 4 * 624 + 4


class _Source(NamedTuple):
    #: Called twice for each item, so it must be quick. `==` compares its results.
    get: Callable[[], Any]
    set: Callable[[Any], object]


class Draws:
    """`own` has the program's generators by name."""

    def __init__(self, own: dict[str, Any]) -> None:
        sources = _global_sources()
        for name, obj in list(own.items())[:_MOST_GENERATORS]:
            if generator := generators.of(obj):
                sources[name] = _Source(generator.get, generator.set)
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
        index = 0
        self._alone = self._states()
        notes = [note for note in self.notes[::-1] if note[0] < replayed]
        self.notes = notes[::-1]
        while not self.overflowed:
            while notes and notes[-1][0] == index:
                _, name, state = notes.pop()
                if name in self._names:
                    self._sources[self._names.index(name)].set(_unpacked(state))
            before = self._states()
            try:
                item = next(iterator)
            except StopIteration:
                return
            self._compare(index, before, is_new=index >= replayed)
            yield item
            index += 1
        yield from rest_of(iterator)

    def _states(self) -> list[Any]:
        return [source.get() for source in self._sources]

    def _compare(self, index: int, before: list[Any], *, is_new: bool) -> None:
        for number, (old, new) in enumerate(zip(before, self._states(), strict=True)):
            if _are_equal(old, new):
                continue
            if is_new and not _are_equal(old, self._alone[number]):
                self.notes.append((index, self._names[number], _packed(old)))
            self._alone[number] = new
        self.overflowed = len(self.notes) > MOST_NOTES


def rest_of(iterator: Iterator[T]) -> Iterator[T]:
    """Its items, without calling its `__iter__`, which may start it again, or closing it."""
    return map(next, itertools.repeat(iterator))


def _global_sources() -> dict[str, _Source]:
    sources = {"python": _Source(random.getstate, random.setstate)}
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if isinstance(bits, np.random.MT19937):
        # NumPy's `get_state` takes fifty times as long.
        raw = (ctypes.c_char * _TWISTER).from_address(bits.ctypes.state_address)
        sources["numpy"] = _Source(lambda: bits and raw.raw, lambda s: _put_twister(bits, s))
    elif generator := generators.of(bits):
        sources["numpy"] = _Source(generator.get, generator.set)
    if (torch := rng.imported_torch()) and (generator := generators.of(torch.default_generator)):
        sources["torch"] = _Source(generator.get, generator.set)
    return sources


def _put_twister(bits: Any, state: bytes) -> None:
    words = np.frombuffer(state, np.uint32)
    position = min(int(words[624]), 624)
    bits.state = {"bit_generator": "MT19937", "state": {"key": words[:624], "pos": position}}


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # They hold arrays.
        return pickle.dumps(a) == pickle.dumps(b)


def _packed(state: Any) -> Any:
    """A Python generator's 625 words would each be a node of the header."""
    if type(state) is tuple and type(state[1]) is tuple:
        return [state[0], np.array(state[1], np.uint32), state[2]]
    return state


def _unpacked(state: Any) -> Any:
    return (state[0], tuple(state[1].tolist()), state[2]) if type(state) is list else state
