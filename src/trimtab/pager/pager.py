"""The pager of the process: who wants it, how much it is doing, and how it makes room."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from trimtab.devices import errors
from trimtab.pager import settings
from trimtab.pager.hooks import CONVOLUTION_KERNEL, ENGAGED, OFF, WATCHING, Hooks
from trimtab.pager.host import HostRoom, is_host_full
from trimtab.pager.pages import Page, over_host
from trimtab.pager.planner import Planner
from trimtab.pager.policy import Policy, is_final, thread
from trimtab.pager.table import Table

_T = TypeVar("_T")
_C: Any = torch._C
_SELECT = _C.DispatchKey.BackendSelect
#: The program's modes, transforms and tracers, which must not see the pager's own operators.
_ABOVE_KERNELS = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_SELECT).add(_SELECT)
#: With nothing out and nothing evicted for this many seconds, the pager goes back to watching.
_QUIET = 5.0
#: The room that is asked for, for each byte that an operator needs.
_AMPLE = 1.25

#: Given a device, and the least and the best that its allocator should have, waits for a higher cap
#: if one is to be had. True if it has been raised.
MoreRoom = Callable[[int, int, int], bool]


class Pager:
    """Use it under `lock`, in the place PAGER, except where a method takes those itself."""

    def __init__(self, hooks: Hooks, limits: list[HostRoom]) -> None:
        self.hooks, self.lock = hooks, threading.RLock()
        self.table = Table(limits, hooks.is_in_use)
        #: Those that have asked for paging, each with whether that is for all threads.
        self.owners: dict[object, bool] = {}
        #: How many CUDA graphs are being captured.
        self.captures = 0
        #: The operators that have run on the CPU.
        self.on_cpu: list[str] = []
        self.more_room: MoreRoom | None = None
        self._has_searched = False
        settings.keep_algorithms(self._is_choosing_algorithm)

    @contextmanager
    def section(self) -> Iterator[None]:
        """For the pager's work outside an operator."""
        outer = self.hooks.enter()
        try:
            with self.lock, _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
                self.table.bury_dead()
                yield
        finally:
            self.hooks.leave(outer)

    def after_fork(self) -> None:
        """Another thread may have had the lock. If CUDA had started, the child cannot use it."""
        self.lock = threading.RLock()
        if torch.cuda._is_in_bad_fork():
            errors.never_free(vars(self.table).copy())  # Its host memory is not mapped here.
            self.table.clear()
            self.hooks.mode = OFF

    def add_owner(self, owner: object, *, all_threads: bool) -> None:
        with self.section():
            self.owners[owner] = all_threads
            if all_threads:  # For a task, it waits until memory runs out.
                settings.expand_segments()
            self.update_mode()

    def remove_owner(self, owner: object, *, bring_back: bool) -> None:
        with self.section():
            self.owners.pop(owner, None)
            if bring_back and not self.owners:
                for card in list(self.table.cards.values()):
                    with self.table.unless_broken(card):
                        card.bring_back()
            self.update_mode()

    def begin_capture(self) -> None:
        """A graph keeps the addresses that it is captured with, and nothing can move meanwhile."""
        with self.section():
            for card in self.table.cards.values():
                if card.is_pressed:
                    card.mover.settle_all()
                    card.mover.synchronize()
            self.captures += 1
            self.engage()

    def end_capture(self) -> None:
        with self.section():
            self.captures -= 1
            self.update_mode()

    def update_mode(self) -> None:
        """Do as little as the owners and the pages that are out allow."""
        pressed = [card for card in self.table.cards.values() if card.is_pressed]
        recently = time.monotonic() - _QUIET
        if self.captures or any(
            card.mover.out or (self.owners and card.evicted_at > recently) for card in pressed
        ):
            return
        for card in pressed:
            with self.table.unless_broken(card):
                card.relax()
        self._has_searched &= bool(self.owners)
        self.hooks.set_mode(WATCHING if self.owners else OFF)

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
        if thread.policy is not Policy.AS_PROCESS:
            return thread.policy is not Policy.NEVER
        # Pages that are left out could not be used on a card that is full of the others.
        cards = list(self.table.cards.values())
        return any(list(self.owners.values())) or any(card.mover.out for card in cards)

    def can_relieve(self, error: BaseException, device: int) -> bool:
        """Whether `error` is for lack of the card's memory, and this thread may answer it."""
        if is_host_full(error) or is_final(error) or self.captures or not self.may_page():
            return False
        if errors.is_library_failure(error):
            return settings.is_nearly_full(device)
        return errors.is_gpu_out_of_memory(error)

    def relieve(self, error: BaseException, devices: Iterable[int], tries: int) -> bool:
        """Make room after `error`, more of it after more `tries`. Returns whether to try again."""
        freed, wanted = 0, errors.requested_bytes(error)
        for device in devices:
            card = self.press(device)
            card.look()
            self.table.bury_dead()
            held = card.mover.resident_bytes + wanted
            try:
                evicted = card.evict(max(wanted - max(0, card.free), card.horizon // 8, 1) << tries)
            except torch.OutOfMemoryError:  # The host is full.
                if self.reclaim(card, held):
                    return True
                raise
            if tries and not evicted and self.reclaim(card, wanted):
                return True
            freed += evicted
        if not wanted:  # A library has asked the driver, and not the allocator.
            settings.empty_cache()
        return freed > 0 or not tries

    def reclaim(self, card: Planner, nbytes: int) -> bool:
        """Wait for memory that its job has given back, rather than fail or use the CPU for that."""
        best = max(card.room.cap, card.room.unpaged + card.mover.resident_bytes + nbytes) * _AMPLE
        if self.more_room is None or not self.more_room(card.mover.device, nbytes, int(best)):
            return False
        card.look()
        return True

    def shrink(self, device: int) -> bool:
        if self.captures:
            return False
        if settings.excess(device):
            settings.empty_cache()
        if settings.excess(device):
            card = self.press(device)
            card.look()
            card.shrink()
        elif device in self.table.cards:
            self.table.cards[device].look()
        return not settings.excess(device)

    def with_room(self, work: Callable[[], _T], device: int) -> _T:
        """Repeat `work` while it runs out of memory and more can be evicted. It needs no lock."""
        tries = 0
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not self.can_relieve(error, device):
                    raise
                with self.section():
                    if not self.relieve(error, [device], tries):
                        raise
            tries += 1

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

    def bring(self, page: Page, storage: torch.UntypedStorage) -> None:
        """Have a page on the card, if room can be made. If not, it is used where it is."""
        card = self.table.cards[page.device]
        if page in card.mover.out and page.nbytes <= card.room.reach:
            with suppress(torch.OutOfMemoryError):
                if self.may_page():
                    card.make_room(page.nbytes)
                    self.with_room(lambda: card.fetch(page), page.device)
                elif page.nbytes <= card.free:
                    card.fetch(page)
        if page.block is not None:
            card.mover.settle(page, storage)

    def lend(self, storage: torch.UntypedStorage, *, fetch: bool) -> Page | None:
        """Get a storage ready for code that may read or write it unseen. Hold the page after."""
        page = self.table.page(storage)
        if page is not None:
            card = self.table.cards[page.device]
            if self.captures:
                page.fixed_by = "CUDA graphs"
            elif card.is_pressed:
                card.mover.note_stream()
                if fetch and self.table.can_move(page):
                    self.bring(page, storage)
                card.soil(page, storage)
        return page

    def _is_choosing_algorithm(self) -> bool:
        is_paged = self.hooks.mode != OFF and not self.captures and self.may_page()
        return self.hooks.place() == CONVOLUTION_KERNEL and is_paged and not thread.may_degrade
