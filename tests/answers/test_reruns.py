"""A body that runs again finds what it would have found, or is not run again."""

import argparse
import array
import collections
import io
import itertools
import queue
import random
import signal
import threading
import types

import numpy as np
import pytest
import torch
from answers import reruns
from cards import UNIT
from support import eventually, home, plain_or_handle, run, scratch, script
from torch import nn
from torch.utils.data import DataLoader

import trimtab as tt

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_card")]


class Slotted:
    __slots__ = ("count", "unset")


def state():
    slotted = Slotted()
    slotted.count = 0
    held = types.SimpleNamespace(
        slotted=slotted,
        generators=[np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
        torch=torch.Generator().manual_seed(0),
        window=collections.deque(range(5)),
        seen=set(),
        tallies=[np.zeros(2), torch.zeros(2), bytearray(2), array.array("i", [0, 0])],
        history=list(range(3000)),
    )
    for _ in range(12):
        held = types.SimpleNamespace(inner={"held": held})
    return held


def advance(held):
    while hasattr(held, "inner"):
        held = held.inner["held"]
    held.slotted.count += 1
    held.slotted.unset = getattr(held.slotted, "unset", 0) + 1
    held.seen.add(len(held.seen))
    held.history.append(0)
    for tally in held.tallies:
        tally[0] += 1
    return [
        held.slotted.count,
        held.slotted.unset,
        held.window.popleft(),
        len(held.seen),
        len(held.history),
        [int(tally[0]) for tally in held.tallies],
        [generator.random() for generator in held.generators],
        torch.rand(1, generator=held.torch).item(),
    ]


@pytest.mark.parametrize("updates", [None, "model"])
@plain_or_handle
def test_what_a_model_holds_is_put_back_at_any_depth(wrap, updates, caplog):
    @tt.task(updates=updates, page=False)
    def step(model, x):
        found = advance(model.held), advance(model.weight.held)
        scratch(20, tt.device())
        return found

    def model():
        made = nn.Linear(1, 1)
        made.held, made.weight.held = state(), state()
        return made

    ours, plain = wrap(model()), model()
    assert step(ours, torch.ones(1)) == step.__wrapped__(plain, torch.ones(1))
    assert advance(home(ours).held) == advance(plain.held)
    assert "runs on the CPU" in caplog.text and "twice" not in caplog.text


def test_so_is_what_other_arguments_hold(caplog):
    @tt.task(page=False)
    def step(x, held, log):
        log["calls"].append(advance(held))
        scratch(20, tt.device())

    log = {"calls": []}
    step(torch.ones(1), state(), log)
    assert log == {"calls": [advance(state())]}
    assert "runs on the CPU" in caplog.text


def test_the_idle_workers_of_torch_compile_do_not_stop_that(tmp_path):
    source = """
        import threading, torch, trimtab as tt
        from torch._inductor.compile_worker.subproc_pool import SubprocPool

        @tt.task(page=False)
        def step(x, log):
            log.append(x.device.type)
            torch.empty(32 << 20, device=x.device)

        pool = SubprocPool(1, quiesce=True)
        pool.submit(abs, 1).result()
        assert threading.active_count() > 1
        with tt.Runtime(gpu_memory="64MiB"):
            step(torch.ones(1), log := [])
        pool.shutdown()
        assert log == ["cpu"], log
    """
    errors = run(script(tmp_path, source)).stderr
    assert "runs on the CPU" in errors and "twice" not in errors


CALLS = 0


def collecting_model():
    model, features, rows, total = nn.Linear(4, 4), [], 0, torch.zeros(())

    def collect(module, args, out):
        nonlocal rows
        global CALLS
        rows, CALLS = rows + len(out), CALLS + 1
        features.append(out.cpu())
        total.add_(len(out))

    model.register_forward_hook(collect)
    return model, features, lambda: (rows, total.item())


@torch.no_grad()
def hungry(model, x):
    result = model(x)
    scratch(0.02 * len(x), tt.device())
    return result


@pytest.mark.parametrize("split", [None, "x"])
@plain_or_handle
def test_a_hook_collects_each_row_once_and_in_order(wrap, split, caplog):
    (model, features, counts), x, calls = collecting_model(), torch.randn(1000, 4), CALLS
    with tt.Runtime(gpu_memory=8 * UNIT):
        result = tt.task(hungry, split=split, page=False)(wrap(model), x)
    torch.testing.assert_close(torch.cat(features), result)
    assert counts() == (1000, 1000) and CALLS - calls == len(features)
    assert ("once for each piece" in caplog.text) == bool(split)
    assert "twice" not in caplog.text


def test_a_call_that_does_not_block_is_paged_rather_than_repeated():
    @torch.no_grad()
    def wide(model, x, rng):
        result = model(x) + rng.random()
        held = [scratch(1, tt.device()) for _ in range(12)]
        return result, len(held)

    (model, features, _), x = collecting_model(), torch.randn(10, 4)
    got = tt.task(wide).submit(model, x, np.random.default_rng(0)).result()
    assert len(features) == 1
    torch.testing.assert_close(got, wide(model, x, np.random.default_rng(0)))


def test_what_the_caller_adds_meanwhile_is_kept_and_the_repeat_is_reported(caplog):
    started, added = threading.Event(), threading.Event()

    def waiting(model, x):
        started.set()
        assert added.wait(10)
        return hungry(model, x)

    model, features, _ = collecting_model()
    future = tt.task(waiting, page=False).submit(model, torch.randn(1000, 4))
    assert started.wait(10)
    features.append("the caller's")
    added.set()
    future.result()
    assert features[0] == "the caller's"
    assert "what a hook collects outside the task may now be there twice" in caplog.text


def test_a_hook_whose_effects_cannot_be_seen_is_reported(caplog):
    def announce(module, args, out):
        print(out.shape)

    model = nn.Linear(4, 4)
    model.register_forward_hook(announce)
    tt.task(hungry, split="x")(model, torch.randn(1000, 4))
    assert "the hook announce() may have had its effects twice" in caplog.text


def test_a_hook_that_only_computes_is_not(caplog):
    model, settings, shift = nn.Linear(4, 4), {"scale": 2}, 1
    model.register_forward_hook(lambda m, args, out: torch.relu(out) * settings["scale"] + shift)
    x = torch.randn(1000, 4)
    torch.testing.assert_close(tt.task(hungry, split="x")(model, x), hungry(model, x))
    assert "split its" in caplog.text and "hook" not in caplog.text


def filled(items):
    made = queue.SimpleQueue()
    for item in items:
        made.put(item)
    return made


SIZES = [1, 2, 12, 3]
SOURCES = {
    "generator": (lambda: (n for n in SIZES), next),
    "map": (lambda: map(int, SIZES), next),
    "loader": (lambda: iter(DataLoader(SIZES)), lambda x: int(next(x))),
    "in an object": (lambda: types.SimpleNamespace(a=[iter(SIZES)]), lambda x: next(x.a[0])),
    "behind a function": (lambda: (lambda it: lambda: next(it))(iter(SIZES)), lambda x: x()),
    "behind a method": (lambda: iter(SIZES).__next__, lambda x: x()),
    "file": (lambda: io.BytesIO(bytes(SIZES)), lambda x: x.read(1)[0]),
    "queue": (lambda: filled(SIZES), lambda x: x.get_nowait()),
}


@pytest.mark.parametrize("page", [True, False])
@pytest.mark.parametrize("kind", SOURCES)
def test_what_a_run_uses_up_is_used_once(kind, page, caplog):
    make, take = SOURCES[kind]

    @tt.task(page=page)
    def consume(x, source):
        sizes = []
        for _ in SIZES:
            sizes.append(take(source))
            held = [scratch(1, x.device) for _ in range(sizes[-1])]
            del held
        return sizes, x.is_cuda

    assert consume(torch.ones(1), make()) == (SIZES, page)
    assert ("which a run uses up" in caplog.text or "that a run uses up" in caplog.text) != page


@plain_or_handle
def test_so_is_what_it_captures_even_in_a_loop_that_had_room(wrap):
    sizes, steps = iter([1] * 8 + [12, 1]), itertools.count()

    @tt.task(on="gpu")
    def consume(model):
        size = next(sizes)
        return next(steps), len([scratch(1, tt.device()) for _ in range(size)])

    model = wrap(nn.Linear(1, 1))
    assert [consume(model) for _ in range(10)] == list(enumerate([1] * 8 + [12, 1]))


def test_batches_that_stay_on_the_host_keep_the_call_there(caplog):
    @tt.task
    @torch.no_grad()
    def count(model, batches):
        return sum(len(model(x)) for x in batches)

    assert count(nn.Linear(4, 4), iter(DataLoader(torch.randn(50, 4), batch_size=8))) == 50
    assert "does not put the items on tt.device()" in caplog.text


def test_a_run_that_fails_all_the_same_is_not_repeated():
    @tt.task(on="gpu", page=False)
    def consume(x, sizes):
        scratch(next(sizes), x.device)

    sizes = iter([20, 1])
    with pytest.raises(tt.TrimtabError, match="`sizes` holds a list_iterator, which a run uses up"):
        consume(torch.ones(1), sizes)
    assert list(sizes) == [1]


def test_nor_is_it_cut_or_traced(caplog):
    @tt.task(split="x")
    def shift(x, offsets):
        offset = next(offsets)
        return len([scratch(len(x) / 100, x.device) for _ in range(12)]) * x + offset

    x, offsets = torch.ones(100), iter(range(5))
    shift.estimate(x, offsets)
    assert torch.equal(shift(x, offsets), 12 * x)
    assert "It is not split, because `offsets` holds" in caplog.text


@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(60))
def test_seeded_programs(seed):
    reruns.check(seed)


