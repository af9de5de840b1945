"""The GPUs that a runtime may use. They are looked for only once a call could use one."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from trimtab import ranks, reporting
from trimtab.backends import registry
from trimtab.backends.base import device_name, device_number
from trimtab.core.costs import Link
from trimtab.core.memory import Gpu
from trimtab.core.scheduler import Scheduler
from trimtab.devices import nvml, slurm, visible
from trimtab.errors import UsageError, missing_extra
from trimtab.lanes.base import Outbox
from trimtab.lanes.gpu import GpuLane
from trimtab.logs import log
from trimtab.runtime.costs import Costs
from trimtab.runtime.lease import Lease
from trimtab.runtime.leasing import Leasing
from trimtab.runtime.recording import Recording

#: While work is running, a reading of free memory is trusted for this long.
_FRESH_S = 0.5


class Fleet:
    def __init__(
        self,
        core: Scheduler,
        costs: Costs,
        outbox: Outbox,
        in_background: Callable[[Callable[[], None]], None],
        gpus: int | Sequence[int] | None,
        cap: int | None,
        rank: ranks.Rank | None,
        *,
        timed: bool,
    ) -> None:
        self._core, self._costs, self._outbox = core, costs, outbox
        self._asked, self.cap, self._rank, self._timed = gpus, cap, rank, timed
        self._is_share = False
        self._lock = threading.Lock()
        self._found = gpus is not None and not gpus
        #: Each by the core's number for the device.
        self.lanes: dict[int, GpuLane] = {}
        self.leases: dict[int, Lease] = {}
        self._books: dict[int, Gpu] = {}
        self.leasing = Leasing(core, self.leases, self._release_cache, self.refresh, in_background)
        self.recording: Recording | None = None
        #: When free memory was last read; 0 if it must be read before it is next relied on.
        self.read_at = 0.0
        if gpus:
            self._find()  # So that asking for a GPU that is not there fails at once.

    def mask(self, on: str) -> int:
        """The GPUs that `on` allows."""
        if not self._found:
            self._find()
        allowed = (d for d in self.lanes if not on.startswith("cuda:") or d == device_number(on))
        return sum(1 << device for device in allowed)

    def may_have_gpus(self) -> bool:
        """Unlike `mask`, it never imports the library."""
        return bool(self.lanes) if self._found else nvml.has_driver()

    def describe(self) -> str:
        if self.lanes:
            names = ", ".join(map(device_name, self.lanes))
            why = ", this rank's share; use on='gpu', or name the cards in Runtime(gpus=[...])"
            return f"this runtime has only {names}{why if self._is_share else ''}"
        if self._asked is not None:
            return "this runtime was given no GPU"
        if find_spec(registry.GPU_LIBRARY) is None:
            return missing_extra("using a GPU", "PyTorch", registry.GPU_LIBRARY)
        return _why_forbidden() or "PyTorch finds no GPU"

    def refresh(self, *, if_stale: bool = False) -> None:
        """Tell the core how much memory each card has for it. Only call in the engine's step."""
        now, core = time.monotonic(), self._core
        if if_stale and self.read_at and now - self.read_at < _FRESH_S:
            return
        self.read_at = now
        for device, lane in self.lanes.items():
            if device not in core.gpus:
                core.add_gpu(self._books[device])
            if lane.card.lost is None:
                self.leasing.look(device)
                gpu, lease = core.gpus[device], self.leases[device]
                core.resize(device, *lease.measure(gpu))
                is_paged = registry.gpu().pager.pages_process()
                gpu.yielding = lease.yielding(gpu.capacity) if is_paged else 0
            elif core.gpus[device].lost is None:
                log.warning("%s is no longer used, after: %s", device_name(device), lane.card.lost)
                core.lose(device, lane.card.lost)
                if self.recording is not None:
                    self.recording.now("lost", device=device)

    def close(self) -> None:
        for device, lane in self.lanes.items():
            lane.close()
            self.leases[device].leave()

    def _release_cache(self, device: int) -> None:
        self.lanes[device].release_cache()

    def _find(self) -> None:
        with self._lock:
            if self._found:
                return
            reporting.leases_for_itself()
            began = time.perf_counter_ns()
            count = _count_cards()
            asked = count if self._asked is None else self._asked
            indices = list(range(asked) if isinstance(asked, int) else asked)
            if any(index >= count for index in indices):
                raise UsageError(f"gpus={self._asked!r}, but this process sees {count} GPU(s)")
            if indices and self._rank and not isinstance(self._asked, Sequence):
                share = ranks.cards(self._rank, self._asked) or ()
                # The driver may list a card that CUDA cannot use.
                if own := [index for index in share if index < count]:
                    indices, self._is_share = own, True
            # All at once, since the engine's step may be reading it.
            self.lanes = {lane.card.number: lane for lane in map(self._new_lane, indices)}
            if self.lanes and self.recording is not None:
                # Or those seconds would seem to be the program's own, between two submits.
                first = next(iter(self.lanes))
                self.recording.event("context", began, time.perf_counter_ns(), device=first)
            self._found = True

    def _new_lane(self, index: int) -> GpuLane:
        card = registry.gpu().card(index)
        into, out = (Link(self._costs.copies(card.uuid, way)) for way in ("in", "out"))
        books = self._books[card.number] = Gpu(card.number, card.name, into, out, leased=0)
        lease = self.leases[card.number] = Lease(card, self.cap)
        return GpuLane(
            card, books, self._outbox, self.cap, lambda: lease.foreign, timed=self._timed
        )


def _why_forbidden() -> str:
    cards = nvml.cards().values() if slurm.allocation() else ()
    seen = visible.parse(os.environ.get(visible.VARIABLE), cards)
    return seen.problem if seen.is_forbidden else ""


def _count_cards() -> int:
    if why := _why_forbidden():
        log.warning("no GPU is used: %s", why)
        return 0
    # Importing the library takes seconds, so first see whether there could be a GPU at all.
    library = registry.GPU_LIBRARY
    if library not in sys.modules and not (nvml.has_driver() and find_spec(library)):
        return 0
    return registry.gpu().count()
