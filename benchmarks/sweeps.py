"""What sweeps and long queues cost, beside task-spooler and GNU parallel if they are installed."""

import compileall
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from harness import TRIMTAB, WORKERS, Result, alternate

import trimtab
from trimtab.ledger import files

JOBS, JOB_S = 50, 0.2
SWEPT, SEPARATE = 10_000, 100
IDLE_S = 20


def timed(*commands: list[str]) -> float:
    began = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    return time.perf_counter() - began


def short_jobs() -> list[Result]:
    job, numbers = ["sleep", str(JOB_S)], [str(n) for n in range(JOBS)]
    os.environ["TS_SOCKET"] = os.path.join(os.environ["TRIMTAB_HOME"], "spooler")

    def spooled() -> float:
        waits = (["tsp", "-w", number] for number in numbers[-WORKERS:])
        seconds = timed(["tsp", "-S", str(WORKERS)], *[["tsp", "-n", *job]] * JOBS, *waits)
        timed(["tsp", "-K"])
        return seconds

    peers: dict[str, Callable[[], float]] = {
        "tsp": spooled,
        "parallel": lambda: timed(["parallel", f"-j{WORKERS}", "-N0", *job, ":::", *numbers]),
    }
    peers = {name: timer for name, timer in peers.items() if shutil.which(name)}
    ours, *theirs = alternate(
        lambda: timed([TRIMTAB, "run", f"--each=1-{JOBS}", "--", *job]), *peers.values(), rounds=3
    )
    beside = ", ".join(f"{name}: {s:.2f} s" for name, s in zip(peers, theirs, strict=True))
    ideal = JOBS * JOB_S / WORKERS
    return [Result("fifty short jobs, over the ideal", f"{ours:.2f} s", beside, ours / ideal, 1.15)]


def idle_cores(processes: Iterable[psutil.Process]) -> float:
    def used() -> int:
        return sum(int(Path(f"/proc/{p.pid}/schedstat").read_text().split()[0]) for p in watched)

    watched = list(processes)
    before, began = used(), time.monotonic_ns()
    time.sleep(IDLE_S)
    return (used() - before) / (time.monotonic_ns() - began)


def long_sweep() -> list[Result]:
    """Its jobs wait behind one that has all the cores."""
    hold = [TRIMTAB, "run", "--detach", "--name=long", f"--cpus={WORKERS}", "sleep", "1000"]
    timed(hold)
    submit = timed([TRIMTAB, "run", "--detach", "--name=long", f"--each=1-{SWEPT}", "echo", "{}"])
    try:
        time.sleep(5)
        status = timed([TRIMTAB, "status"])
        waiting = (e for e in files.read_all(files.location()) if e.grant.is_empty)
        own = [psutil.Process(entry.pid) for entry in waiting]
        own = list({*own, *(child for p in own for child in p.children(recursive=True))})
        cores, mebibytes = idle_cores(own), sum(p.memory_info().rss for p in own) / 2**20
    finally:
        timed([TRIMTAB, "cancel", "long"])
    return [
        Result("10,000 jobs: seconds to submit", "", "", submit, 5),
        Result("10,000 jobs: seconds for status", "", "", status, 1),
        Result("10,000 jobs: % of a core, waiting", f"{len(own)} processes", "", 100 * cores, 1),
        Result("10,000 jobs: MiB, waiting", "", "", mebibytes, 100),
    ]


def long_queue() -> list[Result]:
    command = [TRIMTAB, "run", "--name=one", "--max-concurrent=1", "sleep", "1000"]
    jobs: list[psutil.Popen] = []
    try:
        while len(jobs) <= SEPARATE:
            jobs.append(psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            while len(os.listdir(files.location())) < len(jobs):
                time.sleep(0.02)
        time.sleep(10)
        cores = idle_cores(jobs[1:])
    finally:
        for job in reversed(jobs):
            with suppress(psutil.NoSuchProcess):
                job.kill()
            job.wait()
    return [Result("100 separate jobs: cores, waiting", "", "", cores, 0.05)]


if __name__ == "__main__":
    compileall.compile_dir(Path(trimtab.__file__).parent, quiet=1)  # As an installed wheel is.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    for benchmark in (short_jobs, long_sweep, long_queue):
        print(*benchmark(), sep="\n")
