"""Each kind of advice on GPU memory is followed, and its finding must then go away."""

import contextlib
import re
import subprocess
import threading
import time

import graphs
import pytest
import torch
import trimtab_emulator as emulator
from explaining import (
    bandwidth,
    explain,
    job,
    simulated,
    stencil,
)
from graphs import Program, mirage, slowed
from launch import python, trimtab
from support import MiB, busy, floats, scratch, script

import trimtab as tt

gpu = pytest.mark.gpu


@contextlib.contextmanager
def leaving(card):
    """The card's neighbour leaves soon. It does no harm if nothing waits for it by then."""
    (timer := threading.Timer(0.5, emulator.occupy, (card, 0))).start()
    try:
        yield
    finally:
        timer.join()


@gpu
def test_raising_the_cap_against_thrashing(follow):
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


def test_a_bigger_card_against_thrashing(follow):
    def run(path, tiles):
        simulated(path, slowed(graphs.lu(20), {"cuda:0": 0.2}), mirage(1, 1, tiles))

    follow("eviction-thrash", "a bigger card", run, 6, 500)


def test_keeping_tasks_on_the_same_data_together(follow):
    def run(path, order):
        program = Program()
        for tile in order([*range(12)] * 20):
            program.call("add", [tile], ["total"])
        simulated(path, program.timed(add=(1e6, 0.2)), mirage(1, 1, 4))

    follow("eviction-thrash", "follow each other", run, list, sorted)


@gpu
def test_the_memory_that_would_end_paging(follow, any_cost):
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
def test_a_jobs_memory_against_paging(follow, any_cost):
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
def test_against_wide_halos(follow, any_cost, advice, after):
    def run(path, settings):
        with tt.Runtime(gpus=1, gpu_memory=settings[1], trace=path):
            stencil(settings[0])(floats(16).view(512, -1))

    finding = follow("halo-overhead", advice, run, (16, "4MiB"), after)
    assert re.match(r"relax\(\) ran in .* each with 3\d more as", finding["evidence"])


@gpu
def test_room_for_iterate_to_keep_its_arrays(follow, any_cost):
    def run(path, cap):
        with tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
            stencil(16).iterate(2, floats(16).view(512, -1))

    finding = follow("halo-overhead", "Raise `gpu_memory=`", run, "4MiB", None)
    assert "on purpose" in finding["advice"] and "halo=" not in finding["advice"]


@gpu
def test_more_room_for_trimtabs_own_pieces(follow):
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
def test_a_card_without_its_neighbour_against_falling_back(follow, any_cost):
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
def test_waiting_for_the_neighbour_instead(follow, any_cost):
    def hungry(x):
        scratch(30, x.device)
        time.sleep(0.1)

    def run(path, wait):
        emulator.occupy(0, 40 * MiB)
        with leaving(0) if wait else contextlib.nullcontext(), tt.Runtime(gpus=1, trace=path):
            tt.task(wait=wait)(hungry)(torch.zeros(1))

    follow("cpu-fallback", "`wait=`", run, 0, 60)


@gpu
def test_a_job_that_fell_back_waits_longer(follow):
    def run(path, wait):
        for card in range(2):
            emulator.occupy(card, 40 * MiB)
        flags = "--gpu-memory", "32MiB", "--fallback", "cpu", "--wait", wait
        with leaving(0) if wait else contextlib.nullcontext():
            job(path, ["sleep", "0.5"], *flags)

    follow("cpu-fallback", "`--wait`", run, 0, 60)


@gpu
def test_splitting_what_could_never_fit(follow, any_cost):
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
def test_a_job_that_fell_back_asks_for_less(follow):
    for card in range(2):
        emulator.occupy(card, 40 * MiB)

    def run(path, memory):
        job(path, ["sleep", "0.5"], "--gpu-memory", memory, "--fallback", "cpu", "--wait", 0)

    follow("cpu-fallback", "less than 32 MiB with `--gpu-memory`", run, "32MiB", "8MiB")


@gpu
def test_a_job_that_fell_back_is_paged_instead(follow):
    source = """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        kept = [torch.ones(1 << 20, device=device) for _ in range(20)]
    """

    def run(path, flags):
        job(path, python(source), "--gpu-memory", "80MiB", *flags)

    follow("cpu-fallback", "`--page`", run, ["--fallback", "cpu"], ["--page"])


@gpu
def test_a_new_process_after_a_card_has_failed(follow, any_cost, tmp_path):
    source = """
        import contextlib, sys, torch, trimtab as tt, trimtab_emulator as emulator
        double = tt.task(lambda x: (x * 2).sum().item())
        with tt.Runtime(trace=sys.argv[1]):
            if sys.argv[2] == "fails":
                emulator.fail_kernels(0, "illegal_address")
            with contextlib.suppress(torch.AcceleratorError):
                double.options(on="gpu")(torch.ones(4))
            double(torch.ones(4))
    """

    def run(path, fate):
        subprocess.run([*script(tmp_path, source, card="8MiB"), path, fate], check=True)

    follow("cpu-fallback", "A new process can use the card", run, "fails", "works")


@gpu
@pytest.mark.parametrize(
    ("advice", "after"),
    [
        ("Run it with `--page`", (16, "--gpu-memory", "24MiB", "--page")),
        ("Raise `--gpu-memory`", (16, "--gpu-memory", "60MiB")),
        ("Smaller batches", (2, "--gpu-memory", "24MiB")),
    ],
)
def test_against_a_jobs_crash(follow, advice, after):
    def run(path, settings):
        count, *flags = settings
        source = (
            f"import torch; kept = [torch.ones(1 << 19, device='cuda') for _ in range({count})]"
        )
        done = trimtab("run", "--trace", path, *flags, "--", *python(source))
        assert (done.returncode == 0) == (settings is after), done.stderr

    follow("out-of-memory", advice, run, (16, "--gpu-memory", "24MiB"), after)


@gpu
def test_a_retry_that_had_the_whole_card_is_not_told_to_ask_for_more(path):
    program = python("import torch; torch.empty(25 << 20, device='cuda')")
    done = trimtab(
        "run", "--trace", path, "--gpu-memory=32MiB", "--retries=1", "--no-page", *program
    )
    assert done.stderr.count("trying again") == 1
    [finding] = [f for f in explain(path)["findings"] if f["code"] == "out-of-memory"]
    assert finding["advice"] == "Smaller batches or types need less."
