"""Seeded programs whose tasks seed, save, restore and draw, against the same code run in order.

A task's body follows a script, and reports its draws in two lists: those that the plain program
fixes, and those that depend on timing, which only must not repeat.
"""

import os
import pathlib
import pprint
import random
import sys
import tempfile
import threading
import time
from random import gauss, getrandbits, getstate, setstate
from random import random as uniform
from random import seed as seed_python
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import trimtab_emulator as emulator
from numpy.random import get_state, set_state, standard_normal
from numpy.random import seed as seed_numpy
from torch import manual_seed
from torch.utils.checkpoint import checkpoint

import trimtab as tt

LIBRARIES = ("python", "numpy", "torch")
PINNED = ("cpu", "cpu", "cuda:0", "cuda:1")


class Script(NamedTuple):
    on: str
    steps: tuple
    #: The plain program fixes what it draws.
    exact: bool


class Program(NamedTuple):
    #: "calls" come one after another. "seeded" and "mixed" tasks run at once.
    kind: str
    way: str
    seed: int
    scripts: tuple


def check(seed: int, folder: pathlib.Path) -> None:
    program = _Writer(seed).program()
    expected = _run(program, _Plain)
    faults = tempfile.mkdtemp(dir=folder)
    settings = {"TRIMTAB_HOME": str(folder / "home"), "TRIMTAB_LEDGER": str(folder / "ledger")}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with mock.patch.dict(os.environ, settings), tt.Runtime(cpus=2):
            got = _run(program, _Tasks, faults)
    finally:
        sys.setswitchinterval(interval)
        for gpu in range(2):
            emulator.clear_faults(gpu)
    if difference := _difference(got, expected):
        raise AssertionError(f"seed {seed}: {difference}\n{pprint.pformat(program, compact=True)}")


def _difference(got, expected):
    for index, ((fixed, _), (wanted, _)) in enumerate(zip(got, expected, strict=True)):
        if fixed != wanted:
            return f"task {index} drew {fixed}, not {wanted}"
    loose = [value for _, values in got for value in values]
    if len(set(loose)) < len(loose):
        return "unseeded draws repeat"
    if not set(loose).isdisjoint(value for values, _ in got for value in values):
        return "an unseeded task drew a seeded one's numbers"
    return None


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.names = iter(range(1, 10**6))

    def program(self):
        rng = self.rng
        kind = rng.choice(("calls", "seeded", "mixed", "mixed"))
        way = "call" if kind == "calls" else rng.choice(("map", "submit"))
        places = PINNED if kind != "mixed" else (*PINNED, "gpu")
        places = (rng.choice(places),) if way == "map" else places
        scripts = []
        for _ in range(rng.randint(2, 4) if kind == "calls" else rng.randint(3, 6)):
            on, role = rng.choice(places), rng.choice(("seeds", "seeds", "draws", "idles"))
            if role == "idles":
                scripts.append(Script(on, (("pause",),), True))
            elif role == "seeds" or kind == "seeded":
                scripts.append(self.seeding(on, may_fork=kind != "seeded"))
            else:
                scripts.append(self.drawing(on, LIBRARIES, exact=kind == "calls"))
        return Program(kind, way, next(self.names), tuple(scripts))

    def seeding(self, on, *, depth=0, may_fork=True):
        rng = self.rng
        libraries = rng.sample(LIBRARIES, rng.randint(1, 3)) if depth == 0 else LIBRARIES
        seeds = tuple(("seed", each, next(self.names), rng.random() < 0.5) for each in libraries)
        steps = seeds + self.drawing(on, libraries, exact=True, depth=depth).steps
        return Script(on, (("fork", steps),) if may_fork and rng.random() < 0.2 else steps, True)

    def drawing(self, on, libraries, *, exact, depth=0):
        rng, steps = self.rng, []
        # Where a task runs decides which card's stream it shares with those that it calls.
        may_call = depth < 2 and on != "gpu"
        for _ in range(rng.randint(2, 6)):
            library = rng.choice(libraries)
            what = rng.choices(
                ("draw", "pause", "replay", "checkpoint", "thread", "call", "map"),
                (8, 4, 3, 2 * ("torch" in libraries), 1, may_call, may_call * exact / 2),
            )[0]
            if what == "call" and exact and rng.random() < 0.4:
                steps.append((what, self.seeding(rng.choice(PINNED), depth=2)))
            elif what == "call":
                inner = self.drawing(rng.choice(PINNED), libraries, exact=exact, depth=depth + 1)
                steps.append((what, inner))
            elif what == "map":
                place = rng.choice(PINNED)
                inner = [self.seeding(place, depth=2, may_fork=False) for _ in range(3)]
                steps.append((what, tuple(inner)))
            else:
                steps.append((what, library, rng.randrange(4)))
        if on != "cpu" and rng.random() < 0.3:
            steps.insert(rng.randint(0, len(steps)), ("fail", next(self.names)))
        return Script(on, tuple(steps), exact)


class _Plain:
    @staticmethod
    def call(script, faults):
        return _Body(script, "cuda:0" if script.on == "gpu" else script.on, _Plain, faults).run()

    @staticmethod
    def map(scripts, faults):
        return [_Plain.call(script, faults) for script in scripts]

    submit = map


