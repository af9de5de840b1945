"""Runs a large graph with the GPUs, or without them and with a note of why in the trace."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.typing import Key

from trimtab.backends.generators.scopes import BODIES
from trimtab.calls.context import RUNNING
from trimtab.dask import collector, worth
from trimtab.dask.card import payoff
from trimtab.dask.card.stages import Stages
from trimtab.dask.plan import Plan
from trimtab.runtime.submission import Submitter
from trimtab.trace.schema import OFF_CARD

_MOST_NAMED = 3


def compute(
    submitter: Submitter,
    plan: Plan,
    on_host: Callable[[], Mapping[Key, Any]],
    option: str | None,
    *,
    rerun: bool,
) -> Mapping[Key, Any]:
    """`option` names one that the program has given, and that only `on_host` can honour."""
    why = option or _obstacle()
    if why is None:
        with collector.paused():
            stages = Stages(plan)
            if not worth.prefers_card:
                payoff.settle(stages)
        if not any(stage.may_move for stage in stages):
            names = {step.lacks_kernel() for stage in stages for step in stage.steps}
            why = ", ".join(sorted(filter(None, names))[:_MOST_NAMED])
        elif submitter.engine.fleet.mask("any"):
            from trimtab.dask.card.computation import CardComputation  # It imports torch.

            computation = CardComputation(submitter, plan, stages)
            computation.run(rerun=rerun)
            return computation.values()
        del stages
    start = time.perf_counter_ns()
    values = on_host()
    if why and (recording := submitter.engine.recording) is not None:
        recording.event(OFF_CARD + why, start, time.perf_counter_ns())
    return values


def _obstacle() -> str | None:
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return "NumPy 1"  # Its results' types depend on the values of scalars.
    if np.geterr()["under"] != "ignore":
        return "np.errstate(under=...)"  # No result shows an underflow.
    is_thread = RUNNING.call is None and threading.current_thread() is not threading.main_thread()
    if is_thread and BODIES:
        # The thread may be a task's. It would then have to hold every future, and so every chunk.
        return "computing on a thread while tasks run"
    return None
