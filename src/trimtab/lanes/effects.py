"""What a run changes in the arguments that it only reads, and in what their hooks capture.

The caller and other runs may be changing the same objects, so they are put back only if nothing
else ran meanwhile. Otherwise a change is reported.
"""

import signal
from collections.abc import Callable, Collection, Sequence
from typing import Any

from trimtab.backends import registry
from trimtab.calls import holdings
from trimtab.calls.call import Call
from trimtab.devices import activity
from trimtab.values import arrays, introspect, reachable, rewinding, tree
from trimtab.values.contents import Contents
from trimtab.values.saved import MOST_ARRAY_BYTES, Saved
from trimtab.values.snapshot import State

#: Of arrays, since each takes a copy of its own for each run.
_MOST_SAVED = 32
#: Of objects, for a run that is expected to fit.
_FEW_NODES = 200
#: Of the items of a container that is copied, for one that is not.
_MOST_ITEMS = 1 << 20
_OBJECTS = "it may have changed an object in its arguments twice"
_HOOK = "what a hook collects outside the task may now be there twice"


class Effects:
    """Make it just before a body runs."""

    def __init__(
        self,
        call: Call,
        read: Sequence[Contents],
        shared: Sequence[Contents],
        is_only_run: Callable[[], bool],
        *,
        risky: bool,
        skip: Collection[int] = (),
        captured: bool = False,
    ) -> None:
        """The body gets `read`, of which `shared` are the caller's own, and not replicas.

        Others put back the objects with the ids `skip`. With `captured`, this also covers what
        the body itself captures.
        """
        self._call, self._is_only_run = call, is_only_run
        self._was_alone = self._is_alone()
        most = reachable.MOST_NODES if risky else _FEW_NODES
        given = [c for argument in call.arguments for c in argument.all_contents()]
        hooks = [hook for contents in given for hook in holdings.hooks_in(contents)]
        if captured:
            body = call.definition.code.cuda or call.function
            hooks += [body, *(value for _, value in introspect.captured(body))]
        inner = reachable.references if captured else holdings.called
        hooked = {id(node): node for node in holdings.behind(hooks, given, inner, most)}
        objects = [node for contents in read for node in holdings.objects_in(contents)]
        held = list(holdings.behind(objects[:most], [*given, *read], reachable.parts, most))
        own = [n for c in shared for n in c.seen.values() if tree.kind_of(n) in tree.CONTAINERS]
        self._is_partial = max(len(hooked), len(held), len(own)) >= most
        held = [node for node in (*own[:most], *held) if id(node) not in hooked]
        self._ids = {*hooked, *map(id, held)}
        self._hooked = _Before([node for key, node in hooked.items() if key not in skip], risky)
        self._held = _Before([node for node in held if id(node) not in skip], risky)
        self.has_log = any(map(holdings.is_log, hooked.values()))

    def has_collected(self) -> bool:
        return self._hooked.has_changed(draws=False)

    def undo(self, *, whole: bool) -> str | None:
        """Returns words for what stays changed. Pieces draw other numbers anyway."""
        if not (changed := self._changed(draws=True)):
            return None
        if self._was_alone and self._is_alone() and not self._is_shared_with_a_handler():
            self._held.restore()
            self._hooked.restore()
        # What changed some of the objects has likely changed those beyond the search too.
        return changed if self._is_partial else self._changed(draws=whole)

    def _changed(self, *, draws: bool) -> str | None:
        if self._hooked.has_changed(draws=draws):
            return _HOOK
        return _OBJECTS if self._held.has_changed(draws=draws) else None

    def _is_alone(self) -> bool:
        call = self._call
        return call.task.awaited and self._is_only_run() and activity.is_alone(call.thread)

    def _is_shared_with_a_handler(self) -> bool:
        """A signal's handler runs while the caller waits, and may set a flag to stop."""
        handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
        own = [handler for handler in handlers if not reachable.is_from_library(handler)]
        found = holdings.behind(own, (), holdings.called)
        return any(id(node) in self._ids and holdings.may_collect(node) for node in found)


class _Before:
    def __init__(self, nodes: list[Any], risky: bool) -> None:
        def is_copied(node: Any) -> bool:
            return not reachable.is_long(node) or (risky and len(node) <= _MOST_ITEMS)

        self._long = [(node, len(node)) for node in nodes if not is_copied(node)]
        nodes = list(filter(is_copied, nodes))
        small: dict[str, list[Any]] = {tree.ARRAY: [], tree.TENSOR: []}
        big, room = [], MOST_ARRAY_BYTES
        for node in nodes:
            if (kind := tree.kind_of(node)) in small:
                info = arrays.of(node).info(node)
                if info.obstacle is None and info.nbytes <= room:
                    small[kind].append(node)
                    room -= max(info.nbytes, MOST_ARRAY_BYTES // _MOST_SAVED)
                elif kind is tree.TENSOR:
                    big.append(node)
        self._state = State(nodes)
        self._saved = Saved(self._state, small[tree.ARRAY])
        self._generators = rewinding.Positions(filter(rewinding.is_generator, nodes))
        self._positions = rewinding.Positions(n for n in nodes if not rewinding.is_generator(n))
        self._tensors = small[tree.TENSOR] and registry.gpu().checkpoint(
            small[tree.TENSOR], None, to_host=False, reuse=None
        )
        self._small, self._big = _Writes(small[tree.TENSOR]), _Writes(big)
        self._has_changed = self._is_restored = False

    def has_changed(self, *, draws: bool) -> bool:
        if self._big.have_happened() or (draws and self._generators.have_changed()):
            return True
        if any(len(node) != length for node, length in self._long):
            return True
        # `State` tells of a change once.
        self._has_changed = self._has_changed or self._state.changes() != []
        return not self._is_restored and (
            self._has_changed
            or self._positions.have_changed()
            or self._small.have_happened()
            or self._saved.have_arrays_changed()
        )

    def restore(self) -> None:
        self._generators.restore()
        self._saved.restore()
        self._positions.restore()
        if self._tensors and self._small.have_happened():
            self._tensors.restore()
        self._is_restored = True


class _Writes:
    def __init__(self, tensors: list[Any]) -> None:
        self._marks = arrays.of(tensors[0]).marks(tensors, stand_ins=True) if tensors else None
        self._before = self._marks and self._marks.writes()

    def have_happened(self) -> bool:
        return self._marks is not None and self._marks.writes() != self._before
