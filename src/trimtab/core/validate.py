"""Recomputes every counter in the core. Tests call it after each event and decision.

The fault campaign spends most of its time here, which is why this counts in plain loops.
"""

from collections.abc import Collection, Iterable
from typing import TypeVar

from trimtab.core.cores import Cores
from trimtab.core.memory import Gpu
from trimtab.core.model import (
    DONE,
    DRAINING,
    FETCHING,
    ON_HOST,
    QUEUED,
    READY,
    RUNNING,
    WAITING,
    Datum,
    Run,
    Task,
)
from trimtab.core.scheduler import Scheduler

T = TypeVar("T")


def validate(core: Scheduler, tasks: Iterable[Task], refused: Collection[Task] = ()) -> None:
    """Raise AssertionError if `core` is inconsistent.

    `tasks` holds all its unfinished tasks, and `refused` those whose `Refuse` awaits its answer.
    """
    live = [task for task in tasks if task.state is not DONE]
    ready = [task for task in live if task.state is READY]
    runs = _runs(core, live)
    _graph(core, live)
    _data(core, live, ready)
    _sums(core, live)
    _cores(core.cores)
    _lookahead(core, live)
    for gpu in core.gpus.values():
        _gpu(gpu)
    _tasks_and_runs(live, ready, runs)
    _nothing_is_lost(core, ready, refused)


def _count(items: Iterable[T]) -> dict[T, int]:
    counts: dict[T, int] = {}
    for item in items:
        counts[item] = counts[item] + 1 if item in counts else 1
    return counts


def _runs(core: Scheduler, live: list[Task]) -> set[Run]:
    runs = {task.parent for task in live if task.parent and task.parent.state is RUNNING}
    runs |= core.cores.active
    for gpu in core.gpus.values():
        runs.update(gpu.runs)
    return runs


def _graph(core: Scheduler, live: list[Task]) -> None:
    blockers = _count([successor for task in live for successor in task.successors])
    consumers = _count([producer for task in live for producer in task.inputs])
    for task in live:
        if task.work.devices or task.uses:  # Otherwise it waits for something outside.
            assert task.blockers == blockers.get(task, 0), "blockers"
        assert (task.state is WAITING) == bool(task.blockers or task in core.unblocked), "state"
        assert not task.consumers or task in consumers, "consumers"
    results = {task.result for task in (*live, *consumers)}
    for gpu in core.gpus.values():
        for datum in gpu.replicas:
            assert not datum.is_result or datum in results or datum.arriving, "a result has leaked"
    live_results, nbytes = set(), 0
    for producer, count in consumers.items():
        assert producer.consumers == count, "consumers"
        if producer.state is DONE and producer.result_bytes:
            live_results.add(producer)
            nbytes += producer.result_bytes
    assert (core.throttle.live_results, core.throttle.bytes) == (live_results, nbytes), (
        "live results"
    )


def _data(core: Scheduler, live: list[Task], ready: list[Task]) -> None:
    uses = [use for task in live for use in task.uses]
    updates = _count([use.datum for use in uses if use.writes])
    wanted: dict[Datum, set[Task]] = {}
    for task in core.dispatch.ready.tasks:
        for use in task.uses:
            wanted.setdefault(use.datum, set()).add(task)
    for datum, count in _count([use.datum for use in uses]).items():
        assert datum.pending == count, "pending uses"
        assert datum.updates == updates.get(datum, 0), "pending updates"
        assert datum.valid & ON_HOST or datum.valid.bit_count() == 1, "valid copies"
        assert not (datum.forwarded and datum.valid & (ON_HOST | datum.forwarded)), "forwarded"
        assert not datum.forwarding & ~datum.arriving, "forwarding"
        if datum.wanted_by or datum in wanted:
            assert datum.wanted_by.keys() == wanted.get(datum), "wanted by"
    is_written: dict[Datum, bool] = {}
    for task in ready:
        unheld = [] if task.terms else [total.datum for total in task.sums]
        for use in [use for use in task.uses if use.datum not in unheld]:
            if use.datum in is_written:
                assert not (use.writes or is_written[use.datum]), "a writer is not alone"
            is_written[use.datum] = use.writes


