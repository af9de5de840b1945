"""All that one loop watches besides `state` itself: attributes, its iterable, and inner loops'."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from trimtab.checkpoints import items, loaders, objects, scope
from trimtab.checkpoints.capture import Snapshot
from trimtab.checkpoints.changes import Baseline
from trimtab.checkpoints.libraries import ACCELERATOR, LOADER_ITERATOR, NODES_ITERATOR, is_a
from trimtab.checkpoints.parts import Kind, Part, Survey

STATE, ITERABLE = "state", "iterable"
_VARIABLE = "variable "


class Watch:
    """Made as the loop begins, with the state's snapshot at that time."""

    def __init__(self, iterable: Iterable[Any], now: Snapshot, variables: dict[str, Any]) -> None:
        found = list(scope.search(variables))
        sources, self._iterators = items.behind(iterable)
        sources += loaders.makers(sources, [*now.owners().values(), *(each for _, each in found)])
        self._sources = {ITERABLE + f" {n}" * bool(n): each for n, each in enumerate(sources)}
        self._is_anonymous = bool(self._iterators) and not sources
        #: Whether a loader behind the iterable can say where it is.
        self._has_position = any(map(objects.has_state_dict, sources))
        (survey := Survey(self._sources, (), is_data=True)).release()
        #: The ids of the objects that make the items, listed in `state` or not.
        self.graph = set(survey.parts)
        self._sources = {n: each for n, each in self._sources.items() if not now.holds(each)}
        self.baselines = {
            STATE: Baseline(now.owners(), now),
            ITERABLE: Baseline(self._sources, now, is_data=True),
        }
        self._in_state = {*self.baselines[STATE].survey.parts, *now.listed(with_objects=True)}
        #: What an inner loop may turn out to use. Each is saved from then on.
        self._variables: dict[str, Callable[[], Any]] = {}
        self._adopted: set[str] = set()
        self._lasting: dict[str, Callable[[], Any]] = {}
        for name, value in found:
            if scope.is_iterator(value):
                self._lasting[name] = _reference(value)
            elif id(value) not in self._in_state and id(value) not in self.graph:
                with suppress(Exception):  # It is then like one that no variable leads to.
                    self.baselines[_VARIABLE + name] = Baseline({name: value}, now, is_data=True)
                    self._variables[_VARIABLE + name] = _reference(value)
                    if is_a(value, ACCELERATOR):  # It counts the batches between optimiser steps.
                        self._adopted.add(_VARIABLE + name)
        #: Inner loops' iterables that no variable leads to, and that their passes have changed.
        self._unknown: list[Callable[[], Any]] = []
        self._unsaved: set[str] = set()

    def parts(self, *kinds: Kind) -> Iterator[Part]:
        for baseline in self.baselines.values():
            yield from (part for part in baseline.survey.parts.values() if part.kind in kinds)

    def shufflers(self) -> Iterator[Part]:
        """The parts of the loop's own iterable, whether they are in `state` or not."""
        for name in (STATE, ITERABLE):
            found = self.baselines[name].survey.parts
            yield from (part for key, part in found.items() if key in self.graph)

    def release(self) -> None:
        """Once the loop has begun, and anything saved is restored."""
        for baseline in self.baselines.values():
            baseline.survey.release()
        self._iterators = []

    def resume(self, names: Iterable[str]) -> None:
        self._adopted.update(name for name in names if name in self._variables)

    def adopt(self, inner: "Watch") -> None:
        """Save from now on the variables that an inner loop takes its items from."""
        for name, reference in self._variables.items():
            value = reference()
            # In `enumerate(x)`, the iterator need not refer to `x`, but making it has changed `x`.
            is_suspect = inner._is_anonymous and hasattr(type(value), "__iter__")
            roots = {name.removeprefix(_VARIABLE): value}
            if id(value) in inner.graph or (is_suspect and self.baselines[name].has_changed(roots)):
                self._adopted.add(name)
        for name, reference in self._lasting.items():
            if any(each is reference() for each in inner._iterators) and not inner._has_position:
                self._unsaved.add(f"the place of the iterator {name}")
        for each in inner._sources.values():
            if any(each is reference() for reference in self._unknown):
                self._unsaved.add(f"the {type(each).__name__} of an inner loop")

    def learn(self, inner: "Watch") -> None:
        """As an inner loop ends. If its iterable has changed and comes again, that is lost."""
        self._unknown = [reference for reference in self._unknown if reference() is not None]
        known = set(self._in_state)
        for name in self._adopted:
            known.update(self.baselines[name].survey.parts)
        unknown = [each for each in inner._sources.values() if id(each) not in known]
        unknown = [each for each in unknown if not is_a(each, LOADER_ITERATOR, NODES_ITERATOR)]
        if unknown and inner.baselines[ITERABLE].has_changed(inner._sources):
            self._unknown += [_reference(each, strong=False) for each in unknown]

    def changes(
        self, snapshot: Snapshot, replayed: set[int], *, is_replaying: bool
    ) -> tuple[dict[str, Any], list[str]]:
        """The records for the header, and the names of what has changed and cannot be saved.

        `replayed` has the graphs of the loops around this one.
        """
        roots = {STATE: snapshot.owners()}
        if not is_replaying:
            roots[ITERABLE] = self._sources
        for name in sorted(self._adopted):
            if (value := self._variables[name]()) is not None:
                roots[name] = {name.removeprefix(_VARIABLE): value}
        replayed = replayed | self.graph if is_replaying else replayed
        found = (value for each in roots.values() for value in each.values())
        resting = self.graph | {id(part) for value in found for part in loaders.parts_of(value)}
        records, unsaved = {}, sorted(self._unsaved)
        for name, each in roots.items():
            changes = self.baselines[name].changes(each, snapshot, replayed, resting)
            records[name] = changes.records
            unsaved += changes.unsaved
        return records, unsaved


def _reference(value: Any, *, strong: bool = True) -> Callable[[], Any]:
    """A weak one if the value allows it, so that the program can still free a loader."""
    with suppress(TypeError):
        return weakref.ref(value)
    return (lambda: value) if strong else lambda: None
