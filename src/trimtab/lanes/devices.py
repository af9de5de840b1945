"""Objects that stay behind when a task goes to a GPU, and what happens if its body uses them."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trimtab.calls.call import Call
from trimtab.calls.context import RUNNING
from trimtab.core.model import HOST, ON_HOST, Run
from trimtab.devices.errors import is_mixed_devices, wants_host_tensor
from trimtab.errors import UsageError
from trimtab.lanes.base import MustRunOn
from trimtab.values import introspect, reachable, tree


def check_cards(call: Call, run: Run) -> None:
    """Raise if the body reaches tensors on a card that it may use, and this run is elsewhere."""
    captured, passed = _strays(call)
    for name, value in (*captured, *passed):
        for device in _devices(value) - {HOST, run.device}:
            if run.task.work.devices >> device & 1:
                raise MustRunOn(device, f"`{name}` is there")


def explain(error: BaseException, call: Call, run: Run) -> None:
    """If a body met tensors on two devices, raise what follows from that, or add a note."""
    if wants_host_tensor(error):
        name = call.definition.code.name
        error.add_note(
            f"trimtab ran {name}() on a GPU. Call .cpu() on that tensor, or use on='cpu'."
        )
    if not is_mixed_devices(error):
        return
    try:
        check_cards(call, run)
    except MustRunOn as elsewhere:
        raise elsewhere from error
    code, allowed = call.definition.code, run.task.work.devices
    captured, passed = _strays(call)
    for name, value in passed:
        if allowed & ON_HOST and HOST in _devices(value):
            reason = f"`{name}` holds tensors or a generator in an object that cannot move"
            raise MustRunOn(HOST, reason) from error
    for name, value in captured:
        if HOST in _devices(value):
            raise UsageError(
                f"{code.name}() uses `{name}`, a {type(value).__name__} that it captures from a"
                " closure or a global. Only arguments move with a task, so it stayed on the CPU"
                f" while the task ran on a GPU. Pass `{name}` as an argument, or use on='cpu'."
            ) from error
    error.add_note(
        f"trimtab ran {code.name}() on a GPU. Only tensors and modules in arguments move, at any"
        " depth of lists, tuples, mappings and dataclasses. Pass a model as an argument of its own,"
        " and make new tensors with device=trimtab.device()."
    )


@functools.cache
def watch_optimizers() -> None:
    """An optimiser that stayed behind would step the originals, and no error would show it."""
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    call, run = RUNNING.call, RUNNING.run
    if call is None or run is None or call.layout is None:
        return
    if not (run.device or call.layout.handoff or (call.layout.accumulates and not run.whole)):
        return  # The body has the originals.
    weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for argument in call.arguments or ():
        if any(not weights.isdisjoint(survey.seen) for survey in argument.surveys()):
            raise UsageError(
                f"{call.definition.code.name}() works on a copy of `{argument.role.name}`, but"
                f" steps a {type(optimizer).__name__} that is tied to the original; pass the"
                " optimiser as an argument of its own, and name it in updates="
            )


def _strays(call: Call) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """What the body captures, and what its arguments hold that does not move, by name."""
    code = call.definition.code
    passed = [(a.role.name, _unmoved(a.unwrapped())) for a in call.arguments or ()]
    return list(introspect.captured(code.cuda or code.cpu)), passed


def _unmoved(value: Any) -> list[Any]:
    found = []

    def note(leaf: Any, kind: str) -> Any:
        if kind in (tree.OPAQUE, tree.CALLABLE):
            found.append(leaf)
        return leaf

    tree.substitute(value, note)
    return found


def _devices(value: Any) -> set[int]:
    places = (
        node.device
        for node in reachable.reach([value])
        if isinstance(node, torch.Generator) or (isinstance(node, torch.Tensor) and node.ndim)
    )
    return {place.index + 1 if place.type == "cuda" else HOST for place in places}
