"""Jobs that are detached, cut off and resumed, and what `status` says of them."""

import json
import os
import signal
import stat
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from launch import (
    HOLD,
    TRIMTAB,
    entries,
    finish,
    is_gone,
    job_named,
    output,
    python,
    status,
    trimtab,
)
from support import eventually

import trimtab as tt
from trimtab.devices import nvml
from trimtab.history import History, home
from trimtab.jobs import monitor, records, requeueing
from trimtab.ledger.entries import Grant

#: Notes each start. The first time it waits; after that it shows what it was given.
TWICE = [
    "sh",
    "-c",
    "echo x >> starts; mkdir ran && echo up && exec sleep 60; nproc; pwd; env; cat",
]


def cut_off(job):
    job.kill()
    job.wait()
    eventually(lambda: not entries())


def log_of(name, state="finished"):
    eventually(lambda: (job := job_named(name, "ended")) and job["state"] == state, 60)
    return Path(job_named(name, "ended")["log"]).read_text()


def test_a_job_that_was_cut_off_goes_on_as_it_was_started(start, tmp_path):
    (work := tmp_path / "my wörk").mkdir()
    given = {"SEED": "a b", "HF_TOKEN": "hush", "TOKENIZERS_PARALLELISM": "0"}
    cut_off(start.running("--name long --cpus 1", TWICE, cwd=work, env=given))
    assert job_named("long", "ended")["state"] == "interrupted"
    for path in (home(), *home().rglob("*")):
        assert path.suffix == ".sqlite" or not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"hush" not in path.read_bytes()
    # Its input is held open here, yet `cat` must not wait for it.
    resume = start([TRIMTAB, "resume"])
    assert resume.wait() == 0 and "without HF_TOKEN" in resume.stderr.read()
    lines = log_of("long").splitlines()
    assert {"1", str(work), "SEED=a b", "TOKENIZERS_PARALLELISM=0"} <= set(lines)
    assert output("resume") == "nothing to resume"


def test_resuming_waits_for_a_job_that_is_still_being_ended(start, tmp_path):
    stubborn = ["sh", "-c", f"trap '' TERM; {TWICE[-1]}"]
    job = start.running("--name long", stubborn, cwd=tmp_path)
    job.kill()
    job.wait()
    assert [problem for _, _, problem in requeueing.resume()] == [""]
    log_of("long")
    assert (tmp_path / "starts").read_text() == "x\nx\n"


def test_only_jobs_that_were_cut_off_are_resumed(start, tmp_path):
    output("run", "--name=finished", "true")
    trimtab("run", "--name=failed", "sh", "-c", "kill -9 $$")
    leaves_politely = "trap 'exit 0' TERM; echo up; sleep 60 & wait"
    for name, number in (("terminated", signal.SIGTERM), ("interrupted", signal.SIGINT)):
        job = start.running(f"--name {name} --gpus 0", ["sh", "-c", leaves_politely])
        job.send_signal(number)
        job.wait()
    cut_off(start.running("--name dropped"))
    output("cancel", "dropped")
    start.running("--name running --gpus 0")
    waiter = start.queued("--name running --max-concurrent 1")
    waiter.kill()
    waiter.wait()
    resumed = json.loads(output("resume", "--json"))["resumed"]
    assert [job["name"] for job in resumed] == ["terminated", "running"]


def test_resuming_at_once_from_many_places_starts_it_once(start, tmp_path):
    command = ["sh", "-c", "echo x >> starts; echo up; exec sleep 60"]
    cut_off(start.running("--gpus 0", command, cwd=tmp_path))
    said = [process.stdout.read() for process in [start([TRIMTAB, "resume"]) for _ in range(4)]]
    assert sum(text.startswith("resumed") for text in said) == 1
    eventually(lambda: (tmp_path / "starts").read_text() == "x\nx\n")
    assert output("resume", env={"TRIMTAB_LEDGER": str(tmp_path / "other")}) == "nothing to resume"
    assert len(entries()) == 1


