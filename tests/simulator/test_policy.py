"""The policy, on the virtual clock. Nothing here depends on the speed of the machine."""

import csv
import random
from collections import Counter

import family
import graphs
import heft
import pytest
from graphs import TILE, Program, mirage, slowed, with_card
from msgspec.structs import replace
from referee import check, run

from trimtab.simulator import driver
from trimtab.simulator.bounds import lower_bound
from trimtab.simulator.driver import Simulation, noisy_times
from trimtab.simulator.files import Machine, Route, Step, Workload

pytestmark = pytest.mark.usefixtures("validated_seldom")


def places(workload, schedule):
    return Counter((workload.tasks[r["task"]].kind, r["device"][:3]) for r in schedule.tasks)


with (graphs.DATA / "starpu-on-mirage.csv").open() as file:
    SMALL_CASES = [row for row in csv.DictReader(file) if int(row["tiles"]) <= 16]


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda row: "-".join(list(row.values())[:4]))
def test_it_is_no_slower_than_starpu(case):
    workload = getattr(graphs, case["workload"])(int(case["tiles"]))
    machine = mirage(int(case["cpus"]), int(case["gpus"]))
    makespan = run(workload, machine).makespan
    assert lower_bound(workload, machine) <= makespan <= float(case["starpu_best_s"])


@pytest.mark.parametrize("seed", range(12))
def test_the_offline_scheduler_makes_schedules_that_could_run(seed):
    workload, machine, *_ = family.case(seed)
    schedule = heft.best(workload, machine)
    check(workload, machine, schedule)
    assert schedule.makespan >= lower_bound(workload, machine) - 1e-9


def test_it_keeps_up_with_the_offline_scheduler_on_small_graphs():
    cases = [case for case in map(family.case, range(60)) if len(case.workload.tasks) < 400]
    ratios = [run(*case[:2]).makespan / heft.best(*case[:2]).makespan for case in cases]
    assert sum(ratios) / len(ratios) < 1.06


def random_case(rng):
    program, gpus = Program(), [f"cuda:{i}" for i in range(rng.randint(0, 3))]
    sizes = [rng.choice([1, 1000, 1000, 3000]) for _ in range(rng.randint(1, 12))]
    program.sizes = {str(name): size for name, size in enumerate(sizes)}
    for _ in range(rng.randint(1, 60)):
        names = rng.sample(range(len(sizes)), rng.randint(0, min(3, len(sizes))))
        cut = rng.randint(0, len(names))
        program.call(rng.choice("abc"), names[:cut], names[cut:])
    workload = program.timed(**{k: (rng.uniform(0.1, 9), 10 ** rng.uniform(-2, 2)) for k in "abc"})
    ends = [pair for gpu in gpus for pair in (("cpu", gpu), (gpu, "cpu"))]
    routes = [
        Route(*pair, 10 ** rng.uniform(5, 8), 1e-5, ("bus",) * rng.randint(0, 2)) for pair in ends
    ]
    memory = {gpu: rng.choice([2000, 5000, 99_000]) for gpu in gpus}
    return workload, Machine(rng.randint(1, 3), memory, {"bus": 10 ** rng.uniform(5, 8)}, routes)


@pytest.mark.parametrize("seed", range(100))
def test_any_schedule_is_possible_and_respects_the_bound(seed):
    workload, machine = random_case(random.Random(seed))
    makespan = run(workload, machine, warm=seed % 2).makespan
    assert makespan >= lower_bound(workload, machine) - 1e-9


def test_the_referee_sees_a_missing_copy_and_an_early_start():
    workload, machine = graphs.cholesky(4), mirage(1, 1)
    schedule = run(workload, machine)
    with pytest.raises((AssertionError, KeyError)):
        check(workload, machine, replace(schedule, copies=schedule.copies[1:]))
    schedule.tasks[-1]["start"] = 0.0
    with pytest.raises((AssertionError, KeyError)):
        check(workload, machine, schedule)


def test_a_long_chain_goes_first_though_it_is_submitted_last():
    program = Program()
    for item in range(20):
        program.call("work", [], [item])
    for _ in range(20):
        program.call("work", [], ["chain"])
    assert run(program.timed(work=(10, 10)), Machine(2)).makespan == pytest.approx(0.2)


def test_each_device_gets_what_it_is_relatively_best_at():
    program = Program()
    for item in range(200):
        program.call("apt" if item % 2 else "inapt", [], [item], 1)
    workload = program.timed(apt=(100, 2), inapt=(8, 4))
    counts = places(workload, run(workload, mirage(4, 1)))
    assert counts["apt", "cud"] == 100 and counts["inapt", "cpu"] >= 90


def test_copies_overlap_kernels():
    program = Program()
    for item in range(100):
        program.call("work", [], [item])
    assert run(program.timed(work=(1e6, 1)), mirage(1, 1)).makespan < 0.102


