"""Situations that the fault campaign reaches only once in thousands of seeds."""

import pytest

from trimtab.core.commands import Copy, Stage
from trimtab.core.costs import Curve, Family, Link
from trimtab.core.memory import Gpu
from trimtab.core.model import FENCE, HOST, ON_HOST, Datum, Quota, Run, Task, Use, Work
from trimtab.core.scheduler import Scheduler

ON_GPU = 1 << 1


def scheduler(cpus=1, capacity=1000):
    core = Scheduler(cpus, "cpu", lambda task: (task.work, task.uses))
    core.add_gpu(Gpu(1, "gpu", Link(Curve()), Link(Curve())))
    core.resize(1, capacity, capacity)
    return core


def submit(core, *args, **options):
    core.submit(task := Task(*args, **options))
    return task


def runs(core):
    """Decide, and let every copy arrive. Returns the runs that start."""
    started = []
    while commands := core.decide(0.0):
        for command in commands:
            if isinstance(command, Copy):
                core.copied(command, 0.001)
            elif isinstance(command, Stage):
                core.staged(command.run)
        started += [command for command in commands if isinstance(command, Run)]
    return started


def runs_of_one_decision(core):
    return [command for command in core.decide(0.0) if isinstance(command, Run)]


def quicker_on_the_cpu():
    """The CPU is the better place even after a wait for one task."""
    family = Family()
    for kind, seconds in (("cpu x1", 0.001), ("gpu", 10.0)):
        family.curve(kind).add("", 0, seconds)
    return Work(ON_HOST | ON_GPU, family)


def test_a_cancelled_task_does_not_keep_another_from_an_idle_core():
    core = scheduler()
    submit(core, Work(ON_HOST))
    cancelled, last = submit(core, Work(ON_HOST)), submit(core, quicker_on_the_cpu())
    first, *more = runs(core)
    assert [run.task for run in more] == []
    core.abort(cancelled, KeyboardInterrupt())
    core.finished(first, 0.001, 0)
    assert [(run.task, run.device) for run in runs_of_one_decision(core)] == [(last, HOST)]


def test_nor_does_one_that_waits_for_its_quota():
    core, group = scheduler(), Work(ON_HOST, quota=Quota(1))
    submit(core, group)
    (parent,) = runs(core)
    submit(core, group)
    child = submit(core, quicker_on_the_cpu(), parent=parent)
    assert [(run.task, run.device) for run in runs_of_one_decision(core)] == [(child, HOST)]


def test_a_call_that_waits_for_its_own_piece_lets_others_pass():
    core, family = scheduler(), Family()
    submit(core, Work(ON_GPU, family, size=40, plain_bytes=40, rows=40, row_bytes=1))
    (whole,) = runs(core)
    core.out_of_memory(whole, MemoryError(), 0)
    (probe,) = runs(core)
    awaited = submit(core, Work(ON_GPU, family))
    follower = Task(FENCE, parent=probe)
    follower.blockers = 1
    core.submit(follower)
    assert [run.task for run in runs(core)] == [awaited]


@pytest.mark.parametrize(
    ("use", "rows", "room"),
    [
        ({"moves": True}, 1, 1000),
        ({"moves": False}, 1, 400),
        ({"moves": True, "cut": True}, 9, 400),
    ],
)
def test_a_parents_replica_is_room_only_for_a_child_that_shares_it(use, rows, room):
    core, datum = scheduler(), Datum(600)
    submit(core, Work(ON_GPU), uses=(Use(datum, False, moves=True),))
    (parent,) = runs(core)
    child = submit(core, Work(ON_GPU, rows=rows), uses=(Use(datum, False, **use),), parent=parent)
    assert core.gpus[1].room(child) == room


def test_a_task_ends_before_the_fence_that_waited_for_it():
    core, use = Scheduler(1, "cpu", None), Use(Datum(8), True)
    task, fence = submit(core, Work(ON_HOST), uses=(use,)), submit(core, FENCE, uses=(use,))
    (run,) = runs(core)
    assert core.hand_over(run, 0.001) is None
    assert core.decide(0.0) == [task, fence]


def test_a_history_may_hold_copies_of_no_bytes():
    curve = Curve()
    curve.add("0", 0, 0.001)
    assert 0 < Link(curve).seconds(1 << 20) < 1


def test_a_call_that_fails_on_its_way_to_the_cpu_gets_no_more_pieces():
    core, family, datum = scheduler(cpus=2), Family(), Datum(10)
    work = Work(ON_HOST | ON_GPU, family, size=4000, plain_bytes=4000, rows=40, row_bytes=100)
    for rows in (1, 4, 16):
        family.curve(core.cores.kinds[1]).add(*work.point(rows), 0.001, first=False)
    task = submit(core, work, (), (Use(datum, False, True),))
    for _ in range(3):
        for run in runs(core):
            if run.device:
                core.launched(run, 0, 0)
            core.finished(run, 1.0 if run.device else 0.001, 0)
    core.damage(datum, lost := MemoryError())
    commands = core.decide(0.0)
    assert task.cause is lost
    while task not in commands:
        for run in list(core.gpus[1].runs):
            core.failed(run, lost)
        commands = core.decide(0.0)
    assert not core.gpus[1].runs
