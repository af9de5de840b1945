"""The Python state of some objects together with their arrays on the host, to put back later."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from trimtab.values import tree
from trimtab.values.snapshot import State

#: Objects of unknown classes may lead to a whole data set. Their bigger arrays are not saved.
MOST_ARRAY_BYTES = 1 << 20


class Saved:
    def __init__(self, state: State, arrays: Iterable[Any]) -> None:
        self._arrays = [(array, array.copy()) for array in arrays if array.flags.writeable]
        self._snapshot = state.snapshot()
        self._is_empty = not (state or self._arrays)

    @classmethod
    def of(cls, nodes: Iterable[Any], *, tensors: bool = True) -> Self:
        """For what such objects lead to. With `tensors`, those on the host count as arrays."""
        nodes = list(nodes)
        arrays = map(_as_array, nodes) if tensors else nodes
        small = [a for a in arrays if isinstance(a, np.ndarray) and a.nbytes <= MOST_ARRAY_BYTES]
        return cls(State(nodes), small)

    def __bool__(self) -> bool:
        return not self._is_empty

    def restore(self, *, but_for_settings: bool = False) -> bool:
        """True if anything had changed."""
        changed = self._snapshot.restore(but_for_settings=but_for_settings)
        for array, old in self._arrays:
            if array.shape == old.shape and array.tobytes() != old.tobytes():
                changed = True
                array[...] = old
        return changed


def _as_array(node: Any) -> Any:
    try:
        return node.detach().numpy() if tree.kind_of(node) is tree.TENSOR else node
    except (TypeError, RuntimeError):  # It is on a GPU, or is of a sort that NumPy lacks.
        return None
