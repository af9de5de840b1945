"""The back end for NVIDIA's GPUs. `base.Backend` says what each method is for."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from trimtab.backends.base import Order
from trimtab.backends.torch import copies, cuda, draws, paging, results, staging, streams
from trimtab.backends.torch.buffers import Buffers
from trimtab.backends.torch.checkpoint import Checkpoint
from trimtab.backends.torch.gradients import Gradients
from trimtab.backends.torch.kept import Kept
from trimtab.backends.torch.moving import Move
from trimtab.backends.torch.neutral import Neutral
from trimtab.backends.torch.pinning import Pins
from trimtab.backends.torch.replica import Replica
from trimtab.backends.torch.resident import Resident


class TorchBackend:
    buffered_bytes = staging.RING_BYTES
    count = staticmethod(cuda.count)
    card = staticmethod(cuda.card)
    release_cache = staticmethod(cuda.release_cache)
    settle = staticmethod(streams.settle)
    fetch = staticmethod(results.fetch)
    copy_all = staticmethod(copies.copy_all)
    overwriting = staticmethod(staging.overwriting)
    copy_tensors = staticmethod(results.copy_tensors)
    compact = staticmethod(results.compact)
    give_own_memory = staticmethod(results.give_own_memory)
    find_generators = staticmethod(draws.cards)
    replicate = Replica
    keep = Kept
    move = Move
    pins = Pins
    resident = Resident
    checkpoint = Checkpoint
    gradients = Gradients
    neutral = Neutral
    pager = paging

    def finish(self, device: int | None = None) -> None:
        cuda.finish(None if device is None else device - 1)

    def handoff(self, devices: Iterable[int]) -> streams.Handoff:
        return streams.Handoff(device - 1 for device in devices)

    def devices_in(self, nodes: Iterable[Any]) -> set[int]:
        places = (
            node.device
            for node in nodes
            if isinstance(node, torch.Generator) or (isinstance(node, torch.Tensor) and node.ndim)
        )
        return {place.index + 1 if place.type == "cuda" else 0 for place in places}

    def buffers(
        self, device: int, order: Order, *, arrays: bool, weights: Any = None, piece: bool = False
    ) -> Buffers:
        return Buffers(copies.device_of(device), order, arrays=arrays, weights=weights, piece=piece)

    def lend(self, tensor: Any, device: int) -> tuple[Any, Callable[[], object]]:
        own = tensor.to(copies.device_of(device), non_blocking=True) if device else tensor.data
        return own, bool if own.is_inference() else lambda: own._version

    def download(self, result: Any, device: int) -> Any:
        is_bare = type(result) is torch.Tensor and not (result.requires_grad or result.__dict__)
        is_sure = (
            is_bare and result.get_device() == device - 1 and result.numel() and cuda.waits_sleep
        )
        return result.cpu() if is_sure else None

    def zeros_like(self, tensor: Any) -> Any:
        like = copies.empty_tensor(tensor, torch.device("meta"))
        # Unlike PyTorch's, NumPy's zeros take no time or memory until they are used.
        memory = torch.from_numpy(np.zeros(max(like.nbytes, like.itemsize), np.uint8))
        return memory.view(like.dtype).as_strided(like.shape, like.stride()).data

    def add(self, total: Any, part: Any) -> None:
        with torch.inference_mode():  # It allows writing to every kind of tensor.
            total.add_(part)

    def peak(
        self, body: Callable[[list[Any]], Any], values: list[Any], device: int, *, arrays: bool
    ) -> int | None:
        from trimtab.backends.torch import peak  # It loads PyTorch's compiler, which is slow.

        return peak.working_bytes(body, values, device=copies.device_of(device), arrays_move=arrays)