def test_a_call_that_has_just_returned_does_not_count_as_running_beside_the_next(caplog):
    class Lingering(dict):
        """As if the thread that gave a call its result had then lost its core."""

        def pop(self, task, default):
            return self[task]

    @tt.task(page=False)
    def step(x, held):
        held.count += 1
        scratch(20, tt.device())

    held = types.SimpleNamespace(count=0)
    with tt.Runtime(gpus=1, gpu_memory=8 * UNIT) as runtime:
        calls = runtime._submitter.engine.calls = Lingering()
        try:
            runtime.submit(abs, 1).result()
            step(torch.ones(1), held)
        finally:
            runtime._submitter.engine.calls = {}
    assert (len(calls), held.count) == (2, 1) and "twice" not in caplog.text


class TestWhatOthersWriteMeanwhileIsKept:
    def repeat(self, held, meanwhile):
        @tt.task(page=False)
        def step(x, held):
            if x.is_cuda:
                meanwhile()
                eventually(lambda: held.stop)
            scratch(20, tt.device())

        step(torch.ones(1), held)

    def test_by_a_thread(self, caplog):
        held, started = types.SimpleNamespace(stop=False), threading.Event()
        thread = threading.Thread(target=lambda: started.wait(10) and setattr(held, "stop", True))
        thread.start()
        self.repeat(held, started.set)
        thread.join()
        assert held.stop and "may have changed an object in its arguments" in caplog.text

    def test_by_a_signals_handler(self):
        held = argparse.Namespace(stop=False)
        before = signal.signal(signal.SIGUSR1, lambda *_: setattr(held, "stop", True))
        try:
            self.repeat(
                held, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            )
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert held.stop

    def test_by_a_caller_that_draws(self):
        rng, started, drawn = random.Random(0), threading.Event(), threading.Event()

        @tt.task(page=False)
        def step(x, rng):
            started.set()
            assert drawn.wait(10)
            scratch(20, tt.device())

        future = step.submit(torch.ones(1), rng)
        assert started.wait(10)
        first = rng.random()
        drawn.set()
        future.result()
        assert rng.random() != first


def test_changes_beyond_the_search_are_reported(caplog):
    @tt.task(page=False)
    def step(x, records):
        for record in records:
            record.visits += 1
        scratch(20, tt.device())

    step(torch.ones(1), [types.SimpleNamespace(visits=0) for _ in range(6000)])
    assert "may have changed an object in its arguments twice" in caplog.text


def test_a_models_trainer_keeps_no_call_from_being_cut(caplog):
    model, x = nn.Linear(4, 4), torch.randn(1000, 4)
    model.loader = DataLoader(SIZES)
    model.trainer = torch.profiler.profile()  # An object of a library's.
    model.loader._iterator = model.trainer.batches = iter(SIZES)
    torch.testing.assert_close(tt.task(hungry, split="x")(model, x), hungry(model, x))
    assert "split its" in caplog.text
