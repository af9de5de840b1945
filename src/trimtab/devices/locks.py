"""Locks that the kernel drops when their holder dies, and that any reader can test.

filelock needs to write to a file in order to test it, which another user may not.
"""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import errno

    from trimtab.devices import windows

    #: Flags for a file that somebody else may have put there.
    WARY = os.O_BINARY
    #: A lock keeps readers out of its bytes, so it lies beyond the data.
    _LOCKED_AT = 1 << 30

    def hold(fd: int) -> None:
        if not windows.try_lock(fd, _LOCKED_AT, is_shared=False):
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def is_held(fd: int) -> bool:
        # Shared, or two readers would take each other for its holder.
        return not windows.try_lock(fd, _LOCKED_AT, is_shared=True)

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
