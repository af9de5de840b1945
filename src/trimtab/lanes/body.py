"""Calls a task's body, and publishes its result."""

import sys
from collections.abc import Iterable
from contextvars import Context
from typing import Any

from trimtab.backends import registry
from trimtab.backends.generators.scopes import BODIES, HERE, MAIN, PROCESS
from trimtab.calls.call import NO_LAYOUT, Call
from trimtab.calls.context import RUNNING
from trimtab.calls.definition import Function
from trimtab.calls.future import Future
from trimtab.calls.handles import REGISTRY, Handle
from trimtab.calls.store import Store
from trimtab.core.model import HOST, Run
from trimtab.devices.errors import is_gpu_out_of_memory
from trimtab.lanes import draws, guards
from trimtab.values import tree
from trimtab.values.contents import Contents


def run_body(call: Call, run: Run, function: Function, values: Any) -> Any:
    # An attribute of a thread-local object takes three times as long as an item of its dictionary.
    running, here = RUNNING.__dict__, HERE.__dict__
    running["call"] = call
    running["run"] = here["run"] = run
    BODIES[run] = future = call.future
    ending: draws.Ending = "returned"
    try:
        if future._origin.is_task or PROCESS.watchers or (run.device and draws.may_undo(run)):
            draws.begin(call, run)
        # Pieces run side by side, and a context can be entered only once at a time.
        context = Context() if call.context is None else call.context.copy()
        # An inline run has the caller's modes already, but for autocast on another device.
        if call.modes is None or (run.plan.inline and call.modes.autocast is None):
            if not call.keywords:
                return context.run(function, *values)
            return context.run(call.invoke, function, values)
        with call.modes.applied():
            return context.run(call.invoke, function, values)
    except BaseException as error:
        ending = "retried" if run.device != HOST and is_gpu_out_of_memory(error) else "failed"
        raise
    finally:
        try:
            if running["made"] is not None:
                made, RUNNING.made = running["made"], None
                for store in list(made):
                    REGISTRY.end_scope(store)
        finally:
            running["call"] = running["run"] = here["run"] = None
            BODIES.pop(run, None)  # It is not there in a forked child.
            if registry.GPU_LIBRARY in sys.modules:
                modes = call.modes
                registry.reset_grad_mode(not run.plan.inline or modes is None or modes.grad)
            if here["scope"] is not None or MAIN.pending:
                draws.end(call, run, ending)


def run_simple(call: Call, run: Run) -> int:
    """A CPU run whose arguments are scalars, futures of scalars, and simple handles."""
    values: Any = call.values
    if call.layout is NO_LAYOUT:
        if run.task.inputs:
            values = [value._result if type(value) is Future else value for value in values]
        result = run_body(call, run, call.function, values)
        return 0 if result is None else publish(call, result)
    stores, values = call.layout.stores, []
    for v in call.values:  # A comprehension would cost a call, and a cell for `stores`.
        if type(v) is Handle:
            v = v._object if stores[v._store] else v._store.read_only
        values.append(v)
    try:
        result = run_body(call, run, call.function, values)
    except ValueError as error:
        roles = call.definition.roles(len(values), call.keywords)
        pairs = zip(roles, call.values, strict=True)
        read = [role.name for role, value in pairs if type(value) is Handle and not role.updates]
        guards.explain_frozen(error, call.definition.code.name, read)
        raise
    return 0 if result is None else publish(call, detached(result, stores))


def join(call: Call, run: Run) -> int:
    """The last run of a call that was cut."""
    layout = call.layout
    assert layout.parts is not None
    if layout.gradients is not None:
        layout.gradients.apply(layout.handoff)
    return publish_combined(call, run, layout.parts.result())


def detached(result: Any, stores: Iterable[Store]) -> Any:
    """`result`, sharing nothing with those stores' objects."""
    if type(result) in tree.SCALAR_TYPES:
        return result
    held = []
    for store in stores:
        store.tracked.refresh()
        held.append(store.tracked.found)
    return guards.detach_from_handles(result, held) if held else result


def publish(call: Call, result: Any) -> int:
    """Make `result` available to the tasks that take it. Returns its size for the core."""
    call.future._result = result
    cls = type(result)
    if cls in tree.SCALAR_TYPES:
        return len(result) if (cls is bytes or cls is str) and len(result) > 4096 else 0
    try:
        contents = Contents(result)
    except RecursionError:
        return 1  # Too deep to look into, but a result all the same.
    if call.definition.checked:
        guards.check_no_autograd(call.definition.code.name, contents)
    return max(contents.size, contents.tensor_bytes) + sys.getsizeof(result, 1)


def publish_combined(call: Call, run: Run, result: Any) -> int:
    combine = call.definition.options.combine
    if callable(combine):
        # Even for one part, since it may give something of another sort.
        result = run_body(call, run, lambda *_, **__: combine(result), call.values)
        settle(call, result)
    return publish(call, result)


def settle(call: Call, made: Any) -> None:
    """Finish with tensors that this thread has made on the caller's GPU."""
    if call.layout.destination != HOST:
        registry.gpu().settle(Contents(made).tensors, call.layout.handoff)
