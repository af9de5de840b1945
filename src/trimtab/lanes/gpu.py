"""Carries out the core's commands on one GPU.

Threads work side by side: one uploads, one runs bodies, two wait for kernels and fetch results, and
one brings handles' objects home. Bodies that overlap get more. A run's kernels wait on the card for
its own uploads. For all else, a thread sleeps until its stream has finished before it reports. So
no tensor is freed while a stream still uses it.
"""

import gc
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.backends import registry
from trimtab.backends.base import Card, NotSplittable, Paged
from trimtab.calls.call import Call
from trimtab.calls.store import Store
from trimtab.core.commands import Copy, Stage
from trimtab.core.memory import SIDE_BY_SIDE, Gpu
from trimtab.core.model import HOST, ON_HOST, RUNNING, Run
from trimtab.devices.errors import clear_frames, drop_frames, requested_bytes
from trimtab.devices.kernels import kernel_limit
from trimtab.devices.pool import Pool, SerialPool
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit
from trimtab.lanes import keeping, peak, sampling
from trimtab.lanes.attempt import Attempt
from trimtab.lanes.base import (
    ContextMade,
    Copied,
    CopyFailed,
    Damaged,
    Displaced,
    Failed,
    Finished,
    Launched,
    MustRunOn,
    Outbox,
    OutOfMemory,
    Resized,
    RunElsewhere,
    RunWhole,
    Setback,
    Span,
    Staged,
    Timing,
    TooManyRows,
    Warn,
)
from trimtab.lanes.paging import Paging
from trimtab.lanes.repeat import Repeat
from trimtab.lanes.rollback import Rollback
from trimtab.lanes.timing import Clocks, Interval
from trimtab.units import brief

#: The true peak is at least this share of a traced one.
_TRACE_CERTAINTY = 0.75


@dataclass(slots=True)
class Flight:
    """A run, on its way through the threads."""

    attempt: Attempt
    rollback: Rollback | None = None
    #: Keeps its uploads from being freed before its kernels have ended.
    storages: list[Any] | None = None
    #: What the card's allocator held just before the body.
    baseline: int | None = None
    upload: Interval | None = None
    kernels: Interval | None = None
    #: For a trace: the body's CPU time, its memory, and what its delivery fetches to the host.
    cpu: int = 0
    working_bytes: int = 0
    download_bytes: int = 0
    paged: Paged | None = None


