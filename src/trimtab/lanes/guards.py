"""Catches the mistakes that would make a task's answer depend on where it ran."""

import copy
import sys
from typing import Any

import numpy as np

from trimtab.errors import UsageError
from trimtab.values import overlap, reachable, tree
from trimtab.values.contents import Contents, is_dense
from trimtab.values.tree import ARRAY, TENSOR


class Guard:
    """Watches the arguments of one run that are not to be written."""

    __slots__ = ("_marks", "_name", "_stand_ins", "_writable", "frozen")

    def __init__(self, name: str, writable: set[int]) -> None:
        self._name = name
        #: The ids of what the updated arguments hold, which other arguments may hold too.
        self._writable = writable
        #: (stand-in, original), by the id of the stand-in.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        #: The parameters that were given read-only NumPy views.
        self.frozen: list[str] = []
        #: (parameter, owner, a tensor or optimiser, its state before the run)
        self._marks: list[tuple[str, Any, Any, object]] = []

    def protect(self, parameter: str, value: Any, survey: Contents, owner: Any = None) -> Any:
        """What to pass for `value`. `owner` comes back from `written` if it was written to."""
        tensors = survey.tensors
        if survey.loose:
            before = len(self._stand_ins)
            value = tree.substitute(value, self._stand_in)
            if survey.arrays:
                self.frozen.append(parameter)
            if tensors and len(self._stand_ins) > before:
                swaps = {id(old): new for new, old in self._stand_ins.values()}
                tensors = [swaps.get(id(tensor), tensor) for tensor in tensors]
        for tensor in tensors:
            if id(tensor) in self._writable or not is_dense(tensor) or tensor.is_inference():
                continue
            if id(tensor) in self._stand_ins or not _is_part(tensor):
                self._marks.append((parameter, owner, tensor, _state(tensor)))
        for optimizer in survey.optimizers:
            if id(optimizer) not in self._writable:
                self._marks.append((parameter, owner, optimizer, _state(optimizer)))
        return value

    def written(self) -> dict[Any, str]:
        """The owners of the tensors that were written to, each with its parameter."""
        return {owner: name for name, owner, t, state in self._marks if _state(t) != state}

    def complaint(self, parameter: str) -> UsageError:
        return UsageError(
            f"{self._name}() wrote to `{parameter}`, which is read-only. To keep the change, use"
            f" updates={parameter!r}; otherwise work on a copy. For a model, backward() writes"
            " gradients, and BatchNorm writes statistics unless it is in eval() mode."
        )

    def release(self, result: Any) -> Any:
        """Undo the protection of whatever is returned."""

        def original(leaf: Any, kind: str) -> Any:
            if id(leaf) in self._stand_ins:
                return self._stand_ins[id(leaf)][1]
            if (
                kind is ARRAY
                and not leaf.flags.writeable
                and any(
                    isinstance(source, np.ndarray)
                    and source.flags.writeable
                    and _within(leaf, source)
                    for _, source in self._stand_ins.values()
                )
            ):
                leaf.flags.writeable = True
            return leaf

        return tree.substitute(result, original) if self._stand_ins else result

    def _stand_in(self, leaf: Any, kind: str) -> Any:
        if id(leaf) in self._writable:
            return leaf
        if kind is ARRAY:
            stand_in = frozen(leaf)
        elif kind is TENSOR and (leaf.grad_fn is not None or _is_part(leaf)):
            # Cut off from the caller's graph, and from the version counter that it shares with
            # other parts of its storage, which other tasks may be updating.
            stand_in = leaf.data.requires_grad_(leaf.requires_grad)
        else:
            return leaf
        self._stand_ins[id(stand_in)] = (stand_in, leaf)
        return stand_in


def frozen(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def explain_frozen(error: BaseException, name: str, parameters: list[str]) -> None:
    """NumPy's own error for a write to a frozen array does not say what to do."""
    if parameters and type(error) is ValueError and "read-only" in str(error):
        names = " or ".join(f"`{parameter}`" for parameter in dict.fromkeys(parameters))
        raise UsageError(
            f"{name}() tried to write to {names}, which is read-only ({error}). To keep the change,"
            " name the parameter in updates=; otherwise work on a copy."
        ) from error


def check_no_autograd(name: str, result: Contents) -> None:
    escapes = any(getattr(leaf, "requires_grad", False) for leaf in result.loose)
    if result.strangers and "torch" in sys.modules:
        # Such as a distribution. It may hold weights, and its modules may hold anything.
        inside = reachable.reach(result.strangers, into_modules=False)
        escapes |= any(tree.kind_of(node) is TENSOR and node.grad_fn is not None for node in inside)
    if escapes:
        raise UsageError(
            f"{name}() returned a tensor that requires grad, and autograd cannot cross a task. For"
            " inference, use torch.no_grad(). For training, run forward and backward in one task"
            " with updates= naming the model, and return loss.detach()."
        )


def detach_from_handles(result: Any, held: list[Contents]) -> Any:
    """Copy what `result` shares with the objects of handles, which later tasks may update."""
    index: overlap.Index[None] = overlap.Index()
    for where in overlap.extents(leaf for survey in held for leaf in survey.leaves):
        index.add(where, None)

    def is_shared(node: Any) -> bool:
        kind = tree.kind_of(node)
        if kind is TENSOR or kind is ARRAY:
            where = overlap.extent(node)
            return where is not None and any(True for _ in index.overlapping(where))
        return kind is not tree.TUPLE and any(id(node) in survey.seen for survey in held)

    def own(leaf: Any, kind: str) -> Any:
        if kind is TENSOR or kind is ARRAY:
            return (
                leaf if not is_shared(leaf) else leaf.copy("K") if kind is ARRAY else leaf.clone()
            )
        return leaf

    result = tree.substitute(result, own)
    return copy.deepcopy(result) if any(map(is_shared, reachable.reach([result]))) else result


def _state(watched: Any) -> object:
    if tree.kind_of(watched) is not TENSOR:
        groups = (*getattr(watched, "param_groups", ()), vars(watched))
        settings = [v for group in groups for v in group.values() if type(v) in (int, float)]
        return settings, len(getattr(watched, "state", ()))
    has_grad = watched.requires_grad and watched.is_leaf and watched.grad is not None
    return watched._version, id(watched.grad) if has_grad else 0


def _is_part(tensor: Any) -> bool:
    plain = type(tensor) in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)
    return plain and is_dense(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()


def _within(view: Any, source: Any) -> bool:
    """Whether `view` came from `source` by slicing, and not by broadcasting."""
    return not overlap.is_broadcast(view) and np.may_share_memory(view, source)
