"""A fork of a sweep's runner, which supervises one of its jobs."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from trimtab.jobs import members
from trimtab.jobs.keeper import end_with_parent
from trimtab.jobs.signals import FORWARDED, Inbox
from trimtab.jobs.sweeps import Member

assert sys.platform != "win32"

#: `select` cannot watch many more descriptors.
MOST_AT_ONCE = 900


class Process:
    def __init__(self, job: Member) -> None:
        (self.news, told), runner = os.pipe(), os.getpid()
        gc.freeze()  # Or a collection in the child would copy every page.
        # Until the child has an inbox of its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        try:
            self._pid = os.fork()
            if not self._pid:
                _supervise(job, told, runner, mask)
        except OSError:
            os.close(self.news)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(told)

    def read(self) -> bytes:
        return os.read(self.news, 1 << 16)

    def send(self, number: int, *, is_waiting: bool) -> None:
        """Ctrl-C goes to its whole group, as from a terminal."""
        with suppress(ProcessLookupError):
            is_leader = os.getpgid(self._pid) == self._pid
            is_for_all = is_leader and number in (signal.SIGINT, signal.SIGQUIT)
            (os.killpg if is_for_all else os.kill)(self._pid, number)

    def close(self) -> None:
        os.close(self.news)
        os.waitpid(self._pid, 0)


def _supervise(job: Member, news: int, runner: int, mask: set[int | signal.Signals]) -> NoReturn:
    try:
        os.setsid()
        end_with_parent()
        inbox = Inbox()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if os.getppid() == runner:
            members.supervise(lambda: job, inbox, news)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
