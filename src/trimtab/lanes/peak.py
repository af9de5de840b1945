"""Runs a call's body on fake tensors, to see how much memory it would take."""

import types
from contextlib import nullcontext
from typing import Any

from trimtab.backends import registry
from trimtab.calls.call import Call
from trimtab.calls.context import RUNNING
from trimtab.core.model import HOST
from trimtab.devices import activity
from trimtab.values import introspect, reachable, tree
from trimtab.values.saved import Saved


def trace(call: Call, device: int, *, is_alone: bool) -> int | None:
    """The whole call's working memory on `device`, or None if it cannot be traced.

    `is_alone`: no other call is unfinished.
    """
    variant = call.definition.code.cuda if device != HOST else None
    parts = [contents for argument in call.arguments for contents in argument.all_contents()]
    # Without a tensor to stand in for, the body would simply run.
    if not any(contents.tensors or (variant and contents.arrays) for contents in parts):
        return None
    body = variant or call.function
    hooks = [f for contents in parts for f in contents.functions if type(f) is types.FunctionType]
    outside: list[Any] = [value for f in (body, *hooks) for _, value in introspect.captured(f)]
    outside += [part for contents in parts for part in contents.foreign]
    # What the body writes outside its arguments is put back. That could undo another thread's work.
    roots = (value for value in outside if tree.kind_of(value) not in (tree.STATEFUL, tree.TENSOR))
    saved = Saved.of(reachable.reach(roots))
    if saved and not (is_alone and activity.is_alone()):
        return None
    values = [argument.unwrapped() for argument in call.arguments]
    RUNNING.tracing = device
    try:
        modes = nullcontext() if call.modes is None else call.modes.applied()
        with modes, nullcontext() if is_alone else activity.others_expected():
            return registry.gpu().peak(
                lambda twins: call.invoke(body, twins), values, device, arrays=variant is not None
            )
    finally:
        RUNNING.tracing = None
        saved.restore()
