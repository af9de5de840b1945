"""Runs a command under a keeper, on POSIX.

The keeper is a fork of the launcher that stands between it and the command. It adopts orphans, so
that nothing escapes the job, and shares the lock of the job's entry. If the launcher is killed, the
keeper ends the job and only then lets go. The command stays in the launcher's process group, and
so has the terminal as it would without trimtab.
"""

import ctypes
import json
import marshal
import math
import os
import resource
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
from msgspec.structs import astuple

from trimtab.jobs import tree
from trimtab.jobs.signals import CUTTING_OFF, FORWARDED, SPREAD_S, Canary, Inbox
from trimtab.jobs.tree import Ending, Launch

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_CANCEL_POLL_S = 0.25
#: Added to a signal's number if the launcher's whole group has had it.
_TO_GROUP = 128
#: The order that is no signal.
_END = 0


class KeptTree:
    """The launcher's side. It sends signals down one pipe, and hears the news on another."""

    def __init__(self, cancel_file: Path, inbox: Inbox, lock: int | None) -> None:
        """This forks the keeper and the command's process, which waits for `start`."""
        self.signals: list[int] = []
        self._inbox = inbox
        self._canary: Canary | None = None
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # In case the keeper is killed instead.
        orders, self._orders = os.pipe()
        news, told = os.pipe()
        launch, to_launch = os.pipe()
        kept_lock = None if lock is None else os.dup(lock)  # A fork closes the original.
        self.root = os.fork()
        if not self.root:
            try:
                os.close(self._orders)
                os.close(to_launch)
                _Keeper(cancel_file, orders, told).run(launch)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for fd in (orders, told, launch, kept_lock):
            if fd is not None:
                os.close(fd)
        self._news, self._launch = os.fdopen(news, "rb", buffering=0), os.fdopen(to_launch, "wb")

    def start(self, launch: Launch) -> None:
        with suppress(BrokenPipeError), self._launch:
            marshal.dump(
                (list(launch.command), dict(launch.environment), list(launch.cores)), self._launch
            )
        if errno := json.loads(self._news.readline() or "0"):
            self.close()
            raise OSError(errno, os.strerror(errno))
        # What came before the command existed has not reached it, whoever it was sent to.
        early = self._inbox.take()
        self._canary = Canary()
        for number in early:
            self._pass_on(number, to_group=False)

    def wait(self, seconds: float) -> Ending | None:
        assert self._canary is not None
        has_news = self._inbox.wait(seconds, self._news.fileno())
        for number in self._inbox.take():
            self._pass_on(number, to_group=not has_news and self._canary.died_of(number))
        if not has_news:
            self._canary.renew()
            return None
        line = self._news.readline()
        if line:
            return Ending(*json.loads(line))
        self.close()
        _Reaper().end_all(tree.ORPHAN_S)
        return Ending(-signal.SIGKILL)

    def close(self) -> None:
        if not self._news.closed:
            if self._canary is not None:
                self._canary.close()
            self._launch.close()
            self._news.close()
            os.close(self._orders)
            os.waitpid(self.root, 0)

    def end(self) -> None:
        self._order(_END)

    def _pass_on(self, number: int, *, to_group: bool) -> None:
        self.signals.append(number)
        if number in CUTTING_OFF:
            tree.wake(tree.descendants(self.root))
        self._order(number + _TO_GROUP * to_group)

    def _order(self, order: int) -> None:
        with suppress(BrokenPipeError):
            os.write(self._orders, bytes([order]))


class _Reaper:
    def __init__(self) -> None:
        self.command = 0
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect the children that have ended. True if any remain."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] == self.command:
                    self.status = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:
            return False
        return True

    def remaining(self) -> list[psutil.Process]:
        while self.reap():
            # A process that forks and exits can slip between the lines of the listing.
            if found := tree.descendants(os.getpid()):
                return found
        return []

    def end_all(self, grace: float) -> int:
        return tree.end(self.remaining, lambda: grace)


