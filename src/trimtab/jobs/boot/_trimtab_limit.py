"""Runs inside a job's Python processes: holds PyTorch to the job's limit, as that changes.

They talk to the launcher in the names of empty files, since a full disk still has room for those.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Bytes on each card, where 0 is no limit; or ASK, if the job has yet to reserve any.
LIMIT_VARIABLE = "TRIMTAB_GPU_LIMIT"
ASK = "ask"
#: From a process that waits for the job to reserve a card.
ASK_FILE = "gpu-wanted"
#: From the launcher, if the limit can change. The limit follows, and the most that it can become.
LIMIT_PREFIX = "gpu-limit-"
#: From a paged process. Its pid follows, the limit that it has heeded, and what it holds.
HEEDED_PREFIX = "gpu-heeded-"
#: From one that cannot go on, with its pid and the limit that it needs. Removing it answers.
NEEDS_PREFIX = "gpu-needs-"

_POLL_S = 0.1
#: Pages that are in use cannot leave at once, so it tries this often.
_TRIES = 5


def numbers(folder: str, prefix: str) -> list[tuple[int, ...]]:
    """Those in the names of the files of one kind."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    parts = (name[len(prefix) :].split("-") for name in names if name.startswith(prefix))
    return [tuple(map(int, each)) for each in parts if all(map(str.isdecimal, each))]


def tell(folder: str, before: str, prefix: str, *values: int) -> str:
    """Make a file, in place of the one at `before` if any. Returns its path, or else `before`."""
    path = os.path.join(folder, prefix + "-".join(map(str, values)))
    try:
        if before:
            os.rename(before, path)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        return before
    return path


def current(folder: str) -> int:
    """The limit, once the job has one."""
    given = os.environ.get(LIMIT_VARIABLE, "0")
    while True:
        for limit, _ in numbers(folder, LIMIT_PREFIX):
            return limit
        if given != ASK:
            return int(given)
        open(os.path.join(folder, ASK_FILE), "a").close()
        time.sleep(_POLL_S / 2)


class Cap:
    """The cap on one card's allocator. The program may lower it further, but not lift it."""

    def __init__(self, torch: Any, device: int, total: int, nbytes: int) -> None:
        self._device, self._total = device, total
        # PYTORCH_ALLOC_CONF may have lowered it already. Before 2.6, that cannot be asked or done.
        self._wish = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        # The public function may be what is starting CUDA just now, so it is too late to wrap that.
        self._set, torch._C._cuda_setMemoryFraction = torch._C._cuda_setMemoryFraction, self._ask
        self._sizes: set[int] = set()
        self.hold_to(nbytes)

    def hold_to(self, nbytes: int) -> None:
        nbytes = min(self._total, max(0, nbytes))
        self._sizes.update((nbytes - 1, nbytes))
        self._most = nbytes / self._total
        self._set(min(self._wish, self._most), self._device)

    def _ask(self, fraction: float, index: int) -> None:
        if index == self._device:
            # One who reads the cap and later puts it back wishes for nothing.
            self._wish = 1.0 if round(fraction * self._total) in self._sizes else fraction
            fraction = min(fraction, self._most)
        self._set(fraction, index)


class Follower:
    """A thread that moves the caps with the limit, and has the pager give back what is over."""

    def __init__(
        self,
        folder: str,
        limit: int,
        caps: dict[int, Cap],
        context: Callable[[int], int],
        pager: Any,
    ) -> None:
        """`context` measures a device's. `pager` is None unless this process is paged."""
        self._folder, self._caps, self._context, self._pager = folder, caps, context, pager
        self._limit, self._most, self._tries = limit, 0, 0
        self._heeded = ""
        #: How many allocations have failed, and the limit at the latest.
        self._failures = self._failed_at = 0
        self._pid, self._running = os.getpid(), _thread.allocate_lock()
        if pager is not None:
            pager.watch(more_room=self._wait_for)
        atexit.register(self._stop)
        _thread.start_new_thread(self._run, ())

    def failed_at(self) -> int:
        """The limit under which an allocation last failed, or 0."""
        stats = map(sys.modules["torch"].cuda.memory_stats, self._caps)
        if (failures := sum(each.get("num_ooms", 0) for each in stats)) > self._failures:
            self._failures, self._failed_at = failures, self._limit
        return self._failed_at

    def _stop(self) -> None:
        """A thread that is inside PyTorch while Python ends would abort the process."""
        if os.getpid() == self._pid:
            self._running.acquire(timeout=10)

    def _run(self) -> None:
        import signal

        if hasattr(signal, "pthread_sigmask"):  # They are for the program's own threads.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        sys.modules["torch"].cuda.init()  # It returns once the thread that starts CUDA has done so.
        while True:
            with self._running:
                try:
                    self._follow()
                except RuntimeError:
                    return  # A broken card, of which the program will hear soon enough.
            time.sleep(_POLL_S)

    def _follow(self) -> None:
        if self._given() == (self._limit, self._most) and not self._tries:
            return
        if self._pager is None:
            self._move_caps()
            return
        with self._pager.lock():
            self._move_caps()
            over = [device for device in self._caps if not self._pager.shrink(device)]
            self._tries = max(0, self._tries - 1) if over else 0
            if not self._tries:
                reserved = sys.modules["torch"].cuda.memory_reserved
                held = max(self._context(device) + reserved(device) for device in self._caps)
                news = (os.getpid(), self._limit, held)
                self._heeded = tell(self._folder, self._heeded, HEEDED_PREFIX, *news)

    def _given(self) -> tuple[int, ...]:
        return next(iter(numbers(self._folder, LIMIT_PREFIX)), (self._limit, self._most))

    def _move_caps(self) -> None:
        given = self._given()
        if given != (self._limit, self._most):
            self.failed_at()
            self._limit, self._most = given
            self._tries = 0 if self._pager is None else _TRIES
            for device, cap in self._caps.items():
                cap.hold_to(self._limit - self._context(device))

    def _wait_for(self, device: int, least: int, wanted: int) -> bool:
        """For the pager, whose allocator needs at least so many bytes. True if it has got more."""
        before = self._limit
        self._follow()
        context = self._context(device) if device in self._caps else self._most
        if self._limit <= before < self._most and context + least <= self._most:
            nbytes = min(self._most, context + wanted)
            path = tell(self._folder, "", NEEDS_PREFIX, os.getpid(), nbytes)
            while os.path.exists(path):
                time.sleep(_POLL_S / 2)
                self._follow()
            self._follow()
        return self._limit > before
