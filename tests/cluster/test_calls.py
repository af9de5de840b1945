"""Calls, futures and errors mean on a cluster what they mean in one process."""

import asyncio
import concurrent.futures as cf
import contextvars
import itertools
import os
import threading
import traceback

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from distributed import Client
from support import eventually

import trimtab as tt

FACTOR = 2
TENANT = contextvars.ContextVar("tenant", default="nobody")


class Refused(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code


@tt.task
def scaled(x):
    return FACTOR * x


@tt.task
def held(gate, value=None):
    gate.wait()
    return value


@tt.task
def refuse(*_):
    raise Refused(7, why="no") from KeyError("cause")


def test_calls_futures_and_maps(cluster, monkeypatch):
    assert tt.task(os.getpid).options(on="cpu")() != os.getpid()
    first = scaled.submit(np.arange(3))
    nested = tt.task(lambda d: d["a"][0] + d["b"]).submit({"a": [first], "b": scaled.submit(1)})
    assert isinstance(first, cf.Future) and nested.result().tolist() == [2, 4, 6]
    assert list(itertools.islice(scaled.map(itertools.count()), 20)) == list(range(0, 40, 2))
    assert list(cluster.map(pow, [2, 3], [2, 2])) == [4, 9]
    assert tt.task(lambda x: scaled(x) + scaled.submit(x).result())(1) == 4
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert scaled(1) == 5


def test_what_dask_would_take_for_its_own_stays_data(cluster):
    value = [(abs, -1), {"a": ("x", 0)}, b"__main__"]
    assert tt.task(lambda x: x)(value) == value


def test_a_long_chain_and_a_wide_fan(cluster):
    add, link = tt.task(lambda x: x + 1), 0
    links = [link := add.submit(link) for _ in range(100)]
    assert tt.task(sum)(links) == 5050


def test_other_executors_futures_are_awaited_without_blocking(cluster):
    late, broken, handle = cf.Future(), cf.Future(), tt.data([])
    append = tt.task(lambda log, x: log.append(x), updates="log")
    append.submit(handle, scaled.submit(late))
    append.submit(handle, 5)
    doomed = scaled.submit(broken)
    late.set_result(2)
    broken.set_exception(error := KeyError())
    assert handle.get() == [4, 5] and doomed.exception() is error
    remote = scaled.submit(4)
    with tt.Runtime():
        assert scaled(remote) == 16


def test_an_exception_keeps_its_type_and_traceback_and_reaches_dependents(cluster):
    failed = refuse.submit()
    after = scaled.submit([scaled.submit(failed)])
    error = after.exception()
    assert error is failed.exception() is scaled.submit(failed).exception()
    assert type(error) is Refused and error.code == 7 and type(error.__cause__) is KeyError
    assert traceback.extract_tb(error.__traceback__)[-1].name == "refuse"
    with pytest.raises(SystemExit):
        tt.task(lambda: exec("raise SystemExit(3)"))()
    assert scaled(1) == 2


def test_what_cannot_be_pickled_is_named(cluster):
    def fail():
        raise ValueError("the reason", threading.Lock())

    with pytest.raises(tt.TrimtabError, match=r"argument `x` of scaled.* must be pickled.*lock"):
        scaled.submit(threading.Lock())
    with pytest.raises(tt.TrimtabError, match=r"result of .* must be pickled"):
        tt.task(lambda: threading.Lock())()
    with pytest.raises(tt.TrimtabError, match=r"ValueError: \('the reason'"):
        tt.task(fail)()


def test_mistakes_are_reported_as_at_home(cluster):
    negate = tt.task(lambda a: np.negative(a, out=a))
    with pytest.raises(tt.TrimtabError, match="read-only"):
        negate(np.ones(2))
    with pytest.raises(tt.TrimtabError, match="need a handle"):
        negate.options(updates="a").submit(np.ones(2))
    with pytest.raises(tt.TrimtabError, match="requires grad"):
        scaled(torch.ones(1, requires_grad=True))
    with pytest.raises(tt.DoesNotFit, match="cuda:7"):
        scaled.options(on="cuda:7")(1)


def test_cancelling(cluster, gate, tmp_path):
    running, handle = held.submit(gate, 1), tt.data([])
    append = tt.task(lambda log, x: log.append(x), updates="log")
    eventually(running.running, 60)
    append.submit(handle, running)
    waiting = tt.task(lambda log, x: (tmp_path / "ran").touch(), updates="log").submit(
        handle, running
    )
    later = [scaled.submit(waiting), append.submit(handle, 3)]
    assert waiting.cancel() and not running.cancel()
    assert cf.wait([waiting, running], 30, cf.FIRST_COMPLETED).done == {waiting}
    assert scaled(1) == 2  # The scheduler has heard by now.
    gate.open()
    assert [type(future.exception()) for future in later] == [cf.CancelledError] * 2
    with pytest.raises(cf.CancelledError):
        handle.get()
    assert handle._object == [1] and not (tmp_path / "ran").exists()


def test_a_cancelled_update_never_counts_however_close_the_race(cluster):
    add = tt.task(lambda a: np.add(a, 1, out=a), updates="a")
    for delay in range(20):
        array = np.zeros(1)
        handle = tt.data(array)
        future = add.submit(handle)
        cf.wait([future], delay / 500)
        cancelled = future.cancel()
        assert isinstance(scaled.submit(handle).exception(), cf.CancelledError) == cancelled
        with pytest.raises(cf.CancelledError) if cancelled else np.errstate():
            handle.get()
        assert array[0] == (not cancelled)


def test_asyncio_and_callbacks(cluster):
    async def main():
        loop = asyncio.get_running_loop()
        both = asyncio.wrap_future(scaled.submit(1)), loop.run_in_executor(cluster, abs, -3)
        return await asyncio.gather(*both)

    assert asyncio.run(main()) == [2, 3]
    answer = cf.Future()
    scaled.submit(1).add_done_callback(lambda done: answer.set_result(scaled(done)))
    assert answer.result(30) == 4


def test_modes_and_context_variables_reach_the_task(cluster):
    @tt.task(on="cpu")
    def modes(x):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), (x @ x).dtype

    x = torch.eye(2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert modes(x) == (False, False, torch.bfloat16)
    with torch.inference_mode():
        assert modes(x) == (False, True, torch.float32)
    assert modes(x) == (True, False, torch.float32)
    tenant = tt.task(lambda: TENANT.get())
    context = contextvars.copy_context()
    context.run(TENANT.set, "ada")
    assert (context.run(tenant), tenant()) == ("ada", "nobody")


@pytest.mark.parametrize("combine", ["concat", "sum", "mean", "function"])
def test_a_split_call_is_spread_and_joined(cluster, combine):
    reduce = {"sum": np.sum, "mean": np.mean}.get(combine, lambda x, axis: x)
    how = (lambda parts: (len(parts), np.hstack(parts))) if combine == "function" else combine
    task = tt.task(lambda x, by: reduce(x * by, axis=1), split={"x": 1}, combine=how)
    x = np.random.default_rng(0).random((3, 17))
    for result, parts in ((task(x, 2), 6), (task.submit(x, 2).result(), 1)):
        if combine == "function":
            assert result[0] == parts
            result = result[1]
        np.testing.assert_allclose(result, reduce(x * 2, axis=1))


def test_a_split_call_updates_a_file_in_place(cluster, tmp_path):
    field = np.memmap(tmp_path / "field", np.float32, "w+", shape=(5, 40), order="F")
    field[:] = np.arange(40)
    tt.task(lambda x: np.add(x, 1, out=x) is None or None, split={"x": 1}, updates="x")(field)
    assert (field == np.arange(1, 41)).all()


@pytest.mark.parametrize("storage", ["numpy", "memmap", "zarr", "zarr in memory", "hdf5"])
def test_a_stencil_is_not_spread(cluster, storage, tmp_path):
    @tt.task(split="x", updates="x", halo=1, periodic=True)
    def shift(x):
        x[1:] = np.array(x[:-1])

    x, path = np.arange(40.0), tmp_path / "x"
    if storage == "memmap":
        x.tofile(path)
        x = np.memmap(path, x.dtype)
    elif storage == "hdf5":
        with h5py.File(path, "w") as file, pytest.raises(tt.TrimtabError, match="`x`"):
            shift(file.create_dataset("x", data=x))
        return
    elif storage != "numpy":
        x = zarr.create_array(path if storage == "zarr" else {}, data=x)
    shift(x)
    shift.iterate(2, x)
    assert np.array_equal(x[...], np.roll(np.arange(40.0), 3))


def test_the_frames_of_pieces_are_joined(cluster):
    frame = tt.task(lambda x: pd.DataFrame({"n": x}), split="x")(np.arange(20))
    pd.testing.assert_frame_equal(frame, pd.DataFrame({"n": np.arange(20)}))


def test_batch_statistics_keep_a_call_whole(cluster):
    norm, x = torch.nn.BatchNorm1d(2, track_running_stats=False), torch.randn(12, 2)
    with torch.no_grad():
        torch.testing.assert_close(tt.task(lambda m, x: m(x), split="x")(norm, x), norm(x))


def test_work_that_holds_the_gil_runs_in_several_processes_at_once(cluster, tmp_path):
    @tt.task
    def spin(_):
        (tmp_path / f"pid-{os.getpid()}").touch()
        for _ in range(100_000):
            sum(range(20_000))
            if len(list(tmp_path.glob("pid-*"))) == 2:
                return os.getpid()

    assert len(set(spin.map(range(8))) - {None, os.getpid()}) == 2


def test_leaving_waits_and_leaves_nothing_on_the_cluster(client, workers):
    array = np.zeros(3)
    with tt.Cluster(client) as cluster:
        handle = tt.data(array)
        future = tt.task(lambda a: a.fill(4), updates="a").submit(handle)
    assert future.done() and array.sum() == 12
    eventually(lambda: not workers.scheduler.tasks)
    threads = client.run(lambda: [t.name for t in threading.enumerate() if "trimtab" in t.name])
    assert list(threads.values()) == [[], []]
    with pytest.raises(RuntimeError, match="after shutdown"):
        cluster.submit(abs, 1)


def test_finished_work_is_forgotten(cluster, workers):
    assert sum(scaled.map(range(30))) == 870
    tt.task(lambda a: a.fill(1), updates="a").submit(tt.data(array := np.zeros(2)))
    eventually(lambda: array.all() and not workers.scheduler.tasks)


def test_closing_the_client_fails_what_is_unfinished(workers, client, gate):
    with Client(workers, set_as_default=False) as other, tt.Cluster(other):
        future = held.submit(gate)
        eventually(future.running, 60)
        other.close()
        with pytest.raises(tt.TrimtabError, match="client is clos"):
            future.result(30)
    with pytest.raises(tt.TrimtabError, match="client that is closed"):
        tt.Cluster(other)
    with pytest.raises(tt.TrimtabError, match="not a LocalCluster"):
        tt.Cluster(workers)
    gate.open()

    def names(dask_worker):
        return [*dask_worker.plugins, *(thread.name for thread in threading.enumerate())]

    def leftovers():
        scheduler = workers.scheduler
        return [client.run(names), list(scheduler.plugins), list(scheduler.worker_plugins)]

    eventually(lambda: "trimtab" not in str(leftovers()), 60)


def test_what_a_body_keeps_does_not_reach_the_next_cluster(client):
    draws = iter(range(9))
    draw = tt.task(lambda: next(draws))
    for _ in range(3):
        with tt.Cluster(client):
            assert draw() == 0


def test_a_failure_that_nobody_asks_for_is_logged(client, caplog):
    with tt.Cluster(client):
        scaled.submit(refuse.submit())
        assert refuse.submit().exception().code == 7
    [message] = [text for text in caplog.messages if "nothing has asked" in text]
    assert "refuse() raised" in message and "more" not in message
