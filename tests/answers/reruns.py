"""Seeded programs whose bodies use up or change what their arguments hold, and run out of memory.

Each must give what the plain function gives, and leave the same state behind.
"""

import collections
import random
import types

import numpy as np
import torch
import trimtab_emulator as emulator
from torch import nn

import trimtab as tt


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def bump(box, key=0):
    box[key] += 1
    return float(box[key])


def count(slotted):
    slotted.value += 1
    return slotted.value


#: How to make a piece of state, and how to advance it and read it.
STATES = {
    "slots": (lambda: Slotted(0), count),
    "list": (lambda: [0], bump),
    "counter": (collections.Counter, bump),
    "deque": (lambda: collections.deque(range(99)), collections.deque.popleft),
    "array": (lambda: np.zeros(3), bump),
    "tensor": (lambda: torch.zeros(3), bump),
    "bytes": (lambda: bytearray(1), bump),
    "Generator": (lambda: np.random.default_rng(0), lambda x: x.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda x: x.randn()),
    "Random": (lambda: random.Random(0), lambda x: x.gauss(0, 1)),
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda x: torch.rand(1, generator=x).item(),
    ),
    "iterator": (lambda: iter(range(99)), next),
    "generator": (lambda: (n * n for n in range(99)), next),
}
#: How to put it a level deeper, and how to get it back.
LEVELS = [
    (lambda x: types.SimpleNamespace(inner=x), lambda x: x.inner),
    (Slotted, lambda x: x.value),
    (lambda x: [None, x], lambda x: x[1]),
    (lambda x: {"key": x}, lambda x: x["key"]),
    (lambda x: (x,), lambda x: x[0]),
]


def build(seed):
    """The body, its arguments, what a hook collects, and what advances all the state."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, extra, collected = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).double(), [], []
    paths = []
    for number in range(rng.randint(1, 4)):
        make, advance = STATES[rng.choice(sorted(STATES))]
        # The outermost is of an unknown class, as state in a model that is only read must be.
        value, levels = (
            make(),
            [*rng.choices(LEVELS, k=rng.choice([0, 1, 9])), rng.choice(LEVELS[:2])],
        )
        for wrap, _ in levels:
            value = wrap(value)
        place = rng.choice(["module", "parameter", "argument"])
        if place == "argument":
            number = len(extra)
            extra.append(value)
        else:
            setattr(model[0] if place == "module" else model[1].bias, f"state{number}", value)
        paths.append((place, number, levels, advance))
    if rng.random() < 0.5:
        model[0].register_forward_hook(lambda m, args, out: collected.append(out.sum().item()))

    def advance_all(model, extra):
        found = []
        for place, number, levels, advance in paths:
            owner = model[0] if place == "module" else model[1].bias
            value = extra[number] if place == "argument" else getattr(owner, f"state{number}")
            for _, unwrap in reversed(levels):
                value = unwrap(value)
            found.append(advance(value))
        return found

    return model, extra, collected, advance_all


def check(seed, folder=None):
    rng = random.Random(f"calls {seed}")
    updates, page = rng.random() < 0.5, rng.random() < 0.5
    options = {"on": rng.choice(["any", "gpu"]) if page else "any", "page": page}
    is_handle = rng.random() < 0.5
    faults = [rng.choice([None, 0, 0, 1, 2, 3]) for _ in range(rng.randint(1, 4))]

    def play(decorate, wrap):
        model, extra, collected, advance_all = build(seed)

        def step(model, extra, x, fault, ooms):
            before = advance_all(model, extra)
            if fault is not None and x.is_cuda and emulator.stats(0)["ooms"] == ooms:
                emulator.fail_allocations(0, after=fault)
            with torch.set_grad_enabled(updates):
                loss = (model(x * 2) + 1).square().sum()
            if updates:
                loss.backward()
            return before, advance_all(model, extra), loss.item()

        task, given, x = decorate(step), wrap(model), torch.ones(4, 3).double()
        results = [task(given, extra, x, f, emulator.stats(0)["ooms"]) for f in faults]
        if given is not model:
            given.get()
        return results, collected, advance_all(model, extra), [w.grad for w in model.parameters()]

    expected = play(lambda step: step, lambda model: model)
    with tt.Runtime(gpus=1):
        decorate = tt.task(updates="model" if updates else None, **options)
        got = play(decorate, tt.data if is_handle else lambda model: model)
    torch.testing.assert_close(got, expected, msg=lambda text: f"seed {seed}: {text}")
