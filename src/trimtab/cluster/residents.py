"""Plain arguments that stay on a worker, for as long as they equal what the program has."""

from typing import Any

from trimtab.calls.handles import REGISTRY, Handle
from trimtab.values import reachable, tree
from trimtab.values.contents import Contents, is_dense


class Resident:
    def __init__(self, value: Any, user: int) -> None:
        self._value, survey = value, Contents(value)
        self.argument = REGISTRY.handle(value, None) if survey.leaves else value
        self._user = user
        #: Held, so that no other tensor gets the id of one that a body replaces.
        self._tensors = survey.tensors
        self._before = _condition(value, {})

    def serves(self, user: int) -> bool:
        """The calls of one `map` share a copy, as they do in one process. Others need it unchanged.

        A body may have called `train` or `half`, or kept a hidden state in an attribute. The
        runtime's guards see none of that.
        """
        if user != self._user and self._has_changed():
            return False
        self._user = user
        return True

    def _has_changed(self) -> bool:
        replicas = self.argument._store.replicas if isinstance(self.argument, Handle) else {}
        try:
            copies = [(r.twin(self._value), r.originals()) for r in list(replicas.values())]
            return any(_condition(*copy) != self._before for copy in [(self._value, {}), *copies])
        except RuntimeError:  # A running body has added an attribute during the walk.
            return True


def _condition(value: Any, originals: dict[int, tuple[Any, Any]]) -> list[Any]:
    """All but the elements of its arrays, in terms that are the same for a copy on a card."""

    def describe(item: Any) -> Any:
        kind = tree.kind_of(item)
        if kind is not tree.TENSOR:
            return item if kind is tree.SCALAR else type(item)
        original = originals.get(id(item), (item, item))[1]
        return id(original), item.dtype, item.requires_grad, is_dense(item) and item.shape

    survey = Contents(value)
    nodes = (*survey.seen.values(), *reachable.reach(survey.strangers))
    return [[describe(item) for item in inner] for inner in map(reachable.contents, nodes) if inner]
