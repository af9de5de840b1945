"""Runs in a job's process once the pager is loaded: bounds its host memory, and reports for it.

That Python may have only the pager's needs, so this imports no package but psutil.
"""

import json
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Final

import psutil

from trimtab.units import MOST_BYTES, format_size

if TYPE_CHECKING:
    from trimtab.pager import Figures

#: The job's `--memory` in bytes, a space, and its launcher's pid.
MEMORY_VARIABLE: Final = "TRIMTAB_MEMORY_LIMIT"
#: In the job's folder, with a pid after it.
REPORT_PREFIX: Final = "gpu-paging-"

#: Finding a job's processes, and counting shared pages once, are slow. They are done this seldom.
_RECOUNT_S = 1.0
#: Mapped files are left out, since the kernel can drop them. Pinned memory is of either kind.
_RESIDENT = (b"RssAnon:", b"RssShmem:")
_PROPORTIONAL = (b"Pss_Anon:", b"Pss_Shmem:")


class Reporter:
    def __init__(self, folder: str, contexts: Mapping[int, int]) -> None:
        """`contexts` has their sizes by device, once they are known."""
        self._folder, self._contexts = folder, contexts
        self.has_paged = False
        self._began = time.monotonic()
        self._limit, self._launcher = map(int, os.environ.get(MEMORY_VARIABLE, "0 0").split())
        #: By pid, how much of each of the job's processes is counted in another too.
        self._shared: dict[int, int] = {}
        self._recount_due = 0.0

    def host_room(self) -> tuple[int, str]:
        if not self._limit:
            return MOST_BYTES, "the host's memory"
        if (now := time.monotonic()) >= self._recount_due or os.getpid() not in self._shared:
            pids = self._members()
            self._shared = {pid: _counted_twice(pid) if len(pids) > 1 else 0 for pid in pids}
            self._recount_due = now + _RECOUNT_S
        used = sum(
            max(0, _total(pid, "status", _RESIDENT) - shared)
            for pid, shared in self._shared.items()
        )
        # Ranks fill up in step, and would all take the same last bytes.
        askers = sum(pid == os.getpid() or os.path.exists(self._path(pid)) for pid in self._shared)
        room = max(0, self._limit - used) // askers
        return room, f"the job's --memory of {format_size(self._limit)}"

    def report(self, figures: "Figures") -> None:
        if not (figures.uploaded or figures.downloaded or figures.peak_out or figures.on_cpu):
            return
        self.has_paged = True
        report = {
            "began": self._began,
            "written": time.monotonic(),
            "context": max(self._contexts.values(), default=None),
            "uploaded": figures.uploaded,
            "downloaded": figures.downloaded,
            "seconds_lost": figures.seconds_lost,
            "peak_out": figures.peak_out,
            "needed": figures.needed,
            "on_cpu": figures.on_cpu,
        }
        path = self._path(os.getpid())
        draft = os.path.join(self._folder, f"gpu-draft-{threading.get_native_id()}")
        with suppress(OSError):  # A full disk is no reason to stop the work.
            with open(draft, "w") as file:
                json.dump(report, file)
            os.replace(draft, path)

    def _path(self, pid: int) -> str:
        return os.path.join(self._folder, f"{REPORT_PREFIX}{pid}")

    def _members(self) -> list[int]:
        """The descendants of the keeper, which is the launcher's child."""
        with suppress(psutil.Error):
            for ancestor in psutil.Process().parents():
                if ancestor.ppid() == self._launcher:
                    return [member.pid for member in ancestor.children(recursive=True)]
        return [os.getpid()]  # From a container, the rest of the job cannot be seen.


def _counted_twice(pid: int) -> int:
    """Forked workers share their parent's pages."""
    share = _total(pid, "smaps_rollup", _PROPORTIONAL)
    return max(0, _total(pid, "status", _RESIDENT) - share) if share else 0


def _total(pid: int, name: str, keys: tuple[bytes, ...]) -> int:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return sum(int(line.split()[1]) << 10 for line in file if line.startswith(keys))
    return 0
