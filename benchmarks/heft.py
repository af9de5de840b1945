"""An offline list scheduler, as a peer for the policy. It takes every card to have room.

It is HEFT (Topcuoglu, Hariri and Wu, 2002): tasks are taken by upward rank, and each goes into the
gap, on any worker, where it ends first. Copies are booked likewise on their routes and buses, as
early as their data exists. Each plan is then played under the simulator's model of buses, and
the best of several settings counts.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, product

from trimtab.simulator.buses import Buses
from trimtab.simulator.driver import Schedule
from trimtab.simulator.files import CPU, Machine, Route, Workload

#: A choice pays this many times for its copies, and for its time on a card, beyond its end. Plain
#: HEFT pays for neither, and so crowds the bus and leaves cores idle.
SETTINGS = [(0, 0), (1, 1), (2, 0), (2, 4), (8, 0), (8, 4)]


@dataclass(eq=False)
class Job:
    """A task on a worker, or a copy on a route."""

    lane: object
    start: float
    end: float
    after: list["Job"]
    row: dict[str, object]
    route: Route | None = None
    followers: list["Job"] = field(default_factory=list)


class Timeline:
    """When something is busy. Spans that touch are joined, which keeps searches short."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def gap(self, earliest: float, seconds: float) -> float:
        for index in range(bisect_right(self.ends, earliest), len(self.ends)):
            if earliest + seconds <= self.starts[index]:
                break
            earliest = self.ends[index]
        return earliest

    def book(self, start: float, end: float) -> None:
        index = bisect_right(self.ends, start)
        if index and self.ends[index - 1] == start:
            self.ends[index - 1] = end
        else:
            self.starts.insert(index, start)
            self.ends.insert(index, end)


class Planner:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._workload, self._machine = workload, machine
        self._routes = {(route.src, route.dst): route for route in machine.routes}
        self._timelines: defaultdict[object, Timeline] = defaultdict(Timeline)
        #: For each datum, where its latest value is, and the job that brings or writes it there.
        self._held: dict[str, dict[str, Job | None]] = {n: {CPU: None} for n in workload.data_bytes}
        self._jobs: list[Job] = []

    def plan(self, copy_price: float, card_price: float) -> list[Job]:
        workload, runs = self._workload, {}
        before = _predecessors(workload)
        for index in _by_rank(workload, self._machine, before):
            step, offers = workload.tasks[index], []
            after = [runs[earlier] for earlier in before[index]]
            for device in self._machine.devices[not self._machine.cpu_workers :]:
                if (seconds := workload.time(step.kind, device)) is None:
                    continue
                copies = self._copies(list(step.uses), device)
                inputs = [job for name in step.uses if (job := self._held[name].get(device))]
                needs = after + inputs + copies
                start, lane = self._slot(device, max([0, *(job.end for job in needs)]), seconds)
                price = copy_price * sum(copy.end - copy.start for copy in copies)
                price += card_price * seconds * (device != CPU)
                run = Job(lane, start, start + seconds, needs, {"task": index, "device": device})
                offers.append((run.end + price, run, copies))
            _, runs[index], copies = min(offers, key=lambda offer: offer[0])
            self._book(runs[index], copies, step.updates)
        return self._jobs

    def _slot(self, device: str, earliest: float, seconds: float) -> tuple[float, object]:
        best = (math.inf, (device, 0))
        for worker in range(self._machine.cpu_workers if device == CPU else 1):
            start = self._timelines[device, worker].gap(earliest, seconds)
            best = min(best, (start, (device, worker)))
            if start == earliest:
                break
        return best

    def _copies(self, names: list[str], device: str) -> list[Job]:
        """What `device` lacks, through the host. Those that exist first go first."""
        copies, free, sources = [], {}, []
        for name in names:
            if device not in (held := self._held[name]):
                source = CPU if CPU in held else next(iter(held))
                sources.append((name, source, held[source]))
        for name, source, job in sorted(sources, key=lambda each: each[2].end if each[2] else 0):
            for ends in ((source, CPU), (CPU, device)):
                if ends[0] != ends[1]:
                    copies.append(job := self._copy(name, self._routes[ends], job, free))
        return copies

    def _copy(self, name: str, route: Route, source: Job | None, free: dict) -> Job:
        """`free` keeps one task's copies, which are not booked yet, out of each other's way."""
        spans = self._spans(name, route)
        start, tried = max(source.end if source else 0, *(free.get(key, 0) for key in spans)), -1
        while start != tried:
            tried = start
            for key, seconds in spans.items():
                start = self._timelines[key].gap(start, seconds)
        free.update({key: start + seconds for key, seconds in spans.items()})
        row = {"data": name, "src": route.src, "dst": route.dst}
        end = start + max(spans.values())
        return Job((route.src, route.dst), start, end, [source] if source else [], row, route)

    def _spans(self, name: str, route: Route) -> dict[object, float]:
        size, rates = self._workload.data_bytes[name], self._machine.bus_bytes_per_s
        spans = {bus: size * route.buses.count(bus) / rates[bus] for bus in route.buses}
        return {(route.src, route.dst): route.latency_s + size / route.bytes_per_s, **spans}

    def _book(self, run: Job, copies: list[Job], updates: tuple[str, ...]) -> None:
        for copy in copies:
            for key, seconds in self._spans(copy.row["data"], copy.route).items():
                self._timelines[key].book(copy.start, copy.start + seconds)
            self._held[copy.row["data"]][copy.route.dst] = copy
        self._timelines[run.lane].book(run.start, run.end)
        self._held.update({name: {run.row["device"]: run} for name in updates})
        self._jobs += [*copies, run]


