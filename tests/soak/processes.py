"""Runs jobs and library calls on emulated cards while things go wrong. See docs/testing.md."""

import argparse
import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path.append(str(TESTS))

import launch  # noqa: E402
import psutil  # noqa: E402
import sweeper  # noqa: E402
import trimtab_emulator as emulator  # noqa: E402
import troubles  # noqa: E402
import users  # noqa: E402
from stage import Stage, below, is_alive, send  # noqa: E402

_PR_SET_CHILD_SUBREAPER = 36
#: How each kind of job computes, and the flags that it may be given.
_JOBS = {
    "numpy": ["", "--cpus 1", "--gpus 0 --memory 64MiB"],
    "torch": ["", "--cpus 1", "--gpu-memory 24MiB", "--gpu-memory 48MiB --retries 1"],
    "paged": ["--page", "--page --cpus 1", "--page --gpu-memory 48MiB"],
    "tasks": ["", "--cpus 1", "--gpus 2 --gpu-memory 16MiB", "--gpus 0"],
}


def soak(folder, seconds, seed):
    """Returns what has gone wrong."""
    stage = Stage(folder, seconds)
    stage.disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", stage.disk], check=True)
    os.environ.update(
        TRIMTAB_HOME=str(stage.disk / "home"),
        TRIMTAB_LEDGER=str(folder / "ledger"),
        SOAK_DISK=str(stage.disk),
        PYTHONPATH=os.pathsep.join([os.environ["PYTHONPATH"], str(TESTS)]),
        OMP_NUM_THREADS="1",
    )
    # Detached jobs and orphans then remain its descendants, so that none goes unseen.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it.
    problems = []

    def play(name, part, *args):
        try:
            if said := part(stage, random.Random(f"{seed} {name}"), *args):
                print(said)
        except Exception:
            problems.append(f"{name}: {traceback.format_exc()}")
            stage.has_failed = True
            stage.over.set()

    parts = (users.reside, users.visit, users.watch, sweeper.sweep)
    parts += (troubles.fill_disk, troubles.damage_history)
    try:
        with ThreadPoolExecutor(len(parts) + len(_JOBS)) as pool:
            for part in parts:
                pool.submit(play, part.__name__, part)
            for way, flags in _JOBS.items():
                pool.submit(play, way, users.own_jobs, way, flags)
            try:
                pool.shutdown()
            except KeyboardInterrupt:
                stage.has_failed = True
                stage.over.set()
                raise
        if not problems:
            play("the end", _check_nothing_is_left)
    finally:
        _clear_up(stage)
    for name, count in sorted(stage.counts.items()):
        print(f"{count:>6,} {name}")
    return problems


def _check_nothing_is_left(stage, rng):
    me = psutil.Process()
    stage.wait_for(lambda: not any(map(is_alive, below(me))), "the last processes to end")
    assert not launch.entries(), f"still reserved: {launch.entries()}"
    status = launch.status()
    assert not (status["jobs"] or status["leases"] or status["cores"]["reserved"]), status
    assert not any(card["reserved_bytes"] or card["used_bytes"] for card in status["cards"]), status
    assert launch.output("resume") == "nothing to resume"
    assert not emulator.violations(), emulator.violations()


def _clear_up(stage):
    """After a failure, what still runs writes its stacks to its log, and the disk is kept."""
    me = psutil.Process()
    if stage.has_failed:
        (stage.folder / "ledger.txt").write_text("\n".join(map(repr, launch.entries())))
        send(users.named(below(me), "python"), signal.SIGXCPU)
        time.sleep(1)
    while left := list(filter(is_alive, below(me))):
        send(left, signal.SIGKILL)
    psutil.wait_procs(me.children())  # So that their CPU time counts.
    if stage.has_failed:
        shutil.copytree(stage.disk, stage.folder / "disk at the end")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="it fixes the choices, not the timing")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder is not None:
        problems = soak(options.folder, options.seconds, options.seed)
        print(*problems, sep="\n")
        return 1 if problems else 0
    # In namespaces of its own it can mount a small disk without root, and leave no mount behind.
    folder = tempfile.mkdtemp(prefix="soak-")
    emulate = Path(sys.executable).with_name("trimtab-emulate")
    command = ["unshare", "--map-root-user", "--mount", emulate, "--gpus", "2", "--memory", "64MiB"]
    command += ["--", sys.executable, __file__, *sys.argv[1:], "--folder", folder]
    if subprocess.run(command).returncode:
        return f"The soak failed with --seed {options.seed}. Its logs are in {folder}."
    shutil.rmtree(folder)
    cpu = os.times().children_user + os.times().children_system
    print(f"The soak passed: {options.seconds:g} s with --seed {options.seed}, {cpu:.0f} s of CPU")
    return 0


if __name__ == "__main__":
    sys.exit(main())
