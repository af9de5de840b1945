"""`get(keep=True)` gives a copy to read, and leaves the handle's data where it is."""

import copy
import threading
import time

import numpy as np
import pytest
import torch
import xarray
import zarr
from graph_tasks import Gate, either, on
from support import UNIT, Counters, floats
from torch import nn

import trimtab as tt


def _bump(x, gate=None):
    x += 1


bump = either(_bump, updates="x")
kinds = pytest.mark.parametrize("wrap", [lambda x: x, torch.Tensor.numpy], ids=["tensor", "array"])


@kinds
@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("blocking", [False, True])
def test_a_loop_that_reads_its_state_uploads_it_once(wrap, blocking):
    x, counters, copies = wrap(floats(1, 0.0)), Counters(), []
    handle, task = tt.data(x), on(bump, 0)
    for _ in range(8):
        (task if blocking else task.submit)(handle)
        copies.append(handle.get(keep=True))
    assert (counters.h2d_bytes, counters.d2h_bytes) == (UNIT, 8 * UNIT)
    for count, each in enumerate(copies, 1):
        assert type(each) is type(x) and (np.asarray(each) == count).all()
        each[...] = -1
    assert handle.get() is x and (x == 8).all()


@kinds
def test_on_the_cpu_and_before_any_task_it_is_a_copy_too(wrap):
    handle = tt.data(wrap(torch.zeros(4)))
    before = handle.get(keep=True)
    bump.options(on="cpu").submit(handle)
    after = handle.get(keep=True)
    bump.options(on="cpu")(handle)
    assert (before.sum(), after.sum(), handle.get().sum()) == (0, 4, 8)


def test_it_does_not_wait_for_readers():
    handle = tt.data([])
    tt.task(lambda x: x.append(1), updates="x").submit(handle)
    with Gate() as gate:
        reader = tt.task(lambda x, gate: len(x)).submit(handle, gate)
        assert handle.get(keep=True) == [1]
    assert reader.result() == 1


@pytest.mark.gpu
def test_a_model_stays_on_its_card_and_its_copy_is_a_whole_one_on_the_host():
    @tt.task(updates=("model", "optimizer"), on="cuda:0")
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    plain, x = copy.deepcopy(model), torch.randn(8, 4)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, plain)]
    handles = tt.data(model), tt.data(optimizers[0])
    for _ in range(8):
        step(*handles, x)
        step.__wrapped__(plain, optimizers[1], x)
        seen = handles[0].get(keep=True)
        assert model[0].weight.is_cuda and seen[2].weight is seen[0].weight
        torch.testing.assert_close(seen.state_dict(), plain.state_dict())
        torch.testing.assert_close(seen[0].weight.grad, plain[0].weight.grad)
    state = handles[1].get(keep=True).state_dict()["state"]
    torch.testing.assert_close(state, optimizers[1].state_dict()["state"])


@pytest.mark.gpu
def test_it_shows_the_entries_that_a_variant_has_replaced():
    def advance(state):
        state["u"], state["steps"] = state["u"] * 2, state["steps"] + 1

    handle = tt.data({"u": np.ones(4), "steps": 0})
    for steps in (1, 2):
        either(advance, updates="state", on="gpu").submit(handle)
        seen = handle.get(keep=True)
        assert type(seen["u"]) is np.ndarray and (seen["u"][0], seen["steps"]) == (2**steps, steps)


@kinds
@pytest.mark.gpu
def test_another_thread_sees_whole_updates_while_the_data_is_evicted_and_moves(wrap):
    seen, stop = [], threading.Event()
    with tt.Runtime(gpu_memory=6 * UNIT):
        handles = [tt.data(wrap(floats(2, 0.0))) for _ in range(4)]
        bump.submit(handles[0])

        def watch():
            while not stop.is_set():
                values = handles[0].get(keep=True)
                seen.append((float(values.min()), float(values.max())))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            for step in range(12):
                task = bump.options(on=("cuda:0", "cuda:0", "cpu")[step % 3])
                [task.submit(handle) for handle in handles][-1].result()
        finally:
            stop.set()
            watcher.join()
        assert (handles[0].get(keep=True) == 13).all()
    assert seen == sorted(seen) and all(low == high for low, high in seen)


