"""`Task.map`: a window of calls that slides over an iterable."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from trimtab import reporting
from trimtab.api.remote import Remote
from trimtab.calls import failures
from trimtab.calls.call import Argument
from trimtab.calls.definition import Definition
from trimtab.calls.handles import Handle
from trimtab.errors import UsageError
from trimtab.runtime import ownership
from trimtab.runtime.submission import Submitter
from trimtab.values.contents import Contents

#: Calls in flight for each core, and for each GPU, whose copies in and out overlap its kernels.
_PER_CORE = 2
_PER_GPU = 4


def start(
    submitter: Submitter | Remote,
    definition: Definition,
    bound: tuple[Any, ...],
    items: Iterable[Any],
    fixed: dict[str, Any],
) -> Iterator[Any]:
    """Check the call now. Nothing runs until the first result is asked for."""
    keyword = _item_keyword(definition, len(bound), fixed)
    results = _results(submitter, definition, bound, iter(items), fixed, keyword)
    if reporting.job_id() and isinstance(items, Sized):
        with suppress(TypeError):  # A DataLoader over a stream has a `__len__` that raises this.
            return _reported(results, len(items))
    return results


def _reported(results: Generator[Any, None, None], total: int) -> Iterator[Any]:
    with closing(results):
        reporting.report("call", 0, total)
        for done, result in enumerate(results, 1):
            reporting.report("call", done, total)
            yield result


def _item_keyword(definition: Definition, bound: int, fixed: dict[str, Any]) -> str | None:
    """The keyword to pass each item by, or None to pass it first."""
    name = definition.code.name
    parameters = list(definition.code.parameters.values())[bound:]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for unknown in fixed.keys() - {p.name for p in parameters}:
            raise UsageError(f"{name}() has no parameter {unknown!r}")
    free = [p for p in parameters if p.name not in fixed and p.kind is not p.VAR_KEYWORD]
    required = [p for p in free if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    if len(required) > 1:
        raise UsageError(
            f"{name}.map() fills one parameter with its items, but"
            f" {', '.join(p.name for p in required)} have no value; pass the others by name"
        )
    if not free:
        raise UsageError(f"{name}.map() has no parameter left for its items")
    target = (required or free)[0]
    by_name = target.kind in (target.POSITIONAL_OR_KEYWORD, target.KEYWORD_ONLY)
    return target.name if by_name else None


def _results(
    submitter: Submitter | Remote,
    definition: Definition,
    bound: tuple[Any, ...],
    items: Iterator[Any],
    fixed: dict[str, Any],
    keyword: str | None,
) -> Generator[Any, None, None]:
    window: deque[Future[Any]] = deque()
    shared = share(submitter, definition, [*bound, *fixed.values()], tuple(fixed))
    turns = None
    if not isinstance(submitter, Remote):
        turns = ownership.Turns(definition, shared, tuple(fixed), submitter.engine.fleet)
    bound, fixed = tuple(shared[: len(bound)]), dict(zip(fixed, shared[len(bound) :], strict=True))
    del shared
    roles = definition.roles(len(bound) + len(fixed), tuple(fixed))
    updates_fixed = any(role.updates for role in roles)
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception:
                # A plain loop would have given the earlier results first.
                while window:
                    yield window.popleft().result()
                raise
            args, kwargs = (bound, {**fixed, keyword: item}) if keyword else ((*bound, item), fixed)
            if turns is not None and turns.are_needed():
                while window:
                    yield window.popleft().result()
                yield submitter.call(definition, args, kwargs)
                continue
            window.append(submitter.submit(definition, definition.code.cpu, args, kwargs))
            del item, args, kwargs
            # Running ahead would apply updates that the caller never asks for.
            limit = 1 if updates_fixed else _window(submitter)
            while window and (len(window) >= limit or window[0].done()):
                yield window.popleft().result()
        while window:
            yield window.popleft().result()
    finally:
        # Cancelling an update would fail its handle.
        for future in () if definition.options.updates else window:
            if not future.cancel():
                failures.dismiss(future)


def _window(submitter: Submitter | Remote) -> int:
    if isinstance(submitter, Remote):
        return submitter.window()
    engine = submitter.engine
    return _PER_CORE * engine.core.cores.total + _PER_GPU * len(engine.fleet.lanes)


def share(
    submitter: Submitter | Remote,
    definition: Definition,
    values: list[Any],
    keywords: tuple[str, ...],
) -> list[Any]:
    """Put handles in place of the values that would otherwise be uploaded for every item."""
    if isinstance(submitter, Remote):
        return submitter.share(definition, values, keywords)
    if definition.options.on == "cpu":
        return values
    values = [value.result() if isinstance(value, Future) else value for value in values]
    variant = definition.code.cuda is not None
    chosen = []
    for index, role in enumerate(definition.roles(len(values), keywords)):
        argument = Argument.of(role, values[index])
        if role.updates or argument.contents.handles or argument.contents.futures:
            continue
        contents = (
            Contents(values[index]) if submitter.bring_home([argument]) else argument.contents
        )
        if ownership.why_in_place(contents, definition.options.on, submitter.engine.fleet):
            values[index] = ownership.lend(values[index])
        elif contents.movable_bytes(arrays=variant):
            chosen.append(index)
    handles: list[Handle[Any]] = []
    if chosen:
        handles = submitter.share([values[index] for index in chosen], moves_arrays=variant)
    for index, handle in zip(chosen, handles, strict=True):
        values[index] = handle
    return values
