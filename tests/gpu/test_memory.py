"""Running out of GPU memory: cutting, retrying, waiting, the CPU, and refusing."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import REAL, UNIT, cards
from support import CARD, Counters, MiB, eventually, floats, messages, run, scratch, script
from torch import nn

import trimtab as tt

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_card")]

#: On a real card, the other program holds all the rest of it too.
HOLDS = "holds" if REAL else "holds 63 MiB"


def size(units):
    return f"{units * UNIT // MiB} MiB"


def hungry(x):
    """Needs a tenth of a unit for each row."""
    scratch(0.1 * len(x), tt.device())
    return x * 2


class TestSplit:
    def test_a_call_that_fits_is_not_cut(self, caplog):
        sizes = []
        tt.task(lambda x: sizes.append(len(x)) or hungry(x), split="x")(torch.ones(50))
        assert (sizes, messages(caplog)) == ([50], [])

    def test_a_call_that_runs_out_is_cut_and_says_so_once(self, caplog):
        task, x, counters = tt.task(hungry, split="x"), torch.arange(1000.0), Counters()
        assert torch.equal(task(x), x * 2)
        assert 1 <= counters.ooms <= 3
        again = Counters()
        assert torch.equal(task(x), x * 2)
        assert again.ooms == 0
        [message] = messages(caplog)
        assert "hungry() split its 1000 rows" in message and "ran out of memory" in message
        assert caplog.records[0].levelno == logging.WARNING

    def test_no_row_is_done_twice_and_pieces_are_not_tiny(self):
        done = []
        tt.task(lambda x: (hungry(x), done.append(x.tolist())), split="x")(torch.arange(1000))
        assert sorted(row for piece in done for row in piece) == list(range(1000))
        assert len(done) < 25

    def test_arguments_bigger_than_the_card_never_fail_an_allocation(self):
        x, counters = torch.randn(5000, 1024), Counters()
        assert torch.equal(tt.task(lambda x: x + 1, split="x", on="gpu")(x), x + 1)
        assert counters.ooms == 0

    @pytest.mark.parametrize(("wrap", "uploads"), [(lambda m: m, 3), (tt.data, 1)])
    def test_a_model_is_uploaded_once_for_a_call_or_for_all(self, wrap, uploads):
        model, x = nn.Linear(8, 65536, bias=False), torch.randn(200, 8)
        task = tt.task(lambda model, x: model(x).amax(1), split="x", on="gpu")
        given, counters = wrap(model), Counters()
        with torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(task(given, x), model(x).amax(1))
        assert counters.h2d_bytes // (2 * MiB) == uploads
        assert cards.allocated(0) == (2 * MiB if uploads == 1 else 0)

    def test_only_declared_arguments_are_cut_and_lists_in_step(self):
        @tt.task(split=("batch", "names"))
        def look_up(table, batch, names):
            hungry(batch["ids"])
            assert len(table) == 300 and batch["mode"] == "fast"
            return {"values": table[batch["ids"]], "names": [n.upper() for n in names], "no": None}

        table, ids = torch.randn(300), torch.randperm(300)
        names = [f"n{i}" for i in range(300)]
        result = look_up(table, {"ids": ids, "mode": "fast"}, names)
        assert torch.equal(result["values"], table[ids])
        assert (result["names"], result["no"]) == ([n.upper() for n in names], None)

    def test_each_argument_has_its_own_axis(self):
        @tt.task(split={"a": -1, "b": 0})
        def scale(a, b):
            return a * hungry(b)

        a, b = torch.randn(3, 300), torch.randn(300)
        assert torch.equal(scale(a, b), a * b * 2)

    @pytest.mark.parametrize(
        ("combine", "reduce"),
        [("sum", torch.sum), ("mean", torch.mean), (lambda parts: max(p[0] for p in parts), None)],
    )
    @pytest.mark.parametrize("rows", [10, 777])
    def test_combine(self, combine, reduce, rows):
        x = torch.randn(rows, dtype=torch.float64)
        task = tt.task(lambda x: ((reduce or torch.max)(hungry(x)),), split="x", combine=combine)
        torch.testing.assert_close(task(x), (reduce(x * 2),) if reduce else (x * 2).max())

    @pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
    def test_rows_are_updated_in_place_exactly_once(self, wrap):
        task = tt.task(lambda x: None, split="x", updates="x")

        @task.variant("cuda")
        def _(x):
            x += 1
            hungry(x)

        array = np.zeros(500)
        given = wrap(array)
        task(given)
        if given is not array:
            given.get()
        assert (array == 1).all()

    def test_counters_are_summed_over_all_their_keys(self):
        count = tt.task(lambda x: Counter(hungry(x).tolist()), split="x", combine="sum")
        assert count(torch.arange(300) // 7) == Counter((torch.arange(300) // 7 * 2).tolist())

    def test_a_list_that_may_be_samples_is_not_cut(self):
        @tt.task(split="images", combine="sum")
        def count(images):
            hungry(images[0])
            return len(images)

        assert count([torch.ones(300, 2) for _ in range(5)]) == 5

    def test_pieces_of_different_dtypes_are_promoted(self):
        @tt.task(split="x")
        def spell(x):
            hungry(x)
            return np.array([str(n) for n in x.tolist()])

        assert spell(torch.arange(1200)).tolist() == [str(n) for n in range(1200)]

    def test_a_future_can_be_cut(self):
        source = tt.task(torch.arange).submit(500)
        assert torch.equal(tt.task(hungry, split="x")(source), torch.arange(500) * 2)

    def test_a_tensor_on_the_card_can_be_cut(self):
        result = tt.task(hungry, split="x")(torch.ones(500, device="cuda:0"))
        assert result.is_cuda and result.sum().item() == 1000

    def test_an_error_in_one_piece_fails_the_call(self):
        @tt.task(split="x")
        def picky(x):
            hungry(x)
            if 400 in x:
                raise KeyError("row 400")
            return x

        with pytest.raises(KeyError, match="row 400"):
            picky(torch.arange(1000))
        eventually(lambda: cards.allocated(0) == 0)

    def test_batch_norm_in_training_is_not_cut(self, caplog):
        model, x = nn.BatchNorm1d(2, affine=False, track_running_stats=False), torch.randn(500, 2)
        task = tt.task(lambda model, x: model(hungry(x)), split="x")
        torch.testing.assert_close(task(model, x), model(x * 2))
        assert "not split, because the BatchNorm1d in `model`" in messages(caplog)[0]
        with pytest.raises(tt.DoesNotFit, match="BatchNorm1d"):
            task.options(on="gpu")(model, x)


class TestFallback:
    def test_a_model_too_big_for_the_card_is_not_tried(self, caplog):
        calls, counters = [], Counters()
        task = tt.task(lambda w, x: calls.append((tt.device(), len(x))) or x, split="x")
        task(floats(9), torch.ones(100))
        assert calls == [("cpu", 100)]
        assert counters.ooms == counters.h2d_bytes == 0
        [message] = messages(caplog)
        assert "runs on the CPU" in message and size(9) in message and size(8) in message

    def test_a_fixed_cost_is_recognised_in_three_failures(self, caplog):
        calls = []

        @tt.task(split="x")
        def fixed(x):
            calls.append((tt.device(), len(x)))
            scratch(9, x.device)
            return x

        fixed(torch.ones(100_000))
        assert len(calls) <= 4 and calls[-1] == ("cpu", 100_000)
        assert len(messages(caplog)) == 1

    def test_the_cpu_takes_only_the_rows_that_the_gpu_cannot(self):
        @tt.task(split="x")
        def uneven(x):
            scratch(9 if 900 in x else 0.1 * len(x), x.device)
            return torch.stack([x, torch.full_like(x, x.is_cuda)], 1)

        result = uneven(torch.arange(1000))
        assert torch.equal(result[:, 0], torch.arange(1000))
        assert result[:500, 1].all() and not result[900, 1]

    def test_refusal_gives_sizes_attempts_and_the_first_error(self):
        with pytest.raises(tt.DoesNotFit) as caught:
            tt.task(lambda x: (scratch(9, x.device), x)[1], split="x", on="gpu")(torch.ones(64))
        for part in ("even one row", f"room for {size(8)}", "pieces of 64", "CUDA out of memory"):
            assert part in str(caught.value)
        assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
        assert cards.allocated(0) == 0

    def test_a_failure_is_not_repeated_by_later_calls_or_runs(self):
        task = tt.task(
            lambda x, size: ([scratch(size, x.device) for _ in range(3)], tt.device())[1],
            page=False,
        )
        counters = Counters()
        for _ in range(2):
            with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
                assert {task(torch.ones(1), 3) for _ in range(4)} == {"cpu"}
                assert task(torch.ones(1), 1) == "cuda:0"
        assert counters.ooms == 2  # The first call, and its retry with the card to itself.

    def test_declared_memory_is_believed(self):
        where = tt.task(lambda x: tt.device(), page=False)
        assert where.options(gpu_memory=9 * UNIT)(torch.ones(1)) == "cpu"
        assert where.options(gpu_memory=7 * UNIT)(torch.ones(1)) == "cuda:0"

    def test_replicas_make_way_for_working_memory(self):
        handles = [tt.data(floats(2)) for _ in range(3)]
        for handle in handles:
            tt.task(lambda x: x.add_(1).numel(), updates="x", on="gpu")(handle)
        assert tt.task(lambda x: (scratch(7, x.device), tt.device())[1])(torch.ones(1)) == "cuda:0"
        assert all((handle.get() == 2).all() for handle in handles)

    def test_the_first_attempts_tensors_are_gone_before_the_retry(self):
        held = []

        @tt.task(on="gpu")
        def work(x):
            held.append(cards.allocated(0))
            cycle = [scratch(5, x.device)]
            cycle.append(cycle)
            if len(held) == 1:
                raise RuntimeError(
                    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"
                )
            cycle.clear()

        work(torch.ones(1))
        assert held[0] == held[1]

    def test_nor_does_a_closure_in_its_traceback_keep_them(self):
        held, model = [], nn.Linear(2, 2)
        model.register_forward_hook(lambda *_: None)

        @tt.task(on="gpu")
        def work(model, x):
            held.append(cards.allocated(0))
            if len(held) == 1:
                emulator.fail_allocations(0, after=1)
            model(x.clone().view(-1, 2))

        work(model, floats(1))
        assert held[0] == held[1]

    def test_any_other_error_is_not_retried(self):
        calls = []

        @tt.task(split="x")
        def broken(x):
            calls.append(None)
            raise RuntimeError("shape mismatch")

        with pytest.raises(RuntimeError, match="shape mismatch"):
            broken(torch.ones(10))
        assert len(calls) == 1

    @pytest.mark.parametrize("after", range(5))
    def test_a_passing_failure_at_any_allocation_is_survived(self, after):
        handle = tt.data(torch.ones(4))
        emulator.fail_allocations(0, after=after)
        task = tt.task(lambda h, x: (h.add_(x * 2) + x) * 2, updates="h", on="gpu")
        assert task(handle, torch.ones(4)).tolist() == [8] * 4
        assert handle.get().tolist() == [3] * 4


class TestUpdatesHappenOnce:
    @staticmethod
    @tt.task(updates="x")
    def add_then_allocate(x, mebibytes):
        x += 1
        scratch(mebibytes, x.device)

    @pytest.mark.parametrize("size", [0.01, 2])
    @pytest.mark.parametrize("home", ["cpu", "cuda:0"])
    def test_a_plain_value(self, size, home):
        x = floats(size).to(home)
        self.add_then_allocate(x, 9)
        assert (x == 2).all()

    @pytest.mark.parametrize("size", [0.01, 2])
    def test_a_handle_whose_only_copy_is_on_the_gpu(self, size):
        handle = tt.data(floats(size))
        tt.task(lambda x: x.mul_(3).numel(), updates="x", on="gpu").submit(handle)
        self.add_then_allocate.submit(handle, 9)
        assert (handle.get() == 4).all()

    def test_a_much_bigger_number_makes_running_out_plausible(self):
        handle = tt.data(floats(2))
        for _ in range(3):
            self.add_then_allocate.options(on="gpu")(handle, 1)
        self.add_then_allocate(handle, 9)
        assert (handle.get() == 5).all()

    def test_without_a_copy_the_handle_is_marked_damaged(self):
        handle = tt.data(floats(2))
        task = tt.task(
            lambda x, n: self.add_then_allocate.__wrapped__(x, *n), updates="x", on="gpu"
        )
        for _ in range(3):
            task(handle, [0])
        with pytest.raises(tt.TrimtabError, match="damaged"):
            task(handle, [9])  # Nothing about the call shows that it needs more.
        with pytest.raises(tt.TrimtabError, match="damaged"):
            handle.get()

    def test_an_object_that_cannot_be_copied_is_never_retried(self):
        class Tally:
            count = 0

        @tt.task(updates="tally", page=False)
        def count(tally, x):
            tally.count += 1
            scratch(9, x.device)

        tally = Tally()
        count(tally, torch.ones(1))
        with pytest.raises(tt.TrimtabError, match="holds a Tally"):
            count.options(on="gpu")(tally, torch.ones(1))
        assert tally.count == 2


class TestOthersHoldTheCard:
    where = staticmethod(tt.task(lambda x: tt.device()))

    def test_work_that_may_use_the_cpu_does_and_comes_back(self, caplog):
        cards.occupy(0, CARD - UNIT)
        assert self.where(floats(2)) == "cpu"
        assert HOLDS in messages(caplog)[0]
        cards.occupy(0, 0)
        assert self.where(floats(2)) == "cuda:0"

    def test_other_work_waits_and_says_for_whom(self, caplog):
        cards.occupy(0, CARD - UNIT)
        future = self.where.options(on="gpu").submit(floats(2))
        eventually(lambda: messages(caplog))
        assert self.where.options(on="gpu")(floats(0.1)) == "cuda:0"  # It holds nobody up.
        assert not future.done()
        cards.occupy(0, 0)
        assert future.result(10) == "cuda:0"
        [message] = messages(caplog)
        assert "is waiting" in message and HOLDS in message

    def test_a_wait_has_its_limit(self):
        cards.occupy(0, CARD - UNIT)
        start = time.monotonic()
        assert self.where.options(wait="200ms")(floats(2)) == "cpu"
        assert time.monotonic() - start >= 0.2
        with pytest.raises(tt.DoesNotFit, match="Waited"):
            self.where.options(on="gpu", wait=0.1)(floats(2))
        threading.Timer(0.1, cards.occupy, (0, 0)).start()
        assert self.where.options(wait="1min")(floats(2)) == "cuda:0"

    def test_what_could_never_fit_does_not_wait(self):
        cards.occupy(0, CARD - UNIT)
        with pytest.raises(tt.DoesNotFit):
            self.where.options(on="gpu")(floats(9))


def test_a_real_8_mib_card_works(tmp_path):
    source = """
        import torch, trimtab as tt
        model, x = torch.nn.Linear(512, 2048), torch.randn(3000, 512)
        task = tt.task(lambda model, x: model(x).mean(1), split="x", on="gpu")
        with torch.no_grad():
            torch.testing.assert_close(task(model, x), model(x).mean(1))
    """
    assert "split its 3000 rows" in run(script(tmp_path, source, card="8MiB")).stderr


@pytest.mark.parametrize(("weights", "is_advised"), [(1, True), (9, False)])
def test_split_is_suggested_only_if_the_model_fits(weights, is_advised, caplog):
    model = nn.ParameterList([floats(weights)])
    tt.task(lambda model, x: hungry(x))(model, torch.ones(1000))
    [message] = messages(caplog)
    assert ("split='x' lets it run in pieces" in message) == is_advised


@pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
@pytest.mark.emulator
class TestAViewWithGapsOnAFullCard:
    """Copying it takes a temporary on that card."""

    def add_one(self, wrap, free):
        self.whole = torch.zeros(512, 1024, device="cuda:0")
        torch.cuda.empty_cache()
        emulator.occupy(0, torch.cuda.mem_get_info(0)[0] - free)
        tt.task(lambda x: x.add_(1).dim(), updates="x", on="cpu")(wrap(self.whole[:, ::2]))

    def test_it_goes_in_smaller_parts(self, wrap):
        self.add_one(wrap, free=40 << 10)
        assert torch.equal(vars(self).pop("whole").cpu(), torch.tensor([1.0, 0.0]).repeat(512, 512))

    def test_with_no_room_at_all_it_does_not_fit(self, wrap):
        with pytest.raises(tt.DoesNotFit, match="not contiguous"):
            self.add_one(wrap, free=0)
        assert not vars(self).pop("whole").cpu().any()


def test_what_a_failure_shows_holds_for_that_size_only():
    def work(x, size):
        return scratch(size if size < 1000 else 1, x.device).device.type

    with tt.Runtime(gpus=1):
        task = tt.task(work, page=False)
        found = [task(torch.ones(1), size) for size in (100, 1, 10**400, 1)]
    assert found[:2] == ["cpu", "cuda"]


def test_a_parent_that_leaves_no_room_for_a_childs_result_runs_again():
    child, devices = tt.task(lambda x: x * 2, on="cpu"), []

    @tt.task(on="gpu")
    def parent(x):
        devices.append(tt.device())
        taken = []
        with suppress(torch.OutOfMemoryError):
            while len(devices) == 1:
                taken.append(torch.empty_like(x))
        return child(x).sum().item()

    assert parent(torch.ones(UNIT // 4)) == UNIT // 2 and len(devices) == 2
