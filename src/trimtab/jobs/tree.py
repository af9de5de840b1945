"""Starting a command, and ending every process that has come of it."""

import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import psutil
from msgspec import Struct

from trimtab.devices.processes import UNREADABLE, groups, status

#: From being asked to end until being killed: for a job that is cancelled, for one whose launcher
#: has died, and for what a command leaves running.
CANCEL_S, ORPHAN_S, LEFTOVER_S = 10.0, 0.5, 1.0
_WAKE_S = 0.3


class Launch(Struct, frozen=True):
    command: Sequence[str]
    environment: Mapping[str, str]
    cores: Sequence[int]


class Ending(Struct, frozen=True):
    #: Negative for a signal.
    status: int
    #: The system's own figures, which miss nothing between samples. Zero if it has none.
    cpu_seconds: float = 0.0
    biggest_process: int = 0
    #: How many processes were still running after the command, and were ended.
    leftovers: int = 0


class Tree(Protocol):
    """A job's processes. It is made with a file, and ends them as soon as that exists."""

    #: The process whose descendants are the job.
    root: int
    #: Signals that the launcher has been sent, for the caller to take.
    signals: list[int]

    def start(self, launch: Launch) -> None:
        """Raises OSError if the command cannot be run."""

    def wait(self, seconds: float) -> Ending | None:
        """Pass signals on for up to `seconds`. There is an ending once every process has gone."""

    def end(self) -> None:
        """Begin to end it, as if it were cancelled."""

    def close(self) -> None:
        """After the ending, or instead of starting."""


def descendants(pid: int) -> list[psutil.Process]:
    if pid in groups:
        return find_all(groups[pid].pids())
    with suppress(*UNREADABLE):
        return psutil.Process(pid).children(recursive=True)
    return []


def find_all(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(*UNREADABLE):
            found.append(psutil.Process(pid))
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(*UNREADABLE):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop(pid: int) -> list[psutil.Process]:
    """Stop the descendants of `pid`, those that are being started included, and return them."""
    stopped: list[psutil.Process] = []
    while fresh := [process for process in descendants(pid) if process not in stopped]:
        for process in fresh:
            with suppress(*UNREADABLE):
                process.suspend()
        stopped += fresh
    return stopped


def let_go_on(stopped: Sequence[psutil.Process]) -> None:
    """Children first, or a shell with job control would see them stopped."""
    for process in reversed(stopped):
        with suppress(*UNREADABLE):
            process.resume()


def wake(processes: Sequence[psutil.Process]) -> None:
    """Let those that are stopped go on, and get back to what they were waiting for.

    Until then any thread might be given a signal, and leave Python's main thread asleep.
    """
    stopped = [process for process in processes if status(process.pid) == psutil.STATUS_STOPPED]
    let_go_on(stopped)
    deadline = time.monotonic() + _WAKE_S
    while any(map(_has_running_thread, stopped)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _has_running_thread(process: psutil.Process) -> bool:
    with suppress(*UNREADABLE):
        return any(status(thread.id) == psutil.STATUS_RUNNING for thread in process.threads())
    return False


def end(
    find: Callable[[], list[psutil.Process]],
    grace: Callable[[], float],
    knows: Callable[[psutil.Process], bool] = lambda process: False,
) -> int:
    """Ask what `find` gives to end, unless it `knows`, and kill it after `grace()` seconds.

    Returns how many there were. psutil checks a process's start time, so a reused pid is safe.
    """
    began = time.monotonic()
    asked = remaining = find()
    wake(asked)
    for process in asked:
        with suppress(*UNREADABLE):
            if not knows(process):
                process.send_signal(signal.SIGTERM)
            process.resume()  # A process with a thread that is still stopping shows as running.
    while remaining:
        time.sleep(min(0.02 + (time.monotonic() - began) / 50, 0.25))
        remaining = find()
        if time.monotonic() - began > grace():
            for process in remaining:
                with suppress(*UNREADABLE):
                    process.kill()
    return len(asked)
