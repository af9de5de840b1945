"""What a run changes in the arguments that it only reads, and in what their hooks capture.

The caller and other runs may be changing the same objects, so they are put back only if nothing
else ran meanwhile. Otherwise a change is reported.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from trimtab.backends import registry
from trimtab.calls import holdings
from trimtab.calls.call import Call
from trimtab.values import arrays, introspect, reachable, rewinding, tree
from trimtab.values.contents import Contents
from trimtab.values.saved import MOST_ARRAY_BYTES, Saved
from trimtab.values.snapshot import State

#: Of arrays, since each takes a copy of its own for each run.
_MOST_SAVED = 32
_OBJECTS = "it has changed an object in its arguments twice"
_HOOK = "what a hook collects outside the task may now be there twice"


class Effects:
    """Make it just before a body runs."""

    def __init__(
        self,
        call: Call,
        read: Sequence[Contents],
        shared: Sequence[Contents],
        is_alone: Callable[[], bool],
        *,
        skip: Collection[int] = (),
        captured: bool = False,
    ) -> None:
        """The body gets `read`, of which `shared` are the caller's own, and not replicas.

        Others put back the objects with the ids `skip`. With `captured`, this also covers what
        the body itself captures.
        """
        self._call, self._is_alone, self._was_alone = call, is_alone, is_alone()
        given = [c for argument in call.arguments for c in argument.all_contents()]
        hooks = [hook for contents in given for hook in holdings.hooks_in(contents)]
        if captured:
            body = call.definition.code.cuda or call.function
            hooks += [body, *(value for _, value in introspect.captured(body))]
        hooked = {id(node): node for node in holdings.behind(hooks, given, calls=True)}
        held = holdings.behind((n for c in read for n in holdings.objects_in(c)), [*given, *read])
        own = [n for c in shared for n in c.seen.values() if tree.kind_of(n) in tree.CONTAINERS]
        self._hooked = _Before([node for key, node in hooked.items() if key not in skip])
        self._held = _Before(
            [n for n in (*own, *held) if id(n) not in hooked and id(n) not in skip]
        )

    def has_collected(self) -> bool:
        return self._hooked.has_changed(draws=False)

    def undo(self, *, whole: bool) -> str | None:
        """Returns words for what stays changed. Pieces draw other numbers anyway."""
        if self._was_alone and self._is_alone():
            self._held.restore(only_draws=not self._call.task.awaited)
            self._hooked.restore(only_draws=not self._call.task.awaited)
        if self._hooked.has_changed(draws=whole):
            return _HOOK
        return _OBJECTS if self._held.has_changed(draws=whole) else None


class _Before:
    def __init__(self, nodes: list[Any]) -> None:
        #: Such a container is most likely one that has been collecting, so it is only cut back.
        self._long = [(node, len(node)) for node in nodes if reachable.is_long(node)]
        nodes = [node for node in nodes if not reachable.is_long(node)]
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
        self._is_restored = False

    def has_changed(self, *, draws: bool) -> bool:
        if self._big.have_happened() or (draws and self._generators.have_changed()):
            return True
        return not self._is_restored and (
            self._state.changes() != []
            or any(len(node) != length for node, length in self._long)
            or self._positions.have_changed()
            or self._small.have_happened()
            or self._saved.have_arrays_changed()
        )

    def restore(self, *, only_draws: bool) -> None:
        """A caller that does not wait may be using the rest, as a tally or a list of results."""
        self._generators.restore()
        if only_draws:
            return
        self._saved.restore()
        self._positions.restore()
        if self._tensors and self._small.have_happened():
            self._tensors.restore()
        for node, length in self._long:
            while len(node) > length and isinstance(node, list | dict | deque):
                (node.popitem if isinstance(node, dict) else node.pop)()
        self._is_restored = all(len(node) == length for node, length in self._long)


class _Writes:
    def __init__(self, tensors: list[Any]) -> None:
        self._marks = arrays.of(tensors[0]).marks(tensors, stand_ins=True) if tensors else None
        self._before = self._marks and self._marks.writes()

    def have_happened(self) -> bool:
        return self._marks is not None and self._marks.writes() != self._before
