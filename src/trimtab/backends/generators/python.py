"""The hooks beneath the `random` module.

Its functions are methods of one hidden `Random`. That gets a class in which `super()` leads to the
hooks. Only `random.random` and `random.getrandbits` are bound straight to C, and so are pointed
elsewhere while any stream is private.
"""

import _random
import ctypes
import inspect
import operator
import random
import sys
import threading
from functools import partial
from typing import Any

from trimtab.backends.generators import scopes
from trimtab.backends.generators.base import Source, hook

_C: Any = _random.Random
_SHARED: Any = vars(random)["_inst"]
_METH_NOARGS, _METH_O = 4, 8


class _Last(threading.local):
    #: `setstate` sets the spare normal deviate first, before any hook knows that it is restoring.
    gauss: float | None = None


_last = _Last()


class _Beneath(_random.Random):
    """Comes between `random.Random` and its base."""

    __slots__ = ()

    @hook
    def seed(self, n: Any = None) -> None:
        with scopes.setting(_SOURCE) as own:
            _C.seed(own or self, n)
            vars(own or self)["gauss_next"] = None

    @hook
    def getstate(self) -> Any:
        with _SOURCE.lock:
            return _C.getstate(scopes.saving(_SOURCE) or self)

    @hook
    def setstate(self, state: Any) -> None:
        before = scopes.find(_SOURCE)
        with scopes.setting(_SOURCE) as own:
            _C.setstate(own or self, state)
            vars(before or self)["gauss_next"] = None
            vars(own or self)["gauss_next"] = _last.gauss


class _Watched(random.Random, _Beneath):
    def __new__(cls, *args: Any) -> Any:
        return random.Random(*args)  # There is only the one.

    def __reduce__(self) -> Any:
        return random.Random, (), self.getstate()

    @property
    @hook
    def gauss_next(self) -> Any:
        return vars(scopes.find(_SOURCE) or self)["gauss_next"]

    @gauss_next.setter
    @hook
    def gauss_next(self, value: float | None) -> None:
        _last.gauss = vars(scopes.find(_SOURCE) or self)["gauss_next"] = value


class _Routed(_Watched):
    """Has what `random.random` and `random.getrandbits` are pointed at."""

    @hook
    def __call__(self) -> Any:
        return _C.random(scopes.find(_SOURCE) or self)

    @hook
    def __getitem__(self, k: int) -> Any:
        return _C.getrandbits(scopes.find(_SOURCE) or self, k)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Builtin:
    """A method in C, which can be made to call one of Python's C API on its `self` instead."""

    def __init__(self, method: Any, flags: int, instead: str) -> None:
        self._method = method
        self._fields: Any = (ctypes.c_void_p * 2).from_address(id(method) + object.__basicsize__)
        self._plain, bound_to = map(int, self._fields)
        if bound_to != id(_SHARED) or _MethodDef.from_address(self._plain).flags != flags:
            raise RuntimeError(f"random.{method.__name__} is not as CPython makes it")
        self._routed = _MethodDef.from_buffer_copy(_MethodDef.from_address(self._plain))
        self._routed.function = ctypes.cast(getattr(ctypes.pythonapi, instead), ctypes.c_void_p)
        # The method may point at it when the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._routed))

    def route(self, on: bool) -> None:
        self._fields[0] = ctypes.addressof(self._routed) if on else self._plain


class _Python(Source):
    builtins: tuple[_Builtin, ...] = ()

    def new(self, seed: int) -> Any:
        return random.Random(seed)

    def get(self, own: Any) -> Any:
        return _C.getstate(own or _SHARED), vars(own or _SHARED)["gauss_next"]

    def exchange(self, own: Any, state: Any) -> Any:
        target = own or _SHARED
        steps = (
            partial(_C.getstate, target),
            partial(vars(target).get, "gauss_next"),
            partial(_C.setstate, target, state[0]),
            partial(vars(target).update, gauss_next=state[1]),
        )
        return tuple(map(operator.call, steps))[:2]  # With no bytecode, no other thread runs.

    def route(self, on: bool) -> None:
        if on:
            _SHARED.__class__ = _Routed
        for builtin in self.builtins:
            builtin.route(on)
        if not on:
            _SHARED.__class__ = _Watched
        # That changes their hashes, and `torch.compile` keeps `random.random` in a set.
        compiler = sys.modules.get("torch._dynamo.variables.user_defined")
        variable = getattr(compiler, "UserDefinedObjectVariable", None)
        getattr(getattr(variable, "_supported_random_functions", None), "cache_clear", bool)()


_SOURCE = _Python()


def install() -> None:
    for name, flags, instead in (
        ("random", _METH_NOARGS, "PyObject_CallObject"),
        ("getrandbits", _METH_O, "PyObject_GetItem"),
    ):
        method = inspect.unwrap(getattr(random, name))
        if not inspect.isbuiltin(method):  # A test may have put a mock in its place.
            method = getattr(_C, name).__get__(_SHARED)
        _SOURCE.builtins += (_Builtin(method, flags, instead),)
        # So that `shuffle` and pickle get that very object, and do not bind another.
        setattr(_Watched, name, method)
    _SHARED.__class__ = _Watched
    scopes.add(_SOURCE)
