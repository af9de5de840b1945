"""Reads a random generator's state quickly enough to do so twice for each item of a loop.

A Mersenne Twister is read from memory, since its own methods take fifty times as long. Its state
includes the spare of each pair of normal values, which is kept beside the words.
"""

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trimtab.checkpoints import generators, rng

#: Its words, and its position in them.
_Twister = ctypes.c_char * (4 * 624 + 4)
#: Whether a `RandomState` has a spare, and its value.
_SPARE = struct.Struct("id")


class Probe(NamedTuple):
    get: Callable[[], Any]
    #: It keeps alive the generator whose memory `get` may read.
    set: Callable[[Any], object]


def of_globals() -> dict[str, Probe]:
    found = {"python": of(random.getstate.__self__), "numpy": of(np.random.get_state.__self__)}  # type: ignore[attr-defined]
    if torch := rng.imported_torch():
        found["torch"] = of(torch.default_generator)
    return {name: probe for name, probe in found.items() if probe}


def of(obj: Any) -> Probe | None:
    if sys.implementation.name == "cpython" and (probe := _of_python(obj) or _of_numpy(obj)):
        return probe
    generator = generators.of(obj)
    return generator and Probe(generator.get, generator.set)


def _of_python(obj: Any) -> Probe | None:
    if type(obj) is not random.Random:
        return None
    raw = _Twister.from_address(id(obj) + object.__basicsize__)
    *words, position = obj.getstate()[1]
    if np.frombuffer(raw.raw, np.uint32).tolist() != [position, *words]:
        return None
    attributes = vars(obj)
    return Probe(lambda: (raw.raw, attributes["gauss_next"]), partial(_put_python, obj))


def _put_python(generator: random.Random, state: tuple[bytes, float | None]) -> None:
    position, *words = np.frombuffer(state[0], np.uint32).tolist()
    generator.setstate((generator.VERSION, (*words, position), state[1]))


def _of_numpy(obj: Any) -> Probe | None:
    if type(obj) is not np.random.RandomState or (offset := _spare_offset()) < 0:
        return None
    if type(bits := obj._bit_generator) is not np.random.MT19937:
        return None
    raw = _Twister.from_address(bits.ctypes.state_address)
    spare = (ctypes.c_char * _SPARE.size).from_address(id(obj) + offset)
    return Probe(lambda: (raw.raw, _SPARE.unpack(spare)), partial(_put_numpy, obj, bits))


def _put_numpy(generator: Any, _bits: Any, state: tuple[bytes, tuple[int, float]]) -> None:
    """`_bits` is only kept alive, since the program may give the generator another."""
    *words, position = np.frombuffer(state[0], np.uint32).tolist()
    generator.set_state(("MT19937", words, min(position, 624), *state[1]))


@functools.cache
def _spare_offset() -> int:
    """Where a `RandomState` has its spare, or -1."""
    generator = np.random.RandomState(0)
    generator.standard_normal()
    spare = _SPARE.pack(1, generator.get_state(legacy=False)["gauss"])
    return ctypes.string_at(id(generator), type(generator).__basicsize__).find(spare)
