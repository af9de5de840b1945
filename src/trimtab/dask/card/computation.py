"""Submits a plan's stages. One that may move is a task with a variant, placed as any other is.

Dask's graph does not say what a chunk holds, so each stage is looked at once its inputs exist.
"""

import hashlib
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import numpy as np
from dask.typing import Key
from dask.utils import key_split

from trimtab.calls import failures
from trimtab.calls.call import Argument, Call, Layout, stores_of
from trimtab.calls.context import RUNNING
from trimtab.calls.definition import Code, Definition
from trimtab.calls.handles import Loan
from trimtab.core.model import HOST
from trimtab.dask import worth
from trimtab.dask.card import running, table
from trimtab.dask.card.stages import Slot, Stage, Stages
from trimtab.dask.card.steps import Step, Term
from trimtab.dask.computation import Computation
from trimtab.dask.plan import Plan
from trimtab.dask.results import Cells
from trimtab.lanes.base import MustRunOn
from trimtab.runtime.submission import Submitter
from trimtab.trace.schema import OFF_CARD

#: A stage whose arrays are all on the host, and smaller than this together, stays there.
_LEAST_BYTES = 64 << 10


class CardComputation(Computation):
    def __init__(self, submitter: Submitter, plan: Plan, stages: Stages) -> None:
        super().__init__(submitter, plan, Cells(), 0)
        self._stages = stages
        self._kinds: dict[str, _Kind] = {}
        self._only_finite = _are_errors_watched()

    def values(self) -> dict[Key, Any]:
        slots = self._stages.wanted.items()
        return {key: _value(slot, slot.future and slot.future.result()) for key, slot in slots}

    def _submit_batch(self, tasks: list[int]) -> None:
        # A result stays on its card only for consumers that have been submitted when it is made.
        submitted, ends = Future[None](), list[Future[Any]]()
        needed: dict[Slot, None] = {}
        self._batches.append((ends, ends))
        try:
            gate = self._submitter.follow(submitted)
            for task in tasks:
                for stage in self._stages.of_task.pop(task):
                    if self._failures:
                        return
                    self._submit(stage, self._plan.keys[task], gate)
                    needed[stage.output] = None
                    for slot in stage.inputs:
                        slot.uses -= 1
                        if not slot.uses:
                            slot.future = None
                            needed.pop(slot, None)
            # To hold any other future would keep its result, and bring it to the host.
            ends += [slot.future for slot in needed if slot.future is not None]
        finally:
            submitted.set_result(None)

    def _submit(self, stage: Stage, key: Key, gate: Future[Any]) -> None:
        inputs = [slot.future for slot in stage.inputs]
        if stage.may_move:
            kind = self._kind(stage, key)
            definition, inputs = kind.movable, [*inputs, gate]
            for slot in stage.inputs:
                if slot.future is None and slot.loan is None:
                    self._lend(slot, slot.value)
        else:
            kind, definition = None, self._definition(key)
            definition.adapt = _adapt
        body = _Body(self, stage, kind)
        stage.output.future = self._submitter.submit(
            definition, body, tuple(inputs), {}, work=self._work
        )

    def _kind(self, stage: Stage, key: Key) -> "_Kind":
        signature = stage.signature()
        if signature not in self._kinds:
            self._kinds[signature] = _Kind(key_split(key), signature)
        return self._kinds[signature]

    def _lend(self, slot: Slot, value: Any) -> None:
        if slot.card_uses > 1 and not slot.may_change and _is_array(value):
            [slot.loan] = self._submitter.share([value], moves_arrays=True)

    def _cancel(self) -> None:
        super()._cancel()
        self._stages.of_task.clear()
        self._stages.wanted.clear()


class _Kind:
    """Stages with the same steps. They share what is learned of their costs."""

    def __init__(self, name: str, signature: str) -> None:
        code = Code(_on_card)
        code.name, code.cuda = name, _on_card
        code.fingerprint = hashlib.sha256(f"dask {signature}".encode()).hexdigest()[:32]
        on = "gpu" if worth.prefers_card else "any"
        self.movable = Definition(code, {"on": on, "page": False})
        self.movable.adapt = _adapt
        self.on_host = Definition(code, {"on": "cpu"})
        #: Why a card would refuse such a stage, if it would, by the types of its inputs.
        self.refusals: dict[tuple[Any, ...], str | None] = {}


