"""What a body's code could do with a column, as far as reading that code tells.

Libraries' code is not read.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from trimtab.values import introspect, reachable, tree

#: A subscript of one of these attributes is a position, whatever the labels are.
_POSITIONAL = frozenset({"iloc", "iat", "values", "array", "shape"})
_MOST_STEPS = 100
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT")


class Usage:
    """Of some functions, and of the program's functions and classes that they refer to."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The attributes and globals that they name."""
        return frozenset(name for code in self._codes for name in code.co_names)

    @property
    def subscripts(self) -> bool:
        """Whether they have a subscript whose key may be a row's position."""
        return any(map(_has_subscript, self._codes))

    def loops_over(self, keys: list[Any]) -> bool:
        """Whether the functions themselves go through a mapping, and name none of these keys."""
        return any(_loops(code) and _texts(code).isdisjoint(keys) for code in self._own)

    def looks_up(self, keys: list[Any]) -> int:
        """How many of these keys the functions themselves name, if they loop over no mapping."""
        counts = (0 if _loops(code) else len(_texts(code) & {*keys}) for code in self._own)
        return min(counts, default=0)

    def unpacks(self, parameter: str, count: int) -> bool:
        """Whether they do as `a, b = parameter` does, which no cut between its items survives."""
        return bool(self._own) and all((parameter, count) in _unpacked(code) for code in self._own)

    @functools.cached_property
    def _own(self) -> list[types.CodeType]:
        roots = (inspect.unwrap(root) for root in self._roots if type(root) is types.FunctionType)
        return [root.__code__ for root in roots if hasattr(root, "__code__")]

    @functools.cached_property
    def _codes(self) -> list[types.CodeType]:
        # A program may be installed among the libraries.
        packages = {_package(root) for root in self._roots if type(root) is types.FunctionType}
        found: list[types.CodeType] = []
        nodes, seen = list(self._roots), set(map(id, self._roots))
        for node in nodes:  # It grows on the way.
            if type(node) is types.FunctionType and _is_own(node, packages):
                found += (codes := list(_with_nested(node.__code__)))
                names = {name for code in codes for name in code.co_names}
                more = [value for _, value in introspect.references(node)]
                for module in [value for value in more if type(value) is types.ModuleType]:
                    more += [vars(module).get(name) for name in names]
            else:
                more = _callees(node)
            for value in more:
                if id(value) not in seen:
                    seen.add(id(value))
                    nodes.append(value)
        return found


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]


def _is_own(function: Any, packages: set[str]) -> bool:
    if _package(function) in sys.stdlib_module_names:
        return False
    return _package(function) in packages or not reachable.is_from_library(function)


def _callees(node: Any) -> list[Any]:
    """What a wrapper wraps, or the methods of a class or of an object."""
    if (kind := tree.kind_of(node)) is tree.CALLABLE:
        return list(reachable.references(node))
    if type(node) in (list, tuple, dict):  # Such as the steps of a pipeline.
        return list(filter(callable, islice(tree.children(node, kind), _MOST_STEPS)))
    if not issubclass(type(node), type):
        return [type(node)]
    members = (member for base in node.__mro__ for member in vars(base).values())
    methods = (m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members)
    return [method for method in methods if type(method) is types.FunctionType]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def _loops(code: types.CodeType) -> bool:
    """Whether it may loop over a mapping, and passes none on as keywords."""
    steps = [step for each in _with_nested(code) for step in dis.get_instructions(each)]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    loops = any(
        (step.argval in ("values", "items") and after.opname in ("PRECALL", "CALL"))
        or (step.argval in parameters and after.opname == "GET_ITER")
        for step, after in pairwise(steps)
    )
    return loops and not any(step.opname == "DICT_MERGE" for step in steps)


@functools.lru_cache(maxsize=1024)
def _texts(code: types.CodeType) -> frozenset[str]:
    found = (text for each in _with_nested(code) for text in (*each.co_names, *each.co_consts))
    return frozenset(text for text in found if type(text) is str)


@functools.lru_cache(maxsize=1024)
def _unpacked(code: types.CodeType) -> frozenset[tuple[str, int]]:
    """The variables that it unpacks and never assigns to, each with the number of items."""
    steps = list(dis.get_instructions(code))
    assigned = [step.argval for step in steps if step.opname.startswith("STORE")]
    # From Python 3.13, one step may name two variables.
    names = {name for each in assigned for name in (each if type(each) is tuple else [each])}
    return frozenset(
        (step.argval, after.argval)
        for step, after in pairwise(steps)
        if step.opname.startswith(_VARIABLES)
        and after.opname == "UNPACK_SEQUENCE"
        and type(step.argval) is str
        and step.argval not in names
    )


@functools.lru_cache(maxsize=1024)
def _has_subscript(code: types.CodeType) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for owner, key, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "BINARY_SUBSCR" and (step.opname, step.argrepr) != ("BINARY_OP", "[]"):
            continue
        # A fixed key is a column's name, or else the rows were not independent to begin with.
        is_fixed = key.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE", "LIST_EXTEND")
        is_positional = owner.opname == "LOAD_ATTR" and owner.argval in _POSITIONAL
        # A pair such as `[:, 0]` is an array's key, or follows `loc`, which is seen by its name.
        if not (
            is_fixed
            or key.opname == "BUILD_TUPLE"
            or (is_positional and key.opname.startswith(_VARIABLES))
        ):
            return True
    return False
