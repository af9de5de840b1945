"""The future that stands for a call's result."""

from __future__ import annotations

import _thread
import concurrent.futures
import os
import threading
from concurrent.futures._base import CANCELLED, FINISHED, PENDING
from concurrent.futures._base import RUNNING as STARTED
from contextlib import AbstractContextManager
from typing import Any, Protocol

from trimtab.backends.generators import scopes
from trimtab.backends.generators.scopes import HERE, MAIN, Scope, tick
from trimtab.calls.failures import Noticed
from trimtab.core.model import Task


class Owner(Protocol):
    """All that a future or a handle needs of its runtime."""

    def abort(self, task: Task, cause: BaseException) -> None: ...

    def waiting_for(self, future: Future) -> None:
        """The calling thread is about to wait for it."""

    def reclaim(self, store: Any) -> None:
        """Wait for the tasks on a store, bring it home, and give it back to the program."""

    def hold(self, store: Any) -> AbstractContextManager[list[Any]]:
        """Wait for the updates to a store's memory, and hold later ones back.

        Gives its tiles that have updates which it lacks, oldest first. It fails if one has.
        """

    def copy(self, store: Any, obj: Any) -> Any:
        """While a store is held, copy one of its objects. None if an update has failed."""

    def abandon(self, store: Any) -> None:
        """A store's last handle has gone. This is called from finalisers, so it takes no lock."""


class _Condition(_thread.RLock):  # type: ignore[misc]
    """Unlike a `threading.Condition`, it is taken and released in C, where Ctrl-C cannot land."""

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()


#: Guards the state of each future that has no condition yet. Making and collecting a condition
#: would take a third of an empty task's time, and most futures are never waited for.
_UNWATCHED = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_UNWATCHED._at_fork_reinit)  # type: ignore[attr-defined]


class Future(Noticed):
    """A standard future that can also be passed to a task."""

    def __init__(self, owner: Owner, task: Task) -> None:
        # As the base class does, but for the condition and the lists.
        self._own_condition: _Condition | None = None
        self._state = PENDING
        self._result = self._exception = None
        #: Its waiters and callbacks, once it has any. Two lists for every task would keep the
        #: garbage collector busy.
        self._watchers: tuple[list[Any], list[Any]] | None = None
        self._owner = owner
        self._task = task
        #: Whose random streams the call starts from, and when it was made.
        here = HERE.__dict__  # Faster than two attributes.
        self._origin: Scope = here["origin"] if here["run"] is None else scopes.opened() or MAIN
        self._number = tick()

    @property
    def _condition(self) -> _Condition:  # type: ignore[override]
        if (condition := self._own_condition) is None:
            condition = _Condition()
            with _UNWATCHED:
                condition = self._own_condition = self._own_condition or condition
        return condition

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._watched()[0]

    @property
    def _done_callbacks(self) -> list[Any]:
        return self._watched()[1]

    def _watched(self) -> tuple[list[Any], list[Any]]:
        with self._condition:
            self._watchers = self._watchers or ([], [])
            return self._watchers

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            if self._state == CANCELLED:
                # At once, not when the task's turn comes, or `wait` would not see it until then.
                self.set_running_or_notify_cancel()
                self._owner.abort(self._task, concurrent.futures.CancelledError())
        return True

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        try:
            return super().result(timeout)
        finally:
            del self  # A raised exception would otherwise hold the future that holds it.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._owner.waiting_for(self)
        return super().exception(timeout)

    def _await(self) -> None:
        """For the runtime's own waits, which do not show a failure to the program."""
        if self._state != FINISHED:
            self._owner.waiting_for(self)
        concurrent.futures.Future.exception(self)

    def _is_over(self) -> bool:
        """Whether it is done, and has no callbacks that may still be running."""
        has_callbacks = self._watchers is not None and bool(self._watchers[1])
        return self._state not in (PENDING, STARTED) and not has_callbacks

    def _start(self) -> bool:
        """False if it was cancelled. Each attempt and piece asks."""
        with _UNWATCHED:
            if self._own_condition is None and self._state is PENDING:
                self._state = STARTED
                return True
        with self._condition:
            if self._state == PENDING:
                self._state = STARTED
            return self._state == STARTED

    def _finish(self, cause: BaseException | None) -> None:
        """The result is already in place, since the tasks that take it may have started."""
        if self._state is not STARTED and not self._start():
            return
        if cause is not None:
            self._result = None
            self.set_exception(cause)
            return
        with _UNWATCHED:
            if self._own_condition is None:
                self._state = FINISHED
                return
        self.set_result(self._result)
