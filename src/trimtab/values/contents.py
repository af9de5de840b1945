"""One walk over a value, which finds out all that the runtime needs to know of it."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from trimtab.values import tree
from trimtab.values.tree import (
    ARRAY,
    CALLABLE,
    CONTAINERS,
    DICT,
    FUTURE,
    HANDLE,
    OPAQUE,
    SCALAR,
    STATEFUL,
    TENSOR,
)

if TYPE_CHECKING:
    from trimtab.calls.handles import Handle

#: Booleans, integers, floats and complex numbers that torch has too.
_TORCH_DTYPES = frozenset("?bBhHiIlLqQefdFD")
#: Shapes that go into a signature; a longer list of arrays is told apart by its size.
_SIGNATURE_LEAVES = 16

MODULE = "torch.nn.modules.module.Module"


class Contents:
    __slots__ = (
        "array_bytes",
        "arrays",
        "batch_norm",
        "dtypes",
        "futures",
        "gradients",
        "handles",
        "immovable",
        "loose",
        "native",
        "opaque",
        "optimizers",
        "seen",
        "shapes",
        "size",
        "strangers",
        "tensor_bytes",
        "tensors",
    )

    def __init__(self, value: Any) -> None:
        #: Every tensor, gradients and those of modules too.
        self.tensors: list[Any] = []
        #: The ids of the gradients among them.
        self.gradients: set[int] = set()
        #: The NumPy arrays that are not inside a module.
        self.arrays: list[Any] = []
        #: The tensors and arrays that are not inside a module, in order.
        self.loose: list[Any] = []
        #: Optimisers, schedulers and scalers; and the objects of unknown classes, at any depth.
        self.optimizers: list[Any] = []
        self.strangers: list[Any] = []
        self.handles: list[Handle[Any]] = []
        self.futures: list[Future[Any]] = []
        self.tensor_bytes = self.array_bytes = 0
        #: Bytes of tensors that live on a GPU, by its index.
        self.native: dict[int, int] = {}
        #: What its cost depends on: types and dtypes, shapes, and one number for its size.
        self.dtypes = self.shapes = ""
        self.size = 0
        #: Something in it that cannot go to a GPU; something whose state cannot be copied; and a
        #: layer whose output depends on the other rows of a batch. Each as words for a message.
        self.immovable: str | None = None
        self.opaque: str | None = None
        self.batch_norm: str | None = None
        #: Everything reached, by id. Holding the objects keeps the ids unique.
        self.seen: dict[int, Any] = {}
        self._visit(value, inside=False)

    @property
    def leaves(self) -> list[Any]:
        return self.tensors + self.arrays

    def movable_bytes(self, *, arrays: bool) -> int:
        return self.tensor_bytes + (self.array_bytes if arrays else 0)

    def _visit(self, node: Any, *, inside: bool) -> None:
        kind = tree.kind_of(node)
        if kind is SCALAR or kind is CALLABLE or id(node) in self.seen:
            return
        self.seen[id(node)] = node
        if kind is TENSOR:
            self._tensor(node, inside=inside)
        elif kind is ARRAY:
            if not inside:
                self._array(node)
        elif kind in CONTAINERS:
            values = tree.children(node, kind)
            if kind is DICT and not tree.only_scalars(node):
                values = [*node, *values]  # An optimiser's state is keyed by tensors.
            if not tree.only_scalars(values):
                for child in values:
                    self._visit(child, inside=inside)
            elif not inside:
                self.size += len(values)
                self._sign("", f"[{len(values)}]")
        elif kind is STATEFUL:
            self._stateful(node, inside=inside)
        elif kind is HANDLE:
            self.handles.append(node)
        elif kind is FUTURE:
            self.futures.append(node)
        elif kind is OPAQUE:
            self.strangers.append(node)
            if not inside:
                self.opaque = self.opaque or f"a {type(node).__name__}"

    def _tensor(self, tensor: Any, *, inside: bool) -> None:
        self.tensors.append(tensor)
        obstacle = _obstacle(tensor)
        if obstacle:
            self.immovable = self.immovable or obstacle
        if not is_dense(tensor):
            return
        nbytes = tensor.nbytes
        self.tensor_bytes += nbytes
        if tensor.is_cuda:
            index = tensor.device.index
            self.native[index] = self.native.get(index, 0) + nbytes
        if not inside:
            self._loose(tensor, nbytes, str(tensor.dtype))
        if tensor.is_leaf and tensor.grad is not None:
            self.gradients.add(id(tensor.grad))
            self._visit(tensor.grad, inside=True)

    def _array(self, array: Any) -> None:
        self.arrays.append(array)
        if can_be_tensor(array):
            self.array_bytes += array.nbytes
        self._loose(array, array.nbytes, array.dtype.str)

    def _loose(self, leaf: Any, nbytes: int, dtype: str) -> None:
        self.loose.append(leaf)
        self.size += nbytes
        self._sign(f"{dtype}/{leaf.ndim} ", str(tuple(leaf.shape)))

    def _stateful(self, node: Any, *, inside: bool) -> None:
        names = tree.base_names(node)
        if "torch.jit._script.ScriptModule" in names:
            self.immovable = self.immovable or "a TorchScript module"
            for tensor in (*node.parameters(), *node.buffers()):
                self._visit(tensor, inside=True)
            return
        if MODULE not in names:
            self.optimizers.append(node)
        if uses_batch_statistics(node):
            self.batch_norm = self.batch_norm or type(node).__name__
        start = len(self.tensors)
        for child in vars(node).values():
            if child.__class__ not in tree.SCALAR_TYPES:
                self._visit(child, inside=True)
        if inside:
            return
        self.dtypes += f"{type(node).__name__} "
        if MODULE in names and len(self.tensors) > start:
            # Weights only: gradients come and go without changing what a call costs.
            weights = list(node.parameters()) or self.tensors[start:]
            count = sum(weight.numel() for weight in weights if is_dense(weight))
            frozen = sum(not weight.requires_grad for weight in weights)
            self.dtypes += f"{weights[0].dtype}*{count}/{frozen}{' training' * node.training} "

    def _sign(self, dtypes: str, shapes: str) -> None:
        if len(self.loose) <= _SIGNATURE_LEAVES and len(self.shapes) < 20 * _SIGNATURE_LEAVES:
            self.dtypes += dtypes
            self.shapes += shapes


def can_be_tensor(array: Any) -> bool:
    """Whether a tensor can stand for a NumPy array. A masked array would lose its mask."""
    return array.dtype.char in _TORCH_DTYPES and type(array).__name__ in ("ndarray", "memmap")


def is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_lazy = isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return tensor.layout is torch.strided and not (tensor.is_nested or is_lazy)


def uses_batch_statistics(module: Any) -> bool:
    is_norm = "torch.nn.modules.batchnorm._BatchNorm" in tree.base_names(module)
    return is_norm and (module.training or module.running_mean is None)


def _obstacle(tensor: Any) -> str | None:
    """What keeps a copy of `tensor` from behaving like it."""
    if type(tensor).__name__ not in ("Tensor", "Parameter"):
        return f"a tensor of class {type(tensor).__name__}"
    if not is_dense(tensor) or tensor.is_quantized:
        return "a sparse, nested or quantised tensor"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"a tensor on {tensor.device}"
    if tensor.requires_grad and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
        return "a tensor with gradient hooks"
    return None


NOTHING = Contents(None)
