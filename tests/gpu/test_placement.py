"""Placement by learned costs, and the history that keeps them."""

import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from support import MiB, busy

import trimtab as tt
from trimtab.history import History, Measurement
from trimtab.runtime import costs
from trimtab.values import introspect

pytestmark = pytest.mark.gpu


def timed(cpu, gpu):
    """A task whose seconds on each device are functions of its argument."""

    @tt.task
    def work(x):
        time.sleep(cpu(x))
        return "cpu"

    @work.variant("cuda")
    def _(x):
        busy(gpu(x))
        return "gpu"

    return work


def teach(task, *arguments):
    for x in arguments:
        for on in ("cpu", "gpu"):
            for _ in range(4):
                task.options(on=on)(x)


X = np.ones(10)


@pytest.fixture(autouse=True)
def one_gpu(clean_cards):
    with tt.Runtime(gpus=1):
        yield


@pytest.mark.parametrize("faster", ["cpu", "gpu"])
@pytest.mark.quiet
def test_it_finds_the_faster_device_by_itself(faster):
    task = timed(lambda x: 0.04 * (faster != "cpu"), lambda x: 0.04 * (faster != "gpu"))
    places = [task(X) for _ in range(12)]
    assert places[0] == "gpu"
    assert places[-5:] == [faster] * 5


def test_the_cpu_is_not_tried_where_that_could_cost_much():
    task = timed(lambda x: 60, lambda x: 0.15)
    assert {task(X) for _ in range(6)} == {"gpu"}


@pytest.mark.quiet
def test_costs_are_kept_by_size_and_interpolated():
    task = timed(lambda x: len(x) * 1e-5, lambda x: 0.02)
    teach(task, np.ones(100), np.ones(10_000))
    assert [task(np.ones(n)) for n in (100, 200, 8000, 10_000)] == ["cpu", "cpu", "gpu", "gpu"]


@pytest.mark.quiet
def test_costs_are_kept_by_dtype():
    task = timed(lambda x: 0.05 * (x.dtype == np.float16), lambda x: 0.02)
    half, single = np.ones(8, np.float16), np.ones(8, np.float32)
    teach(task, half, single)
    assert (task(half), task(single)) == ("gpu", "cpu")


@pytest.mark.quiet
def test_a_slow_first_call_and_an_outlier_do_not_count():
    delays = iter([0.5, 0, 0.5])
    task = timed(lambda x: 0.03, lambda x: next(delays, 0))
    teach(task, X)
    assert task(X) == "gpu"


