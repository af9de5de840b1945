"""Finds a body's peak memory by running it on fake tensors, which have shapes but no data.

PyTorch's own memory tracker and mode switches keep their state in globals. All that is changed here
applies to the tracing thread alone, since other threads run real tasks meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import gc
import logging
import math
import random
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torch._dynamo  # Fake tensors load it, and it must not load amid `_divert`'s changes.
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trimtab.devices import copies
from trimtab.runtime import tree
from trimtab.runtime.mirror import Rules, _Walk
from trimtab.runtime.survey import can_be_tensor, is_dense

_log = logging.getLogger(__name__)

#: PyTorch's allocator rounds every size up to a multiple of this.
_BLOCK_BYTES = 512
#: A body that reads more numbers than this is taken to be in a loop that only real data would end.
_MOST_READS = 500

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_LRU_CACHE = type(functools.cache(len))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_IMMUTABLE = (np.dtype, torch.memory_format, torch.layout, types.EllipsisType, types.ModuleType)


def working_bytes(
    body: Callable[[list[Any]], Any], values: list[Any], *, device: torch.device, arrays_move: bool
) -> int | None:
    """The most that `body(values)` holds on `device` above `values`; None if untraceable."""
    if is_tracing():
        return None
    made: list[weakref.ref[FakeTensor]] = []
    try:
        return _measure(body, values, _Trace(device, made), arrays_move=arrays_move)
    except (Exception, SystemExit) as error:
        _log.debug("cannot trace: %s: %s", type(error).__name__, str(error))
        return None
    finally:
        _evict([tensor for ref in made if (tensor := ref()) is not None])


def _measure(
    body: Callable[[list[Any]], Any], values: list[Any], trace: _Trace, *, arrays_move: bool
) -> int | None:
    with _isolated(trace), trace:
        twins = _FakeWalk(trace, arrays_move=arrays_move).run(values)
        start = trace.peak = trace.held
        trace.made.clear()
        with _Reads(trace):
            body(twins)
    # The body may have caught a refusal, and gone a way that a real run would not.
    return None if trace.refused else trace.peak - start


def _evict(fakes: list[Any]) -> None:
    """Take fake tensors out of the caches where a body left them, or real runs would use them."""
    if not fakes:
        return
    ids = set(map(id, fakes))
    holders = gc.get_referrers(*fakes)
    tuples = [holder for holder in holders if isinstance(holder, tuple)]
    if tuples:  # Such as a cached pair of tables.
        ids.update(map(id, tuples))
        holders += gc.get_referrers(*tuples)
    for holder in holders:
        if isinstance(holder, dict):
            for key in [key for key, value in list(holder.items()) if id(value) in ids]:
                if "__builtins__" in holder:
                    holder[key] = None  # A global that is filled on first use.
                else:
                    holder.pop(key, None)
        elif isinstance(holder, list) and id(holder) not in (id(fakes), id(holders), id(tuples)):
            for index in reversed([i for i, item in enumerate(holder) if id(item) in ids]):
                del holder[index]
        elif isinstance(holder, types.CellType):
            holder.cell_contents = None
        elif isinstance(holder, _LRU_CACHE):
            holder.cache_clear()


def is_tracing() -> bool:
    """Whether this thread is running a body on fake tensors."""
    return _thread.trace is not None


class _Thread(threading.local):
    trace: _Trace | None = None


_thread = _Thread()


class _Untraceable(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    if _thread.trace is not None:
        _thread.trace.refused = True
    raise _Untraceable(reason)


class _Trace(FakeTensorMode):
    """A strict fake mode that counts the bytes of live storages on one device."""

    def __init__(self, device: torch.device, made: list[weakref.ref[FakeTensor]]) -> None:
        super().__init__(allow_fallback_kernels=False)  # A fallback runs the real kernel.
        if device.type == "cuda":
            torch.cuda.init()  # Without it, a backward pass can abort the process.
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.made = device, made
        self.held = self.peak = 0
        self.refused = False
        #: The modules that the body may change, by id: twins, and those that it made.
        self.modules: set[int] = set()
        self.python_random, self.numpy_random = random.Random(0), np.random.RandomState(0)
        self._sizes: dict[int, int] = {}
        self._in_operator = False
        self._outer: list[tuple[Any, bool]] = []

    @property
    def avoid_device_init(self) -> bool:
        return True  # Or `torch.tensor(1, device="cuda")` would be a real upload.

    # The inherited pair also saves and restores globals, which two threads would leave wrong.
    def __enter__(self) -> Self:
        self._outer.append(
            (torch._C._unset_dispatch_mode(_FAKE), torch._C._only_lift_cpu_tensors())
        )
        torch._C._set_dispatch_mode(self)
        torch._C._set_only_lift_cpu_tensors(True)
        return self

    def __exit__(self, *error: object) -> None:
        mode, only_cpu = self._outer.pop()
        torch._C._set_only_lift_cpu_tensors(only_cpu)
        torch._C._unset_dispatch_mode(_FAKE)
        if mode is not None:
            torch._C._set_dispatch_mode(mode)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_operator or func is torch.ops.prim.device.default:
            # The steps by which PyTorch works out a shape are not those of the real kernel.
            return super().dispatch(func, types, args, kwargs)
        if func not in self.lift_fns:
            # Even a strict mode really runs `add_` and the like, if no argument is fake.
            _refuse_real(args, kwargs)
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        self._in_operator = True
        try:
            result: Any = super().dispatch(func, types, args, kwargs)
            for leaf in tree_leaves(result):
                if isinstance(leaf, FakeTensor):
                    self._count(leaf)
            if func is torch.ops.aten._safe_softmax.default and result.device == self.device:
                # It makes a mask as large as the scores, just when unfused attention peaks.
                self.peak = max(self.peak, self.held + result.numel())
        except Exception:
            self.refused = True
            raise
        finally:
            self._in_operator = False
        return result

    def _count(self, tensor: FakeTensor) -> None:
        self.made.append(weakref.ref(tensor))
        if tensor.fake_device != self.device:
            if tensor.fake_device.type == "cuda" and not torch.cuda.is_initialized():
                _refuse("it uses a GPU that has not been started")
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key).atexit = False
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.held)

    def _release(self, key: int) -> None:
        self.held -= self._sizes.pop(key)


@functools.cache
def _is_composite(func: Any) -> bool:
    """In inference mode such an operator arrives whole, which would hide its temporaries."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return torch._C._dispatch_has_kernel(func.name()) and has(_COMPOSITE) and not has("CPU")


