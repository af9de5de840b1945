"""Carries out the core's commands on one GPU.

Four threads work side by side: one uploads, one runs bodies, one waits for kernels and fetches
results, and one writes replicas back. A run's kernels wait on the card for its own uploads. For all
else, a thread sleeps until its stream has finished before it tells the core. So no tensor is freed
while a stream still uses it.
"""

from __future__ import annotations

import gc
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from trimtab.backends.torch import cuda
from trimtab.backends.torch.replica import Mirror, Rules, device_of
from trimtab.calls.handles import Store
from trimtab.core.commands import Copy
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, RUNNING, Run
from trimtab.devices.errors import clear_frames, drop_frames, requested_bytes
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit
from trimtab.lanes import peak as foresight
from trimtab.lanes.attempt import Attempt
from trimtab.lanes.base import MustRunOn, MustRunWhole
from trimtab.lanes.pool import Pool, SerialPool
from trimtab.lanes.rollback import Rollback
from trimtab.runtime.gpu_recording import GpuRecording
from trimtab.runtime.lease import Lease
from trimtab.values import tree
from trimtab.values.contents import Contents, is_dense

if TYPE_CHECKING:
    from trimtab.runtime.engine import Engine

#: The true peak is at least this share of a traced one.
_TRACE_CERTAINTY = 0.75


@dataclass(slots=True)
class Flight:
    """A run, on its way through the threads."""

    attempt: Attempt
    rollback: Rollback | None = None
    storages: list[torch.UntypedStorage] | None = None
    #: What the card's allocator held just before the body.
    baseline: int | None = None
    #: Before and after its upload, and its kernels.
    upload: tuple[torch.cuda.Event, torch.cuda.Event] | None = None
    began: torch.cuda.Event | None = None
    ended: torch.cuda.Event | None = None
    #: For a trace: when those were queued, the body's CPU time, and its memory.
    upload_queued: int = 0
    download_queued: int = 0
    queued: int = 0
    cpu: int = 0
    planned_bytes: int = 0
    peak: int | None = None
    #: What goes to the host when it is delivered.
    download_bytes: int = 0
    download_began: torch.cuda.Event | None = None


