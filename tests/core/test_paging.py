"""The choice among waiting, paging, pieces and the CPU, on a card of 1 GB with a bus of 10 GB/s."""

import pytest
from test_corners import ON_GPU, runs, scheduler, submit

from trimtab.core import estimates, sizing
from trimtab.core.costs import Family
from trimtab.core.model import ON_HOST, Datum, Task, Use, Work

MB, CARD = 10**6, 10**9
ANYWHERE = ON_HOST | ON_GPU


@pytest.fixture
def core():
    return scheduler(capacity=CARD)


def work(nbytes, devices=ON_GPU, family=None, **options):
    options = {"pages": True, "largest_bytes": 10 * MB, "plain_bytes": nbytes, **options}
    return Work(devices, family or Family(), **options)


def timed(core, **seconds):
    family, gpu = Family(), core.gpus[1]
    kinds = {"cpu": "cpu x1", "roomy": gpu.kind, "paged": gpu.paged_kind}
    for way, value in seconds.items():
        family.curve(kinds[way]).add("", 0, value)
    return family


def finish(core, run, seconds=1.0, peak=0, ran_out=False):
    if run.device:
        if run.plan.paged or ran_out:
            core.paged(run, ran_out=ran_out)
        core.launched(run, 0, peak)
    core.finished(run, seconds, 0)


def way(core, given):
    """How it runs, which an estimate must have foretold."""
    told = estimates.place(core, Task(given), 0, 0.0).how
    task = submit(core, given)
    core.decide(0.0)
    if task in core.placement.waiting:
        found = "wait"
    elif not task.runs:
        found = None
        core.abort(task, MemoryError())
    elif on_gpu := core.gpus[1].runs:
        found = "paged" if on_gpu[0].plan.paged else "whole"
    else:
        found = "cpu"
    assert told == found
    return found


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({}, "paged"),
        ({"cpu": 5.0}, "paged"),
        ({"cpu": 0.25}, "cpu"),  # Less than the copies alone.
        ({"cpu": 5.0, "paged": 4.0}, "paged"),
        ({"cpu": 5.0, "paged": 6.0}, "cpu"),
        ({"paged": 6.0}, "paged"),
        ({"paged": 0.11}, "cpu"),  # Nearly all of that is the bus, so the CPU is worth a try.
    ],
)
def test_paging_or_the_cpu(core, seconds, expected):
    assert way(core, work(2 * CARD, ANYWHERE, timed(core, **seconds))) == expected


@pytest.mark.parametrize(
    ("devices", "options", "expected"),
    [
        (ON_GPU, {"plain_bytes": CARD // 2}, "whole"),
        (ON_GPU, {"pages": False}, None),
        (ANYWHERE, {"pages": False}, "cpu"),
        (ON_GPU, {"largest_bytes": CARD + 1}, None),
        (ON_GPU, {"largest_bytes": 600 * MB}, "paged"),
        (ANYWHERE, {"largest_bytes": 600 * MB}, "cpu"),
    ],
)
def test_what_rules_paging_out(core, devices, options, expected):
    assert way(core, work(2 * CARD, devices, **options)) == expected


def test_it_waits_as_long_as_paging_would_lose(core):
    core.resize(1, CARD // 2, CARD)
    assert way(core, work(900 * MB, family=timed(core, roomy=1.0, paged=4.0))) == "wait"
    assert list(core.placement.waiting.values()) == [3.0]
    core.decide(3.0)
    assert [run.plan.paged for run in core.gpus[1].runs] == [True]


def test_it_does_not_wait_if_paging_costs_next_to_nothing(core):
    core.resize(1, CARD // 2, CARD)
    assert way(core, work(900 * MB, family=timed(core, roomy=1.0, paged=1.01))) == "paged"


def test_paged_runs_teach_nothing_of_those_that_fit(core):
    given, gpu = work(2 * CARD), core.gpus[1]
    for _ in range(3):
        submit(core, given)
        finish(core, *runs(core), seconds=9.0, peak=CARD)
    assert [name for name, curve in given.family.curves.items() if curve.points] == [gpu.paged_kind]
    assert gpu.upload.per_byte == pytest.approx(1e-10, rel=0.5)  # Though 2 GB came in 1 ms.


def piece_sizes(core, given, uses, most):
    """A piece of over `most` rows has an operator that is too big."""
    task, sizes = submit(core, given, (), uses), []
    while task.state != "done":
        (run,) = runs(core)
        sizes += [run.rows] if run.device else []
        if run.rows > most:
            core.out_of_memory(run, MemoryError(), 0, oversize=True)
        else:
            finish(core, run)
    return sizes


def split(rows=64):
    given = work(rows * MB, size=rows * MB, rows=rows, row_bytes=MB)
    return given, (Use(Datum(2 * CARD), False, True),)


def test_rows_pass_through_big_weights_together_as_far_as_operators_allow(core):
    given, uses = split()
    assert piece_sizes(core, given, uses, most=64) == [64]
    assert piece_sizes(core, given, uses, most=20) == [64, 32, 16, 16, 16, 16]
    assert piece_sizes(core, given, uses, most=20) == [16] * 4


@pytest.mark.parametrize(("weights", "expected"), [(1200 * MB, 8), (4 * CARD, 64)])
def test_pieces_are_as_big_as_saves_copies(core, weights, expected):
    """Eight rows fill the card. More must be paged themselves, which only big weights repay."""
    given, _ = split()
    uses = (Use(Datum(weights), False, True),)
    estimates.note_trace(Task(given, (), uses), 64 * 100 * MB)
    assert set(piece_sizes(core, given, uses, most=64)) == {expected}


@pytest.mark.parametrize(
    ("nbytes", "peak", "options", "expected"),
    [
        (100 * MB, None, {}, True),
        (100 * MB, 100 * MB, {}, False),
        (100 * MB, 800 * MB, {}, True),
        (MB, None, {}, False),
        (MB, None, {"irreversible": True}, True),
        (100 * MB, None, {"pages": False}, False),
        (100 * MB, None, {"updates": False}, False),
    ],
)
def test_which_updates_run_under_the_pager(core, nbytes, peak, options, expected):
    given = work(nbytes, **{"updates": True, **options})
    if peak is not None:
        given.family.peaks("gpu").add(*sizing.peak_point(Task(given), 1), peak)
    submit(core, given)
    (run,) = runs(core)
    assert (run.plan.guarded, run.plan.paged) == (expected, False)


def test_an_update_that_overflows_has_the_next_planned_as_paged(core):
    given = work(100 * MB, updates=True)
    submit(core, given)
    finish(core, *runs(core), peak=CARD // 2, ran_out=True)
    assert not given.family.peaks("gpu").points
    assert way(core, given) == "paged"
