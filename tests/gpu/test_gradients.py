"""A forward and backward pass in pieces gives the gradients of the whole, or is not cut."""

import copy
import threading
import types

import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from cards import UNIT, cards
from support import Counters, eventually, scratch
from torch import nn

import trimtab as tt

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_card")]

ROWS = 777


def compare(body, *, combine="mean", wrap=lambda model: model, calls=2, home="cpu"):
    """Returns the sizes of the runs that finished."""
    sizes = []

    def hungry(model, x, y):
        scratch(0.05 * len(x), tt.device())
        result = body(model, x, y)
        sizes.append(len(x))
        return result

    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    model[0].bias.requires_grad_(False)
    model.meter = types.SimpleNamespace(calls=0, rows=np.zeros(1))
    model[0].bias.grad = torch.ones(8).double()
    plain = copy.deepcopy(model)
    plain[0].bias.grad = torch.ones(8).double()
    given = wrap(model.to(home))
    task = tt.task(hungry, split=("x", "y"), updates="model", combine=combine)
    for _ in range(calls):
        x, y = torch.randn(ROWS, 3).double(), torch.randn(ROWS, 1).double()
        torch.testing.assert_close(task(given, x, y), body(plain, x, y))
    if given is not model:
        given.get()
    for ours, theirs in zip(model.cpu().parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))
    return sizes


def backward(model, x, y, reduction="mean"):
    loss = nn.functional.mse_loss(model(x), y, reduction=reduction)
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("wrap", [lambda model: model, tt.data])
@pytest.mark.parametrize("combine", ["mean", "sum"])
def test_uneven_pieces_add_up_to_the_whole(combine, wrap):
    sizes = compare(lambda m, x, y: backward(m, x, y, combine), combine=combine, wrap=wrap)
    assert max(sizes) < ROWS and len(set(sizes)) > 1


def test_a_model_that_lives_on_the_card():
    assert max(compare(backward, home="cuda:0")) < ROWS


@pytest.mark.parametrize(
    "clear",
    [
        lambda model: model.zero_grad(),
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: [p.grad.data.zero_() for p in model.parameters() if p.grad is not None],
    ],
)
def test_a_body_may_clear_the_gradients_first(clear):
    assert max(compare(lambda m, x, y: (clear(m), backward(m, x, y))[1])) < ROWS


def test_a_loss_that_ignores_targets_is_no_mean_over_rows(caplog):
    def masked(model, x, y):
        labels = torch.where(y[:, 0] > 0.5, -100, 0)
        loss = nn.functional.cross_entropy(torch.cat([model(x), x], 1), labels)
        loss.backward()
        return loss.detach()

    assert compare(masked)[-1] == ROWS
    assert "reduction='sum'" in caplog.text


def test_class_losses_that_ignore_nothing_may_be_taken_in_any_groups():
    def in_groups(model, x, y):
        groups = torch.cat([model(x), x], 1).split(50)
        losses = [
            nn.functional.cross_entropy(g, g.new_zeros(len(g)).long()) * len(g) for g in groups
        ]
        loss = sum(losses) / len(x)
        loss.backward()
        return loss.detach()

    assert max(compare(in_groups, calls=1)) < ROWS


def test_rows_that_want_gradients_are_not_cut():
    @tt.task(split="x", updates="x", combine="sum")
    def saliency(x):
        scratch(0.05 * len(x), tt.device())
        x.square().sum().backward()

    x = torch.randn(ROWS, requires_grad=True)
    saliency(x)
    torch.testing.assert_close(x.grad, 2 * x.detach())


@pytest.mark.parametrize("wrap", [lambda model: model, tt.data])
def test_rebinding_a_parameters_data_is_no_race(wrap):
    @tt.task(updates="model", on="gpu")
    def halve(model):
        for weight in model.parameters():
            weight.data = weight.data / 2

    model = nn.Linear(4, 4)
    expected, given = model.weight.detach() / 8, wrap(model)
    for _ in range(3):
        halve(given)
    assert torch.equal((model if given is model else given.get()).weight, expected)


def test_a_piece_that_fails_in_backward_is_counted_once():
    def flaky(model, x, y):
        if x.is_cuda and not failed:
            failed.append(emulator.fail_allocations(0, after=8))
        return backward(model, x, y)

    failed = []
    assert max(compare(flaky)) < ROWS
    assert cards.allocated(0) == 0


def clip(model, x, y):
    loss = backward(model, x, y)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return loss


def descend(model, x, y):
    loss = backward(model, x, y)
    with torch.no_grad():
        model[2].weight -= model[2].weight.grad
    return loss


def count(model, x, y):
    model.steps = getattr(model, "steps", 0) + 1
    return backward(model, x, y) * model.steps


def clamp_unseen(model, x, y):
    loss = backward(model, x, y)
    model[2].weight.grad.data.clamp_(-1e-3, 1e-3)
    return loss


def descend_unseen(model, x, y):
    loss = backward(model, x, y)
    model[2].weight.data -= model[2].weight.grad
    return loss


