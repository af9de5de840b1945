"""Under a real Slurm, with its time limits. `make test-slurm` adds these to test_node.py."""

import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from launch import output, python, refusal, status
from manual import MANUAL
from slurm.commands import SCRIPT, await_end, batch, field, on_the_node, say, sbatch
from slurm.programs import Loop, until
from support import ROOT

pytestmark = on_the_node


def test_the_script_survives_its_time_limit():
    """Its iterations take longer than the limit, and it saves only when it is warned."""
    slow = python("""
        import time, trimtab as tt
        state = {"total": 0}
        for step in tt.resumable(range(70), "checkpoints", every="1h", state=state):
            time.sleep(1)
            state["total"] += step
            print("step", step)
        print("total", state["total"])
    """)
    job = sbatch("--time=1", "--signal=USR1@10", SCRIPT, *slow)
    assert await_end(job, seconds=500) == "COMPLETED"
    lines = Path(f"slurm-{job}.out").read_text().splitlines()
    assert [line for line in lines if line.startswith("step")] == [f"step {n}" for n in range(70)]
    assert f"total {sum(range(70))}" in lines
    restarts = int(field(job, "Restarts"))
    assert 0 < sum("cut off by SIGUSR1" in line for line in lines) <= restarts
    assert [ended["state"] for ended in status()["ended"]].count("finished") == 1


