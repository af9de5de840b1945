"""How a running job's grant changes: it grows, gives memory back, and is lent out in a pause."""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from trimtab.history import RUNS_KEPT, History
from trimtab.jobs import planning
from trimtab.jobs.asking import Asking
from trimtab.jobs.gpu_limit import GpuLimit
from trimtab.jobs.planning import MARGIN, Plan
from trimtab.jobs.records import Record
from trimtab.ledger import files, queue, shares
from trimtab.ledger.books import Books
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Grant, Range, Request
from trimtab.ledger.files import LedgerError

#: The books are read when they change, and also this often, for outsiders and its own use.
_LOOK_S = 1.0
#: Those readings take at most this share of a core.
_IDLE_COST = 0.002
#: Memory is taken back once it has been free for this long, since a sweep's next job may want it.
_CALM_S = 1.0
#: How soon to come back: while processes are giving memory back, and while they could be asked to.
_SOON_S, _ALERT_S = 0.02, 0.1
#: The limit for processes that are to give back all that they can. Zero would be no limit.
_NOTHING = 1


class Holding:
    def __init__(
        self, record: Record, plan: Plan, claim: Claim, say: Callable[[str], None]
    ) -> None:
        self._plan, self._claim, self._say = plan, claim, say
        self._history, self._key = History(), record.key
        self.limit = GpuLimit(record.folder)
        self.is_paged = plan.pages(self.grant)
        #: It has yet to reserve any of its card.
        self.is_gated = plan.gated
        #: The most that it would have used on a card so far, had nothing been paged.
        self.peak = 0
        #: The longest that the caller should leave it.
        self.patience = _LOOK_S
        #: What it has given up for now, and how it asks for that.
        self._lent = Grant()
        self._asking: Asking | None = None
        #: What it was meant to have, and the least that it has been found to need.
        self._due = max(self._held, plan.request.gpu_memory or 0)
        self._floor = 0
        self._has_told = False
        self._stamp, self._look_due = -1, 0.0
        self._free_since: float | None = None
        self.limit.nbytes = self._held
        if self._varies:
            self.limit.set(self._held, self._most)
            with suppress(LedgerError):
                self.adjust()

    @property
    def grant(self) -> Grant:
        return self._claim.entry.grant

    def adjust(self) -> None:
        """Follow the job's own use, and what others want."""
        if self._varies and self.is_paged and (needed := self.limit.needed()):
            self._meet_need(needed)
            return
        # It may have been let go on without what it had lent.
        if not (self.take_back() and self._varies):
            return
        stamp, now = files.stamp(self._claim.folder), time.monotonic()
        can_give = self.is_paged and self.limit.has_pagers()
        is_news = can_give != (self._claim.entry.gpu_range is not None)
        if stamp == self._stamp and now < self._look_due and not is_news:
            return
        began, self._stamp = time.thread_time(), stamp
        if (wanted := self._range() if can_give else None) != self._claim.entry.gpu_range:
            self._claim.publish(announce=is_news, gpu_range=wanted, ceiling=0)
        books = self._claim.look(self.grant.cards)
        self._look_due = now + max(_LOOK_S, (time.thread_time() - began) / _IDLE_COST)
        self.patience = _ALERT_S if can_give else _LOOK_S
        if can_give:
            self._take_share(books)
        else:
            self._grow(books)

    def reserve_card(self, *, is_blocked: bool) -> None:
        """For a job that was not expected to use its card, but does."""
        if (stamp := files.stamp(self._claim.folder)) != self._stamp or not self._asking:
            self._stamp, runs = stamp, self._history.load_runs(self._key, RUNS_KEPT)
            self._guess = planning.at_the_gate(self._plan, runs)
        if self._regain(self._guess):
            self.is_gated, self._due = False, self._held
            self.limit.set(self._held, self._most)
        else:
            if is_blocked:  # Whoever has the card may be waiting for these.
                self._lend(memory=True)
            self._tell("it has begun to use a GPU, and is waiting for")

    def empty_card(self) -> bool:
        """Have its paged processes give back all that they can. True once they have."""
        if not (self._varies and self.is_paged and self.limit.has_pagers()):
            return True
        self.limit.set(_NOTHING, self._most)
        if (held := self.limit.held()) is None:
            self.patience = _SOON_S
            return False
        self.patience = _ALERT_S
        if not self._lent.cards:
            self._lent = replace(self._lent, cards=self.grant.cards)
            self._hold(max(held, _NOTHING), gpu_range=None, ceiling=0)
        return True

    def lend_cores(self) -> None:
        self._claim.stop_waiting()
        self._asking = None
        self._lend(memory=False)

    def take_back(self) -> bool:
        """Stand in line for all that it has lent. True once it has that."""
        if self._lent.is_empty:
            self._claim.stop_waiting()
            if self.limit.nbytes == _NOTHING:  # A pause has ended before anything was lent.
                self.limit.set(self._held, self._most)
            return True
        if not self._regain(max(self._floor, min(self._lent.cards.values(), default=0))):
            self._tell("waiting for")
            return False
        if self._varies:
            self.limit.set(self._held, self._most)
        return True

    def forgo_cores(self) -> None:
        self._lent = replace(self._lent, cores=())

    @property
    def is_blocked(self) -> bool:
        """Whether an operator waits for memory that others have."""
        return bool(self._lent.cards and self._asking and self.limit.needed())

    @property
    def _held(self) -> int:
        return min(self.grant.cards.values(), default=0)

    @property
    def _varies(self) -> bool:
        return bool(self._held) and (self.is_paged or self._plan.is_guess)

    @property
    def _most(self) -> int:
        return max(self._due, self._plan.most_gpu_memory if self._plan.is_guess else 0)

    def _range(self) -> Range:
        need = min(self._most, int(MARGIN * self.peak) or self._due)
        least = max(self._floor, min(self._due, self._plan.least_paged))
        return Range(least, max(least, need), max(least, need, self._due))

    def _grow(self, books: Books) -> None:
        """A guess is no wall: the job may use what is free, and then has that reserved."""
        if not self._plan.is_guess:
            return
        entry, cards = self._claim.entry, self.grant.cards
        ceiling = max(self._held, min(self._most, *(queue.allowance(books, u) for u in cards)))
        inside = [e for e in books.others if (e.uid, e.parent) == (entry.uid, entry.job)]
        leased = max(sum(e.grant.cards.get(u, 0) + e.base.get(u, 0) for e in inside) for u in cards)
        used = max(self.peak, leased)
        if self._held < min(used, ceiling):
            self._take(min(ceiling, int(MARGIN * used)))
        self.limit.set(ceiling, self._most)
        if ceiling != entry.ceiling:
            self._claim.publish(announce=bool(inside), ceiling=ceiling)

    def _take_share(self, books: Books) -> None:
        entry, now = self._claim.entry, time.monotonic()
        share = shares.divide(books).get(entry.file, self._held)
        if share > self._held:
            self._free_since = self._free_since or now
            self._look_due = min(self._look_due, now + _CALM_S)
            if now - self._free_since >= _CALM_S or self.limit.nbytes > self._held:
                self._take(min(share, *(queue.allowance(books, u) for u in self.grant.cards)))
            self.limit.set(self._held, self._most)
            return
        self._free_since = None
        self.limit.set(share, self._most)
        if share == self._held:
            if not any(other.grant.cards or other.request for other in books.others):
                self._floor = 0
        elif (held := self.limit.held()) is None:
            self._look_due, self.patience = now, _SOON_S
        elif (kept := self._used_now(held)) > share:
            self._floor, self._look_due = min(kept, self._held), now  # That much cannot be paged.
        else:
            self._hold(share, ceiling=0)

    def _used_now(self, held: int) -> int:
        books = self._claim.look(self.grant.cards)
        holder = self._claim.entry.holder
        return max(held, *(books.accounts[uuid].used[holder] for uuid in self.grant.cards))

    def _meet_need(self, needed: int) -> None:
        """One operator needs more than the job has, so it waits for what it has given back."""
        books = self._claim.look(self.grant.cards)
        free = min(queue.allowance(books, uuid) for uuid in self.grant.cards)
        # Outsiders may stay, and those who wait themselves will keep their contexts.
        possible = min(_without_waiters(books, uuid) for uuid in self.grant.cards)
        self._floor = max(self._floor, min(needed, max(free, min(self._due, possible))))
        self._floor = min(self._floor, max(free, possible))
        if not self._lent.cards and self._floor <= max(free, self._held):
            self._take(self._floor)
            self.limit.set(self._held, self._most)
        elif not (self.empty_card() and self.take_back()):
            return
        self.limit.answer()

    def _take(self, nbytes: int) -> None:
        for uuid, held in self.grant.cards.items():
            if nbytes > held:
                self._claim.take_up_to(uuid, nbytes, least=held)

    def _hold(self, nbytes: int, **fields: object) -> None:
        cards = {uuid: min(nbytes, held) for uuid, held in self.grant.cards.items()}
        self._claim.publish(announce=True, grant=replace(self.grant, cards=cards), **fields)

    def _lend(self, *, memory: bool) -> None:
        grant, lent = self.grant, self._lent
        given = grant.memory * memory
        if grant.cores or given:
            self._lent = replace(lent, cores=lent.cores + grant.cores, memory=lent.memory + given)
            self._claim.publish(grant=replace(grant, cores=(), memory=grant.memory - given))

    def _regain(self, nbytes: int | None) -> bool:
        """Ask for what is lent, and for `nbytes` on each card unless that is 0."""
        claim, lent, cards = self._claim, self._lent, tuple(self.grant.cards) * (nbytes != 0)
        cores = self._plan.request.cores if lent.cores else ()
        request = Request(len(lent.cores), cores, lent.memory, len(cards), cards, gpu_memory=nbytes)
        wanted = None
        if lent.cards:
            wanted = self._range()
            request = replace(request, gpu_least=wanted.least)
        if self._asking is None or self._asking.request != request:
            self._asking = Asking(request, self._say, makes_do=self.is_gated)
        claim.entry = replace(claim.entry, gpu_range=wanted)
        if not isinstance(claim.attempt(request, self._asking), Grant):
            return False
        self._lent, self._asking, self._has_told = Grant(), None, False
        return True

    def _tell(self, words: str) -> None:
        if not self._has_told and self._claim.entry.reason:
            self._has_told = True
            self._say(f"{words} {self._claim.entry.reason}")


def _without_waiters(books: Books, uuid: str) -> int:
    account = books.accounts[uuid]
    waiting = {waiter.holder for waiter in books.waiters()} - {books.asker.holder}
    return account.without_outsiders - sum(map(account.claim, waiting))
