"""Holds back the program's signal handlers while the pager is at work on the main thread.

A `KeyboardInterrupt` in the middle of a move would leave a page with the wrong memory, just when
the program may be about to save it. Setting handlers aside for each operator would be too slow, so
each is wrapped for good, unseen by `signal.signal` and `signal.getsignal`.
"""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]
#: The compiled module, through which every function of `signal` goes.
_signal: Any = sys.modules["_signal"]


class Interrupts:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._pending: deque[tuple[Handler, int]] = deque()
        self._is_installed = False

    def install(self) -> None:
        """Only the main thread can, and only it needs to."""
        if self._is_installed or threading.current_thread() is not threading.main_thread():
            return
        self._is_installed = True
        set_handler, get_handler = _signal.signal, _signal.getsignal

        def set_wrapped(number: int, handler: Any) -> Any:
            wrapped = _Deferring(self, handler) if callable(handler) else handler
            return _unwrap(set_handler(number, wrapped))

        _signal.signal = set_wrapped
        _signal.getsignal = lambda number: _unwrap(get_handler(number))
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_wrapped(number, handler)

    def receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._is_busy():
            self._pending.append((handler, number))
        else:
            handler(number, frame)

    def deliver(self) -> None:
        """Call it on going back to the program."""
        while self._pending and threading.current_thread() is threading.main_thread():
            handler, number = self._pending.popleft()
            handler(number, sys._getframe(1))


class _Deferring:
    def __init__(self, interrupts: Interrupts, handler: Handler) -> None:
        self._interrupts, self.handler = interrupts, handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._interrupts.receive(self.handler, number, frame)


def _unwrap(handler: object) -> object:
    return handler.handler if isinstance(handler, _Deferring) else handler
