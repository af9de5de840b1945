"""`Task.estimate`: what a call would need, from measurements, a trace or its declaration."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from trimtab.backends.base import device_name
from trimtab.calls.call import Call
from trimtab.calls.definition import Definition
from trimtab.calls.grids import Window
from trimtab.core import estimates
from trimtab.core.model import HOST, ON_HOST
from trimtab.lanes import peak
from trimtab.runtime.engine import Engine
from trimtab.runtime.submission import Submitter
from trimtab.runtime.windows import tile_for
from trimtab.values import arrays, tree

Source = Literal["measured", "traced", "declared", "unknown"]

T = TypeVar("T")

#: A measurement of another size is believed if a trace of this one is this close to it.
_AGREEMENT = 0.1
#: PyTorch's allocator rounds every tensor up to this.
_GRANULE = 512


@dataclass(frozen=True, repr=False)
class Estimate:
    #: The GPU memory of the whole call at its peak: arguments, results and working memory.
    peak_bytes: int | None
    #: Whether some GPU that it may use has room for the whole call now; None if that is unknown.
    fits: bool | None
    #: Where it would run now, in pieces if need be; None if nowhere.
    device: str | None
    #: How long it would take there, copies included; None if that has not been measured.
    seconds: float | None
    #: Where `peak_bytes` comes from.
    source: Source

    @property
    def how(self) -> estimates.How | None:
        """The way that it would run; None if there is none.

        It is no field, since programs unpack the five.
        """
        return vars(self).get("how")

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"Estimate({', '.join(parts)})"

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        """Earlier versions pickled a list."""
        names = (field.name for field in fields(self))
        vars(self).update(state if isinstance(state, dict) else zip(names, state, strict=True))


def estimate(
    submitter: Submitter, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Estimate:
    def result(leaf: Any, kind: str) -> Any:
        if kind is tree.HANDLE and type(leaf._object) is Window:
            return tile_for(definition, leaf._object)
        return leaf.result() if kind is tree.FUTURE else leaf

    values = tree.substitute((*args, *kwargs.values()), result)
    engine, call = submitter.engine, submitter.examine(definition, values, tuple(kwargs))
    task, core = call.task, engine.core
    arguments = _argument_bytes(call)
    measured = in_step(engine, lambda: estimates.measured(core, task))
    traced = None
    if measured is None or not measured.firm:
        gpus = [device for device in engine.fleet.lanes if task.work.devices >> device & 1]
        traced = peak.trace(call, gpus[0] if gpus else HOST, is_alone=engine.is_alone(call))
    working, source = _weigh_evidence(measured, traced, definition.options.gpu_memory, arguments)

    def place() -> Any:
        if traced is not None and task.work.devices != ON_HOST:
            estimates.note_trace(task, traced)  # So that the call itself need not fail to find out.
        return estimates.place(core, task, working or 0, time.monotonic())

    fits, offer, how = in_step(engine, place)
    if task.cause is not None:
        offer = how = None
    found = Estimate(
        peak_bytes=None if working is None else arguments + working,
        fits=None if fits and working is None else fits,
        device=None if offer is None else device_name(offer.device),
        seconds=None if offer is None or offer.body is None else offer.seconds,
        source=source,
    )
    vars(found)["how"] = how
    return found


def _weigh_evidence(
    measured: estimates.Measured | None, traced: int | None, declared: int, arguments: int
) -> tuple[int | None, Source]:
    if measured is not None:
        if traced is None or abs(traced - measured.nbytes) <= _AGREEMENT * (arguments + traced) / 2:
            return measured.nbytes, "measured"
        if measured.same_size:
            # The call that was measured made state, such as Adam's, that this one starts with.
            return min(measured.nbytes, traced), "measured"
    if declared and declared >= (traced or 0):
        return declared, "declared"
    return (None, "unknown") if traced is None else (traced, "traced")


def _argument_bytes(call: Call) -> int:
    variant = call.definition.code.cuda is not None
    leaves = {
        id(leaf): arrays.of(leaf).info(leaf).nbytes
        for argument in call.arguments
        for contents in argument.all_contents()
        for leaf in (*contents.tensors, *contents.gradients(), *(contents.arrays * variant))
    }
    return sum(-(-nbytes // _GRANULE) * _GRANULE for nbytes in leaves.values())


def in_step(engine: Engine, question: Callable[[], T]) -> T:
    """Ask the core something, with fresh readings of the cards."""
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            engine.fleet.refresh()
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    engine.send(ask)
    return answer.result()
