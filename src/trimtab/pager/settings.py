"""What the pager changes in PyTorch's allocator."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from trimtab.units import format_size

_C: Any = torch._C


@functools.cache
def expand_segments() -> None:
    """Without expandable segments, freed pages need not add up to one block big enough."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" not in given and torch.cuda.get_allocator_backend() == "native":
        # The call resets the options that it is not given.
        _C._accelerator_setAllocatorSettings(f"{given},expandable_segments:True".strip(","))


def keep_algorithms(is_choosing: Callable[[], bool]) -> None:
    """Have a convolution whose workspace does not fit fail, so that the pager can make room.

    PyTorch catches the allocator's own error there, and goes on to another algorithm.
    """

    def observe(device: int, wanted: int, allowed: int, free: int) -> None:
        if is_choosing() and not torch.backends.cudnn.benchmark:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {wanted} bytes for a convolution on"
                f" GPU {device}, which has {format_size(free)} free."
            )

    def attach() -> None:
        _C._cuda_attach_out_of_memory_observer(observe)

    cuda: Any = torch.cuda
    if torch.backends.cudnn.is_available():
        # A job's pager starts while CUDA does, under the lock that `_lazy_call` takes.
        attach() if hasattr(cuda._tls, "is_initializing") else cuda._lazy_call(attach)


def empty_cache() -> None:
    with suppress(torch.AcceleratorError):  # It covers every card, and one may be broken.
        torch.cuda.empty_cache()


def cap(device: int) -> int:
    with torch.cuda.device(device):
        fraction = min(1.0, torch.cuda.get_per_process_memory_fraction(device))
        return int(torch.cuda.mem_get_info(device)[1] * fraction)


def excess(device: int) -> int:
    """What the allocator holds beyond its cap, which it checks only as it grows."""
    return max(0, torch.cuda.memory_reserved(device) - cap(device))


def is_nearly_full(device: int) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free < min(1 << 30, total // 16)
