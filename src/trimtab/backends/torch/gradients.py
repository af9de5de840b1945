"""Gradients of a forward and backward pass that runs in pieces.

Each piece works on a copy of the model, and starts from no gradients. The copies on one card share
their weights. A piece's gradients are weighted as `combine` weighs its loss, and their total, in
float32 at least, reaches the real model once, at the end. A piece that does anything else to the
model, such as clipping or a step, makes the call start again whole.
"""

import functools
import inspect
import math
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from trimtab.backends.base import NotSplittable
from trimtab.backends.torch import copies, streams
from trimtab.backends.torch.arrays import widen
from trimtab.backends.torch.replica import Replica
from trimtab.values import tree
from trimtab.values.contents import Contents
from trimtab.values.saved import Saved
from trimtab.values.snapshot import is_setting

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
#: The length of a sketch. It is prime, so that it lines up with no weight's rows.
_SKETCH = 1021
_DOES_MORE = "it does more to its model than add to the gradients"
_REACHES_AROUND = "it reaches its model's parameters other than through its arguments"
_TRAINS_ANOTHER = "it adds to the gradients of a model that is not named in updates="
_NO_MEAN = (
    "its loss ignores or weighs some targets, so it is no mean over rows; use reduction='sum' with"
    " combine='sum', and divide by a number that you pass in"
)

#: A tensor's id, its version, and the sum of its bits.
Mark = tuple[int, int, int]


class Gradients:
    """What the pieces of one call have found so far."""

    def __init__(self, rows: int, *, mean: bool, of: "Gradients | None" = None) -> None:
        """It may be for a sample `of` another's rows."""
        self.rows, self.is_mean = rows, mean
        self.scaled_for, self._of = rows, of
        #: [parameter, its pieces' gradients, how they cleared its old one], by its id.
        self.totals: dict[int, list[Any]] = {}
        #: The settings that they filled in, as (object, attribute, text).
        self.settings: list[tuple[Any, str, str]] = []
        #: What the first piece found, and the others must find too.
        self.facts: dict[str, list[Any]] = {}
        #: What the model shares with its copies, from before any piece has run.
        self._hidden: Saved | None = None
        self._lock = threading.Lock()

    @property
    def call(self) -> "Gradients":
        return self._of or self

    def piece(self, rows: int, replica: Replica, twins: list[Any], model: Contents) -> "Piece":
        call = self.call
        with call._lock:
            if call._hidden is None:
                call._hidden = Saved.of(model.hidden)
        return Piece(self, rows, replica, twins, call._hidden)

    def sample(self, rows: int, scaled_for: int) -> "Gradients":
        sample = Gradients(rows, mean=self.is_mean, of=self)
        sample.scaled_for = scaled_for
        return sample

    def sketches(self) -> dict[int, Any]:
        return {key: entry[1] for key, entry in self.totals.items() if entry[1] is not None}

    def apply(self, handoff: streams.Handoff | None) -> None:
        """Give the real model the gradients of all pieces."""
        for owner, name, value in self.settings:
            vars(owner)[name] = value
        made = []
        with torch.no_grad():
            for weight, total, cleared in self.totals.values():
                if cleared == "dropped":
                    weight.grad = None
                elif cleared == "zeroed" and weight.grad is not None:
                    made.append(weight.grad.zero_())
                if total is not None:
                    if weight.grad is None:
                        weight.grad = total.to(weight.dtype).to(weight.device)
                    else:
                        weight.grad.add_(total.to(weight.device))
                    made.append(weight.grad)
        streams.settle(made, handoff)


class _Running(threading.local):
    piece: "Piece | None" = None


_running = _Running()


