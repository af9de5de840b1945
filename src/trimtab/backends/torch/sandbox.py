"""Keeps a body that runs on fake tensors from changing anything real.

Output and the global generators belong to the process, so they can be diverted only by patching it.
That is done only while no other thread runs. `watcher.py` does the rest, on the tracing thread.
"""

import contextlib
import functools
import gc
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import torch._dynamo  # Fake tensors load it, and it must not load amid `_divert`'s changes.

from trimtab.devices import activity

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LRU_CACHE = type(functools.cache(len))


class Sandbox:
    """What a tracing thread has in place of the process's state."""

    def __init__(self) -> None:
        #: The body did something that cannot be traced, even if it then caught the error.
        self.refused = False
        #: The modules that the body may change, by id: twins, and those that it made.
        self.modules: set[int] = set()
        #: Whether the process is patched for it, so that the body may draw and seed.
        self.is_diverted = False
        self.python_random, self.numpy_random = random.Random(0), np.random.RandomState(0)


def is_tracing() -> bool:
    """Whether this thread is running a body on fake tensors."""
    return _thread.sandbox is not None


class _Thread(threading.local):
    sandbox: Sandbox | None = None


_thread = _Thread()


class _Untraceable(Exception):
    pass


def refuse(reason: str) -> NoReturn:
    if _thread.sandbox is not None:
        _thread.sandbox.refused = True
    raise _Untraceable(reason)


def evict(fakes: list[Any]) -> None:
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


class _IfTracing(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_tracing()


class _TraceWarning(Warning, metaclass=_IfTracing):
    """Matches every warning of a tracing thread. `catch_warnings` would affect all threads."""


#: Held while the process is patched.
_lock = threading.Lock()
_changes = contextlib.ExitStack()


@contextlib.contextmanager
def isolated(sandbox: Sandbox) -> Iterator[None]:
    """Keep this thread from the process's output, random generators and streams, if it is alone."""
    with contextlib.ExitStack() as undo:
        if activity.is_alone() and _lock.acquire(blocking=False):
            undo.callback(_lock.release)
            undo.callback(_changes.close)
            _make_changes()
            sandbox.is_diverted = True
        undo.callback(setattr, _thread, "sandbox", None)
        _thread.sandbox = sandbox
        # Otherwise a GPU's backward pass runs on a thread that real tasks share.
        with torch.autograd.set_multithreading_enabled(False):
            yield


def _make_changes() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):  # It may be None, or take no attributes.
            _divert(stream, "write", lambda sandbox, real, text: len(text))
    _insert(warnings.filters, ("ignore", None, _TraceWarning, None, 0))

    # Draws come from other generators, since restoring a state would undo other threads' draws.
    for owner in (random, np.random):
        for name, function in list(vars(owner).items()):
            if isinstance(getattr(function, "__self__", None), GENERATORS) and name[0] != "_":
                _divert(owner, name, functools.partial(_draw, owner, name))
    for name in ("random", "getrandbits"):  # For `from random import shuffle` and the like.
        _divert(vars(random)["_inst"], name, functools.partial(_draw, random, name))
    _divert(np.random, "seed", _skip)
    for name in ("seed", "manual_seed", "set_rng_state"):
        for owner in (torch, torch.random, torch.cuda):
            _divert(owner, name, _skip)
    for name in ("manual_seed_all", "_sleep", "synchronize", "empty_cache"):
        _divert(torch.cuda, name, _skip)


def _divert(owner: Any, name: str, instead: Callable[..., Any]) -> None:
    """Have the tracing thread call `instead(sandbox, real, ...)`, until the trace ends."""
    real, was_own = getattr(owner, name), name in getattr(owner, "__dict__", ())

    @functools.wraps(real)
    def switch(*args: Any, **kwargs: Any) -> Any:
        sandbox = _thread.sandbox
        return real(*args, **kwargs) if sandbox is None else instead(sandbox, real, *args, **kwargs)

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


def _draw(owner: Any, name: str, sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    generator = sandbox.python_random if owner is random else sandbox.numpy_random
    return getattr(generator, name)(*args, **kwargs)
