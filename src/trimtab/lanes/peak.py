"""Runs a call's body on fake tensors, to see how much memory it would take."""

from __future__ import annotations

import types
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from trimtab.calls.call import Call
from trimtab.calls.context import RUNNING
from trimtab.core.model import HOST
from trimtab.values import introspect, reachable, tree

if TYPE_CHECKING:
    from trimtab.runtime.engine import Engine


def trace(engine: Engine, call: Call, device: int) -> int | None:
    """The whole call's working memory on `device`, or None if it cannot be traced."""
    assert call.arguments is not None
    code = call.definition.code
    variant = code.cuda if device != HOST else None
    # Without a tensor to stand in for, the body would simply run.
    has_tensors = any(
        s.tensors or (variant and s.arrays) for a in call.arguments for s in a.surveys()
    )
    if not has_tensors:
        return None
    # What the body writes outside its arguments is put back. That could undo another task's work.
    captured = reachable.Snapshot(_captured(call, variant or call.function))
    if captured and any(task is not call.task for task in list(engine.calls)):
        return None
    from trimtab.backends.torch import peak as fakes
    from trimtab.backends.torch.replica import device_of

    values = [tree.substitute(argument.value, _latest) for argument in call.arguments]
    RUNNING.tracing = device
    try:
        with nullcontext() if call.modes is None else call.modes.applied():
            return fakes.working_bytes(
                lambda twins: call.invoke(variant or call.function, twins),
                values,
                device=device_of(device),
                arrays_move=variant is not None,
            )
    finally:
        RUNNING.tracing = None
        captured.restore()


def _captured(call: Call, body: Any) -> list[Any]:
    """What the body, and the hooks of its modules, reach other than through arguments."""
    surveys = [survey for argument in call.arguments or () for survey in argument.surveys()]
    tables = (node for s in surveys for node in s.seen.values() if isinstance(node, dict))
    hooks = [f for table in tables for f in table.values() if isinstance(f, types.FunctionType)]
    found = [value for function in (body, *hooks) for _, value in introspect.captured(function)]
    found += [stranger for survey in surveys for stranger in survey.strangers]
    return [value for value in found if tree.kind_of(value) not in (tree.STATEFUL, tree.TENSOR)]


def _latest(leaf: Any, kind: str) -> Any:
    """A handle's object, or its replica if that has gained state which the original lacks."""
    if kind is not tree.HANDLE:
        return leaf
    store = leaf._store
    replica = store.replicas.get(store.datum.valid.bit_length() - 1)
    return leaf._object if replica is None or store.moves_arrays else replica.twin(leaf._object)
