"""torchmetrics, peft and accelerate, used as their own documentation uses them."""

import pytest
import torch
import torchmetrics
from reference import families, state
from reference.metrics import METRICS
from reference.programs import where
from reference.runners import ByHand, WithTrimtab
from torch.utils._pytree import tree_leaves

import trimtab as tt

pytestmark = pytest.mark.gpu

#: Enough for like calls on handles to take their faster path.
STEPS = 10

with_and_without_handles = pytest.mark.parametrize("handles", [False, True], ids=["plain", "data"])


def assert_as_by_hand(program, handles):
    expected, ours = (outcome(program, runner, handles) for runner in (ByHand(), WithTrimtab()))
    state.assert_same(ours, expected)
    assert state.on_cards(ours=ours) == []


def outcome(program, runner, handles):
    """`program` passes its arguments through `data`, and `get` brings them all home."""
    made = []

    def data(value):
        if not handles:
            return value
        made.append(runner.data(value))
        return made[-1]

    torch.manual_seed(0)
    return program(runner, data, lambda: [runner.get(each) for each in made])


def scored():
    scores = torch.randn(families.ROWS, families.CLASSES).softmax(1)
    return {"scores": scores, "truth": torch.randperm(families.ROWS) % families.CLASSES}


@with_and_without_handles
@pytest.mark.parametrize("kind", METRICS)
def test_a_metric_over_two_epochs(kind, handles):
    def tally(metric, scores, truth):
        return metric(scores, truth)  # It swaps its state out and back, to judge this batch alone.

    def program(runner, data, get):
        metric, values = METRICS[kind](), []
        passed, task = data(metric), runner.task(tally, "metric", "cuda:0")
        for _ in range(2):
            metric.reset()
            values += [task(metric=passed, **scored()) for _ in range(STEPS)]
            get()
            values.append(metric.compute())
        return metric, values

    assert_as_by_hand(program, handles)


@pytest.mark.parametrize("kind", METRICS)
def test_a_metric_is_read_and_reset_between_calls_on_its_handle(kind):
    def tally(metric, scores, truth):
        metric.update(scores, truth)

    def program(runner, data, get):
        metric, values = METRICS[kind](), []
        passed, task = data(metric), runner.task(tally, "metric", "cuda:0")
        for step in range(1, STEPS + 2):
            task(metric=passed, **scored())
            values.append([float(value) for value in tree_leaves(metric.compute())])
            if step % 4 == 0:
                metric.reset()
        get()
        return values

    assert_as_by_hand(program, handles=True)


@with_and_without_handles
def test_a_metric_inside_a_model(handles):
    def validate(model, x, truth):
        with torch.no_grad():
            model.error.update(model(x), truth)
        return str(model.error.device)

    def program(runner, data, get):
        model = families.Tied().eval()
        model.error = torchmetrics.MeanSquaredError()
        passed, task = data(model), runner.task(validate, "model", "cuda:0")
        for _ in range(STEPS):
            x, truth = torch.randn(4, families.WIDTH), torch.randn(4, families.CLASSES)
            assert task(model=passed, x=x, truth=truth) == "cuda:0"
        get()
        return model, model.error.compute()

    assert_as_by_hand(program, handles)


def learn(model, optimizer, x):
    loss = model(x, labels=x).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), where(model)


@torch.no_grad()
def predict(model, x):
    return model(x).logits


@with_and_without_handles
def test_an_adapter_is_trained_switched_off_and_merged(handles):
    def program(runner, data, get):
        model, x = families.lora(), families.words()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9)
        runner.also_move(optimizer)
        passed = {"model": data(model), "optimizer": data(optimizer)}
        step = runner.task(learn, ("model", "optimizer"), "cuda:0")
        forward = runner.task(predict, (), "cuda:0")
        losses = [step(x=x, **passed) for _ in range(STEPS)]
        adapted = forward(model=passed["model"], x=x)
        get()
        with model.disable_adapter():
            bare = forward(model=passed["model"], x=x)
            get()
        assert not torch.allclose(bare, adapted, atol=1e-2)
        runner.task(lambda model: model.merge_adapter(), "model", "cuda:0")(model=passed["model"])
        merged = forward(model=passed["model"], x=x)
        get()
        torch.testing.assert_close(merged, adapted, **state.TOLERANCE)
        return model, optimizer, losses, adapted, bare

    assert_as_by_hand(program, handles)


@with_and_without_handles
def test_gradient_checkpointing_with_an_adapter(handles):
    """It adds a hook that makes the embeddings need gradients, and runs layers again backwards."""

    def program(runner, data, get):
        model = families.lora().train()
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        passed = {"model": data(model), "optimizer": data(optimizer)}
        step = runner.task(learn, ("model", "optimizer"), "cuda:0")
        losses = [step(x=families.words(), **passed) for _ in range(STEPS)]
        get()
        return model.state_dict(), losses

    assert_as_by_hand(program, handles)


@with_and_without_handles
def test_accelerate_accumulates_clips_and_schedules(handles):
    accelerate = pytest.importorskip("accelerate")

    def program(runner, data, get):
        accelerator = accelerate.Accelerator(device_placement=False, gradient_accumulation_steps=2)
        model = families.Tied()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        runner.also_move(optimizer)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

        def body(model, optimizer, x):
            with accelerator.accumulate(model):
                loss = model(x).square().mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return loss.item(), where(model)

        passed = {"model": data(model), "optimizer": data(optimizer)}
        step = runner.task(body, ("model", "optimizer"), "cuda:0")
        losses = [step(x=torch.randn(8, families.WIDTH), **passed) for _ in range(STEPS)]
        get()
        return model, optimizer.state_dict(), scheduler.state_dict(), losses

    assert_as_by_hand(program, handles)


def cpu_offload():
    return pytest.importorskip("accelerate").cpu_offload(families.llama().eval(), "cuda:0")


def dispatch_model():
    parts = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    dispatch = pytest.importorskip("accelerate").dispatch_model
    return dispatch(families.llama().eval(), {**parts, "model.layers": "cpu"})


@with_and_without_handles
@pytest.mark.parametrize("offloaded", [cpu_offload, dispatch_model])
def test_an_offloaded_model_runs_as_it_is(offloaded, handles):
    model, x = offloaded(), families.words()
    expected = predict(model, x)
    devices = [parameter.device for parameter in model.parameters()]
    assert torch.device("meta") in devices
    passed, task = tt.data(model) if handles else model, tt.task(predict)
    for _ in range(STEPS):
        state.assert_same(task(passed, x), expected)
    if handles:
        assert passed.get() is model
    assert [parameter.device for parameter in model.parameters()] == devices
    state.assert_same(predict(model, x), expected)


@pytest.mark.parametrize("offloaded", [cpu_offload, dispatch_model])
def test_an_offloaded_model_is_refused_by_name_where_it_would_have_to_move(offloaded):
    llama, x = offloaded(), families.words()
    expected = predict(llama, x)
    with pytest.raises(tt.TrimtabError, match="`llama`"):
        tt.task(lambda llama, x: predict(llama, x), on="gpu")(llama, x)
    state.assert_same(predict(llama, x), expected)
