"""The core against a make-believe machine that answers in random order, and sometimes fails.

Values are version numbers, so a stale copy or a lost update shows at once.
"""

import random

import pytest

from trimtab.core import pipeline
from trimtab.core.commands import Copy, Detour, Drop, Refuse, Stage, Unstage
from trimtab.core.costs import Curve, Family, Link
from trimtab.core.graph import inherited_failure
from trimtab.core.memory import Gpu
from trimtab.core.model import DONE, FENCE, HOST, Datum, Run, Task, Use, Work
from trimtab.core.scheduler import Scheduler


class Machine:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.core = Scheduler(rng.randint(1, 3), "cpu", lambda task: (task.work, task.uses))
        self.gpus = range(1, rng.randint(1, 4))
        for device in self.gpus:
            self.core.add_gpu(Gpu(device, f"gpu{device % 2}", Link(Curve()), Link(Curve())))
            self.core.resize(device, rng.choice([400, 1000]), 1000)
        self.data = [Datum(rng.randint(1, 200)) for _ in range(rng.randint(1, 10))]
        self.families = [Family() for _ in range(3)]
        #: What each copy holds, and what the program in order would have made of each datum.
        self.versions = {(datum, HOST): 0 for datum in self.data}
        self.latest = dict.fromkeys(self.data, 0)
        self.expected, self.rows_done, self.tasks, self.retired = {}, {}, [], []
        self.answers, self.restarted = [], set()
        self.now = 0.0
        self.faults = rng.choice([0, 0.05, 0.3])

    def submit(self, parent=None):
        rng = self.random
        count = 0 if parent else rng.randint(0, min(3, len(self.data)))
        rows = rng.choice([1, 1, 40])
        uses = tuple(
            Use(datum, rows == 1 and rng.random() < 0.4, rng.random() < 0.8, rng.random() < 0.2)
            for datum in rng.sample(self.data, count)
        )
        devices = rng.choice(
            [1, 1 | sum(1 << g for g in self.gpus), 1 << rng.choice([0, *self.gpus])]
        )
        plain = rng.choice([0, 40, 400, 2000])
        work = Work(devices, rng.choice(self.families), "", plain, plain, {}, rows, plain // rows)
        work.cpus, work.wait = rng.choice([0, 0, 2]), rng.choice([None, 3.0])
        inputs = [] if parent else rng.sample(self.tasks, min(len(self.tasks), rng.randint(0, 2)))
        self.add(Task(work, tuple(t for t in inputs if t.priority > 0), uses, parent))

    def add(self, task):
        self.expected[task] = {use.datum: self.latest[use.datum] for use in task.uses}
        for use in task.uses:
            self.latest[use.datum] += use.writes and task.work is not FENCE
        self.rows_done[task] = []
        self.tasks.append(task)
        self.core.submit(task)

    def fence(self, datum):
        self.add(Task(FENCE, (), (Use(datum, True),)))

    def fails(self):
        return self.random.random() < self.faults

    def step(self):
        self.now += 0.1
        refused = False
        for command in self.core.decide(self.now):
            match command:
                case Task():
                    self.retired.append(command)
                case Drop(datum, device):
                    self.versions.pop((datum, device), None)
                case Refuse(task):
                    self.core.abort(task, MemoryError())
                    refused = True
                case Copy():
                    self.answers.append((self.copy, command))
                case Stage(run):
                    self.answers.append((self.stage, run))
                case Run():
                    self.answers.append((self.execute, command))
                    if command.task.parent is None and self.random.random() < 0.1:
                        self.submit(command)
                        refused = True
                case _:
                    assert isinstance(command, Detour | Unstage)
        if refused:
            self.step()

    def answer_one(self):
        # A run waits for its children.
        able = [a for a in self.answers if not getattr(a[1], "children", 0)]
        if able:
            answer = self.random.choice(able)
            self.answers.remove(answer)
            answer[0](answer[1])
        return bool(able)

    def copy(self, copy):
        lost = self.core.gpus[copy.source or copy.target].lost
        if lost or (copy.target != HOST and self.fails()):
            self.core.copy_failed(copy, MemoryError(), no_memory=self.random.random() < 0.9)
        else:
            self.versions[copy.datum, copy.target] = self.versions[copy.datum, copy.source]
            self.core.copied(copy, 0.01)

    def stage(self, run):
        if self.core.gpus[run.device].lost:
            self.core.displaced(run, OSError())
        elif self.fails():
            self.core.out_of_memory(run, MemoryError(), 0)
        else:
            self.core.staged(run)

    def places(self, run):
        uses = run.task.uses if run.rows else ()
        return {use: run.device if use in run.plan.resident else HOST for use in uses}

    def execute(self, run):
        if cause := inherited_failure(run.task):
            self.core.failed(run, cause)
            return
        for use, device in self.places(run).items():
            assert self.versions[use.datum, device] == self.expected[run.task][use.datum]
        if run.device and self.core.gpus[run.device].lost:
            self.core.displaced(run, OSError())
        elif not run.device and run.rows > 1 and self.fails():
            self.core.too_big_for_host(run, run.rows // 2, 0, 0)
        elif run.rows and not run.whole and self.fails() and self.fails():
            self.restarted.add(run.task)
            self.core.must_run_whole(run)
        elif run.device and self.fails():
            for use in run.plan.resident:
                if use.writes and use.datum not in run.plan.only_copies:
                    self.versions[use.datum, run.device] = "half written"
            self.core.out_of_memory(run, MemoryError(), self.random.choice([0, 100]))
        elif self.fails() and self.fails():
            self.core.failed(run, ValueError())
        elif run.device:
            self.core.launched(run, self.random.choice([0, 50]), self.random.randint(0, 300))
            self.answers.append((self.finish, run))
        else:
            self.finish(run)

    def finish(self, run):
        for use, device in self.places(run).items():
            self.versions[use.datum, device] += use.writes
        self.rows_done[run.task] += range(run.start, run.start + run.rows)
        self.core.finished(run, self.random.random(), self.random.choice([0, 1, 9 << 20]))

    def disturb(self):
        rng = self.random
        victim = rng.choice(self.tasks)
        if self.gpus and self.fails() and self.fails():
            self.core.lose(rng.choice(self.gpus), OSError())
        elif rng.random() < 0.5 and self.gpus:
            self.core.resize(rng.choice(self.gpus), rng.choice([0, 300, 1000]), 1000)
        elif victim.work is not FENCE and self.fails():
            self.core.abort(victim, KeyboardInterrupt())


def play(seed, kind=Machine):
    machine = kind(seed)
    rng = machine.random
    machine.submit()
    for _ in range(120):
        fence = lambda: machine.fence(rng.choice(machine.data))  # noqa: E731
        actions = [machine.submit, machine.answer_one, machine.disturb, fence]
        for action in rng.choices(actions, [6, 12, 1, 1], k=rng.randint(1, 2)):
            action()
        machine.step()
    for datum in machine.data:
        machine.fence(datum)
    for device in machine.gpus:
        machine.core.resize(device, 1000, 1000)
    machine.step()
    while machine.answer_one():
        machine.step()

    assert all(task.state is DONE for task in machine.tasks), "deadlock"
    assert len(machine.retired) == len(machine.tasks)
    for task in machine.tasks:
        if task.cause is None and task.work is not FENCE and task not in machine.restarted:
            assert sorted(machine.rows_done[task]) == list(range(task.work.rows))
    for datum in machine.data:
        assert datum.cause or machine.versions[datum, HOST] == machine.latest[datum]
    assert all(device == HOST for _, device in machine.versions), "a replica leaked"
    assert all(not (gpu.stored or gpu.runs or gpu.pins) for gpu in machine.core.gpus.values())
    assert machine.core.cores.free == machine.core.cores.total


@pytest.mark.parametrize("seed", range(300))
def test_no_stale_read_lost_update_leak_or_deadlock(seed, monkeypatch):
    monkeypatch.setattr(pipeline, "_SMALL_BYTES", 50)  # In scale with these sizes.
    play(seed)


class GraphMachine(Machine):
    """Mostly whole tasks on handles that can run anywhere, as in a factorisation."""

    def submit(self, parent=None):
        rng = self.random
        if parent or rng.random() < 0.1:
            return super().submit(parent)
        for family in self.families:
            family.ran_out &= rng.random() < 0.5
        data = rng.sample(self.data, rng.randint(1, min(3, len(self.data))))
        uses = tuple(Use(datum, rng.random() < 0.4, True) for datum in data)
        devices = rng.choice([1, 1, 1, 0]) | sum(1 << g for g in self.gpus) or 1
        self.add(Task(Work(devices, rng.choice(self.families)), (), uses))

    def disturb(self):
        super().disturb()
        if self.gpus:
            self.core.resize(self.random.choice(self.gpus), self.random.choice([50, 900]), 1000)


@pytest.mark.parametrize("seed", range(200))
def test_nor_in_a_graph(seed):
    play(seed, GraphMachine)
