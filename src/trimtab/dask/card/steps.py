"""Takes a task of Dask's apart, into the calls that were fused in it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from dask import _task_spec
from dask._task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef, Tuple
from dask.typing import Key
from dask.utils import funcname

from trimtab.api import task
from trimtab.dask.card.table import entry_of

_SUBGRAPH = getattr(_task_spec, "_execute_subgraph", object())
_CAST = getattr(_task_spec, "_identity_cast", object())
#: These bring chunks into a graph or out of it, which is the host's work in any case.
_EDGES = ("getter", "finalize", "load_store_chunk", "store_chunk", "_itself", "_evaluate")


class Term:
    """Stands for a value among a step's arguments."""

    __slots__ = ()


class Group(NamedTuple):
    """A list or a tuple of arguments, some of which may be terms."""

    make: Callable[[Any], Any]
    items: list[Any]


class Step(Term):
    __slots__ = ("args", "entry", "function", "kwargs", "may_write", "needs")

    def __init__(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        #: None if it must run on the CPU.
        self.entry = entry_of(function, kwargs)
        if self.entry is not None and _has_out(function, args, kwargs):
            self.entry = None  # The arguments of a stage that may move are read-only.
        self.may_write = self.entry is None
        self.needs = list(dict.fromkeys(_terms([*args, *kwargs.values()])))

    @property
    def name(self) -> str:
        function = self.kwargs.get("enforce_dtype_function", self.function)
        return str(funcname(function))

    @property
    def passes(self) -> int:
        entry = entry_of(self.kwargs.get("enforce_dtype_function", self.function), {})
        assert entry is not None
        is_square = entry.kernel == "power" and type(self.args[-1]) is int and self.args[-1] == 2
        return 1 if is_square else entry.passes

    def lacks_kernel(self) -> str | None:
        """Its name for `explain`, if a kernel for it would let a card work on its chunks."""
        if not self.needs or entry_of(self.function, self.kwargs):
            return None
        is_task = isinstance(self.function, task.Task)  # It is placed by itself.
        return None if is_task or self.name.startswith(_EDGES) else f"{self.name}()"

    def call(self, function: Any, values: Mapping[Term, Any]) -> Any:
        args = [_filled(each, values) for each in self.args]
        return function(*args, **{k: _filled(v, values) for k, v in self.kwargs.items()})


def _has_out(function: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    place = _place_of_out(kwargs.get("enforce_dtype_function", function))
    return kwargs.get("out") is not None or (place is not None and len(args) > place)


@cache
def _place_of_out(function: Any) -> int | None:
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        return list(inspect.signature(function).parameters).index("out")
    except ValueError:  # It has no `out`, or no signature.
        return None


def _terms(arguments: list[Any]) -> Iterator[Term]:
    for each in arguments:
        if type(each) is Group:
            yield from _terms(each.items)
        elif issubclass(type(each), Term):
            yield each


def _filled(argument: Any, values: Mapping[Term, Any]) -> Any:
    if type(argument) is Group:
        return argument.make([_filled(item, values) for item in argument.items])
    return values[argument] if issubclass(type(argument), Term) else argument


class Steps:
    def __init__(
        self, node: GraphNode, inputs: Mapping[Key, Term], constant: Callable[[Any], Term]
    ) -> None:
        """`constant` makes the term for an array that is part of the graph."""
        self._constant = constant
        #: Each comes after those that it needs.
        self.steps: list[Step] = []
        self.result = self._read(node, inputs)
        if not issubclass(type(self.result), Term):
            self.result = self._add(_itself, [self.result], {})

    def _add(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Step:
        self.steps.append(step := Step(function, args, kwargs))
        return step

    def _read(self, node: Any, scope: Mapping[Key, Any]) -> Any:
        cls = type(node)
        if cls is Alias or issubclass(cls, TaskRef):
            return scope[node.target if cls is Alias else node.key]
        if cls is DataNode:
            return self._literal(node.value)
        if not issubclass(cls, GraphNode):
            return self._literal(node)
        if cls is List or cls is Tuple:
            return Group(node.constructor, [self._read(item, scope) for item in node.args])
        if cls is not Task:
            keys = list(node.dependencies)
            return self._add(partial(_evaluate, node, keys), [scope[key] for key in keys], {})
        if node.func is _SUBGRAPH:
            graph, result, keys, *given = node.args
            if type(graph) is dict:
                inner = {k: self._read(v, scope) for k, v in zip(keys, given, strict=True)}
                return self._read_graph(graph, result, inner)
        args = [self._read(each, scope) for each in node.args]
        if node.func is _CAST and node.kwargs.get("typ") in (list, tuple):
            return Group(node.kwargs["typ"], args)
        kwargs = {name: self._read(each, scope) for name, each in node.kwargs.items()}
        return self._call(node.func, args, kwargs)

    def _literal(self, value: Any) -> Any:
        is_array = hasattr(type(value), "ndim") and not isinstance(value, np.generic | np.dtype)
        return self._constant(value) if is_array else value

    def _read_graph(self, graph: dict[Key, GraphNode], result: Key, scope: dict[Key, Any]) -> Any:
        """A fused chain may be too long for recursion."""
        path = [result]
        while path:
            if (key := path[-1]) in scope:
                path.pop()
            elif missing := [need for need in graph[key].dependencies if need not in scope]:
                # In the order of the arguments, since that of the steps names their costs.
                given = [a.key for a in getattr(graph[key], "args", ()) if type(a) is TaskRef]
                path += [need for need in given if need in missing] or missing
            else:
                scope[key] = self._read(graph[key], scope)
        return scope[result]

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Step:
        if _is_in_table(function):
            if type(function) is partial:
                given = [*map(self._literal, function.args), *args]
                return self._call(function.func, given, function.keywords | kwargs)
            if _is_composed(function):
                step = self._call(function.first, args, kwargs)
                for following in function.funcs:
                    step = self._call(following, [step], {})
                return step
        return self._add(function, args, kwargs)


def _is_composed(function: Any) -> bool:
    cls = type(function)
    return cls.__name__ == "Compose" and cls.__module__.endswith("toolz.functoolz")


def _is_in_table(function: Any) -> bool:
    if type(function) is partial:
        return entry_of(function.func, function.keywords) is not None
    if _is_composed(function):
        return all(map(_is_in_table, (function.first, *function.funcs)))
    return entry_of(function, {}) is not None


def _itself(value: Any) -> Any:
    return value


def _evaluate(node: GraphNode, keys: list[Key], *values: Any) -> Any:
    return node(dict(zip(keys, values, strict=True)))
