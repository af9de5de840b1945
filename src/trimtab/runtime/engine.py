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
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab import reporting
from trimtab.calls import describe
from trimtab.calls.call import Call
from trimtab.calls.handles import Store
from trimtab.core.commands import Command, Copy, Detour, Drop, Lease, Refuse, Stage, Unstage
from trimtab.core.model import HOST, ON_HOST, Run, Task, Use, Work
from trimtab.core.scheduler import Scheduler
from trimtab.devices import system
from trimtab.devices.threads import LIMITS
from trimtab.errors import TrimtabError
from trimtab.lanes import cpu as cpu_lane
from trimtab.lanes.pool import Pool
from trimtab.ranks import Rank
from trimtab.runtime import messages
from trimtab.runtime.costs import Learning
from trimtab.runtime.fleet import Fleet
from trimtab.runtime.timers import Chores

if TYPE_CHECKING:
    from trimtab.runtime.recording import Recording


class Engine:
    def __init__(
        self,
        cpus: int,
        gpus: int | Sequence[int] | None,
        gpu_memory: int | None,
        trace: str | None,
        rank: Rank | None,
    ) -> None:
        self.core = Scheduler(cpus, system.cpu_name(), self._describe)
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
        self.learning = Learning()
        #: Set if the engine itself has failed.
        self.broken: BaseException | None = None
        #: Notified when a call ends, but only while `watchers` is above zero.
        self.progress = threading.Condition()
        self.watchers = 0
        self.helpers = Pool("helper", self.crash)
        self._workers = Pool("cpu", self.crash)
        #: CPU runs go to whichever worker comes first, and one is summoned for each. With short
        #: tasks a worker that is awake gets there first, which saves a switch of threads.
        self._unclaimed: deque[Run] = deque()
        self._summoned: list[None] = []
        self._inbox: deque[Call | cpu_lane.Event] = deque()
        #: As `post(accept, call)`. It is no Python function, so Ctrl-C cannot land as it begins.
        self.post_call = self._inbox.append
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unretired = 0
        self._shared_threads: int | None = None
        self._logged: set[tuple[str, str]] = set()
        self._chores = Chores(self)
        self._stopping = False
        self.recording: Recording | None = None
        self.fleet = Fleet(self, gpus, gpu_memory, rank)
        if trace is not None:
            from trimtab.runtime import recording

            self.recording = recording.Recording(self, Path(trace))
        self._thread = threading.Thread(target=self._serve, name="trimtab-scheduler", daemon=True)

    def start(self) -> None:
        """Until now it has no thread. `stop` also undoes a start that Ctrl-C has cut short."""
        if self.recording is not None:
            self.recording.start()
        self._thread.start()

    # From any thread.

    def post(self, handler: Callable[..., None], *args: Any) -> None:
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

    def stop(self) -> None:
        """Call once every call has ended."""
        self._stopping = True
        self.ring()
        if self._thread.is_alive():
            self._thread.join()
        self._chores.close()
        if self.broken is None:
            self._workers.close()
            self.fleet.close()
            self.helpers.close()
            self.learning.history.save(self.learning.unsaved())
        if self.recording is not None:
            self.recording.stop()

    def crash(self, error: BaseException) -> None:
        """A fault in trimtab itself. Fail every call, rather than leave the program waiting."""
        if self.broken is None:
            self.broken = TrimtabError(f"trimtab failed internally: {error!r}")
            self.broken.__cause__ = error
        self.ring()

    # From the runtime's threads.

    def report(self, handler: Callable[..., None], *args: Any) -> None:
        self._inbox.append((handler, args))
        self.step(None)

    def step(self, device: int | None) -> Run | None:
        """Decide on the events so far. Returns a run on `device`, for the calling thread."""
        inbox, mine = self._inbox, None
        while inbox and mine is None and self._lock.acquire(blocking=False):
            retired: list[Task] = []
            try:
                if self.broken is not None:
                    self._fail_everything()
                    return None
                self._take_events()
                commands = self.core.decide(time.monotonic())
                mine = self._dispatch(commands, device, retired)
                self._chores.arm(idle=not self._unretired)
            except BaseException as error:
                self.crash(error)
            finally:
                self._lock.release()
            for task in retired:
                self._settle(self.calls[task])
        if inbox and mine is not None:
            self.ring_once()
        return mine

    # Events.

    def accept(self, call: Call, numbered: bool = True) -> None:
        task = call.task
        self.calls[task] = call
        self.accepted += numbered
        self._unretired += 1
        if task.work.devices > ON_HOST:
            self.fleet.refresh(if_stale=True)
        self.core.submit(task)
        if self.recording is not None:
            self.recording.submitted(call, task)

    def warn(self, call: Call, topic: str, text: str) -> None:
        """Log something about a task, once for each topic."""
        code = call.definition.code
        if (code.fingerprint, topic) not in self._logged:
            self._logged.add((code.fingerprint, topic))
            messages.log.warning("%s() %s", code.name, text)

    def cancel_pending(self, *, running_too: bool) -> None:
        """Cancel what has not started. A running call may also be kept from further pieces."""
        for task, call in list(self.calls.items()):
            cancelled = not task.work.devices or call.future.cancel()
            if not cancelled and running_too and task.progress is not None:
                self.core.abort(task, CancelledError())

    # The rest runs within a step, but for `_serve`, `_work` and `_settle`.

    def _take_events(self) -> None:
        inbox = self._inbox
        for _ in range(len(inbox)):
            if isinstance(event := inbox.popleft(), Call):
                self.accept(event)
            else:
                event[0](*event[1])

    def _describe(self, task: Task) -> tuple[Work, tuple[Use, ...]]:
        call = self.calls[task]
        describe.with_results(call)
        work, uses = describe.describe(call, self)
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
                if self.recording is not None and (command.cause or not command.work.devices):
                    self.recording.now("failed" if command.cause else "returned", command.order)
                if command.progress is not None and command in self.cut_calls:
                    del self.cut_calls[command]
                    reporting.report("call", command.work.rows, command.work.rows)
            elif not isinstance(command, Run):
                self._carry_out(command)
            elif mine is None and command.device == device:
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
                self.fleet.lanes[run.device].execute(run)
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

    def _carry_out(self, command: Copy | Drop | Stage | Unstage | Lease | Refuse | Detour) -> None:
        lanes = self.fleet.lanes
        if self.recording is not None:
            self.recording.carried_out(command)
        match command:
            case Copy(datum, source, target):
                lanes[source or target].copy(command, self.stores[id(datum)])
            case Drop(datum, device):
                if (store := self.stores.get(id(datum))) is not None:
                    store.drop(device)
            case Stage(run):
                lanes[run.device].stage(run)
            case Unstage(run):
                lanes[run.device].unstage(run)
            case Lease(device, nbytes):
                self.post(self.fleet.sharing.lease, device, nbytes)
            case Refuse(task, device):
                error = messages.refusal(command, self.calls[task], lanes[device])
                self.post(self.core.abort, task, error)
            case Detour(task, how, device):
                call = self.calls[task]
                if how == "split":
                    self.cut_calls[task] = call
                elif how == "wait":
                    self.fleet.sharing.line_up()
                if (call.definition.code.fingerprint, how) not in self._logged:
                    self.warn(call, how, messages.detour(command, call, lanes.get(device)))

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
                self._bell.get(timeout=self._chores.timeout())
            self._chores.post_due()
            if self.broken is not None:
                self.post(_nothing)
            self.step(None)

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
                event = cpu_lane.execute(self, call, run)
            else:
                start = time.perf_counter_ns()
                event = cpu_lane.execute(self, call, run)
                recording.ran_on_cpu(call, run, worker, start, event)
            if not isinstance(event, float):
                self._inbox.append(event)
            elif self._inbox or not self._lock.acquire(False):
                self._inbox.append((self.core.finished, (run, event, 0)))
            elif (following := self._hand_over(call, run, event)) is not None:
                run = following
                continue
            del call, event
            run = self.step(HOST)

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
            self.helpers.run(lambda: self._settle(call, is_helper=True))
            return
        call.settle()
        self.calls.pop(call.task, None)
        if self.watchers:
            with self.progress:
                self.progress.notify_all()


def _nothing() -> None:
    """An event that only causes a step."""
