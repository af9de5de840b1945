"""A program of the soak that uses the library, and checks every result.

It does one round of work for each seed on its input, and answers with a line of JSON. With the
argument "resident", it goes on after Ctrl-C, as a notebook does.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile

import loop
import psutil
import test_random_programs as programs
import torch

import trimtab as tt

_M_MMAP_THRESHOLD = -3


def random_program(rng):
    programs.check(rng.randrange(1, 1000), ["any", "any", "cpu", "gpu", "cuda:0", "cuda:1"])


def runtime_that_runs_out(rng):
    with tt.Runtime(gpu_memory=rng.choice(["300KiB", "600KiB"])):
        programs.check(rng.randrange(1, 1000), ["any"])


def traced_runtime(rng):
    with scratch_folder() as folder:
        try:
            runtime = tt.Runtime(trace=f"{folder}/run.trace")
        except tt.TrimtabError as refusal:
            assert "No space left" in str(refusal), refusal
            return
        with runtime:
            programs.check(rng.randrange(1, 1000), ["any", "gpu"])


@tt.task(split="x")
def widen(x, table):
    return (x[:, None] * table).sum(1)


def call_in_pieces(rng):
    x, table = torch.arange(rng.randrange(500, 3000)), torch.arange(4096)
    assert torch.equal(widen(x, table), x * table.sum())


@tt.task
def halve_and_add(x):
    if len(x) <= 16:
        return x.sum()
    return sum(half.result() for half in [halve_and_add.submit(part) for part in x.chunk(2)])


def nested_tasks(rng):
    x = torch.arange(rng.randrange(20, 64))
    assert halve_and_add.options(on="cpu")(x) == x.sum()


@tt.task
def double(x):
    if x[0] % 5 == 0:
        raise LookupError
    return 2 * x


def failures_and_cancellations(rng):
    futures = [double.submit(torch.full((1000,), number)) for number in range(12)]
    for number, future in enumerate(futures):
        rng.choice(futures).cancel()
        if future.cancelled():
            continue
        if number % 5:
            assert (future.result() == 2 * number).all()
        else:
            assert type(future.exception()) is LookupError


def reserved_block(rng):
    with tt.reserve(gpu_memory="8MiB", wait=rng.choice([0, 2]), fallback="cpu") as lease:
        assert torch.ones(1 << 20, device=lease.device).sum().item() == 1 << 20


def resumable_loop(rng):
    """It is left once, and must then go on from its last save."""
    first, step = rng.randrange(1000), tt.task(loop.step, updates="x")
    with scratch_folder() as folder:
        for last in (rng.randrange(loop.STEPS), None):
            x = tt.data(torch.from_numpy(loop.initial(first)))
            for number in tt.resumable(range(loop.STEPS), folder, every=0.02, state={"x": x}):
                step.submit(x, number)
                if number == last:
                    break
        assert x.get().sum() == loop.expected(first)


@contextlib.contextmanager
def scratch_folder():
    folder = tempfile.mkdtemp(dir=os.environ["SOAK_DISK"])
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


WORK = [
    random_program,
    runtime_that_runs_out,
    traced_runtime,
    call_in_pieces,
    nested_tasks,
    failures_and_cancellations,
    reserved_block,
    resumable_loop,
]


def main(is_resident):
    is_working, me = False, psutil.Process()

    def interrupt(*_):
        nonlocal is_working
        if is_working:
            is_working = False
            raise KeyboardInterrupt

    if is_resident:
        signal.signal(signal.SIGINT, interrupt)
        # The first memory trace loads it, in any round, which would look like a leak of 70 MiB.
        importlib.import_module("torch._dynamo")
    # An emulated card's memory is the host's. Left to raise this threshold, glibc would keep tens
    # of MiB of it for each thread after it is freed, and the resident set would not show use.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    gc.freeze()  # So that counting the objects is quick.
    print("{}", flush=True)
    for line in sys.stdin:
        rng = random.Random(line)
        work, outcome = rng.choice(WORK), "right"
        print(f"round {line.strip()}: {work.__name__}", file=sys.stderr)
        try:
            is_working = True
            work(rng)
            is_working = False
        except KeyboardInterrupt:
            if not is_resident:
                raise
            outcome = "interrupted"
        except RuntimeError as error:
            # What Python makes of a Ctrl-C that lands just as a `threading.Condition` takes its
            # lock, or, before 3.12, as an import defines a class.
            is_pythons = "release un" in str(error) or "__set_name__" in str(error)
            if not (type(error.__context__) is KeyboardInterrupt and is_pythons):
                raise
            if not is_resident:
                raise KeyboardInterrupt from error
            outcome = "interrupted"
        gc.collect()
        levels = {
            "memory": me.memory_info().rss - sum(map(torch.cuda.memory_reserved, (0, 1))),
            "objects": len(gc.get_objects()),
            "threads": me.num_threads(),
            "descriptors": me.num_fds(),
        }
        print(json.dumps({"outcome": outcome, "levels": levels}), flush=True)


if __name__ == "__main__":
    faulthandler.register(signal.SIGXCPU)  # The soak asks for stacks with it.
    main(sys.argv[1:] == ["resident"])
