"""Every test gets a fresh history and a core that is validated after each decision.

GPU tests expect two cards of 64 MiB, which `make test` emulates. A race fails the test.
cards.py puts real cards in their place.
"""

import functools
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from cards import REAL, UNIT, cards
from launch import Started

import trimtab as tt
from trimtab.api import current
from trimtab.core.commands import Refuse
from trimtab.core.model import DONE
from trimtab.core.scheduler import Scheduler
from trimtab.core.validate import validate
from trimtab.devices import system
from trimtab.runtime import costs

# A shell's `&` makes Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

#: Validating takes time in proportion to the unfinished tasks.
MOST_VALIDATED = 300
#: Their tests diagnose live runs, and would rightly blame other tests for taking the cores.
QUIET_FOLDERS = [Path(__file__).parent / name for name in ("traces", "doctor")]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    count = cards.count()
    lacking = {
        "gpu": not count and "needs GPUs; run `make test`",
        "two_gpus": count < 2 and "needs two cards",
        "emulator": REAL and "needs the emulator",
        "hardware": not REAL and "needs real hardware; run `make test-gpu`",
        "posix": sys.platform == "win32" and "needs fork, signals or files that Windows lacks",
    }
    for item in items:
        if item.path.parent in QUIET_FOLDERS:
            item.add_marker(pytest.mark.quiet)
        for name, reason in lacking.items():
            if reason and item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRIMTAB_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)  # The suite itself may run under Slurm.
    monkeypatch.setattr(costs, "_warm", {})
    torch.default_generator.manual_seed(0)
    faults = []
    decide = Scheduler.decide

    # By the core's id, since a compiled one takes no attributes.
    submitted = {}

    def recording(method):
        """Of `submit` and `adopt`. Compiled, the second calls the first behind this patch."""

        @functools.wraps(method)
        def recorded(core, given):
            if not core._submitted:  # It may have the id of an earlier one.
                submitted[id(core)] = []
            tasks, task = submitted.setdefault(id(core), []), getattr(given, "task", given)
            if tasks[-1:] != [task]:
                tasks.append(task)
            method(core, given)

        return recorded

    @functools.wraps(decide)
    def validating_decide(core, now):
        commands = decide(core, now)
        tasks = submitted.get(id(core), []) if core._submitted else []
        if len(tasks) <= MOST_VALIDATED or len(tasks) % 100 == 0:
            tasks[:] = [task for task in tasks if task.state is not DONE]
        if len(tasks) <= MOST_VALIDATED:
            try:
                validate(core, tasks, [c.task for c in commands if isinstance(c, Refuse)])
            except AssertionError as fault:
                faults.append(fault)
                raise
        return commands

    for name in ("submit", "adopt"):
        monkeypatch.setattr(Scheduler, name, recording(getattr(Scheduler, name)))
    monkeypatch.setattr(Scheduler, "decide", validating_decide)
    yield
    started = list(current._started)
    for submitter in started:
        current.close(submitter)
    assert not faults
    assert [submitter.engine.broken for submitter in started if submitter.engine.broken] == []


@pytest.fixture(autouse=True)
def clean_cards(request, isolated):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with cards.clean():
        yield
        cards.release()
        for submitter in list(current._started):
            current.close(submitter)


@pytest.fixture
def small_card(clean_cards):
    with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
        yield


@pytest.fixture
def one_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture
def many_cores(monkeypatch):
    """For tests of ordering, which need workers rather than real cores."""
    monkeypatch.setattr(system, "cpu_budget", lambda: max(8, os.cpu_count()))


@pytest.fixture
def start(clean_cards):
    started = Started()
    yield started
    started.close()


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    """As a reader of the manual is, with `python` and `trimtab` on the path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def validated_seldom(monkeypatch):
    """For simulations of large graphs."""
    monkeypatch.setitem(globals(), "MOST_VALIDATED", 40)
