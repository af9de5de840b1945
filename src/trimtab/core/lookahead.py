"""Looks at the unfinished tasks that use handles: how urgent each is, and how long all will take.

A task's urgency is its *level*, the length of the longest chain of tasks that begins with it. The
*area bound* is the time that all would take if they could be spread evenly over the devices. A
task's *lead* joins the two: it is how long before the graph's end the task should start.

`refresh` recomputes these for the whole graph. It is due only after a share of the tasks have
been added or have finished, so its amortised cost for each task is constant.
"""

from __future__ import annotations

import math
from operator import attrgetter

from trimtab.core.cores import Cores
from trimtab.core.memory import Gpu
from trimtab.core.model import DONE, HOST, Datum, Task
from trimtab.core.reuse import Reuse
from trimtab.core.task_groups import TINY_S, TaskGroup, TaskGroups

#: A group is left to the CPU if it gains less than this share of what GPUs gain on average.
_LOW_GAIN = 0.6
_MOST_GAIN = 1e6
#: The least work between two refreshes: a fixed part, and a part for each task in the graph. That
#: is about fifty times what a refresh takes.
_WORK_PER_REFRESH_S, _WORK_PER_TASK_S = 5e-3, 1e-4
#: The part for each task, when a group's time has drifted.
_WORK_PER_TASK_ON_DRIFT_S = 2e-5
_IDLE_GROUPS = 64
#: Reuse is judged from this many tasks, and each datum is uploaded at most this many times.
_SAMPLE, _RELOADS = 32, 8


