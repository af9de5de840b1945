"""Sweeps on Windows, and the commands that follow jobs."""

import os
from pathlib import Path

import pytest
from launch import TRIMTAB, entries, job_named, output, trimtab
from windows_jobs import launcher, process, program, told, until

pytestmark = pytest.mark.usefixtures("start")

HELD = "tell(sys.argv[1]); hold(); print(sys.argv[1])"
ONE_AT_A_TIME = ("run", "--detach", "--name", "sweep", "--max-concurrent", "1", "--each")


@pytest.mark.short
def test_a_sweep_runs_and_its_failure_is_retried():
    command = program(
        "print(sys.argv[1]); sys.exit(sys.argv[1] == 'b' and not os.path.exists('go'))"
    )
    done = trimtab("run", "--name", "sweep", "--each", "a,b", "--", *command, "{}")
    assert (done.returncode, sorted(done.stdout.split())) == (1, ["a", "b"])
    assert "1 of 2 jobs finished, 1 failed" in done.stderr
    Path("go").touch()
    output("retry", "sweep")
    assert "2 of 2 jobs finished" in output("wait", "sweep")
    assert output("logs", "sweep").split() == ["a", "b", "b"]


def test_a_sweep_whose_runner_is_killed_ends_and_is_resumed():
    sweep = output(*ONE_AT_A_TIME, "a,b", "--", *program(HELD), "{}")
    first = process("a")
    launcher(sweep).kill()
    until(lambda: not (first.is_running() or entries()))
    assert not Path("b").exists()
    Path("go").touch()
    output("resume")
    assert "2 of 2 jobs finished" in output("wait", sweep)
    assert output("logs", sweep).split() == ["a", "b"]


def test_a_sweep_is_paused_and_cancelled():
    sweep = output(*ONE_AT_A_TIME, "a,b,c", "--", *program(HELD), "{}")
    first = process("a")
    output("pause", sweep)
    output("cancel", sweep)
    assert not first.is_running() and not Path("b").exists()
    assert "3 cancelled" in trimtab("wait", sweep).stdout


def test_a_job_comes_after_another_whose_log_is_followed(start):
    first = output("run", "--detach", "--", *program(HELD), "first")
    output("run", "--detach", "--name", "next", "--after", first, "--", *program(HELD), "second")
    logs = start([TRIMTAB, "logs", "--follow", first])
    told("first")
    assert job_named("next")["state"] == "queued" and not os.path.exists("second")
    Path("go").touch()
    assert "finished" in output("wait", "next")
    assert logs.communicate()[0].startswith("first\n")


def test_a_job_waits_for_its_slot_and_is_cancelled_in_the_queue(start):
    flags = "--name slot --max-concurrent 1"
    first = start.job(flags, [*program(HELD), "first"])
    told("first")
    second = start.queued(flags, ["python", "program.py", "second"])
    output("cancel", next(entry.job for entry in entries() if entry.request))
    assert second.wait() == 143 and "cancelled while queued" in second.stderr.read()
    third = start.queued(flags, ["python", "program.py", "third"])
    Path("go").touch()
    assert (first.wait(), third.wait()) == (0, 0)
