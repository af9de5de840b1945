"""A job of the soak: a resumable loop whose result depends on every step, in order.

Its arguments are how it computes, its checkpoints' folder, its journal, and its first number.
"""

import faulthandler
import fcntl
import os
import signal
import sys
import time

import numpy as np

import trimtab as tt

STEPS, PRIME = 40, 1_000_003


def step(x, number):
    x *= 31
    x += number + x.sum() % 7  # Allocates, after a write that must not happen twice.
    x %= PRIME


def initial(first):
    return np.arange(first, first + 8192)


def expected(first):
    x = initial(first)
    for number in range(STEPS):
        step(x, number)
    return int(x.sum())


def main(way, folder, journal, first):
    def note(text):
        with open(journal, "a") as file:
            print(os.path.basename(os.environ["TRIMTAB_JOB"]), text, file=file)

    note("started")
    # These jobs have --max-concurrent 1, which must hold until the last process has gone.
    lock = os.open(os.path.dirname(journal), os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    x, advance = initial(int(first)), step
    if way != "numpy":
        import torch

        x = torch.from_numpy(x).to("cpu" if way == "tasks" else "cuda")
    # Most of a card, which it must give back to others and find unchanged.
    ballast = (
        [torch.full((1 << 18,), n, device="cuda") for n in range(20)] if way == "paged" else []
    )
    if way == "tasks":
        x, advance = tt.data(x), tt.task(step, updates="x").submit
    for number in tt.resumable(range(STEPS), folder, every=0.1, state={"x": x}):
        advance(x, number)
        if ballast:
            assert ballast[number % 20].sum() == number % 20 << 18
        time.sleep(0.05)
    note(f"gave {int((x.get() if way == 'tasks' else x).sum())}")


if __name__ == "__main__":
    faulthandler.register(signal.SIGXCPU)  # The soak asks for stacks with it.
    main(*sys.argv[1:])
