"""Carries out the core's commands on an imagined machine, as the runtime does on a real one.

A GPU runs its kernels in turn, and its uploads and write-backs each one at a time.
"""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any

from msgspec import Struct

from trimtab.core import sizing
from trimtab.core.commands import Command, Copy, Drop
from trimtab.core.costs import Curve, Family, Link
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, MAX_UNFINISHED, Datum, Run, Task, Use, Work
from trimtab.core.scheduler import Scheduler
from trimtab.errors import TrimtabError
from trimtab.simulator import files
from trimtab.simulator.buses import Buses
from trimtab.simulator.files import CPU, Machine, Route, Step, Workload

#: The samples that a warmed-up history has of each cost.
_SAMPLES = 7

#: A task's true seconds, given its device, when it starts, and what the workload says.
ActualTime = Callable[[str, float, float], float]


class Schedule(Struct):
    tasks: list[dict[str, Any]] = []
    copies: list[dict[str, Any]] = []
    drops: list[dict[str, Any]] = []

    @property
    def makespan(self) -> float:
        return float(max((run["end"] for run in self.tasks), default=0.0))


def noisy_times(spread: float, seed: int) -> ActualTime:
    """Each time is off by a factor that is drawn evenly from 1 ± `spread`."""
    rng = random.Random(seed)
    return lambda device, now, seconds: seconds * rng.uniform(1 - spread, 1 + spread)


