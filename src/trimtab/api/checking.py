"""`task.check`: runs a call whole and in pieces, and compares them.

Each of those is an ordinary call that is not split, on copies of its own, so it runs wherever the
task may.
"""

import copy
import functools
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trimtab.api.remote import Remote
from trimtab.backends import registry
from trimtab.calls import checks, holdings, splittable
from trimtab.calls.call import Argument, Call
from trimtab.calls.definition import Code, Definition, Function, Role
from trimtab.core.model import ON_HOST, Task, Work
from trimtab.errors import TrimtabError, UsageError
from trimtab.runtime.submission import Submitter
from trimtab.values import arrays, differences, split, tree
from trimtab.values.contents import Contents
from trimtab.values.join import Joiner

#: A term that couples rows, such as one that balances experts, shows most among a few.
_FEW = [0, 2, 5]


class _Outcome(NamedTuple):
    result: Any
    #: The split arguments that it updates, and the gradients that it has added, by name.
    updated: dict[str, Any]
    gradients: dict[str, Any]


def check(
    target: Submitter | Remote,
    definition: Definition,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    name = definition.code.name
    values = tree.substitute((*args, *kwargs.values()), _plain)
    owner: Any = target
    body, modes = definition.code.cpu, registry.capture_modes()
    call = Call(owner, Task(Work(ON_HOST)), definition, body, values, tuple(kwargs), modes)
    call.arguments = call.scan(values)
    rows = splittable.count_rows(call, call.arguments) or 0
    if rows < 2:
        raise UsageError(f"{name}.check() needs a task with split=, and two rows or more to cut")
    aliased = checks.is_aliased(call.arguments, {})
    reason = splittable.why_not(call, call.arguments, aliased=aliased)
    if reason := reason or holdings.survey(call, call.arguments).unsplittable:
        raise TrimtabError(f"{name}() would not be split, because {reason}")
    runner = _Runner(target, call, rows)
    # Pieces of one row, as on a card that is nearly full, and of every size from there.
    runner.compare([(1 << power) - 1 for power in range(rows.bit_length())] + [rows])
    if rows > _FEW[-1]:
        runner.compare(_FEW)


class _Runner:
    def __init__(self, target: Submitter | Remote, call: Call, rows: int) -> None:
        self._target, self._call, self._rows = target, call, rows
        self._options, self._epsilon = call.definition.options, 0.0
        given = call.definition.code
        code = Code(_neutralised(given.cpu))
        code.name, code.cuda = given.name, given.cuda and _neutralised(given.cuda)
        self._unsplit = Definition(
            code, call.definition.given | {"split": None, "combine": "concat"}
        )

    def compare(self, edges: list[int]) -> None:
        """The rows up to the last edge, whole and cut at the others."""
        name, all_rows = self._call.definition.code.name, [0, edges[-1]]
        whole = self._run(all_rows)
        if (difference := self._difference(whole, self._run(edges))) is None:
            return
        if self._difference(whole, self._run(all_rows)):
            raise TrimtabError(
                f"{name}() cannot be checked, since two whole runs differ even without PyTorch's"
                " random draws"
            )
        sizes = ", ".join(str(stop - start) for start, stop in pairwise(edges))
        raise TrimtabError(
            f"{name}() gives another answer for {edges[-1]} rows in pieces of {sizes}: {difference}"
        )

    def _run(self, edges: list[int]) -> _Outcome:
        arguments, options = self._call.arguments, self._options
        axis, name = next(iter(options.split.values())), self._call.definition.code.name
        parts = Joiner(options.combine, axis, edges[-1])
        updated = {a.role.name: a.value for a in arguments if _updates_rows(a.role)}
        shared: dict[int, Any] = {}
        updated = {key: _copy(key, value, shared) for key, value in updated.items()}
        gradients: dict[str, Any] = {}
        for start, stop in pairwise(edges):
            memo = dict(shared)
            values = [_own(argument, memo) for argument in arguments]
            if stop - start < self._rows:
                values = split.cut_all(values, (a.role.axis for a in arguments), slice(start, stop))
            result = self._invoke(values)
            if options.combine == "concat":
                split.check_result(result, axis, stop - start, name)
            parts.add(start, stop - start, result)
            weight = (stop - start) / edges[-1] if options.combine == "mean" else 1
            for index in splittable.accumulating(arguments):
                for key, each in _gradients(arguments[index].role.name, values[index]).items():
                    gradients[key] = gradients.get(key, 0) + weight * each
        result = parts.result()
        return _Outcome(
            options.combine(result) if callable(options.combine) else result, updated, gradients
        )

    def _difference(self, whole: _Outcome, other: _Outcome) -> str | None:
        pairs = [("the result", whole.result, other.result)]
        pairs += [(f"`{key}`", value, other.updated[key]) for key, value in whole.updated.items()]
        found = (differences.in_values(a, b, name, self._epsilon) for name, a, b in pairs)
        # Real pieces are scaled down, so it is no fault of the task's if these overflow.
        kept = {
            key: np.where(np.isfinite(each), each, whole.gradients.get(key, 0))
            for key, each in other.gradients.items()
        }
        return next(filter(None, found), None) or differences.in_gradients(
            whole.gradients, kept, self._epsilon
        )

    def _invoke(self, values: list[Any]) -> Any:
        def submit(*args: Any, **kwargs: Any) -> Any:
            return self._target.call(self._unsplit, args, kwargs)

        result, epsilon = self._call.invoke(submit, values)
        self._epsilon = max(self._epsilon, epsilon)
        return result


def _neutralised(function: Function) -> Callable[..., tuple[Any, float]]:
    @functools.wraps(function, updated=())
    def neutralised(*args: Any, **kwargs: Any) -> tuple[Any, float]:
        if registry.GPU_LIBRARY not in sys.modules:
            return function(*args, **kwargs), 0.0
        with (neutral := registry.gpu().neutral()):
            return function(*args, **kwargs), neutral.epsilon

    return neutralised


def _plain(leaf: Any, kind: str) -> Any:
    if kind is tree.FUTURE:
        return leaf.result()
    return leaf.get() if kind is tree.HANDLE else leaf


def _updates_rows(role: Role) -> bool:
    return role.updates and role.axis is not None


def _own(argument: Argument, memo: dict[int, Any]) -> Any:
    """A copy, if a run could change it. Rows that are only read may be a whole file."""
    role, contents = argument.role, argument.contents
    if role.updates or (role.axis is None and (contents.modules or contents.foreign)):
        return _copy(role.name, argument.value, memo)
    return tree.substitute(argument.value, lambda leaf, _: memo.get(id(leaf), leaf))


def _copy(name: str, value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise UsageError(
            f"check() runs on copies, but `{name}` cannot be copied: {error}"
        ) from error


def _gradients(name: str, value: Any) -> dict[str, Any]:
    names = differences.weight_names(name, value)
    found = ((t, arrays.of(t).gradient(t)) for t in Contents(value).tensors)
    return {names[id(t)]: arrays.of(g).to_numpy(g) for t, g in found if g is not None}
