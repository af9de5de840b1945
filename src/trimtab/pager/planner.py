"""Decides which of one card's pages to evict, to write back ahead, and to fetch ahead."""

import operator
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch

from trimtab.devices import errors
from trimtab.pager import settings
from trimtab.pager.forecast import Forecast
from trimtab.pager.host import HostRoom, is_host_full
from trimtab.pager.moves import Mover
from trimtab.pager.pages import Page
from trimtab.pager.room import Room

#: As shares of the card: how much is kept free or clean, and how much is fetched before its use.
#: Each byte that is on the card early is one more to upload in each period.
_HORIZON, _EARLY = 1 / 8, 1 / 32
#: A clean page is evicted as if it were needed this much later, since it need not be copied.
_CLEAN = 1.3
#: A kernel that the pager cannot see may be about to write a page that is only this many steps old.
_YOUNG = 4
_LAST_USE = operator.attrgetter("last")
_GOLDEN = (5**0.5 - 1) / 2
#: How many of the best victims are searched for a cheaper one, and how late it must be beside them.
_SEARCHED, _ALIKE = 32, 0.6
#: What the allocator takes for each byte of a program's peak, with scratch and fragmentation.
_FRAGMENTED = 1.1


class Planner:
    def __init__(
        self, device: int, limits: list[HostRoom], can_move: Callable[[Page], bool]
    ) -> None:
        self.mover, self.room, self.forecast = Mover(device, limits), Room(device), Forecast()
        #: Whether it has run out of room, and the `time.monotonic` of the latest eviction.
        self.is_pressed = False
        self.evicted_at = 0.0
        #: The most memory that the program has had at once, on the card and off it.
        self.peak = 0
        self._can_move = can_move
        #: What the operator about to be launched will need for its results.
        self._promised = 0
        #: Pages to evict, the best last; the step that they were ranked at; bytes taken since.
        self._victims: list[Page] = []
        self._ranked_at = self._taken = 0
        #: The first earlier step whose operands have not all been sent for, since that jump.
        self._scanned = self._jumps = 0
        #: The step and size of each page that was fetched for a step still to come.
        self._early: deque[tuple[int, int]] = deque()
        #: How many pages of each size have been given a share.
        self._shared_out: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.room.for_pages - self.mover.resident_bytes - self._promised

    @property
    def horizon(self) -> int:
        return int(self.room.reach * _HORIZON)

    @property
    def needed(self) -> int:
        """What the allocator would need for nothing to be paged, or 0 if nothing was."""
        return int(self.peak * _FRAGMENTED) if self.mover.peak_out else 0

    def look(self) -> None:
        self.mover.collect()
        self.room.look(self.mover.resident_bytes)

    def review(self) -> None:
        """Follow the card's other users. It comes between operators."""
        self.look()
        self.room.adjust_slack(self.mover.uploaded, is_steady=self.forecast.cursor is not None)
        if self.room.is_crowded and self.mover.out:
            self.make_room(0)
            settings.empty_cache()

    def shrink(self) -> None:
        """Evict down to a cap that has been lowered, and let the driver have the memory."""
        self.make_room(0)
        with suppress(torch.OutOfMemoryError):  # The host may be full.
            while True:
                self.mover.synchronize()
                self.mover.collect()
                settings.empty_cache()
                if not ((excess := settings.excess(self.mover.device)) and self.evict(excess)):
                    return

    def note_growth(self, nbytes: int) -> None:
        mover = self.mover
        self._taken += nbytes
        self.peak = max(self.peak, mover.resident_bytes + mover.out_bytes + self.room.unpaged)

    def make_room(self, nbytes: int) -> None:
        """Evict until `nbytes` are free, as far as the host can take it."""
        if (lack := nbytes - self.free) > 0:
            with suppress(torch.OutOfMemoryError):
                self.evict(lack, for_size=nbytes)

    def evict(self, nbytes: int, for_size: int = 0, *, needed_after: int | None = None) -> int:
        """Evict at least `nbytes`, if there are so many. Returns how many it did.

        A page of `for_size` is preferred, since its block can be used again as it is.
        """
        done = 0
        for page, storage in self._next_victims(for_size):
            distance = self.forecast.distance(page)
            if needed_after is not None and (distance <= needed_after or self._is_young(page)):
                self._victims.append(page)
                break
            if (cursor := self.forecast.cursor) is not None:
                self._scanned = min(self._scanned, cursor + distance)
            self.mover.evict(page, storage)
            self.evicted_at = time.monotonic()
            if (done := done + page.nbytes) >= nbytes:
                break
        return done

    def fetch(self, page: Page) -> None:
        self.mover.fetch(page)
        self._taken += page.nbytes

    def soil(self, page: Page, storage: torch.UntypedStorage) -> None:
        self.mover.soil(page, storage)
        page.written = self.forecast.now

    def relax(self) -> None:
        """Nothing is out, and operators will go unseen, so no host copy can be trusted."""
        self.mover.settle_all()
        self.mover.release_copies()
        self.mover.collect()
        self.forecast.forget()
        self.is_pressed = False

    def bring_back(self) -> None:
        """Fetch what fits, the latest used first."""
        if self.mover.out:
            self.mover.note_stream()
            self.look()
        with suppress(torch.OutOfMemoryError):
            for page in sorted(self.mover.out, key=lambda page: -page.last):
                storage = page.ref()
                if storage is not None and page.nbytes <= self.free and self._can_move(page):
                    self.fetch(page)
                    self.mover.settle(page, storage)

    def plan(self, need: int) -> None:
        """Free `need` bytes for a launch, and start later steps' copies, to overlap with it."""
        self.make_room(need)
        self._promised = need
        try:
            if self.mover.out and self.forecast.cursor is not None:
                self._fetch_ahead(self.forecast.cursor)
            if self._taken > self.horizon // 4 and self.free < self.horizon:
                self._rank()
                self._write_ahead()
        except RuntimeError as error:  # If the need comes, it is met or reported then.
            if not errors.is_gpu_out_of_memory(error):
                raise
            if not is_host_full(error):
                self.look()
        finally:
            self._promised = 0

    def _fetch_ahead(self, cursor: int) -> None:
        """Send for the operands of the steps after `cursor`, in order."""
        forecast, early = self.forecast, self._early
        if self._jumps != forecast.jumps:
            self._jumps, self._scanned = forecast.jumps, 0
            early.clear()
        while early and early[0][0] <= cursor:
            early.popleft()
        for index in range(max(self._scanned, cursor + 1), forecast.now):
            self._scanned = index
            for earlier in forecast[index].operands:
                page = earlier.heir or earlier
                if page in self.mover.out and not self._prefetch(page, index, cursor):
                    return

    def _prefetch(self, page: Page, index: int, cursor: int) -> bool:
        """Returns False if it is too soon for this page, and so for any after it."""
        if page.nbytes > self.room.for_pages // 2:
            return True
        lack = page.nbytes - self.free
        # What training writes comes in bursts, which only a longer lead can smooth.
        most = self.horizon if self.forecast.is_volatile(page) else self.room.reach * _EARLY
        if sum(nbytes for _, nbytes in self._early) >= most and lack + self.horizon > 0:
            return False
        if self._can_move(page):
            if lack > 0 and self.evict(lack, page.nbytes, needed_after=index - cursor) < lack:
                return False
            self.fetch(page)
            self._early.append((index, page.nbytes))
        return True

    def _write_ahead(self) -> None:
        lack = self.horizon - self.free
        for page in reversed(self._victims):
            if lack <= 0:
                return
            lack -= page.nbytes
            is_worth_it = page.host is None and self.forecast.is_volatile(page)
            storage = page.ref() if is_worth_it and not self._is_young(page) else None
            if storage is not None and self._can_move(page):
                self.mover.write_back(page, storage)

    def _next_victims(self, size: int) -> Iterator[tuple[Page, torch.UntypedStorage]]:
        is_fresh = False
        while True:
            victims = self._victims
            # Pages that were used since the ranking may be better than a dirty one.
            is_doubtful = not victims or victims[-1].host is None or self._taken > self.horizon
            is_old = not victims or self._ranked_at < self.forecast.now
            if is_doubtful and is_old and not is_fresh:
                self._rank()
                is_fresh = True
            if not self._victims:
                return
            page = self._victims.pop(self._best_place(size))
            is_as_ranked = page in self.mover.resident and page.last <= self._ranked_at
            if is_as_ranked and self._can_move(page) and (storage := page.ref()) is not None:
                yield page, storage

    def _best_place(self, size: int) -> int:
        """Of the victims that are about as late as the latest, the one that costs least now."""
        victims, distance = self._victims, self.forecast.distance
        if victims[-1].host is None and not self.forecast.is_volatile(victims[-1]):
            return -1  # Its one write-back will last.
        least = _ALIKE * distance(victims[-1])

        def cost(place: int) -> tuple[bool, int, bool]:
            page = victims[place]
            return page.host is None, page.copy_number if page.copy else 0, page.nbytes != size

        places = range(-1, -min(_SEARCHED, len(victims)) - 1, -1)
        return min((place for place in places if distance(victims[place]) >= least), key=cost)

    def _rank(self) -> None:
        forecast, cursor = self.forecast, self.forecast.cursor
        self.mover.collect()
        period = 0 if cursor is None else forecast.now - cursor

        def lateness(page: Page) -> float:
            if self._is_young(page):
                return 0
            distance = forecast.distance(page)
            if _ALIKE * period < distance <= period and page.written < forecast.now - period:
                return period * (_CLEAN + 1 - self._share(page))
            return distance if page.host is None else distance * _CLEAN

        self._victims = sorted(sorted(self.mover.resident, key=_LAST_USE), key=lateness)
        self._ranked_at, self._taken = forecast.now, 0

    def _share(self, page: Page) -> float:
        """The share of the weights that must be out before this one is.

        Going by next use alone would leave those that are out in one run, with the bus idle before
        it and the card idle during it. Multiples of the golden ratio are spread evenly below any
        bound. The same pages are also out each time, so the others need no host copy.
        """
        if page.share is None:
            self._shared_out[page.nbytes] += 1
            page.share = self._shared_out[page.nbytes] * _GOLDEN % 1
        return page.share

    def _is_young(self, page: Page) -> bool:
        return page.born == page.last > self.forecast.now - _YOUNG
