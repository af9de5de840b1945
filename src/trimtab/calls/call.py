"""One call of a task, from its submission until its future is done."""

from __future__ import annotations

import contextvars
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trimtab.backends.base import Buffers, Gradients, Handoff, Home, Pins
from trimtab.backends.registry import Modes
from trimtab.calls import failures
from trimtab.calls.blocks import Blocks
from trimtab.calls.definition import Definition, Function, Role
from trimtab.calls.future import Future, Owner
from trimtab.calls.store import Store
from trimtab.calls.verdicts import Verdict
from trimtab.core.graph import inherited_failure
from trimtab.core.model import HOST, Quota, Run, Task
from trimtab.errors import UsageError
from trimtab.values import tree
from trimtab.values.contents import NOTHING, Contents
from trimtab.values.join import Joiner


@dataclass(slots=True)
class Argument:
    role: Role
    value: Any
    #: Of the value as it was passed, so without what its handles hold.
    contents: Contents
    #: It is only read, but cannot be copied, and moves with an updated argument that it is part of.
    in_place: bool = False

    @classmethod
    def of(cls, role: Role, value: Any) -> Argument:
        return cls(role, value, NOTHING if type(value) in tree.SCALAR_TYPES else Contents(value))

    def parts(self) -> list[tuple[Store | None, Contents]]:
        """What it holds plainly, and through each handle."""
        held = [(h._store, h._store.contents(h._object)) for h in self.contents.handles]
        is_handle = held and self.value is self.contents.handles[0]
        return [*held] if is_handle else [(None, self.contents), *held]

    def with_results(self) -> Argument:
        """As if the results in it that are on a card were on the host."""
        if not any(handle._store.kept for handle in self.contents.handles):
            return self

        def result(leaf: Any, kind: str) -> Any:
            return leaf._object if kind is tree.HANDLE and leaf._store.kept else leaf

        return Argument.of(self.role, tree.substitute(self.value, result))

    def all_contents(self) -> list[Contents]:
        return [contents for _, contents in self.parts()]

    def unwrapped(self) -> Any:
        """Its value, with the caller's objects in place of handles."""
        if not self.contents.handles:
            return self.value
        return tree.substitute(self.value, lambda x, kind: x._object if kind is tree.HANDLE else x)


@dataclass(frozen=True, slots=True)
class Holdings:
    """What a call holds that a second run of its body would find changed. See `holdings.py`."""

    #: Each is None, or words for a message. Something that a run uses up; an effect of a run that
    #: cannot be seen, and so is not put back; and why it must not be cut.
    used_up: str | None = None
    unseen: str | None = None
    unsplittable: str | None = None
    #: What is used up is its only source of tensors, and it leaves them on the host.
    feeds_from_host: bool = False
    #: It has a hook that may collect something; and a random generator.
    collects: bool = False
    draws: bool = False


NO_HOLDINGS = Holdings()
_NONE_IN_PLACE: Mapping[Store, str] = MappingProxyType({})


class Bodies:
    """Counts the bodies of a call's pieces, to tell whether any ran beside another."""

    def __init__(self) -> None:
        self.started = self.running = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self.started, self.running = self.started + 1, self.running + 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.running -= 1


