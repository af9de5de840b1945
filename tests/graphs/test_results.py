"""A result stays on its card for the tasks that have been submitted and take it."""

import gc
import random
import weakref
from collections import namedtuple
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import cards
from graph_tasks import Gate, either, on
from support import UNIT, Counters, floats, run, scratch, script

import trimtab as tt

pytestmark = pytest.mark.gpu

step = either(lambda x, gate=None: x + 1, on="cuda:0")
first = either(lambda x, gate=None: float(x.reshape(-1)[0]), on="cuda:0")
kinds = pytest.mark.parametrize("wrap", [lambda x: x, torch.Tensor.numpy], ids=["tensor", "array"])


def chain(x, links, gate):
    for _ in range(links):
        x = step.submit(x, gate)
    return x


@kinds
@pytest.mark.emulator
def test_a_chain_crosses_the_bus_once_each_way(wrap):
    x, counters = wrap(floats(1)), Counters()
    with Gate() as gate:
        last = chain(x, 10, gate)
    assert type(last.result()) is type(x) and (last.result() == 11).all()
    assert counters.h2d_bytes == counters.d2h_bytes == UNIT
    assert cards.allocated(0) == 0


@kinds
@pytest.mark.emulator
def test_a_future_that_is_held_has_a_host_copy_and_later_tasks_see_its_edits(wrap):
    counters = Counters()
    with Gate() as later:
        with Gate() as gate:
            held = step.submit(wrap(floats(1)), gate)
            early = first.submit(held)
            waiting = first.submit(held, later)
        assert early.result() == 2 and (held.result() == 2).all()
        assert (counters.h2d_bytes, counters.d2h_bytes) == (UNIT, UNIT)
        held.result()[...] = 7
        assert first.submit(held).result() == 7
    assert waiting.result() == 2


def test_a_future_that_only_a_callback_waits_for_gets_its_result():
    seen = []
    with tt.Runtime(), Gate() as gate:
        future = step.submit(floats(1), gate)
        future.add_done_callback(lambda done: seen.append(done.result()))
        first.submit(future)
        del future
    assert (seen[0] == 2).all()


def test_so_does_one_in_a_list_that_a_task_was_given():
    with Gate() as gate:
        futures = [step.submit(floats(1), gate)]
        end = tt.task(lambda xs: float(xs[0][0]), on="gpu").submit(futures)
    assert end.result() == 2 and (futures[0].result() == 2).all()


def test_and_one_that_is_weakly_held():
    with Gate() as later:
        with Gate() as gate:
            future = step.submit(floats(1), gate)
            early, _ = first.submit(future), first.submit(future, later)
            weak = weakref.ref(future)
            del future
        assert early.result() == 2 and (weak().result() == 2).all()


Pair = namedtuple("Pair", "low high")


