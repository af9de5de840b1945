"""Ways to cut a loop off, for the tests of `tt.resumable`."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress

import trimtab as tt


def run_until(stop, folder, state=None, body=lambda item: None, items=range(10)):
    """Save every iteration, and leave after `stop` of them. Returns the items that ran."""
    seen = []
    for item in tt.resumable(items, folder, every=0, state=state):
        if len(seen) == stop:
            break
        body(item)
        seen.append(item)
    return seen


def round_trip(folder, saved, fresh):
    """Save the state `saved`, and restore it into `fresh`."""
    run_until(1, folder, saved)
    run_until(0, folder, fresh)
    return fresh


def checkpoints(folder):
    return sorted(folder.glob("*.trimtab"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


PREAMBLE = """\
import os, signal, sys, threading, time
import numpy as np
import trimtab as tt
folder = sys.argv[1]
"""


@contextmanager
def program(folder, source, *arguments):
    """A running program, in a process group of its own that does not outlive the test."""
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", PREAMBLE + textwrap.dedent(source), folder, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=None if sys.platform == "win32" else _default_signals,
    )
    with child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)


def finish(folder, source, *arguments):
    with program(folder, source, *arguments) as child:
        out, errors = child.communicate(timeout=60)
    return subprocess.CompletedProcess(arguments, child.returncode, out, errors)


def _default_signals():
    """The tests may have been started with some ignored, as a shell's background jobs are."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
