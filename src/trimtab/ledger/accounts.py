"""One card's memory: who has reserved it, who really uses it, and what is left."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from trimtab.devices import nvml, processes
from trimtab.ledger.entries import Entry


class Process(Struct, frozen=True):
    pid: int
    nbytes: int
    #: Itself and its ancestors; empty if it cannot be seen from here.
    lineage: tuple[int, ...]


class Reading(Struct, frozen=True):
    card: nvml.Card
    free: int
    processes: Sequence[Process] = ()


def read(card: nvml.Card) -> Reading:
    found = [Process(h.pid, h.nbytes, processes.lineage(h.pid)) for h in nvml.holders(card.uuid)]
    return Reading(card, nvml.free_bytes(card.uuid) or 0, found)


class Account(Struct):
    """A card, or the part of it that a job has. Its tables are by `Entry.holder`."""

    card: nvml.Card
    total: int
    #: What is neither used nor promised.
    available: int = 0
    #: What is used with no entry to answer for it, and by which processes if that is known.
    outside: int = 0
    strangers: list[Process] = field(default_factory=list)
    used: Counter[str] = field(default_factory=Counter)
    reserved: Counter[str] = field(default_factory=Counter)
    #: For a process with `reserve` blocks: what it used before them, and that plus the blocks.
    bases: dict[str, int] = field(default_factory=dict)
    floors: dict[str, int] = field(default_factory=dict)
    #: For a job that asks for more: what the entries inside it hold, which would become its own.
    members: Counter[str] = field(default_factory=Counter)

    @property
    def without_outsiders(self) -> int:
        return max(0, self.total - self.outside)

    def claim(self, holder: str) -> int:
        return max(self.used[holder], self.reserved[holder])

    def base(self, holder: str) -> int:
        return self.bases.get(holder, self.used[holder])

    def spare(self, entry: Entry) -> int:
        """How much of what `entry` asks for is covered by what its holder has already."""
        claim = self.claim(entry.holder)
        if entry.kind == "reserve":
            return claim - self.floors.get(entry.holder, self.used[entry.holder])
        return claim + self.members[entry.holder]


def reconcile(
    reading: Reading, peers: Sequence[Entry], job: Entry | None, asker: Entry, own_bytes: int = 0
) -> Account:
    """The account of `peers`, who share `job`'s part of the card, or else all of it.

    The asker is known to use `own_bytes`, even if the driver does not say so.
    """
    uuid, total, free = reading.card.uuid, reading.card.total, reading.free
    listed = reading.processes
    if job is not None:
        total = min(total, max(job.grant.cards[uuid], job.ceiling))
        listed = [process for process in listed if job.pid in process.lineage]
    account = Account(reading.card, total)
    _add_reservations(account, peers)
    _add_uses(account, listed, [peer for peer in peers if peer.pid_space == asker.pid_space])
    account.used[asker.holder] = max(account.used[asker.holder], own_bytes)

    unowned = total - free - account.used.total() if job is None else 0
    account.outside = max(unowned, sum(process.nbytes for process in account.strangers))
    is_opaque = any(not (process.lineage and process.nbytes) for process in listed)
    unseen = [
        peer
        for peer in peers
        if peer.grant.cards.get(uuid) and not account.used[peer.holder]
        if is_opaque or peer.pid_space != asker.pid_space
    ]
    if unseen:
        # Across containers, and on Windows, memory cannot be traced to its process. What has
        # appeared since these holders came is taken to be theirs, so that it counts once.
        before = min(peer.outside.get(uuid, 0) for peer in unseen)
        theirs = sum(account.reserved[holder] for holder in {peer.holder for peer in unseen})
        account.outside -= max(0, min(theirs, account.outside - before))
    for job_entry in (peer for peer in peers if peer.job and peer.request):
        inside = {p.holder for p in peers if (p.uid, p.parent) == (job_entry.uid, job_entry.job)}
        account.members[job_entry.holder] = sum(map(account.claim, inside))
    claims = sum(map(account.claim, {*account.used, *account.reserved}))
    account.available = min(free, total - claims - account.outside)
    return account


def _add_reservations(account: Account, peers: Sequence[Entry]) -> None:
    uuid = account.card.uuid
    blocks: Counter[str] = Counter()
    for peer in peers:
        nbytes, base, holder = peer.grant.cards.get(uuid, 0), peer.base.get(uuid, 0), peer.holder
        if not 0 < nbytes <= account.card.total - base:
            continue  # Nothing, or more than can have been granted.
        if peer.kind == "reserve":
            blocks[holder] += nbytes
            account.bases[holder] = max(account.bases.get(holder, 0), base)
            nbytes = account.floors[holder] = account.bases[holder] + blocks[holder]
        account.reserved[holder] = max(account.reserved[holder], nbytes)


def _add_uses(account: Account, listed: Sequence[Process], peers: Sequence[Entry]) -> None:
    owners = {peer.pid: peer.holder for peer in peers}
    # A runtime's lease is for its own process. The others cover their descendants too.
    guardians = {
        peer.pid
        for peer in peers
        if peer.kind == "job" or (peer.kind == "reserve" and account.card.uuid in peer.grant.cards)
    }
    orphans = {pid: peer.holder for peer in peers if peer.orphaned for pid in peer.report.processes}
    owners |= orphans
    guardians.update(orphans)
    for process in listed:
        line = (pid for pid in process.lineage if pid in guardians or pid == process.pid)
        owner = next((owners[pid] for pid in line if pid in owners), None)
        if owner is not None:
            account.used[owner] += process.nbytes
        elif process.nbytes:
            account.strangers.append(process)
