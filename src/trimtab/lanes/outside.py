"""What a body can change beside the objects that it updates, and a retry must not change twice.

That is what those objects refer to, and what refers to them: a wrapper that warms up an optimiser,
say, or an average of the weights. No other run has these, unlike what `effects.py` covers.
"""

from typing import Any

from trimtab.backends import registry
from trimtab.calls.call import Call
from trimtab.calls.handles import REGISTRY
from trimtab.values import arrays, introspect, reachable, rewinding, tree
from trimtab.values.contents import Contents
from trimtab.values.saved import MOST_ARRAY_BYTES, Saved

#: Of their tensors, this much is saved; and up to this much, on the devices that they are on.
_MOST_BYTES, _FEW_BYTES = 64 << 20, 1 << 20


def find(call: Call, updated: list[Contents]) -> list[Any]:
    def is_own(node: Any) -> bool:
        return any(contents.holds(node) for contents in updated)

    hooks = [function for contents in updated for function in contents.functions]
    body = call.definition.code.cuda or call.function
    found = [value for function in (body, *hooks) for _, value in introspect.captured(function)]
    for argument in call.arguments:
        if not argument.role.updates:
            found += (*argument.contents.foreign, *argument.contents.functions)
    roots = [value for value in found if not is_own(value) and reachable.leads_to(value, is_own)]
    roots += [part for contents in updated for part in contents.foreign]
    return list(
        reachable.reach(roots, stop=lambda n: is_own(n) or REGISTRY.is_held(n), any_depth=True)
    )


class Outside:
    def __init__(self, nodes: list[Any], *, to_host: bool) -> None:
        small, big, room = [], [], _MOST_BYTES
        for tensor in (node for node in nodes if tree.kind_of(node) is tree.TENSOR):
            info = arrays.of(tensor).info(tensor)
            if info.obstacle is None and info.nbytes <= min(room, MOST_ARRAY_BYTES):
                small.append(tensor)
                room -= info.nbytes
            else:
                big.append(tensor)
        self._saved = Saved.of(nodes, tensors=False)
        self._positions = rewinding.Positions(nodes)
        #: Of the objects that it covers.
        self.ids = set(map(id, nodes))
        to_host |= _MOST_BYTES - room >= _FEW_BYTES
        self._tensors = registry.gpu().checkpoint(small, None, to_host=to_host, reuse=None)
        self._unsaved = arrays.of(big[0]).marks(big) if big else None
        self._writes = self._unsaved and self._unsaved.writes()

    def can_restore(self) -> bool:
        """False if a tensor that was too big to save has been written."""
        return self._unsaved is None or self._unsaved.writes() == self._writes

    def restore(self) -> None:
        self._saved.restore()
        self._positions.restore()
        self._tensors.restore()
