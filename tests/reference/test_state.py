"""The comparison sees each kind of difference that the other tests count on it to see."""

import copy

import pytest
import torch
from reference import state
from torch import nn


def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, seen = torch.optim.Adam(model.parameters()), []
    model.register_forward_hook(lambda *_: seen.append(1))
    model(torch.randn(4, 2))[0, 0].backward()
    optimizer.step()
    return model, optimizer


def detach_the_optimizer(model, optimizer):
    group = optimizer.param_groups[0]
    group["params"] = copy.deepcopy(group["params"])


CHANGES = {
    "weight": lambda model, _: model[0].weight.data.add_(0.01),
    "nan": lambda model, _: model[0].weight.data.fill_(torch.nan),
    "gradient": lambda model, _: model[0].weight.grad.add_(0.01),
    "count": lambda model, _: model[1].num_batches_tracked.add_(1),
    "flag": lambda model, _: model[1].eval(),
    "attribute": lambda model, _: setattr(model[0].bias, "uses", 1),
    "class": lambda model, _: setattr(model[0], "__class__", nn.Identity),
    "hook": lambda model, _: model[0].bias.register_hook(print),
    "closure": lambda model, _: next(iter(model._forward_hooks.values()))(),
    "moment": lambda model, optimizer: optimizer.state[model[0].bias]["exp_avg"].add_(0.01),
    "rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.002),
    "twins": detach_the_optimizer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_is_seen(change):
    ours, expected = trained(), trained()
    state.assert_same(ours, expected)
    CHANGES[change](*ours)
    with pytest.raises(AssertionError, match="Differences"):
        state.assert_same(ours, expected)


def test_new_objects_and_new_memory_are_seen_but_not_new_values():
    model = nn.BatchNorm1d(2)
    places = state.Places(model=model)
    model.weight.data.add_(1)
    model.bias.data = model.bias.data.clone()
    model.running_mean = model.running_mean.view(2)
    assert places.changed() == {"model._parameters['bias']", "model._buffers['running_mean']"}


@pytest.mark.gpu
def test_a_tensor_left_on_a_card_is_seen():
    model = nn.Linear(2, 2)
    model.bias.notes = [torch.ones(1), torch.ones(1).cuda()]
    assert state.on_cards(model=model) == ["model._parameters['bias'].notes[1]"]
