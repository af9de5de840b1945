"""Writes checkpoints in the background, one at a time."""

import threading

import numpy as np

from trimtab.checkpoints.file import Bytes, Checkpoint
from trimtab.checkpoints.folder import Folder
from trimtab.logs import log


class Writer:
    """Its threads are daemons, since a slow disk must not keep Ctrl-C from ending the program."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._buffer: Bytes = np.empty(0, np.uint8)
        self._idle = threading.Event()
        self._idle.set()
        #: The last write did not reach the disk.
        self.failed = False

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def wait(self) -> None:
        self._idle.wait()

    def buffer(self, nbytes: int) -> Bytes:
        """Room for the next checkpoint's data, once the last has been written.

        It is reused, since faulting in fresh pages takes longer than copying to them.
        """
        self.wait()
        if nbytes > len(self._buffer):
            # With some to spare, for state that grows. Pages that are never touched cost nothing.
            self._buffer = np.zeros(nbytes + nbytes // 8, np.uint8)
        return self._buffer[:nbytes]

    def start(self, checkpoint: Checkpoint) -> None:
        done = threading.Event()
        threading.Thread(
            target=self._write, args=(checkpoint, done), name="trimtab-checkpoint", daemon=True
        ).start()
        self._idle = done

    def close(self) -> None:
        """Release the folder, now or when the write in progress ends."""
        if self.busy:
            threading.Thread(target=self._release, name="trimtab-checkpoint", daemon=True).start()
        else:
            self._release()

    def _release(self) -> None:
        self.wait()
        self._folder.release()

    def _write(self, checkpoint: Checkpoint, done: threading.Event) -> None:
        failed = True
        try:
            self._folder.save(checkpoint)
            failed = False
        except OSError as error:
            # Raising would also lose the work that is only in memory.
            if not self.failed:
                log.warning(
                    "could not save a checkpoint in %s: %s. Earlier ones are kept, and the next"
                    " save will try again.",
                    self._folder.path,
                    error,
                )
        finally:
            self.failed = failed
            done.set()
