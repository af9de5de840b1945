"""Ordering jobs, limiting their time, pausing them, and ending them."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from launch import (
    HOLD,
    entries,
    finish,
    is_gone,
    job_named,
    output,
    python,
    refusal,
    status,
    trimtab,
)
from support import eventually

from trimtab.devices import system
from trimtab.jobs import records

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, start):
    """`start` cancels what is left."""
    monkeypatch.chdir(tmp_path)


def detached(flags, script, **options):
    return output("run", "--detach", *flags.split(), "--", "sh", "-c", script, **options)


def state_of(name):
    return job_named(name)["state"]


class TestAfter:
    def test_it_starts_once_all_have_succeeded(self):
        detached("--name first", f"{UNTIL_GO}; echo a >> order")
        sweep = detached("--each 1-2", f"{UNTIL_GO}; echo b{{}} >> order")
        last = detached(f"--name last --after first --after {sweep}", "echo c >> order")
        assert state_of("last") == "queued" and "(first) to finish" in job_named("last")["reason"]
        Path("go").touch()
        output("wait", last)
        *before, end = Path("order").read_text().split()
        assert (sorted(before), end) == (["a", "b1", "b2"], "c")

    def test_a_failure_stops_the_chain_and_retry_takes_it_up(self):
        detached("--name first", f'{UNTIL_GO}; [ -e fixed ] && echo "$RATE"', env={"RATE": "3"})
        detached("--name second --after first", "touch ran")
        Path("go").touch()
        assert trimtab("wait", "second").returncode == 1 and not Path("ran").exists()
        assert "(first), which failed with status 1" in output("logs", "second")
        assert "(first), which failed" in refusal("run", "--after=first", "true")
        assert "(first), which failed" in trimtab("retry", "second").stderr
        Path("fixed").touch()
        output("retry", "second", "first")
        output("wait", "second")
        assert Path("ran").exists() and "\n3\n" in output("logs", "first")

    def test_the_order_outlasts_a_shutdown(self):
        detached("--name first", UNTIL_GO)
        second = detached("--name second --after first", "touch ran")
        for entry in entries():
            os.kill(entry.pid, signal.SIGTERM)
        eventually(lambda: not entries())
        output("resume", second)
        assert "to be resumed" in job_named("second")["reason"]
        assert records.load(second).format == 2  # An older trimtab would not wait.
        Path("go").touch()
        output("resume")
        output("wait", "second")


@pytest.mark.parametrize("command", ["wait", "logs", "retry", "pause", "resume", "cancel"])
def test_an_unknown_job_is_named(command):
    for job in ("nonesuch", "../x", "0a1b2c3dn1"):
        assert f"there is no job {job!r}" in refusal(command, job)


def test_a_name_stands_for_its_latest_batch():
    for script in ("exit 3", "true"):
        trimtab("run", "--name=batch", "sh", "-c", script)
    first, second = sorted(records.readable(), key=lambda record: record.submitted)

    def waited(gap):
        first.submitted = first.ended = second.submitted - gap
        first.save()
        done = trimtab("wait", "batch", "--json")
        return done.returncode, [job["exit_status"] for job in json.loads(done.stdout)["jobs"]]

    assert waited(1) == (1, [3, 0])
    assert waited(60) == (0, [0])
    assert "has no log" in refusal("logs", "batch")


def test_status_says_what_it_leaves_out():
    trimtab("run", "false")
    (failed,) = records.readable()
    for _ in range(12):
        failed.id = records.new_id()
        failed.save()
    assert "lists 3 more, of which 3 failed" in output("status")
    assert len(json.loads(output("status", "--all", "--json"))["ended"]) == 13


def test_priority_goes_ahead_of_ones_own_jobs_which_keep_their_order(start):
    holder = start.running("--name one")
    for number, priority in enumerate((0, -1, 0, 5, 0, 2, 5)):
        flags = f"--name one --max-concurrent 1 --priority={priority}"
        detached(flags, f"echo {number} >> order")
    finish(holder)
    output("wait", "one")
    assert Path("order").read_text().split() == list("3650241")


def test_time_ends_a_job_which_may_save_first():
    script = "trap 'echo saved; exit 0' TERM; sleep 100 & wait"
    done = trimtab("run", "--time=1s", "--retries=1", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (124, "saved\n")
    assert "ran past its --time of 1.0 s" in done.stderr
    assert status()["ended"][0]["state"] == "failed" and output("resume") == "nothing to resume"
    assert "more than 0" in refusal("run", "--time=0", "true")


class TestPause:
    def test_it_lends_its_cores_and_waits_for_them(self, start):
        cores = system.cpu_budget()
        job = start.running(f"--name long --cpus {cores}", ["sh", "-c", "echo $$; cat"])
        command = psutil.Process(int(job.first_line))
        other = start.queued(f"--name other --cpus {cores}")
        output("pause", "long")
        assert state_of("long") == "paused"
        eventually(lambda: command.status() == psutil.STATUS_STOPPED)
        assert other.stdout.readline() == "started\n"
        output("resume", "long")
        assert state_of("long") == "queued" and command.status() == psutil.STATUS_STOPPED
        finish(other)
        assert f"({cores} reserved)" in finish(job)

    @pytest.mark.skipif(system.cpu_budget() < 2, reason="needs two cores")
    def test_it_may_go_on_with_other_cores(self, start):
        job = start.running("--name long --cpus 1", ["sh", "-c", "echo $$; cat"])
        before = os.sched_getaffinity(pid := int(job.first_line))
        output("pause", "long")
        start.running("--cpus 1")
        output("resume", "long")
        eventually(lambda: state_of("long") == "running")
        assert os.sched_getaffinity(pid) == set(job_named("long")["cores"]) != before

    def test_a_queued_job_lets_others_pass(self, start):
        holder = start.running("--name one")
        paused = detached("--name one --max-concurrent 1", "touch ran")
        later = start.queued("--name one --max-concurrent 1")
        output("pause", paused)
        finish(holder)
        finish(later)
        assert not Path("ran").exists()
        output("resume", paused)
        output("wait", paused)

    def test_its_time_stands_still(self, start):
        job = start.running("--name long --time 6s")
        output("pause", "long")
        time.sleep(6)
        output("resume", "long")
        finish(job)

    @pytest.mark.parametrize("how", ["cancel", "signal"])
    def test_it_can_still_save(self, start, how):
        slowly = "sleep 11;" * (how == "signal")  # Longer than any grace.
        script = f"trap '{slowly} echo saved; exit 1' TERM; echo begun; sleep 100 & wait"
        job = start.running("--name long", ["sh", "-c", script])
        output("pause", "long")
        output("cancel", "long") if how == "cancel" else job.terminate()
        assert job.communicate(timeout=30)[0] == "saved\n"

    def test_a_job_that_a_signal_has_stopped_shows_so(self, start):
        job = start.running("--name long", ["sh", "-c", "echo $$; exec cat"])
        assert "neither paused nor interrupted" in refusal("resume", "long")
        for pid in (int(job.first_line), job.pid):
            os.kill(pid, signal.SIGSTOP)
            eventually(lambda: state_of("long") == "stopped")
            assert "stopped by a signal" in refusal("resume", "long")
            os.kill(pid, signal.SIGCONT)
            eventually(lambda: state_of("long") == "running")


SLOW_SAVER = python("""
    import signal, sys, time

    def save(number, frame):
        signal.signal(number, signal.SIG_DFL)  # A second one ends it unsaved.
        time.sleep(2.5)
        print("saved", flush=True)
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    print("begun", flush=True)
    time.sleep(100)
