"""Holds up the program's own use of some tensors while another thread moves them.

Between blocking calls a handle's object is on its card, and the program may be using it at the
very moment that it is evicted. A write would be lost if it came between the download and the swap
of memory. So for that time each tensor gets a class whose every operator waits.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

#: How long a thread gets to leave PyTorch's code, whose temporaries would stay behind.
_PATIENCE_S = 1.0
_LOOK_S = 0.002

#: Held while any tensors are barred.
_lock = threading.Lock()


@contextmanager
def barred(find: Callable[[], list[torch.Tensor]], thread: int) -> Iterator[None]:
    """`thread` is the one that has been using the tensors that `find` gives."""
    deadline = time.monotonic() + _PATIENCE_S
    while _is_in_torch(thread) and time.monotonic() < deadline:
        time.sleep(_LOOK_S)
    classes: list[tuple[Any, Any]] = []
    with _lock, torch._C.DisableTorchFunctionSubclass():
        try:
            # An operator that was under way may have made more, such as gradients.
            while found := [t for t in find() if type(t) in (torch.Tensor, torch.nn.Parameter)]:
                for tensor in found:
                    cls: Any = type(tensor)
                    classes.append((tensor, cls))
                    tensor.__class__ = _waiting(cls)
            yield
        finally:
            for tensor, cls in classes:
                tensor.__class__ = cls


@functools.cache
def _waiting(cls: Any) -> Any:
    def wait(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _lock:
            pass
        return function(*args, **(kwargs or {}))

    # With the same name, it counts as the same class wherever a tensor is described.
    return type(cls.__name__, (cls,), {"__torch_function__": classmethod(wait), "__slots__": ()})


def _is_in_torch(thread: int) -> bool:
    """Whether it is in the middle of an optimiser's step, a backward pass or the like."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("trimtab."):
            return False
        if module.startswith(("torch.optim", "torch.nn", "torch.autograd", "torch.serialization")):
            return True
        frame = frame.f_back
    return False
