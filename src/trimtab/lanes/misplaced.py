"""Tensors that stay behind when a task goes to a GPU, and what happens if its body uses them."""

from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import TiedToReplica, device_name
from trimtab.calls.call import Call
from trimtab.core.model import HOST, ON_HOST, Run
from trimtab.devices.errors import is_mixed_devices, wants_host_tensor
from trimtab.errors import UsageError
from trimtab.lanes.base import MustRunOn
from trimtab.values import introspect, reachable

Named = list[tuple[str, Any]]


def check_cards(call: Call, run: Run) -> None:
    """Raise if the body reaches tensors on a card that it may use, and this run is elsewhere."""
    for name, value in (*_captured(call), *_passed(call)):
        for device in _devices(value) - {HOST, run.device}:
            if run.task.work.devices >> device & 1:
                raise MustRunOn(device, f"`{name}` is there")


def explain(error: BaseException, call: Call, run: Run) -> None:
    """If a GPU body met a tensor on the wrong device, raise what follows, or add a note."""
    task, place = f"{call.definition.code.name}()", device_name(run.device)
    may_use_cpu = run.task.work.devices & ON_HOST
    if wants_host_tensor(error):
        error.add_note(f"trimtab ran {task} on a GPU. Call .cpu() on that tensor, or use on='cpu'.")
        if may_use_cpu:
            raise MustRunOn(HOST, "it needs a tensor on the host; call .cpu() on it") from error
    if not is_mixed_devices(error):
        return
    try:
        check_cards(call, run)
    except MustRunOn as elsewhere:
        raise elsewhere from error
    captured = next((pair for pair in _captured(call) if HOST in _devices(pair[1])), None)
    passed = next((name for name, value in _passed(call) if HOST in _devices(value)), None)
    if passed is not None:
        cause = f"`{passed}` holds tensors or a generator in an object that cannot move"
    elif captured is not None:
        name, kind = captured[0], type(captured[1]).__name__
        cause = (
            f"it uses `{name}`, a {kind} that it captures from a closure or a global, and only"
            f" arguments move with a task. Pass `{name}` as an argument"
        )
        if not may_use_cpu:
            raise UsageError(
                f"{task} ran on {place}, and met a tensor on the CPU: {cause}, or use on='cpu'."
            ) from error
    else:
        cause = "it makes or reaches a tensor on the CPU. Use device=trimtab.device() for new ones"
    error.add_note(
        f"trimtab ran {task} on a GPU, {place}, but {cause}. Only tensors and modules in arguments"
        " move, at any depth of lists, tuples, mappings and dataclasses."
    )
    if may_use_cpu:
        raise MustRunOn(HOST, cause) from error


def tied_to_replica(error: TiedToReplica, call: Call, run: Run) -> str:
    """Have the call run again on the original if it may. Otherwise, the words for what is lost."""
    cause = f"it gives a model that it only reads {error}"
    if run.device != HOST and run.task.work.devices & ON_HOST and not call.layout.irreversible:
        raise MustRunOn(HOST, cause)
    return (
        f"has attributes that it sets on a model dropped, because {cause}. Name that in updates=."
    )


def _captured(call: Call) -> Named:
    code = call.definition.code
    return list(introspect.captured(code.cuda or code.cpu))


def _passed(call: Call) -> Named:
    """What its arguments hold that does not move."""
    return [
        (argument.role.name, [*contents.foreign, *contents.functions])
        for argument in call.arguments
        for contents in argument.all_contents()
    ]


def _devices(value: Any) -> set[int]:
    return registry.gpu().devices_in(reachable.reach([value]))
