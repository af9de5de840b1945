"""Problems that look alike are told apart, and their costs estimated."""

import os
import threading
import time

import graphs
import numpy as np
import pytest
import torch
from explaining import (
    BURN,
    codes,
    compute,
    explain,
    job,
    kernel,
    ranked_first,
    simulated,
)
from graphs import Program, mirage, slowed, with_card
from launch import python
from support import busy, scratch

import trimtab as tt

gpu = pytest.mark.gpu
CORES = os.sched_getaffinity(0)


def test_transfer_bound_simulated(path):
    program = Program()
    for item in range(400):
        program.call("scale", [], [item])
    simulated(path, program.timed(scale=(1e6, 0.1)), mirage(1, 1))
    finding = ranked_first("transfer-bound", path)
    assert finding["lost_s"] == pytest.approx(
        explain(path)["traces"][0]["tasks_s"] - 0.04, rel=0.05
    )


def test_critical_path(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        last = None
        for _ in range(12):
            last = runtime.submit(compute, 0.04, last)
    finding = ranked_first("critical-path", path)
    assert "chain of 12" in finding["evidence"] and "compute()" in finding["evidence"]


def test_a_chain_is_not_cured_by_submitting_it_sooner(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        last = None
        for _ in range(12):
            (last := runtime.submit(compute, 0.04, last)).result()
    assert codes(path) == ["critical-path"]


def test_critical_path_through_handles_simulated(path):
    program = Program()
    for item in range(50):
        program.call("part", [], [item])
        program.call("accumulate", [item], ["total"])
    simulated(path, program.timed(part=(10, 10), accumulate=(10, 10)), mirage(8, 0))
    assert ranked_first("critical-path", path)["lost_s"] == pytest.approx(0.51 - 1 / 8, rel=0.01)


def test_tiny_tasks_do_not_take_the_blame_for_a_slow_program(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        for _ in range(100):
            time.sleep(0.005)
            runtime.submit(int)
    assert codes(path) == ["submission-starved"]


@pytest.mark.parametrize("chained", [False, True])
def test_tasks_too_small(path, chained):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        last = None
        for _ in range(20_000):
            last = runtime.submit(id, last if chained else 0)
    assert "id()" in ranked_first("tasks-too-small", path)["evidence"]


@pytest.mark.parametrize("later_s", [0, 0.01])
def test_first_call_cost(path, later_s):
    compiled, lock = [], threading.Lock()

    @tt.task
    def jitted(x):
        with lock:
            if not compiled:
                compiled.append(compute(0.5))
        time.sleep(later_s)

    with tt.Runtime(cpus=2, trace=path):
        for _ in range(30):
            jitted.submit(np.zeros(10))
    assert ranked_first("first-call-cost", path)["lost_s"] == pytest.approx(0.5, rel=0.4)


def test_first_call_cost_with_a_seed_for_each_call(path):
    with tt.Runtime(cpus=1, trace=path) as runtime:
        for seed in range(20):
            runtime.submit(lambda seed: time.sleep(0.01 if seed else 0.5), seed)
    ranked_first("first-call-cost", path)


def test_cpu_oversubscribed_by_a_neighbour(path, start):
    for core in CORES:
        start(python(f"import os\nos.sched_setaffinity(0, [{core}])\nwhile True: pass"))
    job(path, python(BURN), "--cpus", 1)
    assert "other programs" in ranked_first("cpu-oversubscribed", path)["evidence"]
    [summary] = explain(path)["traces"]
    assert summary["time_s"]["idle"] < summary["seconds"] / 3


@gpu
def test_a_neighbour_on_the_cores_costs_little_while_the_gpu_has_work(path, start):
    for core in [*CORES] * 2:
        start(python(f"import os\nos.sched_setaffinity(0, [{core}])\nwhile True: pass"))
    with tt.Runtime(gpus=1, trace=path):
        for _ in range(10):
            kernel.submit(torch.zeros(1), 0.15)
        compute(0.4)
    assert codes(path) == []


@gpu
def test_a_few_frees_and_tiny_copies_do_not_take_the_blame_for_tiny_tasks(path):
    @tt.task(on="gpu")
    def tiny(x, frees):
        if frees:
            scratch(8, x.device)
            torch.cuda.empty_cache()

    with tt.Runtime(gpus=1, trace=path):
        for n in range(2000):
            tiny.submit(torch.zeros(1), n % 200 == 0)
    ranked_first("tasks-too-small", path)
    assert "transfer-bound" not in codes(path)


@gpu
def test_slow_device(path):
    @tt.task(on="gpu")
    def work(x):
        busy(0.06 if tt.device() == "cuda:1" else 0.015)

    with tt.Runtime(trace=path):
        for _ in range(100):
            work.submit(torch.zeros(1))
    assert "cuda:1 took" in ranked_first("slow-device", path)["evidence"]


@pytest.mark.parametrize("how", ["kernels", "link", "midway"])
def test_slow_device_simulated(path, how):
    workload, machine, actual_time = graphs.batch(1500), mirage(1, 2), None
    if how == "kernels":
        workload = slowed(workload, {"cuda:1": 3})
    elif how == "link":
        machine = with_card(mirage(1, 1), 6e8)
    else:
        machine = mirage(0, 1)

        def actual_time(device, now, seconds):
            return seconds * (3 if now > 2 else 1)

    simulated(path, workload, machine, warm=False, actual_time=actual_time)
    sign = {"kernels": "3.0 times as long", "link": "uploads", "midway": "became 3.0 times slower"}
    assert sign[how] in ranked_first("slow-device", path)["evidence"]
