"""Copies between a card and ordinary host memory, through a ring of pinned buffers.

Only pinned memory can be copied while kernels run. While one buffer is on the bus, the host
fills or empties another. A tensor that is pinned already needs no buffer.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trimtab.backends.base import Overwrite
from trimtab.backends.torch import host_copies, joining
from trimtab.backends.torch.host_copies import Array
from trimtab.devices import errors

#: A power of two, since pinned allocations are rounded up to one.
_BUFFER_BYTES = 4 << 20
_BUFFERS = 4
RING_BYTES = _BUFFERS * _BUFFER_BYTES
_ALIGNMENT = 64
_TINY_BYTES = 64 << 10
#: A transfer goes in at least this many parts, unless they would be smaller than the least. The bus
#: is idle while the host copies the first part in, or the last part out.
_PARTS = 8
_LEAST_PART_BYTES = 256 << 10
_LEAST_TEMPORARY_BYTES = 16 << 10


class _Current(threading.local):
    overwrite: Overwrite | None = None


_current = _Current()
_direct_lock = threading.RLock()
#: After each channel's latest copy that uses no buffer.
_direct_ends: dict["Channel", torch.cuda.Event] = {}


@dataclass(slots=True)
class _Buffer:
    memory: torch.Tensor
    #: Recorded after the last copy that uses the memory.
    event: torch.cuda.Event
    used: int = 0
    #: Downloads that are to be copied out of it, as (target or targets, part of the memory).
    arrivals: list[tuple[Array | list[torch.Tensor], torch.Tensor]] = field(default_factory=list)

    def empty(self) -> None:
        """Once its event has passed. It makes no use of the card, which may since have broken."""
        arrivals, self.arrivals, self.used = self.arrivals, [], 0
        for target, pinned in arrivals:
            note_writing()
            if isinstance(target, list):
                joining.scatter(target, pinned)
            else:
                host_copies.copy(target, pinned)


class Channel:
    """One direction of one card's bus: a stream, and its buffers."""

    def __init__(self, stream: torch.cuda.Stream, note: Callable[[torch.Tensor], None]) -> None:
        """`note` is told of each pinned tensor of the program's that the stream uses."""
        self.stream, self._note = stream, note
        #: One transfer queues its copies while the one before it empties its last buffers.
        self._queueing, self._emptying = threading.Lock(), threading.Lock()
        self._idle: list[_Buffer] = []
        self._in_flight: deque[_Buffer] = deque()
        self._filling: _Buffer | None = None
        self._part_bytes = _BUFFER_BYTES

    def upload(self, pairs: Sequence[tuple[torch.Tensor, Array]], *, wait: bool) -> None:
        """Copy each (device target, host source).

        Without `wait` it returns once the sources that are not pinned have been read, so that the
        next upload can be prepared while this one ends. This must then be the current stream, and
        the one that the targets were allocated on.
        """
        if not wait and len(pairs) < joining.LEAST_TENSORS and all(_is_tiny(*p) for p in pairs):
            for on_device, on_host in pairs:
                on_device.copy_(torch.as_tensor(on_host), non_blocking=True)
            return

        def send(on_device: torch.Tensor, on_host: Array) -> None:
            pinned = self._take(on_device)[1]
            host_copies.copy(pinned, on_host)
            on_device.copy_(pinned, non_blocking=True)

        self._transfer(pairs, joining.upload, send, _send_as_it_is, wait=wait)

    def download(self, pairs: Sequence[tuple[torch.Tensor, Array]]) -> None:
        """Copy each (device source, host target). Returns when all have arrived."""

        def receive(on_device: torch.Tensor, on_host: Array | list[torch.Tensor]) -> None:
            buffer, pinned = self._take(on_device)
            # PyTorch would apply a lazy `conj` or `neg` on the host, before the copy had arrived.
            pinned.copy_(on_device.resolve_conj().resolve_neg(), non_blocking=True)
            buffer.arrivals.append((on_host, pinned))

        self._transfer(pairs, joining.download, receive, _receive_as_it_is, wait=True)

    def _transfer(
        self,
        pairs: Sequence[tuple[torch.Tensor, Array]],
        join: Callable[[joining.Pairs, Any], joining.Pairs],
        move: Callable[[torch.Tensor, Array], None],
        move_pinned: Callable[[torch.Tensor, Any], None],
        *,
        wait: bool,
    ) -> None:
        # On its own, `stream` would go back to device 0 in a way that creates a context there.
        device, stream = torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream)
        with ExitStack() as afterwards, self._queueing, device, stream:
            total = sum(on_device.nbytes for on_device, _ in pairs)
            at_once = _current.overwrite is not None and total <= RING_BYTES
            share = _BUFFER_BYTES if at_once else total // _PARTS
            self._part_bytes = min(_BUFFER_BYTES, max(_LEAST_PART_BYTES, share))
            end = None
            try:
                for on_device, on_host in join(pairs, move):
                    with _direct_lock:
                        if (pinned := _if_pinned(on_device, on_host)) is not None:
                            self._note(pinned)
                            move_pinned(on_device, pinned)
                            end = _direct_ends[self] = torch.cuda.Event(blocking=True)
                            end.record(self.stream)
                            continue
                    for parts in _chunks(on_device, on_host, self._part_bytes):
                        _move_in_halves(move, *parts)
            except BaseException:
                for buffer in filter(None, (*self._in_flight, self._filling)):
                    buffer.arrivals.clear()  # While its target is untouched, a run can be repeated.
                raise
            finally:
                # Also after an error: nothing may be in flight when the caller frees a tensor.
                self._seal()
                if wait:
                    buffers, self._in_flight = self._in_flight, deque()
                    if end is not None:
                        afterwards.callback(end.synchronize)
                    if buffers:
                        afterwards.enter_context(self._emptying)
                        afterwards.callback(self._empty, buffers, at_once=at_once)

    def _empty(self, buffers: deque[_Buffer], *, at_once: bool) -> None:
        """`at_once`: write nothing until all has arrived."""
        if at_once:
            buffers[-1].event.synchronize()
        for buffer in buffers:
            if not at_once:
                buffer.event.synchronize()
            buffer.empty()
            self._idle.append(buffer)

    def _take(self, like: torch.Tensor) -> tuple[_Buffer, torch.Tensor]:
        """Pinned space for a tensor like `like`. Small tensors share a buffer."""
        nbytes = like.numel() * like.element_size()
        if self._filling is not None and self._filling.used + nbytes > self._part_bytes:
            self._seal()
        if self._filling is None:
            self._filling = self._next_buffer()
        buffer, start = self._filling, self._filling.used
        buffer.used += math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT
        return buffer, buffer.memory[start : start + nbytes].view(like.dtype).view(like.shape)

    def _seal(self) -> None:
        buffer, self._filling = self._filling, None
        if buffer is not None:
            buffer.event.record(self.stream)
            self._in_flight.append(buffer)

    def _next_buffer(self) -> _Buffer:
        if len(self._in_flight) == _BUFFERS:
            buffer = self._in_flight.popleft()
            buffer.event.synchronize()
            buffer.empty()
            return buffer
        if self._idle:
            return self._idle.pop()
        with torch.inference_mode(False):
            memory = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        errors.never_free(memory)
        return _Buffer(memory, torch.cuda.Event(blocking=True))


