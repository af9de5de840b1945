"""Ordering by reads and updates of handles."""

import concurrent.futures as cf
import threading
import time
import types

import numpy as np
import pytest
import torch
from support import eventually

import trimtab as tt

pytestmark = pytest.mark.usefixtures("many_cores")


@tt.task(updates="x")
def affine(x, scale, shift, delay=0.0):
    old = x * 1
    time.sleep(delay)
    x[...] = old * scale + shift


@tt.task
def total(x, delay=0.0):
    time.sleep(delay)
    return float(x.sum())


def test_readers_and_writers_keep_program_order():
    array = np.ones(2)
    handle = tt.data(array)
    affine.submit(handle, 2, 0, delay=0.03)
    seen = total.submit(handle, delay=0.03)
    affine.submit(handle, 1, 5)
    assert handle.get() is array
    assert (seen.result(), array.tolist()) == (4, [7, 7])


def test_readers_run_together():
    barrier, handle = threading.Barrier(3), tt.data(np.ones(1))
    meet = tt.task(lambda x: barrier.wait(10))
    with tt.Runtime(cpus=3):
        futures = [meet.submit(handle) for _ in range(3)]
    assert {future.result() for future in futures} == {0, 1, 2}


def test_the_caller_may_edit_after_get():
    state = {"x": np.ones(1)}
    handle, read = tt.data(state), tt.task(lambda s: sum(float(v.sum()) for v in s.values()))
    assert read(handle) == 1
    handle.get()["y"] = np.ones(2)
    assert read(handle) == 3


def test_a_result_is_not_changed_by_later_updates():
    for x in (np.zeros(3), torch.zeros(3)):
        handle = tt.data(x)
        whole, part = tt.task(lambda x: x)(handle), tt.task(lambda x: {"head": x[:2]})(handle)
        affine(handle, 1, 1)
        assert (whole.sum(), part["head"].sum(), handle.get().sum()) == (0, 0, 3)


def test_two_handles_on_one_object_are_one():
    array = np.ones(1)
    affine.submit(tt.data(array), 2, 0, delay=0.03)
    affine.submit(tt.data(array), 1, 1)
    assert tt.data(array).get().tolist() == [3]


@pytest.mark.parametrize("second", [lambda a: a[1:], lambda a: a[::-1], torch.from_numpy])
def test_overlapping_views_are_ordered(second):
    array = np.ones(4)
    one, other = tt.data(array[:3]), tt.data(second(array))
    affine.submit(one, 10, 0, delay=0.03)
    affine.submit(other, 1, 1, delay=0.01)
    affine.submit(one, 2, 0)
    one.get()
    assert array[1:3].tolist() == [22, 22]


def test_get_waits_for_updates_through_an_overlapping_handle():
    array = np.zeros(4)
    whole, part = tt.data(array), tt.data(array[:2])
    affine.submit(part, 1, 1, delay=0.05)
    assert whole.get().sum() == 2


@pytest.mark.parametrize("matrix", [np.zeros((4, 4)), torch.zeros(4, 4)])
def test_disjoint_tiles_of_one_matrix_run_together(matrix):
    barrier = threading.Barrier(2)
    left, right = tt.data(matrix[:, :2]), tt.data(matrix[:, 2:])

    @tt.task(updates="x", on="cpu")
    def write(x):
        barrier.wait(10)
        x += 1
        barrier.wait(10)

    @tt.task(on="cpu")
    def read(x):
        barrier.wait(10)
        barrier.wait(10)

    with tt.Runtime(cpus=2):
        futures = [write.submit(left), read.submit(right)]
    assert [future.result() for future in futures] == [None, None]


def test_a_failed_update_fails_later_tasks_and_get():
    array = np.ones(2)
    handle, other = tt.data(array), tt.data(np.ones(1))
    before = total.submit(handle, delay=0.02)
    failed = affine.submit(handle, "no number", 0)
    after, unrelated = total.submit(handle), total.submit(other)
    assert after.exception() is failed.exception()
    assert (before.result(), unrelated.result()) == (2, 1)
    for _ in range(2):
        with pytest.raises(TypeError):
            handle.get()
    assert total(tt.data(array)) == 2  # A new handle starts afresh.


def test_a_failed_reader_harms_nobody():
    handle = tt.data(np.ones(1))
    tt.task(lambda x: 1 / 0).submit(handle)
    affine.submit(handle, 2, 0)
    assert handle.get().tolist() == [2]


def test_a_blocking_call_that_fails_leaves_its_handle_usable():
    handle = tt.data(np.ones(1))
    with pytest.raises(TypeError):
        affine(handle, "no number", 0)
    assert total(handle) == 1


def test_a_cancelled_update_keeps_its_place():
    gate, handle = threading.Event(), tt.data(np.ones(1))
    reader = tt.task(lambda x: gate.wait(10) and float(x[0])).submit(handle)
    eventually(reader.running)
    update = affine.submit(handle, 2, 0)
    later = total.submit(handle)
    assert update.cancel()
    gate.set()
    assert reader.result() == 1
    assert isinstance(later.exception(), cf.CancelledError)


def test_a_handle_passes_between_runtimes():
    handle = tt.data(np.ones(1))
    with tt.Runtime(cpus=1) as outer:
        affine.submit(handle, 2, 0, delay=0.03)
        with tt.Runtime(cpus=1):
            affine.submit(handle, 1, 1, delay=0.01)
        outer.submit(affine, handle, 10, 0)
    assert handle.get().tolist() == [30]


def test_a_list_of_handles_can_be_updated():
    handles = [tt.data(np.zeros(1)) for _ in range(3)]

    @tt.task(updates="tiles")
    def number(tiles):
        for index, tile in enumerate(tiles):
            tile += index

    number.submit(handles)
    assert [handle.get()[0] for handle in handles] == [0, 1, 2]


def test_a_result_is_not_part_of_a_handles_object():
    state = tt.data({"log": [1], "w": np.ones(1)})
    log = tt.task(lambda s: s["log"])(state)
    boxed = tt.task(lambda s: types.SimpleNamespace(w=s["w"]))(state)
    tt.task(lambda s: (s["log"].append(2), s["w"].fill(5)), updates="s")(state)
    assert (log, boxed.w[0]) == ([1], 1)


def test_a_task_may_make_handles_on_parts_of_its_argument():
    @tt.task(updates="x")
    def by_halves(x):
        for part in (x[:2], x[2:], x):
            affine.submit(tt.data(part), 2, 1, delay=0.01)

    handle = tt.data(np.zeros(4))
    with tt.Runtime(cpus=2):
        by_halves.submit(handle)
        affine.submit(handle, 10, 0)
    assert handle.get().tolist() == [30] * 4


def test_leaving_a_map_early_applies_only_the_updates_that_were_asked_for():
    handle = tt.data(np.zeros(1))
    for index, _ in enumerate(affine.map(range(1, 99), x=handle, scale=1)):
        if index == 2:
            break
    assert handle.get().tolist() == [1 + 2 + 3]
