"""Records what a runtime does in a trace. Two threads sample the machine and write to the disk."""

from __future__ import annotations

import os
import shlex
import sys
import threading
import time
import zlib
from collections.abc import Callable, Container
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Any

from trimtab import reporting
from trimtab.backends import registry
from trimtab.backends.base import Card, Usage
from trimtab.calls.call import Call
from trimtab.calls.definition import PLAIN
from trimtab.calls.future import Future
from trimtab.core.commands import Command, Detour, Drop, Refuse
from trimtab.core.model import HOST, ONLY, Run, Task, Work
from trimtab.devices import errors, nvml, system
from trimtab.lanes.base import Copied, Failed, Finished, OutOfMemory, Setback
from trimtab.trace.recorder import FLUSH_S, MOST_CELLS, Recorder, clock
from trimtab.trace.sampler import Sampler
from trimtab.trace.schema import UNKNOWN, WAIT, Header, Setup
from trimtab.values import introspect
from trimtab.values.halos import Halo

#: A run on the CPU that is shorter than this has only its times recorded.
_BRIEF_NS = 500_000
#: This much of a text goes into the digest of a call's arguments.
_DIGESTED = 200


class Worker:
    """What is kept for a thread that runs bodies."""

    __slots__ = ("cpu", "number", "shape", "unread", "work")

    def __init__(self, number: int) -> None:
        self.number = number
        #: Its CPU time, and how long it has worked since that was read. Reading it at every run
        #: would cost a system call.
        self.cpu, self.unread = time.thread_time_ns(), 0
        #: The work of its last brief run, which the next is likely to share, and its shape's text.
        self.work: Work | None = None
        self.shape = 0


