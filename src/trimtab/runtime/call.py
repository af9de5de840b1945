"""One call of a task, from its submission until its future is done."""

from __future__ import annotations

import contextvars
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trimtab.core.model import Task
from trimtab.runtime.context import Modes
from trimtab.runtime.definition import Definition, Function, Role
from trimtab.runtime.future import Future
from trimtab.runtime.survey import Survey

if TYPE_CHECKING:
    from trimtab.runtime.handles import Store
    from trimtab.runtime.handoff import Handoff
    from trimtab.runtime.submission import Submitter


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
        #: None for a simple call; then the layout is None too, unless it has handles.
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
        self.values = ()
        self.arguments = self.layout = self.parts = None
        self.future._finish(self.task.cause)
