"""The state as a loop began, which tells each later snapshot what the loop has done to it."""

import weakref
from typing import Any

from trimtab.checkpoints import memory, objects
from trimtab.checkpoints.capture import Place, Snapshot, place_text
from trimtab.checkpoints.file import Node
from trimtab.errors import UsageError


class Start:
    """What the state held when the loop began, which is what a resumed run will have."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._kinds = {place: access.kind for place, access in snapshot.objects.items()}
        self._fixed = snapshot.fixed
        self._generators = {place: value for _, place, value in snapshot.generators}
        self.arrays = weakref.WeakValueDictionary({id(a): a for _, _, a in snapshot.exposed})
        self.places = {id(a): place for _, place, a in snapshot.exposed}
        self.origins = {
            id(array): memory.origin(place_text(place), array)
            for kind, place, array in snapshot.exposed
            if kind in ("array", "tensor")
        }
        dense = [a for kind, _, a in snapshot.exposed if kind in ("array", "tensor")]
        self.windows = memory.Windows([(self.origins[id(array)], array) for array in dense])

    def check(self, name: str, access: objects.Access, place: Place) -> None:
        """Refuse an object that a resumed run could not load, while that costs little work."""
        if self._kinds.get(place) != access.kind or self._fixed[place][0] != name:
            raise UsageError(
                f"{place_text(place)} is {access.kind} that was not there when the loop began, so a"
                " resumed run would have nothing to load it into; create it before the loop, or"
                " keep its contents as plain values"
            )

    def check_parameters(self, snapshot: Snapshot) -> None:
        """An optimiser's parameter may change its shape only if restoring gives it that shape."""
        for place, access in snapshot.objects.items():
            if not access.signature or (first := self._fixed[place][1]) == access.signature:
                continue
            if first.keys() == access.signature.keys():
                pairs = zip(first, objects.parameters(access.owner), strict=True)
                if all(
                    snapshot.covers(p) for key, p in pairs if first[key] != access.signature[key]
                ):
                    continue
            raise UsageError(
                f"{place_text(place)} has other parameters than when the loop began, so a resumed"
                " run could not load it; give it all of them before the loop, and hold some back"
                " with requires_grad_(False)"
            )

    def trace(self, generators: list[tuple[Node, Place, Any]]) -> None:
        """Note which generators the loop has moved, and which have none to be restored into."""
        places = {id(value): place for place, value in self._generators.items()}
        held = {id(value) for _, _, value in generators}
        for node, place, value in generators:
            old = self._generators.get(place)
            if id(value) in places:
                if old is not value:
                    node["from"] = place_text(places[id(value)])
            elif (
                type(old) is not type(value)
                or self._kinds[place] != node["kind"]
                or id(old) in held
            ):
                node["new"] = True
