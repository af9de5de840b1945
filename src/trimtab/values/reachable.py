"""Searches behind functions and objects of unknown classes, which never move with a task."""

import argparse
import functools
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from trimtab.values import introspect, models, tree
from trimtab.values.tree import CALLABLE, CONTAINERS, OPAQUE, SCALAR, STATEFUL, TENSOR

#: Such an object can lead to all of a program, so the search has limits.
_DEPTH = 6
MOST_NODES = 5000
#: A search for state does not look into a container with more items than this.
_LONG = 1024
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
#: It refers to its module only to take a hook off it, which no run does.
_HOOK_HANDLE = "torch.utils.hooks.RemovableHandle"

Test = Callable[[Any], bool]


def reach(
    roots: Iterable[Any],
    *,
    stop: Test | None = None,
    inner: Callable[[Any], Any] | None = None,
    any_depth: bool = False,
    most: int = MOST_NODES,
) -> Iterator[Any]:
    """`roots` and what they lead to, nearest first, leaving out what `stop` is true of."""
    queue = deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < most:
        node, depth = queue.popleft()
        if id(node) in seen or tree.kind_of(node) is SCALAR or (stop is not None and stop(node)):
            continue
        seen[id(node)] = node
        yield node
        if (any_depth or depth < _DEPTH) and not tree.only_scalars(held := (inner or parts)(node)):
            queue.extend((child, depth + 1) for child in held)


def state_of(
    roots: Iterable[Any], inner: Callable[[Any], Any], stop: Test, most: int = MOST_NODES
) -> Iterator[Any]:
    """The same at any depth, but not into long containers."""

    def unless_long(node: Any) -> Any:
        return () if is_long(node) else inner(node)

    return reach(roots, stop=stop, inner=unless_long, any_depth=True, most=most)


def is_long(node: Any) -> bool:
    return isinstance(node, list | dict | set | deque | tuple) and len(node) > _LONG


def is_from_library(function: Any) -> bool:
    """Whether the code of a function, or of a callable object, is not the program's own."""
    while isinstance(function, functools.partial):
        function = function.func
    if tree.kind_of(function) is not CALLABLE:
        function = type(function).__call__
    code = getattr(function, "__code__", None)
    return code is None or code.co_filename.startswith(_LIBRARIES)


def is_library_object(node: Any) -> bool:
    module = sys.modules.get(type(node).__module__)
    is_installed = str(getattr(module, "__file__", "")).startswith(_LIBRARIES)
    return is_installed and tree.kind_of(node) is OPAQUE and type(node) not in _NAMESPACES


def parts(node: Any) -> Any:
    """What `node` holds as its state."""
    kind = tree.kind_of(node)
    if kind in CONTAINERS or kind is STATEFUL or is_plain_object(node):
        return tree.children(node, kind)
    if type(node) is types.MethodType:
        return [node.__self__]
    return list(node) if issubclass(type(node), deque | set) else ()


def references(node: Any) -> Any:
    """The same, and what it would reach if it were called."""
    cls = type(node)
    if cls is types.FunctionType:
        defaults = [*(node.__defaults__ or ()), *(node.__kwdefaults__ or {}).values()]
        # A library's globals do not hold the program's objects, and lead a long way.
        found = introspect.closure(node) if is_from_library(node) else introspect.references(node)
        return [*(value for _, value in found), *defaults]
    if cls is types.MethodType:
        return [node.__self__, node.__func__]
    if cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
        return [node.__self__]
    if issubclass(cls, functools.partial):
        return [node.func, *node.args, *node.keywords.values()]
    if issubclass(cls, weakref.ref):
        return [node()]
    if cls in weakref.ProxyTypes:
        try:
            return [node.__repr__.__self__]
        except ReferenceError:
            return ()
    return parts(node)


class BackReferences(NamedTuple):
    """What leads from the functions and foreign objects in a value back to its other parts."""

    #: As words for a message. A function that holds a part itself, and could be given a copy of
    #: that part instead; and anything else.
    direct: str | None = None
    indirect: str | None = None
    #: Containers of scalars that they lead to. A copy of the value must share these.
    shared: tuple[Any, ...] = ()


def back_references(roots: list[Any], is_part: Test) -> BackReferences:
    direct, shared, outside = None, [], []
    for root in roots:
        if _HOOK_HANDLE in tree.base_names(root):
            continue
        rebindable = [part for part in _rebindable(root) if is_part(part)]
        # A copy's methods are bound to the copy, which is all that they need.
        if type(root) is not types.MethodType and any(map(_needs_identity, rebindable)):
            direct = f"the function {introspect.name_of(root)}(), which refers to it"
        own = {id(part) for part in rebindable}
        outside.append((root, [part for part in references(root) if id(part) not in own]))
    searched: set[int] = set()
    for root, held in outside:
        for node in reach(held, stop=lambda node: id(node) in searched, inner=references):
            if not is_part(node):
                searched.add(id(node))
            elif _needs_identity(node):
                what = "function" if tree.kind_of(root) is CALLABLE else "object"
                return BackReferences(
                    direct, f"the {what} {introspect.name_of(root)}, which refers to it"
                )
            elif tree.kind_of(node) in CONTAINERS:
                shared.append(node)
    return BackReferences(direct, None, tuple(shared))


def _rebindable(function: Any) -> Iterable[Any]:
    if type(function) is types.FunctionType:
        return [*(v for _, v in introspect.closure(function)), *(function.__defaults__ or ())]
    if type(function) is functools.partial:
        return [*function.args, *function.keywords.values(), getattr(function.func, "__self__", 0)]
    return [function.__self__] if type(function) is types.MethodType else ()


def _needs_identity(part: Any) -> bool:
    """Whether it has tensors, or is a container that may be there to collect them."""
    kind = tree.kind_of(part)
    if kind in CONTAINERS and kind is not tree.TUPLE:
        held = tree.children(part, kind)
        return not (held and tree.only_scalars(held))
    return kind is TENSOR or kind is STATEFUL


def leads_to(root: Any, is_part: Test) -> bool:
    """Whether it is, or refers to, a tensor or module that `is_part` is true of."""
    found = reach([root], inner=references)
    return any(tree.kind_of(node) in (TENSOR, STATEFUL) and is_part(node) for node in found)


def tensors(roots: Iterable[Any]) -> list[Any]:
    return [node for node in reach(roots) if tree.kind_of(node) is TENSOR]


def is_plain_object(node: Any) -> bool:
    """An instance whose state is its attributes, and is no lock, logger or file."""
    package = str(type(node).__module__).partition(".")[0]
    is_own = package not in sys.stdlib_module_names or type(node) in _NAMESPACES
    return (
        tree.kind_of(node) is OPAQUE and package != "trimtab" and (is_own or package == "__main__")
    )


def holds_host_model(node: Any) -> bool:
    """Whether an attribute of such an object is a module with weights on the host."""
    values = list(getattr(node, "__dict__", {}).values()) if is_plain_object(node) else []
    return any(tree.kind_of(v) is STATEFUL and models.of(v).has_host_weights(v) for v in values)
