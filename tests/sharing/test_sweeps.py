"""`--each`, and the commands that go with it."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from launch import entries, finish, is_gone, output, refusal, status, trimtab
from support import eventually

from trimtab.devices import system
from trimtab.errors import UsageError
from trimtab.jobs import each, records, sweeps

#: Notes its value, and runs until a file named "go", or "go" and its value, exists.
GATED = 'echo "$1 $$" >> started; until [ -e go ] || [ -e "go$1" ]; do sleep 0.02; done'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, start):
    """`start` cancels what is left."""
    monkeypatch.chdir(tmp_path)


def shell(script):
    return ["sh", "-c", script, "sh", "{}"]


def detached(values, script, *flags, **options):
    return output("run", "--detach", "--each", values, *flags, "--", *shell(script), **options)


def started():
    lines = Path("started").read_text().splitlines() if Path("started").exists() else []
    return [line.split() for line in lines]


def sweep():
    (only,) = status()["sweeps"]
    return only


class TestValues:
    @pytest.mark.parametrize(
        ("text", "values"),
        [
            ("1-3", ["1", "2", "3"]),
            ("08-10", ["08", "09", "10"]),
            ("0-1", ["0", "1"]),
            ("a, b c,a", ["a", "b c", "a"]),
            ("1e-3,-1,2024-01", ["1e-3", "-1", "2024-01"]),
        ],
    )
    def test_ranges_and_lists(self, text, values):
        assert each.parse(text) == values

    @pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n \n"])
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
    def test_a_file_as_people_save_it(self, ending, encoding):
        Path("my values").write_bytes(ending.join(["é,1", "b c", "1-3"]).encode(encoding))
        assert each.parse("@my values") == ["é,1", "b c", "1-3"]

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("1-100001", "at most 100,000"),
            ("1-999999999999999", "at most 100,000"),
            ("@many", "at most 100,000"),
            ("5-1", "backwards"),
            ("1-3,7", "a range or a value"),
            ("a,,b", "empty value"),
            ("@blank", "has none"),
            ("@missing", "No such file"),
            ("@wide", "UTF-8"),
        ],
    )
    def test_what_is_refused(self, text, words):
        Path("many").write_text("x\n" * 100_001)
        Path("blank").write_text("\r\n \n")
        Path("wide").write_text("a\nb", encoding="utf-16")
        with pytest.raises(UsageError, match=words):
            each.parse(text)

    def test_a_value_is_one_argument_and_never_code(self):
        values = ["a b", "$(touch hit); `x` '", "-n", "{}", "*"]
        Path("values").write_text("\n".join(values))
        said = output("run", "--each=@values", "--max-concurrent=1", "printf", "[%s]\n", "x={}")
        assert sorted(said.splitlines()) == sorted(f"[x={value}]" for value in values)
        assert "as code" in refusal("run", "--each=@values", "env", "bash", "-ec", "echo '{}'")
        assert output("run", "--each=7", "sh", "-c", "echo {}") == "7"
        assert "as code" in refusal("run", "--each=@values", "bash", "-c", "-o", "pipefail", "{}")
        each.check(["bash", "script.sh", "-c", "{}"], None, values)
        assert not Path("hit").exists()


def test_results_and_errors_stay_apart_and_failures_are_named():
    script = 'echo "out $1"; echo "error $1" >&2; exit $(($1 % 3 == 0))'
    done = trimtab("run", "--name=s", "--each=1-21", "--", *shell(script))
    assert sorted(done.stdout.splitlines()) == sorted(f"out {n}" for n in range(1, 22))
    assert done.returncode == 1 and "14 of 21 jobs finished, 7 failed" in done.stderr
    assert [job["value"] for job in sweep()["failures"]] == [str(n) for n in range(3, 22, 3)]
    (line,) = [line for line in output("status").splitlines() if sweep()["id"] in line]
    assert "7 failed (3, 6, 9, 12, 15, 18, 21)" in line
    third = trimtab("logs", sweep()["failures"][0]["id"])
    assert third.stdout == "out 3\n" and third.stderr.startswith("error 3\n")
    assert output("logs", "s").splitlines() == [f"out {n}" for n in range(1, 22)]
    assert len(json.loads(output("status", "--all", "--json"))["sweeps"][0]["jobs"]) == 21
    assert output("status", "--all").count("failed with status 1") == 7


@pytest.mark.parametrize("flags", [(), ("--max-concurrent=5",), ("--gpu-memory=1MiB",)])
def test_one_job_runs_for_each_core_and_the_rest_are_no_processes(flags):
    width = 5 if "--max-concurrent=5" in flags else system.cpu_budget()
    detached("1-1000", GATED, *flags)
    eventually(lambda: len(started()) == width and len(entries()) == width + 2, 30)
    eventually(lambda: sweep()["counts"]["running"] == width)
    assert sweep()["counts"]["waiting"] == 1000 - width
    Path("go1").touch()
    eventually(lambda: len(started()) == width + 1 and sweep()["eta_s"] is not None)
    output("cancel", "sh")
    assert not entries() and all(is_gone(int(pid)) for _, pid in started())
    assert (sweep()["state"], sweep()["counts"]["cancelled"]) == ("cancelled", 999)


def test_retry_runs_only_the_failed_with_their_own_variables_and_todays_secrets():
    script = 'echo "$1 $RATE $MY_TOKEN" >> ran; [ "$1" != b ] || [ -e fixed ]'
    job = detached("a,b,c", script, env={"RATE": "1", "MY_TOKEN": "s3cret"})
    waited = trimtab("wait", job, "--json")
    assert (waited.returncode, json.loads(waited.stdout)["jobs"][0]["counts"]["failed"]) == (1, 1)
    assert not any(b"s3cret" in p.read_bytes() for p in records.root().rglob("*") if p.is_file())
    Path("fixed").touch()
    retried = output("retry", job, "--json", env={"RATE": "2", "MY_TOKEN": "new"})
    assert [each["id"] for each in json.loads(retried)["retried"]] == [f"{job}n2"]
    assert "3 of 3 jobs finished" in output("wait", job)
    ran = sorted(Path("ran").read_text().splitlines())
    assert ran == ["a 1 s3cret", "b 1 new", "b 1 s3cret", "c 1 s3cret"]
    assert "nothing to retry" in refusal("retry", job)


def test_one_job_is_cancelled_and_retried_while_its_sweep_goes_on():
    job = detached("1-4", GATED, "--max-concurrent=1")
    eventually(started, 30)
    output("cancel", f"{job}n1", f"{job}n4")
    eventually(lambda: len(started()) == 2)
    output("retry", f"{job}n1")
    Path("go").touch()
    assert "3 of 4 jobs finished, 1 cancelled" in trimtab("wait", job).stdout
    assert sorted(value for value, _ in started()) == ["1", "1", "2", "3"]


def test_a_killed_runner_is_resumed_and_nothing_runs_twice_at_once():
    script = f'mkdir "lock$1" || exit 9; trap "sleep 1; rmdir lock$1; exit 1" TERM; {GATED}'
    job = detached("1-4", script, "--max-concurrent=2")
    Path("go1").touch()
    eventually(lambda: len(started()) == 3, 30)
    psutil.Process(next(entry.pid for entry in entries() if entry.job == job)).kill()
    eventually(lambda: all(entry.job != job for entry in entries()))
    assert f"resumed {job}" in output("resume")
    eventually(lambda: len(started()) == 5, 30)
    assert output("resume") == "nothing to resume"
    Path("go").touch()
    output("wait", job)
    assert sorted(value for value, _ in started()) == ["1", "2", "2", "3", "3", "4"]


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, "cancelled"), (signal.SIGTERM, "interrupted")]
)
def test_a_signal_ends_a_sweep_and_the_rest_can_be_run_later(start, number, state):
    runner = start.job("--each 1-5 --max-concurrent 2", shell(GATED), start_new_session=True)
    eventually(lambda: len(started()) == 2, 30)
    os.killpg(runner.pid, number)
    assert runner.wait(30) == -number
    assert not entries() and sweep()["state"] == state
    assert trimtab("wait", "sh").returncode == 1
    Path("go").touch()
    output("retry" if state == "cancelled" else "resume", "sh")
    assert "5 of 5" in output("wait", "sh")


def test_a_paused_sweep_starts_nothing():
    job = detached("1-3", GATED, "--max-concurrent=1")
    eventually(started, 30)
    output("pause", job)
    Path("go").touch()
    assert sweep()["state"] == "paused" and len(started()) == 1
    assert "paused as a whole" in refusal("resume", f"{job}n1")
    output("resume", job)
    assert "3 of 3" in output("wait", job)


def test_wait_does_not_give_up_on_a_job_that_waits_for_its_own_sweep():
    assert output("run", "--each=1-3", "--max-concurrent=1", "--wait=0", "sleep", "0.{}") == ""


def test_a_sweep_says_why_none_of_it_runs(start):
    holder = start.running("--name one")
    waiter = start.queued("--name one --max-concurrent 1 --each 1-2", ["echo", "{}"])
    assert "(one) is running" in waiter.reason
    assert sweep()["state"] == "queued" and "(one) is running" in sweep()["reason"]
    finish(holder)
    assert waiter.stdout.read() == "1\n2\n"


def test_logs_follow_a_sweep_to_its_end(start):
    job = detached("1-2", f"echo begun $1; {GATED}; echo done $1")
    follower = start([str(Path(sys.executable).with_name("trimtab")), "logs", "--follow", job])
    assert follower.stdout.readline() == "begun 1\n"
    Path("go").touch()
    assert follower.stdout.read() == "done 1\nbegun 2\ndone 2\n"


def test_a_missing_program_fails_only_its_own_job():
    done = trimtab("run", "--each=true,nonesuch", "{}")
    assert done.returncode == 1 and "1 of 2 jobs finished" in done.stderr
    assert sweep()["failures"][0]["exit_status"] == 127


def test_damage_to_its_files_is_named_and_runs_nothing():
    trimtab("run", "--each=1-2", "false", "{}")
    (record,) = records.readable()
    table = record.folder / "jobs.txt"
    table.write_bytes(b"?" * 32 + sweeps.Row("finished", 0).encode())
    assert [job["value"] for job in sweep()["failures"]] == ["1"]
    table.write_bytes(b"")
    assert "does not have 2 rows" in refusal("retry", record.id)
    assert sweep()["id"] == record.id


def test_a_retry_that_could_not_start_can_be_repeated(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    trimtab("run", "--each=1-2", "test", "-e", "fixed", cwd=folder)
    folder.rmdir()
    assert "No such file" in trimtab("retry", "test").stderr
    folder.mkdir()
    (folder / "fixed").touch()
    output("retry", "test")
    assert "2 of 2" in output("wait", "test")


def test_output_that_cannot_be_written_is_an_error(start):
    with open("/dev/full", "w") as full:
        runner = start.job("--each 1-2", ["echo", "{}"], stdout=full)
    assert "No space left" in runner.communicate()[1] and runner.returncode == 1
    assert output("logs", "echo") == "1\n2"


def test_a_sweep_that_can_be_retried_is_never_pruned(monkeypatch):
    trimtab("run", "--name=failed", "--each=1", "false", "{}")
    trimtab("run", "--name=finished", "--each=1", "true", "{}")
    monkeypatch.setattr(records, "_MAX_RECORDS", 0)
    monkeypatch.setattr(records, "_KEEP_LOGS_S", -1)
    eventually(lambda: records.prune() or len(records.ids()) < 2)
    assert [record.name for record in records.readable()] == ["failed"]
