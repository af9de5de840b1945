"""Each kind of advice is followed, and its finding must then go away.

Most programs here sleep rather than compute, so that the speed of the cores matters little.
"""

import contextlib
import os
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import graphs
import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from dask.callbacks import Callback
from explaining import BURN, bandwidth, compute, explain, interpret, job, kernel, simulated
from graphs import Program, mirage, slowed
from launch import python
from support import MiB, busy, floats, scratch

import trimtab as tt
from trimtab.dask import get, worth
from trimtab.diagnosis import report

gpu = pytest.mark.gpu
CORES = os.sched_getaffinity(0)


@contextlib.contextmanager
def leaving(card):
    """The card's neighbour leaves soon. It does no harm if nothing waits for it by then."""
    (timer := threading.Timer(0.5, emulator.occupy, (card, 0))).start()
    try:
        yield
    finally:
        timer.join()


def unmodified(source):
    """An isolated Python goes without the launcher's help, as other languages do."""
    start = "import time, torch\nx = torch.zeros(1, device='cuda')\n"
    return [sys.executable, "-I", "-c", start + source]


def prepare():
    """Keep a core busy for 0.3 s by the clock, however much of it others take."""
    end = time.monotonic() + 0.3
    while time.monotonic() < end:
        compute(0.001)


def stencil(halo, seconds=0.0):
    @tt.task(on="gpu", split="u", updates="u", halo=halo)
    def relax(u):
        busy(seconds)
        u[halo:-halo] += u[: -2 * halo] / 100

    return relax


class TestCopies:
    def test_fusing_steps(self, follow):
        def run(path, steps):
            program = Program()
            for item in range(100):
                program.call("scale", [], [item])
            simulated(path, program.timed(scale=(1e6, 0.1 * steps)), mirage(1, 1))

        finding = follow("transfer-bound", "fuse steps", run, 1, 50)
        assert not re.search("tt.data|submit|iterate|doctor", finding["advice"])

    @gpu
    def test_a_handle(self, follow):
        def run(path, wrap):
            x = wrap(floats(8))
            with bandwidth("200MB/s"), tt.Runtime(gpus=1, trace=path):
                for _ in range(15):
                    kernel.submit(x, 0.02)

        finding = follow("transfer-bound", "`tt.data`", run, lambda x: x, tt.data)
        assert "`submit`" not in finding["advice"] and "`trimtab doctor`" in finding["advice"]
        # A copy's time includes starting it, so the rate is a little under the link's.
        assert 0.1 <= float(re.search(r"120 MiB, at (\S+) GB/s", finding["evidence"])[1]) <= 0.21

    @gpu
    def test_submitting_so_that_copies_overlap(self, follow):
        def run(path, call):
            with bandwidth("100MB/s"), tt.Runtime(gpus=1, trace=path):
                for _ in range(20):
                    call(floats(4), 0.05)

        follow("transfer-bound", "`submit` or `map`", run, kernel, kernel.submit)

    @gpu
    def test_iterate_for_a_stencil_and_then_more_steps_in_each(self, follow):
        relax, u = stencil(1, 0.005), floats(4).view(1024, -1)

        def run(path, calls):
            with bandwidth("100MB/s"), tt.Runtime(gpus=1, trace=path):
                calls()

        def steps(call):
            return lambda: [call(u) for _ in range(8)]

        def at_once():
            relax.iterate(200, u)

        follow("transfer-bound", "one call of `iterate`", run, steps(relax), at_once)
        singly = steps(lambda u: relax.iterate(1, u))
        follow("transfer-bound", "do more steps in each", run, singly, at_once)


