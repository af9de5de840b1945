"""Each kind of advice on tasks is followed, and its finding must then go away."""

import random
import time

import distributed
import numpy as np
import pytest
import torch
from explaining import (
    codes,
    compute,
    explain,
    interpret,
    job,
    ranked_first,
    simulated,
    stencil,
)
from graphs import Program, mirage
from launch import python

import trimtab as tt
from trimtab.diagnosis import report

gpu = pytest.mark.gpu


def test_chains_side_by_side(follow):
    def run(path, chains):
        program = Program()
        for item in range(64):
            program.call("step", [item], [item + chains])
        simulated(path, program.timed(step=(10, 10)), mirage(8, 0))

    finding = follow("critical-path", "side by side", run, 1, 8)
    assert "accumulates" not in finding["advice"]


def test_cutting_one_long_task(follow):
    def run(path, parts):
        program = Program()
        for item in range(8 + parts):
            program.call("long" if item < parts else "short", [], [item])
        simulated(path, program.timed(long=(800 / parts,) * 2, short=(10, 10)), mirage(8, 0))

    follow("critical-path", "cut it into several", run, 1, 8)


def test_accumulating(follow):
    def add(total):
        time.sleep(0.05)
        total += 1

    def run(path, option):
        total, task = tt.data(np.zeros(4)), tt.task(**{option: "total"})(add)
        with tt.Runtime(cpus=2, trace=path):
            for _ in range(16):
                task.submit(total)

    follow("critical-path", "`accumulates=`", run, "updates", "accumulates")


def test_submitting_ahead(follow):
    def run(path, is_ahead):
        with tt.Runtime(cpus=2, trace=path) as runtime:
            for _ in range(16):
                future = runtime.submit(time.sleep, 0.05)
                assert is_ahead or future.result() is None

    follow("submission-starved", "take the results afterwards", run)


def test_preparing_in_tasks(follow):
    def run(path, in_tasks):
        with tt.Runtime(cpus=2, trace=path) as runtime:
            for _ in range(16):
                prepared = runtime.submit(time.sleep, 0.05) if in_tasks else time.sleep(0.05)
                runtime.submit(lambda _: time.sleep(0.01), prepared)

    follow("submission-starved", "Make that work tasks too", run)


def test_batching(follow):
    def run(path, size):
        with tt.Runtime(cpus=2, trace=path) as runtime:
            for first in range(0, 20_000, size):
                runtime.submit(sum, range(first, first + size))

    follow("tasks-too-small", "Batch the items", run, 1, 1000)


def test_code_that_releases_the_gil(follow):
    def run(path, body):
        with tt.Runtime(cpus=2, trace=path) as runtime:
            for _ in range(16):
                runtime.submit(body, 0.05)

    finding = follow("gil-bound", "releases the GIL", run, interpret, compute)
    assert finding["lost_s"] == pytest.approx(0.4, rel=0.4)


def test_steady_work(follow):
    def run(path, worst):
        delays = iter(random.Random(0).choices([0.01, 0.01, 0.01, worst], k=60))

        @tt.task
        def solve(x):
            time.sleep(next(delays))

        with tt.Runtime(cpus=2, trace=path):
            for _ in range(60):
                solve.submit(np.zeros(10))

    finding = follow("unstable-kernel", "depends on the values", run, 0.1, 0.01)
    assert "solve()" in finding["evidence"]


@pytest.mark.parametrize(
    ("advice", "before", "after"),
    [
        ("do more in each process", [1] * 8, [1] * 250),
        ("fewer shapes", [1, 2, 3, 4] * 8, [4] * 250),
        ("keep the compiler's cache", [1] * 8, [0] * 8),
    ],
)
def test_against_compiling(follow, advice, before, after):
    def run(path, sizes):
        compiled = {0}

        @tt.task
        def jitted(x):
            time.sleep(0.005 if len(x) in compiled else 0.15)
            compiled.add(len(x))

        with tt.Runtime(cpus=1, trace=path):
            for size in sizes:
                jitted.submit(np.zeros(size))

    finding = follow("first-call-cost", advice, run, before, after)
    assert ("shapes" in finding["advice"]) == (len(set(before)) > 1)


def test_giving_each_job_of_a_sweep_several_values(tmp_path):
    source = """
        import sys, time, trimtab as tt
        loaded = []
        @tt.task
        def step():
            time.sleep(0.05 if loaded else 0.6)
            loaded.append(True)
        for _ in sys.argv[1] * 6:
            step()
    """

    def sweep(values):
        flags = "--each", ",".join(values), "--gpus", 0, "--max-concurrent", 3
        job(tmp_path / "{}.trace", [*python(source), "{}"], *flags)
        explained = explain(*(tmp_path / f"{value}.trace" for value in values))
        found = [f["advice"] for f in explained["findings"] if f["code"] == "first-call-cost"]
        return found, report.in_words(explained)

    advice, words = sweep(["a", "b", "c"])
    assert len(advice) == 3 and all("Each job of the sweep" in each for each in advice), words
    assert words.count("first-call-cost") == 1
    advice, words = sweep(["abcdefghijklmnopqrst"])
    assert not advice, words


def test_a_cluster_against_the_gil(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        list(runtime.map(interpret, [0.05] * 16))
    assert "`tt.Cluster`" in ranked_first("gil-bound", path)["advice"]
    no_web = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": no_web}
    folder = {"local_directory": str(path.parent)}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options, **folder) as workers,
        distributed.Client(workers, set_as_default=False) as client,
        tt.Cluster(client, trace=path.with_name("worker.trace")) as cluster,
    ):
        list(cluster.map(interpret, [0.05] * 16))
    traces = list(path.parent.glob("worker.*.trace"))
    assert sum(each["tasks"] for each in explain(*traces)["traces"]) == 16
    assert "gil-bound" not in codes(*traces)


@gpu
def test_more_steps_in_each_iterate_of_a_small_array(follow):
    relax, u = stencil(1, 0.0005), torch.zeros(64, 8)

    def run(path, counts):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(counts[0]):
                relax.iterate(counts[1], u)

    follow("tasks-too-small", "Do more steps in each `iterate`", run, (200, 1), (2, 100))


@gpu
def test_more_steps_in_each_iterate_against_idle_devices(follow):
    relax, u = stencil(1, 0.05), torch.zeros(64, 8)

    def run(path, counts):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(counts[0]):
                relax.iterate(counts[1], u)
                time.sleep(0.035)

    follow("submission-starved", "between the calls of `iterate`", run, (20, 1), (2, 10))
