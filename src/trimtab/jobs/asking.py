"""What a waiting job asks for of a card, as others come and go."""

from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from trimtab.ledger import queue, shares
from trimtab.ledger.books import Books
from trimtab.ledger.entries import Request
from trimtab.units import format_duration, format_size

#: A job whose size is a guess waits this long for programs outside the ledger.
OUTSIDERS_S: Final = 60.0


class Asking:
    def __init__(self, request: Request, say: Callable[[str], None], *, makes_do: bool) -> None:
        """If it `makes_do`, outsiders do not keep it waiting for ever."""
        self.request, self._say, self._makes_do = request, say, makes_do
        self._blocked_at: float | None = None
        self._has_said = False

    def __call__(self, books: Books) -> Request:
        request = self.request
        if books.asker.gpu_range and (share := shares.divide(books).get(books.asker.file)):
            return replace(request, gpu_memory=share, gpu_least=None)
        cards = [books.accounts[uuid] for uuid in request.cards if uuid in books.accounts]
        if not (self._makes_do and 0 < request.gpus <= len(cards)):
            return request
        possible = sum(
            queue.needed(books, request, a.card.uuid) <= a.without_outsiders for a in cards
        )
        card = sorted(cards, key=lambda account: -account.without_outsiders)[request.gpus - 1]
        # One that is known not to fit beside a big neighbour would only fail.
        if possible >= request.gpus or (request.gpu_memory and queue.is_taken(card)):
            self._blocked_at = None
            return request
        self._blocked_at = self._blocked_at or books.now
        if books.now - self._blocked_at < OUTSIDERS_S:
            return request
        if not self._has_said:
            self._has_said = True
            self._say(
                f"other programs have kept the card for {format_duration(OUTSIDERS_S)}, so it makes"
                f" do with {format_size(card.without_outsiders)}; --gpu-memory SIZE would wait on"
            )
        least = int(queue.WHOLE * card.without_outsiders)
        return replace(request, gpu_memory=request.gpu_memory or card.total, gpu_least=least)
