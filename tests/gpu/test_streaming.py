"""Calls on far more data than a card, or the host, can hold."""

import collections
import contextlib
import os
import pty
import sqlite3
import subprocess
import time

import numpy as np
import psutil
import pytest
import torch
import trimtab_emulator as emulator
from cards import KEPT, UNIT, cards
from support import CARD, Counters, MiB, busy, eventually, floats, run, scratch, script
from torch import nn

import trimtab as tt
from trimtab.devices import system
from trimtab.history import History
from trimtab.runtime import timers
from trimtab.values import split as pieces

pytestmark = pytest.mark.gpu


def doubler(axis, **options):
    @tt.task(split={"x": axis}, updates="x", **options)
    def double(x, table):
        x *= table[0]

    double.variant("cuda")(double.__wrapped__)
    return double


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.emulator
def test_a_file_is_updated_in_place_along_any_axis(tmp_path, order, axis):
    shape, path = (96, 128, 160), tmp_path / "field"
    values = np.random.default_rng(0).random(shape)
    field = np.memmap(path, np.float64, "w+", shape=shape, order=order)
    field[...] = values
    counters = [Counters(0), Counters(1)]
    with tt.Runtime(gpu_memory=3 * UNIT):
        doubler(axis, on="gpu")(field, np.full(MiB // 8, 2.0))
    assert np.array_equal(np.memmap(path, np.float64, "r", shape=shape, order=order), values * 2)
    assert all(each.ooms == 0 and each.h2d_bytes > 2 * MiB for each in counters)
    assert (
        sum(each.h2d_bytes for each in counters) == field.nbytes + 2 * MiB
    )  # The table, once each.


@pytest.mark.quiet
def test_host_memory_and_allocations_do_not_grow_with_the_file(tmp_path):
    peaks, mapped = collections.defaultdict(int), collections.defaultdict(int)

    @tt.task(split="x", combine="sum", on="gpu")
    def total(x):
        return x.sum()

    @total.variant("cuda")
    def _(x):
        memory = psutil.Process().memory_info()
        peaks[size], mapped[size] = max(peaks[size], memory.rss), max(mapped[size], memory.shared)
        return x.sum()

    allocations = {}
    with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
        for size in (40, 400):
            with open(tmp_path / "zeros", "wb") as file:
                file.truncate(size * MiB)
            counters = Counters()
            assert total(np.memmap(tmp_path / "zeros", np.float32, "r")) == 0
            allocations[size] = counters.allocations
    assert peaks[400] - peaks[40] < 40 * MiB
    assert mapped[400] - mapped[40] < 12 * MiB
    assert allocations[400] < 20


@pytest.mark.parametrize("step", [1, -1])
def test_reading_a_piece_leaves_no_pages_of_finished_ones_mapped(tmp_path, step):
    path = tmp_path / "zeros"
    with open(path, "wb") as file:
        file.truncate(32 * MiB)
    zeros = np.memmap(path, np.uint8, "r")
    for piece in np.array_split(zeros, 37)[::step]:
        assert not piece.any()
        pieces.forget_pages(piece)
    assert [each.rss for each in psutil.Process().memory_maps() if each.path == str(path)] == [0]


@pytest.mark.quiet
def test_copies_in_and_out_overlap_the_kernels():
    counters, done, ahead, behind = Counters(), [0], [], []

    @tt.task(split="x", on="gpu")
    def widen(x):
        behind.append(counters.d2h_bytes < 3 * done[0])
        busy(0.005)
        tt.synchronize()
        done[0] += x.nbytes
        ahead.append(counters.h2d_bytes > done[0])
        return x[:, None].repeat(1, 3)

    emulator.set_bandwidth(0, "50MB/s")
    try:
        with tt.Runtime(gpus=1, gpu_memory=8 * UNIT):
            widen(floats(10))
    finally:
        emulator.set_bandwidth(0, "12GB/s")
    # Later rows were arriving, and earlier results had not left, while kernels ran.
    assert sum(behind) > len(behind) / 2 and any(ahead)


@pytest.mark.two_gpus
@pytest.mark.quiet
def test_shares_follow_speed():
    rows = collections.Counter()

    @tt.task(split="x", on="gpu")
    def uneven(x):
        # Long enough that the kernels, and not a busy host, set each card's pace.
        busy(len(x) / (UNIT // 4) * (0.03 if tt.device() == "cuda:0" else 0.3))
        rows[tt.device()] += len(x)

    with tt.Runtime(gpu_memory=4 * UNIT):
        uneven(floats(80))
    assert rows["cuda:0"] > 2 * rows["cuda:1"] > 0


@pytest.mark.parametrize(("cpu_s", "helps"), [(1, True), (100, False)])
@pytest.mark.quiet
def test_the_cpu_takes_pieces_where_that_helps(cpu_s, helps):
    rows, x = collections.Counter(), floats(20)

    @tt.task(split="x")
    def work(x):
        share = 3 * len(x) / (20 * UNIT // 4)
        busy(share) if x.is_cuda else time.sleep(share * cpu_s / 5)
        rows[x.device.type] += len(x)
        return x + 1

    with tt.Runtime(gpus=1, gpu_memory=4 * UNIT):
        assert (work(x) == 2).all()
    assert (rows["cpu"] > len(x) / 4) == helps


def test_pieces_shrink_when_another_program_comes_and_grow_when_it_goes():
    sizes, counters = [], Counters()

    @tt.task(split="x", on="gpu")
    def work(x):
        if len(sizes) == 3 and not sizes.count(None):
            sizes.append(None)
            torch.cuda.empty_cache()
            cards.occupy(0, CARD - 6 * UNIT)
        if len(sizes) == 20:
            cards.occupy(0, 0)
        scratch(0.1 * len(x), x.device)
        busy(0.03)
        sizes.append(len(x))
        return x * 2

    with tt.Runtime(gpus=1):
        assert torch.equal(work(torch.arange(20_000)), torch.arange(20_000) * 2)
    assert counters.ooms <= 3
    assert max(sizes[5:20]) <= 60 < 300 < max(sizes[20:])
    assert sum(filter(None, sizes)) == 20_000


@pytest.mark.emulator
def test_a_call_outlives_a_program_that_takes_the_whole_card():
    model, x, places = nn.Linear(16, 8192), torch.randn(8192, 16), []

    @tt.task(split="x")
    @torch.no_grad()
    def forward(model, x):
        if len(places) == 2:
            torch.cuda.empty_cache()
            cards.occupy(0, CARD)
        result = model(x).relu().sum(1)
        places.append(tt.device())
        return result

    counters = Counters()
    with tt.Runtime(gpus=1), torch.no_grad():
        torch.testing.assert_close(forward(model, x), model(x).relu().sum(1))
    assert (places[0], places[-1]) == ("cuda:0", "cpu")
    assert counters.ooms <= 3


def test_a_peak_that_no_card_could_have_had_does_not_keep_pieces_small():
    sizes = []
    work = tt.task(lambda x: sizes.append(len(x)) or x + 1, split="x", on="gpu")
    with tt.Runtime(gpus=1):
        work(torch.arange(200))
    with contextlib.closing(sqlite3.connect(History().path)) as database, database:
        damage = f"UPDATE costs SET samples = '[{1 << 40}]' WHERE curve LIKE 'memory on %'"
        assert database.execute(damage).rowcount
    with tt.Runtime(gpus=1):
        work(torch.arange(200))
    assert sizes == [200, 200]


def test_an_idle_runtime_gives_its_cache_back(monkeypatch):
    monkeypatch.setattr(timers, "_TIDY_S", 0.3)
    with tt.Runtime():
        tt.task(lambda x: x * 2, on="cuda:0")(floats(4))
        assert torch.cuda.memory_reserved(0) > KEPT
        eventually(lambda: torch.cuda.memory_reserved(0) <= KEPT)


class TestHostMemory:
    @pytest.fixture(autouse=True)
    def small_host(self, monkeypatch, clean_cards):
        monkeypatch.setattr(system, "memory_headroom", lambda: 32 * MiB)
        with tt.Runtime(gpus=1, gpu_memory=2 * UNIT):
            yield

    @pytest.mark.parametrize("on", ["any", "cpu"])
    @pytest.mark.emulator
    def test_a_model_is_cut_to_fit_the_host(self, caplog, on):
        model, x, sizes = nn.Linear(16, 65536, bias=False), torch.randn(1000, 16), []

        @tt.task(split="x", on=on)
        @torch.no_grad()
        def wide(model, x):
            if type(x) is torch.Tensor:
                sizes.append(len(x))
            return model(x).sum(1)

        torch.testing.assert_close(wide(model, x), model(x).sum(1).detach(), atol=1e-2, rtol=1e-3)
        assert sum(sizes) == 1000 and max(sizes) * 65536 * 4 <= 32 * MiB
        assert "the host has room for 32 MiB" in caplog.text

    def test_what_fits_nowhere_is_refused_before_it_runs(self):
        places = []

        @tt.task
        def huge(x):
            if type(x) is torch.Tensor:
                places.append(tt.device())
            return x.repeat(100).sum()

        with pytest.raises(tt.DoesNotFit, match=r"nor on the CPU.*32 MiB") as caught:
            huge(floats(1))
        assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
        assert places == ["cuda:0"]

    def test_a_cpu_task_is_cut_too(self):
        sizes = []
        task = tt.task(lambda x: sizes.append(x.nbytes) or x + 1, split="x")
        assert (task(np.zeros((64, MiB), np.uint8)) == 1).all()
        assert max(sizes) <= 8 * MiB

    def test_a_memory_error_makes_smaller_pieces(self):
        def picky(x):
            np.empty(1 << 60 if len(x) > 10 else 1, np.uint8)
            return x + 1

        assert tt.task(picky, split="x")(np.arange(100)).tolist() == list(range(1, 101))


def test_a_long_call_shows_progress_on_a_terminal_only(tmp_path):
    source = """
        import torch, trimtab as tt

        @tt.task(split="x", on="gpu")
        def sweep(x):
            torch.cuda._sleep(len(x) * 400)

        sweep(torch.ones(5_000_000))
    """
    command = script(tmp_path, source, card="8MiB")
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"/5000000" in shown
    assert "/5000000" not in run(command).stderr
