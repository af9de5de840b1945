"""The ways in which programs reach into a model, other than through a task's arguments.

Each changes the numbers or leaves a count, so it shows if it meets a copy, or runs twice.
A body may run again, so counts are kept only on an argument, or on an object that refers to one.
"""

import functools
import types
import weakref

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

#: The step whose body adds a parametrisation: late enough for handles to be on a card by then.
PARAMETRISED_AT = 2


def gain(layer):
    """A factor that follows the weights, and is on their device."""
    return 1 + layer.weight.detach().mean().tanh() / 2


# These change a layer's forward pass, so they apply to a model that is only read too.


def forward_hook(layer):
    layer.register_forward_hook(lambda _, inputs, output: output * gain(layer))


def weak_pre_hook(layer):
    reference = weakref.ref(layer)
    layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] * gain(reference()),))


def closure_method(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) * gain(layer)


def _shifted(layer, inner, x):
    return inner(x) + gain(layer)


def partial_method(layer):
    layer.forward = functools.partial(_shifted, layer, layer.forward)


def bound_method(layer):
    def forward(self, x):
        return self.unwrapped_forward(x) / gain(self)

    layer.unwrapped_forward, layer.forward = layer.forward, types.MethodType(forward, layer)


class _Probe:
    def __init__(self, layer):
        self.layer = layer

    def hook(self, _, inputs, output):
        return output - gain(self.layer) / 4


def helper_object(layer):
    layer.probe = _Probe(layer)
    layer.register_forward_hook(layer.probe.hook)


def _count_calls(layer, inputs, output):
    layer.calls += 1
    return output * (1 + layer.calls / 50)


def call_counter(layer):
    layer.calls = 0
    layer.register_forward_hook(_count_calls)


def _remember(layer, inputs, output):
    before, layer.last_mean = layer.last_mean, output.detach().mean()
    return output if before is None else output + before.to(output.device).tanh() / 4


def last_output(layer):
    layer.last_mean = None
    layer.register_forward_hook(_remember)


KEEPING_STATE = {each.__name__: each for each in (call_counter, last_output)}
FORWARD = KEEPING_STATE | {
    each.__name__: each
    for each in (
        forward_hook,
        weak_pre_hook,
        closure_method,
        partial_method,
        bound_method,
        helper_object,
    )
}


# These belong to training. The body captures them, and calls their methods.


class Callback:
    def __init__(self, model, layer, optimizer):
        self.model, self.layer, self.optimizer = model, layer, optimizer
        self.start()

    def start(self):
        pass

    def before_forward(self, step):
        pass

    def after_backward(self):
        pass

    def after_step(self):
        pass


class Clipping(Callback):
    def start(self):
        self.parameters = list(self.model.parameters())

    def after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters, 0.1)


class Average(Callback):
    def start(self):
        self.count = 0
        self.pairs = [(p, p.detach().clone()) for p in self.model.parameters() if p.requires_grad]

    def after_step(self):
        self.count += 1
        for parameter, mean in self.pairs:
            mean.lerp_(parameter.detach().cpu(), 1 / (1 + self.count))


class BackwardHook(Callback):
    def start(self):
        self.layer.register_full_backward_pre_hook(self.hook)

    def hook(self, _, gradients):
        return (gradients[0] * gain(self.layer),)


class TensorHook(Callback):
    def start(self):
        weight = self.layer.weight
        weight.register_hook(lambda gradient: gradient / 2 + weight.detach() / 10)


class AccumulationHook(Callback):
    def start(self):
        self.layer.weight.accumulations = 0
        self.layer.weight.register_post_accumulate_grad_hook(self.hook)

    @staticmethod
    def hook(weight):
        weight.accumulations += 1
        weight.grad.mul_(1 + weight.accumulations / 10)


class OptimizerHooks(Callback):
    def start(self):
        self.weight = self.layer.weight
        self.optimizer.register_step_pre_hook(self.count)
        self.optimizer.register_step_post_hook(self.shrink)

    def count(self, optimizer, args, kwargs):
        group = optimizer.param_groups[0]
        group["steps"] = group.get("steps", 0) + 1

    def shrink(self, optimizer, args, kwargs):
        self.weight.data.mul_(0.95)


class ParameterAttributes(Callback):
    def start(self):
        self.layer.weight.gradient_scale = 0.5

    def after_backward(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(getattr(parameter, "gradient_scale", 1))
                parameter.uses = getattr(parameter, "uses", 0) + 1


class _Stretch(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(1.25, device=device))

    def forward(self, weight):
        return weight * self.factor


class Parametrisation(Callback):
    """The weight stays the same parameter, under another name."""

    def before_forward(self, step):
        if step == PARAMETRISED_AT:
            stretch = _Stretch(self.layer.weight.device)
            parametrize.register_parametrization(self.layer, "weight", stretch)


class WeightNorm(Callback):
    """Two new parameters replace the weight, which the optimiser still holds."""

    def before_forward(self, step):
        if step == PARAMETRISED_AT:
            # They would be views of the old weight, and `.to()` by hand does not keep views.
            self.layer.weight = nn.Parameter(self.layer.weight.detach().clone())
            parametrizations.weight_norm(self.layer)


PARAMETRISATIONS = {each.__name__: each for each in (Parametrisation, WeightNorm)}
CALLBACKS = {
    each.__name__: each
    for each in (
        Clipping,
        Average,
        BackwardHook,
        TensorHook,
        AccumulationHook,
        OptimizerHooks,
        ParameterAttributes,
    )
}


class WarmUp:
    """Stands in for an optimiser, and is not one."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0
        self.full_rate = optimizer.param_groups[0]["lr"]

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = self.full_rate * self.steps / (self.steps + 3)
        self.optimizer.step()
