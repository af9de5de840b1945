"""The attributes that must hold the very same list or array after loading as before.

Many a `load_state_dict` assigns a copy. That would part an attribute from whatever shares its
value, and from the contents that a checkpoint puts in it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from trimtab.checkpoints import parts
from trimtab.checkpoints.libraries import OPTIMIZER, is_a
from trimtab.checkpoints.parts import Key, Kind, Part, Survey

_GROUPS = ".param_groups"


def find(
    survey: Survey, filled: Collection[Part], is_loaded: Callable[[Any], bool]
) -> Iterator[tuple[Part, Key, Part]]:
    """Each as an object, its attribute and the value. `filled` have their contents saved."""
    slots = [
        (holder, key, held)
        for holder in survey.parts.values()
        if holder.kind is Kind.OBJECT and not holder.is_data
        for key, held in _attributes(holder, survey).items()
        if type(held) is Part
        and held.kind in (Kind.CONTAINER, Kind.ARRAY, Kind.LISTED)
        and not parts.is_registered(key)
    ]
    holders = Counter(held for _, _, held in slots)
    for holder, key, held in slots:
        is_shared = holders[held] > 1 or held.kind is Kind.LISTED
        if held in filled or (is_shared and (key == _GROUPS or is_loaded(held.value))):
            yield holder, key, held


def _attributes(part: Part, survey: Survey) -> dict[Key, Any]:
    """With an optimiser's groups if another object has them too, as one that it wraps does."""
    if is_a(part.value, OPTIMIZER):
        groups = survey.parts.get(id(vars(part.value).get(_GROUPS[1:])))
        return part.slots | {_GROUPS: groups}
    return part.slots