def meter(model, x, y):
    model.meter.calls += 1
    model.meter.rows += len(x)
    return backward(model, x, y) * model.meter.calls * float(model.meter.rows[0])


@pytest.mark.parametrize("body", [clip, descend, count, clamp_unseen, descend_unseen, meter])
def test_a_body_that_does_more_runs_whole(body, caplog):
    assert compare(body)[-1] == ROWS
    assert "does more to its model" in caplog.text


def test_it_is_not_cut_if_the_weights_of_the_pieces_are_unknown(caplog):
    sizes = compare(lambda m, x, y: backward(m, x, y).expand(len(x)), combine="concat")
    assert set(sizes) == {ROWS}
    assert "combine='sum' or 'mean'" in caplog.text


@pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
@pytest.mark.parametrize("width", [8, 400])
def test_a_step_cut_short_at_any_allocation_is_applied_once(wrap, width):
    @tt.task(updates=("model", "optimizer"), on="gpu")
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if x.is_cuda and pending:
            emulator.fail_allocations(0, after=pending.pop())
        optimizer.step()

    # In float32, Adam would magnify the rounding of gradients that are nearly zero.
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 2)).double()
    models = model, copy.deepcopy(model)
    ours, plain = ((m, torch.optim.Adam(m.parameters(), foreach=False)) for m in models)
    given, pending = [wrap(each) for each in ours], []
    for after in range(0, 8):
        pending.append(after)
        x = torch.randn(4, width).double()
        step(*given, x)
        step.__wrapped__(*plain, x)
    if given[0] is not model:
        given[0].get()
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict())
    assert {state["step"].item() for state in ours[1].state.values()} == {8}


@pytest.mark.parametrize("wrap", [lambda model: model, tt.data])
def test_pieces_share_one_upload_of_the_weights_and_none_of_the_gradients(wrap):
    @tt.task(split=("x", "y"), updates="model", combine="mean", on="gpu")
    def hungry(model, x, y):
        scratch(0.05 * len(x), tt.device())
        pieces.append(len(x))
        return backward(model, x, y)

    @tt.task(updates="model", on="gpu")
    @torch.no_grad()
    def descend(model):
        for weight in model.parameters():
            weight -= 0.01 * weight.grad

    model = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 1))
    size = sum(weight.nbytes for weight in model.parameters())
    plain, given, pieces = copy.deepcopy(model), wrap(model), []
    x, y = torch.randn(ROWS, 3), torch.randn(ROWS, 1)
    hungry(given, x, y), backward(plain, x, y)
    # With a handle, the newest weights are now on the card alone.
    descend(given), descend.__wrapped__(plain)
    pieces.clear()
    counters = Counters()
    torch.testing.assert_close(hungry(given, x, y), backward(plain, x, y))
    assert len(pieces) > 3 and size < counters.h2d_bytes < 1.5 * size
    eventually(lambda: cards.allocated(0) == 0)


def test_weights_that_a_failed_piece_changed_are_not_used(caplog):
    def spoil_once(model, x, y):
        if x.is_cuda and not spoiled.is_set():
            spoiled.set()
            model[2].weight.data.zero_()
            scratch(100, tt.device())
        return backward(model, x, y)

    spoiled = threading.Event()
    assert compare(spoil_once, calls=1) == [ROWS]
    assert spoiled.is_set() and "does more to its model" in caplog.text


def test_a_setting_that_is_filled_in_on_first_use_reaches_the_model():
    @tt.task(split=("x", "y"), updates="model", combine="mean", on="gpu")
    def choose(model, x, y):
        scratch(0.05 * len(x), tt.device())
        model.mode = model.config.mode = "regression"
        return backward(model, x, y)

    model = nn.Linear(3, 1)
    model.mode, model.config = None, types.SimpleNamespace(mode=None)
    choose(model, torch.randn(ROWS, 3), torch.randn(ROWS, 1))
    assert model.mode == model.config.mode == "regression"


@pytest.mark.two_gpus
def test_no_card_gets_the_weights_again_when_the_rows_are_a_future():
    @tt.task(split=("x", "y"), updates="model", combine="mean", on="gpu")
    def hungry(model, x, y):
        scratch(0.05 * len(x), tt.device())
        return backward(lambda rows: model(rows)[0][:, -1], x, y)

    model, x, y = nn.LSTM(3, 256, batch_first=True), torch.randn(ROWS, 1, 3), torch.randn(ROWS, 256)
    plain, size = copy.deepcopy(model), sum(weight.nbytes for weight in model.parameters())
    with tt.Runtime(gpus=2, gpu_memory=12 * UNIT) as runtime:
        both, handle = [Counters(0), Counters(1)], tt.data(model)
        loss = hungry.submit(handle, runtime.submit(torch.clone, x), y)
    torch.testing.assert_close(loss.result(), hungry.__wrapped__(plain, x, y))
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, plain)))
    # A whole call is tried first on each, with a replica of its own.
    assert size < max(card.h2d_bytes for card in both) < 2 * size + 3 * y.nbytes
