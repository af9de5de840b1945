"""Pins the program's large arrays where they lie, so that copies of them need no buffers.

That lasts only while unfinished tasks have an array. Afterwards the program may free its memory by
resizing it, or count on a `non_blocking` copy of it being over when the call returns.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from trimtab.backends.torch import host_copies, staging
from trimtab.devices import system

#: From this size, the C library gives an array pages of its own. Two pins cannot share a page.
LEAST_BYTES = 32 << 20
#: Pinned memory cannot be swapped out, so pins take at most this share of the limit.
_MOST_SHARE = 0.25
#: Buffers are filled while others are on the bus, so pinning must save this many times its cost.
_MARGIN = 2
_PROBE_BYTES = 8 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: for every card.


class _Pin(NamedTuple):
    held: Any
    nbytes: int
    owner: "Pins"
    card: int


_lock = threading.RLock()
#: By address.
_pinned: dict[int, _Pin] = {}


class Pins:
    """Those of one call or one handle. Use it on a thread whose current card has a context."""

    def __init__(self) -> None:
        #: How often each array has crossed the bus or is about to, by address.
        self._crossings: dict[int, int] = {}

    def offer(self, array: Any, crossings: int = 1) -> None:
        """Pin it, if buffers have cost more than that would."""
        if array.nbytes < LEAST_BYTES or (address := _own_address(array)) is None:
            return
        with _lock:
            self._crossings[address] = count = self._crossings.get(address, 0) + crossings
            total = array.nbytes + sum(pin.nbytes for pin in _pinned.values())
            if address in _pinned or total > _MOST_SHARE * system.memory_limit():
                return
            if count >= _MARGIN * cost_in_copies() and _register(address, array.nbytes):
                # A tensor may be given other memory, so it is the storage that is kept alive.
                held = array.untyped_storage() if isinstance(array, torch.Tensor) else array
                _pinned[address] = _Pin(held, array.nbytes, self, torch.cuda.current_device())

    def release(self) -> None:
        if self._crossings:
            self._crossings = {}
            _release(lambda owner: owner is self)


def _own_address(array: Any) -> int | None:
    """If it is all of a block of ordinary memory: no view, no mapped file, and not pinned yet."""
    if isinstance(array, np.ndarray):
        is_own = array.flags.owndata and array.flags.writeable
        return array.ctypes.data if is_own else None
    if not (array.is_cpu and array.layout is torch.strided):
        return None
    storage = array.untyped_storage()
    is_own = storage.nbytes() == array.nbytes and storage.resizable() and not storage.is_shared()
    return storage.data_ptr() if is_own and not array.is_pinned() else None


@functools.cache
def cost_in_copies() -> float:
    """What pinning and unpinning take, over one copy. It varies tenfold between machines."""
    # Only the middle is pinned, since the ends may share their pages.
    source, target = np.ones((2, 2 * _PROBE_BYTES), np.uint8)[:, _PROBE_BYTES // 2 :][
        :, :_PROBE_BYTES
    ]
    start = time.perf_counter()
    host_copies.copy(target, source)
    copied = time.perf_counter()
    if not _register(source.ctypes.data, source.nbytes):
        return float("inf")
    _check(_runtime().cudaHostUnregister(source.ctypes.data))
    return (time.perf_counter() - copied) / (copied - start)


def _register(address: int, nbytes: int) -> bool:
    return _check(_runtime().cudaHostRegister(address, nbytes, _PORTABLE))


def _release(is_over: Callable[[Pins], bool]) -> None:
    with _lock:
        if addresses := [address for address, pin in _pinned.items() if is_over(pin.owner)]:
            with staging.direct_copies_stopped():
                for address in addresses:
                    # On that card, so that this thread makes no context on another.
                    with torch.cuda.device(_pinned[address].card):
                        if _check(_runtime().cudaHostUnregister(address)):
                            del _pinned[address]


def _check(status: Any) -> bool:
    if int(status):
        system.clear_cuda_error(torch.version.cuda or "")
    return not int(status)


def _runtime() -> Any:
    return torch.cuda.cudart()


if hasattr(os, "register_at_fork"):
    # A child, such as a loader's worker, may not inherit pinned pages.
    os.register_at_fork(before=lambda: _release(lambda _: True) if _pinned else None)
