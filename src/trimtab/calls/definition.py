"""A task as it was declared: its function, variants and options, all checked."""

import difflib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trimtab import units
from trimtab.errors import UsageError
from trimtab.values import introspect

Function = Callable[..., Any]

_COMBINERS = ("concat", "sum", "mean")


class Code:
    """A function and its variants. Every `options` copy of a task shares one."""

    def __init__(self, function: Function) -> None:
        self.function = self.cpu = function
        self.cuda: Function | None = None
        self.name = introspect.name_of(function)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:  # Some built-in functions have no signature.
            return inspect.signature(lambda *args, **kwargs: None).parameters

    @cached_property
    def fingerprint(self) -> str:
        return introspect.fingerprint(self.cpu, self.cuda)

    def add_variant(self, device: str, function: Function) -> None:
        setattr(self, device, function)
        vars(self).pop("fingerprint", None)

    def named_task(self) -> Any:
        """The task with this code that the function's name leads to, if there is one."""
        module = getattr(self.function, "__module__", None)
        found: Any = sys.modules.get(module or "")
        for part in getattr(self.function, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        definition = getattr(found, "_definition", None)
        if not (isinstance(definition, Definition) and definition.code is self):
            return None
        # Importing its module would not bring a variant that was added from another.
        bodies = filter(None, (self.cpu, self.cuda))
        return found if all(getattr(b, "__module__", None) == module for b in bodies) else None

    def __reduce__(self) -> Any:
        """A decorated function cannot be pickled, since its name now leads to the task.

        Two other functions stand for it, which each pickler treats as it would have treated the
        original: pickle finds them by name, and cloudpickle copies those of `__main__`, with what
        they close over. One makes the object and one fills it, as a body may refer to its own task.
        """
        if self.named_task() is None:
            return _blank_code, (), self._contents()
        return self._find, (), self._fill

    def __setstate__(self, state: Any) -> None:
        if not vars(self):
            vars(self).update(state() if callable(state) else state)

    def _contents(self) -> dict[str, Any]:
        return {"function": self.function, "cpu": self.cpu, "cuda": self.cuda, "name": self.name}

    @cached_property
    def _find(self) -> Function:
        here = _NotPickled(self)
        return self._name_after_task(lambda: here.code or _blank_code(), "_find")

    @cached_property
    def _fill(self) -> Function:
        contents = _Contents(self)
        return self._name_after_task(lambda: contents, "_fill")

    def _name_after_task(self, function: Function, attribute: str) -> Function:
        function.__module__ = self.function.__module__
        function.__qualname__ = f"{self.function.__qualname__}._definition.code.{attribute}"
        return function


def _blank_code() -> Code:
    return object.__new__(Code)


class _NotPickled:
    def __init__(self, code: Code | None = None) -> None:
        self.code = code

    def __reduce__(self) -> Any:
        return _NotPickled, ()


class _Contents:
    """Is pickled as a dictionary of what the code holds by then."""

    def __init__(self, code: Code) -> None:
        self._code = code

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self._code._contents().items())


class Role(NamedTuple):
    """What a task does with one of a call's arguments."""

    name: str
    updates: bool
    #: The axis along which it may be cut.
    axis: int | None


@dataclass(frozen=True)
class Options:
    updates: frozenset[str]
    #: Those of them that it only adds to, in order of name.
    accumulates: tuple[str, ...]
    split: dict[str, int]
    combine: str | Function
    on: str
    gpu_memory: int
    cpus: int
    wait: float | None
    page: bool
    halo: int
    periodic: bool


class Definition:
    #: Is told of each run on blocks: whether it was on a GPU, its rows, and the seconds that went
    #: on moving them and on the body.
    meter: Callable[[bool, int, float, float], None] | None = None
    #: Is given a call once its futures have their results. It may change the call's definition,
    #: values and layout, even to add handles that no task updates, and returns its arguments.
    adapt: Callable[[Any], Any] | None = None

    def __init__(self, code: Code, given: Mapping[str, Any], *, checked: bool = True) -> None:
        self.code = code
        #: The options as the user wrote them.
        self.given = {name: _repeatable(given[name]) for name in sorted(given)}
        self.options = _parse(code, **self.given)
        #: False for a function that is no task, which may do as it likes with plain arguments.
        self.checked = checked
        self._roles: dict[tuple[int, tuple[str, ...]], list[Role]] = {}

    @cached_property
    def options(self) -> Options:
        """For one that was unpickled. That may happen before its function is complete."""
        return _parse(self.code, **self.given)

    def __getstate__(self) -> dict[str, Any]:
        # Without what it has cached, so that Dask's token for a task never changes.
        return {"code": self.code, "given": self.given, "checked": self.checked, "_roles": {}}

    @property
    def wants_gpu(self) -> bool:
        """Whether it can use a GPU even with no tensor among its arguments."""
        on = self.options.on
        return on != "cpu" and (on != "any" or self.code.cuda is not None)

    def roles(self, count: int, keywords: tuple[str, ...]) -> list[Role]:
        """One for each of `count` values, of which the last are passed by these keywords."""
        roles = self._roles.get((count, keywords))
        if roles is None:
            options = self.options
            names = self._names(count - len(keywords), keywords)
            roles = [Role(n, n in options.updates, options.split.get(n)) for n in names]
            self._roles[count, keywords] = roles
        return roles

    def _names(self, positional: int, keywords: tuple[str, ...]) -> list[str]:
        parameters = self.code.parameters.values()
        ordered = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "*args")
        extra = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), "**kwargs")
        names = ordered[:positional] + [rest] * (positional - len(ordered))
        return names + [keyword if keyword in named else extra for keyword in keywords]


