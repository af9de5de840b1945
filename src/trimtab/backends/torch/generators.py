"""The hooks beneath PyTorch's functions that seed, save and restore.

All of those end in a method of a default generator, so the hooks are in `torch.Generator` itself.
"""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from trimtab.backends.generators import base, scopes
from trimtab.backends.generators.base import hook
from trimtab.backends.generators.scopes import Scope
from trimtab.backends.torch import draws

_C: Any = torch._C
_KEY = "trimtab.scope"


def _sets(plain: Any, source: draws.Default, *args: Any, **kwargs: Any) -> Any:
    with scopes.setting(source) as own:
        return plain(source.generator_for(own), *args, **kwargs)


def _saves(plain: Any, source: draws.Default, *args: Any, **kwargs: Any) -> Any:
    with source.lock:
        return plain(source.generator_for(scopes.saving(source)), *args, **kwargs)


def _reads(plain: Any, source: draws.Default, *args: Any, **kwargs: Any) -> Any:
    with source.lock:
        return plain(source.generator_for(scopes.find(source)), *args, **kwargs)


_METHODS = {
    "manual_seed": _sets,
    "seed": _sets,
    "set_state": _sets,
    "set_offset": _sets,
    "get_state": _saves,
    "get_offset": _saves,
    "clone_state": _saves,
    "initial_seed": _reads,
}


def _hooked(name: str, action: Callable[..., Any]) -> Any:
    plain = getattr(torch.Generator, name)

    @hook
    @functools.wraps(plain)
    def method(self: torch.Generator, /, *args: Any, **kwargs: Any) -> Any:
        if (source := draws.source_of(self)) is None:
            return plain(self, *args, **kwargs)
        result = action(plain, source, *args, **kwargs)
        is_itself = isinstance(result, torch.Generator) and action is _sets
        return self if is_itself else result

    method.__module__ = torch.Generator.__module__  # For pickle to find it.
    method._torchdynamo_disable = True  # type: ignore[attr-defined]
    return method


def _deferring(plain: Callable[..., None]) -> Callable[..., None]:
    """Until CUDA starts, PyTorch keeps one seed for the process, and sets it on any thread."""

    @hook
    @functools.wraps(plain)
    def lazy_call(function: Callable[[], None], **kinds: bool) -> None:
        scope = None if torch.cuda.is_initialized() else scopes.opened()
        if scope is None or scopes.holds(scope):
            draws.catch_up()
            plain(function, **kinds)
            return
        scopes.route(scope, [draws.CPU])
        if kinds.get("seed_all"):
            scope.deferred.clear()
        scope.deferred.append(functools.partial(lazy_call, function, **kinds))

    return lazy_call


class _Autograd:
    """A backward pass may run on PyTorch's threads, which get the caller's thread-local state."""

    def carry(self, scope: Scope | None) -> None:
        if scope is None and hasattr(_C, "_remove_obj_from_tls"):
            _C._remove_obj_from_tls(_KEY)
        else:
            _C._stash_obj_in_tls(_KEY, scope)

    def carried(self) -> Any:
        return _C._get_obj_in_tls(_KEY) if _C._is_key_in_tls(_KEY) else None


def _hide(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` from tracing it, and what it calls."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def install() -> None:
    base.HIDERS.append(_hide)
    for function in base.HOOKS:
        _hide(function)
    # A class written in C takes no attributes in the ordinary way.
    (attributes,) = gc.get_referents(vars(torch.Generator))
    attributes.update({name: _hooked(name, action) for name, action in _METHODS.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))
    cards: Any = torch.cuda.random
    cards._lazy_call = _deferring(cards._lazy_call)
    scopes.PROCESS.carrier = _Autograd()
    scopes.add(draws.CPU)
