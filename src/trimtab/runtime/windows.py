"""Runs a call that takes tiles of an array whose slices are copies, such as one in a file.

The call becomes a CPU task that reads those tiles, calls the real task on them, and writes back
the ones that it updates. So only the tiles of running tasks are in memory.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from trimtab.calls.call import Argument, Call, stores_of
from trimtab.calls.definition import Code, Definition, Function
from trimtab.calls.grids import Window
from trimtab.errors import UsageError
from trimtab.values import files, tree

_MOST = 1024

Caller = Callable[[Definition, tuple[Any, ...], dict[str, Any]], Any]


def has_windows(arguments: Sequence[Argument]) -> bool:
    handles = (handle for argument in arguments for handle in argument.contents.handles)
    return any(type(handle._object) is Window for handle in handles)


class Windows:
    def __init__(self) -> None:
        self._outer: dict[Definition, Definition] = {}

    def wrap(self, call: Call, arguments: Sequence[Argument], caller: Caller) -> bool:
        """True if the call takes such tiles, and has been given another definition and body."""
        if not has_windows(arguments):
            return False
        inner, stores = call.definition, stores_of(arguments)
        for store, writes in stores.items():
            if writes and any(
                (store.source or o.source) and o in stores for o in store.neighbours()
            ):
                raise UsageError(
                    f"{inner.code.name}() updates part of an array that overlaps another of its"
                    " arguments. Its tiles are copies, so neither would see the other's changes."
                )
        call.function = _Body(inner, call.function, caller)
        if inner.checked:
            if inner not in self._outer:
                if len(self._outer) >= _MOST:
                    self._outer.clear()
                options = {"updates": inner.options.updates, "on": "cpu", "cpus": 1}
                self._outer[inner] = Definition(Code(inner.code.function), options)
            call.definition = self._outer[inner]
        return True


def tile_for(definition: Definition, window: Window) -> Any:
    """A variant takes no labels, so a `DataArray` loses them if no other body could run."""
    tile, source = files.unshared(read := window.read()), files.of(window.source)
    if tile is read and (source is None or source.memory is not None):
        tile = copy.deepcopy(tile)  # It may be a view, of which the body may return a part.
    if definition.code.cuda is None or definition.options.on in ("any", "cpu"):
        return tile
    file = files.of(tile)
    return file.elements(tile) if file is not None and file.can_stream else tile


class _Body:
    def __init__(self, definition: Definition, function: Function, caller: Caller) -> None:
        self._definition, self._function, self._caller = definition, function, caller

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tiles: dict[Window, Any] = {}
        updated: dict[Window, None] = {}
        values = [*args, *kwargs.values()]
        for place, role in enumerate(self._definition.roles(len(values), tuple(kwargs))):

            def read(leaf: Any, kind: str, updates: bool = role.updates) -> Any:
                if type(leaf) is not Window:
                    return leaf
                if leaf not in tiles:
                    tiles[leaf] = tile_for(self._definition, leaf)
                if updates:
                    leaf.check_writable()
                    updated[leaf] = None
                return tiles[leaf]

            values[place] = tree.substitute(values[place], read)
        args, kwargs = (
            tuple(values[: len(args)]),
            dict(zip(kwargs, values[len(args) :], strict=True)),
        )
        if self._definition.checked:
            result = self._caller(self._definition, args, kwargs)
        else:
            result = self._function(*args, **kwargs)
        for window in updated:
            window.write(tiles[window])
        return result
