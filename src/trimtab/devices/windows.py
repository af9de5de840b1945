"""The calls of Windows that neither Python nor psutil offers."""

import _winapi
import ctypes
import msvcrt
import sys
from collections.abc import Callable
from ctypes import byref, c_int64, c_size_t, c_uint32, c_void_p, sizeof
from typing import Any

assert sys.platform == "win32"

_BASIC_ACCOUNTING, _PROCESS_LIST, _EXTENDED_LIMITS = 1, 3, 9
_KILL_ON_JOB_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _MORE_DATA = 33, 234
#: The highest level that an application may have. The default is 0x280.
_SHUT_DOWN_FIRST = 0x3FF
_TICKS_PER_S = 10_000_000

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _checked(name: str, *argtypes: Any) -> Callable[..., int]:
    """A function that fails by returning zero. Handles have 32 significant bits, and so fit."""
    function = getattr(_kernel32, name)
    function.argtypes = argtypes

    def call(*arguments: object) -> int:
        if not (result := function(*arguments)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(result)

    return call


_create_job = _checked("CreateJobObjectW", c_void_p, c_void_p)
_set_job = _checked("SetInformationJobObject", c_void_p, c_uint32, c_void_p, c_uint32)
_query_job = _checked("QueryInformationJobObject", c_void_p, c_uint32, c_void_p, c_uint32, c_void_p)
_assign_to_job = _checked("AssignProcessToJobObject", c_void_p, c_void_p)
_terminate_job = _checked("TerminateJobObject", c_void_p, c_uint32)
_lock = _checked("LockFileEx", c_void_p, *[c_uint32] * 4, c_void_p)


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", c_int64 * 6), ("memory", c_size_t * 4))


class _Accounting(ctypes.Structure):
    _fields_ = (
        ("user", c_int64),
        ("kernel", c_int64),
        ("this_period", c_int64 * 2),
        ("counts", c_uint32 * 4),
    )


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", c_int64), ("event", c_void_p))


class JobObject:
    """Processes, with all that they start. They are killed if it is closed, or its maker dies."""

    def __init__(self) -> None:
        self._handle: int | None = _create_job(None, None)
        limits = _ExtendedLimits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE))
        _set_job(self._handle, _EXTENDED_LIMITS, byref(limits), sizeof(limits))

    def add(self, pid: int) -> None:
        process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        try:
            _assign_to_job(self._handle, process)
        finally:
            _winapi.CloseHandle(process)

    def pids(self, room: int = 64) -> list[int]:
        words = (c_size_t * room)()
        try:
            self._query(_PROCESS_LIST, words)
        except OSError as error:
            if error.winerror != _MORE_DATA:
                raise
            return self.pids(4 * room)
        # Two counts come before the pids: of those that there are, and of those that are listed.
        counts = (c_uint32 * 2).from_buffer(words)
        return list(words[sizeof(counts) // sizeof(c_size_t) :][: counts[1]])

    def cpu_seconds(self) -> float:
        """Those that have ended included."""
        used = self._query(_BASIC_ACCOUNTING, _Accounting())
        return float(used.user + used.kernel) / _TICKS_PER_S

    def kill(self, status: int) -> None:
        _terminate_job(self._handle, status)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            _winapi.CloseHandle(handle)

    def _query(self, kind: int, into: Any) -> Any:
        # With no handle, Windows would answer for the Job object that this process is in.
        assert self._handle is not None
        _query_job(self._handle, kind, byref(into), sizeof(into), None)
        return into


def kill(pid: int, status: int) -> None:
    process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
    try:
        _winapi.TerminateProcess(process, status)
    finally:
        _winapi.CloseHandle(process)


def try_lock(fd: int, offset: int, *, is_shared: bool) -> bool:
    """Lock one byte until `fd` is closed. False if another's lock is in the way."""
    flags = _FAIL_IMMEDIATELY | (0 if is_shared else _EXCLUSIVE)
    try:
        _lock(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, byref(_Overlapped(offset=offset)))
    except OSError as error:
        if error.winerror != _LOCK_VIOLATION:
            raise
        return False
    return True


def has_data(pipe: int) -> bool:
    """Raises OSError if it is empty and its writers have gone."""
    return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0])


def shut_down_first() -> None:
    """At log-off or shutdown, have Windows end this process before ordinary ones."""
    _kernel32.SetProcessShutdownParameters(_SHUT_DOWN_FIRST, 0)
