"""The future that stands for a call's result."""

from __future__ import annotations

import _thread
import concurrent.futures
import threading
from concurrent.futures._base import CANCELLED, FINISHED, PENDING
from concurrent.futures._base import RUNNING as STARTED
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

    def abandon(self, store: Any) -> None:
        """A store's last handle has gone. This is called from finalisers, so it takes no lock."""


class _LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A lock that becomes a condition when somebody waits.

    Making and collecting a `threading.Condition` takes a third of an empty task's time, and most
    futures are never waited for.
    """

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()


class Future(Noticed):
    """A standard future that can also be passed to a task."""

    def __init__(self, owner: Owner, task: Task) -> None:
        # As the base class does, but for the condition and the lists.
        self._condition: Any = _LazyCondition()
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
        if self._state == FINISHED and self._exception is None:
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

    def _start(self) -> bool:
        """False if it was cancelled. Each attempt and piece asks."""
        with self._condition:
            if self._state == PENDING:
                self._state = STARTED
            return self._state == STARTED

    def _finish(self, cause: BaseException | None) -> None:
        """The result is already in place, since the tasks that take it may have started."""
        if self._state != STARTED and not self._start():
            return
        if cause is not None:
            self._result = None
            self.set_exception(cause)
            return
        # As `set_result` does, in half the time.
        with self._condition:
            self._state = FINISHED
            for waiter in self._watchers[0] if self._watchers else ():
                waiter.add_result(self)
            if self._condition._real is not None:
                self._condition._real.notify_all()
        if self._watchers:
            self._invoke_callbacks()  # type: ignore[attr-defined]
