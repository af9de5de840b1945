"""Each problem is provoked, live or in the simulator, and must be ranked first."""

import contextlib
import os
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from explaining import codes, compute, explain, interpret, ranked_first, simulated
from graphs import Program, mirage, slowed, with_card
from launch import python, trimtab
from support import MiB, busy, floats, scratch

import trimtab as tt

gpu = pytest.mark.gpu
CORES = os.sched_getaffinity(0)


@tt.task(on="gpu")
def kernel(x, seconds):
    busy(seconds)


@contextlib.contextmanager
def bandwidth(rate):
    emulator.set_bandwidth(0, rate)
    try:
        yield
    finally:
        emulator.set_bandwidth(0, "12GB/s")


def job(path, source, *flags):
    done = trimtab("run", "--trace", path, *flags, "--", *source)
    assert done.returncode == 0, done.stderr


def test_transfer_bound_simulated(path):
    program = Program()
    for item in range(400):
        program.call("scale", [], [item])
    simulated(path, program.timed(scale=(1e6, 0.1)), mirage(1, 1))
    finding = ranked_first("transfer-bound", path)
    assert finding["lost_s"] == pytest.approx(
        explain(path)["traces"][0]["tasks_s"] - 0.04, rel=0.05
    )


@gpu
def test_transfer_bound(path):
    x = floats(8)
    with bandwidth("200MB/s"), tt.Runtime(gpus=1, trace=path):
        for _ in range(15):
            kernel.submit(x, 0.005)
    evidence = ranked_first("transfer-bound", path)["evidence"]
    # A copy's time includes starting it, so the rate is a little under the link's.
    assert 0.17 <= float(re.search(r"120 MiB, at (\S+) GB/s", evidence)[1]) <= 0.2


@gpu
def test_eviction_thrash(path):
    @tt.task(on="gpu", updates="total")
    def add(total, tile):
        busy(0.005)

    tiles, total = [tt.data(floats(4)) for _ in range(6)], tt.data(torch.zeros(1))
    with bandwidth("200MB/s"), tt.Runtime(gpus=1, gpu_memory="10MiB", trace=path):
        for tile in tiles * 7:
            add.submit(total, tile)
    ranked_first("eviction-thrash", path)


def test_eviction_thrash_simulated(path):
    simulated(path, slowed(graphs.lu(20), {"cuda:0": 0.2}), mirage(1, 1, 6))
    ranked_first("eviction-thrash", path)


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


