"""Chooses, for each device that has room, which of a graph's ready tasks it takes.

A GPU takes the task with the best score (`Ready.score`) among the groups that prefer it. The CPU,
and a GPU that no group prefers, *steal* the tasks that they are relatively best at, but only those
with enough slack that the graph ends no later. No device takes a task whose data costs more to move
than the move saves.

The critical path should wait neither for copies nor behind other tasks. So when a GPU takes a task
on it, the successor is *expected* there: its data is prefetched, and no lesser task is queued.

The *horizon* is how long the rest of the graph is expected to take: the greater of its area bound
and its critical path.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from trimtab.core import sizing
from trimtab.core.cores import Cores
from trimtab.core.lookahead import Lookahead
from trimtab.core.memory import Gpu
from trimtab.core.model import FASTEST, HOST, ON_HOST, QUEUED, RELIEF, TRIAL, Plan, Run, Task
from trimtab.core.ready import COPY_WEIGHT, Ready
from trimtab.core.task_groups import TaskGroup

#: Runs on a GPU at once. With more its copies start sooner, but an urgent task waits longer.
_DEPTH, _URGENT_DEPTH = 3, 2
#: The horizon is a lower bound, which a graph overruns. So a chain is taken to fit in it if this
#: share of the chain does.
_CHAIN_SHARE = 0.8
#: A task whose path is over this share of the horizon has its data prefetched. Over the second, it
#: is critical, and the GPU that runs its predecessor is kept free for it.
_PREFETCHED, _CRITICAL = 0.4, 0.8
#: When a core and a GPU are about as fast, a second of copying weighs this much more than waiting.
_COPY_PRICE = 6.0
#: How many tasks of each bucket a device considers stealing.
_STEAL_CANDIDATES = 2
#: A slow device's task may last this many times the horizon, scaled by the device's share of the
#: throughput. So a device with 1% of the throughput can delay the graph by 3% at most.
_RISK = 3.0
#: What calibrating a group on a device may cost: a share of the horizon; a larger share if the task
#: has slack; and, for a task on the critical path, a share of the group's remaining time (at most
#: two seconds more than the first).
_TRIAL, _SLACK_TRIAL, _CRITICAL_TRIAL = 0.02, 0.25, 0.2
#: A slow GPU is timed again with a task that takes this share of the time that it has been idle.
_RECALIBRATE = 0.05
#: Each other user of a datum bears this share of its copy.
_SHARING = 0.3
#: This share of what a datum's later updates would save may go on moving it.
_REPAID = 0.1
#: This share of the time of a datum's later updates may go on moving it from a busy to an idle GPU.
_REBALANCED = 0.3
#: An idle device may spend this share of the waiting work's time on copies, to take some over.
_RELIEF = 0.1


class Copies(NamedTuple):
    """The seconds of copying that running a task on some device takes."""

    before: float
    #: To bring back what it writes.
    after: float
    #: `before`, less the shares of the other tasks that will read the same data.
    own: float
    #: The part of `before` for data that it writes, and the fewest pending updates of that data.
    written: float
    updates: int


class Dispatch:
    def __init__(
        self,
        lookahead: Lookahead,
        cores: Cores,
        gpus: dict[int, Gpu],
        to_cpu: Callable[[Task], None],
    ) -> None:
        self._lookahead, self._cores, self._gpus, self._to_cpu = lookahead, cores, gpus, to_cpu
        self.ready = Ready(gpus)
        #: Something has happened that may give a device a task.
        self.dirty = False
        #: When the longest chain that has been started is expected to end.
        self._path_end = 0.0
        #: Within `place`: the time, and how long all the work is expected to take from then.
        self._now = self._horizon = 0.0
        self._spare_cores = 0

    def take(self, task: Task) -> bool:
        """Queue a ready task. False if it is left to `Placement`, as split and nested ones are."""
        work = task.work
        if work.rows > 1 or task.progress or task.parent or task.consumers:
            return False
        is_alone = self._lookahead.unfinished < 2 and not task.level  # Not a graph's last task.
        if is_alone or not (group := self._lookahead.groups.classify(task)):
            return False
        if not group.period:
            self._lookahead.reestimate(group)
        if group.runnable <= ON_HOST or work.family is None or work.family.ran_out:
            return False
        self.ready.add(task, group)
        self.dirty = True
        return True

    def refresh(self) -> list[Task]:
        """Refresh the lookahead and queue the ready tasks again. Returns those `take` refuses."""
        tasks = self.ready.clear()
        self._lookahead.refresh()
        self._path_end = 0.0
        return [task for task in tasks if not self.take(task)]

    def place(self, now: float, spare_cores: int) -> None:
        ready, area_bound, lead, longest = self.ready, self._lookahead.area_bound, 0.0, 0.0
        for bucket in ready.buckets:
            if bucket and bucket[-1][0] > lead:
                lead, longest = bucket[-1][0], bucket[-1][2].path
        self.dirty, self._now, self._spare_cores = False, now, spare_cores
        self._horizon = max(area_bound, lead, self._path_end - now)
        depth = _DEPTH if area_bound > 2 * longest else _URGENT_DEPTH
        takers = [gpu for gpu in self._gpus.values() if len(gpu.runs) < depth]
        while takers and ready.tasks:
            gpu = min(takers, key=self._wait) if len(takers) > 1 else takers[0]
            wait = gpu.backlog(now)
            task = self._for_gpu(gpu, wait) if wait < math.inf else None
            if task is None or self._is_kept_free(gpu, task):
                takers.remove(gpu)
            elif spare_cores > 0 and self._is_better_on_cpu(task, gpu.device, wait):
                spare_cores -= self._send_to_cpu(task)
            else:
                self._bind(task, gpu, wait)
                if len(gpu.runs) >= depth:
                    takers.remove(gpu)
        while spare_cores > 0 and ready.tasks and (task := self._for_cpu()):
            spare_cores -= self._send_to_cpu(task)
        if spare_cores > 0 and ready.tasks and not any(gpu.runs for gpu in self._gpus.values()):
            self.force()

    def force(self) -> None:
        """Start the most urgent task, when every device has declined and nothing would run."""
        _, _, task, group = max(bucket[-1] for bucket in self.ready.buckets if bucket)
        runnable = (device for device in range(len(group.period)) if group.runnable >> device & 1)
        device = min(runnable, key=lambda d: group.seconds[d] + sum(self._copies(task, d)[:2]))
        if device == HOST:
            self._send_to_cpu(task)
        else:
            self._bind(task, self._gpus[device], 0.0)

    def _for_gpu(self, gpu: Gpu, wait: float) -> Task | None:
        ready, device, bit = self.ready, gpu.device, 1 << gpu.device
        best, score, has_slow_link = None, math.inf, self._lookahead.groups.slow_links & bit
        while (item := ready.best(gpu)) is not None and item[3].known & bit:
            its_score, _, task, group = item
            is_cheap = (
                its_score + task.level <= COPY_WEIGHT * group.best_period and not has_slow_link
            )
            if is_cheap or self._is_worth_moving(task, group, device, 0.0):
                best, score = task, its_score
                break
            ready.skip_best(gpu)
        for bucket in ready.buckets:
            if bucket and bucket[-1][3].is_left_to_cpu:
                _, _, task, group = bucket[-1]
                is_urgent = not self._has_slack(task, group, group.period[HOST])
                is_needed = is_urgent or (best is None and wait < group.best_period)
                if is_needed and group.preferred & group.known & bit:
                    its_score = ready.score(task, gpu)
                    if its_score < score and self._is_worth_moving(task, group, device, 0.0):
                        best, score = task, its_score
        if best is None or (not wait and self._lookahead.groups.untimed & bit):
            return self._steal(device, wait) or best
        return best

    def _is_kept_free(self, gpu: Gpu, task: Task) -> bool:
        """Whether `gpu` should leave its next turn, or its memory, to a task that is not ready."""
        if gpu.keeps_order and self._lookahead.reuse.is_too_early(task, gpu):
            return True
        expected = gpu.expected
        if expected is None or expected.level <= task.level:
            return False
        # If the work outlasts the path, an idle GPU costs more than the path gains.
        return expected.path > max(_CRITICAL * self._horizon, self._lookahead.area_bound)

    def _is_better_on_cpu(self, task: Task, device: int, wait: float) -> bool:
        """GPUs choose first, so this gives a spare core its chance at the most urgent tasks."""
        group = task.group
        if group is None or not group.known >> device & 1:
            return False
        if not group.known & ON_HOST:
            # A group that always comes first would never be timed there, however well it suits.
            return (
                wait > 0
                and self._lookahead.groups.has_compared(HOST)
                and self._can_wait_for(task, group, HOST, 0.0, 1)
                and self._is_worth_moving(task, group, HOST, 0.0)
            )
        if not group.preferred & ON_HOST:
            return False
        here, there = self._copies(task, HOST).before, self._copies(task, device).before
        sooner_by = max(wait, there) + group.seconds[device] - here - group.seconds[HOST]
        return sooner_by > _COPY_PRICE * (here - there)

    def _for_cpu(self) -> Task | None:
        """The most urgent task that no GPU will take first, or else a stolen one."""
        idle = sum([1 << device for device, gpu in self._gpus.items() if not gpu.runs])
        heads = [b[-1] for b in self.ready.buckets if b and b[-1][3].preferred & (idle | ON_HOST)]
        for _, _, task, group in sorted(heads, reverse=True):
            can_wait = group.known & ON_HOST and self._can_wait_for(task, group, HOST, 0.0, 1)
            if can_wait and self._is_worth_moving(task, group, HOST, 0.0):
                return task
        return self._steal(HOST, 0.0)

    def _steal(self, device: int, wait: float) -> Task | None:
        buckets, bit = self.ready.buckets, 1 << device
        if device and (task := self._local_task(device, wait)):
            return task
        for bucket in buckets if device == HOST else reversed(buckets):
            if not bucket:
                continue
            group = bucket[0][3]
            is_relieving = device == HOST or group.preferred & group.known & bit
            relief = _RELIEF * len(bucket) * group.best_period if is_relieving else 0.0
            if group.preferred & group.known & bit:
                if device and wait:
                    continue  # `_for_gpu` has already considered these, by score.
                items = bucket[: -_STEAL_CANDIDATES - 1 : -1] + bucket[:_STEAL_CANDIDATES]
            elif device == HOST and group.is_left_to_cpu:
                # The most urgent that can wait for a core.
                most = self._horizon + self.ready.area - group.seconds[HOST] + group.best_period
                end = bisect_right(bucket, (most, 1)) or 1
                items = bucket[max(0, end - _STEAL_CANDIDATES) : end][::-1]
            else:
                items = bucket[:_STEAL_CANDIDATES]
            for _, _, task, group in items:
                can_wait = self._can_wait_for(task, group, device, wait, len(bucket))
                if can_wait and self._is_worth_moving(task, group, device, relief):
                    return task
        return None if device else self._local_task(HOST, 0.0)

    def _local_task(self, device: int, wait: float) -> Task | None:
        """A task whose data is on `device`. Faster devices may decline it for the copy's cost."""
        if (item := self.ready.next_local(device)) is None:
            return None
        _, _, task, group = item
        can_wait = self._can_wait_for(task, group, device, wait, len(self.ready.tasks[task][0]))
        return task if can_wait and self._is_worth_moving(task, group, device, 0.0) else None

    def _can_wait_for(
        self, task: Task, group: TaskGroup, device: int, wait: float, peers: int
    ) -> bool:
        """Whether the graph loses nothing by running `task` on `device`."""
        bit, horizon = 1 << device, self._horizon
        if not group.runnable & bit or (group.calibrating | group.excluded) & bit:
            return False
        if group.preferred & bit:
            return True
        is_faster_free = group.preferred & ON_HOST and len(self.ready.tasks) <= self._spare_cores
        if is_faster_free and group.known & bit and self._is_worth_moving(task, group, HOST, 0.0):
            return False
        before, after, *_ = self._copies(task, device)
        if wait > _DEPTH * before and group.seconds[device] > group.seconds[HOST]:
            return False  # A GPU slower than a core queues tasks only to hide their copies.
        seconds = max(wait, before) + group.seconds[device] + after
        has_slack = self._has_slack(task, group, seconds)
        rates = group.rates(self._cores.total)
        if group.known & bit:
            if has_slack and seconds - wait <= _RISK * horizon * rates[device] / sum(rates):
                return True
            if has_slack and device and not wait and self._is_due_recalibration(device, seconds):
                return True
        elif self._is_worth_timing(task, group, seconds - group.best_period, has_slack=has_slack):
            return True
        # It can still be the soonest, if the faster devices are busy or far from the data.
        is_comparable = False
        for other in range(len(rates)):
            its_wait = (
                self._wait(self._gpus.get(other)) if group.preferred >> other & 1 else math.inf
            )
            if its_wait < math.inf:
                is_comparable, queue = True, (peers - 1) / (sum(rates) - rates[device])
                theirs = its_wait + self._copies(task, other).before
                if seconds > theirs + group.best_period + queue:
                    return False
        # If they are all calibrating, their wait is unknown.
        return is_comparable or (
            peers > 1 and (not group.known & bit or has_slack or device == HOST)
        )

    def _has_slack(self, task: Task, group: TaskGroup, seconds: float) -> bool:
        """Whether the graph would end no later if `task` took this long."""
        if seconds + (task.path - group.best_period) * _CHAIN_SHARE > self._horizon:
            return False
        # While its successors wait, the other ready tasks keep the devices busy.
        return seconds + task.lead - group.best_period <= self._horizon + self.ready.area

    def _is_due_recalibration(self, device: int, seconds: float) -> bool:
        """A GPU that was found slow may have been so only for a while."""
        unused = self._now - self._gpus[device].last_end
        is_due = seconds <= _RECALIBRATE * min(unused, self._horizon)
        return is_due or self._lookahead.groups.may_have_sped_up(device)

    def _is_worth_timing(
        self, task: Task, group: TaskGroup, loss: float, *, has_slack: bool
    ) -> bool:
        horizon = self._horizon
        if loss <= horizon * (_SLACK_TRIAL if has_slack else _TRIAL):
            return True
        most = min(_CRITICAL_TRIAL * group.unfinished * group.best_period, 2 + _TRIAL * horizon)
        return task.lead >= horizon / 2 and loss <= most

    def _is_worth_moving(self, task: Task, group: TaskGroup, device: int, relief: float) -> bool:
        """False if another device could run the task in the time that the copies here take."""
        _, after, own, written, updates = self._copies(task, device)
        if self._lookahead.groups.slow_links >> device & 1:
            own += after  # What it writes will be wanted elsewhere.
        if own - relief <= min(group.seconds):
            return True
        rivals = group.known & ~group.excluded & ~(1 << device)
        is_idle = device != HOST and not self._gpus[device].runs
        for other, seconds in enumerate(group.seconds):
            if own - relief > seconds and rivals >> other & 1:
                # Data with more updates to come repays its move with what each of them saves.
                saved = max(0.0, seconds - group.seconds[device]) * (updates - 1) * _REPAID
                if is_idle and other and len(self._gpus[other].runs) > 1:
                    saved += seconds * (updates - 1) * _REBALANCED
                delay = max(0.0, self._wait(self._gpus.get(other)) - _DEPTH * seconds)
                theirs = delay + seconds + self._copies(task, other).own
                if own - relief - min(written, saved) > theirs:
                    return False
        return True

    def _copies(self, task: Task, device: int) -> Copies:
        gpus, before, after, own, written, updates = self._gpus, 0.0, 0.0, 0.0, 0.0, 0
        gpu = gpus.get(device)
        for use in task.uses:
            datum, there, back = use.datum, 0.0, 0.0
            if gpu is not None:
                if datum in gpu.replicas:
                    continue
                there, back = gpu.upload.per_byte, gpu.download.per_byte
            if not datum.valid & ON_HOST:
                holder = gpus[datum.valid.bit_length() - 1]
                if not holder.forwards(use, device):
                    there, back = there + holder.download.per_byte, back + holder.upload.per_byte
            before += there * datum.size
            if use.writes:
                after += back * datum.size
                written += there * datum.size
                updates = min(updates or datum.updates, datum.updates)
            else:
                own += there * datum.size / (1 + _SHARING * (datum.pending - 1))
        return Copies(before, after, own + written, written, updates)

    def _wait(self, gpu: Gpu | None) -> float:
        return 0.0 if gpu is None else gpu.backlog(self._now)

    def _begin(self, task: Task, device: int, wait: float) -> TaskGroup:
        group = self.ready.tasks[task][1][3]
        self.ready.remove(task)
        if device == HOST:
            task.why = _why(group, HOST)
        if (
            device or not (group.preferred | group.tried) & ON_HOST
        ):  # Else the other cores may join in.
            group.calibrating |= ~group.known & 1 << device
        end = self._now + wait + group.seconds[device] + task.lead - group.best_period
        if end > self._path_end:
            self._path_end = end
        return group

    def _send_to_cpu(self, task: Task) -> int:
        """Returns the cores that it will take."""
        self._begin(task, HOST, 0.0)
        self._to_cpu(task)
        return task.work.cpus or 1

    def _successor_to_expect(self, task: Task, device: int) -> Task | None:
        least = _PREFETCHED * self._horizon
        if task.path <= least or not task.successors:
            return None
        successor = max(task.successors, key=attrgetter("level"))
        group, family = successor.group, successor.work.family
        if successor.path <= least or group is None or not group.preferred >> device & 1:
            return None
        # Otherwise its uses may yet change, or it will be left to `Placement`.
        is_plain = not (successor.inputs or successor.opaque or successor.parent or successor.sums)
        fits = family is not None and not family.ran_out and successor.work.rows == 1
        return successor if is_plain and fits else None

    def _bind(self, task: Task, gpu: Gpu, wait: float) -> None:
        device, missing, is_usual = gpu.device, 0, not task.work.numbers or not _is_novel(task)
        group = self._begin(task, device, wait)
        for use in task.uses:
            is_usual &= use.moves
            if use.datum not in gpu.replicas:
                missing += use.datum.size
        gpu.note_miss(missing / (group.nbytes or 1))
        run = Run(task, device, 0, 1)
        run.state = QUEUED
        if is_usual and (like := group.plans.get(device)) is not None:
            run.plan = Plan(task.uses, (), like.upload_bytes, like.working_bytes, risky=like.risky)
            run.plan.guarded, run.plan.familiar = like.guarded, True
        else:
            run.plan = plan = sizing.plan(task, gpu, 1)
            if is_usual and not plan.measure:
                like = group.plans[device] = Plan((), (), plan.upload_bytes, plan.working_bytes)
                like.risky, like.guarded = plan.risky, plan.guarded
            if task.work.family is not None:
                task.work.family.note(task.work.numbers)
        run.plan.seconds = group.seconds[device] if group.known >> device & 1 else None
        run.plan.why = _why(group, device)
        task.runs += 1
        gpu.runs.append(run)
        gpu.expected = self._successor_to_expect(task, device)
        gpu.dirty = True


def _why(group: TaskGroup, device: int) -> str:
    return (
        TRIAL
        if not group.known >> device & 1
        else FASTEST
        if group.preferred >> device & 1
        else RELIEF
    )


def _is_novel(task: Task) -> bool:
    return task.work.family is not None and task.work.family.is_novel(task.work.numbers)
