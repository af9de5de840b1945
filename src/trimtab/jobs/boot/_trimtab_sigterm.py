"""SIGTERM between processes on Windows, where `os.kill` can only end one outright.

A process that listens has a named event. When that is set, it raises the signal in itself.
Ctrl-Break would not do: it needs a process group of the job's own, which Ctrl-C does not reach.
"""

from __future__ import annotations

import _thread
import _winapi
import ctypes
import os
import sys

assert sys.platform == "win32"

_EVENT_MODIFY_STATE = 2

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def listen() -> None:
    """It comes once at most, since programs take a second one to mean that they must not save."""
    event = _kernel32.CreateEventW(None, True, False, _name(os.getpid()))
    if event and ctypes.get_last_error() != _winapi.ERROR_ALREADY_EXISTS:
        _thread.start_new_thread(_raise_when_set, (event,))


def send(pid: int) -> bool:
    """False if that process does not listen."""
    return _with_event(pid, is_set=True)


def listens(pid: int) -> bool:
    return _with_event(pid, is_set=False)


def _with_event(pid: int, *, is_set: bool) -> bool:
    event = _kernel32.OpenEventW(_EVENT_MODIFY_STATE, False, _name(pid))
    if event:
        if is_set:
            _kernel32.SetEvent(event)
        _winapi.CloseHandle(event)
    return bool(event)


def _name(pid: int) -> str:
    return f"Local\\trimtab-sigterm-{pid}"


def _raise_when_set(event: int) -> None:
    _winapi.WaitForSingleObject(event, _winapi.INFINITE)
    signal = sys.modules["_signal"]  # An import could wait for one in the main thread.
    signal.raise_signal(signal.SIGTERM)
