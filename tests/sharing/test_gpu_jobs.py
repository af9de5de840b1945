"""Unmodified programs on emulated cards of 64 MiB."""

import os
import random
import re
import sys
import time
from collections import Counter

import pytest
import trimtab_emulator as emulator
from launch import TRIMTAB, entries, finish, job_named, output, python, refusal, status, trimtab
from support import Counters, MiB, emulate, eventually, run

from trimtab.devices import nvml
from trimtab.history import Usage
from trimtab.jobs import planning
from trimtab.jobs.limits import Limits
from trimtab.jobs.monitor import Monitor
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Grant

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_card")]

CARD_LIST = ["sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"; cat']


def takes(mebibytes, then="print(device)"):
    return python(
        "import sys, time, torch\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        f"held = torch.empty({mebibytes} << 20, dtype=torch.uint8, device=device)\n{then}"
    )


def test_three_scripts_queue_and_the_second_time_share(start):
    counters, script = Counters(), takes(24, "print(device, flush=True); sys.stdin.read()")
    jobs = [start.running("", script), start.queued("", script), start.queued("", script)]
    assert "a GPU to itself" in jobs[1].reason
    assert [job["state"] for job in status()["jobs"]] == ["running", "queued", "queued"]
    for job in jobs:
        assert "24 MiB of GPU 0 (64 MiB reserved)" in finish(job)
    start.running("", script)
    start.running("", script)
    assert "28.8 MiB of GPU memory" in start.queued("", script).reason
    card = status()["cards"][0]
    assert (card["used_bytes"], card["outside_bytes"]) == (48 * MiB, 0)
    assert card["reserved_bytes"] == 2 * int(1.2 * 24 * MiB)
    assert counters.ooms == 0


def test_cards_are_picked_among_the_visible(start, monkeypatch):
    first, second = nvml.cards()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    both = output("run", "--gpus=2", *CARD_LIST, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    assert both == f"[{second},{first}]"
    picked = [start.running("--gpu-memory 8MiB", CARD_LIST).first_line for _ in range(2)]
    assert picked == [f"[{first}]", f"[{second}]"]
    assert output("run", "--gpus=0", *CARD_LIST) == "[]"


def test_odd_visible_devices_get_one_line():
    for setting, words in (("", "leaves none"), ("5", "'5' is no card"), ("0,0", "twice")):
        assert words in refusal("run", "--gpus=1", "true", env={"CUDA_VISIBLE_DEVICES": setting})
    done = trimtab("run", *CARD_LIST, env={"CUDA_VISIBLE_DEVICES": "MIG-1"})
    assert done.stdout == "[MIG-1]\n" and "MIG slice" in done.stderr


def test_an_outsider_is_counted_once_and_named(start):
    emulator.occupy(0, 24 * MiB)
    assert output("run", "--gpu-memory=40MiB", "--wait=0", "echo", "ran") == "ran"
    assert "more than the 64 MiB" in refusal("run", "--gpu-memory=65MiB", "true")
    waiter = start.queued("--gpu-memory 41MiB")
    assert f"process {nvml.holders(next(iter(nvml.cards())))[0].pid} (" in waiter.reason
    assert "holds 24 MiB" in waiter.reason and "holds 24 MiB" in job_named("sh")["reason"]
    assert status()["cards"][0]["outside_bytes"] == 24 * MiB
    emulator.occupy(0, 0)
    assert waiter.stdout.readline() == "started\n"


def test_small_jobs_overtake_a_big_one_without_starving_it(start):
    first = start.running("--gpu-memory 30MiB")
    big = start.queued("--name big --gpu-memory 50MiB")
    start.running("--gpu-memory 10MiB")
    assert "behind job" in start.queued("--gpu-memory 10MiB").reason
    start.running("--gpus 0")
    start.running("--cpus 1")
    finish(first)
    assert big.stdout.readline() == "started\n"


def test_racing_jobs_never_overfill_a_card_though_some_are_killed(start, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    rng, log = random.Random(0), tmp_path / "log"
    note = "echo $CUDA_VISIBLE_DEVICES $1$0 >> log"
    script = f'note() {{ {note}; }}; trap "note -" EXIT; trap exit TERM; note +; sleep 0.2 & wait'
    sizes = [rng.randint(8, 64) for _ in range(16)]
    jobs = [
        start.job(f"--gpu-memory {n}m", ["sh", "-c", script, str(n)], cwd=tmp_path) for n in sizes
    ]
    eventually(log.exists, 30)
    for job in jobs[::4]:
        time.sleep(0.1)
        job.kill()
    assert [job.wait() for number, job in enumerate(jobs) if number % 4] == [0] * 12
    held = Counter()
    for card, change in map(str.split, log.read_text().splitlines()):
        held[card] += int(change)
        assert held[card] <= 64
    eventually(lambda: not entries())
    assert len(held) == 2


def test_a_job_waits_and_then_takes_the_cpu(start):
    start.running("--gpu-memory 60MiB")
    done = trimtab("run", "--gpu-memory=8MiB", "--wait=0.2", "--fallback=cpu", *CARD_LIST)
    assert done.stdout == "[]\n" and "running on the CPU: waited" in done.stderr


def test_a_job_that_named_no_gpu_waits_when_it_starts_cuda(start):
    holder = start.running("--name holder --gpu-memory 60MiB")
    job = start.running(
        "--name late --cpus 1", python("print('begun', flush=True)\n" + takes(40)[-1])
    )
    assert "(holder) holds 60 MiB" in job.stderr.readline()
    assert job_named("late")["state"] == "queued"
    output("run", f"--cpus={len(os.sched_getaffinity(0))}", "--gpus=0", "--wait=0", "true")
    finish(holder)
    summary = finish(job)
    assert "40 MiB of GPU 0 (64 MiB reserved)" in summary and "(1 reserved)" in summary


def test_memory_that_leases_and_inner_jobs_cover_is_not_reserved_twice(start):
    program = """
        import sys, torch, trimtab as tt
        with tt.reserve("30MiB") as lease:
            held = torch.empty(30 << 20, dtype=torch.uint8, device=lease.device)
            print("leased", flush=True)
            sys.stdin.readline()
        sys.stdin.read()
    """

    def reserved():
        return sum(sum(entry.grant.cards.values()) for entry in entries() if entry.job)

    job = start.running("--name mixed --cpus 1", python(program))
    reports = set()
    eventually(lambda: reports.update(e.report for e in entries() if e.job) or len(reports) > 1)
    assert reserved() == 0
    print(file=job.stdin, flush=True)  # The tensor outlives its block.
    eventually(lambda: reserved() == 64 * MiB)
    finish(job)
    start.running("--name mixed")
    assert reserved() == 36 * MiB


def test_a_loop_of_tasks_reserves_no_card_when_it_resumes(tmp_path):
    program = """
        import sys, torch, trimtab as tt
        for step in tt.resumable(range(4), sys.argv[1], every=0, state={}):
            tt.task(lambda x: torch.rand_like(x), on="gpu")(torch.ones(2))
            if step == int(sys.argv[2]):
                break
        print(step)
    """
    for last in (2, 3):
        done = trimtab("run", "--cpus=1", "--", *python(program), tmp_path / "loop", last)
        assert done.stdout == f"{last}\n" and re.search(r"GPU \d \(none reserved\)", done.stderr)


def test_pytorch_is_held_to_the_reservation_and_its_waits_sleep(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    program = """
        import sitecustomize, sys
        print(sitecustomize.MARK, "torch" in sys.modules)
        import torch, trimtab_emulator
        torch.cuda.set_per_process_memory_fraction(1.0)
        held = torch.ones(23 << 20, dtype=torch.uint8, device="cuda")
        print(held[0].item(), trimtab_emulator.stats(0)["spin_waits"])
        try:
            torch.empty(2 << 20, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("held")
    """
    machine = [*emulate("64MiB")[:-1], "--context-memory=8MiB", "--"]
    job = [TRIMTAB, "run", "--gpu-memory=32MiB", *python(program)]
    done = run(machine + job, PYTHONPATH=str(tmp_path))
    assert done.stdout.split() == ["theirs", "False", "1", "0", "held"]


def test_other_libraries_get_their_own_limits():
    text = output("run", "--gpu-memory=16MiB", "env", env={"CUPY_GPU_MEMORY_LIMIT": "1000"})
    variables = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    assert variables["CUPY_GPU_MEMORY_LIMIT"] == "1000"
    assert variables["JULIA_CUDA_HARD_MEMORY_LIMIT"] == str(16 * MiB)
    assert variables["NVCOMPILER_ACC_POOL_SIZE"] == str(16 * MiB)
    assert variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.25"


def test_a_job_that_runs_out_is_tried_with_more_and_then_on_the_cpu(tmp_path):
    (given := tmp_path / "input").write_text("data")
    script = python("import sys; print(sys.stdin.read())\n" + takes(70)[-1])
    with given.open() as stdin:
        done = trimtab(
            "run", "--gpu-memory=8m", "--retries=2", "--fallback=cpu", *script, stdin=stdin
        )
    assert (done.returncode, done.stdout.split()) == (0, ["data"] * 3 + ["cpu"])
    assert "trying again with 64 MiB" in done.stderr and "trying again on the CPU" in done.stderr
    assert not entries()


def test_other_failures_and_used_up_pipes_are_not_retried():
    assert (
        trimtab("run", "--gpu-memory=8m", "--retries=2", "sh", "-c", "echo x; false").stdout
        == "x\n"
    )
    script = python("input(); raise RuntimeError('CUDA out of memory')")
    done = trimtab("run", "--gpu-memory=8m", "--retries=2", *script, input="once\n")
    assert done.returncode == 1 and "not tried again" in done.stderr


def test_fragmentation_and_host_memory_are_named():
    fragments = """
        import torch
        torch.empty(30 << 20, dtype=torch.uint8, device="cuda")
        parts = [torch.empty(3 << 20, dtype=torch.uint8, device="cuda") for _ in range(10)]
        del parts[::2]
        torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    """
    for program, words in ((fragments, "is fragmented"), ("bytes(1 << 50)", "host memory")):
        last = trimtab("run", "--gpu-memory=32MiB", *python(program)).stderr.splitlines()[-1]
        assert "the card was not full" in last and words in last


@pytest.mark.quiet
def test_the_summary_shows_phases_and_a_spin_that_cannot_be_cured():
    program = takes(1, "torch.cuda._sleep(2_500_000_000); held.cpu()")
    # An isolated Python ignores PYTHONPATH, as a program in another language would.
    summary = trimtab("run", sys.executable, "-I", *program[1:]).stderr
    assert 20 < int(summary.partition("(GPU ")[2].partition("%")[0]) < 90
    assert "cudaDeviceScheduleBlockingSync" in summary


@pytest.mark.quiet
def test_cards_are_watched_between_samples(start):
    """Samples of a job with many processes are seconds apart."""
    monitor = Monitor(Grant(cards=dict.fromkeys(list(nvml.cards())[:1], 64 * MiB)))
    source = "print(flush=True); input(); torch.cuda._sleep(1_000_000_000); held.cpu(); input()"
    job = start(takes(8, source))
    job.stdout.readline()
    monitor.sample(os.getpid())
    before = monitor.phases["gpu"]
    print(file=job.stdin, flush=True)
    for _ in range(10):
        time.sleep(0.25)
        monitor.glance(os.getpid())
    job.communicate("\n")
    monitor.sample(os.getpid())
    assert 0.4 < monitor.phases["gpu"] - before < 1.8 and monitor.peak_gpu_memory >= 8 * MiB


class TestLearning:
    def plan(self, *runs, **limits):
        return planning.plan(Limits(**limits), "", runs, Claim("job", "x"), os.environ)

    def ran(self, mebibytes, **fields):
        return Usage(1, 1, 0, 1, mebibytes * MiB, **{"succeeded": True} | fields)

    def test_the_highest_recent_peak_with_a_margin(self):
        runs = [self.ran(n) for n in (10, 20, 5, 5, 5, 50)]
        assert self.plan(*runs).request.gpu_memory == 24 * MiB
        assert self.plan(self.ran(60)).request.gpu_memory == 64 * MiB

    def test_an_early_crash_teaches_nothing(self):
        assert self.plan(self.ran(0, succeeded=False)).request.gpu_memory is None

    def test_running_out_doubles_it(self):
        failed = self.ran(10, succeeded=False, ran_out_at=12 * MiB)
        assert self.plan(failed, self.ran(10)).request.gpu_memory == 24 * MiB

    def test_a_job_that_used_no_gpu_reserves_none_unless_it_starts_to(self):
        plan = self.plan(self.ran(0))
        assert (plan.request.gpu_memory, plan.gated) == (0, True)

    def test_a_job_that_leases_for_itself_is_left_to(self):
        plan = self.plan(self.ran(40, leases=True))
        assert (plan.request.gpu_memory, plan.gated) == (0, True)
        assert self.plan(self.ran(0), self.ran(40, leases=True)).gated
        assert self.plan(self.ran(40, leases=True), self.ran(40)).request.gpu_memory == 48 * MiB

    def test_a_margin_gives_way_to_outsiders_but_the_peak_does_not(self):
        request, claim = self.plan(self.ran(53)).request, Claim("job", "x")
        emulator.occupy(0, 12 * MiB)
        assert claim.wait(request, 0, print) is None
        emulator.occupy(0, 2 * MiB)
        assert list(claim.wait(request, 0, print).cards.values()) == [62 * MiB]
        claim.release()