def test_what_cannot_be_resumed_is_said_and_kept(start, tmp_path):
    (work := tmp_path / "work").mkdir()
    cut_off(start.running("--name moved", cwd=work))
    cut_off(start.running("--name damaged"))
    cut_off(start.running("--name fine"))
    work.rmdir()
    (records.root() / job_named("damaged", "ended")["id"] / "job.json").write_text('{"format": 1')
    done = trimtab("resume")
    assert done.returncode == 1 and "(fine)" in done.stdout
    assert "cannot read the job record" in done.stderr and str(work) in done.stderr
    assert job_named("moved", "ended")["state"] == "interrupted"


def test_a_missing_program_or_a_long_wait_loses_no_job(start, tmp_path):
    (program := tmp_path / "program").write_text("#!/bin/sh\necho up; cat")
    program.chmod(0o755)
    cut_off(start.running("--name job --max-concurrent 1 --wait 0", [str(program)]))
    program.rename(tmp_path / "away")
    assert "not found" in trimtab("resume").stderr
    (tmp_path / "away").rename(program)
    start.running("--name job")
    output("resume")
    assert "gave up" in log_of("job", "interrupted")


def test_an_inner_job_is_left_to_the_outer_one(start):
    cut_off(start.running("--name outer", [TRIMTAB, "run", "--name=inner", *HOLD]))
    assert [job["name"] for job in json.loads(output("resume", "--json"))["resumed"]] == ["outer"]


def test_a_detached_job_has_a_log_and_its_secrets(start):
    job = output(
        "run", "--detach", "--name=away", "sh", "-c", "echo $A_TOKEN", env={"A_TOKEN": "1"}
    )
    assert log_of("away").startswith("1\n") and job_named("away", "ended")["id"] == job


def test_a_job_that_ends_while_its_supervisor_is_stopped_has_finished(tmp_path):
    script = "touch up; until test -e go; do sleep 0.02; done"
    output("run", "--detach", "--name", "brief", "--", "sh", "-c", script, cwd=tmp_path)
    eventually((tmp_path / "up").exists)
    supervisor = psutil.Process(entries()[0].pid)
    eventually(lambda: any(child.name() == "cat" for child in supervisor.children()))
    (keeper,) = (child for child in supervisor.children() if child.name() == "job-keeper")
    supervisor.suspend()
    eventually(lambda: supervisor.status() == psutil.STATUS_STOPPED)
    (tmp_path / "go").touch()
    eventually(lambda: is_gone(keeper.pid))
    with suppress(psutil.NoSuchProcess):
        supervisor.resume()
    eventually(lambda: not entries())
    assert job_named("brief", "ended")["state"] == "finished"


def test_hosts_that_share_a_home_keep_their_own_jobs_and_history(start, monkeypatch):
    output("run", "--name=here", "true")
    key = next(records.readable()).key
    assert len(History().load_runs(key, 5)) == 1
    monkeypatch.setattr("socket.gethostname", lambda: "other")
    assert not records.ids() and not History().load_runs(key, 5)


def test_old_records_go_but_not_those_that_can_be_resumed(start, monkeypatch):
    cut_off(start.running("--name kept"))
    for _ in range(4):
        output("run", "true")
    monkeypatch.setattr(records, "_MAX_RECORDS", 4)
    for _ in range(500):
        records.prune()
    assert [record.name for record in records.readable()] == ["true", "true", "kept"]


