"""Chooses devices, as late as possible, for the tasks that `Dispatch` does not take.

Those are lone calls, split calls, nested tasks, and tasks that have run out of memory.
"""

import math
from collections.abc import Callable
from heapq import heappop, heappush

from trimtab.core import offers, shortage, sizing
from trimtab.core.commands import Command, Detour, Refuse
from trimtab.core.cores import Cores
from trimtab.core.costs import Family
from trimtab.core.memory import Gpu
from trimtab.core.model import CARD_LOST, DONE, HOST, NO_ROOM, ON_HOST, QUEUED, Run, Task
from trimtab.core.throttle import Throttle

#: A split call that has lost its GPU memory runs on the CPU in pieces of one in this many rows.
_CPU_FALLBACK_PIECES = 16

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
        #: Ready tasks by priority, in a queue for each family and device mask.
        self.queues: dict[tuple[Family | None, int], Queue] = {}
        #: Tasks that wait for other processes to free memory, and until when.
        self.waiting: dict[Task, float] = {}
        self._queued: set[Task] = set()
        #: While placing: an earlier task has found no device.
        self._is_anyone_ahead = False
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
            self._is_anyone_ahead |= bool(queue)
        self._is_anyone_ahead = False

    def _place(self, task: Task, queued: int, now: float) -> bool:
        """Give out as much of `task` as devices can take now. True if it leaves its queue."""
        work, progress = task.work, task.progress
        # Tested directly, the compiled core would take `cause` to stay None from here on.
        is_over = task.state is DONE or task.cause is not None
        if is_over or work.devices == ON_HOST:
            return True
        if progress is None and self._throttle.full and self._throttle.holds(task):
            return True
        allowed = [gpu for gpu in self._gpus.values() if work.devices >> gpu.device & 1]
        while progress is None or (progress.todo and not progress.needs_whole):
            if work.serial and progress is not None and (task.runs or progress.has_cpu_piece):
                return self._leaves_queue(task)
            fitting = [
                gpu
                for gpu in allowed
                if not gpu.lost and sizing.minimum(task, gpu) <= gpu.room(task)
            ]
            if not fitting:
                return self._no_room(task, allowed, now)
            if progress is not None and progress.probing and task.runs > progress.has_cpu_piece:
                return self._leaves_queue(task)  # One retry at a time, so a shortage fails once.
            backlog = (queued - 1) * work.rows + (progress.rows_left if progress else work.rows)
            made = self._offers(task, fitting, queued, now)
            offer = offers.choose(task, made, backlog)
            in_pieces = progress is not None and made[0].rows < work.rows
            if offer is None and progress is not None and in_pieces and work.devices & ON_HOST:
                offer = offers.cpu_piece(task, self._cores, made, progress.rows_left, self._gpus)
            if offer is None:
                return False
            if offer.device != HOST:
                self._bind(task, offer)
            elif offer.rows < work.rows:
                progress = task.track()
                progress.for_cpu = (progress.take(offer.rows), offer.rows, offer.threads)
                progress.has_cpu_piece, task.why = True, offer.why
                self._to_cpu(task)
            else:
                task.why = offer.why
                self._to_cpu(task)
                return True
            progress = task.progress
            # Going to the CPU fails a task whose data turns out to be damaged.
            if progress is None or task.cause is not None:
                break
        return True

    def _leaves_queue(self, task: Task) -> bool:
        """Whether a task that has to wait for its own runs leaves its queue until one has ended.

        It must if one of its runs waits for nested tasks, which may be behind it in the queue.
        """
        on_gpus = (run for gpu in self._gpus.values() for run in gpu.runs)
        runs = [run for run in (*self._cores.active, *on_gpus) if run.task is task]
        return task.runs > sum(not run.children for run in runs)

    def _offers(
        self, task: Task, fitting: list[Gpu], queued: int, now: float
    ) -> list[offers.Offer]:
        work, made = task.work, []
        for gpu in fitting:
            rows = sizing.next_rows(task, gpu, len(fitting))
            offer = offers.from_gpu(task, gpu, rows, self._gpus, now)
            offer.free &= not self._is_kept_for_children(task, gpu)
            # Or tasks that share the card would never all be gone, to let that one in.
            offer.free &= gpu.has_free_slot or not self._is_anyone_ahead
            made.append(offer)
        whole = [offer for offer in made if offer.rows == work.rows]
        if whole and work.devices & ON_HOST:
            threads = self._cores.spare // queued
            whole.append(offers.from_cpu(task, self._cores, work.rows, threads, self._gpus))
        return whole or made

    def _is_kept_for_children(self, task: Task, gpu: Gpu) -> bool:
        """While a run waits for its children, new work would only take their memory."""
        return task.parent is None and bool(gpu.parents()) and self._anything_runs()

    def _anything_runs(self) -> bool:
        on_gpus = any(gpu.is_working for gpu in self._gpus.values())
        return on_gpus or bool(self._cores.active or self._cores.ready)

    def _bind(self, task: Task, offer: offers.Offer) -> None:
        gpu, start = self._gpus[offer.device], 0
        if offer.rows < task.work.rows or task.progress is not None:
            progress = task.track()
            progress.waiting_since, progress.is_paging = None, offer.paged
            progress.sizes[gpu.device] = offer.rows
            start = progress.take(offer.rows)
        run = Run(task, gpu.device, start, offer.rows)
        run.state = QUEUED
        run.plan = sizing.plan(task, gpu, offer.rows, paged=offer.paged, shared=offer.width > 1)
        run.plan.seconds = None if offer.body is None else offer.period / offer.width
        run.plan.why = offer.why
        if task.work.family is not None:
            task.work.family.note(task.work.numbers)
        task.runs += 1
        gpu.runs.append(run)
        gpu.dirty = True

    def _no_room(self, task: Task, allowed: list[Gpu], now: float) -> bool:
        progress = task.track()
        if task.runs or progress.has_cpu_piece:
            return self._leaves_queue(task)  # Its pieces in flight may still give rows back.
        if all(gpu.lost for gpu in allowed):
            if task.work.devices & ON_HOST:
                task.why = CARD_LOST
                self._to_cpu(task)
            else:
                self._out.append(Refuse(task, allowed[0].device, 0, 0, 0.0))
            return True
        allowed = [gpu for gpu in allowed if not gpu.lost]
        fits_later = any(sizing.minimum(task, gpu) <= gpu.capacity for gpu in allowed)
        # Wait only while something runs. Otherwise the runs that hold the memory may be waiting
        # for this very task.
        if fits_later and task.parent is None and self._anything_runs():
            return False
        if progress.waiting_since is None:
            progress.waiting_since = now
        way = shortage.way_on(task, allowed, self._cores, self._gpus, now)
        gpu = way.gpu
        needed, room = sizing.minimum(task, gpu), gpu.room(task)
        deadline = progress.waiting_since + way.patience
        if task.work.wait is None:
            deadline = max(deadline, gpu.grace_deadline(now))
        if way.could_fit and now < deadline:
            self.waiting[task] = deadline
            self._out.append(Detour(task, "wait", gpu.device, needed, room))
        elif way.paged is not None:
            gpu = self._gpus[way.paged.device]
            if not way.paged.free or self._is_kept_for_children(task, gpu):
                return False
            needed, room = sizing.minimum(task, gpu), max(0, gpu.room(task))
            self._out.append(Detour(task, "page", gpu.device, needed, room))
            self._bind(task, way.paged)
        elif task.work.devices & ON_HOST:
            self._out.append(Detour(task, "cpu", gpu.device, needed, room))
            task.why = NO_ROOM
            known = max(0, needed - sizing.arguments(task, gpu, 1))
            progress.cpu_fallback = (known, sizing.working(task, gpu, task.work.rows))
            if way.could_fit and progress.rows_done:
                # A little at a time, so that the rest can go back to the GPU.
                some = max(1, task.work.rows // _CPU_FALLBACK_PIECES)
                progress.cpu_rows = min(some, progress.cpu_rows or some)
            self._to_cpu(task)
        else:
            self._out.append(Refuse(task, gpu.device, needed, room, now - progress.waiting_since))
        return True
