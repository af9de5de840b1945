"""Who a process is, whose child, and how much it has worked."""

import functools
import os
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, Protocol

import psutil

from trimtab.units import printable

#: A process gets another parent only when its own dies.
_FRESH_S = 5
#: What psutil raises for a process that has gone or is hidden. On Windows it passes many of the
#: system's errors on as they are.
UNREADABLE: Final = (psutil.Error, OSError)


class Group(Protocol):
    """Processes that the system itself keeps track of."""

    def pids(self) -> list[int]: ...

    def cpu_seconds(self) -> float: ...


#: By pid, what stands for a process's descendants. Nobody adopts an orphan on Windows, so a
#: launcher could not find its job's processes by their parents.
groups: dict[int, Group] = {}


@functools.cache
def pid_space() -> int:
    """Differs between containers, whose pids mean nothing to each other."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0


def lineage(pid: int) -> tuple[int, ...]:
    """`pid` and its ancestors, nearest first; empty if no such process can be seen."""
    return _lineage(pid, int(time.monotonic() / _FRESH_S))


@functools.lru_cache(maxsize=1024)
def _lineage(pid: int, _period: int) -> tuple[int, ...]:
    try:
        parent = _parent(psutil.Process(pid))
    except UNREADABLE:
        return ()
    return (pid, *_lineage(parent, _period)) if parent not in (0, pid) else (pid,)


def _parent(process: psutil.Process) -> int:
    if sys.platform == "win32":
        # It keeps a dead parent's pid, which even one of its own descendants may have by now.
        with suppress(*UNREADABLE):
            return parent.pid if (parent := process.parent()) else 0
        return 0
    return process.ppid()


def descends_from(root: int, pid: int) -> bool:
    return pid in groups[root].pids() if root in groups else root in lineage(pid)[1:]


def cpu_seconds(root: int, descendants: Iterable[psutil.Process]) -> float:
    """What the descendants of `root` have used, those that have ended included."""
    seconds = 0.0
    with suppress(*UNREADABLE):
        seconds = sum(psutil.Process(root).cpu_times()[2:4])
    for process in descendants:
        with suppress(*UNREADABLE):
            seconds += sum(process.cpu_times()[:4])
    return max(seconds, groups[root].cpu_seconds()) if root in groups else seconds


def status(pid: int) -> str | None:
    """One of psutil's, or None if no such process can be seen. On Linux, a thread's id will do."""
    with suppress(*UNREADABLE, OverflowError):
        return psutil.Process(pid).status()
    return None


def describe(pid: int) -> str:
    with suppress(*UNREADABLE):
        return f"process {pid} ({printable(psutil.Process(pid).name())})"
    return f"process {pid}"


if sys.platform == "win32":
    # Windows has no numbers for its users, so they are made from their names.

    def _uid(name: str) -> int:
        return zlib.crc32(name.rpartition("\\")[2].casefold().encode(errors="replace"))

    @functools.cache
    def own_uid() -> int:
        return _uid(os.getlogin())

    def owner(process: psutil.Process) -> int:
        return _uid(process.username())

    def user_name(uid: int) -> str:
        """A user who has jobs is logged on, unless a service runs them."""
        names = [os.getlogin()]
        if uid != own_uid():
            with suppress(*UNREADABLE):
                names += (user.name for user in psutil.users())
        return next((printable(name) for name in names if _uid(name) == uid), str(uid))

else:

    def own_uid() -> int:
        return os.geteuid()

    def owner(process: psutil.Process) -> int:
        return process.uids().real

    def user_name(uid: int) -> str:
        import pwd

        with suppress(KeyError):
            return printable(pwd.getpwuid(uid).pw_name)
        return str(uid)