@pytest.mark.emulator
def test_containers_views_and_odd_layouts_arrive_as_they_would_through_the_host():
    def make(x, gate=None):
        square = x.view(512, -1) * 2
        with torch.inference_mode():
            frozen = x + 1
        parts = Pair(square[:2], square.T), [square, square], (x * 1j).conj(), frozen
        return {"parts": parts, "wide": x[:1].clone().expand(9), "name": "n", "sum": x.sum()}

    def take(made):
        (low, high), (one, same), turned, frozen = made.pop("parts")
        weight = torch.ones((), device=frozen.device, requires_grad=True)
        (weight * frozen).sum().backward()
        facts = one is same, high.stride(), made["name"], made["wide"].shape
        return facts, low + 0, high + 0, turned.imag + 0, weight.grad, made["sum"] + 0

    x = torch.arange(UNIT // 4.0) % 8
    facts, *expected = tt.task(take, on="cuda:0")(tt.task(make, on="cuda:0")(x))
    counters = Counters()
    with Gate() as gate:
        made = tt.task(make, on="cuda:0").submit(x, gate)
        ends = [tt.task(take, on="cuda:0").submit(made) for _ in range(2)]
        del made
    for end in ends:
        assert end.result()[0] == facts
        torch.testing.assert_close(list(end.result()[1:]), expected)
    assert counters.h2d_bytes == UNIT


@pytest.mark.emulator
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_chain_needs_room_for_only_one_input_and_one_result(mode):
    counters = Counters()
    with tt.Runtime(gpu_memory=30 * UNIT), mode(), Gate() as gate:
        last = chain(floats(12), 4, gate)
    assert (last.result() == 5).all() and (counters.d2h_bytes, counters.ooms) == (12 * UNIT, 0)


def test_memory_that_the_body_keeps_and_reuses_is_not_the_results():
    kept = []

    @tt.task(on="cuda:0")
    def fill(x, value, after):
        kept[:] = kept or [torch.empty_like(x)]
        return kept[0].fill_(value)

    with Gate() as gate:
        one = fill.submit(floats(1), 1, gate)
        end = first.submit(one, first.submit(fill.submit(floats(1), 2, first.submit(one))))
        del one
    assert end.result() == 1


@kinds
def test_nor_is_that_of_a_handle_which_is_updated_next(wrap):
    def bump(x):
        x += 1
        return x

    handle, task = tt.data(wrap(floats(1, 0.0))), either(bump, updates="x", on="cuda:0")
    with Gate() as gate:
        ends = [first.submit(task.submit(handle), gate) for _ in range(3)]
        handle.get()
    assert [end.result() for end in ends] == [1, 2, 3]


def test_an_argument_that_is_returned_comes_back_as_itself():
    x = floats(1)
    with Gate() as gate:
        same = tt.task(lambda x, gate: x, on="gpu").submit(x, gate)
        end = first.submit(same)
    assert end.result() == 1 and same.result() is x


def test_a_results_kind_follows_the_first_array_as_before():
    add = either(lambda pair: pair[0] + torch.as_tensor(pair[1]), on="cuda:0")
    with Gate() as gate:
        end = add.submit([step.submit(np.ones(4), gate), torch.ones(4)])
        number = step.submit(either(lambda x, gate: x.sum(), on="gpu").submit(np.ones(4), gate))
    assert type(end.result()) is np.ndarray and (end.result() == 3).all()
    assert number.result() == 5 and type(number.result()) is np.float64


@kinds
@pytest.mark.emulator
def test_consumers_on_the_cpu_and_another_card_get_it_once_each(wrap):
    counters = Counters(0), Counters(1)
    with Gate() as gate:
        made = step.submit(wrap(floats(1)), gate)
        there = [on(first, 1).submit(made) for _ in range(3)]
        here = [first.options(on="cpu").submit(made, there) for _ in range(3)]
        del made
    assert [end.result() for end in there + here] == [2] * 6
    assert (counters[0].d2h_bytes, counters[1].h2d_bytes) == (UNIT, 0)


def test_a_plain_function_may_still_write_to_it_for_later_tasks():
    with tt.Runtime() as runtime, Gate() as gate:
        made = step.submit(floats(1), gate)
        end = first.submit(made, runtime.submit(lambda x: x.zero_().numel(), made))
        del made
    assert end.result() == 0


def test_a_consumer_that_must_be_cut_takes_its_rows_from_the_host():
    @tt.task(split="x", on="cuda:0")
    def hungry(x):
        scratch(8 * x.nbytes / UNIT, x.device)
        return x * 2

    with tt.Runtime(gpu_memory=16 * UNIT), Gate() as gate:
        end = hungry.submit(step.submit(floats(4), gate))
    assert (end.result() == 4).all()


@kinds
@pytest.mark.emulator
def test_results_that_overfill_the_card_are_evicted_and_come_back(wrap):
    with tt.Runtime(gpu_memory=10 * UNIT), Gate() as later:
        with Gate() as gate:
            made = [step.submit(wrap(floats(2, float(n))), gate) for n in range(7)]
            early = [first.submit(each) for each in made]
            ends = [first.submit(each, later) for each in made]
            del made
        assert [end.result() for end in early] == [1, 2, 3, 4, 5, 6, 7]
    assert [end.result() for end in ends] == [1, 2, 3, 4, 5, 6, 7]


@kinds
@pytest.mark.emulator
@pytest.mark.parametrize("after", range(8))
def test_running_out_of_memory_at_any_allocation_changes_nothing(wrap, after):
    view = either(lambda x: x.reshape(-1), on="any")
    with Gate() as gate:
        last = chain(view.submit(chain(wrap(floats(1)), 2, gate)), 2, gate)
        emulator.fail_allocations(0, after=after)
    assert (last.result() == 5).all()


def test_failed_and_cancelled_consumers_leave_it_to_the_others_and_then_free_it():
    with tt.Runtime():
        with Gate() as gate:
            made = step.submit(floats(1), gate)
            failed = tt.task(lambda x: 1 / 0, on="cuda:0").submit(made)
            cancelled = step.submit(made)
            follower, end = step.submit(cancelled), first.submit(step.submit(made))
            del made
            assert cancelled.cancel()
        assert end.result() == 3 and type(failed.exception()) is ZeroDivisionError
        assert type(follower.exception()) is CancelledError
        gc.collect()
        assert cards.allocated(0) == 0


@kinds
def test_a_consumer_that_writes_to_it_fails_and_no_other_reads_what_it_wrote(wrap):
    with Gate() as later:
        with Gate() as gate:
            made = step.submit(wrap(floats(1)), gate)
            writer = either(lambda x: x.zero_().numel(), on="cuda:0").submit(made)
            reader = first.submit(made, later)
            del made
        with pytest.raises(tt.TrimtabError, match="wrote to `x`"):
            writer.result()
    assert reader.exception() is writer.exception()


@pytest.mark.emulator
def test_a_broken_card_fails_the_consumers_of_what_only_it_had(tmp_path):
    source = """
        import concurrent.futures, pytest, torch, trimtab as tt, trimtab_emulator as emulator

        make = tt.task(lambda x, gate: x + 1, on="cuda:0")
        read = tt.task(lambda x, gate=None: float(x[0]))
        gate, later = concurrent.futures.Future(), concurrent.futures.Future()
        held, dropped = (make.submit(torch.ones(4), gate) for _ in range(2))
        early = read.options(on="cuda:0").submit(dropped, held)
        safe, lost = read.submit(held, later), read.submit(dropped, later)
        del dropped
        gate.set_result(None)
        early.result()
        emulator.fail_kernels(0, "illegal_address")
        with pytest.raises(torch.AcceleratorError):
            make(torch.ones(4), None)
        later.set_result(None)
        assert safe.result() == 2
        assert isinstance(lost.exception(), torch.AcceleratorError)
    """
    run(script(tmp_path, source, card="8MiB", gpus=2))


@pytest.mark.two_gpus
@pytest.mark.parametrize("seed", range(6))
def test_seeded_graphs_of_futures_give_the_plain_answer(seed):
    def mix(parts, weight):
        return (sum(parts) + weight) % 1009

    rng, task = random.Random(seed), either(mix)
    wrap = rng.choice([np.asarray, torch.from_numpy])
    plain = [np.arange(UNIT // 8) % (n + 2) for n in range(2)]
    with tt.Runtime(gpu_memory=rng.choice([8, 40]) * UNIT):
        futures = dict(enumerate(map(wrap, plain)))
        for number in range(2, 50):
            taken = rng.choices(list(futures), k=rng.randint(1, 3))
            where = rng.choice(["any", "cpu", "gpu", "cuda:0", "cuda:0", "cuda:1"])
            futures[number] = task.options(on=where).submit([futures[n] for n in taken], number)
            plain.append(mix([plain[n] for n in taken], number))
            if len(futures) > 4:
                del futures[rng.choice(taken)]
            if rng.random() < 0.05:
                futures[number].result()
        for number in futures.keys() - {0, 1}:
            np.testing.assert_array_equal(futures[number].result(), plain[number])


STORING = {
    "itself": lambda state, new: state.update(u=new),
    "a view": lambda state, new: state.update(u=new[:]),
    "in a tuple": lambda state, new: state.update(u=(new,)),
}


@kinds
@pytest.mark.parametrize("store", STORING.values(), ids=STORING)
@pytest.mark.parametrize("is_handle", [False, True])
def test_an_object_that_stores_what_it_read_gets_a_copy(wrap, store, is_handle):
    def advance(state):
        state["u"][0][...] += 100

    state = tt.data({"u": wrap(torch.zeros(1, 2))})
    with Gate() as late:
        with Gate() as gate:
            new = step.submit(wrap(torch.zeros(1, 2)), gate)
            new = tt.data(wrap(torch.ones(1, 2))) if is_handle else new
            either(store, updates="state", on="cuda:0").submit(state, new)
            reader = first.submit(new, late)
            last = either(advance, updates="state", on="cuda:0").submit(state)
        last.result()
    assert reader.result() == 1 and (state.get()["u"][0] == 101).all()


def test_so_does_a_tensor_that_takes_its_memory():
    target = tt.data(torch.zeros(2))
    with Gate() as late:
        with Gate() as gate:
            new = step.submit(torch.zeros(2), gate)
            either(lambda x, y: setattr(x, "data", y), updates="x", on="cuda:0").submit(target, new)
            reader = first.submit(new, late)
            last = either(lambda x: x.add_(100).numel(), updates="x", on="cuda:0").submit(target)
        last.result()
    assert reader.result() == 1 and (target.get() == 101).all()
