"""Checks for problems that leave devices idle: copies, dependencies, and the pace of submission."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from trimtab.diagnosis import paging
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, listed, seconds
from trimtab.diagnosis.checks.speed import are_copies_small
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace, device_name
from trimtab.units import format_size

#: Some waiting for copies, or for the program, is part of any run: up to this share.
_USUAL_IDLING = 0.25
#: The longest chain holds a run up if it is this many times the evenly spread work.
_LONG_CHAIN = 1.5
#: On the CPU and on a GPU: a task is small below this time, and costs at most this much to run.
_SMALL_S, _MOST_OVERHEAD_S = (1e-3, 4e-3), (2e-4, 5e-3)
_MANY_TASKS, _SEVERAL_TASKS = 50, 8

_MORE_WORK = (
    "Give each task more to do: at least a millisecond on the CPU, and 20 on a GPU. Batch the"
    " items, or use larger tiles."
)
_MORE_ROOM = (
    "trimtab cut the call that finely to fit the memory that was free. Give the runtime more"
    " (`gpu_memory=`, or fewer neighbours), do more with each row in one task, or try on='cpu'."
)


def copies(analysis: Analysis) -> Iterator[Finding]:
    breakdown, trace = analysis.breakdown, analysis.trace
    if (
        breakdown is None
        or (lost := breakdown.overall["copies"]) <= _USUAL_IDLING * breakdown.seconds
    ):
        return
    lengths, nbytes = trace.copies.end - trace.copies.start, trace.copies.nbytes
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
        "Give the runtime more of the card (`gpu_memory=`, or fewer neighbours), or order the work"
        " so that tasks on the same data follow each other.",
    )
    yield Finding(
        "transfer-bound",
        lost * (1 - share),
        f"{waited}. {len(nbytes)} copies moved {format_size(int(nbytes.sum()))}, at"
        f" {nbytes.sum() / lengths.sum() / 1e9:.2g} GB/s.",
        "Do more with each byte: keep data on the card in `tt.data` handles, fuse steps into one"
        " task, use larger tiles or smaller types. `submit` or `map` lets copies overlap kernels."
        " If the rate is low for the link, run `trimtab doctor`.",
    )


def paged(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    if (total := paging.total(trace)) is None:
        return
    names = trace.tasks.name[np.isin(trace.tasks.task, trace.paging.task)]
    tasks = listed({trace.texts[name] for name in np.unique(names)})
    evidence = (
        f"{tasks or 'The work'} did not fit on the card, and kernels waited"
        f" {seconds(total.lost_s)} for pages: {format_size(total.downloaded_bytes)} went out and"
        f" {format_size(total.uploaded_bytes)} came in, with up to {format_size(total.out_bytes)}"
        " off the card."
    )
    if total.cpu_operators:
        evidence += (
            f" Too big for the card, these ran on the CPU: {', '.join(total.cpu_operators)}."
        )
    setting = "--gpu-memory" if trace.header.source == "job" else "gpu_memory="
    yield Finding(
        "paging",
        total.lost_s,
        evidence,
        f"{format_size(total.needed_bytes)} of GPU memory would end it (`{setting}`, fewer"
        " neighbours, or a bigger card). Or need less, with smaller types or batches. If the"
        " weights are what moves, bigger batches do more with each copy.",
        explains=("unstable-kernel", "allocation-churn"),
    )


def critical_path(analysis: Analysis) -> Iterator[Finding]:
    breakdown, (length, chain) = analysis.breakdown, analysis.critical_path
    if (
        breakdown is None
        or analysis.graph.count < _SEVERAL_TASKS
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
        "More devices will not help. Shorten the chain: make that task faster or cut it into"
        " smaller ones, sum in a tree rather than into one handle, or run other work beside it.",
    )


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
        what, advice = ("pieces", _MORE_ROOM) if are_pieces.mean() > 0.5 else ("tasks", _MORE_WORK)
        yield Finding(
            "tasks-too-small",
            lost if lost > _USUAL_IDLING * breakdown.seconds else 0.0,
            f"{small.sum():,} {what}, such as {analysis.name(commonest)}, take about"
            f" {seconds(float(np.median(kernels.seconds[small])))} each, and starting and ending"
            f" one takes about {seconds(max(lost, 0) / small.sum())} more.",
            advice,
            explains=tuple(symptoms),
        )
    if analysis.graph.count >= _SEVERAL_TASKS and starved > _USUAL_IDLING * breakdown.seconds:
        times = analysis.trace.tasks.time
        yield Finding(
            "submission-starved",
            starved,
            f"For {overall['submission'] / breakdown.seconds:.0%} of the time, devices were idle"
            f" with no task waiting, while more were yet to come. The program submitted one every"
            f" {seconds(float(np.ptp(times)) / (len(times) - 1))}, and one takes"
            f" {seconds(float(kernels.seconds.mean()))}.",
            "Submit ahead: use `submit` or `map` rather than waiting for each result, and make"
            " the preparing of inputs and the handling of results tasks too.",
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
