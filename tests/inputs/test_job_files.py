"""Spoilt files in a job's folder: its record, its progress, and what its processes report."""

import json
import math
import os
import random

import pytest
import spoiling
from launch import output, refusal, trimtab
from spoiling import SAMPLES, assert_clear, seeded, strict_json

from trimtab.cli import display
from trimtab.errors import TrimtabError
from trimtab.history import History
from trimtab.jobs import eta, launching, planning, progress, records, requeueing
from trimtab.jobs.boot import _trimtab_child as child
from trimtab.ledger import files
from trimtab.ledger.claim import Claim

RECORD = json.loads((SAMPLES / "job-1.json").read_bytes())
JOB = RECORD["id"]


def plant(data, job=JOB):
    (records.root() / job).mkdir(parents=True)
    (path := records.root() / job / "job.json").write_bytes(data)
    return path


def runnable(folder, **changes):
    """The sample, as a job that can run here."""
    here = {"cwd": str(folder), "ledger": str(files.location()), "command": ["true"]}
    return spoiling.encoded(RECORD | here | changes)


@seeded(120)
def test_a_spoilt_record_stops_neither_status_nor_the_other_jobs(seed, folder, monkeypatch, capsys):
    def hand_over(record, variables, how):
        """What the supervisor does before it queues, and what starting a process demands."""
        for text in (record.cwd, *record.command, *variables, *variables.values()):
            assert b"\0" not in os.fsencode(text)
        assert not any("=" in name for name in variables)
        plan = planning.plan(record.limits, "", [], claim := Claim("job", record.name), variables)
        claim.publish(request=plan.request)
        assert len(files.read_all(files.location())) == 1
        claim.release()
        return True

    monkeypatch.setattr(launching, "hand_over", hand_over)
    plant(runnable(folder, id="later", submitted=1e11, limits={}), "later")
    path = plant(data := spoiling.spoilt_json(random.Random(seed), runnable(folder)))
    problems = {job: problem for job, _, problem in requeueing.resume()}
    assert problems["later"] == ""
    try:
        records.load(JOB)
    except TrimtabError as error:
        assert_clear(error, path)
        assert problems[JOB] == str(error)
    display.show(watch=False, as_json=True)
    assert "later" in [job["id"] for job in strict_json(capsys.readouterr().out)["ended"]]
    display.show(watch=False, as_json=False)
    assert path.read_bytes() == data


@seeded(40)
def test_any_progress_gives_times_that_the_ledger_can_hold(seed, folder):
    rng, estimator = random.Random(seed), eta.Estimator([5.0], 0.0)
    numbers = [0, 1, 2, 3, 5, 8, 5e-324, 1e-323, 1e-300, 1e-9, 2**53, 1e300, 1.7e308]
    total, now = rng.choice(numbers), 0.0
    for done in sorted(rng.choices(numbers, k=12)):
        data = f"{done} {total}\n".encode()
        (folder / "progress").write_bytes(
            spoiling.damaged(rng, data) if rng.random() < 0.1 else data
        )
        now += rng.choice([1e-6, 0.25, 1000])
        if reading := progress.read(folder):
            estimator.note(now, reading)
            assert 0 <= reading.fraction <= 1
        assert all(0 <= seconds < math.inf for seconds in estimator.forecast(now) or ())


def test_resume_names_what_it_cannot_start_and_starts_the_rest(folder, start):
    (folder / "file").touch()
    plant(runnable(folder, id="a", environment={"A": "\0"}), "a")
    plant(runnable(folder, id="b", ledger=str(folder / "file")), "b")
    plant(spoiling.as_windows_saves(runnable(folder, id="c", limits={}, submitted=2e9)), "c")
    done = trimtab("resume", "--json")
    outcome = json.loads(done.stdout)
    assert done.returncode == 1 and [job["id"] for job in outcome["resumed"]] == ["c"]
    damaged, lost = outcome["failed"]
    assert "delete its folder" in damaged["reason"] and "cannot use the ledger" in lost["reason"]
    assert damaged["reason"] in refusal("cancel", "a")


@pytest.mark.posix
def test_nothing_that_a_job_leaves_in_its_folder_troubles_its_launcher():
    reports = ['{"peak": -1, "ooms": 0, "error": "", "torch": true}', '{"x":' + "[" * 5000]
    reports.append(reports[0].replace("-1", "9" * 400))
    script = """
        mkfifo "$TRIMTAB_PROGRESS"
        for text; do n=$n.; printf %s "$text" > "$TRIMTAB_JOB/$PREFIX$n"; done
        sleep 0.3; echo done
    """
    variables = {"PREFIX": child.REPORT_PREFIX}
    assert output("run", "sh", "-c", script, "sh", *reports, env=variables) == "done"
    [record] = records.readable()
    assert [usage.gpu_memory for usage in History().load_runs(record.key, 5)] == [0]


def test_a_finished_job_whose_state_is_damaged_is_not_run_again(folder):
    plant(runnable(folder, state="finished").replace(b'"state"', b'"stata"'))
    done = trimtab("resume")
    assert done.returncode == 1 and "missing required field `state`" in done.stderr


def test_a_home_that_lacks_its_slash():
    assert "'~/'" in refusal("status", env={"TRIMTAB_HOME": "~trimtab", "TRIMTAB_LEDGER": "~x.y"})
    for variable in ("TRIMTAB_HOME", "TRIMTAB_LEDGER"):
        assert variable in refusal("run", "true", env={variable: "~trimtab"})
