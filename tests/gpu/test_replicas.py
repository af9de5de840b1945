"""Handles on GPUs: staying, prefetching, eviction and write-back."""

import time

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import KEPT, UNIT, cards
from support import CARD, Counters, busy, eventually, floats, run, script

import trimtab as tt

pytestmark = pytest.mark.gpu


@tt.task(updates="x", on="cuda:0")
def bump(x):
    x += 1


@tt.task(on="cuda:0")
def first(x):
    return x[0].item()


def test_a_handle_moves_once_each_way():
    x, counters = floats(2), Counters()
    handle, home = tt.data(x), x.numpy()
    for _ in range(10):
        bump.submit(handle)
    assert first(handle) == 11
    assert x.is_cuda and home[0] == 1
    assert handle.get() is x and x.is_cpu and (home == 11).all()
    assert counters.h2d_bytes == 2 * UNIT
    assert 2 * UNIT <= counters.d2h_bytes < 2 * UNIT + 100
    assert cards.allocated(0) == 0


def test_get_discards_replicas_so_that_edits_are_seen():
    handle = tt.data(floats(1))
    assert first(handle) == 1
    handle.get().numpy()[:] = 5  # No version counter sees this.
    assert first(handle) == 5


def test_a_plain_argument_is_never_cached():
    x = floats(1)
    assert first(x) == 1
    x.numpy()[:] = 5
    assert first(x) == 5
    assert cards.allocated(0) == 0


@pytest.mark.two_gpus
def test_updates_follow_a_handle_across_devices():
    handle, places = tt.data(floats(1, 0.0)), ["cuda:0", "cuda:1", "cpu", "cuda:1", "cuda:0"]
    seen = []
    for on in places:
        bump.options(on=on).submit(handle)
        seen.append([first.options(on=reader).submit(handle) for reader in set(places)])
    assert [{f.result() for f in row} for row in seen] == [{1}, {2}, {3}, {4}, {5}]


def test_more_data_than_the_card_holds_is_evicted_and_written_back():
    tensors, counters = [floats(1, i) for i in range(12)], Counters()
    with tt.Runtime(gpus=1, gpu_memory=4 * UNIT):
        handles = [tt.data(tensor) for tensor in tensors]
        for _ in range(3):
            for handle in handles:
                bump.submit(handle)
    assert all((tensor == i + 3).all() for i, tensor in enumerate(tensors))
    assert cards.stats(0)["peak_bytes"] <= 4 * UNIT
    assert counters.ooms == 0


def test_evicting_what_was_only_read_copies_nothing_back():
    with tt.Runtime(gpus=1, gpu_memory=4 * UNIT):
        counters = Counters()
        futures = [first.submit(tt.data(floats(1, i))) for i in range(12)]
    assert [future.result() for future in futures] == list(range(12))
    assert counters.d2h_bytes < 1000


def test_a_dropped_handle_is_written_back_and_freed():
    x = floats(1)
    bump(tt.data(x))
    eventually(lambda: cards.allocated(0) == 0)
    assert (x == 2).all()