class TestMemory:
    @gpu
    def test_raising_the_cap_against_thrashing(self, follow):
        @tt.task(on="gpu", updates="total")
        def add(total, tile):
            busy(0.005)

        def run(path, cap):
            tiles, total = [tt.data(floats(4)) for _ in range(6)], tt.data(torch.zeros(1))
            with bandwidth("50MB/s"), tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
                for tile in tiles * 4:
                    add.submit(total, tile)

        advice = "Raise `gpu_memory=`, which holds it to 10 MiB of the card's 64 MiB."
        follow("eviction-thrash", advice, run, "10MiB", "40MiB")

    def test_a_bigger_card_against_thrashing(self, follow):
        def run(path, tiles):
            simulated(path, slowed(graphs.lu(20), {"cuda:0": 0.2}), mirage(1, 1, tiles))

        follow("eviction-thrash", "a bigger card", run, 6, 500)

    def test_keeping_tasks_on_the_same_data_together(self, follow):
        def run(path, order):
            program = Program()
            for tile in order([*range(12)] * 20):
                program.call("add", [tile], ["total"])
            simulated(path, program.timed(add=(1e6, 0.2)), mirage(1, 1, 4))

        follow("eviction-thrash", "follow each other", run, list, sorted)

    @gpu
    def test_the_memory_that_would_end_paging(self, follow, any_cost):
        @tt.task(on="gpu")
        def hoard(x):
            kept = [torch.ones(MiB // 2, device=x.device) for _ in range(8)]
            return sum(each.sum() for each in kept)

        def run(path, cap):
            if cap is None:
                cap = explain(path.with_name("before.trace"))["traces"][0]["paging"]["needed_bytes"]
            with bandwidth("500MB/s"), tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
                hoard(torch.zeros(1))

        assert "hoard()" in follow("paging", "Raise `gpu_memory=`", run, "8MiB", None)["evidence"]

    @gpu
    def test_a_jobs_memory_against_paging(self, follow, any_cost):
        source = """
            import torch
            kept = [torch.ones(1 << 19, device="cuda") for _ in range(16)]
            sum(each.sum() for each in kept).item()
        """

        def run(path, memory):
            job(path, python(source), "--page", "--gpu-memory", memory)

        finding = follow("paging", "Raise `--gpu-memory`", run, "32MiB", "60MiB")
        assert "gpu_memory=" not in finding["advice"]

    @gpu
    @pytest.mark.parametrize(
        ("advice", "after"),
        [("Raise `gpu_memory=`", (16, None)), ("A smaller `halo=`", (1, "4MiB"))],
    )
    def test_against_wide_halos(self, follow, any_cost, advice, after):
        def run(path, settings):
            with tt.Runtime(gpus=1, gpu_memory=settings[1], trace=path):
                stencil(settings[0])(floats(16).view(512, -1))

        finding = follow("halo-overhead", advice, run, (16, "4MiB"), after)
        assert re.match(r"relax\(\) ran in .* each with 3\d more as", finding["evidence"])

    @gpu
    def test_room_for_iterate_to_keep_its_arrays(self, follow, any_cost):
        def run(path, cap):
            with tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
                stencil(16).iterate(2, floats(16).view(512, -1))

        finding = follow("halo-overhead", "Raise `gpu_memory=`", run, "4MiB", None)
        assert "on purpose" in finding["advice"] and "halo=" not in finding["advice"]

    @gpu
    def test_more_room_for_trimtabs_own_pieces(self, follow):
        @tt.task(on="gpu", split="x")
        def widen(x):
            torch.empty(len(x) << 16, dtype=torch.uint8, device=x.device)
            return x

        def run(path, cap):
            with tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
                widen(torch.ones(5000))

        finding = follow("tasks-too-small", "Raise `gpu_memory=`", run, "1MiB", None)
        assert "pieces, such as widen()" in finding["evidence"] and "Batch" not in finding["advice"]

    @gpu
    def test_a_card_without_its_neighbour_against_falling_back(self, follow, any_cost):
        @tt.task(wait=0)
        def hungry(x):
            scratch(30, x.device)
            time.sleep(0.1)

        def run(path, held):
            emulator.occupy(0, held * MiB)
            with tt.Runtime(gpus=1, trace=path):
                for _ in range(4):
                    hungry(torch.zeros(1))

        finding = follow("cpu-fallback", "without the other programs", run, 40, 0)
        assert "`wait=`" in finding["advice"] and "gpu_memory=" not in finding["advice"]

    @gpu
    def test_waiting_for_the_neighbour_instead(self, follow, any_cost):
        def hungry(x):
            scratch(30, x.device)
            time.sleep(0.1)

        def run(path, wait):
            emulator.occupy(0, 40 * MiB)
            with leaving(0) if wait else contextlib.nullcontext(), tt.Runtime(gpus=1, trace=path):
                tt.task(wait=wait)(hungry)(torch.zeros(1))

        follow("cpu-fallback", "`wait=`", run, 0, 60)

    @gpu
    def test_a_job_that_fell_back_waits_longer(self, follow):
        def run(path, wait):
            for card in range(2):
                emulator.occupy(card, 40 * MiB)
            flags = "--gpu-memory", "32MiB", "--fallback", "cpu", "--wait", wait
            with leaving(0) if wait else contextlib.nullcontext():
                job(path, ["sleep", "0.5"], *flags)

        follow("cpu-fallback", "`--wait`", run, 0, 60)

    @gpu
    def test_splitting_what_could_never_fit(self, follow, any_cost):
        def hungry(x):
            scratch(len(x), x.device)
            time.sleep(0.1)
            return x

        def run(path, options):
            with tt.Runtime(gpus=1, trace=path):
                tt.task(**options)(hungry)(torch.zeros(100))

        finding = follow("cpu-fallback", "`split=`", run, {}, {"split": "x"})
        assert "no GPU had room" in finding["evidence"] and "wait=" not in finding["advice"]

    @gpu
    def test_a_job_that_fell_back_asks_for_less(self, follow):
        for card in range(2):
            emulator.occupy(card, 40 * MiB)

        def run(path, memory):
            job(path, ["sleep", "0.5"], "--gpu-memory", memory, "--fallback", "cpu", "--wait", 0)

        follow("cpu-fallback", "less than 32 MiB with `--gpu-memory`", run, "32MiB", "8MiB")


@gpu
class TestTheCache:
    def test_emptying_it_after_the_gpu_phase(self, follow):
        def run(path, empties):
            with tt.Runtime(gpus=1, trace=path):
                scratch(40, "cuda")
                if empties:
                    torch.cuda.empty_cache()
                time.sleep(1)

        finding = follow("pool-retention", "`torch.cuda.empty_cache()`", run)
        assert "cache kept 40 MiB" in finding["evidence"]

    def test_the_same_in_an_unmodified_program(self, follow, least_cost):
        least_cost(0.5)

        def run(path, empties):
            source = "torch.empty(10 << 20, device='cuda'); torch.cuda._sleep(10**8); x.item()\n"
            source += "torch.cuda.empty_cache()\n" * empties + "time.sleep(2)"
            job(path, unmodified(source), "--gpus", 1)

        follow("pool-retention", "empty the pool", run)

    @pytest.fixture
    def slow_allocations(self):
        emulator.set_allocation_latency(0, 0.01)
        yield
        emulator.set_allocation_latency(0, 0)

    def test_not_emptying_it_in_a_loop(self, follow, slow_allocations):
        @tt.task(on="gpu")
        def thrifty(x, keeps):
            scratch(8, x.device)
            busy(0.002)
            if not keeps:
                torch.cuda.empty_cache()

        def run(path, keeps):
            with tt.Runtime(gpus=1, trace=path):
                for _ in range(50):
                    thrifty.submit(torch.zeros(1), keeps)

        follow("allocation-churn", "Take `torch.cuda.empty_cache()` out", run)

    def test_the_same_from_outside(self, follow, any_cost):
        def run(path, keeps):
            source = (
                "for n in range(150):\n"
                "    y = torch.empty((n * 5 % 7 + 1) << 20, device='cuda')[:1]; time.sleep(0.015)\n"
                f"    del y; {keeps} or torch.cuda.empty_cache()"
            )
            job(path, unmodified("torch.empty(7 << 20, device='cuda')\n" + source), "--gpus", 1)

        follow("allocation-churn", "does not say who freed it", run)

    def test_room_for_a_program_that_never_empties_it(self, follow, any_cost):
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]

        @tt.task(on="gpu", page=False)
        def alternating(x, step):
            with torch.cuda.stream(streams[step % 2]):  # Each stream has a cache of its own.
                scratch(6, x.device)
            busy(0.01)

        def run(path, cap):
            with tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
                for step in range(30):
                    alternating(torch.zeros(1), step)

        finding = follow("allocation-churn", "for lack of room", run, "10MiB", "20MiB")
        assert "Raise `gpu_memory=`" in finding["advice"] and "empty_cache" not in finding["advice"]

    def test_reserving_once_around_a_loop(self, follow, any_cost):
        def run(path, counts):
            with tt.Runtime(gpus=1, trace=path):
                for _ in range(counts[0]):
                    with tt.reserve("16MiB") as lease:
                        for _ in range(counts[1]):
                            scratch(8, lease.device)
                            time.sleep(0.02)

        finding = follow("allocation-churn", "Reserve once", run, (30, 1), (1, 30))
        assert "empty_cache" not in finding["advice"]


class TestTasks:
    def test_chains_side_by_side(self, follow):
        def run(path, chains):
            program = Program()
            for item in range(64):
                program.call("step", [item], [item + chains])
            simulated(path, program.timed(step=(10, 10)), mirage(8, 0))

        finding = follow("critical-path", "side by side", run, 1, 8)
        assert "accumulates" not in finding["advice"]

    def test_cutting_one_long_task(self, follow):
        def run(path, parts):
            program = Program()
            for item in range(8 + parts):
                program.call("long" if item < parts else "short", [], [item])
            simulated(path, program.timed(long=(800 / parts,) * 2, short=(10, 10)), mirage(8, 0))

        follow("critical-path", "cut it into several", run, 1, 8)

    def test_accumulating(self, follow):
        def add(total):
            time.sleep(0.05)
            total += 1

        def run(path, option):
            total, task = tt.data(np.zeros(4)), tt.task(**{option: "total"})(add)
            with tt.Runtime(cpus=2, trace=path):
                for _ in range(16):
                    task.submit(total)

        follow("critical-path", "`accumulates=`", run, "updates", "accumulates")

    def test_submitting_ahead(self, follow):
        def run(path, is_ahead):
            with tt.Runtime(cpus=2, trace=path) as runtime:
                for _ in range(16):
                    future = runtime.submit(time.sleep, 0.05)
                    assert is_ahead or future.result() is None

        follow("submission-starved", "take the results afterwards", run)

    def test_preparing_in_tasks(self, follow):
        def run(path, in_tasks):
            with tt.Runtime(cpus=2, trace=path) as runtime:
                for _ in range(16):
                    prepared = runtime.submit(time.sleep, 0.05) if in_tasks else time.sleep(0.05)
                    runtime.submit(lambda _: time.sleep(0.01), prepared)

        follow("submission-starved", "Make that work tasks too", run)

    def test_batching(self, follow):
        def run(path, size):
            with tt.Runtime(cpus=2, trace=path) as runtime:
                for first in range(0, 20_000, size):
                    runtime.submit(sum, range(first, first + size))

        follow("tasks-too-small", "Batch the items", run, 1, 1000)

    def test_code_that_releases_the_gil(self, follow):
        def run(path, body):
            with tt.Runtime(cpus=2, trace=path) as runtime:
                for _ in range(16):
                    runtime.submit(body, 0.05)

        finding = follow("gil-bound", "releases the GIL", run, interpret, compute)
        assert finding["lost_s"] == pytest.approx(0.4, rel=0.4)

    def test_steady_work(self, follow):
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
    def test_against_compiling(self, follow, advice, before, after):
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


class TestCores:
    def test_leaving_out_the_tasks_own_pools(self, follow):
        def with_a_pool(threads):
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(compute, [0.2] * 4 * len(CORES)))

        def run(path, threads):
            with tt.Runtime(cpus=2, trace=path) as runtime:
                for _ in range(2):
                    runtime.submit(with_a_pool, threads)

        sign = "threads ready to run"
        follow("cpu-oversubscribed", "leave out the threads", run, 4 * len(CORES), 1, sign)

    def test_fewer_processes_in_a_job_that_has_its_cores(self, follow):
        def run(path, separator):
            loop = f'for n in 1 2 3 4 5 6; do "$@" {separator} done; wait'
            job(path, ["sh", "-c", loop, "sh", *python(BURN.replace("0.5", "0.2"))], "--cpus", 1)

        finding = follow("cpu-oversubscribed", "Run at most 1 of", run, "&", ";", "on 1 core")
        assert "--cpus N" not in finding["advice"]

    def test_waiting_for_a_neighbour_to_end(self, follow, start):
        busy_on = "import os\nos.sched_setaffinity(0, [{}])\nwhile True: pass"
        neighbours = [start(python(busy_on.format(core))) for core in CORES]

        def run(path, have_ended):
            for neighbour in neighbours if have_ended else ():
                neighbour.kill()
                neighbour.wait()
            job(path, python(BURN), "--cpus", 1)

        follow("cpu-oversubscribed", "Its cores were reserved", run)

    @gpu
    def test_a_wait_that_sleeps(self, follow):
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
    def test_blocking_waits_in_an_unmodified_program(self, follow, least_cost):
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
    def test_intercepting_an_unmodified_program(self, follow, least_cost):
        least_cost(0.6)

        def run(path, is_intercepted):
            source = "for _ in range(12): torch.cuda._sleep(250_000_000); x.item()"
            job(path, unmodified(source), "--gpus", 1, *["--intercept"] * is_intercepted)

        follow("spin-wait", "`--intercept`", run)

    @gpu
    def test_preparing_while_the_gpu_works(self, follow):
        def run(path, call):
            with tt.Runtime(gpus=1, trace=path):
                for _ in range(5):
                    prepare()
                    call(torch.zeros(1), 0.3)

        finding = follow("alternating-phases", "`submit`", run, kernel, kernel.submit)
        assert finding["lost_s"] == pytest.approx(4 * 0.3, rel=0.3)

    @gpu
    def test_a_second_series_of_tasks(self, follow):
        def run(path, series):
            with tt.Runtime(cpus=1, gpus=1, trace=path) as runtime:
                last = [None] * series
                for step in range(6):
                    ready = runtime.submit(
                        lambda _: prepare() or torch.zeros(1), last[step % series]
                    )
                    last[step % series] = kernel.submit(ready, 0.3)

        follow("alternating-phases", "independent series", run, 1, 2)

    @gpu
    def test_the_same_in_an_unmodified_program(self, follow, least_cost):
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