def _refuse_real(args: Any, kwargs: Any) -> None:
    for value in (*args, *kwargs.values()):
        for leaf in value if isinstance(value, list | tuple) else (value,):
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, FakeTensor):
                _refuse("it uses a tensor that is not among its arguments")


class _Reads(TorchFunctionMode):
    """Answers `.item()`, and guards real tensors against what no operator sees, like `.grad =`."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace
        self._reads = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._trace._in_operator:
            return func(*args, **kwargs)
        _refuse_real(args, kwargs)
        name = getattr(func, "__name__", "")
        if name in ("numpy", "__array__", "__dlpack__", "data_ptr"):
            _refuse("it needs a tensor's data")  # Foreign code would follow a null pointer.
        if name in ("item", "tolist", "__float__", "__format__") and args[0].constant is None:
            self._reads += 1
            if self._reads > _MOST_READS:
                _refuse("it reads too many numbers")
            if name == "tolist":
                return _unknowns(args[0].shape)
            return {"item": _Unknown(), "__float__": math.nan, "__format__": "nan"}[name]
        return func(*args, **kwargs)


class _Unknown(float):
    """A number read from a fake tensor. It can be reported, but cannot choose a branch or size."""

    def __new__(cls, value: float = math.nan) -> Self:
        return super().__new__(cls, value)

    def _compute(self, other: object = 0) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def _decide(self, other: object = None) -> Any:
        if is_tracing():
            _refuse("its course depends on the data")
        return False  # The body has stored it somewhere, where it is just a NaN.

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _compute
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __round__ = _compute  # type: ignore[assignment]
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _decide
    __hash__ = float.__hash__

    def __ne__(self, other: object) -> bool:
        return not self._decide()


def _unknowns(shape: tuple[int, ...]) -> Any:
    return [_unknowns(shape[1:])] * shape[0] if shape else _Unknown()


class _FakeWalk(_Walk):
    """Makes twins with fake tensors. Nothing that the body can write to is left shared."""

    def __init__(self, trace: _Trace, *, arrays_move: bool) -> None:
        super().__init__(Rules(trace.device, "move" if arrays_move else "share"), targets={})
        self._trace = trace

    def _visit(self, node: Any, *, inside: bool) -> Any:
        kind = tree.kind_of(node)
        if kind is tree.OPAQUE and id(node) not in self.done:
            return self._opaque(node, inside=inside)
        if kind is tree.HANDLE or kind is tree.FUTURE:
            _refuse(f"it takes a {kind}")
        if isinstance(node, torch.jit.ScriptModule):
            _refuse("it takes a TorchScript module")
        if isinstance(node, torch._dynamo.OptimizedModule):
            return self._visit(node._orig_mod, inside=inside)
        twin = super()._visit(node, inside=inside)
        if kind is tree.STATEFUL:
            self._trace.modules.add(id(twin))
        return twin

    def _opaque(self, node: Any, *, inside: bool) -> Any:
        if isinstance(node, (*_IMMUTABLE, logging.Logger, torch.Generator)):
            return node  # Loggers are muted, and fake operators draw nothing.
        if isinstance(node, _GENERATORS):
            return self._note(node, copy.deepcopy(node))
        if type(node) in (set, collections.deque):
            twin = self._note(node, copy.copy(node))
            twin.clear()
            fill = twin.update if isinstance(twin, set) else twin.extend
            fill([self._visit(child, inside=inside) for child in node])
            return twin
        blank = _blank(node)
        if blank is not None:
            return self._mutable(node, tree.OPAQUE, blank, inside=inside)
        if not inside:
            _refuse(f"a {type(node).__name__} cannot be copied")
        return node

    def _callable(self, function: Any) -> Any:
        owner = getattr(function, "__self__", None)
        twin = self._visit(owner, inside=True)
        if twin is owner or isinstance(function, types.MethodType):
            return super()._callable(function)
        return getattr(twin, function.__name__)  # Such as a list's `append`.

    def _array(self, array: Any, target: Any, *, inside: bool) -> Any:
        if self._rules.arrays == "move" and not inside and can_be_tensor(array):
            with torch._C._DisableTorchDispatch():
                like = copies.empty_tensor(array, torch.device("meta"))
            return torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=self._rules.device
            )
        view = array.view()
        view.flags.writeable = False
        return view

    def _place(
        self, tensor: torch.Tensor, device: torch.device, *, always_copy: bool = False
    ) -> torch.Tensor:
        if not is_dense(tensor) or tensor.is_quantized:
            _refuse("it takes a sparse, nested or quantised tensor")
        if id(tensor) in self._stay_on_host and tensor.is_cpu:
            # A step counter keeps its value, since optimisers branch on it.
            with torch._C._DisableTorchDispatch():
                steps = tensor.item()
            return torch.tensor(steps, dtype=tensor.dtype, device=device)
        return copies.empty_tensor(tensor, device)


def _blank(node: Any) -> Any:
    """An empty object of the same class, if all of `node`'s state is in its `__dict__`."""
    cls = type(node)
    if cls is types.SimpleNamespace:
        return cls()
    slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    if slots or hasattr(cls, "__del__") or not hasattr(node, "__dict__"):
        return None
    try:
        return object.__new__(cls)
    except TypeError:  # A class written in C.
        return None


