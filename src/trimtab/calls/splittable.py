"""How many rows a call has, and whether its pieces would give the answer of the whole."""

from typing import Any

from trimtab.calls.call import Argument, Call
from trimtab.errors import UsageError
from trimtab.values import introspect, tree
from trimtab.values import split as pieces
from trimtab.values.contents import MODULE, uses_batch_statistics

_BATCH_NORM = "uses the statistics of the whole batch, so pieces would give other results"


def count_rows(call: Call) -> int | None:
    """The length of the split arguments, or None if none was passed."""
    split = [a for a in call.arguments or () if a.role.axis is not None and a.value is not None]
    found = [
        length
        for a in split
        for length in pieces.lengths(a.unwrapped(), a.role.axis or 0, a.role.name)
    ]
    name = call.definition.code.name
    if split and not found:
        raise UsageError(
            f"{name}() has split={split[0].role.name!r}, but that is a"
            f" {type(split[0].value).__name__} with no tensor, array or list to cut"
        )
    for path, length in found:
        if length != found[0][1]:
            raise UsageError(
                f"{name}() is split in step, but {found[0][0]} has {found[0][1]} rows and {path}"
                f" has {length}; pass what is not to be cut in a parameter of its own"
            )
    return found[0][1] if found else None


def why_not(call: Call) -> str | None:
    assert call.arguments is not None and call.layout is not None
    if call.layout.aliased:
        return "an array that it updates shares memory with another of its arguments"
    for argument in call.arguments:
        for survey in argument.surveys():
            if survey.batch_norm:
                return f"the {survey.batch_norm} in `{argument.role.name}` {_BATCH_NORM}"
        is_reduced = argument.role.axis is not None and call.definition.options.combine != "concat"
        if is_reduced and _may_be_samples(argument.unwrapped()):
            return (
                f"`{argument.role.name}` is a list of like arrays, which may be samples rather than"
                " columns; stack samples, or pass columns as a tuple"
            )
        if reason := _why_not_updated(call, argument):
            return reason
    for name, value in introspect.captured(call.definition.code.cuda or call.function):
        if MODULE in tree.base_names(value):
            for layer in filter(uses_batch_statistics, value.modules()):
                return f"the {type(layer).__name__} in `{name}` {_BATCH_NORM}"
    return None


def accumulating(call: Call) -> tuple[int, ...]:
    """The arguments that are updated but not cut."""
    return tuple(
        index
        for index, a in enumerate(call.arguments or ())
        if a.role.updates and a.role.axis is None and a.value is not None
    )


def _why_not_updated(call: Call, argument: Argument) -> str | None:
    assert call.arguments is not None
    role, value = argument.role, argument.unwrapped()
    if not role.updates or value is None:
        return None
    if role.axis is not None:
        if accumulating(call):
            return "it updates both its rows and another argument"
        if getattr(value, "requires_grad", False):
            return f"the rows of `{role.name}` would not pass their gradients on to it"
        if tree.kind_of(value) in tree.CONTAINERS:
            return f"changes to the container `{role.name}` could not be put together"
        written = {id(leaf) for survey in argument.surveys() for leaf in survey.leaves}
        for other in call.arguments:
            if other.role.axis != role.axis and any(
                written & s.seen.keys() for s in other.surveys()
            ):
                return f"`{other.role.name}` is also `{role.name}`, which its pieces update"
        return None
    has_gradients = MODULE in tree.base_names(value) or getattr(value, "requires_grad", False)
    if not has_gradients or (call.modes is not None and not call.modes.grad):
        return f"each piece would update all of `{role.name}`"
    if call.definition.options.combine not in ("sum", "mean"):
        return (
            f"only combine='sum' or 'mean' says how to weigh the pieces' gradients of `{role.name}`"
        )
    return None


def _may_be_samples(value: Any) -> bool:
    """Cut along an axis, each sample would be in every piece. With "concat" the result shows it."""
    kind = tree.kind_of(value)
    if kind not in tree.CONTAINERS or tree.only_scalars(items := tree.children(value, kind)):
        return False
    if kind is tree.LIST and all(tree.kind_of(x) in (tree.TENSOR, tree.ARRAY) for x in items):
        return len({(item.dtype, item.ndim) for item in items}) == 1
    return any(map(_may_be_samples, items))
