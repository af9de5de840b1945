"""`Runtime`: a budget of cores and GPUs, and the threads that use it."""

import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import Any, Self, TypeVar

from trimtab import units
from trimtab.api import current
from trimtab.api.task import Task
from trimtab.calls.definition import PLAIN
from trimtab.errors import UsageError

R = TypeVar("R")


class Runtime(Executor):
    """Runs tasks on some of the machine's cores and GPUs.

    Inside `with` it is the runtime that tasks go to, and leaving waits for them. Without one, a
    default runtime with the whole machine starts on first use. Under `mpirun`, `srun` or
    `torchrun`, the defaults are the rank's share of its node.

    Args:
        cpus: The most threads that CPU tasks use together. It is lowered to what the process's
            affinity and cgroup quota allow, which is also the default.
        gpus: How many GPUs to use, or their indices. By default, all that are visible.
        gpu_memory: The most memory to use on each card, in bytes or as text such as "6GiB".
        trace: A file to record the run in, for `trimtab explain`. By default, `TRIMTAB_TRACE`.
    """

    _may_be_rank = True

    def __init__(
        self,
        cpus: int | None = None,
        gpus: int | Iterable[int] | None = None,
        gpu_memory: int | str | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        self._submitter = current.start(
            None if cpus is None else units.parse_count(cpus, "cpus", least=1),
            _parse_gpus(gpus),
            None if gpu_memory is None else units.parse_size(gpu_memory, "gpu_memory"),
            None if trace is None else units.parse_path(trace, "trace"),
            may_be_rank=self._may_be_rank,
        )
        # As with other executors, one that is dropped finishes its work and ends its threads.
        weakref.finalize(self, self._submitter.close, wait=False, cancel=False).atexit = False

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        """Run a task, or any other function on the CPU. Futures among the arguments are awaited."""
        if isinstance(fn, Task):
            return fn._submit(self._submitter, args, kwargs)
        return self._submitter.submit(PLAIN, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Once the others end, every handle's object is up to date."""
        if wait:
            current.close(self._submitter, cancel=cancel_futures)
        else:
            self._submitter.close(wait=False, cancel=cancel_futures)

    def __enter__(self) -> Self:
        try:
            current.enter(self._submitter)
        except KeyboardInterrupt:
            current.leave(self._submitter)
            raise
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        try:
            if isinstance(exc_val, KeyboardInterrupt):
                current.interrupt(self._submitter)
            else:
                self.shutdown()
        finally:
            try:
                current.leave(self._submitter)
            except KeyboardInterrupt:
                current.leave(self._submitter)  # Or later calls would meet a closed runtime.
                raise


def _parse_gpus(gpus: Any) -> int | list[int] | None:
    if gpus is None:
        return None
    if isinstance(gpus, str):
        raise UsageError(f"gpus={gpus!r} must be a count, or a list of indices such as [0, 2]")
    if not isinstance(gpus, Iterable):
        return units.parse_count(gpus, "gpus", least=0)
    return list(dict.fromkeys(units.parse_count(index, "a GPU index", least=0) for index in gpus))
