"""One GPU's memory accounting: what is stored there, and what its runs have reserved."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from trimtab.core.costs import Link
from trimtab.core.model import DRAINING, ON_HOST, QUEUED, RUNNING, Datum, Run, Task, Use

#: Runs that wait or execute on one GPU: one computes while the next one's data arrives.
_DEPTH = 2
#: Those, and the ones whose kernels or results are still in flight.
_IN_FLIGHT = 4
#: Bodies that run at once, if they may. Each one's thread keeps a workspace for cuBLAS.
SIDE_BY_SIDE = 4
#: One part in this many is not planned for, since an allocator rounds and fragments.
_SLACK = 32
#: The miss rate is a mean over about this many runs.
_MISSES = 50
#: Before work falls back to the CPU, another runtime gets this long to give memory back. Such grace
#: periods are at least this far apart.
_GRACE_S, _GRACE_EVERY_S = 0.4, 3.0


@dataclass(slots=True, eq=False)
class Gpu:
    device: int
    kind: str
    upload: Link
    download: Link
    #: What the runtime may use now, and what it could if other processes left.
    capacity: int = 0
    ceiling: int = 0
    #: What the program itself has on the card, if it is being paged, and so would make way.
    yielding: int = 0
    #: The part of the capacity that is planned for.
    budget: int = 0
    #: How much of the capacity is promised to the runtime, and whether more has been asked for.
    leased: float = math.inf
    asking: bool = False
    #: `shared`: other processes have reservations on it. `lent`: some of those are other runtimes'
    #: leases, which they give back on request.
    shared: bool = False
    lent: bool = False
    grace_until: float = -math.inf
    #: The GPUs that it can copy to directly.
    peers: int = 0
    #: The error that broke it.
    lost: BaseException | None = None
    #: Replicas and their sizes, arriving ones too, from least to most recently used.
    replicas: dict[Datum, int] = field(default_factory=dict)
    stored: int = 0
    #: How many runs depend on each replica staying.
    pins: dict[Datum, int] = field(default_factory=dict)
    #: Replicas that have been chosen for eviction, in order. Some may be in use again.
    victims: list[Datum] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    #: A task on the critical path that waits for one of its runs, and is likely to follow it here.
    expected: Task | None = None
    #: Memory is short, and the graph's tasks upload the least in program order.
    keeps_order: bool = False
    #: The working memory that its latest run was planned with.
    working_bytes: int = 0
    #: Something has happened that may let one of its runs move on.
    dirty: bool = False
    #: Some run of it waits for data to reach the host.
    awaits_host: bool = False
    #: When it last finished a run, and the share of its recent runs' data that it lacked.
    last_end: float = 0.0
    miss_rate: float = 0.3

    def resize(self, capacity: int, ceiling: int) -> None:
        self.capacity, self.ceiling = capacity, ceiling
        self.budget = capacity - capacity // _SLACK

    @property
    def replica_room(self) -> int:
        """About how much of the budget is left for replicas."""
        return max(self.budget // 4, self.budget - self.working_bytes)

    @property
    def paged_room(self) -> int:
        """What a paged run has. It can page out what the runs that wait for it hold."""
        return self.capacity + self.yielding

    @property
    def paged_kind(self) -> str:
        """What the times of paged runs are kept under. They depend on the room."""
        return f"{self.kind} paged in 2^{self.paged_room.bit_length()}"

    @property
    def has_free_slot(self) -> bool:
        """Whether it can be given another run."""
        if any(r.plan.alone and r.state is not DRAINING and not r.children for r in self.runs):
            return False  # What that run measures will size the next.
        states = [run.state for run in self.runs if not run.children]
        if self.keeps_order:
            return not states  # The next task in order may be waiting for the one that runs.
        return len(states) < _IN_FLIGHT and len(states) - states.count(DRAINING) < _DEPTH

    @property
    def has_shared_slot(self) -> bool:
        """Whether it can be given another run whose body is to run beside the others."""
        shared = [run.plan.shared for run in self.runs if run.state is not DRAINING]
        return all(shared) and len(shared) < SIDE_BY_SIDE and len(self.runs) < 2 * SIDE_BY_SIDE

    @property
    def is_working(self) -> bool:
        """It has a run that will end without any other task's help."""
        return len(self.runs) > len(self.parents())

    def parents(self) -> list[Run]:
        """The runs that are waiting for tasks of their own."""
        return [run for run in self.runs if run.children and run.state is RUNNING]

    def room(self, task: Task) -> int:
        """The most that a run of `task` could get, if it waited for every other run."""
        for run in self.runs:
            if run.children:
                break
        else:
            return self.capacity
        parents = self.parents()
        # A parent keeps its arguments until its children are done.
        held = {use.datum for run in parents for use in run.plan.resident}
        # Replicas that the task shares with them already count among its own needs.
        may_cut = task.work.rows > 1
        held -= {use.datum for use in task.uses if use.moves and not (use.cut and may_cut)}
        taken = sum(self.replicas[datum] for datum in held)
        return self.capacity - taken - sum(run.plan.upload_bytes for run in parents)

    def held(self) -> int:
        """Memory that is taken, or about to be, when no body is executing."""
        return self.committed(bodies=False)

    def committed(self, extra: Run | None = None, *, bodies: bool = True) -> int:
        """The peak to plan for. Bodies that take turns share their working memory."""
        total, working, shared = self.stored, 0, 0
        if extra is not None:
            total, working = total + extra.plan.upload_bytes, extra.plan.working_bytes
            shared = working * extra.plan.shared
            for use in extra.plan.resident:
                if (datum := use.datum) not in self.replicas:
                    total += datum.size_on(self.device) if datum.native else datum.size
        for run in self.runs:
            if run.state is DRAINING:
                total += run.plan.upload_bytes + run.plan.working_bytes
            elif run.state is not QUEUED:
                total += run.plan.upload_bytes
                if run.plan.working_bytes > working and not run.children:
                    working = run.plan.working_bytes
                if run.plan.shared:
                    shared += run.plan.working_bytes
        return total + max(working, shared) if bodies else total

    def has_spare(self, nbytes: int) -> bool:
        """Whether that much more fits with no eviction, and no greater lease."""
        total = self.committed() + nbytes
        return total <= self.budget and total + total // _SLACK <= self.leased

    def to_lease(self, extra: Run | None = None) -> int:
        """The lease that its runs need: the whole capacity, if one's peak is unknown."""
        runs = [run for run in self.runs if run is extra or run.state not in (QUEUED, DRAINING)]
        if any(r.plan.paged or (r.plan.alone and not r.task.work.declared_bytes) for r in runs):
            return self.capacity
        committed = self.committed(extra)
        return min(self.capacity, committed + committed // _SLACK)

    def grace_deadline(self, now: float) -> float:
        """The end of the grace period, which starts now if another runtime may free its cache."""
        if self.lent and now > self.grace_until + _GRACE_EVERY_S:
            self.grace_until = now + _GRACE_S
        return self.grace_until

    def store(self, datum: Datum) -> None:
        """Book a replica at its current size, as the most recently used."""
        size = datum.size_on(self.device) if datum.native else datum.size
        self.stored += size - self.replicas.pop(datum, 0)
        self.replicas[datum] = size

    def forget(self, datum: Datum) -> None:
        self.stored -= self.replicas.pop(datum)
        if datum in self.victims:
            self.victims.remove(datum)

    def forwards(self, use: Use, device: int) -> bool:
        """Whether its copy of a datum, which the host lacks, goes straight to `device` for `use`.

        Not for an update, since the host's copy is the way back if that fails.
        """
        is_able = use.datum.can_forward and self.peers >> device & 1 and self.lost is None
        return bool(is_able) and not (use.writes or use.datum.arriving & ON_HOST)

    def note_miss(self, share: float) -> None:
        self.miss_rate += (share - self.miss_rate) / _MISSES

    def backlog(self, now: float, unmeasured: float = math.inf) -> float:
        """How long its runs are expected to take, if an `unmeasured` one takes this long."""
        total = 0.0
        for run in self.runs:
            if (seconds := run.plan.seconds) is None:
                seconds = unmeasured
            if not total and (run.state is DRAINING or run.state is RUNNING):
                # A run that is overdue is taken to need as long again as it is late.
                seconds = abs(seconds - (now - max(run.plan.started, self.last_end)))
            total += seconds
        return total
