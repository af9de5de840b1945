"""What `trimtab.dask.get` computes, in what order, and what it keeps meanwhile."""

import concurrent.futures
import gc
import operator
import random
import threading
import weakref

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import Alias, DataNode, Task, TaskRef
from dask.callbacks import Callback
from dask.delayed import Delayed

import trimtab as tt
from trimtab.calls.context import RUNNING
from trimtab.core.model import MAX_UNFINISHED
from trimtab.dask import computation, get


@pytest.fixture(params=["plain", "observed"])
def either_way(request):
    """Results are kept in one way for callbacks, and in another without them."""
    with dask.callbacks.add_callbacks(*[Callback()] * (request.param == "observed")):
        yield


def test_arrays(either_way):
    x = np.random.default_rng(0).random((40, 40))
    lazy = da.from_array(x, chunks=(7, 9))
    rolled = lazy.map_overlap(np.roll, depth=1, boundary="periodic", shift=1, axis=0)
    product, spread, rolled = dask.compute(lazy @ lazy.T, lazy.std(0), rolled, scheduler=get)
    np.testing.assert_allclose(product, x @ x.T)
    np.testing.assert_allclose(spread, x.std(0))
    np.testing.assert_array_equal(rolled, np.roll(x, 1, axis=0))


def test_bags():
    groups = db.range(20, npartitions=4).groupby(lambda n: n % 3).starmap(lambda k, v: (k, sum(v)))
    assert dict(groups.compute(scheduler=get)) == {0: 63, 1: 70, 2: 57}


def test_dataframes():
    frame = pd.DataFrame({"key": np.arange(60) % 7, "value": np.arange(60.0)[::-1]})
    lazy = dd.from_pandas(frame, npartitions=5)
    with dask.config.set(scheduler=get):
        means, indexed = lazy.groupby("key").value.mean(), lazy.set_index("value")
        pd.testing.assert_series_equal(means.compute(), frame.groupby("key").value.mean())
        pd.testing.assert_frame_equal(indexed.compute(), frame.set_index("value").sort_index())
        assert len(lazy.merge(lazy, on="key")) == len(frame.merge(frame, on="key"))


def test_persist_runs_each_task_once():
    calls = []
    lazy = da.arange(8, chunks=2).map_blocks(lambda b: calls.append(b) or b * 2, meta=np.array([1]))
    kept = lazy.persist(scheduler=get)
    assert (kept.sum().compute(scheduler=get), kept.max().compute(scheduler=get)) == (56, 14)
    assert len(calls) == 4


def test_results_nest_as_the_keys_do(either_way):
    graph = {"x": 1, "y": (operator.add, "x", 1), "z": "y", "w": "x", "list": ["x", "z"]}
    assert get(graph, "z") == 2
    assert get(graph, [["x", "y"], [], "w", ["list", "y"]]) == ((1, 2), (), 1, ([1, 2], 2))
    assert get({}, []) == ()


def test_only_what_is_wanted_runs():
    assert get({"good": (abs, -1), "bad": (operator.truediv, 1, 0)}, "good") == 1


def test_delayed_is_culled_and_optimised_as_configured(either_way):
    graph = {"good": (abs, -1), "bad": (operator.truediv, 1, 0)}
    lazy = dask.delayed(operator.neg)(Delayed("good", graph))
    assert dask.compute(lazy, lazy + 3, scheduler=get) == (-1, 2)
    with dask.config.set(delayed_optimize=lambda dsk, keys: {**dsk, "good": 7}):
        assert lazy.compute(scheduler=get) == -7
    seen = []
    with Callback(start=seen.extend):
        lazy.compute(scheduler=get)
    assert "good" in seen and "bad" not in seen


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_match_dask(seed, either_way, many_cores, monkeypatch):
    monkeypatch.setattr(computation, "_BATCH", 7)
    rng = random.Random(seed)
    graph = {}
    for number in range(80):
        key = rng.choice([number, f"k{number}", ("k", number), ("k", str(number), 0)])
        inputs = rng.choices(list(graph), k=rng.randrange(4)) if graph else []
        if rng.random() < 0.25:
            graph[key] = Alias(key, inputs[0]) if inputs else DataNode(key, number)
        else:
            graph[key] = Task(key, lambda *values: hash(values), number, *map(TaskRef, inputs))
    keys = rng.choices(list(graph), k=12)
    with tt.Runtime(cpus=3):
        assert get(graph, keys, num_workers=seed % 5) == dask.get(graph, keys)


