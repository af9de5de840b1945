"""Tells whether the program still holds a future, and passes on a result that is on a card.

A waiting call holds the futures that it takes, perhaps inside containers that the program holds
too. So a `Reference` is put in each one's place. Any other holder of the future is the program.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures._base import FINISHED
from typing import Any

from trimtab.calls.call import Argument, Call
from trimtab.calls.future import Future
from trimtab.calls.handles import Loan
from trimtab.values import tree
from trimtab.values.contents import NOTHING

#: What `getrefcount` finds of a dropped future: its call's, its reference's, and its own argument.
_OWN_COUNT = 3


class Reference:
    """Stands for a future among the values of all the calls that were submitted before it ended."""

    __slots__ = ("__weakref__", "_future", "loan")

    def __init__(self, future: Future) -> None:
        self._future = future
        #: A handle on the result, if that has stayed on its card.
        self.loan: Loan[Any] | None = None

    @property
    def _result(self) -> Any:
        """Read in the engine's step, since the core must still have the result's datum."""
        is_kept = self.loan is not None and self.loan._store.datum is self._future._task.result
        return self.loan if is_kept else self._future._result

    def is_held(self) -> bool:
        """Whether the program could ever ask for the result. Once false, it stays so."""
        # In this order, since the program may add a callback and then drop the future.
        if sys.getrefcount(self._future) > _OWN_COUNT or weakref.getweakrefcount(self._future):
            return True
        return any(self._future._watchers or ())


tree.register(f"{__name__}.Reference", tree.FUTURE)


class _Referring(tuple[Any, ...]):
    """Values whose futures have been replaced. A call with many inputs is gone through once."""

    __slots__ = ()


class References:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By the id of the future, which its reference keeps alive.
        self._all = weakref.WeakValueDictionary[int, Reference]()

    def to(self, producer: Call, consumers: Iterable[Call]) -> Reference:
        """Call before `producer` ends. Until then, nothing else looks at its consumers' values."""
        with self._lock:
            reference = self._refer(producer.future, tree.FUTURE)
            for call in consumers:
                if type(call.values) is not _Referring:
                    self._replace_futures(call)
        assert isinstance(reference, Reference)
        return reference

    def _replace_futures(self, call: Call) -> None:
        values, arguments = list(call.values), list(call.arguments)
        for index, value in enumerate(values):
            if not arguments:
                values[index] = self._refer(value, tree.kind_of(value))
            elif (old := arguments[index]).contents.futures:
                values[index] = tree.substitute(value, self._refer)
                # It is looked into again once the results are known.
                arguments[index] = Argument(old.role, values[index], NOTHING, old.in_place)
        call.task.opaque = True
        call.values, call.arguments = _Referring(values), arguments

    def _refer(self, leaf: Any, kind: str) -> Any:
        # The program may have edited the result of a future that is done.
        if type(leaf) is not Future or leaf._state is FINISHED:
            return leaf
        return self._all.get(id(leaf)) or self._all.setdefault(id(leaf), Reference(leaf))
