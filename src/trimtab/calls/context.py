"""What a thread carries while it executes a run."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from trimtab.calls.call import Call
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.calls.store import Store
from trimtab.core.model import Run


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.run: Run | None = None
        #: The stores that the run has made.
        self.made: weakref.WeakSet[Store] | None = None
        #: The device that a body is being traced for.
        self.tracing: int | None = None


RUNNING = _Running()


def new_handle(obj: Any, cls: type[Handle[Any]] = Handle) -> Handle[Any]:
    """One that a task makes lasts only as long as that run."""
    handle = REGISTRY.handle(obj, RUNNING.run, cls)
    if RUNNING.run is not None:
        if RUNNING.made is None:
            RUNNING.made = weakref.WeakSet()
        RUNNING.made.add(handle._store)
        handle._store.scope_stores = RUNNING.made
    return handle
