"""Works out from a call's arguments where it can run, what it would move, and how it can be cut."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

from trimtab.backends import registry
from trimtab.backends.base import Handoff, Home, device_name
from trimtab.calls import checks, holdings, sharing, splittable, stateful, streaming
from trimtab.calls.call import Argument, Bodies, Call, Layout
from trimtab.calls.handles import Loan
from trimtab.calls.store import Store
from trimtab.calls.verdicts import Verdict
from trimtab.core.costs import Family
from trimtab.core.model import HOST, ON_HOST, Datum, Use, Work
from trimtab.devices import activity
from trimtab.errors import DoesNotFit, UsageError
from trimtab.values import arrays, reachable, tree
from trimtab.values.contents import Contents
from trimtab.values.join import Joiner
from trimtab.values.tracked import Tracked


class Gpus(Protocol):
    def mask(self, on: str) -> int:
        """The GPUs that a task's `on` allows."""

    def describe(self) -> str:
        """In words, which there are."""


class Costs(Protocol):
    def family(self, code: str, name: str) -> Family: ...


def describe(call: Call, arguments: Sequence[Argument], gpus: Gpus, costs: Costs) -> Description:
    """Its stores are taken, and no future is left among `arguments`. The call is not changed."""
    description = Description(call, arguments)
    if call.definition.checked:
        description.work_out(gpus, costs)
    return description


def host_uses(layout: Layout) -> tuple[Use, ...]:
    if not layout.in_place:
        return tuple([store.uses[writes] for store, writes in layout.stores.items()])
    return tuple(_use(layout, store) for store in layout.stores)


def handoff(arguments: Sequence[Argument]) -> Handoff | None:
    """Marks the calling thread's streams, if any of the arguments live on a GPU."""
    devices = {d for a in arguments for contents in a.all_contents() for d in contents.native}
    return registry.gpu().handoff(devices) if devices else None


def _use(layout: Layout, store: Store, *, moves: bool = False, cut: bool = False) -> Use:
    in_place = store in layout.in_place
    writes = layout.stores[store] or in_place
    return Use(store.datum, writes, moves, cut, store.private, reads_in_place=in_place)


