"""The Python state of some objects together with their arrays on the host, to put back later."""

from collections.abc import Iterable
from typing import Any, Self

from trimtab.values import arrays, tree
from trimtab.values.snapshot import State

#: Objects of unknown classes may lead to a whole data set. Their bigger arrays are not saved.
MOST_ARRAY_BYTES = 1 << 20


class Saved:
    def __init__(self, state: State, on_host: Iterable[Any]) -> None:
        self._arrays = [(array, array.copy()) for array in on_host if array.flags.writeable]
        self._snapshot = state.snapshot()
        self._is_empty = not (state or self._arrays)

    @classmethod
    def of(cls, nodes: Iterable[Any], *, tensors: bool = True) -> Self:
        """For what such objects lead to. With `tensors`, those on the host count as arrays."""
        nodes = list(nodes)
        kinds = (tree.ARRAY, tree.TENSOR) if tensors else (tree.ARRAY,)
        found = (arrays.of(node).on_host(node) for node in nodes if tree.kind_of(node) in kinds)
        small = [array for array in found if array is not None and array.nbytes <= MOST_ARRAY_BYTES]
        return cls(State(nodes), small)

    def __bool__(self) -> bool:
        return not self._is_empty

    def have_arrays_changed(self) -> bool:
        return any(array.tobytes() != old.tobytes() for array, old in self._arrays)

    def restore(self, *, but_for_settings: bool = False) -> bool:
        """True if anything had changed."""
        changed = self._snapshot.restore(but_for_settings=but_for_settings)
        for array, old in self._arrays:
            if array.shape == old.shape and array.tobytes() != old.tobytes():
                changed = True
                array[...] = old
        return changed
