"""An inline run of the commonest sort: it only reads, and takes models, tensors and scalars.

A like call has just been through an `Attempt`, and its handles' objects have not changed since, so
there is nothing to look into. This does what that attempt did, in a fifth of the time.
"""

from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import Opened, TiedToReplica
from trimtab.calls import stateful
from trimtab.calls.call import NO_HOLDINGS, Call, Layout
from trimtab.calls.handles import Handle
from trimtab.calls.store import Store
from trimtab.core.model import HOST, Run
from trimtab.lanes import body, guards, misplaced
from trimtab.values import tree
from trimtab.values.contents import Contents


def applies_to(layout: Layout) -> bool:
    """For a call of that sort. Loose tensors and optimisers in a handle need a `Guard`."""
    is_models = not any(store.whole.loose or store.whole.optimizers for store in layout.stores)
    return is_models and layout.holdings == NO_HOLDINGS and not (layout.in_place or layout.handoff)


class Repeat:
    __slots__ = ("opened", "spoiled")

    def __init__(self) -> None:
        #: As in an `Attempt`, for undoing it.
        self.opened: dict[Store, Opened] = {}
        self.spoiled: list[Store] = []

    def run(self, call: Call, run: Run) -> bool:
        """True if it has waited for its kernels, as fetching a tensor does."""
        device, backend = run.device, registry.gpu()
        #: What the body gets for each plain tensor, and the other way round, by id.
        lent: dict[int, Any] = {}
        originals: dict[int, Any] = {}
        values = list(call.values)
        #: (position, store, what reads its writes, that reading)
        watched: list[tuple[int, Any, Any, object]] = []
        for place, value in enumerate(values):
            if type(value) is Handle:
                store, own = value._store, value._object
                tracked = store.tracked
                if device != HOST:
                    if (opened := self.opened.get(store)) is None:
                        opened = store.resident.open(device, in_place=False, order="inline")  # type: ignore[union-attr]
                        self.opened[store] = opened
                        if opened.move is not None:
                            opened.move.start()
                    own, tracked = opened.twin(own), opened.tracked
                values[place], read = own, tracked.found.whole.marks.writes  # type: ignore[union-attr]
                watched.append((place, store, read, read()))
            elif id(value) in lent:
                values[place] = lent[id(value)]
            elif type(value) not in tree.SCALAR_TYPES:
                own, read = backend.lend(value, device)
                values[place] = lent[id(value)] = own
                originals[id(own)] = value
                watched.append((place, None, read, read()))
        function = (device != HOST and call.definition.code.cuda) or call.function
        try:
            result = body.run_body(call, run, function, values)
        except BaseException as error:
            self._check_writes(call, watched, raises=False)
            if device != HOST:
                call.arguments = call.scan(call.values)
                misplaced.explain(error, call, run)
            raise
        self._check_writes(call, watched, raises=True)
        for store in call.layout.stores:
            opened = self.opened.get(store)
            try:
                changed = opened.after_body(wrote=False) if opened else store.tracked.refresh()
            except TiedToReplica as error:
                call.arguments = call.scan(call.values)
                changed = bool(misplaced.tied_to_replica(error, call, run))
            stateful.note(store.whole, changed=changed)
        fetched = None
        if device != HOST and id(result) not in originals:
            fetched = backend.download(result, device)
        call.future._result = (
            _deliver(call, device, result, originals) if fetched is None else fetched
        )
        for opened in self.opened.values():
            if opened.move is not None:
                opened.close(home=False)
        return fetched is not None

    def _check_writes(self, call: Call, watched: list[Any], *, raises: bool) -> None:
        for place, store, read, before in watched:
            if read() != before:
                self.spoiled += [store] * (store is not None)
                if raises:
                    role = call.definition.roles(len(call.values), call.keywords)[place]
                    raise guards.complaint(call.definition.code.name, role.name)


def _deliver(call: Call, device: int, result: Any, originals: dict[int, Any]) -> Any:
    if type(result) in tree.SCALAR_TYPES:
        return result
    guards.check_no_autograd(call.definition.code.name, Contents(result))
    if device == HOST:
        result = tree.substitute(result, lambda leaf, _: originals.get(id(leaf), leaf))
    else:
        home = call.layout.home
        result = registry.gpu().fetch(result, home, "inline", alias=False, known=originals)
    return body.detached(result, call.layout.stores)
