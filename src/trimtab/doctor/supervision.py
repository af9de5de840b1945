"""Runs the examination under a time limit. A sick driver can block any call for good."""

import os
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO, Final

import msgspec
import psutil

from trimtab.devices import programs
from trimtab.devices.processes import UNREADABLE
from trimtab.doctor.baseline import Baseline
from trimtab.doctor.model import Checkup

#: From the command's start. The rest of its 15 s is for starting Python and for the report.
BUDGET_S: Final = 13.0
#: How long before that the examination aims to end.
_MARGIN_S = 1.0

ASKING_DRIVER: Final = "asking the driver"

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
#: These would make the cost of an allocation depend on the caller's shell.
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")


class Order(msgspec.Struct):
    checkup: Checkup
    #: On the machine's monotonic clock.
    deadline: float
    #: What to compare with, so that whatever seems slow can be measured again.
    baseline: Baseline
    other: Checkup | None


class Progress(msgspec.Struct):
    checkup: Checkup
    #: Empty at the end.
    doing: str


def examine(checkup: Checkup, baseline: Baseline, other: Checkup | None, limit: float) -> Checkup:
    """`checkup` with all that can be measured by the time `limit`."""
    environment = {name: value for name, value in os.environ.items() if name not in _ALLOCATOR}
    process = programs.start_module(
        "trimtab.doctor.examination",
        env=environment | dict.fromkeys(_ONE_THREAD, "1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert process.stdin and process.stdout and process.stderr
    reports, complaints = _Tail(process.stdout), _Tail(process.stderr)
    try:
        # Its input stays open, since it ends itself when that closes.
        with suppress(OSError):  # It has crashed already.
            order = Order(checkup, limit - _MARGIN_S, baseline, other)
            process.stdin.write(msgspec.json.encode(order) + b"\n")
            process.stdin.flush()
        with suppress(subprocess.TimeoutExpired):
            process.wait(limit - time.monotonic())
    finally:
        if (status := process.poll()) is None:
            _kill_all(process.pid)
    progress = Progress(checkup, "starting")
    if line := reports.last():
        progress = msgspec.json.decode(line, type=Progress)
    checkup = progress.checkup
    if progress.doing:
        complaint = complaints.last().decode(errors="replace").strip() or f"status {status}"
        why = "time ran out" if status is None else f"the examination crashed ({complaint})"
        checkup.skip("the rest", why := f"{why} while {progress.doing}")
        checkup.crash = "" if status is None else why
        if progress.doing == ASKING_DRIVER and status is None:
            checkup.host.driver_error = "it did not answer in time"
    return checkup


class _Tail(threading.Thread):
    """Keeps the last whole line of a pipe."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self._lines = deque([b""], maxlen=1)
        self.start()

    def run(self) -> None:
        with self._pipe:
            for line in self._pipe:
                if line.endswith(b"\n"):
                    self._lines.append(line)

    def last(self) -> bytes:
        self.join(0.25)  # A process that hangs in the driver keeps its end open.
        return self._lines[-1]


def _kill_all(pid: int) -> None:
    with suppress(*UNREADABLE):
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(*UNREADABLE):
                process.kill()