class Piece(TorchFunctionMode):
    """One piece's part in the gradients. Enter it around the body."""

    def __init__(
        self, total: Gradients, rows: int, replica: Replica, twins: list[Any], hidden: Saved
    ) -> None:
        super().__init__()
        self._total, self._rows = total, rows
        self._twins, self._hidden = twins, hidden
        # A mean over fewer rows gives each a larger gradient than in the whole call, which half
        # precision may not hold. So backward is scaled down, by a power of two, which is exact.
        self._scale = (
            2.0 ** math.floor(math.log2(rows / total.scaled_for)) if total.is_mean else 1.0
        )
        self._weight = rows / total.rows / self._scale if total.is_mean else 1.0
        self._weighs_targets = False
        #: For each mean of class losses that ignores targets: its place, and those kept for a row.
        self._targets: list[tuple[int, Fraction]] = []
        self._means = 0
        originals, contents = replica.originals(), Contents(twins)
        pairs = [(t, originals[id(t)]) for t in contents.tensors if id(t) in originals]
        self._originals = {id(original) for _, original in pairs if original.requires_grad}
        self._unset = [
            (twin, original, name)
            for original, twin, _ in replica.pairs
            if id(twin) in contents.seen and tree.kind_of(twin) in (tree.DATACLASS, tree.STATEFUL)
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
        checksums = [mark[2] for mark in marks if mark]
        if total.call.facts.setdefault("checksums", checksums) != checksums:
            raise NotSplittable(_DOES_MORE)

    @property
    def nbytes(self) -> int:
        """The size of the gradients that the body has made."""
        return sum(w.twin.nbytes for w in self._watches if w.twin.grad is not None)

    def __enter__(self) -> "Piece":
        for watch in self._watches:
            watch.hook(scaled=self._scale != 1)
        _watch_optimizers()
        _running.piece = self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _running.piece = None
        for watch in self._watches:
            watch.unhook()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Compiled code would be tied to that id, and be compiled again for every piece.
        if args and not torch.compiler.is_compiling() and id(args[0]) in self._originals:
            raise NotSplittable(_REACHES_AROUND)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            return self._backward(func, inspect.signature(func).bind(*args, **(kwargs or {})))
        if func in _CLASS_LOSSES and self._total.is_mean:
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
                self._total.settings.append((original, name, twin.__dict__[name]))
                twin.__dict__[name] = None
        has_changed = self._hidden.restore(but_for_settings=True)
        if has_changed or not all(only_added) or self._state() != self._before:
            raise NotSplittable(_DOES_MORE)
        # A mean over targets is one over rows if all pieces have as many targets for each row.
        first = self._total.facts.setdefault("targets", self._targets)
        if self._weighs_targets or first != self._targets:
            raise NotSplittable(_NO_MEAN)

    def collect(self) -> None:
        """Add this piece's gradients to the call's. Call with the call's lock held."""
        totals = self._total.totals
        found = [watch for watch in self._watches if watch.gradient is not None]
        if self._total.call is self._total:
            fetched = [copies.empty_tensor(watch.original, copies.HOST) for watch in found]
            copies.copy_all([(host, w.gradient) for host, w in zip(fetched, found, strict=True)])
        else:
            fetched = [_sketch(watch.gradient) for watch in found]
        for watch in self._watches:
            totals.setdefault(id(watch.original), [watch.original, None, watch.cleared])
        for watch, gradient in zip(found, fetched, strict=True):
            entry = totals[id(watch.original)]
            if entry[1] is None:
                entry[1] = widen(gradient).mul_(self._weight)
            else:
                entry[1].add_(gradient, alpha=self._weight)

    def _backward(self, func: Any, bound: inspect.BoundArguments) -> Any:
        given = bound.arguments
        name = "gradient" if func is torch.Tensor.backward else "grad_tensors"
        outputs, seeds = _several(bound.args[0]), given.get(name)
        if self._total.call is not self._total:
            own = {id(watch.twin) for watch in self._watches}
            if any(id(weight) not in own for weight in _parameters(outputs)):
                raise NotSplittable(_TRAINS_ANOTHER)
        if self._scale == 1:
            return func(*bound.args, **bound.kwargs)
        seeds = [None] * len(outputs) if seeds is None else _several(seeds)
        scaled = [_scaled_seed(*pair, self._scale) for pair in zip(outputs, seeds, strict=True)]
        given[name] = scaled[0] if name == "gradient" else scaled
        for watch in self._watches:
            watch.is_unscaled = False
        try:
            return func(*bound.args, **bound.kwargs)
        finally:
            for watch in self._watches:
                watch.is_unscaled = True

    def _state(self) -> tuple[list[Mark | None], list[Any]]:
        """All of the model that a piece must leave as it is: its tensors, and the rest."""
        contents = Contents(self._twins)
        marks = list(map(_mark, contents.tensors))
        state: list[Any] = []
        for node in contents.seen.values():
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
        #: A backward pass now would be one that the piece has not seen, and so has not scaled.
        self.is_unscaled = False
        self._only_added = True
        self._has_added = False
        # Minus zero adds nothing, yet its bits show whether the body zeroes it. Holding the tensor
        # keeps its id unique.
        self._old = twin.grad = torch.full_like(twin, -0.0) if _has_gradient(original) else None
        self._expected = _mark(twin.grad)
        self._hooks: list[Any] = []

    def hook(self, *, scaled: bool) -> None:
        self.is_unscaled = scaled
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
        self._only_added &= not self.is_unscaled


def _several(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _parameters(outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Those that a backward pass from there would reach."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:  # It grows on the way.
        if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            yield leaf
        more = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= more
        nodes += more


def _scaled_seed(output: torch.Tensor, seed: torch.Tensor | None, scale: float) -> Any:
    if seed is not None:
        return seed * scale
    return torch.full_like(output, scale) if output.numel() == 1 else None  # PyTorch refuses that.


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    """Its elements, added up by their place modulo the sketch's length, on the host."""
    flat = gradient.reshape(-1)
    rest = len(flat) % _SKETCH
    sketch = (
        flat[rest:].view(-1, _SKETCH).sum(0, dtype=torch.promote_types(flat.dtype, torch.float))
    )
    sketch[:rest] += flat[:rest]
    return sketch.cpu()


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


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: Any) -> None:
    """Before it has changed anything, since an optimiser that is no argument is not put back."""
    if _running.piece is not None:
        raise NotSplittable(_DOES_MORE)
