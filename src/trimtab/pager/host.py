"""Pinned host memory for pages, within what the machine allows.

PyTorch's own pinned allocator rounds up to a power of two, and never gives memory back.
"""

import bisect
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trimtab.devices import system
from trimtab.units import format_size

#: It returns how many more bytes may be taken, and the name of that limit.
HostRoom = Callable[[], tuple[int, str]]

_ALIGNMENT = 512
#: Pinning is slow, so it is done in chunks: a share of what there is already, within this.
_LARGEST_CHUNK, _GROWTH = 1 << 30, 32
#: Pinned memory cannot be swapped out or reclaimed, so this share is left to everything else.
_LEFT_FREE = 1 / 16
_PORTABLE_AND_MAPPED = 3
_FULL = "CUDA out of memory, and no more can be paged: "


def is_host_full(error: BaseException) -> bool:
    """To the program it is an ordinary out-of-memory error, so only its text tells."""
    return str(error).startswith(_FULL)


def tightest(limits: list[HostRoom]) -> tuple[int, str]:
    """Of those limits, the machine's and the cgroups'."""
    left = system.memory_headroom() - int(system.memory_limit() * _LEFT_FREE)
    own = (left, "the memory that this machine or cgroup has free")
    return min([own, *(ask() for ask in limits)])


class _Chunk:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        # A forked data loader would otherwise be given a copy of each pinned page.
        mapping.madvise(mmap.MADV_DONTFORK)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()


class Buffer(NamedTuple):
    size: int
    address: int
    chunk: _Chunk

    def bytes(self, count: int) -> torch.Tensor:
        start = self.address - self.chunk.address
        return self.chunk.bytes[start : start + count]


class Arena:
    """Best fit, with neighbours merged. A copy cannot span two chunks, so no buffer does."""

    def __init__(self, device: int, limits: list[HostRoom]) -> None:
        self.pinned = self.peak = 0
        self._device, self._limits = device, limits
        #: A chunk must stay mapped for as long as it is pinned, even if a buffer is lost.
        self._chunks: set[_Chunk] = set()
        self._free: list[Buffer] = []
        self._starting_at: dict[tuple[_Chunk, int], Buffer] = {}
        self._ending_at: dict[tuple[_Chunk, int], Buffer] = {}

    def take(self, nbytes: int) -> Buffer | None:
        """None if it would have to grow."""
        size = _round_up(nbytes, _ALIGNMENT)
        place = bisect.bisect_left(self._free, (size,))
        if place == len(self._free):
            return None
        found = self._free[place]
        self._remove(found)
        if found.size > size:
            self._add(Buffer(found.size - size, found.address + size, found.chunk))
        return Buffer(size, found.address, found.chunk)

    def give(self, buffer: Buffer) -> None:
        size, address, chunk = buffer
        if before := self._ending_at.get((chunk, address)):
            self._remove(before)
            size, address = size + before.size, before.address
        if after := self._starting_at.get((chunk, address + size)):
            self._remove(after)
            size += after.size
        self._add(Buffer(size, address, chunk))

    def grow(self, nbytes: int) -> None:
        """Make room for `take(nbytes)`, or raise."""
        size = _round_up(nbytes, _ALIGNMENT)
        room = self.check_room(size)
        ample = min(self.pinned // _GROWTH, _LARGEST_CHUNK, room)
        chunk = _Chunk(_round_up(max(1, ample // size) * size, mmap.PAGESIZE))
        with torch.cuda.device(self._device):
            status = _runtime().cudaHostRegister(chunk.address, chunk.nbytes, _PORTABLE_AND_MAPPED)
        if int(status):
            system.clear_cuda_error(torch.version.cuda or "")
            why = _runtime().cudaGetErrorString(status)
            raise torch.OutOfMemoryError(
                f"{_FULL}the driver would not pin {format_size(chunk.nbytes)} more ({why})"
            )
        self._chunks.add(chunk)
        self.pinned += chunk.nbytes
        self.peak = max(self.peak, self.pinned)
        self.give(Buffer(chunk.nbytes, chunk.address, chunk))

    def check_room(self, nbytes: int) -> int:
        """How much more host memory may be taken. Raises if less than `nbytes`."""
        room, limit = tightest(self._limits)
        if room < nbytes:
            raise torch.OutOfMemoryError(
                f"{_FULL}{format_size(nbytes)} more of host memory would exceed {limit};"
                f" pages take {format_size(self.pinned)} of it"
            )
        return room

    def idle_chunks(self) -> list[Buffer]:
        return [buffer for buffer in self._free if buffer.size == buffer.chunk.nbytes]

    def release(self, chunks: list[Buffer]) -> None:
        """No copy or kernel may still be using them."""
        for buffer in chunks:
            self._remove(buffer)
            with torch.cuda.device(self._device):
                _runtime().cudaHostUnregister(buffer.address)
            self._chunks.remove(buffer.chunk)
            self.pinned -= buffer.size

    def _add(self, buffer: Buffer) -> None:
        size, address, chunk = buffer
        bisect.insort(self._free, buffer)
        self._starting_at[chunk, address] = self._ending_at[chunk, address + size] = buffer

    def _remove(self, buffer: Buffer) -> None:
        size, address, chunk = buffer
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._starting_at[chunk, address], self._ending_at[chunk, address + size]


def _runtime() -> Any:
    return torch.cuda.cudart()


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
