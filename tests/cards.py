"""All that the tests ask of a card, answered by the emulator or by real hardware.

`make test-gpu` sets TRIMTAB_TEST_CARDS=real. A test that then calls the emulator is skipped.
"""

import os
import sys
from importlib import metadata
from types import SimpleNamespace

REAL = os.environ.get("TRIMTAB_TEST_CARDS") == "real"
#: In `make rehearse-gpu`, the emulator stands in for real cards, on a build without CUDA.
REHEARSAL = REAL and metadata.version("torch").endswith("+cpu")

#: Sizes in GPU tests are multiples of this. A real allocator deals in segments of up to 20 MiB.
UNIT = (32 if REAL else 1) << 20
#: The memory of each card. The tests hold a real one to this.
CARD = 64 * UNIT
#: What stays reserved for good: the segments of the workspaces.
KEPT = 4 << 20 if REAL else 0
#: A traced peak over the true one. Real kernels take scratch memory, of which a trace sees none.
TRACED_AT_LEAST = 0.5 if REAL else 0.95

if REAL:
    from real_cards import RealCards

    cards = RealCards(CARD)
elif sys.platform == "win32":  # The emulator needs Linux.
    cards = SimpleNamespace(count=lambda: 0)
else:
    from emulated_cards import EmulatedCards

    cards = EmulatedCards()