def _repeatable(option: Any) -> Any:
    """A generator can be read only once, and a set's order changes from process to process."""
    if isinstance(option, set | frozenset):
        return tuple(sorted(option, key=str))
    return tuple(option) if isinstance(option, Iterator) else option


def _parse(
    code: Code,
    updates: Any = (),
    accumulates: Any = (),
    split: Any = (),
    combine: Any = "concat",
    on: Any = "any",
    gpu_memory: Any = None,
    cpus: Any = None,
    wait: Any = None,
    page: Any = True,
    halo: Any = 0,
    periodic: Any = False,
    **unknown: Any,
) -> Options:
    for name in unknown:
        known = list(Options.__annotations__)
        raise UsageError(f"a task has no option {name!r}{_suggest(name, known, 'options')}")
    axes = dict.fromkeys(_parameter_names(code, "split", split), 0)
    if isinstance(split, Mapping):
        axes.update(split)
    if not all(type(axis) is int for axis in axes.values()):
        raise UsageError(f"split={split!r}: each axis must be an integer")
    if not callable(combine) and combine not in _COMBINERS:
        raise UsageError(
            f"combine={combine!r} is unknown; use 'concat', 'sum', 'mean' or a function"
        )
    if not re.fullmatch(r"any|cpu|gpu|cuda:\d+", on := str(on)):
        raise UsageError(f"on={on!r} is unknown; use 'any', 'cpu', 'gpu' or 'cuda:N'")
    if type(page) is not bool:
        raise UsageError(f"page={page!r} is unknown; use True or False")
    halo = units.parse_count(halo, "halo", least=0)
    if type(periodic) is not bool:
        raise UsageError(f"periodic={periodic!r} is unknown; use True or False")
    if periodic and not halo:
        raise UsageError("periodic=True needs halo=, the rows on each side that a row depends on")
    if halo and not axes:
        raise UsageError(f"halo={halo} needs split=, which names the arrays and their axis")
    if halo and combine in ("sum", "mean"):
        raise UsageError(
            f"combine={combine!r} would count the rows of halo={halo} twice; return or update an"
            " array with a value for each row, and reduce it in another task"
        )
    updated = frozenset(_parameter_names(code, "updates", updates))
    added = frozenset(_parameter_names(code, "accumulates", accumulates))
    for name in sorted(updated & added):
        raise UsageError(
            f"`{name}` is in both updates= and accumulates=; keep the second if {code.name}() only"
            " adds to it"
        )
    return Options(
        updates=updated | added,
        accumulates=tuple(sorted(added)),
        split=axes,
        combine=combine,
        on=on,
        gpu_memory=0 if gpu_memory is None else units.parse_size(gpu_memory, "gpu_memory"),
        cpus=0 if cpus is None else units.parse_count(cpus, "cpus", least=1),
        wait=None if wait is None else units.parse_duration(wait, "wait"),
        page=page,
        halo=halo,
        periodic=periodic,
    )


def _parameter_names(code: Code, option: str, given: Any) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if not isinstance(name, str) or name not in code.parameters:
            advice = _suggest(name, list(code.parameters), "parameters")
            raise UsageError(f"{option}={given!r}: {code.name}() has no parameter {name!r}{advice}")
    return names


def _suggest(name: Any, known: list[str], plural: str) -> str:
    listing = f"Its {plural} are: {', '.join(known) or 'none'}."
    if isinstance(name, str) and re.search(r"[ ,]", name.strip()):
        return (
            f". Give several names as a tuple: {tuple(name.replace(',', ' ').split())}. {listing}"
        )
    close = difflib.get_close_matches(str(name), known, 1)
    return f". Did you mean {close[0]!r}? {listing}" if close else f". {listing}"


#: For the ordinary functions that a `Runtime` is given as an executor.
PLAIN = Definition(Code(lambda *args, **kwargs: None), {"on": "cpu"}, checked=False)
