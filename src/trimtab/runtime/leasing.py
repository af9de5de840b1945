"""When a runtime takes GPU memory from the ledger, and when it gives it back.

All of this runs within the engine's step. While a lease is big enough and the ledger unchanged,
a task costs one `stat`.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from trimtab.core import sizing

if TYPE_CHECKING:
    from trimtab.runtime.engine import Engine

#: Emptying the cache slows the work that follows, so one waiter causes it only this often.
_AGAIN_S = 1.0
#: Replicas are given up for a waiter once no run has used the card for this long.
_UNUSED_S = 1.0


class Sharing:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._core = engine.core
        #: By device: when a run was last seen, and when and for whom memory was last given back.
        self._used_at: dict[int, float] = {}
        self._gave: dict[int, tuple[float, set[tuple[str, float]]]] = {}

    def is_in_ledger(self) -> bool:
        return any(lane.lease.is_in_ledger for lane in self._engine.fleet.lanes.values())

    def look(self, device: int) -> None:
        lease, gpu = self._engine.fleet.lanes[device].lease, self._core.gpus[device]
        if lease.is_stale() or self._core.placement.waiting:
            lease.look()
        gpu.shared, gpu.lent = lease.shared, lease.lent

    def lease(self, device: int, nbytes: int) -> None:
        lane, gpu = self._engine.fleet.lanes[device], self._core.gpus[device]
        leased = lane.lease.take(nbytes)
        gpu.shared, gpu.lent = lane.lease.shared, lane.lease.lent
        self._core.resize(device, *lane.measure(gpu))
        self._core.leased(device, min(leased, gpu.capacity))

    def line_up(self) -> None:
        """Stand in line on each card for the first task that waits for it, or leave the line."""
        waiting = sorted(self._core.placement.waiting, key=lambda task: task.priority)
        for device, gpu in self._core.gpus.items():
            needs = (sizing.minimum(t, gpu) for t in waiting if t.work.devices >> device & 1)
            first = next((need for need in needs if need <= gpu.ceiling and not gpu.lost), None)
            self._engine.fleet.lanes[device].lease.wait_for(first)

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
            lease, now = self._engine.fleet.lanes[device].lease, time.monotonic()
            if lease.is_stale():
                self._engine.fleet.refresh()
            if gpu.runs:
                self._used_at[device] = now
            elif lease.waiters and gpu.stored and now - self._used_at.get(device, 0) > _UNUSED_S:
                self._core.vacate(device)
                self._gave.pop(device, None)
                continue  # The replicas are freed after this event.
            self._serve_waiters(device)
            if gpu.leased >= gpu.capacity > 2 * gpu.to_lease():
                self._shrink(device)  # It had the whole card only to measure a peak.

    def give_back(self, device: int) -> None:
        """Return the cache to the driver, and to the ledger what no run or replica needs."""
        lane = self._engine.fleet.lanes[device]
        if self._core.gpus[device].runs:
            self._engine.helpers.run(lane.release_cache)  # It waits for their kernels.
        else:
            lane.release_cache()
        self._shrink(device)
        if lane.lease.shared:
            self._engine.fleet.refresh()

    def _serve_waiters(self, device: int) -> None:
        waiters = self._engine.fleet.lanes[device].lease.waiters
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
            self._engine.fleet.lanes[device].lease.hold(needed)
