"""`resumable`: a loop that goes on where it was cut off."""

import os
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from trimtab import units
from trimtab.checkpoints import items
from trimtab.checkpoints.loop import Loop
from trimtab.errors import UsageError

T = TypeVar("T")


def resumable(
    iterable: Iterable[T],
    folder: str | os.PathLike[str],
    every: float | str = "1min",
    state: MutableMapping[Any, Any] | None = None,
) -> Iterable[T]:
    """The items of `iterable` that an earlier run has not finished.

    Between iterations it saves the position, `state` and the global random generators: on a timer,
    when the process is asked to stop, and at the end. It restores them as the loop begins. A loop
    that has finished restores its final state, and runs no iteration. A save that has to leave
    out something that the loop has changed logs a warning.

    Args:
        iterable: It must give the same items on each run, given the same random numbers.
        folder: Where this loop's checkpoints are kept.
        every: The time between saves, in seconds or as text such as "5min". With 0, every
            iteration is saved.
        state: A dict of what the loop changes: objects with `state_dict` and their other
            attributes, data loaders, arrays, tensors, handles, random generators, plain values, and
            `(get, set)` pairs for anything else. It is restored in place.
    """
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise UsageError(f"{iterable!r} is not iterable; for a number of steps, pass range(steps)")
    if isinstance(items.source(iterable), set | frozenset):
        raise UsageError("a set may have another order on the next run; pass sorted(items)")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"folder={folder!r} must be a path, such as 'checkpoints/'")
    if state is not None and not isinstance(state, MutableMapping):
        raise UsageError(
            f"state must be a dict, such as {{'model': model}}, not a {type(state).__name__}"
        )
    # Resolved now, since the body may change the working directory.
    path = Path(units.parse_path(folder, "folder")).resolve()
    seconds = units.parse_duration(every, "every")
    return _Resumable(iterable, path, seconds, {} if state is None else state)


@dataclass(frozen=True, eq=False)
class _Resumable(Generic[T]):
    """Not an iterator itself, so that leaving a `for` ends the run, whoever still holds this."""

    _iterable: Iterable[T] = field(repr=False)
    _folder: Path
    _every: float
    _state: MutableMapping[Any, Any] = field(repr=False)

    def __iter__(self) -> Iterator[T]:
        yield from Loop(self._iterable, self._folder, self._every, self._state).run()
