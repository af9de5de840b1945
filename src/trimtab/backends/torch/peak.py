"""Finds a body's peak memory by running it on fake tensors, which have shapes but no data.

PyTorch's own memory tracker keeps its state in globals, and other threads run real tasks meanwhile.
"""

from __future__ import annotations

import collections
import copy
import functools
import logging
import math
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trimtab.backends import numpy
from trimtab.backends.torch import copies, extensions
from trimtab.backends.torch.arrays import is_dense
from trimtab.backends.torch.copier import Copier
from trimtab.backends.torch.sandbox import GENERATORS, Sandbox, evict, is_tracing, isolated, refuse
from trimtab.backends.torch.watcher import Watcher
from trimtab.logs import log
from trimtab.values import tree

#: PyTorch's allocator rounds every size up to a multiple of this.
_BLOCK_BYTES = 512
#: A body that reads more numbers than this is taken to be in a loop that only real data would end.
_MOST_READS = 500

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE = torch._C._TorchDispatchModeKey.FAKE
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
        log.debug("cannot trace: %s: %s", type(error).__name__, str(error))
        return None
    finally:
        evict([tensor for ref in made if (tensor := ref()) is not None])


def _measure(
    body: Callable[[list[Any]], Any], values: list[Any], trace: _Trace, *, arrays_move: bool
) -> int | None:
    with isolated(trace.sandbox), trace:
        twins = _FakeCopier(trace, arrays_move=arrays_move).copy_all(values)
        start = trace.peak = trace.held
        trace.made.clear()
        with _Reads(trace), Watcher(trace.sandbox):
            body(twins)
    # The body may have caught a refusal, and gone a way that a real run would not.
    return None if trace.sandbox.refused else trace.peak - start


class _Trace(FakeTensorMode):
    """A strict fake mode that counts the bytes of live storages on one device."""

    def __init__(self, device: torch.device, made: list[weakref.ref[FakeTensor]]) -> None:
        super().__init__(allow_fallback_kernels=False)  # A fallback runs the real kernel.
        # Asking for an address then raises, in C++ too, where it would give a null pointer.
        self._allow_unsafe_data_ptr_access = False
        if device.type == "cuda":
            torch.cuda.init()  # Without it, a backward pass can abort the process.
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            _skip_context(self, device)
        self.device, self.made = device, made
        self.held = self.peak = 0
        self.sandbox = Sandbox()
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
        if extensions.runs_compiled_kernel(func):
            refuse(f"{func} has no kernel for fake tensors")
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        self._in_operator, hook = True, sys.getprofile()
        is_watched = isinstance(getattr(hook, "__self__", None), Watcher)
        if pauses := is_watched and func.namespace in ("aten", "prims"):
            sys.setprofile(None)
        try:
            result: Any = super().dispatch(func, types, args, kwargs)
            for leaf in tree_leaves(result):
                if isinstance(leaf, FakeTensor):
                    self._count(leaf)
            if func is torch.ops.aten._safe_softmax.default and result.device == self.device:
                # It makes a mask as large as the scores, just when unfused attention peaks.
                self.peak = max(self.peak, self.held + result.numel())
        except Exception:
            self.sandbox.refused = True
            raise
        finally:
            self._in_operator = False
            if pauses:
                sys.setprofile(hook)
        return result

    def _count(self, tensor: FakeTensor) -> None:
        self.made.append(weakref.ref(tensor))
        if tensor.fake_device != self.device:
            if tensor.fake_device.type == "cuda" and not torch.cuda.is_initialized():
                refuse("it uses a GPU that has not been started")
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


