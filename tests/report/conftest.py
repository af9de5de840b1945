"""Traces to draw: made by hand, simulated, and recorded."""

import sys

import graphs
import pytest
from launch import output
from support import run, script

from trimtab.simulator import recording
from trimtab.simulator.driver import Simulation
from trimtab.trace.recorder import Recorder
from trimtab.trace.schema import UNKNOWN, Header

SHORT_OF_MEMORY = """
import threading, time, torch, trimtab as tt, trimtab_emulator as emulator

@tt.task(on="gpu", split="x")
def hungry(x):
    torch.empty(len(x) * 100_000, dtype=torch.uint8, device=tt.device())
    return x * 2

@tt.task(on="gpu", wait=60)
def patient(x):
    return x.sum()

hungry(torch.arange(2000.0))
torch.cuda.empty_cache()
emulator.occupy(0, 50 << 20)
threading.Timer(1.5, emulator.occupy, (0, 0)).start()
patient(torch.ones(6 << 20))
"""


class Made(Recorder):
    """A trace whose times are given, in seconds."""

    def __init__(self, path, program=""):
        super().__init__(path, Header(source="simulation", cores=2, program=program))
        self.count = 0

    def task(
        self, name, start, end, *, worker=0, device=0, why="only", nbytes=0, after=(), submitted=0
    ):
        self.count += 1
        self.add("tasks", self.count, self.text(name), round(submitted * 1e9), 0)
        for producer in after:
            self.add("inputs", self.count, producer)
        span, texts = (round(start * 1e9), round(end * 1e9)), (self.text("ok"), self.text(why))
        rest = (0, 1, UNKNOWN, self.text(f"{nbytes} bytes"), 0, nbytes, 0, 0, 0)
        self.add("runs", self.count, worker, *span, device, *texts, *rest)
        if self.count % 10_000 == 0:
            self.flush()
        return self.count

    def done(self):
        self.close(0)
        return self.path


@pytest.fixture
def made(tmp_path):
    return lambda name="made.trace", **more: Made(tmp_path / name, **more)


@pytest.fixture
def sampled(tmp_path):
    """A job of 10 s that has a quarter of a core, and waits for half of one."""

    def write(setup, name="sampled.trace", *, card_from=0, percent=0, outside=0, paged=0, ends=()):
        trace = Recorder(tmp_path / name, Header(source="job", cores=8, setup=setup), 1)
        trace.add_gpu(1, "card", 64 << 20)
        for second in range(11):
            now, resident = second * 10**9, UNKNOWN if second in (4, 5) else 5 << 20
            trace.add("cpu_samples", now + 1, now // 4, UNKNOWN, now // 2, now, 0, 1, resident)
            if second >= card_from:
                sizes = UNKNOWN, UNKNOWN, 2 << 20, outside
                trace.add("gpu_samples", 1, now + 1, percent, *sizes, UNKNOWN)
        if paged:
            trace.add("paging", 0, 0, 1, now, paged, paged, 0, paged, 72 << 20, 0)
        for kind in ends:
            trace.event(kind, now, now)
        trace.close(now)
        return trace.path

    return write


@pytest.fixture
def simulated(tmp_path):
    def simulate(name="simulated.trace", size=8, slowness=1, tiles=6):
        workload = graphs.slowed(graphs.cholesky(size), {"cuda:0": slowness})
        simulation = Simulation(workload, graphs.mirage(3, 2, tiles))
        simulation.run()
        recording.write(tmp_path / name, simulation)
        return tmp_path / name, simulation

    return simulate


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.trace"
    sleep = [sys.executable, "-c", "import time; time.sleep(0.5)"]
    output("run", "--gpus", "0", "--trace", path, "--", *sleep)
    return path


@pytest.fixture(scope="session")
def short_of_memory(tmp_path_factory):
    """On an emulated card, one task runs out of memory, and another waits for it."""
    folder = tmp_path_factory.mktemp("short")
    places = {f"TRIMTAB_{name.upper()}": str(folder / name) for name in ("home", "ledger", "trace")}
    run(script(folder, SHORT_OF_MEMORY, card="64MiB"), **places)
    return folder / "trace"
