"""The whole ledger at one moment, as one asker sees it.

Inside a job, the job's share of a resource stands in for the machine's, and only the job's other
members compete for it. A resource that the job has not reserved is asked of the machine.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from trimtab.ledger import accounts
from trimtab.ledger.accounts import Account, Reading
from trimtab.ledger.entries import Allocation, Entry, Grant

#: A waiter that has not looked for this long is stopped, and keeps nobody else waiting.
SILENT_S = 5.0
_MOST_NESTED = 16

Test = Callable[[Grant], object]


class Room(Struct):
    """What there is to give."""

    busy_cores: set[int]
    memory: int
    cards: dict[str, int]
    slots: Counter[str]
    #: How many cores, and how much memory, are taken of each allocation.
    allocated: Counter[tuple[Allocation | None, str]]

    def copy(self) -> "Room":
        counts = self.slots.copy(), self.allocated.copy()
        return Room(set(self.busy_cores), self.memory, dict(self.cards), *counts)

    def allocate(self, entry: Entry, cpus: int, memory: int) -> None:
        self.allocated[entry.allocation, "cores"] += cpus
        self.allocated[entry.allocation, "memory"] += memory

    def exceeds(self, entry: Entry, resource: str, more: int) -> bool:
        """Whether `entry` would go beyond its allocation with `more` cores or memory."""
        if (allocation := entry.allocation) is None or not more:
            return False
        most = allocation.cpus if resource == "cores" else allocation.memory
        return 0 < most < self.allocated[allocation, resource] + more


class Host(Struct, frozen=True):
    total_memory: int = 0
    free_memory: int = 0


class Books:
    def __init__(
        self,
        asker: Entry,
        others: Sequence[Entry],
        readings: Iterable[Reading],
        host: Host,
        now: float,
        own: Mapping[str, int],
    ) -> None:
        self.asker, self.others, self.host, self.now = asker, others, host, now
        self._readings = readings = list(readings)
        self._jobs = {(e.uid, e.job): e for e in others if e.kind == "job" and e.job}
        self.accounts: dict[str, Account] = {}
        #: By card, the job whose share of it the asker draws on.
        self.card_jobs: dict[str, Entry | None] = {}
        for reading in readings:
            test = _has_card(reading.card.uuid)
            job = self.card_jobs[reading.card.uuid] = self.provider(asker, test)
            peers = self.card_peers(reading.card.uuid)
            account = accounts.reconcile(reading, peers, job, asker, own.get(reading.card.uuid, 0))
            self.accounts[reading.card.uuid] = account
        self.core_holders = [peer for peer in self._peers(_has_cores) if peer.grant.cores]
        self.memory_holders = [peer for peer in self._peers(_has_memory) if peer.grant.memory]
        self.memory_job = self.provider(asker, _has_memory)

    def from_outside(self) -> "Books":
        """As one beside the asker would see them, who holds and wants nothing."""
        asker = replace(self.asker, beat=self.now)
        nobody = replace(asker, file="", job="", pid=0, grant=Grant(), request=None, gpu_range=None)
        return Books(nobody, [*self.others, asker], self._readings, self.host, self.now, {})

    def provider(self, entry: Entry, test: Test) -> Entry | None:
        """The nearest job around `entry` whose grant passes `test`; None for the machine."""
        for _ in range(_MOST_NESTED):
            job = self._jobs.get((entry.uid, entry.parent))
            if job is None or test(job.grant):
                return job
            entry = job
        return None

    def room(self, ended: Callable[[Entry], bool] = lambda entry: False) -> Room:
        """What there is now, or will be once the entries that pass `ended` have gone."""
        staying = [entry for entry in self.others if not ended(entry)]
        kept = {entry.holder for entry in (*staying, self.asker)}
        # A process that only waits will keep what it uses.
        gone = {entry.holder for entry in self.others if not entry.grant.is_empty} - kept
        cards = {
            uuid: account.available + sum(map(account.claim, gone))
            for uuid, account in self.accounts.items()
        }
        cores = {core for e in self.core_holders if not ended(e) for core in e.grant.cores}
        slots = Counter(entry.grant.slot for entry in staying)
        room = Room(cores, self._memory(ended), cards, slots, Counter())
        for entry in self.core_holders:
            room.allocate(entry, 0 if ended(entry) else len(entry.grant.cores), 0)
        for entry in self.memory_holders:
            room.allocate(entry, 0, 0 if ended(entry) else entry.grant.memory)
        return room

    def waiters(self) -> list[Entry]:
        """The others that wait for what the asker draws on, in the order of their asking."""
        found = [
            entry for entry in self.others if is_waiting(entry, self.now) and self._competes(entry)
        ]
        return sorted(found, key=lambda entry: entry.place_in_line)

    def ahead(self) -> list[Entry]:
        """The waiters that go before the asker, who is last if it asks for nothing."""
        asker = self.asker
        return [
            waiter
            for waiter in self.waiters()
            if asker.request is None or waiter.place_in_line < asker.place_in_line
            if not outranks(asker, waiter)
        ]

    def card_peers(self, uuid: str) -> list[Entry]:
        """Those who draw on the same part of a card, the asker among them."""
        return [*self._peers(_has_card(uuid)), self.asker]

    def holds_up(self, waiter: Entry) -> bool:
        """Whether the asker, or a job around it, holds something that `waiter` is short of."""
        request, mine = waiter.request, self.asker.holder
        assert request is not None

        def is_wanted(grant: Grant) -> bool:
            held = {
                "gpu": any(grant.cards.get(uuid) for uuid in request.cards),
                "cores": request.cpus and not set(grant.cores).isdisjoint(request.cores),
                "memory": request.memory and grant.memory,
                "slot": request.max_concurrent and grant.slot == request.slot,
            }
            return any(held[resource] for resource in waiter.short)

        job = self.provider(self.asker, is_wanted)
        if job is not None and job is not self.provider(waiter, is_wanted):
            return True
        return any(is_wanted(e.grant) for e in (self.asker, *self.others) if e.holder == mine)

    def _peers(self, test: Test) -> list[Entry]:
        mine = self.provider(self.asker, test)
        return [entry for entry in self.others if self.provider(entry, test) is mine]

    def _competes(self, entry: Entry) -> bool:
        request = entry.request
        assert request is not None
        tests = [_has_card(uuid) for uuid in request.cards if uuid in self.accounts]
        tests += [_has_cores] * bool(request.cpus) + [_has_memory] * bool(request.memory)
        return all(self.provider(entry, test) is self.provider(self.asker, test) for test in tests)

    def _memory(self, ended: Callable[[Entry], bool]) -> int:
        total = self.host.total_memory if self.memory_job is None else self.memory_job.grant.memory
        holders = [entry for entry in self.memory_holders if entry.grant.memory <= total]
        unreserved = total - sum(entry.grant.memory for entry in holders if not ended(entry))
        if self.memory_job is not None:
            return unreserved
        free = self.host.free_memory
        for entry in holders:
            used = entry.report.memory
            free += used if ended(entry) else min(0, used - entry.grant.memory)
        return min(unreserved, free)


def is_waiting(entry: Entry, now: float) -> bool:
    return entry.request is not None and abs(now - entry.beat) < SILENT_S


def outranks(first: Entry, second: Entry) -> bool:
    """Priority counts only among one user's jobs, and not against one that has started.

    Equals keep their order, although one may have stepped back for a job that the other never saw.
    """
    if not (first.kind == second.kind == "job" and first.uid == second.uid):
        return False
    is_earlier = first.grant.is_empty and first.since < second.since
    return second.grant.is_empty and (first.priority, is_earlier) > (second.priority, False)


def _has_card(uuid: str) -> Test:
    return lambda grant: grant.cards.get(uuid)


def _has_cores(grant: Grant) -> object:
    return grant.cores


def _has_memory(grant: Grant) -> object:
    return grant.memory
