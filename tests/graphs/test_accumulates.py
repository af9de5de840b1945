"""Calls that only add to a handle run in any order and at once."""

import collections
import random
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import cards
from graph_tasks import Gate, either, on
from support import UNIT, Counters, floats

import trimtab as tt
from trimtab.devices import system
from trimtab.diagnosis import report


def _add(c, x, gate=None):
    c += x


def _double(c):
    c *= 2


add, double = either(_add, accumulates="c"), either(_double, updates="c")
first = either(lambda c: float(c.reshape(-1)[0]))
kinds = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["array", "tensor"])
pytestmark = pytest.mark.usefixtures("many_cores")


def meeting(parties, seen=None):
    """A task that adds, once that many of its calls are running."""
    barrier = threading.Barrier(parties, timeout=30)

    @tt.task(accumulates="c", cpus=1, on="cpu")
    def meet(c, x, gate=None):
        if seen is not None:
            seen.append(c)
        barrier.wait()
        c += x

    return meet


@kinds
def test_they_run_at_once_with_one_partial_sum_for_each_further_worker(wrap):
    total, seen = wrap(np.full((3, 2), 100.0).T), []
    with tt.Runtime(cpus=3, gpus=0):
        handle, meet = tt.data(total), meeting(3, seen)
        with Gate() as gate:
            for number in range(21):
                meet.submit(handle, number, gate)
        assert handle.get() is total and (total == 310).all()
    assert len(set(map(id, seen))) == 3
    assert {(type(c), c.dtype, np.asarray(c).strides) for c in seen} == {
        (type(total), total.dtype, (8, 16))
    }


def test_one_worker_needs_no_partial_sum():
    total, seen = np.zeros(2), []
    with tt.Runtime(cpus=1, gpus=0):
        handle, meet = tt.data(total), meeting(1, seen)
        for number in range(5):
            meet.submit(handle, number)
    assert all(c is total for c in seen) and (total == 10).all()


@pytest.mark.parametrize(
    ("empty", "item"),
    [(np.zeros(1), 1), (collections.Counter(), collections.Counter("a"))],
    ids=["array", "counter"],
)
def test_a_late_input_holds_up_no_other(empty, item):
    handle = tt.data(empty.copy())
    with Gate() as gate:
        late = add.submit(handle, item, gate)
        for future in [add.submit(handle, item) for _ in range(3)]:
            future.result(timeout=30)
        assert not late.done()
    assert handle.get()[0 if isinstance(empty, np.ndarray) else "a"] == 4


def test_they_keep_their_place_among_other_uses():
    with tt.Runtime(cpus=2, gpus=0):
        handle, meet, seen = tt.data(np.ones(2)), meeting(2), []
        with Gate() as gate:
            seen.append(tt.task(lambda c, gate: c[0]).submit(handle, gate))
            for _ in range(2):
                meet.submit(handle, 1), meet.submit(handle, 2)
                seen.append(first.submit(handle))
                meet.submit(handle, 3), meet.submit(handle, 4)
                double.submit(handle)
        assert [future.result() for future in seen] == [1, 4, 25]
        assert handle.get(keep=True)[0] == 64
        add(handle, 1)
        assert handle.get()[0] == 65


def test_a_call_may_add_to_several_handles_and_to_tiles():
    barrier = threading.Barrier(2, timeout=30)

    @tt.task(accumulates=("tiles", "count"), cpus=1)
    def spread(tiles, count, x):
        barrier.wait()
        count += 1
        for tile in tiles:
            tile += x

    with tt.Runtime(cpus=2, gpus=0):
        whole, count = tt.data(np.zeros(6)), tt.data(np.zeros((), int))
        grid = whole.tiles(2)
        for number in range(6):
            spread.submit(grid[number % 2 :], count, 1)
        assert whole.get().tolist() == [3, 3, 6, 6, 6, 6] and count.get() == 6


def test_one_that_also_reads_the_handle_keeps_its_turn():
    whole = tt.data(np.ones(4))
    tile = whole.tiles(2)[0]
    task = tt.task(lambda c, x: np.add(c, x[0], out=c).size, accumulates="c")
    with Gate() as gate:
        add.submit(tile, 1, gate)
        task.submit(tile, tile)
        task.submit(tile, whole)
    assert whole.get().tolist() == [8, 8, 1, 1]


def test_a_blocking_call_takes_a_plain_value_and_submit_does_not():
    total = np.zeros(2)
    add(total, 1)
    assert (total == 1).all()
    with pytest.raises(tt.TrimtabError, match="need a handle"):
        add.submit(total, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"accumulates": "d"}, "no parameter 'd'"), ({"accumulates": "c", "updates": "c"}, "both")],
)
def test_a_wrong_option_is_refused(options, words):
    with pytest.raises(tt.TrimtabError, match=words):
        tt.task(_add, **options)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_any_term_fails_the_handle_and_what_follows(failing):
    with tt.Runtime(cpus=2, gpus=0):
        handle, meet = tt.data(np.zeros(2)), meeting(2)
        futures = [meet.submit(handle, "text" if n == failing else 1) for n in range(2)]
        later = first.submit(handle)
        with pytest.raises(TypeError) as caught:
            handle.get()
        assert later.exception() is futures[failing].exception() is caught.value


def test_so_does_cancelling_one():
    handle = tt.data(np.zeros(2))
    with Gate() as gate:
        add.submit(handle, 1)
        assert add.submit(handle, 1, gate).cancel()
    with pytest.raises(CancelledError):
        handle.get()