class GpuLane:
    def __init__(self, engine: Engine, index: int, cap: int | None) -> None:
        self.card = cuda.card(index)
        self.lease = Lease(self.card)
        self._engine = engine
        self._core = engine.core
        self._device = index + 1
        self._cap = cap
        self._opened = False
        self._flights: dict[Run, Flight] = {}
        #: What other processes hold on the card.
        self._others = 0
        self._last_reach = -1
        self._uploads = SerialPool(f"cuda{index}-in", engine.crash)
        # cuBLAS and cuDNN keep memory and plans for each thread, so bodies share one if they can.
        self._bodies = SerialPool(f"cuda{index}", engine.crash)
        self._nested = Pool(f"cuda{index}-nested", engine.crash)
        self._prepared: threading.Event | None = None
        self._woken = 0
        self._results = SerialPool(f"cuda{index}-results", engine.crash)
        self._write_backs = SerialPool(f"cuda{index}-out", engine.crash)

    @cached_property
    def _recording(self) -> GpuRecording | None:
        recording = self._engine.recording
        return None if recording is None else GpuRecording(recording, self._device)

    # Called in the engine's step.

    def copy(self, copy: Copy, store: Store) -> None:
        self._wake()
        (self._write_backs if copy.target == HOST else self._uploads).run(self._copy, copy, store)

    def stage(self, run: Run) -> None:
        self._wake()
        self._uploads.run(self._stage, run)

    def unstage(self, run: Run) -> None:
        self._flights.pop(run, None)

    def execute(self, run: Run) -> None:
        self._wake()
        is_nested = self._core.gpus[self._device].parents()
        (self._nested if is_nested else self._bodies).run(self._execute, run)

    def measure(self, gpu: Gpu) -> tuple[int, int]:
        """The memory that the runtime may use now, and if other processes left."""
        lease = self.lease
        try:
            if not any(run.state is RUNNING for run in gpu.runs):
                lease.foreign = max(0, self.card.usage().allocated - gpu.held())
            reach = self.card.reach()
            if reach != self._last_reach:
                self._others = sum(holder.nbytes for holder in self.card.other_holders())
                # What a holder has freed meanwhile is in neither reading, and would seem lost.
                self._others += max(0, self.card.reach() - reach)
                self._last_reach = reach
            best = min(reach + self._others, self.card.limit(), lease.most)
            reach = min(reach, lease.allowed)
        except RuntimeError:
            return gpu.capacity, gpu.ceiling  # A broken card. Its runs will say how.
        cap = self.card.total if self._cap is None else self._cap
        return min(cap, max(0, reach - lease.foreign)), min(cap, max(0, best - lease.foreign))

    def release_cache(self) -> None:
        if self._opened:
            cuda.release_cache()

    def close(self) -> None:
        for pool in (self._uploads, self._bodies, self._nested, self._results, self._write_backs):
            pool.close()
        if self._opened and self._cap is not None and self.card.lost is None:
            self.card.set_cap(self, None)
        self.release_cache()
        self.lease.leave()

    def _wake(self) -> None:
        if self._prepared is None:
            self._prepared, self._woken = threading.Event(), time.perf_counter_ns()
            self._bodies.run(self._prepare, self._prepared)

    # Jobs for the threads.

    def _prepare(self, done: threading.Event) -> None:
        """Before anything else is on the card, so that it is outside the cap and all peaks."""
        try:
            with suppress(RuntimeError):  # A run that needs what failed will meet it again.
                self.card.start_cublas()
        finally:
            done.set()

    def _copy(self, copy: Copy, store: Store) -> None:
        try:
            streams = self._open()
            start = time.perf_counter()
            stream = (streams.copy_out if copy.target == HOST else streams.copy_in).stream
            cuda.adopt(stream)
            with self._recording.copying(copy, stream) if self._recording else nullcontext():
                if copy.target == HOST:
                    store.replicas[self._device].write_back()
                    store.changed()
                else:
                    store.replicas[self._device] = self._replicate(store)
                    self._report_size(store)
        except Exception as error:
            no_memory = self.card.ran_out(error)
            clear_frames(error)
            self._check_card(error)
            self._engine.report(self._copy_failed, copy, error, no_memory)
        else:
            self._engine.report(self._core.copied, copy, time.perf_counter() - start)

    def _stage(self, run: Run) -> None:
        self._flights[run] = Flight(Attempt(self._engine.calls[run.task], run))
        try:
            self._upload(self._flights[run])
        except Exception as error:
            self._give_up(run, error)
        else:
            self._engine.report(self._core.staged, run)

    def _execute(self, first: Run) -> None:
        run: Run | None = first
        # Or a backward pass would run on PyTorch's own thread, with a workspace of its own.
        torch.autograd.set_multithreading_enabled(False)
        while run is not None:
            try:
                event = self._launch(run)
            except BaseException as error:
                self._give_up(run, error)
                return
            self._engine.post(self._launched, run, *event)
            run = self._engine.step(self._device)

    def _launched(self, run: Run, result_bytes: int, peak: int | None) -> None:
        self._core.launched(run, result_bytes, peak)
        self._results.run(self._finish, run)

    def _finish(self, run: Run) -> None:
        try:
            seconds, result_bytes = self._collect(run)
        except BaseException as error:
            self._give_up(run, error)
        else:
            del self._flights[run]
            self._engine.post(self._core.finished, run, seconds, result_bytes)
            self._engine.report(self._engine.fleet.sharing.after_run, self._device)

    # Their parts. Tensors are held only by these frames and the flight, so both can be cleared.

    def _open(self) -> cuda.Streams:
        LIMITS.limit_this_thread(1)
        assert self._prepared is not None
        self._prepared.wait()
        streams = self.card.streams()
        if not self._opened:
            self._opened = True
            if (recording := self._engine.recording) is not None:
                recording.event("context", self._woken, time.perf_counter_ns(), device=self._device)
            if self._cap is not None:
                self.card.set_cap(self, self._cap)
            self._engine.post(self._engine.fleet.refresh)  # The context has taken its share.
        return streams

    def _upload(self, flight: Flight) -> None:
        stream = self._open().copy_in.stream
        cuda.adopt(stream)
        flight.upload_queued, began = time.perf_counter_ns(), cuda.mark(stream, timed=True)
        flight.attempt.stage()
        assert flight.attempt.mirror is not None
        if flight.attempt.run.whole and flight.attempt.call.definition.options.updates:
            self._protect(flight.attempt.mirror)
        else:
            # Recording would delay their reuse, and freeing them on a card that a later run has
            # just broken would abort the process.
            flight.storages = [t.untyped_storage() for t in flight.attempt.mirror.uploads()]
        flight.upload = began, cuda.mark(stream, timed=True)

    def _replicate(self, store: Store) -> Mirror:
        arrays = store.moves_arrays
        rules = Rules(self.card.device, "move" if arrays else "share" if store.private else "copy")
        if store.weights_only:
            rules = Rules(self.card.device, alias=False, gradients=False)
        first = next(iter(store.whole.tensors), None)
        home = Rules(
            device_of(HOST) if first is None else first.device, lift=False, to_numpy=arrays
        )
        return self._protect(Mirror(list(store.roots), rules, home, store.handoff))

    def _protect(self, mirror: Mirror) -> Mirror:
        """A body can free an upload while its kernels still read it, as `p.data = ...` does."""
        for tensor in mirror.uploads():
            self.card.record(tensor, self.card.streams().compute)
        return mirror

    def _report_size(self, store: Store) -> None:
        """An update may have added gradients or optimiser state, or let some go."""
        replica = store.replicas[self._device]
        if store.is_one_array:
            return
        survey = Contents(replica.twins)
        replica.keep_only(survey.seen)
        size = survey.native.get(self.card.index, 0)
        if size != store.datum.size:
            self._engine.post(self._core.resized, store.datum, size, self._device)

    def _launch(self, run: Run) -> tuple[int, int | None]:
        call = self._engine.calls[run.task]
        if run not in self._flights:
            self._flights[run] = Flight(Attempt(call, run))
        flight = self._flights[run]
        attempt = flight.attempt
        call.start()
        if flight.upload is None:
            self._upload(flight)
        assert flight.upload is not None
        stream = self._open().compute
        cuda.adopt(stream)
        stream.wait_event(flight.upload[1])
        # For tensors that the body captures, which the program made on the default stream.
        stream.wait_stream(torch.cuda.default_stream(self.card.device))
        flight.rollback = Rollback(attempt)
        if run.plan.measure:
            self.card.reset_peak()
            flight.baseline = self.card.usage().allocated
        flight.planned_bytes, cpu = run.plan.working_bytes, time.thread_time_ns()
        flight.queued, flight.began = time.perf_counter_ns(), cuda.mark(stream, timed=True)
        results = attempt.execute()
        result_bytes, flight.cpu = results.tensor_bytes, time.thread_time_ns() - cpu
        others = results.native.keys() - {self.card.index}
        del results  # Or it would keep the sources of slices alive.
        if result_bytes:
            attempt.result = tree.substitute(attempt.result, _compact)
        flight.ended = cuda.mark(stream, timed=True)
        for index in others:  # The body has worked there too, which that event does not cover.
            cuda.finish(index)
        for store in attempt.resident:
            if attempt.layout.stores[store]:
                self._report_size(store)
        if flight.baseline is not None:
            flight.peak = max(0, self.card.usage().peak - flight.baseline)
        if self._recording is not None and attempt.layout.destination is None:
            flight.download_bytes = result_bytes + attempt.update_bytes()
        # A piece's gradients stay on the card until it is delivered, as its results do.
        return result_bytes + (attempt.gradients.nbytes if attempt.gradients else 0), flight.peak

    def _collect(self, run: Run) -> tuple[float, int]:
        flight = self._flights[run]
        attempt, upload, ended = flight.attempt, flight.upload, flight.ended
        assert upload is not None and flight.began is not None and ended is not None
        stream = self._open().copy_out.stream
        cuda.adopt(stream)
        changes_nothing = not attempt.call.definition.options.updates and run.whole
        if changes_nothing and len(self._flights) == 1 and attempt.layout.destination is None:
            # Nothing else needs the bus, so the download is prepared while the kernels run.
            stream.wait_event(ended)
            result_bytes = self._deliver(flight, stream)
            ended.synchronize()
            seconds = time.monotonic() - run.plan.started
            uploading = upload[0].elapsed_time(upload[1]) / 1000
            seconds = max(seconds - uploading, flight.began.elapsed_time(ended) / 1000)
        else:
            ended.synchronize()
            # Before the delivery, after which a failure could not be undone.
            uploading = upload[0].elapsed_time(upload[1]) / 1000
            seconds = flight.began.elapsed_time(ended) / 1000 - time.monotonic()
            result_bytes = self._deliver(flight, stream)
            seconds += time.monotonic()
        self._engine.post(self._core.uploaded, run, uploading)
        if self._recording is not None:
            # The run has taken effect, so a card that breaks just now must not fail it.
            room = self._core.gpus[self._device].capacity
            with suppress(RuntimeError):
                self._recording.finished(flight, stream, result_bytes, room)
        return seconds, result_bytes

    def _deliver(self, flight: Flight, stream: torch.cuda.Stream) -> int:
        if flight.download_bytes:
            flight.download_queued = time.perf_counter_ns()
            flight.download_began = cuda.mark(stream, timed=True)
        return flight.attempt.deliver()

    def _give_up(self, run: Run, error: BaseException) -> None:
        """Free all that a failed run holds, and undo it if it is to be tried again."""
        engine, core = self._engine, self._core
        flight = self._flights.pop(run, None)
        no_memory, wanted = self.card.ran_out(error), requested_bytes(error)
        if no_memory and flight is not None and flight.baseline is not None and run.plan.alone:
            usage = self.card.usage()
            wanted = max(wanted, max(usage.allocated + wanted, usage.peak) - flight.baseline)
        (drop_frames if no_memory else clear_frames)(error)
        broken = self._check_card(error)
        cause = error
        if flight is not None and flight.rollback is not None:
            retry = no_memory or broken or isinstance(error, MustRunOn)
            cause = flight.rollback.after(error, retry=retry, broken=broken)
            for store, why in flight.rollback.damaged.items():
                engine.post(core.damage, store.datum, why)
        if self._recording is not None:
            is_redone = broken or isinstance(error, MustRunOn | MustRunWhole)
            outcome = "oom" if no_memory else "redone" if is_redone else "failed"
            queued = 0 if flight is None else flight.queued
            self._recording.failed(engine.calls[run.task], run, queued, outcome, wanted)
        del flight
        if cause is not error:
            engine.report(core.failed, run, cause)
        elif broken:
            engine.report(core.displaced, run, error)
        elif no_memory:
            expected = core.gpus[self._device].stored + self.lease.foreign
            if self.card.usage().allocated > expected:
                gc.collect()  # A reference cycle may hold the attempt's tensors.
            cuda.release_cache()  # cuBLAS and cuDNN allocate outside PyTorch's cache.
            wanted = max(wanted, self._foresee(run))
            engine.post(engine.fleet.refresh)
            engine.report(core.out_of_memory, run, error, wanted)
        elif isinstance(error, MustRunOn):
            engine.post(engine.warn, engine.calls[run.task], "stray", str(error))
            engine.report(core.must_run_on, run, error.device)
        elif isinstance(error, MustRunWhole):
            engine.report(core.must_run_whole, run)
        else:
            engine.report(core.failed, run, error)

    def _foresee(self, run: Run) -> int:
        """Trace a call that cannot be cut, if that tells how much to wait for others to free."""
        call, gpu = self._engine.calls[run.task], self._core.gpus[self._device]
        others_hold = bool(self.card.other_holders())
        if run.task.work.rows > 1 or run.plan.setbacks or not others_hold:
            return 0
        traced = foresight.trace(self._engine, call, self._device) or 0
        # A trace alone never rules out the empty card.
        return min(int(traced * _TRACE_CERTAINTY), gpu.ceiling - run.plan.upload_bytes - gpu.stored)

    def _check_card(self, error: BaseException) -> bool:
        self.card.settle(error)
        if self.card.lost is not None:
            self._engine.post(self._engine.fleet.refresh)
        return self.card.lost is not None

    def _copy_failed(self, copy: Copy, error: BaseException, no_memory: bool) -> None:
        self._engine.fleet.refresh()
        if no_memory and copy.target == HOST:
            cause = error
            error = DoesNotFit(
                f"a handle's updates on cuda:{self.card.index} are lost, or half applied, since the"
                f" card that its object lives on had no room to take them back: {cause}"
            )
            error.__cause__ = cause
        self._core.copy_failed(copy, error, no_memory=no_memory)


def _compact(leaf: Any, kind: str) -> Any:
    """A slice would keep all of its source alive while it waits to be copied out."""
    if kind is tree.TENSOR and leaf.is_cuda and is_dense(leaf):
        return leaf.clone() if leaf.nbytes != leaf.untyped_storage().nbytes() else leaf
    return leaf
