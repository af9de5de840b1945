"""Parametrised modules, which PyTorch refuses to pickle, and objects that really cannot be."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import orthogonal, spectral_norm, weight_norm

import trimtab as tt


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def doubled(layer, name="weight"):
    return parametrize.register_parametrization(layer, name, Doubled())


def removed(layer):
    return parametrize.remove_parametrizations(layer, "weight")


def linear():
    return nn.Linear(3, 3)


MODELS = {
    "weight_norm": lambda: weight_norm(linear()),
    "spectral_norm": lambda: spectral_norm(linear()),
    "orthogonal": lambda: orthogonal(linear()),
    "stacked": lambda: nn.Sequential(doubled(doubled(weight_norm(linear())), "bias"), linear()),
    "recurrent": lambda: spectral_norm(Recurrent(3, 3), "weight_hh_l0"),
}
#: How a layer starts, and what the body does to it.
CHANGES = {
    "made": (linear, weight_norm),
    "made with no inverse": (linear, doubled),
    "made orthogonal": (linear, orthogonal),
    "added": (MODELS["weight_norm"], lambda layer: doubled(layer, "bias")),
    "removed": (MODELS["spectral_norm"], removed),
    "one of two removed": (lambda: doubled(weight_norm(linear()), "bias"), removed),
    "replaced": (MODELS["spectral_norm"], lambda layer: weight_norm(removed(layer))),
}
X = torch.arange(6.0).view(2, 3)


def twins(make):
    return [(torch.manual_seed(0), make())[1] for _ in range(2)]


def step(model, optimizer):
    optimizer.zero_grad()
    loss = model(X).sin().sum()
    loss.backward()
    optimizer.step()
    return loss.item()


def predict(model):
    with torch.no_grad():
        return model(X)


def assert_alike(model, plain):
    assert repr(model) == repr(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    torch.testing.assert_close(predict(model), predict(plain))


@pytest.mark.parametrize("hold", [lambda value: value, tt.data], ids=["plain", "handles"])
@pytest.mark.parametrize("name", MODELS)
def test_training_and_reading_give_the_plain_answer(cluster, name, hold):
    model, plain = twins(MODELS[name])
    optimizer, its = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, plain))
    before, held = [type(model), *model.parameters()], [hold(model), hold(optimizer)]
    task = tt.task(step, updates=("model", "optimizer"), on="cpu")
    assert [task(*held) for _ in range(2)] == pytest.approx([step(plain, its) for _ in range(2)])
    for handle in held if hold is tt.data else ():
        handle.get()
    assert list(map(id, before)) == list(map(id, [type(model), *model.parameters()]))
    assert_alike(model.eval(), plain.eval())
    torch.testing.assert_close(tt.task(predict, on="cpu")(held[0]), predict(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_on_a_workers_card(cluster, name):
    def backward(model, x):
        model(x).sin().sum().backward()

    model, plain = twins(MODELS[name])
    tt.task(backward, updates="model", on="gpu")(model, X)
    backward(plain, X)
    assert_alike(model, plain)


@pytest.mark.parametrize("hold", [lambda value: value, tt.data], ids=["plain", "handles"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_body_makes_or_removes_one(cluster, name, hold):
    make, change = CHANGES[name]

    def body(model):
        change(model[0])
        model(X).sin().sum().backward()

    model, plain = twins(lambda: nn.Sequential(make()))
    layer, held = model[0], hold(model)
    tt.task(body, updates="model", on="cpu")(held)
    body(plain)
    assert (held.get() if hold is tt.data else held)[0] is layer
    assert_alike(model, plain)


def test_one_is_returned(cluster):
    def make():
        layer = linear()
        nn.init.ones_(layer.weight)
        return weight_norm(layer)

    layer = tt.task(make, on="cpu")()
    assert parametrize.is_parametrized(layer, "weight")
    torch.testing.assert_close(removed(layer).weight, torch.ones(3, 3))


class Stubborn(nn.Linear):
    def __getstate__(self):
        raise NotImplementedError("not today")


class Sealed:
    def __reduce__(self):
        raise RuntimeError("not today")


@pytest.mark.parametrize("updates", [(), "a", "b"])
@pytest.mark.parametrize(
    "make", [lambda: Stubborn(1, 1), lambda: [weight_norm(Stubborn(1, 1))], Sealed]
)
def test_what_refuses_to_be_pickled_is_named(cluster, make, updates):
    task = tt.task(lambda a, b: None, updates=updates)
    with pytest.raises(tt.TrimtabError, match=r"argument (2|`b`).*not today"):
        task([torch.ones(1)], make())
    with pytest.raises(tt.TrimtabError, match=r"argument `b`.*not today"):
        task([torch.ones(1)], b=make())
    with pytest.raises(tt.TrimtabError, match=rf"handle's {type(make()).__name__}.*not today"):
        task([torch.ones(1)], tt.data(make()))


class Shy:
    """It can go to a worker, but cannot be changed in place afterwards."""

    def __init__(self):
        self.count = 0

    def __setstate__(self, state):
        if vars(self):
            raise AttributeError("set already")
        vars(self).update(state)


def test_what_cannot_be_written_back_is_named(cluster):
    with pytest.raises(tt.TrimtabError, match=r"the Shy that a worker updated.*set already"):
        tt.task(lambda shy: setattr(shy, "count", 1), updates="shy")(Shy())
