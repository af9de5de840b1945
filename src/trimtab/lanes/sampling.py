"""Before a call that adds to gradients is first cut, runs a few of its rows whole and in pieces.

A loss with in-batch negatives, a balancing term, or a mean that `combine` takes for a sum, changes
when it is cut. Agreement on a sample proves nothing, so this can only veto.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

from trimtab.backends import registry
from trimtab.backends.base import Home, NotSplittable
from trimtab.calls.call import Call
from trimtab.core.model import HOST, Run
from trimtab.devices.errors import drop_frames, is_gpu_out_of_memory
from trimtab.lanes.attempt import Attempt
from trimtab.lanes.base import MustRunOn, Outbox, Warn
from trimtab.units import brief
from trimtab.values import differences
from trimtab.values.join import Joiner
from trimtab.values.saved import Saved

#: Uneven pieces, and none of a single row, which some bodies squeeze away.
_ROWS = 5
_UNKNOWN = "it cannot be told whether its pieces add up to the whole"


class _Found(NamedTuple):
    result: Any
    gradients: dict[str, Any]
    epsilon: float


def check(outbox: Outbox, call: Call, run: Run) -> None:
    """Before the body of a piece. Raises `NotSplittable` if the call must run whole."""
    verdict = call.layout.verdict
    if run.whole or verdict is None or not verdict.claim():
        return
    try:
        veto, is_lasting = _veto(outbox, call, run)
    except BaseException:
        verdict.release()
        raise
    if is_lasting:
        verdict.record(veto)
    if veto is not None:
        outbox.post(Warn(call, "veto", f"is not split, because {veto}."))
        raise NotSplittable(veto)
    run.task.work.serial = call.layout.takes_turns


def _veto(outbox: Outbox, call: Call, run: Run) -> tuple[str | None, bool]:
    """Also whether that holds for later calls."""
    rows = min(_ROWS, max(2, run.rows))
    ways: list[tuple[int, Callable[[], AbstractContextManager[None]]]] = [(rows, nullcontext)]
    if rows > 2:
        ways.append((2, nullcontext))
    if run.device != HOST and run.task.work.pages:
        ways.append((2, lambda: registry.gpu().pager.on_thread(gpu_only=False, starts_out=False)))
    for rows, context in ways:
        try:
            with context():
                return _compare(outbox, call, run, rows)
        except (NotSplittable, MustRunOn):
            raise
        except Exception as error:
            if not is_gpu_out_of_memory(error):
                # If it is the body's own error, or the card's, the whole call will meet it too.
                what = f"{type(error).__name__}: {brief(str(error))}"
                return f"{_UNKNOWN}: a sample of its rows raised {what}", False
            drop_frames(error)
    return f"{_UNKNOWN}: two of its rows do not fit together", False


def _compare(outbox: Outbox, call: Call, run: Run, rows: int) -> tuple[str | None, bool]:
    # Scaled as a part of the call, a few rows may underflow; and by themselves, overflow.
    for scaled_for in (rows, run.task.work.rows):
        add_up = functools.partial(_add_up, outbox, call, run, scaled_for)
        if differences.are_finite((whole := add_up([0, rows])).gradients):
            break
    else:
        return f"{_UNKNOWN}: its gradients are not finite", False
    if differences.are_zero(whole.gradients):  # As when those rows are masked.
        return f"{_UNKNOWN}: its first {rows} rows give no gradient", False
    difference = _difference(whole, add_up([0, rows // 2, rows]))
    if difference is None:
        return None, True
    if _difference(whole, add_up([0, rows])):
        return f"{_UNKNOWN}: two runs on the same rows differ, even without PyTorch's draws", True
    combine = call.definition.options.combine
    return (
        f"its pieces do not add up to the whole under combine={combine!r}: on its first {rows}"
        f" rows, {difference}"
    ), True


def _difference(whole: _Found, other: _Found) -> str | None:
    return differences.in_values(
        whole.result, other.result, "the result", whole.epsilon
    ) or differences.in_gradients(whole.gradients, other.gradients, whole.epsilon)


def _add_up(outbox: Outbox, call: Call, run: Run, scaled_for: int, edges: list[int]) -> _Found:
    assert call.layout.gradients is not None
    parts = Joiner(call.definition.options.combine, 0, edges[-1])
    gradients = call.layout.gradients.sample(edges[-1], scaled_for)
    layout = dataclasses.replace(call.layout, gradients=gradients)
    neutral = registry.gpu().neutral()
    for start, stop in pairwise(edges):
        sample = _Sample(call, run, slice(start, stop), layout)
        parts.add(start, stop - start, sample.evaluate(outbox, neutral))
    names: dict[int, str] = {}
    for index in layout.accumulates:
        argument = call.arguments[index]
        names |= differences.weight_names(argument.role.name, argument.unwrapped())
    found = {names.get(key, "a weight"): each for key, each in gradients.sketches().items()}
    return _Found(parts.result(), found, neutral.epsilon)


class _Sample(Attempt):
    """A piece that leaves no trace."""

    def evaluate(self, outbox: Outbox, neutral: AbstractContextManager[Any]) -> Any:
        backend, saved, effects = registry.gpu(), [], None
        try:
            self.stage()
            self.open()
            saved = [Saved(opened.tracked.state, ()) for opened in self.opened.values()]
            self.move()
            effects = self.watch_effects(outbox, captured=True)
            self.execute(neutral)
            assert self.piece is not None
            self.piece.collect()
            if self.run.device != HOST:
                backend.finish(self.run.device)
            return backend.fetch(self.result, Home(HOST), "wait", alias=False, known={})
        finally:
            self._put_back(saved)
            if effects is not None and (effects.undo(whole=False) or effects.has_log):
                text = "ran on a sample of its rows too, which it or a hook may have recorded."
                outbox.post(Warn(self.call, "repeated", text))

    def _keep_state(self) -> None:
        """The models that it read get nothing back."""

    def _put_back(self, saved: list[Saved]) -> None:
        if self.moved is not None:
            self.moved.undo()
        for opened in self.opened.values():
            if opened.is_new:
                opened.undo()
        for each in saved:
            each.restore()
        for opened in self.opened.values():
            opened.close(home=False)
