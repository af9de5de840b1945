"""Copies objects, with something else in place of each array.

What is shared among the originals is shared among the copies: tied weights stay tied, and an
optimiser keeps pointing at its model's parameters.
"""

import copy
import functools
import types
from collections import OrderedDict, deque
from typing import Any

import torch

from trimtab.backends.torch import models
from trimtab.backends.torch.arrays import gradient
from trimtab.values import introspect, tree
from trimtab.values.contents import Contents
from trimtab.values.tree import ARRAY, CALLABLE, MAPPING, OPAQUE, STATEFUL, TENSOR, TUPLE


class Copier:
    """A subclass says what becomes of arrays."""

    #: Tensors take their gradients along.
    gradients = True

    def __init__(self, known: dict[int, Any] | None = None) -> None:
        #: What stands for each object, by id. Those that are `known` are not looked into.
        self.seen = {} if known is None else known
        #: Each (original, copy, whether it is inside a module or the like).
        self.pairs: list[tuple[Any, Any, bool]] = []
        self.recurrent: list[Any] = []
        self.inside = False
        self.host_bound: set[int] = set()
        self._roots: list[Any] = []
        self._parts: dict[int, Any] | None = None

    def copy_all(self, roots: list[Any]) -> list[Any]:
        self._roots = roots
        return [self.copy(root) for root in roots]

    def copy(self, node: Any) -> Any:
        if node.__class__ in tree.SCALAR_TYPES:
            return node
        return tree.walk(node, self._visit, self.seen)

    def tensor(self, tensor: torch.Tensor) -> Any:
        """The data of its copy."""
        raise NotImplementedError

    def array(self, array: Any) -> Any:
        return array

    def foreign(self, node: Any) -> Any:
        return node

    def note(self, original: Any, twin: Any) -> Any:
        if twin is not original:
            self.seen[id(original)] = twin
            self.pairs.append((original, twin, self.inside))
        return twin

    def fill(self, target: Any, source: Any, kind: str) -> None:
        """Make `target` hold the copies of what `source` holds."""
        if kind is not STATEFUL:
            return tree.fill(target, source, kind, self.copy)
        cls: Any = type(source)
        tied, outer, self.inside = models.tied_to_instance(cls), self.inside, True
        self.host_bound.update(map(id, models.step_counters(source)))
        state = {name: self.copy(value) for name, value in vars(source).items() if name not in tied}
        state |= {name: value for name, value in vars(target).items() if name in tied}
        tree.refill(target, kind, list(state), list(state.values()))
        self.inside = outer

    def mutable(self, node: Any, kind: str, twin: Any) -> Any:
        if kind is STATEFUL:
            self.pairs.append((node, twin, True))
            self.seen[id(node)] = twin
        else:
            self.note(node, twin)  # First, since its contents may lead back here.
        self.fill(twin, node, kind)
        if kind is STATEFUL:
            models.tie(twin, node)
            if isinstance(twin, torch.nn.RNNBase):
                self.recurrent.append(twin)
        return twin

    def collection(self, node: deque[Any] | set[Any]) -> Any:
        twin = self.note(node, copy.copy(node))
        twin.clear()
        (twin.update if isinstance(twin, set) else twin.extend)([self.copy(item) for item in node])
        return twin

    def function(self, function: Any) -> Any:
        """A module's method, or a hook that closes over it, must work on the module's copy."""
        if isinstance(function, types.FunctionType):
            return self._closure(function)
        if isinstance(function, functools.partial):
            parts = [function.func, *function.args, *function.keywords.values()]
            twins = [self.copy(part) if self._is_bound(part) else part for part in parts]
            if any(a is not b for a, b in zip(parts, twins, strict=True)):
                count = 1 + len(function.args)
                named = dict(zip(function.keywords, twins[count:], strict=True))
                return functools.partial(twins[0], *twins[1:count], **named)
        elif isinstance(function, types.MethodType) and self._is_part(function.__self__):
            owner = self.copy(function.__self__)
            if owner is not function.__self__:
                return types.MethodType(function.__func__, owner)
        return function

    def _visit(self, node: Any, kind: str) -> Any:
        if kind is TENSOR:
            return self._tensor(node)
        if kind is TUPLE or kind is MAPPING:
            if isinstance(node, torch.nn.utils.rnn.PackedSequence):
                self.host_bound.add(id(node.batch_sizes))
            return tree.OPEN
        if kind in tree.CONTAINERS or kind is STATEFUL:
            if self.inside and type(node) in (dict, OrderedDict) and not node:
                return self.note(node, node.copy())  # As are most of a module's.
            return self.mutable(node, kind, tree.blank(node, kind))
        if kind is ARRAY:
            return self.note(node, self.array(node))
        if kind is CALLABLE:
            return self.note(node, self.function(node))
        return self.foreign(node) if kind is OPAQUE else node

    def _tensor(self, tensor: torch.Tensor) -> Any:
        twin = self.tensor(tensor)
        if twin is tensor or not isinstance(twin, torch.Tensor):
            return self.note(tensor, twin)
        if isinstance(tensor, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, tensor.requires_grad)
        elif tensor.requires_grad:
            twin.requires_grad_()
        self.note(tensor, twin)
        if tensor.__dict__:
            outer, self.inside = self.inside, True
            twin.__dict__.update({name: self.copy(v) for name, v in tensor.__dict__.items()})
            self.inside = outer
        if self.gradients and (grad := gradient(tensor)) is not None:
            twin.grad = self.seen[id(grad)] if id(grad) in self.seen else self.gradient(grad, twin)
        return twin

    def gradient(self, grad: torch.Tensor, owner: torch.Tensor) -> Any:
        return self.tensor(grad)

    def _is_part(self, node: Any) -> bool:
        if id(node) in self.seen:
            return True
        if self._parts is None:
            self._parts = Contents(self._roots).seen
        return id(node) in self._parts

    def _is_bound(self, part: Any) -> bool:
        kind = tree.kind_of(part)
        return kind is CALLABLE or (kind not in (tree.SCALAR, OPAQUE) and self._is_part(part))

    def _closure(self, function: types.FunctionType) -> Any:
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        held = [*(value for _, value in introspect.closure(function)), *defaults]
        moving = {id(v): v for v in held if tree.kind_of(v) is not CALLABLE and self._is_bound(v)}
        moving |= {
            id(v): v for v in held if type(v) is types.MethodType and self._is_part(v.__self__)
        }
        if not moving or len(held) != len(cells) + len(defaults):
            return function
        # The cells are filled afterwards, since what they hold may lead back to the function.
        fresh = [types.CellType() if id(c.cell_contents) in moving else c for c in cells]
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, None, tuple(fresh)
        )
        self.seen[id(function)] = twin
        twins = {key: self.copy(value) for key, value in moving.items()}
        for cell, new in zip(cells, fresh, strict=True):
            if new is not cell:
                new.cell_contents = twins[id(cell.cell_contents)]
        twin.__defaults__ = tuple(twins.get(id(value), value) for value in defaults)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin
