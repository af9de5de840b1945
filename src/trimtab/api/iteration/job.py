"""A call that is to be repeated, and how far it has come."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trimtab import reporting
from trimtab.api.remote import Remote
from trimtab.calls.call import Call
from trimtab.calls.definition import Code, Definition, Function, Role
from trimtab.checkpoints import loop
from trimtab.core.model import ON_HOST, Task, Work
from trimtab.runtime.submission import Submitter


@dataclass
class Job:
    definition: Definition
    #: All arguments. The last of them are passed by these keywords.
    values: list[Any]
    keywords: tuple[str, ...]
    steps: int
    #: The steps that the caller's arrays have had.
    done: int = 0
    #: Shows how many steps have been computed.
    show: Callable[[int], None] = lambda steps: None

    @property
    def roles(self) -> list[Role]:
        return self.definition.roles(len(self.values), self.keywords)

    def invoke(self, function: Function, values: list[Any]) -> Any:
        positional = len(values) - len(self.keywords)
        named = dict(zip(self.keywords, values[positional:], strict=True))
        return function(*values[:positional], **named)

    def call(self, target: Submitter | Remote, definition: Definition) -> None:
        self.invoke(lambda *args, **kwargs: target.call(definition, args, kwargs), self.values)

    def derived(self, wrap: Callable[[Function], Function], label: str) -> Code:
        """Its bodies, each wrapped. `label` keeps their costs apart from those of one step."""
        given = self.definition.code
        code = Code(wrap(given.cpu))
        code.name, code.cuda = given.name, given.cuda and wrap(given.cuda)
        code.fingerprint = f"{given.fingerprint} {label}"
        return code

    def repeated(self, steps: int) -> Definition:
        """The task that does so many steps. Each spoils another halo at a piece's ends."""

        def wrap(function: Function) -> Function:
            @functools.wraps(function, updated=())
            def repeated(*args: Any, **kwargs: Any) -> None:
                for _ in range(steps):
                    function(*args, **kwargs)

            return repeated

        options = self.definition.options
        changes = {"halo": steps * options.halo, "combine": "concat"}
        return Definition(self.derived(wrap, f"times {steps}"), self.definition.given | changes)


@contextmanager
def progress(target: Submitter | Remote, job: Job) -> Iterator[None]:
    """Count steps for `trimtab status`, unless a resumable loop does, and in a terminal's bar."""
    reports, task = not loop.is_running(), Task(Work(ON_HOST, rows=job.steps))

    def show(steps: int) -> None:
        task.track().rows_done = steps
        if reports:
            reporting.report("loop", steps, job.steps)

    job.show = show
    show(0)
    if isinstance(target, Remote):
        yield
        return
    # The engine draws a bar for each of these, with steps here in place of rows.
    engine, definition = target.engine, job.definition
    call = Call(target, task, definition, definition.code.cpu, (), (), None)
    engine.send(engine.cut_calls.__setitem__, task, call)
    try:
        yield
    finally:
        engine.send(engine.cut_calls.__delitem__, task)
