"""Runs each operator with its operands on the card, and makes room when it runs out of memory."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trimtab.devices import errors
from trimtab.errors import DoesNotFit
from trimtab.logs import log
from trimtab.pager import hooks, lists, oversize, settings
from trimtab.pager.effects import SideEffects
from trimtab.pager.hooks import ENGAGED, OFF, PAGER, WATCHING, Call
from trimtab.pager.host import HostFull, HostRoom
from trimtab.pager.operators import tensors_in
from trimtab.pager.pages import Page, over_host
from trimtab.pager.planner import Planner
from trimtab.pager.policy import Policy, thread
from trimtab.pager.table import Table
from trimtab.units import format_size

#: With nothing out and nothing evicted for this many seconds, the pager goes back to watching.
_QUIET = 5.0
#: A list operator runs in parts of about this share of the card.
_PART = 1 / 16

#: A page that an operator uses, its storage, and whether it is written.
Operand = tuple[Page, torch.UntypedStorage, bool]


class Pager:
    """One for the process. While it is engaged, operators are launched one at a time."""

    def __init__(self, limits: list[HostRoom], after_look: Callable[[], None]) -> None:
        #: Those that have asked for paging, each with whether that is for all threads.
        self.owners: dict[object, bool] = {}
        #: How many CUDA graphs are being captured.
        self.captures = 0
        self.on_cpu: list[str] = []
        self._after_look = after_look
        self.hooks = hooks.install(self._handle)
        self.table = Table(limits, self.hooks.is_in_use)
        self._lock = threading.RLock()
        self._has_searched = False
        settings.keep_algorithms(self._is_choosing_algorithm)

    @contextmanager
    def section(self) -> Iterator[None]:
        """For the pager's work outside an operator."""
        outer = self.hooks.exchange_place(PAGER)
        try:
            with self._lock, torch._C.DisableTorchFunction():
                self.table.bury_dead()
                yield
        finally:
            self.hooks.exchange_place(outer)

    def add_owner(self, owner: object, *, all_threads: bool) -> None:
        with self.section():
            self.owners[owner] = all_threads
            self.update_mode()

    def remove_owner(self, owner: object, *, bring_back: bool) -> None:
        with self.section():
            del self.owners[owner]
            if bring_back and not self.owners:
                for card in self.table.cards.values():
                    card.bring_back()
            self.update_mode()

    def update_mode(self) -> None:
        """Do as little as the owners and the pages that are out allow."""
        cards, now = self.table.cards.values(), time.monotonic()
        is_busy = self.captures or any(
            card.mover.out or (self.owners and card.is_pressed and now - card.evicted_at < _QUIET)
            for card in cards
        )
        mode = ENGAGED if is_busy else WATCHING if self.owners else OFF
        if mode == ENGAGED:
            self.engage()
            return
        for card in cards:
            if card.is_pressed:
                self._relax(card)
        if mode == OFF:
            self._has_searched = False
        self.hooks.set_mode(mode)

    def engage(self) -> None:
        if self.hooks.mode != ENGAGED:
            self.hooks.set_mode(ENGAGED)
            for storage, made_at in sorted(self.hooks.births(), key=lambda birth: birth[1]):
                self.table.page(storage, made_at)

    def press(self, device: int) -> Planner:
        """Get ready to move a card's pages."""
        self.engage()
        card = self.table.card(device)
        card.mover.note_stream()
        if not card.is_pressed:
            # Work may be running on streams that the pager has not seen.
            torch.cuda.synchronize(device)
            settings.expand_segments()
            card.is_pressed, card.evicted_at = True, time.monotonic()
            card.look()
            if card.room.unpaged > card.horizon and not self._has_searched:
                self._has_searched = True
                self.table.find_old_storages()
        return card

    def may_page(self) -> bool:
        policy = thread.policy
        if policy is not Policy.AS_PROCESS:
            return policy is not Policy.NEVER
        # Pages that are left out could not be used on a card that is full of the others.
        return any(self.owners.values()) or any(c.mover.out for c in self.table.cards.values())

    def relieve(self, error: BaseException, devices: Iterable[int], tries: int) -> bool:
        """Make room after `error`, more of it after more `tries`. Returns whether there is any."""
        freed = 0
        for device in devices:
            card = self.press(device)
            card.look()
            wanted = max(errors.requested_bytes(error) - max(0, card.free), card.horizon // 8)
            freed += card.evict(wanted << tries)
        if not errors.requested_bytes(error):  # A library has asked the driver, not the allocator.
            torch.cuda.empty_cache()
        return freed > 0

    def is_lack_of_memory(self, error: BaseException, device: int) -> bool:
        if isinstance(error, HostFull) or self.captures or not self.may_page():
            return False
        if errors.is_library_failure(error):
            return settings.is_nearly_full(device)
        return errors.is_gpu_out_of_memory(error)

    def empty_out(
        self, nbytes: int, device: torch.device
    ) -> tuple[torch.UntypedStorage, torch.Tensor]:
        card = self.press(device.index)
        host = card.mover.host_buffer(nbytes)
        card.mover.synchronize()  # The buffer's last page may still be in use.
        page = self.table.new_page(storage := over_host(host, nbytes, device.index))
        page.host, page.is_out, page.last = host, True, card.forecast.now
        self.table.add(page)
        card.note_growth(0)
        return storage, host.bytes(nbytes)

    def evict(self, page: Page, storage: torch.UntypedStorage) -> None:
        mover = self.press(page.device).mover
        if page in mover.resident and self.table.can_move(page):
            mover.evict(page, storage)

    def bring(self, page: Page, storage: torch.UntypedStorage) -> bool:
        """Have a page on the card, if room can be made. If not, it is used where it is."""
        card = self.table.cards[page.device]
        tries = 0
        while page in card.mover.out:
            if page.nbytes > card.room.reach:
                return False
            if self.may_page():
                card.make_room(page.nbytes)
            try:
                card.fetch(page)
            except RuntimeError as error:
                if not errors.is_gpu_out_of_memory(error):
                    raise
                if not (self.may_page() and self.relieve(error, [page.device], tries)):
                    return False
                tries += 1
        if page.block is not None:
            card.mover.settle(page, storage)
        return True

    def lend(self, storage: torch.UntypedStorage, *, fetch: bool) -> Page | None:
        """Get a storage ready for code that may read or write it unseen. Hold the page after."""
        page = self.table.page(storage)
        if page is not None:
            card = self.table.cards[page.device]
            if self.captures:
                page.fixed_by = "CUDA graphs"
            elif card.is_pressed:
                card.mover.note_stream()
                if fetch and not (page.holds or page.fixed_by):
                    self.bring(page, storage)
                card.mover.soil(page, storage)
                page.written = card.forecast.now
        return page

    def settle_all(self, card: Planner) -> None:
        """End all of a card's copies, and drop the host copies of its resident pages."""
        card.mover.note_stream()
        for page in list(card.mover.resident):
            if (storage := page.ref()) is not None:
                card.mover.soil(page, storage)

    def begin_capture(self) -> None:
        """A graph keeps the addresses that it is captured with, and nothing can move meanwhile."""
        with self.section():
            for card in self.table.cards.values():
                if card.is_pressed:
                    self.settle_all(card)
                    card.mover.synchronize()
            self.captures += 1
            self.engage()

    def end_capture(self) -> None:
        with self.section():
            self.captures -= 1
            self.update_mode()

    def _relax(self, card: Planner) -> None:
        self.settle_all(card)
        card.mover.release_copies()
        card.mover.collect()
        card.forecast.forget()
        card.is_pressed = False

    def _handle(self, call: Call, is_inner: bool) -> Any:
        with self._lock:
            self.table.bury_dead()
            self.table.operators += 1
            if self.captures:
                return self._capture(call)
            if not call.operator.is_collective:
                return self._run_inner(call) if is_inner else self._run_whole(call)
            for tensor in tensors_in(call.args):
                if page := self.lend(tensor.untyped_storage(), fetch=not is_inner):
                    page.fixed_by = "collectives"
        return self.hooks.launch(call)  # It may wait for another thread.

    def _capture(self, call: Call) -> Any:
        try:
            result = self.hooks.launch(call)
        except torch.OutOfMemoryError as error:
            error.add_note("trimtab cannot page while a CUDA graph is being captured.")
            raise
        for tensor in tensors_in([*call.args, *call.kwargs.values(), result]):
            self.lend(tensor.untyped_storage(), fetch=False)
        return result

    def _run_inner(self, call: Call) -> Any:
        """Its operands may be temporaries whose addresses the outer kernel has taken."""
        pages = [self.table.find(t.untyped_storage()) for t in tensors_in(call.args)]
        with _Holding([page for page in pages if page is not None]):
            return self._launch(call, [])

    def _run_whole(self, call: Call) -> Any:
        self.engage()
        if call.operator.is_listwise:
            card = self.table.card(oversize.result_device(call).index)
            if not card.room.reach:
                card.look()
            # A power of two, so that the parts stay the same as the room changes a little.
            parts = lists.parts(call, 1 << int(card.room.reach * _PART).bit_length() >> 1)
            if len(parts) > 1:
                results = [self._run(part) for part in parts]
                return None if results[0] is None else [x for each in results for x in each]
        return self._run(call)

    def _run(self, call: Call) -> Any:
        table, operator = self.table, call.operator
        table.bury_dead()
        operands, tensors = self._operands(call)
        pages = [page for page, _, _ in operands]
        device = pages[0].device if pages else self._device_of(call)
        card = table.cards.get(device)
        if not any(each.is_pressed for each in table.cards.values()):
            card = None
        elif card is None or not card.is_pressed or any(p.device != device for p in pages):
            card = [self.press(each) for each in {*(p.device for p in pages), device} if each >= 0]
            card = table.cards.get(device)
        if card is None:
            with _Holding(pages):
                result = self._launch(call, operands)
            self._adopt(result, operands)
            return result

        forecast = card.forecast
        card.mover.note_stream()
        own = [page for page in pages if page.device == device]
        like = forecast.begin(operator, own) if own else forecast.peek(operator)
        # A copy to the host may be from a bare pointer into some page, so it moves nothing.
        is_download = operator.is_copy and _is_to_host(call)
        wanted = [] if is_download else self._worth_fetching(operands, tensors, card)
        with _Holding(pages):
            if sum(tensors.values()) > card.room.reach and not is_download and self.may_page():
                result = self._run_oversize(call, operands, None)
            else:
                for page, storage, _ in wanted:
                    self.bring(page, storage)
                for page, storage, is_written in operands:
                    if is_written:
                        table.cards[page.device].mover.soil(page, storage)
                        page.written = forecast.now
                if not is_download and (own or like) and self.may_page():
                    self._make_way(card, like)
                result = self._launch(call, operands)
        made = [page for page in self._adopt(result, operands) if page.device == device]
        if made and not own:
            like = forecast.begin(operator, own)
        if made:
            forecast.end(made, like)
        if card.room.is_stale():
            card.look()
            self._after_look()
            self.update_mode()
        return result

    def _make_way(self, card: Planner, like: Any) -> None:
        need = 0 if like is None else like.need + sum(page.nbytes for page in like.made)
        card.make_room(need)
        card.room.unpaged += need  # So that fetching ahead leaves it free.
        try:
            card.plan()
        finally:
            card.room.unpaged = max(0, card.room.unpaged - need)

    def _operands(self, call: Call) -> tuple[list[Operand], dict[Page, int]]:
        """Also how many bytes of each page the call's tensors cover."""
        found: dict[Page, Operand] = {}
        covered: dict[Page, int] = {}
        for place, is_written in call.operator.operands:
            for tensor in tensors_in(call.argument(place)):
                storage = tensor.untyped_storage()
                if (page := self.table.page(storage)) is not None:
                    if is_written or page not in found:
                        found[page] = page, storage, is_written
                    nbytes = tensor.numel() * tensor.element_size()
                    covered[page] = min(page.nbytes, covered.get(page, 0) + nbytes)
        return list(found.values()), covered

    def _worth_fetching(
        self, operands: list[Operand], covered: dict[Page, int], card: Planner
    ) -> list[Operand]:
        """A small slice of a big page, such as a batch of a data set, is used where it is."""
        return [
            (page, storage, is_written)
            for page, storage, is_written in operands
            if page.is_out
            and (page.nbytes < 2 * card.horizon or 8 * covered[page] > page.nbytes or page.block)
            and self.table.can_move(page)
        ]

    def _device_of(self, call: Call) -> int:
        device = oversize.result_device(call)
        return device.index if device.type == "cuda" else -1

    def _adopt(self, result: object, operands: list[Operand]) -> list[Page]:
        """Returns the pages that an operator has made."""
        table, made = self.table, []
        for page, storage, is_written in operands:
            if is_written and page.nbytes != storage.nbytes():
                table.page(storage)
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if table.find(storage) is None and (new := table.page(storage, time.monotonic_ns())):
                table.cards[new.device].note_growth(new.nbytes)
                made.append(new)
        return made

    def _launch(self, call: Call, operands: list[Operand]) -> Any:
        tries, effects = 0, None
        while True:
            try:
                if effects is None:
                    effects = SideEffects(call)
                return self.hooks.launch(call)
            except RuntimeError as error:
                devices = _devices(call)
                if not self.is_lack_of_memory(error, devices[0]):
                    raise
                if effects is not None:
                    effects.undo()
                if not self.relieve(error, devices, tries) and tries:
                    return self._run_oversize(call, operands, error)
                tries += 1

    def _run_oversize(self, call: Call, operands: list[Operand], error: Exception | None) -> Any:
        """Its operands, or those and its results, cannot be on the card together."""
        device = _devices(call)[0]
        card = self.press(device)
        wanted = errors.requested_bytes(error) if error else 0
        need = wanted + sum(page.nbytes for page, _, _ in operands)
        for page, storage, _ in operands:
            page.holds -= 1
            try:
                self.evict(page, storage)
            finally:
                page.holds += 1
        can_use_cpu = oversize.has_cpu_kernel(call)
        if need <= card.room.reach or not can_use_cpu:
            # The card can reach its operands where they are, and gives the same bits.
            effects, thread.may_degrade = SideEffects(call), True
            try:
                card.evict(card.mover.resident_bytes)
                return self.hooks.launch(call)
            except RuntimeError as again:
                if not self.is_lack_of_memory(again, device):
                    raise
                effects.undo()
                if not can_use_cpu or wanted < card.horizon:
                    card.look()
                    again.add_note(self.table.why_full(device))
                    raise
            finally:
                thread.may_degrade = False
        return self._run_on_cpu(call, card, need, wanted)

    def _run_on_cpu(self, call: Call, card: Planner, need: int, for_results: int) -> Any:
        name = call.operator.name
        if not call.operator.is_exact:
            why = (
                f"{name} needs {format_size(need)} at once, and the card has room for"
                f" {format_size(card.room.reach)}"
            )
            if thread.policy is Policy.PAGE_ON_GPU:
                raise DoesNotFit(why)
            if name not in self.on_cpu:
                self.on_cpu.append(name)
                log.warning("%s, so it runs on the CPU, which rounds differently", why)
        card.mover.arena.check_room(2 * for_results)
        for each in self.table.cards.values():
            each.mover.synchronize()
        return oversize.CpuRun(call, self._host_bytes, self.empty_out).run(self.hooks.launch)

    def _host_bytes(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        page = self.table.find(storage)
        if page is not None:
            self.table.cards[page.device].mover.soil(page, storage)
        if page is None or page.host is None:
            return None
        return page.host.bytes(page.nbytes)

    def _is_choosing_algorithm(self) -> bool:
        place = self.hooks.exchange_place(PAGER)
        self.hooks.exchange_place(place)
        is_paged = self.hooks.mode != OFF and not self.captures and self.may_page()
        return place == hooks.CONVOLUTION_KERNEL and is_paged and not thread.may_degrade


class _Holding:
    __slots__ = ("_pages",)

    def __init__(self, pages: list[Page]) -> None:
        self._pages = pages

    def __enter__(self) -> None:
        for page in self._pages:
            page.holds += 1

    def __exit__(self, *_: object) -> None:
        for page in self._pages:
            page.holds -= 1


def _devices(call: Call) -> list[int]:
    """The cards that a call may allocate on, that of its results first."""
    found = [oversize.result_device(call)]
    found += [tensor.device for tensor in tensors_in([*call.args, *call.kwargs.values()])]
    return list(dict.fromkeys(device.index for device in found if device.type == "cuda"))


def _is_to_host(call: Call) -> bool:
    device = call.args[0].device if len(call.args) > 1 else call.kwargs.get("device")
    return device is not None and device.type == "cpu"
