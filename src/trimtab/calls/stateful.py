"""Which models keep state as they run, such as a count or a hidden state in an attribute.

That shows only afterwards. A run on a replica hands the new state to the original, so one call at a
time is always right. But replicas on several devices would each go their own way, so a model that
is known to keep state is used in place.
"""

import weakref
from typing import Any

from trimtab.values.contents import Contents

#: Changes in this many runs in a row. One alone is often a cache that the first call fills.
_STREAK = 2

#: By a module's id: a reference that removes the entry, and how many of its last runs changed it.
_streaks: dict[int, tuple[weakref.ref[Any], int]] = {}


def note(contents: Contents, *, changed: bool) -> None:
    """Call after each run that was only to read it."""
    for module in contents.modules:
        entry = _streaks.get(key := id(module))
        if entry is None:
            entry = weakref.ref(module, lambda _, key=key: _streaks.pop(key, None)), 0  # type: ignore[misc]
        _streaks[key] = entry[0], entry[1] + 1 if changed else 0


def keeps_state(contents: Contents) -> bool:
    return any(_streaks.get(id(module), (None, 0))[1] >= _STREAK for module in contents.modules)


def has_just_changed(contents: Contents) -> bool:
    return any(_streaks.get(id(module), (None, 0))[1] for module in contents.modules)


def why_in_place(contents: Contents, *, may_move: bool) -> str | None:
    """Why tasks that only read it must take turns with the object itself."""
    if contents.modules and keeps_state(contents):
        return "a model that keeps state as it runs"
    return contents.uncopyable if may_move else contents.managed
