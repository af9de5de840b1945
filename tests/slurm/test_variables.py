"""What needs only Slurm's variables, which are set here as Slurm 22.05 sets them."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from launch import finish, job_named, output, python, refusal, status, trimtab
from manual import MANUAL
from slurm.commands import SCRIPT
from slurm.programs import LOOP, Loop, until
from support import MiB, run

import trimtab as tt
from trimtab.devices import nvml, slurm, system
from trimtab.jobs import records

OUTSIDE = {"SLURM_JOB_ID": ""}
two_cores = pytest.mark.skipif(system.cpu_budget() < 2, reason="needs two cores")


def test_the_guide_shows_the_script():
    [shown] = MANUAL.blocks("docs/guides/slurm.md", "bash")
    assert shown == SCRIPT.read_text()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({}, "81"),
        ({"ARRAY_JOB_ID": 81, "ARRAY_TASK_ID": 3}, "81_3"),
        ({"ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 3}, "81"),  # It may have been inherited.
        ({"JOB_ID": "\x1b[2J"}, ""),
    ],
)
def test_a_jobs_name(variables, given, name):
    variables(**given)
    assert slurm.job() == name


@pytest.mark.parametrize(
    ("given", "answer", "mib"),
    [
        ({"MEM_PER_NODE": 900}, "", 900),
        ({"MEM_PER_CPU": 300, "CPUS_ON_NODE": 2}, "", 600),
        ({"MEM_PER_GPU": 400, "GPUS_ON_NODE": 2}, "", 800),
        ({"MEM_PER_NODE": 200, "MEM_PER_CPU": 1024}, "", 1024),
        ({"MEM_PER_NODE": 0}, "", None),
        ({"MEM_PER_NODE": 0, "MEM_PER_CPU": 300}, "", None),
        ({"MEM_PER_NODE": 1}, "", None),
        ({"MEM_PER_NODE": 200, "MEM_PER_NODE_HET_GROUP_1": 900}, "", 900),
        ({"MEM_PER_NODE": "lots", "CPUS_ON_NODE": "-1"}, "", None),
        ({"MEM_PER_CPU": "9" * 10, "CPUS_ON_NODE": "9" * 10}, "", None),
        ({"STEP_ID": 0}, "JobId=81 MinMemoryNode=1.50G Features=(null)", 1536),
        ({"STEP_ID": 0}, "JobId=81 MinMemoryNode=1M Features=(null)", None),
        ({"STEP_ID": 0, "GPUS_ON_NODE": 1}, "JobId=81 MinMemoryNode=0 MemPerTres=gpu:600", 600),
        ({"STEP_ID": 0}, "slurm_load_jobs error", None),
    ],
)
def test_the_allocations_memory(variables, given, answer, mib):
    whole = system.memory_limit()
    variables(**given)
    Path("answer").write_text(answer)
    slurm._ask_for_sizes.cache_clear()
    assert system.memory_limit() == (mib * MiB if mib else whole)


def test_the_tasks_of_a_batch_job_do_not_ask_the_controller(variables, monkeypatch):
    variables(STEP_ID=0)
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    Path("answer").write_text("JobId=81 MinMemoryNode=100M Features=(null)")
    slurm._ask_for_sizes.cache_clear()
    assert slurm.memory() == 0


def test_a_cgroup_of_slurms_is_trusted_instead(variables, tmp_path):
    variables(MEM_PER_NODE=100)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slurm/job_81/step_batch\n")
    (job := tmp_path / "sys/fs/cgroup/slurm/job_81").mkdir(parents=True)
    assert system.memory_limit(tmp_path) == 100 * MiB
    (job / "memory.max").write_text(str(110 * MiB))
    assert system.memory_limit(tmp_path) == system.memory_headroom(tmp_path) == 110 * MiB


def test_memory_that_is_taken_is_no_headroom(variables):
    variables(MEM_PER_NODE=500)
    program = python("""
        from trimtab.devices import system
        before, held = system.memory_headroom(), b"x" * (200 << 20)
        print(before >> 20, system.memory_headroom() >> 20)
    """)
    before, after = map(int, run(program).stdout.split())
    assert 400 < before < 500 and 195 <= before - after <= 205


@pytest.mark.parametrize(
    ("given", "settings", "count", "cards"),
    [
        ({"JOB_GPUS": "1,3", "GPUS_ON_NODE": 2}, "", 4, {1, 3}),
        ({"STEP_GPUS": "2", "CUDA_VISIBLE_DEVICES": "2"}, "", 4, {2}),
        ({"JOB_GPUS": "1,3", "GPUS_ON_NODE": 2}, "", 2, None),  # A cgroup hides the rest.
        ({}, "GresTypes=mps,gpu", 2, set()),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "GresTypes=gpu", 2, set()),
        ({"STEP_GPUS": "0,1"}, "GresTypes=gpu", 2, set()),  # From the job that submitted it.
        ({"SHARDS_ON_NODE": 1}, "GresTypes=gpu,shard", 2, None),
        ({}, "#GresTypes=gpu", 2, None),
        ({}, "Include more.conf", 2, set()),
        ({}, "Include missing.conf", 2, None),
        ({"CPUS_ON_NODE": 8}, "GresTypes=gpu", 2, None),  # The whole node.
        ({}, None, 2, None),  # A container.
        ({"CUDA_VISIBLE_DEVICES": "0"}, None, 2, None),
    ],
)
def test_the_allocations_cards(variables, monkeypatch, given, settings, count, cards):
    variables(**given)
    monkeypatch.setattr(psutil, "cpu_count", lambda: 8)
    Path("more.conf").write_text("GresTypes=gpu")
    Path("slurm.conf").unlink() if settings is None else Path("slurm.conf").write_text(settings)
    assert slurm.cards(count) == cards


@pytest.mark.gpu
@pytest.mark.emulator
def test_the_library_uses_no_card_that_it_was_not_given(variables, caplog):
    variables()
    where = tt.task(lambda: tt.device())
    with pytest.raises(tt.DoesNotFit, match="Slurm job 81 has no GPU"), tt.reserve("1MiB"):
        pass
    with tt.Runtime():
        assert where() == "cpu"
        with pytest.raises(tt.TrimtabError, match="Slurm job 81 has no GPU"):
            where.options(on="gpu")()
    assert caplog.text.count("no GPU is used") == 1


@pytest.mark.gpu
@pytest.mark.emulator
def test_a_job_gets_only_the_allocations_card(variables):
    show = ["--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    variables(JOB_GPUS=1, GPUS_ON_NODE=1, CUDA_VISIBLE_DEVICES=1)
    assert nvml.cards()[output("run", *show)].index == 1
    other = {"CUDA_VISIBLE_DEVICES": "0"}
    assert "has only GPU 1" in refusal("run", "--gpus=1", *show, env=other)
    done = trimtab("run", *show, env=other)
    assert done.stdout == "\n" and "has only GPU 1" in done.stderr


@two_cores
def test_threads_keep_to_the_allocation(variables):
    variables()
    done = trimtab("run", "--cpus=2", "--gpus=0", "--", "sh", "-c", "echo $OMP_NUM_THREADS")
    assert done.stdout == "1\n" and "lowered to 1, which is all that Slurm job 81" in done.stderr
    with tt.Runtime(cpus=2, gpus=0, trace="run.trace"):
        pass
    assert json.loads(Path("run.trace").read_text().splitlines()[0])["cores"] == 1


@two_cores
@pytest.mark.parametrize("flags", ["--gpus 0 --cpus 1", "--gpus 0 --memory 200MiB"])
def test_jobs_share_their_own_allocation_and_no_other(variables, start, flags):
    variables(MEM_PER_NODE=300)
    first, second = start.running(flags), start.queued(flags)
    finish(start.running(flags, env={"SLURM_JOB_ID": "82"}))
    assert [job["state"] for job in status()["jobs"]] == ["running", "queued"]
    finish(first)
    finish(second)


def test_ranks_that_would_wait_for_each_others_core_are_refused(variables):
    variables(PROCID=0, LOCALID=0, NODEID=0, STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE=2)
    assert "2 ranks cannot all run at once" in refusal("run", "--cpus=1", "--", "true")


@pytest.mark.parametrize(
    ("flags", "number"), [("", signal.SIGUSR1), ("", signal.SIGKILL), ("--each a", signal.SIGUSR1)]
)
def test_a_job_that_was_cut_off_is_left_to_slurm(variables, start, flags, number):
    variables()
    job = start.job(f"--name rl --gpus 0 {flags}", ["sh", "-c", "echo >>runs; exec sleep 600"])
    until(Path("runs").exists)
    job.send_signal(number)
    assert job.wait(60) == -number
    until(lambda: not status()["jobs"])
    [ended] = status()["sweeps" if flags else "ended"]
    assert (ended["state"], ended["slurm_job"]) == ("left to Slurm", "81")
    shown = output("status")
    assert "left to Slurm (job 81)" in shown and "trimtab resume" not in shown
    assert output("resume", env=OUTSIDE) == "nothing to resume"
    for verb in ("resume", "retry", "wait"):
        done = trimtab(verb, "rl", env=OUTSIDE)
        assert done.returncode and "scontrol requeue 81" in done.stdout + done.stderr
    assert "left to Slurm" in refusal("run", "--after=rl", "--", "true", env=OUTSIDE)
    assert Path("runs").read_text() == "\n"


def test_a_job_that_failed_is_not_retried(variables):
    variables()
    assert trimtab("run", "--", "false").returncode == 1
    assert "belongs to Slurm job 81" in refusal("retry", "false", status=1, env=OUTSIDE)


def test_an_older_record_of_slurms_is_not_resumed(variables):
    trimtab("run", "--", "false", env={"SLURMD_NODENAME": "node1"})
    path = records.root() / records.ids()[0] / "job.json"
    record = json.loads(path.read_text())
    del record["slurm_job"]
    path.write_text(json.dumps(record | {"state": "open"}))
    assert output("resume") == "nothing to resume"


def test_nothing_goes_into_the_background(variables, start):
    job = start.running("--name earlier")
    job.terminate()
    job.wait()
    trimtab("run", "--", "false")
    variables()
    for flags in (["--detach"], ["--detach", "--each=a,b"]):
        assert "would outlive Slurm job 81" in refusal("run", *flags, "--", "echo", "{}")
    for command in (["resume"], ["retry", "false"]):
        assert "would outlive Slurm job 81" in refusal(*command, status=1)
    assert job_named("earlier", "ended")["state"] == "interrupted"
    assert len(records.ids()) == 2


def test_srun_as_the_command_runs_and_is_told_what_to_do(variables, start):
    Path("srun").symlink_to("/bin/cat")
    job = start.job("--gpus 0", ["./srun"])
    assert "`srun trimtab run -- COMMAND`" in job.stderr.readline()
    assert job.communicate()[0] == "" and job.returncode == 0


def test_the_shell_of_salloc_is_not_held_to_the_allocation(variables, monkeypatch):
    variables(MEM_PER_NODE=100)
    monkeypatch.delenv("SLURMD_NODENAME")
    done = trimtab("run", "--memory=200MiB", "--", "true")
    assert done.returncode == 0 and "it runs here, not in Slurm job 81" in done.stderr


def test_the_warning_reaches_a_loop_whose_shell_dies_of_it(variables, start):
    variables()
    loop, command = Loop(), ["sh", "-c", '"$@"; true', "sh", *python(LOOP)]
    job = start.job("--gpus 0", command, start_new_session=True)
    loop.await_waiting()
    os.killpg(job.pid, signal.SIGUSR1)
    loop.await_holding("SIGTERM")  # The launcher's, for what the shell has left running.
    loop.go_on()
    assert job.wait(60) == -signal.SIGUSR1
    assert (loop.steps, loop.finish_here()) == ("012", "01234")
