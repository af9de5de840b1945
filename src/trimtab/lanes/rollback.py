"""The way back from a GPU run that fails after its body has started.

Objects that the run has moved get back the memory that they left, and their Python state. Only for
what is updated where its one valid copy lives must the elements be saved too.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import Checkpoint, Move, Opened
from trimtab.calls.store import Store
from trimtab.devices.errors import clear_frames
from trimtab.errors import TrimtabError
from trimtab.lanes import outside
from trimtab.lanes.attempt import Attempt
from trimtab.values import arrays, models, tree
from trimtab.values.contents import Contents
from trimtab.values.saved import Saved
from trimtab.values.snapshot import State
from trimtab.values.tracked import Tracked

#: Below this, saving the elements on the GPU itself costs next to nothing.
_CHEAP_BYTES = 1 << 20


@dataclass(slots=True)
class _Target:
    """Some objects that a run uses in place."""

    tracked: Tracked
    move: Move | None
    store: Store | None
    #: They were at home until this run.
    is_new: bool
    writes: bool
    saved: list[Saved | Checkpoint] = field(default_factory=list)

    def exposed_bytes(self, device: int) -> int:
        whole = self.tracked.whole
        if self.is_new or not self.writes:
            return whole.native.get(device, 0) if self.writes else 0
        return whole.tensor_bytes + (whole.tensor_bytes < _CHEAP_BYTES and whole.gradient_bytes())


class Rollback:
    """Make it before the attempt moves anything, and call `save_tensors` after."""

    def __init__(
        self, attempt: Attempt, reuse: list[Any] | None = None, *, is_sure: bool = False
    ) -> None:
        """`reuse` is kept from one like call to the next, for the memory that saving takes.

        `is_sure`: the pager will see the run to its end.
        """
        self._attempt, self._reuse = attempt, reuse
        #: The stores whose values are lost, each with why.
        self.damaged: dict[Store, BaseException] = {}
        #: Why the attempt cannot be undone.
        self._obstacle = attempt.layout.irreversible
        self._targets = _targets(attempt)
        self._outside: outside.Outside | None = None
        self._has_started = False
        run = attempt.run
        exposed = sum(target.exposed_bytes(run.device) for target in self._targets)
        self._saves_elements = exposed < _CHEAP_BYTES or (run.plan.risky and not is_sure)
        # A sole run is a retry, for which every byte of the card may count.
        self._to_host = exposed >= _CHEAP_BYTES or run.plan.sole
        if not self._saves_elements:
            why = "it was to be paged" if is_sure else "earlier calls had left ample memory"
            self._obstacle = f"no copy was kept, as {why}"
        for target in self._targets:
            if target.is_new or self._saves_elements:
                in_place = target.tracked.whole.all_arrays if target.writes else ()
                target.saved.append(Saved(target.tracked.state, in_place))

    def save_tensors(self) -> None:
        self._has_started = True
        for target in self._targets:
            if target.saved and target.writes:
                self._save(target, target.tracked.whole.tensors, self._reuse)
        if any(target.writes and target.saved for target in self._targets):
            self._save_outside()

    def forget(self) -> None:
        """The attempt has ended."""
        for target in self._targets:
            if target.move is not None:
                target.move.on_adoption = None

    def after(self, error: BaseException, *, retry: bool, broken: bool) -> BaseException:
        """Mend what can be. Returns `error`, or another if a retry is wanted but would be wrong."""
        attempt = self._attempt
        attempt.result = None
        self.forget()
        obstacle = self._obstacle if self._has_started else None
        if broken:
            # Its only copies are lost with it, and the core knows.
            obstacle = attempt.layout.irreversible
        if attempt.committed:
            obstacle = "part of the update had already reached the caller's objects"
        if self._outside is not None and not self._outside.can_restore():
            obstacle = "it had changed a tensor outside its arguments that was too big to save"
        undoes_all = retry and not obstacle
        try:
            self._undo(error, undoes_all=undoes_all, broken=broken)
        except Exception as second:
            clear_frames(second)
            obstacle = f"undoing it failed too ({second})"
            self.damaged.update(dict.fromkeys(attempt.spoiled, error))
        return self._lose(error, obstacle, broken=broken) if retry and obstacle else error

    def covers(self) -> Collection[int]:
        """The ids of the objects that it puts back, beyond the arguments' own parts."""
        return () if self._outside is None else self._outside.ids

    def can_undo(self) -> bool:
        return not self._obstacle

    def _undo(self, error: BaseException, *, undoes_all: bool, broken: bool) -> None:
        attempt, restoring = self._attempt, []
        lent = attempt.lent()
        for target in self._targets:
            # A handle keeps what a failed task wrote, as the object of a plain call would.
            is_kept = target.store is not None and target.writes and self._has_started
            has_ended = target.move is not None and self._has_started and not target.tracked.is_away
            if has_ended or (not undoes_all and (is_kept or not target.is_new)):
                continue
            if target.is_new and target.store is not None:
                attempt.opened[target.store].undo()
            elif target.is_new and target.move is not None:
                target.move.undo()
            if target.is_new or not broken:
                restoring += target.saved
        try:
            for saved in restoring:
                saved.restore()
            if undoes_all and self._outside is not None:
                self._outside.restore()
        finally:
            for store, opened in attempt.opened.items():
                self._close(store, opened, error, home=store in lent and not broken)

    def _close(self, store: Store, opened: Opened, error: BaseException, *, home: bool) -> None:
        attempt = self._attempt
        is_only, writes = store.datum in attempt.run.plan.only_copies, attempt.layout.stores[store]
        is_twin, is_native = opened.move is None, attempt.run.device in store.datum.native
        holds_updates = (
            is_only if is_twin and store.moves_arrays else not (is_twin or opened.is_new)
        )
        if store in attempt.spoiled and (holds_updates or is_native or store.kept):
            self.damaged[store] = error
        elif is_twin and not (writes or holds_updates):
            opened.undo()
        elif writes and not is_twin:
            opened.after_failure()
        opened.close(home=home)

    def _save(self, target: _Target, tensors: list[Any], reuse: list[Any] | None = None) -> None:
        def safe(tensor: Any) -> Any:
            memory = None if target.move is None else target.move.memory_left_by(tensor)
            is_left_out = not self._saves_elements and arrays.of(tensor).info(tensor).device
            return tensor if memory is None and is_left_out else memory

        if tensors:
            earlier = reuse.pop(0) if reuse else None
            where = safe if target.is_new else None
            saved = registry.gpu().checkpoint(tensors, where, to_host=self._to_host, reuse=earlier)
            target.saved.append(saved)
            if reuse is not None:
                reuse.append(saved)

    def _save_outside(self) -> None:
        targets = [target for target in self._targets if target.writes and target.saved]
        nodes = outside.find(self._attempt.call, [target.tracked.whole for target in targets])
        moves = [(target, target.move) for target in targets if target.move is not None]
        for target, move in moves:
            self._follow_optimizers(target, move, nodes)
        if nodes:
            adopted = Contents([states for _, move in moves for states, _ in move.adopted()]).seen
            nodes = [node for node in nodes if id(node) not in adopted]
            self._outside = outside.Outside(nodes, to_host=self._to_host)

    def _follow_optimizers(self, target: _Target, move: Move, nodes: list[Any]) -> None:
        """Their state moves with the parameters, and is saved as theirs is."""

        def save(states: list[Any], optimizer: Any) -> None:
            tables, contents = models.of(optimizer).tables(optimizer), Contents(states)
            target.saved.append(Saved(State([*tables, *contents.seen.values()]), ()))
            self._save(target, contents.tensors)

        for states, optimizer in move.adopted():
            save(states, optimizer)
        move.on_adoption = save
        for node in nodes:
            if tree.kind_of(node) is tree.STATEFUL and models.of(node).is_optimizer(node):
                move.adopt(node)

    def _lose(self, error: BaseException, reason: str, *, broken: bool) -> BaseException:
        definition = self._attempt.call.definition
        names = ", ".join(f"`{name}`" for name in sorted(definition.options.updates))
        doing = f" while updating {names}" if names else ""
        damage = " The update may be half applied, so that data is damaged." if names else ""
        advice = "" if broken else " To have room kept for it, declare gpu_memory=."
        lost = TrimtabError(
            f"{definition.code.name}() was cut short{doing}, and cannot be run again, because"
            f" {reason}.{damage}{advice} The cause: {error}"
        )
        lost.__cause__ = error
        for store, writes in self._attempt.layout.stores.items():
            if writes:
                self.damaged[store] = lost
        return lost


def _targets(attempt: Attempt) -> list[_Target]:
    targets = []
    for store, opened in attempt.opened.items():
        writes = attempt.layout.stores[store]
        # Twins that are written stand for NumPy arrays. While the host has those, they are safe.
        if opened.move is not None or (writes and store.datum in attempt.run.plan.only_copies):
            targets.append(_Target(opened.tracked, opened.move, store, opened.is_new, writes))
    if (move := attempt.moved) is not None:
        targets.append(_Target(move.tracked, move, None, is_new=True, writes=True))
    return targets