class Recording(Recorder):
    def __init__(
        self, path: Path, cores: int, cap: int | None, gpus: Callable[[], Container[int]]
    ) -> None:
        """`gpus` gives the devices that the runtime has found so far."""
        header = Header(source="runtime", cores=cores, job=reporting.job_id())
        header.program = shlex.join(map(str, sys.argv))
        header.setup = Setup(most_cpus=system.cpu_budget(), gpu_memory=cap or 0)
        super().__init__(path, header)
        self._devices = gpus
        #: The room last recorded for each of them.
        self._rooms: dict[int, int] = {}
        self._tasks, self._inputs = self.tables["tasks"], self.tables["inputs"]
        self._uses, self._brief = self.tables["uses"], self.tables["brief_runs"]
        self._local = threading.local()
        self._next_worker = count().__next__
        #: The last sample of each card.
        self._usages: dict[int, Usage] = {}
        #: The unfinished merges of sums, each with when it was submitted, and its parent.
        self._merges: dict[Task, tuple[int, int]] = {}
        self._sampler = Sampler(self, system.cores())
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=job, name=f"trimtab-trace-{name}", daemon=True)
            for name, job in (("samples", self._keep_sampling), ("file", self._keep_writing))
        ]
        self._sample(UNKNOWN)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()
        self._sampler.ignored = {thread.native_id for thread in self._threads}

    def stop(self) -> None:
        self._stopped.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._sample(UNKNOWN)
        self.close()

    def worker(self) -> Worker:
        """For the calling thread."""
        try:
            worker: Worker = self._local.worker
        except AttributeError:
            worker = self._local.worker = Worker(self._next_worker())
        return worker

    # These two run for every task, so they fill the tables themselves.

    def submitted(self, call: Call, task: Task) -> None:
        if task.sums and task.sums[0].merge is task:
            self._merges[task] = clock(), 0 if task.parent is None else task.parent.task.order
            return
        tasks, inputs, uses, order = self._tasks, self._inputs, self._uses, task.order
        if len(tasks) >= MOST_CELLS or len(inputs) >= MOST_CELLS or len(uses) >= MOST_CELLS:
            self.dropped += 1 + len(task.inputs) + len(task.uses)
            return
        if call.definition is not PLAIN and task.work.devices:
            text = call.definition.code.name
        else:
            text = introspect.name_of(call.function) if task.work.devices else WAIT
        name = self.numbers.get(text) or self.text(text)
        tasks += (order, name, clock(), 0 if task.parent is None else task.parent.task.order)
        for producer in task.inputs:
            inputs += (order, producer.order)
        for use in task.uses:
            # Contributions are in no order among themselves, as readers are.
            writes = use.writes and not (task.sums and use.datum.sum in task.sums)
            uses += (order, use.datum.number, +writes, use.datum.size)

    def ran_on_cpu(
        self, call: Call, run: Run, worker: Worker, start: int, outcome: Finished | Setback | float
    ) -> None:
        end, task = clock(), run.task
        is_ok = not isinstance(outcome, Setback)
        if end - start < _BRIEF_NS and is_ok and task.why is ONLY and task.progress is None:
            brief = self._brief
            if len(brief) < MOST_CELLS:
                if (work := task.work) is not worker.work:
                    family, worker.work = work.family, work
                    worker.shape = 0 if family is None else self.text(family.name + work.shape)
                brief += (task.order, worker.number, start, end, worker.shape)
            else:
                self.dropped += 1
            worker.unread += end - start
            return
        before, worker.cpu = worker.cpu, time.thread_time_ns()
        cpu = worker.cpu - before if worker.unread * 10 < end - start else UNKNOWN
        worker.unread = 0
        word = "ok" if is_ok else "failed" if isinstance(outcome, Failed) else "redone"
        result_bytes = outcome.result_bytes if isinstance(outcome, Finished) else 0
        self.ran(call, run, worker.number, (start, end), word, cpu, 0, result_bytes)

    def retired(self, call: Call, task: Task) -> None:
        if self._merges and task in self._merges:  # Only now is its place among the tasks known.
            name = self.text(call.definition.code.name if task.work.devices else WAIT)
            self.add("tasks", task.order, name, *self._merges.pop(task))
            for store in call.layout.stores:
                self.add("uses", task.order, store.datum.number, 1, store.datum.size)
        if task.cause or not task.work.devices:
            self.now("failed" if task.cause else "returned", task.order)

    def ran_on_gpu(self, call: Call, finished: Finished, room: int) -> None:
        run, device = finished.run, finished.run.device
        if (timing := finished.timing) is None:
            return
        if room != self._rooms.get(device, 0):
            self._rooms[device] = room
            self.now("room", 0, device, 0, room)
        if timing.upload is not None:
            self.add("copies", 0, HOST, device, *timing.upload, run.plan.upload_bytes)
        sizes = timing.working_bytes, finished.result_bytes
        self.ran(call, run, 0, timing.kernels, "ok", timing.cpu, *sizes)
        if run.task.work.rows > 1:
            self._piece(call, run, timing.kernels)
        if (paged := timing.paged) is not None:
            self.paged(
                *(*timing.kernels, run.task.order, device),
                uploaded=paged.uploaded,
                downloaded=paged.downloaded,
                seconds_lost=paged.seconds_lost,
                peak_out=paged.peak_out,
                needed=paged.needed,
                on_cpu=paged.on_cpu,
            )
        if timing.download is not None:
            self.add("copies", 0, device, HOST, *timing.download, timing.download_bytes)

    def _piece(self, call: Call, run: Run, span: tuple[int, int]) -> None:
        options, work = call.definition.options, run.task.work
        iterable = not options.updates.isdisjoint(options.split)
        if work.halo or iterable:
            own = slice(run.start, run.start + run.rows)
            window = Halo(work.halo, work.rows, options.periodic).window(own)
            rows = run.rows, window.stop - window.start - run.rows
            self.add("pieces", run.task.order, run.device, *span, *rows, +iterable)

    def failed_on_gpu(self, call: Call, setback: Setback) -> None:
        """By the host's clock, since the run's last event was never recorded."""
        run, word = setback.run, "failed" if isinstance(setback, Failed) else "redone"
        is_oom = isinstance(setback, OutOfMemory)
        self.ran(call, run, 0, setback.span, "oom" if is_oom else word)
        if isinstance(setback, OutOfMemory):
            self.now("oom", run.task.order, run.device, setback.wanted, run.plan.room)
            if (free := errors.free_bytes(setback.error)) is not None:
                asked = errors.requested_bytes(setback.error)
                self.now("free", run.task.order, run.device, asked, free)

    def copied(self, copied: Copied) -> None:
        copy, datum = copied.copy, copied.copy.datum
        if copied.span is not None:
            nbytes = datum.size_on(copy.source or copy.target)
            self.add("copies", datum.number, copy.source, copy.target, *copied.span, nbytes)

    def ran(
        self,
        call: Call,
        run: Run,
        worker: int,
        span: tuple[int, int],
        outcome: str,
        cpu: int = UNKNOWN,
        working_bytes: int = 0,
        result_bytes: int = 0,
    ) -> None:
        task, work = run.task, run.task.work
        shape, nbytes = work.point(run.rows)
        digest = hash(tuple([_essence(value) for value in call.values]))
        self.add(
            "runs",
            *(task.order, worker, *span, run.device, self.text(outcome), self.text(run.why)),
            *(+work.movable, run.threads, cpu),
            0 if work.family is None else self.text(work.family.name + shape),
            1 + digest % ((1 << 31) - 1),
            nbytes,
            run.plan.upload_bytes,
            working_bytes,
            result_bytes,
        )

    def carried_out(self, command: Command) -> None:
        match command:
            case Drop(datum, device, evicted):
                self.add("drops", datum.number, device, clock(), datum.size_on(device), +evicted)
            case Detour(task, how, device, needed, room):
                self.now(how, task.order, device, needed, room)
            case Refuse(task, device, needed, room):
                self.now("refused", task.order, device, needed, room)

    def now(self, kind: str, task: int = 0, device: int = 0, *sizes: int) -> None:
        self.event(kind, now := clock(), now, task, device, *sizes)

    def _keep_writing(self) -> None:
        while not self._stopped.wait(FLUSH_S):
            self.flush()

    def _keep_sampling(self) -> None:
        spent = 0.0
        while True:
            before, spent = spent, time.thread_time()
            pause = self._sampler.pause(spent - before)
            due = clock() + int(pause * 1e9)
            if self._stopped.wait(pause):
                return
            self._sample(max(0, clock() - due))

    def _sample(self, late: int) -> None:
        self._sampler.sample_self(late)
        # The program may use cards by itself, outside any task.
        if registry.cuda_has_started():
            backend = registry.gpu()
            for card in map(backend.card, range(backend.count())):
                if card.lost is None:
                    self._sample_card(card)

    def _sample_card(self, card: Card) -> None:
        device, usage = card.number, card.usage()
        if (before := self._usages.get(device)) is None:
            if not usage.reserved and device not in self._devices():
                return
            self.add_gpu(device, card.name, card.total)
        elif usage.frees > before.frees and usage.shortages > before.shortages:
            self.now("cache-flushed", device=device)
        elif usage.releases > before.releases:
            self.now("cache-returned", device=device)
        self._usages[device] = usage
        outside = sum(holder.nbytes for holder in card.other_holders())
        own = [holder.nbytes for holder in nvml.holders(card.uuid) if holder.pid == os.getpid()]
        use = nvml.utilisation(card.uuid)
        self.add(
            "gpu_samples",
            *(device, clock(), UNKNOWN if use is None else round(use * 100)),
            *(usage.allocated, usage.reserved - usage.allocated, max([usage.reserved, *own])),
            *(outside, usage.frees),
        )


def _essence(value: Any) -> int:
    """What may set a call's work, other than its arrays' shapes. It is the same in any process."""
    if type(value) is Future:
        value = value._result
    if issubclass(type(value), Enum):
        value = value._name_
    if type(value) is str:
        return zlib.crc32(value[:_DIGESTED].encode(errors="replace")) + len(value)
    if type(value) in (int, float, bool):
        return hash(value) if value == value else 0  # NaN's hash is its address.
    return len(value) if type(value) in (list, tuple, dict, set, bytes) else 0
