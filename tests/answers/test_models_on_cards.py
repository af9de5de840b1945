"""Split calls whose model, or whose rows, live on a card already."""

import numpy as np
import pytest
import torch
from cards import CARD, UNIT, cards
from support import Counters, plain_or_handle, scratch
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("on", ["any", "cpu", "gpu"])
@pytest.mark.parametrize("combine", ["concat", "sum"])
def test_a_body_that_uses_a_card_through_what_it_captures(on, combine, caplog):
    models = {"embed": nn.Linear(1, 4).cuda()}

    @tt.task(split="texts", on=on, combine=combine)
    @torch.no_grad()
    def embed(texts):
        rows = models["embed"](torch.tensor([[float(len(t))] for t in texts], device="cuda"))
        scratch(len(texts) / 5, "cuda")
        return (rows if combine == "concat" else rows.sum(0)).cpu()

    texts = ["a" * (n % 7) for n in range(1000)]
    parts = torch.stack([embed.__wrapped__([text]).flatten() for text in texts])
    expected = parts if combine == "concat" else parts.sum(0)
    torch.testing.assert_close(embed(texts), expected, rtol=1e-4, atol=1e-4)
    assert "split its 1000 rows" in caplog.text and "the host" not in caplog.text


def test_one_row_that_does_not_fit_there_raises_what_the_plain_call_would():
    with pytest.raises(torch.OutOfMemoryError):
        tt.task(lambda texts: scratch(100, "cuda"), split="texts")(["a"] * 20)


@pytest.mark.parametrize("updates", [None, "model"])
@plain_or_handle
def test_the_pieces_on_the_cpu_share_one_download(wrap, updates, monkeypatch):
    monkeypatch.setattr("trimtab.devices.system.memory_headroom", lambda: 16 * UNIT)
    model, places = nn.Linear(1024, UNIT // 1024, bias=False).cuda(), []

    @tt.task(split="x", updates=updates, combine="sum", on="cpu")
    def total(model, x):
        places.append(model.weight.device.type)
        with torch.set_grad_enabled(updates is not None):
            loss = model(x.repeat(1, 4)[:, :1024]).sum()
        if updates:
            loss.backward()
        return loss.item()

    x, counters = torch.rand(64, UNIT // 16), Counters()
    got = total(wrap(model), x)
    assert len(places) > 4 and set(places) == {"cpu"}
    assert counters.d2h_bytes < 1.5 * model.weight.nbytes
    assert got == pytest.approx(model(x[:, :1024].cuda()).sum().item(), rel=1e-3)


@pytest.mark.parametrize("combine", ["sum", "mean", "concat"])
def test_results_are_joined_on_the_card_without_a_race(combine):
    @tt.task(split="x", combine=combine, on="gpu")
    def double(x):
        scratch(len(x) / 5, x.device)
        return x * 2 if combine == "concat" else getattr(x * 2, combine)(0)

    x = torch.rand(1000, 4, device="cuda")
    for _ in range(3):
        got = double(x)
        assert got.is_cuda
        torch.testing.assert_close(
            got, x * 2 if combine == "concat" else getattr(x * 2, combine)(0)
        )


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"inner": (x,)}], ids=["bare", "nested"])
def test_arguments_that_are_one_array_stay_one_in_each_piece(make, nest, caplog):
    def bump(a, b):
        scratch(len(a), tt.device())
        a += 1
        return (b["inner"][0] if isinstance(b, dict) else b) * 1

    task, x = tt.task(bump, split=("a", "b"), updates="a", on="gpu"), make(CARD // UNIT * 2)
    if make is np.ones:
        task.variant("cuda")(bump)
    assert (task(x, nest(x)) == 2).all() and (x == 2).all()
    assert "split its" in caplog.text and cards.allocated(0) == 0