class Simulation:
    def __init__(
        self,
        workload: Workload,
        machine: Machine,
        *,
        warm: bool = True,
        actual_time: ActualTime | None = None,
        factors: Sequence[float] = (),
        extras: Sequence[float] = (),
        pauses: Mapping[int, float] | None = None,
    ) -> None:
        """With `warm`, the core has a history of the kernels' and copies' times.

        `factors` are how much longer than its kind each task takes, and `extras` are seconds that
        it takes besides, on any device. Before a task that is in `pauses`, the program waits for
        all earlier ones, and then for that many seconds.
        """
        self.schedule = Schedule()
        #: For a trace: when each task came, the reason for each run, and which drops made room.
        self.submitted: list[float] = []
        self.whys: list[str] = []
        self.evictions: list[bool] = []
        self.factors, self._extras, self._pauses = factors, extras, dict(pauses or {})
        #: The real time that has gone on the core.
        self.core_seconds = 0.0
        self.workload, self.machine, self._warm, self._actual_time = (
            workload,
            machine,
            warm,
            actual_time,
        )
        self._names = machine.devices
        self.core = Scheduler(machine.cpu_workers, CPU, lambda task: (task.work, task.uses))
        self._data = {name: Datum(size) for name, size in workload.data_bytes.items()}
        self._labels = {datum: name for name, datum in self._data.items()}
        self._works: dict[tuple[str, int], Work] = {}
        self._families: dict[str, Family] = {}
        self._indices: dict[Task, int] = {}
        self._now = 0.0
        self._timers: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._ticket = count()
        #: The events for the core's next step.
        self._events: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._buses: Buses[tuple[Copy, float]] = Buses(machine.bus_bytes_per_s)
        self._routes: dict[tuple[int, int], Route] = {}
        self._copies: dict[tuple[int, int], deque[Copy]] = {}
        self._busy_until = [0.0] * len(self._names)
        for device in range(1, len(self._names)):
            self._add_gpu(device)

    def run(self) -> Schedule:
        steps = self.workload.tasks
        while len(self.submitted) < len(steps) or self._indices:
            while len(self.submitted) < len(steps) and self._may_submit():
                self._submit(steps[len(self.submitted)])
            if not self._events:
                self._wait()
            if self._events:
                for command in self._step():
                    self._carry_out(command)
        return self.schedule

    def _may_submit(self) -> bool:
        if not self._indices:
            self._now += self._pauses.pop(len(self.submitted), 0.0)
        return len(self._indices) < MAX_UNFINISHED and len(self.submitted) not in self._pauses

    def _step(self) -> list[Command]:
        events, self._events = self._events, []
        began = time.perf_counter()
        for handler, arguments in events:
            handler(*arguments)
        commands = self.core.decide(self._now)
        self.core_seconds += time.perf_counter() - began
        return commands

    def _wait(self) -> None:
        soonest = self._timers[0][0] if self._timers else math.inf
        if self._buses.next_end < soonest:
            self._now = self._buses.next_end
            for copy, began in self._buses.finish():
                self._copied(copy, began)
        elif soonest == math.inf:
            raise TrimtabError(f"the simulation is stuck, with {len(self._indices)} tasks left")
        else:
            self._now = soonest
            while self._timers and self._timers[0][0] <= soonest:
                _, _, action, arguments = heappop(self._timers)
                action(*arguments)

    def _at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self._timers, (when, next(self._ticket), action, arguments))

    def _tell(self, handler: Callable[..., None], *arguments: Any) -> None:
        self._events.append((handler, arguments))

    # What the core is told at the start.

    def _add_gpu(self, device: int) -> None:
        name, room = self._names[device], self.machine.gpu_memory_bytes[self._names[device]]
        self.core.add_gpu(Gpu(device, name, self._link(HOST, device), self._link(device, HOST)))
        self.core.resize(device, room, room)

    def _link(self, source: int, target: int) -> Link:
        route = self.machine.route(self._names[source], self._names[target])
        assert route is not None
        self._routes[source, target], self._copies[source, target] = route, deque()
        rate = min([route.bytes_per_s, *(self.machine.bus_bytes_per_s[b] for b in route.buses)])
        sizes = {size.bit_length(): size for size in self.workload.data_bytes.values()}
        history = Curve()
        for size in sizes.values() if self._warm else ():
            earlier = Link(history)
            for _ in range(_SAMPLES):
                earlier.record(size, route.latency_s + size / rate)
        return Link(history)

    def _submit(self, step: Step) -> None:
        uses = tuple(Use(self._data[name], updated, True) for name, updated in step.uses.items())
        task = Task(self._work(step, uses), (), uses)
        self._indices[task] = len(self.submitted)
        self.submitted.append(self._now)
        self._tell(self.core.submit, task)

    def _work(self, step: Step, uses: tuple[Use, ...]) -> Work:
        size = sum(use.datum.size for use in uses)
        if (work := self._works.get((step.kind, size))) is not None:
            return work
        places = files.places(self.workload, self.machine, step)
        devices = [self._names.index(name) for name in places]
        family = self._families.setdefault(step.kind, Family())
        work = Work(sum(1 << device for device in devices), family, str(size), size, cpus=1)
        self._works[step.kind, size] = work
        for device, name in zip(devices, places, strict=True) if self._warm else ():
            seconds = self.workload.time(step.kind, name) or 0.0
            family.warm |= 1 << device
            for _ in range(_SAMPLES):
                family.curve(name if device else self.core.cores.kinds[1]).add(
                    str(size), size, seconds
                )
                if device:
                    family.peaks(name).add(*sizing.peak_point(Task(work, (), uses), 1), 0)
        return work

    # Commands.

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Run):
            self._execute(command)
        elif isinstance(command, Task):
            del self._indices[command]
        elif isinstance(command, Copy):
            waiting = self._copies[command.source, command.target]
            waiting.append(command)
            if len(waiting) == 1:
                self._begin_copy(command)
        elif isinstance(command, Drop):
            name, device = self._labels[command.datum], self._names[command.device]
            self.schedule.drops.append({"data": name, "device": device, "time": self._now})
            self.evictions.append(command.evicted)
        else:
            raise TrimtabError(f"the simulator cannot carry out {type(command).__name__}")

    def _execute(self, run: Run) -> None:
        index, name, start = self._indices[run.task], self._names[run.device], self._now
        if run.device:
            start = max(start, self._busy_until[run.device])
            self._tell(self.core.launched, run, 0, 0)
        seconds = self.workload.time(self.workload.tasks[index].kind, name) or 0.0
        if self.factors:
            seconds *= self.factors[index]
        if self._extras:
            seconds += self._extras[index]
        if self._actual_time is not None:
            seconds = self._actual_time(name, start, seconds)
        end = self._busy_until[run.device] = start + seconds
        self.schedule.tasks.append({"task": index, "device": name, "start": start, "end": end})
        self.whys.append(run.why)
        self._at(end, self._tell, self.core.finished, run, seconds, 0)

    def _begin_copy(self, copy: Copy) -> None:
        route, began = self._routes[copy.source, copy.target], self._now
        flowing = began + route.latency_s
        self._at(flowing, self._buses.start, flowing, (copy, began), route, copy.datum.size)

    def _copied(self, copy: Copy, began: float) -> None:
        route, waiting = (
            self._routes[copy.source, copy.target],
            self._copies[copy.source, copy.target],
        )
        ends = {"src": route.src, "dst": route.dst, "start": began, "end": self._now}
        self.schedule.copies.append({"data": self._labels[copy.datum], **ends})
        self._tell(self.core.copied, copy, self._now - began)
        waiting.popleft()
        if waiting:
            self._begin_copy(waiting[0])