def test_submission_starved(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        for _ in range(20):
            time.sleep(0.03)
            runtime.submit(compute, 0.01)
    ranked_first("submission-starved", path)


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


@gpu
def test_the_user_is_not_told_to_batch_trimtabs_own_pieces(path):
    @tt.task(on="gpu", split="x")
    def widen(x):
        torch.empty(len(x) << 18, dtype=torch.uint8, device=x.device)
        return x

    with tt.Runtime(gpus=1, gpu_memory="4MiB", trace=path):
        widen(torch.ones(8000))  # Enough pieces to lose the 50 ms that a finding needs.
    [found] = [f for f in explain(path)["findings"] if f["code"] == "tasks-too-small"]
    assert "pieces, such as widen()" in found["evidence"] and "gpu_memory=" in found["advice"]


def test_gil_bound(path):
    with tt.Runtime(cpus=2, trace=path) as runtime:
        for _ in range(16):
            runtime.submit(interpret, 0.05)
    assert ranked_first("gil-bound", path)["lost_s"] == pytest.approx(0.4, rel=0.4)


def test_unstable_kernel(path):
    delays = iter(random.Random(0).choices([0.01, 0.01, 0.01, 0.1], k=60))

    @tt.task
    def solve(x):
        time.sleep(next(delays))

    with tt.Runtime(cpus=2, trace=path):
        for _ in range(60):
            solve.submit(np.zeros(10))
    assert "solve()" in ranked_first("unstable-kernel", path)["evidence"]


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


def test_cpu_oversubscribed_by_its_own_pools(path):
    def with_a_pool():
        with ThreadPoolExecutor(2 * len(CORES)) as pool:
            list(pool.map(compute, [0.15] * 2 * len(CORES)))

    with tt.Runtime(cpus=2, trace=path) as runtime:
        for _ in range(4):
            runtime.submit(with_a_pool)
    assert "threads ready to run" in ranked_first("cpu-oversubscribed", path)["evidence"]


BURN = "import time\nwhile time.process_time() < 0.5: pass"


def test_cpu_oversubscribed_unmodified(path):
    job(
        path, ["sh", "-c", 'for n in 1 2 3; do "$@" & done; wait', "sh", *python(BURN)], "--cpus", 1
    )
    assert "on 1 core." in ranked_first("cpu-oversubscribed", path)["evidence"]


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
def test_spin_wait(path):
    @tt.task(on="gpu")
    def poll(x):
        busy(0.25)
        (event := torch.cuda.Event()).record()
        while not event.query():
            pass

    with tt.Runtime(gpus=1, trace=path):
        for _ in range(5):
            poll(torch.zeros(1))
    assert "poll()" in ranked_first("spin-wait", path)["evidence"]


def unmodified(source):
    """An isolated Python goes without the launcher's help, as other languages do."""
    start = "import time, torch\nx = torch.zeros(1, device='cuda')\n"
    return [sys.executable, "-I", "-c", start + source]


@gpu
def test_spin_wait_unmodified(path):
    source = "for _ in range(12): torch.cuda._sleep(250_000_000); x.item()"
    job(path, unmodified(source), "--gpus", 1)
    ranked_first("spin-wait", path)


@gpu
def test_cpu_fallback(path):
    @tt.task
    def hungry(x):
        scratch(100, x.device)
        time.sleep(0.1)

    with tt.Runtime(gpus=1, trace=path):
        for _ in range(6):
            hungry(torch.zeros(1))
    assert "no GPU had room" in ranked_first("cpu-fallback", path)["evidence"]


@gpu
def test_cpu_fallback_unmodified(path):
    for card in range(2):
        emulator.occupy(card, 60 * MiB)
    job(path, ["sleep", "0.5"], "--gpu-memory", "32MiB", "--fallback", "cpu", "--wait", 0)
    ranked_first("cpu-fallback", path)


@gpu
def test_pool_retention(path):
    with tt.Runtime(gpus=1, trace=path):
        scratch(40, "cuda")
        compute(0.6)
    assert "cache kept 40 MiB" in ranked_first("pool-retention", path)["evidence"]


@gpu
def test_pool_retention_unmodified(path):
    source = "torch.empty(10 << 20, device='cuda'); torch.cuda._sleep(10**8); time.sleep(4)"
    job(path, unmodified(source), "--gpus", 1)
    ranked_first("pool-retention", path)


@gpu
def test_allocation_churn(path):
    @tt.task(on="gpu")
    def thrifty(x):
        scratch(8, x.device)
        busy(0.002)
        torch.cuda.empty_cache()

    emulator.set_allocation_latency(0, 0.01)
    try:
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(50):
                thrifty.submit(torch.zeros(1))
    finally:
        emulator.set_allocation_latency(0, 0)
    assert codes(path) == ["allocation-churn"]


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
def test_allocation_churn_unmodified(path):
    source = (
        "for n in range(200):\n"
        "    y = torch.empty((n * 5 % 7 + 1) << 20, device='cuda'); time.sleep(0.015)\n"
        "    del y; torch.cuda.empty_cache()"
    )
    job(path, unmodified(source), "--gpus", 1)
    ranked_first("allocation-churn", path)


@gpu
def test_alternating_phases(path):
    with tt.Runtime(gpus=1, trace=path):
        for _ in range(5):
            compute(0.3)
            kernel(torch.zeros(1), 0.3)
    assert ranked_first("alternating-phases", path)["lost_s"] == pytest.approx(4 * 0.3, rel=0.3)


@gpu
def test_alternating_phases_unmodified(path):
    source = """
        import time, torch
        for _ in range(7):
            end = time.time() + 0.4
            while time.time() < end: pass
            torch.cuda._sleep(400_000_000); torch.cuda.synchronize()
    """
    job(path, python(source), "--gpus", 1)
    ranked_first("alternating-phases", path)


@gpu
def test_slow_device(path):
    @tt.task(on="gpu")
    def work(x):
        busy(0.06 if tt.device() == "cuda:1" else 0.015)

    with tt.Runtime(trace=path):
        for _ in range(70):
            work.submit(torch.zeros(1))
    assert "cuda:1 takes" in ranked_first("slow-device", path)["evidence"]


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
