"""A runtime's entry in the ledger, for one card.

The ledger counts all that a process has on a card: its CUDA context, the tensors of the rest of
the program, and the runtime's. The core counts only the last.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.backends import registry
from trimtab.backends.base import Card
from trimtab.core.memory import Gpu
from trimtab.core.model import RUNNING
from trimtab.devices import nvml, processes
from trimtab.ledger import files, queue, words
from trimtab.ledger.books import Books
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Entry, Grant
from trimtab.logs import log
from trimtab.units import format_size

#: Leases grow by this share of the card, so that the ledger is seldom written.
_CHUNKS = 16
#: With others in the ledger, what it said is trusted for this long even if no file has changed.
_FRESH_S = 0.5


class Lease:
    def __init__(self, card: Card, cap: int | None) -> None:
        #: What the rest of the program has allocated on the card.
        self.foreign = 0
        #: The most that the ledger lets PyTorch's allocator hold: now, and once others have left.
        self.allowed = self.most = card.total
        #: Whether others have reservations on the card, and whether any of them are runtimes.
        self.shared = self.lent = False
        #: Who waits for runtimes to give memory back, as (entry, when it asked).
        self.waiters: set[tuple[str, float]] = set()
        #: Whether one of them is still short, and has not merely yet to look.
        self.is_wanted = False
        self.card, self._cap = card, cap
        #: What other processes hold on the card, and the allocator's reach when that was read.
        self._others, self._last_reach = 0, -1
        self._claim = Claim("runtime", os.path.basename(sys.argv[0]) or "python")
        self._usable = card.uuid in nvml.cards()
        self._context = 0
        self._spills = nvml.spills(card.uuid)
        self._alone, self._in_job = True, False
        self._stamp, self._looked_at = -1, 0.0

    @property
    def is_in_ledger(self) -> bool:
        return self._claim.file.fd is not None

    def is_stale(self) -> bool:
        if not self._usable:
            return False
        is_old = not self._alone and time.monotonic() - self._looked_at > _FRESH_S
        return is_old or files.stamp(self._claim.folder) != self._stamp

    def look(self) -> None:
        card, claim = self.card, self._claim
        with self._tolerating_trouble():
            self._stamp, self._looked_at = files.stamp(claim.folder), time.monotonic()
            others = claim.others() if self._usable else []
            self._alone = not others
            self.allowed = self.most = card.total
            self.shared = self.lent = self._in_job = self.is_wanted = False
            self.waiters = set()
            if not self._alone:
                self._read_books(others)
        self._fence()

    def measure(self, gpu: Gpu) -> tuple[int, int]:
        """The memory that the runtime may use now, and if other processes left."""
        try:
            if not any(run.state is RUNNING for run in gpu.runs):
                registry.gpu().pager.settle()
                self.foreign = max(0, self.card.usage().allocated - gpu.held())
            reach = self.card.reach()
            if reach != self._last_reach:
                self._others = sum(holder.nbytes for holder in self.card.other_holders())
                self._others += self._unattributed()
                # What a holder has freed meanwhile is in neither reading, and would seem lost.
                self._others += max(0, self.card.reach() - reach)
                self._last_reach = reach
                self._fence()
            best = min(reach + self._others, self.card.limit(), self.most)
            reach = min(reach, self.allowed)
        except RuntimeError:
            return gpu.capacity, gpu.ceiling  # A broken card. Its runs will say how.
        cap = self.card.total if self._cap is None else self._cap
        return min(cap, max(0, reach - self.foreign)), min(cap, max(0, best - self.foreign))

    def yielding(self, capacity: int) -> int:
        """How much more the runtime could use, if the program's own tensors were paged out."""
        return self.foreign if self._cap is None else min(self.foreign, self._cap - capacity)

    def take(self, nbytes: int) -> int:
        """Lease at least `nbytes` for the runtime, or lower `allowed`. Returns what is leased."""
        chunk = self.card.total // _CHUNKS
        nbytes = -(-nbytes // chunk) * chunk
        with self._tolerating_trouble():
            if self._usable:
                if self.is_stale():
                    self.look()
                wanted = self._in_all(nbytes)
                granted = self._claim.take_up_to(self.card.uuid, wanted)
                self.look()
                if granted < wanted and self._alone:  # Whoever had the rest may just have left.
                    granted = self._claim.take_up_to(self.card.uuid, wanted)
                    self.look()
                if granted < wanted and not self._alone:
                    self.allowed = min(self.allowed, max(0, granted - self._context))
                    self._fence()
        return nbytes

    def hold(self, nbytes: int) -> None:
        """Give back all but `nbytes`."""
        claim, uuid = self._claim, self.card.uuid
        with self._tolerating_trouble():
            level = self._in_all(nbytes) if nbytes else 0
            if level < claim.entry.grant.cards.get(uuid, 0):
                claim.publish(grant=Grant(cards={uuid: level}))
        self._leave_if_done()

    def wait_for(self, nbytes: int | None) -> None:
        """Stand in line until the runtime can have `nbytes`. None leaves the line."""
        with self._tolerating_trouble():
            if nbytes is not None and self._usable:
                self._claim.line_up(self.card.uuid, self._context + self.foreign + nbytes)
            else:
                self._claim.stop_waiting()
        self._leave_if_done()

    def leave(self) -> None:
        self._claim.release()
        self._fence()

    def holders(self) -> list[str]:
        """Who else has memory on the card, in words."""
        with self._tolerating_trouble():
            if not self._alone:
                books = self._claim.look([self.card.uuid])
                held = words.card_holders(books, books.accounts[self.card.uuid])
                return [f"its job has reserved {format_size(self.most)}"] * self._in_job + held
        named = [(processes.describe(h.pid), h.nbytes) for h in self.card.other_holders()]
        named.append((words.UNNAMED, self._unattributed()))
        return [f"{who} holds {format_size(nbytes)}" for who, nbytes in named if nbytes]

    def _unattributed(self) -> int:
        return nvml.unattributed(self.card.uuid, self.card.usage().reserved)

    def _read_books(self, others: list[Entry]) -> None:
        card, claim = self.card, self._claim
        before = card.usage().reserved
        claim.own = {card.uuid: before}
        books = claim.books(claim.entry, others, [card.uuid])
        account, me = books.accounts[card.uuid], claim.entry.holder
        rivals = [e for e in books.others if e.holder != me and account.reserved[e.holder]]
        self._context = max(0, account.used[me] - max(before, card.usage().reserved))
        if rivals and not card.has_context():
            self._context = nvml.context_bytes(card.total)
        self.allowed = max(0, queue.allowance(books, card.uuid) - self._context)
        self._in_job = books.card_jobs[card.uuid] is not None
        if (stuck := self._held_by_the_stuck(books)) or self._in_job:
            self.most = max(0, account.total - stuck - self._context)
        self.lent = any(entry.kind == "runtime" for entry in rivals)
        waiters = [
            waiter
            for waiter in books.waiters()
            if waiter.request is not None and card.uuid in waiter.request.cards
            if "gpu" in waiter.short and queue.waits_for_leases(books, waiter)
        ]
        self.waiters = {(waiter.file, waiter.asked) for waiter in waiters}
        self.is_wanted = not queue.all_fit(books, waiters)
        self.shared = bool(rivals or self.waiters)

    def _held_by_the_stuck(self, books: Books) -> int:
        """The contexts of earlier waiters that wait for this process's, and so will never go."""
        account, asker = books.accounts[self.card.uuid], books.asker
        return sum(
            account.used[waiter.holder]
            for waiter in books.waiters()
            if waiter.request is not None and waiter.request.cards == (self.card.uuid,)
            if waiter.grant.is_empty and waiter.holder != asker.holder
            if asker.request is None or waiter.asked < asker.asked
            if (waiter.request.gpu_memory or 0) > account.total - self._context - self.foreign
        )

    def _in_all(self, nbytes: int) -> int:
        is_known = self._context or not self._alone
        context = self._context if is_known else nvml.context_bytes(self.card.total)
        return context + self.foreign + nbytes

    def _leave_if_done(self) -> None:
        if self._claim.entry.grant.is_empty and self._claim.entry.request is None:
            self.leave()

    def _fence(self) -> None:
        """A run that needs more than was expected must fail, rather than its neighbour."""
        is_needed = self.is_in_ledger and (self.shared or self._in_job)
        fence = self.allowed if is_needed else None
        # Without one it would not fail at all, but crawl.
        if self._spills and self.is_in_ledger and self._last_reach >= 0:
            fence = min(self.allowed, self._last_reach)
        self.card.set_fence(self, fence)

    @contextmanager
    def _tolerating_trouble(self) -> Iterator[None]:
        try:
            yield
        except files.LedgerError as error:
            log.warning("cuda:%d is used without reservations: %s", self.card.index, error)
            self._usable = False
            self._claim.release()
            self.look()
