"""A graph's ready tasks, indexed so that each device can find its best one quickly.

Every task is in one *bucket*, with the tasks that gain about as much from a GPU. It is also in a
heap, by score, for each GPU that its group prefers.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict, deque
from heapq import heapify, heappop, heappush, heapreplace
from itertools import islice
from typing import Final

from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Datum, Task
from trimtab.core.task_groups import TaskGroup

#: A second of copying weighs as much as this many seconds of a task's level.
COPY_WEIGHT: Final = 10.0
#: When a datum comes to a GPU, this many of the tasks that want it are scored anew.
_RESCORED = 8
_MAX_LOCAL = 64
#: Moving data that a task updates counts its way back this often, since later updates follow it.
_RETURNS = 2

Item = tuple[float, int, Task, TaskGroup]


class Ready:
    def __init__(self, gpus: dict[int, Gpu]) -> None:
        self._gpus = gpus
        #: Each task, with its bucket and its item there.
        self.tasks: dict[Task, tuple[list[Item], Item]] = {}
        #: One for each `TaskGroup.rank`, in that order. Each is sorted by `Task.lead`.
        self.buckets: list[list[Item]] = []
        self._ranks: list[float] = []
        #: What they add to the area bound.
        self.area = 0.0
        #: For each GPU, the tasks that suit it, by score. An item may be out of date.
        self._heaps: dict[Gpu, list[Item]] = {}
        #: For each device, tasks that it is slow at, but whose data it has. Some may have gone.
        self._local: defaultdict[int, deque[Item]] = defaultdict(lambda: deque(maxlen=_MAX_LOCAL))

    def add_gpu(self, gpu: Gpu) -> None:
        self._heaps[gpu] = []

    def add(self, task: Task, group: TaskGroup) -> None:
        ranks = self._ranks
        index = bisect_left(ranks, group.rank)
        if index == len(ranks) or ranks[index] != group.rank:
            ranks.insert(index, group.rank)
            self.buckets.insert(index, [])
        bucket, item = self.tasks[task] = self.buckets[index], (task.lead, -task.order, task, group)
        insort(bucket, item)
        self.area += group.area
        for use in task.uses:
            datum = use.datum
            datum.wanted_by[task] = group
            is_elsewhere = use.writes and not datum.valid & group.preferred
            if is_elsewhere and datum.size * len(task.uses) >= group.nbytes:
                self._local[datum.valid.bit_length() - 1].append(item)
        if not group.is_left_to_cpu:
            for gpu, heap in self._heaps.items():
                if group.preferred >> gpu.device & 1:
                    heappush(heap, (self.score(task, gpu), task.order, task, group))

    def remove(self, task: Task) -> None:
        bucket, item = self.tasks.pop(task)
        self.area -= item[3].area
        del bucket[bisect_left(bucket, item)]
        for use in task.uses:
            del use.datum.wanted_by[task]
        if not self.tasks:
            self.area = 0.0
            self._local.clear()
            for heap in self._heaps.values():
                heap.clear()

    def clear(self) -> list[Task]:
        tasks = list(self.tasks)
        for task in tasks:
            for use in task.uses:
                use.datum.wanted_by.clear()
        self.tasks, self.buckets, self._ranks, self.area = {}, [], [], 0.0
        self._local.clear()
        self._heaps = {gpu: [] for gpu in self._gpus.values()}
        return tasks

    def arriving(self, datum: Datum, gpu: Gpu) -> None:
        heap = self._heaps[gpu]
        for task, group in islice(datum.wanted_by.items(), _RESCORED):
            if not group.is_left_to_cpu:
                heappush(heap, (self.score(task, gpu), task.order, task, group))

    def best(self, gpu: Gpu) -> Item | None:
        heap, tasks, bit = self._heaps[gpu], self.tasks, 1 << gpu.device
        if len(heap) > 8 * len(tasks) + 64:
            heap[:] = {item[2]: item for item in sorted(heap)[::-1] if item[2] in tasks}.values()
            heapify(heap)
        while heap:
            score, order, task, group = item = heap[0]
            if task not in tasks or not group.preferred & bit:
                heappop(heap)
            elif (fresh := self.score(task, gpu)) > score:
                heapreplace(heap, (fresh, order, task, group))
            else:
                return item
        return None

    def next_local(self, device: int) -> Item | None:
        """A task whose data `device` has. They rotate, so that a declined one hides no others."""
        items = self._local[device]
        while items:
            if (item := items.popleft())[2] in self.tasks:
                items.append(item)
                return item
        return None

    def skip_best(self, gpu: Gpu) -> None:
        """Take the best task off a GPU's list, until more of its data comes there."""
        heappop(self._heaps[gpu])

    def score(self, task: Task, gpu: Gpu) -> float:
        """Lower is better: the task's level is high, and little has to be copied for it."""
        replicas, seconds = gpu.replicas, 0.0
        for use in task.uses:
            datum = use.datum
            if datum not in replicas:
                rate = gpu.upload.per_byte
                if not datum.valid & ON_HOST:
                    holder = self._gpus[datum.valid.bit_length() - 1]
                    rate += 0.0 if holder.forwards(use, gpu.device) else holder.download.per_byte
                if use.writes:
                    rate += _RETURNS * gpu.download.per_byte
                seconds += rate * datum.size
        return COPY_WEIGHT * seconds - task.level
