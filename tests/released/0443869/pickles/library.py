"""The tasks in this folder's pickles. `python library.py` wrote them, with the release's source.

tasks.pickle names this module's functions. tasks-3.11.cloudpickle holds their bytecode instead,
and has `trimtab-0.1.0` in place of the folder that the source was in.
"""

import trimtab as tt

OFFSET = 1


@tt.task(updates="a", cpus=1)
def bump(a):
    a += OFFSET
    return "plain"


@bump.variant("cuda")
def bump_on_a_card(a):
    a += OFFSET
    return "variant"


def total(x):
    return x.sum()


@tt.task
def factorial(n):
    return n * factorial(n - 1) if n else 1


class Scale:
    def __init__(self, by):
        self.by = by

    @tt.task
    def apply(self, x):
        return self.by * x


TASKS = {
    "bump": bump,
    "bump on the CPU": bump.options(on="cpu"),
    "total": tt.task(total, split="x", combine="sum", on="gpu"),
    "factorial": factorial,
    "triple": Scale(3).apply,
}

if __name__ == "__main__":
    import pickle
    import sys
    from pathlib import Path

    import cloudpickle
    import library
    import numpy as np

    Path("tasks.pickle").write_bytes(pickle.dumps(library.TASKS))
    Path("tasks-{}.{}.cloudpickle".format(*sys.version_info)).write_bytes(cloudpickle.dumps(TASKS))
    with tt.Runtime(gpus=0):
        estimate = tt.task(total, gpu_memory="1MiB").estimate(np.ones(4))
    Path("estimate.pickle").write_bytes(pickle.dumps(estimate))
    print(estimate)
