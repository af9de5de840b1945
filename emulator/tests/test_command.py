"""`trimtab-emulate`, as people run it. Each run here is nested in the machine of the tests."""

import os
import pty
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest
import trimtab_emulator as emulator
from trimtab_emulator.units import parse_rate, parse_size

LAUNCHER = [sys.executable, "-m", "trimtab_emulator"]


def emulate(*arguments, **environment):
    return subprocess.run(
        [*LAUNCHER, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def script(code):
    return ["--", sys.executable, "-c", textwrap.dedent(code)]


def assert_one_line(result, status, text):
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("trimtab-emulate: ")
    assert text in line


def fake_compiler(folder, body):
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("160MiB", 160 << 20),
        (" 6 GiB ", 6 << 30),
        ("6g", 6 << 30),
        ("6GB", 6 * 10**9),
        ("1.5K", 1536),
        (".5kb", 500),
        ("4096", 4096),
        ("12 bytes", 12),
    ],
)
def test_sizes_and_rates(text, size):
    assert parse_size(text) == parse_rate(text) == parse_rate(f"{text}/s") == size


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--memory", "6 giraffes", "true"], "'6 giraffes' is not a size"),
        (["--memory", "1,5g", "true"], "is not a size"),
        (["--memory", "9" * 400 + ".5", "true"], "is not a size"),
        (["--memory", "1.5", "true"], "is not a size"),
        (["--memory", "0", "true"], "--memory must be more than 0"),
        (["--bandwidth", "0/s", "true"], "is not a positive rate"),
        (["--gpus", "17", "true"], "between 0 and 16"),
        (["--gpus", "1", "--"], "no command given"),
    ],
)
def test_bad_options_get_one_line(arguments, text):
    assert_one_line(emulate(*arguments), 2, text)


def test_a_command_that_cannot_run_gets_one_line(tmp_path):
    assert_one_line(emulate("--", str(tmp_path / "missing")), 127, "cannot run")
    assert_one_line(emulate("--", str(tmp_path)), 126, "cannot run")


def test_arguments_and_status_pass_through():
    result = emulate("--", "sh", "-c", 'echo "$@"; exit 7', "sh", "--gpus", "--", "$HOME")
    assert (result.returncode, result.stdout, result.stderr) == (7, "--gpus -- $HOME\n", "")
    assert emulate("sh", "-c", "kill -9 $$").returncode == 137


def test_a_nested_machine_is_independent_and_a_race_fails_it():
    emulator.occupy(0, "1MiB")
    code = """
        import torch, trimtab_emulator as emulator
        print(torch.cuda.device_count(), emulator.stats(0)["kernels"], *torch.cuda.mem_get_info())
        values = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            values.sum()
            values.sum()
    """
    result = emulate("--gpus", "3", "--memory", "8m", "--context-memory", "3m", *script(code))
    assert (result.returncode, result.stdout) == (1, f"3 0 {5 << 20} {8 << 20}\n")
    heading, report = result.stderr.splitlines()
    assert heading == "trimtab-emulate: 2 violations:"
    assert report.startswith("  missing wait: aten::sum on stream 1 of cuda:0 reads memory")
    assert report.endswith("[2 times]")


def test_signals_are_forwarded():
    code = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        print(flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([*LAUNCHER, *script(code)], stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
    assert launcher.returncode == 42


def test_ctrl_c_at_a_terminal_arrives_once():
    code = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print(flush=True)
        signal.sigwait([signal.SIGINT])
        sys.exit(2 if signal.sigtimedwait([signal.SIGINT], 0.3) else 0)
    """
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(sys.executable, [*LAUNCHER, *script(code)])
    os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)


def test_a_killed_launcher_leaves_nothing(tmp_path):
    command = [*LAUNCHER, *script("import time; print(flush=True); time.sleep(60)")]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGKILL)
        launcher.communicate(timeout=30)  # the pipe closes only when the command is gone too
    assert list(tmp_path.iterdir()) == []


def test_the_wrong_torch_gets_a_hint(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.13.0+cu130'")
    result = emulate("true", PYTHONPATH=str(tmp_path))
    assert_one_line(result, 2, "has 2.13.0+cu130; get one with: pip install torch==2.13.0+cpu")


def test_a_compiler_is_needed_only_to_build(tmp_path):
    without = {"PATH": str(tmp_path), "CXX": ""}
    assert emulate(*script("pass"), **without).returncode == 0
    result = emulate(*script("pass"), TRIMTAB_EMULATOR_CACHE=str(tmp_path), **without)
    assert_one_line(result, 2, "needs a C++20 compiler")


def test_an_unusable_cache_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    result = emulate("true", TRIMTAB_EMULATOR_CACHE=str(tmp_path / "file"))
    assert_one_line(result, 2, "set TRIMTAB_EMULATOR_CACHE")


def test_a_failed_build_is_shown_and_not_kept(tmp_path):
    compiler = fake_compiler(tmp_path, "echo too old >&2; exit 1")
    result = emulate("true", CXX=compiler, TRIMTAB_EMULATOR_CACHE=str(tmp_path / "cache"))
    assert result.returncode == 2
    assert "too old" in result.stderr
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_concurrent_first_uses_build_once(tmp_path):
    # To save the time of a real build, this compiler slowly copies the libraries in use.
    body = """
        while [ "$1" != -o ]; do shift; done
        sleep 0.3
        cp "$TRIMTAB_EMULATOR_LIBRARIES/${2##*/}" "$2"
        echo "${2##*/}" >> "$0.log"
    """
    settings = {
        "CXX": fake_compiler(tmp_path, body),
        "TRIMTAB_EMULATOR_CACHE": str(tmp_path / "é c"),
    }
    command = [*LAUNCHER, *script("import pynvml; pynvml.nvmlInit()")]
    launchers = [subprocess.Popen(command, env=os.environ | settings) for _ in range(4)]
    assert [launcher.wait() for launcher in launchers] == [0, 0, 0, 0]
    built = (tmp_path / "compiler.log").read_text().split()
    assert built == ["libtrimtab_driver.so", "libcuda.so.1", "libtrimtab_backend.so"]
