"""Limits on the thread pools of BLAS, OpenMP and PyTorch.

OpenMP, MKL and PyTorch take a limit for each thread. OpenBLAS has one for the whole process, so
it gets the least that any running task was granted.
"""

import sys
import threading
from typing import Any

import threadpoolctl

from trimtab.devices import system


class _ThisThread(threading.local):
    #: The limit that was last set, and for which scan of the libraries.
    limit = (0, 0)


class ThreadLimits:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._this_thread = _ThisThread()
        self._modules = 0
        self._scans = 0
        self._per_thread: list[Any] = []
        self._shared: list[Any] = []
        #: What each busy runtime asks of the shared pools, and their limits before any did.
        self._wanted: dict[object, int] = {}
        self._before: dict[str, int] = {}
        self._torch_default = 0

    def note_caller(self) -> None:
        """Call from the program's thread before it submits.

        `torch.set_num_threads` also sets the default for threads that have not used torch yet.
        This makes the caller one that has, and notes the default to put back.
        """
        get = getattr(sys.modules.get("torch"), "get_num_threads", None)
        if get is not None:
            self._torch_default = get()

    def limit_this_thread(self, threads: int) -> None:
        if len(sys.modules) != self._modules:
            self._scan()
        if self._this_thread.limit == (threads, self._scans):
            return
        self._this_thread.limit = (threads, self._scans)
        torch = sys.modules.get("torch")
        if torch is not None and hasattr(torch, "set_num_threads"):
            # A thread's first use of torch resets its limit, so that has to come first.
            current = torch.get_num_threads()
            self._torch_default = self._torch_default or current
            torch.set_num_threads(threads)
        for library in self._per_thread:
            library.set_num_threads(threads)

    def limit_shared(self, runtime: object, threads: int | None) -> None:
        """Set what `runtime` asks of the process-wide pools. None says that it is idle."""
        with self._lock:
            if threads is not None:
                self._wanted[runtime] = threads
            else:
                self._wanted.pop(runtime, None)
            self._apply()
            if not self._wanted and self._torch_default:
                sys.modules["torch"].set_num_threads(self._torch_default)
                self._this_thread.limit = (0, 0)

    def is_unlimited(self, threads: int) -> bool:
        """Whether the program's own threads use no more than this many as it is."""
        return threads >= max(self._torch_default, system.cpu_budget())

    def after_fork(self) -> None:
        """In the child, no runtime is busy and no thread holds the lock."""
        self._lock = threading.RLock()
        self._wanted.clear()
        self._apply()

    def _scan(self) -> None:
        """Find the loaded libraries. Any import may have brought another."""
        with self._lock:
            modules = len(sys.modules)
            if modules == self._modules:
                return
            found = threadpoolctl.ThreadpoolController().lib_controllers
            self._shared = [library for library in found if _is_shared(library)]
            self._per_thread = [library for library in found if not _is_shared(library)]
            self._apply()
            self._scans += 1
            self._modules = modules

    def _apply(self) -> None:
        for library in self._shared:
            if self._wanted:
                if library.filepath not in self._before:
                    self._before[library.filepath] = library.get_num_threads()
                _set_shared(library, min(self._wanted.values()))
            elif library.filepath in self._before:
                _set_shared(library, self._before.pop(library.filepath))


def _is_shared(library: Any) -> bool:
    return library.internal_api not in ("openmp", "mkl") and (
        getattr(library, "threading_layer", None) != "openmp"
    )


def _set_shared(library: Any, threads: int) -> None:
    # threadpoolctl lets only the first thread that sets OpenBLAS's limit change it. Here it is
    # set by whichever thread takes a decision, and the program must be able to set it later.
    threadpoolctl.OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(threads)
    threadpoolctl.OpenBLASController.clear_controlling_thread()


LIMITS = ThreadLimits()
