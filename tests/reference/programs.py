"""The programs that plans describe. They are ordinary PyTorch, and a runner makes their calls."""

import functools
import itertools

import pytest
import torch
from reference import reaches
from reference.families import FAMILIES
from reference.faults import Faults
from reference.metrics import METRICS
from torch import nn, optim

# Adam divides by the gradient's size. With the usual `eps`, a gradient that is zero but for
# rounding, such as that of a bias before BatchNorm, would become a step that differs by device.
_ADAM = {"lr": 0.01, "eps": 1e-2}
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.05, momentum=0.9),
    "adamw": functools.partial(optim.AdamW, **_ADAM),
    "foreach_adam": functools.partial(optim.Adam, amsgrad=True, foreach=True, **_ADAM),
    "fused_adamw": functools.partial(optim.AdamW, fused=True, **_ADAM),
}


def where(model):
    return str(next(model.parameters()).device)


class Reading:
    """Calls that only read a model. Each body returns its result, and where the model was."""

    updates = ()
    #: A BatchNorm that trains would write to its statistics.
    fixed_modes = ((nn.modules.batchnorm._BatchNorm, False),)

    def __init__(self, plan, runner):
        torch.manual_seed(plan.seed)
        self.plan, self.runner, self.family = plan, runner, FAMILIES[plan.family]
        self.model = self.family.model()
        self.layer = self.model.get_submodule(self.family.layer)
        self.batches = [self.family.batch(step) for step in range(len(plan.places))]
        self.arguments, self.captured, self.faults = {"model": self.model}, {}, Faults()
        self.results, self.logged = [], []
        #: Where the model was in each body, and after each blocking call.
        self.devices, self.devices_after = [], []
        self.set_mode(bool(self.updates))
        self.predict = self.body = _predicting(self.family.scores)
        self.prepare()

    def prepare(self):
        for name in self.plan.forward:
            reaches.FORWARD[name](self.layer)

    def objects(self):
        """What the program's author holds."""
        return {**self.arguments, **self.captured, "batches": self.batches}

    def run(self):
        plan, runner = self.plan, self.runner
        self.passed = {
            name: runner.data(value) if name in plan.handles else value
            for name, value in self.arguments.items()
        }
        steps = zip(plan.places, self.batches, strict=True)
        if plan.calls == "blocking":
            outcomes = [self.call(step, *each) for step, each in enumerate(steps)]
        elif plan.calls == "submit":
            futures = [self.task(on).submit(batch=batch, **self.passed) for on, batch in steps]
            outcomes = [future.result() for future in futures]
        else:
            outcomes = []
            for on, stay in itertools.groupby(steps, key=lambda step: step[0]):
                outcomes += self.task(on).map((batch for _, batch in stay), **self.passed)
        self.get()
        self.results, self.devices = map(list, zip(*outcomes, strict=True))

    def task(self, on):
        return self.runner.task(self.body, self.updates, on)

    def call(self, step, on, batch):
        self.faults.at("upload", step)
        outcome = self.task(on)(batch=batch, **self.passed)
        self.devices_after.append(where(self.model))
        self.after_call()
        for line, period in self.plan.lines:
            if (step + 1) % period == 0:
                getattr(self, line)(step)
        return outcome

    def after_call(self):
        pass

    def set_mode(self, training):
        self.model.train(training)
        for module, (kind, mode) in itertools.product(self.model.modules(), self.fixed_modes):
            if isinstance(module, kind):
                module.train(mode)

    def switch_mode(self, step):
        self.set_mode(not self.model.training)

    def read_state_dict(self, step):
        self.logged.append({k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()})

    def get(self, step=None):
        for name in self.arguments.keys() & self.plan.handles:
            assert self.runner.get(self.passed[name]) is self.arguments[name]


def _predicting(scores):
    @torch.no_grad()
    def predict(model, batch):
        modes = [module.training for module in model.modules()]
        return {"scores": scores(model, batch["x"]), "modes": modes}, where(model)

    return predict