""")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_shell_script_takes_no_time_to_save_from_its_program(start, send):
    script = ["sh", "-c", '"$@"; echo later', "sh", *SLOW_SAVER]
    job = start.running("", script, start_new_session=True)
    send(job.pid, signal.SIGTERM)
    assert job.communicate(timeout=30)[0] == "saved\n"
    assert status()["ended"][0]["state"] == "interrupted"


def test_a_second_signal_ends_what_ignores_the_first(start):
    job = start.running("", ["sh", "-c", "(trap '' TERM; echo $$; exec sleep 100) & wait"])
    job.terminate()
    eventually(lambda: is_gone(int(job.first_line)))
    job.terminate()
    assert job.wait(40) == -signal.SIGTERM


@pytest.mark.parametrize("how", ["resume", "cancel"])
def test_what_outlives_launcher_and_keeper_counts_until_it_is_ended(start, how):
    script = "sleep 100 & echo $! | tee -a pids; wait"
    job = start.running("--name one --max-concurrent 1", ["sh", "-c", script])
    launcher = psutil.Process(job.pid)
    launcher.suspend()
    for process in (*(p for p in launcher.children() if p.name() == "job-keeper"), launcher):
        process.kill()
    eventually(lambda: state_of("one") == "orphaned")
    assert refusal("run", "--name=one", "--max-concurrent=1", "--wait=0", *HOLD, status=75)
    output(how, "one")
    assert is_gone(int(job.first_line))
    if how == "resume":
        eventually(lambda: len(Path("pids").read_text().split()) == 2)
        assert output("resume") == "nothing to resume"
    assert len(entries()) == (how == "resume")


def test_the_end_of_a_long_line_moves_up_when_those_ahead_die_or_stop(start):
    flags = "--name one --max-concurrent 1"
    holder, *ahead = start.running(flags), *(start.queued(flags) for _ in range(5))
    last = start.queued(flags)
    for waiter in ahead[:3]:
        waiter.kill()
    for waiter in ahead[3:]:
        waiter.send_signal(signal.SIGSTOP)
    holder.kill()
    assert last.stdout.readline() == "started\n"


@pytest.mark.parametrize("name", ["Trimtab.toml", "TRIMTAB.TOML"])
def test_a_settings_file_counts_in_any_letter_case(name):
    Path(name).write_text("[jobs.sleep]\ntime = '0.1s'")
    assert trimtab("run", "sleep", "30").returncode == 124
    Path("trimtab.toml").touch()
    assert f"{name}' is ignored" in trimtab("run", "sleep", "0.2").stderr
