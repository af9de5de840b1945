"""Each kind of advice on cores and waits is followed, and its finding must then go away."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from explaining import (
    BURN,
    codes,
    compute,
    explain,
    job,
    kernel,
    unmodified,
)
from launch import python
from support import busy

import trimtab as tt
from trimtab.trace import reading

gpu = pytest.mark.gpu
CORES = os.sched_getaffinity(0)


def prepare():
    """Keep a core busy for 0.3 s by the clock, however much of it others take."""
    end = time.monotonic() + 0.3
    while time.monotonic() < end:
        compute(0.001)


def test_leaving_out_the_tasks_own_pools(follow):
    def with_a_pool(threads):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(compute, [0.2] * 4 * len(CORES)))

    def run(path, threads):
        with tt.Runtime(cpus=2, trace=path) as runtime:
            for _ in range(2):
                runtime.submit(with_a_pool, threads)

    sign = "threads ready to run"
    follow("cpu-oversubscribed", "leave out the threads", run, 4 * len(CORES), 1, sign)


def test_fewer_processes_in_a_job_that_has_its_cores(follow):
    def run(path, separator):
        loop = f'for n in 1 2 3 4 5 6; do "$@" {separator} done; wait'
        job(path, ["sh", "-c", loop, "sh", *python(BURN.replace("0.5", "0.2"))], "--cpus", 1)

    finding = follow("cpu-oversubscribed", "Run at most 1 of", run, "&", ";", "on 1 core")
    assert "--cpus N" not in finding["advice"]


def test_waiting_for_a_neighbour_to_end(follow, start):
    busy_on = "import os\nos.sched_setaffinity(0, [{}])\nwhile True: pass"
    neighbours = [start(python(busy_on.format(core))) for core in CORES]

    def run(path, have_ended):
        for neighbour in neighbours if have_ended else ():
            neighbour.kill()
            neighbour.wait()
        job(path, python(BURN), "--cpus", 1)

    follow("cpu-oversubscribed", "Its cores were reserved", run)


@gpu
def test_a_wait_that_sleeps(follow):
    @tt.task(on="gpu")
    def poll(x, sleeps):
        busy(0.25)
        (event := torch.cuda.Event()).record()
        if sleeps:
            tt.synchronize()
        while not event.query():
            pass

    def run(path, sleeps):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(5):
                poll(torch.zeros(1), sleeps)

    assert "poll()" in follow("spin-wait", "`tt.synchronize()`", run)["evidence"]


@gpu
def test_blocking_waits_in_an_unmodified_program(follow, least_cost):
    least_cost(0.6)

    def run(path, sleeps):
        source = (
            "import ctypes; from trimtab.devices.system import cuda_runtime_library as name\n"
            "ctypes.CDLL(name(torch.version.cuda or '')).cudaSetDeviceFlags(4)\n"
        ) * sleeps + "for _ in range(12): torch.cuda._sleep(250_000_000); x.item()"
        job(path, unmodified(source), "--gpus", 1)

    finding = follow("spin-wait", "cudaSetDeviceFlags", run)
    assert "already sleep" not in finding["advice"]


@gpu
def test_intercepting_an_unmodified_program(follow, least_cost):
    least_cost(0.6)

    def run(path, is_intercepted):
        source = "for _ in range(12): torch.cuda._sleep(250_000_000); x.item()"
        job(path, unmodified(source), "--gpus", 1, *["--intercept"] * is_intercepted)

    follow("spin-wait", "`--intercept`", run)


@gpu
def test_preparing_while_the_gpu_works(follow):
    def run(path, call):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(5):
                prepare()
                call(torch.zeros(1), 0.3)

    finding = follow("alternating-phases", "`submit`", run, kernel, kernel.submit)
    assert finding["lost_s"] == pytest.approx(4 * 0.3, rel=0.3)


@gpu
def test_a_second_series_of_tasks(follow):
    def run(path, series):
        with tt.Runtime(cpus=1, gpus=1, trace=path) as runtime:
            last = [None] * series
            for step in range(6):
                ready = runtime.submit(lambda _: prepare() or torch.zeros(1), last[step % series])
                last[step % series] = kernel.submit(ready, 0.3)

    follow("alternating-phases", "independent series", run, 1, 2)


@gpu
def test_the_same_in_an_unmodified_program(follow, least_cost):
    least_cost(1)

    def run(path, steps):
        source = f"""
            import time, torch
            def prepare():
                end = time.time() + 0.4
                while time.time() < end: pass
            for _ in range(7):
                torch.cuda._sleep(400_000_000); {steps}
        """
        job(path, python(source), "--gpus", 1)

    before, after = "torch.cuda.synchronize(); prepare()", "prepare(); torch.cuda.synchronize()"
    finding = follow("alternating-phases", "before waiting for this one", run, before, after)
    assert "`submit`" not in finding["advice"]


@gpu
def test_two_such_jobs_on_one_card(follow, least_cost, monkeypatch, tmp_path):
    least_cost(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def run(path, count):
        (started := tmp_path / f"of {count}").mkdir()
        source = f"""
            import fcntl, os, time, torch
            torch.zeros(1, device="cuda")
            os.mkdir(os.path.join({str(started)!r}, str(os.getpid())))
            while len(os.listdir({str(started)!r})) < {count}:
                time.sleep(0.01)
            for _ in range(7):
                with open({str(tmp_path / "card")!r}, "w") as card:
                    fcntl.flock(card, fcntl.LOCK_EX)  # Emulated kernels would not take turns.
                    torch.cuda._sleep(400_000_000)
                    torch.cuda.synchronize()
                end = time.time() + 0.4
                while time.time() < end: pass
        """
        paths = [path, path.with_name("other.trace")][:count]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda each: job(each, python(source), "--gpu-memory", "30MiB"), paths))

    follow("alternating-phases", "run two such jobs at once", run, 1, 2)
    assert "spin-wait" not in codes(tmp_path / "after.trace")


@gpu
def test_a_python_job_that_stops_polling(follow, least_cost):
    least_cost(0.6)

    def run(path, wait):
        source = f"""
            import torch
            for _ in range(12):
                torch.cuda._sleep(250_000_000)
                (event := torch.cuda.Event()).record()
                {wait}
        """
        job(path, python(source), "--gpus", 1)

    advice = "call `torch.cuda.synchronize()` instead"
    follow("spin-wait", advice, run, "while not event.query(): pass", "torch.cuda.synchronize()")


def test_cpus_against_a_librarys_pool(follow, least_cost):
    """As OpenMP does, the pool takes its size from the environment."""
    least_cost(0.5)
    count = f"${{OMP_NUM_THREADS:-{4 * len(CORES)}}}"
    pool = ["sh", "-c", f'for n in $(seq {count}); do "$@" & done; wait', "sh", *python(BURN)]

    def run(path, flags):
        job(path, pool, *flags)

    after = "--cpus", len(CORES)
    follow("cpu-oversubscribed", "` limits those", run, (), after, "threads ready to run")


def test_more_cores_for_a_job_that_has_too_few(follow, least_cost):
    least_cost(0.25)

    def run(path, cpus):
        job(path, ["sh", "-c", '"$@" & "$@"; wait', "sh", *python(BURN)], "--cpus", cpus)

    follow("cpu-oversubscribed", "give it more cores", run, 1, 2, "threads ready to run")


def test_fewer_of_a_sweeps_jobs_at_once(tmp_path, least_cost):
    least_cost(0.3)
    values = [str(value) for value in range(3 * len(CORES))]

    def advice(at_once):
        flags = "--each", ",".join(values), "--gpus", 0, "--max-concurrent", at_once
        job(tmp_path / "{}.trace", [*python(BURN), "{}"], *flags)
        findings = explain(*(tmp_path / f"{value}.trace" for value in values))["findings"]
        return [each["advice"] for each in findings if each["code"] == "cpu-oversubscribed"]

    assert "lower `--max-concurrent`" in advice(len(values))[0]
    assert not advice(1)
    assert reading.read(str(tmp_path / "0.trace")).header.setup.max_concurrent == 1
