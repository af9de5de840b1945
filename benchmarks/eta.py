"""How far the ETA of `trimtab status` is from the truth, on live jobs with no history."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from harness import TRIMTAB, Result, card_label

from trimtab.jobs.overview import overview

STEPS = 400
#: Each step is real work of varying length. In the alternating job, ten steps on the CPU are
#: followed by ten that are three times as long on the GPU.
JOB = f"""
import random, sys, time, trimtab as tt

alternates = sys.argv[2] == "alternating"
if alternates:
    import torch
    torch.cuda.init()
for step in tt.resumable(range({STEPS}), sys.argv[1], every="1s"):
    seconds = 0.1 * random.lognormvariate(0, 0.2)
    if alternates and step // 10 % 2:
        torch.cuda._sleep(int(1.5 * seconds * 1e9))
        tt.synchronize()
    else:
        end = time.thread_time() + (seconds / 2 if alternates else seconds)
        while time.thread_time() < end:
            pass
"""

Event = Callable[[subprocess.Popen[bytes], dict], None]


def follow(kind: str, at: float = 2, event: Event | None = None) -> list[Result]:
    """Run a job and poll it. `event` happens once its progress reaches `at`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [TRIMTAB, "run", "--cpus=1", sys.executable, "-c", JOB, folder, kind]
        launcher = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        began, polls = time.monotonic(), []
        while (jobs := overview()["jobs"]) or launcher.poll() is None:
            polls += [(time.monotonic(), job) for job in jobs]
            if event and jobs and (jobs[0]["progress"] or 0) >= at:
                event(launcher, jobs[0])
                event = None
                if launcher.poll() is not None:
                    began, polls = time.monotonic(), []  # The resumed run is the one to judge.
            time.sleep(0.1)
        ended = time.monotonic()
        if overview()["ended"][0]["state"] != "finished":
            raise SystemExit(f"the {kind} job failed")
    errors, held = [], []
    for when, job in polls:
        if when > began + (ended - began) / 10:
            # An unknown counts as wholly wrong.
            truth, (least, most) = ended - when, job["eta_range_s"] or (0, 0)
            errors.append(abs((job["eta_s"] or 0) - truth) / truth)
            held.append(least <= truth <= most)
    label = card_label() if kind == "alternating" else "real"
    name, run = f"ETA, {kind} ({label})", f"{ended - began:.0f} s, {len(held)} polls"
    return [
        Result(name, run, "median error", statistics.median(errors), at_most=0.1),
        Result(name, run, "truth within the range", statistics.mean(held), at_least=0.8),
    ]


def slowed() -> list[Result]:
    """From a quarter of the way on, a program outside trimtab takes half of the job's core."""
    neighbours = []

    def arrive(launcher: subprocess.Popen[bytes], job: dict) -> None:
        neighbours.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        os.sched_setaffinity(neighbours[0].pid, job["cores"])

    try:
        return follow("slowed by a neighbour", 0.25, arrive)
    finally:
        for neighbour in neighbours:
            neighbour.kill()


def cut_off(launcher: subprocess.Popen[bytes], job: dict) -> None:
    launcher.kill()
    launcher.wait()
    while overview()["jobs"]:
        time.sleep(0.05)
    subprocess.run([TRIMTAB, "resume"], check=True, capture_output=True)


if __name__ == "__main__":
    print(*follow("steady"), sep="\n")
    print(*follow("alternating"), sep="\n")
    print(*slowed(), sep="\n")
    print(*follow("resumed", 0.4, cut_off), sep="\n")
