"""Runs an operator with its operands on the card, going on from it if it runs out of memory."""

import time
from collections.abc import Callable
from typing import Any

import torch

from trimtab.devices import errors
from trimtab.logs import log
from trimtab.pager import lists, oversize
from trimtab.pager.call import Call
from trimtab.pager.effects import SideEffects
from trimtab.pager.forecast import Step
from trimtab.pager.operators import tensors_in
from trimtab.pager.pager import Pager
from trimtab.pager.pages import Holding, Page
from trimtab.pager.planner import Planner
from trimtab.pager.policy import Policy, TooBig, mark_final, thread
from trimtab.units import format_size

#: A list operator runs in parts of about this share of the card.
_PART = 1 / 16


class Operand:
    """A page that an operator uses."""

    __slots__ = ("covered", "is_written", "may_grow", "page", "storage")

    def __init__(self, page: Page, storage: torch.UntypedStorage) -> None:
        self.page, self.storage, self.is_written = page, storage, False
        #: A storage can only grow while it is on the card.
        self.may_grow = False
        #: How many of its bytes the operator's tensors cover.
        self.covered = 0


class Runner:
    """Operators that come here are launched one at a time, whatever their threads."""

    def __init__(self, pager: Pager, after_review: Callable[[], None]) -> None:
        self._pager, self._table, self._after_review = pager, pager.table, after_review
        self._launch = pager.hooks.launch
        #: The card that was last used. An operator with no operands is expected there.
        self._latest: Planner | None = None

    def handle(self, call: Call, is_inner: bool) -> Any:
        pager = self._pager
        with pager.lock:
            self._table.bury_dead()
            self._table.operators += 1
            if pager.captures:
                return self._capture(call)
            if not call.operator.is_collective:
                return self._run_inner(call) if is_inner else self._run_in_parts(call)
            for tensor in tensors_in(call.args):
                if page := pager.lend(tensor.untyped_storage(), fetch=not is_inner):
                    page.fixed_by = "collectives"
        return self._launch(call)  # It may wait for another thread.

    def _capture(self, call: Call) -> Any:
        try:
            result = self._launch(call)
        except torch.OutOfMemoryError as error:
            error.add_note("trimtab cannot page while a CUDA graph is being captured.")
            raise
        for tensor in tensors_in([call.values(), result]):
            self._pager.lend(tensor.untyped_storage(), fetch=False)
        return result

    def _run_inner(self, call: Call) -> Any:
        """Its operands may be temporaries whose addresses the outer kernel has taken."""
        pages = [self._table.find(each.untyped_storage()) for each in tensors_in(call.values())]
        with Holding([page for page in pages if page is not None]):
            try:
                return self._attempt(call, [])
            except RuntimeError as error:
                mark_final(error)
                raise

    def _run_in_parts(self, call: Call) -> Any:
        self._pager.engage()
        if call.operator.is_listwise:
            card = self._table.card(call.devices()[0])
            if not card.room.reach:
                card.look()
            # A power of two, so that the parts stay the same as the room changes a little.
            parts = lists.parts(call, 1 << int(card.room.reach * _PART).bit_length() >> 1)
            if len(parts) > 1:
                results = [self._run(part) for part in parts]
                return None if results[0] is None else [x for each in results for x in each]
        return self._run(call)

    def _run(self, call: Call) -> Any:
        began, cards = time.perf_counter(), self._table.cards
        operands = self._operands(call)
        pages = [operand.page for operand in operands]
        is_pressed = any(card.is_pressed for card in cards.values())
        like = None
        if is_pressed and pages:
            for device in {page.device for page in pages}:
                self._pager.press(device)
            card = self._latest = cards[pages[0].device]
            own = [page for page in pages if page.device == pages[0].device]
            like = card.forecast.begin(call.operator, own)
        elif is_pressed and self._latest is not None:
            like = self._latest.forecast.peek(call.operator)
        if is_pressed and self._latest is not None and (pages or like):
            result = self._run_planned(call, operands, self._latest, like, began)
        else:
            with Holding(pages):
                result = self._attempt(call, operands)
        made = self._adopt(result, operands)
        if is_pressed:
            self._record(call, made, pages, like)
        return result

    def _run_planned(
        self, call: Call, operands: list[Operand], card: Planner, like: Step | None, began: float
    ) -> Any:
        """`like` is the earlier step that it matches."""
        # A copy to the host may be from a bare pointer into some page, so it moves nothing.
        may_move = not call.is_download()
        may_evict = may_move and self._pager.may_page()
        wanted = [each for each in operands if may_move and self._is_worth_fetching(each, card)]
        with Holding([operand.page for operand in operands]):
            covered = sum(each.covered for each in operands)
            if may_evict and covered > card.room.reach:
                self._pager.reclaim(card, covered)
            if may_evict and covered > card.room.reach:
                self._prepare(call, operands, [])
                return self._run_oversize(call, operands, 0)
            self._prepare(call, operands, wanted)
            if any(each.may_grow and each.page.is_out for each in operands):
                return self._run_oversize(call, operands, 0)
            if may_evict:
                card.mover.note_stream()
                card.plan(sum(page.nbytes for page in like.made) if like else 0)
            card.mover.note_delay(time.perf_counter() - began)
            return self._attempt(call, operands)

    def _record(self, call: Call, made: list[Page], used: list[Page], like: Step | None) -> None:
        if made:
            card = self._latest = self._pager.press(made[0].device)
            if not (used and used[0].device == made[0].device):
                like = card.forecast.begin(call.operator, [])
            card.forecast.end([page for page in made if page.device == made[0].device], like)
            for page in made:
                page.is_stream_known = True
        for card in list(self._table.cards.values()):
            if card.is_pressed and card.room.is_stale():
                with self._table.unless_broken(card):
                    card.review()
                self._after_review()
                self._pager.update_mode()

    def _operands(self, call: Call) -> list[Operand]:
        found: dict[Page, Operand] = {}
        for place, is_written in call.operator.operands:
            for tensor in tensors_in(call.argument(place)):
                storage = tensor.untyped_storage()
                if (page := self._table.page(storage)) is not None:
                    operand = found.get(page) or found.setdefault(page, Operand(page, storage))
                    operand.is_written |= is_written
                    operand.may_grow |= is_written and call.operator.may_grow(tensor)
                    operand.covered = min(page.nbytes, operand.covered + tensor.nbytes)
        return list(found.values())

    def _is_worth_fetching(self, operand: Operand, card: Planner) -> bool:
        """A small slice of a big page, such as a batch of a data set, is used where it is."""
        page = operand.page
        if not page.is_out:
            return False
        if operand.may_grow:  # That changes its address anyway.
            return not page.fixed_by
        is_slice = page.nbytes > 2 * card.horizon and 8 * operand.covered < page.nbytes
        return (page.block is not None or not is_slice) and self._table.can_move(page)

    def _prepare(self, call: Call, operands: list[Operand], wanted: list[Operand]) -> None:
        for operand in wanted:
            self._pager.bring(operand.page, operand.storage)
        for operand in operands:
            card = self._table.cards[operand.page.device]
            if operand.is_written:
                card.soil(operand.page, operand.storage)
            if operand.page.is_out and not call.operator.is_copy:
                card.mover.uploaded += operand.covered  # The kernel reads it over the bus.

    def _adopt(self, result: object, operands: list[Operand]) -> list[Page]:
        """Returns the pages that an operator has made."""
        table, made = self._table, []
        for operand in operands:
            if operand.is_written:
                table.page(operand.storage)  # It may have been resized.
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if table.find(storage) is None and (page := table.page(storage, time.monotonic_ns())):
                table.cards[page.device].note_growth(page.nbytes)
                made.append(page)
        return made

    def _attempt(self, call: Call, operands: list[Operand]) -> Any:
        tries, effects = 0, None
        while True:
            try:
                effects = effects or SideEffects(call)
                return self._launch(call)
            except RuntimeError as error:
                devices = call.devices()
                if not self._pager.can_relieve(error, devices[0]):
                    raise
                if effects is not None:
                    effects.undo()
                wanted = errors.requested_bytes(error)
                if not self._pager.relieve(error, devices, tries):
                    break
            tries += 1
        return self._run_oversize(call, operands, wanted)

    def _run_oversize(self, call: Call, operands: list[Operand], wanted: int) -> Any:
        """Its operands, and the `wanted` bytes that it asked for, are not on the card together."""
        pager, device = self._pager, call.devices()[0]
        card = pager.press(device)
        with Holding([operand.page for operand in operands], -1):
            for operand in operands:
                if not operand.may_grow:
                    pager.evict(operand.page, operand.storage)
        need = wanted + sum(operand.covered for operand in operands)
        can_use_cpu = oversize.has_cpu_kernel(call)
        can_stay = not any(each.may_grow and each.page.is_out for each in operands)
        if (need <= card.room.cap and can_stay) or not can_use_cpu:
            # The card can reach its operands where they are, and gives the same bits.
            card.evict(card.mover.resident_bytes)
            effects, thread.may_degrade = SideEffects(call), True
            try:
                return self._launch(call)
            except RuntimeError as error:
                if not pager.can_relieve(error, device):
                    raise
                effects.undo()
                if not can_use_cpu or wanted < card.horizon:
                    card.look()
                    error.add_note(self._table.why_full(device))
                    raise
            finally:
                thread.may_degrade = False
        return self._run_on_cpu(call, operands, wanted)

    def _run_on_cpu(self, call: Call, operands: list[Operand], wanted: int) -> Any:
        card = self._pager.press(call.devices()[0])
        if not call.operator.is_exact:
            need = wanted + sum(operand.covered for operand in operands)
            self._announce(call.operator.name, need, card.room.reach)
        card.mover.arena.check_room(2 * wanted)  # For the results, and their pages.
        for each in self._table.cards.values():
            each.mover.synchronize()
        return oversize.CpuRun(call, self._host_bytes, self._pager.empty_out).run(self._launch)

    def _announce(self, name: str, need: int, room: int) -> None:
        why = f"{name} needs {format_size(need)} at once, and the card has {format_size(room)}"
        if thread.policy is Policy.PAGE_ON_GPU:
            raise TooBig(why)
        if name not in self._pager.on_cpu:
            self._pager.on_cpu.append(name)
            log.warning("%s, so it runs on the CPU, which rounds differently", why)

    def _host_bytes(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        page = self._table.find(storage)
        if page is None or page.host is None or page.block is not None or not page.is_out:
            return None
        return page.host.bytes(page.nbytes)
