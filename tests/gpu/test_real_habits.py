"""What real cards and the libraries on them do, beyond running out of memory."""

import pytest
import torch
import trimtab_emulator as emulator
from cards import CARD, UNIT, cards
from support import Counters, busy, home, plain_or_handle, scratch
from torch import nn

import trimtab as tt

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


def test_running_out_on_a_mig_slice_is_recognised(caplog):
    text = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":995'
    x = torch.arange(1000)
    assert torch.equal(tt.task(refusing(text, 200, []), split="x", on="gpu")(x), x + 1)
    assert "ran out of memory" in caplog.text


def test_the_cpu_is_not_tried_on_steps_that_it_may_be_far_slower_at():
    @tt.task(updates="model")
    def step(model):
        if tt.device() != "cpu":
            busy(0.02)
        return tt.device()

    with tt.Runtime(gpus=1):
        model = tt.data(nn.Linear(2, 2))
        assert {step(model) for _ in range(20)} == {"cuda:0"}
