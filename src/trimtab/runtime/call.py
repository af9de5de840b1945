"""One call of a task, and the future that stands for its result."""

from __future__ import annotations

import concurrent.futures
import contextvars
from concurrent.futures._base import CANCELLED, PENDING
from concurrent.futures._base import RUNNING as STARTED
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trimtab.core.model import Task
from trimtab.runtime.context import RUNNING, Modes
from trimtab.runtime.definition import Definition, Function, Role
from trimtab.runtime.survey import Survey

if TYPE_CHECKING:
    from trimtab.runtime.handles import Store
    from trimtab.runtime.handoff import Handoff
    from trimtab.runtime.submission import Submitter


class Future(concurrent.futures.Future[Any]):
    """A standard future that can also be passed to a task."""

    def __init__(self, submitter: Submitter, task: Task) -> None:
        super().__init__()
        self._submitter = submitter
        self._task = task

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            if self._state == CANCELLED:
                # At once, not when the task's turn comes, or `wait` would not see it until then.
                self.set_running_or_notify_cancel()
                self._submitter.abort(self._task, concurrent.futures.CancelledError())
        return True

    def result(self, timeout: float | None = None) -> Any:
        if RUNNING.call is not None:
            self._step_aside()
        try:
            return super().result(timeout)
        finally:
            del self  # A raised exception would otherwise hold the future that holds it.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if RUNNING.call is not None:
            self._step_aside()
        return super().exception(timeout)

    def _step_aside(self) -> None:
        """A task that waits must not keep the only worker. For its own children it never does."""
        call = RUNNING.call
        if call is not None and not self.done() and self._task.parent is not RUNNING.run:
            call.future._submitter.follow(self)

    def _start(self) -> bool:
        """False if it was cancelled. Each attempt and piece asks."""
        with self._condition:
            if self._state == PENDING:
                self._state = STARTED
            return self._state == STARTED


@dataclass(slots=True)
class Argument:
    role: Role
    value: Any
    #: Of the value as it was passed, so without what its handles hold.
    survey: Survey


@dataclass(slots=True)
class Layout:
    """What running a call takes, beyond its arguments."""

    #: The stores that it uses, each with whether it writes.
    stores: dict[Store, bool]
    #: Results go to the GPU of this index, else to the host.
    destination: int | None = None
    #: The caller's arrays are NumPy's.
    numpy: bool = False
    handoff: Handoff | None = None
    #: An updated array shares memory with another argument.
    aliased: bool = False
    #: The length of its split arguments, if it has any.
    rows: int | None = None
    #: Why it cannot be cut, and why a failed attempt cannot be undone.
    uncuttable: str | None = None
    irreversible: str | None = None


class Call:
    __slots__ = (
        "arguments",
        "context",
        "definition",
        "function",
        "future",
        "keywords",
        "layout",
        "modes",
        "parts",
        "root",
        "task",
        "values",
    )

    def __init__(
        self,
        submitter: Submitter,
        task: Task,
        definition: Definition,
        function: Function,
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        modes: Modes | None,
    ) -> None:
        self.task = task
        self.future = Future(submitter, task)
        self.definition = definition
        #: The body for the CPU.
        self.function = function
        #: All arguments. The last of them are passed by these keywords.
        self.values = values
        self.keywords = keywords
        self.modes = modes
        self.context = contextvars.copy_context()
        #: The number of the outermost call that it was submitted from, or its own.
        self.root = 0
        #: Both are None while the arguments are only scalars and futures.
        self.arguments: list[Argument] | None = None
        self.layout: Layout | None = None
        #: The finished pieces, as (first row, rows, result).
        self.parts: list[tuple[int, int, Any]] | None = None

    def invoke(self, function: Function, values: Any) -> Any:
        if not self.keywords:
            return function(*values)
        positional = len(values) - len(self.keywords)
        named = dict(zip(self.keywords, values[positional:], strict=True))
        return function(*values[:positional], **named)

    def settle(self) -> None:
        """Give the future its outcome, once nothing here keeps the arguments alive."""
        future, cause = self.future, self.task.cause
        self.values = ()
        self.arguments = self.layout = self.parts = None
        if cause is None:
            if future._state == STARTED or future._start():
                future.set_result(future._result)
        elif future._start():
            future._result = None
            future.set_exception(cause)
