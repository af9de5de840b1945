"""A new Python that supervises one job of a sweep, since Windows cannot fork.

Its arguments are the job's id and the runner's pid. It shares the runner's console.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

from trimtab.devices import programs
from trimtab.devices.processes import UNREADABLE
from trimtab.errors import TrimtabError
from trimtab.jobs import members, sweeps
from trimtab.jobs.boot import _trimtab_sigterm as sigterm
from trimtab.jobs.signals import Inbox
from trimtab.jobs.sweeps import Member

assert sys.platform == "win32"

#: `select` cannot watch many more sockets.
MOST_AT_ONCE = 500


class Process:
    def __init__(self, job: Member) -> None:
        # `select` takes no pipes here, so a thread copies the news to a socket.
        self._socket, copy = socket.socketpair()
        self.news = self._socket.fileno()
        self._process = programs.start_module(
            __name__,
            job.id,
            str(os.getpid()),
            env=os.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._copy_news, args=(copy,), daemon=True).start()

    def read(self) -> bytes:
        return self._socket.recv(1 << 16)

    def send(self, number: int, *, is_waiting: bool) -> None:
        """The console has given it Ctrl-C already, unless it has only just been started."""
        if (number == signal.SIGTERM or is_waiting) and not sigterm.send(self._process.pid):
            self._process.kill()  # It has yet to touch its job.

    def close(self) -> None:
        self._socket.close()
        self._process.wait()

    def _copy_news(self, copy: socket.socket) -> None:
        assert self._process.stdout is not None
        with copy, self._process.stdout as pipe:
            for line in pipe:
                copy.sendall(line)


def _main(job: str, runner: str) -> None:
    inbox, news = Inbox(), os.dup(1)
    try:
        parent = psutil.Process().parent()
    except UNREADABLE:
        return
    if parent is None or parent.pid != int(runner):
        return

    def end_with_runner() -> None:
        with suppress(*UNREADABLE):
            parent.wait()
            sigterm.send(os.getpid())

    def load() -> Member:
        if not isinstance(found := sweeps.load(job), Member):
            raise TrimtabError("Its record has gone.")
        return found

    threading.Thread(target=end_with_runner, daemon=True).start()
    members.supervise(load, inbox, news)


if __name__ == "__main__":
    _main(*sys.argv[1:])
