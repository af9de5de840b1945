"""Makes room for a copy of an array on any device, and fills it from any other."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trimtab.backends.torch import cuda, host_copies, staging
from trimtab.backends.torch.host_copies import Array

HOST = torch.device("cpu")


@functools.cache
def device_of(number: int) -> torch.device:
    """PyTorch's name for one of the core's devices."""
    return torch.device("cuda", number - 1) if number else HOST


def empty_tensor(like: Array, device: torch.device) -> torch.Tensor:
    """A dense tensor with the shape, dtype and memory order of `like`."""
    if isinstance(like, torch.Tensor):
        dtype, strides = like.dtype, like.stride()
    else:
        dtype, strides = (
            torch.from_numpy(np.empty(0, like.dtype.newbyteorder("="))).dtype,
            like.strides,
        )
    dense = _dense_strides(like.shape, strides)
    return torch.empty_strided(tuple(like.shape), dense, dtype=dtype, device=device)


def empty_numpy(like: Array) -> np.ndarray[Any, Any]:
    if isinstance(like, np.ndarray):
        return np.empty_like(like, subok=False)
    item = torch.empty(0, dtype=like.dtype, device=HOST).numpy()
    strides = [stride * item.itemsize for stride in _dense_strides(like.shape, like.stride())]
    return np.ndarray(tuple(like.shape), item.dtype, strides=strides)


def copy_all(pairs: Sequence[tuple[Array, Array]], *, await_uploads: bool = True) -> None:
    """Copy each (target, source), and wait. All kernels that use either must have ended.

    Without `await_uploads`, a thread on a card's stream for uploads only queues what goes there.
    """
    within: set[int] = set()
    uploads: dict[int, list[tuple[torch.Tensor, Array]]] = defaultdict(list)
    downloads: dict[int, list[tuple[torch.Tensor, Array]]] = defaultdict(list)
    # Inference mode allows writing to every kind of tensor, and records nothing.
    with torch.inference_mode():
        for target, source in pairs:
            to_card, from_card = _on_card(target), _on_card(source)
            if from_card is None or to_card is not None:  # A download tells when it writes.
                staging.note_writing()
            if to_card is None and from_card is None:
                host_copies.copy_alone(target, source)
            elif to_card is not None and from_card is not None and _are_peers(to_card, from_card):
                _copy_between_cards(to_card, from_card)
            elif to_card is None or from_card is None or to_card.device != from_card.device:
                if to_card is not None and from_card is not None:
                    target = source = empty_tensor(from_card, HOST)
                if from_card is not None:
                    downloads[from_card.device.index].append((from_card, target))
                if to_card is not None:
                    uploads[to_card.device.index].append((to_card, source))
            else:
                to_card.copy_(from_card)
                within.add(to_card.device.index)
        for index in within if await_uploads else ():
            cuda.finish(index)
        for index, batch in downloads.items():
            cuda.card(index).streams().copy_out.download(batch)
        for index, batch in uploads.items():
            channel = cuda.card(index).streams().copy_in
            is_elsewhere = torch.cuda.current_stream(index) != channel.stream
            if is_elsewhere:
                # A new target may lie where kernels of this thread's stream have yet to use a freed
                # tensor. The allocator allows that, since it expects the same stream to fill it.
                cuda.finish(index)
            channel.upload(batch, wait=await_uploads or is_elsewhere)


def _are_peers(target: torch.Tensor, source: torch.Tensor) -> bool:
    """With gaps, a copy would go through temporaries as large as the tensors."""
    ends = source.device.index, target.device.index
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    is_flat = all(
        each.permute(order).is_contiguous() and not (each.is_conj() or each.is_neg())
        for each in (target, source)
    )
    return ends[0] != ends[1] and is_flat and torch.cuda.can_device_access_peer(*ends)


def _copy_between_cards(target: torch.Tensor, source: torch.Tensor) -> None:
    """PyTorch orders it with the current streams of both, which must not be those for kernels."""
    sender, receiver = (cuda.card(each.device.index).streams() for each in (source, target))
    cuda.finish(target.device.index)  # See the uploads in `copy_all`.
    with (
        torch.cuda.device(source.device),
        torch.cuda.stream(sender.copy_out.stream),
        torch.cuda.stream(receiver.copy_in.stream),
    ):
        target.copy_(source)
        cuda.finish(source.device.index)
        cuda.finish(target.device.index)  # If the strides differ at all, a kernel there ends it.


def _on_card(array: Array) -> torch.Tensor | None:
    return array if isinstance(array, torch.Tensor) and array.is_cuda else None


def _dense_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Strides with no gaps, and the same order of axes. A broadcast array gets C order."""
    axes = list(range(len(shape)))
    if all(strides):
        axes.sort(key=lambda axis: -abs(strides[axis]))
    dense, step = [0] * len(shape), 1
    for axis in reversed(axes):
        dense[axis] = step
        step *= max(1, shape[axis])
    return dense


def finish_kernels(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for this thread's streams on the cards that hold `tensors`."""
    for index in {tensor.device.index for tensor in tensors if tensor.is_cuda}:
        cuda.finish(index)
