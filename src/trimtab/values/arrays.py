"""What the runtime needs to know of an array, whichever library it is from."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from trimtab.values import tree


class ArrayInfo(NamedTuple):
    #: Zero if its elements do not lie in one strided block, as with a sparse tensor.
    nbytes: int
    #: Its element type, as the history names it; empty if it is not strided.
    dtype: str
    #: The core's number for where it lives.
    device: int = 0
    #: What keeps it from going to a GPU, as words for a message.
    obstacle: str | None = None
    #: What a copy of it would lack, likewise.
    uncopyable: str | None = None


class Marks(Protocol):
    """Reads, quickly, what can change about some arrays. Compare two readings."""

    def writes(self) -> object:
        """Of their elements and gradients."""

    def memory(self) -> object:
        """Of where their elements are, and of writes that might be another task's."""

    def gradients(self) -> list[Any]: ...
    def gradient_bytes(self) -> int: ...


class ArrayKind(Protocol):
    def info(self, array: Any) -> ArrayInfo: ...

    def signature(self, array: Any) -> object:
        """Equal for arrays that would be described alike; None unless it is a bare host tensor."""

    def addresses(self, array: Any) -> tuple[int, int, tuple[int, ...]] | None:
        """Its first element's address, an element's size, and its strides in bytes."""

    def weak_memory(self, array: Any) -> Callable[[], object | None]:
        """A weak reference to the memory that it has now, which gives None once that is let go."""

    def wants_gradient(self, array: Any) -> bool: ...

    def is_computed(self, array: Any) -> bool:
        """Whether it has a history, through which gradients would flow on."""

    def on_host(self, array: Any) -> Any:
        """A NumPy array in the same memory, or None if there can be none."""

    def to_numpy(self, array: Any) -> Any:
        """Its values, wherever it is. Floats that NumPy lacks are widened."""

    def gradient(self, array: Any) -> Any:
        """The gradient that it has accumulated, or None."""

    def sources(self, array: Any) -> list[Any]:
        """The other arrays that a backward pass through it would give gradients to."""

    def rows(self, array: Any, axis: int, rows: slice) -> Any: ...

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any: ...

    def promote(self, array: Any, dtype: Any) -> Any:
        """`array`, or a copy of it that can hold values of `dtype` too."""

    def widen(self, array: Any) -> Any:
        """`array`, or a copy in float32 if it has floats of fewer bits."""

    def cast(self, array: Any, dtype: Any) -> Any: ...

    def copy(self, array: Any) -> Any: ...

    def read_only(self, array: Any) -> Any:
        """What to give a body that may only read it, so that a write fails or can be seen."""

    def marks(self, arrays: list[Any], *, stand_ins: bool = False) -> Marks:
        """`stand_ins`: they came from `read_only`."""


#: By the name of a class of tuple: its field that stays on the host wherever the rest goes.
HOST_BOUND_FIELDS: dict[str, str] = {}


def register(name: str, kind: str, load: Callable[[], ArrayKind]) -> None:
    tree.register(name, kind, load)


def of(array: Any) -> ArrayKind:
    cls: Any = type(array)
    kind: ArrayKind = tree.adapter(cls)
    return kind


def wants_gradient(node: Any) -> bool:
    return tree.kind_of(node) is tree.TENSOR and of(node).wants_gradient(node)


def is_computed(node: Any) -> bool:
    return tree.kind_of(node) is tree.TENSOR and of(node).is_computed(node)


def is_array(kind: str) -> bool:
    return kind is tree.TENSOR or kind is tree.ARRAY
