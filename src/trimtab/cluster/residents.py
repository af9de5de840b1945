"""Plain arguments that stay on a worker, for as long as they equal what the program has."""

from typing import Any

from trimtab.calls.handles import REGISTRY
from trimtab.values import arrays, reachable, tree
from trimtab.values.contents import Contents


class Resident:
    def __init__(self, value: Any, user: int) -> None:
        self._value, contents = value, Contents(value)
        self.argument = REGISTRY.handle(value, None) if contents.leaves else value
        self._user = user
        #: Held, so that no other tensor gets the id of one that a body replaces.
        self._tensors = contents.tensors
        self._before = _condition(value)

    def serves(self, user: int) -> bool:
        """The calls of one `map` share a copy, as they do in one process. Others need it unchanged.

        A body may have called `train` or `half`, or kept a hidden state in an attribute.
        """
        if user != self._user and _condition(self._value) != self._before:
            return False
        self._user = user
        return True


def _condition(value: Any) -> list[Any]:
    """All but the elements of its arrays, and where those are."""

    def describe(item: Any) -> Any:
        kind = tree.kind_of(item)
        if kind is not tree.TENSOR:
            return item if kind is tree.SCALAR else type(item)
        return id(item), arrays.of(item).info(item)[:2], item.requires_grad

    contents = Contents(value)
    nodes = (*contents.seen.values(), *contents.hidden)
    return [[describe(item) for item in inner] for inner in map(reachable.parts, nodes) if inner]
