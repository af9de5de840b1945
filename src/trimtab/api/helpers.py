"""The small public functions: `data`, `device` and `synchronize`."""

from typing import TypeVar

from trimtab.backends import registry
from trimtab.backends.base import device_name
from trimtab.calls.context import RUNNING, new_handle
from trimtab.calls.handles import Handle
from trimtab.errors import UsageError
from trimtab.values import tree

T = TypeVar("T")


def data(obj: T) -> Handle[T]:
    """A handle on `obj`. Tasks that take it are ordered by who reads and who updates it, and it
    stays on a GPU between them, until `get()`. Leave `obj` alone while such a task is unfinished.
    """
    kind = tree.kind_of(obj)
    if isinstance(obj, Handle):
        return obj
    if kind is tree.FUTURE:
        raise UsageError("a future needs no handle; pass it to a task, or use tt.data(f.result())")
    return new_handle(obj)


def device() -> str:
    """Where the current task is running: "cpu" or "cuda:N". Outside a task, "cpu"."""
    number = RUNNING.tracing
    if number is None and RUNNING.run is not None:
        number = RUNNING.run.device
    return device_name(number or 0)


def synchronize() -> None:
    """Wait for the current CUDA stream, without spinning. With no CUDA in use, do nothing."""
    if RUNNING.tracing is None and registry.cuda_has_started():
        registry.gpu().finish()
