"""Checks for what a card's memory costs: too little of it, or its being kept or freed in vain."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trimtab.backends.base import device_name
from trimtab.devices.nvml import context_bytes
from trimtab.diagnosis import paging, spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.advice import lifting_limits, more_room
from trimtab.diagnosis.checks.evidence import ENOUGH
from trimtab.diagnosis.checks.finding import Finding, counted, listed, seconds
from trimtab.diagnosis.checks.speed import are_copies_small
from trimtab.diagnosis.spans import Array
from trimtab.diagnosis.usage import IDLE, CardUsage
from trimtab.trace.reading import select
from trimtab.units import format_size

#: Memory is worth a finding from this share of a card, and a card is full from this one.
_MUCH_MEMORY, _FULL = 0.2, 0.85
#: Freeing and allocating again takes at most this long.
_MOST_ALLOCATION_S = 0.02
#: In a shorter gap between kernels, the cache is about to be used again.
_LONG_GAP_S = 0.25
#: A halo is worth a finding from this share of a piece's rows.
_WIDE_HALO = 0.25


def crashed(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    if not (analysis.job_failed and analysis.times_out_of_memory):
        return
    # A little more may be all that it lacked, so any limit below the whole card counts.
    whole = analysis.card_memory - context_bytes(analysis.card_memory)
    cards = [card.at_the_end() for card in analysis.usage.cards]
    inner = next((each for each in analysis.runtimes if len(each.unfit)), None)
    steps = [
        *lifting_limits(inner or analysis, whole, cards),
        "Smaller batches or types need less.",
    ]
    if inner:  # A runtime pages by itself where that helps.
        steps.append(
            f"The `DoesNotFit` error of {listed(inner.functions(inner.unfit))} says what else"
            " would help."
        )
    elif trace.number("could-page") in trace.events.kind:
        steps.insert(0, "Run it with `--page`, which keeps what does not fit in host memory.")
    elif analysis.job and analysis.job.memory:
        steps.append(
            "If its error says that no more can be paged, raise `--memory` from"
            f" {format_size(analysis.job.memory)}."
        )
    lasted = trace.seconds - analysis.lasted("queued")
    yield Finding(
        "out-of-memory",
        lasted,
        f"The job ran for {seconds(lasted)}, and failed when it could get no more GPU memory.",
        " ".join(steps),
        explains=("pool-retention", "paging"),
    )


def paged(analysis: Analysis) -> Iterator[Finding]:
    trace = analysis.trace
    if (total := paging.total(trace)) is None:
        return
    evidence = (
        f"{listed(analysis.functions(trace.paging.task)) or 'The work'} did not fit on the card,"
        f" and kernels waited {seconds(total.lost_s)} for pages:"
        f" {format_size(total.downloaded_bytes)} went out and {format_size(total.uploaded_bytes)}"
        f" came in, with up to {format_size(total.out_bytes)} off the card."
    )
    if total.cpu_operators:
        evidence += (
            f" Too big for the card, these ran on the CPU: {', '.join(total.cpu_operators)}."
        )
    yield Finding(
        "paging",
        total.lost_s,
        evidence,
        f"{format_size(total.needed_bytes)} of GPU memory would end it."
        f" {more_room(analysis, total.needed_bytes)} Smaller types or batches need less. If the"
        " weights are what moves, bigger batches do more with each copy.",
        explains=("unstable-kernel", "slow-device"),
    )


def halos(analysis: Analysis) -> Iterator[Finding]:
    trace, breakdown = analysis.trace, analysis.breakdown
    pieces = trace.pieces
    wide = select(pieces, pieces.halo_rows > _WIDE_HALO * (pieces.rows + pieces.halo_rows))
    # A call that runs whole has a halo only if it is periodic, and then no room would spare it.
    tasks, counts = np.unique(wide.task, return_counts=True)
    wide = select(wide, np.isin(wide.task, tasks[counts > 1]))
    if breakdown is None or len(wide.task) < ENOUGH:
        return
    share = float(wide.halo_rows.sum() / (wide.rows + wide.halo_rows).sum())
    # Copies and overhead lie between the pieces, and grow with their number too.
    of_task = spans.numbered(wide.task)
    count = int(of_task.max()) + 1
    lasted = spans.covered(
        spans.least(of_task, wide.start, count), spans.most(of_task, wide.end, count)
    )
    instead = (
        "`iterate` widens the halo on purpose, since that costs less than the copies it saves."
        if analysis.driver == "iterate"
        else "A smaller `halo=` helps too, if `check` accepts it, as does splitting along the"
        " longest axis."
    )
    yield Finding(
        "halo-overhead",
        lasted * share,
        f"{listed(analysis.functions(wide.task))} ran in {len(wide.task):,} pieces of about"
        f" {counted(round(wide.rows.mean()), 'row')}, each with {round(wide.halo_rows.mean()):,}"
        f" more as its halo. So {share:.0%} of what was uploaded and computed was thrown away.",
        f"More GPU memory makes the pieces longer. {more_room(analysis)} {instead}",
        explains=("tasks-too-small",),
    )


def retention(analysis: Analysis) -> Iterator[Finding]:
    usage, runs, copies = analysis.usage, analysis.trace.runs, analysis.trace.copies
    # While any card has tasks or copies, the runtime may give this one the next.
    starts = np.concatenate([runs.start[runs.device > 0], copies.start])
    ends = np.concatenate([runs.end[runs.device > 0], copies.end])
    has_no_work = spans.mean_active(starts, ends, usage.edges) < 1e-3
    for card in usage.cards:
        if is_seen := (card.cached_bytes >= 0).all():
            idle, kept = has_no_work & (card.use < IDLE), card.cached_bytes
            idle &= _lengths_of_stretches(idle, usage.seconds) > _LONG_GAP_S
        else:  # A pool then looks like data, so only what is kept after the last kernel counts.
            idle = np.cumsum(~(card.driver_use < IDLE)[::-1])[::-1] == 0
            kept = card.held_bytes - context_bytes(card.memory)
        idle &= kept > _MUCH_MEMORY * card.memory
        if not (card.memory and idle.any()):
            continue
        lasted, nbytes = float(usage.seconds[idle].sum()), usage.mean(kept, idle)
        if is_seen:
            live = format_size(int(usage.mean(card.live_bytes, idle)))
            what = f"PyTorch's cache kept {format_size(int(nbytes))} beyond the {live} in tensors"
            how = "call `torch.cuda.empty_cache()`"
        else:
            what = f"the program kept {format_size(int(nbytes))}, in a pool or in arrays"
            how = (
                "delete the arrays, and then empty the pool, as `torch.cuda.empty_cache()` and"
                " CuPy's `free_all_blocks()` do"
            )
        yield Finding(
            "pool-retention",
            lasted * nbytes / card.memory,
            f"For {seconds(lasted)} in which {device_name(card.device)} was idle, {what}.",
            f"That costs only others who want the card. When the GPU phase ends, {how}.",
            lasted_s=lasted / 2,
        )


def churn(analysis: Analysis) -> Iterator[Finding]:
    usage, runs = analysis.usage, analysis.trace.runs
    if len(analysis.trace.paging.task):
        return  # The pager frees memory all the time, and counts what that costs.
    for card in usage.cards:
        if is_counted := bool((card.cached_bytes >= 0).all()):
            # The last may be a single clean-up of many segments, as when a runtime closes.
            has_later = np.cumsum(card.frees) < card.frees.sum()
            card = replace(card, frees=card.frees * has_later)
        if (frees := int(card.frees.sum())) < ENOUGH:
            continue
        idle = usage.seconds * (1 - np.nan_to_num(card.driver_use))
        if is_counted:
            losses = np.minimum(idle, card.frees * _MOST_ALLOCATION_S)
        else:  # Samples catch a fall now and then, so those around it count too.
            losses = idle * (np.convolve(card.frees, [1, 1, 1], "same") > 0)
        lost = losses.sum()
        # A free and the allocation after it hold up two runs at most. The rest idle for other
        # reasons, which this finding must not hide.
        ends, held_up = np.sort(runs.end[runs.device == card.device]), 2 * frees
        if is_counted and held_up < len(ends):
            amid_runs = losses[(usage.edges[1:] > ends[0]) & (usage.edges[:-1] < ends[-1])].sum()
            lost -= max(0, amid_runs - np.sort(np.diff(ends))[-held_up:].sum())
        symptoms = ["unstable-kernel", "alternating-phases", "pool-retention"]
        if held_up >= len(ends) / 2:
            symptoms.append("tasks-too-small")
            if are_copies_small(analysis):
                symptoms.append("transfer-bound")  # A copy's time includes allocating its target.
        yield Finding(
            "allocation-churn",
            float(lost),
            f"Memory on {device_name(card.device)} went back to the driver"
            f" {'' if is_counted else 'at least '}{frees} times, and around those the card was"
            f" idle for {seconds(lost)}. Each free waits for the card, and allocating again is"
            " slow.",
            _against_churn(analysis, card, is_counted=is_counted),
            explains=tuple(symptoms),
        )


def _against_churn(analysis: Analysis, card: CardUsage, *, is_counted: bool) -> str:
    few_sizes = "Tensors of a few sizes are easier to reuse."
    if not (is_counted and analysis.trace.header.setup):  # Then no causes were recorded.
        limit = (analysis.job and analysis.job.gpu_memory) or np.inf
        room = np.minimum(limit, card.memory - card.outside_bytes.clip(0))
        if (card.held_bytes > _FULL * room).any():
            cause = "Its memory was nearly full, and a pool is emptied when it has no room."
            return f"{cause} {more_room(analysis)} {few_sizes}"
        return (
            "The trace does not say who freed it. Look in the loop for a call that empties the"
            " pool, or for buffers that are allocated without one and could be reused."
        )
    flushed = card.frees[card.was_flushed].sum()
    returned = card.frees[card.was_returned & ~card.was_flushed].sum()
    if 2 * (flushed + returned) < card.frees.sum():
        return (
            "There was room, so the program or a library asked for it. Take"
            " `torch.cuda.empty_cache()` out of the loop."
        )
    if flushed >= returned:
        return f"PyTorch emptied its cache for lack of room. {more_room(analysis)} {few_sizes}"
    return (
        "trimtab gave the cache back, as it does for each `reserve` and for programs that wait for"
        " the card. Reserve once around the loop, or give each program a share that fits beside"
        " the others', with `gpu_memory=`."
    )


def _lengths_of_stretches(holds: Array, seconds: Array) -> Array:
    """For each interval, how long `holds` stays as it is around it."""
    stretch = np.cumsum(np.append(False, np.diff(holds)))
    lengths: Array = np.bincount(stretch, seconds)[stretch]
    return lengths
