"""Remembers calls that only the CPU could run, so that like ones need not be described.

A graph of small tasks on NumPy tiles would otherwise spend most of its time on that.
"""

from typing import Any

from trimtab.calls.call import Call
from trimtab.calls.handles import Handle
from trimtab.core.model import ON_HOST, Work
from trimtab.values import tree

_MOST = 4096


class Familiar:
    def __init__(self) -> None:
        self._works: dict[tuple[Any, ...] | None, Work] = {}

    def find(self, call: Call) -> Work | None:
        return self._works.get(_key(call))

    def note(self, call: Call) -> None:
        """Call once it has been described."""
        is_plain = call.task.work.devices == ON_HOST and not call.definition.options.split
        if is_plain and (key := _key(call)) is not None:
            if len(self._works) >= _MOST:
                self._works.clear()
            self._works[key] = call.task.work


def _key(call: Call) -> tuple[Any, ...] | None:
    """What a call's description depends on, if it has only scalars and simple handles."""
    definition = call.definition
    key: list[Any] = [definition, definition.code.cuda, call.keywords, call.modes]
    key.append(call.task.awaited)
    for value in call.values:
        if type(value) is Handle:
            store = value._store
            if store.owner is not call.future._owner or store.signature is None:
                return None
            if store.has_overlapped and store.overlaps:
                return None
            key.append(store.signature)
        elif type(value) in tree.SCALAR_TYPES:
            key.append(type(value))
        else:
            return None
    return tuple(key)
