"""Plans a graph's use of GPU memory, when its data does not all fit.

Going by level takes a graph breadth first, and so may upload every datum again at each step. A
program that was written to reuse what is resident, by blocks or in a wavefront, then does better in
its own order. `Reuse` compares the two orders, and tells eviction when each datum is needed next.
"""

from __future__ import annotations

from collections import OrderedDict

from trimtab.core.memory import Gpu
from trimtab.core.model import Datum, Task

#: On one device, program order is kept if it uploads at most this share of what level order does.
_GAIN = 0.8
#: Eviction knows the next uses, so it does about as well as LRU would with this much more room.
_FORESIGHT = 1.25
#: The search for replicas that nothing needs ends after this many that are needed.
_SEARCHED = 16


class Reuse:
    def __init__(self, gpus: dict[int, Gpu]) -> None:
        self._gpus = gpus
        #: While memory is short: the levels of the unfinished tasks on each datum, lowest first.
        self.levels: dict[Datum, list[float]] = {}
        #: What a task uploads on average, in program order.
        self._bytes_per_task = 0

    def is_short(self, nbytes: int) -> bool:
        """Whether that much data is too much for some GPU."""
        return 0 < min(self._budgets(), default=0) < nbytes

    def choose_order(self, tasks: list[Task], by_level: list[Task], width: float) -> bool:
        """True if program order is to be kept. It must save more if `width` devices could work."""
        room = int(_FORESIGHT * sum(self._budgets()))
        in_order = _uploads(tasks, room)
        # Near its end a graph saves little, but what is resident still suits the order so far.
        share = 1.0 if any(gpu.keeps_order for gpu in self._gpus.values()) else _GAIN
        if in_order * width > share * _uploads(by_level, room):
            return False
        self._bytes_per_task = in_order // len(tasks)
        return True

    def note_uses(self, by_level: list[Task]) -> None:
        levels = self.levels
        levels.clear()
        for task in reversed(by_level):
            for use in task.uses:
                if (found := levels.get(use.datum)) is None:
                    levels[use.datum] = [task.level]
                else:
                    found.append(task.level)

    def finishing(self, task: Task) -> None:
        for use in task.uses:
            if (found := self.levels.get(use.datum)) is not None:
                found.pop()
                if not found:
                    del self.levels[use.datum]

    def clear(self) -> None:
        self.levels.clear()
        self.keep_order(False)

    def keep_order(self, keeps: bool) -> None:
        for gpu in self._gpus.values():
            gpu.keeps_order = keeps

    def is_too_early(self, task: Task, gpu: Gpu) -> bool:
        """Out of its turn, a task may only take memory that is free or that nothing needs."""
        if not gpu.runs:
            return False
        skipped = task.order - min([run.task.order for run in gpu.runs]) - len(gpu.runs)
        lacking = sum([use.datum.size for use in task.uses if use.datum not in gpu.replicas])
        if skipped <= 0 or not lacking:
            return False
        lacking += skipped * self._bytes_per_task + gpu.stored - gpu.replica_room
        needed = 0
        for datum, size in gpu.replicas.items():
            if lacking <= 0 or needed > _SEARCHED:
                break
            if datum.pending:
                needed += 1
            else:
                lacking -= size
        return lacking > 0

    def _budgets(self) -> list[int]:
        return [gpu.replica_room for gpu in self._gpus.values() if not gpu.lost]


def _uploads(tasks: list[Task], room: int) -> int:
    """The bytes that running them in turn would upload, if the least recently used made way."""
    resident: OrderedDict[Datum, int] = OrderedDict()
    total = stored = 0
    for task in tasks:
        for use in task.uses:
            datum = use.datum
            if datum in resident:
                resident.move_to_end(datum)
                continue
            resident[datum] = size = datum.size
            total, stored = total + size, stored + size
            while stored > room:
                stored -= resident.popitem(last=False)[1]
    return total
