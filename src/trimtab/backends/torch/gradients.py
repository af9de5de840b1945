"""Gradients of a forward and backward pass that runs in pieces.

Each piece works on a copy of the model, and starts from no gradients. The copies on one card share
their weights. A piece's gradients are weighted as `combine` weighs its loss, and their total
reaches the real model once, at the end. A piece that does anything else to the model, such as
clipping or a step, makes the call start again whole.
"""

import inspect
from fractions import Fraction
from typing import Any, Literal, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from trimtab.backends.torch import copies, streams
from trimtab.backends.torch.replica import Mirror
from trimtab.calls.call import Call
from trimtab.lanes.base import MustRunWhole
from trimtab.values import tree
from trimtab.values.contents import Contents
from trimtab.values.reachable import Snapshot, is_setting

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
_DOES_MORE = "it does more to its model than add to the gradients"
_NO_MEAN = (
    "its loss ignores or weighs some targets, so it is no mean over rows; use reduction='sum' with"
    " combine='sum', and divide by a number that you pass in"
)

#: A tensor's id, its version, and the sum of its bits.
Mark = tuple[int, int, int]


class Share(TorchFunctionMode):
    """One piece's part in the gradients. Enter it around the body."""

    def __init__(
        self, call: Call, rows: int, mirror: Mirror, twins: list[Any], strangers: Snapshot
    ) -> None:
        super().__init__()
        assert call.parts is not None
        self._call, self._parts, self._rows = call, call.parts, rows
        self._twins, self._strangers = twins, strangers
        self._is_mean = call.definition.options.combine == "mean"
        self._weight = rows / call.parts.rows if self._is_mean else 1.0
        self._weighs_targets = False
        #: For each mean of class losses that ignores targets: its place, and those kept for a row.
        self._targets: list[tuple[int, Fraction]] = []
        self._means = 0
        originals = mirror.originals()
        survey = Contents(twins)
        pairs = [originals[id(t)] for t in survey.tensors if id(t) in originals]
        self._unset = [
            (twin, original, name)
            for twin, original in originals.values()
            if id(twin) in survey.seen and tree.kind_of(twin) in (tree.DATACLASS, tree.STATEFUL)
            for name, value in getattr(twin, "__dict__", {}).items()
            if value is None
        ]
        self._watches = [
            _Watch(twin, original)
            for twin, original in pairs
            if twin.requires_grad or _has_gradient(original)
        ]
        self._before = marks, _ = self._state()
        # A piece may have changed the shared weights, and run out of memory before its check.
        if not self._agrees("checksums", [mark[2] for mark in marks if mark]):
            self._give_up(_DOES_MORE)

    @property
    def nbytes(self) -> int:
        """The size of the gradients that the body has made."""
        return sum(w.twin.nbytes for w in self._watches if w.twin.grad is not None)

    def __enter__(self) -> "Share":
        for watch in self._watches:
            watch.hook()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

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
                self._means += 1
                kept = int((given["target"] != given["ignore_index"]).sum())
                if kept < given["target"].numel():
                    self._targets.append((self._means, Fraction(kept, self._rows)))
                self._weighs_targets |= given["weight"] is not None
        return func(*args, **(kwargs or {}))

    def check(self) -> None:
        """Call after the body."""
        only_added = [watch.close() for watch in self._watches]
        for twin, original, name in self._unset:
            if is_setting(twin.__dict__.get(name)):
                self._parts.settings.append((original, name, twin.__dict__[name]))
                twin.__dict__[name] = None
        has_changed = self._strangers.restore(but_for_settings=True)
        if has_changed or not all(only_added) or self._state() != self._before:
            self._give_up(_DOES_MORE)
        # A mean over targets is one over rows if all pieces have as many targets for each row.
        if self._weighs_targets or not self._agrees("targets", self._targets):
            self._give_up(_NO_MEAN)

    def collect(self) -> None:
        """Add this piece's gradients to the call's. Call with the call's lock held."""
        totals = self._parts.gradients
        found = [watch for watch in self._watches if watch.gradient is not None]
        fetched = [copies.empty_tensor(watch.original, copies.HOST) for watch in found]
        copies.copy_all([(host, w.gradient) for host, w in zip(fetched, found, strict=True)])
        for watch in self._watches:
            totals.setdefault(id(watch.original), [watch.original, None, watch.cleared])
        for watch, gradient in zip(found, fetched, strict=True):
            entry = totals[id(watch.original)]
            if entry[1] is None:
                entry[1] = gradient.mul_(self._weight)
            else:
                entry[1].add_(gradient, alpha=self._weight)

    def _agrees(self, fact: str, value: list[Any]) -> bool:
        """Whether this piece finds what the first one found."""
        return self._parts.facts.setdefault(fact, value) == value

    def _give_up(self, reason: str) -> NoReturn:
        assert self._call.layout is not None
        self._call.layout.uncuttable = reason
        raise MustRunWhole

    def _state(self) -> tuple[list[Mark | None], list[Any]]:
        """All of the model that a piece must leave as it is: its tensors, and the rest."""
        survey = Contents(self._twins)
        gradients = {id(watch.twin.grad) for watch in self._watches}
        marks = [_mark(t) for t in survey.tensors if id(t) not in gradients]
        state: list[Any] = []
        for node in survey.seen.values():
            kind = tree.kind_of(node)
            if kind is tree.ARRAY:
                state.append(node.tobytes())
            elif kind is tree.STATEFUL or kind in tree.CONTAINERS:
                values = tree.children(node, kind)
                state.append([repr(v) if type(v) in tree.SCALAR_TYPES else id(v) for v in values])
        return marks, state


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
        self._old = twin.grad = torch.full_like(twin, -0.0) if _has_gradient(original) else None
        self._expected = _mark(twin.grad)
        self._hooks: list[Any] = []

    def hook(self) -> None:
        if (twin := self.twin).requires_grad:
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


def _has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _mark(tensor: torch.Tensor | None) -> Mark | None:
    """Changes when `tensor` does. Its version alone would miss a write through `.data`."""
    if tensor is None:
        return None
    flat = tensor.detach().to_dense().reshape(-1)
    # Summed in halves if it is wider, since two sign bits would overflow to zero.
    bits = flat.view(_INTEGERS[min(4, flat.element_size())])
    return id(tensor), tensor._version, int(bits.sum())


def apply(call: Call) -> None:
    """Give the real model the gradients of all pieces."""
    assert call.parts is not None and call.layout is not None
    for owner, name, value in call.parts.settings:
        vars(owner)[name] = value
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
    streams.settle(made, call.layout.handoff)
