"""Remembers calls that only the CPU could run, so that like ones need not be described.

A graph of small tasks on NumPy tiles would otherwise spend most of its time on that.
"""

from typing import Any

from trimtab.calls.call import Call, Layout
from trimtab.calls.handles import Handle
from trimtab.calls.store import Store
from trimtab.core.model import ON_HOST, Work
from trimtab.values import tree

_MOST = 4096


class Familiar:
    def __init__(self) -> None:
        self._works: dict[tuple[Any, ...], Work] = {}

    def describe(self, call: Call) -> bool:
        """If a like call has been noted, give this one its work, uses and layout."""
        stores: dict[Store, bool] = {}
        work = self._works.get(_key(call, stores))
        if work is None:
            return False
        uses = []
        for store, writes in stores.items():
            uses.append(store.uses[writes])
        call.layout, call.task.work, call.task.uses = Layout(stores), work, tuple(uses)
        return True

    def note(self, call: Call) -> None:
        """Call once it has been described."""
        is_plain = call.task.work.devices == ON_HOST and not call.definition.options.split
        if is_plain and (key := _key(call, {})):
            if len(self._works) >= _MOST:
                self._works.clear()
            self._works[key] = call.task.work


def _key(call: Call, stores: dict[Store, bool]) -> tuple[Any, ...]:
    """What a call's description depends on. Empty unless it has only scalars and simple handles.

    It fills in `stores`, each with whether the call writes to it.
    """
    definition, values, owner = call.definition, call.values, call.future._owner
    key: list[Any] = [
        definition,
        definition.code.cuda,
        call.keywords,
        call.modes,
        call.task.awaited,
    ]
    roles, place = definition.roles(len(values), call.keywords), 0
    for value in values:
        if type(value) is Handle:
            store = value._store
            if store.owner is not owner or store.signature is None:
                return ()
            if store.has_overlapped and any(o.owner is not None for o in store.neighbours()):
                return ()
            key.append(store.signature)
            if roles[place].updates:
                stores[store] = True
            elif store not in stores:
                stores[store] = False
        elif type(value) in tree.SCALAR_TYPES:
            key.append(type(value))
        else:
            return ()
        place += 1  # noqa: SIM113 (`enumerate` and `zip` are slower)
    return tuple(key)
