"""Sees each call that a traced body makes, through a profile hook, which belongs to one thread.

A hook cannot skip a call. It can change the arguments, or stop the trace before the call is made.
"""

import cProfile
import dis
import inspect
import logging
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.backends.torch import extensions
from trimtab.backends.torch.sandbox import Sandbox, is_tracing, refuse

_Check = Callable[[types.FrameType], None]

_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
_SEEDERS = frozenset(
    {"seed", "seed_all", "manual_seed", "manual_seed_all", "fork_rng"}
    | {"set_state", "set_rng_state", "set_rng_state_all"}
)
_PYTHONS, _NUMPYS = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
_DRAWS = "it uses a global generator, while other threads may"


class Watcher:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        #: What to do on entering each function that has been met, by the id of its code.
        self._checks: dict[int, tuple[types.CodeType, _Check | None]] = {}

    def __enter__(self) -> None:
        self._profiler: Any = sys.getprofile()
        sys.setprofile(self._see)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(self._profiler if callable(self._profiler) else None)
        if isinstance(self._profiler, cProfile.Profile):
            self._profiler.enable()

    def _see(self, frame: types.FrameType, event: str, function: Any) -> None:
        try:
            if event == "call":
                if (key := id(frame.f_code)) not in self._checks:
                    self._checks[key] = frame.f_code, self._check_for(frame)
                if check := self._checks[key][1]:
                    check(frame)
            elif event == "c_call":
                self._compiled(function)
            elif function is _set_eval_frame and not self._sandbox.is_diverted:
                # `torch.compile` patches the process as it compiles, so its function runs as it is.
                _set_eval_frame(None)
        except Exception:
            self._resume_in(frame if event == "c_call" else frame.f_back)
            raise

    def _resume_in(self, frame: Any) -> None:
        """Python drops a hook that raises, but the body may catch the error, or clean up."""
        tracer, own = sys.gettrace(), frame.f_trace

        def resume(*_: object) -> Any:
            sys.settrace(tracer)
            frame.f_trace = own
            sys.setprofile(self._see)

        frame.f_trace = resume
        sys.settrace(resume)

    def _check_for(self, frame: types.FrameType) -> _Check | None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module == "torch.nn.modules.module":
            checks = {"__init__": self._make, "__setattr__": self._change, "to": _skip_idle_move}
            return checks.get(code.co_qualname.removeprefix("Module."))
        if code is logging.Logger.callHandlers.__code__:
            return _mute
        if code.co_name == "step" and str(module).startswith("torch.optim."):
            return _step_as_if_real
        if self._sandbox.is_diverted:
            return None
        if module == "random" and code.co_name != "getstate":
            return _check_draw
        seeds = module in ("torch.random", "torch.cuda.random") and code.co_name in _SEEDERS
        if seeds or _names_numpys_generator(code, frame.f_globals):
            return lambda _: refuse(_DRAWS)
        return None

    def _compiled(self, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        if name in ("data_ptr", "const_data_ptr") and _has_no_data(owner):
            refuse("it needs a tensor's data")
        if name in _SEEDERS and isinstance(owner, torch.Generator):
            if owner is torch.default_generator or owner in torch.cuda.default_generators:
                refuse("it seeds a global generator directly")
        elif owner is _PYTHONS and name != "getstate":
            refuse(_DRAWS)
        elif function.__module__ is not None and extensions.reads_addresses(function.__module__):
            refuse(f"{function.__module__}.{name}() may follow a tensor's address")

    def _make(self, frame: types.FrameType) -> None:
        self._sandbox.modules.add(id(frame.f_locals["self"]))

    def _change(self, frame: types.FrameType) -> None:
        given = frame.f_locals
        module = given["self"]
        is_own = id(module) in self._sandbox.modules
        if not is_own and getattr(module, given["name"], self) is not given["value"]:
            refuse("it changes a module that is not among its arguments")


class _Unheard(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return not is_tracing()


# Fake operators log their failures, and are not watched, since that would treble a trace's time.
logging.getLogger(FakeTensor.__module__).addFilter(_Unheard())


def _check_draw(frame: types.FrameType) -> None:
    if frame.f_locals.get("self") is _PYTHONS:
        refuse(_DRAWS)


def _names_numpys_generator(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether a function has the likes of `np.random.rand`. No hook sees calls to Cython."""
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return False  # An import is under way, and must not be left half done.
    if "random" not in code.co_names:
        return any(_is_numpys(scope.get(name)) for name in code.co_names)
    value = None
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            value = vars(value).get(name) if type(value) is types.ModuleType else None
        elif step.opname != "EXTENDED_ARG":
            if value is np.random:
                return True  # It is passed on as a generator.
            value = None
            if type(name) is str and step.opname != "LOAD_CONST":
                # A module that is imported inside a function is a local, mostly of its usual name.
                value = scope.get(name, np if name == "np" else sys.modules.get(name))
        if _is_numpys(value):
            return True
    return False


def _is_numpys(value: Any) -> bool:
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    return value is np.random.seed or (value.__self__ if is_method else value) is _NUMPYS


def _has_no_data(value: Any) -> bool:
    return isinstance(value, FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta)


def _mute(frame: types.FrameType) -> None:
    frame.f_locals["record"].levelno = -1  # Below every handler's level.


def _skip_idle_move(frame: types.FrameType) -> None:
    """PyTorch cannot move fake weights, but `model.to(device)` seldom has any to move."""
    module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
    tensors = (*module.parameters(), *module.buffers())
    if tensors and all(tensor.to(*args, **kwargs) is tensor for tensor in tensors):

        def once(convert: object) -> Any:
            del vars(module)["_apply"]
            return module

        vars(module)["_apply"] = once


def _step_as_if_real(frame: types.FrameType) -> None:
    """The kernels for lists of tensors need more memory, and are chosen by the tensors' class."""
    for group in getattr(frame.f_locals.get("self"), "param_groups", ()):
        is_unset = group.get("foreach", False) is None and group.get("fused") is None
        is_usual = not (group.get("differentiable") or isinstance(group.get("lr"), torch.Tensor))
        weights = group["params"]
        if (
            is_unset
            and is_usual
            and weights
            and all(isinstance(w, FakeTensor) and w.is_cuda for w in weights)
        ):
            group["foreach"] = True
