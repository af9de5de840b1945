"""What real cards and the libraries on them do, beyond running out of memory."""

import itertools

import pytest
import torch
import trimtab_emulator as emulator
from cards import CARD, UNIT, cards
from support import Counters, busy, home, plain_or_handle, scratch
from torch import nn

import trimtab as tt
from trimtab.backends.torch import staging

pytestmark = pytest.mark.gpu

GRID = "CUDA error: invalid configuration argument"
OF_BATCH = [
    GRID,
    "GET was unable to find an engine to execute this computation",
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
]
NO_KERNEL = "\"addmm_cuda\" not implemented for 'Long'"


@pytest.mark.parametrize("split", [None, "x"])
def test_a_kernel_on_the_default_stream_is_ordered_with_those_around_it(split):
    @tt.task(on="gpu", split=split)
    def chain(x):
        scratch(len(x) / 16 * (split is not None), x.device)
        y = x + 1
        with torch.cuda.stream(torch.cuda.default_stream()):  # As an extension would launch it.
            busy(0.01)
            y.mul_(2)
        return y + 1

    assert (chain(torch.zeros(2048, 64)) == 3).all()


@pytest.mark.hardware
def test_so_is_cupy():
    cupy = pytest.importorskip("cupy")

    @tt.task(on="gpu")
    def chain(x):
        busy(0.05)
        y = x + 1
        # By address, since DLPack would order the streams by itself.
        memory = cupy.cuda.UnownedMemory(int(y.data_ptr()), y.nbytes, y)
        cupy.ndarray(y.shape, "float32", cupy.cuda.MemoryPointer(memory, 0)).__imul__(2)
        return y + 1

    assert (chain(torch.zeros(1 << 20)) == 3).all()


def refusing(text, most, sizes):
    def add(x):
        sizes.append((len(x), x.is_cuda))
        if x.is_cuda and len(x) > most:
            raise RuntimeError(text)
        return x + 1

    return add


@pytest.mark.parametrize("text", OF_BATCH)
def test_a_batch_that_a_kernel_refuses_is_cut_and_later_calls_start_so(text, caplog):
    sizes, x = [], torch.arange(1000)
    task = tt.task(refusing(text, 100, sizes), split="x", on="gpu")
    with tt.Runtime(gpus=1):
        assert torch.equal(task(x), x + 1)
        assert sum(rows > 100 for rows, _ in sizes) == 2
        sizes.clear()
        assert torch.equal(task(x), x + 1)
    assert max(sizes)[0] <= 100
    assert caplog.text.count("split its 1000 rows") == 1 and "memory" not in caplog.text


@pytest.mark.parametrize(("text", "split"), [(GRID, None), (GRID, "x"), (NO_KERNEL, "x")])
def test_what_no_piece_cures_goes_to_the_cpu_or_is_the_plain_error(text, split, caplog):
    sizes, x = [], torch.arange(1000)
    task = tt.task(refusing(text, 0, sizes), split=split)
    assert torch.equal(task(x), x + 1)
    assert sizes[-1] == (1000, False) and "the GPU has no kernel for it" in caplog.text
    assert len(sizes) == 2 or (text, split) == (GRID, "x")
    with pytest.raises(RuntimeError) as caught:
        task.options(on="gpu")(x)
    assert str(caught.value) == text


@plain_or_handle
def test_an_update_that_meets_such_a_limit_is_applied_once(wrap):
    @tt.task(updates="model")
    @torch.no_grad()
    def bump(model):
        model.weight += 1
        if model.weight.is_cuda:
            emulator.fail_kernels(model.weight.device.index, "configuration")
        model.bias += 1

    model = nn.Linear(2, 2)
    expected = [weight.detach() + 1 for weight in model.parameters()]
    bump(given := wrap(model))
    torch.testing.assert_close(list(home(given).parameters()), expected)


@pytest.mark.hardware
def test_real_limits():
    numbers = torch.arange(16).reshape(4, 4)
    assert torch.equal(tt.task(torch.mm)(numbers, numbers), numbers @ numbers)
    attend = tt.task(lambda q: nn.functional.scaled_dot_product_attention(q, q, q), split="q")
    q = torch.randn(70_000, 1, 4, 8).half()
    torch.testing.assert_close(
        attend.options(on="gpu")(q), attend.__wrapped__(q), atol=1e-2, rtol=0
    )


def test_the_bodys_own_error_is_raised_after_one_run():
    sizes = []
    with pytest.raises(RuntimeError, match="shape"):
        tt.task(refusing("shape '[3]' is invalid", 0, sizes), split="x")(torch.arange(1000))
    assert sizes == [(1000, True)]


class TestADriverThatSpills:
    @pytest.fixture(autouse=True)
    def spilling(self, clean_cards):
        emulator.set_spilling(0)
        cards.occupy(0, CARD // 2)

    def test_a_call_is_cut_to_what_is_free(self, caplog):
        @tt.task(split="x", on="cuda:0")
        def double(x):
            scratch(len(x) / 20, x.device)
            return x * 2

        assert (double(torch.ones(1000)) == 2).all()
        assert Counters().before["peak_bytes"] <= CARD // 2 and "split its" in caplog.text

    def test_a_block_is_paged(self):
        with tt.paging():
            held = [torch.full((UNIT,), 1, dtype=torch.uint8, device="cuda") for _ in range(48)]
            assert all(each.all() for each in held)
            del held
        assert Counters().before["peak_bytes"] <= CARD // 2

    def test_the_program_may_spill_as_before_once_the_runtime_has_closed(self):
        with tt.Runtime():
            tt.task(torch.neg, on="cuda:0")(torch.ones(1))
        assert scratch(100, "cuda:0").is_cuda


class TestPinnedTensors:
    @pytest.fixture
    def staged(self, monkeypatch):
        """The sizes of what has gone through a buffer."""
        sizes, copy = [], staging.copy_on_host
        monkeypatch.setattr(
            staging, "copy_on_host", lambda a, b: (sizes.append(a.nbytes), copy(a, b))
        )
        return sizes

    @pytest.mark.parametrize(
        ("view", "is_direct"),
        [(lambda x: x, True), (torch.t, True), (lambda x: x[:, ::2], False), (torch.conj, False)],
    )
    def test_they_cross_the_bus_as_they_are_if_they_are_one_block(self, view, is_direct, staged):
        x = view(torch.randn(256, 256, dtype=torch.cfloat).pin_memory())
        expected = x * 2
        tt.task(lambda x: x.mul_(2).numel(), updates="x", on="gpu")(x)
        assert torch.equal(x, expected) and bool(staged) != is_direct

    def test_a_stream_in_place_whose_pieces_fail_now_and_then(self, staged):
        @tt.task(split="x", updates="x")
        def increment(x):
            x += 1
            if x.is_cuda and next(pieces) % 5 == 3:
                scratch(100, x.device)

        x, pieces = torch.zeros(192, UNIT // 32).pin_memory(), itertools.count()
        with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
            increment(x)
        assert (x == 1).all() and not staged and next(pieces) > 8


def test_running_out_on_a_mig_slice_is_recognised(caplog):
    text = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":995'
    x = torch.arange(1000)
    assert torch.equal(tt.task(refusing(text, 200, []), split="x", on="gpu")(x), x + 1)
    assert "ran out of memory" in caplog.text