class _Tasks:
    @staticmethod
    def call(script, faults):
        return _follow.options(on=script.on)(script, faults)

    @staticmethod
    def map(scripts, faults):
        return list(_follow.options(on=scripts[0].on).map(scripts, faults=faults))

    @staticmethod
    def submit(scripts, faults):
        futures = [_follow.options(on=each.on).submit(each, faults) for each in scripts]
        return [future.result() for future in futures]


@tt.task
def _follow(script, faults):
    return _Body(script, tt.device(), _Tasks, faults).run()


def _run(program, runner, faults=None):
    """What each task drew, and then the program itself."""
    for library in LIBRARIES:
        _seed(library, program.seed, early=False)
    own = []

    def drawing_meanwhile():
        for script in program.scripts:
            own.extend(_draw(library, 0, "cpu") for library in LIBRARIES)
            yield script

    if program.way == "call":
        results = [runner.call(script, faults) for script in program.scripts]
    else:
        is_busy = program.kind == "mixed" and program.way == "submit"
        scripts = drawing_meanwhile() if is_busy else program.scripts
        results = getattr(runner, program.way)(scripts, faults)
    after = [_draw(library, 1, "cpu") for library in LIBRARIES]
    after += [(card, _draw("torch", 1, card)) for card in ("cuda:0", "cuda:1")]
    return [*results, ([], own + after) if program.kind == "mixed" else (after, [])]


class _Body:
    def __init__(self, script, device, runner, faults):
        self.script, self.device, self.runner, self.faults = script, device, runner, faults
        self.fixed, self.loose = [], []
        self.drawn = self.fixed if script.exact else self.loose

    def run(self):
        self.follow(self.script.steps)
        return self.fixed, self.loose

    def follow(self, steps):
        for name, *details in steps:
            getattr(self, name)(*details)

    def seed(self, library, seed, early):
        _seed(library, seed, early=early)

    def draw(self, library, way):
        value = _draw(library, way, self.device)
        self.note(value, on_device=library == "torch" and way < 3)
        return value

    def note(self, value, *, on_device):
        """Cards that were seeded alike give the same numbers, so those are kept apart."""
        is_card = on_device and self.device != "cpu"
        place = self.script.on if self.script.exact else self.device
        self.drawn.append((place, value) if is_card else value)

    def pause(self, *_):
        if self.runner is _Tasks:
            time.sleep(0.0003)

    def replay(self, library, way):
        saved = _save(library, self.device)
        first = self.draw(library, way)
        self.pause()
        _restore(library, saved, self.device)
        self.fixed.append(_draw(library, way, self.device) == first)

    def fork(self, steps):
        python, numpy = getstate(), get_state()
        with torch.random.fork_rng(devices=[0, 1]):
            self.follow(steps)
        setstate(python)
        set_state(numpy)

    def checkpoint(self, _, way):
        def masked(x):
            self.pause()
            return torch.nn.functional.dropout(x, 0.5)

        x = torch.ones(64, device=self.device, requires_grad=True)
        y = checkpoint(masked, x, use_reentrant=way < 2)
        y.sum().backward()
        self.note(tuple(y.tolist()), on_device=True)
        self.fixed.append(torch.equal(x.grad, y))

    def thread(self, library, way):
        # On the host, since an allocation that is made to fail would be lost on this thread.
        thread = threading.Thread(target=lambda: self.drawn.append(_draw(library, way, "cpu")))
        thread.start()
        thread.join()

    def call(self, script):
        self.add([self.runner.call(script, self.faults)])

    def map(self, scripts):
        self.add(self.runner.map(scripts, self.faults))

    def add(self, results):
        for fixed, loose in results:
            self.fixed += fixed
            self.loose += loose

    def fail(self, name):
        """Only once. A file remembers that, since no rollback can remove it."""
        if self.faults is not None and not (mark := pathlib.Path(self.faults, str(name))).exists():
            mark.touch()
            emulator.fail_allocations(torch.device(self.device).index)
            torch.empty(1, device=self.device)


def _seed(library, seed, *, early):
    """`early`: through a name that was bound before any runtime started."""
    if library == "python":
        (seed_python if early else random.seed)(seed)
    elif library == "numpy":
        (seed_numpy if early else np.random.seed)(seed)
    else:
        (manual_seed if early else torch.manual_seed)(seed)


def _draw(library, way, device):
    """With enough bits that no two are equal by chance."""
    if library == "python":
        ways = (uniform, lambda: gauss(0, 1), lambda: getrandbits(64), lambda: random.uniform(2, 3))
        return ways[way]()
    if library == "numpy":
        if way < 2:
            return (np.random.rand, standard_normal)[way]()
        return tuple(np.random.permutation(30) if way == 2 else np.random.randn(3))
    if way < 2:
        return (torch.rand, torch.randn)[way]((), dtype=torch.float64, device=device).item()
    return tuple(torch.randperm(30, device=device if way == 2 else "cpu").tolist())


def _save(library, device):
    if library != "torch":
        return getstate() if library == "python" else get_state()
    return torch.get_rng_state(), device != "cpu" and torch.cuda.get_rng_state(device)


def _restore(library, saved, device):
    if library != "torch":
        (setstate if library == "python" else set_state)(saved)
        return
    torch.set_rng_state(saved[0])
    if device != "cpu":
        torch.cuda.set_rng_state(saved[1], device)
