"""Which runtime a call goes to, and what becomes of runtimes when the process forks or exits."""

import atexit
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from trimtab import ranks, reporting
from trimtab.api.remote import Remote
from trimtab.calls.call import Call
from trimtab.calls.context import RUNNING
from trimtab.calls.handles import REGISTRY
from trimtab.devices import system
from trimtab.devices.threads import LIMITS
from trimtab.errors import TrimtabError
from trimtab.lanes.body import run_body
from trimtab.runtime.engine import Engine
from trimtab.runtime.submission import Submitter, submitter_of

#: How long an interrupted program gives its running tasks to notice, before it exits anyway.
_INTERRUPT_GRACE_S = 0.5


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Submitter | Remote] = []


_lock = threading.RLock()
_here = _Entered()
#: The runtimes whose `with` block some thread is in.
_entered: list[Submitter | Remote] = []
_started: list[Submitter] = []
_remotes: list[Remote] = []
_default: Submitter | None = None


def start(
    cpus: int | None,
    gpus: int | Sequence[int] | None,
    gpu_memory: int | None,
    trace: str | None = None,
    *,
    may_be_rank: bool = True,
) -> Submitter:
    budget, trace = system.cpu_budget(), trace or _inherited_trace()
    rank = ranks.current() if may_be_rank else None
    if rank is not None:
        cpus, trace = cpus or ranks.cpus(rank), trace and ranks.trace_path(rank, trace)
    submitter = Submitter(Engine(min(cpus or budget, budget), gpus, gpu_memory, trace, rank))
    with _lock:
        _started[:] = [other for other in _started if not other.wait_closed(0)]
        submitter.start()
        _started.append(submitter)
    return submitter


def _inherited_trace() -> str | None:
    """A worker process has its parent's variables, and must not take its parent's trace's name."""
    path, processes = os.environ.get(reporting.TRACE_VARIABLE), sys.modules.get("multiprocessing")
    if not path or processes is None or processes.parent_process() is None:
        return path or None
    from trimtab.trace import files

    is_special = os.path.exists(path) and not os.path.isfile(path)
    return path if is_special else str(files.tagged(Path(path), f"pid{os.getpid()}"))


def adopt(remote: Remote) -> None:
    """Have it treated like the others at a fork and at exit."""
    with _lock:
        _remotes[:] = [*(other for other in _remotes if not other.wait_closed(0)), remote]


def target() -> Submitter | Remote:
    """The runtime of this thread's `with`, its task, any thread's `with`, or the default."""
    if stack := _here.stack:
        return stack[-1]
    if RUNNING.call is not None:
        return submitter_of(RUNNING.call)
    with _lock:
        return _entered[-1] if _entered else _get_default()


def get() -> Submitter:
    """The same, for work that must stay in this process."""
    found = target()
    return _get_default() if isinstance(found, Remote) else found


def _get_default() -> Submitter:
    global _default
    with _lock:
        if _default is None or _default.closing:
            _default = start(None, None, None)
        return _default


def enter(submitter: Submitter | Remote) -> None:
    _here.stack.append(submitter)
    if RUNNING.call is None:
        with _lock:
            _entered.append(submitter)


def leave(submitter: Submitter | Remote) -> None:
    with _lock:
        for stack in (_here.stack, _entered):
            if submitter in stack:
                stack.remove(submitter)


def close(submitter: Submitter | Remote, *, cancel: bool = False) -> None:
    """Wait for a runtime to finish. Ctrl-C meanwhile cancels what has not started."""
    try:
        submitter.close(wait=True, cancel=cancel)
    except KeyboardInterrupt:
        interrupt(submitter)
        raise


def interrupt(submitter: Submitter | Remote) -> None:
    """Close a runtime after Ctrl-C, without waiting for long bodies."""
    submitter.close(wait=False, cancel=True, interrupted=True)
    if isinstance(submitter, Submitter) and submitter.engine.fleet.cap is not None:
        submitter.wait_closed(_INTERRUPT_GRACE_S)  # Until then, its cap binds the whole process.


def _close_all() -> None:
    """Pending tasks are finished at exit, as an executor's are, except after Ctrl-C."""
    try:
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for submitter in _all():
                if not submitter.interrupted:
                    close(submitter)
    finally:
        unfinished = [submitter for submitter in _all() if not submitter.wait_closed(0)]
        for submitter in unfinished:
            submitter.close(wait=False, cancel=True, interrupted=True)
        if unfinished:
            _interrupt_bodies()
        for submitter in unfinished:
            submitter.wait_closed(_INTERRUPT_GRACE_S)
        _started.clear()
        _remotes.clear()


def _all() -> list[Submitter | Remote]:
    return [*_remotes, *_started]


def _interrupt_bodies() -> None:
    """Raise KeyboardInterrupt in running tasks, as it would have been in a plain call.

    A thread that is inside PyTorch when the interpreter shuts down can abort the process.
    """
    for ident, frame in sys._current_frames().items():
        if any(_is_body(each) for each, _ in traceback.walk_stack(frame)):
            error = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), error)


def _is_body(frame: FrameType) -> bool:
    """A call with no keywords skips `invoke`."""
    is_called = frame.f_back is not None and frame.f_back.f_code is run_body.__code__
    is_own = str(frame.f_globals.get("__name__")).startswith("trimtab.")
    return frame.f_code is Call.invoke.__code__ or (is_called and not is_own)


def _forget_all() -> None:
    """A forked child has none of the parent's threads, so it starts a runtime of its own."""
    global _default, _lock
    _default, _lock = None, threading.RLock()
    error = TrimtabError("after a fork, a runtime and its handles stay with the parent process")
    for submitter in _started:
        submitter.engine.broken = error
    for remote in _remotes:
        remote.forked(error)
    for stack in (_here.stack, _entered, _started, _remotes):
        stack.clear()
    RUNNING.call = RUNNING.run = None
    RUNNING.made = None
    REGISTRY.after_fork()
    LIMITS.after_fork()


# The first runs while threads can still be started. The second is for any runtime that other
# threads, or other exit handlers, start after that.
with suppress(RuntimeError):
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
