"""Totals in half precision, and losses that change when they are cut."""

import collections
import copy
import functools
import io
import logging
import types

import numpy as np
import pandas as pd
import pytest
import torch
from answers import sums
from support import home, plain_or_handle, scratch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trimtab as tt
from trimtab.values.join import Joiner

ROWS = 96


def on_small_card(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("small_card")(test))


@pytest.mark.parametrize(("how", "expected"), [("sum", 4096), ("mean", 1)])
def test_a_total_of_many_parts_is_exact_and_has_their_type(how, expected):
    half = torch.ones(2).half()
    part = {"t": (half, half.bfloat16()), "a": half.numpy(), "n": np.float16(1), "i": 1}
    joiner = Joiner(how, 0, 4096)
    for start in range(4096):
        joiner.add(start, 1, part)
    total = joiner.result()
    for ours, theirs in zip(
        (*total["t"], total["a"], total["n"]), (*part["t"], part["a"], part["n"]), strict=True
    ):
        assert type(ours) is type(theirs) and ours.dtype == theirs.dtype
        assert (ours == expected).all()
    assert total["i"] == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.bincount([0]), np.bincount([2])),
        (pd.Series(["a"]).value_counts(), pd.Series(["b"]).value_counts()),
        (collections.deque([1]), collections.deque([2])),
    ],
)
def test_parts_that_plus_would_not_add_are_refused(first, second):
    joiner = Joiner("sum", 0, 2)
    joiner.add(0, 1, first)
    with pytest.raises(tt.TrimtabError, match="the pieces"):
        joiner.add(1, 1, second)


def hungry(loss, units=0.1):
    """A backward pass that needs that much memory for each row, in blocks that can be paged."""

    def backward(model, x, y, **settings):
        held = [scratch(units * len(x) / 8, x.device) for _ in range(8)]
        value = loss(model, x, y, **settings)
        value.backward()
        del held
        logging.getLogger(__name__).warning("ran on %d rows", len(x))
        return value.detach()

    return backward


def as_task(body, combine="mean", **options):
    return tt.task(body, split=("x", "y"), updates="model", combine=combine, **options)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@on_small_card
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_of_one_row_at_a_time(dtype, caplog):
    body = hungry(lambda model, x, y: F.mse_loss(model(x), y), units=5)
    model, x, y = nn.Linear(2, 1).to(dtype), torch.rand(600, 2).to(dtype), torch.ones(600, 1) * 3
    exact = copy.deepcopy(model).double()
    for _ in range(2 if dtype is torch.float16 else 1):
        loss = as_task(body, on="gpu")(model, x[:600], y.to(dtype))
        expected = body(exact, x.double(), y.double())
    assert "ran on 1 rows" in caplog.text and "not split" not in caplog.text
    assert loss.dtype == model.bias.grad.dtype == dtype
    ours = [each.double() for each in (loss, *gradients(model))]
    torch.testing.assert_close(ours, [expected, *gradients(exact)], rtol=0.01, atol=0)


@on_small_card
@pytest.mark.parametrize(
    "backward",
    [
        lambda loss: (loss * 2**15).backward(),
        lambda loss: loss.backward(torch.full_like(loss, 2**15)),
        lambda loss: torch.autograd.backward([loss * 2**14, loss * 2**14]),
        lambda loss: torch.autograd.backward(loss, grad_tensors=torch.full_like(loss, 2**15)),
    ],
)
def test_a_piece_overflows_no_sooner_than_the_whole(backward, caplog):
    def body(model, x, y):
        scratch(len(x), x.device)
        backward((model(x).float() * y).mean())

    model, x = nn.Linear(1, 1, bias=False).half(), torch.full((ROWS, 1), 0.01).half()
    plain, y = copy.deepcopy(model), torch.full((ROWS, 1), 40.0)
    as_task(body, on="gpu")(model, x, y), body(plain, x, y)
    assert "split its" in caplog.text and "not split" not in caplog.text
    assert plain.weight.grad.isfinite().all()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, rtol=0.01, atol=0)


def contrastive(model, x, y):
    z = F.normalize(model(x), dim=1)
    return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))


def balanced(model, x, y):
    scores = model(x)
    return F.cross_entropy(scores, y) + 0.05 * scores.softmax(1).mean(0).square().sum()


