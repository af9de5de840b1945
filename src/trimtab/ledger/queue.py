"""Whose turn it is. Every asker applies these rules to the same books, so they agree.

Requests are served in order. One may overtake a waiter only if all that have overtaken it still
leave it enough. So a waiter starts, at the latest, when everything that came before it has ended.
"""

from msgspec import Struct

from trimtab.ledger.accounts import Account
from trimtab.ledger.books import Books, Room, outranks
from trimtab.ledger.entries import Entry, Grant, Request, Resource

#: A request for a card to itself takes all that is left of one that is this free.
WHOLE = 0.75
#: Outsiders that hold no more than this share of a card, as a desktop does, may stay for good.
_LASTING = 0.5


class Shortage(Struct, frozen=True):
    lacking: tuple[Resource, ...]
    #: The waiter that it must not overtake, if there would otherwise be enough.
    behind: Entry | None = None


def decide(books: Books) -> Grant | Shortage:
    if isinstance(outcome := place(books, books.asker, books.room()), Shortage):
        return outcome
    room, ahead = share(books)
    if isinstance(outcome := place(books, books.asker, room), Shortage):
        cause = (w for w in ahead if w.short.intersection(outcome.lacking))
        return Shortage(outcome.lacking, next(cause, ahead[0]))
    return outcome


def share(books: Books) -> tuple[Room, list[Entry]]:
    """What the waiters ahead of the asker leave for it, and who they are."""
    asker, ahead = books.asker, books.ahead()
    # What is left for the asker, and for a waiter that holds nothing.
    left = books.room()
    fair = left.copy()
    for waiter in ahead:
        if isinstance(grant := place(books, waiter, fair), Grant):
            take(books, waiter, grant, left)
            take(books, waiter, grant, fair)
        elif asker.kind != "runtime" or waits_for_leases(books, waiter):
            set_aside(books, waiter, fair)
            # One that a waiter is waiting for must not wait for that waiter in turn.
            if not books.holds_up(waiter):
                set_aside(books, waiter, left)
    return left, ahead


def allowance(books: Books, uuid: str) -> int:
    """The most of a card that the asker could be granted now."""
    return _card_room(books, books.asker, share(books)[0])[uuid]


def waits_for_leases(books: Books, waiter: Entry) -> bool:
    """Whether `waiter` would fit if runtimes let go. They soon do, so till then they may go on."""
    room = books.room(lambda entry: entry.kind == "runtime")
    if books.asker.kind == "runtime" and books.asker.holder != waiter.holder:
        for uuid, account in books.accounts.items():
            room.cards[uuid] += account.claim(books.asker.holder)
    return isinstance(place(books, waiter, room), Grant)


def all_fit(books: Books, waiters: list[Entry]) -> bool:
    room = books.room()
    for waiter in waiters:
        if isinstance(grant := place(books, waiter, room), Shortage):
            return False
        take(books, waiter, grant, room)
    return True


def place(books: Books, entry: Entry, room: Room) -> Grant | Shortage:
    request = entry.request
    assert request is not None
    fitting = _fitting_cards(books, entry, room)
    # The emptiest card is likely the idlest. Holders that reserve nothing break a tie.
    chosen = sorted(fitting, key=lambda uuid: (-fitting[uuid], _users(books, uuid)))[: request.gpus]
    near = {core for uuid in chosen for core in books.accounts[uuid].card.near}
    free_cores = sorted(set(request.cores) - room.busy_cores, key=lambda c: (c not in near, c))
    lacks: dict[Resource, bool] = {
        "gpu": len(chosen) < request.gpus,
        "cores": len(free_cores) < request.cpus or room.exceeds(entry, "cores", request.cpus),
        "memory": request.memory > max(0, room.memory)
        or room.exceeds(entry, "memory", request.memory),
        "slot": 0 < request.max_concurrent <= room.slots[request.slot],
    }
    if any(lacks.values()):
        return Shortage(tuple(resource for resource, lacked in lacks.items() if lacked))
    cards = {
        uuid: fitting[uuid] if request.gpu_memory is None else needed(books, request, uuid)
        for uuid in dict.fromkeys(request.cards)
        if uuid in chosen
    }
    return Grant(tuple(sorted(free_cores[: request.cpus])), request.memory, cards, request.slot)


def take(books: Books, entry: Entry, grant: Grant, room: Room) -> None:
    room.busy_cores.update(grant.cores)
    room.memory -= grant.memory
    room.slots[grant.slot] += 1
    room.allocate(entry, len(grant.cores), grant.memory)
    for uuid, nbytes in grant.cards.items():
        room.cards[uuid] -= max(0, nbytes - books.accounts[uuid].spare(entry))


