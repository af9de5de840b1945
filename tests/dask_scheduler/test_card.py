"""Stock array programs on a card."""

import threading
import time
import warnings
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
import xarray as xr
from dask.callbacks import Callback
from explaining import explain
from support import Counters, MiB, eventually, run, script

import trimtab as tt
from trimtab.dask import get, worth

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).random((128, 128))


@pytest.fixture
def card(monkeypatch):
    """Its counters. Every stage that can run there does."""
    monkeypatch.setattr(worth, "prefers_card", True)
    with tt.Runtime(gpus=1):
        yield Counters()


def lazy(x=X, chunks=64):
    return da.from_array(x, chunks)


def check(array, **options):
    got, expected = array.compute(scheduler=get, **options), array.compute(scheduler="sync")
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
    np.testing.assert_allclose(got, expected, rtol=1e-5 if got.dtype == "f4" else 1e-11, atol=1e-11)
    return got


PROGRAMS = {
    "product": lambda x: np.tanh(x @ x.T / 128) @ x,
    "tensordot": lambda x: da.tensordot(x, x, 1),
    "einsum": lambda x: da.einsum("ij,kj->ik", x, x),
    "fft": lambda x: da.fft.irfft(da.fft.rfft(x.rechunk((32, -1))) * 2j),
    "chain": lambda x: da.where(x > 0.5, np.sin(x), 0)[1:].astype("f4") ** 2,
    "anomaly": lambda x: (x - x.mean()) / x.std(0),
    "scalar": lambda x: np.exp(x).rechunk(-1).sum(),
    "own function": lambda x: np.sqrt(np.exp(x).map_blocks(np.sort) + x),
    "random": lambda x: da.random.default_rng(0).random(x.shape, chunks=64) * x,
    "xarray": lambda x: (xr.DataArray(x).where(lambda a: a > 0.1) ** 2).std("dim_0").data,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_gives_what_dask_does(card, program):
    assert np.size(check(program(lazy()))) and card.kernels


@pytest.mark.two_gpus
def test_on_two_cards(monkeypatch):
    monkeypatch.setattr(worth, "prefers_card", True)
    cards = Counters(0), Counters(1)
    check(PROGRAMS["product"](lazy(chunks=32)))
    assert sum(card.kernels for card in cards) >= 128


@pytest.mark.parametrize("is_made", [False, True])
def test_chunks_cross_the_bus_once_each_way(card, is_made):
    x = da.random.default_rng(0).random(X.shape, chunks=64) if is_made else lazy()
    check(PROGRAMS["product"](x))
    assert (card.h2d_bytes, card.d2h_bytes) == (X.nbytes, X.nbytes)


def test_a_large_graph_tries_the_card_unasked_and_a_small_one_does_not():
    torch.zeros(1, device="cuda")
    with tt.Runtime(gpus=1):
        card = Counters()
        check(np.exp(lazy()).sum(0))
        assert card.kernels == 0
        check(np.exp(da.random.default_rng(0).random((2048, 1024), chunks=512)).sum(0))
        assert card.kernels


@pytest.mark.parametrize(
    ("program", "repays"),
    [
        (lambda x: ((x + 1) * 2).mean(), False),
        (lambda x: (x - x.mean()) ** 2, False),
        (lambda x: (x[1:] + x[:-1]) / 2, False),
        (lambda x: x.map_overlap(np.flip, 1, boundary="periodic") * 2 + 1, False),
        (lambda x: sum(x * n for n in range(8)), True),
        (lambda x: x**1.5, True),
        (lambda x: x @ x.T, True),
        (lambda x: (y := x[..., None].sum(2)) @ y.T, True),
    ],
)
def test_work_that_cannot_repay_its_copies_is_not_offered_to_a_card(program, repays):
    torch.zeros(1, device="cuda")
    with tt.Runtime(gpus=1):
        card = Counters()
        check(program(da.random.default_rng(0).random((2048, 1024), chunks=512)))
        assert bool(card.kernels) == repays


def test_cheap_work_stays_on_the_host_beside_work_that_leaves():
    torch.zeros(1, device="cuda")
    x, y = (da.random.default_rng(n).random((2048, 512), chunks=512) for n in (0, 1))
    with tt.Runtime(gpus=1):
        card = Counters()
        check(np.exp(x).map_blocks(np.sort) + y)
        assert 0 < card.h2d_bytes <= x.nbytes


def test_torch_is_loaded_only_when_that_may_pay(tmp_path):
    source = """
        import sys
        import dask.array as da
        from trimtab.dask import get, worth

        def work(side):
            return (da.ones((side, side), chunks=512) ** 3 * 2).sum().compute(scheduler=get)

        worth._START_S = 3600
        assert work(64) == 2 * 64**2 and work(2048) == 2 * 2048**2
        vast = da.ones((1 << 15, 1 << 15), chunks=512) * 2
        assert vast[:2, :2].sum().compute(scheduler=get) == 8
        assert "torch" not in sys.modules and worth._spent > 0
        worth._spent = worth._START_S
        da.ones((2048, 2048), chunks=512).map_blocks(lambda x: x).compute(scheduler=get)
        (da.ones((2048, 2048), chunks=512) * 2).compute(scheduler=get)
        assert work(64) == 2 * 64**2 and "torch" not in sys.modules
        assert work(2048) == 2 * 2048**2 and sys.modules["torch"].cuda.is_initialized()
    """
    run(script(tmp_path, source))


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize(
    "x",
    [np.ma.masked_less(X, 0.5), X.view(Subclass), X.astype("f2"), X.astype(">f8"), X[:0]],
    ids=["masked", "subclass", "half", "swapped", "empty"],
)
def test_other_arrays_stay_on_the_cpu(card, x):
    array = da.from_array(x, 64, asarray=False) * 2
    got = check(array)
    assert (np.ma.getmaskarray(got) == np.ma.getmaskarray(x)).all()
    assert card.h2d_bytes == 0


def test_sliding_windows_are_not_copied_out_for_a_card(card):
    windows = da.lib.stride_tricks.sliding_window_view(lazy(chunks=-1), 32, axis=1)
    check(windows.mean(-1))
    assert card.h2d_bytes == 0
    check(lazy(chunks=-1).map_blocks(np.flip) + da.ones(X.shape))
    assert card.kernels


def test_integer_products_and_division_stay_on_the_cpu(card, caplog):
    x = lazy((X * 2**40).astype(int), -1)
    for array in (x @ x, x // 7, x % -7):
        np.testing.assert_array_equal(array.compute(scheduler=get), array.compute())
    assert card.h2d_bytes == 0 and not caplog.records


def test_a_refusal_on_the_card_is_made_good_on_the_cpu(card, caplog):
    x = lazy(np.where(X > 0.999, np.inf, X), (8, -1))
    with np.errstate(invalid="ignore"):
        check(da.fft.fft(x + 1) * 2)
    check(lazy(X.astype("i1")) < 300)
    assert card.kernels and not caplog.records


def test_pytorchs_precision_settings_change_nothing(card):
    x = lazy(X.astype("f4"), -1)
    with torch.autocast("cuda", torch.bfloat16):
        check(x @ x)
    assert (kernels := card.kernels)
    for holder in (torch.backends, torch.backends.cuda.matmul):
        before, holder.fp32_precision = holder.fp32_precision, "tf32"
        try:
            check(x @ x)
        finally:
            holder.fp32_precision = before
    assert card.kernels == kernels


def test_floating_point_errors_are_reported_if_asked_for(card):
    with np.errstate(divide="raise"):
        check(1 / lazy())
        assert card.kernels
        with pytest.raises(FloatingPointError, match="divide by zero"):
            (1 / (1 / (lazy() * 0))).compute(scheduler=get)
    with np.errstate(under="raise"), pytest.raises(FloatingPointError, match="underflow"):
        np.exp(lazy() - 1000).compute(scheduler=get)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="invalid"):
        np.sqrt(-lazy()).compute(scheduler=get)


def test_a_failure_is_raised_and_frees_the_card(card, caplog):
    def fail(block):
        raise KeyError("mine")

    x = lazy()
    with pytest.raises(KeyError, match="mine"):
        ((x @ x).map_blocks(fail, meta=X[:0]) @ x).compute(scheduler=get)
    eventually(lambda: torch.cuda.memory_allocated() == 0)
    check(x @ x)
    assert not caplog.records


def test_out_of_memory_goes_to_the_cpu():
    torch.zeros(1, device="cuda")
    x, card = da.random.default_rng(0).random((2048, 1024), chunks=(1024, -1)), Counters()
    with tt.Runtime(gpus=1, gpu_memory=12 * MiB):
        check(np.sin(x) * np.cos(x) + x)
    assert card.ooms


def test_a_chunk_bigger_than_the_card_gets_no_advice_on_tasks(caplog):
    torch.zeros(1, device="cuda")
    with tt.Runtime(gpus=1, gpu_memory=12 * MiB):
        check(np.sin(da.random.default_rng(0).random((2048, 1024), chunks=-1)))
    assert "on the CPU" in caplog.text and "split=" not in caplog.text


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_a_graph_whose_chunks_overfill_the_card(monkeypatch, gpus):
    monkeypatch.setattr(worth, "prefers_card", True)
    x = da.random.default_rng(0).random((768, 768), chunks=192)
    with tt.Runtime(gpus=gpus, gpu_memory=3 * MiB):
        check((x @ x.T) * x)


@pytest.mark.emulator
@pytest.mark.parametrize("error", ["cublas", "not_implemented", "configuration"])
def test_a_kernel_that_fails_costs_no_result(card, error):
    emulator.fail_kernels(0, error, after=3)
    check(PROGRAMS["product"](lazy()))


def test_a_function_may_write_to_the_chunk_that_it_is_given(card):
    def scale(block):
        block *= 2
        return block

    for dtype in ("f8", "u2"):  # The second stays on the CPU.
        x = lazy((X * 100).astype(dtype))
        check((x + 1).T.map_blocks(scale, dtype=dtype))


@pytest.mark.parametrize("source", [lambda x: x.map_blocks(np.copy), np.exp], ids=["host", "card"])
def test_a_write_to_a_shared_chunk_is_seen_by_what_follows(card, source):
    def scale(block, _after):
        block *= 2
        return block

    x = source(lazy())
    check(da.map_blocks(scale, x, x + 1, meta=X[:0]) + x)
    assert card.kernels


def test_an_operation_with_out_writes_to_it(card):
    x, target = lazy(chunks=-1), np.zeros_like(X)
    check(x.map_blocks(np.exp, out=target, meta=X[:0]))
    np.testing.assert_array_equal(target, np.exp(X))
    check(da.map_blocks(np.add, x, 1, x * 2, meta=X[:0]))
    check(da.map_blocks(np.max, x[None], 0, x * 2, drop_axis=0, meta=X[:0]))


ORDERED = {
    "mixed": lambda x: x.T - x,
    "transposed": lambda x: x.T * 1j + 1,
    "broadcast": lambda x: x.transpose(1, 0, 2) + x[0],
    "where": lambda x: da.where(x.T > 0.5, x, 0),
    "fft": lambda x: da.fft.fft(x, axis=1),
    "fft transposed": lambda x: da.fft.fft(x.T),
    "rfftn": lambda x: da.fft.rfftn(x),
    "irfft": lambda x: da.fft.irfft(x, axis=0),
    "sum": lambda x: x.T.sum(1),
    "max": lambda x: x.T.max(1),
    "any": lambda x: (x.T > 0.9).any(1),
    "product": lambda x: x[0] @ x,
}


@pytest.mark.parametrize("program", ORDERED.values(), ids=ORDERED)
def test_a_function_gets_its_chunk_in_numpys_memory_order(card, program):
    def as_stored(block):
        return block.ravel("K").reshape(block.shape)

    array = program(lazy(X.ravel()[:512].reshape(8, 8, 8), -1))
    check(array.map_blocks(as_stored, meta=array._meta))
    assert card.kernels


def test_chunks_are_released_as_the_graph_goes(card):
    alive, counts = weakref.WeakValueDictionary(), []

    def read(block_id=None):
        alive[block_id] = block = np.ones((1, MiB // 4))
        counts.append(len(alive))
        return block

    x = da.map_blocks(read, chunks=((1,) * 100, MiB // 4), meta=X[:0])
    assert (x * 2).sum().compute(scheduler=get) == 50 * MiB
    assert card.h2d_bytes >= 200 * MiB and max(counts) < 50


def test_a_graph_of_several_batches(card, monkeypatch):
    monkeypatch.setattr("trimtab.dask.computation._BATCH", 5)
    check(PROGRAMS["product"](lazy()))
    assert card.kernels


def test_persist_store_and_several_results(card):
    y, target = lazy() * 2, np.empty_like(X)
    kept, total = dask.persist(y, (y + 1).sum(0), scheduler=get)
    assert {type(chunk) for chunk in kept.dask.values()} == {np.ndarray}
    da.store(kept + total, target, scheduler=get)
    np.testing.assert_allclose(target, X * 2 + (X * 2 + 1).sum(0))


def test_inside_a_task_and_its_thread_on_one_core(monkeypatch):
    monkeypatch.setattr(worth, "prefers_card", True)
    array, found = lazy(chunks=(64, -1)).sum(1), []

    def outer():
        found.append(array.compute(scheduler=get))
        thread = threading.Thread(target=lambda: found.append(array[:2].compute(scheduler=get)))
        thread.start()
        thread.join()

    with tt.Runtime(cpus=1, gpus=1) as runtime:
        runtime.submit(outer).result()
    np.testing.assert_allclose(np.concatenate(found), X.sum(1)[[*range(128), 0, 1]])


def test_callbacks_and_num_workers_keep_a_graph_on_the_cpu(card):
    seen = []
    with Callback(posttask=lambda key, result, *_: seen.append(type(result))):
        check(lazy() @ lazy())
    check(lazy() @ lazy(), num_workers=1)
    assert set(seen) == {np.ndarray} and card.kernels == 0


def smooth(block):
    time.sleep(0.05)
    return block


@pytest.mark.parametrize(
    ("program", "options", "cause"),
    [
        (lambda x: np.exp(x).map_blocks(smooth) + 1, {}, "smooth()"),
        (lambda x: x.map_blocks(smooth), {}, "smooth()"),
        (lambda x: (x.astype("f2") * 2).map_blocks(smooth), {}, "astype() on float16"),
        (lambda x: np.exp(x).map_blocks(smooth), {"num_workers": 1}, "num_workers="),
    ],
)
def test_explain_names_what_kept_a_graph_off_the_card(
    tmp_path, monkeypatch, program, options, cause
):
    monkeypatch.setattr(worth, "prefers_card", True)
    monkeypatch.setattr("trimtab.diagnosis.checks._LEAST_SHARE", 0)
    array = program(lazy())
    with tt.Runtime(gpus=1, trace=(path := tmp_path / "run.trace")):
        array.compute(scheduler=get, **options)
    [finding] = (f for f in explain(path)["findings"] if f["code"] == "off-card")
    assert cause in finding["evidence"] and "exp" not in finding["evidence"]
