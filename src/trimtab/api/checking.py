"""`task.check`: runs a call whole and in pieces, and compares them.

Each of those is an ordinary call that is not split, on copies of its own, so it runs wherever the
task may.
"""

import copy
import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import partial, wraps
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trimtab.api.remote import Remote
from trimtab.backends import registry
from trimtab.calls import checks, holdings, splittable, streaming
from trimtab.calls.call import Argument, Call, Layout
from trimtab.calls.definition import Code, Definition, Function
from trimtab.core.model import ON_HOST, Task, Work
from trimtab.errors import TrimtabError, UsageError
from trimtab.runtime.submission import Submitter
from trimtab.values import arrays, differences, files, halos, split, tree
from trimtab.values.contents import Contents
from trimtab.values.halos import Halo
from trimtab.values.join import Joiner

#: A term that couples rows, such as one that balances experts, shows most among a few.
_FEW = [0, 2, 5]


class _Outcome(NamedTuple):
    result: Any
    #: The split arguments that it updates, by place; and the gradients that it has added, by name.
    updated: dict[int, Any]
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
    call.arguments = streaming.with_stand_ins(call, call.scan(values), Layout({}))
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
        whole = {"split": None, "combine": "concat", "halo": 0, "periodic": False}
        self._unsplit = Definition(code, call.definition.given | whole)
        #: The arguments, with the elements of files in NumPy's arrays.
        loaded: dict[int, Any] = {}
        self._arguments = [_loaded(argument, loaded) for argument in call.arguments]

    def compare(self, edges: list[int]) -> None:
        """The rows up to the last edge, whole and cut at the others."""
        name, all_rows = self._call.definition.code.name, [0, edges[-1]]
        halo = Halo(self._options.halo, edges[-1], self._options.periodic)
        whole = self._run(all_rows, halo)
        if (difference := self._difference(whole, self._run(edges, halo))) is None:
            return
        if self._difference(whole, self._run(all_rows, halo)):
            raise TrimtabError(
                f"{name}() cannot be checked, since two whole runs differ even without PyTorch's"
                " random draws"
            )
        sizes = ", ".join(str(stop - start) for start, stop in pairwise(edges))
        raise TrimtabError(
            f"{name}() gives another answer for {edges[-1]} rows in pieces of {sizes}:"
            f" {difference}{self._advice(edges, halo, whole)}"
        )

    def _advice(self, edges: list[int], halo: Halo, whole: _Outcome) -> str:
        """The narrowest halo that would do. One that spans the rows always does, and is none."""

        def suffices(width: int, periodic: bool) -> bool:
            other = Halo(width, halo.rows, periodic)
            try:
                expected = self._run([0, halo.rows], other) if halo.periodic else whole
                return self._difference(expected, self._run(edges, other)) is None
            except Exception:  # It is only advice.
                return False

        widths = range(max(1, halo.width), min(halo.rows // 4, 4 * halo.width + 8) + 1)
        for periodic in (True,) if halo.periodic else (False, True):
            if self._options.combine == "concat" and widths and suffices(widths[-1], periodic):
                first = bisect_left(widths, True, key=partial(suffices, periodic=periodic))
                wraps = " and periodic=True" * (periodic != halo.periodic)
                return f". They agree with halo={widths[first]}{wraps}."
        return ""

    def _run(self, edges: list[int], halo: Halo) -> _Outcome:
        arguments, options = self._arguments, self._options
        axis, name = next(iter(options.split.values())), self._call.definition.code.name
        parts = Joiner(options.combine, axis, edges[-1])
        updated = {
            i: _copy(a.role.name, a.value, {}) for i, a in enumerate(arguments) if _updates_rows(a)
        }
        gradients: dict[str, Any] = {}
        for start, stop in pairwise(edges):
            own, values = slice(start, stop), self._piece(slice(start, stop), halo)
            result = self._invoke(values, halo, own)
            if options.combine == "concat" or halo.width:
                window = halo.window(own)
                rows = window.stop - window.start
                split.check_result(result, axis, rows, name, halo=bool(halo.width))
            parts.add(
                start, stop - start, halos.trim(result, axis, halo, own) if halo.width else result
            )
            for index, whole in updated.items():
                its_axis = arguments[index].role.axis or 0
                split.cut(whole, its_axis, own)[...] = split.cut(
                    values[index], its_axis, halo.inner(own)
                )
            weight = (stop - start) / edges[-1] if options.combine == "mean" else 1
            for index in splittable.accumulating(arguments):
                for key, each in _gradients(arguments[index].role.name, values[index]).items():
                    gradients[key] = gradients.get(key, 0) + weight * each
        result = parts.result()
        return _Outcome(
            options.combine(result) if callable(options.combine) else result, updated, gradients
        )

    def _piece(self, own: slice, halo: Halo) -> list[Any]:
        """The arguments for those rows, with copies of all that a run could change."""
        values, axes = [a.value for a in self._arguments], [a.role.axis for a in self._arguments]
        if (segments := halo.segments(own)) != [slice(0, self._rows)]:
            cuts, known = [split.cut_all(values, axes, rows) for rows in segments], dict[int, Any]()
            values = [
                each[0] if axis is None or len(each) == 1 else halos.wrap(each, axis, known)
                for axis, each in zip(axes, zip(*cuts, strict=True), strict=True)
            ]
        memo: dict[int, Any] = {}
        pairs = list(zip(self._arguments, values, strict=True))
        for argument, value in pairs:
            if _updates_rows(argument) and id(value) not in memo:
                memo[id(value)] = arrays.of(value).copy(value)
        return [_own(argument, value, memo) for argument, value in pairs]

    def _difference(self, whole: _Outcome, other: _Outcome) -> str | None:
        found = [differences.in_values(whole.result, other.result, "the result", self._epsilon)]
        for index, value in whole.updated.items():
            argument, compare = self._arguments[index], differences.in_values
            if self._options.halo:
                compare = partial(differences.in_update, argument.value)
            found.append(
                compare(value, other.updated[index], f"`{argument.role.name}`", self._epsilon)
            )
        # Real pieces are scaled down, so it is no fault of the task's if these overflow.
        kept = {
            key: np.where(np.isfinite(each), each, whole.gradients.get(key, 0))
            for key, each in other.gradients.items()
        }
        return next(filter(None, found), None) or differences.in_gradients(
            whole.gradients, kept, self._epsilon
        )

    def _invoke(self, values: list[Any], halo: Halo, own: slice) -> Any:
        def submit(*args: Any, **kwargs: Any) -> Any:
            return self._target.call(self._unsplit, args, kwargs)

        # Only a variant gets a file's rows as an array, and it is sure to run only on a GPU.
        as_arrays = self._unsplit.code.cuda and self._options.on not in ("any", "cpu")
        pieces: dict[int, tuple[files.FileArray, Any]] = {}
        for argument, block in () if as_arrays else zip(self._call.arguments, values, strict=True):
            if isinstance(file := argument.value, files.FileArray):
                axis, writable = (argument.role.axis or 0) % file.ndim, self._is_updated(file)
                piece = file.piece(block, axis, halo.positions(own), writable=writable)
                pieces[id(block)] = file, file.for_body(piece)
        given = [pieces[id(value)][1] if id(value) in pieces else value for value in values]
        result, epsilon = self._call.invoke(submit, given)
        for block in values:
            if id(block) in pieces and self._is_updated(file := pieces[id(block)][0]):
                block[...] = file.elements(pieces[id(block)][1])
        self._epsilon = max(self._epsilon, epsilon)
        return result

    def _is_updated(self, file: files.FileArray) -> bool:
        return any(a.role.updates and a.value is file for a in self._call.arguments)


def _neutralised(function: Function) -> Callable[..., tuple[Any, float]]:
    @wraps(function, updated=())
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


def _updates_rows(argument: Argument) -> bool:
    role = argument.role
    return role.updates and role.axis is not None and argument.value is not None


def _loaded(argument: Argument, loaded: dict[int, Any]) -> Argument:
    if not isinstance(file := argument.value, files.FileArray):
        return argument
    if id(file) not in loaded:
        loaded[id(file)] = file.read(0, slice(None))
    return Argument.of(argument.role, loaded[id(file)])


def _own(argument: Argument, value: Any, memo: dict[int, Any]) -> Any:
    """A copy, if a run could change it. Rows that are only read may be a whole memmap."""
    role, contents = argument.role, argument.contents
    if role.axis is None and (role.updates or contents.modules or contents.foreign):
        return _copy(role.name, value, memo)
    return tree.substitute(value, lambda leaf, _: memo.get(id(leaf), leaf))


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
