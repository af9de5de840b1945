"""The GPUs that a runtime may use. They are looked for only once a call could use one."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from trimtab import ranks, reporting
from trimtab.core.costs import Link
from trimtab.core.memory import Gpu
from trimtab.devices import nvml
from trimtab.errors import UsageError, missing_extra
from trimtab.runtime.leasing import Sharing
from trimtab.runtime.messages import log

if TYPE_CHECKING:
    from trimtab.lanes.gpu import GpuLane
    from trimtab.runtime.engine import Engine

#: While work is running, a reading of free memory is trusted for this long.
_FRESH_S = 0.5


class Fleet:
    def __init__(
        self,
        engine: Engine,
        gpus: int | Sequence[int] | None,
        cap: int | None,
        rank: ranks.Rank | None,
    ) -> None:
        self._engine = engine
        self._asked = gpus
        self._cap = cap
        self._rank = rank
        self._is_share = False
        self.sharing = Sharing(engine)
        self._lock = threading.Lock()
        self._found = gpus is not None and not gpus
        #: By the core's device number, which is the CUDA index plus one.
        self.lanes: dict[int, GpuLane] = {}
        #: When free memory was last read; 0 if it must be read before it is next relied on.
        self.read_at = 0.0
        if gpus:
            self._find()  # So that asking for a GPU that is not there fails at once.

    def mask(self, on: str) -> int:
        """The GPUs that `on` allows."""
        if not self._found:
            self._find()
        allowed = (d for d in self.lanes if not on.startswith("cuda:") or d == int(on[5:]) + 1)
        return sum(1 << device for device in allowed)

    def describe(self) -> str:
        if self.lanes:
            names = ", ".join(f"cuda:{device - 1}" for device in self.lanes)
            why = ", this rank's share; use on='gpu', or name the cards in Runtime(gpus=[...])"
            return f"this runtime has only {names}{why if self._is_share else ''}"
        if self._asked is not None:
            return "this runtime was given no GPU"
        if find_spec("torch") is None:
            return missing_extra("using a GPU", "PyTorch", "torch")
        return "PyTorch finds no GPU"

    def refresh(self, *, if_stale: bool = False) -> None:
        """Tell the core how much memory each card has for it. Only call in the engine's step."""
        now = time.monotonic()
        if if_stale and self.read_at and now - self.read_at < _FRESH_S:
            return
        self.read_at = now
        core, learning = self._engine.core, self._engine.learning
        for device, lane in self.lanes.items():
            if device not in core.gpus:
                into, out = (Link(learning.copies(lane.card.uuid, way)) for way in ("in", "out"))
                core.add_gpu(Gpu(device, lane.card.name, into, out, leased=0))
            if lane.card.lost is None:
                self.sharing.look(device)
                core.resize(device, *lane.measure(core.gpus[device]))
            elif core.gpus[device].lost is None:
                log.warning("cuda:%d is no longer used, after: %s", device - 1, lane.card.lost)
                core.lose(device, lane.card.lost)
                if self._engine.recording is not None:
                    self._engine.recording.now("lost", device=device)

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.close()

    def _find(self) -> None:
        with self._lock:
            if self._found:
                return
            reporting.leases_for_itself()
            began, loads_torch = time.perf_counter_ns(), "torch" not in sys.modules
            count = _count_cards()
            asked = count if self._asked is None else self._asked
            indices = list(range(asked) if isinstance(asked, int) else asked)
            if any(index >= count for index in indices):
                raise UsageError(f"gpus={self._asked!r}, but this process sees {count} GPU(s)")
            if indices and self._rank and not isinstance(self._asked, Sequence):
                share = ranks.cards(self._rank, self._asked) or ()
                # The driver may list a card that CUDA cannot use.
                if own := [index for index in share if index < count]:
                    indices, self._is_share = own, True
            if indices:
                from trimtab.lanes.gpu import GpuLane

                self.lanes = {i + 1: GpuLane(self._engine, i, self._cap) for i in indices}
                if loads_torch and (recording := self._engine.recording) is not None:
                    # Or those seconds would seem to be the program's own, between two submits.
                    recording.event("context", began, time.perf_counter_ns(), device=indices[0] + 1)
            self._found = True


def _count_cards() -> int:
    # Importing torch takes seconds, so first see whether there could be a GPU at all.
    if "torch" not in sys.modules and not (nvml.has_driver() and find_spec("torch")):
        return 0
    from trimtab.backends.torch import cuda

    return cuda.count()