class GpuLane:
    def __init__(
        self,
        card: Card,
        books: Gpu,
        outbox: Outbox,
        cap: int | None,
        foreign: Callable[[], int],
        *,
        timed: bool,
    ) -> None:
        """`books` are the core's. `foreign` gives what else the program has there."""
        self.card, self._device = card, card.number
        self._backend = registry.gpu()
        self._books, self._outbox, self._cap, self._foreign = books, outbox, cap, foreign
        self._clocks = Clocks(card) if timed else None
        self._paging = Paging(card, books)
        self._opened = False
        self._flights: dict[Run, Flight] = {}
        name = f"cuda{card.index}"
        self._uploads = SerialPool(f"{name}-in", outbox.crash)
        # cuBLAS and cuDNN keep memory and plans for each thread, so bodies share one if they can.
        self._bodies = SerialPool(name, outbox.crash)
        self._others = Pool(f"{name}-other", outbox.crash)
        #: For bodies that run side by side, and which of those each has, by its run's id.
        self._sharers = [self._bodies]
        self._sharers += (SerialPool(f"{name}-{n}", outbox.crash) for n in range(1, SIDE_BY_SIDE))
        self._seats: dict[int, Pool] = {}
        self._prepared: threading.Event | None = None
        self._woken = 0
        self._results = deque(SerialPool(f"{name}-results", outbox.crash) for _ in range(2))
        self._results_lock = threading.Lock()
        self._write_backs = SerialPool(f"{name}-out", outbox.crash)

    # Called in the engine's step.

    def start(self, command: Stage | Run | Copy, subject: Call | Store) -> None:
        if self._prepared is None:
            self._prepared, self._woken = threading.Event(), time.perf_counter_ns()
            self._bodies.run(self._prepare, self._prepared)
        if isinstance(command, Copy):
            pool = self._write_backs if command.target == HOST else self._uploads
            pool.run(self._copy, command, subject)
        elif isinstance(command, Stage):
            self._uploads.run(self._stage, command.run, subject)
        else:
            self._pool_for(command).run(self._execute, [(command, subject)])

    def _pool_for(self, run: Run) -> Pool:
        if run.plan.shared:
            running = {id(r) for r in self._books.runs if r.state is RUNNING and r is not run}
            self._seats = {key: pool for key, pool in self._seats.items() if key in running}
            free = (pool for pool in self._sharers if pool not in self._seats.values())
            return self._seats.setdefault(id(run), next(free, self._others))
        is_only = sum(other.state is RUNNING for other in self._books.runs) < 2
        return self._bodies if is_only else self._others

    def unstage(self, run: Run) -> None:
        flight = self._flights.pop(run, None)
        if flight and flight.upload and run.task.work.updates:
            with suppress(RuntimeError):  # The card may have broken.
                flight.upload.ended.synchronize()  # It may read pinned rows that a retry writes.

    def release_cache(self) -> None:
        if self._opened:
            self._backend.pager.release()
            self._backend.release_cache()

    def close(self) -> None:
        for pool in (
            self._uploads,
            *self._sharers,
            self._others,
            *self._results,
            self._write_backs,
        ):
            pool.close()
        if self._opened and self._cap is not None and self.card.lost is None:
            self.card.set_cap(self, None)
        self.release_cache()

    # Called by the program's thread.

    def run_inline(self, call: Call, run: Run, reuse: list[Any]) -> Setback | None:
        """All of a run at once, on this thread and its stream."""
        flight = Flight(attempt := Attempt(call, run))
        try:
            with self.card.borrow_thread(backward=True), self._paging.around(run):
                attempt.stage()
                attempt.open()
                self._move(flight, reuse)
                attempt.execute()
                self.card.wait_inline()
                attempt.deliver()
        except BaseException as error:
            self._flights[run] = flight
            del flight, attempt
            return self._give_up(run, call, error)
        if flight.rollback is not None:
            flight.rollback.forget()
        return None

    def repeat(self, call: Call, run: Run) -> Setback | None:
        """The same, for a call that needs no `Attempt` unless it fails."""
        repeat = Repeat()
        try:
            with self.card.borrow_thread(backward=False), self._paging.around(run):
                if not repeat.run(call, run):
                    self.card.wait_inline()
        except BaseException as error:
            call.arguments = call.scan(call.values)
            attempt = Attempt(call, run)
            attempt.opened, attempt.spoiled = repeat.opened, repeat.spoiled
            self._flights[run] = Flight(attempt, Rollback(attempt))
            del repeat, attempt
            return self._give_up(run, call, error)
        return None

    # Jobs for the threads.

    def _prepare(self, done: threading.Event) -> None:
        """Before anything else is on the card, so that it is outside the cap and all peaks."""
        try:
            with suppress(RuntimeError):  # A run that needs what failed will meet it again.
                self.card.start_libraries()
        finally:
            done.set()

    def _copy(self, copy: Copy, store: Store) -> None:
        is_upload, span = copy.target != HOST, None
        try:
            self._enter("upload" if is_upload else "download")
            with self._paging.around_upload(paged=is_upload and copy.paged):
                resident, start = store.on_gpus(), time.perf_counter()
                interval = self._begin() if self._clocks else None
                if is_upload:
                    resident.upload(self._device)
                else:
                    has_tasks = copy.datum.pending > len(copy.datum.fences)
                    resident.download(self._device, has_tasks=has_tasks)
            if is_upload:
                self._report_size(store)
            if self._clocks and interval:
                interval.ended = self.card.mark()
                span = self._clocks.span("uploads" if is_upload else "downloads", interval)
        except Exception as error:
            self._outbox.report(self._copy_failure(copy, error))
        else:
            self._outbox.report(Copied(copy, time.perf_counter() - start, span))

    def _stage(self, run: Run, call: Call) -> None:
        self._flights[run] = Flight(Attempt(call, run))
        try:
            self._upload(self._flights[run])
        except Exception as error:
            self._outbox.report(self._give_up(run, call, error))
        else:
            self._outbox.report(Staged(run))

    def _execute(self, jobs: list[tuple[Run, Call]]) -> None:
        while jobs:
            run, call = jobs.pop()
            try:
                launched = self._launch(run, call)
            except BaseException as error:
                self._outbox.report(self._give_up(run, call, error))
                return
            # In this order, so that the engine hears of its end after its launch.
            self._outbox.post(launched)
            with self._results_lock:
                # The bus would idle between a stream's downloads. Sums stay in their order.
                if not run.whole and call.definition.options.combine == "concat":
                    self._results.rotate()
                self._results[0].run(self._finish, run, call)
            # Only the first of the threads goes on with a body that has the card to itself.
            device = None if run.plan.shared else self._device
            del run, call
            if following := self._outbox.report(None, device):
                jobs.append(following)
            del following

    def _finish(self, run: Run, call: Call) -> None:
        outcome: Finished | Setback
        try:
            outcome = self._collect(run)
        except BaseException as error:
            outcome = self._give_up(run, call, error)
        else:
            del self._flights[run]
        self._outbox.report(outcome)

    # Their parts. Tensors are held only by these frames and the flight, so both can be cleared.

    def _enter(self, stream: Literal["compute", "upload", "download"]) -> None:
        LIMITS.limit_this_thread(1)
        assert self._prepared is not None
        self._prepared.wait()
        self.card.enter(stream)
        if not self._opened:
            self._opened, self._books.peers = True, self.card.peers()
            if self._cap is not None:
                self.card.set_cap(self, self._cap)
            self._outbox.post(ContextMade(self._device, (self._woken, time.perf_counter_ns())))

    def _begin(self) -> Interval:
        return Interval(time.perf_counter_ns(), self.card.mark())

    def _upload(self, flight: Flight) -> None:
        self._enter("upload")
        attempt = flight.attempt
        with self._paging.around(attempt.run):
            upload = self._begin()  # Not sooner, or the link would be blamed for the pager's start.
            attempt.stage()
        if attempt.run.whole and attempt.call.definition.options.updates:
            for buffers in attempt.buffers:
                buffers.protect()
        else:
            # Protecting would delay their reuse, and freeing them on a card that a later run has
            # just broken would abort the process.
            flight.storages = [each for buffers in attempt.buffers for each in buffers.storages()]
        attempt.buffers.clear()
        upload.ended = self.card.mark()
        flight.upload = upload

    def _move(self, flight: Flight, reuse: list[Any] | None = None) -> None:
        attempt = flight.attempt
        flight.rollback = Rollback(attempt, reuse, is_sure=self._paging.is_sure_to_end(attempt.run))
        attempt.move()
        flight.rollback.save_tensors()
        if flight.rollback.can_undo():
            attempt.watch_effects(self._outbox, skip=flight.rollback.covers())

    def _report_size(self, store: Store) -> None:
        """An update may have added gradients or optimiser state, or let some go."""
        if store.signature is None and store.datum.size and not store.private:
            size = store.on_gpus().nbytes(self._device)
            if size != store.datum.size:
                self._outbox.post(Resized(store.datum, size, self._device))

    def _launch(self, run: Run, call: Call) -> Launched:
        if run not in self._flights:
            self._flights[run] = Flight(Attempt(call, run))
        flight, card = self._flights[run], self.card
        call.start()
        if flight.upload is None:
            self._upload(flight)
        assert flight.upload is not None
        self._enter("compute")
        if run.plan.shared:
            card.admit_thread()
        card.follow(flight.upload.ended)
        with self._paging.around(run):
            sampling.check(self._outbox, call, run)
            return self._run_body(flight)

    def _run_body(self, flight: Flight) -> Launched:
        attempt, card = flight.attempt, self.card
        run, call, watch = attempt.run, attempt.call, self._paging.watch()
        attempt.open()
        self._move(flight)
        if run.plan.measure:
            card.reset_peak()
            flight.baseline = card.usage().allocated
        cpu, flight.kernels = time.thread_time_ns(), self._begin()
        results = attempt.execute()
        result_bytes, flight.cpu = results.tensor_bytes, time.thread_time_ns() - cpu
        others = results.native.keys() - {self._device}
        del results  # Or it would keep the sources of slices alive.
        if result_bytes:
            attempt.compact()
        flight.kernels.ended = card.mark()
        for device in others:  # The body has worked there too, which that event does not cover.
            self._backend.finish(device)
        for store in attempt.resident:
            if attempt.layout.stores[store] or store in attempt.layout.in_place:
                self._report_size(store)
        if attempt.warning is not None:
            self._outbox.post(Warn(call, "state", attempt.warning))
        measured = None if flight.baseline is None else max(0, card.usage().peak - flight.baseline)
        flight.working_bytes = run.plan.working_bytes if measured is None else measured
        if self._clocks is not None and attempt.layout.destination == HOST:
            flight.download_bytes = result_bytes + attempt.update_bytes()
        # A piece's gradients stay on the card until it is delivered, as its results do.
        held = result_bytes + (attempt.piece.nbytes if attempt.piece else 0)
        flight.paged = paged = None if watch is None else watch.paged()
        overflowed = bool(watch and paged and self._paging.covers(run) and watch.ran_out())
        return Launched(run, held, measured, paged, overflowed)

    def _collect(self, run: Run) -> Finished:
        flight = self._flights[run]
        attempt, upload, kernels = flight.attempt, flight.upload, flight.kernels
        assert upload is not None and kernels is not None and flight.rollback is not None
        self._enter("download")
        layout = attempt.layout
        changes_nothing = not (attempt.call.definition.options.updates or layout.in_place)
        is_alone = len(self._flights) == 1 and run.whole and layout.destination == HOST
        # A submitted call may yet get consumers, which would make a download needless.
        if overlaps := changes_nothing and is_alone and run.task.awaited and not run.plan.guarded:
            # Nothing else needs the bus, so the download is prepared while the kernels run.
            self.card.follow(kernels.ended)
        else:
            kernels.ended.synchronize()
            # Before the delivery, after which a failure could not be undone.
            uploading, in_kernels = upload.seconds, kernels.seconds
            seconds = in_kernels - time.monotonic()
        download = self._begin() if flight.download_bytes else None
        with self._paging.around(run):
            result_bytes, kept = self._deliver(flight)
        if overlaps:
            kernels.ended.synchronize()
            uploading, in_kernels = upload.seconds, kernels.seconds
            seconds = max(time.monotonic() - run.plan.started - uploading, in_kernels)
        else:
            seconds += time.monotonic()
        flight.rollback.forget()
        host_share = flight.cpu / 1e9 / max(in_kernels, 1e-9)
        finished = Finished(run, seconds, result_bytes, uploading, host_share, kept=kept)
        if (clocks := self._clocks) is not None:
            # The run has taken effect, so a card that breaks just now must not fail it.
            with suppress(RuntimeError):
                if download is not None:
                    download.ended = self.card.mark()
                uploaded = clocks.span("arguments", upload) if run.plan.upload_bytes else None
                computed = clocks.span("kernels", kernels, after=uploaded)
                finished.timing = Timing(
                    uploaded,
                    computed,
                    clocks.span("results", download, after=computed)
                    if download and flight.download_bytes
                    else None,
                    flight.download_bytes,
                    flight.cpu,
                    flight.working_bytes,
                    flight.paged,
                )
        return finished

    def _deliver(self, flight: Flight) -> tuple[int, Store | None]:
        attempt, call = flight.attempt, flight.attempt.call
        consumers = self._outbox.consumers(call) if call.task.consumers else []
        if not consumers or flight.paged is not None or not keeping.can_keep(attempt, consumers):
            return attempt.deliver(), None
        size, kept = keeping.deliver(attempt, self._outbox.refer_to(call, consumers))
        if kept is not None and not kept.datum.valid & ON_HOST:
            flight.download_bytes = max(0, flight.download_bytes - kept.datum.size)
        return size, kept

    def _give_up(self, run: Run, call: Call, error: BaseException) -> Setback:
        """Free all that a failed run holds, and undo it if it is to be tried again."""
        flight, card = self._flights.pop(run), self.card
        now = time.perf_counter_ns()
        span = now if flight.kernels is None else flight.kernels.queued, now
        no_memory = card.ran_out(error) or self._paging.is_too_big(error)
        wanted = requested_bytes(error)
        if no_memory and flight.baseline is not None and run.plan.alone:
            usage = card.usage()
            wanted = max(wanted, max(usage.allocated + wanted, usage.peak) - flight.baseline)
        (drop_frames if no_memory else clear_frames)(error)
        card.settle(error)
        broken, cause = card.lost is not None, error
        way_round = None if no_memory or broken else _way_round(run, span, error)
        if flight.rollback is not None and not flight.rollback.can_undo():
            way_round = None
        if (rollback := flight.rollback) is None:
            flight.attempt.abandon()
        else:
            if isinstance(error, MustRunOn) and error.__cause__ and not rollback.can_undo():
                cause = error = error.__cause__  # Its note says what is where.
            retry = no_memory or broken or way_round is not None or isinstance(error, MustRunOn)
            with nullcontext() if broken else self._paging.around(run):
                cause = rollback.after(error, retry=retry, broken=broken)
            for store, why in rollback.damaged.items():
                self._outbox.post(Damaged(store.datum, why))
            if cause is error and (retry or isinstance(error, NotSplittable)):
                self._undo_effects(flight.attempt)
        del flight, rollback
        if cause is not error:
            return Failed(run, span, cause)
        if broken:
            return Displaced(run, span, error)
        if no_memory:
            if card.usage().allocated > self._books.stored + self._foreign():
                gc.collect()  # A reference cycle may hold the attempt's tensors.
            self._backend.release_cache()  # cuBLAS and cuDNN allocate outside PyTorch's cache.
            wanted = max(wanted, self._traced_need(run, call))
            return OutOfMemory(run, span, error, wanted, self._paging.is_oversize(error))
        if way_round is not None:
            return way_round
        if isinstance(error, MustRunOn):
            return RunElsewhere(run, span, error.device, str(error) or None)
        if isinstance(error, NotSplittable):
            call.layout.unsplittable = str(error)
            return RunWhole(run, span)
        return Failed(run, span, error)

    def _undo_effects(self, attempt: Attempt) -> None:
        try:
            warning = attempt.undo_effects()
        except RuntimeError as error:  # A tensor among them may be on a card that has broken.
            warning = f"runs again, but what its hooks and arguments hold was not put back: {error}"
            clear_frames(error)
        if warning is not None:
            self._outbox.post(Warn(attempt.call, "repeated", warning))

    def _traced_need(self, run: Run, call: Call) -> int:
        """Trace a call that cannot be cut, if that tells how much to wait for others to free."""
        if run.task.work.rows > 1 or run.plan.setbacks or not self.card.other_holders():
            return 0
        traced = peak.trace(call, self._device, is_alone=self._outbox.is_alone(call)) or 0
        # A trace alone never rules out the empty card.
        most = self._books.ceiling - run.plan.upload_bytes - self._books.stored
        return min(int(traced * _TRACE_CERTAINTY), most)

    def _copy_failure(self, copy: Copy, error: BaseException) -> CopyFailed:
        no_memory = self.card.ran_out(error)
        clear_frames(error)
        self.card.settle(error)
        if no_memory and copy.target == HOST:
            cause = error
            error = DoesNotFit(
                f"a handle's updates on cuda:{self.card.index} are lost, or half applied, since the"
                f" card that its object lives on had no room to take them back: {cause}"
            )
            error.__cause__ = cause
        return CopyFailed(copy, error, no_memory)


def _way_round(run: Run, span: Span, error: BaseException) -> Setback | None:
    """Smaller pieces or the CPU, if `error` is a limit of the card's kernels."""
    limit, said = kernel_limit(error), brief(str(error))
    if limit == "batch" and run.rows > 1:
        return TooManyRows(run, span, f"a kernel cannot take {run.rows} at once ({said})")
    if limit is not None and run.task.work.devices & ON_HOST:
        return RunElsewhere(run, span, HOST, f"the GPU has no kernel for it ({said})")
    return None
