"""Graphs of timed kernels on emulated GPUs: beside the simulator, and with a poor GPU added."""

import gc
import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial

import graphs
import numpy as np
import torch
import trimtab_emulator as emulator
from harness import WORKERS, Result, alternate
from msgspec.structs import replace

import trimtab as tt
from trimtab.simulator.driver import Simulation
from trimtab.simulator.files import CPU, Machine, Route, Workload

#: Kernels take this many times their times on mirage, and data is this many times smaller on a bus
#: that is slower to match. So the two cores that drive the cards are not what is measured.
STRETCH, SHRINK = 5, 64
RATE = 6e9 / STRETCH / SHRINK


def scaled(workload: Workload) -> Workload:
    seconds = {
        k: {d: STRETCH * s for d, s in times.items()} for k, times in workload.seconds.items()
    }
    sizes = {name: max(1, size // SHRINK) for name, size in workload.data_bytes.items()}
    return replace(workload, seconds=seconds, data_bytes=sizes)


def task_for(workload: Workload, kind: str) -> object:
    """Tasks are told apart by their code, so each kind's is compiled with its name in it."""
    source = f"def body(updated, read):\n    wait({kind!r})"

    def wait(kind: str) -> None:
        seconds = workload.time(kind, tt.device())
        time.sleep(seconds) if tt.device() == CPU else torch.cuda._sleep(int(seconds * 1e9))

    exec(source, names := {"wait": wait})
    task = tt.task(names["body"], updates="updated", cpus=1)
    task.variant("cuda")(names["body"])
    return task


def live(workload: Workload, rates: Sequence[float], *, warm: bool) -> float:
    for gpu, rate in enumerate(rates):
        emulator.set_bandwidth(gpu, rate)
    tasks = {kind: task_for(workload, kind) for kind in workload.seconds}
    with tempfile.TemporaryDirectory() as os.environ["TRIMTAB_HOME"]:
        for _ in range(1 + warm):
            with tt.Runtime(cpus=WORKERS, gpus=len(rates)):
                sizes = workload.data_bytes.items()
                data = {name: tt.data(np.zeros(size, np.uint8)) for name, size in sizes}
                gc.collect()  # With torch loaded, a full collection takes a tenth of a second.
                start = time.perf_counter()
                futures = [
                    tasks[step.kind].submit(
                        [data[name] for name in step.updates], [data[name] for name in step.reads]
                    )
                    for step in workload.tasks
                ]
                for future in futures:
                    future.result()
                seconds = time.perf_counter() - start
    return seconds


def simulated(workload: Workload, gpus: int) -> float:
    names = [f"cuda:{index}" for index in range(gpus)]
    routes = [Route(*ends, RATE) for name in names for ends in ((CPU, name), (name, CPU))]
    machine = Machine(WORKERS, dict.fromkeys(names, 64 << 20), {}, routes)
    return Simulation(workload, machine).run().makespan


if __name__ == "__main__":
    workloads = {
        "Cholesky": scaled(graphs.cholesky(12)),
        "LU": scaled(graphs.lu(9)),
        "stencil": scaled(graphs.stencil(5, 16)),
    }
    for name, workload in workloads.items():
        [real] = alternate(partial(live, workload, [RATE] * 2, warm=True), rounds=3)
        predicted = simulated(workload, 2)
        times = f"live: {real:.2f} s", f"simulated: {predicted:.2f} s"
        print(Result(f"{name}, error of the simulator", *times, abs(predicted / real - 1), 0.1))
    workload = workloads["Cholesky"]
    alone = live(workload, [RATE], warm=False)
    poor = {
        "5 times slower": (5, RATE),
        "20 times slower": (20, RATE),
        "on a link of 1/30": (1, RATE / 30),
    }
    for how, (factor, rate) in poor.items():
        beside = live(graphs.slowed(workload, {"cuda:1": factor}), [RATE, rate], warm=False)
        times = f"{beside:.2f} s", f"without: {alone:.2f} s"
        print(Result(f"a second GPU {how} (emulated)", *times, beside / alone, at_most=1.05))
