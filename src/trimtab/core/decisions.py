"""The core's state, and the steps that take a task through it."""

from collections.abc import Callable

from trimtab.core import graph, recovery, sizing
from trimtab.core.commands import Command, Detour
from trimtab.core.cores import Cores
from trimtab.core.dispatch import Dispatch
from trimtab.core.lookahead import Lookahead
from trimtab.core.memory import Gpu
from trimtab.core.model import (
    BARRIER,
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
    Run,
    Task,
    Use,
    Work,
)
from trimtab.core.pipeline import Pipeline
from trimtab.core.placement import Placement
from trimtab.core.replicas import Replicas
from trimtab.core.sums import Sums
from trimtab.core.throttle import Throttle

#: Says what a task is, once the results that it takes are known. It may raise to fail the task.
#: The uses name the task's data again, and may add private data and its inputs' results.
Describe = Callable[[Task], tuple[Work, tuple[Use, ...]]]

_UNSTARTED = (QUEUED, FETCHING, STAGED)


class Decisions:
    """The base of `Scheduler`: its state, and `decide`. The subclass adds the events."""

    def __init__(self, cpus: int, cpu_kind: str, describe: Describe) -> None:
        self._describe = describe
        self._out: list[Command] = []
        self._submitted = 0
        #: Tasks whose blockers have just gone.
        self.unblocked: list[Task] = []
        #: Tasks bound for the CPU, and fences, whose data is on its way to the host.
        self.awaiting_host: list[Task] = []
        self.gpus: dict[int, Gpu] = {}
        self.throttle = Throttle(cpus)
        self.cores = Cores(cpus, cpu_kind, self.throttle, self._out)
        self.placement = Placement(self.cores, self.gpus, self.throttle, self._to_cpu, self._out)
        self.lookahead = Lookahead(self.cores, self.gpus)
        self.replicas = Replicas(self.gpus, self.lookahead.reuse.levels, self._out)
        self.dispatch = Dispatch(self.lookahead, self.cores, self.gpus, self._to_cpu)
        self.sums = Sums(self.cores, self.gpus, self.lookahead, self._out)
        self._pipeline = Pipeline(self.replicas, self.dispatch.ready, self._out)
        #: The GPUs that have finished a run since the last decision.
        self._ended: list[Gpu] = []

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

    def decide(self, now: float) -> list[Command]:
        """Do everything that the events so far allow, and return the commands for it."""
        while self._ended:
            self._ended.pop().last_end = now
        while True:
            if self.lookahead.is_due:
                self._refresh_lookahead()
            while self.unblocked:
                unblocked, self.unblocked = self.unblocked, []
                for task in unblocked:
                    self._make_ready(task)
            if self.sums.freed:
                for task in self.sums.admit_waiting():
                    task.cause = graph.inherited_failure(task)
                    self._queue(task)
            if self.throttle.held:
                for task in self.throttle.release():
                    self._enqueue(task)
            again = bool(self.gpus) and self._decide_gpus(now)
            if again or self.unblocked or self.sums.freed:
                continue
            if self.sums.short and self._grow_sums():
                continue
            if self.cores.ready:
                spare = self.cores.spare if self.gpus else 0
                self.cores.start()
                if self.gpus and self.cores.spare > max(0, spare):
                    # Tasks that had seemed to want cores were cancelled, or have been held back.
                    self.dispatch.dirty = True
                    continue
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
        """True if some run was rejected, so that its task needs another round."""
        if self.awaiting_host:
            awaiting_host, self.awaiting_host = self.awaiting_host, []
            for task in awaiting_host:
                if task.state is not DONE:
                    self._to_cpu(task)
        if self.lookahead.is_due:
            self._refresh_lookahead()  # Describing a task may have found the GPUs.
        if self.placement.waiting:
            self.placement.wake(now)
        if self.placement.queues:
            self.placement.place(now)
        if self.dispatch.dirty and self.dispatch.ready.tasks:
            self.dispatch.place(now, self.cores.spare - len(self.awaiting_host))
        again = False
        for gpu in self.gpus.values():
            for run in self._pipeline.advance(gpu, now) if gpu.dirty else ():
                if run.state is not OVER:
                    self._undo(run)
                    self._place_again(run.task)
                again = True
            if gpu.expected is not None and not gpu.lost:
                self._pipeline.prefetch(gpu, gpu.expected)
            if gpu.lost:
                self.replicas.forget_lost(gpu)
        return again

    def _grow_sums(self) -> bool:
        is_queued = bool(self.placement.queues or self.dispatch.ready.tasks)
        return self.sums.grow(self.cores.spare - len(self.awaiting_host), is_queued=is_queued)

    def _refresh_lookahead(self) -> None:
        if self.lookahead.unfinished > 1 or self.dispatch.ready.tasks:
            for task in self.dispatch.refresh():
                self.placement.push(task)
            self.cores.reorder()

    def _mark_gpus_dirty(self) -> None:
        for gpu in self.gpus.values():
            gpu.dirty = True

    def _busy(self) -> bool:
        """Whether some command's answer is sure to come."""
        if self.cores.active or self.replicas.in_flight:
            return True
        return any(gpu.is_working for gpu in self.gpus.values())

    def _make_ready(self, task: Task) -> None:
        task.state = READY
        if not task.work.devices:
            self._to_cpu(task)
            return
        if task.sums and task.sums[0].merge is task and not self.sums.close(task.sums[0]):
            task.work = BARRIER  # It has nothing to add.
            self._to_cpu(task)
            return
        is_plain = not (task.uses or task.opaque)
        for producer in task.inputs:
            if producer.result_bytes or producer.cause is not None:  # Scalars change nothing.
                is_plain = False
        if task.cause is None and not is_plain:
            task.cause = graph.inherited_failure(task)
            if task.cause is None and task.inputs:
                self._complete_description(task)
        if not task.sums or task.cause is not None or self.sums.admit(task):
            self._queue(task)

    def _queue(self, task: Task) -> None:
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
        if not (task.opaque or any(producer.result_bytes for producer in task.inputs)):
            return
        counted = {use.datum for use in task.uses}
        try:
            task.work, task.uses = self._describe(task)
        except Exception as error:
            task.cause = error
        for use in task.uses:
            is_added = not (use.writes or use.datum in counted)
            use.datum.pending += use.private or use.datum.is_result or is_added

    def _enqueue(self, task: Task) -> None:
        if task.state is DONE:
            return
        if task.work.devices == ON_HOST:
            self._to_cpu(task)
        else:
            self.placement.push(task)

    def _to_cpu(self, task: Task) -> None:
        if self.gpus and task.uses and task.work is not BARRIER:
            if not self.replicas.fetch(task.uses, HOST):
                self.awaiting_host.append(task)
                return
            for use in task.uses:
                if use.writes:
                    self.replicas.invalidate_others(use.datum, HOST)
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
            if run.plan.paged:
                recovery.note_paged_piece(run, self.gpus[run.device])
            elif not recovery.is_outdated(run):
                progress.successes += 1
                progress.sole = False
        else:
            progress.has_cpu_piece = False
        progress.rows_done += run.rows
        if progress.rows_done == task.work.rows:
            self.cores.push(task)  # With no rows left, its next run joins the pieces.
        else:
            self._place_again(task)

    def _place_again(self, task: Task) -> None:
        progress = task.progress
        idle = not task.runs and not (progress and progress.has_cpu_piece)
        if task.cause is not None:
            if not task.runs:
                self._retire(task)
        elif progress is not None and progress.needs_whole:
            if idle:
                for use in task.uses:
                    if use.for_pieces:
                        self.replicas.discard(use.datum)
                recovery.start_again_whole(task)
                self._enqueue(task)
        elif (progress is None or progress.todo) and (idle or task.work.devices != ON_HOST):
            self._enqueue(task)

    def _undo(self, run: Run) -> None:
        """End a run that has had no effect, and give its rows back."""
        started = run.state in (RUNNING, DRAINING)
        self._end(run)
        self._mark_gpus_dirty()  # Its task's other runs may now be out of date.
        for use in run.plan.resident if started else ():
            if use.writes and use.datum not in run.plan.only_copies:
                self.replicas.drop(use.datum, self.gpus[run.device])
        recovery.return_rows(run)

    def _commit_writes(self, run: Run) -> None:
        for use in run.plan.resident:
            if use.writes:
                use.datum.valid = 1 << run.device

    def _end(self, run: Run) -> None:
        run.task.runs -= 1
        self.dispatch.dirty = True
        if run.task.group is not None:
            run.task.group.calibrating &= ~(1 << run.device)
        if run.device:
            self._pipeline.remove(self.gpus[run.device], run)
            return
        if not run.children:
            self.cores.release(run)
        if (quota := run.task.work.quota) is not None:
            quota.running -= 1
            self.cores.unpark(quota)
        run.state = OVER

    def _retire(self, task: Task) -> None:
        for use in task.uses:
            if use.private:
                self.replicas.discard(use.datum)
        if task.sums:
            self.sums.release(task)
        for producer in task.inputs:
            if producer.result is not None and producer.consumers == 1:
                self.replicas.discard(producer.result)
                producer.result = None
        if self.throttle.live_results or task.result_bytes:
            self.throttle.finishing(task)
        if task.level >= 0:
            if task in self.dispatch.ready.tasks:
                self.dispatch.ready.remove(task)
            self.lookahead.remove(task)
        graph.unlink(task, self.unblocked)
        if self.placement.waiting:
            self.placement.waiting.pop(task, None)
        parent, task.parent = task.parent, None
        if parent is not None:
            parent.children -= 1
            self._mark_gpus_dirty()
            if not parent.children and parent.device == HOST and parent.state is RUNNING:
                self.cores.hold(parent)
        self._out.append(task)
