"""A copy of some objects on another device, which can be written back into the originals.

The originals are never touched on the way out, so they stay usable, and a failure leaves nothing
half moved. What is shared among them is shared among their twins: tied weights stay tied, and an
optimiser keeps pointing at its model's parameters.
"""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from trimtab.backends.torch import copies
from trimtab.backends.torch.copies import HOST
from trimtab.backends.torch.streams import Handoff, settle
from trimtab.errors import UsageError
from trimtab.values import introspect, reachable, tree
from trimtab.values.contents import Contents, can_be_tensor, is_dense
from trimtab.values.overlap import is_broadcast
from trimtab.values.tree import ARRAY, CALLABLE, DICT, MAPPING, OPAQUE, STATEFUL, TENSOR, TUPLE

#: (source, counterpart), by the id of the source.
Pairs = dict[int, tuple[Any, Any]]


@dataclass(frozen=True, slots=True)
class Rules:
    """Where the counterpart of an array goes, when it has none yet."""

    device: torch.device
    #: What becomes of NumPy arrays: tensors on the device, copies on the host, or themselves.
    arrays: Literal["move", "copy", "share"] = "share"
    #: Tensors on the host go to the device too.
    lift: bool = True
    #: A tensor that is already in the right place is not copied.
    alias: bool = True
    #: Tensors on a GPU become NumPy arrays.
    to_numpy: bool = False
    #: These are results: objects of unknown classes are copied too, if they hold tensors on a GPU.
    results: bool = False
    #: If not, the caller makes its stream wait for the card's copy-in stream.
    await_uploads: bool = True
    #: Tensors take their gradients along.
    gradients: bool = True
    #: What this has on the device already is not copied again. Its twin shares that memory.
    lender: Mirror | None = None


def device_of(device: int) -> torch.device:
    """PyTorch's name for one of the core's devices."""
    return torch.device("cuda", device - 1) if device else HOST


class Mirror:
    def __init__(
        self, roots: list[Any], rules: Rules, home: Rules, handoff: Handoff | None = None
    ) -> None:
        """`home` is for arrays that turn up among the twins and have no original."""
        self._roots = roots
        self._rules, self._home, self._handoff = rules, home, handoff
        self._pairs: Pairs = {}
        #: The originals whose memory their twins share.
        self.aliased: list[torch.Tensor] = []
        self.twins: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        """Make the twins equal to the originals."""
        if self._handoff is not None:
            self._handoff.wait()
        walk = Walk(self._rules, targets=self._pairs)
        self.twins = walk.run(self._roots)
        self._pairs = walk.done
        self.aliased = walk.aliased or self.aliased

    def uploads(self) -> list[torch.Tensor]:
        """The twins that were allocated on a GPU, and their gradients."""
        aliased = set(map(id, self.aliased))
        made = [twin for key, (_, twin) in self._pairs.items() if key not in aliased]
        tensors = [twin for twin in made if isinstance(twin, torch.Tensor) and twin.is_cuda]
        return tensors + [tensor.grad for tensor in tensors if tensor.grad is not None]

    def twin(self, original: Any) -> Any:
        pair = self._pairs.get(id(original))
        return original if pair is None else pair[1]

    def originals(self) -> Pairs:
        return {id(twin): (twin, original) for original, twin in self._pairs.values()}

    def write_back(self, twins: list[Any] | None = None) -> None:
        """Make the originals equal to `twins`, by default all of them."""
        walk = Walk(self._home, targets=self.originals(), handoff=self._handoff)
        walk.run(self.twins if twins is None else twins)
        self._pairs.update((id(old), (old, twin)) for twin, old in walk.done.values())

    def keep_only(self, reachable: Container[int]) -> None:
        """Let go of the twins that an update has replaced, such as old buffers."""
        self._pairs = {
            key: pair
            for key, pair in self._pairs.items()
            if id(pair[1]) in reachable or tree.kind_of(pair[1]) in (ARRAY, CALLABLE)
        }