class Description:
    def __init__(self, call: Call, arguments: Sequence[Argument]) -> None:
        #: What the core is told.
        self.work = Work(ON_HOST, cpus=call.definition.options.cpus, quota=call.layout.quota)
        self.uses = host_uses(call.layout)
        #: What the lanes are told. Plain arguments that all pieces need are now in private stores.
        self.arguments = list(arguments)
        if call.definition.options.split:
            self.arguments = streaming.with_stand_ins(call, arguments, call.layout)
        self.layout = dataclasses.replace(call.layout, stores=dict(call.layout.stores))
        self.private_stores: list[Store] = []
        #: By topic.
        self.warnings: dict[str, str] = {}
        self._call, self._name = call, call.definition.code.name
        self._options = call.definition.options
        self._variant = call.definition.code.cuda is not None
        self._parts = [(a, contents) for a in self.arguments for contents in a.all_contents()]

    def work_out(self, gpus: Gpus, costs: Costs) -> None:
        call, options, layout, work = self._call, self._options, self.layout, self.work
        self._find_home()
        if options.updates:
            for argument, contents in self._parts:
                if argument.role.updates and contents.opaque:
                    layout.irreversible = f"`{argument.role.name}` holds {contents.opaque}"
            layout.aliased = checks.is_aliased(self.arguments, layout.stores)
        if options.split:
            layout.rows = splittable.count_rows(call, self.arguments)
        has_tensors = any(contents.tensors for _, contents in self._parts)
        work.movable = options.on != "cpu" and (call.definition.wants_gpu or has_tensors)
        work.is_host_code = not has_tensors
        if options.split or (work.movable and gpus.mask(options.on)):
            layout.holdings = holdings.survey(call, self.arguments)
        work.devices, work.serial = self._devices(gpus), bool(layout.in_place)
        layout.irreversible = layout.irreversible or layout.holdings.used_up
        if options.on != "cpu" and not has_tensors:
            self._warn_of_wrapped_model(gpus)
        self._find_family(costs)
        if layout.rows is not None and layout.rows > 1:
            self._allow_pieces(layout.rows)
        if layout.rows and (blocks := streaming.blocks_for(call, self.arguments, layout)):
            layout.blocks, work.halo = blocks, options.halo
            work.most_rows = streaming.most_rows(call, self.arguments, blocks.halo)
        if work.devices != ON_HOST:
            work.declared_bytes, work.wait = options.gpu_memory, options.wait
            work.numbers = numbers(call)
            self._allow_paging()
            if work.rows > 1:
                self._share_unsplit()
            self.uses = self._weigh() + self._share_weights()

    def _find_home(self) -> None:
        """Results go where the first tensor lives. A module's count only if there is no other."""
        layout = self.layout
        parts = [c for argument in self.arguments for c in argument.with_results().all_contents()]
        first = next((contents.loose[0] for contents in parts if contents.loose), None)
        layout.numpy = tree.kind_of(first) is tree.ARRAY
        if any(contents.native for contents in parts):
            devices = [c.loose_device for c in parts] + [c.first_device for c in parts]
            layout.destination = next(device for device in devices if device is not None)
            layout.numpy &= layout.destination == HOST
            layout.handoff = layout.handoff or handoff(self.arguments)

    def _devices(self, gpus: Gpus) -> int:
        layout, on = self.layout, self._options.on
        fixed = self._why_fixed()
        layout.as_it_is = fixed is not None
        if layout.aliased and layout.handoff is not None and not fixed:
            return self._where_they_live(gpus)
        if not self.work.movable:
            return ON_HOST
        allowed = gpus.mask(on)
        if not allowed:
            if on == "any":
                return ON_HOST
            raise DoesNotFit(f"{self._name}() has on={on!r}, but {gpus.describe()}")
        obstacle = fixed or self._obstacle()
        if on == "any":
            # An attempt on a GPU may fail halfway, so it needs updates that can be undone.
            stays = obstacle or layout.irreversible or self._would_use_up_in_vain()
            return ON_HOST if stays else ON_HOST | allowed
        if obstacle:
            raise UsageError(
                f"{self._name}() cannot run on a GPU, because {obstacle}; use on='any'"
            )
        return allowed

    def _would_use_up_in_vain(self) -> bool:
        """It gets one run, so a GPU is chosen only if that is likely to get to its end."""
        held = self.layout.holdings
        if held.used_up is None:
            return False
        if held.feeds_from_host:
            why = "and it does not put the items on tt.device()"
        elif not self._pages():
            why = "so it cannot be tried on a GPU without paging"
        else:
            return False
        self.warnings["moved"] = f"runs on the CPU, because {held.used_up}, {why}."
        return True

    def _pages(self) -> bool:
        return self._options.page and registry.gpu().pager.is_supported()

    def _why_fixed(self) -> str | None:
        """Why nothing may be moved for it, not even from a card to the host."""
        for argument, contents in self._parts:
            name = argument.role.name
            if contents.managed:
                return f"`{name}` holds {contents.managed}, and moves by itself"
            if argument.role.updates and self._has_history(contents):
                return (
                    f"`{name}` is to be updated, but was computed from tensors outside the task,"
                    " which its gradients could not reach from there"
                )
        return None

    def _has_history(self, contents: Contents) -> bool:
        """A module's own cached products of its weights are none."""
        updated = [c.seen for a, c in self._parts if a.role.updates]
        for tensor in contents.tensors:
            sources = arrays.of(tensor).sources(tensor)
            if any(not any(id(source) in seen for seen in updated) for source in sources):
                return True
        return any(map(arrays.is_computed, contents.loose))

    def _obstacle(self) -> str | None:
        layout = self.layout
        if layout.aliased:
            return "an array that it updates shares memory with another of its arguments"
        for argument, contents in self._parts:
            name, updates = argument.role.name, argument.role.updates
            if contents.immovable:
                return f"`{name}` holds {contents.immovable}"
            if updates and not all(array.flags.writeable for array in contents.arrays):
                return f"`{name}` is to be updated, but holds a read-only array"
            if self._variant and contents.unconvertible:
                return f"`{name}` holds {contents.unconvertible}, which its variant cannot be given"
            is_copied = contents is argument.contents and not (updates or argument.in_place)
            if is_copied and (why := stateful.why_in_place(contents, may_move=True)):
                return (
                    f"`{name}` cannot be copied, as it holds {why}, and is not the task's to move"
                )
        return layout.grounded

    def _where_they_live(self, gpus: Gpus) -> int:
        """Copies of overlapping views would not overlap, so the call must go to where they are."""
        parts, on = [contents for _, contents in self._parts], self._options.on
        cards = {device for contents in parts for device in contents.native}
        place = device_name(min(cards))
        is_all_there = len(cards) == 1 and not any(contents.has_host_tensors for contents in parts)
        if is_all_there and on in ("any", "gpu", place) and (mask := gpus.mask(place)):
            return mask
        raise UsageError(
            f"{self._name}() updates an array that shares memory with another of its arguments,"
            f" so it can run only where they live; put all its tensors on {place} and allow"
            " that device, or pass a copy"
        )

    def _warn_of_wrapped_model(self, gpus: Gpus) -> None:
        """With no tensor of the call's on a GPU, no error would show that a model stayed behind."""
        for argument, contents in self._parts:
            for holder in contents.foreign:
                if reachable.holds_host_model(holder) and gpus.mask("any"):
                    self.warnings["wrapped"] = (
                        f"leaves a model on the CPU: it is inside the {type(holder).__name__} in"
                        f" `{argument.role.name}`, which does not move. Pass the model as an"
                        " argument of its own, or use on='cpu'."
                    )

    def _find_family(self, costs: Costs) -> None:
        """Calls of one family differ only in the sizes of their arrays, or of their split ones."""
        call, work = self._call, self.work
        family = "" if call.modes is None else f"{call.modes} "
        if self._options.halo:
            family += f"halo {self._options.halo} {self._options.periodic} "
        for argument, contents in self._parts:
            family += contents.dtypes
            if self.layout.rows is not None and argument.role.axis is None:
                family += contents.shapes
            else:
                work.shape += contents.shapes
                work.size += contents.size
        if family or work.devices != ON_HOST or self._variant:
            work.family = costs.family(call.definition.code.fingerprint, family)

    def _allow_pieces(self, rows: int) -> None:
        layout, options = self.layout, self._options
        reason = splittable.why_not(self._call, self.arguments, aliased=layout.aliased)
        layout.unsplittable = reason or layout.holdings.unsplittable
        accumulates = splittable.accumulating(self.arguments)
        if accumulates and layout.unsplittable is None:
            layout.verdict = self._verdict()
            layout.unsplittable = layout.verdict.earlier_veto()
        if layout.unsplittable is None:
            self.work.rows = rows
            # What a sample changes can be put back only if no other piece runs beside it.
            self.work.serial = layout.takes_turns or bool(
                layout.verdict and layout.verdict.is_first
            )
            layout.parts = Joiner(options.combine, next(iter(options.split.values())), rows)
            layout.accumulates, layout.bodies = accumulates, Bodies()
            if accumulates:
                layout.gradients = registry.gpu().gradients(rows, mean=options.combine == "mean")

    def _verdict(self) -> Verdict:
        assert self.work.family is not None
        cut = [a.unwrapped() for a in self.arguments if a.role.axis is not None]
        rest = [a.unwrapped() for a in self.arguments if a.role.axis is None]
        bodies = [self._call.function, self._call.definition.code.cuda]
        return Verdict(self.work.family, self._options.combine, cut, [*bodies, *rest])

    def _allow_paging(self) -> None:
        work, options = self.work, self._options
        work.pages, held, task = self._pages(), self.layout.holdings, self._call.task
        # Beside a caller that runs on, or other calls, such state cannot be put back.
        is_shared = (held.collects or held.draws) and not (
            task.awaited and task.parent is None and activity.is_alone(self._call.thread)
        )
        work.has_effects = is_shared or held.unseen is not None
        work.updates, work.irreversible = bool(options.updates), bool(self.layout.irreversible)
        # A run that meets another's peak must be safe to repeat.
        changes = work.updates or work.has_effects or work.irreversible or work.serial
        # A task on handles is part of a graph, whose runs take turns.
        if work.rows == 1 and not (changes or task.awaited or task.uses):
            work.shares_card = sharing.is_self_contained(self._call, self.arguments)
        for argument, contents in self._parts:
            if work.rows == 1 or argument.role.axis is None:
                moved = [array.nbytes for array in contents.arrays] if self._variant else ()
                work.largest_bytes = max(work.largest_bytes, contents.largest_tensor_bytes, *moved)

    def _share_unsplit(self) -> None:
        """Put the plain arguments that every piece needs in a store, so that they move once."""
        shared = {
            index: a
            for index, a in enumerate(self.arguments)
            if a.role.axis is None
            and not (a.role.updates or a.in_place or a.contents.handles)
            and a.contents.movable_bytes(arrays=self._variant)
            and not self._is_updated(a.contents)
        }
        if not shared:
            return
        store = Store([argument.value for argument in shared.values()], private=True)
        whole = next(iter(shared.values())).contents if len(store.roots) == 1 else None
        store.take(moves_arrays=self._variant, whole=whole)
        self.private_stores.append(store)
        self.layout.stores[store] = False
        for index, argument in shared.items():
            self.arguments[index] = Argument.of(argument.role, Loan(argument.value, store))

    def _is_updated(self, contents: Contents) -> bool:
        """Whether it holds parts of an updated argument, as a list of parameters does."""
        return any(a.role.updates and contents.shares_tensors(c) for a, c in self._parts)

    def _share_weights(self) -> tuple[Use, ...]:
        """The same for a model that pieces add gradients to. A whole run has no use for this."""
        updated = [self.arguments[index] for index in self.layout.accumulates]
        if not updated:
            return ()
        sizes = {id(t): t.nbytes for a in updated for c in a.all_contents() for t in c.tensors}
        roots = [argument.unwrapped() for argument in updated]
        # It is not taken, since earlier tasks may still be changing a handle's object.
        store = self.layout.weights = Store(roots, private=True)
        home = Home(HOST, False, self.layout.handoff)
        store.resident = registry.gpu().resident(lambda: Tracked(roots), home, weights_only=True)
        store.datum = Datum(sum(sizes.values()))
        self.private_stores.append(store)
        return (Use(store.datum, writes=False, private=True, for_pieces=True),)

    def _weigh(self) -> tuple[Use, ...]:
        """Count the bytes that a GPU run moves, and say which stores stay there."""
        layout, work = self.layout, self.work
        staying = {store for store in layout.stores if store.can_stay(variant=self._variant)}
        # A piece starts from the host's copy of what it cuts, and of what it adds gradients to.
        cut = {
            handle._store
            for index, argument in enumerate(self.arguments)
            for handle in argument.contents.handles
            if argument.role.axis is not None or index in layout.accumulates
        }
        if layout.blocks is not None and layout.blocks.always:
            staying -= cut
        counted: set[tuple[int, bool]] = set()
        split_bytes = 0
        for index, argument in enumerate(self.arguments):
            is_split = argument.role.axis is not None
            for store, contents in argument.parts():
                if store in staying and store not in cut:
                    continue
                moved = contents.tensors + contents.gradients()
                for leaf in moved + (contents.arrays if self._variant else []):
                    if (id(leaf), is_split) in counted:
                        continue
                    counted.add((id(leaf), is_split))
                    nbytes, _, device, *_ = arrays.of(leaf).info(leaf)
                    if is_split:
                        split_bytes += nbytes
                    elif index not in layout.accumulates:
                        work.piece_bytes += nbytes
                    if store not in staying:
                        work.plain_bytes += nbytes
                        if device:
                            work.plain_native[device] = work.plain_native.get(device, 0) + nbytes
        work.row_bytes = math.ceil(split_bytes / work.rows)
        if self._options.periodic:
            work.plain_bytes += 2 * work.halo * work.row_bytes
        work.piece_bytes += min(2 * work.halo, work.rows) * work.row_bytes
        return tuple(_use(layout, s, moves=s in staying, cut=s in cut) for s in layout.stores)


def numbers(call: Call) -> dict[int, int | float]:
    """A greater one is no size, and may be too great for a float."""
    values = enumerate(call.values)
    return {i: n for i, n in values if type(n) in (int, float) and abs(n) < 1e300}