def test_what_is_needed_again_stays_though_it_is_the_oldest():
    program = Program()
    for item in range(60):
        reads = [item, "table"] if item % 10 == 0 else [item]
        program.call("work", reads, ["total"])
    schedule = run(program.timed(work=(1e6, 3)), mirage(1, 1, 8))
    assert sum(copy["data"] == "table" for copy in schedule.copies) == 1


@pytest.mark.parametrize("tiles", [15, 100])
def test_data_that_is_updated_again_and_again_moves_to_the_faster_device(tiles):
    program = Program()
    for _ in range(500):
        program.call("update", [], ["state"], tiles * TILE)
    assert run(program.timed(update=(5, 0.1)), mirage(2, 1)).makespan < 0.15


def test_many_gpus_on_one_slow_bus_are_no_slower_than_none():
    workload, machine = graphs.cholesky(12), replace(mirage(8, 0), bus_bytes_per_s={"host": 3e8})
    alone = run(workload, machine).makespan
    for _ in range(8):
        machine = with_card(machine, 6e9)
    assert run(workload, machine).makespan < alone


@pytest.mark.parametrize("seed", range(60))
def test_no_task_waits_for_an_unrelated_long_one(seed):
    workload, machine = random_case(random.Random(seed))
    steps = [Step("long", (), ("apart",)), *workload.tasks]
    seconds, sizes = workload.seconds | {"long": {"cpu": 1000}}, workload.data_bytes | {"apart": 1}
    schedule = run(Workload(sizes, seconds, steps), replace(machine, cpu_workers=4))
    assert max(each["start"] for each in schedule.tasks) < 1000


def test_blocks_that_are_dear_to_move_stay_where_they_are():
    workload = graphs.stencil(6)
    schedule = run(workload, mirage(9, 3))
    moves = sum(workload.data_bytes[copy["data"]] > TILE for copy in schedule.copies)
    assert moves < len(workload.tasks) / 4


@pytest.mark.parametrize("name", ["Cholesky", "stencil", "batch"])
def test_a_gpu_more_is_no_slower(name):
    workload = graphs.OTHERS[name]()
    before = run(workload, mirage(11, 1)).makespan
    assert run(workload, mirage(10, 2)).makespan < before
    for factor, rate in ((100, 6e9), (1, 2e7)):
        poor = slowed(workload, {"cuda:1": factor}), with_card(mirage(11, 1), rate)
        assert run(*poor).makespan < 1.05 * before


def test_idle_cores_relieve_a_gpu_that_holds_all_the_data():
    workload, machine = graphs.stencil(8), mirage(11, 1)
    assert run(workload, machine).makespan < 1.15 * lower_bound(workload, machine)


@pytest.mark.parametrize("factor", [1.6, 2, 5, 20])
@pytest.mark.parametrize("warm", [True, False])
def test_tasks_are_not_stranded_with_their_data_on_a_slower_gpu(factor, warm):
    workload = graphs.stencil(8)
    before = run(workload, mirage(11, 1), warm=warm).makespan
    poor = slowed(workload, {"cuda:1": factor}), with_card(mirage(11, 1), 6e9)
    assert run(*poor, warm=warm).makespan < 1.05 * before


def test_a_rare_task_is_not_sent_to_a_slow_gpu_on_a_guess():
    workload = slowed(graphs.lu(14), {"cuda:0": 20})
    assert places(workload, run(workload, mirage(12, 1), warm=False))["getrf", "cud"] == 0


def test_an_unknown_gpu_is_timed_on_tasks_that_can_wait():
    workload = slowed(graphs.cholesky(16), {"cuda:0": 50})
    schedule = run(workload, mirage(12, 1), warm=False)
    assert places(workload, schedule)["potrf", "cud"] == 0
    assert schedule.makespan < 1.05 * run(workload, mirage(12, 0)).makespan


def test_scattered_times_cost_little():
    workload, machine = graphs.lu(16), mirage(9, 3)
    noisy = run(workload, machine, actual_time=noisy_times(0.2, seed=1))
    assert noisy.makespan < 1.05 * run(workload, machine).makespan


def test_a_gpu_that_slows_is_left_and_taken_back_when_it_recovers():
    def actual_time(device, now, seconds):
        return seconds * 30 if device == "cuda:1" and 0.2 < now < 0.8 else seconds

    schedule = run(graphs.batch(1500), mirage(1, 2), actual_time=actual_time)
    starts = [each["start"] for each in schedule.tasks if each["device"] == "cuda:1"]
    assert sum(0.2 < start < 0.8 for start in starts) <= 7
    assert sum(start > 0.8 for start in starts) > 300


def test_a_long_program_is_held_a_window_at_a_time(monkeypatch):
    monkeypatch.setattr(driver, "MAX_UNFINISHED", 100)
    simulation, most = Simulation(graphs.batch(2000), mirage(2, 1)), []
    lookahead, submit = simulation.core.lookahead, simulation.core.submit
    simulation.core.submit = lambda task: most.append(len(lookahead._tasks)) or submit(task)
    assert len(simulation.run().tasks) == 2000 and max(most) < 300
