"""Runs a command on Windows, in a Job object.

Nothing that the command starts can leave the Job object, and Windows kills all that is in it if
the launcher dies. The command shares the launcher's console, and so gets Ctrl-C directly.
"""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from trimtab.devices import processes, programs, windows
from trimtab.devices.processes import UNREADABLE
from trimtab.jobs import tree
from trimtab.jobs.boot import _trimtab_sigterm as sigterm
from trimtab.jobs.signals import CONTROL_C_EXIT, Inbox
from trimtab.jobs.tree import Ending, Launch

assert sys.platform == "win32"

_CREATE_SUSPENDED = 4
#: The status with which the C runtime ends a process that does not handle SIGTERM.
_TERMINATED = 3
#: A console that closes ends its processes one after another. The launcher's turn comes so soon.
_CLOSING_S = 2.0
_POLL_S = 0.02


class WindowsTree:
    def __init__(self, inbox: Inbox) -> None:
        self.root = os.getpid()
        self.signals: list[int] = []
        self._inbox, self._job = inbox, windows.JobObject()
        #: The console has sent Ctrl-C or Ctrl-Break to the whole job.
        self._is_interrupted = False
        self._must_end = False
        #: Once it is being ended: the processes that may still be saving, and until when.
        self._saving: set[int] | None = None
        self._deadline = 0.0
        self._was_running, self._leftovers = False, 0

    def start(self, launch: Launch) -> None:
        # Or, in a shutdown, it might see the command die and record that as a failure.
        windows.shut_down_first()
        # What came before the command existed has not reached it.
        self.signals += self._inbox.take()
        self._must_end = bool(self.signals)
        self._command = _start_suspended(launch)
        try:
            self._job.add(self._command.pid)
            process = psutil.Process(self._command.pid)
            if launch.cores:
                with suppress(*UNREADABLE):
                    process.cpu_affinity(list(launch.cores))
            process.resume()
        except psutil.Error as error:
            self._command.kill()
            raise OSError(errno.EACCES, str(error)) from None
        except OSError:
            self._command.kill()
            raise
        processes.groups[self.root] = self._job

    def wait(self, seconds: float) -> Ending | None:
        if self._saving is not None:
            time.sleep(_POLL_S)
        elif not self._must_end:
            with suppress(subprocess.TimeoutExpired):
                self._command.wait(max(0, seconds))
        status = self._command.poll()
        self._take_signals()
        if self._saving is None:
            if status is None and not self._must_end:
                return None
            self._saving = {process.pid for process in self._begin_to_end()}
        if time.monotonic() > self._deadline or self._saving.isdisjoint(self._job.pids()):
            self._job.kill(_TERMINATED)
        if self._job.pids():
            return None
        return Ending(self._status(), self._job.cpu_seconds(), leftovers=self._leftovers)

    def end(self) -> None:
        self._must_end = True

    def close(self) -> None:
        processes.groups.pop(self.root, None)
        self._job.close()

    def _take_signals(self) -> None:
        for number in self._inbox.take():
            self.signals.append(number)
            self._must_end |= number == signal.SIGTERM
            self._is_interrupted |= number != signal.SIGTERM

    def _begin_to_end(self) -> list[psutil.Process]:
        """Returns the processes to wait for."""
        self._was_running = self._command.poll() is None
        members = list(filter(tree.is_alive, tree.descendants(self.root)))
        if self._must_end or self._is_interrupted:
            self._deadline = time.monotonic() + tree.CANCEL_S
        else:
            self._deadline, self._leftovers = time.monotonic() + tree.LEFTOVER_S, len(members)
        return members if self._is_interrupted and not self._must_end else _terminate(members)

    def _status(self) -> int:
        status = self._command.wait()
        if status == CONTROL_C_EXIT and not (self._is_interrupted or self._must_end):
            self._inbox.wait(_CLOSING_S)
            self._take_signals()
        if status == CONTROL_C_EXIT and self._is_interrupted:
            return -signal.SIGINT
        return -signal.SIGTERM if status == _TERMINATED and self._was_running else status


def _terminate(members: list[psutil.Process]) -> list[psutil.Process]:
    """Send SIGTERM to those that listen for it, and return them. The rest do no more work."""
    listeners = [member for member in members if sigterm.listens(member.pid)]
    ancestors = {pid for listener in listeners for pid in processes.lineage(listener.pid)}
    for member in members:
        if member not in listeners:
            with suppress(*UNREADABLE):
                # A batch file must not go on to its next line. It is not killed yet, since a
                # wrapper, such as a virtual environment's python.exe, takes its child with it.
                member.suspend()
                if member.pid not in ancestors:
                    windows.kill(member.pid, _TERMINATED)
    for listener in listeners:
        sigterm.send(listener.pid)
    tree.let_go_on(listeners)  # The job may be paused.
    return listeners


def _start_suspended(launch: Launch) -> "subprocess.Popen[bytes]":
    """So that it starts nothing before it is in the Job object."""
    # CreateProcess itself would find only .exe files, and prefer those beside this Python.
    name, *arguments = launch.command
    if (found := programs.find(name)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    program = os.path.abspath(found)
    line = subprocess.list2cmdline([program, *arguments])
    if program.lower().endswith((".bat", ".cmd")):
        shell = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
        line = f'"{shell}" {programs.batch_line(program, arguments)}'
    stdin, stdout, stderr = map(_if_open, range(3))
    return subprocess.Popen(
        line,
        env=launch.environment,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        creationflags=_CREATE_SUSPENDED,
    )


def _if_open(fd: int) -> int:
    with suppress(OSError):
        os.fstat(fd)
        return fd
    return subprocess.DEVNULL
