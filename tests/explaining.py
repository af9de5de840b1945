"""Helpers for the tests of traces."""

import contextlib
import hashlib
import sys
import time

import trimtab_emulator as emulator
from launch import trimtab
from support import busy

import trimtab as tt
from trimtab.diagnosis import report
from trimtab.simulator import recording
from trimtab.simulator.driver import Simulation

_BLOCK = bytes(1 << 18)
BURN = "import time\nwhile time.process_time() < 0.5: pass"


def explain(*paths):
    return report.explain(report.analyse_all([str(path) for path in paths]))


def codes(*paths):
    return [finding["code"] for finding in explain(*paths)["findings"]]


def ranked_first(code, *paths):
    explained = explain(*paths)
    assert [f["code"] for f in explained["findings"][:1]] == [code], report.in_words(explained)
    return explained["findings"][0]


def is_healthy(*paths):
    explained = explain(*paths)
    assert explained["findings"] == [], report.in_words(explained)
    return True


def simulated(path, workload, machine, **options):
    simulation = Simulation(workload, machine, **options)
    simulation.run()
    recording.write(path, simulation)
    return path


@contextlib.contextmanager
def bandwidth(rate):
    emulator.set_bandwidth(0, rate)
    try:
        yield
    finally:
        emulator.set_bandwidth(0, "12GB/s")


def job(path, command, *flags):
    done = trimtab("run", "--trace", path, *flags, "--", *command)
    assert done.returncode == 0, done.stderr


@tt.task(on="gpu")
def kernel(x, seconds):
    busy(seconds)


def unmodified(source):
    """An isolated Python goes without the launcher's help, as other languages do."""
    start = "import time, torch\nx = torch.zeros(1, device='cuda')\n"
    return [sys.executable, "-I", "-c", start + source]


def stencil(halo, seconds=0.0):
    @tt.task(on="gpu", split="u", updates="u", halo=halo)
    def relax(u):
        busy(seconds)
        u[halo:-halo] += u[: -2 * halo] / 100

    return relax


def compute(seconds, *ignored):
    """Use that much of a core, without the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha512(_BLOCK)


def interpret(seconds, *ignored):
    """Use that much of a core, with the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(2000))
