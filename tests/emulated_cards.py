"""The two emulated cards of `make test`. See cards.py."""

import contextlib
import gc
import sys
from pathlib import Path

import torch
import trimtab_emulator as emulator


class EmulatedCards:
    occupy = staticmethod(emulator.occupy)
    stats = staticmethod(emulator.stats)

    def full_size(self):
        """What to put before a command that is to see a card as a user's program would."""
        launcher = Path(sys.executable).with_name("trimtab-emulate")
        return [str(launcher), "--realistic", "--memory=16013MiB", "--context-memory=600MiB", "--"]

    def count(self):
        try:
            emulator.violations()
        except emulator.EmulatorError:
            return 0
        return 2

    def allocated(self, gpu):
        return torch.cuda.memory_allocated(gpu)

    def busy(self, seconds):
        torch.cuda._sleep(int(seconds * 1e9))

    @contextlib.contextmanager
    def clean(self):
        """Around each test. A race fails it."""
        if any(map(self.allocated, range(2))):
            gc.collect()
        torch.cuda.empty_cache()
        seen = len(emulator.violations())
        for gpu in range(2):
            emulator.reset_peak(gpu)
        yield
        assert emulator.violations()[seen:] == []

    def release(self):
        """Undo what a test did to the cards, so that its runtimes can end."""
        for gpu in range(2):
            emulator.occupy(gpu, 0)
            emulator.clear_faults(gpu)
            emulator.set_spilling(gpu, False)
            emulator.set_bandwidth(gpu, "12GB/s")