class _IfTracing(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_tracing()


class _TraceWarning(Warning, metaclass=_IfTracing):
    """Matches every warning of a tracing thread. `catch_warnings` would affect all threads."""


_lock = threading.Lock()
_changes = contextlib.ExitStack()
_running: set[_Trace] = set()


@contextlib.contextmanager
def _isolated(trace: _Trace) -> Iterator[None]:
    """Keep this thread from the process's output, random generators and streams."""
    try:
        with _lock:
            _running.add(trace)
            if len(_running) == 1:
                _make_changes()
        _thread.trace = trace
        # Otherwise a GPU's backward pass runs on a thread that real tasks share.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.trace = None
        with _lock:
            _running.discard(trace)
            if not _running:
                _changes.close()


def _make_changes() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):  # It may be None, or take no attributes.
            _divert(stream, "write", lambda trace, real, text: len(text))
    _divert(logging.Logger, "handle", _skip)
    _insert(warnings.filters, ("ignore", None, _TraceWarning, None, 0))

    # Draws come from other generators, since restoring a state would undo other threads' draws.
    for owner in (random, np.random):
        for name, function in list(vars(owner).items()):
            if isinstance(getattr(function, "__self__", None), _GENERATORS) and name[0] != "_":
                _divert(owner, name, functools.partial(_draw, owner, name))
    for name in ("random", "getrandbits"):  # For `from random import shuffle` and the like.
        _divert(vars(random)["_inst"], name, functools.partial(_draw, random, name))
    _divert(np.random, "seed", _skip)
    for name in ("seed", "manual_seed", "set_rng_state"):
        for owner in (torch, torch.random, torch.cuda):
            _divert(owner, name, _skip)
    for name in ("manual_seed_all", "_sleep", "synchronize", "empty_cache"):
        _divert(torch.cuda, name, _skip)
    _divert(fake_tensor, "init_gpu_context", _skip)  # It makes a real tensor for each fake one.

    _divert(torch.nn.Module, "__init__", _make_module)
    _divert(torch.nn.Module, "__setattr__", _change_module)
    _divert(torch.nn.Module, "to", _move_module)
    # The kernels for lists of tensors need more memory, and are chosen by the tensors' class.
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        _insert(sys.modules[name]._foreach_supported_types, FakeTensor)