class Lookahead:
    def __init__(self, cores: Cores, gpus: dict[int, Gpu]) -> None:
        self._cores, self._gpus = cores, gpus
        self.groups = TaskGroups(cores, gpus)
        self.reuse = Reuse(gpus)
        #: In program order. Finished ones stay until the next refresh.
        self._tasks: list[Task] = []
        self.unfinished = 0
        #: Their data. For a large graph, finding it at each refresh would miss the caches.
        self._data: dict[Datum, None] = {}
        #: A refresh is due once this many tasks, and this many seconds of them, have come or gone.
        self._tasks_to_go, self._seconds_to_go = 0, 0.0
        self.is_due = False
        #: How long the unfinished tasks would take if they could be spread evenly.
        self.area_bound = 0.0
        self._area_credit = 0

    def add(self, task: Task) -> None:
        self._tasks.append(task)
        self.unfinished += 1
        task.level = 0.0
        for use in task.uses:
            self._data[use.datum] = None
        group = self.groups.classify(task)
        if group is not None:
            if not group.period:
                self.refresh_soon()
            self.area_bound += group.area
            self._count(group)

    def remove(self, task: Task) -> None:
        self.unfinished -= 1
        if (group := task.group) is not None:
            group.unfinished -= 1
            task.group = None
            self.area_bound -= group.area
            self._count(group)
        if self.reuse.levels:
            self.reuse.finishing(task)
        if not self.unfinished:
            self.reuse.clear()
            self._tasks.clear()
            self._data.clear()
            self._tasks_to_go = 0
            if len(self.groups.all) > _IDLE_GROUPS:
                self.groups.all.clear()
        elif len(self._tasks) > 2 * self.unfinished + _IDLE_GROUPS:
            self._forget_finished()
        elif self._gpus:
            self._area_credit -= 1
            if self._area_credit < 0:
                self._balance()

    def reestimate(self, group: TaskGroup) -> None:
        runnable, known = group.runnable, group.known
        self.groups.estimate(group, self.unfinished)
        # Tiny tasks' times are mostly noise, and refreshing at each change would outweigh them.
        is_drift = bool(known) and (runnable, known) == (group.runnable, group.known)
        seconds = (
            min(self._seconds_to_go, _WORK_PER_TASK_ON_DRIFT_S * len(self._tasks))
            if is_drift
            else 0.0
        )
        self.refresh_soon(at_once=bool(runnable & ~group.runnable))
        self._seconds_to_go = seconds

    def refresh_soon(self, *, at_once: bool = False) -> None:
        """Costs or devices have changed, so the next refresh comes soon."""
        soon = (len(self._tasks) + 16 * len(self.groups.all)) // 64
        self._tasks_to_go, self._seconds_to_go = min(self._tasks_to_go, soon), 0.0
        self.is_due |= at_once

    def refresh(self) -> None:
        tasks = self._forget_finished()
        self._tasks_to_go, self.is_due = len(tasks) // 2, False
        self._seconds_to_go = _WORK_PER_REFRESH_S + _WORK_PER_TASK_S * len(tasks)
        self._expect_reuse(tasks[:_SAMPLE])
        self.groups.estimate_all(len(tasks))
        if self._gpus:
            self._rank(self._balance())
        for task in reversed(tasks):
            level = 0.0
            for successor in task.successors:
                if successor.level > level:
                    level = successor.level
            group = task.group
            task.level = task.path = level + (TINY_S if group is None else group.best_period)
        by_level = sorted(tasks, key=attrgetter("level"), reverse=True)
        if self._gpus:
            by_level = self._plan_memory(tasks, by_level)
            _set_leads(by_level)
        # These tasks' priorities are permuted by level, so that all other tasks keep theirs. A task
        # whose result has consumers stays in program order, since early results take memory.
        movable = [task for task in tasks if task.parent is None and not task.consumers]
        if len(movable) < len(tasks):
            by_level = [task for task in by_level if task.parent is None and not task.consumers]
        for task, place in zip(by_level, movable, strict=True):
            task.priority = place.order

    def _plan_memory(self, tasks: list[Task], by_level: list[Task]) -> list[Task]:
        """Returns the tasks in the order in which they are to run."""
        if not self.reuse.is_short(sum([datum.size for datum in self._data])):
            self.reuse.clear()
            return by_level
        serial = sum([group.unfinished * group.best_period for group in self.groups.all.values()])
        width = max(1.0, serial / (self.area_bound + TINY_S))
        keeps = self.reuse.choose_order(tasks, by_level, width)
        self.reuse.keep_order(keeps)
        if keeps:
            by_level = self._keep_order(tasks)
        self.reuse.note_uses(by_level)
        return by_level

    def _keep_order(self, tasks: list[Task]) -> list[Task]:
        """Give the tasks the levels that they would have in one chain, copies included."""
        level, per_byte = 0.0, min([gpu.upload.per_byte for gpu in self._gpus.values()])
        for task in reversed(tasks):
            group = task.group
            level += TINY_S if group is None else group.best_period + per_byte * group.nbytes
            task.level = level
        return tasks

    def _expect_reuse(self, tasks: list[Task]) -> None:
        """Lower an idle GPU's miss rate, which is out of date, if these tasks reuse their data."""
        idle = [gpu for gpu in self._gpus.values() if not gpu.runs]
        data = [use.datum for task in tasks for use in task.uses] if idle else []
        if total := sum(datum.size for datum in data):
            missed = sum(datum.size / max(1, datum.pending / _RELOADS) for datum in data)
            for gpu in idle:
                gpu.miss_rate = min(gpu.miss_rate, missed / total)

    def _count(self, group: TaskGroup) -> None:
        self._tasks_to_go -= 1
        self._seconds_to_go -= group.best_period
        if self._tasks_to_go < 0 and self._seconds_to_go <= 0:
            self.is_due = True

    def _forget_finished(self) -> list[Task]:
        self._tasks = [task for task in self._tasks if task.state is not DONE]
        self._data = {datum: None for datum in self._data if datum.pending}
        return self._tasks

    def _balance(self) -> list[tuple[float, float, float, TaskGroup]]:
        """Give the CPU the groups that gain least from GPUs, until both would end together.

        Returns each group's gain, its time on the GPUs, and the CPU's share of it.
        """
        self._area_credit = 4 * len(self.groups.all) + self.unfinished // 64
        cpu = gpus = 0.0
        either = []
        for group in self.groups.all.values():
            if group.unfinished and group.runnable:
                rates = group.rates(self._cores.total)
                on_cpu = group.unfinished / rates[HOST] if rates[HOST] else math.inf
                if rate := sum(rates[1:]):
                    gpus += group.unfinished / rate
                    either.append(
                        (on_cpu * rate / group.unfinished, on_cpu, group.unfinished / rate, group)
                    )
                elif on_cpu < math.inf:
                    cpu += on_cpu
        shares = []
        for gain, on_cpu, on_gpus, group in sorted(either, key=lambda each: each[0]):
            share = min(1.0, max(0.0, (gpus - cpu) / (on_cpu + on_gpus)))
            if share:
                cpu, gpus = cpu + share * on_cpu, gpus - share * on_gpus
            shares.append((min(gain, _MOST_GAIN), on_gpus, share, group))
        self.area_bound = max(cpu, gpus)
        _share_out(gpus, shares)
        return shares

    def _rank(self, shares: list[tuple[float, float, float, TaskGroup]]) -> None:
        total = sum(on_gpus for _, on_gpus, _, _ in shares)
        mean = sum(gain * on_gpus / total for gain, on_gpus, _, _ in shares)
        for gain, _, share, group in shares:
            group.is_left_to_cpu = share > 0.01 and gain < _LOW_GAIN * mean
            # The fractions give separate ranks to groups that differ in `is_left_to_cpu` or
            # `preferred`.
            group.rank = round(2 * math.log2(gain)) + 0.5 * (not group.is_left_to_cpu)
            group.rank += group.preferred / (4 << len(group.period))


def _share_out(seconds: float, shares: list[tuple[float, float, float, TaskGroup]]) -> None:
    """Divide the area bound among the tasks. Those that the CPU takes cost the GPUs less."""
    marginal = max([gain for gain, _, share, _ in shares if share], default=TINY_S)
    weights = [on_gpus * min(1.0, gain / marginal) for gain, on_gpus, _, _ in shares]
    scale = seconds / (sum(weights) or 1.0)
    for weight, (_, _, _, group) in zip(weights, shares, strict=True):
        group.area = scale * weight / group.unfinished


def _set_leads(by_level: list[Task]) -> None:
    """Tasks run in about the order of their levels, so all below a successor's come after it."""
    area = 0.0
    for task in reversed(by_level):
        group, after = task.group, 0.0
        for successor in task.successors:
            if successor.tail > after:
                after = successor.tail
        if group is not None:
            after += group.best_period
            area += group.area
        task.lead = after if after > task.path else task.path
        task.tail = area
