"""How many rows a call has, and whether its pieces would give the answer of the whole."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from trimtab.calls.call import Argument, Call
from trimtab.calls.definition import Options
from trimtab.errors import UsageError
from trimtab.values import arrays, files, introspect, models, reachable, split, survey, tree
from trimtab.values.contents import NOTHING, Contents
from trimtab.values.usage import Usage

_BATCH_NORM = "uses the statistics of the whole batch, so pieces would give other results"
_METADATA = frozenset({"attrs", "resize", "update_attributes"})
#: What `count_rows` leaves for `why_not`, which follows it, with the id of the list of arguments.
_surveys: WeakKeyDictionary[Contents, tuple[int, survey.Survey]] = WeakKeyDictionary()


def count_rows(call: Call, arguments: Sequence[Argument]) -> int | None:
    """The length of the split arguments, or None if none was passed.

    It is `split.UNCOUNTED` if they do not tell, and then `why_not` has a reason.
    """
    cut = [a for a in arguments if a.role.axis is not None and a.value is not None]
    if not cut:
        return None
    found, name = _survey(call, cut), call.definition.code.name
    if not _are_arrays(cut) and cut[0].contents is not NOTHING:
        _surveys[cut[0].contents] = id(arguments), found
    if found.is_empty:
        raise UsageError(
            f"{name}() has split={cut[0].role.name!r}, but that is a"
            f" {type(cut[0].value).__name__} with no tensor, array or list to cut"
        )
    strict = [column for column in found.columns if column.is_strict]
    for column in strict:
        if column.rows != strict[0].rows:
            raise UsageError(
                f"{name}() is split in step, but {survey.out_of_step(strict[0], column)}; pass what"
                " is not to be cut in a parameter of its own"
            )
    for column in strict:
        if column.is_certain:
            return column.rows
    return split.UNCOUNTED if found.why_uncounted() else found.first.rows


def why_not(call: Call, arguments: Sequence[Argument], *, aliased: bool) -> str | None:
    if aliased:
        return "an array that it updates shares memory with another of its arguments"
    cut = [a for a in arguments if a.role.axis is not None and a.value is not None]
    if not _are_arrays(cut):
        counted, found = _surveys.pop(cut[0].contents, (0, None))
        if found is None or counted != id(arguments):
            found = _survey(call, cut)
        given = (f for a in arguments if a.role.axis is None for f in a.contents.functions)
        if reason := found.why_not(Usage(call.function, call.definition.code.cuda, *given)):
            return reason
    for argument in arguments:
        for contents in argument.all_contents():
            if contents.batch_norm:
                return f"the {contents.batch_norm} in `{argument.role.name}` {_BATCH_NORM}"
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


def why_not_written(file: files.FileArray, usage: Usage, options: Options) -> str | None:
    """Why its pieces could not be written back to it, as words that follow its name."""
    if files.is_lazy(file) and file.node.chunks and not (options.halo or options.on == "gpu"):
        return "is backed by Dask, which updates it lazily"
    # Most stencils only read these, as for the grid's spacing. A run refuses any change.
    if not options.halo and (used := sorted(_METADATA & usage.names)):
        return f"has `{used[0]}`, through which the body may change more than its rows"
    return None


def accumulating(arguments: Sequence[Argument]) -> tuple[int, ...]:
    """The arguments that are updated but not cut."""
    return tuple(
        index
        for index, a in enumerate(arguments)
        if a.role.updates and a.role.axis is None and a.value is not None
    )


def _are_arrays(cut: list[Argument]) -> bool:
    return all(arrays.is_array(tree.kind_of(argument.value)) for argument in cut)


def _survey(call: Call, cut: list[Argument]) -> survey.Survey:
    body = Usage(call.function, call.definition.code.cuda)
    found = survey.Survey(body, concatenates=call.definition.options.combine == "concat")
    for argument in cut:
        value, role = argument.unwrapped(), argument.role
        contents = argument.contents if value is argument.value else None
        found.add(role.name, value, role.axis or 0, contents)
    return found


def _why_no_rows(call: Call, arguments: Sequence[Argument], argument: Argument) -> str | None:
    """Why its pieces could not each update their own rows."""
    role, value = argument.role, argument.unwrapped()
    if accumulating(arguments):
        return "it updates both its rows and another argument"
    if arrays.wants_gradient(value):
        return f"the rows of `{role.name}` would not pass their gradients on to it"
    if (file := files.of(value)) is not None:
        usage = Usage(call.function, call.definition.code.cuda)
        if reason := why_not_written(file, usage, call.definition.options):
            return f"`{role.name}`, a {type(value).__name__}, {reason}"
    if (kind := survey.seen_as(value, tree.kind_of(value))) in tree.CONTAINERS:
        return f"changes to the container `{role.name}` could not be put together"
    if kind is tree.OPAQUE:
        return f"changes to pieces of `{role.name}`, a {type(value).__name__}, would not reach it"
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
