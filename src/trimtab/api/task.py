"""The `task` decorator, and what it makes of a function."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from trimtab.api import checking, current, mapping
from trimtab.api.remote import Remote
from trimtab.calls.definition import Code, Definition
from trimtab.errors import UsageError
from trimtab.runtime.estimate import Estimate, estimate
from trimtab.runtime.submission import Submitter
from trimtab.values import models

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
F = TypeVar("F", bound=Callable[..., Any])

Binding = Literal["instance", "class"] | None

_COMPILER = "torch._dynamo"
_UNCOMPILED: dict[Callable[..., Any], Callable[..., Any]] = {}


class TaskOptions(TypedDict, total=False):
    updates: str | Iterable[str] | None
    accumulates: str | Iterable[str] | None
    split: str | Iterable[str] | Mapping[str, int] | None
    combine: Literal["concat", "sum", "mean"] | Callable[[list[Any]], Any]
    on: str
    gpu_memory: int | str | None
    cpus: int | None
    wait: float | str | None
    page: bool
    halo: int
    periodic: bool


class Task(Generic[P, R]):
    """A function that runs wherever it is fastest and fits. Make one with `trimtab.task`."""

    __name__: str
    __qualname__: str
    #: The plain function.
    __wrapped__: Callable[P, R]

    def __init__(
        self, definition: Definition, bound: tuple[Any, ...] = (), binds: Binding = None
    ) -> None:
        # Not the function's own attributes: a module's would hide the methods here.
        functools.update_wrapper(self, definition.code.function, updated=())
        del self.__wrapped__
        self._definition = definition
        #: The instance or class, when this is a method of one.
        self._bound = bound
        self._binds = binds

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the task, wait, and return its result."""
        return _uncompiled(Task._call)(self, args, kwargs)  # type: ignore[no-any-return]

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[R]:
        """Start the task. Arguments may be futures and handles, at any depth of containers."""
        if _COMPILER in sys.modules:
            return _uncompiled(Task._submit)(self, None, args, kwargs)  # type: ignore[no-any-return]
        definition = self._definition
        return current.target().submit(definition, definition.code.cpu, self._bound + args, kwargs)

    def map(self, items: Iterable[Any], /, **fixed: Any) -> Iterator[R]:
        """Run the task on each item, lazily, and yield the results in order.

        Each item fills the one parameter that `fixed` does not name. What `fixed` holds is
        uploaded once, however many items there are.
        """
        return mapping.start(current.target(), self._definition, self._bound, items, fixed)

    def iterate(self, steps: int, /, *args: Any, **kwargs: Any) -> None:
        """The same as that many blocking calls of a task that updates its split arguments.

        Arrays that fit on the cards stay there. Others get several steps for each trip.
        """
        from trimtab.api.iteration import driver  # It loads the checkpoints' modules.

        iterate = _uncompiled(driver.iterate)
        iterate(current.target(), self._definition, steps, self._bound + args, kwargs)

    def estimate(self, /, *args: Any, **kwargs: Any) -> Estimate:
        """What a call would need, and where it would run now. Nothing real is run or changed."""
        target = current.target()
        if isinstance(target, Remote):
            return target.estimate(self._definition, self._bound + args, kwargs)
        return estimate(target, self._definition, self._bound + args, kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """For tests: run a call whole and in pieces, on copies, and raise if they differ.

        PyTorch's random draws are neutralised. Passing proves nothing of other arguments.
        """
        checking.check(current.target(), self._definition, self._bound + args, kwargs)

    def options(self, **options: Unpack[TaskOptions]) -> Task[P, R]:
        """The same task, with some options changed."""
        changed = Definition(self._definition.code, {**self._definition.given, **options})
        return Task(changed, self._bound, self._binds)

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

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Task[Concatenate[S, Q], R], instance: S, owner: type | None = None
    ) -> Task[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self._binds == "class":
            instance = owner or type(instance)
        if instance is None or self._binds is None:
            return self
        return Task(self._definition, (instance,))

    def __eq__(self, other: object) -> bool:
        """As with methods, each access makes a new one."""
        return isinstance(other, Task) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> Any:
        """By name, as a function is, unless cloudpickle would have copied the function."""
        if self._definition.code.named_task() is self and not may_be_copied(self.__module__):
            return self.__qualname__
        return object.__new__, (Task,), vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # Looked up late, since a task may be unpickled before the function that refers to it.
            if name != "__wrapped__":
                raise AttributeError(f"a task has no attribute {name!r}")
            function = self._definition.code.function
            return types.MethodType(function, *self._bound) if self._bound else function

    def __dask_tokenize__(self) -> Any:
        """Part by part, since a pickle of the whole depends on which equal texts are one object."""
        from dask.tokenize import normalize_token

        code = self._definition.code
        by_name = code.named_task() is not None and not may_be_copied(self.__module__)
        bodies = code if by_name else (code.function, code.cpu, code.cuda)
        options = self._definition.options
        # Dask sorts a dict, but the first of `split` gives the results' axis.
        settings = {**vars(options), "updates": sorted(options.updates)}
        settings["split"] = list(options.split.items())
        return normalize_token(("task", bodies, settings, self._bound))

    def __repr__(self) -> str:
        return f"<trimtab task {self._definition.code.name}>"

    def _identity(self) -> tuple[int, ...]:
        return id(self._definition), *map(id, self._bound)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return current.target().call(self._definition, self._bound + args, kwargs)

    def _submit(
        self, target: Submitter | Remote | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[R]:
        definition, target = self._definition, target or current.target()
        return target.submit(definition, definition.code.cpu, self._bound + args, kwargs)


class _Forward:
    """Calls a module, hooks and all. It has the name of its class, and `forward`'s parameters."""

    def __init__(self, cls: type) -> None:
        self.__name__, self.__qualname__ = cls.__name__, cls.__qualname__
        self.__module__, self.__doc__ = cls.__module__, cls.__doc__
        self._cls = cls

    @property
    def __wrapped__(self) -> Any:
        forward = inspect.getattr_static(self._cls, "forward")
        return forward if inspect.isfunction(forward) else self._cls.__call__

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> _Decorator: ...
def task(function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
    """Make a function a task. Its body may run more than once; only `updates` happen exactly once.

    Given a module, or a method of one such as `model.generate`, the module is the argument `self`.

    Args:
        updates: The parameters that are written in place.
        accumulates: The parameters that are only added to, in place. Such calls on a handle may
            run in any order and at once, each on the handle's array or on a partial sum.
        split: The parameters whose rows are independent, as names or `{name: axis}`. A call that
            does not fit on a GPU is cut along them.
        combine: How the results of pieces are joined: "concat", "sum", "mean", or a function of
            the list of parts.
        on: "any", "cpu", "cuda:N", or "gpu", which never uses the CPU.
        gpu_memory: The working memory that a call needs, if it is known.
        cpus: The threads that a run on the CPU gets.
        wait: The longest wait for GPU memory that other processes hold.
        page: False keeps a call that does not fit on a GPU from being paged to host memory.
        halo: A row depends on this many rows on each side of it. Pieces get those too, and only
            their own rows are kept.
        periodic: The halo wraps around, so the first row follows the last.
    """

    def decorate(function: Any) -> Task[..., Any]:
        if isinstance(function, Task):
            return function.options(**options)
        if models.is_module(function):
            return Task(Definition(Code(_Forward(type(function))), options), (function,))
        if inspect.ismethod(function) and models.is_module(function.__self__):
            # Only arguments move, so the module becomes one.
            code = Code(_checked(function.__func__))
            return Task(Definition(code, options), (function.__self__,))
        binds = _binding(function)
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        return Task(Definition(Code(_checked(function)), options), (), binds)

    return decorate if function is None else decorate(function)


def _binding(function: Any) -> Binding:
    """What `function` would get as its first argument, if it were an attribute of a class."""
    if isinstance(function, classmethod):
        return "class"
    is_complete = isinstance(function, staticmethod | types.MethodType | functools.partial)
    return "instance" if hasattr(type(function), "__get__") and not is_complete else None


def may_be_copied(module: str) -> bool:
    """Whether cloudpickle sends what this module defines by value, and not by name."""
    cloudpickle = sys.modules.get("cloudpickle")
    packages = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return any(f"{module}.".startswith(f"{package}.") for package in ("__main__", *packages))


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile`, if it is at work on the caller, from compiling the runtime too."""
    if _COMPILER not in sys.modules:
        return function
    if function not in _UNCOMPILED:
        _UNCOMPILED[function] = sys.modules["torch"].compiler.disable(function)
    return _UNCOMPILED[function]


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
