"""Locks that the kernel drops when their holder dies, and that any reader can test.

filelock needs to write to a file in order to test it, which another user may not.
"""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    #: Flags for a file that somebody else may have put there.
    WARY = os.O_BINARY
    #: A lock keeps readers out of its bytes, so it lies beyond the data.
    _LOCKED_AT = 1 << 30

    def _try_lock(fd: int, mode: int) -> None:
        os.lseek(fd, _LOCKED_AT, os.SEEK_SET)
        msvcrt.locking(fd, mode, 1)

    def hold(fd: int) -> None:
        _try_lock(fd, msvcrt.LK_NBLCK)

    def is_held(fd: int) -> bool:
        try:
            _try_lock(fd, msvcrt.LK_NBLCK)
        except PermissionError:
            return True
        _try_lock(fd, msvcrt.LK_UNLCK)
        return False

    def shared_folder() -> Path:
        return Path(os.environ["PROGRAMDATA"])

else:
    import fcntl

    WARY = os.O_NOFOLLOW | os.O_NONBLOCK

    def hold(fd: int) -> None:
        """Lock a new file for as long as any copy of `fd` is open, and let everyone read it."""
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.fchmod(fd, 0o644)

    def is_held(fd: int) -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def shared_folder() -> Path:
        """Local, and the same for every user; `TMPDIR` need be neither."""
        return Path("/dev/shm" if os.path.isdir("/dev/shm") else "/tmp")
