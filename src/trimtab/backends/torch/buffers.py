"""Copies of arrays' elements on one device.

Filling them touches no object of the caller's, so it can be done ahead of a run, and while others
read those objects. Only as a run starts do they become the memory of a replica, or of the objects
themselves.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from trimtab.backends import numpy
from trimtab.backends.base import Handoff, Order
from trimtab.backends.torch import addresses, copies, cuda, paging
from trimtab.backends.torch.arrays import gradient, is_dense, shares_version, windows
from trimtab.values.contents import Contents


class Transfer:
    """Makes copies of tensors. All are allocated first, so that a shortage shows at once."""

    def __init__(self, order: Order = "wait", handoff: Handoff | None = None) -> None:
        self.order = order
        #: The caller will use the copies on its streams.
        self._handoff = handoff
        self._pending: list[tuple[Any, Any]] = []

    def copy(self, source: Any, device: torch.device, *, inference: bool = False) -> torch.Tensor:
        """A tensor that will equal `source` after `flush`."""
        if inference != torch.is_inference_mode_enabled():
            with torch.inference_mode(inference):
                return self.copy(source, device, inference=inference)
        if isinstance(source, torch.Tensor) and (self.order == "inline" or not is_dense(source)):
            data = source.detach() if source.requires_grad else source
            queued = self.order == "inline" and source.is_cpu
            return data.to(device, copy=True, non_blocking=queued)
        evicted = paging.evicted_copy(source, device)
        data = copies.empty_tensor(source, device) if evicted is None else evicted
        if evicted is None:
            self.fill(data, source)
        if self._handoff is not None:
            self._handoff.give(data)
        return data

    def fill(self, target: Any, source: Any) -> None:
        self._pending.append((target, source))

    def flush(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, []
            if self.order == "inline":
                for index in {s.device.index for _, s in pending if getattr(s, "is_cuda", False)}:
                    cuda.finish(index)
            copies.copy_all(pending, await_uploads=self.order != "queue")


class Buffers:
    def __init__(
        self,
        device: torch.device,
        order: Order,
        *,
        arrays: bool = False,
        weights: Buffers | None = None,
        piece: bool = False,
        lasting: bool = False,
    ) -> None:
        self.device = device
        #: They outlast a call, so the program may change their sources meanwhile.
        self._lasting = lasting
        self.transfer = Transfer(order)
        #: Loose NumPy arrays get buffers too.
        self.arrays = arrays
        #: They are for a piece that adds gradients, which starts with none, and may spoil the rest.
        self.piece = piece
        #: A lane holds their memory until its run's kernels have ended.
        self.are_held = False
        #: What this has is shared, and not copied again.
        self._weights = weights
        #: (source, its buffer, what shows that the source has changed since), by the source's id.
        self._held: dict[int, tuple[Any, torch.Tensor, object]] = {}

    def load(self, contents: Iterable[Contents]) -> None:
        """Have up-to-date copies of all their arrays, and of no others."""
        held = {}
        try:
            for each in contents:
                for source in self._sources(each):
                    if self.lacks(source):
                        held[id(source)] = self._entry(source)
            self.transfer.flush()
        except BaseException:
            held, self.transfer = {}, Transfer(self.transfer.order)
            raise
        finally:
            self._held = held

    def lacks(self, source: Any) -> bool:
        """Whether `source` needs a buffer in order to be on the device."""
        return self.piece or not isinstance(source, torch.Tensor) or source.device != self.device

    def of(self, source: Any) -> torch.Tensor:
        """Its buffer. If that had to be made, flush `transfer` before it is used."""
        return self._entry(source)[1]

    def _entry(self, source: Any) -> tuple[Any, torch.Tensor, object]:
        """Use what this returns, since another thread's call may `clear` them meanwhile."""
        entry, stamp = self._held.get(id(source)), _stamp(source, self._lasting)
        if entry is None or entry[2] != stamp:
            lent = None if self._weights is None else self._weights._held.get(id(source))
            data = self.transfer.copy(source, self.device) if lent is None else lent[1].data
            entry = self._held[id(source)] = source, data, stamp
        return entry

    def put(self, source: Any, data: torch.Tensor) -> None:
        self._held[id(source)] = source, data, _stamp(source, self._lasting)

    def current(self) -> list[tuple[Any, torch.Tensor]]:
        """Each source that shows no change, with its buffer."""
        entries = self._held.values()
        return [(s, data) for s, data, stamp in entries if stamp == _stamp(s, self._lasting)]

    def clear(self) -> None:
        self._held = {}

    def protect(self) -> None:
        """A body can free a buffer while its kernels still read it, as `p.data = ...` does."""
        if self.device.type == "cuda":
            card = cuda.card(self.device.index)
            for _, data, _ in self._held.values():
                if is_dense(data):
                    card.record(data, card.streams().compute)

    def storages(self) -> list[Any]:
        self.are_held = True
        return [data.untyped_storage() for _, data, _ in self._held.values() if is_dense(data)]

    def _sources(self, contents: Contents) -> list[Any]:
        found = [tensor for tensor in contents.tensors if id(tensor) not in contents.host_bound]
        if not self.piece:
            found += [grad for grad in map(gradient, found) if grad is not None]
        if self.arrays:
            found += [array for array in contents.arrays if numpy.obstacle(array) is None]
        return found


def _stamp(source: Any, sampled: bool) -> object:
    """It can show that a buffer is stale, but never that it is not."""
    if not isinstance(source, torch.Tensor) or not is_dense(source):
        return None
    # A view's counter also counts writes to the rest of its base, such as other tiles.
    is_counted = not (
        source.is_inference() or (source._base is not None and shares_version(source))
    )
    # While the storage is held, no other memory can get its address.
    sample = b"".join(windows(source)) if sampled else None
    return source.untyped_storage(), addresses.of(source), is_counted and source._version, sample
