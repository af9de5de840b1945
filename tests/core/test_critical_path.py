"""What keeps a graph's critical path from waiting, on the virtual clock."""

import family
import graphs
import pytest
from graphs import TILE, Program, mirage, slowed
from referee import run

pytestmark = pytest.mark.usefixtures("validated_seldom")


def devices(workload, schedule, kind):
    return [run["device"] for run in schedule.tasks if workload.tasks[run["task"]].kind == kind]


def chain_with_inputs(length):
    """An input takes about as long to upload as its step takes to run."""
    program = Program()
    for step in range(length):
        program.call("step", [step], ["state"])
    return program.timed(step=(1e6, 0.7))


def test_the_inputs_of_a_chain_arrive_while_the_step_before_runs():
    assert run(chain_with_inputs(100), mirage(1, 1)).makespan < 1.05 * 100 * 0.7e-3


@pytest.mark.parametrize("tiles", [2.1, 3.2])
def test_a_prefetch_takes_only_memory_that_is_free(tiles):
    schedule = run(chain_with_inputs(20), mirage(1, 1, tiles))
    assert sum(copy["src"] == "cpu" for copy in schedule.copies) == 21


def test_data_that_an_earlier_task_has_yet_to_update_is_not_prefetched():
    program = Program()
    for _ in range(10):
        program.call("step", ["input"], ["state"])
        program.call("prepare", [], ["other input"])
        program.call("step", ["other input"], ["state"])
        program.call("prepare", [], ["input"])
    run(program.timed(step=(1e6, 3), prepare=(4, 1e6)), mirage(2, 1))


def test_the_critical_path_does_not_queue_behind_tasks_that_can_wait():
    program = Program()
    for _ in range(30):
        program.call("step", [], ["state"], 1000)
    for item in range(20):
        program.call("aside", [], [item], 1000)
    schedule = run(program.timed(step=(1e6, 5), aside=(1e6, 5)), mirage(1, 2))
    assert schedule.makespan < 1.02 * 30 * 5e-3


def test_a_lone_gpu_is_not_kept_free_for_a_chain():
    program = Program()
    for _ in range(100):
        program.call("step", [], ["state"], 1000)
    program.call("aside", [], ["other"], 1000)
    schedule = run(program.timed(step=(1e6, 5), aside=(1e6, 5)), mirage(1, 1))
    assert next(run["end"] for run in schedule.tasks if run["task"] == 100) < 0.05


def test_a_core_takes_no_task_that_most_of_the_work_must_follow():
    workload = slowed(graphs.qr(10), {"cuda:0": 0.05})
    assert run(workload, mirage(10, 1)).makespan < 1.05 * run(workload, mirage(0, 1)).makespan


def test_a_shared_model_does_not_make_fast_gpus_look_slower_than_they_are():
    cards = [f"cuda:{index}" for index in range(6)]
    workload = slowed(graphs.batch(400), dict.fromkeys(cards, 0.05))
    schedule = run(workload, family.machine(8, cards, 40e9, 1, 2))
    assert "cpu" not in devices(workload, schedule, "infer")


def test_a_core_that_is_as_fast_spares_the_copies():
    program = Program()
    for _ in range(2):
        program.call("work", [], ["a"], TILE // 2)
    workload = program.timed(work=(1, 1))
    assert devices(workload, run(workload, mirage(2, 1)), "work") == ["cpu", "cpu"]


def test_with_no_history_cores_are_tried_on_a_group_that_gpus_always_take_first():
    workload = slowed(graphs.qr(14), {"cuda:1": 5})
    schedule = run(workload, graphs.with_card(mirage(11, 1), 6e9), warm=False)
    assert devices(workload, schedule, "tsqrt").count("cpu") > 30


def test_with_no_history_a_chain_is_not_tried_on_a_core():
    workload = chain_with_inputs(100)
    assert "cpu" not in devices(workload, run(workload, mirage(2, 1), warm=False), "step")
