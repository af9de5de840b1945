"""Lets the tasks that only add to a datum run in any order, and at once.

Such tasks, if no other use of the datum comes between them, *contribute* to one `Sum`. Each takes a
free *term* as it becomes ready, and updates that. The first term is the datum itself. The others
are partial sums, which start from zeros and are made only for a worker that would otherwise idle.
"""

from heapq import heappop, heappush
from itertools import islice
from typing import Final

from trimtab.core.commands import Command, Redirect
from trimtab.core.cores import Cores
from trimtab.core.lookahead import Lookahead
from trimtab.core.memory import Gpu
from trimtab.core.model import DONE, HOST, ON_HOST, Datum, Sum, Task, Use

#: This many sums are looked at for an idle worker, which may be of no use to any.
_CANDIDATES: Final = 8
#: About how long it takes to add a partial sum, for each byte.
_MERGE_S: Final = 2e-10


class Sums:
    def __init__(
        self, cores: Cores, gpus: dict[int, Gpu], lookahead: Lookahead, out: list[Command]
    ) -> None:
        self._cores, self._gpus, self._lookahead, self._out = cores, gpus, lookahead, out
        #: Those that ready tasks are waiting for a term of; and those that have just got one.
        self.short: dict[Sum, None] = {}
        self.freed: list[Sum] = []

    def admit(self, task: Task) -> bool:
        """Give a ready task a term of each of its sums, or have it wait with none."""
        for total in task.sums:
            if not total.free:
                heappush(total.waiting, (task.priority, task))
                self.short[total] = None
                return False
        for total in task.sums:
            term = total.datum if total.datum in total.free else total.free[-1]
            total.free.remove(term)
            task.terms += (term,)
            if term is not total.datum:
                self._redirect(task, total.datum, term)
        return True

    def admit_waiting(self) -> list[Task]:
        admitted = []
        while self.freed:
            total = self.freed.pop()
            while total.free and total.waiting:
                task = heappop(total.waiting)[1]
                if task.state is not DONE and self.admit(task):
                    admitted.append(task)
            if not total.waiting:
                self.short.pop(total, None)
        return admitted

    def grow(self, spare_cores: int, *, is_queued: bool) -> bool:
        """Make a partial sum, if a worker is idle. `is_queued`: other tasks wait for a GPU."""
        idle = ON_HOST if spare_cores > 0 else 0
        for device, gpu in self._gpus.items():
            if not gpu.runs and gpu.lost is None:
                idle |= 1 << device
        for total in list(islice(self.short, _CANDIDATES)) if idle else []:
            waiting = total.waiting
            while waiting and waiting[0][1].state is DONE:
                heappop(waiting)
            if not waiting:
                del self.short[total]
                continue
            task = waiting[0][1]
            lacking = [each for each in task.sums if not each.free]
            if all(self._has_room(each) for each in lacking):
                if task.work.devices == ON_HOST:
                    is_useful = spare_cores >= min(max(1, task.work.cpus), self._cores.total)
                else:
                    is_useful = not is_queued and self._ends_sooner(task, total, idle)
                if is_useful and all(self._add_partial(each) for each in lacking):
                    break
            self.short[total] = self.short.pop(total)  # The others get their turn.
        return bool(self.freed)

    def release(self, task: Task) -> None:
        """A contribution has ended."""
        for index, term in enumerate(task.terms):
            task.sums[index].free.append(term)
            self.freed.append(task.sums[index])
        task.sums, task.terms = (), ()

    def close(self, total: Sum) -> bool:
        """Its last contribution has ended. True if its merge has partial sums to add."""
        merge = total.merge
        merge.sums = ()
        if total.datum.sum is total:
            total.datum.sum = None
        total.waiting.clear()
        self.short.pop(total, None)
        for partial in total.partials:
            partial.pending += 1
            partial.updates += 1
            merge.uses += (Use(partial, True, private=True),)
        return bool(total.partials)

    def _has_room(self, total: Sum) -> bool:
        workers = self._cores.total + len(self._gpus)
        return total.make is not None and len(total.partials) + 1 < workers

    def _add_partial(self, total: Sum) -> bool:
        partial = None if total.make is None else total.make()
        if partial is None:
            total.make = None
            return False
        total.partials.append(partial)
        total.free.append(partial)
        self.freed.append(total)
        return True

    def _ends_sooner(self, task: Task, total: Sum, idle: int) -> bool:
        """Whether an `idle` device would be done, copies included, before the waiting tasks are."""
        devices = idle & task.work.devices
        group = self._lookahead.groups.classify(task) if devices else None
        if group is None:
            return devices != 0
        if not group.period:
            self._lookahead.reestimate(group)
        size, back = total.datum.size, 0.0
        if not total.datum.valid & ON_HOST:  # The merge brings it home.
            holder = self._gpus[total.datum.valid.bit_length() - 1]
            back = holder.download.per_byte
        for device, seconds in enumerate(group.seconds):
            if (devices & group.runnable) >> device & 1:
                per_byte = _MERGE_S + back
                if device != HOST:
                    if not group.known:
                        return True
                    gpu = self._gpus[device]
                    per_byte += gpu.upload.per_byte + gpu.download.per_byte
                if seconds + per_byte * size < (len(total.waiting) + 1) * min(group.seconds):
                    return True
        return False

    def _redirect(self, task: Task, datum: Datum, partial: Datum) -> None:
        task.uses = tuple([Use(partial, *u[1:]) if u.datum is datum else u for u in task.uses])
        datum.pending -= 1
        datum.updates -= 1
        partial.pending += 1
        partial.updates += 1
        self._out.append(Redirect(task, datum, partial))
