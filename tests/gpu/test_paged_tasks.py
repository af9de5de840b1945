"""Tasks that need more than their card has, against the same code with room to spare."""

import copy

import pytest
import torch
from cards import CARD, UNIT, cards
from support import (
    Counters,
    MiB,
    eventually,
    floats,
    home,
    messages,
    plain_or_handle,
    run,
    scratch,
    script,
)
from torch import nn

import trimtab as tt
from trimtab import pager
from trimtab.backends.torch import paging
from trimtab.trace import reading

pytestmark = pytest.mark.gpu

ROOM = 8
#: A layer of this width has half a unit of weights.
WIDTH = 256
HIDDEN = UNIT // (8 * WIDTH)


@pytest.fixture(autouse=True)
def few_threads():
    """The emulator's kernels sum in an order that depends on their thread's limit."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def small_card(**options):
    return tt.Runtime(gpus=1, gpu_memory=ROOM * UNIT, **options)


def network(units):
    pairs = [(nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)) for _ in range(units)]
    return nn.Sequential(
        *(part for a, b in pairs for part in (a, nn.Tanh(), b, nn.LayerNorm(WIDTH)))
    )


@torch.no_grad()
def predict(model, x):
    return model(x)


def by_hand(model, x):
    return predict(copy.deepcopy(model).cuda(0), x.cuda(0)).cpu()


def step(model, optimizer, x):
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def hoard(x, units):
    """Adds one, and then holds that many units at once, though no operator needs more than one."""
    x += 1
    held = [scratch(1, x.device).fill_(n) for n in range(units)]
    return sum(int(each[-1]) for each in held)


def counted(function, runs, **options):
    """The task, which notes each start of its body where no rollback reaches."""
    note = runs.append
    task = tt.task(function, **options)
    task.variant("cuda")(lambda *args: (note(tt.device()), function(*args))[1])
    return task


class TestAModelBiggerThanTheCard:
    @plain_or_handle
    def test_it_runs_with_the_same_bits_and_says_so_once(self, wrap, caplog):
        model, x = network(12), torch.randn(4, WIDTH)
        expected, weights = by_hand(model, x), copy.deepcopy(model.state_dict())
        with small_card():
            task, given = tt.task(predict, on="gpu"), wrap(model)
            estimate = task.estimate(given, x)
            assert (estimate.how, estimate.device, estimate.fits) == ("paged", "cuda:0", False)
            counters = Counters()
            for _ in range(3):
                assert torch.equal(task(given, x), expected)
            assert task.estimate(given, x).seconds > 0
            home(given)
        assert cards.allocated(0) == 0
        assert counters.h2d_bytes < 3 * 13 * UNIT and counters.d2h_bytes < UNIT
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        [message] = messages(caplog)
        assert "predict() is paged" in message and f"room for {ROOM * UNIT // MiB} MiB" in message

    def test_being_paged_is_not_taken_for_a_change_of_the_model(self):
        """Its replica would be made anew, and after two such runs it would be moved instead."""
        model, x = network(12), torch.randn(4, WIDTH)
        task = tt.task(lambda own, x: (predict(own, x).shape, id(own))[1], on="gpu")
        with small_card():
            handle = tt.data(model)
            replicas = {task(handle, x) for _ in range(4)}
            assert len(replicas) == 1 and model[0].weight.is_cpu

    def test_a_full_host_leaves_the_cpu_or_a_refusal(self):
        pager._limits.append(lambda: (0, "the test's limit"))
        try:
            model, x = network(12), torch.randn(4, WIDTH)
            task = tt.task(lambda model, x: predict(model, x).device.type)
            with small_card():
                assert task(model, x) == "cpu"
                with pytest.raises(tt.DoesNotFit, match="no more can be paged"):
                    task.options(on="gpu")(model, x)
        finally:
            pager._limits.pop()

    def test_page_false_refuses_or_uses_the_cpu(self):
        model, x = network(9), torch.randn(4, WIDTH)
        with small_card():
            task = tt.task(lambda model, x: tt.device(), page=False)
            assert (task.estimate(model, x).how, task(model, x)) == ("cpu", "cpu")
            assert task.options(on="gpu").estimate(model, x).how is None
            with pytest.raises(tt.DoesNotFit, match="page=False rules out paging"):
                task.options(on="gpu")(model, x)
        with pytest.raises(tt.TrimtabError, match="use True or False"):
            tt.task(predict, page="no")

    def test_rows_pass_through_it_together(self):
        model, x, sizes = network(12), torch.randn(64, WIDTH), []
        expected, note = by_hand(model, x), sizes.append
        task = tt.task(lambda model, x: note(len(x)) or predict(model, x), split="x", on="gpu")
        with small_card():
            assert torch.equal(task(model, x), expected)
        assert sizes == [64]

    def test_they_are_cut_where_an_operator_is_too_big(self):
        model, x = network(9), torch.randn(16, WIDTH)

        @tt.task(split="x", on="gpu")
        def wide(model, x):
            scratch(len(x), x.device).add_(1)
            return predict(model, x)

        expected = by_hand(model, x)
        with small_card():
            torch.testing.assert_close(wide(model, x), expected, rtol=1e-3, atol=1e-3)

    def test_it_waits_for_a_neighbour_and_then_does_without(self, caplog):
        model, x = network(12), torch.randn(4, WIDTH)
        expected = by_hand(model, x)
        torch.cuda.empty_cache()
        with tt.Runtime(gpus=1):
            cards.occupy(0, CARD - ROOM * UNIT)
            task = tt.task(predict, on="gpu", wait=0.2)
            assert task.estimate(model, x).how == "wait"
            assert torch.equal(task(model, x), expected)
            assert ["waiting" in m for m in messages(caplog)] == [True, False]
            cards.occupy(0, 0)
            assert task.estimate(model, x).how == "whole"
            assert torch.equal(task(model, x), expected)

    def test_the_trace_shows_it(self, tmp_path):
        with small_card(trace=str(tmp_path / "run.trace")):
            tt.task(predict, on="gpu")(network(12), torch.randn(4, WIDTH))
        trace = reading.read(str(tmp_path / "run.trace"))
        assert trace.paging.task.tolist() == [1] and trace.paging.upload_bytes[0] >= 4 * UNIT
        assert trace.number("page") in trace.events.kind


class TestWorkingMemoryBiggerThanTheCard:
    def test_it_is_paged_and_later_calls_do_not_fail_first(self):
        runs = []
        with small_card():
            task = counted(lambda x: hoard(x.clone(), 12), runs, on="gpu")
            assert task(torch.ones(1)) == sum(range(12))
            runs.clear()
            assert task(torch.ones(1)) == sum(range(12))
        assert runs == ["cuda:0"]

    def test_its_peak_is_not_mistaken_for_that_of_a_run_that_fits(self):
        task = tt.task(lambda x: hoard(x.clone(), int(x[x > 0].sum())), on="gpu")
        x = torch.tensor([12.0])
        with small_card():
            task(x)
        with tt.Runtime(gpus=1):
            assert task.estimate(x).source == "unknown"
            task(x)
            assert task.estimate(x).peak_bytes >= 12 * UNIT

    def test_a_nested_task_can_have_what_its_parent_holds(self):
        inner = tt.task(lambda x: (tt.device(), hoard(x.clone(), 4)), on="gpu")
        outer = tt.task(lambda big: (inner(torch.ones(1)), int(big[0][0])), on="gpu")
        with small_card():
            assert outer([floats(1, 7.0) for _ in range(6)]) == (("cuda:0", 6), 7)


class TestUpdates:
    @pytest.mark.parametrize("wrap", [lambda x: x, tt.data], ids=["plain", "handles"])
    def test_training_at_twice_the_card_takes_each_step_once(self, wrap):
        model, x, runs = network(4), torch.randn(4, WIDTH), []
        twin = copy.deepcopy(model).cuda(0)
        its_optimizer = torch.optim.Adam(twin.parameters())
        with torch.autograd.set_multithreading_enabled(False):
            losses = [step(twin, its_optimizer, x.cuda(0)) for _ in range(3)]
        expected = twin.cpu().state_dict()
        del its_optimizer
        optimizer = torch.optim.Adam(model.parameters())
        with small_card():
            task = counted(step, runs, updates=("model", "optimizer"), on="gpu")
            given = wrap(model), wrap(optimizer)
            assert [task(*given, x) for _ in range(3)] == losses
        assert runs == ["cuda:0"] * 3
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
        assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())

    @pytest.mark.parametrize("rows", [2, 16])
    def test_gradients_of_a_model_bigger_than_the_card(self, rows):
        """Sixteen rows need pieces too."""

        def backward(model, x):
            scratch(len(x), x.device).add_(1)
            (model(x) - x).square().mean().backward()

        model, x = network(9), torch.randn(rows, WIDTH)
        twin = copy.deepcopy(model)
        backward(twin, x)
        with small_card():
            tt.task(backward, split="x", updates="model", combine="mean", on="gpu")(model, x)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)

    @pytest.mark.parametrize(
        ("page", "host_room", "snapshots"), [(True, None, 0), (True, 0, 1), (False, None, 1)]
    )
    def test_paging_stands_in_for_the_snapshot(self, page, host_room, snapshots, monkeypatch):
        if host_room is not None:
            monkeypatch.setattr(paging, "host_room", lambda: host_room)
        handle = tt.data([floats(1) for _ in range(7)])
        task = tt.task(lambda xs: len([x.add_(1) for x in xs]), updates="xs", page=page)
        with tt.Runtime(gpus=1, gpu_memory=int(8.5 * UNIT)):
            task.options(on="gpu")(handle)
            counters = Counters()
            task(handle)
            assert counters.d2h_bytes // (7 * UNIT) == snapshots
        assert all((x == 3).all() for x in handle.get())

    def test_a_sudden_need_of_a_tight_update_damages_nothing(self, caplog):
        handle, runs = tt.data(floats(2)), []
        with small_card():
            task = counted(lambda x, n: hoard(x, *n), runs, updates="x")
            task.options(on="gpu")(handle, [5])
            assert task(handle, [12]) == sum(range(12))
        assert runs == ["cuda:0"] * 2 and (handle.get() == 3).all()
        [message] = messages(caplog)
        assert "is paged to host memory: it ran out of memory" in message

    def test_one_that_cannot_be_undone_needs_no_second_run(self):
        class Tally:
            count = 0

        @tt.task(updates="tally", on="gpu")
        def count(tally, x):
            tally.count += 1
            return hoard(x.clone(), 12)

        tally = Tally()
        with small_card():
            assert (count(tally, torch.ones(1)), tally.count) == (sum(range(12)), 1)

    @pytest.mark.parametrize("on", ["gpu", "any"])
    def test_an_operator_too_big_for_the_card(self, on):
        handle = tt.data(floats(2))
        task = tt.task(lambda x: int(x.add_(1).repeat(5).max()), updates="x", on=on)
        with small_card():
            tt.task(lambda x: x.add_(1).dim(), updates="x", on="gpu")(handle)
            if on == "any":
                assert task(handle) == 3
            else:
                with pytest.raises(tt.DoesNotFit, match="Paging does not help"):
                    task(handle)
        assert (handle.get() == (3 if on == "any" else 2)).all()
        eventually(lambda: cards.allocated(0) == 0)


def test_a_call_that_fits_does_not_start_the_pager(tmp_path):
    source = """
        import torch, trimtab as tt
        from trimtab import pager
        task = tt.task(lambda x: x.add_(1).dim(), updates="x", on="gpu")
        handle = tt.data(torch.ones(1 << 16))
        for _ in range(3):
            task(handle)
        assert not pager.has_started()
    """
    run(script(tmp_path, source))


class TestInAPagedProgram:
    def test_a_task_runs_though_the_programs_tensors_fill_the_card(self):
        model, x = network(3), torch.randn(4, WIDTH)
        expected = by_hand(model, x)
        with tt.paging(gpu_memory=ROOM * UNIT), tt.Runtime(gpus=1):
            own = [floats(1, n).cuda(0) for n in map(float, range(12))]
            assert torch.equal(tt.task(predict, on="gpu")(model, x), expected)
            assert tt.task(lambda xs: [int(x[0]) for x in xs], on="gpu")(own) == list(range(12))
            del own

    def test_page_false_and_split_keep_their_meaning(self):
        def body(x):
            return x + hoard(x.clone(), len(x)) * 0

        x, sizes = torch.arange(12.0), []
        with tt.paging(gpu_memory=ROOM * UNIT), tt.Runtime(gpus=1):
            with pytest.raises(tt.DoesNotFit, match="page=False"):
                tt.task(body, on="gpu", page=False)(x)
            cut = tt.task(lambda x: (body(x), sizes.append(len(x)))[0], on="gpu", split="x")
            assert torch.equal(cut(x), x)
        assert max(sizes) < ROOM
