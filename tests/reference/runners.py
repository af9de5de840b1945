"""Three ways to make a program's calls: on the CPU, with `.to()` by hand, and with trimtab."""

import concurrent.futures

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import trimtab as tt


class Plain:
    meets_faults = False

    def task(self, body, updates, on):
        return _InOrder(lambda **arguments: self.call(body, on, arguments))

    def call(self, body, on, arguments):
        return body(**arguments)

    def data(self, value):
        return value

    def get(self, value):
        return value

    def also_move(self, optimizer):
        pass


class ByHand(Plain):
    """The reference: `model.to(device)`, the body, and `model.to("cpu")`."""

    def __init__(self):
        self._optimizers = []

    def also_move(self, optimizer):
        self._optimizers.append(optimizer)

    def call(self, body, on, arguments):
        device = "cuda:0" if on in ("any", "gpu") else on
        modules = [each for each in tree_leaves(arguments) if isinstance(each, torch.nn.Module)]
        self._move(modules, device)
        result = body(**_tensors_to(device, arguments))
        self._move(modules, "cpu")
        return _tensors_to("cpu", result)

    def _move(self, modules, device):
        for module in modules:
            module.to(device)
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                for name, value in state.items():
                    # Only a fused optimiser counts its steps on the card.
                    if name != "step" or optimizer.defaults.get("fused"):
                        state[name] = value.to(parameter.device)


def _tensors_to(device, values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


class _InOrder:
    """A task's three ways of calling, each as the plain calls that it stands for."""

    def __init__(self, call):
        self._call = call

    def __call__(self, **arguments):
        return self._call(**arguments)

    def submit(self, **arguments):
        future = concurrent.futures.Future()
        future.set_result(self._call(**arguments))
        return future

    def map(self, batches, **arguments):
        return (self._call(batch=batch, **arguments) for batch in batches)


class WithTrimtab:
    meets_faults = True

    def __init__(self):
        self._tasks = {}

    def task(self, body, updates, on):
        """The same task for like calls, as in a program that decorates its functions."""
        if (body, on) not in self._tasks:
            self._tasks[body, on] = tt.task(body, updates=updates, on=on)
        return self._tasks[body, on]

    def data(self, value):
        return tt.data(value)

    def get(self, handle):
        return handle.get()

    def also_move(self, optimizer):
        """trimtab has to find it."""
