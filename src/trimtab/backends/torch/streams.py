"""Passes CUDA tensors between the caller's streams and the runtime's."""

from collections.abc import Iterable

import torch

from trimtab.backends import base
from trimtab.backends.torch import cuda


class Handoff:
    """Made in the caller's thread, at the moment that it gives tensors to the runtime."""

    def __init__(self, indices: Iterable[int]) -> None:
        self._streams = {index: torch.cuda.current_stream(index) for index in indices}
        self._events = [cuda.mark(stream) for stream in self._streams.values()]

    def wait(self) -> None:
        """Sleep until the kernels that the caller had started are done with its tensors."""
        for event in self._events:
            event.synchronize()

    def streams(self) -> list[torch.cuda.Stream]:
        return list(self._streams.values())

    def give(self, tensor: torch.Tensor) -> None:
        """Keep a tensor's memory from being reused while the caller's stream may need it."""
        if tensor.is_cuda and tensor.layout is torch.strided:
            stream = self._streams.get(tensor.device.index)
            stream = stream or torch.cuda.default_stream(tensor.device)
            cuda.card(tensor.device.index).record(tensor, stream)


def settle(tensors: list[torch.Tensor], handoff: base.Handoff | None) -> None:
    """Finish the kernels that this thread started for `tensors`, and give them to the caller."""
    for index in {tensor.device.index for tensor in tensors if tensor.is_cuda}:
        cuda.finish(index)
    if handoff is not None:
        for tensor in tensors:
            handoff.give(tensor)
