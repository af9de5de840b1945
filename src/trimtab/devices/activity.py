"""Whether other threads are running the program's code, or soon may."""

import contextlib
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = tuple(map(sysconfig.get_path, ("purelib", "platlib")))
#: Its threads idle from the first `torch.compile` on, and touch nothing of the program's.
_COMPILER_POOL = "torch._inductor.compile_worker."


class _Thread(threading.local):
    expects_others = False


_thread = _Thread()


@contextlib.contextmanager
def others_expected() -> Iterator[None]:
    """For a thread that knows of work which others may start at any time."""
    before, _thread.expects_others = _thread.expects_others, True
    try:
        yield
    finally:
        _thread.expects_others = before


def is_alone(but_for: int | None = None) -> bool:
    """Idle pools do not count, nor do libraries' daemon threads, such as a notebook's.

    `but_for` is a thread that is known to wait for this one.
    """
    if _thread.expects_others:
        return False
    frames = sys._current_frames()
    for ident in (threading.get_ident(), but_for or 0):
        frames.pop(ident, None)
    threads = threading.enumerate()
    if any(isinstance(thread, threading.Timer) for thread in threads):
        return False
    lasting = {thread.ident for thread in threads if not thread.daemon}
    return not any(_is_at_work(frame, ident in lasting) for ident, frame in frames.items())


def _is_at_work(frame: FrameType | None, is_lasting: bool) -> bool:
    is_waiting = frame is not None and frame.f_globals is vars(threading)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == "trimtab":
            if is_waiting:
                return False  # For a call, which the runtime knows of.
        elif package not in sys.stdlib_module_names and not module.startswith(_COMPILER_POOL):
            is_library = frame.f_code.co_filename.startswith(_LIBRARIES)
            if is_lasting or package == "torch" or not is_library:
                return True
        frame = frame.f_back
    return False
