"""The iterables in the variables around a loop.

An inner loop's loader keeps its epoch from one outer iteration to the next, so it is state of the
outer loop, listed or not. It must be restored before the outer body runs, since the body may call
`set_epoch` or take an iterator. At that time it can be found only through the program's variables.
"""

import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trimtab.checkpoints import generators, libraries, loaders, objects, parts
from trimtab.checkpoints.parts import Kind

#: As in `self.loaders["train"]`.
_DEPTH = 3
_MOST_ITEMS, _MOST_VALUES = 64, 2_000
_WRAPPERS = ("trimtab.", "tqdm.")


def variables() -> dict[str, Any]:
    """Those of the function that runs the `for`, and of its module."""
    frame = sys._getframe()
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_WRAPPERS):
        frame = frame.f_back
    own = dict(frame.f_locals)
    # Before Python 3.13 a function's frame keeps that copy, and so all that it has since deleted.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict:
        holder = {"locals": frame.f_locals}
        if sys.gettrace() is None and not loaders.has_other_holders(holder, "locals", besides=1):
            holder["locals"].clear()
    return own | {name: value for name, value in frame.f_globals.copy().items() if name not in own}


def search(found: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The iterables, iterators, generators and accelerators in or near variables, with names."""
    queue = deque((name, value, _DEPTH) for name, value in found.items() if name[:2] != "__")
    seen = set()
    for _ in range(_MOST_VALUES):
        if not queue:
            return
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        # Most have nothing to do with the loop, and a proxy may raise at any look.
        with suppress(Exception):
            if libraries.is_constant(value) or libraries.is_inert(value):
                continue
            is_accelerator = libraries.is_a(value, libraries.ACCELERATOR)
            if is_accelerator or is_source(value) or is_iterator(value):
                yield name, value
            if depth > 1 and not libraries.is_a(value, *libraries.DATA):
                queue.extend((name + key, each, depth - 1) for key, each in _inside(value))


def is_source(value: Any) -> bool:
    """Something whose attributes may decide a loop's items."""
    if loaders.is_loader(value) or generators.of(value):
        return True
    return objects.is_iterable(value) and parts.kind_of(value) in (Kind.OBJECT, Kind.CONTAINER)


def is_iterator(value: Any) -> bool:
    """One whose position no attribute has."""
    is_hidden = libraries.is_standard(value) or libraries.is_a(value, libraries.LOADER_ITERATOR)
    return is_hidden and hasattr(type(value), "__next__")


def _inside(value: Any) -> list[tuple[str, Any]]:
    if type(value) is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(f":{name}", each) for name, cell in cells for each in _contents(cell)]
    if issubclass(type(value), dict | list | tuple):
        keys, values = parts.contents(value)
        pairs = zip(keys or itertools.count(), values, strict=False)
        some = itertools.islice(pairs, _MOST_ITEMS)
        return [(f"[{key!r}]", each) for key, each in some if libraries.is_constant(key)]
    if parts.kind_of(value) is Kind.OBJECT:
        return [(f".{name}", each) for name, each in libraries.attributes(value).items()]
    return []


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Not yet assigned.
        return []
