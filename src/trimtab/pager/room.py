"""How many bytes of pages one card has room for, as its cap and its other users change."""

import time

import torch

from trimtab.pager import settings

#: Seconds between looks at the card.
_INTERVAL = 0.1
#: The margin that is left to libraries, new kernels and other processes: this, or a share.
_FOR_LIBRARIES, _SHARE_FOR_LIBRARIES = 256 << 20, 64
#: The share of the allocator's memory left to fragmentation and scratch: at least, and at most.
_LEAST_SLACK, _MOST_SLACK = 1 / 48, 1 / 4
#: It grows by a step if the cache is emptied more often than this for each card's worth uploaded.
_SLACK_STEP, _FLUSHES = 1 / 64, 2


class Room:
    def __init__(self, device: int) -> None:
        self._device = device
        #: The most that the allocator could hold, and what it holds that is not pages.
        self.reach = self.unpaged = 0
        #: The most that it could hold if it were alone, and whether the margin has been taken.
        self.cap, self.is_crowded = 0, False
        self._slack = _LEAST_SLACK
        self._flushes = 0
        #: The bytes uploaded, and the flushes, when the slack was last adjusted.
        self._judged = 0, 0
        self._due = 0.0

    @property
    def for_pages(self) -> int:
        return int(self.reach * (1 - self._slack)) - self.unpaged

    def is_stale(self) -> bool:
        return time.monotonic() >= self._due

    def look(self, resident: int) -> None:
        """`resident` is the bytes of the pages that are on the card."""
        device = self._device
        with torch.cuda.device(device):
            stats = torch.cuda.memory_stats_as_nested_dict(device)
            free, total = torch.cuda.mem_get_info(device)
        cap = settings.cap(device)
        margin = min(_FOR_LIBRARIES, total // _SHARE_FOR_LIBRARIES)
        self.cap, self.is_crowded = cap, free < margin // 2
        self.reach = max(1, min(cap, stats["reserved_bytes"]["all"]["current"] + free - margin))
        # The free parts of segments that are not expandable seldom suit a page.
        held = sum(
            stats[f"{kind}_bytes"]["all"]["current"] for kind in ("allocated", "inactive_split")
        )
        self.unpaged = max(0, held - resident)
        self._flushes = stats["num_alloc_retries"] - stats["num_ooms"]
        self._due = time.monotonic() + _INTERVAL

    def adjust_slack(self, uploaded: int, *, is_steady: bool) -> None:
        """Trade room against the allocator emptying its cache, which waits for the whole card."""
        since, flushes = uploaded - self._judged[0], self._flushes - self._judged[1]
        if is_steady and since < self.reach:
            return
        if is_steady and flushes * self.reach > _FLUSHES * since:
            self._slack = min(_MOST_SLACK, self._slack + _SLACK_STEP)
        elif is_steady and not flushes:
            self._slack = max(_LEAST_SLACK, self._slack - _SLACK_STEP / 8)
        self._judged = uploaded, self._flushes
