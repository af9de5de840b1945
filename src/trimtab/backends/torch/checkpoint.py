"""The state of some tensors before a run, to go back to if it fails."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

from trimtab.backends.torch import copies
from trimtab.backends.torch.arrays import alive, is_dense
from trimtab.backends.torch.buffers import Transfer
from trimtab.values import overlap

_LAYOUT = attrgetter("shape", "dtype", "device")
_REQUIRES_GRAD = attrgetter("requires_grad")


class Checkpoint:
    """Their gradients and flags, and the elements of those that are not `safe` elsewhere."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        safe: Callable[[Any], Any] | None,
        *,
        to_host: bool,
        reuse: Checkpoint | None,
    ) -> None:
        """`reuse` is an earlier one that is no longer needed, whose memory this may take."""
        self._tensors = tensors
        self._flags = list(map(_REQUIRES_GRAD, tensors))
        grads = [t.grad if t.is_leaf else None for t in tensors]
        present = [grad for grad in grads if grad is not None]
        # Weakly, so that `zero_grad` frees them.
        self._gradients = dict(zip(map(id, present), map(weakref.ref, present), strict=True))
        self._gradient_ids = list(map(id, grads))
        self._left = {} if safe is None else {id(grad): safe(grad) for grad in present}
        saved = [*tensors, *present]
        if safe is not None:
            saved = [tensor for tensor in saved if safe(tensor) is None]
        self._ids, self._layouts = list(map(id, saved)), list(map(_LAYOUT, saved))
        self._copies: list[torch.Tensor] = []
        self._groups: list[list[int]] = []
        if reuse is not None and not to_host and reuse._layouts == self._layouts:
            self._copies, self._groups = reuse._copies, reuse._groups or _groups(self._layouts)
            with torch.no_grad():
                for group in self._groups:
                    targets = [self._copies[i] for i in group]
                    torch._foreach_copy_(targets, [saved[i] for i in group])
        elif saved:
            transfer = Transfer("wait" if to_host else "inline")
            if to_host:
                copies.finish_kernels(saved)
            self._copies = [transfer.copy(t, copies.HOST if to_host else t.device) for t in saved]
            transfer.flush()

    def restore(self) -> None:
        saved = dict(zip(self._ids, zip(self._copies, self._layouts, strict=True), strict=True))
        transfer = Transfer()

        def put_back(tensor: torch.Tensor, key: int) -> None:
            if key in saved:
                values, layout = saved[key]
                if _LAYOUT(tensor) != layout or not is_dense(tensor):
                    tensor.data = transfer.copy(values, layout[2], inference=tensor.is_inference())
                elif not overlap.is_broadcast(tensor):
                    transfer.fill(tensor.data, values)

        for tensor, flag in zip(self._tensors, self._flags, strict=True):
            put_back(tensor, id(tensor))
            if tensor.requires_grad and not flag:
                tensor.detach_()  # An operator in place may have given it a history.
            elif flag and not tensor.requires_grad:
                tensor.requires_grad_()
        for tensor, key in zip(self._tensors, self._gradient_ids, strict=True):
            grad = alive(self._gradients[key]) if key in self._gradients else None
            if grad is not None:
                put_back(grad, key)
            elif key in saved:
                grad = transfer.copy(saved[key][0], tensor.device)
            if tensor.is_leaf:
                tensor.grad = self._left.get(key) if grad is None else grad
        transfer.flush()


def _groups(layouts: list[Any]) -> list[list[int]]:
    """One kernel copies many tensors, but only if they have one type and one device."""
    groups: dict[object, list[int]] = {}
    for index, (_, *kind) in enumerate(layouts):
        groups.setdefault(tuple(kind), []).append(index)
    return list(groups.values())
