"""The way back from a GPU run that fails after its body has started.

Usually the host still has the old value, and the replica is simply dropped. A snapshot is needed
only for what is updated where its one valid copy lives.
"""

from typing import Any

from trimtab.backends.torch.copies import HOST
from trimtab.backends.torch.replica import Mirror, Rules, device_of
from trimtab.calls.handles import Store
from trimtab.devices.errors import clear_frames
from trimtab.errors import TrimtabError
from trimtab.lanes.attempt import Attempt
from trimtab.values.contents import Contents

#: Below this, a snapshot on the GPU itself costs next to nothing.
_CHEAP_BYTES = 1 << 20


class Rollback:
    def __init__(self, attempt: Attempt) -> None:
        """Take a snapshot if that is cheap, or if running out of memory is plausible."""
        run, layout = attempt.run, attempt.layout
        self._attempt = attempt
        #: The stores whose values are lost, each with why.
        self.damaged: dict[Store, BaseException] = {}
        #: Why the attempt cannot be undone.
        self._obstacle = layout.irreversible
        self._snapshot: Mirror | None = None
        self._strangers = attempt.strangers()
        exposed = _exposed(attempt)
        if not exposed:
            return
        gpu = device_of(run.device)
        cheap = Contents(exposed).movable_bytes(arrays=True) < _CHEAP_BYTES
        if not (cheap or run.plan.risky):
            self._obstacle = "no copy was kept, as earlier calls had left ample memory"
            return
        # A sole run is a retry, for which every byte of the card may count.
        place = gpu if cheap and not run.plan.sole else HOST
        # Waiting for a copy on the compute stream would be waiting for the run before.
        rules = Rules(place, "copy", lift=False, alias=False, await_uploads=place is HOST)
        self._snapshot = Mirror(exposed, rules, Rules(gpu, "copy", lift=False, alias=False))

    def after(self, error: BaseException, *, retry: bool, broken: bool) -> BaseException:
        """Mend what can be. Returns `error`, or another if a retry is wanted but would be wrong."""
        self._attempt.result = None
        obstacle = self._obstacle
        try:
            if retry and not obstacle:
                self._strangers.restore()
            if broken:
                # Its only copies are lost with it, and the core knows. Others were not touched.
                obstacle = self._attempt.layout.irreversible
            else:
                self._refresh_spoiled(error)
                if retry and self._snapshot is not None and not obstacle:
                    self._snapshot.write_back()
                    for store in self._attempt.resident:
                        store.changed()
        except Exception as second:
            clear_frames(second)
            obstacle = f"undoing it failed too ({second})"
            self.damaged.update(dict.fromkeys(self._attempt.spoiled, error))
        if self._attempt.committed:
            obstacle = "part of the update had already reached the caller's objects"
        return self._lose(error, obstacle) if retry and obstacle else error

    def _refresh_spoiled(self, error: BaseException) -> None:
        """Repair the replicas that the body should not have written."""
        run = self._attempt.run
        for store in self._attempt.spoiled:
            replica = store.replicas[run.device]
            if store.datum in run.plan.only_copies or replica.aliased:
                self.damaged[store] = error
            else:
                replica.refresh()
                store.changed()

    def _lose(self, error: BaseException, reason: str) -> BaseException:
        definition = self._attempt.call.definition
        names = ", ".join(f"`{name}`" for name in sorted(definition.options.updates))
        lost = TrimtabError(
            f"{definition.code.name}() was cut short while updating {names or 'nothing'}, and"
            f" cannot be run again, because {reason}. The update may be half applied, so"
            " that data is damaged. To have room kept for it, declare gpu_memory=."
            f" The cause: {error}"
        )
        lost.__cause__ = error
        for store, writes in self._attempt.layout.stores.items():
            if writes:
                self.damaged[store] = lost
        return lost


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