class _NoAllocation(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func in (torch.empty, torch.zeros) else func(*args, **(kwargs or {}))


def _skip_context(mode: FakeTensorMode, device: torch.device) -> None:
    """A card's first fake tensor may make a real one, and so a context, even if it is full."""
    like = torch.empty(0, device="meta")
    with _NoAllocation():
        for each in (device, torch.device("cuda")):
            FakeTensor(mode, like, each)


def _refuse_real(args: Any, kwargs: Any) -> None:
    for value in (*args, *kwargs.values()):
        for leaf in value if isinstance(value, list | tuple) else (value,):
            if isinstance(leaf, torch.Tensor) and not isinstance(leaf, FakeTensor):
                refuse("it uses a tensor that is not among its arguments")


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
        if name in ("numpy", "__array__", "__dlpack__"):
            refuse("it needs a tensor's data")
        if name == "__deepcopy__":
            return _deep_copy(*args)
        if name in ("item", "tolist", "__float__", "__format__") and args[0].constant is None:
            self._reads += 1
            if self._reads > _MOST_READS:
                refuse("it reads too many numbers")
            if name == "tolist":
                return _unknowns(args[0].shape)
            return {"item": _Unknown(), "__float__": math.nan, "__format__": "nan"}[name]
        return func(*args, **kwargs)


def _deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    """PyTorch's own asks for the address."""
    if id(tensor) not in memo:
        twin = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        twin._is_param = isinstance(tensor, torch.nn.Parameter)
        if not twin._is_param and tensor.grad is not None:
            twin.grad = _deep_copy(tensor.grad, memo)
    return memo[id(tensor)]


class _Unknown(float):
    """A number read from a fake tensor. It can be reported, but cannot choose a branch or size."""

    def __new__(cls, value: float = math.nan) -> Self:
        return super().__new__(cls, value)

    def _compute(self, other: object = 0) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def _decide(self, other: object = None) -> Any:
        if is_tracing():
            refuse("its course depends on the data")
        return False  # The body has stored it somewhere, where it is just a NaN.

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _compute
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __round__ = _compute  # type: ignore[assignment]
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _decide
    __hash__ = float.__hash__

    def __ne__(self, other: object) -> bool:
        return not self._decide()


def _unknowns(shape: tuple[int, ...]) -> Any:
    return [_unknowns(shape[1:])] * shape[0] if shape else _Unknown()


class _FakeCopier(Copier):
    """Makes twins with fake tensors. Nothing that the body can write to is left shared."""

    def __init__(self, trace: _Trace, *, arrays_move: bool) -> None:
        super().__init__()
        self._trace, self._arrays_move = trace, arrays_move

    def copy_all(self, roots: list[Any]) -> list[Any]:
        with torch.inference_mode(False), torch.no_grad():
            return super().copy_all(roots)

    def _visit(self, node: Any, kind: str) -> Any:
        if kind is tree.HANDLE or kind is tree.FUTURE:
            refuse(f"it takes a {kind}")
        if isinstance(node, torch.jit.ScriptModule):
            refuse("it takes a TorchScript module")
        if isinstance(node, torch._dynamo.OptimizedModule):
            return self.copy(node._orig_mod)
        twin = super()._visit(node, kind)
        if kind is tree.STATEFUL:
            self._trace.sandbox.modules.add(id(twin))
        return twin

    def foreign(self, node: Any) -> Any:
        if isinstance(node, (*_IMMUTABLE, logging.Logger, torch.Generator)):
            return node  # Loggers are muted, and fake operators draw nothing.
        if isinstance(node, GENERATORS):
            return self.note(node, copy.deepcopy(node))
        if type(node) in (set, collections.deque):
            return self.collection(node)
        blank = _blank(node)
        if blank is not None:
            return self.mutable(node, tree.OPAQUE, blank)
        if not self.inside:
            refuse(f"a {type(node).__name__} cannot be copied")
        return node

    def function(self, function: Any) -> Any:
        owner, outer, self.inside = getattr(function, "__self__", None), self.inside, True
        twin = self.copy(owner)
        if twin is owner or isinstance(function, types.MethodType):
            function = super().function(function)
        else:
            function = getattr(twin, function.__name__)  # Such as a list's `append`.
        self.inside = outer
        return function

    def array(self, array: Any) -> Any:
        if self._arrays_move and not self.inside and numpy.obstacle(array) is None:
            with torch._C._DisableTorchDispatch():
                like = copies.empty_tensor(array, torch.device("meta"))
            return torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=self._trace.device
            )
        return numpy.frozen(array)

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor) or tensor.is_quantized:
            refuse("it takes a sparse, nested or quantised tensor")
        if id(tensor) in self.host_bound and tensor.is_cpu:
            # A step counter keeps its value, since optimisers branch on it.
            with torch._C._DisableTorchDispatch():
                steps = tensor.item()
            return torch.tensor(steps, dtype=tensor.dtype, device=copies.HOST)
        return copies.empty_tensor(tensor, self._trace.device)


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