def test_a_task_that_updates_two_tiles_is_seen_whole_or_not_at_all():
    @tt.task(updates=("a", "b"))
    def move(a, b):
        a -= 1
        b += 1

    whole, seen = tt.data(np.zeros(2)), []
    tiles = whole.tiles(1)
    watcher = threading.Thread(target=lambda: seen.append(whole.get(keep=True)))
    with Gate() as gate:
        bump.submit(tiles[0], gate)
        bump.submit(tiles[1])
        watcher.start()
        time.sleep(0.2)  # So that it is usually waiting by now. The answer is the same if not.
        move.submit(*tiles)
    watcher.join()
    assert seen[0].sum() == 2


@pytest.mark.parametrize("is_tiled", [False, True])
def test_another_thread_sees_whole_updates_while_the_program_takes_its_object_back(is_tiled):
    handle, seen, stop = tt.data(np.zeros(1 << 19)), [], threading.Event()
    target = handle.tiles(1 << 19)[0] if is_tiled else handle

    def watch():
        while not stop.is_set():
            seen.append(np.ptp(handle.get(keep=True)))

    (watcher := threading.Thread(target=watch)).start()
    try:
        while len(seen) < 60 and watcher.is_alive():
            bump.options(on="cpu").submit(target).result()
            target.get()
    finally:
        stop.set()
        watcher.join()
    assert len(seen) >= 60 and not any(seen)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_labelled", [False, True])
def test_the_copy_of_a_file_does_not_follow_it(tmp_path, is_nested, is_labelled):
    xarray.Dataset({"u": ("x", np.ones(4))}).to_zarr(tmp_path / "f", consolidated=False)
    source = file = zarr.open_array(tmp_path / "f" / "u", mode="r+")
    if is_labelled:
        source = xarray.open_zarr(tmp_path / "f", chunks=None, consolidated=False).u
    copied = tt.data({"u": source} if is_nested else source).get(keep=True)
    file[:] = 2
    assert (np.asarray(copied["u"] if is_nested else copied) == 1).all()


def test_a_failed_update_is_raised():
    handle = tt.data(np.zeros(4))
    tt.task(lambda x: 1 / 0, updates="x").submit(handle)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            handle.get(keep=True)


def test_what_cannot_be_copied_is_refused_and_the_handle_stays_usable():
    handle = tt.data({"lock": threading.Lock(), "count": 0})
    task = tt.task(lambda x: x.update(count=x["count"] + 1), updates="x")
    task.submit(handle)
    with pytest.raises(tt.TrimtabError, match="cannot copy this dict"):
        handle.get(keep=True)
    task.submit(handle)
    assert handle.get()["count"] == 2


def test_a_task_may_use_it_even_on_one_worker():
    outer = tt.data(np.zeros(4))

    @tt.task
    def nest():
        own = tt.data(np.zeros(4))
        bump.submit(own)
        return own.get(keep=True) + outer.get(keep=True)

    with tt.Runtime(cpus=1, gpus=0):
        bump.submit(outer)
        future = nest.submit()
        outer.get(keep=True)
        assert (future.result() == 2).all()
    assert (outer.get(keep=True) == 1).all()


def test_and_while_its_runtime_is_closing():
    handle, runtime = tt.data(np.zeros(4)), tt.Runtime(gpus=0)
    with Gate() as gate:
        runtime.submit(bump, handle)
        future = runtime.submit(tt.task(lambda gate: handle.get(keep=True)), gate)
        runtime.shutdown(wait=False)
    assert (future.result() == 1).all()
