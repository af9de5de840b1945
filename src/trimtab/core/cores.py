"""The CPU budget: which tasks run on it, and with how many threads each."""

from heapq import heapify, heappop, heappush

from trimtab.core.commands import Command
from trimtab.core.model import DONE, HOST, ON_HOST, OVER, Quota, Run, Task
from trimtab.core.throttle import Throttle

#: About how long OpenBLAS's threads keep spinning after a call.
_POOL_SPIN_S = 0.1


class Cores:
    def __init__(self, total: int, kind: str, throttle: Throttle, out: list[Command]) -> None:
        self.total = total
        #: Below zero for a while if a run stops waiting for its children when no core is free.
        self.free = total
        #: Cores that runs hold only because nothing else wanted them when they started.
        self.lent = 0
        #: Tasks whose data is on the host, by priority. Finished ones are skipped.
        self.ready: list[tuple[int, Task]] = []
        #: The runs that hold cores: all but those waiting for their children.
        self.active: set[Run] = set()
        #: The name that costs are kept under, by number of threads.
        self.kinds = [f"{kind} x{threads}" for threads in range(total + 1)]
        self._throttle = throttle
        self._out = out

    @property
    def spare(self) -> int:
        """Cores that no task has asked for."""
        return self.free + self.lent - len(self.ready)

    @property
    def crowded(self) -> bool:
        """Tasks are waiting for cores that were lent."""
        return bool(self.lent and self.ready)

    def narrowest(self) -> int | None:
        """The fewest threads of any active run, which is the limit for a pool that all share."""
        return min([run.threads for run in self.active]) if self.active else None

    def push(self, task: Task) -> None:
        heappush(self.ready, (task.priority, task))

    def reorder(self) -> None:
        """Priorities have changed."""
        self.ready[:] = [(task.priority, task) for _, task in self.ready]
        heapify(self.ready)

    def start(self) -> None:
        ready, throttle = self.ready, self._throttle
        flexible = []
        while ready:
            task = ready[0][1]
            quota = task.work.quota
            if task.state is DONE or task.cause is not None:
                heappop(ready)
                if quota is not None:
                    self.unpark(quota)  # It may have been unparked in another's place.
                continue
            asked = task.work.cpus
            if task.progress is not None and task.progress.for_cpu is not None:
                asked = task.progress.for_cpu[2]
            threads = min(asked, self.total) if asked else 1
            if threads > self.free and (quota is None or quota.limit <= self.total):
                return
            heappop(ready)
            if quota is not None and quota.running >= (quota.limit or 2 * throttle.workers):
                heappush(quota.parked, (task.priority, task))
                continue
            if throttle.full and task.progress is None and throttle.holds(task):
                continue
            run = _next_run(task)
            run.threads = threads
            self.hold(run)
            self._out.append(run)
            if not asked:
                flexible.append(run)
        if self.free <= 0:
            return
        # Nothing else is ready, so the runs that start now share what is left.
        flexible = [run for run in flexible if not self._is_short_fan_out(run.task)]
        if flexible and (extra := self.free // len(flexible)):
            for run in flexible:
                run.threads += extra
                run.lent = extra
            self.free -= extra * len(flexible)
            self.lent += extra * len(flexible)

    def reuse_cores(self, run: Run) -> Run | None:
        """End `run` and start the next task on its cores, if `start` would do no more than that."""
        ready = self.ready
        if not ready or self.free < 0 or run.threads != 1 + run.lent:
            return None
        task = ready[0][1]
        if task.work.cpus or task.progress or task.state is DONE or task.cause is not None:
            return None
        if self.free or run.lent:
            # `start` lends spare cores to a lone task, unless it is a short fan-out.
            if len(ready) > 1 or (self.free and run.lent):
                return None
            if self._is_short_fan_out(task) == bool(run.lent):
                return None
        quota = run.task.work.quota
        if task.work.quota is not quota or (quota is not None and quota.parked):
            return None
        heappop(ready)
        task.runs, run.task.runs, run.state = 1, 0, OVER
        following = Run(task, HOST, 0, task.work.rows)
        following.threads, following.lent = run.threads, run.lent
        self.active.remove(run)
        self.active.add(following)
        return following

    def unpark(self, quota: Quota) -> None:
        if quota.parked:
            heappush(self.ready, heappop(quota.parked))

    def overdraw(self, task: Task) -> None:
        if (task.priority, task) in self.ready and task.cause is None:
            self.ready.remove((task.priority, task))
            heapify(self.ready)
            run = _next_run(task)
            run.threads = 1
            self.hold(run)
            self._out.append(run)

    def hold(self, run: Run) -> None:
        self.active.add(run)
        self.free -= run.threads

    def release(self, run: Run) -> None:
        self.active.remove(run)
        self.free += run.threads
        self.lent -= run.lent

    def reclaim_lent(self, run: Run) -> None:
        """Take back the cores that were lent to `run`."""
        self.free += run.lent
        self.lent -= run.lent
        run.threads -= run.lent
        run.lent = 0

    def _is_short_fan_out(self, task: Task) -> bool:
        """A short task with several successors. Extra threads would spin on cores they need."""
        work = task.work
        if len(task.successors) < 2 or work.family is None:
            return False
        if task.group is not None and task.group.known & ON_HOST:
            return task.group.seconds[HOST] < _POOL_SPIN_S
        times = (work.family.curve(self.kinds[n]).seconds(work.shape, work.size) for n in (1, -1))
        return any(seconds is not None and seconds < _POOL_SPIN_S for seconds in times)


def _next_run(task: Task) -> Run:
    task.runs += 1
    if task.work.quota is not None:
        task.work.quota.running += 1
    progress = task.progress
    if progress is None:
        return Run(task, HOST, 0, task.work.rows)
    if progress.for_cpu is not None:
        (start, rows, _), progress.for_cpu = progress.for_cpu, None
    elif progress.todo:
        first, stop = progress.todo[0]
        rows = min(stop - first, progress.cpu_rows or stop)
        start = progress.take(rows)
    else:
        start = rows = 0
    return Run(task, HOST, start, rows)
