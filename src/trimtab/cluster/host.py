"""The runtime that a worker hosts for one `Cluster`."""

import asyncio
import functools
import logging
import os
import re
import socket
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from distributed import Reschedule, Scheduler, SchedulerPlugin, Worker, WorkerPlugin
from distributed.utils import sync

from trimtab.api.runtime import Runtime
from trimtab.backends.generators import watching
from trimtab.calls.definition import Definition, Function
from trimtab.cluster import generators, node
from trimtab.cluster.parcels import unpack_body
from trimtab.logs import log
from trimtab.runtime.submission import Submitter
from trimtab.trace import files

#: The Dask resource of workers that have a GPU. It is ample, as it only marks them.
GPU = "trimtab-gpu"
_AMPLE = 1 << 20

#: For how long a list of the workers is trusted.
FRESH_S = 1.0


class Host(WorkerPlugin):
    """Dask sets it up on every worker, also on those that join or restart later."""

    def __init__(self, name: str, gpu_memory: int | None, trace: str | None) -> None:
        #: Also that of its topic, and of its part of the scheduler's metadata.
        self.name = name
        self._gpu_memory, self._trace = gpu_memory, trace
        self._client_process = socket.gethostname(), os.getpid()

    async def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._seat = node.seat(str(worker.name))
        self._lock = threading.Lock()
        self._closed = False
        self._share: node.Share | None = None
        self._read_at = 0.0
        #: Its own runtime under None, and one for each other card that a task has insisted on.
        self._runtimes: dict[int | None, Runtime] = {}
        self._retired: list[Runtime] = []
        #: So that a body is examined, and compiled if it asks to be, once on each worker.
        self.body = functools.lru_cache(maxsize=256)(unpack_body)
        #: None if the worker is a thread of the program, whose generators those are.
        self.globals: generators.Globals | None = None
        if self._client_process != (socket.gethostname(), os.getpid()):
            self.globals = generators.Globals()
        await asyncio.to_thread(watching.start)
        self._relay = _Relay(self)
        log.addHandler(self._relay)
        if self._trace is not None:
            # With the pid, since a worker that restarts keeps its name.
            tag = re.sub(r"\W+", "-", f"{socket.gethostname()}-{worker.name}-{os.getpid()}")
            self._trace = str(files.tagged(Path(self._trace), tag))
            files.check(Path(self._trace))
        if self._seat["gpu"]:
            await worker.set_resources(**{GPU: _AMPLE})
        keys = [self.name, socket.gethostname(), worker.contact_address]
        await worker.scheduler.set_metadata(keys=keys, value=self._seat)

    async def teardown(self, worker: Worker) -> None:
        self._closed = True
        log.removeHandler(self._relay)
        await asyncio.to_thread(self._close)

    def tell(self, *event: Any) -> None:
        """Send the client a message. It arrives before the news that the task has ended."""
        self._worker.log_event(self.name, event)

    def submit(
        self, definition: Definition, body: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]:
        with self._lock:
            submitter = self._submitter(definition)
            return submitter.submit(definition, body, args, kwargs, blocking=True)

    def submitter(self, definition: Definition) -> Submitter:
        with self._lock:
            return self._submitter(definition)

    def _submitter(self, definition: Definition) -> Submitter:
        if self._closed:
            raise Reschedule
        share = self._current_share()
        on, card = definition.options.on, None
        if on.startswith("cuda:") and share.gpus is not None and int(on[5:]) not in share.gpus:
            card = int(on[5:]) if int(on[5:]) < len(self._seat["cards"]) else None
        if card not in self._runtimes:
            gpus = share.gpus if card is None else [card]
            self._runtimes[card] = _Hosted(share.cpus, gpus, self._gpu_memory, self._trace)
        return self._runtimes[card]._submitter

    def _current_share(self) -> node.Share:
        """When a neighbour comes or goes, a new runtime takes over from one that finishes."""
        if self._share is None or time.monotonic() - self._read_at > FRESH_S:
            try:
                share = node.divide(self._seat, sync(self._worker.loop, self._neighbours))
            except OSError as error:  # The worker has lost its scheduler, and will close.
                raise Reschedule from error
            self._read_at = time.monotonic()
            if share != self._share:
                self._share = share
                self._retire()
        return self._share

    async def _neighbours(self) -> list[node.Seat]:
        scheduler, me = self._worker.scheduler, self._worker.contact_address
        seats = await scheduler.get_metadata(keys=[self.name, socket.gethostname()], default={})
        living = await scheduler.ncores(workers=list(seats))
        return [self._seat, *(seats[address] for address in living if address != me)]

    def _retire(self) -> None:
        self._retired = [old for old in self._retired if not old._submitter.wait_closed(0)]
        while self._runtimes:
            self._retired.append(self._runtimes.popitem()[1])
            self._retired[-1].shutdown(wait=False)

    def _close(self) -> None:
        with self._lock:
            self._retire()
        for runtime in self._retired:
            runtime.shutdown()


class Janitor(SchedulerPlugin):
    """Clears up after a program that ends without closing its `Cluster`.

    Otherwise its runtimes would stay for as long as the workers do, and be set up on new ones.
    """

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self.name)
            scheduler.task_metadata.pop(self.name, None)
            if self.name in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


class _Hosted(Runtime):
    """Workers have divided their node already, also if `srun` or `mpirun` started them."""

    _may_be_rank = False


class _Relay(logging.Handler):
    """A split or a move to the CPU is news for the program, not for a worker's log."""

    def __init__(self, host: Host) -> None:
        super().__init__(logging.WARNING)
        self._host = host

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "relayed"):  # Workers may be threads of the client's process.
            self._host.tell("log", record.levelno, record.getMessage())
