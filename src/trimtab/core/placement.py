"""Hands the tasks that could use a GPU to a device, as late as possible."""

import math
from collections.abc import Callable
from heapq import heappop, heappush

from trimtab.core import offers, recovery, sizing
from trimtab.core.commands import Command, Detour, Refuse
from trimtab.core.cores import Cores
from trimtab.core.costs import Family
from trimtab.core.memory import Gpu
from trimtab.core.model import DONE, HOST, ON_HOST, QUEUED, Run, Task
from trimtab.core.throttle import Throttle

Queue = list[tuple[int, Task]]


class Placement:
    def __init__(
        self,
        cores: Cores,
        gpus: dict[int, Gpu],
        throttle: Throttle,
        to_cpu: Callable[[Task], None],
        out: list[Command],
    ) -> None:
        #: Ready tasks by priority, in one queue for each sort of work. Only heads are looked at.
        self.queues: dict[tuple[Family | None, int], Queue] = {}
        #: Tasks that wait for other processes to free memory, and until when.
        self.waiting: dict[Task, float] = {}
        self._queued: set[Task] = set()
        self._cores = cores
        self._gpus = gpus
        self._throttle = throttle
        self._to_cpu = to_cpu
        self._out = out

    def push(self, task: Task) -> None:
        if task not in self._queued:
            self._queued.add(task)
            self.waiting.pop(task, None)
            queue = self.queues.setdefault((task.work.family, task.work.devices), [])
            heappush(queue, (task.priority, task))

    def wake(self, now: float = math.inf) -> None:
        """Look again at the waiting tasks whose time is up; by default, at all of them."""
        for task in [task for task, deadline in self.waiting.items() if deadline <= now]:
            self.push(task)

    def place(self, now: float) -> None:
        for key, queue in sorted(self.queues.items(), key=lambda item: item[1][0][0]):
            while queue and self._place(queue[0][1], len(queue), now):
                self._queued.remove(heappop(queue)[1])
            if not queue:
                del self.queues[key]

    def _place(self, task: Task, backlog: int, now: float) -> bool:
        """Give out as much of `task` as devices can take now. True if it leaves its queue."""
        if task.state is DONE or task.cause is not None:
            return True
        if self._throttle.full and task.progress is None and self._throttle.holds(task):
            return True
        allowed = [gpu for gpu in self._gpus.values() if task.work.devices >> gpu.device & 1]
        while True:
            fitting = [gpu for gpu in allowed if sizing.minimum(task, gpu) <= gpu.room(task.uses)]
            if not fitting:
                return self._no_room(task, allowed, now)
            if task.progress is not None and task.progress.probing and task.runs:
                return False  # One probe at a time, so that one shortage is one failure.
            offer = offers.choose(task, self._offers(task, fitting, backlog, now), backlog)
            if offer is None:
                return False
            if offer.device == HOST:
                self._to_cpu(task)
                return True
            self._bind(task, offer)
            if task.progress is None or not task.progress.todo:
                return True

    def _offers(
        self, task: Task, fitting: list[Gpu], backlog: int, now: float
    ) -> list[offers.Offer]:
        made = []
        for gpu in fitting:
            offer = offers.from_gpu(task, gpu, sizing.next_rows(task, gpu), self._gpus, now)
            # While a run waits for its children, new work would only take their memory.
            if task.priority >= 0 and gpu.parents() and self._anything_runs():
                offer.free = False
            made.append(offer)
        whole = [offer for offer in made if offer.rows == task.work.rows]
        if not whole:
            return made
        if task.work.devices & ON_HOST:
            whole.append(offers.from_cpu(task, self._cores, backlog, self._gpus))
        return whole

    def _anything_runs(self) -> bool:
        on_gpus = any(len(gpu.runs) > len(gpu.parents()) for gpu in self._gpus.values())
        return on_gpus or bool(self._cores.active or self._cores.ready)

    def _bind(self, task: Task, offer: offers.Offer) -> None:
        gpu, start = self._gpus[offer.device], 0
        if offer.rows < task.work.rows or task.progress is not None:
            progress = task.track()
            progress.waiting_since = None
            start, stop = progress.todo.pop(0)
            if start + offer.rows < stop:
                progress.todo.insert(0, (start + offer.rows, stop))
        run = Run(task, gpu.device, start, offer.rows)
        run.state = QUEUED
        run.plan = sizing.plan(task, gpu, offer.rows)
        run.plan.seconds = offer.body
        task.runs += 1
        gpu.runs.append(run)

    def _no_room(self, task: Task, allowed: list[Gpu], now: float) -> bool:
        if task.runs:
            return False  # Its pieces in flight may still give rows back.
        if task.priority >= 0 and any(sizing.minimum(task, g) <= g.capacity for g in allowed):
            return False  # It fits once the runs that wait for children are done.
        progress = task.track()
        if progress.waiting_since is None:
            progress.waiting_since = now
        hopeful = [
            gpu
            for gpu in allowed
            if sizing.minimum(task, gpu) <= gpu.room(task.uses) + gpu.ceiling - gpu.capacity
        ]
        gpu = max(hopeful or allowed, key=lambda gpu: gpu.capacity)
        needed, room = sizing.minimum(task, gpu), gpu.room(task.uses)
        deadline = progress.waiting_since + recovery.patience(task, self._gain(task, gpu, now))
        if hopeful and now < deadline:
            self.waiting[task] = deadline
            self._out.append(Detour(task, "wait", gpu.device, needed, room))
        elif task.work.devices & ON_HOST:
            self._out.append(Detour(task, "cpu", gpu.device, needed, room))
            self._to_cpu(task)
        else:
            self._out.append(Refuse(task, gpu.device, needed, room, now - progress.waiting_since))
        return True

    def _gain(self, task: Task, gpu: Gpu, now: float) -> float:
        """Seconds that `gpu` is known to save over the CPU."""
        on_gpu = offers.from_gpu(task, gpu, task.work.rows, self._gpus, now)
        on_cpu = offers.from_cpu(task, self._cores, 1, self._gpus)
        if on_gpu.body is None or on_cpu.body is None:
            return 0.0
        return on_cpu.seconds - on_gpu.seconds