def _sums(core: Scheduler, live: list[Task]) -> None:
    """Each term is free or has one task, and none is free while a task waits."""
    held = [term for task in live for term in task.terms]
    for total in {total for task in live for total in task.sums}:
        for term in (total.datum, *total.partials):
            taken = sum([term in task.terms and total in task.sums for task in live])
            assert taken + total.free.count(term) == 1 and held.count(term) <= 1, "terms"
        is_stalled = total.free and any(task.state is not DONE for _, task in total.waiting)
        assert not is_stalled or total in core.sums.freed, "a term is idle"


def _cores(cores: Cores) -> None:
    threads = lent = 0
    for run in cores.active:
        threads, lent = threads + run.threads, lent + run.lent
        assert run.state is RUNNING and not run.children, "an active run is not running"
        for use in run.task.uses if run.rows else ():  # Joining pieces takes no data.
            assert use.datum.valid & ON_HOST, "stale data on the CPU"
    assert (cores.free, cores.lent) == (cores.total - threads, lent), "free and lent cores"


def _lookahead(core: Scheduler, live: list[Task]) -> None:
    groups = [task.group for task in live if task.level >= 0]
    assert core.lookahead.unfinished == len(groups), "unfinished"
    for group in core.lookahead.groups.all.values():
        assert group.unfinished == groups.count(group), "unfinished in a group"
    ready = core.dispatch.ready
    grouped = [item[2] for bucket in ready.buckets for item in bucket]
    assert len(grouped) == len(ready.tasks) and ready.tasks.keys() == set(grouped), "buckets"
    for task in grouped:
        assert task.state is READY and not task.runs, "ready twice"


def _gpu(gpu: Gpu) -> None:
    bit, pinned = 1 << gpu.device, []
    assert gpu.stored == sum(gpu.replicas.values()), "stored bytes"
    for run in gpu.runs:
        if run.state is QUEUED:
            continue
        for use in run.plan.resident:
            datum = use.datum
            pinned.append(datum)
            assert datum in gpu.replicas, "a pinned replica has no space"
            usable = datum.valid if use.writes else datum.valid | datum.forwarded
            assert run.state is FETCHING or usable & bit, "stale replica"
            if use.writes and run.state in (RUNNING, DRAINING):
                stale = (datum.valid | datum.forwarded) & ~(bit | ON_HOST)
                assert not stale, "a stale copy survives"
    if gpu.expected is not None:
        assert any(gpu.expected in run.task.successors for run in gpu.runs), "expected"
    assert gpu.pins == _count(pinned), "pins"
    for datum in gpu.replicas:
        held = datum.valid | datum.forwarded | datum.arriving
        assert held & bit or datum in gpu.pins, "space for nothing"


def _tasks_and_runs(live: list[Task], ready: list[Task], runs: set[Run]) -> None:
    """Every run, child and row is accounted for."""
    parents, running = [task.parent for task in live], [run.task for run in runs]
    for run in runs:
        assert run.children == parents.count(run), "children"
        assert run.task.state is READY, "a run outlives its task"
    for quota in {task.work.quota for task in live}:
        if quota is not None:
            assert quota.running == [task.work.quota for task in running].count(quota), "quota"
    for task in ready:
        assert task.runs == running.count(task), "runs"
        if task.progress is not None and task.cause is None:
            todo = task.progress.rows_left + (task.progress.for_cpu or (0, 0))[1]
            taken = sum([run.rows for run in runs if run.task is task])
            assert todo + taken + task.progress.rows_done == task.work.rows, "rows"


def _nothing_is_lost(core: Scheduler, ready: list[Task], refused: Collection[Task]) -> None:
    """Every ready task is running or in some queue."""
    idle = {task for task in ready if not task.runs}
    idle.difference_update(
        refused, core.placement.waiting, core.dispatch.ready.tasks, core.awaiting_host
    )
    if idle:
        parked = [quota.parked for quota in {task.work.quota for task in idle} if quota is not None]
        parked += [total.waiting for total in core.sums.short]
        queues = (core.cores.ready, *parked, *core.placement.queues.values())
        idle.difference_update([entry[-1] for queue in queues for entry in queue])
        idle.difference_update(
            [entry[-1] for held in core.throttle.held.values() for entry in held]
        )
        assert not idle, "a task is in no queue"