def test_closing_gives_all_memory_back():
    handle = tt.data(floats(4))
    with tt.Runtime(gpu_memory=16 * UNIT):
        bump(handle)
    assert torch.cuda.memory_reserved(0) <= KEPT
    assert torch.empty(CARD // 2, dtype=torch.uint8, device="cuda:0").is_cuda  # The cap is gone.


@pytest.mark.two_gpus
def test_overlapping_views_on_two_gpus_are_ordered():
    x = torch.zeros(6)
    left, right = tt.data(x[:4]), tt.data(x[2:])
    with tt.Runtime():
        for _ in range(3):
            bump.submit(left)
            bump.options(on="cuda:1").submit(right)
    assert x.tolist() == [3, 3, 6, 6, 3, 3]


def test_the_next_tasks_data_arrives_while_this_one_computes():
    counters, arrived = Counters(), []

    @tt.task(on="cuda:0")
    def work(x):
        busy(0.05)
        tt.synchronize()
        arrived.append(counters.h2d_bytes // UNIT)

    with tt.Runtime():
        for i in range(8):
            work.submit(tt.data(floats(1, i)))
    assert [got > done for done, got in enumerate(arrived, 1)][3:7] == [True] * 4


def test_copies_and_kernels_use_three_streams_and_never_spin():
    streams, counters = set(), Counters()

    @tt.task(on="cuda:0")
    def work(x):
        streams.add(torch.cuda.current_stream())
        busy(0.01)
        return x * x.sum().item(), x.cpu()

    list(work.map([floats(1)] * 3))
    from trimtab.backends.torch import cuda

    ours = cuda.card(0).streams()
    assert streams == {ours.compute}
    assert len({ours.compute, ours.copy_in.stream, ours.copy_out.stream}) == 3
    assert counters.spin_waits == 0


def test_a_future_is_done_only_when_its_kernels_are():
    start = time.monotonic()
    tt.task(lambda: busy(0.1), on="gpu")()
    assert time.monotonic() - start >= 0.1


def test_synchronize_waits_without_spinning():
    counters, start = Counters(), time.monotonic()
    busy(0.05)
    tt.synchronize()
    assert time.monotonic() - start >= 0.05
    assert counters.spin_waits == 0


def test_map_uploads_its_fixed_arguments_once():
    table, counters = floats(4), Counters()
    lookup = tt.task(lambda table, index: table[index].sum(), on="cuda:0")
    assert list(lookup.map(torch.arange(20).reshape(10, 2), table=table)) == [2] * 10
    assert 4 * UNIT <= counters.h2d_bytes < 4 * UNIT + 1000
    eventually(lambda: cards.allocated(0) == 0)


@pytest.mark.two_gpus
def test_both_gpus_are_used():
    @tt.task(on="gpu")
    def where(_):
        busy(0.01)
        return tt.device()

    assert set(where.map(range(16))) == {"cuda:0", "cuda:1"}


def test_a_failed_task_frees_its_memory_though_its_error_is_kept():
    @tt.task(on="cuda:0")
    def fail(x):
        doubled = x * 2
        raise KeyError(len(doubled))

    future = fail.submit(floats(4))
    assert isinstance(future.exception(), KeyError)
    eventually(lambda: cards.allocated(0) == 0)


def test_cancelled_tasks_free_their_memory():
    slow = tt.task(lambda x: busy(0.05), on="cuda:0")
    with tt.Runtime():
        futures = [slow.submit(floats(4)) for _ in range(8)]
        time.sleep(0.02)
        assert sum(future.cancel() for future in futures) >= 1
        assert first(floats(1)) == 1
        eventually(lambda: cards.allocated(0) == 0)


@pytest.mark.parametrize("inner_on", ["cpu", "cuda:0", "any"])
def test_a_gpu_task_can_call_a_task(inner_on):
    inner = tt.task(lambda x: x + 1, on=inner_on)
    outer = tt.task(lambda x: inner(inner(x * 2)), on="gpu")
    with tt.Runtime(cpus=1, gpus=1):
        futures = [outer.submit(torch.full((4,), float(i))) for i in range(8)]
    assert [future.result()[0] for future in futures] == [2 * i + 2 for i in range(8)]


def test_a_child_that_cannot_fit_beside_its_parent_is_refused_not_deadlocked():
    inner = tt.task(lambda x: tt.device(), on="gpu", page=False)
    with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
        with pytest.raises(tt.DoesNotFit):
            tt.task(lambda x: inner(floats(5)), on="gpu")(floats(5))
        assert tt.task(lambda x: inner.options(on="any")(floats(5)), on="gpu")(floats(5)) == "cpu"


def test_a_numpy_handle_serves_tasks_with_and_without_a_variant():
    scale = tt.task(lambda a: None, updates="a", on="gpu")
    scale.variant("cuda")(lambda a: a.mul_(2).numel())

    @tt.task(updates="a", on="gpu")
    def shift(a, t):
        a += t.sum().item()

    handle = tt.data(np.ones(3))
    for _ in range(2):
        scale.submit(handle)
        shift.submit(handle, torch.ones(1))
    assert handle.get().tolist() == [7, 7, 7]


@pytest.mark.two_gpus
def test_no_context_is_made_until_work_needs_one(tmp_path):
    source = """
        import os, pynvml, torch, trimtab as tt

        def contexts():
            pynvml.nvmlInit()
            cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(2)]
            running = map(pynvml.nvmlDeviceGetComputeRunningProcesses, cards)
            return [os.getpid() in [p.pid for p in processes] for processes in running]

        with tt.Runtime(gpus=2, gpu_memory="8MiB"):
            tt.task(torch.sum, on="cpu")(tt.data(torch.ones(2)))
            print(contexts())
            tt.task(lambda x: x * 2, on="cuda:1")(torch.ones(2))
        print(contexts())
    """
    assert run(script(tmp_path, source)).stdout == "[False, False]\n[False, True]\n"


@pytest.mark.emulator
@pytest.mark.parametrize("failures", [1, 3])
def test_a_write_back_that_runs_out_of_memory_loses_nothing(failures):
    @tt.task(updates="state", on="cuda:0")
    def thin(state):
        state["x"] = (state["x"] + 1)[:, ::2]  # Copying a view with gaps takes memory.

    values = torch.arange(512 * 512).reshape(512, 512)
    handle, counters = tt.data({"x": values.clone()}), Counters()
    thin(handle)
    emulator.fail_allocations(0, failures)
    assert torch.equal(handle.get()["x"], (values + 1)[:, ::2])
    assert counters.ooms == failures
