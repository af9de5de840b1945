"""Whether the pieces of calls that add to gradients have given what the whole did, on a sample."""

import weakref
from collections.abc import Sequence
from typing import Any

from trimtab.core.costs import Family
from trimtab.values import tree

_MOST = 256
#: For like calls of a family: None if they agreed, or words for how they did not.
_found: weakref.WeakKeyDictionary[Family, dict[object, str | None]] = weakref.WeakKeyDictionary()


class Verdict:
    """For one call, which shares it with those that have the same models and settings."""

    def __init__(
        self, family: Family, combine: object, cut: Sequence[Any], rest: Sequence[Any]
    ) -> None:
        """`cut` are its split arguments, and `rest` the others."""
        self._table = _found.setdefault(family, {})
        self._key = (
            combine,
            *(tuple(x) if isinstance(x, dict) else x is None for x in cut),
            *map(_setting, rest),
        )
        self.veto = self._table.get(self._key)
        self._unclaimed = [] if self._key in self._table else [True]

    def claim(self) -> bool:
        """True for the one piece that is to compare."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def release(self) -> None:
        self._unclaimed.append(True)

    def record(self, veto: str | None) -> None:
        if len(self._table) >= _MOST:
            self._table.clear()
        self._table[self._key] = veto


def _setting(value: Any) -> object:
    """What may choose the loss. Of a number, such as a term's weight, only whether it is zero."""
    if type(value) in (int, float):
        return value == 0
    kind = tree.kind_of(value)
    if kind is tree.CALLABLE:
        return getattr(value, "__code__", None)
    if kind is tree.SCALAR:
        return repr(value)
    return id(value) if kind is tree.STATEFUL else None
