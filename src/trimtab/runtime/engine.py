"""Steps the core, and hands its commands to threads.

Events go into an inbox. Whichever thread gets the lock feeds them all to the core, takes one
decision and dispatches it; a thread that does not get it leaves its event to the one that did.
Nobody ever waits for the lock, since under the GIL that makes threads switch at every task. A
worker that has finished a task steps the core itself, and keeps one of the runs that follow.

The program's own threads only add to the inbox and ring for the scheduler thread. So Ctrl-C
cannot land in the middle of a decision.
"""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trimtab import reporting
from trimtab.backends.generators import watching
from trimtab.calls import describe
from trimtab.calls.call import Argument, Call
from trimtab.calls.references import Reference, References
from trimtab.calls.store import Store
from trimtab.core.commands import (
    Command,
    Copy,
    Detour,
    Drop,
    Lease,
    Redirect,
    Refuse,
    Stage,
    Unstage,
)
from trimtab.core.model import BARRIER, HOST, ON_HOST, Datum, Run, Task, Use, Work
from trimtab.core.scheduler import Scheduler
from trimtab.devices import system
from trimtab.devices.pool import Pool
from trimtab.devices.threads import LIMITS
from trimtab.errors import TrimtabError
from trimtab.lanes import base as lanes
from trimtab.lanes import cpu
from trimtab.ranks import Rank
from trimtab.runtime import accumulation, messages, tickets
from trimtab.runtime.costs import Costs
from trimtab.runtime.fleet import Fleet
from trimtab.runtime.recording import Recording
from trimtab.runtime.timers import Timers

Event = tuple[Callable[..., None], tuple[Any, ...]]

#: While the program makes inline calls, timers are put off by this much at a time.
_POSTPONED_S = 0.1


