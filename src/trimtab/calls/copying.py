"""Copies a handle's object for the program to read, from wherever its latest values are."""

import copy
from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import Home
from trimtab.calls import grids
from trimtab.calls.store import Store
from trimtab.core.model import HOST
from trimtab.errors import UsageError
from trimtab.values import files
from trimtab.values.contents import Contents


def copy_of(store: Store, obj: Any) -> Any:
    """No task may update it meanwhile."""
    resident = store.resident if store.owner is not None else None
    if resident is None:
        return copy_at_home(obj)
    with store.tracked.lock:  # An eviction would move it.
        latest = resident.latest(obj)
        return copy_at_home(latest, store.home._replace(numpy=latest is not obj))


def copy_at_home(obj: Any, home: Home | None = None) -> Any:
    obj = grids.loaded(obj)
    contents, copies = Contents(obj), {}
    # By itself, `deepcopy` would leave a tensor on its card, and copy all that a view is of.
    if contents.tensors and not contents.immovable:
        home = home or Home(contents.first_device or HOST)
        copies = registry.gpu().copy_tensors(contents.tensors, home)
    for key, node in contents.seen.items():
        if files.of(node) is not None and (elements := grids.loaded(node)) is not node:
            copies[key] = elements
    try:
        return copy.deepcopy(obj, copies)
    except Exception as error:
        raise UsageError(
            f"get(keep=True) cannot copy this {type(obj).__name__}: {error}. Use get(), or a task"
            " that returns the part that you need."
        ) from error
