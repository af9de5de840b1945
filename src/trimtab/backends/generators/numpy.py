"""The hooks beneath `np.random`'s functions.

Those are methods of one hidden `RandomState`, which SciPy and scikit-learn also use directly. It
gets a bit generator that sees seeding, saving and restoring. Every draw takes that one's lock, so
the lock puts the thread's stream in place. Whenever the lock is free, the shared stream is there.
"""

import _thread
import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.random import MT19937, RandomState, mtrand

from trimtab.backends.generators import scopes
from trimtab.backends.generators.base import Source, hook, warn_unhooked
from trimtab.backends.generators.scopes import HERE

_C: Any = MT19937
_RLock: Any = _thread.RLock
_SHARED: Any = vars(mtrand)["_rand"]
#: The twister's words and its position; and the spare normal deviate, after whether there is one.
_TWISTER_BYTES = struct.calcsize("624Ii")
_GAUSS = struct.Struct("id")
_REPLACED = "the program has called set_bit_generator"


class _Lock(_RLock):  # type: ignore[misc]
    """A class whose instance can become one of the next."""


class _RoutedLock(_Lock):
    """The program's own threads get the methods in C, which Ctrl-C cannot cut short."""

    @property
    @hook
    def __enter__(self) -> Any:
        return _enter if HERE.scope is not None or HERE.is_foreign else self.acquire

    @property
    @hook
    def __exit__(self) -> Any:
        is_routed = HERE.scope is not None or HERE.is_foreign
        # Not by `super()`, since another thread may have just changed the lock's class back.
        return _exit if is_routed else _RLock.__exit__.__get__(self)


_lock = _Lock()


@hook
def _enter() -> None:
    own = scopes.find(_SOURCE)
    _lock.acquire()
    _SOURCE.outer.append(_SOURCE.load(own))


@hook
def _exit(*_: object) -> None:
    _SOURCE.load(_SOURCE.outer.pop())
    _lock.release()


class _Saved(dict[str, Any]):
    """Some releases of NumPy add the spare deviate with no lock, and so the shared stream's."""

    def __init__(self, state: dict[str, Any], has_gauss: int, gauss: float) -> None:
        super().__init__(state, has_gauss=has_gauss, gauss=gauss)
        self.settled = {"has_gauss", "gauss"}

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self.settled:
            self.settled.remove(key)
        else:
            super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Watched(MT19937):
    lock = _lock

    def __new__(cls, *args: Any) -> Any:
        return MT19937(*args)  # There is only the one.

    def __reduce__(self) -> Any:
        plain = MT19937(0)
        plain.state = self.state
        return plain.__reduce__()

    @hook
    def _legacy_seeding(self, seed: Any) -> None:
        with scopes.setting(_SOURCE) as own, _SOURCE.loaded_with(own):
            _C._legacy_seeding(self, seed)
            _SOURCE.set_gauss(0, 0.0)

    @property
    @hook
    def state(self) -> Any:
        with _SOURCE.lock, _SOURCE.loaded_with(own := scopes.saving(_SOURCE)):
            state = _C.state.__get__(self)
            return state if own is None else _Saved(state, *_GAUSS.unpack(_SOURCE.gauss))

    @state.setter
    @hook
    def state(self, value: Any) -> None:
        with scopes.setting(_SOURCE) as own:
            # `set_state` has put its spare deviate in the stream that was in place, which may
            # have been the shared one.
            with _SOURCE.loaded_with(None):
                if _GAUSS.unpack(_SOURCE.gauss) == (1, value.get("gauss")):
                    _SOURCE.set_gauss(0, 0.0)
            with _SOURCE.loaded_with(own):
                _C.state.__set__(self, value)
                _SOURCE.set_gauss(value.get("has_gauss", 0), value.get("gauss", 0.0))


_Watched.__name__ = "MT19937"  # A state is labelled with it.


class _NumPy(Source):
    """A private generator is a list with its bytes, which are out of date while it is in place."""

    #: The watched bit generator, and the memory of the stream that is in place.
    bits: Any
    twister: memoryview
    gauss: memoryview

    def __init__(self) -> None:
        self.lock = _lock
        self._shared: list[Any] = [None]
        self._loaded: Any = None
        #: What was in place before each time that the lock's owner took it.
        self.outer: list[Any] = []

    def new(self, seed: int) -> Any:
        bits = MT19937(seed)
        return [(bytes(_view(bits.ctypes.state_address, _TWISTER_BYTES)), bytes(_GAUSS.size))]

    def get(self, own: Any) -> Any:
        with self.lock:
            if own is not self._loaded:
                return (own or self._shared)[0]
            return self.twister.tobytes(), self.gauss.tobytes()

    def exchange(self, own: Any, state: Any) -> Any:
        with self.lock, self.loaded_with(own):
            before = self.twister.tobytes(), self.gauss.tobytes()
            self.twister[:], self.gauss[:] = state
        return before

    def route(self, on: bool) -> None:
        _lock.__class__ = _RoutedLock if on else _Lock

    def check(self) -> None:
        if _SHARED._bit_generator is not self.bits:
            warn_unhooked("numpy.random", _REPLACED)

    def after_fork(self) -> None:
        _lock._at_fork_reinit()
        self.outer.clear()
        self.load(None)

    def load(self, own: Any) -> Any:
        """Put a stream in place, and return the one that was. The lock must be held."""
        before = self._loaded
        if own is not before:
            twister, gauss = self.twister, self.gauss
            (before or self._shared)[0] = twister.tobytes(), gauss.tobytes()
            twister[:], gauss[:] = (own or self._shared)[0]
            self._loaded = own
        return before

    @contextmanager
    def loaded_with(self, own: Any) -> Iterator[None]:
        before = self.load(own)
        try:
            yield
        finally:
            self.load(before)

    def set_gauss(self, has_gauss: int, gauss: float) -> None:
        _GAUSS.pack_into(self.gauss, 0, has_gauss, gauss)


_SOURCE = _NumPy()


def install() -> None:
    plain = _SHARED._bit_generator
    if type(plain) is not MT19937:
        raise RuntimeError(_REPLACED)
    _SOURCE.gauss = _view(id(_SHARED) + _gauss_offset(), _GAUSS.size)
    bits = _SOURCE.bits = _C.__new__(_Watched)
    bits.__init__(0)
    _SOURCE.twister = _view(bits.ctypes.state_address, _TWISTER_BYTES)
    with plain.lock, _lock:
        spare = _SOURCE.gauss.tobytes()
        _C.state.__set__(bits, plain.state)
        mtrand.set_bit_generator(bits)
        _SOURCE.gauss[:] = spare
    scopes.add(_SOURCE)


def _gauss_offset() -> int:
    """Where a `RandomState` keeps its spare deviate. `get_state` takes 40 µs, a draw 0.3."""
    probe: Any = RandomState(0)
    probe.standard_normal()
    spare = _GAUSS.pack(*probe.get_state()[3:])
    return ctypes.string_at(id(probe), RandomState.__basicsize__).index(spare)


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
