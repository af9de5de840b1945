"""Calls and pieces on different workers do not repeat each other's random draws."""

import random
from random import random as uniform

import numpy as np
import pytest
import torch
from numpy.random import rand
from support import seed_all

import trimtab as tt

ROWS = 60

MAKERS = {
    "Generator": lambda: np.random.default_rng(0),
    "RandomState": lambda: np.random.RandomState(0),
    "Random": lambda: random.Random(0),
    "torch": lambda: torch.Generator().manual_seed(0),
}
each_generator = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def draw(rng):
    if isinstance(rng, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=rng).item()
    return rng.random()


class Augmenter:
    def __init__(self, rng, size=0):
        self.rng, self.table = rng, np.zeros(size)


def noisy(x, augmenter):
    return x + [draw(augmenter.rng) for _ in x]


def from_globals(x):
    return np.array([[uniform(), rand(), torch.rand((), dtype=torch.float64)] for _ in x])


def are_distinct(values):
    return len(np.unique(values)) == np.size(values)


@each_generator
def test_blocking_calls_draw_from_an_argument_as_in_one_process(cluster, make):
    def program(call):
        augmenter = Augmenter(make())
        return [call(np.zeros(ROWS), augmenter).tolist() for _ in range(2)], draw(augmenter.rng)

    assert program(tt.task(noisy, split="x")) == program(noisy)


@each_generator
def test_a_generator_for_each_call_gives_its_own_numbers(cluster, make):
    assert list(tt.task(draw).map(make() for _ in range(6))) == [draw(make())] * 6


@each_generator
@pytest.mark.parametrize("size", [0, 100_000], ids=["sent each time", "resident"])
def test_calls_that_share_an_argument(cluster, make, size):
    task, augmenter = tt.task(noisy), Augmenter(make(), size)
    found = [list(task.map(np.zeros((20, 3)), augmenter=augmenter)) for _ in range(2)]
    assert are_distinct(found)


def test_a_captured_generator(cluster):
    rng = np.random.default_rng(0)
    task = tt.task(lambda x: x + rng.random(len(x)), split="x")
    whole = task(np.zeros(ROWS))
    assert whole.tolist() == np.random.default_rng(0).random(ROWS).tolist()
    assert are_distinct([whole, *task.map(np.zeros((20, ROWS)))])


def test_workers_that_were_seeded_alike(client, cluster):
    task = tt.task(from_globals, split="x")
    for _ in range(2):
        client.run(seed_all)
        assert are_distinct(task(np.zeros(ROWS)))
    list(tt.task(seed_all).map([0] * 20))
    assert are_distinct(task(np.zeros(ROWS)))


def test_seeded_trials(cluster):
    def trial(seed):
        seed_all(seed)
        return from_globals(range(300)).tolist()

    assert list(tt.task(trial).map(range(12))) == list(map(trial, range(12)))


@pytest.mark.parametrize("updates", [(), "x"])
def test_a_task_that_seeds_goes_whole(cluster, updates):
    def seeded(x):
        seed_all()
        if updates:
            x += 1 + from_globals(x)
        return x + from_globals(x)

    ours, plain = np.zeros((2, ROWS, 3))
    assert np.array_equal(tt.task(seeded, split="x", updates=updates)(ours), seeded(plain))
    assert np.array_equal(ours, plain)


def test_a_seed_that_shows_only_after_rows_were_updated_is_refused(cluster):
    @tt.task(split="x", updates="x")
    def late(x):
        if x[0] >= ROWS // 2:
            seed_all()
        x += rand(len(x))

    with pytest.raises(tt.TrimtabError, match="each piece would draw the same numbers"):
        late(np.arange(ROWS, dtype=float))
