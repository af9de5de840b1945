"""Helpers for tests of the `trimtab` command, which all use real processes."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import psutil

from trimtab.ledger import files

TRIMTAB = str(Path(sys.executable).with_name("trimtab"))
if sys.platform == "win32":
    TRIMTAB = os.path.join(sysconfig.get_path("scripts"), "trimtab.exe")
#: Says that it has started, and runs until its input is closed.
HOLD = ["sh", "-c", "echo started; cat"]


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def trimtab(*arguments, env=None, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    return subprocess.run(
        [TRIMTAB, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=100,
        env={**os.environ, **(env or {})},
        **options,
    )


def output(*arguments, **options):
    done = trimtab(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def refusal(*arguments, status=2, **options):
    done = trimtab(*arguments, **options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    return done.stderr


def status():
    return json.loads(output("status", "--json"))


def job_named(name, among="jobs"):
    return next((job for job in status()[among] if job["name"] == name), None)


def entries():
    return files.read_all(files.location())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Started:
    """Processes in the background. Those that are left are killed after the test."""

    def __init__(self):
        self.processes = []

    def __call__(self, command, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        environment = {**os.environ, **(env or {})}
        self.processes.append(subprocess.Popen(command, text=True, env=environment, **pipes))
        return self.processes[-1]

    def job(self, flags, command=HOLD, **options):
        return self([TRIMTAB, "run", *flags.split(), "--", *command], **options)

    def running(self, flags, command=HOLD, **options):
        process = self.job(flags, command, **options)
        process.first_line = process.stdout.readline().strip()
        assert process.first_line, process.stderr.read()
        return process

    def queued(self, flags, command=HOLD, **options):
        process = self.job(flags, command, **options)
        process.reason = process.stderr.readline()
        assert "waiting for" in process.reason
        return process

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout, process.stderr):
                if pipe is not None:
                    pipe.close()
        # Jobs without a terminal are cancelled as a user would.
        for entry in entries():
            if entry.job:
                trimtab("cancel", entry.job)


def finish(process):
    out, err = process.communicate(timeout=60)
    assert process.returncode == 0, out + err
    return err
