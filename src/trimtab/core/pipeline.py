"""Takes a GPU's runs through their states: reserve, fetch, stage, execute."""

from trimtab.core import recovery
from trimtab.core.commands import Command, Lease, Stage, Unstage
from trimtab.core.memory import Gpu
from trimtab.core.model import (
    DRAINING,
    FETCHING,
    HOST,
    OVER,
    QUEUED,
    RUNNING,
    STAGED,
    STAGING,
    Run,
)
from trimtab.core.replicas import Replicas

#: Arguments this small are not worth a trip through another thread. Their run uploads them.
_SMALL_BYTES = 64 << 10


class Pipeline:
    def __init__(self, replicas: Replicas, out: list[Command]) -> None:
        self._replicas = replicas
        self._out = out

    def advance(self, gpu: Gpu, now: float) -> list[Run]:
        """Move each run on as far as it can go. Returns those that must be placed again."""
        misfits = []
        admitting = True
        for run in gpu.runs:
            if run.state in (QUEUED, FETCHING, STAGED) and (gpu.lost or recovery.is_outdated(run)):
                misfits.append(run)
                continue
            if run.state is QUEUED and admitting and not self._admit(gpu, run):
                if _needs(gpu, run) > gpu.room(run.task.uses):
                    misfits.append(run)
                else:
                    admitting = False  # In order, so that small runs cannot starve a big one.
            if run.state is FETCHING and self._fetch(run):
                run.state = STAGING if run.plan.upload_bytes > _SMALL_BYTES else STAGED
                if run.state is STAGING:
                    self._out.append(Stage(run))
            if run.state is STAGED and self._may_start(gpu):
                self._start(gpu, run, now)
        return misfits

    def remove(self, gpu: Gpu, run: Run) -> None:
        gpu.runs.remove(run)
        if run.state is STAGED:
            self._out.append(Unstage(run))
        if run.state is not QUEUED:
            gpu.unpin(run)
            for use in run.plan.resident:
                datum = use.datum
                # The space of a replica that was never fetched.
                there = (datum.valid | datum.arriving) >> gpu.device & 1
                if not there and datum not in gpu.pins:
                    gpu.forget(datum)
        run.state = OVER

    def _admit(self, gpu: Gpu, run: Run) -> bool:
        """Reserve everything that `run` needs, or nothing."""
        plan = run.plan
        plan.room = gpu.room(run.task.uses)
        if _needs(gpu, run) > plan.room:
            return False
        parents = gpu.parents()
        others = [r for r in gpu.runs if r.state is not QUEUED and r not in parents]
        if others and (plan.alone or any(r.plan.alone and r.state != DRAINING for r in others)):
            return False
        excess = gpu.stored + 1 if plan.sole else gpu.committed(run) - gpu.budget
        if excess > 0:
            if self._replicas.evict(gpu, excess, {use.datum for use in plan.resident}):
                return False
            # An estimate that is too big for an empty card still gets its try.
            if others and gpu.committed(run) > gpu.budget:
                return False
        if gpu.leased < gpu.capacity and (wanted := gpu.to_lease(run)) > gpu.leased:
            if not gpu.asking:
                gpu.asking = True
                self._out.append(Lease(gpu.device, wanted))
            return False
        for other in gpu.runs:
            if other.state is RUNNING:
                other.plan.measure = False  # Peaks are per card, so this run would spoil them.
        gpu.pin(run)
        run.state = FETCHING
        return True

    def _fetch(self, run: Run) -> bool:
        resident = self._replicas.fetch(run.plan.resident, run.device)
        return self._replicas.fetch(run.plan.borrowed, HOST) and resident

    def _may_start(self, gpu: Gpu) -> bool:
        if any(run.state is RUNNING and not run.children for run in gpu.runs):
            return False
        # Results may have turned out bigger than was planned for.
        draining = any(run.state is DRAINING for run in gpu.runs)
        return not draining or gpu.committed() <= gpu.budget

    def _start(self, gpu: Gpu, run: Run, now: float) -> None:
        plan = run.plan
        for uses, device in ((plan.resident, run.device), (plan.borrowed, HOST)):
            for use in uses:
                if use.writes:
                    self._replicas.claim(use.datum, device)
        here = 1 << run.device
        plan.only_copies = tuple(use.datum for use in plan.resident if use.datum.valid == here)
        plan.started = now
        plan.measure &= plan.alone or len(gpu.runs) == 1
        run.state = RUNNING
        self._out.append(run)


def _needs(gpu: Gpu, run: Run) -> int:
    """What `run` cannot start without."""
    resident = sum(use.datum.size_on(gpu.device) for use in run.plan.resident)
    return resident + run.plan.upload_bytes
