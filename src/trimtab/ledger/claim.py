"""One entry of this process: it asks, waits its turn, holds, and lets go."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import psutil
from msgspec.structs import replace

from trimtab import reporting
from trimtab.devices import nvml, processes, slurm, system
from trimtab.ledger import accounts, entries, files, queue, words
from trimtab.ledger.books import SILENT_S, Books, Host, is_waiting
from trimtab.ledger.entries import Entry, Grant, Kind, Request, Resource
from trimtab.ledger.queue import Shortage
from trimtab.units import printable

#: Long enough for an idle runtime to notice a waiter, and give its cached memory back.
RETURN_S = 0.5

#: A waiter reads the ledger when it changes, and also this often, for deaths and outsiders.
_LOOK_S = (0.1, 0.5)
#: Those readings take at most this share of a core; ones that follow a change, this share.
_IDLE_COST, _BUSY_COST = 0.004, 0.2
#: Each place further back, a waiter checks for a change this much less often, up to the second.
_GLANCE_PER_PLACE_S, _SLOWEST_GLANCE_S = 0.2, SILENT_S / 2
_SLOWEST_LOOK_S = 300.0
_BEAT_S = SILENT_S / 5
_MOST_COLLISIONS = 8
_NOT_WAITING: dict[str, Any] = {"request": None, "short": frozenset(), "reason": ""}

#: Given the books, what to ask for now.
Adapt = Callable[[Books], Request]


class Claim:
    def __init__(self, kind: Kind, name: str, *, job: str = "") -> None:
        self.folder = files.location()
        self.entry = Entry(
            format=entries.FORMAT,
            kind=kind,
            name=printable(name)[: entries.MAX_NAME],
            pid=os.getpid(),
            pid_space=processes.pid_space(),
            job=job,
            parent=reporting.job_id(),
            allocation=_allocation(),
            since=time.monotonic(),
            file=files.new_name(),
            uid=processes.own_uid(),
        )
        self.file = files.OwnFile(self.folder, self.entry.file)
        self._written = self.entry
        #: By card, what this process knows that it uses. The driver may not be able to say.
        self.own: Mapping[str, int] = {}
        #: What it was short of when it last looked.
        self.lacking: tuple[Resource, ...] = ()
        self._ahead: list[Entry] = []
        #: The other waiters for whom there was room when it last looked, as the first in line.
        self._fitting: set[str] = set()

    def others(self) -> list[Entry]:
        return [entry for entry in files.read_all(self.folder) if entry.file != self.entry.file]

    def look(self, cards: Iterable[str]) -> Books:
        """The books now, for these cards and any that a waiter wants."""
        return self.books(self.entry, self.others(), cards)

    def attempt(self, request: Request, adapt: Adapt | None = None) -> Grant | Shortage:
        """Take all of `request` and add it to what is held, or else stand in line for it."""
        self._ask(request)
        for _ in _tries():
            books = self.look(request.cards)
            asked, wanted = queue.stepping_back(books), adapt(books) if adapt else request
            self.entry = books.asker = replace(self.entry, asked=asked, request=wanted)
            outcome = queue.decide(books)
            if isinstance(outcome, Shortage):
                self._stand_in_line(books, outcome)
                return outcome
            if self._take(books, outcome):
                return outcome
        return Shortage(())

    def take_up_to(self, uuid: str, nbytes: int, least: int = 0) -> int:
        """Hold as much of `nbytes` on one card as there is to be had now, and say how much."""
        self._ask(Request(gpus=1, cards=(uuid,), gpu_memory=nbytes))
        for _ in _tries():
            books = self.look([uuid])
            granted = max(least, min(nbytes, queue.allowance(books, uuid)))
            if self._take(books, Grant(cards={uuid: granted})):
                return granted
        self.stop_waiting()
        return self.entry.grant.cards.get(uuid, 0)

    def line_up(self, uuid: str, nbytes: int) -> None:
        """Stand in line for memory on one card, or stay there, without taking any."""
        request = Request(gpus=1, cards=(uuid,), gpu_memory=nbytes)
        if request != self.entry.request or time.monotonic() - self.entry.beat > _BEAT_S:
            self._ask(request)
            self._stand_in_line(self.look([uuid]), Shortage(("gpu",)))

    def wait(
        self,
        request: Request,
        seconds: float | None,
        tell: Callable[[str], None],
        *,
        pause: Callable[[float], None] = time.sleep,
        adapt: Adapt | None = None,
    ) -> Grant | None:
        """None if `seconds` pass first. `tell` hears the reason whenever it is a new one."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        told = ""
        while True:
            began, stamp = time.thread_time(), files.stamp(self.folder)
            if isinstance(outcome := self.attempt(request, adapt), Grant):
                return outcome
            now, cost = time.monotonic(), time.thread_time() - began
            if now >= deadline:
                return None
            if told != self.entry.reason:
                tell(told := self.entry.reason)
            self._rest(stamp, cost, deadline, pause)

    def publish(self, *, announce: bool = True, **fields: Any) -> None:
        self.entry = replace(self.entry, **fields)
        self.file.write(self.entry)
        self._written = self.entry
        if announce:
            files.announce(self.folder)

    def stop_waiting(self) -> None:
        if self.entry.request is not None:
            self.publish(**_NOT_WAITING)

    def give_back(self) -> None:
        """Hold nothing and wait for nothing, but stay in the ledger."""
        self.publish(grant=Grant(), gpu_range=None, ceiling=0, **_NOT_WAITING)

    def release(self) -> None:
        self.file.remove()
        # A reader may be about to sweep the old name, having found it dead.
        self.file = files.OwnFile(self.folder, name := files.new_name())
        self.entry = replace(self.entry, file=name, grant=Grant(), **_NOT_WAITING)

    def _rest(
        self, stamp: int, cost: float, deadline: float, pause: Callable[[float], None]
    ) -> None:
        """Until the ledger, which took `cost` seconds to read, is worth reading again.

        The first in line watches it for all, and each of the others watches the one before it.
        So a long line costs little more than a short one.
        """
        now, place = time.monotonic(), len(self._ahead)
        idle = max(cost / _IDLE_COST, _LOOK_S[0])
        idle = min(idle * place**2, _SLOWEST_LOOK_S) if place else min(idle, _LOOK_S[1])
        latest = min(deadline, now + idle)
        soonest = min(latest, now + cost / _BUSY_COST * (1 + place))
        slowest = min(_GLANCE_PER_PLACE_S * (place - 1), _SLOWEST_GLANCE_S)
        while now < soonest or (now < latest and files.stamp(self.folder) == stamp):
            waited = now - self.entry.since
            glance = max(files.glance_s(waited), min(waited / 50, _LOOK_S[1] / 2), slowest)
            pause(min(glance, latest - now))
            now = time.monotonic()
            if not is_waiting(self.entry, now):
                return  # It has been stopped or paused, and the others have gone on without it.
            if now - self.entry.beat > _BEAT_S:
                self.publish(announce=False, beat=now)
            before = files.read(self.folder, self._ahead[-1].file) if place else None
            if place and not (before and is_waiting(before, now)):
                return

    def _ask(self, request: Request) -> None:
        if self.entry.request is None:
            now = time.monotonic()
            since = now if self.entry.grant.is_empty else self.entry.since
            self.entry = replace(self.entry, asked=now, since=since, beat=0.0)
        self.entry = replace(self.entry, request=request)

    def books(self, asker: Entry, others: list[Entry], cards: Iterable[str]) -> Books:
        requests = [entry.request for entry in (asker, *others) if entry.request is not None]
        wanted = {*cards, *(uuid for request in requests for uuid in request.cards)}
        known = nvml.cards().values() if wanted else ()
        readings = [accounts.read(card) for card in known if card.uuid in wanted]
        host = Host()
        if any(request.memory for request in requests):
            memory = psutil.virtual_memory()
            host = Host(memory.total, memory.available)
        return Books(asker, others, readings, host, time.monotonic(), self.own)

    def _take(self, books: Books, grant: Grant) -> bool:
        """Write the grant first and check it afterwards. Of two that race, one sees the other."""
        before, held = self.entry, self.entry.grant
        on_cards = {uuid: books.accounts[uuid] for uuid in grant.cards}
        is_block = before.kind == "reserve"
        self.publish(
            grant=Grant(
                held.cores + grant.cores,
                held.memory + grant.memory,
                held.cards | grant.cards,
                held.slot or grant.slot,
            ),
            base={uuid: a.base(before.holder) for uuid, a in on_cards.items() if is_block},
            outside=before.outside | {uuid: account.outside for uuid, account in on_cards.items()},
            **_NOT_WAITING,
        )
        others = self.others()
        seen = {entry.file: entry.grant for entry in books.others}
        if all(entry.grant == seen.get(entry.file, Grant()) for entry in others):
            return True
        if queue.still_fits(self.books(before, others, grant.cards), grant):
            return True
        self.entry = before
        self.publish(beat=time.monotonic())
        return False

    def _stand_in_line(self, books: Books, shortage: Shortage) -> None:
        self.lacking = shortage.lacking
        short = self.entry.short.union(shortage.lacking)
        reason = words.reason(books, shortage)[: entries.MAX_REASON]
        entry, written = self.entry, self._written
        changed = (short, entry.request, entry.asked) != (
            entry.short,
            written.request,
            written.asked,
        )
        if changed or reason != entry.reason or books.now - entry.beat > _BEAT_S:
            self.publish(announce=changed, short=short, reason=reason, beat=books.now)
        self._ahead = [waiter for waiter in books.ahead() if waiter.parent == entry.parent]
        if not self._ahead:
            room = books.room()
            fitting = {
                w.file for w in books.waiters() if isinstance(queue.place(books, w, room), Grant)
            }
            if fitting - self._fitting:
                files.announce(self.folder)  # A death, or an outsider's leaving, changes no file.
            self._fitting = fitting


def _allocation() -> entries.Allocation | None:
    own = slurm.allocation()
    return own and entries.Allocation(own.step, own.cpus, system.memory_limit())


def _tries() -> Iterator[None]:
    """For a grant that may collide with another's. A random pause keeps the two apart."""
    for _ in range(_MOST_COLLISIONS):
        yield
        time.sleep(os.urandom(1)[0] / 50_000)
