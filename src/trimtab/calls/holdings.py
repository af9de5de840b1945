"""What a call holds that a second run of its body would find changed.

Only what a task updates is rolled back with its memory. Its other arguments may still hold state,
in objects of unknown classes and behind hooks, which every run shares with the caller.
"""

import functools
import io
import itertools
import logging
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trimtab.calls.call import Argument, Call, Holdings
from trimtab.calls.handles import REGISTRY
from trimtab.values import arrays, introspect, models, reachable, rewinding, tree
from trimtab.values.contents import Contents

#: A hook that uses no other module has no effect that its closure and globals do not show.
_ONLY_COMPUTE = ("torch", "numpy", "math", "einops", "functools", "itertools", "trimtab")
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
#: The names through which a body puts tensors on a device.
_PLACING = frozenset({"device", "cuda", "to"})
#: Every call is surveyed, so of many like objects, such as records, these stand for the rest.
_FIRST_FEW = 32
_LOADER = "torch.utils.data.dataloader.DataLoader"


def survey(call: Call, arguments: Sequence[Argument]) -> Holdings:
    body = call.definition.code.cuda or call.function
    captured = list(introspect.captured(body))
    parts = [(a.role.name, c) for a in arguments for c in a.all_contents()]
    contents = [c for _, c in parts]
    used_up = unseen = None
    collects = draws = False
    for name, each in parts:
        inner = _parts_of_own if each.modules else _some_parts
        for node in behind(_first_few(objects_in(each)), contents, inner):
            draws |= rewinding.is_generator(node)
            # Objects such as images keep a file open, and read it again as they need.
            if rewinding.is_iterator(node) or (
                id(node) in each.seen and rewinding.is_input_stream(node)
            ):
                used_up = used_up or f"`{name}` holds {_a(node)}, which a run uses up"
        for hook in hooks_in(each):
            found = list(behind([hook], contents, called))
            collects |= any(map(may_collect, found))
            captured += introspect.captured(hook)
            if any(map(_acts_outside, found)):
                unseen = f"the hook {introspect.name_of(hook)}() may have had its effects twice"
    feeds_from_host = bool(used_up) and not any(c.loose for c in contents)
    feeds_from_host = feeds_from_host and _PLACING.isdisjoint(introspect.names(body))
    for name, value in captured:
        if rewinding.is_iterator(value) and type(value) not in (itertools.count, itertools.repeat):
            used_up = used_up or f"it captures `{name}`, {_a(value)} that a run uses up"
    unsplittable = used_up
    if model := _trained(call, body, captured):
        unseen = f"it may have added to the gradients of `{model}` twice"
        if call.definition.options.combine != "concat":
            unsplittable = f"it trains `{model}`, which it captures; name an argument in updates="
    return Holdings(used_up, unseen, unsplittable, feeds_from_host, collects, draws)


def objects_in(contents: Contents) -> list[Any]:
    """Those of unknown classes, and those to which libraries' functions among them are bound."""
    bound = (f for f in (*contents.functions, *contents.foreign) if type(f) in _BOUND)
    held = (part for f in bound if reachable.is_from_library(f) for part in reachable.references(f))
    return [*contents.foreign, *(part for part in held if _is_object(part))]


def hooks_in(contents: Contents) -> list[Any]:
    """The program's own functions and callable objects among them, whatever calls them."""
    found = (*contents.functions, *filter(callable, contents.foreign))
    return [each for each in found if not reachable.is_from_library(each)]


def behind(
    roots: Iterable[Any],
    contents: Sequence[Contents],
    inner: Callable[[Any], Any],
    most: int = reachable.MOST_NODES,
) -> Iterator[Any]:
    """What `roots` lead to beyond those arguments. `inner` gives what an object leads to."""

    def is_argument(node: Any) -> bool:
        return any(each.holds(node) for each in contents) or REGISTRY.is_held(node)

    return reachable.state_of(roots, inner, is_argument, most)


def called(node: Any) -> Any:
    """What a hook reaches through it, short of the insides of a model that it captures."""
    return () if tree.kind_of(node) is tree.STATEFUL else reachable.references(node)


def _some_parts(node: Any) -> Any:
    # A loader starts again in each loop, whatever iterator it keeps for its workers.
    return () if _LOADER in tree.base_names(node) else _first_few(reachable.parts(node))


def _parts_of_own(node: Any) -> Any:
    """A model may refer to its trainer, whose iterators no task uses. A progress bar is none."""
    is_closed = reachable.is_library_object(node) and not hasattr(type(node), "__iter__")
    return () if is_closed else _some_parts(node)


def _first_few(nodes: Any) -> Any:
    if len(nodes) <= _FIRST_FEW:
        return nodes
    by_class = defaultdict(list)
    for node in nodes:
        by_class[type(node)].append(node)
    return [node for alike in by_class.values() for node in alike[:_FIRST_FEW]]


def _is_object(node: Any) -> bool:
    return tree.kind_of(node) is tree.OPAQUE and not isinstance(node, types.ModuleType)


def _trained(call: Call, body: Any, captured: list[tuple[str, Any]]) -> str | None:
    """Beside a model that it updates, a captured one may be a teacher. The sample tells."""

    def learns(value: Any) -> bool:
        if models.is_module(value) and not call.definition.options.updates:
            return any(map(arrays.wants_gradient, Contents(value).tensors))
        return tree.kind_of(value) is tree.TENSOR and arrays.wants_gradient(value)

    found = (name for name, value in captured if learns(value))
    return next(found, None) if "backward" in introspect.names(body) else None


def may_collect(node: Any) -> bool:
    is_table = isinstance(node, list | dict | set | deque)
    return is_table or reachable.is_plain_object(node) or rewinding.rebinds(node)


def is_log(node: Any) -> bool:
    return isinstance(node, io.IOBase) and not node.closed and node.writable()


def _acts_outside(node: Any) -> bool:
    if isinstance(node, types.ModuleType):
        return node.__name__.partition(".")[0] not in _ONLY_COMPUTE
    if type(node) is types.FunctionType:
        is_own = not reachable.is_from_library(node)
        return is_own and not {"print", "open"}.isdisjoint(node.__code__.co_names)
    is_sink = isinstance(node, io.IOBase | logging.Logger)
    return tree.kind_of(node) is tree.OPAQUE and (is_sink or rewinding.is_input_stream(node))


def _a(node: Any) -> str:
    name = type(node).__name__
    return f"{'an' if name.lstrip('_')[:1].lower() in 'aeiou' else 'a'} {name}"
