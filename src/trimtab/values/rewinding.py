"""State that is not in an object's attributes. Some of it can be put back, and some is used up."""

import dis
import functools
import io
import queue
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from trimtab.values import tree

_UNSET: Any = object()


class _Access(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _fill(buffer: Any, old: Any) -> None:
    buffer[:] = old


#: By the name of a class.
_GENERATORS = {
    "random.Random": _Access(methodcaller("getstate"), lambda x, old: x.setstate(old)),
    "numpy.random._generator.Generator": _Access(
        attrgetter("bit_generator.state"), lambda x, old: setattr(x.bit_generator, "state", old)
    ),
    "numpy.random.bit_generator.BitGenerator": _Access(
        attrgetter("state"), lambda x, old: setattr(x, "state", old)
    ),
    "numpy.random.mtrand.RandomState": _Access(
        methodcaller("get_state", legacy=False), lambda x, old: x.set_state(old)
    ),
    "torch._C.Generator": _Access(methodcaller("get_state"), lambda x, old: x.set_state(old)),
}
_GLOBAL_GENERATORS = {
    "random": "_inst",
    "numpy.random.mtrand": "_rand",
    "torch": "default_generator",
}
_BUFFERS = dict.fromkeys(("builtins.bytearray", "array.array"), _Access(lambda x: x[:], _fill))
_MOST_BUFFER_ITEMS = 1 << 20


def is_generator(node: Any) -> bool:
    """Of random numbers. A global one is none: it is every thread's, so is never put back."""
    names = tree.base_names(node)
    if _GENERATORS.keys().isdisjoint(names) or "random.SystemRandom" in names:
        return False
    return global_name(node) is None


def global_name(node: Any) -> str | None:
    """If it is a library's global random generator."""
    for module, name in _GLOBAL_GENERATORS.items():
        if node is not None and node is getattr(sys.modules.get(module), name, None):
            return f"{module}:{name}"
    return None


def is_iterator(node: Any) -> bool:
    return hasattr(type(node), "__next__") and not isinstance(node, io.IOBase)


def is_input_stream(node: Any) -> bool:
    """A queue, or a file that is there to be read. A log is none."""
    if isinstance(node, io.IOBase):
        is_in_memory = isinstance(node, io.BytesIO | io.StringIO)
        return not node.closed and node.readable() and (is_in_memory or not node.writable())
    is_shared = "multiprocessing.queues.Queue" in tree.base_names(node)
    return is_shared or isinstance(node, queue.Queue | queue.SimpleQueue)


def rebinds(node: Any) -> bool:
    """Whether it is a function that assigns to a `nonlocal` or a `global`."""
    return type(node) is types.FunctionType and any(_assigned(node.__code__))


class Positions:
    """Of the generators and byte buffers among some objects, and the functions' variables."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._saved = [(node, way, way.read(node)) for each in nodes for node, way in _ways(each)]

    def have_changed(self) -> bool:
        return not all(_is_same(way.read(node), old, node) for node, way, old in self._saved)

    def restore(self) -> None:
        for node, way, old in self._saved:
            if not _is_same(way.read(node), old, node):
                way.write(node, old)


def _ways(node: Any) -> Iterator[tuple[Any, _Access]]:
    if type(node) is types.FunctionType:
        cells, names = _assigned(node.__code__)
        yield from ((node.__closure__[place], _CELL) for place in cells)  # type: ignore[index]
        yield from (((node.__globals__, name), _GLOBAL) for name in names)
    elif tree.kind_of(node) is tree.OPAQUE:
        table = _GENERATORS if is_generator(node) else _BUFFERS
        way = next(filter(None, map(table.get, tree.base_names(node))), None)
        if way is not None and (table is _GENERATORS or len(node) <= _MOST_BUFFER_ITEMS):
            yield node, way


def _is_same(now: Any, old: Any, node: Any) -> bool:
    if isinstance(node, types.CellType | tuple):  # A variable.
        return now is old
    if isinstance(old, dict):
        return all(_is_same(now[key], value, node) for key, value in old.items())
    return bool(np.array_equal(now, old) if hasattr(old, "shape") else now == old)


def _read_cell(cell: types.CellType) -> Any:
    with suppress(ValueError):  # It has no value yet.
        return cell.cell_contents
    return _UNSET


def _write_cell(cell: types.CellType, old: Any) -> None:
    if old is _UNSET:
        del cell.cell_contents
    else:
        cell.cell_contents = old


def _write_global(place: tuple[dict[str, Any], str], old: Any) -> None:
    table, name = place
    if old is _UNSET:
        del table[name]
    else:
        table[name] = old


_CELL = _Access(_read_cell, _write_cell)
_GLOBAL = _Access(lambda place: place[0].get(place[1], _UNSET), _write_global)


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType) -> tuple[list[int], list[str]]:
    """The places in its closure that it assigns to, and the names of such globals."""
    stores = {(op.opname, op.argval) for op in dis.get_instructions(code) if "STORE" in op.opname}
    cells = [i for i, name in enumerate(code.co_freevars) if ("STORE_DEREF", name) in stores]
    return cells, [name for opname, name in stores if opname == "STORE_GLOBAL"]