@contextmanager
def overwriting() -> Iterator[Overwrite]:
    """For this thread's copies over the only copy of an update's input.

    Another run may break the card at any moment, and half an update cannot be run again. So a
    download that fits in the buffers is written only when all of it is there.
    """
    earlier, _current.overwrite = _current.overwrite, Overwrite()
    try:
        yield _current.overwrite
    finally:
        _current.overwrite = earlier


def note_writing() -> None:
    """Before any copy that may change the caller's arrays."""
    if _current.overwrite is not None:
        _current.overwrite.has_begun = True


@contextmanager
def direct_copies_stopped() -> Iterator[None]:
    """No channel has a copy of the program's pinned memory in flight, or starts one."""
    with _direct_lock:
        while _direct_ends:
            with suppress(RuntimeError):  # A broken card copies nothing.
                _direct_ends.popitem()[1].synchronize()
        yield


def _if_pinned(on_device: torch.Tensor, on_host: Array) -> torch.Tensor | None:
    """As a tensor, if the two are the same block of bytes. Small ones share buffers."""
    if on_device.nbytes <= _TINY_BYTES:
        return None
    if isinstance(on_host, np.ndarray):
        flags = on_host.flags
        # The flags pass over axes of one element, whose strides may be anything.
        is_regular = all(step >= 0 and not step % on_host.itemsize for step in on_host.strides)
        if not (is_regular and flags.writeable and flags.aligned and on_host.dtype.isnative):
            return None
        on_host = torch.from_numpy(on_host)
    order = sorted(range(on_device.dim()), key=on_device.stride, reverse=True)
    is_direct = (
        on_device.dtype == on_host.dtype
        and on_host.is_pinned()
        and all(
            each.permute(order).is_contiguous() and not (each.is_conj() or each.is_neg())
            for each in (on_device, on_host)
        )
    )
    return on_host if is_direct else None


def _send_as_it_is(on_device: torch.Tensor, pinned: torch.Tensor) -> None:
    on_device.copy_(pinned, non_blocking=True)


def _receive_as_it_is(on_device: torch.Tensor, pinned: torch.Tensor) -> None:
    note_writing()
    pinned.copy_(on_device, non_blocking=True)


def _move_in_halves(
    move: Callable[[torch.Tensor, Array], None], on_device: torch.Tensor, on_host: Array
) -> None:
    """A tensor with gaps goes through a temporary on its card, which may be nearly full."""
    try:
        return move(on_device, on_host)
    except torch.OutOfMemoryError:
        if on_device.is_contiguous() or on_device.nbytes <= _LEAST_TEMPORARY_BYTES:
            raise
    for parts in _chunks(on_device, on_host, on_device.nbytes // 2):
        _move_in_halves(move, *parts)


def _is_tiny(on_device: torch.Tensor, on_host: Array) -> bool:
    """The driver stages such a copy by itself, and returns at once."""
    is_plain = (
        isinstance(on_host, torch.Tensor) and on_host.is_contiguous() and not on_host.is_pinned()
    )
    return is_plain and on_device.nbytes <= _TINY_BYTES


def _chunks(
    on_device: torch.Tensor, on_host: Array, most: int
) -> Iterator[tuple[torch.Tensor, Array]]:
    """Matching parts of at most `most` bytes, in the order that they have in the card's memory."""
    if not on_device.numel():
        return
    if not on_device.is_contiguous():
        order = sorted(range(on_device.dim()), key=on_device.stride, reverse=True)
        on_device = on_device.permute(order)
        if isinstance(on_host, torch.Tensor):
            on_host = on_host.permute(order)
        else:
            on_host = on_host.transpose(order)
    nbytes = on_device.numel() * on_device.element_size()
    if nbytes <= most:
        yield on_device, on_host
        return
    rows = len(on_device)
    step = most // (nbytes // rows)
    for start in range(0, rows, max(1, step)):
        if step:
            yield on_device[start : start + step], on_host[start : start + step]
        else:
            yield from _chunks(on_device[start], on_host[start], most)
