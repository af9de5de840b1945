"""What `state_dict` leaves out: how the objects' attributes have changed since the loop began.

A resumed run builds the same objects afresh, so the changes are all that it needs. What the loop
left alone, such as a device's name or a path, stays as the new run has it.
"""

import enum
import operator
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from trimtab.checkpoints import (
    digests,
    generators,
    libraries,
    loaders,
    memory,
    objects,
    parts,
    pins,
)
from trimtab.checkpoints.arrays import Unsupported
from trimtab.checkpoints.capture import Snapshot
from trimtab.checkpoints.file import Node
from trimtab.checkpoints.libraries import DATASET, ITERABLE_DATASET, MODULE, PARAMETER, SCALER, is_a
from trimtab.checkpoints.parts import Kind, Part, Survey

#: A change to an iterable that is larger than this is taken for a cache of its data.
_MOST_DATA = 64 << 20
_MISSING = object()
_OWN_PASS = " in a pass that no resumable loop makes"


class Baseline:
    """The roots as the loop began. `now` is the state's snapshot at that time."""

    def __init__(self, roots: Mapping[str, Any], now: Snapshot, *, is_data: bool = False) -> None:
        self._is_data = is_data
        self._listed = now.listed(with_objects=is_data)
        self.survey = Survey(roots, self._listed, is_data=is_data)
        for part in self.survey.parts.values():
            if part.kind is Kind.ARRAY:
                part.origin = memory.origin(part.name(), part.value)
                part.digest = _digest(part, now)
            elif part.kind is Kind.GENERATOR:
                part.digest = digests.of_anything(part.value)

    def changes(
        self,
        roots: Mapping[str, Any],
        snapshot: Snapshot,
        replayed: Collection[int],
        resting: Collection[int],
    ) -> "Changes":
        """Add them to a snapshot.

        Args:
            replayed: The ids of the objects behind the iterables of the loops that are running.
            resting: The same for a loop that has just finished, and for the parts of loaders.
        """
        listed = self._listed & snapshot.listed(with_objects=self._is_data)
        now = Survey(roots, listed, is_data=self._is_data)
        try:
            return Changes(self.survey, now, snapshot, replayed, resting)
        finally:
            now.release()

    def has_changed(self, roots: Mapping[str, Any]) -> bool:
        now = Survey(roots, self._listed, is_data=self._is_data)
        try:
            return bool(Changes(self.survey, now, Snapshot({}), now.parts, ()).changed)
        finally:
            now.release()


