"""What can be wrong with a run. A check takes an analysis, and yields what it finds."""

from collections.abc import Callable, Iterable
from typing import Final

from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks import flow, machine, memory, off_card, speed
from trimtab.diagnosis.checks.finding import Finding

CHECKS: Final[tuple[Callable[[Analysis], Iterable[Finding]], ...]] = (
    memory.crashed,
    flow.copies,
    memory.paged,
    memory.halos,
    flow.critical_path,
    flow.idle_between_tasks,
    speed.first_calls,
    speed.unstable_kernels,
    speed.slower_than_its_peers,
    speed.slowed_midway,
    speed.cpu_fallback,
    off_card.dask_graphs,
    machine.gil,
    machine.oversubscription,
    machine.spinning,
    memory.retention,
    memory.churn,
    machine.alternation,
)
#: A finding must cost this share of the run, not counting its time in the queue, and this long.
_LEAST_SHARE, _LEAST_S = 0.15, 0.05


def diagnose(analysis: Analysis, more: Iterable[Finding] = ()) -> list[Finding]:
    """The findings that matter, the dearest first. `more` come of comparing it with others."""
    least = max(_LEAST_SHARE * (analysis.trace.seconds - analysis.lasted("queued")), _LEAST_S)
    found = [*(finding for check in CHECKS for finding in check(analysis)), *more]
    found = [f for f in found if (f.lost_s if f.lasted_s is None else f.lasted_s) >= least]
    explained = {code for finding in found for code in finding.explains}
    for finding in found:
        finding.lost_s = float(min(finding.lost_s, analysis.trace.seconds))
    return sorted((f for f in found if f.code not in explained), key=lambda f: -f.lost_s)