def test_those_that_are_running_are_added_up_though_the_runtime_cancels_the_rest():
    total, started, go = np.zeros(2), threading.Barrier(3, timeout=30), threading.Event()

    @tt.task(accumulates="c", cpus=1)
    def slow(c):
        started.wait()
        go.wait(30)
        c += 1

    runtime, handle = tt.Runtime(cpus=2, gpus=0), tt.data(total)
    runtime.submit(slow, handle), runtime.submit(slow, handle)
    started.wait()
    other = runtime.submit(int)
    other.add_done_callback(lambda _: go.set())
    runtime.shutdown(cancel_futures=True)
    assert other.cancelled() and (total == 2).all()


def test_with_no_room_on_the_host_they_take_turns(monkeypatch):
    monkeypatch.setattr(system, "memory_headroom", lambda: 1 << 20)
    total, seen = np.zeros(3 << 20), []
    with tt.Runtime(cpus=2, gpus=0), Gate() as gate:
        handle, meet = tt.data(total), meeting(1, seen)
        for _ in range(4):
            meet.submit(handle, 1, gate)
    assert all(c is total for c in seen) and (total == 4).all()


@pytest.mark.parametrize("cpus", [1, 3])
def test_inside_a_task(cpus):
    @tt.task
    def nest():
        handle = tt.data(total := np.zeros(2))
        for number in range(10):
            add.submit(handle, number)
        return handle.get() is total and total[0]

    with tt.Runtime(cpus=cpus, gpus=0):
        assert [future.result() for future in [nest.submit() for _ in range(3)]] == [45] * 3


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_trace_has_them_side_by_side_between_the_other_uses(tmp_path, cpus):
    with tt.Runtime(cpus=cpus, gpus=0, trace=tmp_path / "trace"), Gate() as gate:
        handle, meet = tt.data(np.zeros(2)), meeting(cpus)
        for _ in range(2):
            for _ in range(6):
                meet.submit(handle, 1, gate)
            first.submit(handle)
    [analysis] = report.analyse_all([str(tmp_path / "trace")])
    names = [analysis.trace.texts[name].rpartition(".")[2] for name in analysis.trace.tasks.name]
    _, chain = analysis.graph.longest_chain(np.isin(names, ["meet", "<lambda>"]) * 1.0)
    assert [names[n] for n in chain if names[n] in ("meet", "<lambda>")] == ["meet", "<lambda>"] * 2
    assert (analysis.graph.ended >= 0).all()


@pytest.mark.gpu
class TestOnCards:
    @kinds
    @pytest.mark.emulator
    def test_one_card_adds_to_the_handle_itself_which_stays_there(self, wrap):
        handle, counters = tt.data(wrap(floats(1, 0.0).numpy())), Counters()
        for expected in (4, 8):
            for _ in range(4):
                on(add, 0).submit(handle, 1)
            assert on(first, 0).submit(handle).result() == expected
        assert (counters.h2d_bytes, counters.d2h_bytes) == (UNIT, 0)

    @kinds
    @pytest.mark.two_gpus
    def test_two_cards_each_keep_a_term(self, wrap):
        barrier, places = threading.Barrier(2, timeout=30), []

        def meet(c, x, gate):
            places.append((tt.device(), id(c)))
            if x < 2:
                barrier.wait()
            c += x

        task, handle = either(meet, accumulates="c"), tt.data(wrap(floats(1, 1.0).numpy()))
        with Gate() as gate:
            for number in range(12):
                on(task, number % 2).submit(handle, number, gate)
        assert (handle.get() == 67).all() and len({place for place, _ in places}) == 2
        assert cards.allocated(0) == cards.allocated(1) == 0

    @kinds
    @pytest.mark.emulator
    @pytest.mark.parametrize("after", range(6))
    def test_one_that_runs_out_of_memory_halfway_is_added_once(self, wrap, after):
        def twice(c, x, gate):
            c += x
            c += c * 0 + x

        task = either(twice, accumulates="c", on="gpu")
        handle = tt.data(wrap(floats(0.25, 0.0).numpy()))
        with Gate() as gate:
            for number in range(6):
                task.submit(handle, number, gate)
            for gpu in range(2):
                emulator.fail_allocations(gpu, after=2 * after + gpu)
        assert (handle.get() == 30).all()

    @kinds
    @pytest.mark.two_gpus
    @pytest.mark.parametrize("seed", range(5))
    def test_seeded_programs_under_eviction_give_the_plain_answer(self, wrap, seed):
        rng, make = random.Random(seed), either(lambda x: x % 5 + 1)
        plain, seen = [np.full(UNIT // 8, float(n)) for n in range(5)], []
        with tt.Runtime(cpus=3, gpu_memory=rng.choice([9, 40]) * UNIT):
            handles = [tt.data(wrap(each.copy())) for each in plain]
            for _ in range(60):
                (c, x), draw = rng.sample([0, 1, 2, 3, 4], 2), rng.random()
                c, x = (0, x or c) if draw < 0.5 else (c, x)
                where = {"on": rng.choice(["any", "cpu", "gpu", "cuda:0", "cuda:1"])}
                if draw < 0.85:
                    made = make.options(**where).submit(handles[x])
                    add.options(**where).submit(handles[c], made)
                    plain[c] += plain[x] % 5 + 1
                elif draw < 0.9:
                    double.options(**where).submit(handles[c])
                    plain[c] *= 2
                else:
                    seen.append((first.options(**where).submit(handles[c]), plain[c][0]))
            for handle, expected in zip(handles, plain, strict=True):
                np.testing.assert_array_equal(handle.get(), expected)
        assert [future.result() for future, _ in seen] == [expected for _, expected in seen]