@pytest.mark.quiet
def test_copies_count_unless_the_data_stays():
    emulator.set_bandwidth(0, "20MiB/s")
    task, x = timed(lambda x: 0.02, lambda x: 0), np.ones(MiB // 8)
    teach(task, x)
    assert task(x) == "cpu"
    handle = tt.data(x)
    assert [task(handle) for _ in range(10)][-3:] == ["gpu"] * 3


@pytest.mark.quiet
def test_a_slow_gpu_gets_no_work_that_would_hold_up_a_batch():
    task = timed(lambda x: 0.005, lambda x: 0.5)
    for on in ("cpu", "cpu", "gpu", "gpu"):
        task.options(on=on)(X)
    assert {future.result() for future in [task.submit(X) for _ in range(30)]} == {"cpu"}


@pytest.mark.quiet
def test_a_slow_gpu_that_is_unmeasured_gets_little_work():
    task = timed(lambda x: 0.005, lambda x: 0.5)
    assert [future.result() for future in [task.submit(X) for _ in range(60)]].count("gpu") <= 2


@pytest.mark.quiet
def test_a_long_batch_uses_the_cpu_beside_a_gpu():
    task = timed(lambda x: 0.02, lambda x: 0.01)
    places = [future.result() for future in [task.submit(X) for _ in range(80)]]
    assert min(places.count("cpu"), places.count("gpu")) >= 10


@pytest.mark.quiet
def test_costs_persist_until_the_code_changes(monkeypatch):
    def slow_on_gpu(x):
        return 0.03

    def learn(gpu):
        monkeypatch.setattr(costs, "_warm", {})  # As in a new process.
        return timed(lambda x: 0, gpu)

    with tt.Runtime(gpus=1):
        teach(learn(slow_on_gpu), X)
    with tt.Runtime(gpus=1):
        assert learn(slow_on_gpu)(X) == "cpu"
        assert learn(lambda x: 0.031)(X) == "gpu"


def test_a_fingerprint_follows_the_code_and_nothing_else():
    def of(source):
        exec(source, names := {"torch": torch})
        return introspect.fingerprint(names["f"])

    source = "def g(x): return x + 1\n@torch.no_grad()\ndef f(x): return g(x) in {'a', 'b'}"
    assert of(source) == of("\n# A comment.\n" + source)
    assert (
        len({of(source), of(source.replace("+ 1", "+ 2")), of(source.replace("'b'", "'c'"))}) == 3
    )


class TestHistoryFile:
    ROW = Measurement("code", "family", "curve", "(3,)", 24, [0.5, 0.25], 2.0)

    def test_it_has_a_format_version(self):
        history = History()
        history.save([self.ROW])
        assert History().load("code") == [self.ROW]
        assert sqlite3.connect(history.path).execute("PRAGMA user_version").fetchone() == (1,)

    @pytest.mark.parametrize(
        "damage",
        [
            lambda path: path.write_bytes(b"not a database" * 100),
            lambda path: sqlite3.connect(path).executescript("PRAGMA user_version = 99"),
            lambda path: sqlite3.connect(path).executescript("UPDATE costs SET samples = '[-1]'"),
            lambda path: sqlite3.connect(path).executescript("UPDATE costs SET size = 'x'"),
        ],
    )
    def test_a_bad_one_is_reported_once_and_left_alone(self, damage, caplog):
        history = History()
        history.save([self.ROW])
        damage(history.path)
        before = history.path.read_bytes()
        assert history.load("code") == history.load("code") == []
        assert history.path.read_bytes() == before
        assert len(caplog.records) == 1

    def test_work_goes_on_without_one(self, tmp_path, monkeypatch, caplog):
        (tmp_path / "file").touch()
        monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "file" / "home"))
        with tt.Runtime():
            assert tt.task(torch.sum)(torch.ones(2)) == 2
        assert "without the history" in caplog.text


@pytest.mark.two_gpus
@pytest.mark.quiet
def test_a_graph_runs_its_longest_chain_first():
    order = []

    @tt.task(updates="x", on="gpu")
    def step(x, name):
        order.append((name, tt.device()))
        busy(0.04)
        x += 1

    with tt.Runtime(gpus=2):
        chain, singles = tt.data(torch.zeros(MiB)), [tt.data(torch.zeros(MiB)) for _ in range(12)]
        hold = tt.task(lambda handles, go: go.wait() and None, updates="handles", on="cpu")
        for _ in range(2):
            hold.submit([chain, *singles], go := threading.Event())
            order.clear()
            futures = [step.submit(x, "single") for x in singles]
            futures += [step.submit(chain, "chain") for _ in range(12)]
            go.set()
            [future.result() for future in futures]
        assert "chain" in [name for name, _ in order[:4]]
        assert len({device for _, device in order}) == 2
        assert (chain.get() == 24).all()


def test_the_gpus_may_first_be_needed_by_a_task_that_awaits_a_future():
    add = tt.task(lambda total, x: total.add_(x).sum().item(), updates="total")
    with tt.Runtime():
        total, later = tt.data(torch.zeros(4)), tt.task(lambda: time.sleep(0.05) or 1).submit()
        assert [f.result() for f in [add.submit(total, later) for _ in range(3)]] == [4, 8, 12]
