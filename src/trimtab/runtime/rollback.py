"""The way back from an update that a lack of GPU memory cuts short.

Usually the host still has the old value, and the replica is simply dropped. A snapshot is needed
only for what is updated where its one valid copy lives.
"""

from typing import Any

from trimtab.devices.copies import HOST
from trimtab.runtime.attempt import Attempt
from trimtab.runtime.mirror import Mirror, Rules, device_of
from trimtab.runtime.survey import Survey

#: Below this, a snapshot on the GPU itself costs next to nothing.
_CHEAP_BYTES = 1 << 20


class Rollback:
    def __init__(self, attempt: Attempt) -> None:
        """Take a snapshot if that is cheap, or if running out of memory is plausible."""
        run, layout = attempt.run, attempt.layout
        #: Why the attempt cannot be undone.
        self.obstacle = layout.irreversible
        self._snapshot: Mirror | None = None
        exposed = _exposed(attempt)
        if not exposed:
            return
        gpu = device_of(run.device)
        cheap = Survey(exposed).movable_bytes(arrays=True) < _CHEAP_BYTES
        if not (cheap or run.plan.risky):
            self.obstacle = "no copy was kept, as earlier calls had left ample memory"
            return
        # A sole run is a retry, for which every byte of the card may count.
        place = gpu if cheap and not run.plan.sole else HOST
        rules = Rules(place, "copy", lift=False, alias=False)
        self._snapshot = Mirror(exposed, rules, Rules(gpu, "copy", lift=False, alias=False))

    def restore(self) -> None:
        if self._snapshot is not None:
            self._snapshot.write_back()


def _exposed(attempt: Attempt) -> list[Any]:
    run = attempt.run
    exposed: list[Any] = []
    for store in attempt.resident:
        if attempt.layout.stores[store]:
            replica = store.replicas[run.device]
            exposed += replica.twins if store.datum in run.plan.only_copies else replica.aliased
    mirror = attempt.mirror
    if mirror is not None and mirror.aliased and attempt.call.definition.options.updates:
        writable = attempt.writable()
        exposed += [tensor for tensor in mirror.aliased if id(mirror.twin(tensor)) in writable]
    return exposed