class Changes:
    """The differences between two surveys. It holds nothing of the program's once it is made."""

    def __init__(
        self,
        before: Survey,
        now: Survey,
        snapshot: Snapshot,
        replayed: Collection[int],
        resting: Collection[int],
    ) -> None:
        self._before, self._now = before, now
        self._snapshot, self._replayed, self._resting = snapshot, replayed, resting
        #: For the header: each has the "path" of a part, and what to do to it.
        self.records: list[dict[str, Any]] = []
        #: The parts that differ from the baseline. Some others are saved all the same.
        self.changed: set[Part] = set()
        self._lost: list[tuple[Part, str, Any]] = []
        #: The parts that have made something for themselves which a resumed run will lack.
        self._set_up: set[Part] = set()
        self._flags: list[tuple[Part, str, dict[str, Node]]] = []
        self._under_way: set[Part] = set()
        #: The parts that are left to some `state_dict`, and those that records refer to.
        self._covered: list[Part] = []
        self._referred: set[Part] = set()
        #: The containers and arrays that have their contents in a record.
        self._filled: set[Part] = set()
        self._old = self._match()
        self._classes = {part.cls for part in self._before.parts.values()}
        for new, old in self._old.items():
            if new.kind is Kind.OBJECT:
                self._object(new, old)
            elif new.kind is Kind.CONTAINER:
                self._container(new, old, may_leave=not new.is_data)
            elif new.kind is Kind.ARRAY:
                self._array(new, old, may_leave=not new.is_data)
                if new.slots or old.slots:
                    self._object(new, old)
            elif new.kind is Kind.GENERATOR:
                if digests.of_anything(new.value) != old.digest:
                    self.changed.add(new)
                self._record(new, "generator", self._plain(new, _state_of(new.value)))
            elif is_a(new.value, SCALER):
                self._scaler(new)
        self._pin()
        self._fill_referred()
        self._clear_flags()
        for new in self._old:
            if new.is_data and new.kind is Kind.OBJECT:
                self._position(new)
        #: The names of what has changed and cannot be saved. Replaying makes some of it again.
        self.unsaved = [name for part, name, _ in self._lost if id(part.value) not in replayed]
        del self._snapshot, self._lost

    def _match(self) -> dict[Part, Part]:
        """For each part, the one of the baseline that it is restored into."""
        found: dict[Part, Part] = {}
        for key, new in self._now.parts.items():
            if (old := self._before.parts.get(key)) and _is_same(new, old):
                found[new] = old
        taken = set(found.values())
        for new in self._now.parts.values():
            if new in found:
                continue
            if new.parent is None:
                old = self._before.roots.get(new.key)
            # Restored into the one that it replaced, which an optimiser or the program holds.
            elif new.parent in found and is_a(new.value, MODULE, PARAMETER):
                old = found[new.parent].slots.get(new.key)
            else:
                continue
            is_like = isinstance(old, Part) and (old.cls, old.kind) == (new.cls, new.kind)
            if is_like and old is not None and old not in taken:
                found[new] = old
                taken.add(old)
        return {new: found[new] for new in self._now.parts.values() if new in found}

    def _is_unchanged(self, new: Any, old: Any) -> bool:
        if type(new) is not type(old):
            return False
        if type(new) is not Part:
            return new is old or bool(new == old)
        if new.kind is old.kind is Kind.INERT:
            return True
        if new.kind is old.kind is Kind.OPAQUE:
            return (new.cls, new.digest) == (old.cls, old.digest)
        return self._old.get(new) is old

    def _object(self, new: Part, old: Part) -> None:
        changed: dict[str, Node] = {}
        for key, slot in new.slots.items():
            if (was := old.slots.get(key, _MISSING)) is slot or self._is_unchanged(slot, was):
                continue
            value = slot.value if type(slot) is Part else slot
            is_first = was is None or was is _MISSING or key == parts.HOOKS
            if type(slot) is Part and slot.kind is Kind.INERT:
                self._set_up.update(new.lineage() if is_first else ())
                continue
            self.changed.add(new)
            node = _MISSING if key == parts.HOOKS else self._node(new, value)
            if node is not _MISSING:
                changed[key] = node
                if node is True:
                    self._flags.append((new, key, changed))
            elif _is_opened_by_dataset(new, value):
                self._set_up.update(new.lineage() if is_first else ())
            elif not _is_used_up(value):
                self._lost.append((new, parts.slot_name(new, key), value))
                self._set_up.update(new.lineage() if is_first else ())
        changed.update({key: self._snapshot.add(new.slots[key]) for key in parts.seeds(new)})
        if changed:
            self._record(new, "set", changed)
        if dropped := [key for key in old.slots if key not in new.slots]:
            self.changed.add(new)
            self._record(new, "drop", dropped)

    def _scaler(self, new: Part) -> None:
        """Its attributes are made for one device, so its `state_dict` stands for them."""
        if not self._snapshot.holds(new.value) and (saved := new.value.state_dict()):
            self._record(new, "scaler", self._plain(new, saved))

    def _pin(self) -> None:
        """Put back what `load_state_dict` would replace by a copy."""
        doubtful = {each for part, _, _ in self._lost for each in part.lineage()}
        for holder, key, held in pins.find(self._now, self._filled, self._snapshot.covers):
            if holder in self._old and held in self._old and held not in doubtful:
                self._record(holder, "set", {key: self._node(holder, held.value)})

    def _fill_referred(self) -> None:
        """Loading may fill a copy, so what a record refers to cannot be left to `state_dict`."""
        while due := {p for p in self._covered if not self._referred.isdisjoint(p.lineage())}:
            covered, self._covered = self._covered, [p for p in self._covered if p not in due]
            for new in filter(due.__contains__, covered):
                save = self._array if new.kind is Kind.ARRAY else self._container
                save(new, self._old[new], may_leave=False)

    def _clear_flags(self) -> None:
        """A flag may say that a hook or a file has been set up, which would then never be."""
        for part, key, changed in self._flags:
            if part in self._set_up and key != ".training":
                del changed[key]
                self._lost.append((part, parts.slot_name(part, key), True))

    def _container(self, new: Part, old: Part, *, may_leave: bool) -> None:
        if may_leave and self._snapshot.covers(new.value):
            self._covered.append(new)
            return
        is_like = new.digest == old.digest and list(new.slots) == list(old.slots)
        if is_like and all(map(self._is_unchanged, new.slots.values(), old.slots.values())):
            return
        self.changed.add(new)
        keys, values = map(list, parts.contents(new.value))
        if (node := self._node(new, [keys, values])) is _MISSING:
            self._lost.append((new, new.name(), None))
        else:
            self._record(new, "contents", node)
            self._filled.add(new)

    def _array(self, new: Part, old: Part, *, may_leave: bool) -> None:
        assert old.origin is not None
        snapshot, array = self._snapshot, new.value
        is_kept = memory.span(array) == old.origin.span
        if is_kept:
            snapshot.keep(old.origin)
            if may_leave and snapshot.covers(array):
                if not parts.is_registered(new.key):  # A module loads those in place.
                    self._covered.append(new)
                return
            if old.digest is not None and (digest := _digest(new, snapshot)) == old.digest:
                if not new.is_data:
                    self._record(new, "digest", digest)
                return
        if new.is_data or not is_kept:
            self.changed.add(new)
        try:
            node = snapshot.attempt(lambda: snapshot.placed(array, is_kept), self._limit(new))
        except Unsupported:
            self._lost.append((new, new.name(), None))
        else:
            self._record(new, "array" if is_kept else "rebind", node)
            self._filled.add(new)

    def _position(self, new: Part) -> None:
        obj = new.value
        if not self._under_way.isdisjoint(new.lineage()):
            return  # The position of the loader around it has its own.
        is_replayed = id(obj) in self._replayed
        is_inside = any(loaders.is_loader(each.value) for each in new.lineage() if each is not new)
        is_ours = is_replayed or is_inside or id(obj) in self._resting
        if loaders.is_loader(obj):
            under_way = not is_ours and loaders.is_under_way(obj)
            if under_way:
                self._under_way.add(new)
                if not loaders.is_exact(obj, (part.value for part in self._inside(new))):
                    self._lost.append((new, f"the place of {new.name()}{_OWN_PASS}", None))
            if loaders.loses_workers(obj, under_way=under_way):
                self._lost.append((new, f"the state of the workers of {new.name()}", None))
            saved = loaders.position(obj, under_way=under_way, is_replayed=is_replayed)
            self._record(new, "loader", self._plain(new, saved))
        if loaders.is_known(obj) or not objects.has_state_dict(obj) or is_a(obj, MODULE):
            return
        self._own_position(new, is_replayed=is_replayed, is_ours=is_ours)

    def _own_position(self, new: Part, *, is_replayed: bool, is_ours: bool) -> None:
        """For an iterable with a `state_dict` of the program's own.

        Its attributes have the last word if they tell all, since loading may move the next pass.
        """
        obj = new.value
        lost = [each for each in self._lost if new in each[0].lineage()]
        if lost and is_replayed:
            self._record(new, "unloaded", True)
            return
        is_listed = new.parent is None and self._snapshot.holds(obj)
        # With no change to be seen, its state may be in a closure or the like.
        is_hidden = not any(new in part.lineage() for part in self.changed)
        # Loading a loader's spent iterator would move the start of its sampler's next pass.
        is_spent = is_ours and is_a(obj, libraries.LOADER_ITERATOR)
        if not (is_listed or is_replayed or is_spent) and (
            lost or (is_hidden and new.parent is None)
        ):
            with suppress(Exception):  # The program never asked for it to be saved.
                self._record(new, "state_dict", self._plain(new, obj.state_dict()))
        self._lost = [
            e for e in self._lost if new not in e[0].lineage() or not objects.is_iterable(e[2])
        ]
        is_resting = is_ours or (objects.has_passes(obj) and not loaders.is_under_way(obj))
        self._record(new, "exact" if is_resting and not lost else "loaded last", True)

    def _inside(self, outer: Part) -> Iterator[Part]:
        return (part for part in self._now.parts.values() if outer in part.lineage())

    def _record(self, new: Part, action: str, value: Any) -> None:
        if value is not _MISSING:
            self.records.append({"path": self._old[new].path(), "do": action, "value": value})

    def _limit(self, owner: Part) -> int | None:
        return _MOST_DATA if owner.is_sampled else None

    def _plain(self, owner: Part, value: Any) -> Node:
        try:
            return self._snapshot.attempt(lambda: self._snapshot.add(value), self._limit(owner))
        except Unsupported:
            self._lost.append((owner, owner.name(), None))
            return _MISSING

    def _node(self, owner: Part, value: Any) -> Node:
        snapshot = self._snapshot
        try:
            return snapshot.attempt(lambda: snapshot.add(value, self._refer), self._limit(owner))
        except Unsupported:
            return _MISSING

    def _refer(self, value: Any) -> Node:
        """The node for what only the program has, or None for what a snapshot can build."""
        cls = type(value)
        if issubclass(cls, enum.Enum):
            if value.name not in cls.__members__:  # Several flags, or none.
                raise Unsupported(cls.__name__)
            return {"type": "member", "class": class_name(cls), "name": value.name}
        if libraries.is_constant(value):
            return None
        if (new := self._now.parts.get(id(value))) is None:
            new = Part(value, cls, parts.kind_of(value), None, "", False)
        if (old := self._old.get(new)) is None and new.kind is Kind.INERT:
            old = next((p for p in self._before.parts.values() if p.cls is cls), None)
            old = old if is_a(value, "torch.device") else None
        if old is not None:
            self._referred.add(new)
            return {"type": "reference", "path": old.path()}
        if new.kind is not Kind.OBJECT:
            return None
        # A file may name no class but those that the program's state has already.
        if cls not in self._classes or not isinstance(state := _pickled(value), dict):
            raise Unsupported(cls.__name__)
        attributes = self._snapshot.add(dict(state), self._refer)
        return {"type": "instance", "class": class_name(cls), "attributes": attributes}


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _state_of(generator: Any) -> Any:
    access = generators.of(generator)
    return access and access.get()


