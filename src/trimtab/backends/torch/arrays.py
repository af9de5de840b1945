"""PyTorch's tensors."""

import ctypes
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trimtab.backends.torch import addresses
from trimtab.values.arrays import ArrayInfo

_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_WINDOW_BYTES = 64
_PLAIN = ("Tensor", "Parameter")
_VERSION, _GRAD = attrgetter("_version"), attrgetter("grad")
_REQUIRES_GRAD = attrgetter("requires_grad")


class Tensors:
    def info(self, tensor: Any) -> ArrayInfo:
        obstacle = uncopyable = None
        is_strided, is_cpu = is_dense(tensor), tensor.is_cpu
        if type(tensor).__name__ not in _PLAIN:
            obstacle = f"a tensor of class {type(tensor).__name__}"
        elif not is_strided or tensor.is_quantized:
            obstacle = "a sparse, nested or quantised tensor"
        elif not (is_cpu or tensor.is_cuda):
            obstacle = f"a tensor on {tensor.device}"
        elif tensor.requires_grad and (
            tensor._backward_hooks or tensor._post_accumulate_grad_hooks
        ):
            uncopyable = "a tensor with gradient hooks"
        if not is_strided:
            return ArrayInfo(0, "", 0, obstacle)
        device = 0 if is_cpu or not tensor.is_cuda else tensor.device.index + 1
        return ArrayInfo(tensor.nbytes, str(tensor.dtype), device, obstacle, uncopyable)

    def signature(self, tensor: Any) -> object:
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
            return None
        is_bare = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        return (tensor.shape, tensor.dtype) if is_bare else None

    def wants_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def is_computed(self, tensor: Any) -> bool:
        return tensor.grad_fn is not None

    def on_host(self, tensor: Any) -> Any:
        try:
            return tensor.detach().numpy()
        except (TypeError, RuntimeError):  # It is on a GPU, or is of a sort that NumPy lacks.
            return None

    def to_numpy(self, tensor: Any) -> Any:
        return widen(tensor.detach().to_dense()).numpy(force=True)

    def addresses(self, tensor: Any) -> tuple[int, int, tuple[int, ...]] | None:
        if not is_dense(tensor):
            return None
        itemsize = tensor.element_size()
        return addresses.of(tensor), itemsize, tuple([s * itemsize for s in tensor.stride()])

    def weak_memory(self, tensor: Any) -> Callable[[], object | None]:
        # Python's own weak reference would follow the storage's wrapper, which may die sooner.
        storage = StorageWeakRef(tensor.untyped_storage())
        return lambda: None if storage.expired() else storage

    def gradient(self, tensor: Any) -> Any:
        return gradient(tensor)

    def sources(self, tensor: Any) -> list[Any]:
        if tensor.grad_fn is None:
            return []
        nodes, seen = [tensor.grad_fn], {None, tensor.grad_fn}
        for node in nodes:  # It grows on the way.
            earlier = {before for before, _ in node.next_functions} - seen
            seen |= earlier
            nodes += earlier
        return [node.variable for node in nodes if hasattr(node, "variable")]

    def rows(self, tensor: Any, axis: int, rows: slice) -> Any:
        return tensor[(slice(None),) * axis + (rows,)]

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        return like.new_empty(shape)

    def promote(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(torch.promote_types(tensor.dtype, dtype))

    def widen(self, tensor: Any) -> Any:
        return widen(tensor)

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(dtype)

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def read_only(self, tensor: Any) -> Any:
        if tensor.grad_fn is None and not shares_version(tensor):
            return tensor
        # Cut off from the caller's graph, and from the version counter.
        return tensor.data.requires_grad_(tensor.requires_grad)

    def marks(self, tensors: list[Any], *, stand_ins: bool = False) -> "TensorMarks":
        return TensorMarks(tensors, stand_ins)


class TensorMarks:
    def __init__(self, tensors: list[Any], stand_ins: bool) -> None:
        self._dense = list(filter(is_dense, tensors))
        self._leaves = [t for t in self._dense if t.is_leaf]
        self._counted: list[Any] = []
        #: Parts of a storage that are no views, as in a flat buffer. Their counters may be shared.
        self._parts: list[Any] = []
        #: Their last real addresses, and the lasting ones, which take longer to find.
        self._addresses: tuple[list[int], list[int]] = [], []
        for tensor in self._dense:
            if not tensor.is_inference():
                if stand_ins or not shares_version(tensor):
                    self._counted.append(tensor)
                elif tensor._base is None:
                    self._parts.append(tensor)

    def writes(self) -> object:
        found = list(map(_VERSION, self._counted))
        for grad in map(_GRAD, self._leaves):
            if grad is not None:
                found += id(grad), grad.is_inference() or grad._version
        return found

    def memory(self) -> object:
        dense, (last, lasting) = self._dense, self._addresses
        if (real := list(map(addresses.real, dense))) != last:
            lasting = list(map(addresses.of, dense))
            self._addresses = real, lasting
        return [*lasting, *map(_REQUIRES_GRAD, dense), *map(_VERSION, self._parts)]

    def gradients(self) -> list[Any]:
        return [grad for grad in map(_GRAD, self._leaves) if grad is not None]

    def gradient_bytes(self) -> int:
        return sum([grad.nbytes for grad in self.gradients() if not grad.is_sparse])


def is_dense(tensor: Any) -> bool:
    is_lazy = issubclass(type(tensor), _LAZY)
    return tensor.layout is torch.strided and not (tensor.is_nested or is_lazy)


def widen(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def gradient(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf else None


def alive(reference: Callable[[], Any]) -> Any:
    """The target of a weak reference to a tensor or a storage, or None.

    Older versions of PyTorch must be told that Python holds it again.
    """
    target = reference()
    if target is not None and hasattr(target, "_fix_weakref"):
        target._fix_weakref()
    return target


def windows(tensor: Any) -> list[Any]:
    """Live views of a few of a host tensor's bytes, which are valid while it keeps its memory.

    No version counter sees a write through `.data` or NumPy, a fused optimiser, or BatchNorm's
    statistics. But those change nearly every element, so a sample shows them at almost no cost.
    """
    if not (is_dense(tensor) and tensor.is_cpu and tensor.numel() and tensor.data_ptr()):
        return []
    nbytes = tensor.nbytes if tensor.is_contiguous() else tensor.element_size()
    width = min(nbytes, _WINDOW_BYTES)
    starts = {0, (nbytes - width) // 2, nbytes - width}
    return [(ctypes.c_char * width).from_address(tensor.data_ptr() + s) for s in sorted(starts)]


def shares_version(tensor: Any) -> bool:
    """Whether writes to other parts of its base, by other tasks, count as writes to it.

    That stays so when its memory has moved.
    """
    if type(tensor).__name__ not in _PLAIN or not is_dense(tensor):
        return False
    whole = tensor if (base := tensor._base) is None else base
    return bool(tensor.nbytes < whole.untyped_storage().nbytes())
