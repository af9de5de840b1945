"""Who a process is, whose child, and how much it has worked."""

import functools
import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from trimtab.units import printable

#: A process gets another parent only when its own dies.
_FRESH_S = 5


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
        parent = psutil.Process(pid).ppid()
    except psutil.Error:
        return ()
    return (pid, *_lineage(parent, _period)) if parent not in (0, pid) else (pid,)


def cpu_seconds(root: int, descendants: Iterable[psutil.Process]) -> float:
    """What the descendants of `root` have used, those that have ended included."""
    seconds = 0.0
    with suppress(psutil.Error):
        seconds = sum(psutil.Process(root).cpu_times()[2:4])
    for process in descendants:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def status(pid: int) -> str | None:
    """One of psutil's, or None if no such process can be seen. On Linux, a thread's id will do."""
    with suppress(psutil.Error, OverflowError):
        return psutil.Process(pid).status()
    return None


def describe(pid: int) -> str:
    with suppress(psutil.Error):
        return f"process {pid} ({printable(psutil.Process(pid).name())})"
    return f"process {pid}"


def own_uid() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def user_name(uid: int) -> str:
    with suppress(ImportError, KeyError):
        import pwd

        return printable(pwd.getpwuid(uid).pw_name)
    return str(uid)
