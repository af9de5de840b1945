"""All the pages of the process, and what keeps each from moving."""

import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trimtab.devices import errors
from trimtab.pager.host import HostRoom
from trimtab.pager.operators import tensors_in
from trimtab.pager.pages import Page, can_move
from trimtab.pager.planner import Planner
from trimtab.pager.policy import LEAST_BYTES
from trimtab.units import format_size

#: An address may have been copied where it cannot be followed, as into a `ctypes` argument. So
#: the latest few pages whose addresses were taken stay put for the next few operators.
_RECENT_ADDRESSES, _GRACE = 16, 4


class Table:
    def __init__(
        self, limits: list[HostRoom], is_in_use: Callable[[torch.UntypedStorage], bool]
    ) -> None:
        self._limits, self._is_in_use = limits, is_in_use
        self.clear()

    def clear(self) -> None:
        self.cards: dict[int, Planner] = {}
        #: How many operators have come to the pager.
        self.operators = 0
        #: When each call into an extension that is now running began.
        self.foreign_calls: list[int] = []
        self._pages: dict[int, Page] = {}
        self._dead: deque[Page] = deque()
        self._addressed: deque[tuple[Page, int]] = deque(maxlen=_RECENT_ADDRESSES)

    def card(self, device: int) -> Planner:
        if device not in self.cards:
            self.cards[device] = Planner(device, self._limits, self.can_move)
        return self.cards[device]

    def find(self, storage: torch.UntypedStorage) -> Page | None:
        page = self._pages.get(storage._cdata)
        return page if page is not None and page.ref() is storage else None

    def page(self, storage: torch.UntypedStorage, made_at: int = 0) -> Page | None:
        """Its page, which is made if need be. None if it is not for paging."""
        page, nbytes = self.find(storage), storage.nbytes()
        if page is None:
            if nbytes < LEAST_BYTES or not can_move(storage):
                return None
            page = self.add(Page(storage, self._dead, made_at))
            if not made_at:  # It has been counted as memory that is not pages.
                room = self.cards[page.device].room
                room.unpaged = max(0, room.unpaged - nbytes)
        elif page.nbytes != nbytes:  # Only a resident page with no host copy is ever resized.
            mover = self.cards[page.device].mover
            mover.remove(page)
            page.nbytes = nbytes
            mover.add(page)
        return page

    def add(self, page: Page) -> Page:
        self.bury_dead()  # One of them may have had its key.
        self._pages[page.key] = page
        self.card(page.device).mover.add(page)
        return page

    def new_page(self, storage: torch.UntypedStorage) -> Page:
        """One that has yet to be added."""
        return Page(storage, self._dead, time.monotonic_ns())

    def bury_dead(self) -> None:
        while self._dead:
            page = self._dead.popleft()
            if self._pages.get(page.key) is page:
                del self._pages[page.key]
                card = self.cards[page.device]
                with self.unless_broken(card):
                    card.mover.bury(page)
                card.forecast.bury(page)

    @contextmanager
    def unless_broken(self, card: Planner) -> Iterator[None]:
        """For housekeeping, which must not let one broken card stop the work on the others."""
        try:
            yield
        except torch.AcceleratorError:
            device = card.mover.device
            pages = [page for page in self._pages.values() if page.device == device]
            errors.never_free([card, [page.ref() for page in pages]])
            for page in pages:
                del self._pages[page.key]
            self.cards.pop(device, None)

    def find_old_storages(self) -> None:
        """Make pages of the tensors from before paging began, which no operator has used since."""
        for found in gc.get_objects():
            if issubclass(type(found), torch.Tensor) and _is_plain(found):
                for tensor in tensors_in([found, found.grad if found.is_leaf else None]):
                    self.page(tensor.untyped_storage())

    def note_address(self, page: Page) -> None:
        self._addressed.append((page, self.operators))

    def can_move(self, page: Page) -> bool:
        if page.holds or page.fixed_by or page.nbytes < LEAST_BYTES:
            return False
        if self.foreign_calls and page.made_at > min(self.foreign_calls):
            return False
        since = self.operators - _GRACE
        if any(each is page and when >= since for each, when in self._addressed):
            return False
        storage = page.ref()
        # One that was resized outside an operator is measured again at its next use.
        is_as_known = storage is not None and storage.nbytes() == page.nbytes
        return storage is not None and is_as_known and not self._is_in_use(storage)

    def why_full(self, device: int) -> str:
        """What holds the card's memory, once nothing more can be evicted."""
        card = self.card(device)
        held = Counter(
            {f"storages under {format_size(LEAST_BYTES)} and workspaces": card.room.unpaged}
        )
        for page in card.mover.resident:
            held[page.fixed_by or "running operators, extensions and `data_ptr`"] += page.nbytes
        holders = (f"{format_size(size)} by {who}" for who, size in held.most_common() if size)
        return (
            f"trimtab has paged out all that it can. Of the {format_size(card.room.reach)} that it"
            f" may use on cuda:{device}, this is held: {'; '.join(holders) or 'nothing'}."
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has data of its own, unlike a fake tensor or one that `vmap` has wrapped."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapped and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
