"""Each kind of advice on Dask's graphs is followed, and its finding must then go away."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import torch
from dask.callbacks import Callback
from explaining import (
    bandwidth,
)

import trimtab as tt
from trimtab.dask import get, worth

gpu = pytest.mark.gpu


def tanh(block):
    return np.tanh(block)


@pytest.fixture
def array(monkeypatch):
    monkeypatch.setattr(worth, "prefers_card", True)
    return da.from_array(np.ones((128, 128)), 64)


@gpu
@pytest.mark.parametrize(
    ("advice", "options", "around"),
    [
        ("Leave out `num_workers`", {"num_workers": 1}, contextlib.nullcontext),
        ("Leave out `cache=`", {}, Callback),
        ("ignore underflow", {}, lambda: np.errstate(under="warn")),
    ],
)
def test_leaving_out_an_option(follow, any_cost, array, advice, options, around):
    def run(path, is_plain):
        with tt.Runtime(gpus=1, trace=path), (contextlib.nullcontext if is_plain else around)():
            np.exp(array).compute(scheduler=get, **({} if is_plain else options))

    assert "map_blocks" not in follow("off-card", advice, run)["advice"]


@gpu
@pytest.mark.parametrize("cure", ["operation", "dtype", "task"])
def test_work_that_the_card_takes(follow, any_cost, array, cure):
    task = tt.task(tanh)
    task.variant("cuda")(torch.tanh)
    before, after = {
        "operation": (array.map_blocks(tanh), np.tanh(array)),
        "dtype": (array.astype("f2") * 2, array.astype("f4") * 2),
        "task": (array.map_blocks(tanh), array.map_blocks(task, meta=np.ones((0, 0)))),
    }[cure]

    def run(path, graph):
        with tt.Runtime(gpus=1, trace=path):
            graph.compute(scheduler=get)

    assert "Leave out" not in follow("off-card", "the card takes", run, before, after)["advice"]


def test_more_chunks_at_once(follow):
    def run(path, computes):
        graph = {f"sleep-{n}": (time.sleep, 0.1) for n in range(10)}
        with tt.Runtime(cpus=2, gpus=0, trace=path):
            for keys in np.array_split(list(graph), computes):
                get({str(key): graph[key] for key in keys}, keys.tolist())

    finding = follow("submission-starved", "in one `dask.compute`", run, 10, 1)
    assert "`submit`" not in finding["advice"]


def test_larger_chunks(follow):
    def run(path, chunk):
        graph = {f"sum-{n}": (sum, range(n, n + chunk)) for n in range(0, 10_000, chunk)}
        with tt.Runtime(cpus=2, gpus=0, trace=path):
            get(graph, list(graph))

    follow("tasks-too-small", "larger chunks", run, 1, 1000)


@gpu
def test_upgrading_numpy(follow, any_cost, array, monkeypatch):
    graph = np.exp(array)

    def run(path, version):
        monkeypatch.setattr(np, "__version__", version)
        with tt.Runtime(gpus=1, trace=path):
            graph.compute(scheduler=get)

    follow("off-card", "Upgrade to NumPy 2", run, "1.26.4", np.__version__)


@gpu
def test_computing_in_a_task_and_not_on_its_thread(follow, any_cost, array):
    def compute():
        np.exp(array).compute(scheduler=get)

    def on_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compute).result()

    def run(path, body):
        with tt.Runtime(gpus=1, trace=path) as runtime:
            runtime.submit(body).result()

    follow("off-card", "on the main thread, or in a task", run, on_a_thread, compute)


@gpu
def test_light_work_on_the_cpu_against_its_copies(follow, monkeypatch):
    monkeypatch.setattr(worth, "prefers_card", True)
    graph = da.from_array(np.ones((1024, 1024)), 512) * 2

    def run(path, gpus):
        with bandwidth("20MB/s"), tt.Runtime(gpus=gpus, trace=path):
            graph.compute(scheduler=get)

    follow("transfer-bound", "`tt.Runtime(gpus=0)`", run, 1, 0)


@gpu
def test_smaller_chunks_against_thrashing(follow, monkeypatch):
    monkeypatch.setattr(worth, "prefers_card", True)

    def run(path, rows):
        x = da.from_array(np.ones((512, 512)), (rows, 512))
        pairs = itertools.combinations([x + shift for shift in range(8)], 2)
        with bandwidth("25MB/s"), tt.Runtime(gpus=1, gpu_memory="12MiB", trace=path):
            sum((a * b).sum(axis=1) for a, b in pairs).compute(scheduler=get)

    follow("eviction-thrash", "Smaller chunks", run, 512, 128)
