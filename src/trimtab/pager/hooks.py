"""Puts the pager between the dispatcher and each CUDA kernel.

That is beneath autograd, autocast, modes and tensor subclasses, and is the same for all threads.
A dispatch mode would belong to one thread, and some operators round differently under one.
"""

import abc
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from trimtab.pager.build import load_guard
from trimtab.pager.call import Call
from trimtab.pager.interrupts import Interrupts
from trimtab.pager.operators import Operator, Trait, intercepted
from trimtab.pager.policy import LEAST_BYTES

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

#: What the hooks do: nothing, catch running out of memory, or hand each operator to the pager.
OFF, WATCHING, ENGAGED = range(3)
#: Whose code a thread is in. An operator that a kernel calls is its inner operator.
PROGRAM, PAGER, KERNEL, RESUMING_KERNEL, CONVOLUTION_KERNEL = range(5)
#: A key that no tensor has, under which the compiled guard finds the kernels in Python.
_SPARE_KEY = "TESTING_ONLY_GenericWrapper"
_NUMBERS = (bool, int, float, complex)
_SPARE = _C.DispatchKeySet(_C._dispatch_key_parse(_SPARE_KEY))


#: It is given a call, and whether that is an inner operator.
Handler = Callable[[Call, bool], Any]


def untraced(function: _F) -> _F:
    """Keep `torch.compile` from tracing `function`, and all that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Hooks(abc.ABC):
    mode = OFF
    #: It must be set before the mode is.
    handler: Handler

    def __init__(self) -> None:
        self._interrupts = Interrupts(lambda: self.place() == PAGER)

    @abc.abstractmethod
    def set_mode(self, mode: int) -> None: ...

    @abc.abstractmethod
    def exchange_place(self, place: int) -> int:
        """Set this thread's place, and return the one before. In PAGER, operators just run."""

    @abc.abstractmethod
    def place(self) -> int: ...

    def enter(self) -> int:
        """Begin the pager's own work on this thread. Returns what to give `leave`."""
        self._interrupts.install()
        return self.exchange_place(PAGER)

    def leave(self, outer: int) -> None:
        self.exchange_place(outer)
        if outer == PROGRAM:
            self._interrupts.deliver()

    def launch(self, call: Call) -> Any:
        """Run an operator's own kernel. The thread's place must be PAGER."""
        args = call.args
        for place in call.operator.single:
            if place < len(args) and type(args[place]) in _NUMBERS:
                return _with_numbers_as_tensors(lambda: self._launch(call))
        return self._launch(call)

    def births(self) -> Iterator[tuple[torch.UntypedStorage, int]]:
        """The storages that were made while watching, with their `time.monotonic_ns`."""
        return iter(())

    def is_in_use(self, storage: torch.UntypedStorage) -> bool:
        """Whether an operator that began while watching has it as an operand."""
        return False

    def _launch(self, call: Call) -> Any:
        return call.operator.overload._handle.redispatch_boxed(call.keys, *call.args, **call.kwargs)

    def _register(self, kernels: list[tuple[Operator, str]]) -> dict[str, Any]:
        """Returns the libraries, whose kernels stay until they are reset."""
        # `torch.library.Library` would refuse to stand before another kernel written in Python.
        libraries = {name: _C._dispatch_library("IMPL", name, "") for name in ("aten", "c10d")}
        with warnings.catch_warnings(action="ignore"):
            for operator, key in kernels:
                library = libraries[operator.overload.namespace]
                kernel = functools.partial(self._kernel, operator)
                library.impl(operator.overload.name(), key, kernel, True)
        return libraries

    @untraced
    def _kernel(self, operator: Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = self.enter()
        try:
            return self._handle(Call(operator, keys - _SPARE, args, kwargs), outer)
        finally:
            self.leave(outer)

    def _handle(self, call: Call, outer: int) -> Any:
        with _C.DisableTorchFunction():
            return self.handler(call, outer != PROGRAM)


class CompiledHooks(Hooks):
    """guard.cpp stands before the kernels for good, and comes to Python only when it must."""

    def __init__(self, guard: ctypes.PyDLL) -> None:
        super().__init__()
        self._guard = guard
        text, word = ctypes.c_char_p, ctypes.c_uint64
        guard.trimtab_guard.argtypes = (text, text, text, ctypes.c_int, word, ctypes.c_size_t)
        guard.trimtab_take_birth.restype = ctypes.c_void_p
        guard.trimtab_is_in_use.argtypes = (ctypes.c_void_p,)
        guard.trimtab_is_in_use.restype = ctypes.c_bool
        operators = dict.fromkeys(operator for operator, _ in intercepted())
        self._libraries = self._register([(operator, _SPARE_KEY) for operator in operators])
        for operator, key in intercepted():
            names = (operator.name, operator.overload._schema.overload_name, key)
            statistics = sum(1 << place for place in operator.statistics)
            guard.trimtab_guard(*map(str.encode, names), operator.traits, statistics, LEAST_BYTES)

    def set_mode(self, mode: int) -> None:
        self.mode = mode
        self._guard.trimtab_set_mode(mode)

    def exchange_place(self, place: int) -> int:
        return self._guard.trimtab_exchange_place(place)  # type: ignore[no-any-return]

    def place(self) -> int:
        return self._guard.trimtab_place()  # type: ignore[no-any-return]

    def births(self) -> Iterator[tuple[torch.UntypedStorage, int]]:
        time, storages = ctypes.c_int64(), _C.StorageBase
        while reference := self._guard.trimtab_take_birth(ctypes.byref(time)):
            storage = torch.UntypedStorage._new_with_weak_ptr(reference)
            storages._free_weak_ref(reference)
            if storage is not None:
                yield storage, time.value

    def is_in_use(self, storage: torch.UntypedStorage) -> bool:
        return bool(self._guard.trimtab_is_in_use(storage._cdata))


class _Place(threading.local):
    place = PROGRAM


class PythonHooks(Hooks):
    """For machines with no compiler. It cannot only watch, so each operator costs Python's time."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = _Place()
        self._kernels: dict[tuple[Operator, Any], Any] = {}
        self._libraries: dict[str, Any] = {}
        #: Another thread may be in one of these kernels as it is taken out.
        self._retired: list[Any] = []

    def set_mode(self, mode: int) -> None:
        if mode != OFF and self.mode == OFF:
            self._kernels = self._current_kernels()
            self._libraries = self._register(intercepted())
        elif mode == OFF and self.mode != OFF:
            self._retired = list(self._current_kernels().values())
            for library in self._libraries.values():
                library.reset()
        self.mode = OFF if mode == OFF else ENGAGED

    def exchange_place(self, place: int) -> int:
        outer, self._thread.place = self._thread.place, place
        return outer

    def place(self) -> int:
        return self._thread.place

    def _current_kernels(self) -> dict[tuple[Operator, Any], Any]:
        get = _C._dispatch_get_computed_kernel_for_dispatch_key
        return {
            (operator, parsed): get(operator.overload.name(), parsed)
            for operator, key in intercepted()
            for parsed in [_C._dispatch_key_parse(key)]
        }

    def _handle(self, call: Call, outer: int) -> Any:
        if outer in (PROGRAM, RESUMING_KERNEL) or (call.operator.is_collective and outer != PAGER):
            return super()._handle(call, outer)
        self._thread.place = outer
        return self.launch(call)

    def _launch(self, call: Call) -> Any:
        operator, outer = call.operator, self._thread.place
        kernel = self._kernels.get((operator, call.keys.highestPriorityTypeId()))
        if outer == PAGER:
            inner = CONVOLUTION_KERNEL if operator.traits & Trait.CONVOLUTION else KERNEL
            self._thread.place = RESUMING_KERNEL if operator.resumes else inner
        try:
            if kernel is None:
                return super()._launch(call)
            return kernel.call_boxed(call.keys, *call.args, **call.kwargs)
        finally:
            self._thread.place = outer


def install() -> Hooks:
    guard = load_guard()
    return PythonHooks() if guard is None else CompiledHooks(guard)


_pending = threading.local()


def _with_numbers_as_tensors(launch: Callable[[], Any]) -> Any:
    """PyTorch wraps the 2 of `x * 2` as a special tensor, and hands Python the number again.

    It wraps numbers only while one of a few operators is being called, those of `prims` among them.
    """
    slot = _pending.slot = [launch]
    _carrier()[1]()
    return slot[0]


@functools.cache
def _carrier() -> tuple[torch.library.Library, Callable[[], None]]:
    def run() -> None:
        slot = _pending.slot
        _pending.slot = None
        slot[0] = slot[0]()

    library = torch.library.Library("prims", "FRAGMENT")
    library.define("trimtab_launch() -> ()")
    library.impl("trimtab_launch", run, "CompositeImplicitAutograd")
    return library, torch.ops.prims.trimtab_launch.default._op
