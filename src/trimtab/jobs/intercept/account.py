"""The launcher's side of `native/account.c`: one limit for all of a job's processes."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from trimtab.jobs.boot._trimtab_limit import ASK_FILE
from trimtab.jobs.intercept import library

_FILE_BYTES = 2 << 20
_MOST_CARDS = _MOST_FAILED = 64


class _Header(ctypes.Structure):
    """`struct header` in `native/account.h`, which explains the fields."""

    _fields_ = (
        ("token", ctypes.c_char * 32),
        ("ask_path", ctypes.c_char * 4096),
        ("uuids", ctypes.c_char * 48 * _MOST_CARDS),
        ("total", ctypes.c_uint64),
        ("context_guess", ctypes.c_uint64),
        ("limit", ctypes.c_uint64),
        ("peak", ctypes.c_uint64),
        ("failed_at", ctypes.c_uint64),
        ("has_waited", ctypes.c_uint64),
        ("failed_count", ctypes.c_uint64),
        ("failed", ctypes.c_uint64 * _MOST_FAILED),
    )


class Account:
    """It is a file with no name, so it needs no room on a disk and goes with the launcher."""

    def __init__(self, folder: Path, cards: Collection[str], total: int, context: int) -> None:
        """Programs are told that each card has `total` bytes, unless that is 0.

        `context` is the size to assume for a context that cannot be measured.
        """
        self.total, self.library = total, library.path()
        self._descriptor = _nameless_file()
        os.ftruncate(self._descriptor, _FILE_BYTES)
        header = self._header = _Header.from_buffer(mmap.mmap(self._descriptor, _FILE_BYTES))
        header.token, header.ask_path = os.urandom(16).hex().encode(), bytes(folder / ASK_FILE)
        header.total, header.context_guess = total, context
        for place, uuid in zip(header.uuids, cards, strict=False):
            place.value = uuid.encode()
        #: How a process finds it.
        self.address = f"{header.token.decode()}:/proc/{os.getpid()}/fd/{self._descriptor}"

    def hold_to(self, nbytes: int) -> None:
        self._header.limit = nbytes

    def allow(self, nbytes: int) -> None:
        """Raise the limit to `nbytes`, if it is lower."""
        self.hold_to(max(nbytes, self._header.limit))

    @property
    def peak(self) -> int:
        """The most that its processes have had together on one card."""
        return int(self._header.peak)

    @property
    def failed(self) -> set[int]:
        """The processes in which an allocation failed, and none as large has succeeded since."""
        return set(self._header.failed) - {0}

    @property
    def failed_at(self) -> int:
        """The limit when an allocation last failed."""
        return int(self._header.failed_at)

    @property
    def is_waited_for(self) -> bool:
        """Whether a process waits, inside a call to the driver, for the job to reserve a card."""
        return bool(self._header.has_waited) and not self._header.limit

    def close(self) -> None:
        """No more processes can join. The figures stay."""
        os.close(self._descriptor)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # Pythons that were built for an old glibc lack it.
        return os.memfd_create("trimtab-intercept")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
