"""Tensors, to and from a checkpoint's data. Imported only when there is one."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from trimtab.backends.torch import cuda
from trimtab.checkpoints.arrays import Unsupported, axis_order
from trimtab.checkpoints.file import Bytes, Node


def check(tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a parameter of a lazy module that has not been called yet")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(f"a {type(tensor).__name__}, a tensor subclass")
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise Unsupported("a meta, nested or quantised tensor")
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        raise Unsupported(f"a tensor of layout {tensor.layout}")


def describe(tensor: torch.Tensor) -> Node:
    return {
        "type": "tensor",
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "order": axis_order(tensor.stride()),
        "gpu": not tensor.is_cpu,
        "requires_grad": tensor.requires_grad and is_leaf(tensor),
        **({"parameter": True} if type(tensor) is torch.nn.Parameter else {}),
    }


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # A `chunk` of a parameter that an optimiser has changed since.
        return False


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors of the same elements, such as tied weights, which are stored once."""
    how = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), how


def dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"this version of PyTorch has no dtype {name}")
    return found


def view(node: Node, data: Bytes) -> torch.Tensor:
    kind, order = dtype(node["dtype"]), node["order"]
    shape = [node["shape"][axis] for axis in order]
    if count := math.prod(shape):
        flat = torch.frombuffer(data, dtype=kind, count=count, offset=node["offset"])
    else:
        flat = torch.empty(0, dtype=kind, device="cpu")
    return flat.view(shape).permute([order.index(axis) for axis in range(len(node["shape"]))])


def wait(devices: list[torch.device]) -> None:
    """Sleep until the kernels in flight are done. A copy would spin through them."""
    for device in devices:
        if device.type == "cuda":
            cuda.finish(device.index)


def can_take(tensor: Any, node: Node) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and list(tensor.shape) == node["shape"]
        and tensor.dtype == dtype(node["dtype"])
        and all(step or size < 2 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    )


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def update(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy, unless it has those values already and writing may do harm.

    Its memory may be a read-only map of a file, or a graph may need it unchanged.
    """
    if not is_leaf(target) or (target.is_cpu and not target.untyped_storage().resizable()):
        pair = (bytes_of(each.detach().cpu().contiguous()) for each in (target, source))
        if torch.equal(*pair):
            return
    copy(target, source)


def rebind(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give it other memory, of any shape and dtype, and no gradient."""
    set_learning(tensor, False)
    tensor.grad = None
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data.detach()
    set_learning(tensor, data.requires_grad)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All the bytes of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def over(raw: Any, start: int, strides: list[int], like: torch.Tensor) -> torch.Tensor | None:
    """A tensor in the bytes `raw`, or None if its elements would not be aligned there."""
    size = like.element_size()
    if not isinstance(raw, torch.Tensor):
        raw, start = torch.from_numpy(raw[start:]), 0
    if start % size:
        return None
    tensor = torch.empty(0, dtype=like.dtype, device=raw.device)
    steps = [step // size for step in strides]
    last = sum((count - 1) * step for count, step in zip(like.shape, strides, strict=True))
    if start < 0 or start + last + size > len(raw):  # `set_` would grow the storage.
        raise ValueError("it holds a view that lies outside its memory")
    return tensor.set_(raw.untyped_storage(), start // size, like.shape, steps)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in the order of memory, aligned for any dtype. A copy only if it must be."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    flat = plain.permute(axis_order(plain.stride())).reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = torch.empty_like(flat, memory_format=torch.contiguous_format).copy_(flat)
    return flat.view(torch.uint8)


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False)


def set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    tensor.grad = None if grad is None else grad.to(tensor.device)


def set_learning(tensor: torch.Tensor, requires_grad: bool | None) -> None:
    if is_leaf(tensor) and requires_grad not in (None, tensor.requires_grad):
        tensor.requires_grad_(bool(requires_grad))


def sparse(indices: torch.Tensor, values: torch.Tensor, node: Node) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, node["shape"], is_coalesced=node["coalesced"], check_invariants=True
    )
