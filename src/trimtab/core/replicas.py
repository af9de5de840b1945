"""Coherence: which copies of a datum are valid, and how others become so.

Data goes from one GPU to another by way of the host. So whenever there are two valid copies the
host has one, and a replica can be dropped for free unless it is the only one.
"""

from collections.abc import Container, Iterator

from trimtab.core.commands import Command, Copy, Drop
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, ON_HOST, Datum, Use


class Replicas:
    def __init__(self, gpus: dict[int, Gpu], out: list[Command]) -> None:
        self._gpus = gpus
        self._out = out
        self.in_flight = 0
        #: Data that nobody wants any more, but that is still being uploaded.
        self._unwanted: set[Datum] = set()

    def fetch(self, uses: tuple[Use, ...], device: int) -> bool:
        """Start the copies that `uses` lack on `device`. True if there is nothing to wait for."""
        there = True
        for use in uses:
            datum = use.datum
            if not datum.valid >> device & 1:
                there = False
                self._copy_toward(datum, device)
            elif use.writes and datum.arriving:
                there = False  # An eviction, or a cancelled task's upload, is still reading it.
        return there

    def arrived(self, copy: Copy, *, ok: bool) -> None:
        datum, bit = copy.datum, 1 << copy.target
        self.in_flight -= 1
        datum.arriving &= ~bit
        if ok:
            datum.valid |= bit
            datum.served = 0
        if datum in self._unwanted:
            self._unwanted.remove(datum)
            self.discard(datum)

    def discard(self, datum: Datum) -> None:
        """Drop every replica of a read-only datum, as soon as none is still arriving."""
        if datum.arriving:
            self._unwanted.add(datum)
        else:
            self.claim(datum, HOST)

    def claim(self, datum: Datum, device: int) -> None:
        """Drop the replicas that a write on `device` will make stale.

        The host copy stays valid until the write has succeeded, since it is the way back.
        """
        for gpu in self._gpus.values():
            if gpu.device != device and datum in gpu.replicas:
                self.drop(datum, gpu)

    def drop(self, datum: Datum, gpu: Gpu) -> None:
        datum.valid &= ~(1 << gpu.device)
        gpu.forget(datum)
        self._out.append(Drop(datum, gpu.device))

    def write_off(self, gpu: Gpu) -> None:
        """Forget what a broken card holds, as it falls out of use."""
        for datum in [d for d in gpu.replicas if d not in gpu.pins and not d.arriving]:
            if datum.valid == 1 << gpu.device:
                datum.cause = datum.cause or gpu.lost
                datum.valid |= ON_HOST  # What the host has is all there is.
            self.drop(datum, gpu)

    def evict(self, gpu: Gpu, nbytes: int, keep: Container[Datum]) -> bool:
        """Work towards freeing `nbytes`. True if copies must end before more can be freed."""
        clean, waiting = [], False
        for datum in self._victims(gpu, keep):
            if nbytes <= 0:
                break
            nbytes -= gpu.replicas[datum]
            if datum.valid & ON_HOST and not datum.arriving >> gpu.device & 1:
                clean.append(datum)
            else:
                waiting = True
                self._copy_toward(datum, HOST)
        for datum in clean:
            self.drop(datum, gpu)
        return waiting

    def _victims(self, gpu: Gpu, keep: Container[Datum]) -> Iterator[Datum]:
        """Least recently used first, but what no submitted task needs before what one does."""
        needed = []
        for datum in gpu.replicas:
            if datum not in gpu.pins and datum not in keep:
                if datum.pending:
                    needed.append(datum)
                else:
                    yield datum
        yield from needed

    def _copy_toward(self, datum: Datum, device: int) -> None:
        if datum.valid & ON_HOST:
            source, target = HOST, device
        else:
            source, target = datum.valid.bit_length() - 1, HOST
        if source != target and not datum.arriving >> target & 1:
            datum.arriving |= 1 << target
            self.in_flight += 1
            self._out.append(Copy(datum, source, target))
