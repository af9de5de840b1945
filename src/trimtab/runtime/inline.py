"""Runs a blocking call on the caller's own thread, when it repeats one that the core has placed.

A training loop makes the same call again and again, on data that is already where it runs. Asking
the core and passing between threads would cost more than a small kernel does. So a call that went
well leaves a *ticket*, with which like calls run at once in the same place, for five seconds. Then
one goes through the core again, which keeps its measurements and its view of the card fresh.

The core does not hear of an inline run, unless something else happens meanwhile or the run fails.
Then the engine has the core *adopt* it, and it goes on as any other.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
import time
from typing import Any

from trimtab.calls.call import SIMPLE, Argument, Call
from trimtab.core.model import HOST, Run
from trimtab.lanes import cpu, repeat
from trimtab.lanes.base import Finished, Launched, Setback
from trimtab.runtime import tickets
from trimtab.runtime.engine import Engine
from trimtab.runtime.tickets import Ticket

#: The state of the future of a call that has ended inline. Only its caller has seen it.
ENDED = "ended inline"
_SIGINT = int(signal.SIGINT)


class Inline:
    def __init__(self, engine: Engine, gate: threading.RLock) -> None:
        self._engine, self._gate = engine, gate
        #: Set with the gate held.
        self.closed = False

    def run(self, call: Call) -> list[Argument] | None:
        """Returns None if the call has run, and else its arguments, to submit it with."""
        issued = self._engine.tickets
        key = tickets.quick_key(call)
        ticket = issued.find_quick(key, call)
        if ticket is not None and self._run(call, ticket):
            return None
        call.arguments = arguments = call.scan(call.values)
        ticket = issued.find(call, arguments)
        if ticket is None or not self._run(call, ticket):
            call.arguments = SIMPLE
            return arguments
        if key is not None and repeat.applies_to(ticket.layout):
            issued.add_quick(key, ticket)
        return None

    def _run(self, call: Call, ticket: Ticket) -> bool:
        engine, task = self._engine, call.task
        run = Run(task, ticket.device, 0, ticket.work.rows)
        run.plan, run.threads = ticket.plan, ticket.threads
        task.work, task.uses, call.layout = ticket.work, ticket.uses, ticket.layout
        with _Uninterrupted():
            with self._gate:
                if self.closed or not engine.begin_inline(run, call, ticket):
                    return False
            start, is_repeat = time.perf_counter(), call.arguments is SIMPLE
            outcome: object
            if run.device == HOST:
                outcome = (cpu.repeat if is_repeat else cpu.execute)(engine, call, run)
            elif is_repeat:
                outcome = engine.fleet.lanes[run.device].repeat(call, run)
            else:
                outcome = engine.fleet.lanes[run.device].run_inline(call, run, ticket.saved)
            if not isinstance(outcome, Setback) and engine.end_inline(run):
                call.future._state = ENDED
                return True
            # The step that hears of it adopts it first, if none has yet.
            call.future._start()
            if not isinstance(outcome, Setback):
                if run.device != HOST:
                    engine.post(Launched(run, 0, None))
                outcome = Finished(run, time.perf_counter() - start, 0)
            engine.post(outcome)
            del outcome  # An error's traceback leads back here.
            engine.ring_once()
        return True


class _Uninterrupted:
    """Puts a first Ctrl-C off until the block ends, so that no update is left half applied.

    `signal`'s own functions convert their results to enums, which takes longer than the rest.
    """

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._handler: Any = None
        self._pending: tuple[Any, ...] | None = None
        if threading.get_ident() == threading.main_thread().ident and callable(
            _signal.getsignal(_SIGINT)
        ):
            self._handler = _signal.signal(_SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            replaced = _signal.signal(_SIGINT, self._handler)
            if replaced != self._note:  # The body has set one of its own.
                _signal.signal(_SIGINT, replaced)
            if self._pending is not None:
                self._handler(*self._pending)

    def _note(self, *signal_and_frame: Any) -> None:
        if self._pending is None:
            self._pending = signal_and_frame
        else:
            self._pending = None
            self._handler(*signal_and_frame)
