"""Programs for the jobs of tests/windows, which talk through files in the current folder."""

import os
import textwrap
import time
from pathlib import Path

import psutil
from launch import entries

_PRELUDE = """
import os, pathlib, signal, subprocess, sys, time

def tell(name, text=None):
    pathlib.Path(name + ".new").write_text(str(os.getpid() if text is None else text))
    os.replace(name + ".new", name)

def hold(name="go"):
    while not os.path.exists(name):
        time.sleep(0.02)
"""

#: It saves only when it is told to stop. `seen` gets each item as its iteration begins.
LOOP = """
import trimtab as tt
state = {"total": 0}
for i in tt.resumable(range(10**6), "saved", every=3600, state=state):
    with open("seen", "a") as file:
        print(i, file=file)
    state["total"] += i
    if i == 3:
        tell("looping")
    if os.path.exists("go"):
        assert state["total"] == i * (i + 1) // 2
        break
    time.sleep(0.02)
"""

#: A process in between starts the last one and leaves, so that nothing leads back to the job.
FAMILY = """
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "between"])
    hold("orphan")
    tell("command")
    hold()
elif sys.argv[1] == "between":
    subprocess.Popen([sys.executable, "-I", __file__, "orphan"], creationflags=0x208)
else:
    tell("orphan")
    while True:
        pathlib.Path("beat").write_text(str(time.time()))
        time.sleep(0.02)
"""


def program(source, name="program.py"):
    Path(name).write_text(_PRELUDE + textwrap.dedent(source))
    return ["python", name]


def until(condition):
    deadline = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


def told(name):
    """What a program has given to `tell`."""
    until(lambda: os.path.exists(name))
    return Path(name).read_text()


def process(name):
    return psutil.Process(int(told(name)))


def launcher(job):
    return psutil.Process(next(e.pid for e in entries() if job in (e.job, e.name)))


def seen():
    return [int(line) for line in Path("seen").read_text().split()]
