"""Catches the mistakes that would make a task's answer depend on where it ran."""

import copy
from collections.abc import Callable
from typing import Any

from trimtab.errors import UsageError
from trimtab.values import arrays, files, models, overlap, reachable, tree
from trimtab.values.contents import Contents
from trimtab.values.tracked import Found
from trimtab.values.tree import ARRAY, TENSOR


class Guard:
    """Watches the arguments of one run that are not to be written."""

    __slots__ = ("_marks", "_stand_ins", "_writable", "frozen")

    def __init__(self, writable: list[Contents]) -> None:
        #: The updated arguments, whose parts other arguments may hold too.
        self._writable = writable
        #: (stand-in, original), by the id of the stand-in.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        #: The parameters that were given read-only NumPy views.
        self.frozen: list[str] = []
        #: (parameter, owner, what reads the state of some of its parts, that before the run)
        self._marks: list[tuple[str, Any, Callable[[], object], object]] = []

    def protect(self, parameter: str, value: Any, contents: Contents, owner: Any = None) -> Any:
        """What to pass for `value`. `owner` comes back from `written` if it was written to."""
        readers = []
        if contents.loose:
            before = len(self._stand_ins)
            value = tree.substitute(value, self._stand_in)
            if contents.arrays:
                self.frozen.append(parameter)
            if contents.tensors and len(self._stand_ins) > before:
                made = [new for new, _ in list(self._stand_ins.values())[before:]]
                if made := [new for new in made if tree.kind_of(new) is TENSOR]:
                    readers.append(arrays.of(made[0]).marks(made, stand_ins=True).writes)
        if self._writable and any(map(contents.shares_tensors, self._writable)):
            if own := [tensor for tensor in contents.tensors if not self._is_writable(tensor)]:
                readers.append(arrays.of(own[0]).marks(own).writes)
        elif contents.marks is not None:
            readers.append(contents.marks.writes)
        for optimizer in contents.optimizers:
            if not self._is_writable(optimizer):
                readers.append(_Settings(optimizer))
        self._marks += [(parameter, owner, read, read()) for read in readers]
        return value

    def written(self) -> dict[Any, str]:
        """The owners of the tensors that were written to, each with its parameter."""
        return {owner: name for name, owner, read, before in self._marks if read() != before}

    def release(self, result: Any) -> Any:
        """Undo the protection of whatever is returned."""
        if not self._stand_ins or type(result) in tree.SCALAR_TYPES:
            return result
        index: list[overlap.Index[None]] = []

        def original(leaf: Any, kind: str) -> Any:
            if id(leaf) in self._stand_ins:
                return self._stand_ins[id(leaf)][1]
            if kind is ARRAY and not leaf.flags.writeable and not overlap.is_broadcast(leaf):
                if not index:
                    sources = (s for _, s in self._stand_ins.values() if tree.kind_of(s) is ARRAY)
                    index.append(overlap.index_of(s for s in sources if s.flags.writeable))
                if overlap.is_in(index[0], leaf):
                    leaf.flags.writeable = True  # It is a slice of an argument.
            return leaf

        return tree.substitute(result, original)

    def _is_writable(self, node: Any) -> bool:
        return any(id(node) in contents.seen for contents in self._writable)

    def _stand_in(self, leaf: Any, kind: str) -> Any:
        if not arrays.is_array(kind) or (self._writable and self._is_writable(leaf)):
            return leaf
        stand_in = arrays.of(leaf).read_only(leaf)
        if stand_in is not leaf:
            self._stand_ins[id(stand_in)] = (stand_in, leaf)
        return stand_in


class _Settings:
    """Reads the numbers in an optimiser or a scheduler, which a step changes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __call__(self) -> object:
        own, *tables = models.of(self._optimizer).tables(self._optimizer)
        numbers = [v for table in (own, *tables) for v in table.values() if type(v) in (int, float)]
        return numbers, list(map(len, tables))


def complaint(name: str, parameter: str) -> UsageError:
    return UsageError(
        f"{name}() wrote to `{parameter}`, which is read-only. To keep the change, use"
        f" updates={parameter!r}; otherwise work on a copy. For a model, backward() writes"
        " gradients, and BatchNorm writes statistics unless it is in eval() mode."
    )


def explain_frozen(error: BaseException, name: str, parameters: list[str]) -> None:
    """NumPy's own error for a write to a frozen array does not say what to do."""
    if parameters and type(error) is ValueError and "read-only" in str(error):
        names = " or ".join(f"`{parameter}`" for parameter in dict.fromkeys(parameters))
        raise UsageError(
            f"{name}() tried to write to {names}, which is read-only ({error}). To keep the change,"
            " name the parameter in updates=; otherwise work on a copy."
        ) from error


def check_no_autograd(name: str, result: Contents) -> None:
    escapes = any(map(arrays.wants_gradient, result.loose))
    if result.foreign:
        # Such as a distribution. It may hold weights, and its modules may hold anything.
        inside = reachable.reach(result.foreign, stop=lambda x: tree.kind_of(x) is tree.STATEFUL)
        escapes |= any(map(arrays.is_computed, inside))
    if escapes:
        raise UsageError(
            f"{name}() returned a tensor that requires grad, and autograd cannot cross a task. For"
            " inference, use torch.no_grad(). For training, run forward and backward in one task"
            " with updates= naming the model, and return loss.detach()."
        )


def detach_from_handles(result: Any, held: list[Found]) -> Any:
    """Copy what `result` shares with the objects of handles, which later tasks may update."""
    indices = [found.index() for found in held]

    def is_shared(node: Any) -> bool:
        kind = tree.kind_of(node)
        if kind is tree.OPAQUE and (inner := files.memory_of(node)) is not None:
            return is_shared(inner)
        if arrays.is_array(kind):
            return any(overlap.is_in(index, node) for index in indices)
        is_mutable = kind is not tree.TUPLE and kind is not tree.CALLABLE
        return is_mutable and any(id(node) in found.whole.seen for found in held)

    def own(leaf: Any, kind: str) -> Any:
        return arrays.of(leaf).copy(leaf) if arrays.is_array(kind) and is_shared(leaf) else leaf

    if arrays.is_array(kind := tree.kind_of(result)):
        return own(result, kind)
    result = tree.substitute(result, own)
    return copy.deepcopy(result) if any(map(is_shared, reachable.reach([result]))) else result