def masked_mean(model, x, y):
    kept = (y > 0).float()
    return (F.cross_entropy(model(x), y, reduction="none") * kept).sum() / kept.sum().clamp(min=1)


def centred(model, x, y):
    return F.cross_entropy(model(x - x.mean(0)), y)


def only_in_gradients(model, x, y):
    spread = model(x).mean(0).square().sum()
    return F.cross_entropy(model(x), y) + spread - spread.detach()


def plain_mean(model, x, y):
    return F.cross_entropy(model(x), y)


def problem():
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, torch.randn(ROWS, 6), torch.arange(ROWS) % 4


WRONG = [(f, "mean") for f in (contrastive, balanced, masked_mean, centred, only_in_gradients)]
WRONG.append((plain_mean, "sum"))


@on_small_card
@plain_or_handle
@pytest.mark.parametrize(("loss", "combine"), WRONG)
def test_a_loss_that_does_not_decompose_is_paged_whole(loss, combine, wrap, caplog):
    (model, x, y), body = problem(), hungry(loss)
    plain, given, task = copy.deepcopy(model), wrap(model), as_task(body, combine, on="gpu")
    torch.testing.assert_close(task(given, x, y), body(plain, x, y))
    assert "is not split, because its pieces do not add up" in caplog.text
    caplog.clear()
    torch.testing.assert_close(task(given, x, y), body(plain, x, y))
    assert set(caplog.messages) <= {f"ran on {ROWS} rows"}
    torch.testing.assert_close(gradients(home(given)), gradients(plain))


@on_small_card
def test_where_it_cannot_be_paged_it_is_refused():
    with pytest.raises(tt.DoesNotFit, match=r"do not add up.*page=False"):
        as_task(hungry(contrastive), on="gpu", page=False)(*problem())


@on_small_card
@pytest.mark.parametrize("settings", [(0.0, 0.5), (1, 2)])
def test_a_setting_that_changes_the_loss_is_judged_anew(settings):
    def loss(model, x, y, weight):
        return plain_mean(model, x, y) + (weight == settings[1]) * contrastive(model, x, y)

    (model, x, y), body = problem(), hungry(loss)
    task = as_task(body, on="gpu")
    for weight in settings:
        expected = body(copy.deepcopy(model), x, y, weight=weight)
        torch.testing.assert_close(task(model, x, y, weight=weight), expected)


@on_small_card
@pytest.mark.parametrize("way", ["config", "partial", "model", "captured"])
def test_wherever_that_setting_is(way):
    def mixed(model, x, y, weight):
        return plain_mean(model, x, y) + weight * contrastive(model, x, y)

    (model, x, y), captured = problem(), {}
    loss = {
        "config": lambda m, x, y, given: mixed(m, x, y, given.terms["weight"]),
        "partial": lambda m, x, y, given: given(m, x, y),
        "model": lambda m, x, y, given: mixed(m, x, y, m[0].weight_of_term),
        "captured": lambda m, x, y, given: mixed(m, x, y, captured["weight"]),
    }[way]
    task = as_task(body := hungry(loss), on="gpu")
    for weight in (0.0, 0.5):
        given = {
            "config": types.SimpleNamespace(terms={"weight": weight}),
            "partial": functools.partial(mixed, weight=weight),
        }.get(way)
        model[0].weight_of_term, captured["weight"] = weight * (way == "model"), weight
        expected = body(copy.deepcopy(model), x, y, given=given)
        torch.testing.assert_close(task(model, x, y, given=given), expected)


@on_small_card
@pytest.mark.parametrize("combine", ["sum", "mean"])
def test_a_captured_head_gets_the_gradients_of_the_whole(combine):
    (model, x, y), head = problem(), nn.Linear(4, 4).cuda()
    body = hungry(lambda m, x, y: F.cross_entropy(head(m(x)), y, reduction=combine))
    body(copy.deepcopy(model).cuda(), x.cuda(), y.cuda())
    expected = gradients(head)
    head.zero_grad()
    as_task(body, combine, on="gpu")(model, x, y)
    torch.testing.assert_close(gradients(head), expected)