@dataclass(init=False)
class Layout:
    """What running a call takes, beyond its arguments."""

    #: The stores that it uses, each with whether it writes.
    stores: dict[Store, bool]
    #: Of those that it only reads, the ones that it uses in place, each with why.
    in_place: Mapping[Store, str]
    #: Why it must stay on the CPU, if something that it holds should be used in place and may not.
    grounded: str | None = None
    #: The device that results go to.
    destination: int = HOST
    #: The caller's arrays are NumPy's.
    numpy: bool = False
    handoff: Handoff | None = None
    #: What bounds how many like calls have started.
    quota: Quota | None = None
    #: An updated array shares memory with another argument.
    aliased: bool = False
    #: It runs on the CPU's threads, and nothing is moved for it, wherever its tensors are.
    as_it_is: bool = False
    #: The length of its split arguments, if it has any.
    rows: int | None = None
    #: Why it cannot be cut, and why a failed attempt cannot be undone.
    unsplittable: str | None = None
    irreversible: str | None = None
    holdings: Holdings = NO_HOLDINGS
    #: If it can be cut: what its finished pieces have given.
    parts: Joiner | None = None
    #: For a stencil, or a call on a file: what gives its runs their rows, and takes them back.
    blocks: Blocks | None = None
    #: The arguments that it updates but does not cut, so that pieces can only add to gradients;
    #: the sum of those; and the arguments without them, of which a card's pieces share one copy.
    accumulates: tuple[int, ...] = ()
    gradients: Gradients | None = None
    weights: Store | None = None
    verdict: Verdict | None = None
    #: For its pieces on the CPU: the host's copies of what lives on a card and is not cut.
    downloaded: Buffers | None = None
    bodies: Bodies | None = None
    pins: Pins | None = None
    #: The working memory of the whole call on the CPU, once it has been traced; 0 if it cannot be.
    traced_bytes: int | None = None

    def __init__(self, stores: dict[Store, bool], **others: Any) -> None:
        # The rest keep the class's values. Setting them all would slow every small task.
        self.stores, self.in_place = stores, _NONE_IN_PLACE
        if others:
            vars(self).update(others)

    def unpin(self) -> None:
        """Its call has ended, so the program may use what no other task has."""
        if self.pins is not None:
            self.pins.release()
        for store in self.stores:
            if store.resident is not None and not store.datum.pending:
                store.unpin()

    def fail_wholes(self, cause: BaseException) -> None:
        """An array misses the updates that its tiles do, and may outlast their handles."""
        for store, writes in self.stores.items():
            for reference in store.wholes if writes else ():
                if (whole := reference()) is not None:
                    whole.fail(cause)

    @property
    def takes_turns(self) -> bool:
        """Whether its pieces run one at a time: for a model's state, or to collect in order."""
        return bool(self.in_place) or self.holdings.collects

    @property
    def home(self) -> Home:
        return Home(self.destination, False, self.handoff)


#: For a call with no handles that has not been looked into. It is never changed.
NO_LAYOUT = Layout({})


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
        "task",
        "thread",
        "ticket_key",
        "values",
    )

    def __init__(
        self,
        owner: Owner,
        task: Task,
        definition: Definition,
        function: Function,
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
        modes: Modes | None,
    ) -> None:
        self.task = task
        self.future = Future(owner, task)
        self.definition = definition
        #: The body for the CPU.
        self.function = function
        #: All arguments. The last of them are passed by these keywords.
        self.values = values
        self.keywords = keywords
        self.modes = modes
        self.thread = threading.get_ident()
        #: None if it is empty. Each object that a waiting task holds slows the garbage collector.
        self.context = contextvars.copy_context() or None
        #: Its place in the program. If a task submitted it, `ancestry` has it and the calls that it
        #: was submitted from, as (the submitting run, the call's number).
        self.number = 0
        self.ancestry: tuple[tuple[Run | None, int], ...] = ()
        #: `SIMPLE` until its values have been looked into. Those of many calls never are.
        self.arguments: Sequence[Argument] = SIMPLE
        self.layout = NO_LAYOUT
        #: What later calls must share with it to be placed as it was, without the core.
        self.ticket_key: object = None

    def scan(self, values: Sequence[Any]) -> list[Argument]:
        roles = self.definition.roles(len(values), self.keywords)
        return list(map(Argument.of, roles, values))

    def take_results(self) -> list[Argument]:
        """Put the results of the futures among its values in their places."""

        def result(leaf: Any, kind: str) -> Any:
            return leaf._result if kind is tree.FUTURE else leaf

        self.values = tuple(tree.substitute(value, result) for value in self.values)
        arguments = self.scan(self.values)
        stores = stores_of(arguments)
        if {s: writes for s, writes in stores.items() if not s.kept} != self.layout.stores:
            raise UsageError(
                "a task returned a handle, which cannot be passed on through its future;"
                " pass future.result() instead"
            )
        if len(stores) > len(self.layout.stores):
            self.layout = dataclasses.replace(self.layout, stores=stores)
        for new, old in zip(arguments, self.arguments, strict=False):
            new.in_place = old.in_place
        return arguments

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
        if self.layout is not NO_LAYOUT:
            self.layout.unpin()
            if self.layout.blocks is not None:
                self.layout.blocks.close(self.task.cause)
            if self.task.cause is not None and not self.task.awaited:
                self.layout.fail_wholes(self.task.cause)
        self.values, self.arguments, self.layout = (), SIMPLE, NO_LAYOUT
        self.ticket_key = None
        cause = self.task.cause
        if cause is not None and self.definition.checked and not self.task.awaited:
            failures.note(self.future._owner, self.definition.code.name, cause)
        self.future._finish(cause)


SIMPLE: Sequence[Argument] = ()


def stores_of(arguments: Sequence[Argument]) -> dict[Store, bool]:
    stores: dict[Store, bool] = {}
    for argument in arguments:
        for handle in argument.contents.handles:
            stores[handle._store] = argument.role.updates or stores.get(handle._store, False)
    return stores