def tanh(block):
    return np.tanh(block)


class TestDask:
    @pytest.fixture
    def array(self, monkeypatch):
        monkeypatch.setattr(worth, "prefers_card", True)
        return da.from_array(np.ones((128, 128)), 64)

    @gpu
    @pytest.mark.parametrize(
        ("advice", "options", "around"),
        [
            ("Leave out `num_workers`", {"num_workers": 1}, contextlib.nullcontext),
            ("Leave out `cache=`", {}, Callback),
            ("ignore underflow", {}, lambda: np.errstate(under="warn")),
        ],
    )
    def test_leaving_out_an_option(self, follow, any_cost, array, advice, options, around):
        def run(path, is_plain):
            with tt.Runtime(gpus=1, trace=path), (contextlib.nullcontext if is_plain else around)():
                np.exp(array).compute(scheduler=get, **({} if is_plain else options))

        assert "map_blocks" not in follow("off-card", advice, run)["advice"]

    @gpu
    @pytest.mark.parametrize("cure", ["operation", "dtype", "task"])
    def test_work_that_the_card_takes(self, follow, any_cost, array, cure):
        task = tt.task(tanh)
        task.variant("cuda")(torch.tanh)
        before, after = {
            "operation": (array.map_blocks(tanh), np.tanh(array)),
            "dtype": (array.astype("f2") * 2, array.astype("f4") * 2),
            "task": (array.map_blocks(tanh), array.map_blocks(task, meta=np.ones((0, 0)))),
        }[cure]

        def run(path, graph):
            with tt.Runtime(gpus=1, trace=path):
                graph.compute(scheduler=get)

        assert "Leave out" not in follow("off-card", "the card takes", run, before, after)["advice"]

    def test_more_chunks_at_once(self, follow):
        def run(path, computes):
            graph = {f"sleep-{n}": (time.sleep, 0.1) for n in range(10)}
            with tt.Runtime(cpus=2, gpus=0, trace=path):
                for keys in np.array_split(list(graph), computes):
                    get({str(key): graph[key] for key in keys}, keys.tolist())

        finding = follow("submission-starved", "in one `dask.compute`", run, 10, 1)
        assert "`submit`" not in finding["advice"]

    def test_larger_chunks(self, follow):
        def run(path, chunk):
            graph = {f"sum-{n}": (sum, range(n, n + chunk)) for n in range(0, 10_000, chunk)}
            with tt.Runtime(cpus=2, gpus=0, trace=path):
                get(graph, list(graph))

        follow("tasks-too-small", "larger chunks", run, 1, 1000)


def test_a_card_that_has_been_mended(follow):
    def run(path, slowness):
        simulated(path, slowed(graphs.batch(300), {"cuda:1": slowness}), mirage(0, 2))

    follow("slow-device", "`trimtab doctor`", run, 3, 1)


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
