"""A process for each card. They start together, and measure one at a time, since cards share
PCIe switches and the host's memory.
"""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from trimtab.doctor import cards, metrics, probe
from trimtab.doctor.model import Checkup, Gpu, Stall

#: A fork has PyTorch loaded already. This process never starts CUDA, so its children can.
_PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

_TURN_S, _SECOND_TURN_S = 0.7, 1.5
#: A turn may overrun to this length, if it leaves each later card the least.
_LONGEST_S, _LEAST_S = 4.0, 0.5
#: No step takes this long on a sound card.
_STALL_S, _START_STALL_S = 2.0, 6.0


def start(target: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Any]:
    """A child, and the pipe whose other end is its first argument."""
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=target, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    return process, ours


class Patient:
    """A card, and the process that measures it."""

    def __init__(self, checkup: Checkup, gpu: Gpu, selector: str | None, cores: list[int]) -> None:
        self.gpu, self._checkup = gpu, checkup
        self._process, self.pipe = start(probe.serve, selector, cores, gpu.buffer_bytes)
        self.is_idle, self.is_alive = False, True
        self._step, self._since = probe.START, time.monotonic()
        self._stalls: list[Stall] = []
        self._watch: cards.Watch | None = None

    def take_turn(self, seconds: float, deadline: float) -> None:
        if self._watch is None:
            self._watch = cards.Watch(self.gpu)
        self.is_idle = False
        try:
            self.pipe.send(seconds)
        except OSError:
            self._note_death()
        listen([self], deadline)
        if not self.is_idle:
            self.cut_off()

    def cut_off(self) -> None:
        while self.is_alive and self.pipe.poll():
            self.hear()
        if not self.is_alive:
            return
        if self._watch is not None and not self.gpu.loaded:
            self._watch.look()
        hung = self._begin("", time.monotonic())
        # A step that ended late counts too, unless a figure tells of it.
        untold = (stall for stall in self._stalls if stall.step not in self.gpu.figures)
        self.gpu.stall = hung or next(untold, None)
        self._give_up("time ran out")

    def stop(self) -> None:
        self.is_alive = False
        self._process.kill()

    def wait_until_gone(self, deadline: float) -> None:
        self._process.join(max(0, deadline - time.monotonic()))

    def hear(self) -> None:
        gpu = self.gpu
        try:
            sent, *message = self.pipe.recv()
        except (EOFError, OSError):
            self._note_death()
            return
        match message:
            case ("idle",):
                self.is_idle = True
                self._begin("", sent)
            case ("step", step):
                self._begin(step, sent)
            case ("figure", name, value):
                metrics.keep_best(gpu.figures, name, value)
            case ("round",) if self._watch is not None:
                self._watch.look()
            case ("waits", ordinary, blocking):
                gpu.waits_spin, gpu.blocking_waits_spin = ordinary, blocking
            case ("refused", text):
                self._give_up(text)
            case ("error", text):
                gpu.error = text
                self._give_up("it failed")

    def _begin(self, step: str, now: float) -> Stall | None:
        """End the current step, and return it if it took far too long."""
        ended, seconds = self._step, now - self._since
        self._step, self._since = step, now
        if not ended or seconds < (_START_STALL_S if ended == probe.START else _STALL_S):
            return None
        self._stalls.append(Stall(ended, seconds))
        return self._stalls[-1]

    def _note_death(self) -> None:
        self._process.join(0.5)
        status = self._process.exitcode
        if sys.platform != "win32" and status == -signal.SIGKILL:
            self._give_up("its process was killed, perhaps for lack of host memory")
        else:
            self.gpu.error = f"the process that used it crashed, with status {status}"
            self._give_up("it failed")

    def _give_up(self, why: str) -> None:
        self.stop()
        missing = [m.title for m in metrics.OF_GPU if m.name not in self.gpu.figures]
        missing += ["waits"] * (self.gpu.waits_spin is None)
        if missing:
            what = f"{', '.join(missing)} on " if self.gpu.figures else ""
            self._checkup.skip(f"measuring {what}{self.gpu.label}", why)


def listen(patients: Sequence[Patient], deadline: float, *, for_any: bool = False) -> None:
    """Hear the patients until each, or any, is idle or has gone."""
    while True:
        working = {p.pipe: p for p in patients if p.is_alive and not p.is_idle}
        left = deadline - time.monotonic()
        if not working or left <= 0 or (for_any and len(working) < len(patients)):
            return
        for pipe in connection.wait(list(working), left):
            working[pipe].hear()


def first_turns(patients: Sequence[Patient], deadline: float, tell: Callable[[str], None]) -> None:
    now = time.monotonic()
    # Those that are still starting would disturb the first turns, but one may never start.
    listen(patients, now + (deadline - now) / 3)
    waiting = list(patients)
    while waiting := [patient for patient in waiting if patient.is_alive]:
        listen(waiting, deadline, for_any=True)
        if time.monotonic() > deadline - _LEAST_S / 2:
            for patient in waiting:
                patient.cut_off()
        elif ready := next((p for p in waiting if p.is_alive and p.is_idle), None):
            waiting.remove(ready)
            tell(f"measuring {ready.gpu.label}")
            _give_turn(ready, _TURN_S, len(waiting), deadline)


def second_turns(patients: Sequence[Patient], deadline: float) -> None:
    """A longer look at cards that seemed slow, in case that was chance."""
    for done, patient in enumerate(patients, 1):
        if patient.is_alive and time.monotonic() < deadline - _LEAST_S:
            _give_turn(patient, _SECOND_TURN_S, len(patients) - done, deadline)


def _give_turn(patient: Patient, seconds: float, later: int, deadline: float) -> None:
    now = time.monotonic()
    fair = (deadline - now) / (later + 1)
    longest = min(_LONGEST_S, max(fair, deadline - now - later * _LEAST_S))
    patient.take_turn(min(seconds, 0.6 * fair), now + longest)
