"""Addresses that stay the same while the pager moves the memory under a tensor.

They show whether two tensors overlap, and whether one has been given other memory.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from trimtab import pager

_ATTRIBUTE = "_trimtab_address"
_ALIGNMENT = 512
#: The pager wraps the usual methods, and takes whoever calls them to be writing.
real: Callable[[torch.Tensor], int] = torch._C.TensorBase.data_ptr
_real_of_storage: Callable[[Any], int] = torch._C.StorageBase.data_ptr  # type: ignore[attr-defined]


class _Unused:
    """Hands out addresses above all real ones, and aligned as those are."""

    def __init__(self) -> None:
        self._next, self._lock = 1 << 60, threading.Lock()

    def give(self, storage: torch.UntypedStorage) -> int:
        with self._lock:
            address: int = vars(storage).setdefault(_ATTRIBUTE, self._next)
            self._next += (storage.nbytes() // _ALIGNMENT + 1) * _ALIGNMENT
        return address


_unused = _Unused()


def of(tensor: torch.Tensor) -> int:
    """Its `data_ptr()`, until the pager starts. From then on a storage keeps the one it had."""
    if not (tensor.is_cuda and tensor.numel()):
        return real(tensor)
    storage = tensor.untyped_storage()
    if not pager.has_started():
        vars(storage)[_ATTRIBUTE] = _real_of_storage(storage)
    base: int = vars(storage).get(_ATTRIBUTE) or _unused.give(storage)
    return base + int(tensor.storage_offset()) * tensor.element_size()
