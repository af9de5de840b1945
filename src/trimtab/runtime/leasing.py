"""When a runtime takes GPU memory from the ledger, and when it gives it back.

All of this runs within the engine's step. While a lease is big enough and the ledger unchanged,
a task costs one `stat`.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from trimtab.core import sizing
from trimtab.core.scheduler import Scheduler
from trimtab.runtime.lease import Lease

#: Emptying the cache slows the work that follows, so one waiter causes it only this often.
_AGAIN_S = 1.0
#: Replicas are given up for a waiter once no run has used the card for this long.
_UNUSED_S = 1.0


class Leasing:
    def __init__(
        self,
        core: Scheduler,
        leases: dict[int, Lease],
        release_cache: Callable[[int], None],
        refresh: Callable[[], None],
        in_background: Callable[[Callable[[], None]], None],
    ) -> None:
        """`refresh` reads every card's free memory again."""
        self._core, self._leases = core, leases
        self._release_cache, self._refresh = release_cache, refresh
        self._in_background = in_background
        #: By device: when a run was last seen, and when and for whom memory was last given back.
        self._used_at: dict[int, float] = {}
        self._gave: dict[int, tuple[float, set[tuple[str, float]]]] = {}

    def is_in_ledger(self) -> bool:
        return any(self._leases[device].is_in_ledger for device in self._core.gpus)

    def is_stale(self) -> bool:
        return any(self._leases[device].is_stale() for device in self._core.gpus)

    def look(self, device: int) -> None:
        lease, gpu = self._leases[device], self._core.gpus[device]
        if lease.is_stale() or self._core.placement.waiting:
            lease.look()
        gpu.shared, gpu.lent = lease.shared, lease.lent

    def lease(self, device: int, nbytes: int) -> None:
        lease, gpu = self._leases[device], self._core.gpus[device]
        leased = lease.take(nbytes)
        gpu.shared, gpu.lent = lease.shared, lease.lent
        self._core.resize(device, *lease.measure(gpu))
        self._core.leased(device, min(leased, gpu.capacity))

    def line_up(self) -> None:
        """Stand in line on each card for the first task that waits for it, or leave the line."""
        waiting = sorted(self._core.placement.waiting, key=lambda task: task.priority)
        for device, gpu in self._core.gpus.items():
            needs = (sizing.minimum(t, gpu) for t in waiting if t.work.devices >> device & 1)
            first = next((need for need in needs if need <= gpu.ceiling and not gpu.lost), None)
            self._leases[device].wait_for(first)

    def after_run(self, device: int) -> None:
        """The moment to hand a card over, since the program may be back for it at once."""
        self._used_at[device] = time.monotonic()
        if not self._core.gpus[device].runs:
            self.look(device)
            self._serve_waiters(device)

    def watch(self) -> None:
        if not self._core.placement.waiting:
            self.line_up()
        for device, gpu in self._core.gpus.items():
            lease, now = self._leases[device], time.monotonic()
            if lease.is_stale():
                self._refresh()
            if gpu.runs:
                self._used_at[device] = now
            elif gpu.stored and self._wants_replicas(device, now):
                self._core.vacate(device)
                self._gave.pop(device, None)
                continue  # The replicas are freed after this event.
            self._serve_waiters(device)
            if gpu.leased >= gpu.capacity > 2 * gpu.to_lease():
                self._shrink(device)  # It had the whole card only to measure a peak.

    def give_back(self, device: int) -> None:
        """Return the cache to the driver, and to the ledger what no run or replica needs."""
        if self._core.gpus[device].runs:
            self._in_background(lambda: self._release_cache(device))  # It waits for their kernels.
        else:
            self._release_cache(device)
        self._shrink(device)
        if self._leases[device].shared:
            self._refresh()

    def _wants_replicas(self, device: int, now: float) -> bool:
        """Whether waiters have had the cache of an unused card, and that was not enough."""
        lease, (_, served) = self._leases[device], self._gave.get(device, (0.0, set()))
        is_unused = now - self._used_at.get(device, 0) > _UNUSED_S
        return is_unused and lease.is_wanted and lease.waiters <= served

    def _serve_waiters(self, device: int) -> None:
        waiters = self._leases[device].waiters
        when, served = self._gave.get(device, (0.0, set()))
        is_idle, now = not self._core.gpus[device].runs, time.monotonic()
        if waiters and (now - when > _AGAIN_S or (is_idle and not waiters <= served)):
            # While runs go on, the waiters have not had all that they will get.
            self._gave[device] = (now, waiters if is_idle else served)
            self.give_back(device)

    def _shrink(self, device: int) -> None:
        gpu = self._core.gpus[device]
        if not gpu.asking:
            gpu.leased = needed = int(min(gpu.leased, gpu.to_lease()))
            self._leases[device].hold(needed)
