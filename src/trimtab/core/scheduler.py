"""The core's one entry point: events go in through its methods, and commands come out."""

from trimtab.core import graph, recovery, sizing
from trimtab.core.commands import Copy, Detour
from trimtab.core.costs import Family
from trimtab.core.decisions import Decisions
from trimtab.core.memory import Gpu
from trimtab.core.model import (
    DONE,
    DRAINING,
    FETCHING,
    HOST,
    QUEUED,
    READY,
    RUNNING,
    STAGED,
    Datum,
    Run,
    Task,
)

#: Of the tasks of a group that is timed already, one in this many goes into the history.
_SAMPLED = 5


class Scheduler(Decisions):
    """Report any number of events, then call `decide` once."""

    # Events from the program.

    def submit(self, task: Task) -> None:
        """Add a task. If the driver has set its `blockers`, it also waits for `unblock`."""
        self._submitted += 1
        task.order = task.priority = self._submitted
        parent = task.parent
        if parent is not None:
            # The newest parent's children first, so that few parents wait at once.
            task.priority = task.order - (parent.task.order << 48)
            parent.children += 1
            self._mark_gpus_dirty()
            if parent in self.cores.active:
                self.cores.reclaim_lent(parent)
                self.cores.release(parent)
        if task.inputs or task.uses:
            graph.link(task)
            for producer in task.inputs:
                if producer.result_bytes and producer.state is DONE:
                    self.throttle.add(producer, [task])
            if task.uses:
                self.lookahead.add(task)
            for total in task.sums:  # A merge has its place after the latest contribution.
                self._submitted += 1
                total.merge.order = total.merge.priority = self._submitted
        if not task.blockers:
            self.unblocked.append(task)

    def adopt(self, run: Run) -> None:
        """Add a task that the driver started by itself, when nothing else was unfinished.

        `run` repeats an earlier one that the core had placed, and its data is where it was then.
        """
        task = run.task
        self.submit(task)
        self.unblocked.remove(task)
        task.state, task.runs = READY, 1
        if run.device == HOST:
            self.cores.hold(run)
            return
        gpu = self.gpus[run.device]
        gpu.runs.append(run)
        for use in run.plan.resident:
            gpu.pins[use.datum] = 1

    def unblock(self, task: Task, cause: BaseException | None, result_bytes: int) -> None:
        """Something outside the graph, which the fence `task` stands for, has ended."""
        task.cause = task.cause or cause
        task.result_bytes = result_bytes
        task.blockers -= 1
        self.unblocked.append(task)

    # Events from the machine.

    def add_gpu(self, gpu: Gpu) -> None:
        self.gpus[gpu.device] = gpu
        self.throttle.workers += 1
        self.dispatch.ready.add_gpu(gpu)
        self.lookahead.groups.estimate_all(self.lookahead.unfinished)
        self.lookahead.refresh_soon(at_once=True)

    def resize(self, device: int, capacity: int, ceiling: int) -> None:
        gpu = self.gpus[device]
        if (capacity, ceiling) != (gpu.capacity, gpu.ceiling):
            is_far = abs(capacity - gpu.capacity) > capacity // 8
            gpu.resize(capacity, ceiling)
            if (is_crucial := self.lookahead.groups.has_fit_changed(device)) or is_far:
                self.lookahead.refresh_soon(at_once=is_crucial)
            gpu.dirty = self.dispatch.dirty = True
            self.placement.wake()

    def vacate(self, device: int) -> None:
        """Evict every replica, since another process waits for the card."""
        gpu = self.gpus[device]
        self.replicas.evict(gpu, gpu.stored, ())

    def lose(self, device: int, error: BaseException) -> None:
        """A card has broken for good. Each run that was on it answers with `displaced`."""
        gpu = self.gpus[device]
        gpu.lost, gpu.dirty = gpu.lost or error, True
        self.lookahead.refresh_soon(at_once=True)
        self.placement.wake()

    def lent_cores_idle(self) -> None:
        """The runs that were given spare cores are not using them."""
        for run in self.cores.active:
            self.cores.reclaim_lent(run)

    def overdraw(self, task: Task) -> None:
        """Start a task with no core free, since the running tasks seem to be waiting for it."""
        self.cores.overdraw(task)

    # Answers to commands.

    def leased(self, device: int, nbytes: int) -> None:
        """`nbytes` are granted. If `Lease` asked for more, the driver has called `resize`."""
        gpu = self.gpus[device]
        gpu.leased, gpu.asking, gpu.dirty = float(nbytes), False, True
        for run in [r for r in gpu.runs if r.state is QUEUED and r.plan.room > gpu.capacity]:
            if run.state is QUEUED:
                self._undo(run)
                self._place_again(run.task)

    def copied(self, copy: Copy, seconds: float) -> None:
        gpu = self.gpus[copy.target or copy.source]
        datum, link = copy.datum, gpu.download if copy.target == HOST else gpu.upload
        nbytes = datum.size_on(gpu.device) if datum.native else datum.size
        # What is uploaded for a paged run may not have crossed the bus, nor a download after one.
        is_timed = not copy.paged and gpu.stored <= gpu.ceiling
        if copy.source and copy.target:
            is_timed, self.gpus[copy.source].dirty = False, True  # An eviction may be waiting.
        if is_timed and link.record(nbytes, seconds, gpu.stored // (len(gpu.replicas) or 1)):
            self.lookahead.refresh_soon()
        self.replicas.arrived(copy, ok=True)
        gpu.dirty = True
        for other in self.gpus.values() if datum.pending else ():
            if datum in other.pins or other.awaits_host:
                other.dirty = True

    def copy_failed(self, copy: Copy, error: BaseException, *, no_memory: bool) -> None:
        datum = copy.datum
        self._mark_gpus_dirty()
        for each in self.gpus.values():
            each.expected = None  # A prefetch would only fail again.
        if no_memory and copy.target == HOST and self.replicas.write_back_again(copy):
            return
        self.replicas.arrived(copy, ok=False)
        if copy.target == HOST:
            self.damage(datum, self.gpus[copy.source].lost or error)
            datum.reach_host()  # The stale host copy is the only one left.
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
        self.gpus[run.device].dirty = True

    def uploaded(self, run: Run, seconds: float) -> None:
        """How long a run's plain arguments took to arrive."""
        if not run.plan.paged:
            self.gpus[run.device].upload.record(run.plan.upload_bytes, seconds)

    def used_host(self, run: Run, share: float) -> None:
        """For that share of a GPU run's time, its body kept a core busy."""
        if run.task.work.family is not None:
            run.task.work.family.host_share = min(1.0, share)

    def paged(self, run: Run, *, ran_out: bool) -> None:
        """Before `launched`: the pager has moved memory. `ran_out`: to make room for this run."""
        run.plan.disturbed, run.plan.measure = True, False
        if ran_out and not run.plan.paged:
            recovery.note_overflow(run, self.gpus[run.device])
            self._out.append(Detour(run.task, "page", run.device, 0, run.plan.room))

    def launched(self, run: Run, result_bytes: int, peak: int | None) -> None:
        """A GPU body has returned, so the next can start while its kernels run."""
        run.state = DRAINING
        run.plan.working_bytes = result_bytes
        work, gpu = run.task.work, self.gpus[run.device]
        gpu.dirty = True
        if peak is not None and run.plan.measure and work.family is not None:
            work.family.peaks(gpu.kind).add(*run.plan.point, peak)
            if run.rows == 1:
                total = sizing.arguments(run.task, gpu, 1) + peak
                work.family.floors(gpu.kind).add(*sizing.floor_point(run.task), total, first=True)

    def kept(self, run: Run, datum: Datum) -> None:
        """Just before `finished`: the result has stayed on the GPU. The host may have it too."""
        run.task.result = datum
        datum.valid |= 1 << run.device
        self.gpus[run.device].store(datum)

    def finished(self, run: Run, seconds: float, result_bytes: int) -> None:
        task = run.task
        work = task.work
        if work.family is not None and run.rows:
            self._learn(run, work.family, seconds)
        if run.device:
            self._commit_writes(run)
            self._ended.append(self.gpus[run.device])
        self._end(run)
        if task.cause is None and task.uses:
            # Data can be damaged under a task that has already been let through.
            task.cause = graph.inherited_failure(task)
        if task.cause is None and 0 < run.rows < work.rows:
            recovery.note_row_limit(run)
            self._piece_finished(run)
        elif not task.runs:
            task.result_bytes = result_bytes
            self._retire(task)

    def hand_over(self, run: Run, seconds: float) -> Run | None:
        """`finished`, for a CPU run whose result is small.

        This is a fast path, which makes small tasks a third cheaper. If the only consequence is
        that the next task starts on the same cores, its run is returned. The finished task is then
        over with no command to say so, and the driver need not call `decide`.
        """
        task, cores = run.task, self.cores
        is_plain = not (task.progress or task.parent or run.children or self.unblocked)
        if task.uses and is_plain:
            is_plain = not (self.gpus or task.sums) and graph.inherited_failure(task) is None
        if (
            not is_plain
            or task.cause is not None
            or self.throttle.live_results
            or self.throttle.held
        ):
            self.finished(run, seconds, 0)
            return None
        if task.work.family is not None:
            self._learn(run, task.work.family, seconds)
        if task.level >= 0:
            self.lookahead.remove(task)
        graph.unlink(task, self.unblocked)
        while self.unblocked:
            self._make_ready(self.unblocked.pop())
        is_all = not (
            self._out or self.awaiting_host or self.placement.queues or self.dispatch.ready.tasks
        )
        if (
            is_all
            and not (self.lookahead.is_due or self.sums.short or self.sums.freed)
            and (following := cores.reuse_cores(run)) is not None
        ):
            return following
        self._end(run)
        self._out.insert(0, task)  # Before any successor that has just been retired.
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

    def out_of_memory(
        self, run: Run, error: BaseException, wanted: int, *, oversize: bool = False
    ) -> None:
        """A run failed for lack of GPU memory. The driver has rolled back `plan.only_copies`."""
        gpu = self.gpus[run.device]
        self._undo(run)
        recovery.learn(run, gpu, wanted, error, oversize=oversize)
        self._place_again(run.task)

    def too_big_for_host(self, run: Run, rows: int, needed: int, room: int) -> None:
        """A CPU run did not happen, since the host has room for only `rows` of its rows."""
        self._undo(run)
        run.task.track().cpu_rows = rows
        self._out.append(Detour(run.task, "split", HOST, needed, room))
        self._place_again(run.task)

    def too_many_rows(self, run: Run) -> None:
        """A GPU run of several rows failed, since one of its kernels cannot take so many."""
        self._undo(run)
        recovery.limit_rows(run)
        self._place_again(run.task)

    def displaced(self, run: Run, error: BaseException) -> None:
        """A run was cut off by the loss of its card."""
        started = run.state in (RUNNING, DRAINING)
        self._undo(run)
        if started:
            recovery.note_card_loss(run, error)
        self._place_again(run.task)

    def must_run_on(self, run: Run, device: int) -> None:
        """A run needs something that is on another device, and does not move."""
        self._undo(run)
        run.task.work.devices = 1 << device
        self._place_again(run.task)

    def must_run_whole(self, run: Run) -> None:
        """A piece did something that only a whole call may. No piece has had any effect yet."""
        self._undo(run)
        run.task.track().needs_whole = True
        self._place_again(run.task)

    def _learn(self, run: Run, family: Family, seconds: float) -> None:
        task = run.task
        work = task.work
        if run.plan.paged:
            kind = self.gpus[run.device].paged_kind
            family.record(run.device, kind, *work.point(run.rows), seconds)
            return
        if run.plan.disturbed:
            return
        group = task.group if run.rows == work.rows and task.group and task.group.period else None
        is_routine = (
            group is not None and group.unfinished % _SAMPLED and group.known >> run.device & 1
        )
        if not is_routine or run.threads > 1:
            kind = self.gpus[run.device].kind if run.device else self.cores.kinds[run.threads]
            family.record(run.device, kind, *work.point(run.rows), seconds)
        for changed in self.lookahead.groups.observe(group, run.device, seconds) if group else ():
            self.lookahead.reestimate(changed)
