"""A loop's folder: its lock, its numbered checkpoints, and saves that are all or nothing."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from trimtab.checkpoints import file
from trimtab.devices import system
from trimtab.errors import TrimtabError
from trimtab.logs import log

_NAME = re.compile(r"checkpoint-([0-9]+)\.trimtab")
#: The newest, and one to fall back on.
_KEPT = 2
#: A process that has just been killed may still hold the lock.
_LOCK_WAIT_S = 0.5
_IN_USE = (PermissionError,) if os.name == "nt" else ()


class Folder:
    """Locked from when it is made until `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._partial = path / "checkpoint.partial"
        self._damaged: list[Path] = []
        # The kernel frees it when its holder dies, and filelock closes it in forked children.
        self._lock = filelock.FileLock(path / "checkpoint.lock", thread_local=False)
        try:
            _make(path)
            self._lock.acquire(timeout=_LOCK_WAIT_S)
        except filelock.Timeout:
            raise TrimtabError(
                f"{path} is in use by another resumable loop, in this process or another;"
                " wait for it to end, or give each loop a folder of its own"
            ) from None
        except OSError as error:
            raise TrimtabError(
                f"cannot keep checkpoints in {path}: {error}; name a folder that you can write to"
            ) from error

    def release(self) -> None:
        self._lock.release()

    def load(self) -> file.Checkpoint | None:
        """The newest checkpoint that is whole. This changes nothing on the disk."""
        faults = []
        for _, path in reversed(self._numbered()):
            try:
                checkpoint = file.read(path)
            except (file.Damaged, OSError) as error:
                if isinstance(error, OSError) and error.errno != errno.EIO:
                    raise TrimtabError(f"cannot read the checkpoint {path}: {error}") from error
                self._damaged.append(path)
                faults.append(f"{path} is damaged: {error}")
                continue
            if faults:
                log.warning("%s; falling back to %s", "; ".join(faults), path.name)
            return checkpoint
        if faults:
            # Starting again unasked would hide the loss, and bury what a backup could repair.
            raise TrimtabError(
                f"no checkpoint is left to resume from: {'; '.join(faults)}."
                " Put back a good copy, or delete the folder to start again."
            )
        return None

    def tidy(self) -> None:
        """Put aside the damaged files, so that none is kept in place of a good one."""
        while self._damaged:
            path = self._damaged.pop()
            path.replace(path.with_suffix(".damaged"))
        self._partial.unlink(missing_ok=True)

    def clear(self) -> None:
        for _, path in self._numbered():
            path.unlink()

    def save(self, checkpoint: file.Checkpoint) -> None:
        earlier = self._numbered()
        number = earlier[-1][0] + 1 if earlier else 1
        try:
            with self._partial.open("wb") as stream:
                for chunk in file.chunks(checkpoint):
                    stream.write(chunk)
                    if len(chunk) == file.CHUNK:
                        _settle(stream)
                _settle(stream)
            whole = self.path / f"checkpoint-{number:06}.trimtab"
            system.when_not_in_use(os.replace, self._partial, whole)
        except OSError:
            with suppress(OSError):
                self._partial.unlink()  # It may be what fills the disk.
            raise
        system.sync_folder(self.path)
        for _, path in earlier[: 1 - _KEPT]:
            # Windows keeps a file that is open or mapped. The next save tries again.
            with suppress(*_IN_USE):
                path.unlink()

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted((int(match[1]), self.path / match[0]) for match in matches)


def _settle(stream: BinaryIO) -> None:
    """Put what has been written on the disk, and take it out of the page cache.

    Done as the file grows, this has the kernel reuse a few pages, which saves CPU time and evicts
    none of the program's files. It also keeps each sync short: a process cannot die during one.
    """
    stream.flush()
    os.fsync(stream.fileno())
    if hasattr(os, "posix_fadvise"):  # macOS and Windows have none.
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _make(path: Path) -> None:
    """A new folder survives a power cut only once its parent has been synced."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        system.sync_folder(folder.parent)
