"""Who a process is, and whose child."""

import functools
import os
import time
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