def deliver(result: Any, rules: Rules, mirror: Mirror, handoff: Handoff | None) -> Any:
    """A result in the caller's terms. An argument that is returned comes back as itself."""
    walk = Walk(rules, targets={}, handoff=handoff)
    walk.done = mirror.originals()
    return walk.run([result])[0]


class Walk:
    """One pass over some objects, which makes or refills a counterpart for each."""

    def __init__(self, rules: Rules, targets: Pairs, handoff: Handoff | None = None) -> None:
        self.done: Pairs = {}
        self.aliased: list[torch.Tensor] = []
        self._rules = rules
        self._targets = targets
        self._handoff = handoff
        self._copies: list[tuple[Any, Any]] = []
        self._stay_on_host: set[int] = set()
        self._roots: list[Any] = []
        #: What was reached only as some tensor's gradient.
        self._gradients: set[int] = set()
        self._reachable: dict[int, Any] = {}
        self._recurrent: list[Any] = []

    def run(self, roots: list[Any]) -> list[Any]:
        self._roots = roots
        # All is allocated before anything is copied, so a lack of memory shows at once.
        with torch.inference_mode(False), torch.no_grad():
            counterparts = [self._visit(root, inside=False) for root in roots]
        copies.copy_all(self._copies, await_uploads=self._rules.await_uploads)
        for key in self._gradients:
            del self.done[key]  # So that `zero_grad` can free them.
        if self._recurrent and self._copies and self._rules.device.type == "cuda":
            # Left to its first call, cuDNN's packing of the weights would look like a write.
            for module in self._recurrent:
                module._init_flat_weights()
            settle([weight for m in self._recurrent for weight in m.parameters()], None)
        return counterparts

    def _visit(self, node: Any, *, inside: bool) -> Any:
        if node.__class__ in tree.SCALAR_TYPES:
            return node
        if id(node) in self.done:
            self._gradients.discard(id(node))
            return self.done[id(node)][1]
        kind = tree.kind_of(node)
        target = self._targets.get(id(node), (None, None))[1]
        if kind is TENSOR:
            return self._tensor(node, target, inside=inside)
        if kind is ARRAY:
            return self._note(node, self._array(node, target, inside=inside))
        if kind is CALLABLE:
            return self._note(node, self._callable(node) if target is None else target)
        if kind is TUPLE or kind is MAPPING:
            if isinstance(node, torch.nn.utils.rnn.PackedSequence):
                self._stay_on_host.add(id(node.batch_sizes))
            values = [self._visit(child, inside=inside) for child in tree.children(node, kind)]
            return self._note(node, tree.rebuild(node, kind, values) if target is None else target)
        searched = kind is OPAQUE and self._rules.results and _hides_gpu_tensor(node)
        if searched and isinstance(node, deque | set):
            return self._collection(node, inside=inside)
        if kind in tree.CONTAINERS or kind is STATEFUL or searched:
            return self._mutable(node, kind, target, inside=inside or kind is STATEFUL)
        return node

    def _note(self, source: Any, counterpart: Any) -> Any:
        if counterpart is not source:
            self.done[id(source)] = (source, counterpart)
        return counterpart

    def _collection(self, node: deque[Any] | set[Any], *, inside: bool) -> Any:
        twin = self._note(node, copy.copy(node))
        twin.clear()
        fill = twin.update if isinstance(twin, set) else twin.extend
        fill([self._visit(child, inside=inside) for child in node])
        return twin

    def _mutable(self, node: Any, kind: str, target: Any, *, inside: bool) -> Any:
        is_new = target is None
        if is_new:
            target = object.__new__(type(node)) if kind is STATEFUL else copy.copy(node)
        self._note(node, target)  # First, since the contents may lead back here.
        names, values = tree.keys(node, kind), tree.children(node, kind)
        own: dict[str, Any] = {}
        if kind is STATEFUL:
            self._stay_on_host.update(step_counters(node))
            tied = _tied_to_instance(node)
            own = {name: value for name, value in vars(target).items() if name in tied}
            values = [value for name, value in vars(node).items() if name not in tied]
            names = [name for name in names if name not in tied]
        if kind is DICT and not tree.only_scalars(names):
            names = [self._visit(name, inside=inside) for name in names]
        if not tree.only_scalars(values):
            values = [self._visit(child, inside=inside) for child in values]
        if names or not is_new:
            tree.refill(target, kind, [*names, *own], [*values, *own.values()])
        if is_new and kind is STATEFUL:
            tie(target, node)
            if isinstance(target, torch.nn.RNNBase):
                self._recurrent.append(target)
        return target

    def _callable(self, function: Any) -> Any:
        """A module's method, or a hook that closes over it, must work on the module's twin."""
        if isinstance(function, types.FunctionType):
            return self._function(function)
        if isinstance(function, functools.partial):
            parts = (function.func, *function.args)
            twins = [self._visit(part, inside=True) if _is_bound(part) else part for part in parts]
            if any(a is not b for a, b in zip(parts, twins, strict=True)):
                return functools.partial(twins[0], *twins[1:], **function.keywords)
        elif isinstance(function, types.MethodType) and id(function.__self__) in self.done:
            return types.MethodType(function.__func__, self.done[id(function.__self__)][1])
        return function

    def _function(self, function: types.FunctionType) -> Any:
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        held = [*(value for _, value in introspect.closure(function)), *defaults]
        if all(tree.kind_of(value) in (tree.SCALAR, CALLABLE, OPAQUE) for value in held):
            return function
        self._reachable = self._reachable or Contents(self._roots).seen
        moving = {id(v): v for v in held if id(v) in self._reachable}
        if not moving or len(held) != len(cells) + len(defaults):
            return function
        # The cells are filled afterwards, since what they hold may lead back to the function.
        fresh = [types.CellType() if id(c.cell_contents) in moving else c for c in cells]
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, None, tuple(fresh)
        )
        self._note(function, twin)
        twins = {key: self._visit(value, inside=True) for key, value in moving.items()}
        for cell, new in zip(cells, fresh, strict=True):
            if new is not cell:
                new.cell_contents = twins[id(cell.cell_contents)]
        twin.__defaults__ = tuple(twins.get(id(value), value) for value in defaults)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin

    def _array(self, array: Any, target: Any, *, inside: bool) -> Any:
        if target is None or target.shape != array.shape:
            how = "copy" if inside and self._rules.arrays == "move" else self._rules.arrays
            if how == "share":
                return array
            if how == "copy" or not can_be_tensor(array):
                return array.copy(order="K")
            target = copies.empty_tensor(array, self._rules.device)
        if isinstance(target, np.ndarray):
            if target.flags.writeable:
                target[...] = array
        else:
            self._copies.append((target, array))
        return target

    def _tensor(self, tensor: torch.Tensor, target: Any, *, inside: bool) -> Any:
        if isinstance(target, np.ndarray) or (
            target is None and self._rules.to_numpy and not inside and is_dense(tensor)
        ):
            array = self._to_numpy(tensor, target)
            if self._rules.results and not array.ndim:
                copies.copy_all([self._copies.pop()])
                array = array[()]  # A NumPy reduction gives a scalar.
            return self._note(tensor, array)
        if target is None:
            target = self._new_tensor(tensor)
        elif (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
            target.grad = None
            target.data = self._allocate(tensor, target.device)
        elif target.data_ptr() != tensor.data_ptr() and not is_broadcast(target):
            self._copies.append((target, tensor))
        self._note(tensor, target)
        if target is not tensor and target.is_leaf:
            if target.requires_grad != tensor.requires_grad:
                target.requires_grad_(tensor.requires_grad)
            grad = tensor.grad if tensor.is_leaf else None
            if self._rules.gradients and (grad is not None or target.grad is not None):
                target.grad = self._grad(grad, target)
        return target

    def _grad(self, grad: torch.Tensor | None, owner: torch.Tensor) -> Any:
        if grad is None or id(grad) in self.done or id(grad) in self._targets:
            return self._visit(grad, inside=True)
        old = owner.grad
        if old is not None and is_dense(old) and is_dense(grad) and _same_memory(old, grad):
            return old
        # A gradient lives with its tensor, wherever the rest goes.
        self._gradients.add(id(grad))
        return self._note(grad, self._place(grad, owner.device))

    def _new_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        rules = self._rules
        stays = tensor.is_cpu and (not rules.lift or id(tensor) in self._stay_on_host)
        lent: torch.Tensor = tensor if rules.lender is None else rules.lender.twin(tensor)
        if lent is not tensor:
            data = lent.data
        else:
            data = self._place(tensor, HOST if stays else rules.device, always_copy=stays)
        if isinstance(tensor, torch.nn.Parameter):
            data = torch.nn.Parameter(data, tensor.requires_grad)
        vars(data).update(vars(tensor))
        return data

    def _place(
        self, tensor: torch.Tensor, device: torch.device, *, always_copy: bool = False
    ) -> torch.Tensor:
        if tensor.device == device and self._rules.alias and not always_copy:
            self.aliased.append(tensor)
            data = tensor.data
            if self._handoff is not None:
                self._handoff.give(data)
            return data
        if not is_dense(tensor):
            return tensor.detach().to(device, copy=True)
        return self._allocate(tensor, device)

    def _allocate(self, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        data = copies.empty_tensor(like, device)
        self._copies.append((data, like))
        if self._handoff is not None:
            self._handoff.give(data)
        return data

    def _to_numpy(self, tensor: torch.Tensor, target: Any) -> Any:
        if target is None:
            target = copies.empty_numpy(tensor)
        elif target.shape != tuple(tensor.shape):
            raise UsageError(
                f"a variant changed an array's shape from {target.shape} to {tuple(tensor.shape)},"
                " which NumPy cannot do in place; return the new array instead"
            )
        if target.flags.writeable:
            self._copies.append((target, tensor))
        return target


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.shape == other.shape


def _is_bound(part: Any) -> bool:
    return tree.kind_of(part) in (STATEFUL, CALLABLE)


def step_counters(node: Any) -> list[int]:
    """Optimisers keep these on the host, unless they are fused or capturable."""
    if not isinstance(node, torch.optim.Optimizer):
        return []
    groups = (g for g in node.param_groups if not (g.get("fused") or g.get("capturable")))
    states = (node.state.get(weight, {}) for group in groups for weight in group["params"])
    return [id(state["step"]) for state in states if "step" in state]


def _tied_to_instance(node: Any) -> tuple[str, ...]:
    """Attributes that are closures over this very object. On a twin they would use the original."""
    if isinstance(node, torch.optim.Optimizer):
        return ("step",)
    if "torch._dynamo.eval_frame.OptimizedModule" in tree.base_names(node):
        return ("forward", "__call__")
    return ("_compiled_call_impl",)


def tie(twin: Any, original: Any) -> None:
    """Give a new twin its own versions of those attributes."""
    if "forward" in _tied_to_instance(original):
        twin.__setstate__(vars(twin))
    elif isinstance(twin, torch.optim.Optimizer) and "step" in vars(original):
        # A learning-rate scheduler wraps `step`, and warns unless it finds these marks.
        owner = weakref.ref(twin)

        def step(*args: Any, **kwargs: Any) -> Any:
            optimizer: Any = owner()
            optimizer._opt_called = True
            return type(optimizer).step(optimizer, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(twin)["step"] = step


def _hides_gpu_tensor(node: Any) -> bool:
    return any(tensor.is_cuda for tensor in reachable.tensors([node]))
