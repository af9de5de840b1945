"""A check for what kept a large Dask graph from the GPUs."""

from collections.abc import Iterator

import numpy as np

from trimtab.core.task_groups import CPU_SLOWDOWN
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, seconds
from trimtab.trace.schema import OFF_CARD

_MOST_NAMED = 5


def dask_graphs(analysis: Analysis) -> Iterator[Finding]:
    events, texts = analysis.trace.events, analysis.trace.texts
    kinds = [kind for kind in np.unique(events.kind) if texts[kind].startswith(OFF_CARD)]
    if not kinds:
        return

    def lasted(rows: spans.Array) -> float:
        return float(spans.covered(events.start[rows], events.end[rows]))

    causes = sorted(((lasted(events.kind == k), texts[k]) for k in kinds), reverse=True)
    named = [f"{text.removeprefix(OFF_CARD)} ({seconds(time)})" for time, text in causes]
    total = lasted(np.isin(events.kind, kinds))
    yield Finding(
        "off-card",
        total * (1 - 1 / CPU_SLOWDOWN),
        f"Dask's chunks were worked on by the CPU for {seconds(total)}, because of:"
        f" {'; '.join(named[:_MOST_NAMED])}{'; and more' * (len(named) > _MOST_NAMED)}."
        f" A GPU is taken to be {CPU_SLOWDOWN} times as fast.",
        "Use operations, dtypes and options that the card takes (docs/dask.md lists them), or give"
        ' `map_blocks` a `tt.task` with a "cuda" variant.',
        lasted_s=total,
    )
