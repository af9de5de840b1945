"""Carries out a run on the CPU, unless the host has no room for it."""

import time
from collections.abc import Callable
from typing import TypeVar

from trimtab.backends.base import NotSplittable
from trimtab.calls.call import SIMPLE, Call
from trimtab.core.model import HOST, ON_HOST, Run
from trimtab.devices import system
from trimtab.devices.errors import drop_frames, is_gpu_out_of_memory, is_host_out_of_memory
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit
from trimtab.lanes import body, misplaced, peak, sampling
from trimtab.lanes.attempt import Attempt
from trimtab.lanes.base import (
    Damaged,
    Failed,
    Finished,
    MustRunOn,
    Outbox,
    RunElsewhere,
    RunWhole,
    Setback,
    TooBigForHost,
    Warn,
)
from trimtab.lanes.repeat import Repeat
from trimtab.units import format_size
from trimtab.values import arrays

T = TypeVar("T")

#: Pieces are sized for this share of the headroom. Running out would get the process killed.
_FILL = 0.5
#: With nothing else to go by, a body is taken to need this many times its rows' bytes.
_GUESS = 4
#: A body can need this many times its rows' bytes, as a transformer does with token ids. If even
#: that would fit, tracing it could change nothing.
_WORST = 10_000
#: The thread that runs it does the timing.
_NO_SPAN = (0, 0)


class _ParentLeftNoRoom(Exception):
    """The GPU task that made the call gets the error as its own, and runs again with more room."""

    def __init__(self, out_of_memory: RuntimeError) -> None:
        self.out_of_memory = out_of_memory


def execute(outbox: Outbox, call: Call, run: Run) -> Finished | Setback | float:
    """Says how it went; only its time if it finished with a small result."""
    attempt = None
    try:
        call.start()
        if not run.plan.inline:
            LIMITS.limit_this_thread(run.threads)
        if call.arguments is SIMPLE and run.task.work.family is None:
            size = body.run_simple(call, run)
            return Finished(run, 0.0, size) if size else 0.0
        start = time.perf_counter()
        if call.arguments is SIMPLE:
            size = body.run_simple(call, run)
        elif not run.rows:
            size = body.join(call, run)
        elif not run.plan.inline and (shortage := _shortage(outbox, call, run)):
            return TooBigForHost(run, _NO_SPAN, *shortage)
        else:
            if run.task.work.devices != ON_HOST and not run.plan.inline:
                _check_cards(call, run)
            sampling.check(outbox, call, run)
            start = time.perf_counter()
            attempt = Attempt(call, run)
            _copying(call, run, attempt.stage, updating=False)
            _copying(call, run, attempt.move, updating=False)
            if run.task.work.rows > 1:
                attempt.watch_effects(outbox)
            attempt.execute()
            if attempt.warning is not None and not run.whole:
                outbox.post(Warn(call, "state", attempt.warning))
            updating = bool(call.definition.options.updates)
            size = _copying(call, run, attempt.deliver, updating=updating)
        seconds = time.perf_counter() - start
        return Finished(run, seconds, size) if size else seconds
    except BaseException as error:
        if attempt is not None:
            attempt.abandon()
            for store in attempt.spoiled:
                outbox.post(Damaged(store.datum, error))
        setback = _setback(outbox, call, run, error)
        if attempt and not isinstance(setback, Failed) and (warning := attempt.undo_effects()):
            outbox.post(Warn(call, "repeated", warning))
        return setback


def repeat(outbox: Outbox, call: Call, run: Run) -> Setback | None:
    """For an inline call that needs no `Attempt`."""
    again = Repeat()
    try:
        again.run(call, run)
    except BaseException as error:
        call.arguments = call.scan(call.values)
        for store in again.spoiled:
            outbox.post(Damaged(store.datum, error))
        return _setback(outbox, call, run, error)
    return None


