"""What the engine does on a timer. An idle engine sets none, once it has tidied up."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from trimtab import reporting
from trimtab.calls.call import Call
from trimtab.core.model import DONE, Run, Task
from trimtab.core.scheduler import Scheduler
from trimtab.ledger.files import glance_s
from trimtab.runtime.bars import Bars
from trimtab.runtime.fleet import Fleet

#: How long tasks wait for cores that were lent, before it is checked whether those are in use.
_CROWDED_S = 0.05
#: How often free GPU memory is read while a task waits for it, and while work goes on without it.
_WAITING_POLL_S = 0.1
_BUSY_POLL_S = 0.5
#: How often a runtime that holds a lease looks for waiters: while it is idle with a cache to give,
#: and otherwise. A busy one also looks whenever a card falls idle.
_WATCH_S, _SLOW_WATCH_S = 0.15, 0.5
#: How soon measurements reach the history, and an idle runtime gives its cached GPU memory back.
_TIDY_S = 3.0
#: How long every worker must be asleep before another thread's call is started regardless.
_STALLED_S = 2.0
_DRAW_S = 0.25
_NEVER = float("inf")


class Loop(Protocol):
    """What the timers need of the engine."""

    #: Tasks that a thread other than the main one waits for; and the calls that are in pieces.
    from_threads: list[Task]
    cut_calls: dict[Task, Call]
    #: How many calls it has had.
    accepted: int

    def post_event(self, handler: Callable[..., None], *args: Any) -> None: ...
    def ring(self) -> None: ...
    def tidy(self) -> None: ...


class Timers:
    def __init__(self, engine: Loop, core: Scheduler, fleet: Fleet) -> None:
        self._engine, self._core, self._fleet = engine, core, fleet
        self._leasing = fleet.leasing
        #: When each job is due. One that has been posted but has not run is due never.
        self._due: dict[Callable[[], None], float] = {}
        self._lenders: list[Run] = []
        self._crowded_since = (0.0, 0.0)
        self._idle = True
        self._tidied = 0
        self._bars = Bars() if sys.stderr is not None and sys.stderr.isatty() else None
        self._stalled_since: tuple[set[Run], float] = (set(), 0.0)
        #: Runs that were found waiting like that. Their threads' next calls start sooner.
        self._asleep: set[Run] = set()
        # Bound once, since `arm` looks them up at every step.
        self._draw, self._stall = self._show_progress, self._check_stall
        self._watch, self._glance = self._watch_ledger, self._glance_at_ledger
        self._crowd, self._poll, self._tidy = self._check_crowd, self._read_memory, self._tidy_up

    def arm(self, *, idle: bool) -> None:
        """Set the timers that the core's state calls for. Runs at the end of each step."""
        core, due = self._core, self._due
        self._idle = idle
        if core.cores.crowded and self._crowd not in due:
            self._lenders = [run for run in core.cores.active if run.lent]
            self._crowded_since = (time.monotonic(), time.process_time())
            self._set(self._crowd, _CROWDED_S)
        if self._engine.from_threads and self._stall not in due:
            self._stalled_since = (set(core.cores.active), time.process_time())
            known = self._asleep and self._asleep <= core.cores.active
            self._set(self._stall, _CROWDED_S if known else _STALLED_S)
        if core.gpus and not idle:
            if core.placement.waiting:
                deadline = min(core.placement.waiting.values()) - time.monotonic()
                self._set(self._poll, max(0.0, min(_WAITING_POLL_S, deadline)))
                if self._glance not in due and any(gpu.shared for gpu in core.gpus.values()):
                    since = max(task.track().waiting_since or 0 for task in core.placement.waiting)
                    self._set(self._glance, glance_s(time.monotonic() - since))
            elif any(gpu.capacity < gpu.ceiling for gpu in core.gpus.values()):
                self._set(self._poll, _BUSY_POLL_S)
        if core.gpus and (idle or self._watch not in due) and self._leasing.is_in_ledger():
            has_cache = idle and self._tidy in due
            self._set(self._watch, _WATCH_S if has_cache else _SLOW_WATCH_S)
        if self._engine.cut_calls:
            self._set(self._draw, _DRAW_S)
        elif self._bars is not None:
            self._bars.close()  # At once, before the program prints anything.
        if self._tidy not in due and self._tidied != self._engine.accepted:
            self._set(self._tidy, _TIDY_S)

    def close(self) -> None:
        if self._bars is not None:
            self._bars.close()

    def timeout(self) -> float | None:
        soonest = min(list(self._due.values()), default=_NEVER)
        return None if soonest == _NEVER else max(0.0, soonest - time.monotonic())

    def postpone(self, delay: float) -> None:
        """Of those that are due."""
        now = time.monotonic()
        for job, due in list(self._due.items()):
            if due <= now:
                self._due[job] = now + delay

    def post_due(self) -> None:
        now = time.monotonic()
        for job, due in list(self._due.items()):
            if due <= now:
                self._due[job] = _NEVER
                self._engine.post_event(self._run, job)

    def _set(self, job: Callable[[], None], delay: float) -> None:
        when, due = time.monotonic() + delay, self._due.get(job)
        if due is None or when < due < _NEVER:
            self._due[job] = when
            self._engine.ring()

    def _run(self, job: Callable[[], None]) -> None:
        self._due.pop(job, None)
        job()

    def _check_crowd(self) -> None:
        """A lone task was given every core. If it leaves them idle, others may have them."""
        cores, (wall, cpu) = self._core.cores, self._crowded_since
        used = (time.process_time() - cpu) / (time.monotonic() - wall)
        same = any(run in cores.active for run in self._lenders)
        if same and used < cores.total - cores.free - cores.lent / 2:
            self._core.lent_cores_idle()
        self._lenders = []

    def _check_stall(self) -> None:
        """A task may be waiting for a thread of its own, whose calls nothing ties to it."""
        waiting, (active, cpu) = self._engine.from_threads, self._stalled_since
        waiting[:] = [task for task in waiting if task.state is not DONE]
        if active == self._core.cores.active and time.process_time() - cpu < _STALLED_S / 10:
            self._asleep = self._asleep & active or active
            for task in waiting:
                self._core.overdraw(task)

    def _show_progress(self) -> None:
        calls = self._engine.cut_calls
        if self._bars is not None:
            self._bars.draw(calls)
        if calls:
            done = sum(task.track().rows_done for task in calls)
            reporting.report("call", done, sum(task.work.rows for task in calls))

    def _read_memory(self) -> None:
        self._fleet.refresh()
        self._leasing.line_up()

    def _glance_at_ledger(self) -> None:
        if self._leasing.is_stale():
            self._fleet.refresh()

    def _watch_ledger(self) -> None:
        self._leasing.watch()

    def _tidy_up(self) -> None:
        self._engine.tidy()
        if self._idle:
            self._tidied = self._engine.accepted
            for device in self._core.gpus:
                self._leasing.give_back(device)
