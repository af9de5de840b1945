"""Jobs that race for two emulated cards, and processes that take turns at one."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trimtab_emulator as emulator
from harness import TRIMTAB, Result

from trimtab.devices import nvml
from trimtab.ledger import files

JOBS, KILLED = 50, 12
#: It notes its card and its start, allocates all that it reserved only later, and notes its end.
RACER = """
import os, random, sys, time
log = open(sys.argv[2], "a", buffering=1)
print(os.environ["CUDA_VISIBLE_DEVICES"], time.monotonic(), file=log)
import torch
held = torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda")
for _ in range(random.randint(1, 20)):
    time.sleep(0.02)
    print(time.monotonic(), file=log)
"""

PROCESSES, ROUNDS, PHASE_S = 4, 10, 0.25
ALTERNATOR = """
import sys, time, torch, trimtab as tt

way, nbytes, rounds, phase = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])

def on_gpu(x):
    held = torch.empty(nbytes, dtype=torch.uint8, device=x.device)
    torch.cuda._sleep(int(phase * 1e9))
    tt.synchronize()
    return x + 1

def reserved(x):
    with tt.reserve(gpu_memory=nbytes + 4096) as lease:
        return on_gpu(x.to(lease.device)).cpu()

step = reserved if way == "reserve" else tt.task(on_gpu, on="gpu")
x = step(torch.zeros(1))
print(flush=True)
sys.stdin.readline()
for _ in range(rounds):
    end = time.thread_time() + phase
    while time.thread_time() < end:
        pass
    x = step(x)
print(int(x), flush=True)
"""


def race(folder: Path) -> list[Result]:
    rng, total = random.Random(0), min(card.total for card in nvml.cards().values())
    sizes = [rng.randint(2, 14) * total // 16 for _ in range(JOBS)]
    logs = [folder / str(number) for number in range(JOBS)]
    jobs = [
        subprocess.Popen(
            [TRIMTAB, "run", f"--gpu-memory={size}", sys.executable, "-c", RACER, str(size), log],
            stderr=subprocess.DEVNULL,
        )
        for size, log in zip(sizes, logs, strict=True)
    ]
    killed: set[int] = set()
    while alive := [number for number, job in enumerate(jobs) if job.poll() is None]:
        time.sleep(rng.uniform(1, 5))
        if len(killed) < KILLED:
            running = [number for number in alive if logs[number].exists()]
            killed.add(victim := rng.choice(rng.choice([alive, running or alive])))
            jobs[victim].kill()
    time.sleep(1)

    spans = []
    for size, log in zip(sizes, logs, strict=True):
        if words := log.exists() and log.read_text().split():
            spans.append((words[0], float(words[1]), float(words[-1]), size))
    fullest = max(
        sum(size for other, began, ended, size in spans if other == card and began <= now <= ended)
        for card, now, _, _ in spans
    )
    failed = sum(job.returncode != 0 for number, job in enumerate(jobs) if number not in killed)
    ooms = sum(emulator.stats(card.index)["ooms"] for card in nvml.cards().values())
    stale = len(files.read_all(files.location())) + len(os.listdir(files.location()))
    name, what = f"{JOBS} racing jobs (emulated)", f"{len(killed)} killed"
    return [
        Result(name, what, "OOMs and failures", ooms + failed, at_most=0),
        Result(name, what, "fullest card", fullest / total, at_most=1),
        Result(name, what, "stale entries", stale, at_most=0),
    ]


def take_turns(way: str) -> Result:
    nbytes = next(iter(nvml.cards().values())).total * 5 // 8

    def seconds(count: int) -> float:
        command = [sys.executable, "-c", ALTERNATOR, way, *map(str, (nbytes, ROUNDS, PHASE_S))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}
        workers = [subprocess.Popen(command, env=environment, **pipes) for _ in range(count)]
        for worker in workers:
            worker.stdout.readline()
        start = time.perf_counter()
        for worker in workers:
            worker.stdin.close()
        if {int(worker.stdout.readline()) for worker in workers} != {ROUNDS + 1}:
            raise SystemExit("a process gave a wrong answer")
        elapsed = time.perf_counter() - start
        for worker in workers:
            worker.wait()
        return elapsed

    ours, in_turn = seconds(PROCESSES), PROCESSES * seconds(1)
    times = f"together: {ours:.1f} s", f"one at a time: {in_turn:.1f} s"
    name = f"{PROCESSES} alternating, by {way} (emulated)"
    return Result(name, *times, in_turn / ours, at_least=1.7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*race(Path(folder)), sep="\n")
    for way in ("task", "reserve"):
        print(take_turns(way))
