"""Whether a call's body may run beside others on one card, where bodies otherwise take turns.

Programs count on that, without knowing it, when they keep a model or a scratch tensor outside
their arguments. So any sign of such state is a no.
"""

from collections.abc import Sequence
from typing import Any

from trimtab.calls import holdings
from trimtab.calls.call import Argument, Call
from trimtab.values import introspect, reachable, rewinding, tree

#: A body that reaches this many objects is not searched further.
_MOST_NODES = 200
#: Ways to change a setting of the whole process.
_SETTINGS = frozenset(
    {"set_default_dtype", "set_default_tensor_type", "use_deterministic_algorithms", "backends"}
    | {"set_float32_matmul_precision", "reset_peak_memory_stats", "environ", "chdir"}
)


def is_self_contained(call: Call, arguments: Sequence[Argument]) -> bool:
    body = call.definition.code.cuda or call.function
    if not _SETTINGS.isdisjoint(introspect.names(body)) or rewinding.rebinds(body):
        return False
    given = [contents for argument in arguments for contents in argument.all_contents()]
    captured = [value for _, value in introspect.captured(body)]
    captured += [hook for contents in given for hook in holdings.hooks_in(contents)]
    outside = list(holdings.behind(captured, given, _inner, _MOST_NODES))
    # Objects of unknown classes are not copied, but each call may well have its own.
    objects = [node for contents in given for node in contents.foreign[:_MOST_NODES]]
    held = list(holdings.behind(objects, given, _inner, _MOST_NODES))
    return (
        max(len(outside), len(held)) < _MOST_NODES
        and not any(map(_is_state, outside + held))
        and not any(map(reachable.is_plain_object, outside))
    )


def _inner(node: Any) -> Any:
    is_library = tree.kind_of(node) is tree.CALLABLE and reachable.is_from_library(node)
    return reachable.parts(node) if is_library else reachable.references(node)


def _is_state(node: Any) -> bool:
    # A task that it calls would have to fit beside all the bodies that wait for one.
    is_ours = type(node).__module__.startswith("trimtab.")
    is_used_up = rewinding.is_iterator(node) or rewinding.is_input_stream(node)
    has_arrays = tree.kind_of(node) in (tree.STATEFUL, tree.TENSOR, tree.ARRAY)
    return (
        is_ours
        or is_used_up
        or has_arrays
        or rewinding.is_generator(node)
        or rewinding.rebinds(node)
    )
