"""Offers the arrays of a call in pieces to be pinned in place. `Call.settle` releases them."""

from collections.abc import Sequence
from typing import Any

from trimtab.backends import registry
from trimtab.calls.call import Call
from trimtab.core.model import Run
from trimtab.devices import activity
from trimtab.values.contents import Contents


def offer(call: Call, run: Run, values: Sequence[Any], *, arrays: bool) -> None:
    """For a piece on a GPU, with the uncut `values`. `arrays`: NumPy's go there too."""
    layout, backend = call.layout, registry.gpu()
    assert layout.parts is not None
    # A card that breaks cannot cut short an update that the buffers hold whole. They do hold one of
    # half their size, and a bigger one if its rows pack well.
    is_buffered = run.plan.upload_bytes <= backend.buffered_bytes
    with layout.parts.lock:
        if layout.pins is not None:
            return
        layout.pins = backend.pins()
        # The program's `pin_memory()` would return the array itself, or its `share_memory_()`
        # free pinned pages.
        if not (call.task.awaited and activity.is_alone(call.thread)):
            return
        for argument, value in zip(call.arguments, values, strict=True):
            role = argument.role
            if role.axis is not None and not (role.updates and is_buffered):
                found = Contents(value)
                for array in (*found.tensors, *(found.arrays if arrays else ())):
                    layout.pins.offer(array, crossings=2 if role.updates else 1)
