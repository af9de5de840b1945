"""The ledger's folder: one file for each entry, alive for as long as it is locked.

Nobody writes to a file but the process that made it, and there is no lock on the whole, so a
stopped or hostile process holds nobody up. A file has its entry twice, each time as a line with a
checksum. The copies are written in turn, so a reader always finds one whole.
"""

import os
import stat
import sys
import time
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from trimtab import documents
from trimtab.devices import locks, processes, system
from trimtab.errors import TrimtabError
from trimtab.ledger import entries, orphans
from trimtab.ledger.entries import Entry
from trimtab.units import parse_path

VARIABLE: Final = "TRIMTAB_LEDGER"

_SUFFIX = ".entry"
#: Room for one copy: enough for 2,000 cores and 16 cards.
_COPY_BYTES = 24 << 10
#: An empty file is being made, unless it is this old.
_ABANDONED_S = 60
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)

_warned: list[str] = []


class LedgerError(TrimtabError):
    """The ledger's folder cannot be used."""

    def __init__(self, folder: Path, why: object) -> None:
        super().__init__(
            f"cannot use the ledger in {str(folder)!r}: {why};"
            f" set {VARIABLE} to a local folder that every user can write to"
        )


def location() -> Path:
    if given := os.environ.get(VARIABLE):
        return Path(parse_path(given, VARIABLE)).absolute()
    return locks.shared_folder() / "trimtab"


def stamp(folder: Path) -> int:
    """Changes when an entry comes, goes or changes its claim, though not when its holder dies."""
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


def glance_s(waited: float) -> float:
    """How often a waiter checks the stamp. A short wait is likely for a short phase."""
    return min(max(waited / 100, 0.005), 0.1)


def read_all(folder: Path) -> list[Entry]:
    """The live entries that make sense. Dead ones are removed, where that is allowed."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(_SUFFIX)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise LedgerError(folder, error.strerror) from None
    found = (read(folder, name) for name in names)
    return [entry for entry in found if entry is not None]


def announce(folder: Path) -> None:
    """Have the waiters look again."""
    with suppress(OSError):
        os.utime(folder)


def new_name() -> str:
    return os.urandom(8).hex() + _SUFFIX


class OwnFile:
    """The file of an entry of this process. It is made by the first `write`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.fd: int | None = None
        self._path = folder / name
        _own_files.add(self)

    def write(self, entry: Entry) -> None:
        data = entries.encode(entry)
        line = b"%08x %s\n" % (zlib.crc32(data), data)
        if len(line) > _COPY_BYTES:
            raise LedgerError(self.folder, f"an entry of {len(line)} bytes is too big")
        try:
            # systemd removes a user's files from /dev/shm when they log out.
            if self.fd is None or not os.fstat(self.fd).st_nlink:
                self.forget()
                self.fd = self._create()
            for offset in (0, _COPY_BYTES):
                os.lseek(self.fd, offset, os.SEEK_SET)
                os.write(self.fd, line)
        except OSError as error:
            raise LedgerError(self.folder, error.strerror) from None

    def remove(self) -> None:
        if self.fd is not None:
            self.forget()
            with suppress(OSError):
                system.when_not_in_use(self._path.unlink)

    def forget(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)

    def _create(self) -> int:
        if not os.environ.get(VARIABLE) and self.folder.is_symlink():
            raise LedgerError(self.folder, "it is a symbolic link, which anyone may have made")
        if not self.folder.exists():
            with suppress(FileExistsError):
                self.folder.mkdir(parents=True)
                self.folder.chmod(0o1777)  # Like /tmp, whatever the umask.
        # Private until it is locked, so that nobody else can lock it first.
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | locks.WARY, 0o600)
        locks.hold(fd)
        return fd


def read(folder: Path, name: str) -> Entry | None:
    path = os.path.join(folder, name)
    try:
        fd = os.open(path, os.O_RDONLY | locks.WARY)
    except OSError:
        return None
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            return None
        if not status.st_size and time.time() - status.st_mtime < _ABANDONED_S:
            return None
        is_held, entry = locks.is_held(fd), _parse(fd)
    except OSError:
        return None
    finally:
        os.close(fd)
    uid = status.st_uid
    if sys.platform == "win32":  # There a file's status has no owner, so the entry is believed.
        uid = (entry.uid if entry else 0) or processes.own_uid()
    if entry is not None:
        entry = msgspec.structs.replace(entry, file=name, uid=uid, orphaned=False)
    if is_held or (entry := entry and orphans.remains(entry, status.st_mtime)):
        return entry
    if uid == processes.own_uid():
        with suppress(OSError):
            os.unlink(path)
    return None


def _parse(fd: int) -> Entry | None:
    # Twice over, since a slow reader may meet the writer in both copies.
    for offset in (0, _COPY_BYTES, 0, _COPY_BYTES):
        os.lseek(fd, offset, os.SEEK_SET)
        checksum, _, data = os.read(fd, _COPY_BYTES).partition(b"\n")[0].partition(b" ")
        if checksum == b"%08x" % zlib.crc32(data):
            with suppress(*_UNREADABLE):
                return entries.decode(data)
            try:
                documents.check_format(entries.format_of(data), entries.FORMAT)
            except documents.NewerFormat as newer:
                _warn_once(f"a reservation in the ledger is not counted, since {newer}")
            except (*_UNREADABLE, documents.Unusable):
                pass
            return None
    return None


def _warn_once(message: str) -> None:
    if not _warned:
        from trimtab.logs import log  # Only now, to keep `trimtab run` quick.

        _warned.append(message)
        log.warning("%s", message)


def _forget_all() -> None:
    """A forked child, such as a DataLoader's worker, must not keep its parent's entries alive."""
    for file in _own_files:
        file.forget()


_own_files: "weakref.WeakSet[OwnFile]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
