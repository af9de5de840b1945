"""Starting commands on Windows, and what comes back."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from launch import TRIMTAB, entries, job_named, output, refusal, trimtab
from windows_jobs import process, program, told, until

from trimtab.devices import processes, programs, system
from trimtab.ledger import files

pytestmark = pytest.mark.usefixtures("folder")

ECHO = "import json; print(json.dumps(sys.argv[1:]))"


@pytest.mark.short
def test_input_output_and_arguments_pass_through():
    words = ["a b", "", 'say "hi"', "C:\\dir\\", "%PATH%", "\u00e9&"]
    command = program(f"{ECHO}; print(input(), file=sys.stderr); sys.exit(7)")
    done = trimtab("run", "--", *command, *words, input="typed\n")
    assert (done.returncode, json.loads(done.stdout)) == (7, words)
    assert done.stderr.startswith("typed\n") and "failed with status 7" in done.stderr


@pytest.mark.short
def test_the_status_of_a_crash_comes_back_whole():
    done = trimtab("run", "--", *program("os._exit(0xC0000005 - 2**32)"))
    assert done.returncode == 0xC0000005
    assert "failed with status 0xC0000005" in done.stderr


@pytest.mark.parametrize(
    "name", [pytest.param("train", marks=pytest.mark.short), ".\\train", "train.bat"]
)
def test_a_batch_file_is_found_and_gets_its_arguments_as_text(folder, monkeypatch, name):
    monkeypatch.chdir((spaced := folder / "my work").mkdir() or spaced)
    program(ECHO)
    Path("train.bat").write_text("@python program.py %*\n@exit /b 5\n")
    words = ["a b", "x&echo.>injected", "k=v", "my work\\"]
    done = trimtab("run", "--", name, *words)
    assert (done.returncode, json.loads(done.stdout)) == (5, words)
    assert not Path("injected").exists()


@pytest.mark.parametrize("words", [['a"&b'], ["%PATH%"], ["%PA", "TH%"], ["a\nb"]])
def test_what_cmd_would_read_as_code_is_refused(words):
    with pytest.raises(OSError, match="as code"):
        programs.batch_line("train.bat", words)


def test_a_command_that_cannot_run_is_named():
    assert "not found" in refusal("run", "--", "no-such-program", status=127)
    Path("train.bat").write_text("@echo ran\n")
    assert "as code" in refusal("run", "--", "train", "%PATH%", status=126)


def test_a_value_is_not_given_to_a_shell_as_code():
    assert "as code" in refusal("run", "--each", "a,b&c", "--", "cmd", "/c", "echo", "{}")
    assert output("run", "--each", "C:\\a", "--", "cmd", "/c", "echo", "{}") == "C:\\a"


@pytest.mark.short
def test_a_job_of_two_processes_is_sampled_and_has_its_user(start):
    command = program("""
        child = None if sys.argv[1:] else subprocess.Popen([sys.executable, __file__, "child"])
        kept = b"x" * (64 << 20)
        hold()
        child and child.wait()
    """)
    job = start.job("--name two --trace two.trace", command)
    until(lambda: job.poll() or any(e.report.memory > 128 << 20 for e in entries()))
    assert job_named("two")["user"] == os.getlogin()
    Path("go").touch()
    assert job.wait() == 0, job.stderr.read()
    assert output("explain", "two.trace")


def test_another_user_s_job_is_not_taken_for_one_s_own():
    from trimtab.ledger.claim import Claim

    claim = Claim("job", "theirs", job="0123abcd")
    claim.publish(uid=processes.own_uid() ^ 1)
    assert "belongs to another user" in refusal("cancel", "theirs")
    claim.release()


@pytest.mark.skipif(len(system.cores()) < 2, reason="needs two cores")
def test_a_widened_affinity_is_put_back(start):
    command = program(f"""
        import psutil
        before = psutil.Process().cpu_affinity()
        psutil.Process().cpu_affinity({system.cores()})
        tell("before", before)
        tell("command")
        hold()
    """)
    start.job("--cpus 1", command)
    running, before = process("command"), json.loads(told("before"))
    assert len(before) == 1
    until(lambda: running.cpu_affinity() == before)


def test_a_reader_that_leaves_is_no_error():
    job = output("run", "--detach", "--", *program("print('x' * 10**6)"))
    output("wait", job)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([TRIMTAB, "logs", job], **pipes) as logs:
        assert logs.stdout.read(1) == b"x"
        logs.stdout.close()
        assert (logs.stderr.read(), logs.wait()) == (b"", 141)


def test_piped_input_is_known_to_be_gone_for_a_retry():
    check = "from trimtab.jobs.supervisor import _Input; print(_Input().rewind())"
    answers = []
    for data in (b"", b"data"):
        reader, writer = os.pipe()
        os.write(writer, data)
        answers.append(subprocess.check_output([sys.executable, "-c", check], stdin=reader).strip())
        os.close(reader)
        os.close(writer)
    assert answers == [b"True", b"False"]


@pytest.mark.short
def test_a_file_is_replaced_once_its_reader_has_let_go():
    Path("old").write_text("old")
    Path("new").write_text("new")
    reader, refusals = open("old"), []  # noqa: SIM115

    def replace():
        try:
            os.replace("new", "old")
        except PermissionError as error:
            refusals.append(error)
            reader.close()
            raise

    system.when_not_in_use(replace)
    assert refusals and Path("old").read_text() == "new"


def test_a_checkpoint_that_is_still_open_does_not_fail_a_save(folder, caplog):
    import trimtab as tt

    def names():
        return sorted(path.stem[-1] for path in folder.glob("saved/*.trimtab"))

    for step in tt.resumable(range(9), "saved", every=0):
        if step == 1:
            reader = open(until(lambda: next(folder.glob("saved/*.trimtab"), None)))  # noqa: SIM115
        elif step == 5:
            assert "1" in names()
            reader.close()
    assert len(names()) == 2 and not caplog.records


def test_readers_do_not_take_each_other_for_an_entry_s_holder():
    from trimtab.devices import locks

    Path("entry").write_text("dead")
    with open("entry") as first, open("entry") as second:
        assert not locks.is_held(first.fileno()) and not locks.is_held(second.fileno())


def test_a_record_is_saved_while_others_read_it():
    from trimtab.jobs import records

    job = output("run", "--detach", "--", *program("pass"))
    output("wait", job)
    record, is_over, states = records.load(job), threading.Event(), set()

    def read():
        while not is_over.wait(0.002):
            states.add(records.load(job).state)

    record.state = "open"
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for _ in range(30):
                record.save()
        finally:
            is_over.set()
        reader.result()
    assert "open" in states


def test_the_ledger_is_shared_by_default(monkeypatch):
    monkeypatch.delenv("TRIMTAB_LEDGER")
    assert files.location() == Path(os.environ["PROGRAMDATA"], "trimtab")


def test_a_process_that_psutil_cannot_read_is_passed_over(monkeypatch):
    def fail(self):
        raise OSError(22, "Invalid parameter")

    monkeypatch.setattr(psutil.Process, "name", fail)
    assert processes.describe(os.getpid()) == f"process {os.getpid()}"


def test_the_doctor_measures_the_host():
    checkup = json.loads(output("doctor", "--json"))
    assert checkup["host"]["figures"] and not checkup["crash"]


def test_the_doctor_says_that_its_examination_crashed(folder):
    crash = (
        "import os, sys\nif 'trimtab.doctor.examination' in sys.orig_argv: os._exit(-1073741819)"
    )
    (folder / "sitecustomize.py").write_text(crash)
    done = trimtab("doctor", env={"PYTHONPATH": str(folder)})
    assert done.returncode == 2 and "[crashed]" in done.stdout
