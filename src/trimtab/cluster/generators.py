"""Keeps copies of one random generator from giving the same numbers twice.

A generator among a call's arguments is *lent*: the caller's goes on from where the worker's copy
ends. Any further copy that is in use meanwhile is *stirred*, which puts it on another stream.
"""

import hashlib
import pkgutil
import random
import sys
import threading
import types
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from trimtab.backends.generators.scopes import MAIN
from trimtab.calls.call import Call
from trimtab.calls.definition import Definition, Function
from trimtab.cluster.parcels import pack, unpack
from trimtab.values import introspect, reachable, rewinding
from trimtab.values.contents import Contents

_METHODS = (types.MethodType, types.BuiltinMethodType)


class Copies(NamedTuple):
    """What a worker is to do with the generators of one call."""

    lent: Sequence[Any] = ()
    stirred: Sequence[Any] = ()
    stirs_captured: bool = False


class Lender:
    """The program's side. The dispatcher's gate guards it."""

    def __init__(self) -> None:
        #: The call that has each lent generator, by its id.
        self._borrowers: dict[int, Future[Any]] = {}
        #: The states in which bodies have taken along the generators that they capture.
        self._sent: set[bytes] = set()

    def copies(self, call: Call) -> Copies:
        self._borrowers = {key: f for key, f in self._borrowers.items() if not f.done()}
        found = held_by(a.contents for a in call.arguments if not a.role.updates)
        states = {_digest(_state(each)) for each in captured_by(call.definition, call.function)}
        is_again = not self._sent.isdisjoint(states)
        self._sent |= states
        return Copies(
            [each for each in found if id(each) not in self._borrowers],
            [each for each in found if id(each) in self._borrowers],
            is_again,
        )

    def lend(self, lent: Sequence[Any], future: Future[Any]) -> "Loan":
        self._borrowers |= dict.fromkeys(map(id, lent), future)
        return Loan(lent)


class Loan:
    def __init__(self, lent: Sequence[Any]) -> None:
        self._lent, self._states = lent, states(lent)

    def end(self, returned: list[bytes]) -> None:
        for generator, old, new in zip(self._lent, self._states, returned, strict=False):
            if _state(generator) == old:  # Or the program has gone on by itself.
                generator.__setstate__(unpack(new))


def held_by(parts: Iterable[Contents]) -> list[Any]:
    return _among(node for each in parts for node in (*each.functions, *each.hidden))


def captured_by(definition: Definition, function: Function) -> list[Any]:
    """Those that the body names itself."""
    return _among(_captured(definition, function))


def may_draw_from_own(call: Call) -> bool:
    """Whether its body can reach any generator but the global ones."""
    parts = [contents for argument in call.arguments for contents in argument.all_contents()]
    roots = [*_captured(call.definition, call.function), *(f for c in parts for f in c.functions)]
    return bool(held_by(parts) or _among(reachable.reach(roots, inner=reachable.references)))


def states(generators: Sequence[Any]) -> list[bytes]:
    return list(map(_state, generators))


def stir(generators: Iterable[Any], number: int) -> None:
    """`number` is that of a call. The new stream depends only on it and the old one."""
    for generator in generators:
        seed = int.from_bytes(_digest(_state(generator) + b"%d" % number)[:8])
        if issubclass(cls := type(generator), random.Random):
            generator.seed(seed)
        elif issubclass(cls, np.random.BitGenerator):
            generator.__setstate__(cls(seed).__reduce__()[2])
        elif issubclass(cls, np.random.RandomState):
            generator.set_state(type(generator._bit_generator)(seed).state)
        else:
            generator.manual_seed(seed)


class Globals:
    """A worker's global generators. Its neighbours' are the same if it was forked, or if all have
    imported a module that seeds them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stirred_at: object = None

    def stir(self, number: int) -> None:
        """If they have been seeded since the last time."""
        with self._lock:
            if self._stirred_at == dict(MAIN.set_at):
                return
            stir(map(pkgutil.resolve_name, ("random:_inst", "numpy.random.mtrand:_rand")), number)
            torch: Any = sys.modules.get("torch")
            if hasattr(torch, "manual_seed"):
                stir([torch.default_generator], number)
                torch.cuda.manual_seed_all(torch.initial_seed())
            self._stirred_at = dict(MAIN.set_at)


def _captured(definition: Definition, function: Function) -> list[Any]:
    bodies = filter(None, (function, definition.code.cuda))
    return [value for body in bodies for _, value in introspect.captured(body)]


def _among(nodes: Iterable[Any]) -> list[Any]:
    """A NumPy `Generator` has no state but its bit generator's, which another may share."""
    nodes = (node.__self__ if type(node) in _METHODS else node for node in nodes)
    found = (node for node in nodes if rewinding.is_generator(node))
    owners = (getattr(node, "bit_generator", node) for node in found)
    return list({id(owner): owner for owner in owners}.values())


def _state(generator: Any) -> bytes:
    return pack(generator.__reduce__()[2], "a random generator")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
