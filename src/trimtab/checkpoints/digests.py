"""Checksums that show whether a value has changed, without keeping a copy of it."""

import array
import functools
import gc
import io
import itertools
import operator
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trimtab.checkpoints import generators, libraries
from trimtab.checkpoints.arrays import axis_order
from trimtab.values import tree

#: The elements of an array, or of a container, that a sample has.
_SAMPLED_ELEMENTS, _SAMPLED_ITEMS = 4096, 64
#: The most values that `of_anything` looks at.
_MOST_VALUES = 1000
#: A prime, so that an array's own rows do not line up with these.
_WIDTH = 1021
_ROUNDED = 64


def of_array(value: Any) -> int:
    """All its bytes, as the sums of their rows and columns, which is as quick as reading them."""
    # An axis with no stride holds one element, however long it is.
    strides = value.strides if isinstance(value, np.ndarray) else value.stride()
    if 0 in strides:
        once = tuple(slice(None if step else 1) for step in strides)
        value = value[once] if isinstance(value, np.ndarray) else value.detach()[once]
    if isinstance(value, np.ndarray):
        dense = np.ascontiguousarray(value.transpose(axis_order(value.strides)))
        raw, word = dense.reshape(-1).view(np.uint8), np.int64
    else:
        from trimtab.checkpoints import tensors

        raw, word = tensors.bytes_of(value), tensors.dtype("int64")  # type: ignore[assignment]
    end = len(raw) - len(raw) % (8 * _WIDTH)
    pieces = [raw[end:]]
    if end:
        grid = raw[:end].view(word).reshape(-1, _WIDTH)
        pieces += [grid.sum(0), grid.sum(1)]
    return zlib.crc32(b"".join(_on_host(piece).tobytes() for piece in pieces))


def of_sample(value: Any) -> int:
    """Enough to see a shuffle, in the same time for any size."""
    return of_array(_spread(value, _SAMPLED_ELEMENTS))


def of_anything(root: Any) -> int:
    """What can be seen of any object, breadth first. It runs none of the program's code."""
    checksum, seen, queue = 0, {}, deque([root])
    for _ in range(_MOST_VALUES):
        if not queue:
            break
        value = queue.popleft()
        if libraries.is_constant(value):
            text = hex(value) if type(value) is int else ascii(value)
        elif id(value) in seen or (value is not root and libraries.is_out_of_scope(value)):
            continue
        else:
            seen[id(value)] = value
            try:
                text, inside = _open(value)
            except Exception:  # Such as a dead proxy, or a lazy module's parameter.
                text, inside = "", []
            queue.extend(inside)
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def of_item(item: Any, depth: int = 4) -> int:
    """One of a loop's items, the same in any process and on any device."""
    kind = tree.kind_of(item)
    text: Any = None
    if kind in (tree.ARRAY, tree.TENSOR) and libraries.is_plain_array(item):
        text = [_rounded(each) for each in _spread(item, _ROUNDED).tolist()]
    elif depth and kind in (tree.TUPLE, tree.LIST, tree.DICT, tree.MAPPING):
        text = [of_item(each, depth - 1) for each in tree.children(item, kind)[:_ROUNDED]]
        if kind in (tree.DICT, tree.MAPPING):
            text.sort()  # Its keys may have come from a set.
    elif issubclass(type(item), str | bytes | int | float | np.number):
        text = _rounded(item.item() if isinstance(item, np.generic) else item)
    return zlib.crc32(ascii(text).encode())


def _rounded(value: Any) -> Any:
    """Another device may round a float's last digits differently."""
    if isinstance(value, float | complex):
        return f"{value:.3g}"
    return hex(value) if isinstance(value, int) else value


def _spread(value: Any, count: int) -> Any:
    """Evenly spaced elements, as a flat array of the same library."""
    size = int(np.prod(value.shape))
    if size <= count:
        return value.reshape(-1)
    places = np.unravel_index(np.linspace(0, size - 1, count).astype(np.int64), value.shape)
    return value[places] if isinstance(value, np.ndarray) else value.detach()[places]


def _on_host(piece: Any) -> Any:
    return piece if isinstance(piece, np.ndarray) else piece.cpu().numpy()


def _open(value: Any) -> tuple[str, list[Any]]:
    """A text for the value itself, and the values in it."""
    kind, name = tree.kind_of(value), type(value).__qualname__
    if kind in (tree.ARRAY, tree.TENSOR):
        if libraries.is_plain_array(value):
            return f"{tuple(value.shape)}{of_sample(value)}", []
        if kind is tree.ARRAY:
            return f"{name}{value.shape}", _spread(value, _SAMPLED_ITEMS).tolist()
        return f"{name}{0 if value.is_inference() else value._version}", []
    if isinstance(value, list | tuple | dict | set | frozenset | deque):
        items = value.values() if isinstance(value, Mapping) else value
        step = len(value) // _SAMPLED_ITEMS + 1
        last = [value[-1]] if isinstance(value, list | deque) and value else []
        return f"{name}{len(value)}", [*itertools.islice(items, 0, None, step), *last]
    if libraries.is_a(value, libraries.FRAME):  # Its attributes have caches, which reading fills.
        return f"{name}{value.shape}", [block.values for block in value._mgr.blocks]
    if generator := generators.of(value):
        return name, [zlib.crc32(ascii(generator.get()).encode())]
    if isinstance(value, types.FunctionType):
        # Of a closure only the numbers, since it may well refer to the whole program.
        cells = [each for cell in value.__closure__ or () for each in gc.get_referents(cell)]
        numbers = [each for each in cells if libraries.is_constant(each)]
        return f"{value.__qualname__!a}{hash(value.__code__)}", numbers
    if isinstance(value, types.MethodType):
        return name, [value.__func__]
    if isinstance(value, types.BuiltinFunctionType | itertools.count):
        return ascii(value), []
    if isinstance(value, functools.partial):
        given = [*value.args, *value.keywords.values()]
        return name, [value.func, *filter(libraries.is_constant, given)]
    if isinstance(value, bytearray | array.array):
        return f"{name}{zlib.crc32(value)}", []
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):  # It is closed, a pipe, or being read by lines.
            name += str(value.tell())
        return name, []
    if isinstance(value, types.GeneratorType):
        name += str(value.gi_frame and value.gi_frame.f_lasti)
    elif isinstance(value, Iterator) and libraries.is_standard(value):
        name += str(operator.length_hint(value))
    attributes = list(tree.attributes(value).values())
    return ascii(name), attributes or gc.get_referents(value)