class _Keeper(_Reaper):
    def __init__(self, cancel_file: Path, orders: int, told: int) -> None:
        super().__init__()
        self._cancel_file, self._orders, self._told = cancel_file, orders, told
        self._launcher, self._group = os.getppid(), os.getpgrp()
        self._is_orphaned = self._is_cancelled = False
        #: The signals that the launcher has had; those of its whole group; and the keeper's own.
        self._passed: set[int] = set()
        self._to_group: set[int] = set()
        self._own: set[int] = set()

    def run(self, launch: int) -> None:
        inbox = Inbox()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        failure, failed = os.pipe()
        if not (command := os.fork()):
            _become_command(launch, failed)
        _prctl(_PR_SET_NAME, b"job-keeper")  # So that it survives `killall -9 trimtab`.
        os.close(failed)
        os.close(launch)
        self.command = command
        # Out of reach of whatever is sent to the launcher's group. In another group of the same
        # session, it would have the kernel hang up a stopped launcher when the command ended.
        os.setsid()
        errno = int(os.read(failure, 16) or 0)  # The pipe closes as the command starts.
        self._tell(errno)
        if errno:
            os.waitpid(command, 0)
            return
        while self.reap() and self.status is None and not (self._is_cancelled or self._is_orphaned):
            self._listen(inbox, _CANCEL_POLL_S)
        had_ended, began = self.status is not None, time.monotonic()
        grace = self._grace(inbox) if had_ended and self.reap() else tree.CANCEL_S

        def patience() -> float:
            nonlocal grace
            self._listen(inbox, 0)
            if self._is_cancelled:
                grace = min(grace, time.monotonic() - began + tree.CANCEL_S)
            return tree.ORPHAN_S if self._is_orphaned else grace

        count = tree.end(self.remaining, patience, self._has_been_asked)
        had_ended &= grace == tree.LEFTOVER_S
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        biggest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = usage.ru_utime + usage.ru_stime
        self._tell(astuple(Ending(self.status or 0, seconds, biggest, count * had_ended)))
        if self._is_cancelled and os.getppid() == self._launcher:
            os.kill(self._launcher, signal.SIGCONT)  # It may have been stopped with Ctrl-Z.

    def _listen(self, inbox: Inbox, seconds: float) -> None:
        inbox.wait(seconds, self._orders)
        self._own.update(inbox.take())
        self._obey()
        self._is_cancelled |= self._cancel_file.exists()

    def _grace(self, inbox: Inbox) -> float:
        """For what the command has left running.

        A shell script dies of a signal at once. What it has started gets the time to save that it
        would have had as the command itself.
        """
        status = self.status or 0
        number = -status if status < 0 else status - 128
        deadline = time.monotonic() + 5 * SPREAD_S
        while number in FORWARDED and number not in self._passed and not self._is_orphaned:
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._listen(inbox, left)  # If the launcher has had it too, it is about to say so.
        if number in self._passed and number in CUTTING_OFF:
            return math.inf
        return tree.CANCEL_S if self._is_cancelled or number in self._passed else tree.LEFTOVER_S

    def _has_been_asked(self, process: psutil.Process) -> bool:
        """Programs take a second signal to mean that they must not wait to save."""
        with suppress(OSError):
            is_in_group = os.getpgid(process.pid) == self._group
            is_for_all = signal.SIGTERM in self._to_group | self._own
            return is_in_group and is_for_all and not self._is_cancelled
        return False

    def _obey(self) -> None:
        if not select.select([self._orders], [], [], 0)[0]:
            return
        orders = os.read(self._orders, 256)
        self._is_orphaned = not orders
        self._is_cancelled |= _END in orders
        orders = orders.replace(bytes([_END]), b"")
        # A second signal ends the patience with what the command has left running.
        self._is_cancelled |= bool(orders and self._passed and self.status is not None)
        self._passed.update(order % _TO_GROUP for order in orders)
        self._to_group.update(order - _TO_GROUP for order in orders if order > _TO_GROUP)
        # Until it has been reaped, the command's pid is its own.
        for order in orders if self.status is None else b"":
            with suppress(OSError):
                if order < _TO_GROUP or os.getpgid(self.command) != self._group:
                    os.kill(self.command, order % _TO_GROUP)

    def _tell(self, news: object) -> None:
        with suppress(BrokenPipeError):
            os.write(self._told, json.dumps(news).encode() + b"\n")


def _become_command(launch: int, failed: int) -> NoReturn:
    """Inherited descriptors, such as make's job server, stay open for it."""
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with open(launch, "rb") as file:
            command, environment, cores = marshal.loads(file.read())
        if cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cores)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(failed, str(error.errno).encode())
    finally:
        os._exit(1)  # Also if the job is not started after all.


_libc = ctypes.CDLL(None)


def end_with_parent() -> None:
    """Have this process cut off if its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, ctypes.c_ulong(value) if isinstance(value, int) else value, 0, 0, 0)
