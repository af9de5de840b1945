"""Ending, pausing and resuming jobs on Windows."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launch import TRIMTAB, entries, job_named, output, trimtab
from windows_jobs import FAMILY, LOOP, launcher, process, program, seen, told, until

pytestmark = pytest.mark.usefixtures("start")


def assert_saved(command=("python", "program.py")):
    """The loop goes on with the item after the last that it began."""
    before = seen()
    Path("go").touch()
    subprocess.run(command, check=True)
    assert seen() == list(range(len(before) + 1))


def interrupt(start, *arguments):
    """Run trimtab in a console of its own, and press Ctrl-C there once the file `press` exists."""
    console = program(
        """
        import ctypes
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # It may be ignored so far.
        signal.signal(signal.SIGINT, lambda *_: None)
        child = subprocess.Popen(sys.argv[1:], stdout=1, stderr=2)
        hold("press")
        os.kill(0, signal.CTRL_C_EVENT)
        print(child.wait())
        """,
        "console.py",
    )
    return start([*console, TRIMTAB, *arguments], creationflags=subprocess.CREATE_NO_WINDOW)


@pytest.mark.short
def test_nothing_outlives_a_killed_launcher_and_the_job_is_resumed_once():
    job = output("run", "--detach", "--", *program(FAMILY))
    first = [process("command"), process("orphan")]
    launcher(job).kill()
    until(lambda: not (any(each.is_running() for each in first) or entries()))
    for name in ("command", "orphan"):
        os.remove(name)
    assert output("resume").startswith(f"resumed {job}")
    second = [process("command"), process("orphan")]
    assert output("resume") == "nothing to resume"
    output("cancel", job)
    assert not any(each.is_running() for each in second)


def test_what_a_command_leaves_running_is_ended(start):
    job = start.job("", program(FAMILY))
    orphan = process("orphan")
    Path("go").touch()
    assert job.wait() == 0
    assert not orphan.is_running()
    assert "ended 1 process that it left running" in job.stderr.read()


@pytest.mark.short
def test_cancel_lets_a_loop_save_and_its_batch_file_goes_no_further(start):
    program(LOOP)
    Path("train.bat").write_text("@python program.py\n@echo.>next\n")
    job = start.job("--name loop", ["train"])
    told("looping")
    output("cancel", "loop")
    assert job.wait() == 143
    assert not Path("next").exists()
    assert_saved()


def test_a_virtual_environment_detaches_and_saves():
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "env"], check=True
    )
    program(f"assert sys.prefix.endswith('env')\n{LOOP}")
    cli = ["env\\Scripts\\python.exe", "-c", "from trimtab.cli import main; exit(main())"]
    job = subprocess.check_output(
        [*cli, "run", "--detach", "--", "env\\Scripts\\python", "program.py"], text=True
    ).strip()
    told("looping")
    output("cancel", job)
    assert_saved(["env\\Scripts\\python.exe", "program.py"])


def test_a_loop_in_a_job_in_a_job_saves(start):
    start.job("--name outer", [TRIMTAB, "run", "--", *program(LOOP)])
    told("looping")
    output("cancel", "outer")
    assert_saved()


def test_a_program_that_will_not_end_is_killed(start):
    source = "signal.signal(signal.SIGTERM, lambda *_: tell('asked')); tell('command'); hold()"
    start.job("--name deaf", program(source))
    command = process("command")
    output("cancel", "deaf")
    assert Path("asked").exists() and not command.is_running()


def test_a_time_limit_ends_a_job():
    done = trimtab("run", "--time", "1s", "--", *program("hold()"))
    assert done.returncode == 124 and "ran past its --time" in done.stderr


def test_pause_stops_every_process(start):
    start.job("--name family", program(FAMILY))
    told("command")
    until(Path("beat").exists)
    output("pause", "family")
    assert job_named("family")["state"] == "paused"
    beat = os.stat("beat").st_mtime_ns
    time.sleep(0.5)
    assert os.stat("beat").st_mtime_ns == beat
    output("resume", "family")
    until(lambda: os.stat("beat").st_mtime_ns != beat)


def test_a_paused_loop_saves_as_it_is_cancelled(start):
    start.job("--name loop", program(LOOP))
    told("looping")
    output("pause", "loop")
    output("cancel", "loop")
    assert_saved()


@pytest.mark.parametrize("flags", [[], ["--each", "1-3", "--max-concurrent", "1"]])
def test_ctrl_c_lets_a_loop_save_and_cancels(start, flags):
    console = interrupt(start, "run", "--name", "loop", *flags, "--", *program(LOOP))
    told("looping")
    Path("press").touch()
    out, err = console.communicate()
    assert int(out) == 0xC000013A, err
    assert (entries(), output("resume")) == ([], "nothing to resume")
    assert "cancelled" in trimtab("wait", "loop").stdout
    assert_saved()


def test_ctrl_c_in_a_slow_iteration_is_a_keyboard_interrupt():
    command = program("""
        import trimtab as tt
        try:
            for _ in tt.resumable(range(2), "saved"):
                signal.raise_signal(signal.SIGINT)
                hold()
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert subprocess.check_output(command, text=True) == "interrupted\n"


def test_ctrl_break_lets_a_loop_save():
    command = program(LOOP.replace('tell("looping")', "signal.raise_signal(signal.SIGBREAK)"))
    assert subprocess.run(command).returncode != 0
    assert seen() == [0, 1, 2, 3]
    assert_saved()


@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="only Wine can feign a log-on")
def test_the_manual_s_entry_resumes_jobs_at_log_on(start):
    page = (Path(__file__).parents[2] / "docs" / "windows.md").read_text(encoding="utf-8")
    add, delete = re.findall(r"^reg .*", page, re.MULTILINE)
    job = start.job("--name cut", program("tell('command'); hold()"))
    first = process("command")
    job.kill()
    until(lambda: not (first.is_running() or entries()))
    os.remove("command")
    subprocess.run(add.replace("C:\\work\\venv\\Scripts\\trimtab.exe", TRIMTAB), check=True)
    try:
        subprocess.run(["wineboot"], check=True)
        told("command")
    finally:
        subprocess.run(delete, check=True)
    Path("go").touch()
    assert "finished" in output("wait", "cut")
