"""Everything that can be reached from some objects, in a form that two programs can compare."""

import collections
import enum
import functools
import logging
import types
import weakref
from collections.abc import Mapping

import numpy as np
import torch
from cards import REAL

#: Kernels round differently from device to device, and a dozen steps of training add that up.
#: real_cards.py turns TF32 off, which would need a hundred times as much.
TOLERANCE = {"rtol": 1e-3, "atol": 2e-4} if REAL else {"rtol": 1e-4, "atol": 2e-5}

_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_NOT_ENTERED = (type, types.ModuleType, logging.Logger)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
#: `nn.Buffer` leaves these on a tensor for one use, and `.to()` by hand drops them.
_BUFFER_MARKS = ("_is_buffer", "persistent")
_MOST_REPORTED = 8


def reachable(**roots):
    """Each (path, object), nearest first. An object that is met again is not entered again."""
    queue = collections.deque((name, value, ()) for name, value in roots.items())
    entered = {}
    while queue:
        path, value, above = queue.popleft()
        yield path, value
        if isinstance(value, _PLAIN + _NOT_ENTERED) or id(value) in above or id(value) in entered:
            continue
        if _has_identity(value):
            entered[id(value)] = value
        above = (*above, id(value))
        queue.extend((path + step, part, above) for step, part in _parts(value))


def _has_identity(value):
    """Whether sharing it is state. `.to()` by hand already unshares buffers and metrics' lists."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter)
    return not isinstance(value, (*_PLAIN, *_CONTAINERS, types.MethodType, weakref.ref))


def _parts(value):
    if isinstance(value, torch.Tensor):
        if value.is_leaf:
            yield ".grad", value.grad
        yield "._backward_hooks", value._backward_hooks or None
        yield "._post_accumulate_grad_hooks", value._post_accumulate_grad_hooks or None
    elif isinstance(value, Mapping):
        # Hooks are filed under ids that differ from run to run, and optimisers' state by tensor.
        for place, (key, item) in enumerate(value.items()):
            if isinstance(key, torch.Tensor):
                yield f"[key {place}]", key
            yield f"[{key!r}]" if isinstance(key, str) else f"[item {place}]", item
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, weakref.ref):
        yield "()", value()
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
        yield ".__func__", value.__func__
        return
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f".<{name}>", cell.cell_contents
    for name, attribute in sorted(getattr(value, "__dict__", {}).items()):
        if not (isinstance(value, torch.Tensor) and name in _BUFFER_MARKS):
            yield f".{name}", attribute


def snapshot(**roots):
    """For each path, what it is and a copy of its numbers. Tensors' devices are left out."""
    found, first_paths = {}, {}
    for path, value in reachable(**roots):
        first = path
        if _has_identity(value):
            first, _ = first_paths.setdefault(id(value), (path, value))
        found[path] = _describe(value) if first == path else (f"the object at {first}", None)
    return found


def _describe(value):
    kind = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        about = f"{kind}{list(value.shape)}, {value.dtype}, requires_grad={value.requires_grad}"
        return about, None if value.is_meta else value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | float):
        return f"{kind}{list(np.shape(value))}", torch.tensor(np.array(value))
    if isinstance(value, _PLAIN):
        return repr(value), None
    if isinstance(value, set | frozenset):
        return f"{kind} of {sorted(map(repr, value))}", None
    if isinstance(value, Mapping):
        return f"{kind} of {[key for key in value if isinstance(key, str)]}", None
    if isinstance(value, type | types.FunctionType):
        return f"{kind} {value.__qualname__}", None
    return kind, None


def differences(ours, expected):
    """Between two snapshots, in words."""
    found = []
    for path in {**expected, **ours}:
        (about, numbers), (wanted, wanted_numbers) = (
            each.get(path, ("nothing", None)) for each in (ours, expected)
        )
        if about != wanted or (numbers is None) != (wanted_numbers is None):
            found.append(f"{path} is {about}, and should be {wanted}")
        elif numbers is not None and not _is_close(numbers, wanted_numbers):
            gap = (numbers.double() - wanted_numbers.double()).abs().max().item()
            found.append(f"{path} is off by up to {gap:.3g}")
    return found


def _is_close(ours, expected):
    if ours.is_floating_point():
        return torch.allclose(ours, expected, **TOLERANCE)
    return torch.equal(ours, expected)


class Places:
    """Which tensors, modules and optimisers are at each path now, and in what memory."""

    def __init__(self, **roots):
        kinds = torch.Tensor | torch.nn.Module | torch.optim.Optimizer
        self._roots = roots
        self._before = {
            path: (value, _memory(value))
            for path, value in reachable(**roots)
            if isinstance(value, kinds)
        }
        # Held, so that their addresses cannot be given out again.
        self._storages = [v.untyped_storage() for v, memory in self._before.values() if memory]

    def changed(self):
        """The paths that have since come to hold another object, or other memory."""
        now = dict(reachable(**self._roots))
        return {
            path
            for path, (value, memory) in self._before.items()
            if now.get(path) is not value or _memory(value) != memory
        }


def _memory(value):
    if not isinstance(value, torch.Tensor):
        return None
    return value.device, value.data_ptr(), value.stride()


def on_cards(**roots):
    """The paths of the tensors that are on a GPU."""
    found = reachable(**roots)
    return [path for path, value in found if isinstance(value, torch.Tensor) and value.is_cuda]


def assert_none(problems, heading):
    problems = list(problems)
    assert not problems, "\n  ".join([f"{heading} ({len(problems)}):", *problems[:_MOST_REPORTED]])


def assert_same(ours, expected):
    assert_none(differences(snapshot(it=ours), snapshot(it=expected)), "Differences")
