"""Repeated blocking calls on resident handles run on the caller's thread, to the same effect."""

import contextlib
import copy
import gc
import os
import signal
import threading

import numpy as np
import pytest
import torch
from cards import cards
from support import Counters, busy, eventually
from torch import nn

import trimtab as tt
from trimtab.values import contents

pytestmark = pytest.mark.gpu

WARM_UP = 6


class Loop:
    """A task on a model's handle, whose body does `extra` once it runs inline."""

    def __init__(self, on="cuda:0", updates=()):
        self.model, self.x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4)
        self.plain, self.handle = copy.deepcopy(self.model), tt.data(self.model)
        threads, extras = self.threads, self.extras = [], []

        def body(model, x):
            threads.append(threading.get_ident())
            if updates:
                model(x).sum().backward()
            y = model(x).detach()
            return extras.pop()(model, x, y) if extras else y

        self.task = tt.task(body, on=on, updates=updates)
        for _ in range(WARM_UP):
            self()
        assert threads[0] != threads[-1] == threading.get_ident()

    def __call__(self, extra=None):
        self.extras[:] = [extra] if extra else []
        return self.task(self.handle, self.x)

    def expected(self):
        return self.plain(self.x).detach()


everywhere = pytest.mark.parametrize("on", ["cuda:0", "cpu"])
reading_or_updating = pytest.mark.parametrize("updates", [(), "model"])


@everywhere
@reading_or_updating
def test_there_is_no_walk_of_the_model_and_no_copy_of_it(on, updates, monkeypatch):
    loop, counters, walked = Loop(on, updates), Counters(), []
    monkeypatch.setattr(contents.Contents, "_stateful", lambda _, node: walked.append(node))
    torch.testing.assert_close([loop() for _ in range(5)], [loop.expected()] * 5)
    monkeypatch.undo()
    assert set(loop.threads[-5:]) == {threading.get_ident()} and not walked
    assert counters.h2d_bytes == (5 * loop.x.nbytes if on != "cpu" else 0)
    assert counters.spin_waits == 0


@everywhere
@reading_or_updating
def test_results_are_as_ever(on, updates):
    loop = Loop(on, updates)
    assert loop(lambda model, x, y: x) is loop.x
    assert loop(lambda model, x, y: {"y": [y], "x": x})["x"] is loop.x
    assert loop(lambda model, x, y: (tt.device(), y))[0] == on
    bias = loop(lambda model, x, y: model[0].bias.detach())
    assert bias.is_cpu and bias.data_ptr() != loop.handle.get()[0].bias.data_ptr()


@everywhere
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, x, y: x.add_(1), "wrote to `x`"),
        (lambda model, x, y: model(x).sum().backward(), "wrote to `model`"),
        (lambda model, x, y: model(x), "requires grad"),
    ],
)
def test_mistakes_are_still_caught(on, mistake, message):
    with pytest.raises(tt.TrimtabError, match=message):
        Loop(on)(mistake)


@everywhere
@reading_or_updating
def test_an_error_leaves_the_thread_and_the_handle_usable(on, updates):
    def fail(*_):
        torch.set_grad_enabled(False)
        raise KeyError

    loop, stream = Loop(on, updates), torch.cuda.current_stream()
    with pytest.raises(KeyError):
        loop(fail)
    assert torch.is_grad_enabled() and torch.autograd.is_multithreading_enabled()
    assert torch.cuda.current_stream() == stream and tt.device() == "cpu"
    torch.testing.assert_close(loop(), loop.expected())


@reading_or_updating
def test_running_out_of_memory_is_survived_and_applied_once(updates):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    loop = Loop(updates=updates)
    torch.testing.assert_close(loop(run_out), loop.expected())
    assert loop.threads[-2] == threading.get_ident() != loop.threads[-1]
    if updates:
        assert loop.handle.get()[1].bias.grad.tolist() == [WARM_UP + 1] * 4


@everywhere
@reading_or_updating
def test_a_body_may_call_tasks(on, updates):
    loop, double = Loop(on, updates), tt.task(lambda y: y * 2, on="cuda:0")
    torch.testing.assert_close(loop(lambda model, x, y: double(y)), loop.expected() * 2)
    torch.testing.assert_close(loop(), loop.expected())


@everywhere
def test_other_threads_wait_their_turn(on):
    loop, seen = Loop(on, updates="model"), []
    other = threading.Thread(target=lambda: seen.append(loop.handle.get()[1].bias.grad.tolist()))

    def meanwhile(model, x, y):
        other.start()
        other.join(0.2)
        model(x).sum().backward()

    loop(meanwhile)
    other.join()
    assert seen == [[WARM_UP + 2] * 4]


def test_autocast_for_the_other_device_still_applies():
    product, handle = tt.task(lambda m, x: m(x).dtype, on="gpu"), tt.data(nn.Linear(2, 2))
    with torch.autocast("cpu", torch.bfloat16):
        assert {product(handle, torch.ones(2)) for _ in range(2 * WARM_UP)} == {torch.bfloat16}


def test_an_update_starts_from_what_the_program_wrote_beside_a_replica():
    model = nn.Linear(64, 4)
    handle, read = tt.data(model), tt.task(lambda m: m.bias.dim(), on="cuda:0")
    bump = tt.task(lambda m: m.weight.data.add_(1).dim(), updates="m", on="cuda:0")
    expected = model.weight[1, 17].item() + 11 * 2 * WARM_UP
    for _ in range(2 * WARM_UP):
        bump(handle), model.state_dict(), read(handle)
        model.weight.data[1, 17] += 10
    assert handle.get().weight[1, 17].item() == pytest.approx(expected)


def test_closing_waits_for_it():
    with tt.Runtime() as runtime:
        loop = Loop(updates="model")
        loop(lambda *_: runtime.shutdown(wait=False))
    assert loop.model[1].bias.grad.tolist() == [WARM_UP + 1] * 4 and loop.model[1].bias.is_cpu


def test_ctrl_c_waits_for_the_body_unless_it_is_repeated():
    def interrupted(times):
        def extra(*_):
            for _ in range(times):
                os.kill(os.getpid(), signal.SIGINT)
            ended.append(times)

        return extra

    ended, loop = [], Loop(updates="model")
    for times in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            loop(interrupted(times))
    assert ended == [1] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@reading_or_updating
def test_it_returns_only_when_its_kernels_have_ended(updates):
    loop = Loop(updates=updates)
    with torch.cuda.stream(torch.cuda.Stream(0)):
        loop(lambda *_: busy(0.05))
        assert torch.cuda.current_stream().query()


def test_an_argument_that_shares_the_handles_memory_is_noticed():
    state = torch.zeros(2, 4)
    rows, handle = state.numpy(), tt.data(state)
    add = tt.task(lambda state, row: (state.add_(1), row.sum().item())[1], updates="state")
    for _ in range(20):
        add(handle, torch.ones(4))
    assert add(handle, torch.from_numpy(rows[0])) == 4 * 21 and np.all(rows == 21)


def test_a_failure_does_not_keep_the_handle():
    loop = Loop(updates="model")
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            loop(lambda *_: 1 / 0)
        del loop.handle
        eventually(lambda: cards.allocated(0) == 0, seconds=2)
    finally:
        gc.enable()


def test_a_dropped_handle_is_freed_at_once():
    model = Loop(updates="model").model
    eventually(lambda: cards.allocated(0) == 0, seconds=2)
    assert model[1].bias.grad.tolist() == [WARM_UP] * 4
