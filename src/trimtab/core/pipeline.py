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
    Task,
)
from trimtab.core.ready import Ready
from trimtab.core.replicas import Replicas

#: Arguments this small are not worth a trip through another thread. Their run uploads them.
_SMALL_BYTES = 64 << 10


class Pipeline:
    def __init__(self, replicas: Replicas, ready: Ready, out: list[Command]) -> None:
        self._ready = ready
        self._replicas = replicas
        self._out = out

    def advance(self, gpu: Gpu, now: float) -> list[Run]:
        """Move each run on as far as it can go. Returns those that must be placed again."""
        rejected = []
        admitting, gpu.dirty, gpu.awaits_host = True, False, False
        for run in gpu.runs:
            state = run.state
            if state is DRAINING or state is RUNNING or state is STAGING:
                continue
            if gpu.lost or (run.task.progress is not None and recovery.is_outdated(run)):
                rejected.append(run)
                continue
            if state is QUEUED:
                if not admitting:
                    continue
                verdict = self._admit(gpu, run)
                if verdict is None:
                    rejected.append(run)
                elif not verdict:
                    admitting = False  # In order, so that small runs cannot starve a big one.
                if not verdict:
                    continue
            if run.state is FETCHING:
                plan = run.plan
                # The host's copies come first, since a replica for pieces is made from them.
                if plan.from_host and not self._replicas.fetch(plan.from_host, HOST):
                    gpu.awaits_host = True
                    continue
                if not self._replicas.fetch(plan.resident, run.device, plan.paged):
                    continue
                if plan.upload_bytes > _SMALL_BYTES:
                    run.state = STAGING
                    self._out.append(Stage(run))
                    continue
                run.state = STAGED
            if self._may_start(gpu, run.plan.shared):
                self._start(gpu, run, now)
        return rejected

    def prefetch(self, gpu: Gpu, task: Task) -> None:
        """Bring data for a task that is not ready yet, as far as there is free memory for it."""
        for use in task.uses:
            if use.datum not in gpu.replicas:
                break
        else:
            return
        blockers = task.blockers
        for run in gpu.runs:
            plan = run.plan
            if run.state is QUEUED or run.state is FETCHING:
                return  # Its own copies come first.
            if plan.alone or plan.measure or plan.paged:
                return  # It needs the card's memory to itself.
            if not plan.from_host:
                blockers -= run.task.successors.count(task)
        for use in task.uses:
            datum = use.datum
            # No earlier task may update it elsewhere.
            is_final = not blockers or datum.updates == use.writes
            if datum in gpu.replicas or not (is_final and use.moves) or use.private:
                continue
            if not gpu.has_spare(datum.size):
                return
            if not self._replicas.forward(use, gpu.device):
                self._replicas.copy_toward(datum, gpu.device)
            if datum.arriving >> gpu.device & 1:
                gpu.store(datum)
                self._ready.arriving(datum, gpu)

    def remove(self, gpu: Gpu, run: Run) -> None:
        gpu.runs.remove(run)
        if (expected := gpu.expected) is not None and not any(
            expected in other.task.successors for other in gpu.runs
        ):
            gpu.expected = None
        gpu.dirty = True
        if run.state is STAGED:
            self._out.append(Unstage(run))
        pins = gpu.pins
        for use in run.plan.resident if run.state is not QUEUED else ():
            datum = use.datum
            if pins[datum] > 1:
                pins[datum] -= 1
                continue
            del pins[datum]
            if not (datum.valid | datum.forwarded | datum.arriving) >> gpu.device & 1:
                gpu.forget(datum)  # The space of a replica that was never fetched.
        run.state = OVER

    def _admit(self, gpu: Gpu, run: Run) -> bool | None:
        """Reserve everything that `run` needs, or nothing. None if waiting cannot help."""
        plan, replicas, others = run.plan, gpu.replicas, False
        plan.room = gpu.capacity
        for other in gpu.runs:
            if other.state is QUEUED:
                continue
            if other.state is not DRAINING:
                if other.children:
                    plan.room = gpu.room(run.task)
                    continue
                if other.plan.alone:
                    return False
            others = True
        own = plan.upload_bytes
        for use in plan.resident:
            own += use.datum.size_on(gpu.device) if use.datum.native else use.datum.size
        if run.task.work.largest_bytes > gpu.paged_room if plan.paged else own > plan.room:
            return None
        if others and plan.alone:
            return False
        excess = gpu.stored + 1 if plan.sole else gpu.committed(run) - gpu.budget
        if excess > 0:
            stored = gpu.stored
            if self._replicas.evict(gpu, excess, plan.resident):
                return False
            # An estimate that is too big for an empty card is still tried.
            if others and stored - gpu.stored < excess:
                return False
        if gpu.leased < gpu.capacity and (wanted := gpu.to_lease(run)) > gpu.leased:
            if not gpu.asking:
                gpu.asking = True
                self._out.append(Lease(gpu.device, wanted))
            return False
        for other in gpu.runs:
            if other.state is RUNNING:
                other.plan.measure = False  # Peaks are per card, so this run would spoil them.
        pins = gpu.pins
        for use in plan.resident:
            datum = use.datum
            pins[datum] = pins[datum] + 1 if datum in pins else 1
            is_new = datum not in replicas
            gpu.store(datum)
            if is_new and datum.wanted_by:
                self._ready.arriving(datum, gpu)
        run.state, gpu.working_bytes = FETCHING, plan.working_bytes
        return True

    def _may_start(self, gpu: Gpu, shared: bool) -> bool:
        draining = False
        for run in gpu.runs:
            if run.state is RUNNING and not (run.children or (shared and run.plan.shared)):
                return False
            if run.state is DRAINING and run.plan.working_bytes:
                draining = True
        # Results may have turned out bigger than was planned for.
        return not draining or gpu.committed() <= gpu.budget

    def _start(self, gpu: Gpu, run: Run, now: float) -> None:
        plan, here = run.plan, 1 << run.device
        for use in plan.from_host:
            if use.writes:
                self._replicas.invalidate_others(use.datum, HOST)
        for use in plan.resident:
            if use.writes:
                self._replicas.invalidate_others(use.datum, run.device)
            if use.datum.valid == here:
                plan.only_copies += (use.datum,)
        plan.started = now
        plan.measure &= plan.alone or len(gpu.runs) == 1
        run.state = RUNNING
        self._out.append(run)