class Engine:
    def __init__(
        self,
        cpus: int,
        gpus: int | Sequence[int] | None,
        gpu_memory: int | None,
        trace: str | None,
        rank: Rank | None,
    ) -> None:
        self.core = Scheduler(cpus, system.cpu_name(), self._describe_late)
        #: Each call, from when the core has it until its future is done.
        self.calls: dict[Task, Call] = {}
        #: Tasks that a thread other than the main one waits for. It may be a task's own thread.
        self.from_threads: list[Task] = []
        #: The unfinished calls that are in pieces.
        self.cut_calls: dict[Task, Call] = {}
        #: How many of the calls that the submitter numbered have arrived.
        self.accepted = 0
        #: By the id of their datum, which holds its failure and so, by the traceback, the store.
        self.stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
        #: Those with memory on a GPU. They must outlive their handles, to be brought home.
        self._on_gpus: dict[Datum, Store] = {}
        self.costs = Costs()
        #: Set if the engine itself has failed.
        self.broken: BaseException | None = None
        #: Notified when a call ends, and leaves fewer than some number in `watchers`.
        self.progress = threading.Condition()
        self.watchers: list[int] = []
        self._helpers = Pool("helper", self.crash)
        self._workers = Pool("cpu", self.crash)
        #: CPU runs go to whichever worker comes first, and one is summoned for each. With short
        #: tasks a worker that is awake gets there first, which saves a switch of threads.
        self._unclaimed: deque[Run] = deque()
        self._summoned: list[None] = []
        self._inbox: deque[Call | Event] = deque()
        #: As `post_event(accept, call)`. It is no Python function, so Ctrl-C cannot land in it.
        self.post_call = self._inbox.append
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_bell_silent = self._bell.empty
        self._lock = threading.Lock()
        self._unretired = 0
        self._shared_threads: int | None = None
        self._references = References()
        self._warnings = messages.Warnings()
        self._stopping = False
        timed = trace is not None
        self.fleet = fleet = Fleet(
            self.core, self.costs, self, self._helpers.run, gpus, gpu_memory, rank, timed=timed
        )
        self.recording = (
            None if trace is None else Recording(Path(trace), cpus, gpu_memory, lambda: fleet.lanes)
        )
        fleet.recording = self.recording
        self._timers = Timers(self, self.core, fleet)
        self.tickets = tickets.Tickets(self.core, fleet)
        #: The run that a thread of the program is executing, and that the core does not know of.
        self.inline: tuple[Run, Call] | None = None
        self._inline_ended = 0.0
        self._thread = threading.Thread(target=self._serve, name="trimtab-scheduler", daemon=True)

    def start(self) -> None:
        """Until now it has no thread. `stop` also undoes a start that Ctrl-C has cut short."""
        watching.start()
        if self.recording is not None:
            self.recording.start()
        self._thread.start()

    # From any thread.

    def post_event(self, handler: Callable[..., None], *args: Any) -> None:
        """Leave an event for the next step."""
        self._inbox.append((handler, args))

    def send(self, handler: Callable[..., None], *args: Any) -> None:
        """Post an event, and have the scheduler thread step. Safe in a finaliser."""
        self._inbox.append((handler, args))
        self.ring_once()

    def ring_once(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def ring(self) -> None:
        self._bell.put(None)

    def describe(self, call: Call, arguments: Sequence[Argument]) -> tuple[Work, tuple[Use, ...]]:
        """Work out what a call needs, and give it that description."""
        found = describe.describe(call, arguments, self.fleet, self.costs)
        call.arguments, call.layout = found.arguments, found.layout
        for store in found.private_stores:
            self.stores[id(store.datum)] = store
        for topic, text in found.warnings.items():
            self.post(lanes.Warn(call, topic, text))
        return found.work, found.uses

    def stop(self) -> None:
        """Call once every call has ended."""
        self._stopping = True
        self.ring()
        if self._thread.is_alive():
            self._thread.join()
        watching.check()
        self._timers.close()
        self.tickets.clear()
        if self.broken is None:
            self._workers.close()
            self.fleet.close()
            self._helpers.close()
            self.costs.history.save(self.costs.unsaved())
        if self.recording is not None:
            self.recording.stop()

    # From the program's threads, with Ctrl-C put off.

    def begin_inline(self, run: Run, call: Call, ticket: tickets.Ticket) -> bool:
        """Whether the calling thread may execute `run` now."""
        with self._lock:
            is_idle = not (self._unretired or self._inbox or self.core.replicas.in_flight)
            if may := is_idle and not (self.inline or self.broken) and self.tickets.holds(ticket):
                self.inline = run, call
        if self._inbox:  # Whoever posted it may have left the step to this thread.
            self.ring_once()
        return may

    def end_inline(self, run: Run) -> bool:
        """False if the core has adopted the run, and must be told how it went."""
        with self._lock:
            if is_own := self.inline is not None and self.inline[0] is run:
                self.inline, self._inline_ended = None, time.monotonic()
        if self._inbox:
            self.ring_once()
        if self.watchers:
            self._notify()
        return is_own

    # The lanes' outbox.

    def post(self, outcome: lanes.Outcome) -> None:
        self._inbox.append((self._hear, (outcome,)))

    def report(
        self, outcome: lanes.Outcome | None, device: int | None = None
    ) -> tuple[Run, Call] | None:
        if outcome is not None:
            self.post(outcome)
        run = self._step(device)
        return None if run is None else (run, self.calls[run.task])

    def is_alone(self, call: Call) -> bool:
        # The program may make its next call before the one that woke it has left `calls`.
        return all(other is call or other.future._is_over() for other in list(self.calls.values()))

    def consumers(self, call: Call) -> list[Call]:
        task = call.task
        # Its other successors follow it for its data.
        found = [t for t in list(task.successors) if not task.uses or task in t.inputs]
        return [self.calls[each] for each in found]

    def refer_to(self, call: Call, consumers: list[Call]) -> Reference:
        return self._references.to(call, consumers)

    def crash(self, error: BaseException) -> None:
        """Fail every call, rather than leave the program waiting."""
        if self.broken is None:
            self.broken = TrimtabError(f"trimtab failed internally: {error!r}")
            self.broken.__cause__ = error
        self.ring()

    # Events.

    def accept(self, call: Call, numbered: bool = True) -> None:
        task = call.task
        self.calls[task] = call
        self.accepted += numbered
        self._unretired += 1
        if (devices := task.work.devices) > ON_HOST:
            self.fleet.refresh(if_stale=True)
        elif not devices and task.work is not BARRIER:
            self.tickets.clear()
        if task.uses and call.definition.options.accumulates:
            accumulation.join_sums(call, self.stores, partial(self.accept, numbered=False))
        self.core.submit(task)
        if self.recording is not None:
            self.recording.submitted(call, task)

    def cancel_pending(self, *, running_too: bool) -> None:
        """Cancel what has not started. A running call may also be kept from further pieces."""
        for task, call in list(self.calls.items()):
            cancelled = not task.work.devices or call.future.cancel()
            if not cancelled and running_too and task.progress is not None:
                self.core.abort(task, CancelledError())

    def tidy(self) -> None:
        watching.check()
        self.tickets.clear()
        if rows := self.costs.unsaved():
            self._helpers.run(self.costs.history.save, rows)

    # The rest runs within a step, but for `_serve`, `_work` and `_settle`.

    def _step(self, device: int | None) -> Run | None:
        """Decide on the events so far. Returns a run on `device`, for the calling thread."""
        inbox, mine = self._inbox, None
        while inbox and mine is None and self._lock.acquire(blocking=False):
            retired: list[Task] = []
            try:
                if self.inline is not None:
                    self._adopt(*self.inline)
                if self.broken is not None:
                    self._fail_everything()
                    return None
                self._take_events()
                commands = self.core.decide(time.monotonic())
                mine = self._dispatch(commands, device, retired)
                self._timers.arm(idle=not self._unretired)
            except BaseException as error:
                self.crash(error)
            finally:
                self._lock.release()
            for task in retired:
                self._settle(self.calls[task])
        if inbox and mine is not None:
            self.ring_once()
        return mine

    def _adopt(self, run: Run, call: Call) -> None:
        self.calls[run.task] = call
        self.inline = None
        self._unretired += 1
        tickets.prepare_for_core(call, run)
        self.core.adopt(run)

    def _take_events(self) -> None:
        inbox = self._inbox
        for _ in range(len(inbox)):
            if type(event := inbox.popleft()) is tuple:
                event[0](*event[1])
            else:
                self.accept(event)  # type: ignore[arg-type]

    def _hear(self, outcome: lanes.Outcome) -> None:
        """Turn what a lane reports into events of the core, and rows of the trace."""
        core, recording = self.core, self.recording
        match outcome:
            case lanes.Finished():
                self._finished(outcome)
            case lanes.Launched(run, result_bytes, peak, paged, overflowed):
                if paged is not None:
                    core.paged(run, ran_out=overflowed)
                core.launched(run, result_bytes, peak)
            case lanes.Staged(run):
                core.staged(run)
            case lanes.Copied(copy, seconds):
                if recording is not None:
                    recording.copied(outcome)
                core.copied(copy, seconds)
            case lanes.Setback():
                self._set_back(outcome)
            case lanes.CopyFailed(copy, error, no_memory):
                self.fleet.refresh()
                core.copy_failed(copy, error, no_memory=no_memory)
                if copy.target != HOST and copy.datum not in core.gpus[copy.target].replicas:
                    self._drop(copy.datum, copy.target)
            case lanes.Resized(datum, nbytes, device):
                core.resized(datum, nbytes, device)
            case lanes.Damaged(datum, cause):
                core.damage(datum, cause)
            case lanes.ContextMade(device, span):
                if recording is not None:
                    recording.event("context", *span, device=device)
                self.fleet.refresh()  # The context has taken its share.
            case lanes.Warn(call, topic, text):
                self._warnings.log(call, topic, text)

    def _finished(self, finished: lanes.Finished) -> None:
        run, core = finished.run, self.core
        call = self.calls[run.task]
        if finished.upload_seconds is not None:
            core.uploaded(run, finished.upload_seconds)
        if finished.host_share is not None:
            core.used_host(run, finished.host_share)
        if run.device and self.recording is not None:
            self.recording.ran_on_gpu(call, finished, core.gpus[run.device].capacity)
        if (store := finished.kept) is not None:
            self.stores[id(store.datum)] = self._on_gpus[store.datum] = store
            core.kept(run, store.datum)
        core.finished(run, finished.seconds, finished.result_bytes)
        if run.device:
            self.fleet.leasing.after_run(run.device)
        if call.ticket_key is not None:
            self.tickets.issue(call, run, finished.seconds)

    def _set_back(self, setback: lanes.Setback) -> None:
        run, core = setback.run, self.core
        if run.device:
            if self.recording is not None:
                self.recording.failed_on_gpu(self.calls[run.task], setback)
            if self.fleet.lanes[run.device].card.lost or isinstance(setback, lanes.OutOfMemory):
                self.fleet.refresh()
        self.tickets.clear()
        match setback:
            case lanes.Failed(error=error):
                core.failed(run, error)
            case lanes.OutOfMemory(error=error, wanted=wanted, oversize=oversize):
                core.out_of_memory(run, error, wanted, oversize=oversize)
            case lanes.TooBigForHost(rows=rows, needed=needed, room=room):
                core.too_big_for_host(run, rows, needed, room)
            case lanes.TooManyRows(reason=reason):
                call = self.calls[run.task]
                self._warnings.log(call, "split", messages.split(call, reason))
                core.too_many_rows(run)
            case lanes.Displaced(error=error):
                core.displaced(run, error)
            case lanes.RunElsewhere(device=device, reason=reason):
                if reason is not None:
                    self._warnings.log(
                        self.calls[run.task], "moved", messages.moved(device, reason)
                    )
                core.must_run_on(run, device)
            case lanes.RunWhole():
                core.must_run_whole(run)

    def _describe_late(self, task: Task) -> tuple[Work, tuple[Use, ...]]:
        """For a call that takes futures, once they have their results."""
        call = self.calls[task]
        arguments, adapt = call.take_results(), call.definition.adapt
        work, uses = self.describe(call, arguments if adapt is None else adapt(call))
        if work.devices > ON_HOST:
            self.fleet.refresh(if_stale=True)
        return work, uses

    def _dispatch(
        self, commands: list[Command], device: int | None, retired: list[Task]
    ) -> Run | None:
        mine, others = None, []
        for command in commands:
            if isinstance(command, Task):
                retired.append(command)
                if self.recording is not None:
                    self.recording.retired(self.calls[command], command)
                if command.progress is not None and command in self.cut_calls:
                    del self.cut_calls[command]
                    reporting.report("call", command.work.rows, command.work.rows)
            elif not isinstance(command, Run):
                self._carry_out(command)
            elif mine is None and command.device == device and not command.plan.shared:
                mine = command
            else:
                others.append(command)
        self._unretired -= len(retired)
        self._limit_threads()
        for run in others:
            if run.device == HOST:
                self._unclaimed.append(run)
                if len(self._unclaimed) > len(self._summoned):
                    self._summoned.append(None)
                    self._workers.run(self._work)
            else:
                self.fleet.lanes[run.device].start(run, self.calls[run.task])
        return mine

    def _limit_threads(self) -> None:
        cores, threads = self.core.cores, None
        if self._unretired:
            threads = cores.narrowest() or self._shared_threads or cores.total
        else:
            self.fleet.read_at = 0.0
        if threads != self._shared_threads:
            self._shared_threads = threads
            LIMITS.limit_shared(self, threads)

    def _carry_out(self, command: Command) -> None:
        fleet = self.fleet
        if self.recording is not None:
            self.recording.carried_out(command)
        match command:
            case Copy(datum, source, target):
                store = self._on_gpus[datum] = self.stores[id(datum)]
                fleet.lanes[target or source].start(command, store)
            case Drop(datum, device):
                self._drop(datum, device)
            case Stage(run):
                fleet.lanes[run.device].start(command, self.calls[run.task])
            case Unstage(run):
                fleet.lanes[run.device].unstage(run)
            case Redirect(task, _, term):
                accumulation.redirect(self.calls[task], command, self.stores[id(term)])
            case Lease(device, nbytes):
                self.post_event(fleet.leasing.lease, device, nbytes)
            case Refuse(task, device):
                error = messages.refusal(command, self.calls[task], fleet.leases[device])
                self.post_event(self.core.abort, task, error)
            case Detour(task, how, device):
                call = self.calls[task]
                if how == "split":
                    self.cut_calls[task] = call
                elif how == "wait":
                    fleet.leasing.line_up()
                if self._warnings.is_new(call, how):
                    self._warnings.log(
                        call, how, messages.detour(command, call, fleet.leases.get(device))
                    )

    def _drop(self, datum: Datum, device: int) -> None:
        store = self.stores.get(id(datum))
        if not any(datum in gpu.replicas for gpu in self.core.gpus.values()):
            self._on_gpus.pop(datum, None)
        if store is not None and (copies := store.kept or store.resident) is not None:
            try:
                copies.drop(device)
            except Exception as error:  # It must cost no other handle anything.
                self.core.damage(datum, error)

    def _fail_everything(self) -> None:
        assert self.broken is not None
        while self._inbox:
            if isinstance(event := self._inbox.popleft(), Call):
                self.calls[event.task] = event
                self.accepted += 1
        for task, call in list(self.calls.items()):
            task.cause = self.broken
            self._settle(call)
        LIMITS.limit_shared(self, None)

    def _serve(self) -> None:
        while not self._stopping:
            with suppress(queue.Empty):
                self._bell.get(timeout=self._timers.timeout())
            now = time.monotonic()
            is_looping = self.inline is not None or now < self._inline_ended + _POSTPONED_S
            if is_looping and now < self.tickets.busy_until:
                self._timers.postpone(_POSTPONED_S)  # A step would have to adopt the run.
            self._timers.post_due()
            if self.broken is not None:
                self.post_event(_nothing)
            self._step(None)

    def _work(self) -> None:
        self._summoned.pop()
        run, recording = None, self.recording
        worker = None if recording is None else recording.worker()
        while True:
            if run is None:
                try:
                    run = self._unclaimed.popleft()
                except IndexError:
                    return
            call = self.calls[run.task]
            if recording is None or worker is None:
                outcome = cpu.execute(self, call, run)
            else:
                start = time.perf_counter_ns()
                outcome = cpu.execute(self, call, run)
                recording.ran_on_cpu(call, run, worker, start, outcome)
            if type(outcome) is not float:
                self.post(outcome)  # type: ignore[arg-type]
            elif call.ticket_key is not None:
                self.post(lanes.Finished(run, outcome, 0))
            elif self._inbox or not self._lock.acquire(False):
                self._inbox.append((self.core.finished, (run, outcome, 0)))
            elif (following := self._hand_over(call, run, outcome)) is not None:
                run = following
                continue
            del call, outcome
            run = self._step(HOST)

    def _hand_over(self, call: Call, run: Run, seconds: float) -> Run | None:
        """The step after a plain run, with the lock held. It is released here."""
        try:
            if self.broken is not None:
                following = None
                self._inbox.append((self.core.finished, (run, seconds, 0)))
            elif (following := self.core.hand_over(run, seconds)) is None:
                self._inbox.append((_nothing, ()))  # The rest takes a whole step.
            else:
                self._unretired -= 1
                if self.recording is not None:
                    self.recording.retired(call, run.task)
        finally:
            self._lock.release()
        if following is not None:
            if self._inbox:
                self.ring_once()
            self._settle(call)
        return following

    def _settle(self, call: Call, *, is_helper: bool = False) -> None:
        watchers = call.future._watchers
        if watchers and watchers[1] and not (is_helper or self.broken):
            # A callback may take any time.
            self._helpers.run(lambda: self._settle(call, is_helper=True))
            return
        call.settle()
        self.calls.pop(call.task, None)
        if self.watchers and len(self.calls) < max(self.watchers, default=0):
            self._notify()

    def _notify(self) -> None:
        with self.progress:
            self.progress.notify_all()


def _nothing() -> None:
    """An event that only causes a step."""
