"""Whether the pieces of calls that add to gradients have given what the whole did, on a sample."""

import enum
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from trimtab.core.costs import Family
from trimtab.values import reachable, tree

_MOST = 256
#: A longer list is a log rather than a choice, and a greater integer a count.
_MOST_CHOICES = 16


class Verdict:
    """For one call, which shares it with those that have the same code and settings."""

    def __init__(
        self, family: Family, combine: object, cut: Sequence[Any], rest: Sequence[Any]
    ) -> None:
        """`cut` are its split arguments, and `rest` its body and the others."""
        #: For like calls: None if they agreed, or words for how they did not.
        self._table = family.verdicts
        self._form = (combine, *(tuple(x) if isinstance(x, dict) else x is None for x in cut))
        self._rest, self._unclaimed = rest, [True]
        self.is_first = not self._table

    def earlier_veto(self) -> str | None:
        # Most calls are never cut, so they do not pay for a key.
        return self._table.get(self._key()) if any(list(self._table.values())) else None

    def claim(self) -> bool:
        """True for the one piece that is to compare, if any is."""
        try:
            self._unclaimed.pop()
        except IndexError:
            return False
        self._claimed = self._key()
        return self._table.get(self._claimed, "unknown") is not None

    def release(self) -> None:
        self._unclaimed.append(True)

    def record(self, veto: str | None) -> None:
        if len(self._table) >= _MOST:
            self._table.clear()
        self._table[self._claimed] = veto

    def _key(self) -> object:
        return self._form, *(frozenset(_settings(value)) for value in self._rest)


def _settings(root: Any) -> Iterator[object]:
    """All that may choose the loss, at any depth: flags, texts, classes and code."""
    yield _setting(root)
    for node in reachable.state_of([root], reachable.references, _is_tensor):
        kind, held = tree.kind_of(node), reachable.references(node)
        if kind in (tree.LIST, tree.TUPLE) or isinstance(node, set | deque):
            yield from map(_setting, held if len(held) <= _MOST_CHOICES else ())
        elif kind is tree.CALLABLE:
            yield from ((_setting(node), i, _setting(value)) for i, value in enumerate(held))
        elif held and not reachable.is_long(node):
            pairs = zip(tree.keys(node, kind), held, strict=False)
            # A model has a hook of trimtab's, under this key, while it is on a card.
            named = (pair for pair in pairs if type(pair[0]) is str and pair[0] != "trimtab")
            yield from ((key, _setting(value)) for key, value in named)


def _is_tensor(node: Any) -> bool:
    return tree.kind_of(node) is tree.TENSOR


def _setting(value: Any) -> object:
    """A small integer may name a mode. Of another number, only whether it is zero."""
    if isinstance(value, int) and abs(value) <= _MOST_CHOICES:
        return str(value)
    if isinstance(value, int | float):
        return value == 0
    if type(value) is types.FunctionType:
        return value.__code__
    if type(value) is types.BuiltinFunctionType:
        return value.__qualname__
    return value if isinstance(value, str | enum.Enum) else type(value)
