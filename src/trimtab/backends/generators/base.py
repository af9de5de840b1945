"""What is needed of a library's global generator."""

import abc
import functools
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from trimtab.core.model import HOST
from trimtab.logs import log

_F = TypeVar("_F", bound=Callable[..., Any])

#: All that is installed so far.
SOURCES: list["Source"] = []
#: The functions that the libraries call, and what is to be done to each so that no compiler
#: traces it.
HOOKS: list[Callable[..., Any]] = []
HIDERS: list[Callable[[Any], object]] = []


class Source(abc.ABC):
    """`own` is a private generator that `new` has made, or None for the shared stream."""

    device = HOST

    def __init__(self) -> None:
        #: Guards its streams. A thread holds no other source's meanwhile.
        self.lock: AbstractContextManager[Any] = threading.RLock()

    @abc.abstractmethod
    def new(self, seed: int) -> Any: ...

    @abc.abstractmethod
    def get(self, own: Any) -> Hashable: ...

    @abc.abstractmethod
    def exchange(self, own: Any, state: Any) -> Hashable:
        """Set the state and return the one before, with no draw in between."""

    @abc.abstractmethod
    def route(self, on: bool) -> None:
        """While it is on, each draw must ask `scopes.find` for its generator. Takes no lock."""

    def vacate(self) -> None:  # noqa: B027
        """A body has ended on its device."""

    def check(self) -> None:  # noqa: B027
        """Warn if the program has taken its hooks away."""

    def after_fork(self) -> None:
        self.lock = threading.RLock()


def hook(function: _F) -> _F:
    HOOKS.append(function)
    for hide in HIDERS:
        hide(function)
    return function


@functools.cache
def warn_unhooked(library: str, reason: str) -> None:
    log.warning(
        "Tasks that run at once share the global generator of %s, even if they seed it, because"
        " %s. Give each task a generator of its own.",
        library,
        reason,
    )


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1