def _setback(outbox: Outbox, call: Call, run: Run, error: BaseException) -> Setback:
    if isinstance(error, MustRunOn):
        return RunElsewhere(run, _NO_SPAN, error.device, None)
    if isinstance(error, NotSplittable):
        call.layout.unsplittable = str(error)
        return RunWhole(run, _NO_SPAN)
    if isinstance(error, _ParentLeftNoRoom):
        return Failed(run, _NO_SPAN, error.out_of_memory)
    # On the CPU an update is made in place, so it cannot be tried again.
    if run.rows > 1 and not call.definition.options.updates:
        # A body on the CPU's threads may still use a card, through a model that it captures.
        if on_card := is_gpu_out_of_memory(error):
            cause = "the whole call ran out of memory on a card that its body uses by itself"
            text = f"split its {run.task.work.rows} rows into pieces: {cause}."
            outbox.post(Warn(call, "split", text))
        if on_card or is_host_out_of_memory(error):
            drop_frames(error)
            return TooBigForHost(run, _NO_SPAN, max(1, run.rows // 4), 0, system.memory_headroom())
    return Failed(run, _NO_SPAN, error)


def _copying(call: Call, run: Run, step: Callable[[], T], *, updating: bool) -> T:
    """Tensors that live on a card may need memory there even so, and no place is left to try."""
    try:
        return step()
    except RuntimeError as error:
        if not is_gpu_out_of_memory(error):
            raise
        drop_frames(error)
        parent = run.task.parent
        if parent and parent.device != HOST and not call.definition.options.updates:
            raise _ParentLeftNoRoom(error) from None
        raise DoesNotFit(
            f"{call.definition.code.name}() does not fit even on the CPU: the card that its tensors"
            " live on has no room for its results, or for copying a tensor that is not contiguous."
            f"{' Its update may be half applied.' if updating else ''} Free some of that card, or"
            f" pass tensors on the host. The error: {error}"
        ) from error


def _check_cards(call: Call, run: Run) -> None:
    """Before the body, since on the CPU its updates could not be undone."""
    progress = run.task.progress
    if call.definition.code.cuda is None and (progress is None or progress.cpu_fallback is None):
        misplaced.check_cards(call, run)


def _shortage(outbox: Outbox, call: Call, run: Run) -> tuple[int, int, int] | None:
    """If the host cannot hold `run`: the rows that it can, the call's need, and the headroom."""
    work, layout = run.task.work, call.layout
    if 0 < work.most_rows < run.rows:
        return work.most_rows, 0, 0
    fallback = run.task.progress.cpu_fallback if run.task.progress else None
    if work.rows == 1 and fallback is None:
        return None
    room = system.memory_headroom()
    least, expected = fallback or (0, None)
    if expected is None and work.size * (_WORST if fallback else _widening(call)) > room:
        if layout.traced_bytes is None:
            layout.traced_bytes = peak.trace(call, HOST, is_alone=outbox.is_alone(call)) or 0
        expected = layout.traced_bytes or None
    smallest = max(least, (expected or 0) // work.rows)
    if smallest > room:
        unsplit = f" It is not split, because {layout.unsplittable}." if layout.unsplittable else ""
        raise DoesNotFit(
            f"{call.definition.code.name}() fits on no GPU, nor on the CPU: it needs"
            f" {format_size(smallest)} of working memory, and the host has {format_size(room)} to"
            f" spare, counting cgroup limits.{unsplit}"
        ) from run.task.track().first_error
    whole = _GUESS * work.size if expected is None else expected
    if run.rows == 1 or whole * run.rows / work.rows <= room * _FILL:
        return None
    # Smaller again, so that the next piece is not cut for a slight drop in the headroom.
    return max(1, int(work.rows * room * _FILL * 0.8 / whole)), whole, room


def _widening(call: Call) -> float:
    """How many times their bytes the rows could take in the call's models; 0 if it has none."""
    parts = [contents for argument in call.arguments for contents in argument.all_contents()]
    loose = [leaf for contents in parts for leaf in contents.loose]
    given = set(map(id, loose))
    inner = (t for contents in parts for t in contents.tensors if id(t) not in given)
    weights = [t for t in inner if arrays.of(t).info(t).dtype and t.ndim > 1]
    if weights and not all("float" in arrays.of(leaf).info(leaf).dtype for leaf in loose):
        return _WORST
    return _GUESS * sum(weight.shape[0] / max(1, weight.shape[1]) for weight in weights)
