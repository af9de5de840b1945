"""Gradients of a forward and backward pass that runs in pieces.

Each piece works on a copy of the model, and starts from no gradients. Its gradients are weighted
as `combine` weighs its loss, and their total reaches the real model once, at the end. A piece that
does anything else to the model, such as clipping or a step, makes the call start again whole.
"""

from typing import Any

import torch

from trimtab.devices import copies
from trimtab.runtime import handoff, tree
from trimtab.runtime.call import Call
from trimtab.runtime.mirror import Mirror
from trimtab.runtime.restarts import MustRunWhole
from trimtab.runtime.survey import Survey


class Share:
    """One piece's part in the gradients."""

    def __init__(self, call: Call, rows: int, mirror: Mirror, twins: list[Any]) -> None:
        assert call.parts is not None
        self._call, self._twins = call, twins
        is_mean = call.definition.options.combine == "mean"
        self._weight = rows / call.parts.rows if is_mean else 1.0
        originals = mirror.originals()
        self._watches = [
            _Watch(tensor, originals[id(tensor)][1])
            for tensor in Survey(twins).tensors
            if tensor.requires_grad and tensor.is_leaf
        ]
        self._before = self._state()

    def check(self) -> None:
        """Call after the body."""
        for watch in self._watches:
            watch.close()
        if self._state() != self._before or not all(w.only_accumulated for w in self._watches):
            assert self._call.layout is not None
            self._call.layout.uncuttable = "it does more to its model than add to the gradients"
            raise MustRunWhole

    def collect(self) -> None:
        """Add this piece's gradients to the call's. Call with the call's lock held."""
        assert self._call.parts is not None
        totals = self._call.parts.gradients
        found = [w for w in self._watches if w.accumulated is not None]
        fetched = [copies.empty_tensor(watch.original, copies.HOST) for watch in found]
        copies.copy_all([(host, w.gradient()) for host, w in zip(fetched, found, strict=True)])
        for watch in self._watches:
            totals.setdefault(id(watch.original), [watch.original, None, False])[2] |= watch.cleared
        for watch, gradient in zip(found, fetched, strict=True):
            entry = totals[id(watch.original)]
            gradient *= self._weight
            entry[1] = gradient if entry[1] is None else entry[1].add_(gradient)

    def _state(self) -> list[Any]:
        """All of the model that a piece must leave as it is."""
        survey = Survey(self._twins)
        gradients = {id(watch.twin.grad) for watch in self._watches}
        state: list[Any] = [(id(t), t._version) for t in survey.tensors if id(t) not in gradients]
        for node in survey.seen.values():
            kind = tree.kind_of(node)
            if kind is tree.STATEFUL or kind in tree.CONTAINERS:
                values = tree.children(node, kind)
                state.append([v if type(v) in tree.SCALAR_TYPES else id(v) for v in values])
        return state


class _Watch:
    """Follows what a body does to one parameter's gradient."""

    def __init__(self, twin: torch.Tensor, original: torch.Tensor) -> None:
        self.twin, self.original = twin, original
        #: The body cleared the gradient that the parameter had before the call.
        self.cleared = False
        self.only_accumulated = True
        #: The gradient's state after the last backward pass, and what it is expected to be now.
        self.accumulated: tuple[int, int] | None = None
        #: Left in place, to see whether the body clears it. Holding it keeps its id unique.
        self._old = None if twin.grad is None else twin.grad.zero_()
        self._expected = self._state()
        self._hooks = [
            twin.register_hook(self._before_accumulating),
            twin.register_post_accumulate_grad_hook(self._after_accumulating),
        ]

    def gradient(self) -> torch.Tensor:
        assert self.twin.grad is not None
        return (
            self.twin.grad if self.twin.grad.layout is torch.strided else self.twin.grad.to_dense()
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self._before_accumulating(None)

    def _before_accumulating(self, _: object) -> None:
        if self._state() == self._expected:
            return
        if self.accumulated is not None:
            self.only_accumulated = False
        elif self.twin.grad is None:
            self.cleared = True
        else:
            # Zeroing in place looks like scaling, since the old gradient was not there to scale.
            self.only_accumulated = False

    def _after_accumulating(self, _: object) -> None:
        self.accumulated = self._expected = self._state()

    def _state(self) -> tuple[int, int]:
        grad = self.twin.grad
        return (0, 0) if grad is None else (id(grad), grad._version)


def apply(call: Call) -> None:
    """Give the real parameters the gradients of all pieces."""
    assert call.parts is not None and call.layout is not None
    made = []
    with torch.no_grad():
        for parameter, total, cleared in call.parts.gradients.values():
            if cleared:
                parameter.grad = None
            if total is not None:
                total = total.to(parameter.device)
                parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)
                made.append(parameter.grad)
    handoff.settle(made, call.layout.handoff)
