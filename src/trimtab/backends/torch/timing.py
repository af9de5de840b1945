"""When work on a GPU happened, by the host's clock."""

import time

import torch

Marks = tuple[torch.cuda.Event, torch.cuda.Event]


class StreamClock:
    """Tells the times of one stream's events as `time.perf_counter_ns` would.

    CUDA gives only the time between two events, so each is reckoned from the last. No work starts
    before it was queued or ends after it was seen to, which corrects the first guess and any drift.
    """

    def __init__(self) -> None:
        self._last: tuple[torch.cuda.Event, int] | None = None

    def span(self, marks: Marks, queued: int) -> tuple[int, int]:
        """Both events have happened."""
        began, ended = marks
        start, length, last = queued, max(0, _between(began, ended)), self._last
        if last is not None:
            latest = time.perf_counter_ns() - length
            start = max(queued, min(last[1] + _between(last[0], began), latest))
        self._last = ended, start + length
        return start, start + length


def _between(first: torch.cuda.Event, second: torch.cuda.Event) -> int:
    return int(first.elapsed_time(second) * 1e6)
