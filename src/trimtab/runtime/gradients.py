"""Gradients of a forward and backward pass that runs in pieces.

Each piece works on a copy of the model, and starts from no gradients. Its gradients are weighted
as `combine` weighs its loss, and their total reaches the real model once, at the end. A piece that
does anything else to the model, such as clipping or a step, makes the call start again whole.
"""

import inspect
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from trimtab.devices import copies
from trimtab.runtime import handoff, tree
from trimtab.runtime.call import Call
from trimtab.runtime.hidden import Snapshot
from trimtab.runtime.mirror import Mirror
from trimtab.runtime.restarts import MustRunWhole
from trimtab.runtime.survey import Survey

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)


class Share(TorchFunctionMode):
    """One piece's part in the gradients. Enter it around the body."""

    def __init__(
        self, call: Call, rows: int, mirror: Mirror, twins: list[Any], strangers: Snapshot
    ) -> None:
        super().__init__()
        assert call.parts is not None
        self._call, self._twins, self._strangers = call, twins, strangers
        self._is_mean = call.definition.options.combine == "mean"
        self._weight = rows / call.parts.rows if self._is_mean else 1.0
        self._uneven_mean = False
        originals = mirror.originals()
        self._watches = [
            _Watch(tensor, originals[id(tensor)][1])
            for tensor in Survey(twins).tensors
            if id(tensor) in originals and (tensor.requires_grad or tensor.grad is not None)
        ]
        self._before = self._state()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for watch in self._watches:
            watch.unhook()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._is_mean and func in _CLASS_LOSSES:
            bound = inspect.signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            given = bound.arguments
            if given["reduction"] == "mean":
                ignores = bool((given["target"] == given["ignore_index"]).any())
                self._uneven_mean |= ignores or given["weight"] is not None
        return func(*args, **(kwargs or {}))

    def check(self) -> None:
        """Call after the body."""
        only_added = [watch.close() for watch in self._watches]
        reason = None
        if self._strangers.restore() or not all(only_added) or self._state() != self._before:
            reason = "it does more to its model than add to the gradients"
        elif self._uneven_mean:
            reason = (
                "its loss ignores or weighs some targets, so it is no mean over rows; use"
                " reduction='sum' with combine='sum', and divide by a number that you pass in"
            )
        if reason is not None:
            assert self._call.layout is not None
            self._call.layout.uncuttable = reason
            raise MustRunWhole

    def collect(self) -> None:
        """Add this piece's gradients to the call's. Call with the call's lock held."""
        assert self._call.parts is not None
        totals = self._call.parts.gradients
        found = [watch for watch in self._watches if watch.gradient is not None]
        fetched = [copies.empty_tensor(watch.original, copies.HOST) for watch in found]
        copies.copy_all([(host, w.gradient) for host, w in zip(fetched, found, strict=True)])
        for watch in self._watches:
            totals.setdefault(id(watch.original), [watch.original, None, watch.cleared])
        for watch, gradient in zip(found, fetched, strict=True):
            entry = totals[id(watch.original)]
            gradient *= self._weight
            entry[1] = gradient if entry[1] is None else entry[1].add_(gradient)

    def _state(self) -> list[Any]:
        """All of the model that a piece must leave as it is."""
        survey = Survey(self._twins)
        gradients = {id(watch.twin.grad) for watch in self._watches}
        state: list[Any] = [_mark(t) for t in survey.tensors if id(t) not in gradients]
        for node in survey.seen.values():
            kind = tree.kind_of(node)
            if kind is tree.ARRAY:
                state.append(node.tobytes())
            elif kind is tree.STATEFUL or kind in tree.CONTAINERS:
                values = tree.children(node, kind)
                state.append([repr(v) if type(v) in tree.SCALAR_TYPES else id(v) for v in values])
        return state


class _Watch:
    """Follows what a body does to one parameter's gradient."""

    def __init__(self, twin: torch.Tensor, original: torch.Tensor) -> None:
        self.twin, self.original = twin, original
        #: What the body did to the gradient that the parameter had before the call.
        self.cleared: Literal["dropped", "zeroed"] | None = None
        self.gradient: Any = None
        self._only_added = True
        self._has_added = False
        # Minus zero adds nothing, yet its bits show whether the body zeroes it. Holding the tensor
        # keeps its id unique.
        self._old = None if twin.grad is None else twin.grad.fill_(-0.0)
        self._expected = _mark(twin.grad)
        self._hooks = []
        if twin.requires_grad:
            self._hooks.append(twin.register_hook(self._before_adding))
            self._hooks.append(twin.register_post_accumulate_grad_hook(self._after_adding))

    def unhook(self) -> None:
        """A hook ties its tensor to this object in a cycle that the collector cannot see."""
        while self._hooks:
            self._hooks.pop().remove()

    def close(self) -> bool:
        """Whether the body did no more than clear the gradient, and then add to it."""
        self._before_adding(None)
        if self._has_added and self.twin.grad is not None:
            self.gradient = self.twin.grad.to_dense()
        return self._only_added

    def _before_adding(self, _: object) -> None:
        now = _mark(self.twin.grad)
        if now != self._expected:
            is_zero = now is None or not now[2]
            self.cleared = "dropped" if now is None else "zeroed"
            self._only_added &= is_zero and not self._has_added

    def _after_adding(self, _: object) -> None:
        self._expected, self._has_added = _mark(self.twin.grad), True


def _mark(tensor: torch.Tensor | None) -> tuple[int, int, int] | None:
    """Changes when `tensor` does. Its version alone would miss a write through `.data`."""
    if tensor is None:
        return None
    flat = tensor.detach().to_dense().reshape(-1)
    # Summed in halves if it is wider, since two sign bits would overflow to zero.
    bits = flat.view(_INTEGERS[min(4, flat.element_size())])
    return id(tensor), tensor._version, int(bits.sum())


def apply(call: Call) -> None:
    """Give the real parameters the gradients of all pieces."""
    assert call.parts is not None and call.layout is not None
    made = []
    with torch.no_grad():
        for parameter, total, cleared in call.parts.gradients.values():
            if cleared == "dropped":
                parameter.grad = None
            elif cleared == "zeroed" and parameter.grad is not None:
                made.append(parameter.grad.zero_())
            if total is not None:
                total = total.to(parameter.device)
                parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)
                made.append(parameter.grad)
    handoff.settle(made, call.layout.handoff)
