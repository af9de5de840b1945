"""Estimated times of a graph's tasks on each device.

A *task group* is the tasks with the same function, shapes and sizes, such as all the matrix
products of a tiled factorisation. Their time is looked up in the history once for the group, and
then follows the runs that finish. On a device where the group has no time yet, it is guessed, and
one task is run there to *calibrate* it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import TYPE_CHECKING, Final

from trimtab.core.costs import Curve
from trimtab.core.model import HOST, ON_HOST, Plan, Task, Work

if TYPE_CHECKING:
    from trimtab.core.cores import Cores
    from trimtab.core.memory import Gpu

#: How much slower than a GPU the CPU is taken to be, until it has been measured.
CPU_SLOWDOWN: Final = 10
#: Stands in for a time of zero.
TINY_S: Final = 1e-7
#: A task's time on a GPU, with nothing to go by.
_GUESS_S = 1e-3
#: A group prefers the devices that are at most this many times slower than its fastest.
_PREFERRED = 1.5
#: A new time moves an estimate by this share, unless it is off by more than this factor.
_WEIGHT, _OUTLIER = 0.15, 2.5
_NOISE_S = 1e-4
#: A bus is contended if copies take this many times as long as at best, and as their kernels.
_CONTENDED, _COPY_BOUND = 1.8, 8
#: A GPU has a slow link if its copies take this many times as long as another's.
_SLOW_LINK = 5
#: A group is rare if it has less than one in this many of the unfinished tasks.
_RARE = 30


@dataclass(slots=True, eq=False)
class TaskGroup:
    """Tasks of one family and shape. Its lists and masks are by device, with the CPU first."""

    work: Work
    #: The size of one task's handles.
    nbytes: int
    unfinished: int = 0
    #: The body's time, or a guess at it; infinite where it cannot run.
    seconds: list[float] = field(default_factory=list)
    #: `seconds` as of the last `estimate`, which derived the fields below from it.
    estimated: list[float] = field(default_factory=list)
    #: The time from one run to the next. On a GPU it is the longer of the body and its copies.
    period: list[float] = field(default_factory=list)
    #: Where it can run, has been timed, is being timed now, and is about as fast as anywhere.
    runnable: int = 0
    known: int = 0
    calibrating: int = 0
    preferred: int = 0
    #: Where only its first call has been timed, which may have included compiling.
    tried: int = 0
    #: Where it is not to run: calibrating would risk too much, or the bus is contended.
    excluded: int = 0
    #: Its period where it is fastest.
    best_period: float = 0.0
    #: What one of its tasks adds to the area bound.
    area: float = 0.0
    #: Higher for groups that gain more from a GPU. Groups of one rank are treated alike.
    rank: float = 0.0
    #: It gains so little that GPUs leave it to the CPU, unless it is urgent.
    is_left_to_cpu: bool = False
    #: What a run reserves on each GPU, once that has been measured.
    plans: dict[int, Plan] = field(default_factory=dict)

    def rates(self, cores: int) -> list[float]:
        """How many each device could finish in a second."""
        rates = [1 / (period + TINY_S) for period in self.period]
        rates[HOST] *= cores
        return rates


class TaskGroups:
    def __init__(self, cores: Cores, gpus: dict[int, Gpu]) -> None:
        self._cores, self._gpus = cores, gpus
        self.all: dict[tuple[object, ...], TaskGroup] = {}
        #: The devices on which some group has yet to be timed.
        self.untimed = 0
        #: The GPUs whose links are much slower than another's.
        self.slow_links = 0
        #: How slow each device has been on the groups that were timed in several places.
        self._slowness: dict[int, float] = {}
        #: For a GPU that is not among those: a group whose first call there was slow.
        self._slow_first_calls: dict[int, TaskGroup] = {}
        #: For each device whose last time was an outlier: that time over the expected one.
        self._outliers: dict[int, float] = {}

    def classify(self, task: Task) -> TaskGroup | None:
        """Put `task` in its group. Call again if its data may have grown, or its work changed."""
        work, group, nbytes = task.work, task.group, 0
        if work.family is None:
            return None
        for use in task.uses:
            nbytes += use.datum.size
        if group is None or group.nbytes != nbytes or group.work.family is not work.family:
            if group is not None:
                group.unfinished -= 1
            sizes = (nbytes, work.plain_bytes, work.declared_bytes)
            key = (work.family, work.shape, work.devices, work.cpus, work.pages, sizes)
            if (group := self.all.get(key)) is None:
                group = self.all[key] = TaskGroup(work, nbytes)
            group.unfinished += 1
            task.group = group
        return group

    def observe(self, group: TaskGroup, device: int, seconds: float) -> list[TaskGroup]:
        """Take in a run's time. Returns the groups that must be estimated again."""
        if not group.known >> device & 1:
            return [group]
        old = group.seconds[device]
        if not old / _OUTLIER - _NOISE_S < seconds < old * _OUTLIER + _NOISE_S:
            return self._on_outlier(group, device, (seconds + TINY_S) / (old + TINY_S))
        if self._outliers:
            self._outliers.pop(device, None)
        new = group.seconds[device] = old + _WEIGHT * (seconds - old)
        return (
            []
            if 0.7 * new - _NOISE_S <= group.estimated[device] <= 1.4 * new + _NOISE_S
            else [group]
        )

    def _on_outlier(self, group: TaskGroup, device: int, ratio: float) -> list[TaskGroup]:
        """One outlier may be chance. Two in a row rescale the device's times for all groups."""
        before = self._outliers.pop(device, 1.0)
        if before == 1 or (before > 1) != (ratio > 1):
            self._outliers[device] = ratio
            group.seconds[device] *= max(ratio, 0.5) if ratio < 1 else 1 + _WEIGHT
            return [group]
        factor = min(before, ratio) if ratio > 1 else max(before, ratio)
        changed = [other for other in self.all.values() if other.known >> device & 1]
        for other in changed:
            other.seconds[device] *= ratio if other is group and ratio < 1 else factor
        return changed

    def has_fit_changed(self, device: int) -> bool:
        """Whether some group has come to fit on a GPU, or no longer does."""
        estimated = (group for group in self.all.values() if group.period)
        return any(
            self._can_run(group, device) != group.runnable >> device & 1 for group in estimated
        )

    def has_compared(self, device: int) -> bool:
        """Whether guesses for `device` go by its times on other groups."""
        return device in self._slowness

    def may_have_sped_up(self, device: int) -> bool:
        return self._outliers.get(device, 1.0) < 1

    def estimate_all(self, unfinished: int) -> None:
        self._compare_devices()
        self.all = {key: group for key, group in self.all.items() if group.unfinished}
        self.untimed = 0
        rates = {device: gpu.upload.per_byte for device, gpu in self._gpus.items() if not gpu.lost}
        self.slow_links = sum(
            1 << d for d, rate in rates.items() if rate > _SLOW_LINK * min(rates.values())
        )
        for group in self.all.values():
            self.estimate(group, unfinished)

    def estimate(self, group: TaskGroup, unfinished: int) -> None:
        """Fill in a group's times from the history, or from guesses."""
        devices = range(max(self._gpus, default=HOST) + 1)
        was_known, old = group.known, group.seconds
        group.runnable = sum(self._can_run(group, device) << device for device in devices)
        group.known &= group.runnable
        group.seconds, group.plans, group.excluded = [math.inf] * len(devices), {}, 0
        for device in devices:
            if (was_known & group.runnable) >> device & 1:
                group.seconds[device] = old[device]  # Fresher than the history.
            elif group.runnable >> device & 1:
                group.seconds[device], is_known = self._look_up(group.work, device)
                group.known |= is_known << device
        if group.runnable != group.known:
            self.untimed |= group.runnable & ~group.known
            self._guess(group, is_rare=group.unfinished * _RARE < unfinished)
        group.estimated, group.period = group.seconds[:], group.seconds[:]
        for device, gpu in self._gpus.items():
            copies = gpu.upload.per_byte * group.nbytes * gpu.miss_rate
            copies += gpu.upload.seconds(group.work.plain_bytes)
            group.period[device] = max(group.seconds[device], copies)
            # If copies are the bottleneck and contend for a bus, more GPUs only add copies. So
            # only the GPU that holds the most data goes on.
            if copies > _COPY_BOUND * group.seconds[device] and gpu.upload.slowdown > _CONTENDED:
                fullest = max(self._gpus.values(), key=lambda each: each.stored)
                if gpu is not fullest and (group.runnable & ~group.excluded) >> fullest.device & 1:
                    group.period[device] *= CPU_SLOWDOWN
                    group.excluded |= 1 << device
        group.best_period = max(min(group.period), TINY_S) if group.runnable else TINY_S
        group.preferred = sum(
            1 << d for d in devices if group.period[d] <= _PREFERRED * group.best_period
        )

    def _compare_devices(self) -> None:
        ratios: dict[int, list[float]] = {}
        for group in self.all.values():
            timed = {d: s + TINY_S for d, s in enumerate(group.seconds) if group.known >> d & 1}
            if len(timed) > 1:
                unit = geometric_mean([seconds / self._prior(d) for d, seconds in timed.items()])
                for device, seconds in timed.items():
                    ratios.setdefault(device, []).append(seconds / unit)
        self._slowness.update({device: geometric_mean(found) for device, found in ratios.items()})

    def _guess(self, group: TaskGroup, *, is_rare: bool) -> None:
        """Go by its times elsewhere, and by how the devices have compared on other groups."""
        timed = {d: s for d, s in enumerate(group.seconds) if s < math.inf}
        for device, seconds in enumerate(group.seconds):
            if group.known >> device & 1 or seconds == math.inf:
                continue
            # One GPU is a better guide to another than the CPU is.
            peers = [d for d in timed if d != device and d and device]
            unit = min((timed[d] / self._prior(d) for d in peers or timed), default=_GUESS_S)
            guess = unit * self._prior(device)
            best = min((s for d, s in timed.items() if d != device), default=math.inf)
            is_new = device != HOST and device not in self._slowness
            if not math.isnan(seconds):
                group.tried |= 1 << device
                if is_new:
                    if seconds > CPU_SLOWDOWN * guess:
                        self._slow_first_calls.setdefault(device, group)
                elif device == HOST or guess <= _PREFERRED * best:
                    group.seconds[device] = min(seconds, guess)  # It may have been all compiling.
                continue
            # Rare tasks tend to be on the critical path, and calibrating them gains little. A GPU
            # whose first call was slow repeats that group before it tries any other.
            first = self._slow_first_calls.get(device, group)
            if is_new:
                is_excluded = is_rare or (first is not group and first.unfinished > 0)
            elif peers:
                is_excluded = guess > _PREFERRED * best and (is_rare or group.unfinished < _RARE)
                is_excluded |= guess > CPU_SLOWDOWN * best
            else:
                # From the CPU's time alone, the guess may be far out either way.
                is_doubtful = device != HOST and guess > best / _PREFERRED
                is_excluded = is_doubtful and (is_rare or group.unfinished < _RARE)
            if is_excluded and (timed or group.runnable & ON_HOST):
                guess *= CPU_SLOWDOWN**2
                group.excluded |= 1 << device
            group.seconds[device] = guess

    def _can_run(self, group: TaskGroup, device: int) -> bool:
        work, gpu = group.work, self._gpus.get(device)
        if not work.devices >> device & 1:
            return False
        if gpu is None:
            return device == HOST
        return (
            not gpu.lost and group.nbytes + work.plain_bytes + work.declared_bytes <= gpu.capacity
        )

    def _look_up(self, work: Work, device: int) -> tuple[float, bool]:
        assert work.family is not None
        if device != HOST:
            return _look_up(work.family.curve(self._gpus[device].kind), work)
        # A time with another number of threads is a far better guess than none.
        cores = self._cores
        counts = (min(work.cpus or 1, cores.total), cores.total)
        found = [_look_up(work.family.curve(cores.kinds[count]), work) for count in counts]
        return min(found, key=lambda each: (not each[1], math.isnan(each[0])))

    def _prior(self, device: int) -> float:
        return self._slowness.get(device, CPU_SLOWDOWN if device == HOST else 1.0)


def _look_up(curve: Curve, work: Work) -> tuple[float, bool]:
    """A time (NaN if there is none), and whether it is from calls after the first."""
    if (seconds := curve.seconds(work.shape, work.size)) is not None:
        return seconds, True
    first = curve.first_call(work.shape)
    return math.nan if first is None else first, False