def _predecessors(workload: Workload) -> list[set[int]]:
    writer, readers, found = {}, defaultdict(list), []
    for index, step in enumerate(workload.tasks):
        found.append({writer[name] for name in step.uses if name in writer})
        for name, is_updated in step.uses.items():
            if is_updated:
                found[-1].update(readers.pop(name, ()))
                writer[name] = index
            else:
                readers[name].append(index)
    return found


def _by_rank(workload: Workload, machine: Machine, before: list[set[int]]) -> list[int]:
    """A task counts its time where it is fastest, and one copy of what it updates."""
    rate = max([route.bytes_per_s for route in machine.routes], default=math.inf)
    ranks = [0.0] * len(workload.tasks)
    for index, step in reversed(list(enumerate(workload.tasks))):
        times = [workload.time(step.kind, device) for device in machine.devices]
        ranks[index] += min(seconds for seconds in times if seconds is not None)
        ranks[index] += sum(workload.data_bytes[name] for name in step.updates) / rate
        for earlier in before[index]:
            ranks[earlier] = max(ranks[earlier], ranks[index])
    return sorted(range(len(ranks)), key=lambda index: -ranks[index])


def play(jobs: list[Job], workload: Workload, machine: Machine, *, eager: bool) -> Schedule:
    """Each worker and route keeps its planned order. Unless `eager`, no copy starts early."""
    blockers, last = {}, {}
    for job in jobs:
        job.followers = []
    for job in sorted(jobs, key=lambda job: job.start):
        needs = {*job.after, last.get(job.lane)} - {None}
        blockers[job], last[job.lane] = len(needs), job
        for need in needs:
            need.followers.append(job)
    buses, timers, ticket = Buses(machine.bus_bytes_per_s), [], count()
    free, began, now, schedule = (
        deque(job for job in jobs if not blockers[job]),
        {},
        0.0,
        Schedule(),
    )
    while len(schedule.tasks) < len(workload.tasks):
        while free:
            job = free.popleft()
            began[job] = now if eager or not job.route else max(now, job.start)
            delay = job.route.latency_s if job.route else job.end - job.start
            heappush(timers, (began[job] + delay, next(ticket), job))
        if not timers or buses.next_end < timers[0][0]:
            now, ended = buses.next_end, buses.finish()
        else:
            now, _, job = heappop(timers)
            ended = [] if job.route else [job]
            if job.route:
                buses.start(now, job, job.route, workload.data_bytes[job.row["data"]])
        for job in ended:
            rows = schedule.copies if job.route else schedule.tasks
            rows.append(job.row | {"start": began[job], "end": now})
            for follower in job.followers:
                blockers[follower] -= 1
                if not blockers[follower]:
                    free.append(follower)
    return schedule


def schedules(workload: Workload, machine: Machine) -> list[Schedule]:
    plans = (Planner(workload, machine).plan(*prices) for prices in SETTINGS)
    return [play(jobs, workload, machine, eager=e) for jobs, e in product(plans, (True, False))]


def best(workload: Workload, machine: Machine) -> Schedule:
    return min(schedules(workload, machine), key=lambda schedule: schedule.makespan)
