"""The signals that a launcher gets, and whether its command got them too."""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn

from trimtab.devices import slurm


def _those_of(*names: str) -> list[int]:
    """Each system lacks some."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


#: Those that are passed on. All of them end a process by default.
FORWARDED = _those_of(
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK"
)
#: These come of a shutdown, a lost connection or a closed console, so the job can be resumed.
CUTTING_OFF = set(_those_of("SIGTERM", "SIGHUP", "SIGBREAK"))
if slurm.job():  # There these warn of the time limit.
    CUTTING_OFF.update(_those_of("SIGUSR1", "SIGUSR2"))
#: These come of the user's wish to be rid of it.
CANCELLING = set(_those_of("SIGINT", "SIGQUIT"))
#: Windows has no such signal, but its status is the same there.
BROKEN_PIPE: int = getattr(signal, "SIGPIPE", 13)
#: On Windows, the status of a process that its console has ended, as for Ctrl-C.
CONTROL_C_EXIT = 0xC000013A
#: How long after the launcher the rest of a group, or of a machine that shuts down, may get one.
SPREAD_S = 0.05


class Inbox:
    """Catches the forwarded signals, except those that were ignored, as under nohup."""

    def __init__(self) -> None:
        self._caught: list[int] = []
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, frame: self._caught.append(number))
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, lambda number, frame: None)
        if sys.platform == "win32":
            from trimtab.jobs.boot import _trimtab_sigterm

            _trimtab_sigterm.listen()

    def wait(self, seconds: float, *also: int) -> list[int]:
        """Sleep until a signal comes, a child ends, or some of `also` can be read."""
        own = self._reader.fileno()
        ready = select.select([own, *also], [], [], 0 if self._caught else max(0, seconds))[0]
        if own in ready:
            self._reader.recv(4096)
        return [fd for fd in ready if fd != own]

    @property
    def has_any(self) -> bool:
        return bool(self._caught)

    def take(self) -> list[int]:
        return [self._caught.pop(0) for _ in range(len(self._caught))]


class Canary:
    """An idle process in the launcher's group, which dies of any signal sent to the whole group.

    The command is in that group too, and would get such a signal twice if it were passed on.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._hatch()

    def died_of(self, number: int) -> bool:
        if self._process is None:
            return False
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(SPREAD_S)
            self.close()
            self._hatch()
            return status == -number
        return False

    def renew(self) -> None:
        """Call when no signal has come. A death now was none of the launcher's business."""
        if self._process is not None and self._process.poll() is not None:
            self.close()
            self._hatch()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.kill()
            process.stdin.close()
            process.wait()

    def _hatch(self) -> None:
        nothing = subprocess.DEVNULL
        # Ctrl-Z between vfork and exec would leave the launcher neither running nor stopped.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        with suppress(OSError):
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=nothing, stderr=nothing
            )
            _dump_no_core(self._process.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def die_of(number: int) -> NoReturn:
    """End as the command did. A shell stops a loop for Ctrl-C only if it sees the signal."""
    if sys.platform == "win32":
        os._exit(for_exit(CONTROL_C_EXIT if number == signal.SIGINT else 128 + number))
    _dump_no_core(0)
    with suppress(OSError, ValueError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)


def for_exit(status: int) -> int:
    """Windows' statuses have 32 bits, such as 0xC0000005, and `sys.exit` takes them signed."""
    return status - (1 << 32) if status >= 1 << 31 else status


def is_broken_pipe(error: OSError) -> bool:
    """On Windows, writing to a pipe whose reader has gone is an invalid argument."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def name_of(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def _dump_no_core(pid: int) -> None:
    if sys.platform == "linux":
        import resource

        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
