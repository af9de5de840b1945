"""What the runtime needs to know of a module, an optimiser or the like, whichever its library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from trimtab.values import tree


class ModelInfo(NamedTuple):
    #: A module, rather than an optimiser, a scheduler or a scaler.
    is_module: bool
    #: The attributes to look into.
    parts: Sequence[Any]
    #: Its tensors that belong on the host wherever the rest goes.
    host_bound: Sequence[Any] = ()
    #: As words for a message: what keeps it from going to a GPU; what a copy of it would lack;
    #: and what moves its tensors already, so that nothing else may.
    obstacle: str | None = None
    uncopyable: str | None = None
    managed: str | None = None


class ModelKind(Protocol):
    def info(self, node: Any) -> ModelInfo: ...

    def signature(self, node: Any, tensors: list[Any]) -> str:
        """What the cost of running a module that holds these tensors depends on."""

    def uses_batch_statistics(self, node: Any) -> bool: ...

    def batch_norm_in(self, node: Any) -> str | None:
        """The class of a layer in it that does."""

    def tables(self, node: Any) -> list[Any]:
        """Of an optimiser, a scheduler or a scaler: the dictionaries that a step changes."""

    def weights(self, node: Any) -> dict[str, Any]:
        """A module's, by name."""

    def is_optimizer(self, node: Any) -> bool: ...

    def has_host_weights(self, node: Any) -> bool: ...


def register(name: str, load: Callable[[], ModelKind]) -> None:
    tree.register(name, tree.STATEFUL, load)


def of(node: Any) -> ModelKind:
    cls: Any = type(node)
    kind: ModelKind = tree.adapter(cls)
    return kind


def is_module(node: Any) -> bool:
    return tree.kind_of(node) is tree.STATEFUL and of(node).info(node).is_module