class Training(Reading):
    """Calls that update a model, its observers, and perhaps its optimiser."""

    #: cuDNN has no backward pass for a recurrent layer that is not training.
    fixed_modes = ((nn.RNNBase, True),)

    @property
    def updates(self):
        return ("model", "observers") + ("optimizer",) * (self.plan.stepped == "argument")

    def prepare(self):
        plan, observers = self.plan, {}
        if plan.averaged_model:  # First, so that its copy has no hooks.
            observers["average"] = optim.swa_utils.AveragedModel(self.model)
        if plan.metric:
            observers["metric"] = METRICS[plan.metric]()
        super().prepare()
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = optimizer = OPTIMIZERS[plan.optimizer](trainable)
        kinds = reaches.CALLBACKS | reaches.PARAMETRISATIONS
        callbacks = [kinds[name](self.model, self.layer, optimizer) for name in plan.callbacks]
        self.scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.runner.also_move(optimizer)

        backward = torch.Tensor.backward
        if plan.accelerate:
            accelerator = pytest.importorskip("accelerate").Accelerator(**dict([plan.accelerate]))
            self.model, optimizer = accelerator.prepare(self.model, optimizer)
            self.optimizer, backward = optimizer, accelerator.backward
        stepper = reaches.WarmUp(optimizer) if plan.stepped == "wrapper" else optimizer

        self.arguments = {"model": self.model, "observers": observers}
        if plan.stepped == "argument":
            self.arguments["optimizer"] = optimizer
        self.captured = {"stepper": stepper, "scheduler": self.scheduler, "callbacks": callbacks}
        self.faults = Faults(plan.faults if self.runner.meets_faults else ())
        self.body = _training(
            self.family.scores,
            backward,
            None if plan.stepped in ("argument", "caller") else stepper,
            self.scheduler if plan.scheduled == "body" else None,
            callbacks,
            self.faults,
            set_to_none=not plan.keeps_gradients,
        )
        if plan.stepped != "argument":
            self.body = _without_optimizer(self.body)
        if plan.trained_before:
            self.body(batch=self.family.batch(-1), **self.arguments)
            self.after_call()

    def run(self):
        super().run()
        if self.plan.metric:
            self.logged.append(self.arguments["observers"]["metric"].compute())

    def after_call(self):
        if self.plan.stepped == "caller":
            self.optimizer.step()
        if self.plan.scheduled == "caller":
            self.scheduler.step()

    def log_gradient_norm(self, step):
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        self.logged.append(nn.utils.get_total_norm(gradients).item())

    def evaluate(self, step):
        training = self.model.training
        self.model.eval()
        predict = self.runner.task(self.predict, (), self.plan.places[step])
        self.logged.append(predict(model=self.passed["model"], batch=self.batches[0])[0])
        self.set_mode(training)


def _training(scores, backward, stepper, scheduler, callbacks, faults, set_to_none):
    """A body that captures what a script's would. With no `optimizer`, it steps `stepper`."""

    def learn(model, observers, batch, optimizer):
        step = int(batch["step"])
        model.zero_grad(set_to_none)
        for callback in callbacks:
            callback.before_forward(step)
        faults.at("forward", step)
        output = scores(model, batch["x"])
        loss = nn.functional.cross_entropy(output, batch["y"])
        faults.at("backward", step)
        backward(loss)
        for callback in callbacks:
            callback.after_backward()
        faults.at("optimizer", step)
        for each in (optimizer, stepper, scheduler):
            if each is not None:
                each.step()
        for callback in callbacks:
            callback.after_step()
        if "metric" in observers:
            observers["metric"].update(output.detach().softmax(1), batch["y"])
        if "average" in observers:
            observers["average"].update_parameters(model)
        faults.at("end", step)
        return {"loss": loss.item(), "scores": output.detach()}, where(model)

    return learn


def _without_optimizer(learn):
    """`map` fills the one parameter that is not named, so a default would not do."""
    return lambda model, observers, batch: learn(model, observers, batch, None)
