"""Small tasks that run on one card at once."""

import queue
import threading
import time
import types

import pytest
import torch
from cards import UNIT
from support import scratch

import trimtab as tt

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def one_card(clean_cards):
    with tt.Runtime(gpus=1, gpu_memory=16 * UNIT):
        yield


def trials(units, use=lambda: None, **options):
    """The most that ran at once."""
    inside, counts, threads = set(), [], set()

    @tt.task(on="gpu", **options)
    def trial(name):
        held = scratch(units, tt.device())
        use()
        inside.add(name), threads.add(threading.get_ident()), counts.append(len(inside))
        time.sleep(0.1)
        inside.remove(name)
        return name, held.is_cuda

    names = list("abcdefghij")
    assert list(trial.map(names)) == [(name, True) for name in names] and len(threads) <= 4
    return max(counts)


@pytest.mark.parametrize(("units", "most"), [(1, 4), (5, 3), (7, 2), (9, 1)])
def test_as_many_as_fit(units, most, caplog):
    assert trials(units, gpu_memory=units * UNIT) == most
    assert not caplog.text


def test_without_a_declared_size_they_are_measured_first():
    assert trials(5) in (2, 3)


def test_a_declared_size_that_is_too_small_costs_only_time():
    assert trials(9, gpu_memory=UNIT) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"model": torch.nn.Linear(1, 1)},
        lambda: torch.zeros(1),
        lambda: types.SimpleNamespace(last=None),
        queue.Queue,
        lambda: tt.task(abs),
    ],
)
def test_those_that_reach_state_take_turns(make):
    state = make()
    assert trials(1, lambda: state, gpu_memory=UNIT) == 1


def test_so_do_those_that_change_a_setting():
    assert trials(1, lambda: torch.set_default_dtype(torch.float32), gpu_memory=UNIT) == 1


def test_each_has_its_own_draws():
    together = threading.Barrier(3)

    def trial(seed, wait=lambda: together.wait(10)):
        torch.manual_seed(seed)
        draws = []
        for _ in range(3):
            wait()
            draws.append(torch.rand(2, device="cuda").tolist())
        return draws

    expected = [trial(seed, int) for seed in range(3)]
    assert list(tt.task(trial, on="gpu", gpu_memory=UNIT).map(range(3))) == expected


def test_a_big_task_is_not_kept_waiting_by_later_small_ones():
    order = []
    small = tt.task(lambda n: time.sleep(0.06 + n % 3 / 50) or order.append(n), gpu_memory=UNIT)
    big = tt.task(lambda: order.append("big"), on="gpu", gpu_memory=12 * UNIT)
    small = small.options(on="gpu")
    futures = [*map(small.submit, range(4)), big.submit(), *map(small.submit, range(4, 30))]
    for future in futures:
        future.result()
    assert order.index("big") < 10
