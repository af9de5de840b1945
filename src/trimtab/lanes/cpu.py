"""Carries out a run on the CPU, unless the host has no room for it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from trimtab.calls.call import Call
from trimtab.core.model import HOST, ON_HOST, Run
from trimtab.devices import system
from trimtab.devices.errors import drop_frames, is_gpu_out_of_memory, is_host_out_of_memory
from trimtab.devices.threads import LIMITS
from trimtab.errors import DoesNotFit
from trimtab.lanes import attempt
from trimtab.lanes import peak as foresight
from trimtab.lanes.base import MustRunOn, MustRunWhole
from trimtab.units import format_size
from trimtab.values.contents import is_dense

if TYPE_CHECKING:
    from trimtab.runtime.engine import Engine

T = TypeVar("T")
Event = tuple[Callable[..., None], tuple[Any, ...]]

#: Pieces are sized for this share of the headroom. Running out would get the process killed.
_FILL = 0.5
#: With nothing else to go by, a body is taken to need this many times its rows' bytes.
_GUESS = 4
#: A body can need this many times its rows' bytes, as a transformer does with token ids. If even
#: that would fit, tracing it could change nothing.
_WORST = 10_000


def execute(engine: Engine, call: Call, run: Run) -> Event | float:
    """Returns the event that says how it went; only its time if it finished with a small result."""
    core, trial = engine.core, None
    try:
        call.start()
        LIMITS.limit_this_thread(run.threads)
        if call.arguments is None and run.task.work.family is None:
            size = attempt.run_simple(call, run)
            return (core.finished, (run, 0.0, size)) if size else 0.0
        start = time.perf_counter()
        if call.arguments is None:
            size = attempt.run_simple(call, run)
        elif not run.rows:
            size = attempt.join(call, run)
        elif shortage := _shortage(engine, call, run):
            return core.too_big_for_host, (run, *shortage)
        else:
            if run.task.work.devices != ON_HOST and call.definition.code.cuda is None:
                _check_strays(call, run)
            start = time.perf_counter()
            trial = attempt.Attempt(call, run)
            _copying(call, trial.stage, updating=False)
            trial.execute()
            size = _copying(call, trial.deliver, updating=bool(call.definition.options.updates))
        seconds = time.perf_counter() - start
        return (core.finished, (run, seconds, size)) if size else seconds
    except MustRunOn as elsewhere:
        return core.must_run_on, (run, elsewhere.device)
    except MustRunWhole:
        return core.must_run_whole, (run,)
    except BaseException as error:
        for store in trial.spoiled if trial is not None else ():
            engine.post(core.damage, store.datum, error)
        # On the CPU an update is made in place, so it cannot be tried again.
        if is_host_out_of_memory(error) and run.rows > 1 and not call.definition.options.updates:
            drop_frames(error)
            return core.too_big_for_host, (run, max(1, run.rows // 4), 0, system.memory_headroom())
        return core.failed, (run, error)


def _copying(call: Call, step: Callable[[], T], *, updating: bool) -> T:
    """Tensors that live on a card may need memory there even so, and no place is left to try."""
    try:
        return step()
    except RuntimeError as error:
        if not is_gpu_out_of_memory(error):
            raise
        drop_frames(error)
        raise DoesNotFit(
            f"{call.definition.code.name}() does not fit even on the CPU: the card that its tensors"
            " live on has no room for its results, or for copying a tensor that is not contiguous."
            f"{' Its update may be half applied.' if updating else ''} Free some of that card, or"
            f" pass tensors on the host. The error: {error}"
        ) from error


def _check_strays(call: Call, run: Run) -> None:
    """Before the body, since on the CPU its updates could not be undone."""
    if run.task.progress is None or run.task.progress.cpu_fallback is None:
        from trimtab.lanes import devices as strays

        strays.check_cards(call, run)


def _shortage(engine: Engine, call: Call, run: Run) -> tuple[int, int, int] | None:
    """If the host cannot hold `run`: the rows that it can, the call's need, and the headroom."""
    assert call.layout is not None
    work, layout = run.task.work, call.layout
    cpu_fallback = run.task.progress.cpu_fallback if run.task.progress else None
    if work.rows == 1 and cpu_fallback is None:
        return None
    room = system.memory_headroom()
    least, expected = cpu_fallback or (0, None)
    if expected is None and work.size * (_WORST if cpu_fallback else _widening(call)) > room:
        if layout.traced_bytes is None:
            layout.traced_bytes = foresight.trace(engine, call, HOST) or 0
        expected = layout.traced_bytes or None
    smallest = max(least, (expected or 0) // work.rows)
    if smallest > room:
        unsplit = f" It is not split, because {layout.uncuttable}." if layout.uncuttable else ""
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
    surveys = [survey for argument in call.arguments or () for survey in argument.surveys()]
    loose = [leaf for survey in surveys for leaf in survey.loose]
    given = set(map(id, loose))
    weights = [
        t for s in surveys for t in s.tensors if id(t) not in given and is_dense(t) and t.ndim > 1
    ]
    if weights and not all(getattr(leaf, "is_floating_point", bool)() for leaf in loose):
        return _WORST
    return _GUESS * sum(weight.shape[0] / max(1, weight.shape[1]) for weight in weights)
