"""Small tasks that run on one card at once."""

import threading
import time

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


class Crowd:
    def __init__(self):
        self.most, self._inside = 0, set()

    def stay(self, seconds=0.1):
        self._inside.add(threading.get_ident())
        self.most = max(self.most, len(self._inside))
        time.sleep(seconds)
        self._inside.remove(threading.get_ident())


def trials(crowd, units, seconds=0.1, **options):
    @tt.task(on="gpu", **options)
    def trial(name):
        held = scratch(units, tt.device())
        crowd.stay(seconds)
        return name, held.is_cuda

    names = list("abcdefghij")
    assert list(trial.map(names)) == [(name, True) for name in names]
    return crowd.most


@pytest.mark.parametrize(("units", "most"), [(1, 4), (5, 3), (7, 2), (9, 1)])
def test_as_many_as_fit(units, most, caplog):
    assert trials(Crowd(), units, gpu_memory=units * UNIT) == most
    assert not caplog.text


def test_without_a_declared_size_they_are_measured_first():
    assert trials(Crowd(), 5) in (2, 3)


def test_a_declared_size_that_is_too_small_costs_only_time():
    assert trials(Crowd(), 9, gpu_memory=UNIT) == 1


def test_those_that_capture_a_model_take_turns():
    crowd, model = Crowd(), torch.nn.Linear(1, 1)
    task = tt.task(lambda _: crowd.stay() or model.training, on="gpu", gpu_memory=UNIT)
    assert all(task.map(range(6))) and crowd.most == 1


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
