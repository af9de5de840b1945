"""Checks for problems that leave devices idle: copies, dependencies, and the pace of submission."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from trimtab.backends.base import device_name
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks import evidence
from trimtab.diagnosis.checks.advice import more_room
from trimtab.diagnosis.checks.finding import Finding, listed, seconds
from trimtab.diagnosis.checks.speed import are_copies_small
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace
from trimtab.units import format_size

#: Some waiting for copies, or for the program, is part of any run: up to this share.
_USUAL_IDLING = 0.25
#: The longest chain holds a run up if it is this many times the evenly spread work.
_LONG_CHAIN = 1.5
#: On the CPU and on a GPU: a task is small below this time, and costs at most this much to run.
_SMALL_S, _MOST_OVERHEAD_S = (1e-3, 4e-3), (2e-4, 5e-3)
_MANY_TASKS, _SEVERAL_TASKS = 50, 8

#: In bytes a second. PCIe 3.0 with four lanes, a quarter of the usual, gives more.
_SLOW_LINK = 2e9
#: A copy has stalled if it takes this much longer than at this rate, far below any link's.
_STALL_S, _STALL_RATE = 0.1, 1e7

_ENOUGH_WORK = "at least a millisecond on the CPU, and 20 on a GPU"
#: By what made the tasks.
_MORE_WORK = {
    None: f"Give each task more to do: {_ENOUGH_WORK}. Batch the items, or use larger tiles.",
    "dask": f"Use larger chunks, so that each takes {_ENOUGH_WORK}.",
    "iterate": "Do more steps in each `iterate`.",
}
_SUBMIT_AHEAD = {
    None: "The program waits for results before it submits more. Use `submit` or `map`, and take"
    " the results afterwards.",
    "dask": "Too few of the graph's chunks could be worked on at once. Use more chunks, compute"
    " several results in one `dask.compute`, and leave out any `num_workers=`.",
    "iterate": "Devices wait between the calls of `iterate`, and while each starts and ends. Do"
    " more steps in each.",
}


def copies(analysis: Analysis) -> Iterator[Finding]:
    breakdown, trace = analysis.breakdown, analysis.trace
    if (
        breakdown is None
        or (lost := breakdown.overall["copies"]) <= _USUAL_IDLING * breakdown.seconds
    ):
        return
    lengths, nbytes = analysis.copy_seconds, trace.copies.nbytes
    # A few stalls, as while a library is loaded, say nothing of how much is copied.
    has_stalled = lengths > _STALL_S + nbytes / _STALL_RATE
    if has_stalled.sum() < evidence.ENOUGH and trace.header.source != "simulation":
        lengths = np.where(has_stalled, 0.0, lengths)
    # A copy that waited for a core lasted longer, for which the link is not to blame.
    lost *= float(lengths.sum() / (trace.copies.end - trace.copies.start).sum())
    if lost <= _USUAL_IDLING * breakdown.seconds:
        return
    again = _come_of_evictions(trace)
    share = float(lengths[again].sum() / lengths.sum())
    device = max(
        breakdown.devices, key=lambda d: breakdown.weights[d] * breakdown.devices[d]["copies"]
    )
    uses = breakdown.devices[device]
    waited = (
        f"{device_name(device)} waited {seconds(uses['copies'])} for copies, and worked"
        f" {seconds(uses['work'])}"
    )
    yield Finding(
        "eviction-thrash",
        lost * share,
        f"{waited}. {format_size(int(nbytes[again].sum()))} of the {format_size(int(nbytes.sum()))}"
        f" copied was data that had to leave a full card and come back:"
        f" {int(trace.drops.evicted.sum())} evictions in all.",
        f"{more_room(analysis)} "
        + (
            "Smaller chunks help too, if each result needs only a few of them."
            if analysis.driver == "dask"
            else "Less is copied if tasks on the same data follow each other."
        ),
    )
    yield Finding(
        "transfer-bound",
        lost * (1 - share),
        f"{waited}. {len(nbytes)} copies moved {format_size(int(nbytes.sum()))}, at"
        f" {nbytes.sum() / lengths.sum() / 1e9:.2g} GB/s.",
        _against_copies(analysis),
    )


def _against_copies(analysis: Analysis) -> str:
    trace, pieces = analysis.trace, analysis.trace.pieces
    copies, steps = trace.copies, []
    repeated = np.unique(pieces.task[pieces.iterable > 0])
    if analysis.driver == "iterate" and len(repeated):
        steps.append(f"`iterate` could not keep the arrays on the card. {more_room(analysis)}")
    elif analysis.driver == "iterate":
        steps.append("Each `iterate` copies the arrays in and out, so do more steps in each.")
    elif analysis.driver == "dask":
        steps.append(
            "Do more with each chunk in one `compute`, or use smaller dtypes. Work this light may"
            " be quicker under `tt.Runtime(gpus=0)`."
        )
    elif len(repeated) > max(2, analysis.tasks / 2):
        steps.append(
            f"If the calls of {listed(analysis.functions(repeated))} are steps on the same arrays,"
            " make them one call of `iterate`, which does many steps for each copy."
        )
    else:
        is_plain = (copies.datum == 0) & (copies.target > 0)
        if analysis.tasks > 1 and 3 * copies.nbytes[is_plain].sum() > copies.nbytes.sum():
            steps.append("Wrap arrays that several calls take in `tt.data`, so that they stay.")
        if analysis.tasks > 1 and 2 * np.count_nonzero(_pauses(analysis)) >= analysis.tasks:
            steps.append("With `submit` or `map`, one call's copies overlap another's kernels.")
        steps.append("Do more with each byte: fuse steps into one task, or use smaller types.")
    rates = (evidence.upload_rate(evidence.of_uploads(analysis, device)) for device in trace.gpus)
    rate = min(filter(None, rates), default=_SLOW_LINK)
    if rate < _SLOW_LINK and trace.header.source != "simulation":
        steps.append(
            f"Even quick uploads reached only {rate / 1e9:.2g} GB/s: run `trimtab doctor`."
        )
    return " ".join(steps)


def _pauses(analysis: Analysis) -> Array:
    """Before each task that ran but the first: for how long no task had been unfinished."""
    has_run = analysis.graph.last_start >= 0
    all_done = np.maximum.accumulate(analysis.graph.ended[has_run])
    pauses: Array = (analysis.trace.tasks.time[has_run][1:] - all_done[:-1]).clip(0)
    return pauses


def critical_path(analysis: Analysis) -> Iterator[Finding]:
    breakdown, (length, chain) = analysis.breakdown, analysis.critical_path
    if (
        breakdown is None
        or analysis.tasks < _SEVERAL_TASKS
        or length <= _LONG_CHAIN * analysis.area
    ):
        return
    kernels, trace = analysis.kernels, analysis.trace
    on_it = np.isin(kernels.task, chain)
    by_name = Counter(dict(enumerate(np.bincount(kernels.name[on_it], kernels.ideal[on_it]))))
    [(name, most)] = by_name.most_common(1)
    what = f"A chain of {len(chain)} dependent tasks" if len(chain) > 1 else "One task"
    idle = sum(breakdown.overall[use] for use in ("dependencies", "submission", "tail"))
    yield Finding(
        "critical-path",
        min(length - analysis.area, idle),
        f"{what} takes {seconds(length)} even on the fastest devices, where all the work, evenly"
        f" spread, would take {seconds(analysis.area)}. {min(most / length, 1):.0%} of that is in"
        f" {trace.texts[name]}().",
        f"More devices will not help. {_against_chain(analysis, chain)}",
    )


def _against_chain(analysis: Analysis, chain: list[int]) -> str:
    if len(chain) == 1:
        return "Make that task faster, or cut it into several."
    uses = analysis.trace.uses
    written = uses.datum[(uses.writes > 0) & np.isin(analysis.graph.rows(uses.task), chain)]
    most = np.unique(written, return_counts=True)[1].max(initial=0)
    advice = "Make its tasks faster, or cut the work into chains that can run side by side."
    if 2 * most > len(chain) and analysis.driver is None:
        advice += " They update one handle in turn. If they only add to it, declare `accumulates=`."
    return advice


def idle_between_tasks(analysis: Analysis) -> Iterator[Finding]:
    """Tiny tasks and a slow program both leave devices idle. Overhead can explain only so much."""
    breakdown, runs, kernels = analysis.breakdown, analysis.trace.runs, analysis.kernels
    if breakdown is None:
        return
    overall, on_gpu = breakdown.overall, (runs.device > 0) * 1
    small = kernels.is_ok & (kernels.usual < np.array(_SMALL_S)[on_gpu])
    # Submitting sooner is no use to tasks that would then wait for each other.
    starved = min(overall["submission"], breakdown.seconds - analysis.lower_bound)
    if small.sum() >= _MANY_TASKS and analysis.trace.header.source != "simulation":
        # A tiny task's own time is mostly a wait for the GIL, so its usual time counts instead.
        work = sum(
            weight
            * np.where(small, kernels.usual, kernels.seconds)[runs.device == device].sum()
            / (1 if device else max(1, analysis.trace.header.cores))
            for device, weight in breakdown.weights.items()
        )
        others = sum(overall[use] for use in ("startup", "memory", "tail"))
        symptoms = ["gil-bound", "critical-path", "unstable-kernel"]
        if are_copies_small(analysis) and small @ on_gpu > on_gpu.sum() / 2:
            symptoms.append("transfer-bound")
        else:
            others += overall["copies"]
        lost = min(
            breakdown.seconds - others - work, np.array(_MOST_OVERHEAD_S)[on_gpu][small].sum()
        )
        starved -= max(0.0, lost - overall["scheduling"])
        commonest = int(np.flatnonzero(small)[np.argsort(kernels.name[small])[small.sum() // 2]])
        are_pieces = np.bincount(kernels.task, kernels.is_ok)[kernels.task[small]] > 1
        what, advice = "tasks", _MORE_WORK[analysis.driver]
        if analysis.driver == "iterate" and on_gpu[small].mean() > 0.5:
            advice += " Small arrays may be quicker with on='cpu'."
        if (are_pieces & (on_gpu[small] > 0)).mean() > 0.5:
            what = "pieces"
            advice = (
                f"trimtab cut the call that finely to fit the card. {more_room(analysis)} Work this"
                " light may be quicker with on='cpu'."
            )
        yield Finding(
            "tasks-too-small",
            lost if lost > _USUAL_IDLING * breakdown.seconds else 0.0,
            f"{small.sum():,} {what}, such as {analysis.name(commonest)}, take about"
            f" {seconds(float(np.median(kernels.seconds[small])))} each, and starting and ending"
            f" one takes about {seconds(max(lost, 0) / small.sum())} more.",
            advice,
            explains=tuple(symptoms),
        )
    # Tasks that failed early do not show how busy they would have kept the devices.
    finished = len(np.unique(runs.task[kernels.is_ok]))
    if finished >= _SEVERAL_TASKS and starved > _USUAL_IDLING * breakdown.seconds:
        times = analysis.trace.tasks.time[analysis.graph.last_start >= 0]
        advice = _SUBMIT_AHEAD[analysis.driver]
        # Between the tasks of `iterate`, the work is trimtab's own.
        if (
            2 * (paused := float(_pauses(analysis).sum())) > starved
            and analysis.driver != "iterate"
        ):
            advice = (
                f"The program spent {seconds(paused)} on its own work, with no task unfinished."
                " Make that work tasks too, such as preparing inputs and handling results."
            )
        yield Finding(
            "submission-starved",
            starved,
            f"For {overall['submission'] / breakdown.seconds:.0%} of the time, devices were idle"
            f" with no task waiting, while more were yet to come. The program submitted one every"
            f" {seconds(float(np.ptp(times)) / max(1, len(times) - 1))}, and one takes"
            f" {seconds(float(kernels.seconds.mean()))}.",
            advice,
        )


def _come_of_evictions(trace: Trace) -> Array:
    """For each copy: whether it reloads what was evicted, or writes back what then was."""
    copies, drops = trace.copies, trace.drops
    datum = np.concatenate([copies.datum, drops.datum])
    device = np.concatenate([np.maximum(copies.source, copies.target), drops.device])
    order = np.lexsort((np.concatenate([copies.start, drops.time]), device, datum))
    no_drops, no_copies = np.zeros(len(drops.datum), bool), np.zeros(len(copies.datum), bool)
    is_upload = np.concatenate([copies.target > 0, no_drops])[order]
    is_eviction = np.concatenate([no_copies, drops.evicted > 0])[order]
    same = (np.diff(datum[order]) == 0) & (np.diff(device[order]) == 0)
    reloads = np.append(False, same & is_eviction[:-1] & is_upload[1:])
    in_vain = np.append(reloads[1:], False)
    found = np.zeros(len(order), bool)
    found[order] = reloads | (np.append(same & in_vain[1:], False) & ~is_upload)
    return found[: len(copies.datum)]