def _divert(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    """Have tracing threads call `instead(trace, real, ...)`, until the last trace ends."""
    real, was_own = getattr(owner, name), name in getattr(owner, "__dict__", ())

    @functools.wraps(real)
    def switch(*args: Any, **kwargs: Any) -> Any:
        trace = _thread.trace
        return real(*args, **kwargs) if trace is None else instead(trace, real, *args, **kwargs)

    @_changes.callback
    def undo() -> None:
        if getattr(owner, name) is switch:
            setattr(owner, name, real) if was_own else delattr(owner, name)

    setattr(owner, name, switch)


def _insert(items: Any, item: object) -> None:
    items.insert(0, item)
    _changes.callback(lambda: item in items and items.remove(item))


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


def _draw(owner: Any, name: str, trace: _Trace, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    generator = trace.python_random if owner is random else trace.numpy_random
    return getattr(generator, name)(*args, **kwargs)


def _make_module(trace: _Trace, real: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    trace.modules.add(id(module))
    real(module, *args, **kwargs)


def _change_module(trace: _Trace, real: Any, module: Any, name: str, value: Any) -> None:
    if id(module) not in trace.modules and getattr(module, name, _skip) is not value:
        _refuse("it changes a module that is not among its arguments")
    real(module, name, value)


def _move_module(trace: _Trace, real: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch cannot move fake weights, but `model.to(device)` seldom has any to move."""
    tensors = (*module.parameters(), *module.buffers())
    if all(tensor.to(*args, **kwargs) is tensor for tensor in tensors):
        return module
    return real(module, *args, **kwargs)
