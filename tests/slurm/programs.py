"""Programs that the tests run, with Slurm and with only its variables."""

import time
from pathlib import Path

from launch import python
from support import run

#: It notes each iteration in FOLDER/steps, and in the third waits for FOLDER/go. Only a signal
#: makes it save before its end.
LOOP = """
import os, pathlib, signal, time
import trimtab as tt
from trimtab.checkpoints.signals import GUARD

own = os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ.get("SLURM_PROCID", "0")
folder = pathlib.Path(own)
folder.mkdir(exist_ok=True)
for step in tt.resumable(range(5), folder / "checkpoints", every="1h"):
    with open(folder / "steps", "a") as steps:
        steps.write(str(step))
    while step == 2 and not (folder / "go").exists():
        for number in list(GUARD.held):
            (folder / f"holds {signal.Signals(number).name}").touch()
        time.sleep(0.02)
"""

#: It says what a runtime and `reserve` give it.
LIBRARY = """
import json
import trimtab as tt
from trimtab.devices import system

def attempt(function):
    try:
        return function()
    except tt.TrimtabError as error:
        return str(error)

def reserved():
    with tt.reserve("1MiB") as lease:
        return lease.device

@tt.task(on="gpu")
def where():
    return tt.device()

print(json.dumps({
    "reserve": attempt(reserved),
    "task": attempt(where),
    "cpus": system.cpu_budget(),
    "memory": system.memory_limit(),
}))
"""


class Loop:
    """One copy of `LOOP`, in the current folder: a rank's, or that of a task of an array."""

    def __init__(self, number=0):
        self.folder = Path(str(number))

    @property
    def steps(self):
        path = self.folder / "steps"
        return path.read_text() if path.exists() else ""

    def await_waiting(self):
        until(lambda: self.steps == "012")

    def await_holding(self, name):
        until((self.folder / f"holds {name}").exists)

    def go_on(self):
        (self.folder / "go").touch()

    def finish_here(self):
        """Its steps, after a run to the end outside Slurm. One that was not saved comes twice."""
        self.go_on()
        run(python(LOOP), SLURM_PROCID=self.folder.name)
        return self.steps


def until(condition, seconds=90):
    """It asks seldom, since asking may take a process."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
