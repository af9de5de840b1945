"""What can be read from a function: an identity that changes with it, and what it captures."""

import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


def name_of(function: Any) -> str:
    if type(function) is types.FunctionType:  # A trace asks for every task.
        return function.__name__
    if isinstance(function, functools.partial):
        return name_of(function.func)
    try:
        return str(function.__name__)
    except Exception:  # A `__getattr__` may raise anything.
        return type(function).__name__


def fingerprint(*functions: Callable[..., Any] | None) -> str:
    """A digest of the functions' code, and of the helpers in their modules that they call.

    Moving code or editing a comment leaves it the same.
    """
    digest = hashlib.sha256()
    for function in functions:
        digest.update(f"|{getattr(function, '__qualname__', name_of(function))}".encode())
        for layer in _with_helpers(function):
            digest.update(_describe(layer.__code__).encode())
            settings = (*(layer.__defaults__ or ()), *(value for _, value in closure(layer)))
            digest.update(repr([s for s in settings if isinstance(s, int | float)]).encode())
    return digest.hexdigest()[:32]


def captured(function: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `function` reaches other than through its parameters, with their names."""
    if isinstance(function, functools.partial):
        yield from (("an argument of its partial", value) for value in function.args)
        yield from function.keywords.items()
    elif not isinstance(function, types.FunctionType):
        yield "self", getattr(function, "__self__", function)
    for layer in _with_helpers(function):
        yield from references(layer)


def names(function: Any) -> set[str]:
    """The globals and attributes that its code and its helpers' name."""
    return {name for layer in _with_helpers(function) for name in _names(layer.__code__)}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _with_helpers(function: Any) -> list[types.FunctionType]:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, types.FunctionType):
        function = getattr(type(function), "forward", type(function).__call__)
    found = [function] if isinstance(function, types.FunctionType) else []
    for layer in found:  # It grows on the way.
        for _, value in references(layer):
            if isinstance(value, types.FunctionType):
                helper = inspect.unwrap(value)
                local = getattr(helper, "__globals__", None) is function.__globals__
                if local and helper not in found:
                    found.append(helper)
    return found


def references(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield from closure(function)
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _describe(constant: Any) -> str:
    if isinstance(constant, types.CodeType):
        return repr((constant.co_code, constant.co_names, list(map(_describe, constant.co_consts))))
    if isinstance(constant, frozenset):  # Its order changes from process to process.
        return repr(sorted(map(repr, constant)))
    return repr(constant)
