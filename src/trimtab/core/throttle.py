"""Keeps producers from running far ahead of their consumers.

Results that unfinished tasks still need are the *stock*. While it is small, anything may run.
Once it is full, a task that would add to it waits unless it is needed soon, in program order.
So memory stays near what running the program in order would take, and a window of tasks still
runs in parallel.
"""

from heapq import heappop, heappush

from trimtab.core.model import DONE, Task

_STOCK_BYTES = 16 << 20
_WINDOW_PER_WORKER = 4


class Throttle:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.stock: set[Task] = set()
        self.bytes = 0
        self.full = False
        #: Held tasks, by when they are needed.
        self.held: list[tuple[int, int, Task]] = []
        #: Consumers of the stock, by program order. Finished ones are skipped.
        self._consumers: list[tuple[int, Task]] = []
        self._listed: set[Task] = set()
        self._let_through: Task | None = None

    def added(self, task: Task) -> None:
        for producer in task.inputs:
            if producer.result_bytes and producer.state is DONE:
                self._stock(producer, [task])

    def finishing(self, task: Task) -> None:
        """Call while `task` is still linked to the graph."""
        if task.result_bytes and task.consumers:
            self._stock(task, task.successors)
        if self.stock:
            for producer in task.inputs:
                if producer in self.stock and producer.consumers == 1:
                    self.stock.remove(producer)
                    self.bytes -= producer.result_bytes
            self._measure()

    def holds(self, task: Task) -> bool:
        """Take `task` if it has to wait. Only ask while the stock is full."""
        if not task.consumers or task.priority < 0 or task is self._let_through:
            return False
        if any(p in self.stock and p.consumers == 1 for p in task.inputs):
            return False  # It frees about as much as it adds.
        # A source is needed when its first successor is, however early it was submitted.
        needed = task.order if task.inputs else task.successors[0].order
        if needed <= self._horizon():
            return False
        heappush(self.held, (needed, task.order, task))
        return True

    def release(self) -> list[Task]:
        """The held tasks whose turn has come."""
        released: list[Task] = []
        horizon = self._horizon()
        while self.held:
            room = not self.full and len(released) < self.workers
            if not room and self.held[0][0] > horizon:
                break
            released.append(heappop(self.held)[2])
        return released

    def force(self) -> Task:
        """The next held task, for when nothing else can run."""
        self._let_through = heappop(self.held)[2]
        return self._let_through

    def _stock(self, producer: Task, consumers: list[Task]) -> None:
        if producer not in self.stock:
            self.stock.add(producer)
            self.bytes += producer.result_bytes
        for consumer in consumers:
            if consumer not in self._listed:
                self._listed.add(consumer)
                heappush(self._consumers, (consumer.order, consumer))
        self._measure()

    def _measure(self) -> None:
        self.full = self.bytes > _STOCK_BYTES and len(self.stock) > self.workers
        while self._consumers and self._consumers[0][1].state is DONE:
            self._listed.remove(heappop(self._consumers)[1])

    def _horizon(self) -> int:
        self._measure()
        earliest = self._consumers[0][0] if self._consumers else 0
        return earliest + _WINDOW_PER_WORKER * self.workers
