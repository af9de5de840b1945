"""`estimate`, against the peaks that calls then really have."""

import copy
import itertools
import threading
import types

import pytest
import torch
from cards import REAL, TRACED_AT_LEAST, UNIT, cards
from support import CARD, Counters, MiB, busy, floats
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def one_gpu(clean_cards):
    with tt.Runtime(gpus=1):
        yield


def mlp():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)), (512, 256)


def conv_net():
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers), (16, 3, 32, 32)


def transformer():
    return nn.TransformerEncoderLayer(128, 4, 512, dropout=0), (32, 16, 128)


@tt.task(on="gpu", split="x")
@torch.no_grad()
def infer(model, x):
    return model(x)


@tt.task(on="gpu", updates=("model", "optimizer"))
def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def true_peak(task, *args):
    torch.cuda.reset_peak_memory_stats(0)
    task(*args)
    return torch.cuda.max_memory_allocated(0)


@pytest.mark.parametrize("make", [mlp, conv_net, transformer])
def test_inference_before_and_after_a_run(make):
    model, shape = make()
    args, counters = (model.eval(), torch.randn(shape)), Counters()
    before = infer.estimate(*args)
    assert counters.h2d_bytes == 0 and (REAL or counters.kernels == 0)
    assert (before.source, before.fits, before.device, before.seconds) == (
        "traced",
        True,
        "cuda:0",
        None,
    )
    peak = true_peak(infer, *args)
    assert TRACED_AT_LEAST <= before.peak_bytes / peak <= 1.3
    after = infer.estimate(*args)
    assert after.source == "measured" and after.peak_bytes == pytest.approx(peak, rel=0.1)
    infer(*args)
    assert infer.estimate(*args).seconds > 0


@pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
@pytest.mark.parametrize("make", [mlp, conv_net, transformer])
def test_training_counts_adams_state_and_changes_nothing(make, wrap):
    model, shape = make()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(shape)
    weights, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    args = wrap(model), wrap(optimizer), x
    before = train.estimate(*args)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng)
    assert TRACED_AT_LEAST <= before.peak_bytes / true_peak(train, *args) <= 1.3
    for _ in range(2):
        after = train.estimate(*args)
        assert after.source == "measured"
        assert after.peak_bytes == pytest.approx(true_peak(train, *args), rel=0.1)


def test_measurements_give_a_fixed_part_and_a_part_for_each_row():
    @tt.task(on="gpu", split="x")
    def untraceable(x):
        table = torch.empty(MiB, device=x.device)
        return x[x.sum(1) > 0] * 2 + table[:1].zero_()

    for rows in (100, 200):
        untraceable(torch.ones(rows, 1024))
    estimate = untraceable.estimate(torch.ones(2000, 1024))
    assert estimate.source == "measured"
    assert estimate.peak_bytes == pytest.approx(
        true_peak(untraceable, torch.ones(2000, 1024)), rel=0.1
    )


def test_unknown_is_reported_as_unknown_unless_declared():
    task = tt.task(lambda x: x[x > 0])
    unknown = task.estimate(floats(1))
    assert (unknown.source, unknown.peak_bytes, unknown.fits) == ("unknown", None, None)
    declared = task.options(gpu_memory=3 * UNIT).estimate(floats(1))
    assert (declared.source, declared.peak_bytes, declared.fits) == ("declared", 4 * UNIT, True)
    too_big = task.estimate(floats(65))
    assert (too_big.fits, too_big.device) == (False, "cpu")


def test_it_says_where_the_call_would_run_now():
    double, x = tt.task(lambda x: x * 2), floats(4)
    assert double.estimate(x).peak_bytes == 8 * UNIT
    cards.occupy(0, CARD - 6 * UNIT)
    answers = [double.options(**o).estimate(x) for o in ({}, {"split": "x"}, {"on": "gpu"})]
    assert [(e.fits, e.device) for e in answers] == [
        (False, "cpu"),
        (False, "cuda:0"),
        (False, None),
    ]


def test_a_call_after_its_estimate_does_not_have_to_fail_first():
    model, x, counters = nn.Linear(16, 16384), torch.ones(2000 * UNIT // MiB, 16), Counters()
    task = tt.task(lambda model, x: model(x).sum(1), split="x", on="gpu")
    with torch.no_grad():
        assert not task.estimate(model, x).fits
        task(model, x)
    assert counters.ooms == 0


def test_a_call_that_fits_is_not_traced():
    runs = itertools.count()
    tt.task(lambda x: next(runs))(floats(1))
    assert next(runs) == 1


def test_what_the_body_writes_outside_its_arguments_is_put_back():
    features, meter, model = (
        {"last": 1},
        types.SimpleNamespace(total=3.0, out=None),
        nn.Linear(2, 2),
    )
    model.register_forward_hook(lambda m, i, out: setattr(meter, "out", out))

    @tt.task
    @torch.no_grad()
    def work(model, x):
        features["last"] = model(x)
        meter.total += x.sum().item()

    assert work.estimate(model, torch.ones(2)).source == "traced"
    assert (features, meter.total, meter.out) == ({"last": 1}, 3, None)


def test_a_measurement_does_not_speak_for_a_much_bigger_number():
    repeat = tt.task(lambda x, times: x.repeat(times).sum(), on="gpu")
    repeat(floats(0.01), 1)
    assert repeat.estimate(floats(0.01), 1).source == "measured"
    assert repeat.estimate(floats(0.01), 10_000).fits is False


def test_a_trace_tells_a_waiting_call_how_much_to_wait_for():
    task = tt.task(lambda x: x.repeat(10).repeat(4).sum(), on="gpu", page=False)
    counters = Counters()
    cards.occupy(0, CARD - 5 * UNIT)
    future = task.submit(floats(1))
    for free in (15, 25):
        with pytest.raises(TimeoutError):
            future.result(1.0)
        cards.occupy(0, CARD - free * UNIT)
    with pytest.raises(TimeoutError):
        future.result(0.5)
    cards.occupy(0, 0)
    future.result(20)
    assert counters.ooms == 1


def test_a_call_in_pieces_gets_the_place_and_time_of_its_pieces():
    @tt.task(split="x")
    def slow(x):
        if x.is_cuda:
            busy(len(x) / 1000)
        return x.sum(1)

    x = torch.ones(200, UNIT >> 6)
    with tt.Runtime(gpus=1, gpu_memory=4 * UNIT):
        for _ in range(3):
            slow.options(on="cpu")(x)
        slow(x)
        estimate = slow.estimate(x)
    # The CPU is far faster, but a call that does not fit whole is not compared with it.
    assert (estimate.fits, estimate.device) == (False, "cuda:0")
    assert estimate.seconds >= 0.15


def test_what_another_thread_writes_meanwhile_is_not_undone():
    def worker():
        started.set()
        asked.wait()
        log.append("written")
        written.set()

    @tt.task
    def work(x):
        asked.set()
        written.wait()
        return x * len(log)

    log, (started, asked, written) = [], (threading.Event() for _ in range(3))
    thread = threading.Thread(target=worker)
    thread.start()
    started.wait()
    work.estimate(floats(1))
    asked.set()
    thread.join()
    assert log == ["written"]
    assert work.estimate(floats(1)).source == "traced"


def test_a_call_that_waits_is_no_other_thread(capsys):
    def body(x):
        print(type(x).__name__)
        return x.repeat(10).sum()

    cards.occupy(0, CARD - 5 * UNIT)
    counters = Counters()
    tt.task(body, page=False, wait=0)(floats(1))
    assert counters.ooms and "Fake" not in capsys.readouterr().out
