"""Submits a plan's tasks to a runtime, each with its dependencies, and waits for them."""

import concurrent.futures
import contextvars
import re
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future
from contextlib import suppress
from types import MethodType
from typing import Any

from dask.typing import Key
from dask.utils import key_split

from trimtab.calls.context import RUNNING
from trimtab.calls.definition import PLAIN, Code, Definition
from trimtab.core.model import ON_HOST, Quota, Work
from trimtab.dask import collector
from trimtab.dask.plan import Plan
from trimtab.dask.results import Results
from trimtab.runtime.submission import Submitter

#: Tasks are submitted a batch at a time, and up to two batches ahead. That is far enough to keep
#: every core busy, and bounds the runtime's memory for a graph of any size.
_BATCH = 4096

#: What a key has before its token. Keys are many and these are few, so names are kept by them.
_HEAD = re.compile(r"[^-]*(?:-[^\W\d]+\b)*")
#: A graph made by hand may have another name for every task.
_MOST_NAMES = 1024

#: The computation that the running task belongs to.
_ENCLOSING: contextvars.ContextVar["Computation | None"] = contextvars.ContextVar(
    "trimtab.dask", default=None
)


class Computation:
    def __init__(self, submitter: Submitter, plan: Plan, results: Results, workers: int) -> None:
        self._submitter = submitter
        self._plan = plan
        self._results = results
        self._work = Work(ON_HOST, quota=Quota(workers))
        self._enclosing = _ENCLOSING.get()
        self._definitions: dict[str, Definition] = {}
        #: For each task, its uses by tasks not yet submitted; and its future, while it has any.
        self._uses = plan.count_uses()
        self._futures: dict[int, Future[None]] = {}
        #: For each batch that may be unfinished: its futures, and those of them whose results
        #: are needed beyond it.
        self._batches: deque[tuple[list[Future[None]], list[Future[None]]]] = deque()
        #: No more bodies may start.
        self._stopped = False
        #: Done when a body has raised. It is then in `_failures`, with its future.
        self._alarm: Future[None] = Future()
        self._failures: list[tuple[Callable[[], None], Future[None]]] = []

    def run(self, *, rerun: bool) -> None:
        """Returns when every task has run. Raises as soon as one has failed."""
        order, context = self._plan.order, contextvars.copy_context()
        context.run(_ENCLOSING.set, self)
        try:
            for start in range(0, len(order), _BATCH):
                with collector.paused():
                    context.run(self._submit_batch, order[start : start + _BATCH])
                if start:
                    self._await_batch()
                self._raise_failure(rerun=rerun)
            if order:
                self._await_batch()
                self._raise_failure(rerun=rerun)
        except BaseException as error:
            self._cancel()
            if isinstance(error, KeyboardInterrupt):
                self._submitter.note_interrupt()
            raise

    def _submit_batch(self, tasks: list[int]) -> None:
        plan, results, futures, uses = self._plan, self._results, self._futures, self._uses
        submit, execute, work = self._submitter.submit, self._execute, self._work
        batch: list[Future[None]] = []
        ends: list[Future[None]] = []
        self._batches.append((batch, ends))
        for task in tasks:
            if self._failures:
                return
            producers = plan.inputs[task]
            inputs = tuple(map(futures.__getitem__, producers))
            body = results.body(task)
            if body is None:
                future = inputs[0]
            else:
                definition = self._definition(plan.keys[task])
                # As `partial` would, with one object for the collector to walk instead of three.
                future = submit(definition, MethodType(execute, body), inputs, {}, work=work)
                batch.append(future)
            futures[task] = future
            for producer in producers:
                uses[producer] -= 1
                if not uses[producer]:
                    del futures[producer]
                    results.let_go(producer)
        ends += [futures[task] for task in tasks if uses[task]]

    def _definition(self, key: Key) -> Definition:
        """Gives the task the name that Dask's diagnostics show for it."""
        first: Any = key[0] if type(key) is tuple and key else key
        match = _HEAD.match(first) if isinstance(first, str) else None
        head, definitions = match[0] if match else "", self._definitions
        if head not in definitions and len(definitions) >= _MOST_NAMES:
            head = ""
        if head not in definitions:
            code = Code(PLAIN.code.function)
            code.name = key_split(head) if head else "dask"
            definitions[head] = Definition(code, PLAIN.given, checked=False)
        return definitions[head]

    def _execute(self, body: Callable[[], None], *_inputs: None) -> None:
        """Runs on a worker."""
        if self._stopped:
            raise CancelledError
        try:
            if self._enclosing is not None and self._enclosing._is_abandoned():
                raise CancelledError
            body()
        except BaseException:
            if not self._stopped:
                assert RUNNING.call is not None
                self._failures.append((body, RUNNING.call.future))
                self._stopped = True
                with suppress(concurrent.futures.InvalidStateError):  # Two failed at once.
                    self._alarm.set_result(None)
            raise

    def _is_abandoned(self) -> bool:
        return self._stopped or (self._enclosing is not None and self._enclosing._is_abandoned())

    def _await_batch(self) -> None:
        """Wait for the oldest batch, or for a failure anywhere."""
        batch, ends = self._batches[0]
        if RUNNING.call is not None or threading.current_thread() is threading.main_thread():
            # The others end before these do. Going from the last saves waking for each.
            awaited = ends[::-1]
        else:
            # This thread may belong to a task that holds the last core. The runtime then starts
            # only what is ready and awaited.
            awaited = batch
        for future in awaited:
            try:
                error = future.exception(timeout=0)  # This tells the runtime that it is awaited.
            except TimeoutError:
                concurrent.futures.wait([future, self._alarm], return_when=FIRST_COMPLETED)
                error = None if self._failures else future.exception()
            if self._failures:
                return
            if error is not None:
                raise error  # It is the runtime's, which has been shut down or has broken.
        self._batches.popleft()

    def _raise_failure(self, *, rerun: bool) -> None:
        if self._failures:
            self._failures[0][1].exception()  # Until then, its worker adds to the traceback.
            if rerun:
                self._failures[0][0]()
            self._failures[0][1].result()

    def _cancel(self) -> None:
        """Also drops the futures, which would be in a cycle with the traceback."""
        self._stopped = True
        self._failures.clear()
        self._futures.clear()
        while self._batches:
            for future in self._batches.pop()[0]:
                future.cancel()
