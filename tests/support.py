"""Helpers for the tests."""

import os
import random
import runpy
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from cards import CARD as CARD
from cards import REAL, UNIT, cards

import trimtab as tt

MiB = 1 << 20
ROOT = Path(__file__).parent.parent


def floats(units, value=1.0):
    return torch.full((int(units * UNIT) // 4,), value)


def scratch(units, device):
    """Takes memory on a GPU, and none to speak of on the CPU."""
    size = 1 if str(device) == "cpu" else int(units * UNIT)
    return torch.empty(size, dtype=torch.uint8, device=device)


def busy(seconds):
    """Occupy the current stream."""
    cards.busy(seconds)


class Counters:
    """What a card has done since this was made."""

    def __init__(self, gpu=0):
        self.gpu = gpu
        self.before = cards.stats(gpu)

    def __getattr__(self, name):
        return cards.stats(self.gpu)[name] - self.before[name]


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "trimtab"]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def eventually(condition, seconds=30):
    """Returns how long it took."""
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < seconds, "it did not happen in time"
        time.sleep(0.005)
    return time.monotonic() - began


def script(folder, source, *, card=None, gpus=1):
    """The command for a program, on an emulated card of its own if one is given."""
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    return [*(emulate(card, gpus) if card else []), sys.executable, str(path)]


def full_size(folder, source):
    """The command for a program that has a whole card, with all its real overheads."""
    prelude = f"""
        import contextlib, os, sys, threading, time, torch, trimtab as tt
        sys.path.append({str(ROOT / "benchmarks")!r})
        import timed_kernel
        MiB = 1 << 20
    """
    return [*cards.full_size(), *script(folder, textwrap.dedent(prelude) + textwrap.dedent(source))]


def emulate(memory, gpus=1):
    if REAL or sys.platform == "win32":
        pytest.skip("needs an emulated machine of its own")
    launcher = Path(sys.executable).with_name("trimtab-emulate")
    return [str(launcher), "--gpus", str(gpus), "--memory", memory, "--"]


def run(command, timeout=100, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env={**os.environ, **environment}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


plain_or_handle = pytest.mark.parametrize("wrap", [lambda x: x, tt.data], ids=["plain", "handle"])


def home(given):
    return given.get() if hasattr(given, "_store") else given
