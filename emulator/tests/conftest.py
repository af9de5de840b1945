"""Runs pytest again under `trimtab-emulate`, so that the tests can use the devices directly."""

import gc
import os
import subprocess
import sys
import textwrap

import pytest
import trimtab_emulator as emulator
from trimtab_emulator import launcher

GPUS = 2
MEMORY = 64 << 20
BANDWIDTH = 12 * 10**9
INSIDE = "TRIMTAB_EMULATOR_TESTS"


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Use the launcher without its command line, which would fail the run for the seeded races."""
    if INSIDE in os.environ:
        return None
    os.environ[INSIDE] = "1"
    for variable in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        os.environ.pop(variable, None)
    config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
    launcher.start_machine(GPUS, MEMORY, BANDWIDTH, context_memory=0)
    return launcher.run([sys.executable, "-m", "pytest", *config.invocation_params.args])


@pytest.fixture(scope="session")
def torch_ready():
    if INSIDE not in os.environ:  # pytest found this file too late for the hook above
        pytest.exit("name this folder on the command line: pytest emulator/tests", 4)
    import torch

    torch.set_num_threads(1)  # idle OpenMP threads spin, which would blur the CPU times
    return torch


@pytest.fixture(autouse=True)
def take_violations(torch_ready):
    """Return a function that takes the new violations. Any left untaken fail the test."""
    seen = len(emulator.violations())

    def take():
        nonlocal seen
        new = emulator.violations()[seen:]
        seen += len(new)
        return new

    yield take
    emulator.set_pinning_latency(0)
    for gpu in range(GPUS):
        emulator.set_link(gpu)
        emulator.set_lost(gpu, False)
        emulator.set_spilling(gpu, False)
        emulator.set_throttle(gpu)
        emulator.clear_faults(gpu)
        emulator.occupy(gpu, 0)
        emulator.set_bandwidth(gpu, BANDWIDTH)
        emulator.set_allocation_latency(gpu, 0)
        torch_ready.cuda.synchronize(gpu)
    if any(torch_ready.cuda.memory_allocated(gpu) for gpu in range(GPUS)):
        gc.collect()
    torch_ready.cuda.empty_cache()
    assert take() == []


@pytest.fixture
def python():
    """Return a function that runs code in a child on this machine, and returns what it printed."""

    def run(code, *flags, **environment):
        command = [sys.executable, *flags, "-c", textwrap.dedent(code)]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


@pytest.fixture
def counted():
    """Return a function that gives how much a counter of card 0 has grown during the test."""
    before = emulator.stats(0)
    return lambda name: emulator.stats(0)[name] - before[name]
