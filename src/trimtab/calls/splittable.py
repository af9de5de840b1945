"""How many rows a call has, and whether its pieces would give the answer of the whole."""

from collections.abc import Sequence

from trimtab.calls.call import Argument, Call
from trimtab.errors import UsageError
from trimtab.values import arrays, introspect, models, reachable, split, tree
from trimtab.values.contents import Contents

_BATCH_NORM = "uses the statistics of the whole batch, so pieces would give other results"


def count_rows(call: Call, arguments: Sequence[Argument]) -> int | None:
    """The length of the split arguments, or None if none was passed."""
    cut = [a for a in arguments if a.role.axis is not None and a.value is not None]
    found = [n for a in cut for n in split.lengths(a.unwrapped(), a.role.axis or 0, a.role.name)]
    name = call.definition.code.name
    if cut and not found:
        raise UsageError(
            f"{name}() has split={cut[0].role.name!r}, but that is a"
            f" {type(cut[0].value).__name__} with no tensor, array or list to cut"
        )
    for path, length in found:
        if length != found[0][1]:
            raise UsageError(
                f"{name}() is split in step, but {found[0][0]} has {found[0][1]} rows and {path}"
                f" has {length}; pass what is not to be cut in a parameter of its own"
            )
    return found[0][1] if found else None


def why_not(call: Call, arguments: Sequence[Argument], *, aliased: bool) -> str | None:
    if aliased:
        return "an array that it updates shares memory with another of its arguments"
    for argument in arguments:
        for contents in argument.all_contents():
            if contents.batch_norm:
                return f"the {contents.batch_norm} in `{argument.role.name}` {_BATCH_NORM}"
        is_reduced = argument.role.axis is not None and call.definition.options.combine != "concat"
        if is_reduced and split.may_be_samples(argument.unwrapped()):
            return (
                f"`{argument.role.name}` is a list of like arrays, which may be samples rather than"
                " columns; stack samples, or pass columns as a tuple"
            )
        if argument.role.updates and argument.value is not None:
            check = _why_no_gradients if argument.role.axis is None else _why_no_rows
            if reason := check(call, arguments, argument):
                return reason
    for name, value in introspect.captured(call.definition.code.cuda or call.function):
        if tree.kind_of(value) is tree.STATEFUL and (
            layer := models.of(value).batch_norm_in(value)
        ):
            return f"the {layer} in `{name}` {_BATCH_NORM}"
    return None


def accumulating(arguments: Sequence[Argument]) -> tuple[int, ...]:
    """The arguments that are updated but not cut."""
    return tuple(
        index
        for index, a in enumerate(arguments)
        if a.role.updates and a.role.axis is None and a.value is not None
    )


def _why_no_rows(call: Call, arguments: Sequence[Argument], argument: Argument) -> str | None:
    """Why its pieces could not each update their own rows."""
    role, value = argument.role, argument.unwrapped()
    if accumulating(arguments):
        return "it updates both its rows and another argument"
    if arrays.wants_gradient(value):
        return f"the rows of `{role.name}` would not pass their gradients on to it"
    if tree.kind_of(value) in tree.CONTAINERS:
        return f"changes to the container `{role.name}` could not be put together"
    written = {id(leaf) for contents in argument.all_contents() for leaf in contents.leaves}
    for other in arguments:
        if other.role.axis != role.axis and any(
            not written.isdisjoint(contents.seen) for contents in other.all_contents()
        ):
            return f"`{other.role.name}` is also `{role.name}`, which its pieces update"
    return None


def _why_no_gradients(call: Call, arguments: Sequence[Argument], argument: Argument) -> str | None:
    """Why its pieces could not each add to the gradients of a copy."""
    name, value = argument.role.name, argument.unwrapped()
    has_gradients = models.is_module(value) or arrays.wants_gradient(value)
    if not has_gradients or (call.modes is not None and not call.modes.grad):
        return f"each piece would update all of `{name}`"
    if call.definition.options.combine not in ("sum", "mean"):
        return f"only combine='sum' or 'mean' says how to weigh the pieces' gradients of `{name}`"
    for contents in argument.all_contents():
        if contents.lost_in_copy:
            return f"its pieces need copies of `{name}`, which holds {contents.lost_in_copy}"
        if way := _way_around(call, arguments, contents):
            return f"its pieces need copies of `{name}`, and `{way}` refers to the original"
    return None


def _way_around(call: Call, arguments: Sequence[Argument], model: Contents) -> str | None:
    """The name of something that the body captures or is given, which leads to `model`."""
    named = list(introspect.captured(call.definition.code.cuda or call.function))
    named += [
        (a.role.name, part)
        for a in arguments
        if not a.role.updates
        for part in (*a.contents.foreign, *a.contents.functions)
    ]
    return next((name for name, value in named if reachable.leads_to(value, model.holds)), None)