class TestStatus:
    @pytest.mark.parametrize(
        "command",
        [
            [
                "sh",
                "-c",
                'for i in 1 2 3; do echo $i/10 > "$TRIMTAB_PROGRESS"; sleep .3; done; cat',
            ],
            python("""
                import sys, time, trimtab as tt
                for i in range(1, 4):
                    tt.progress(i, 10)
                    time.sleep(0.3)
                sys.stdin.read()
            """),
            python("""
                import sys, time, trimtab as tt
                for i in tt.task(lambda i: i).map(range(1, 11)):
                    time.sleep(0.3)
                    if i == 3:
                        sys.stdin.read()
            """),
        ],
        ids=["file", "progress", "map"],
    )
    def test_progress_and_an_eta_with_a_range(self, command, start):
        start.job("--name steps --gpus 0", command)
        eventually(lambda: [entry.report.progress for entry in entries()] == [0.3])
        job = job_named("steps")
        assert job["progress"] == 0.3
        assert job["eta_range_s"][0] <= job["eta_s"] < job["eta_range_s"][1]
        assert "30%" in output("status")

    @pytest.mark.gpu
    def test_a_split_call_reports_its_rows(self, start, tmp_path, monkeypatch):
        monkeypatch.setenv("TRIMTAB_PROGRESS", str(tmp_path / "progress"))
        with tt.Runtime(gpus=1, gpu_memory="1MiB"):
            tt.task(lambda x: x + 1, split="x", on="gpu")(torch.ones(1 << 20))
        assert (tmp_path / "progress.call").read_text().split() == [str(1 << 20)] * 2

    @pytest.mark.quiet
    def test_history_gives_an_eta_and_a_waiters_start(self, start):
        flags = "--name known --gpus 0 --max-concurrent 1"
        first = start.running(flags)
        assert (job := job_named("known"))["eta_s"] is job["progress"] is None
        assert "unknown" in output("status")
        finish(first)
        record = next(records.readable())
        (usage,) = History().load_runs(record.key, 5)
        for _ in range(5):
            History().save_run(record.key, type(usage)(600, 0, 0, 0, 0, succeeded=True))
        start.running(flags), start.queued(flags), start.queued(flags)
        running, second, third = status()["jobs"]
        assert 540 < running["eta_s"] <= 600
        assert second["start_in_s"] == pytest.approx(running["eta_s"], abs=1)
        assert third["start_in_s"] == pytest.approx(running["eta_s"] + 600, abs=1)

    def test_restored_progress_shows_before_the_program_has_said_anything(self, start, tmp_path):
        script = 'mkdir ran && echo 900 1000 > "$TRIMTAB_PROGRESS"; echo up; exec sleep 60'
        cut_off(start.running("--name nearly", ["sh", "-c", script], cwd=tmp_path))
        output("resume")
        assert job_named("nearly")["progress"] == 0.9

    def test_an_idle_job_is_shown_as_stalled(self, start):
        hasty = """
            import sys, trimtab.cli, trimtab.jobs.monitor
            trimtab.jobs.monitor.STALLED_S = 0.5
            sys.exit(trimtab.cli.main())
        """
        job = start([*python(hasty), "run", "sh", "-c", "read x; while :; do :; done"])
        eventually(lambda: any(entry.report.stalled for entry in entries()))
        assert job_named("sh")["state"] == "stalled"
        job.stdin.close()
        eventually(lambda: job_named("sh")["state"] == "running")

    @pytest.mark.gpu
    def test_a_job_that_sleeps_while_its_card_works_is_not_stalled(self, start, monkeypatch):
        program = """
            import sys, torch
            torch.ones(1, device="cuda")
            torch.cuda._sleep(2_000_000_000)
            print(flush=True)
            sys.stdin.read()
        """
        start(python(program)).stdout.readline()
        monkeypatch.setattr(monitor, "STALLED_S", 0.3)
        watcher = monitor.Monitor(Grant(cards=dict.fromkeys(nvml.cards(), 0)))
        eventually(lambda: watcher.sample(os.getpid()) or watcher.is_stalled)
        assert watcher.phases["gpu"] > 0.5

    def test_watch_goes_on_until_ctrl_c(self, start):
        watch = start([TRIMTAB, "status", "--watch", "--json"])
        assert [json.loads(watch.stdout.readline())["jobs"] for _ in range(2)] == [[], []]
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read()) == (-signal.SIGINT, "")
