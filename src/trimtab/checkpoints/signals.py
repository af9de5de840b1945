"""Holds back a request to stop until the loop has saved, and then lets it take its course."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol

from trimtab.devices import slurm
from trimtab.logs import log

#: How long Ctrl-C waits for the iteration and the save together.
INTERRUPT_WAIT_S = 3.0
#: How long other signals wait for the iteration. Their sender decides how long a save may take.
TERMINATE_WAIT_S = 30.0
#: A signal sent to a process group, and also passed on by a launcher, arrives twice.
_ECHO_S = 0.1
#: Slurm sends SIGTERM to a job's processes one by one, so a launcher's copy may come much later.
_SLURM_ECHO_S = 10.0
#: A wait shorter than this needs no explanation.
_QUIET_S = 0.5
#: Time enough for a generator's finaliser to return.
_FINALISER_S = 0.01

_STOPPING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
if sys.platform == "win32":
    _STOPPING.append(signal.SIGBREAK)
#: A batch system sends these some time before its limit, and SIGTERM at the limit. So they wait for
#: as long as the iteration takes, and never make another signal the second.
_WARNINGS = [getattr(signal, n) for n in ("SIGUSR1", "SIGUSR2") if hasattr(signal, n)]
_CHILD = getattr(signal, "SIGCHLD", None)


class Stoppable(Protocol):
    #: It could save now, although it is not at the end of an iteration.
    at_rest: bool
    #: A signal has been let through without waiting for it.
    hurried: bool
    #: Only its last save is left to wait for.
    ending: bool

    def stop(self) -> None: ...


class Guard:
    """One for the process. It serves the loops of the main thread, where handlers run."""

    def __init__(self) -> None:
        #: The signals that are being held back.
        self.held: list[int] = []
        self._loops: list[Stoppable] = []
        self._previous: dict[int, Any] = {}
        #: The address of the interpreter's own handler, once that has a warning.
        self._native = 0
        self._since = 0.0
        self._over = threading.Event()
        self._child_ended = False

    def enter(self, loop: Stoppable) -> bool:
        if not _on_main_thread():
            return False
        for number in () if self._loops else _STOPPING:
            # An ignored signal stays so, as under nohup. None is a handler that is not Python's.
            if signal.getsignal(number) not in (signal.SIG_IGN, None, self._handle):
                self._previous[number] = signal.getsignal(number)
                signal.signal(number, self._handle)
        for number in () if self._loops else _WARNINGS:
            # A program that handles one may mean anything by it.
            if not _native_handler(number):
                self._previous[number] = signal.SIG_DFL
                signal.signal(number, self._handle)
                self._native = _native_handler(number)
        self._loops.append(loop)
        return True

    def leave(self, loop: Stoppable, *, can_raise: bool) -> None:
        self._loops.remove(loop)
        if self._loops or not _on_main_thread():
            return  # In the second case the handlers stay, and pass everything on.
        self._uninstall()
        if can_raise:
            self.release()
            return
        for number in self._take():
            if callable(self._previous[number]):
                send_soon(number)
            else:
                self._pass_on(number, None)

    def release(self) -> None:
        """Do what the signals would have done. That may be nothing."""
        if self.held:
            # A resumed run will not print these lines again.
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, OSError, RuntimeError, ValueError):
                    stream.flush()
        for number in self._take():
            self._pass_on(number, None)

    def after_fork(self) -> None:
        self._loops, self._over, self._child_ended = [], threading.Event(), False
        self._take()
        # Slurm warns all of a step's processes, and the iteration may need this one to end.
        spared = self._own_warnings() if slurm.allocation() else []
        self._uninstall()
        for number in spared:
            signal.signal(number, lambda number, frame: None)  # Unlike SIG_IGN, `exec` resets it.

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._loops:
            self._pass_on(number, frame)
        elif not self.held:
            self._hold(number)
            if self._loops[-1].at_rest:
                self._loops[-1].stop()
        elif number in _WARNINGS:
            pass
        elif self.held[-1] in _WARNINGS:
            self._hold(number)
        elif time.monotonic() - self._since > _echo_s(number):
            for loop in self._loops:
                loop.hurried = True
            for each in dict.fromkeys([number, *self._take()]):
                self._pass_on(each, frame)
        elif number not in self.held:
            self.held.append(number)

    def _hold(self, number: int) -> None:
        self._over.set()
        self._since, self._over = time.monotonic(), threading.Event()
        self.held = [*self.held, number]
        # The signal may have killed a DataLoader's workers too. Its handler for that would raise
        # in the middle of the iteration.
        handler = None if _CHILD is None else signal.getsignal(_CHILD)
        if _CHILD is not None and callable(handler) and handler != self._note_child:
            self._previous[_CHILD] = handler
            signal.signal(_CHILD, self._note_child)
        threading.Thread(
            target=self._watch, args=(number, self._over), name="trimtab-stop", daemon=True
        ).start()

    def _note_child(self, number: int, frame: FrameType | None) -> None:
        self._child_ended = True

    def _take(self) -> list[int]:
        held, self.held = self.held, []
        self._over.set()
        if _CHILD is not None and signal.getsignal(_CHILD) == self._note_child:
            signal.signal(_CHILD, self._previous[_CHILD])
            if self._child_ended:
                held.append(_CHILD)
            self._child_ended = False
        return held

    def _watch(self, number: int, over: threading.Event) -> None:
        """Send the signal a second time, if the loop takes too long."""
        is_interrupt = number == signal.SIGINT
        if over.wait(_QUIET_S):
            return
        name = "Ctrl-C" if is_interrupt else signal.Signals(number).name
        if number in _WARNINGS or _echo_s(number) == _SLURM_ECHO_S:
            log.warning("got %s; stopping once this iteration is saved", name)
        else:
            log.warning("stopping once this iteration is saved; %s again stops at once", name)
        if number in _WARNINGS:
            return
        if over.wait((INTERRUPT_WAIT_S if is_interrupt else TERMINATE_WAIT_S) - _QUIET_S):
            return
        if is_interrupt or not any(loop.ending for loop in self._loops):
            log.warning("stopping without waiting longer; the work since the last save is lost")
            _send(number)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if callable(previous):
            previous(number, frame or sys._getframe())
        else:
            current = signal.signal(number, previous)
            signal.raise_signal(number)
            signal.signal(number, current)  # A container's first process outlives it.

    def _uninstall(self) -> None:
        for number in _STOPPING:
            if signal.getsignal(number) == self._handle:  # Else the program has set its own since.
                signal.signal(number, self._previous[number])
        for number in self._own_warnings():
            signal.signal(number, signal.SIG_DFL)

    def _own_warnings(self) -> list[int]:
        handled = (number for number in _WARNINGS if signal.getsignal(number) == self._handle)
        return [number for number in handled if _native_handler(number) == self._native]


def _echo_s(number: int) -> float:
    return _SLURM_ECHO_S if number == signal.SIGTERM and slurm.allocation() else _ECHO_S


def _native_handler(number: int) -> int:
    """0 for the default. Unlike `getsignal`, it sees what `faulthandler` or a C library has set."""
    ask = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return int(ask(number))


def send_soon(number: int) -> None:
    """For a finaliser, where Python would print a handler's exception and then drop it."""
    threading.Timer(_FINALISER_S, _send, (number,)).start()


def _send(number: int) -> None:
    if sys.platform == "win32":  # There `os.kill` ends a process outright, whatever the signal.
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


GUARD = Guard()
