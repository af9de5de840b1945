"""As a call is submitted: who has each of its objects, the program or a task.

An object that a task only reads is used in place if it cannot be copied. A plain argument of that
sort gets a `Loan`, so that the core orders the calls on it as it does those on a handle.
"""

from collections.abc import Callable
from typing import Any

from trimtab.calls import stateful
from trimtab.calls.call import Argument, Call
from trimtab.calls.context import RUNNING, new_handle
from trimtab.calls.definition import Definition
from trimtab.calls.describe import Gpus
from trimtab.calls.handles import REGISTRY, Handle, Loan
from trimtab.calls.store import Store
from trimtab.core.model import ON_HOST
from trimtab.values import arrays, tree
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
        # Even a run on the CPU must be ordered with the calls that would move the object.
        is_shared = on == "cpu" and contents.modules and contents.uncopyable
        if argument.role.updates or not (is_shared or why_in_place(contents, on, gpus)):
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
                layout.in_place = {**layout.in_place, store: reason}


def bring_plain_home(arguments: list[Argument], is_idle: Callable[[Store], bool]) -> bool:
    """Those that a handle has on a card, or would keep stale copies of after an update."""
    moved = False
    for argument in arguments:
        contents, updates = argument.contents, argument.role.updates
        if contents.native or (updates and contents.tensors):
            for store in REGISTRY.holders(contents.tensors, RUNNING.run):
                if (updates or store.is_away) and (is_idle(store) or not store.handles):
                    REGISTRY.reclaim(store)
            # A dropped handle may also have brought them home just now.
            devices = {arrays.of(t).info(t).device for t in contents.tensors if contents.native}
            moved |= bool(devices) and (contents.has_host_tensors or devices != {*contents.native})
    return moved


def has_parts(other: Store, store: Store) -> bool:
    """Whether `other` may have tensors of `store` on a card, just as that is to be looked into."""
    is_written = other is not store and store.owner is None and other.last_write > 0
    return is_written and not store.parts.isdisjoint(map(id, other.whole.tensors))


def hand_over(store: Store, call: Call | None, *, is_idle: bool) -> None:
    """The program gives a handle's objects to `call`, or asks for them back."""
    if call is not None and (call.task.opaque or call.task.work.devices != ON_HOST):
        is_lent = {type(handle()) for handle in list(store.handles.values())} == {Loan}
        # Around blocking calls, and for a model, the program's own lines use what is on a card.
        if (call.task.awaited or store.whole.modules) and not is_lent:
            store.as_resident().expose()
            store.datum.can_forward = False  # On a card, those lines' writes may go unseen.
    if is_idle and store.resident is not None:
        store.resident.hand_over(to_update=call is not None and call.layout.stores[store])


def moves_plain(call: Call) -> bool:
    """Whether it may have plain arguments on a card."""
    return call.task.work.devices != ON_HOST and any(
        (a.role.updates and a.contents.tensors) or type(a.value) is Loan for a in call.arguments
    )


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
