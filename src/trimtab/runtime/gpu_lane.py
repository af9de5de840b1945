"""Carries out the core's commands on one GPU.

Four threads work side by side: one uploads, one runs bodies, one waits for kernels and fetches
results, and one writes replicas back. Each sleeps until its stream has finished before it tells
the core. So a later command, on whatever stream, never has to wait for an earlier one, and no
tensor is freed while a stream still uses it.
"""

from __future__ import annotations

import gc
import time
import traceback
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trimtab.core.commands import Copy
from trimtab.core.memory import Gpu
from trimtab.core.model import HOST, RUNNING, Run
from trimtab.devices import cuda
from trimtab.devices.errors import is_gpu_out_of_memory, requested_bytes
from trimtab.devices.threads import LIMITS
from trimtab.errors import TrimtabError
from trimtab.runtime import tree
from trimtab.runtime.attempt import Attempt
from trimtab.runtime.handles import Store
from trimtab.runtime.mirror import Mirror, Rules, device_of
from trimtab.runtime.pool import Pool, SerialPool
from trimtab.runtime.rollback import Rollback
from trimtab.runtime.survey import Survey, is_dense

if TYPE_CHECKING:
    from trimtab.runtime.engine import Engine


@dataclass(slots=True)
class _Flight:
    """A run, on its way through the threads."""

    attempt: Attempt
    rollback: Rollback | None = None
    #: What the card's allocator held just before the body.
    baseline: int | None = None
    began: torch.cuda.Event | None = None
    ended: torch.cuda.Event | None = None


