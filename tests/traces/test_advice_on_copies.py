"""Each kind of advice on copies is followed, and its finding must then go away."""

import re

import graphs
import pytest
from explaining import (
    bandwidth,
    kernel,
    simulated,
    stencil,
)
from graphs import Program, mirage, slowed
from support import floats

import trimtab as tt

gpu = pytest.mark.gpu


def test_fusing_steps(follow):
    def run(path, steps):
        program = Program()
        for item in range(100):
            program.call("scale", [], [item])
        simulated(path, program.timed(scale=(1e6, 0.1 * steps)), mirage(1, 1))

    finding = follow("transfer-bound", "fuse steps", run, 1, 50)
    assert not re.search("tt.data|submit|iterate|doctor", finding["advice"])


@gpu
def test_a_handle(follow):
    def run(path, wrap):
        x = wrap(floats(8))
        with bandwidth("200MB/s"), tt.Runtime(gpus=1, trace=path):
            for _ in range(15):
                kernel.submit(x, 0.02)

    finding = follow("transfer-bound", "`tt.data`", run, lambda x: x, tt.data)
    assert "`submit`" not in finding["advice"] and "`trimtab doctor`" in finding["advice"]
    # A copy's time includes starting it, so the rate is a little under the link's.
    assert 0.1 <= float(re.search(r"120 MiB, at (\S+) GB/s", finding["evidence"])[1]) <= 0.21


@gpu
def test_submitting_so_that_copies_overlap(follow):
    def run(path, call):
        with bandwidth("100MB/s"), tt.Runtime(gpus=1, trace=path):
            for _ in range(20):
                call(floats(4), 0.05)

    follow("transfer-bound", "`submit` or `map`", run, kernel, kernel.submit)


@gpu
def test_iterate_for_a_stencil_and_then_more_steps_in_each(follow):
    relax, u = stencil(1, 0.005), floats(4).view(1024, -1)

    def run(path, calls):
        with bandwidth("100MB/s"), tt.Runtime(gpus=1, trace=path):
            calls()

    def steps(call):
        return lambda: [call(u) for _ in range(8)]

    def at_once():
        relax.iterate(200, u)

    follow("transfer-bound", "one call of `iterate`", run, steps(relax), at_once)
    singly = steps(lambda u: relax.iterate(1, u))
    follow("transfer-bound", "do more steps in each", run, singly, at_once)


def test_a_card_that_has_been_mended(follow):
    def run(path, slowness):
        simulated(path, slowed(graphs.batch(300), {"cuda:1": slowness}), mirage(0, 2))

    follow("slow-device", "`trimtab doctor`", run, 3, 1)


@gpu
def test_room_for_iterate_against_its_copies(follow):
    relax, u = stencil(64, 0.004), floats(8).view(1024, -1)

    def run(path, cap):
        with bandwidth("200MB/s"), tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
            relax.iterate(8 if cap else 300, u)

    follow("transfer-bound", "could not keep the arrays on the card. Raise", run, "4MiB", None)
