"""The `task` decorator, and what it makes of a function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from trimtab.api import current, mapping
from trimtab.errors import UsageError
from trimtab.runtime.definition import Code, Definition
from trimtab.runtime.estimating import Estimate, estimate
from trimtab.runtime.submission import Submitter

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class TaskOptions(TypedDict, total=False):
    updates: str | Iterable[str] | None
    split: str | Iterable[str] | Mapping[str, int] | None
    combine: Literal["concat", "sum", "mean"] | Callable[[list[Any]], Any]
    on: str
    gpu_memory: int | str | None
    cpus: int | None
    wait: float | str | None


class Task(Generic[R]):
    """A function that runs wherever it is fastest and fits. Make one with `trimtab.task`."""

    def __init__(self, definition: Definition, bound: tuple[Any, ...] = ()) -> None:
        # Not the function's own attributes: a module's would hide the methods here.
        functools.update_wrapper(self, definition.code.function, updated=())
        self._definition = definition
        #: The instance, when this is a method.
        self._bound = bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """Run the task, wait, and return its result."""
        submitter, definition = current.get(), self._definition
        future = submitter.submit(
            definition, definition.code.cpu, self._bound + args, kwargs, blocking=True
        )
        try:
            return future.result()  # type: ignore[no-any-return]
        except BaseException:
            if not future.done() and not future.cancel():  # The wait was interrupted.
                submitter.abort(future._task, CancelledError())
                submitter.note_interrupt()
            raise
        finally:
            del future

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[R]:
        """Start the task. Arguments may be futures and handles, at any depth of containers."""
        definition = self._definition
        return current.get().submit(definition, definition.code.cpu, self._bound + args, kwargs)

    def map(self, items: Iterable[Any], /, **fixed: Any) -> Iterator[R]:
        """Run the task on each item, lazily, and yield the results in order.

        Each item fills the one parameter that `fixed` does not name. What `fixed` holds is
        uploaded once, however many items there are.
        """
        return mapping.start(current.get(), self._definition, self._bound, items, fixed)

    def estimate(self, /, *args: Any, **kwargs: Any) -> Estimate:
        """What a call would need, and where it would run now. Nothing real is run or changed."""
        return estimate(current.get(), self._definition, self._bound + args, kwargs)

    def options(self, **options: Unpack[TaskOptions]) -> Task[R]:
        """The same task, with some options changed."""
        definition = self._definition
        return Task(Definition(definition.code, {**definition.given, **options}), self._bound)

    def variant(self, device: Literal["cuda", "cpu"]) -> Callable[[F], F]:
        """A decorator that gives the task another body for one kind of device.

        A "cuda" variant receives NumPy arguments as CUDA tensors.
        """
        if device not in ("cuda", "cpu"):
            raise UsageError(
                f"variant({device!r}) names no kind of device; write"
                f" @{self._definition.code.name}.variant('cuda')"
            )

        def register(function: F) -> F:
            self._definition.code.add_variant(device, _checked(function))
            return function

        return register

    def __get__(self, instance: Any, owner: type | None = None) -> Task[R]:
        if instance is None or self._bound:
            return self
        return Task(self._definition, (instance,))

    def __reduce__(self) -> Any:
        """By name, as a function is, where the name leads to this task."""
        definition = self._definition
        if self._bound:
            return Task.__get__, (Task(definition), *self._bound)
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        if isinstance(found, Task) and found._definition.code is definition.code:
            return functools.partial(Task.options, **definition.given), (found,)
        return _rebuild, (
            definition.code.function,
            definition.code.cpu,
            definition.code.cuda,
            definition.given,
        )

    def __repr__(self) -> str:
        return f"<trimtab task {self._definition.code.name}>"

    def _submit(
        self, submitter: Submitter, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[R]:
        definition = self._definition
        return submitter.submit(definition, definition.code.cpu, self._bound + args, kwargs)


@overload
def task(function: Callable[..., R], /, **options: Unpack[TaskOptions]) -> Task[R]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[..., R]], Task[R]]: ...
def task(
    function: Callable[..., R] | None = None, /, **options: Unpack[TaskOptions]
) -> Task[R] | Callable[[Callable[..., R]], Task[R]]:
    """Make a function a task. Its body may run more than once; only `updates` happen exactly once.

    Args:
        updates: The parameters that are written in place.
        split: The parameters whose rows are independent, as names or `{name: axis}`. A call that
            does not fit on a GPU is cut along them.
        combine: How the results of pieces are joined: "concat", "sum", "mean", or a function of
            the list of parts.
        on: "any", "cpu", "cuda:N", or "gpu", which never uses the CPU.
        gpu_memory: The working memory that a call needs, if it is known.
        cpus: The threads that a run on the CPU gets.
        wait: The longest wait for GPU memory that other processes hold.
    """

    def decorate(function: Callable[..., R]) -> Task[R]:
        if isinstance(function, Task):
            return function.options(**options)
        return Task(Definition(Code(_checked(function)), options))

    return decorate if function is None else decorate(function)


def _rebuild(function: Any, cpu: Any, cuda: Any, options: dict[str, Any]) -> Task[Any]:
    code = Code(function)
    code.cpu, code.cuda = cpu, cuda
    return Task(Definition(code, options))


def _checked(function: F) -> F:
    if not callable(function):
        raise UsageError(
            f"a task is made from a function, not from {function!r}; give options by name, as in"
            " @tt.task(split='batch')"
        )
    body = inspect.unwrap(function)
    deferred = (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
    )
    if any(test(function) and test(body) for test in deferred):
        raise UsageError(
            f"{body.__name__}() is a generator or coroutine, whose body would run after the task"
            " had ended; return its values instead, and use task.map() for a stream of them"
        )
    return function
