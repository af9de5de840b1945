"""How paged jobs divide a card, among themselves and with those who wait for it.

Each works this out from the same books, and then gives back or takes the difference.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trimtab.ledger import queue
from trimtab.ledger.books import Books, Room
from trimtab.ledger.entries import Entry, Grant, Range

#: How much longer a job is expected to take while it pages. See docs/benchmarks.md.
_PAGED_SLOWDOWN = 2.0


def divide(books: Books) -> dict[str, int]:
    """By file, what each paged holder, and each paged waiter that should start, gets of a card."""
    books = books.from_outside()
    holders = {uuid: _holders(books, uuid) for uuid in books.accounts}
    ranges = {
        uuid: {e.file: e.gpu_range for e in held if e.gpu_range} for uuid, held in holders.items()
    }
    # What there would be, if every paged job went down to its least.
    free, squeezed = books.room(), books.room()
    for uuid, held in holders.items():
        claims = sum(books.accounts[uuid].claim(entry.holder) for entry in held)
        squeezed.cards[uuid] += claims - sum(each.least for each in ranges[uuid].values())
    spare = dict(squeezed.cards)

    for waiter in books.waiters():
        grant = _admit(books, waiter, holders, free, squeezed)
        if grant is None:
            queue.set_aside(books, waiter, free)
            queue.set_aside(books, waiter, squeezed)
            continue
        queue.take(books, waiter, grant, free)
        queue.take(books, waiter, grant, squeezed)
        for uuid, nbytes in grant.cards.items():
            spare[uuid] -= max(0, nbytes - books.accounts[uuid].spare(waiter))
            if waiter.gpu_range is not None and holders[uuid]:
                ranges[uuid][waiter.file] = waiter.gpu_range

    shares: dict[str, int] = {}
    for uuid, claimants in ranges.items():
        for file, nbytes in _fill(claimants, spare[uuid]).items():
            shares[file] = min(nbytes, shares.get(file, nbytes))
    return shares


def _holders(books: Books, uuid: str) -> list[Entry]:
    peers = books.card_peers(uuid)
    return [e for e in peers if e.gpu_range and e.request is None and e.grant.cards.get(uuid)]


def _admit(
    books: Books, waiter: Entry, holders: Mapping[str, Sequence[Entry]], free: Room, squeezed: Room
) -> Grant | None:
    """The least with which `waiter` would start, if it should."""
    request, wanted = waiter.request, waiter.gpu_range
    assert request is not None
    if wanted is not None:
        # What it asks for now may be an earlier share.
        waiter = replace(waiter, request=replace(request, gpu_memory=wanted.need))
    grant = queue.place(books, waiter, free)
    if not isinstance(grant, Grant):
        if wanted is not None:
            shared = tuple(uuid for uuid in request.cards if holders.get(uuid))
            request = replace(request, cards=shared, gpu_memory=wanted.least, gpu_least=None)
        grant = queue.place(books, replace(waiter, request=request), squeezed)
        if not isinstance(grant, Grant):
            return None
        rivals = [holder for uuid in grant.cards for holder in holders[uuid]]
        if not _is_better_together(books, waiter, grant, rivals):
            return None
    cards = {
        uuid: wanted.least if wanted and holders[uuid] else queue.needed(books, request, uuid)
        for uuid in grant.cards
    }
    return replace(grant, cards=cards)


def _is_better_together(books: Books, waiter: Entry, grant: Grant, rivals: Sequence[Entry]) -> bool:
    """Whether the jobs' ends add up to less than if `waiter` had its turn afterwards.

    It is spared the rest of their time. It may have to page, and at worst they lose the card for
    as long as it runs. Where nobody knows the times, it may be short, and so need not wait.
    """
    lasts, request = waiter.report.lasts, waiter.request
    assert request is not None
    if lasts is None or not waiter.grant.is_empty:
        return True
    ends = (rival.report.ends[0] for rival in rivals if rival.report.ends)
    saved = min(ends, default=math.inf) - books.now
    needs = sum(rival.gpu_range.need for rival in rivals if rival.gpu_range)
    needs += sum(queue.needed(books, request, uuid) for uuid in grant.cards)
    if needs <= sum(books.accounts[uuid].without_outsiders for uuid in grant.cards):
        return True
    takes = lasts * (_PAGED_SLOWDOWN if waiter.gpu_range else 1)
    lost = takes * max((rival.report.gpu_busy for rival in rivals), default=0)
    return saved > takes - lasts + lost


def _fill(ranges: Mapping[str, Range], spare: int) -> dict[str, int]:
    """Raise the lowest first: each up to its need, and then, with what is over, to its most."""
    shares = {file: each.least for file, each in ranges.items()}
    pool = sum(shares.values()) + max(0, spare)
    for limit in ("need", "most"):
        tops = {file: max(shares[file], getattr(each, limit)) for file, each in ranges.items()}
        level, too_high = 0, max(tops.values(), default=0) + 1
        while too_high - level > 1:
            middle = (level + too_high) // 2
            fits = sum(_at_level(middle, shares, tops).values()) <= pool
            level, too_high = (middle, too_high) if fits else (level, middle)
        shares = _at_level(level, shares, tops)
    return shares


def _at_level(level: int, floors: Mapping[str, int], tops: Mapping[str, int]) -> dict[str, int]:
    return {file: max(floor, min(level, tops[file])) for file, floor in floors.items()}
