"""What a repeated stencil costs, and so how many steps go between two trips of its rows.

More steps for each visit share its copies among more of them. But they need a wider halo, whose
rows are copied and computed by both neighbours.
"""

import math
from typing import NamedTuple

from trimtab.calls import streaming
from trimtab.calls.call import Call
from trimtab.core.costs import Curve
from trimtab.core.model import Task
from trimtab.devices import system
from trimtab.runtime.estimate import in_step
from trimtab.runtime.submission import Submitter

#: Until they are measured: the seconds that a byte takes to go to a piece and back, and for one
#: step on a GPU and on the CPU; and the body's working memory, over its rows' bytes.
_MOVING_S, _GPU_STEP_S, _CPU_STEP_S, _WORKING = 1 / 3e9, 1 / 100e9, 1 / 1e9, 3.0
#: What a task costs the runtime, whatever its size.
_TASK_S = 1e-3
#: As the core sizes pieces: the share of a card that one may fill, and its length in halos.
_FILL, _HALOS = 0.85, 8
#: Of choices within this factor of the fastest, the one that copies least is taken,
_NEAR = 1.1
#: unless progress would then not show for this many seconds.
_LONGEST_S = 5.0
_MOST_STEPS = 1024


class Card(NamedTuple):
    name: str
    room: int


class Costs:
    def __init__(self, submitter: Submitter, call: Call) -> None:
        """`call` is one step, as `Submitter.examine` describes it."""
        self._engine, work = submitter.engine, call.task.work
        self._options = call.definition.options
        cut = [a for a in call.arguments if a.role.axis is not None]
        leaves = {id(x): x for a in cut for c in a.all_contents() for x in c.leaves}
        self.rows, self.nbytes = work.rows, max(1, sum(leaf.nbytes for leaf in leaves.values()))
        self._row_bytes = self.nbytes / self.rows
        self._may_be_whole = not work.most_rows
        self._host_room = system.memory_headroom() / streaming.HELD_PIECES

        def cards() -> tuple[list[Card], str]:
            gpus = [g for g in self._engine.core.gpus.values() if work.devices >> g.device & 1]
            gpus = [gpu for gpu in gpus if not gpu.lost]
            rooms = [Card(f"cuda:{g.device - 1}", g.capacity - work.piece_bytes) for g in gpus]
            return [card for card in rooms if card.room > 0], gpus[0].kind if gpus else "cpu"

        self.cards, self._kind = in_step(self._engine, cards)
        name = f"steps of {work.family.name if work.family else ''}"
        self._family = self._engine.costs.family(call.definition.code.fingerprint, name)
        step = _GPU_STEP_S if self.cards else _CPU_STEP_S
        #: For each byte of the split arguments.
        self._moving = self._known("moving") or _MOVING_S
        self._is_timed = (known := self._known("step")) is not None
        self._step = known or step
        self.working = self._known("working") or _WORKING
        self._visits: list[tuple[bool, int, float, float]] = []

    def steps_for_a_pass(self, left: int, most: int) -> int:
        """The passes that remain get equal shares of the steps."""
        if not self._is_timed and self._is_whole(0):
            return 1  # A whole call shows no progress of its own, and one more trip costs little.
        counts = range(1, min(left, most, _MOST_STEPS) + 1)
        seconds = {steps: self._pass_seconds(steps) for steps in counts}
        totals = {steps: each * math.ceil(left / steps) for steps, each in seconds.items()}
        best = min(totals.values())
        near = [steps for steps, total in totals.items() if total <= _NEAR * best < math.inf]
        steps = max((s for s in near if seconds[s] <= _LONGEST_S), default=min(near, default=1))
        return math.ceil(left / math.ceil(left / steps))

    def steps_for_a_round(self, slab_rows: int, *, has_edges: bool) -> int:
        """For slabs on the cards: an exchange costs a task, and a deeper halo more computing."""
        row = self._step * self._row_bytes
        most = min(_MOST_STEPS, int(_LONGEST_S / 10 / (row * slab_rows)))
        if has_edges and (halo := self._options.halo):
            # A slab's halo is part of its neighbour, and `slabs` leaves room for an eighth.
            most = min(most, slab_rows // (16 * halo), round(math.sqrt(_TASK_S / (2 * halo * row))))
        return max(1, most)

    def meter(self, on_gpu: bool, rows: int, moving: float, body: float) -> None:
        self._visits.append((on_gpu, rows, moving, body))

    def learn_from_pass(self, steps: int, seconds: float) -> None:
        """Take in the visits since the last pass."""
        visits, self._visits, self._is_timed = self._visits, [], True
        if self._is_whole(0):
            self._step = self._learn("step", seconds / self.nbytes / steps)
        elif alike := [visit for visit in visits if visit[0] == bool(self.cards)]:
            # The median, since a first run may compile, and any may wait for another.
            moving = sorted(moving / rows for _, rows, moving, _ in alike)[len(alike) // 2]
            body = sorted(body / rows for _, rows, _, body in alike)[len(alike) // 2]
            self._moving = self._learn("moving", moving / self._row_bytes)
            self._step = self._learn("step", body / self._row_bytes / steps)

    def learn_from_round(self, steps: int, seconds: float, cards: int) -> None:
        self._step = self._learn("step", seconds * cards / self.nbytes / steps)

    def learn_memory(self, task: Task) -> None:
        """From the peak of the biggest run like those of `task`."""
        work = task.work

        def working() -> float | None:
            peaks = work.family.peaks(self._kind) if work.family else Curve()
            if not (sizes := peaks.sizes()):
                return None
            window = sizes[-1] + 2 * work.halo * self._row_bytes * (sizes[-1] < work.size)
            return (peaks.peak("", sizes[-1]) or 0) / window

        if (found := in_step(self._engine, working)) is not None:
            self.working = self._learn("working", found)

    def _window(self) -> float:
        """The most rows that a piece can have, with its halo."""
        if not self.cards:
            return self._host_room / self._row_bytes
        return _FILL * min(card.room for card in self.cards) / (1 + self.working) / self._row_bytes

    def _is_whole(self, halo: int) -> bool:
        return self._may_be_whole and (not self.cards or self._window() >= self.rows + 2 * halo)

    def _pass_seconds(self, steps: int) -> float:
        halo, window = steps * self._options.halo, self._window()
        if is_whole := self._is_whole(halo * self._options.periodic):
            own, extra = float(self.rows), 2 * halo * self._options.periodic
        else:
            usual = min(window / 8, streaming.PIECE_BYTES / self._row_bytes)
            own, extra = min(window - 2 * halo, max(_HALOS * halo, usual)), 2 * halo
        if own < 1 <= extra:
            return math.inf
        is_copied = bool(self.cards) or not is_whole or self._options.periodic
        per_byte = self._moving * is_copied + steps * self._step
        visit = _TASK_S + (own + extra) * self._row_bytes * per_byte
        return visit * self.rows / own / max(1, 1 if is_whole else len(self.cards))

    def _curve(self, what: str) -> Curve:
        """A small array takes far longer for each byte, so sizes are kept apart."""
        return self._family.curve(
            f"{what} for each of 8^{self.nbytes.bit_length() // 3} bytes on {self._kind}"
        )

    def _known(self, what: str) -> float | None:
        return in_step(self._engine, lambda: self._curve(what).seconds("", 1))

    def _learn(self, what: str, value: float) -> float:
        """Returns what is typical now. The history is saved in the engine's step."""
        self._engine.send(lambda: self._curve(what).add("", 1, max(value, 1e-15)))
        return self._known(what) or value
