"""One run of a call's body: its arguments going in, and its results and updates coming out.

What the body updates, it gets itself, with its memory moved to the run's device. For what it only
reads it gets a replica, unless a copy would not behave as the original does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import (
    Buffers,
    Home,
    Move,
    NotSplittable,
    Opened,
    Order,
    Piece,
    Replica,
    TiedToReplica,
)
from trimtab.calls import stateful
from trimtab.calls.blocks import Blocks
from trimtab.calls.call import Argument, Call, Layout
from trimtab.calls.handles import Loan
from trimtab.calls.store import Store
from trimtab.core.model import HOST, Run
from trimtab.devices.errors import is_gpu_out_of_memory, is_host_out_of_memory
from trimtab.errors import DoesNotFit, UsageError
from trimtab.lanes import body, guards, misplaced, pins
from trimtab.lanes.base import Outbox
from trimtab.lanes.borrowing import Borrower
from trimtab.lanes.effects import Effects
from trimtab.lanes.visit import Visit
from trimtab.values import columns, split, tree
from trimtab.values.contents import NOTHING, Contents
from trimtab.values.tracked import Tracked

_LOST_TURN = (
    "reads a model that keeps state as it runs. Calls that were submitted before that showed have"
    " used copies of it side by side, and may each have missed the others' changes. Name it in"
    " updates= to have them take turns."
)
_SEES_PIECES = (
    "has a hook that keeps something outside the task, and it now runs once for each piece, on that"
    " piece's rows alone."
)
_AS_IT_IS = nullcontext()


class Attempt:
    """Call `stage`, `open`, `move`, `execute` and `deliver` in turn. `stage` touches nothing of the
    caller's, so it can be done ahead of time, and called off.
    """

    #: The plain arguments that it uses in place.
    moved: Move | None = None
    #: Copies of the plain arguments that it reads; and of the updated ones that hold NumPy arrays,
    #: which cannot move, and are written back.
    replica: Replica | None = None
    converted: Replica | None = None
    piece: Piece | None = None
    result: Any = None
    #: The caller's objects have had some of its updates, so it cannot be run again.
    committed = False
    #: Something to log about the state of a model that it read.
    warning: str | None = None
    effects: Effects | None = None

    def __init__(
        self, call: Call, run: Run, rows: slice | None = None, layout: Layout | None = None
    ) -> None:
        """A sample has `rows` and a `layout` that are not those of its run and its call."""
        code, layout = call.definition.code, layout or call.layout
        self.call, self.run, self.layout = call, run, layout
        self.arguments = call.arguments
        #: None if it is whole.
        self._rows = rows or (None if run.whole else slice(run.start, run.start + run.rows))
        self._variant = run.device != HOST and code.cuda is not None
        #: If it works on blocks, and not on views of its split arguments.
        self._visit: Visit | None = None
        #: If it works on whole files themselves.
        self._direct: Blocks | None = None
        if (blocks := layout.blocks) is not None and (self._rows or blocks.always):
            is_direct = layout.unsplittable or (blocks.is_direct and run.device == HOST)
            if is_direct and not (self._rows or self._variant or blocks.halo.periodic):
                self._direct = blocks
                if blocks.updated and run.device != HOST:
                    layout.irreversible = layout.irreversible or "it updates a file in place"
            else:
                self._visit = Visit(call, run, blocks, self._rows)
        self._is_cut = bool(self._rows or self._visit)
        self._function = code.cuda if self._variant and code.cuda else call.function
        resident = [use.datum for use in run.plan.resident]
        #: The stores that are on its GPU. The objects of the others are treated as plain.
        self.resident = [store for store in layout.stores if store.datum in resident]
        self.opened: dict[Store, Opened] = {}
        #: Stores that the body wrote to without saying so.
        self.spoiled: list[Store] = []
        self.buffers: list[Buffers] = []
        #: A piece computes its gradients on a copy of the model, even on the CPU.
        self._accumulates = () if run.whole else layout.accumulates
        self._moves = bool(
            run.device or self._accumulates or (layout.handoff and not layout.as_it_is)
        )
        self._order: Order = "inline" if run.plan.inline else "queue"
        #: For each argument: what the body gets, but for the handles in it, and what that holds.
        self._values: list[Any] = []
        self._contents: list[Contents] = []
        #: The models that it only reads, each with what shows whether it has changed them.
        self._read: list[tuple[Contents, Tracked, object]] = []
        self._made = NOTHING
        #: Its rows of memory-mapped files.
        self._mapped: list[Any] = []
        #: For its copies of columns: the parameter, and what tells whether the body changed one.
        self._columns: list[tuple[str, Callable[[], bool]]] = []

    def stage(self) -> None:
        """Cut the plain arguments, and copy their arrays to the run's device."""
        if self._moves and not self.run.plan.inline:
            if self.layout.handoff is not None:
                self.layout.handoff.wait()
            for store in self.layout.stores:
                store.wait_for_caller()
        for store, writes in self.layout.stores.items():
            if writes and self.run.device == HOST:
                store.unpin()  # A body that resizes a tensor frees its memory.
            if store.is_away and store not in self.resident:
                self._open(store, HOST)  # Another run is still reading it on a GPU.
        self._values = list(map(self._plain, self.arguments))
        if self._visit is not None:
            self._values = self._visit.take(self._values)
        elif self._direct is not None:
            self._values = self._direct.originals(self._values)
        elif self._rows:
            if self.run.device != HOST and self.call.layout.pins is None:
                pins.offer(self.call, self.run, self._values, arrays=self._variant)
            axes = [argument.role.axis for argument in self.arguments]
            self._values = split.cut_all(self._values, axes, self._rows)
        for argument, value in zip(self.arguments, self._values, strict=True):
            self._contents.append(argument.contents if value is argument.value else Contents(value))
            if self._is_cut and argument.role.axis is not None:
                contents = self._contents[-1]
                self._mapped += split.mapped(contents.arrays)
                made = (node for node in contents.foreign if id(node) not in argument.contents.seen)
                self._columns += [(argument.role.name, each) for each in columns.watch(made)]
        if self._moves:
            self._copy()

    def open(self) -> None:
        """Take up the handles that are on the run's GPU."""
        for store in self.resident:
            self._open(store, self.run.device)

    def move(self) -> None:
        """Put the memory of what it uses in place on the run's device."""
        for move in self._all_moves():
            move.start()

    def watch_effects(
        self, outbox: Outbox, *, skip: Collection[int] = (), captured: bool = False
    ) -> Effects | None:
        """Just before `execute`, if the run may be repeated. `Effects` has the options."""
        call, bodies, read, shared = self.call, self.layout.bodies, [], []
        for argument, contents in zip(self.arguments, self._contents, strict=True):
            if contents is not NOTHING and not argument.role.updates:
                read += [contents, *(self._held(handle)[1] for handle in contents.handles)]
                if contents is argument.contents and not (contents.modules or contents.leaves):
                    shared += [contents] * (not contents.handles)
        held = self.layout.holdings
        if captured or shared or held.collects or held.draws or any(c.foreign for c in read):
            before = bodies.started if bodies else 0

            def is_only_run() -> bool:
                is_only_piece = not bodies or (not bodies.running and bodies.started <= before + 1)
                return is_only_piece and outbox.is_alone(call)

            risky = captured or self.run.plan.risky or self.run.device == HOST
            self.effects = Effects(
                call, read, shared, is_only_run, risky=risky, skip=skip, captured=captured
            )
        return self.effects

    def undo_effects(self) -> str | None:
        """Before its rows run again. Returns a warning of what then happens twice."""
        left = None if self.effects is None else self.effects.undo(whole=self._rows is None)
        if left := left or self.layout.holdings.unseen:
            return f"runs again after an attempt that was cut short, so {left}."
        return None

    def execute(self, mode: AbstractContextManager[Any] = _AS_IT_IS) -> Contents:
        """Run the body, and check what it did. On a GPU, its kernels may still be running."""
        call, run, name = self.call, self.run, self.call.definition.code.name
        options = call.definition.options
        rows = self.layout.rows if self._rows is None else self._rows.stop - self._rows.start
        if self._accumulates:
            self._begin_piece(rows or 0)
        guard = guards.Guard(self.updated() if options.updates else [])
        values, borrowers = self._guarded(guard), self._borrowers()
        if self._visit is not None:
            values, rows = self._visit.for_body(values), self._visit.rows
        try:
            if self._rows is None:
                result = body.run_body(call, run, self._function, values)
            else:
                with self.layout.bodies or _AS_IT_IS, self.piece or _AS_IT_IS, mode:
                    result = body.run_body(call, run, self._function, values)
        except BaseException as error:
            self.spoiled = [store for store in guard.written() if store is not None]
            guards.explain_frozen(error, name, guard.frozen)
            if not (run.whole or is_gpu_out_of_memory(error)):
                split.explain_mismatch(error, name, run.rows, run.task.work.rows, [*options.split])
                if self._visit is not None:
                    self._visit.after_error(error)
            if run.device != HOST:
                misplaced.explain(error, call, run)
            raise
        if written := guard.written():
            self.spoiled = [store for store in written if store is not None]
            raise guards.complaint(name, next(iter(written.values())))
        for parameter, has_changed in self._columns:
            if has_changed():
                why = f"it changes `{parameter}`, of which a piece has only a copy"
                if self._may_start_again():
                    raise NotSplittable(why)
                # Some rows may have been updated, so it cannot start again.
                raise UsageError(f"{name}() was cut, but {why}; return the change instead")
        if self.piece is not None:
            self.piece.check()
        self.result = result = guard.release(result)
        made = self._made = NOTHING if type(result) in tree.SCALAR_TYPES else Contents(result)
        if call.definition.checked:
            guards.check_no_autograd(name, made)
        if self.layout.rows is not None:
            columns.wait(made.foreign)
            axis = next(iter(options.split.values()))
            if options.combine == "concat" or options.halo:
                split.check_result(result, axis, rows or 0, name, halo=bool(options.halo))
            elif isinstance(options.combine, str):
                split.check_addable(result, options.combine, name)
            if self._visit is not None:
                self.result = self._visit.after_body(result, axis)
        for borrower in borrowers:
            borrower.copy_borrowed()
        self._keep_state()
        if self._rows and self.effects and self.effects.has_collected():
            self.warning = self.warning or _SEES_PIECES
        # Or it would keep the sources of slices alive.
        self._made = made if made.all_arrays or made.foreign or made.modules else NOTHING
        return made

    def deliver(self) -> int:
        """Hand over the result, then bring the plain arguments home. Returns the result's size."""
        call, run, layout = self.call, self.run, self.layout
        result, self.result = self.result, None
        lent = self.lent()
        own_rows = [] if self._visit is None else self._visit.fetch()
        if self._moves and type(result) not in tree.SCALAR_TYPES:
            result = self._fetch(result, lent)
        if self.moved is not None or self.converted is not None:
            self._bring_home()
        if self._visit is not None:
            self.committed |= bool(own_rows)
            self._visit.finish(own_rows)
        elif self._direct is not None:
            self._direct.flush()
        for store, opened in self.opened.items():
            opened.close(home=store in lent)
        # Tensors that came from a GPU are copies already.
        shared = (s for s in layout.stores if self._made is not NOTHING or s not in self.resident)
        result = body.detached(result, [store for store in shared if store not in lent])
        if not run.whole:
            self._add_piece(result)
            return 0
        if layout.rows is not None and callable(call.definition.options.combine):
            return body.publish_combined(call, run, [result])
        if run.plan.inline:
            call.future._result = result  # No task can be waiting for it.
            return 0
        return body.publish(call, result)

    def abandon(self) -> None:
        """After a failure with no rollback. What was written stays, as in a plain call."""
        try:
            if self.moved is not None and self.moved.tracked.is_away:
                self.moved.finish()
        except Exception:
            assert self.moved is not None
            self.moved.undo()
        lent = self.lent()
        for store, opened in self.opened.items():
            if opened.is_new:
                opened.undo()  # It has not moved yet.
            opened.close(home=store in lent)

    def updated(self) -> list[Contents]:
        """All that the body may write to."""
        found = [c for a, c in zip(self.arguments, self._contents, strict=True) if a.role.updates]
        handles = [handle for contents in found for handle in contents.handles]
        return found + [self._held(handle)[1] for handle in handles]

    def lent(self) -> list[Store]:
        """The stores that stand for plain arguments."""
        handles = (h for argument in self.arguments for h in argument.contents.handles)
        return [handle._store for handle in handles if type(handle) is Loan]

    def compact(self) -> None:
        """Let go of what the slices in the result are slices of."""
        own = [move.tracked.whole.seen for move in self._all_moves()]

        def compacted(leaf: Any, kind: str) -> Any:
            is_made = kind is tree.TENSOR and not any(id(leaf) in seen for seen in own)
            return registry.gpu().compact(leaf) if is_made else leaf

        self.result = tree.substitute(self.result, compacted)

    def update_bytes(self) -> int:
        """After `execute` on a GPU: how much `deliver` will fetch to the host for its updates."""
        if self.piece is not None:
            return self.piece.nbytes
        native = sum(self.run.task.work.plain_native.values())
        updated = [v for a, v in zip(self.arguments, self._values, strict=True) if a.role.updates]
        return max(0, Contents(updated).native.get(self.run.device, 0) - native)

    def _may_start_again(self) -> bool:
        """Whole, and on the caller's own columns."""
        if self._visit is not None:
            return self._visit.give_up()
        options = self.call.definition.options
        return options.updates.isdisjoint(options.split)

    def _all_moves(self) -> list[Move]:
        moves = [opened.move for opened in self.opened.values()]
        return [move for move in (*moves, self.moved) if move is not None]

    def _open(self, store: Store, device: int) -> None:
        in_place = self.layout.stores[store] or store in self.layout.in_place
        order: Order = "inline" if self.run.plan.inline else "wait"
        self.opened[store] = store.on_gpus().open(device, in_place=in_place, order=order)

    def _plain(self, argument: Argument) -> Any:
        is_cut = self._is_cut and argument.role.axis is not None
        if argument.contents.handles and (is_cut or self._moves):
            return tree.substitute(argument.value, self._unless_resident)
        return argument.value

    def _unless_resident(self, leaf: Any, kind: str) -> Any:
        if kind is not tree.HANDLE or leaf._store in self.resident:
            return leaf
        opened = self.opened.get(leaf._store)
        return leaf._object if opened is None else opened.twin(leaf._object)

    def _copy(self) -> None:
        own: list[int] = []
        read: list[int] = []
        for index, (argument, contents) in enumerate(
            zip(self.arguments, self._contents, strict=True)
        ):
            if contents is NOTHING or (contents.handles and len(contents.seen) == 1):
                continue
            if self._is_in_place(argument) and index not in self._accumulates:
                own.append(index)
            elif contents.tensors or (self._variant and contents.arrays):
                read.append(index)
        keep: dict[int, Any] = {}
        if own:
            keep = self._prepare_move(own)
        if read:
            for index in read:
                if self._contents[index].modules:
                    keep |= {
                        id(part): part for part in self._contents[index].back_references.shared
                    }
            self.replica = self._replicate(read, keep)

    def _is_in_place(self, argument: Argument) -> bool:
        if self._visit is not None and argument.role.axis is not None:
            return False  # Only its own rows come back, and not to where they were read.
        if argument.role.updates or argument.in_place:
            return True
        return any(handle._store in self.layout.in_place for handle in argument.contents.handles)

    def _prepare_move(self, indices: list[int]) -> dict[int, Any]:
        """Returns what stands for each part of those arguments."""
        roots, with_arrays = [], []
        for index in indices:
            contents = self._contents[index]
            if self._variant and contents.arrays:
                with_arrays.append(index)
                loose = [leaf for leaf in contents.loose if tree.kind_of(leaf) is tree.TENSOR]
                roots += [*loose, *contents.modules, *contents.optimizers]
            else:
                roots.append(self._values[index])
        keep: dict[int, Any] = {}
        if roots:
            is_one = len(roots) == 1 and not with_arrays
            tracked = Tracked(roots, self._contents[indices[0]] if is_one else None)
            buffers = self._new_buffers()
            buffers.load([tracked.whole])
            self.moved = registry.gpu().move(tracked, buffers, self.layout.home)
            keep = dict(tracked.whole.seen)
        if with_arrays:
            self.converted = self._replicate(with_arrays, keep)
            keep = self.converted.seen
        return keep

    def _replicate(self, indices: list[int], keep: dict[int, Any]) -> Replica:
        roots = [self._values[index] for index in indices]
        replica = registry.gpu().replicate(roots, self._new_buffers(), keep)
        for index, twin in zip(indices, replica.twins, strict=True):
            original = self._contents[index]
            if original.modules and index not in self._accumulates:
                tracked = Tracked([twin])
                self._read.append((original, tracked, tracked.mark()))
                self._contents[index] = tracked.whole
            else:
                self._contents[index] = Contents(twin)
            self._values[index] = twin
        return replica

    def _new_buffers(self) -> Buffers:
        device, weights = self.run.device, self.layout.weights
        shared = None
        if self._accumulates and device != HOST and weights is not None:
            shared = weights.as_resident().buffers_on(device)
        elif self._rows and device == HOST and self.layout.handoff is not None:
            shared = self._downloaded()
        buffers = registry.gpu().buffers(
            device, self._order, arrays=self._variant, weights=shared, piece=bool(self._accumulates)
        )
        self.buffers.append(buffers)
        return buffers

    def _downloaded(self) -> Buffers:
        """The CPU runs one of a call's pieces at a time, so they can share these."""
        layout = self.call.layout
        if layout.downloaded is None:
            layout.downloaded = registry.gpu().buffers(HOST, "wait", arrays=False)
        pairs = zip(self.arguments, self._contents, strict=True)
        layout.downloaded.load(c for a, c in pairs if a.role.axis is None)
        return layout.downloaded

    def _begin_piece(self, rows: int) -> None:
        assert self.layout.gradients is not None and self.replica is not None
        twins = [self._values[index] for index in self._accumulates]
        self.piece = self.layout.gradients.piece(rows, self.replica, twins, Contents(twins))

    def _held(self, handle: Any) -> tuple[Any, Contents]:
        """What the body gets for a handle."""
        store = handle._store
        if (opened := self.opened.get(store)) is None:
            return handle._object, store.contents(handle._object)
        value = opened.twin(handle._object)
        return value, opened.tracked.found.roots[id(value)]

    def _guarded(self, guard: guards.Guard) -> list[Any]:
        checked, values = self.call.definition.checked, []
        for store, writes in self.layout.stores.items():
            if store not in self.opened and not (self._moves or self.run.plan.inline):
                store.tracked.refresh()
            if store not in self.opened and not (writes or self._moves) and store.whole.modules:
                self._read.append((store.whole, store.tracked, store.tracked.mark()))
        for argument, value, contents in zip(
            self.arguments, self._values, self._contents, strict=True
        ):
            name = argument.role.name
            watched = not (argument.role.updates or self.layout.aliased)

            def held(leaf: Any, kind: str, name: str = name, watched: bool = watched) -> Any:
                if kind is not tree.HANDLE:
                    return leaf
                own, parts = self._held(leaf)
                return guard.protect(name, own, parts, leaf._store) if watched else own

            if watched and checked and contents.modules and contents is argument.contents:
                tracked = Tracked([value], contents)
                self._read.append((contents, tracked, tracked.mark()))
            if watched and checked and (contents.loose or contents.tensors or contents.optimizers):
                value = guard.protect(name, value, contents)
            values.append(tree.substitute(value, held) if contents.handles else value)
        return values

    def _borrowers(self) -> list[Borrower]:
        writes, opened = self.layout.stores, self.opened.items()
        shared = [each.tracked for store, each in opened if not (writes[store] or each.move)]
        return [
            Borrower(each.tracked, shared) for store, each in opened if shared and writes[store]
        ]

    def _keep_state(self) -> None:
        """Note which of the models that it read have changed, and pass on what replicas have."""
        replica, any_changed = self.replica, False
        for original, tracked, before in self._read:
            tracked.refresh()
            any_changed |= (changed := tracked.mark() != before)
            self._note_state(original, changed, is_replica=replica is not None)
        if replica is not None and any_changed:
            if self.run.device != HOST:
                registry.gpu().finish(self.run.device)
            with self._unless_tied():
                replica.write_back(self.layout.home, arrays=False)
        for store, opened in self.opened.items():
            whole, wrote = store.whole, self.layout.stores[store]
            with self._unless_tied():
                changed = opened.after_body(wrote=wrote)
                if whole.modules and not wrote:
                    self._note_state(whole, changed, is_replica=opened.move is None)

    @contextmanager
    def _unless_tied(self) -> Iterator[None]:
        try:
            yield
        except TiedToReplica as error:
            self.warning = misplaced.tied_to_replica(error, self.call, self.run)

    def _note_state(self, model: Contents, changed: bool, *, is_replica: bool) -> None:
        stateful.note(model, changed=changed)
        if changed and is_replica and stateful.keeps_state(model) and not self.call.task.awaited:
            self.warning = _LOST_TURN

    def take_result(self) -> Any:
        """Before `deliver`, which then hands over None. Nothing here refers to it afterwards."""
        result, self.result, self._made = self.result, None, NOTHING
        return result

    def originals(self, lent: list[Store]) -> dict[int, Any]:
        """The parts of the plain arguments, by the ids of what the body got for them."""
        known: dict[int, Any] = {}
        moves = [self.moved, *(self.opened[store].move for store in lent if store in self.opened)]
        for move in moves:
            if move is not None:
                move.tracked.refresh()
                known |= move.tracked.whole.seen
        for replica in (self.replica, self.converted):
            if replica is not None:
                known |= replica.originals()
        for block in () if self._visit is None else self._visit.updated():
            known.pop(id(block), None)  # Its original is not brought up to date.
        return known

    def _fetch(self, result: Any, lent: list[Store]) -> Any:
        """An argument that is returned comes back as itself."""
        known, layout = self.originals(lent), self.layout
        handoff = None if self.run.plan.inline else layout.handoff
        home = Home(layout.destination, self._variant and layout.numpy, handoff)
        alias = all(store.private for store in self.resident)
        order: Order = "inline" if self.run.plan.inline else "wait"
        return registry.gpu().fetch(result, home, order, alias=alias, known=known)

    def _bring_home(self) -> None:
        self.committed = True
        with registry.gpu().overwriting() as overwrite:
            try:
                if self.converted is not None:
                    home = self.layout.home._replace(numpy=self.layout.numpy)
                    self.converted.write_back(home, arrays=True)
                if self.moved is not None:
                    self.moved.finish()
            except Exception:
                has_containers = self.converted is not None and any(
                    tree.kind_of(twin) is not tree.TENSOR for twin in self.converted.twins
                )
                self.committed = overwrite.has_begun or has_containers
                raise

    def _add_piece(self, result: Any) -> None:
        call, run, parts = self.call, self.run, self.layout.parts
        assert parts is not None
        try:
            with parts.lock, nullcontext() if call.modes is None else call.modes.applied():
                if self.piece is not None:
                    self.piece.collect()
                earlier = parts.total  # Its memory is another stream's, so it outlives the sum.
                parts.add(run.start, run.rows, result)
                body.settle(call, parts.total)
                del earlier
        except (MemoryError, RuntimeError) as error:
            if is_gpu_out_of_memory(error) or is_host_out_of_memory(error):
                name = call.definition.code.name  # Smaller pieces would not help.
                raise DoesNotFit(
                    f"the result of {name}() does not fit where it goes: {error}"
                ) from error
            raise
        split.forget_pages(self._mapped)
