"""Says what a waiter waits for, and for whom."""

from collections.abc import Iterable

from trimtab.devices import processes
from trimtab.ledger.accounts import Account
from trimtab.ledger.books import Books
from trimtab.ledger.entries import Entry, Resource
from trimtab.ledger.queue import Shortage
from trimtab.units import format_size, printable

UNNAMED = "something that the driver does not name"
_MOST_NAMED = 4


def who(entry: Entry) -> str:
    user = f" of {processes.user_name(entry.uid)}" if entry.uid != processes.own_uid() else ""
    what = f"job {entry.job}" if entry.kind == "job" else f"process {entry.pid}"
    return f"{what} ({printable(entry.name)}){user}"


def reason(books: Books, shortage: Shortage) -> str:
    """What follows "waiting for"."""
    if shortage.behind is not None:
        wanted = " and ".join(_wanted(books, resource) for resource in shortage.lacking)
        return f"{wanted}, behind {who(shortage.behind)}, which asked first"
    return "; and for ".join(
        f"{_wanted(books, resource)}: {_holders(books, resource)}" for resource in shortage.lacking
    )


def card_holders(books: Books, account: Account) -> list[str]:
    """Everyone but the asker who has memory on a card, the biggest first."""
    entries = {entry.holder: entry for entry in books.others if entry.holder != books.asker.holder}
    found = [(account.claim(holder), who(entry)) for holder, entry in entries.items()]
    listed = sum(process.nbytes for process in account.strangers)
    if listed <= account.outside:  # Otherwise they are taken to be holders in containers.
        found += [(p.nbytes, processes.describe(p.pid)) for p in account.strangers]
    if (unlisted := account.outside - listed) > account.total // 20:
        found.append((unlisted, UNNAMED))
    return [f"{name} holds {format_size(n)}" for n, name in sorted(found, reverse=True) if n]


def _wanted(books: Books, resource: Resource) -> str:
    request = books.asker.request
    assert request is not None
    if resource == "cores":
        return f"{request.cpus} core{'s' * (request.cpus > 1)}"
    if resource == "memory":
        return f"{format_size(request.memory)} of host memory"
    if resource == "slot":
        return f"a turn as {printable(request.slot)} (at most {request.max_concurrent} at once)"
    if request.gpu_memory is None:
        return f"{request.gpus} GPUs to itself" if request.gpus > 1 else "a GPU to itself"
    each = f" on each of {request.gpus} cards" if request.gpus > 1 else ""
    return f"{format_size(request.gpu_memory)} of GPU memory{each}"


def _holders(books: Books, resource: Resource) -> str:
    request = books.asker.request
    assert request is not None
    if resource == "cores":
        return _list(f"{who(e)} holds {len(e.grant.cores)}" for e in books.core_holders)
    if resource == "memory":
        held = [f"{who(e)} holds {format_size(e.grant.memory)}" for e in books.memory_holders]
        return _list(held) or f"other programs leave {format_size(books.host.free_memory)}"
    if resource == "slot":
        return _list(f"{who(e)} is running" for e in books.others if e.grant.slot == request.slot)
    cards = [books.accounts[uuid] for uuid in request.cards if uuid in books.accounts]
    named = [(account.card.index, _list(card_holders(books, account))) for account in cards]
    text = "; ".join(f"on GPU {index}, {holders}" for index, holders in named if holders)
    return text or "too little is left beside what this process and the driver hold"


def _list(items: Iterable[str]) -> str:
    shown = list(items)
    rest = [f"and {len(shown) - _MOST_NAMED} more"] if len(shown) > _MOST_NAMED else []
    return ", ".join(shown[:_MOST_NAMED] + rest)