def still_fits(books: Books, grant: Grant) -> bool:
    """Whether `grant` is free of conflict with what others have taken since it was chosen."""
    request, room = books.asker.request, books.room()
    assert request is not None
    has = _card_room(books, books.asker, room)
    return (
        room.busy_cores.isdisjoint(grant.cores)
        and grant.memory <= max(0, room.memory)
        and not room.exceeds(books.asker, "cores", len(grant.cores))
        and not room.exceeds(books.asker, "memory", grant.memory)
        and all(nbytes <= has[uuid] for uuid, nbytes in grant.cards.items())
        and not 0 < request.max_concurrent <= room.slots[request.slot]
    )


def needed(books: Books, request: Request, uuid: str) -> int:
    """The least that `request` takes of a card."""
    account = books.accounts[uuid]
    if request.gpu_memory is None:
        return to_itself(account)
    if request.gpu_least is None:
        return request.gpu_memory
    return max(request.gpu_least, min(request.gpu_memory, account.without_outsiders))


def to_itself(account: Account) -> int:
    """The least that counts as a card to oneself."""
    return int(WHOLE * (account.total if is_taken(account) else account.without_outsiders))


def is_taken(account: Account) -> bool:
    """Whether outsiders hold so much of a card that they are worth waiting for."""
    return account.outside > _LASTING * account.total


def stepping_back(books: Books) -> float:
    """When the asker counts as having asked: no sooner than its user's more urgent rivals.

    It falls behind them, rather than they jump ahead, so that no other user is overtaken.
    """
    request = books.asker.request
    assert request is not None
    urgent = (w for w in books.waiters() if outranks(w, books.asker) and _takes_from(request, w))
    return max([books.asker.asked, *(waiter.asked for waiter in urgent)])


def _takes_from(request: Request, waiter: Entry) -> bool:
    theirs = waiter.request
    assert theirs is not None
    takes = {
        "gpu": request.gpu_memory != 0 and not set(request.cards).isdisjoint(theirs.cards),
        "cores": request.cpus and not set(request.cores).isdisjoint(theirs.cores),
        "memory": request.memory,
        "slot": request.slot == theirs.slot,
    }
    return any(takes[resource] for resource in waiter.short)


def _card_room(books: Books, entry: Entry, room: Room) -> dict[str, int]:
    return {
        uuid: max(0, nbytes + books.accounts[uuid].spare(entry))
        for uuid, nbytes in room.cards.items()
    }


def _fitting_cards(books: Books, entry: Entry, room: Room) -> dict[str, int]:
    request, has = entry.request, _card_room(books, entry, room)
    assert request is not None
    return {u: has[u] for u in request.cards if u in has and has[u] >= needed(books, request, u)}


def _users(books: Books, uuid: str) -> int:
    return sum(uuid in entry.grant.cards for entry in books.others)


def set_aside(books: Books, waiter: Entry, room: Room) -> None:
    """Keep from later requests what `waiter` will need, of the resources that it is short of."""
    request = waiter.request
    assert request is not None
    if request.max_concurrent:
        room.slots[request.slot] += 1
    emptied = books.room(lambda entry: entry.holder != waiter.holder)
    if isinstance(place(books, waiter, emptied), Shortage):
        return  # It waits for outsiders, who may stay for ever.
    later = books.room(lambda entry: entry.holder != waiter.holder and entry.since <= waiter.asked)
    short = waiter.short
    if waiter.allocation not in (None, books.asker.allocation):
        short -= {"cores", "memory"}  # It waits for its own allocation's.
    room.allocate(waiter, request.cpus * ("cores" in short), request.memory * ("memory" in short))
    if "memory" in short:
        room.memory = min(room.memory, later.memory - request.memory)
    if "cores" in short:
        usable = set(request.cores) - later.busy_cores
        busy_first = sorted(usable, key=lambda core: (core not in room.busy_cores, core))
        room.busy_cores.update(busy_first[: request.cpus])
    if "gpu" in waiter.short:
        possible, soon = (
            _fitting_cards(books, waiter, emptied),
            _fitting_cards(books, waiter, later),
        )
        best = sorted(possible, key=lambda uuid: (uuid not in soon, -room.cards[uuid], uuid))
        for uuid in best[: request.gpus]:
            more = needed(books, request, uuid) - books.accounts[uuid].spare(waiter)
            room.cards[uuid] = min(room.cards[uuid], later.cards[uuid] - more)
