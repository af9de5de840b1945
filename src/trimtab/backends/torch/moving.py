"""Moves the memory under the caller's own tensors to another device, and back.

Every tensor, module and optimiser keeps its identity, so whatever refers to one goes on seeing the
real thing. The memory that a tensor had is kept. It is the way back if a run fails, and is refilled
if it succeeds, so that views and NumPy arrays made earlier see the new values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trimtab.backends.base import Home
from trimtab.backends.torch import copies, cuda, models
from trimtab.backends.torch.arrays import alive, gradient, is_dense
from trimtab.backends.torch.buffers import Buffers, Transfer
from trimtab.backends.torch.streams import settle
from trimtab.values import overlap
from trimtab.values.contents import Contents
from trimtab.values.tracked import Tracked


class _Origin(NamedTuple):
    #: Weak, so that a gradient which the body drops is freed at once.
    tensor: weakref.ref[torch.Tensor]
    memory: torch.Tensor


#: The moves that have started and not ended, and may have parameters, by id.
_training: dict[int, weakref.ref[Move]] = {}


class Move:
    def __init__(self, tracked: Tracked, buffers: Buffers, home: Home) -> None:
        self.tracked, self.device = tracked, buffers.device
        self.on_adoption: Callable[[list[Any], Any], None] | None = None
        self._buffers = buffers
        self._handoff = home.handoff
        #: Where tensors go that are made meanwhile.
        first = tracked.whole.first_device
        self._home = None if first is None else copies.device_of(first)
        self._fallback = copies.device_of(home.device)
        #: By the tensor's id.
        self._origins: dict[int, _Origin] = {}
        #: The ids of tensors that were on the device already, or that their module kept back.
        self._unmoved: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: Optimisers that step its parameters, but are not among its objects.
        self._adopted: dict[int, Any] = {}
        self._started_from: object = None
        #: A weight, which shows whether the program has moved the model away by itself.
        self._probe: torch.Tensor | None = None

    def start(self) -> None:
        """Put all on the device. Asked again, it moves the layers that are not there."""
        found = self.tracked.found
        if self._started_from is found and (
            self._probe is None or self._probe.device == self.device
        ):
            return
        whole, is_first = found.whole, self._started_from is None
        modules = _all_modules(whole)
        if is_first:
            self._buffers.load([whole])
            tensors = _with_gradients(t for t in whole.tensors if id(t) not in whole.host_bound)
            self._unmoved.update({id(t): t for t in tensors if t.device == self.device})
            for tensor in self._unmoved.values():
                _record(tensor)
            self.tracked.is_away = True
            if modules or any(tensor.requires_grad for tensor in whole.tensors):
                _watch_optimizers()
                _training[id(self)] = weakref.ref(self)
        else:
            self._origins = {key: o for key, o in self._origins.items() if o.tensor() is not None}
            # Any other tensor on the host may be there because the program put it there.
            tensors = [t for t in _registered(modules) if id(t) not in self._unmoved]
            tensors = [t for t in _with_gradients(tensors) if t.device != self.device]
        if (is_first and self._home != self.device) or any(
            t.device != self.device for t in tensors
        ):
            self._move(modules, tensors)
        self._started_from = self.tracked.found
        weights = (t for t in _registered(modules) if t.device == self.device)
        self._probe = next(weights, None)

    def adopt(self, optimizer: Any) -> None:
        """Bring along the state that an optimiser has for these parameters."""
        with self.tracked.lock:
            is_known = id(optimizer) in self._adopted or id(optimizer) in self.tracked.whole.seen
            if is_known or not self._parameters_of(optimizer):
                return
            self._adopted[id(optimizer)] = optimizer
            self._move([], self._adopted_tensors())
            if self.on_adoption is not None:
                self.on_adoption(self._state_of(optimizer), optimizer)

    def adopted(self) -> list[tuple[list[Any], Any]]:
        return [(self._state_of(optimizer), optimizer) for optimizer in self._adopted.values()]

    def adopted_state(self) -> list[Any]:
        return [state for each in self._adopted.values() for state in self._state_of(each)]

    def memory_left_by(self, tensor: torch.Tensor) -> torch.Tensor | None:
        origin = self._origins.get(id(tensor))
        return origin.memory if origin is not None and origin.tensor() is tensor else None

    def tensors(self) -> list[torch.Tensor]:
        """All that are on the device on its account."""
        self.tracked.refresh()
        whole = self.tracked.whole
        found = [t for t in whole.tensors if id(t) not in whole.host_bound]
        found += [t for origin in self._origins.values() if (t := alive(origin.tensor)) is not None]
        found = _with_gradients([*found, *self._adopted_tensors()])
        return list({id(t): t for t in found if t.device == self.device}.values())

    def finish(self, *, unchanged: bool = False, keep: bool = False) -> None:
        """`unchanged`: no task has written to them. `keep`: the buffers get the device's memory."""
        here = self.tensors()
        tensors = [tensor for tensor in here if id(tensor) not in self._unmoved]
        transfer, targets = Transfer("wait", self._handoff), {}
        owners = {id(grad): t for t in here if (grad := gradient(t)) is not None}
        # Before any is swapped, so that running out of memory leaves all where it is.
        for tensor in tensors:
            memory = self.memory_left_by(tensor)
            if memory is not None and _is_like(memory, tensor):
                if not (unchanged or overlap.is_broadcast(memory)):
                    transfer.fill(memory, tensor)
                targets[id(tensor)] = memory
            elif (device := self._home_of(owners.get(id(tensor), tensor))) != self.device:
                targets[id(tensor)] = transfer.copy(tensor, device, inference=tensor.is_inference())
            elif self._handoff is not None:
                self._handoff.give(tensor)
        transfer.flush()
        for tensor in tensors:
            if id(tensor) in targets:
                data, tensor.data = tensor.data, targets[id(tensor)]
                if keep:
                    self._buffers.put(tensor, data)
        has_moved = bool(self._origins) or self._home != self.device
        self._end()
        if has_moved:
            self._tell_modules()
        self.tracked.refresh()

    def undo(self) -> None:
        for origin in self._origins.values():
            if (tensor := alive(origin.tensor)) is not None:
                tensor.data = origin.memory
        self._buffers.clear()
        self._end()

    def _end(self) -> None:
        _training.pop(id(self), None)
        self._origins, self._adopted = {}, {}
        self.tracked.is_away = False

    def _move(self, modules: list[Any], tensors: list[torch.Tensor]) -> None:
        buffers = self._buffers
        waiting = {id(t): t for t in tensors if t.device != self.device}
        data = {key: buffers.of(tensor) for key, tensor in waiting.items()}
        buffers.transfer.flush()
        buffers.clear()

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device != self.device:
                self._home = self._home or tensor.device
                moved = data.pop(id(tensor), None)
                self._swap(tensor, tensor.detach().to(self.device) if moved is None else moved)
            return tensor

        for module in _outermost(modules, models.has_own_apply):
            module._apply(convert)
            for skipped in _with_gradients(_registered(module.modules())):
                if data.pop(id(skipped), None) is not None:
                    self._unmoved[id(skipped)] = skipped
        for key in list(data):
            convert(waiting[key])
        if modules:
            self._call_own_to(self.device)
            self.tracked.refresh()

    def _swap(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if tensor.is_inference() != data.is_inference():
            with torch.inference_mode(tensor.is_inference()):
                data = data.clone()
        # Memory that the program has put in its place since, such as an average's, is not its own.
        if self.memory_left_by(tensor) is None:
            self._origins[id(tensor)] = _Origin(weakref.ref(tensor), tensor.data)
        tensor.data = data
        if not self._buffers.are_held:  # It would keep the block until later runs' kernels end.
            _record(data)

    def _tell_modules(self) -> None:
        """Have those with their own way of moving bring home the rest, and note where they are."""
        modules = _all_modules(self.tracked.whole)
        home, made = self._home or self._fallback, []

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == self.device != home and id(tensor) not in self._unmoved:
                tensor.data = tensor.data.to(home)
                made.append(tensor)
            return tensor

        for module in _outermost(modules, models.has_own_apply):
            module._apply(convert)
            made += _registered(module.modules())  # cuDNN's recurrent layers copy their weights.
        self._call_own_to(home)
        settle(made, self._handoff)

    def _call_own_to(self, device: torch.device) -> None:
        """Only that of an outermost module, since a parent's `to` does not call its children's."""
        for module in self.tracked.whole.modules:
            cls: Any = type(module)
            if models.has_own_to(cls):
                module.to(device)

    def _home_of(self, tensor: torch.Tensor) -> torch.device:
        if id(tensor) in self._unmoved:
            return tensor.device
        memory = self.memory_left_by(tensor)
        return (self._home or self._fallback) if memory is None else memory.device

    def _parameters_of(self, optimizer: Any) -> list[torch.Tensor]:
        seen = self.tracked.whole.seen
        return [w for group in optimizer.param_groups for w in group["params"] if id(w) in seen]

    def _state_of(self, optimizer: Any) -> list[Any]:
        return [optimizer.state[w] for w in self._parameters_of(optimizer) if w in optimizer.state]

    def _adopted_tensors(self) -> list[torch.Tensor]:
        if not self._adopted:
            return []
        counters = {id(t) for each in self._adopted.values() for t in models.step_counters(each)}
        return [t for t in Contents(self.adopted_state()).tensors if id(t) not in counters]


@functools.cache
def _watch_optimizers() -> None:
    """An optimiser's state must be where its parameters are, however the program reaches it."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for reference in list(_training.values()):
            move = reference()
            if move is not None and id(optimizer) not in move.tracked.whole.seen:
                weights = move._parameters_of(optimizer)
                if weights and weights[0].device == move.device:
                    move.adopt(optimizer)


def _record(tensor: torch.Tensor) -> None:
    """A body may free it while its kernels still read it, as `zero_grad` does."""
    if tensor.is_cuda and is_dense(tensor):
        card = cuda.card(tensor.device.index)
        card.record(tensor, card.streams().compute)


def _with_gradients(tensors: Any) -> list[torch.Tensor]:
    found = list(tensors)
    return found + [grad for grad in map(gradient, found) if grad is not None]


def _all_modules(contents: Contents) -> list[nn.Module]:
    return [node for node in contents.seen.values() if isinstance(node, nn.Module)]


def _registered(modules: Any) -> list[torch.Tensor]:
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _outermost(modules: list[Any], test: Callable[[Any], bool]) -> list[Any]:
    """Those whose class passes `test`, but for the ones inside another that does."""
    chosen = [module for module in modules if test(type(module))]
    inner = {id(part) for module in chosen for part in module.modules() if part is not module}
    return [module for module in chosen if id(module) not in inner]


def _is_like(memory: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_strided = is_dense(memory) and is_dense(tensor)
    return is_strided and (memory.shape, memory.dtype) == (tensor.shape, tensor.dtype)
