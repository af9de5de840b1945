"""Makes an emulated card run out of memory, once, at a chosen point of a chosen step."""

from dataclasses import dataclass

import torch
import trimtab_emulator as emulator

POINTS = ("upload", "forward", "backward", "optimizer", "end")


@dataclass(frozen=True)
class Fault:
    step: int
    gpu: int
    point: str
    #: How many allocations succeed after that point.
    after: int = 0


class Faults:
    """Which have happened is read from the cards' counters, which no rollback can reset."""

    def __init__(self, faults=()):
        self._faults = sorted(faults, key=lambda fault: fault.step)
        self._before = self._failures()

    def _failures(self):
        return sum(emulator.stats(gpu)["ooms"] for gpu in {fault.gpu for fault in self._faults})

    def pending(self):
        return self._faults[self._failures() - self._before :]

    def at(self, point, step):
        """The step's fault happens by its "end" at the latest."""
        for fault in self.pending()[:1]:
            if fault.step != step:
                return
            if point == "end":
                emulator.fail_allocations(fault.gpu)
                torch.empty(1, device=f"cuda:{fault.gpu}")
            elif point == fault.point:
                emulator.fail_allocations(fault.gpu, after=fault.after)
