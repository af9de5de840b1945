"""The core's one entry point: events go in through its methods, and commands come out."""

from collections.abc import Callable

from trimtab.core import graph, recovery, sizing
from trimtab.core.commands import Command, Copy, Detour
from trimtab.core.cores import Cores
from trimtab.core.dispatch import Dispatch
from trimtab.core.memory import Gpu
from trimtab.core.model import (
    DONE,
    DRAINING,
    FETCHING,
    HOST,
    ON_HOST,
    OVER,
    QUEUED,
    READY,
    RUNNING,
    STAGED,
    Datum,
    Run,
    Task,
    Use,
    Work,
)
from trimtab.core.outlook import Outlook
from trimtab.core.pipeline import Pipeline
from trimtab.core.placement import Placement
from trimtab.core.replicas import Replicas
from trimtab.core.throttle import Throttle

#: Says what a task is, once the results that it takes are known. It may raise to fail the task.
#: The uses name the task's data again, and may add private data.
Describe = Callable[[Task], tuple[Work, tuple[Use, ...]]]

#: Of the tasks of a sort that is timed already, one in this many goes into the history.
_SAMPLED = 5
_UNSTARTED = (QUEUED, FETCHING, STAGED)


class Scheduler:
    """Report any number of events, then call `decide` once."""

    def __init__(self, cpus: int, cpu_kind: str, describe: Describe) -> None:
        self._describe = describe
        self._out: list[Command] = []
        self._submitted = 0
        #: Tasks whose blockers have just gone.
        self._unblocked: list[Task] = []
        #: Tasks bound for the CPU, and fences, whose data is on its way to the host.
        self.homing: list[Task] = []
        self.gpus: dict[int, Gpu] = {}
        self.throttle = Throttle(cpus)
        self.cores = Cores(cpus, cpu_kind, self.throttle, self._out)
        self.replicas = Replicas(self.gpus, self._out)
        self.placement = Placement(self.cores, self.gpus, self.throttle, self._to_cpu, self._out)
        self.outlook = Outlook(self.cores, self.gpus)
        self.dispatch = Dispatch(self.outlook, self.cores, self.gpus, self._to_cpu)
        self._pipeline = Pipeline(self.replicas, self.dispatch.ready, self._out)
        #: The GPUs that have finished a run since the last decision.
        self._ended: list[Gpu] = []

    # Events from the program.

    def submit(self, task: Task) -> None:
        """Add a task. One that comes with blockers of its own waits for `unblock`."""
        self._submitted += 1
        task.order = task.priority = self._submitted
        parent = task.parent
        if parent is not None:
            # The newest parent's children first, so that few parents wait at once.
            task.priority = task.order - (parent.task.order << 48)
            parent.children += 1
            self._stir()
            if parent in self.cores.active:
                self.cores.recall(parent)
                self.cores.release(parent)
        if task.inputs or task.uses:
            graph.link(task)
            self.throttle.added(task)
            if task.uses:
                self.outlook.add(task)
        if not task.blockers:
            self._unblocked.append(task)

    def unblock(self, task: Task, cause: BaseException | None, result_bytes: int) -> None:
        """Something outside the graph, which the fence `task` stands for, has ended."""
        task.cause = task.cause or cause
        task.result_bytes = result_bytes
        task.blockers -= 1
        self._unblocked.append(task)

    def abort(self, task: Task, cause: BaseException) -> None:
        """Fail a task. It keeps its place in the order, and bodies that have started go on."""
        if task.state is DONE or task.cause is not None:
            return
        task.cause = cause
        for gpu in self.gpus.values():
            for run in [r for r in gpu.runs if r.task is task and r.state in _UNSTARTED]:
                self._end(run)
        if task.state is READY and not task.runs:
            self._retire(task)

    # Events from the machine.

    def add_gpu(self, gpu: Gpu) -> None:
        self.gpus[gpu.device] = gpu
        self.throttle.workers += 1
        self.outlook.hurry(at_once=True)

    def resize(self, device: int, capacity: int, ceiling: int) -> None:
        gpu = self.gpus[device]
        if (capacity, ceiling) != (gpu.capacity, gpu.ceiling):
            if abs(capacity - gpu.capacity) > capacity // 8:
                self.outlook.hurry()
            gpu.resize(capacity, ceiling)
            gpu.stirred = self.dispatch.stirred = True
            self.placement.wake()

    def vacate(self, device: int) -> None:
        """Another process waits for a card. Replicas go, once the host has what they hold."""
        gpu = self.gpus[device]
        self.replicas.evict(gpu, gpu.stored, ())

    def lose(self, device: int, error: BaseException) -> None:
        """A card has broken for good. Each run that was on it answers with `displaced`."""
        gpu = self.gpus[device]
        gpu.lost, gpu.stirred = gpu.lost or error, True
        self.outlook.hurry(at_once=True)
        self.placement.wake()

    def lent_cores_idle(self) -> None:
        """The runs that were given spare cores are not using them."""
        for run in self.cores.active:
            self.cores.recall(run)

    def overdraw(self, task: Task) -> None:
        """Start a task beyond the budget, since the runs that hold it seem to wait for the task."""
        self.cores.overdraw(task)

    # Answers to commands.

    def leased(self, device: int, nbytes: int) -> None:
        """If that is less than was asked for, the card has been resized to match."""
        gpu = self.gpus[device]
        gpu.leased, gpu.asking, gpu.stirred = nbytes, False, True
        for run in [r for r in gpu.runs if r.state is QUEUED and r.plan.room > gpu.capacity]:
            if run.state is QUEUED:
                self._undo(run)
                self._place_again(run.task)

    def copied(self, copy: Copy, seconds: float) -> None:
        gpu = self.gpus[copy.source or copy.target]
        datum, link = copy.datum, gpu.download if copy.target == HOST else gpu.upload
        if link.record(datum.size_on(gpu.device), seconds):
            self.outlook.hurry()
        self.replicas.arrived(copy, ok=True)
        gpu.stirred = True
        for other in self.gpus.values() if datum.pending else ():
            if datum in other.pins or other.borrows:
                other.stirred = True

    def copy_failed(self, copy: Copy, error: BaseException, *, no_memory: bool) -> None:
        datum = copy.datum
        self.replicas.arrived(copy, ok=False)
        self._stir()
        if copy.target == HOST:
            self.damage(datum, error)
            datum.valid |= ON_HOST  # What the host has is all there is.
            return
        gpu = self.gpus[copy.target]
        if datum not in gpu.pins and datum in gpu.replicas:
            gpu.forget(datum)
        for run in [r for r in gpu.runs if r.state is FETCHING and not gpu.lost]:
            if run.state is FETCHING and any(use.datum is datum for use in run.plan.resident):
                if no_memory:
                    self.out_of_memory(run, error, 0)
                else:
                    self.failed(run, error)

    def resized(self, datum: Datum, size: int, device: int) -> None:
        """The replica on `device` has turned out to be of another size."""
        datum.size = size
        self.gpus[device].store(datum)

    def damage(self, datum: Datum, cause: BaseException) -> None:
        """A datum's value is lost."""
        datum.cause = datum.cause or cause

    def staged(self, run: Run) -> None:
        run.state = STAGED
        self.gpus[run.device].stirred = True

    def uploaded(self, run: Run, seconds: float) -> None:
        """How long a run's plain arguments took to arrive."""
        self.gpus[run.device].upload.record(run.plan.upload_bytes, seconds)

    def launched(self, run: Run, result_bytes: int, peak: int | None) -> None:
        """A GPU body has returned, so the next can start while its kernels run."""
        run.state = DRAINING
        run.plan.working_bytes = result_bytes
        work, gpu = run.task.work, self.gpus[run.device]
        gpu.stirred = True
        if peak is not None and run.plan.measure and work.family is not None:
            work.family.peaks(gpu.kind).add(*run.plan.point, peak)
            if run.rows == 1:
                total = sizing.arguments(run.task, gpu, 1) + peak
                work.family.floors(gpu.kind).add(*sizing.floor_point(run.task), total, first=True)

    def finished(self, run: Run, seconds: float, result_bytes: int) -> None:
        task = run.task
        work = task.work
        sort = task.sort if run.rows == work.rows and task.sort and task.sort.pace else None
        is_routine = sort is not None and sort.left % _SAMPLED and sort.known >> run.device & 1
        if work.family is not None and run.rows and (not is_routine or run.threads > 1):
            kind = self.gpus[run.device].kind if run.device else self.cores.kinds[run.threads]
            work.family.record(run.device, kind, *work.point(run.rows), seconds)
        for changed in self.outlook.sorts.observe(sort, run.device, seconds) if sort else ():
            self.outlook.reprice(changed)
        if run.device:
            self._commit_writes(run)
            self._ended.append(self.gpus[run.device])
        self._end(run)
        if task.cause is None and task.uses:
            # Data can be damaged under a task that has already been let through.
            task.cause = graph.inherited_failure(task)
        if task.cause is None and 0 < run.rows < work.rows:
            self._piece_finished(run)
        elif not task.runs:
            task.result_bytes = result_bytes
            self._retire(task)

    def hand_over(self, run: Run) -> Run | None:
        """`finished`, for a CPU run of no family whose result is small.

        If all that follows is that its cores go to another task, that run is returned. Then this
        task is over with no command to say so, and there is nothing to decide. Small tasks cost a
        third less this way.
        """
        task, cores = run.task, self.cores
        is_plain = not (
            task.uses or task.progress or task.parent or run.children or self._unblocked
        )
        if not is_plain or task.cause is not None or self.throttle.stock or self.throttle.held:
            self.finished(run, 0.0, 0)
            return None
        graph.unlink(task, self._unblocked)
        while self._unblocked:
            self._open(self._unblocked.pop())
        is_all = not (
            self._out or self.homing or self.placement.queues or self.dispatch.ready.tasks
        )
        if is_all and (following := cores.pass_on(run)) is not None:
            return following
        self._end(run)
        self._out.append(task)
        return None

    def failed(self, run: Run, cause: BaseException) -> None:
        task = run.task
        if run.state in (RUNNING, DRAINING):
            self._commit_writes(run)  # As in a plain call, what it wrote stays written.
        self._end(run)
        if task.cause is None:
            self.abort(task, graph.inherited_failure(task) or cause)
        elif not task.runs:
            self._retire(task)

    def out_of_memory(self, run: Run, error: BaseException, wanted: int) -> None:
        """A run failed for lack of GPU memory. The driver has restored its only copies."""
        gpu = self.gpus[run.device]
        self._undo(run)
        recovery.learn(run, gpu, wanted, error)
        self._place_again(run.task)

    def too_big_for_host(self, run: Run, rows: int, needed: int, room: int) -> None:
        """A CPU run did not happen, since the host has room for only `rows` of its rows."""
        self._undo(run)
        run.task.track().cpu_rows = rows
        self._out.append(Detour(run.task, "split", HOST, needed, room))
        self._place_again(run.task)

    def displaced(self, run: Run, error: BaseException) -> None:
        """A run was cut off by the loss of its card."""
        started = run.state in (RUNNING, DRAINING)
        self._undo(run)
        if started:
            recovery.suspect(run, error)
        self._place_again(run.task)

    def must_run_on(self, run: Run, device: int) -> None:
        """A run needs something that is on another device, and does not move."""
        self._undo(run)
        run.task.work.devices = 1 << device
        self._place_again(run.task)

    def must_run_whole(self, run: Run) -> None:
        """A piece did something that only a whole call may. No piece has had any effect yet."""
        self._undo(run)
        run.task.track().uncut = True
        self._place_again(run.task)

    # Decisions.

    def decide(self, now: float) -> list[Command]:
        """Do everything that the events so far allow, and return the commands for it."""
        while self._ended:
            self._ended.pop().last_end = now
        if self.outlook.is_due and self.outlook.unfinished > 1:
            for task in self.dispatch.survey():
                self.placement.push(task)
            self.cores.reorder()
        while True:
            while self._unblocked:
                unblocked, self._unblocked = self._unblocked, []
                for task in unblocked:
                    self._open(task)
            if self.throttle.held:
                for task in self.throttle.release():
                    self._enqueue(task)
            again = bool(self.gpus) and self._decide_gpus(now)
            if again or self._unblocked:
                continue
            if self.cores.ready:
                self.cores.start()
            if not (self.throttle.held or self.dispatch.ready.tasks) or self._busy():
                break
            if self.dispatch.ready.tasks:
                self.dispatch.force()
            else:
                self._enqueue(self.throttle.force())
        commands = self._out[:]
        self._out.clear()
        return commands

    def _decide_gpus(self, now: float) -> bool:
        """True if it is worth going round again."""
        if self.homing:
            homing, self.homing = self.homing, []
            for task in homing:
                if task.state is not DONE:
                    self._to_cpu(task)
        if self.placement.waiting:
            self.placement.wake(now)
        if self.placement.queues:
            self.placement.place(now)
        if self.dispatch.stirred and self.dispatch.ready.tasks:
            self.dispatch.place(now, self.cores.spare - len(self.homing))
        again = False
        for gpu in self.gpus.values():
            for run in self._pipeline.advance(gpu, now) if gpu.stirred else ():
                if run.state is not OVER:
                    self._undo(run)
                    self._place_again(run.task)
                again = True
            if gpu.lost:
                self.replicas.write_off(gpu)
        return again

    def _stir(self) -> None:
        for gpu in self.gpus.values():
            gpu.stirred = True

    def _busy(self) -> bool:
        """Whether some command's answer is sure to come."""
        if self.cores.active or self.replicas.in_flight:
            return True
        return any(len(gpu.runs) > len(gpu.parents()) for gpu in self.gpus.values())

    def _open(self, task: Task) -> None:
        task.state = READY
        if not task.work.devices:
            self._to_cpu(task)
            return
        if task.cause is None and (task.inputs or task.uses):
            task.cause = graph.inherited_failure(task)
            if task.cause is None and task.inputs:
                self._complete_description(task)
        if task.cause is not None:
            self._retire(task)
        elif task.work.devices != ON_HOST:
            if not (task.level >= 0 and self.dispatch.take(task)):
                self.placement.push(task)
        elif task.uses:
            self._to_cpu(task)
        else:
            self.cores.push(task)

    def _complete_description(self, task: Task) -> None:
        if not task.opaque:
            for producer in task.inputs:
                if producer.result_bytes:
                    break
            else:
                return  # Scalars change nothing.
        try:
            task.work, task.uses = self._describe(task)
        except Exception as error:
            task.cause = error
        for use in task.uses:
            use.datum.pending += use.private

    def _enqueue(self, task: Task) -> None:
        if task.state is DONE:
            return
        if task.work.devices == ON_HOST:
            self._to_cpu(task)
        else:
            self.placement.push(task)

    def _to_cpu(self, task: Task) -> None:
        if self.gpus and task.uses:
            if not self.replicas.fetch(task.uses, HOST):
                self.homing.append(task)
                return
            for use in task.uses:
                if use.writes:
                    self.replicas.claim(use.datum, HOST)
            if (cause := graph.inherited_failure(task)) is not None:
                self.abort(task, cause)
        if task.state is DONE:
            return
        if task.work.devices:
            self.cores.push(task)
        else:
            task.cause = task.cause or graph.inherited_failure(task)
            self._retire(task)

    def _piece_finished(self, run: Run) -> None:
        task = run.task
        progress = task.track()
        if run.device:
            if not progress.rows_done:
                gpu, rows = self.gpus[run.device], task.work.rows
                needed = sizing.arguments(task, gpu, rows) + (sizing.working(task, gpu, rows) or 0)
                self._out.append(Detour(task, "split", run.device, needed, run.plan.room))
            if not recovery.is_outdated(run):
                progress.successes += 1
                progress.sole = False
        else:
            progress.cpu_helps = False
        progress.rows_done += run.rows
        if progress.rows_done == task.work.rows:
            self.cores.push(task)  # With no rows left, its next run joins the pieces.
        else:
            self._place_again(task)

    def _place_again(self, task: Task) -> None:
        progress = task.progress
        idle = not task.runs and not (progress and progress.cpu_helps)
        if task.cause is not None:
            if not task.runs:
                self._retire(task)
        elif progress is not None and progress.uncut:
            if idle:
                recovery.start_again_whole(task)
                self._enqueue(task)
        elif (progress is None or progress.todo) and (idle or task.work.devices != ON_HOST):
            self._enqueue(task)

    def _undo(self, run: Run) -> None:
        """End a run that has had no effect, and give its rows back."""
        started = run.state in (RUNNING, DRAINING)
        self._end(run)
        self._stir()  # Its task's other runs may now be out of date.
        for use in run.plan.resident if started else ():
            if use.writes and use.datum not in run.plan.only_copies:
                self.replicas.drop(use.datum, self.gpus[run.device])
        recovery.give_back(run)

    def _commit_writes(self, run: Run) -> None:
        for use in run.plan.resident:
            if use.writes:
                use.datum.valid = 1 << run.device

    def _end(self, run: Run) -> None:
        run.task.runs -= 1
        self.dispatch.stirred = True
        if run.task.sort is not None:
            run.task.sort.trying &= ~(1 << run.device)
        if run.device:
            self._pipeline.remove(self.gpus[run.device], run)
            return
        if not run.children:
            self.cores.release(run)
        run.state = OVER

    def _retire(self, task: Task) -> None:
        for use in task.uses:
            if use.private:
                self.replicas.discard(use.datum)
        if self.throttle.stock or task.result_bytes:
            self.throttle.finishing(task)
        if task.level >= 0:
            if task in self.dispatch.ready.tasks:
                self.dispatch.ready.remove(task)
            self.outlook.remove(task)
        graph.unlink(task, self._unblocked)
        if self.placement.waiting:
            self.placement.waiting.pop(task, None)
        parent, task.parent = task.parent, None
        if parent is not None:
            parent.children -= 1
            self._stir()
            if not parent.children and parent.device == HOST and parent.state is RUNNING:
                self.cores.hold(parent)
        self._out.append(task)
