"""Keeps an updated object from holding on to what its run only read, as in `state["u"] = new`.

On a card, readers share one copy of a result or of a handle. A later update must not reach it.
"""

from typing import Any

from trimtab.backends import registry
from trimtab.values import arrays, overlap, tree
from trimtab.values.tracked import Tracked


class Borrower:
    """Make it before the body runs."""

    def __init__(self, updated: Tracked, shared: list[Tracked]) -> None:
        self._updated, self._shared = updated, shared
        self._before = self._state()

    def copy_borrowed(self) -> None:
        self._updated.refresh()
        if self._state() == self._before:
            return
        whole, indices = self._updated.whole, [each.found.index() for each in self._shared]
        copies: dict[int, Any] = {}
        for tensor in whole.tensors:
            if self._is_shared(tensor):
                copies[id(tensor)] = arrays.of(tensor).copy(tensor)
            elif any(overlap.is_in(index, tensor) for index in indices):
                registry.gpu().give_own_memory(tensor)
        for node in whole.seen.values() if copies else ():
            kind = tree.kind_of(node)
            if kind in tree.CONTAINERS and kind is not tree.TUPLE and not self._is_shared(node):
                values = [self._own(value, copies) for value in tree.children(node, kind)]
                tree.refill(node, kind, list(tree.keys(node, kind)), values)

    def _own(self, value: Any, copies: dict[int, Any]) -> Any:
        if self._is_shared(value) or tree.kind_of(value) is tree.TUPLE:
            return tree.substitute(value, lambda leaf, _: copies.get(id(leaf), leaf))
        return value

    def _is_shared(self, node: Any) -> bool:
        return any(id(node) in each.whole.seen for each in self._shared)

    def _state(self) -> object:
        found = self._updated.found
        return found, found.whole.marks and found.whole.marks.memory()
