"""One call of a task, from its submission until its future is done."""

from __future__ import annotations

import contextvars
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trimtab.calls import failures
from trimtab.calls.context import Modes
from trimtab.calls.definition import Definition, Function, Role
from trimtab.calls.future import Future
from trimtab.core.graph import inherited_failure
from trimtab.core.model import Run, Task
from trimtab.values import tree
from trimtab.values.contents import Contents

if TYPE_CHECKING:
    from trimtab.backends.torch.streams import Handoff
    from trimtab.calls.handles import Store
    from trimtab.runtime.submission import Submitter
    from trimtab.values.join import Joiner


@dataclass(slots=True)
class Argument:
    role: Role
    value: Any
    #: Of the value as it was passed, so without what its handles hold.
    survey: Contents

    def parts(self) -> list[tuple[Store | None, Contents]]:
        """What it holds plainly, and through each handle."""
        held = [(h._store, h._store.survey(h._object)) for h in self.survey.handles]
        is_handle = tree.kind_of(self.value) is tree.HANDLE
        return [*held] if is_handle else [(None, self.survey), *held]

    def surveys(self) -> list[Contents]:
        return [survey for _, survey in self.parts()]

    def unwrapped(self) -> Any:
        """Its value, with the caller's objects in place of handles."""
        if not self.survey.handles:
            return self.value
        return tree.substitute(self.value, lambda x, kind: x._object if kind is tree.HANDLE else x)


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
    #: The arguments that it updates but does not cut, so that pieces can only add to gradients.
    accumulates: tuple[int, ...] = ()
    #: Those arguments without their gradients. The pieces on a card share one replica of it.
    weights: Store | None = None
    #: The working memory of the whole call on the CPU, once it has been traced; 0 if it cannot be.
    traced_bytes: int | None = None


class Call:
    __slots__ = (
        "ancestry",
        "arguments",
        "context",
        "definition",
        "function",
        "future",
        "keywords",
        "layout",
        "modes",
        "number",
        "parts",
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
        #: None if it is empty. Each object that a waiting task holds slows the garbage collector.
        self.context = contextvars.copy_context() or None
        #: Its place in the program. If a task submitted it, `ancestry` has it and the calls that it
        #: was submitted from, as (the submitting run, the call's number).
        self.number = 0
        self.ancestry: tuple[tuple[Run | None, int], ...] = ()
        #: None for a simple call; then the layout is None too, unless it has handles.
        self.arguments: list[Argument] | None = None
        self.layout: Layout | None = None
        #: What its finished pieces have given, if it can be cut.
        self.parts: Joiner | None = None

    def lineage(self) -> tuple[tuple[Run | None, int], ...]:
        return self.ancestry or ((None, self.number),)

    def start(self) -> None:
        """Raise if there is no point in running the body."""
        task = self.task
        if not self.future._start():
            raise CancelledError
        if task.cause is not None or (task.uses and inherited_failure(task) is not None):
            raise CancelledError  # The task fails with its real cause.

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
        cause = self.task.cause
        if cause is not None and self.definition.checked and not self.task.awaited:
            failures.note(self.future._submitter, self.definition.code.name, cause)
        self.future._finish(cause)
