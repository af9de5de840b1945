"""Each kind of advice on PyTorch's cache is followed, and its finding must then go away."""

import time

import pytest
import torch
import trimtab_emulator as emulator
from explaining import (
    job,
    unmodified,
)
from support import busy, scratch

import trimtab as tt

pytestmark = pytest.mark.gpu


def test_emptying_it_after_the_gpu_phase(follow):
    def run(path, empties):
        with tt.Runtime(gpus=1, trace=path):
            scratch(40, "cuda")
            if empties:
                torch.cuda.empty_cache()
            time.sleep(1)

    finding = follow("pool-retention", "`torch.cuda.empty_cache()`", run)
    assert "cache kept 40 MiB" in finding["evidence"]


def test_the_same_in_an_unmodified_program(follow, least_cost):
    least_cost(0.5)

    def run(path, empties):
        source = "torch.empty(10 << 20, device='cuda'); torch.cuda._sleep(10**8); x.item()\n"
        source += "torch.cuda.empty_cache()\n" * empties + "time.sleep(2)"
        job(path, unmodified(source), "--gpus", 1)

    follow("pool-retention", "empty the pool", run)


@pytest.fixture
def slow_allocations():
    emulator.set_allocation_latency(0, 0.01)
    yield
    emulator.set_allocation_latency(0, 0)


def test_not_emptying_it_in_a_loop(follow, slow_allocations):
    @tt.task(on="gpu")
    def thrifty(x, keeps):
        scratch(8, x.device)
        busy(0.002)
        if not keeps:
            torch.cuda.empty_cache()

    def run(path, keeps):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(50):
                thrifty.submit(torch.zeros(1), keeps)

    follow("allocation-churn", "Take `torch.cuda.empty_cache()` out", run)


def test_the_same_from_outside(follow, any_cost):
    def run(path, keeps):
        source = (
            "for n in range(150):\n"
            "    y = torch.empty((n * 5 % 7 + 1) << 20, device='cuda')[:1]; time.sleep(0.015)\n"
            f"    del y; {keeps} or torch.cuda.empty_cache()"
        )
        job(path, unmodified("torch.empty(7 << 20, device='cuda')\n" + source), "--gpus", 1)

    follow("allocation-churn", "does not say who freed it", run)


def test_room_for_a_program_that_never_empties_it(follow, any_cost):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    @tt.task(on="gpu", page=False)
    def alternating(x, step):
        with torch.cuda.stream(streams[step % 2]):  # Each stream has a cache of its own.
            scratch(6, x.device)
        busy(0.01)

    def run(path, cap):
        with tt.Runtime(gpus=1, gpu_memory=cap, trace=path):
            for step in range(30):
                alternating(torch.zeros(1), step)

    finding = follow("allocation-churn", "for lack of room", run, "10MiB", "20MiB")
    assert "Raise `gpu_memory=`" in finding["advice"] and "empty_cache" not in finding["advice"]


def test_reserving_once_around_a_loop(follow, any_cost):
    def run(path, counts):
        with tt.Runtime(gpus=1, trace=path):
            for _ in range(counts[0]):
                with tt.reserve("16MiB") as lease:
                    for _ in range(counts[1]):
                        scratch(8, lease.device)
                        time.sleep(0.02)

    finding = follow("allocation-churn", "Reserve once", run, (30, 1), (1, 30))
    assert "empty_cache" not in finding["advice"]
