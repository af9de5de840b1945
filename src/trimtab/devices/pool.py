"""Threads that sleep until they are given a job.

They are daemons, unlike those of `concurrent.futures`, so that Ctrl-C can end a program whose
task is still running.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

Job = tuple[Callable[..., None], tuple[Any, ...]]


class Pool:
    """Runs each job at once, on the thread that was last busy or else on a new one."""

    def __init__(self, name: str, on_crash: Callable[[BaseException], None]) -> None:
        self._name = name
        self._on_crash = on_crash
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._threads: list[tuple[threading.Thread, queue.SimpleQueue[Job | None]]] = []

    def run(self, function: Callable[..., None], *args: Any) -> None:
        self._mailbox().put((function, args))

    def close(self) -> None:
        for _, mailbox in self._threads:
            mailbox.put(None)
        for thread, _ in self._threads:
            thread.join()

    def _mailbox(self) -> "queue.SimpleQueue[Job | None]":
        try:
            return self._idle.pop()
        except IndexError:
            mailbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            name = f"trimtab-{self._name}-{len(self._threads)}"
            thread = threading.Thread(target=self._serve, args=(mailbox,), name=name, daemon=True)
            thread.start()
            self._threads.append((thread, mailbox))
            return mailbox

    def _serve(self, mailbox: "queue.SimpleQueue[Job | None]") -> None:
        while (job := mailbox.get()) is not None:
            try:
                job[0](*job[1])
            except BaseException as error:
                self._on_crash(error)
            del job
            self._rest(mailbox)

    def _rest(self, mailbox: "queue.SimpleQueue[Job | None]") -> None:
        self._idle.append(mailbox)


class SerialPool(Pool):
    """Runs jobs in order, on one thread."""

    def _mailbox(self) -> "queue.SimpleQueue[Job | None]":
        return self._threads[0][1] if self._threads else super()._mailbox()

    def _rest(self, mailbox: "queue.SimpleQueue[Job | None]") -> None:
        pass