@on_small_card
def test_a_captured_teacher_and_metric_leave_it_cut_and_see_each_row_once(caplog):
    (model, x, y), teacher, metric = problem(), nn.Linear(6, 4).cuda(), nn.Module()
    metric.register_buffer("rows", torch.zeros(()))

    def loss(model, x, y):
        metric.rows += len(x)
        return F.mse_loss(model(x), teacher(x).detach())

    as_task(hungry(loss), on="gpu")(model, x, y)
    assert metric.rows == ROWS and "split its" in caplog.text and "not split" not in caplog.text


@on_small_card
def test_a_file_that_it_writes_to_gets_a_warning(caplog):
    log = io.StringIO()
    as_task(hungry(lambda m, x, y: log.write("a") * plain_mean(m, x, y)), on="gpu")(*problem())
    assert "ran on a sample of its rows too" in caplog.text


@on_small_card
def test_a_sample_of_many_rows_does_not_underflow(caplog):
    model, x = nn.Linear(6, 4).half(), torch.randn(40_000, 6).half()
    body = hungry(lambda m, x, y: (m(x).float() - y).square().mean() * 0.02, units=0.0005)
    as_task(body, on="gpu")(model, x, torch.zeros(len(x), 4))
    assert "split its" in caplog.text and "not split" not in caplog.text


@on_small_card
def test_compiled_code_that_a_sample_meets_first_is_still_compiled():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda g, _: graphs.append(g) or g.forward)
    as_task(hungry(lambda m, x, y: plain_mean(m, double(x), y)), on="gpu")(*problem())
    before = len(graphs)
    double(torch.ones(1, 1, 1))
    assert len(graphs) > before


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(2, 1, 8, dropout=0.3, batch_first=True)
        self.recur = nn.GRU(2, 2, 2, dropout=0.3, batch_first=True)
        self.out = nn.Linear(6, 4)

    def forward(self, x):
        x = x + torch.randn_like(x) * torch.rand(len(x), 1, device=x.device)
        x = x * torch.randint(1, 4, x.shape, device=x.device) + torch.empty_like(x).normal_()
        x = self.recur(F.dropout1d(self.attend(x.view(-1, 3, 2)), 0.2))[0].flatten(1)
        return checkpoint(lambda x: self.out(F.dropout(x)), x, use_reentrant=False)


@on_small_card
def test_random_draws_are_no_reason_for_a_veto_and_the_sample_leaves_no_trace(caplog):
    model, rows, hooked = Noisy(), [], []
    model.register_forward_hook(lambda module, args, out: hooked.append(len(out)))

    def loss(model, x, y):
        rows.append(len(x))
        return plain_mean(model, x, y)

    as_task(hungry(loss), on="gpu")(model, *problem()[1:])
    assert "not split" not in caplog.text
    assert sum(rows) == sum(hooked) == ROWS and len(rows) > 1


@on_small_card
@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (
            lambda m, x, y: plain_mean(m, x, y) * np.random.uniform(1, 9),
            "two runs on the same rows",
        ),
        (lambda m, x, y: m(x)[5:].sum(), "give no gradient"),
        (lambda m, x, y: m(x).topk(8, dim=0).values.mean(), "raised RuntimeError"),
    ],
)
def test_what_cannot_be_told_runs_whole(loss, words, caplog):
    as_task(hungry(loss), on="gpu")(*problem())
    assert "cannot be told" in caplog.text and words in caplog.text
    assert f"ran on {ROWS} rows" in caplog.messages


@on_small_card
def test_a_captured_model_is_not_trained_in_pieces(caplog):
    model, x, y = problem()
    plain, body = copy.deepcopy(model), hungry(plain_mean)
    model.cuda()

    @tt.task(split=("x", "y"), combine="mean")
    def backward(x, y):
        return body(model, x, y)

    torch.testing.assert_close(backward(x, y), body(plain, x, y))
    torch.testing.assert_close(gradients(model.cpu()), gradients(plain))
    assert "it trains `model`, which it captures" in caplog.text


