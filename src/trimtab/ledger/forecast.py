"""When each waiter is expected to start, if everybody ends when they expect to."""

import math
from collections.abc import Iterable

from trimtab.ledger import queue
from trimtab.ledger.books import Books, Room
from trimtab.ledger.entries import Entry, Grant


def expected_starts(books: Books) -> dict[str, float]:
    """By file. A waiter is left out if its start depends on an end that nobody knows."""
    ends = {e.file: max(books.now, e.report.ends[0]) for e in books.others if e.report.ends}
    waiting = books.waiters()
    starts: dict[str, float] = {}
    #: The waiters that have started by `now`, with their grants and ends.
    running: list[tuple[Entry, Grant, float]] = []
    now = books.now
    while waiting and now < math.inf:
        running = [started for started in running if started[2] > now]
        room = _room_at(books, ends, now)
        for entry, grant, _ in running:
            queue.take(books, entry, grant, room)
        for waiter in list(waiting):
            is_held_back = any(_rivals(w, waiter) for w in waiting[: waiting.index(waiter)])
            if not is_held_back and isinstance(got := queue.place(books, waiter, room), Grant):
                waiting.remove(waiter)
                queue.take(books, waiter, got, room)
                starts[waiter.file] = now
                lasts = waiter.report.lasts
                running.append((waiter, got, math.inf if lasts is None else now + lasts))
        now = _next(now, [*ends.values(), *(end for _, _, end in running)])
    return starts


def _room_at(books: Books, ends: dict[str, float], when: float) -> Room:
    return books.room(lambda entry: ends.get(entry.file, math.inf) <= when)


def _rivals(first: Entry, second: Entry) -> bool:
    """Whether `second` is taken to stay behind `first`. Overtaking would only make it sooner."""
    assert first.request is not None and second.request is not None
    same_slot = first.request.slot == second.request.slot
    shared = first.short & second.short
    return bool(shared - {"slot"} or (shared and same_slot))


def _next(now: float, times: Iterable[float]) -> float:
    return min((when for when in times if when > now), default=math.inf)
