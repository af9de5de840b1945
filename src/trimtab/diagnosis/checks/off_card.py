"""A check for what kept a large Dask graph from the GPUs."""

from collections.abc import Iterator

import numpy as np

from trimtab.core.task_groups import CPU_SLOWDOWN
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, seconds
from trimtab.trace.schema import OFF_CARD

_MOST_NAMED = 5
#: For the causes that are not operations.
_ADVICE = {
    "num_workers=": "Leave out `num_workers`, also from Dask's configuration.",
    "callbacks or cache=": "Leave out `cache=`, and callbacks such as `ProgressBar`.",
    "NumPy 1": "Upgrade to NumPy 2.",
    "np.errstate(under=...)": "Have NumPy ignore underflow, as it does by default.",
    "computing on a thread while tasks run": "Compute it on the main thread, or in a task.",
}
_FOR_OPERATIONS = (
    "Use operations and dtypes that the card takes (docs/dask.md lists them), or give `map_blocks`"
    ' a `tt.task` with a "cuda" variant.'
)


def dask_graphs(analysis: Analysis) -> Iterator[Finding]:
    events, texts = analysis.trace.events, analysis.trace.texts
    kinds = [kind for kind in np.unique(events.kind) if texts[kind].startswith(OFF_CARD)]
    if not kinds:
        return

    def lasted(rows: spans.Array) -> float:
        return float(spans.covered(events.start[rows], events.end[rows]))

    timed = ((lasted(events.kind == k), texts[k].removeprefix(OFF_CARD)) for k in kinds)
    causes = sorted(timed, reverse=True)
    named = [f"{cause} ({seconds(time)})" for time, cause in causes]
    advice = (_ADVICE.get(cause, _FOR_OPERATIONS) for _, cause in causes[:_MOST_NAMED])
    total = lasted(np.isin(events.kind, kinds))
    yield Finding(
        "off-card",
        total * (1 - 1 / CPU_SLOWDOWN),
        f"Dask's chunks were worked on by the CPU for {seconds(total)}, because of:"
        f" {'; '.join(named[:_MOST_NAMED])}{'; and more' * (len(named) > _MOST_NAMED)}."
        f" A GPU is taken to be {CPU_SLOWDOWN} times as fast.",
        " ".join(dict.fromkeys(advice)),
        lasted_s=total,
    )
