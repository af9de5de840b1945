"""Graphs whose data overfills the card, on the virtual clock."""

import graphs
import pytest
from graphs import Program, mirage, slowed
from referee import run

from trimtab.core import dispatch

WELL_ORDERED = {
    "wavefront, barely": (graphs.wavefront(32, 8), 10),
    "wavefront": (graphs.wavefront(32, 8), 12),
    "product": (graphs.blocked_product(9, 3), 18),
    "chains": (graphs.chains(32, 8), 6),
}

pytestmark = pytest.mark.usefixtures("validated_seldom")


def uploaded(workload, machine, **options):
    copies = run(workload, machine, **options).copies
    return sum(workload.data_bytes[copy["data"]] for copy in copies if copy["src"] == "cpu")


def in_order(workload, machine):
    return uploaded(workload, machine, pauses=dict.fromkeys(range(len(workload.tasks)), 0.0))


@pytest.mark.parametrize("name", WELL_ORDERED)
@pytest.mark.parametrize("kernels", [1, 0.05])
@pytest.mark.parametrize("warm", [True, False])
def test_a_good_order_is_kept(name, kernels, warm):
    workload, tiles = WELL_ORDERED[name]
    workload, machine = slowed(workload, {"cuda:0": kernels}), mirage(0, 1, tiles)
    assert uploaded(workload, machine, warm=warm) <= 1.2 * in_order(workload, machine)


@pytest.mark.skipif(not dispatch.__file__.endswith(".py"), reason="it patches the compiled core")
def test_it_is_kept_for_tasks_that_are_placed_as_lone_calls(monkeypatch):
    """As those of a function that has once run out of memory are."""
    monkeypatch.setattr(dispatch.Dispatch, "take", lambda *_: False)
    workload, machine = graphs.wavefront(32, 8), mirage(0, 1, 10)
    assert uploaded(workload, machine) <= 1.2 * in_order(workload, machine)


def test_copies_still_overlap_kernels():
    workload = graphs.wavefront(32, 8)
    assert run(workload, mirage(0, 1, 12)).makespan < 1.02 * len(workload.tasks) * 1e-3


def test_a_bad_order_is_not_kept():
    program = Program()
    for _ in range(8):
        for item in range(32):
            program.call("stage", [], [item])
    workload, machine = program.timed(stage=(24, 1)), mirage(0, 1, 10)
    assert uploaded(workload, machine) < 0.5 * in_order(workload, machine)


def test_an_order_that_saves_little_does_not_hold_up_several_devices():
    workload = graphs.cholesky(20)
    assert run(workload, mirage(9, 3, 36)).makespan < 1.12 * run(workload, mirage(9, 3)).makespan