def _pickled(obj: Any) -> Any:
    """Its attributes, as its `__setstate__` wants them if it has one."""
    if not hasattr(type(obj), "__setstate__"):
        return libraries.attributes(obj)
    try:
        return obj.__getstate__()
    except Exception:  # It refuses to be copied.
        return None


def _is_same(new: Part, old: Part) -> bool:
    """For two parts with the same id."""
    if (new.cls, new.kind) != (old.cls, old.kind):
        return False
    if new.kind is Kind.OPAQUE:
        return bool(new.digest == old.digest)
    if new.kind is Kind.ARRAY and (new.cls.__module__ == "numpy" or is_a(new.value, PARAMETER)):
        return old.origin is not None and memory.span(new.value) == old.origin.span
    if issubclass(new.cls, tuple | frozenset):
        # It cannot be edited to match, so it must hold the very same objects.
        return bool(new.digest == old.digest)
    return old.weak is None or old.weak() is new.value


def _digest(part: Part, snapshot: Snapshot) -> int | None:
    """None for an array that is saved in any case."""
    if part.is_data:
        is_read = part.value.nbytes <= parts.SMALL or not part.is_sampled
        return digests.of_array(part.value) if is_read else digests.of_sample(part.value)
    if part.value.nbytes <= parts.SMALL or snapshot.covers(part.value):
        return None
    return digests.of_array(part.value)


def _is_used_up(value: Any) -> bool:
    """An iterator that a finished pass has left behind."""
    if hasattr(type(value), "gi_frame"):
        return value.gi_frame is None
    return (
        libraries.is_standard(value)
        and operator.length_hint(value, 1) == 0
        and hasattr(value, "__next__")
    )


def _is_opened_by_dataset(holder: Part, value: Any) -> bool:
    """An indexed dataset opens its file and finds its place in it, and will in a resumed run."""
    is_indexed = is_a(holder.value, DATASET) and not is_a(holder.value, ITERABLE_DATASET)
    return is_indexed and libraries.is_file(value)
