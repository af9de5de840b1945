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
from typing import Any, NamedTuple

import torch

#: How long a thread gets to come to rest, inside PyTorch and in its own code.
_PATIENCE_S = {"torch": 1.0, None: 0.05}
#: It is at rest when it has used no CPU for this long.
_REST_S = 0.002

#: Held while any tensors are barred.
_lock = threading.Lock()


class Thread(NamedTuple):
    ident: int
    #: Of its CPU time, where the system has one.
    clock: int | None

    @classmethod
    def current(cls) -> "Thread":
        ident, find = threading.get_ident(), getattr(time, "pthread_getcpuclockid", None)
        return cls(ident, find and find(ident))

    def await_rest(self) -> None:
        """Until it is in trimtab, or asleep in its own code. No operator is under way then."""
        start = time.monotonic()
        while (package := self._innermost()) != "trimtab":
            if time.monotonic() > start + _PATIENCE_S[package]:
                return
            before = self._cpu_time()
            time.sleep(_REST_S)
            if package is None and self._cpu_time() == before:
                return

    def _innermost(self) -> str | None:
        """Which of the two packages it is in, if either."""
        return _package_of(sys._current_frames().get(self.ident))

    def _cpu_time(self) -> int | None:
        try:
            return None if self.clock is None else time.clock_gettime_ns(self.clock)
        except OSError:  # It has ended.
            return None


@contextmanager
def barred(find: Callable[[], list[torch.Tensor]], thread: Thread) -> Iterator[None]:
    """`thread` is the one that has been using the tensors that `find` gives."""
    thread.await_rest()
    classes: list[tuple[Any, Any]] = []
    with _lock, torch._C.DisableTorchFunctionSubclass():
        try:
            # An operator that was under way may have made more, such as gradients.
            while found := [t for t in find() if type(t) in (torch.Tensor, torch.nn.Parameter)]:
                for tensor in found:
                    cls: Any = type(tensor)
                    classes.append((tensor, cls))
                    tensor.__class__ = _waiting(cls)
                thread.await_rest()
            yield
        finally:
            for tensor, cls in classes:
                tensor.__class__ = cls


@functools.cache
def _waiting(cls: Any) -> Any:
    def wait(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _lock:
            pass
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if tensors and tensors[0].is_cpu:
            # What was computed from it just before, as in `p -= lr * p.grad`, has stayed behind.
            args = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        return function(*args, **(kwargs or {}))

    def new(_: Any, *args: Any, **kwargs: Any) -> Any:
        return cls(*args, **kwargs)  # For `type(self)(...)`, as in a deep copy.

    members = {"__torch_function__": classmethod(wait), "__new__": new, "__slots__": ()}
    # With the same name, it counts as the same class wherever a tensor is described.
    return type(cls.__name__, (cls,), members)


def is_at_rest() -> bool:
    """From a finaliser: whether this thread is in the program's own code, and so holds no lock."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None and _package_of(frame.f_back) is None


def _package_of(frame: Any) -> str | None:
    while frame is not None:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("trimtab", "torch"):
            return package
        frame = frame.f_back
    return None
