"""Coherence: which copies of a datum are valid, and how others become so.

Whenever there are two valid copies the host has one, so a replica can be dropped for free unless it
is the only one. A task that reads that one on another GPU may get a forwarded copy, which is as
free to drop. All else goes from one GPU to another by way of the host.
"""

from itertools import filterfalse, islice

from trimtab.core.commands import Command, Copy, Drop
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, ON_HOST, Datum, Use

#: Eviction looks at this many least recently used replicas, and chooses this many of them.
_CANDIDATES, _VICTIMS = 16, 4
#: A write-back that runs out of memory is made this often before its datum counts as lost.
_WRITE_BACKS = 4


class Replicas:
    def __init__(
        self, gpus: dict[int, Gpu], levels: dict[Datum, list[float]], out: list[Command]
    ) -> None:
        self._gpus = gpus
        #: `Reuse.levels`, which tells when each datum is needed next.
        self._levels = levels
        self._out = out
        self.in_flight = 0
        #: Data that nobody wants any more, but that is still being uploaded.
        self._unwanted: set[Datum] = set()

    def fetch(self, uses: tuple[Use, ...], device: int, paged: bool = False) -> bool:
        """Start the copies that `uses` lack on `device`. True if there is nothing to wait for."""
        there = True
        for use in uses:
            datum = use.datum
            if not (datum.valid if use.writes else datum.valid | datum.forwarded) >> device & 1:
                there = False
                if not datum.arriving >> device & 1 and (paged or not self.forward(use, device)):
                    self.copy_toward(datum, device, paged)
            elif use.writes and datum.arriving:
                there = False  # An eviction, or a cancelled task's upload, is still reading it.
        return there

    def arrived(self, copy: Copy, *, ok: bool) -> None:
        datum, bit = copy.datum, 1 << copy.target
        self.in_flight -= 1
        datum.arriving &= ~bit
        datum.forwarding &= ~bit
        if ok:
            if copy.target == HOST:
                datum.reach_host()
            elif datum.valid & ON_HOST:
                datum.valid |= bit
            else:
                datum.forwarded |= bit
            datum.uses_since_move = 0
        if datum in self._unwanted:
            self._unwanted.remove(datum)
            self.discard(datum)

    def write_back_again(self, copy: Copy) -> bool:
        """Copying a view with gaps takes memory on its card, which evicting may provide."""
        gpu = self._gpus[copy.source]
        if gpu.lost or copy.failures + 1 >= _WRITE_BACKS:
            return False
        self.evict(gpu, gpu.stored if copy.failures else 2 * copy.datum.size, ())
        self._out.append(Copy(copy.datum, copy.source, HOST, copy.failures + 1))
        return True

    def discard(self, datum: Datum) -> None:
        """Drop every replica of a read-only datum, as soon as none is still arriving."""
        if datum.arriving:
            self._unwanted.add(datum)
        else:
            self.invalidate_others(datum, HOST)

    def invalidate_others(self, datum: Datum, device: int) -> None:
        """Drop the replicas that a write on `device` will make stale.

        The host copy stays valid until the write has succeeded, since a rollback needs it.
        """
        for gpu in self._gpus.values():
            if gpu.device != device and datum in gpu.replicas:
                self.drop(datum, gpu)

    def drop(self, datum: Datum, gpu: Gpu, evicted: bool = False) -> None:
        datum.valid &= ~(1 << gpu.device)
        datum.forwarded &= ~(1 << gpu.device)
        gpu.forget(datum)
        self._out.append(Drop(datum, gpu.device, evicted))

    def forget_lost(self, gpu: Gpu) -> None:
        """Forget what a broken card holds, as it falls out of use."""
        for datum in [d for d in gpu.replicas if d not in gpu.pins and not d.arriving]:
            if datum.valid == 1 << gpu.device:
                datum.cause = datum.cause or gpu.lost
                datum.reach_host()  # The stale host copy is the only one left.
            self.drop(datum, gpu)

    def evict(self, gpu: Gpu, nbytes: int, keep: tuple[Use, ...]) -> bool:
        """Work towards freeing `nbytes`. True if copies must end before more can be freed."""
        victims, replicas, kept = gpu.victims, gpu.replicas, [use.datum for use in keep]
        index, is_waiting, bit = 0, False, 1 << gpu.device
        while nbytes > 0 and (index < len(victims) or self._add_victims(gpu, kept)):
            datum = victims[index]
            if datum in gpu.pins or datum in kept:
                del victims[index]
                continue
            nbytes -= replicas[datum]
            is_only = datum.valid == bit
            if is_only or datum.arriving & bit or (datum.forwarding and datum.valid & bit):
                index, is_waiting = index + 1, True
                if is_only:
                    self.copy_toward(datum, HOST)
            else:
                self.drop(datum, gpu, True)
        return is_waiting

    def forward(self, use: Use, device: int) -> bool:
        """Start a copy from the GPU that has the only one, if it can go directly."""
        datum, source = use.datum, use.datum.valid.bit_length() - 1
        if datum.valid & ON_HOST or not self._gpus[source].forwards(use, device):
            return False
        datum.arriving |= 1 << device
        datum.forwarding |= 1 << device
        self.in_flight += 1
        self._out.append(Copy(datum, source, device))
        return True

    def copy_toward(self, datum: Datum, device: int, paged: bool = False) -> None:
        """Start the next copy on the way to `device`, unless it has been started."""
        if datum.valid & ON_HOST:
            source, target = HOST, device
        else:
            source, target = datum.valid.bit_length() - 1, HOST
        if source != target and not datum.arriving >> target & 1:
            datum.arriving |= 1 << target
            self.in_flight += 1
            self._out.append(Copy(datum, source, target, 0, paged and target != HOST))

    def _add_victims(self, gpu: Gpu, kept: list[Datum]) -> bool:
        """Choose among the least recently used, so that the cost does not grow with the card."""
        exempt = {*gpu.pins, *gpu.victims, *kept}
        batch = list(islice(filterfalse(exempt.__contains__, gpu.replicas), _CANDIDATES))
        batch.sort(key=self._urgency)
        # While order is kept the next uses are exact, so the latest choice is best.
        gpu.victims += batch[: 1 if gpu.keeps_order else _VICTIMS]
        return bool(batch)

    def _urgency(self, datum: Datum) -> float:
        """Higher if it is needed sooner. Tasks run in about the order of their levels."""
        if not datum.pending:
            return -1.0 if datum.is_result else -2.0  # A result's consumers are not ready yet.
        for task in datum.wanted_by:
            return task.level
        if (levels := self._levels.get(datum)) is not None:
            return levels[-1]
        for task in datum.readers:
            return task.level
        return -1.0 if datum.writer is None else datum.writer.level
