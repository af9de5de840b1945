"""How many bytes of pages one card has room for, as its cap and its other users change."""

import time

import torch

#: Seconds between looks at the card.
_INTERVAL = 0.1
#: Libraries and newly loaded kernels allocate beside PyTorch: this much, or a share of the card.
_FOR_LIBRARIES, _SHARE_FOR_LIBRARIES = 256 << 20, 64
#: The share of the allocator's memory left to fragmentation and scratch: at least, and at most.
_LEAST_SLACK, _MOST_SLACK = 1 / 48, 1 / 4
_SLACK_STEP, _SLACK_DECAY = 1 / 64, 0.995


class Room:
    def __init__(self, device: int) -> None:
        self._device = device
        #: The most that the allocator could hold, and what it holds that is not pages.
        self.reach = self.unpaged = 0
        self._slack = _LEAST_SLACK
        self._flushes: int | None = None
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
            cap = int(total * min(1.0, torch.cuda.get_per_process_memory_fraction(device)))
        spare = free - min(_FOR_LIBRARIES, total // _SHARE_FOR_LIBRARIES)
        self.reach = max(1, min(cap, stats["reserved_bytes"]["all"]["current"] + spare))
        self.unpaged = max(0, stats["allocated_bytes"]["all"]["current"] - resident)
        # To recover by itself, the allocator empties its cache, which waits for the whole card.
        flushes = stats["num_alloc_retries"] - stats["num_ooms"]
        if self._flushes is not None and flushes > self._flushes:
            self._slack = min(_MOST_SLACK, self._slack + _SLACK_STEP)
        else:
            self._slack = max(_LEAST_SLACK, self._slack * _SLACK_DECAY)
        self._flushes, self._due = flushes, time.monotonic() + _INTERVAL