def test_the_guides_job_learns_the_same_when_the_scripts_own_warning_comes():
    """Slurm warns once the limit is lowered to what the script's `--signal` asks for."""

    def returns(text):
        return [line for line in text.splitlines() if line.startswith("iteration")]

    Path("examples").symlink_to(ROOT / "examples")
    command = shlex.split(MANUAL.blocks("docs/guides/slurm.md", "sh")[0])
    assert command[:3] == ["sbatch", "--gres=gpu:1", "examples/requeue.sbatch"]
    job = sbatch(*command[1:], "--iterations=100000")
    log = Path(f"slurm-{job}.out")
    until(lambda: log.exists() and returns(log.read_text()))
    say("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: field(job, "JobState") == "PENDING")
    before = len(returns(log.read_text()))
    say("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now+2")
    until(lambda: len(returns(log.read_text())) > before + 2)
    say("scancel", job)
    assert await_end(job) == "CANCELLED"
    assert f"starting from iteration {before}" in log.read_text()
    whole = [*command[3:], "--checkpoints=plain", f"--iterations={before + 3}"]
    plain = say("srun", "--gres=gpu:1", "env", "OMP_NUM_THREADS=1", *whole)
    assert returns(log.read_text())[: before + 3] == returns(plain)


@pytest.mark.parametrize(
    ("script", "signalled", "ranks"),
    [
        ("exec python loop.py", ["--batch"], 1),
        ("exec trimtab run -- python loop.py", ["--batch"], 1),
        ("srun python loop.py", [], 2),
        ("srun trimtab run -- python loop.py", [], 2),
        ("exec trimtab run -- sh -c 'python loop.py; true'", ["--full"], 1),
        ("exec trimtab run --each a -- python loop.py", ["--batch"], 1),
    ],
)
def test_the_warning_saves_first(script, signalled, ranks):
    job, loops = sbatch(f"--ntasks={ranks}", "--wrap", script), list(map(Loop, range(ranks)))
    for loop in loops:
        loop.await_waiting()
    say("scancel", "--signal=USR1", *signalled, job)
    for loop in loops:
        loop.await_holding("SIGUSR1")
        loop.go_on()
    assert await_end(job) == "FAILED"
    assert field(job, "ExitCode") in (f"0:{signal.SIGUSR1:d}", f"{128 + signal.SIGUSR1}:0")
    assert [loop.steps for loop in loops] == ["012"] * ranks
    assert [loop.finish_here() for loop in loops] == ["01234"] * ranks


def test_a_cancelled_job_saves_and_stays_cancelled():
    job, loop = sbatch(SCRIPT, "python", "loop.py"), Loop()
    loop.await_waiting()
    say("scancel", job)
    loop.await_holding("SIGTERM")
    loop.go_on()
    assert await_end(job) == "CANCELLED"
    assert output("resume") == "nothing to resume"
    assert f"belongs to Slurm job {job}" in refusal("resume", "python")
    assert f"belongs to Slurm job {job}" in refusal("retry", "python")
    assert (loop.steps, loop.finish_here()) == ("012", "01234")


def test_a_job_that_slurm_requeues_runs_once():
    job, loop = sbatch("--requeue", "--wrap", "exec trimtab run -- python loop.py"), Loop()
    loop.await_waiting()
    say("scontrol", "requeue", job)
    loop.await_holding("SIGTERM")
    loop.go_on()
    until(lambda: field(job, "JobState") == "PENDING")
    assert output("resume") == "nothing to resume"
    assert (await_end(job), loop.steps) == ("COMPLETED", "01234")


@pytest.mark.parametrize(
    "options", ["--mem=600M", "--mem-per-cpu=300M -c2", "--mem-per-gpu=600M --gres=gpu:1"]
)
def test_the_memory_of_a_lone_srun(options):
    command = ["srun", *options.split(), "trimtab", "run", "--memory=1GiB", "--", "true"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 2 and "more than the 600 MiB of Slurm job" in done.stderr


def test_what_other_processes_of_the_step_hold_is_not_free():
    Path("hold.py").write_text("""
import os, pathlib, time
from trimtab.devices import system
if os.environ["SLURM_PROCID"] == "0":
    held = b"x" * (400 << 20)
    pathlib.Path("full").touch()
awaited = pathlib.Path("measured" if os.environ["SLURM_PROCID"] == "0" else "full")
while not awaited.exists():
    time.sleep(0.05)
if awaited.name == "full":
    print(system.memory_headroom() >> 20)
    pathlib.Path("measured").touch()
""")
    assert 400 < int(batch("--ntasks=2 --mem=1000M", "srun python hold.py")) < 600


def test_srun_inside_a_job_is_pointed_out():
    script = "srun sh -c 'until [ -e go ]; do sleep 0.1; done'; true"
    job = sbatch("--wrap", f"trimtab run -- sh -c {shlex.quote(script)}")
    log = Path(f"slurm-{job}.out")
    until(lambda: log.exists() and "leave out what srun runs" in log.read_text())
    Path("go").touch()
    assert await_end(job) == "COMPLETED" and log.read_text().count("put srun first") == 1


@pytest.mark.parametrize(
    ("before", "given"),
    [("", True), ("CUDA_VISIBLE_DEVICES=0", False), ("env -u CUDA_VISIBLE_DEVICES", False)],
)
def test_the_card_of_another_job_is_not_used(before, given):
    first = sbatch("--gres=gpu:1", "--wrap", "sleep 600")
    until(lambda: field(first, "JobState") == "RUNNING")
    script = f"{before} python library.py; {before} trimtab run --gpus 1 -- true; true"
    printed = batch("--gres=gpu:1", script)
    assert ('"reserve": "cuda:0", "task": "cuda:0"' in printed) == given
    assert ("of GPU 1" in printed) == given
    assert printed.count("has only GPU 1") == (0 if given else 4)


def test_dask_jobqueue():
    program = python("""
        import os, torch, trimtab as tt
        from dask_jobqueue import SLURMCluster
        from distributed import Client

        @tt.task(on="gpu")
        def double(x):
            return 2 * x, x.device.type, os.environ["SLURM_JOB_ID"]

        workers = SLURMCluster(
            queue="gpu", cores=1, processes=1, memory="4GB", walltime="00:10:00", interface="lo",
            job_extra_directives=["--gres=gpu:1"], worker_extra_args=["--no-dashboard"],
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        workers.scale(jobs=2)
        with workers, Client(workers) as client, tt.Cluster(client):
            client.wait_for_workers(2)
            for doubled, device, job in double.map(torch.arange(6.0).split(1)):
                print(int(doubled), device, job.isdigit())
    """)
    assert say(*program).splitlines() == [f"{2 * n} cuda True" for n in range(6)]
