"""Makes the changes that `changes.py` recorded to the objects of a resumed run."""

import enum
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from trimtab.checkpoints import digests, generators, libraries, loaders, parts
from trimtab.checkpoints.changes import Baseline, class_name
from trimtab.checkpoints.file import Node
from trimtab.checkpoints.parts import Kind, Part
from trimtab.checkpoints.restore import Restorer
from trimtab.logs import log

#: The kinds of part that each action is for.
_KINDS = {
    **dict.fromkeys(("set", "drop"), (Kind.OBJECT, Kind.ARRAY)),
    **dict.fromkeys(("loader", "exact", "unloaded", "state_dict", "loaded last"), (Kind.OBJECT,)),
    **dict.fromkeys(("array", "rebind", "digest"), (Kind.ARRAY,)),
    "contents": (Kind.CONTAINER,),
    "generator": (Kind.GENERATOR,),
    "scaler": (Kind.INERT,),
}


class Edits:
    """Its steps go around the objects' own `load_state_dict`: `reshape`, `build`, and `finish`."""

    def __init__(self, baseline: Baseline, records: list[dict[str, Any]], restorer: Restorer):
        self._survey, self._restorer = baseline.survey, restorer
        self._records: list[tuple[Part, str, Any]] = []
        for record in records:
            part, action = self._survey.find(record["path"]), record["do"]
            if part is not None and part.kind in _KINDS[action]:
                self._records.append((part, action, record["value"]))
            elif action in ("set", "contents", "rebind", "generator"):
                log.warning("%s is gone, so it is not restored", "".join(record["path"]))
        restorer.unloaded.update(id(p.value) for p, do, _ in self._records if do == "unloaded")
        self._loaded_last = {part for part, do, _ in self._records if do == "loaded last"}
        self._first: list[Callable[[], object]] = []
        self._then: list[Callable[[], object]] = []
        self._seeks: list[Callable[[], object]] = []

    def reshape(self) -> None:
        """Give modules what their `state_dict` has, and set what loading is to overrule."""
        for handle in self._survey.handles:
            handle.get()  # Its copies on the cards would be out of date.
        for part, action, value in self._records:
            if action == "rebind":
                self._restorer.rebind(part.value, value)
            for key in self._early(part, value) if action in ("set", "drop") else ():
                old = _value(part.slots.get(key))
                undo = partial(parts.put, part.value, key, old)
                self._restorer.undo.append(
                    undo if key in part.slots else partial(parts.drop, part.value, key)
                )
                if action == "set":
                    parts.put(part.value, key, self._new(value[key], old))
                else:
                    parts.drop(part.value, key)

    def build(self) -> None:
        """The last step that may fail on what the file holds. It edits nothing."""
        for part, action, value in self._records:
            obj = part.value
            match action:
                case "set":
                    for key in self._late(part, value):
                        new = self._new(value[key], _value(part.slots.get(key)))
                        self._then.append(partial(parts.put, obj, key, new))
                case "drop":
                    self._then += [partial(parts.drop, obj, key) for key in self._late(part, value)]
                case "contents":
                    keys, values = self._new(value, [[], list(parts.contents(obj)[1])])
                    self._then.append(partial(parts.refill, obj, keys, values))
                case "array":
                    self._then += self._restorer.refill(obj, value)
                case "digest" if digests.of_array(obj) != value:
                    log.warning(
                        "%s is not what it was when the checkpoint was saved, and was left out"
                        " since the loop did not change it; seed it, or put it in state",
                        part.name(),
                    )
                case "generator" if generator := generators.of(obj):
                    put = partial(generator.set, self._restorer.value(value))
                    self._restorer.generators.append(put)
                case "loader":
                    saved = dict(self._restorer.value(value))
                    self._first.append(partial(loaders.prepare, obj, saved))
                    if saved.keys() - {"loaded"}:
                        self._first.append(partial(self._revert, part))
                    inside = [each.value for each in self._inside(part)]
                    self._seeks.append(partial(loaders.seek, obj, saved, inside))
                case "state_dict" | "scaler":
                    self._first.append(partial(obj.load_state_dict, self._restorer.value(value)))
                case "exact":
                    self._first.append(partial(self._revert, part))

    def finish(self) -> None:
        for steps in (self._first, self._then, self._seeks):
            for step in steps:
                step()
            steps.clear()  # A loader that is left to the collector is slow to stop its workers.

    def _early(self, part: Part, keys: Iterable[str]) -> list[str]:
        is_overruled = not self._loaded_last.isdisjoint(part.lineage())
        return [key for key in keys if is_overruled or parts.is_registered(key)]

    def _late(self, part: Part, keys: Collection[str]) -> list[str]:
        early = self._early(part, keys)
        return [key for key in keys if key not in early]

    def _revert(self, iterable: Part) -> None:
        """Undo what loading did to its attributes. The saved changes are made afterwards."""
        for part in self._inside(iterable):
            if part.kind is Kind.OBJECT and not libraries.is_a(part.value, libraries.MODULE):
                for name, now in libraries.attributes(part.value).items():
                    key = f".{name}"
                    if key not in part.slots and libraries.is_constant(now):
                        parts.drop(part.value, key)
                    elif type(was := part.slots.get(key, part)) is not Part:
                        parts.put(part.value, key, was)

    def _inside(self, outer: Part) -> list[Part]:
        return [part for part in self._survey.parts.values() if outer in part.lineage()]

    def _new(self, node: Node, old: Any) -> Any:
        return self._restorer.new(node, old, self._resolve)

    def _resolve(self, node: Node) -> Any:
        if node["type"] == "reference":
            if (part := self._survey.find(node["path"])) is None:
                raise ValueError(f"it refers to {''.join(node['path'])}, which is gone")
            return part.value
        cls = self._class(node["class"], is_enum=node["type"] == "member")
        if node["type"] == "member":
            return cls[node["name"]]
        obj, state = object.__new__(cls), self._new(node["attributes"], None)
        if hasattr(cls, "__setstate__"):
            obj.__setstate__(state)
        else:
            for name, value in state.items():
                parts.put(obj, f".{name}", value)
        return obj

    def _class(self, name: str, *, is_enum: bool) -> Any:
        """One that the state has already, or an enum of a module that is imported."""
        known = [part.cls for part in self._survey.parts.values() if part.kind is Kind.OBJECT]
        if is_enum:
            known = _subclasses(enum.Enum)
        for cls in reversed(known):
            if class_name(cls) == name:
                return cls
        raise ValueError(f"it holds an object of the class {name}, and the state has none")


def _subclasses(cls: Any) -> list[type]:
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]


def _value(slot: Any) -> Any:
    return slot.value if type(slot) is Part else slot
