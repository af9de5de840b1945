"""Runs with nothing much wrong must get no finding."""

import random
import time

import graphs
import numpy as np
import pytest
import torch
from explaining import compute, explain, interpret, is_healthy, simulated
from graphs import mirage
from launch import output, python
from support import busy, floats

import trimtab as tt
from trimtab.simulator.driver import noisy_times

gpu = pytest.mark.gpu

SIMULATED = {
    "Cholesky on 3 GPUs": (graphs.cholesky, 24, mirage(9, 3)),
    "Cholesky on cores": (graphs.cholesky, 16, mirage(12, 0)),
    "LU on 2 GPUs": (graphs.lu, 20, mirage(10, 2)),
    "Cholesky with some eviction": (graphs.cholesky, 24, mirage(9, 3, 72)),
    "stencil": (graphs.stencil, 8, mirage(11, 1)),
    "sparse tree on cores": (graphs.sparse_tree, 400, mirage(4, 0)),
    "batch": (graphs.batch, 1000, mirage(4, 2)),
}


@pytest.mark.parametrize("name", SIMULATED)
@pytest.mark.parametrize("warm", [True, False])
def test_simulated_graphs(path, name, warm):
    build, size, machine = SIMULATED[name]
    assert is_healthy(
        simulated(path, build(size), machine, warm=warm, actual_time=noisy_times(0.2, 0))
    )
    [summary] = explain(path)["traces"]
    assert summary["tasks_s"] / 1.6 < summary["lower_bound_s"] < summary["tasks_s"]


def test_independent_tasks_that_release_the_gil(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        for _ in range(40):
            runtime.submit(compute, 0.03)
    assert is_healthy(path)


def test_tasks_that_sleep(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        for seconds in random.Random(0).choices([0.005, 0.02, 0.06], k=40):
            runtime.submit(time.sleep, seconds)
    assert is_healthy(path)


def test_python_on_one_worker(path):
    with tt.Runtime(cpus=1, trace=path) as runtime:
        for _ in range(20):
            runtime.submit(interpret, 0.03)
    assert is_healthy(path)


def test_python_beside_a_download(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        runtime.submit(time.sleep, 0.6)
        runtime.submit(interpret, 0.6)
    assert is_healthy(path)


@pytest.mark.parametrize(
    ("quick", "slow", "pattern"),
    [
        (5, 80, "qqqs" * 12),
        ("eval", "train", "q" * 12 + "s" * 12),
        (False, True, "qqqs" * 8),
        (["a"], ["a"] * 16, "qqqs" * 8),
    ],
    ids=["number", "text", "flag", "length"],
)
def test_times_that_follow_an_argument(path, quick, slow, pattern):
    @tt.task
    def iterate(x, setting):
        time.sleep(0.08 if setting == slow else 0.005)

    with tt.Runtime(cpus=2, trace=path):
        for letter in pattern:
            iterate.submit(np.zeros(4), slow if letter == "s" else quick)
    assert is_healthy(path)


def test_the_biggest_task_first(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        list(runtime.map(time.sleep, [0.4] + [0.02] * 20))
    assert is_healthy(path)
    assert explain(path)["traces"][0]["lower_bound_s"] >= 0.4


def test_tasks_that_work_between_and_after_their_children(path):
    @tt.task
    def parent():
        for _ in range(2):
            tt.task(time.sleep)(0.02)
            time.sleep(0.05)

    with tt.Runtime(cpus=1, trace=path):
        for _ in range(4):
            parent.submit()
    assert is_healthy(path)
    [summary] = explain(path)["traces"]
    assert summary["time_s"]["work"] == pytest.approx(summary["tasks_s"], rel=0.1)
    assert summary["lower_bound_s"] == pytest.approx(0.56, rel=0.1)


def test_tasks_that_wait_for_tasks(path):
    @tt.task
    def halves(depth):
        if not depth:
            return compute(0.03)
        return [future.result() for future in (halves.submit(depth - 1), halves.submit(depth - 1))]

    with tt.Runtime(cpus=2, trace=path):
        halves(5)
    assert is_healthy(path)


def test_a_chain_that_uses_every_core(path):
    matrix = np.ones((1200, 1200))
    with tt.Runtime(cpus=2, trace=path) as runtime:
        last = matrix
        for _ in range(12):
            last = runtime.submit(np.matmul, last, matrix)
    assert is_healthy(path)


def test_a_runtime_with_nothing_to_do(path):
    with tt.Runtime(trace=path):
        time.sleep(0.2)
    assert is_healthy(path)


@tt.task(on="gpu")
def infer(model, batch):
    busy(0.03)
    return batch[:1] * model[0]


@gpu
@pytest.mark.parametrize("cards", [1, 2])
def test_a_stream_of_batches(path, cards):
    with tt.Runtime(gpus=cards, trace=path):
        list(infer.map([floats(1)] * 30 * cards, model=floats(4)))
    assert is_healthy(path)


@gpu
def test_blocking_calls_whose_waits_sleep(path):
    @tt.task(on="gpu")
    def step(x):
        busy(0.1)
        return x.item()

    with tt.Runtime(gpus=1, trace=path):
        for _ in range(10):
            step(torch.zeros(1))
    assert is_healthy(path)


@gpu
def test_a_program_that_prepares_while_the_gpu_works(path):
    with tt.Runtime(gpus=1, trace=path):
        model = tt.data(floats(4))
        for _ in range(30):
            compute(0.02)
            infer.submit(model, floats(1))
    assert is_healthy(path)


@pytest.mark.parametrize(
    "command", [["true"], ["sleep", "0.4"], python("sum(range(30_000_000))")], ids=str
)
def test_unmodified_programs(path, command):
    output("run", "--trace", path, "--", *command)
    assert is_healthy(path)


@gpu
def test_an_unmodified_program_that_keeps_its_gpu_busy(path):
    source = """
        import torch
        x = torch.zeros(8 << 20, device="cuda")
        for _ in range(8): torch.cuda._sleep(250_000_000); x[0].item()
    """
    output("run", "--trace", path, "--gpus", 1, "--", *python(source))
    assert is_healthy(path)
    assert explain(path)["traces"][0]["time_s"]["gpu"] == pytest.approx(2, rel=0.25)
