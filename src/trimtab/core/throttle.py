"""Keeps producers from running far ahead of their consumers.

A result is *live* while unfinished tasks need it. While live results are small, anything may run.
Once they exceed a limit, a task that would add one waits, unless program order needs it soon.
So memory stays near what running the program in order would take, and a window of tasks still
runs in parallel. The tasks that one run submits count as a program of their own.
"""

import math
from heapq import heappop, heappush

from trimtab.core.model import DONE, Run, Task

_MAX_LIVE_BYTES = 16 << 20
_WINDOW_PER_WORKER = 4


class Throttle:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.live_results: set[Task] = set()
        self.bytes = 0
        self.full = False
        #: For each program, its held tasks by when they are needed.
        self.held: dict[Run | None, list[tuple[int, int, Task]]] = {}
        #: For each program, the consumers of live results in order. Finished ones are skipped.
        self._consumers: dict[Run | None, list[tuple[int, Task]]] = {}
        self._listed: set[Task] = set()
        self._let_through: Task | None = None

    def finishing(self, task: Task) -> None:
        """Call while `task` is still linked to the graph."""
        if task.result_bytes and task.consumers:
            self.add(task, task.successors)
        if self.live_results:
            for producer in task.inputs:
                if producer in self.live_results and producer.consumers == 1:
                    self.live_results.remove(producer)
                    self.bytes -= producer.result_bytes
            if not self.live_results:
                # Nothing else would look at these again, and a task keeps its exception alive.
                self._consumers.clear()
                self._listed.clear()
                self._let_through = None
            self._measure()

    def holds(self, task: Task) -> bool:
        """Take `task` if it has to wait. Only ask while `full` is true."""
        if not task.consumers or task is self._let_through:
            return False
        if any(p in self.live_results and p.consumers == 1 for p in task.inputs):
            return False  # It frees about as much as it adds.
        # A source is needed when its first successor is, however early it was submitted.
        needed = task.order if task.inputs else task.successors[0].order
        if needed <= self._horizon(task.parent):
            return False
        heappush(self.held.setdefault(task.parent, []), (needed, task.order, task))
        return True

    def release(self) -> list[Task]:
        """The held tasks whose turn has come."""
        released: list[Task] = []
        for program, held in list(self.held.items()):
            horizon = self._horizon(program)
            while held and (
                held[0][0] <= horizon or (not self.full and len(released) < self.workers)
            ):
                released.append(heappop(held)[2])
            if not held:
                del self.held[program]
        return released

    def force(self) -> Task:
        """The next held task, for when nothing else can run."""
        program, held = next(reversed(self.held.items()))
        self._let_through = heappop(held)[2]
        if not held:
            del self.held[program]
        return self._let_through

    def add(self, producer: Task, consumers: list[Task]) -> None:
        """Note that `consumers` need the result of `producer`, which has finished."""
        if producer not in self.live_results:
            self.live_results.add(producer)
            self.bytes += producer.result_bytes
        for consumer in consumers:
            if consumer not in self._listed:
                self._listed.add(consumer)
                heappush(
                    self._consumers.setdefault(consumer.parent, []), (consumer.order, consumer)
                )
        self._measure()

    def _measure(self) -> None:
        self.full = self.bytes > _MAX_LIVE_BYTES and len(self.live_results) > self.workers
        for program, consumers in list(self._consumers.items()):
            while consumers and consumers[0][1].state is DONE:
                self._listed.remove(heappop(consumers)[1])
            if not consumers:
                del self._consumers[program]

    def _horizon(self, program: Run | None) -> float:
        self._measure()
        consumers = self._consumers.get(program)
        return consumers[0][0] + _WINDOW_PER_WORKER * self.workers if consumers else math.inf
