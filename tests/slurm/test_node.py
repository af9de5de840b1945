"""Under a real Slurm. These are `make test-slurm-short`."""

import json
from pathlib import Path

from launch import output, status, trimtab
from slurm.commands import SCRIPT, await_end, batch, field, on_the_node, say, sbatch
from slurm.programs import Loop, until

from trimtab.devices import nvml

pytestmark = on_the_node


def test_the_script_requeues_one_task_of_an_array_which_then_runs_once():
    array = sbatch("--array=0-1", SCRIPT, "python", "loop.py")
    other, loop, job = Loop(0), Loop(1), f"{array}_1"  # The last has the array's own id.
    other.await_waiting()
    loop.await_waiting()
    say("scancel", "--signal=USR1", job)
    loop.await_holding("SIGUSR1")
    loop.go_on()
    until(lambda: field(job, "JobState") == "PENDING")
    assert output("resume") == "nothing to resume"
    assert [(j["state"], j["slurm_job"]) for j in status()["ended"]] == [("left to Slurm", job)]
    other.go_on()
    assert (await_end(job), await_end(f"{array}_0")) == ("COMPLETED", "COMPLETED")
    assert (field(job, "Restarts"), field(f"{array}_0", "Restarts")) == ("1", "0")
    assert output("resume") == "nothing to resume"
    assert loop.steps == other.steps == "01234"


def test_a_job_stays_within_its_allocation():
    printed = batch(
        "--cpus-per-task=1 --mem=900M",
        """
        python library.py 2>/dev/null
        trimtab run --memory 1GiB -- true
        trimtab run --gpus 1 -- true
        trimtab run --detach -- true
        trimtab run -- sh -c 'echo "threads=$OMP_NUM_THREADS cards=$CUDA_VISIBLE_DEVICES."'
        """,
    ).splitlines()
    library = json.loads(printed[0])
    assert (library["cpus"], library["memory"]) == (1, 900 << 20)
    assert "has no GPU" in library["reserve"] and "has no GPU" in library["task"]
    assert "more than the 900 MiB of Slurm job" in printed[1]
    assert "has no GPU" in printed[2]
    assert "would outlive Slurm job" in printed[3]
    assert "threads=1 cards=." in printed


def test_each_task_of_srun_is_a_job_on_its_own_card():
    # They wait for each other, as ranks do. One that had ended would leave its card to the other.
    meet = "f=$SLURM_JOB_ID; touch $f.$SLURM_PROCID; "
    meet += "until [ -e $f.0 -a -e $f.1 ]; do sleep 0.05; done"
    show = ["sh", "-c", f"{meet}; echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"]
    job = ["trimtab", "run", "--cpus=1", "--gpu-memory=8MiB", "--", *show]
    expected = [f"{card.index} {card.uuid} 1" for card in nvml.cards().values()]
    for cards in ("--gres=gpu:2", "--gpus-per-task=1"):
        assert sorted(say("srun", "--ntasks=2", cards, *job).splitlines()) == expected


def test_the_shell_of_salloc():
    script = """
        trimtab run -- true 2>outside
        trimtab run --detach -- true 2>detached
        srun trimtab run --gpus 1 -- true 2>inside
    """
    say("salloc", "--gres=gpu:1", "sh", "-c", script)
    assert "it runs here, not in Slurm job" in Path("outside").read_text()
    assert "would outlive Slurm job" in Path("detached").read_text()
    assert "of GPU 0" in (inside := Path("inside").read_text()) and "Slurm" not in inside
    assert trimtab("wait", "true").returncode == 0
