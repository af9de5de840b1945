"""The small public functions: `data`, `device` and `synchronize`."""

import sys
import weakref
from typing import TypeVar

from trimtab.calls.context import RUNNING
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.errors import UsageError
from trimtab.values import tree

T = TypeVar("T")


def data(obj: T) -> Handle[T]:
    """A handle on `obj`. Tasks that take it are ordered by who reads and who updates it, and it
    stays on a GPU between them. From a submit until `get()`, the object belongs to the runtime.
    """
    kind = tree.kind_of(obj)
    if isinstance(obj, Handle):
        return obj
    if kind is tree.FUTURE:
        raise UsageError("a future needs no handle; pass it to a task, or use tt.data(f.result())")
    handle = REGISTRY.handle(obj, RUNNING.run)
    if RUNNING.run is not None:
        if RUNNING.made is None:
            RUNNING.made = weakref.WeakSet()
        RUNNING.made.add(handle._store)
    return handle


def device() -> str:
    """Where the current task is running: "cpu" or "cuda:N". Outside a task, "cpu"."""
    number = RUNNING.tracing
    if number is None and RUNNING.run is not None:
        number = RUNNING.run.device
    return f"cuda:{number - 1}" if number else "cpu"


def synchronize() -> None:
    """Wait for the current CUDA stream, without spinning. With no CUDA in use, do nothing."""
    torch = sys.modules.get("torch")
    if torch is None or RUNNING.tracing is not None or not torch.cuda.is_initialized():
        return
    from trimtab.backends.torch import cuda

    cuda.finish()
