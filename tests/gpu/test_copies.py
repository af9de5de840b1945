"""How arrays cross the bus: as they are, pinned in place, in buffers, joined, or between cards."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import UNIT
from support import Counters, scratch
from torch import nn

import trimtab as tt
from trimtab.backends import registry
from trimtab.backends.torch import host_copies, pinning, staging

pytestmark = pytest.mark.gpu


@pytest.fixture
def staged(monkeypatch):
    """The sizes of what has gone through a buffer."""
    sizes, copy = [], host_copies.copy
    monkeypatch.setattr(host_copies, "copy", lambda a, b: (sizes.append(a.nbytes), copy(a, b)))
    return sizes


class TestPinnedTensors:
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


def is_pinned(array):
    return torch.as_tensor(array).is_pinned()


class TestPinningInPlace:
    @pytest.fixture(autouse=True)
    def cheap(self, monkeypatch, clean_cards):
        monkeypatch.setattr(pinning, "LEAST_BYTES", UNIT)
        monkeypatch.setattr(registry.gpu(), "buffered_bytes", 0)
        monkeypatch.setattr(pinning, "cost_in_copies", lambda: 1)
        with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
            yield
        assert not pinning._pinned

    def increment(self, x, meanwhile=lambda: None):
        def body(x):
            meanwhile()
            x += 1

        task = tt.task(body, split="x", updates="x", on="gpu")
        task.variant("cuda")(body)
        task(x)

    @pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
    def test_a_stream_is_pinned_for_its_call(self, zeros, staged):
        self.increment(x := zeros((128, UNIT // 16)))
        assert not (staged or is_pinned(x)) and (x == 1).all()

    @pytest.mark.parametrize("why", ["costly", "bound", "view", "file"])
    def test_or_else_goes_through_buffers(self, why, staged, monkeypatch, tmp_path):
        x = torch.zeros(128, UNIT // 16)
        if why == "costly":
            monkeypatch.setattr(pinning, "cost_in_copies", lambda: 1.5)
        elif why == "bound":
            monkeypatch.setattr(pinning.system, "memory_limit", lambda: 2 * x.nbytes)
        else:
            x = x[1:] if why == "view" else np.memmap(tmp_path / "x", "f4", "w+", shape=x.shape)
        self.increment(x)
        assert sum(staged) >= 2 * x.nbytes and (x == 1).all()

    def test_nor_is_it_pinned_beside_a_caller_that_runs_on(self, staged):
        x = torch.ones(128, UNIT // 16)
        task = tt.task(lambda x: x.sum(), split="x", combine="sum", on="gpu")
        pinning.cost_in_copies = lambda: 0  # The fixture puts it back.
        assert task.submit(x).result() == x.numel() and sum(staged) >= x.nbytes

    def test_a_call_that_fails_leaves_no_pin(self):
        with pytest.raises(ZeroDivisionError):
            self.increment(x := torch.zeros(128, UNIT // 16), lambda: 1 / 0)
        assert not x.is_pinned()

    @pytest.mark.filterwarnings("ignore:This process")
    def test_a_fork_takes_it_away_in_the_middle(self):
        x, seen = torch.zeros(128, UNIT // 16), []

        def fork():
            seen.append(x.is_pinned())
            if len(seen) == 3:
                os.waitpid(os.fork() or os._exit(0), 0)

        self.increment(x, fork)
        assert seen[2] and not seen[3] and (x == 1).all()

    def test_handles_that_come_back_are_pinned_until_a_task_may_resize_them(self):
        arrays, seen = [torch.ones(3 * UNIT // 4) for _ in range(4)], []
        handles, submitted = list(map(tt.data, arrays)), threading.Event()

        @tt.task(on="gpu", updates="order")
        def read(x, order):
            assert submitted.wait(10)
            seen.append(any(map(is_pinned, arrays)))
            return x.sum().item()

        @tt.task(on="cpu", updates=("x", "order"))
        def grow(x, order):
            return x.is_pinned(), x.resize_(2 * len(x)).numel()

        order = tt.data([])
        sums = [read.submit(handle, order) for handle in handles * 4]
        grown = [grow.submit(handle, order) for handle in handles]
        submitted.set()
        assert {each.result() for each in sums} == {3 * UNIT // 4}
        assert {each.result() for each in grown} == {(False, 3 * UNIT // 2)}
        assert seen[-1] and not seen[0]


@pytest.mark.emulator
def test_the_cost_of_pinning_is_measured():
    torch.cuda.init()
    free = pinning.cost_in_copies.__wrapped__()
    emulator.set_registering_rate("20MB/s")
    try:
        assert pinning.cost_in_copies.__wrapped__() > max(2, free)
    finally:
        emulator.set_registering_rate(None)


@pytest.mark.parametrize(
    "make",
    [torch.clone, torch.t, lambda x: x[:, ::2], torch.Tensor.numpy, lambda x: x.numpy()[::-1]],
)
def test_several_threads_fill_and_empty_buffers(make, monkeypatch):
    threads, copy = set(), host_copies.copy_alone
    monkeypatch.setattr(host_copies, "threads", lambda: 3)
    monkeypatch.setattr(host_copies, "_LEAST_SHARE_BYTES", 1 << 10)
    monkeypatch.setattr(
        host_copies, "copy_alone", lambda *both: (threads.add(threading.get_ident()), copy(*both))
    )
    x = make(torch.randn(701, 700))
    expected, task = x * 2, tt.task(lambda x: None, updates="x", on="gpu")
    task.variant("cuda")(lambda x: x.mul_(2).numel())
    task(x)
    assert (x == expected).all() and len(threads) > 2


def test_an_array_that_is_flipped_along_an_axis_of_one():
    x, task = np.random.rand(256, 256, 1)[..., ::-1], tt.task(lambda x: None, on="gpu")
    task.variant("cuda")(lambda x: x * 2)
    assert (task(x) == x * 2).all()


class TestSmallTensors:
    def parts(self):
        kinds = [torch.float32, torch.bfloat16, torch.int64, torch.cfloat]
        made = [(torch.rand(n % 5 + 1, 3) * 9).to(kinds[n % 4]) for n in range(80)]
        return [
            *made,
            made[4].clone().t(),
            torch.ones(4, 6)[:, ::2],
            torch.tensor(2.0),
            torch.ones(0),
        ]

    def double(self, parts):
        expected = [part * 2 for part in parts]
        tt.task(lambda parts: torch._foreach_mul_(parts, 2), updates="parts", on="gpu")(parts)
        torch.testing.assert_close(parts, expected)

    def test_of_any_type_and_layout_arrive_and_come_back(self):
        self.double(self.parts())

    @pytest.mark.emulator
    def test_a_model_of_many_takes_few_copies(self):
        model, counters = nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))), Counters()
        with tt.Runtime(gpus=1):
            self.double([weight.data for weight in model.parameters()])
        assert counters.copies <= 4

    @pytest.mark.emulator
    def test_with_no_room_for_a_block_they_go_one_by_one(self, caplog):
        parts, counters = [torch.rand(8) for _ in range(20)], Counters()
        with tt.Runtime(gpus=1):
            emulator.fail_allocations(0, after=len(parts))
            self.double(parts)
        assert counters.ooms == 1 and counters.copies > 20 and not caplog.text


@pytest.mark.emulator
def test_a_tensor_goes_from_card_to_card_directly():
    x = torch.arange(UNIT, device="cuda:0")
    counters = Counters(0), Counters(1)
    result = tt.task(lambda x: x + x.device.index, on="cuda:1")(x)
    assert not any(each.d2h_bytes or each.h2d_bytes for each in counters)
    assert result.device == x.device and torch.equal(result, x + 1)


@pytest.mark.two_gpus
def test_one_that_is_lazily_conjugated_is_updated_in_order():
    x = torch.full((UNIT // 8,), 1j, device="cuda:1").conj()
    tt.task(lambda x: x.mul_(2).numel(), updates="x", on="cuda:0")(x)
    assert (x == -2j).all()


class TestBuffers:
    def test_overlapping_downloads_arrive_through_two_rings_at_most(self):
        channel = staging.Channel(torch.cuda.Stream(), lambda tensor: None)
        source = torch.arange(5 << 20, dtype=torch.int32, device="cuda")
        torch.cuda.synchronize()

        def download(start):
            target = torch.zeros(len(source) - start, dtype=source.dtype)
            channel.download([(source[start:], target)])
            return torch.equal(target, torch.arange(start, len(source), dtype=source.dtype))

        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(download, range(24)))
        assert sum(buffer.memory.nbytes for buffer in channel._idle) <= 2 * staging.RING_BYTES

    @pytest.mark.emulator
    def test_an_update_whose_download_fails_midway_is_not_begun(self):
        channel = staging.Channel(torch.cuda.Stream(), lambda tensor: None)
        sources = [torch.ones(8, device="cuda"), torch.ones(16, device="cuda")[::2]]
        targets = [torch.zeros(8), torch.zeros(8)]
        torch.cuda.synchronize()
        emulator.fail_allocations(0)  # The one with gaps needs a temporary.
        with staging.overwriting() as overwrite, pytest.raises(torch.OutOfMemoryError):
            channel.download(list(zip(sources, targets, strict=True)))
        assert not (overwrite.has_begun or targets[0].any())