@on_small_card
@pytest.mark.parametrize(
    ("head", "is_cut"), [("BertForTokenClassification", False), ("GPT2LMHeadModel", True)]
)
def test_padded_labels(head, is_cut, caplog):
    transformers = pytest.importorskip("transformers")
    cls = getattr(transformers, head)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = cls(cls.config_class(vocab_size=9, max_position_embeddings=8, **sizes)).eval()
    model.gradient_checkpointing_enable()
    x = torch.randint(2, (ROWS, 8))
    y = x.masked_fill(torch.arange(8) > torch.randint(2, 8, (ROWS, 1)), -100)
    body = hungry(lambda model, x, y, n: model(x, labels=y, num_items_in_batch=n).loss)
    plain, n = copy.deepcopy(model), int((y >= 0).sum())
    torch.testing.assert_close(as_task(body, "sum")(model, x, y, n=n), body(plain, x, y, n=n))
    torch.testing.assert_close(gradients(model), gradients(plain))
    assert ("not split" not in caplog.text) == is_cut


class TestCheck:
    @pytest.mark.parametrize(("loss", "combine"), WRONG)
    def test_it_says_what_differs(self, loss, combine):
        what = "the gradient of `model.0.weight`" if loss is only_in_gradients else "the"
        with pytest.raises(tt.TrimtabError, match=f"rows in pieces of [0-9, ]+: {what}"):
            as_task(hungry(loss, 0), combine).check(*problem())

    @plain_or_handle
    def test_it_passes_a_sound_call_and_changes_nothing(self, wrap):
        model, (_, x, y) = Noisy(), problem()
        given, state = wrap(model), torch.get_rng_state()
        assert as_task(hungry(plain_mean, 0), on="cpu").check(given, x, y=y) is None
        assert gradients(home(given)) == [None] * len(gradients(model))
        assert torch.equal(torch.get_rng_state(), state)

    @pytest.mark.parametrize("make", [np.arange, torch.arange])
    def test_rows_that_depend_on_others(self, make):
        def running(x):
            x[...] = x.cumsum(0)

        def double(x):
            x *= 2

        x = make(10)
        with pytest.raises(tt.TrimtabError, match=r"`x`\[3\] is 6 whole, and 3 in pieces"):
            tt.task(running, split="x", updates="x").check(x)
        with pytest.raises(tt.TrimtabError, match=r"the result\['sums'\]\[3\] is 6 whole"):
            tt.task(lambda x: {"sums": x.cumsum(0)}, split="x").check(x)
        tt.task(double, split="x", updates="x").check(x)
        assert x.tolist() == list(range(10))

    def test_missing_values_and_pieces_that_overflow_are_no_difference(self):
        tt.task(lambda x: x.copy(), split="x").check(np.array(["a", np.nan, "c"], dtype=object))
        body = hungry(lambda model, x, y: (model(x).float() * y).mean() * 2**15, 0)
        model, x = nn.Linear(1, 1, bias=False).half(), torch.full((5, 1), 0.01).half()
        as_task(body, on="cpu").check(model, x, torch.full((5, 1), 4.0))

    def test_texts_and_a_function_to_combine(self):
        numbered = tt.task(lambda texts: [f"{i} {t}" for i, t in enumerate(texts)], split="texts")
        with pytest.raises(tt.TrimtabError, match=r"\[1\] is '1 b' whole, and '0 b' in pieces"):
            numbered.check(list("abcd"))
        tt.task(lambda texts: max(texts), split="texts", combine=max).check(list("abcd"))
        with pytest.raises(tt.TrimtabError, match="is 'd' whole, and 'a' in pieces"):
            tt.task(lambda texts: max(texts), split="texts", combine=min).check(list("abcd"))

    @pytest.mark.gpu
    def test_it_runs_the_variant_where_the_task_would(self):
        task = tt.task(lambda x: x * 2, split="x", on="gpu")
        task.variant("cuda")(lambda x: x - x.mean())
        task.options(on="cpu").check(np.arange(8.0))
        with pytest.raises(tt.TrimtabError, match="another answer"):
            task.check(np.arange(8.0))

    def test_what_it_cannot_check(self):
        x, identity = torch.ones(4, 2), functools.partial(tt.task, lambda model, x: model(x).data)
        with pytest.raises(tt.TrimtabError, match="needs a task with split="):
            identity().check(nn.Identity(), x)
        with pytest.raises(tt.TrimtabError, match="would not be split, because the BatchNorm1d"):
            identity(split="x").check(nn.BatchNorm1d(2), x)
        with pytest.raises(tt.TrimtabError, match="two whole runs differ"):
            identity(split="x").check(lambda x: x + np.random.uniform(1, 99), x)


@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(40))
def test_seeded_programs(seed):
    sums.check(seed)