class _Body:
    """What a stage's task calls. It gets a value or None for each input, and None for the gate."""

    def __init__(self, computation: CardComputation, stage: Stage, kind: _Kind | None) -> None:
        self._computation, self._stage, self._kind = computation, stage, kind
        self._types: tuple[Any, ...] = ()
        #: What keeps a stage that may move on the CPU.
        self._why: str | None = None

    def adapt(self, call: Call) -> list[Argument]:
        """In the engine's step, once the futures among the call's values have their results."""
        if self._computation._is_abandoned():
            raise CancelledError
        if self._kind is not None:
            self._choose(call, self._kind)
        arguments = call.scan(call.values)
        quota = None if self._kind is not None else self._computation._work.quota
        call.layout = Layout(stores_of(arguments), quota=quota)
        return arguments

    def _choose(self, call: Call, kind: _Kind) -> None:
        slots, given = self._stage.inputs, self._inputs(call.values)
        values = [each._object if type(each) is Loan else each for each in given]
        self._types = tuple((v.dtype, v.ndim) if type(v) is np.ndarray else type(v) for v in values)
        if obstacle := next(filter(None, map(table.obstacle, values)), None):
            self._why = f"{self._stage.steps[0].name}() {obstacle}"
        else:
            if self._types not in kind.refusals:
                kind.refusals[self._types] = running.foresee(self._stage, values)
            self._why = kind.refusals[self._types]
        size = sum(value.nbytes for value in values if type(value) is np.ndarray)
        is_there = any(type(each) is Loan for each in given)
        if self._why or not (is_there or size >= (1 if worth.prefers_card else _LEAST_BYTES)):
            call.definition = kind.on_host
            return
        call.values = tuple(
            slot.loan or (each if type(each) in (np.ndarray, Loan) else None)
            for slot, each in zip(slots, given, strict=True)
        )

    def _inputs(self, values: Sequence[Any]) -> list[Any]:
        return list(map(_value, self._stage.inputs, values))

    def __call__(self, *values: Any) -> Any:
        made: list[Any] = []
        try:
            self._computation._execute(partial(self._on_host, values, made))
        except BaseException as error:
            failures.see(error)  # The computation raises it, or an earlier one.
            raise
        result, slot = made.pop(), self._stage.output
        # The arguments of a stage that may move are read-only, and so are the views that it makes
        # until the runtime has seen them returned.
        if type(result) is np.ndarray and (self._kind or (slot.card_uses and _is_array(result))):
            self._computation._lend(slot, result)
            return result
        slot.value = result
        return None

    def _on_host(self, values: Sequence[Any], made: list[Any]) -> None:
        is_traced = self._computation._submitter.engine.recording is not None
        made.append(
            self._stage.evaluate(self._inputs(values), self._traced if is_traced else _call)
        )

    def _traced(self, step: Step, values: dict[Term, Any]) -> Any:
        start = time.perf_counter_ns()
        result = _call(step, values)
        recording = self._computation._submitter.engine.recording
        if recording is not None and (why := self._why or step.lacks_kernel()):
            recording.event(OFF_CARD + why, start, time.perf_counter_ns())
        return result

    def on_card(self, values: Sequence[Any]) -> Any:
        computation, stage = self._computation, self._stage
        assert self._kind is not None
        if computation._is_abandoned():
            raise CancelledError
        result = running.run(stage, self._inputs(values), only_finite=computation._only_finite)
        if type(result) is running.Refusal:
            self._why = result.why
            if not result.is_for_values:
                self._kind.refusals[self._types] = result.why
            raise MustRunOn(HOST, "")  # With no reason, it is not logged. `explain` has it.
        if isinstance(result, np.generic):
            stage.output.value = result
            return None
        return result


def _adapt(call: Call) -> list[Argument]:
    assert isinstance(call.function, _Body)
    return call.function.adapt(call)


def _on_card(*values: Any) -> Any:
    # The runtime searches all that a variant names, at every call. So this does not name `_Body`.
    call: Any = RUNNING.call
    return call.function.on_card(values)


def _call(step: Step, values: dict[Term, Any]) -> Any:
    return step.call(step.function, values)


def _value(slot: Slot, given: Any) -> Any:
    return slot.value if given is None else given


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and table.obstacle(value) is None


def _are_errors_watched() -> bool:
    """Whether the program wants more than NumPy's usual warning of overflow and the like."""
    modes = set(np.geterr().values())
    if modes - {"ignore", "warn"}:
        return True
    return "warn" in modes and any(
        action in ("error", "always") and issubclass(RuntimeWarning, category)
        for action, _, category, *_ in warnings.filters
    )
