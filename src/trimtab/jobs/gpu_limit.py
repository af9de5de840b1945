"""The launcher's side of `boot/_trimtab_limit.py`: the GPU memory that a job's PyTorch may take."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.devices import processes
from trimtab.jobs.boot import _trimtab_limit as protocol


class GpuLimit:
    def __init__(self, folder: Path) -> None:
        self.nbytes = 0
        self._folder, self._path = folder, ""
        self._most = 0
        #: It is given each new limit, before any process can see that.
        self.on_change: Callable[[int], None] = lambda _: None

    @property
    def is_asked_for(self) -> bool:
        """Whether a process waits for the job to reserve a card."""
        return (self._folder / protocol.ASK_FILE).exists()

    @property
    def most(self) -> int:
        """The most that the limit can become, as far as is known."""
        return max(self.nbytes, self._most)

    def set(self, nbytes: int, most: int) -> None:
        """A paged process asks for up to `most`, if it cannot go on with `nbytes`."""
        if not self._path or (nbytes, most) != (self.nbytes, self._most):
            self.nbytes, self._most = nbytes, most
            self.on_change(nbytes)
            self._path = protocol.tell(
                str(self._folder), self._path, protocol.LIMIT_PREFIX, nbytes, most
            )

    def has_pagers(self) -> bool:
        """Whether any process can give memory back."""
        return bool(self._news(protocol.HEEDED_PREFIX, 3))

    def held(self) -> int | None:
        """The most that a paged process has on a card; None until all have heeded the limit."""
        news = self._news(protocol.HEEDED_PREFIX, 3)
        is_heeded = all(limit == self.nbytes for _, limit, _ in news)
        return max((held for _, _, held in news), default=0) if is_heeded else None

    def needed(self) -> int:
        """The limit that paged processes are waiting for, or 0."""
        return max((nbytes for _, nbytes in self._news(protocol.NEEDS_PREFIX, 2)), default=0)

    def answer(self) -> None:
        """Let those that wait go on with what the limit is now."""
        for path in self._folder.glob(f"{protocol.NEEDS_PREFIX}*"):
            with suppress(OSError):
                path.unlink()

    def _news(self, prefix: str, count: int) -> list[tuple[int, ...]]:
        found = protocol.numbers(str(self._folder), prefix)
        return [each for each in found if len(each) == count and _is_alive(each[0])]


def _is_alive(pid: int) -> bool:
    return processes.status(pid) not in (None, psutil.STATUS_ZOMBIE)
