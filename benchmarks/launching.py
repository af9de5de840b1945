"""What importing and `trimtab run` cost, and what `--cpus` gains two PyTorch jobs on two cores."""

import compileall
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from harness import TRIMTAB, WORKERS, Result, alternate

import trimtab

SUPERVISED_S = 20
#: Thread pools that spin against each other can take many minutes, so jobs are ended after this.
LONGEST_S = 45
TRAINING = """
import torch
layers = (torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
model, x = torch.nn.Sequential(*layers), torch.randn(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(1500):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


def together(*commands: list[str], may_be_ended: bool = False) -> float:
    start = time.perf_counter()
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    timers = [threading.Timer(LONGEST_S, process.kill) for process in processes]
    for timer in timers:
        timer.start()
    for process, timer in zip(processes, timers, strict=True):
        status = process.wait()
        timer.cancel()
        if status and not (may_be_ended and time.perf_counter() - start >= LONGEST_S):
            raise SystemExit(f"{process.args} failed")
    return time.perf_counter() - start


def importing() -> Result:
    """The import is lazy, so the first decorator's time, which includes it, is shown beside it."""

    def after_numpy(statements: str) -> float:
        source = f"import numpy, time; t = time.perf_counter(); {statements}"
        timed = f"{source}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", timed])) * 1e3

    bare, first_task = alternate(
        lambda: after_numpy("import trimtab"),
        lambda: after_numpy("import trimtab; trimtab.task(abs)"),
        rounds=11,
    )
    times = f"{bare:.1f} ms", f"with a task: {first_task:.0f} ms"
    return Result("import trimtab, ms beyond NumPy", *times, bare, at_most=50)


def launch() -> Result:
    ours, bare = alternate(
        lambda: together([TRIMTAB, "run", "--", "true"]),
        lambda: together([sys.executable, "-c", "pass"]),
        rounds=21,
    )
    times = f"{ours * 1e3:.0f} ms", f"python -c pass: {bare * 1e3:.0f} ms"
    return Result("trimtab run -- true, seconds more", *times, ours - bare, at_most=0.2)


def supervising() -> Result:
    """The launcher's and its keeper's CPU, over a job of three processes that reports progress."""
    script = 'for i in $(seq 999); do echo $i 999 > "$TRIMTAB_PROGRESS"; sleep 0.1; done | cat'
    launcher = psutil.Popen(
        [TRIMTAB, "run", "--cpus=1", "sh", "-c", script], stderr=subprocess.PIPE
    )
    time.sleep(2)
    own = [launcher, *launcher.children()]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in own)

    before = cpu_seconds()
    time.sleep(SUPERVISED_S)
    used = cpu_seconds() - before
    launcher.terminate()
    launcher.communicate()
    ours, peer = f"{used * 1e3:.0f} ms of CPU", f"in {SUPERVISED_S} s"
    return Result("supervising, % of a core", ours, peer, 100 * used / SUPERVISED_S, at_most=1)


def pair() -> Result:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    plain = [sys.executable, "-c", TRAINING]
    capped = [TRIMTAB, "run", "--cpus=1", "--gpus=0", "--", *plain]
    ours, alone = alternate(
        lambda: together(capped, capped),
        lambda: together(plain, plain, may_be_ended=True),
        rounds=3,
    )
    times = (
        f"--cpus 1: {ours:.1f} s",
        f"left alone: {alone:.1f} s" + " or more" * (alone >= LONGEST_S),
    )
    return Result("two PyTorch jobs, times as fast (real)", *times, alone / ours, at_least=2)


if __name__ == "__main__":
    compileall.compile_dir(Path(trimtab.__file__).parent, quiet=1)  # As an installed wheel is.
    for benchmark in (importing, launch, supervising, pair):
        print(benchmark())