def test_more_tasks_than_a_runtime_holds_at_once():
    last = MAX_UNFINISHED + 100
    graph = {("n", n): (operator.add, ("n", n - 1), 1) for n in range(1, last + 1)}
    assert get({("n", 0): 0, **graph}, ("n", last)) == last


def test_futures_and_handles_are_data_like_any_other(either_way):
    pending, handle = concurrent.futures.Future(), tt.data(np.ones(1))
    with tt.Runtime() as runtime:
        own = runtime.submit(abs, -1)
        things = [pending, own, handle]
        graph = {"data": DataNode("data", things), "made": (lambda: own,)}
        graph |= {"copy": (list, "data"), "both": (lambda a, b: [*a, b], "copy", "made")}
        assert list(map(id, get(graph, "both"))) == list(map(id, [*things, own]))


def test_the_runtime_sees_each_task_with_its_name_and_inputs():
    def describe(*_):
        call = RUNNING.call
        return call.definition.code.name, call.task, set(call.task.inputs)

    load, join = ("load-csv-0f3a9c", 0), "join-7c9e6679-7425-40de-944b-e07fc1f90ae7"
    graph = {load: (describe,), 5: (describe,), "same": load, join: (describe, "same", 5)}
    loaded, numbered, joined = get(graph, [load, 5, join])
    assert (loaded[0], numbered[0], joined[0]) == ("load-csv", "dask", "join")
    assert joined[2] == {loaded[1], numbered[1]}


def test_faulty_graphs_are_refused_before_anything_runs():
    calls = []
    graph = {"fine": (calls.append, 1), "a": (abs, "b"), "b": (abs, "c"), "c": (abs, "b")}
    with pytest.raises(RuntimeError, match=r"Cycle detected.*: 'b' -> 'c' -> 'b'$"):
        get(graph, ["fine", "a"])
    with pytest.raises(ValueError, match="Missing dependency 'gone', which 'd' needs"):
        get({**graph, "d": Task("d", abs, TaskRef("gone"))}, ["fine", "d"])
    with pytest.raises(KeyError, match="nothing"):
        get(graph, ["fine", "nothing"])
    assert calls == []


class Census:
    """Makes results, and notes the most that are ever alive."""

    class Result:
        pass

    def __init__(self):
        self.alive = weakref.WeakSet()
        self.peak = 0
        self.lock = threading.Lock()

    def __call__(self, *_):
        with self.lock:
            self.alive.add(result := self.Result())
            self.peak = max(self.peak, len(self.alive))
        return result


def tree(make, level):
    while len(level) > 1:
        level = [make(*level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def reduction(make):
    return [tree(make, [make() for _ in range(256)])]


def running_total(make):
    total = make()
    for _ in range(256):
        total = make(make(), total)
    return [total]


def three_statistics(make):
    x, y = ([make() for _ in range(256)] for _ in range(2))
    return [tree(make, list(map(make, *columns))) for columns in ([x], [y], [x, y])]


def shared_weights(make):
    weights = make()
    return [tree(make, [make(make(make(), weights), make()) for _ in range(256)])]


def neighbours(make):
    row = [make() for _ in range(256)]
    return [tree(make, [make(*row[max(0, i - 1) : i + 2]) for i in range(256)])]


@pytest.mark.parametrize(
    "shape", [reduction, running_total, three_statistics, shared_weights, neighbours]
)
def test_no_more_results_are_alive_than_with_dask(shape, either_way):
    """Going level by level would keep 256. Releasing them must not need the cycle collector."""
    ours, theirs = Census(), Census()
    dask.compute(*shape(dask.delayed(lambda *inputs: theirs())), scheduler="sync")
    gc.disable()
    try:
        with tt.Runtime(cpus=1):
            results = dask.compute(*shape(dask.delayed(lambda *inputs: ours())), scheduler=get)
        assert not gc.isenabled()
        assert ours.peak <= 1.1 * theirs.peak < 32
        assert set(ours.alive) == set(results)
    finally:
        gc.enable()


def test_the_collector_runs_again_afterwards():
    with pytest.raises(KeyError):
        get({}, "nothing")
    assert gc.isenabled()
    assert get({"x": (abs, -1)}, "x") == 1
    assert gc.isenabled()