class GpuLane:
    def __init__(self, engine: Engine, index: int, cap: int | None) -> None:
        self.card = cuda.card(index)
        self._engine = engine
        self._core = engine.core
        self._device = index + 1
        self._cap = cap
        self._opened = False
        self._flights: dict[Run, _Flight] = {}
        #: What the rest of this process holds on the card, and what other processes do.
        self._foreign = self._others = 0
        self._last_reach = -1
        self._uploads = SerialPool(f"cuda{index}-in", engine.crash)
        self._bodies = Pool(f"cuda{index}", engine.crash)
        self._results = SerialPool(f"cuda{index}-results", engine.crash)
        self._write_backs = SerialPool(f"cuda{index}-out", engine.crash)

    # Called in the engine's step.

    def copy(self, copy: Copy, store: Store) -> None:
        (self._write_backs if copy.target == HOST else self._uploads).run(self._copy, copy, store)

    def stage(self, run: Run) -> None:
        self._uploads.run(self._stage, run)

    def execute(self, run: Run) -> None:
        self._bodies.run(self._execute, run)

    def measure(self, gpu: Gpu) -> tuple[int, int]:
        """The memory that the runtime may use now, and if other processes left."""
        try:
            if not any(run.state is RUNNING for run in gpu.runs):
                self._foreign = max(0, self.card.usage().allocated - gpu.held())
            reach = self.card.reach()
            if reach != self._last_reach:
                self._others = sum(holder.nbytes for holder in self.card.other_holders())
                self._last_reach = reach
            best = min(reach + self._others, self.card.limit())
        except RuntimeError:
            return gpu.capacity, gpu.ceiling  # A broken card. Its runs will say how.
        cap = self.card.total if self._cap is None else self._cap
        return min(cap, max(0, reach - self._foreign)), min(cap, max(0, best - self._foreign))

    def release_cache(self) -> None:
        if self._opened:
            cuda.release_cache()

    def close(self) -> None:
        for pool in (self._uploads, self._bodies, self._results, self._write_backs):
            pool.close()
        if self._opened and self._cap is not None:
            self.card.set_cap(self, None)
        self.release_cache()

    # Jobs for the threads.

    def _copy(self, copy: Copy, store: Store) -> None:
        try:
            streams = self._open()
            start = time.perf_counter()
            if copy.target == HOST:
                cuda.adopt(streams.copy_out.stream)
                store.replicas[self._device].write_back()
                store.changed()
            else:
                cuda.adopt(streams.copy_in.stream)
                store.replicas[self._device] = self._replicate(store)
                self._report_size(store)
        except Exception as error:
            _clear_frames(error)
            no_memory = is_gpu_out_of_memory(error)
            self._engine.report(self._copy_failed, copy, error, no_memory)
        else:
            self._engine.report(self._core.copied, copy, time.perf_counter() - start)

    def _stage(self, run: Run) -> None:
        flight = self._flights[run] = _Flight(Attempt(self._engine.calls[run.task], run))
        try:
            cuda.adopt(self._open().copy_in.stream)
            start = time.perf_counter()
            flight.attempt.stage()
        except Exception as error:
            self._give_up(run, error)
        else:
            self._engine.report(self._core.staged, run, time.perf_counter() - start)
        finally:
            del flight

    def _execute(self, first: Run) -> None:
        run: Run | None = first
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
            self._engine.report(self._core.finished, run, seconds, result_bytes)

    # Their parts. Tensors are held only by these frames and the flight, so both can be cleared.

    def _open(self) -> cuda.Streams:
        LIMITS.limit_this_thread(1)
        streams = self.card.streams()
        if not self._opened:
            self._opened = True
            if self._cap is not None:
                self.card.set_cap(self, self._cap)
            self._engine.post(self._engine.fleet.refresh)  # The context has taken its share.
        return streams

    def _replicate(self, store: Store) -> Mirror:
        arrays = store.moves_arrays
        rules = Rules(self.card.device, "move" if arrays else "share" if store.private else "copy")
        first = next(iter(store.whole.tensors), None)
        home = Rules(
            device_of(HOST) if first is None else first.device, lift=False, to_numpy=arrays
        )
        return Mirror(list(store.roots), rules, home, store.handoff)

    def _report_size(self, store: Store) -> None:
        """An update may have added gradients or optimiser state, or let some go."""
        replica = store.replicas[self._device]
        if store.is_one_array:
            return
        survey = Survey(replica.twins)
        replica.keep_only(survey.seen)
        size = survey.native.get(self.card.index, 0)
        if size != store.datum.size:
            self._engine.post(self._core.resized, store.datum, size, self._device)

    def _launch(self, run: Run) -> tuple[int, int | None]:
        call = self._engine.calls[run.task]
        if run not in self._flights:
            self._flights[run] = _Flight(Attempt(call, run))
        flight = self._flights[run]
        attempt = flight.attempt
        if run.task.cause is not None or not call.future._start():
            raise CancelledError
        stream = self._open().compute
        cuda.adopt(stream)
        # For tensors that the body captures, which the program made on the default stream.
        stream.wait_stream(torch.cuda.default_stream(self.card.device))
        if attempt.values is None:
            attempt.stage()
        flight.rollback = Rollback(attempt)
        if run.plan.measure:
            self.card.reset_peak()
            flight.baseline = self.card.usage().allocated
        flight.began = cuda.mark(stream, timed=True)
        result_bytes = attempt.execute().tensor_bytes
        if result_bytes:
            attempt.result = tree.substitute(attempt.result, _compact)
        flight.ended = cuda.mark(stream, timed=True)
        for store in attempt.resident:
            if attempt.layout.stores[store]:
                self._report_size(store)
        if flight.baseline is None:
            return result_bytes, None
        return result_bytes, max(0, self.card.usage().peak - flight.baseline)

    def _collect(self, run: Run) -> tuple[float, int]:
        flight = self._flights[run]
        assert flight.began is not None and flight.ended is not None
        cuda.adopt(self._open().copy_out.stream)
        flight.ended.synchronize()
        start = time.perf_counter()
        result_bytes = flight.attempt.deliver()
        kernels = flight.began.elapsed_time(flight.ended) / 1000
        return kernels + time.perf_counter() - start, result_bytes

    def _give_up(self, run: Run, error: BaseException) -> None:
        """Free all that a failed run holds, and undo it if it is to be tried again."""
        flight = self._flights.pop(run, None)
        no_memory = is_gpu_out_of_memory(error)
        wanted = requested_bytes(error)
        if no_memory and flight is not None and flight.baseline is not None and run.plan.alone:
            wanted += max(0, self.card.usage().allocated - flight.baseline)
        cause = error
        if flight is not None and flight.rollback is not None:
            try:
                cause = self._undo(flight, error) if no_memory else self._mend(flight, error)
            except Exception as second:
                _clear_frames(second)
                cause = self._lose(flight, error, f"undoing it failed too ({second})")
        _clear_frames(cause)
        del flight
        if no_memory:
            gc.collect()  # A reference cycle may hold the attempt's tensors.
            cuda.release_cache()  # cuBLAS and cuDNN allocate outside PyTorch's cache.
            self._engine.post(self._engine.fleet.refresh)
        if no_memory and cause is error:
            self._engine.report(self._core.out_of_memory, run, error, wanted)
        else:
            self._engine.report(self._core.failed, run, cause)

    def _undo(self, flight: _Flight, error: BaseException) -> BaseException:
        assert flight.rollback is not None
        self._mend(flight, error)
        if flight.rollback.obstacle:
            return self._lose(flight, error, flight.rollback.obstacle)
        flight.rollback.restore()
        for store in flight.attempt.resident:
            store.changed()
        return error

    def _mend(self, flight: _Flight, error: BaseException) -> BaseException:
        """Wait for the body's kernels, and repair the replicas that it should not have written."""
        attempt = flight.attempt
        try:
            cuda.mark(self.card.streams().compute).synchronize()
        except RuntimeError:
            return error  # The card itself has failed, and `error` says so.
        attempt.result = None
        _clear_frames(error)
        for store in attempt.spoiled:
            replica = store.replicas[self._device]
            if store.datum in attempt.run.plan.only_copies or replica.aliased:
                self._engine.post(self._core.damage, store.datum, error)
            else:
                replica.refresh()
                store.changed()
        return error

    def _lose(self, flight: _Flight, error: BaseException, reason: str) -> BaseException:
        attempt = flight.attempt
        definition = attempt.call.definition
        if not definition.options.updates:
            return TrimtabError(f"{definition.code.name}() failed with {error}, and {reason}")
        names = ", ".join(f"`{name}`" for name in sorted(definition.options.updates))
        lost = TrimtabError(
            f"{definition.code.name}() ran out of GPU memory while updating {names}, and cannot be"
            f" run again, because {reason}. The update may be half applied, so the data is damaged."
            " Declare the task's gpu_memory= to have room kept for it."
        )
        lost.__cause__ = error
        for store, writes in attempt.layout.stores.items():
            if writes:
                self._engine.post(self._core.damage, store.datum, lost)
        return lost

    def _copy_failed(self, copy: Copy, error: BaseException, no_memory: bool) -> None:
        self._engine.fleet.refresh()
        self._core.copy_failed(copy, error, no_memory=no_memory)


def _compact(leaf: Any, kind: str) -> Any:
    """A slice would keep all of its source alive while it waits to be copied out."""
    if kind is tree.TENSOR and leaf.is_cuda and is_dense(leaf):
        return leaf.clone() if leaf.nbytes != leaf.untyped_storage().nbytes() else leaf
    return leaf


def _clear_frames(error: BaseException) -> None:
    """Drop the local variables that a traceback holds. Its lines stay."""
    errors = [error]
    for each in errors:  # It grows on the way.
        traceback.clear_frames(each.__traceback__)
        related = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
        errors += [e for e in related if isinstance(e, BaseException) and e not in errors]
