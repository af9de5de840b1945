"""Decides, as a call is submitted, which of the objects that it only reads are used in place."""

from typing import Any

from trimtab.calls import stateful
from trimtab.calls.call import Argument, Call
from trimtab.calls.context import RUNNING, new_handle
from trimtab.calls.definition import Definition
from trimtab.calls.describe import Gpus
from trimtab.calls.handles import Handle, Loan
from trimtab.values import tree
from trimtab.values.contents import Contents


def why_in_place(contents: Contents, on: str, gpus: Gpus) -> str | None:
    if not (contents.tensors or contents.modules):
        return None
    reason = stateful.why_in_place(contents, may_move=on != "cpu")
    if reason is None or on == "cpu" or gpus.mask(on):
        return reason
    return stateful.why_in_place(contents, may_move=False)


def lend(value: Any) -> Handle[Any]:
    """A handle for a plain argument, which orders the calls that use it in place."""
    loan = new_handle(value, Loan)
    store = loan._store
    if store.owner is not None:
        store.tracked.refresh()
        if store.resident is not None and not store.is_away:
            store.resident.forget_copies()
    return loan


def lend_plain(call: Call, arguments: list[Argument], gpus: Gpus) -> None:
    """Put loans in place of the plain arguments that cannot be copied."""
    on = call.definition.options.on
    for index, argument in enumerate(arguments):
        contents = argument.contents
        if argument.role.updates or not why_in_place(contents, on, gpus):
            continue
        updated = (c for other in arguments if other.role.updates for c in other.all_contents())
        if any(map(contents.shares_tensors, updated)):
            argument.in_place = True
        elif argument.role.axis is None and not (contents.handles or contents.futures):
            arguments[index] = Argument.of(argument.role, lend(argument.value))
            call.values = tuple(each.value for each in arguments)


def choose_in_place(call: Call, gpus: Gpus, *, may_move_plain: bool) -> None:
    """Fill in the layout, once the call's stores are taken."""
    on, layout = call.definition.options.on, call.layout
    for argument in call.arguments:
        for handle in argument.contents.handles:
            store, name = handle._store, argument.role.name
            reason = None if layout.stores[store] else why_in_place(store.whole, on, gpus)
            if reason is None:
                continue
            cannot = f"`{name}` cannot be copied, as it holds {reason}"
            if call.task.parent is not None and store.scope is not RUNNING.run:
                layout.grounded = f"{cannot}, and its handle was made outside the enclosing task"
                continue
            if type(handle) is Loan and not may_move_plain:
                layout.grounded = f"{cannot}, and may not move while its caller runs on"
                reason = stateful.why_in_place(store.whole, may_move=False)
            if reason is not None:
                layout.in_place[store] = reason


class Turns:
    """Says whether the calls of a `map` must wait for each other, for the models that they read."""

    def __init__(
        self, definition: Definition, fixed: list[Any], keywords: tuple[str, ...], gpus: Gpus
    ) -> None:
        roles = definition.roles(len(fixed), keywords)
        read = [v for role, v in zip(roles, fixed, strict=True) if not role.updates]
        objects = tree.substitute(read, lambda x, kind: x._object if kind is tree.HANDLE else x)
        self._contents = Contents(objects)
        self._is_first = bool(self._contents.modules)
        lent = [value._object for value in read if type(value) is Loan]
        self._is_uncopyable = bool(why_in_place(Contents(lent), definition.options.on, gpus))

    def are_needed(self) -> bool:
        """A model's first call shows whether it keeps state."""
        is_first, self._is_first = self._is_first, False
        return is_first or self._is_uncopyable or stateful.has_just_changed(self._contents)
