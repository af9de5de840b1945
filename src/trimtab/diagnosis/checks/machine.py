"""Checks for problems that show in samples of the CPU and the cards. Most need no tasks."""

from collections.abc import Iterator

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, counted, seconds
from trimtab.diagnosis.checks.speed import are_copies_small
from trimtab.trace.reading import device_name
from trimtab.trace.schema import GIL_WAIT_NS
from trimtab.units import format_size

#: Threads are crowded if they wait for a core this share of the time that they want one.
_CROWDED = 0.25
#: Shares of the time: a card or a thread is flat out above the first, and idle below the second.
_FLAT_OUT, _IDLE = 0.85, 0.2
#: Memory is worth a finding from this share of a card.
_MUCH_MEMORY = 0.2
#: Freeing and allocating again takes at most this long, and matters from this many times.
_MOST_ALLOCATION_S, _MANY_FREES = 0.02, 8
_LEAST_PHASES, _LONG_KERNEL_S = 6, 5e-3


def gil(analysis: Analysis) -> Iterator[Finding]:
    usage, runs, kernels = analysis.usage, analysis.trace.runs, analysis.kernels
    contended = (usage.cpu_runs > 1.5) & (usage.cores + usage.queued > 0.7) & (usage.cores < 1.35)
    shares = runs.cpu / 1e9 / np.maximum(runs.end - runs.start, 1e-9)
    # A task that computes beside one that sleeps has a whole core, and loses nothing.
    is_held_up = (runs.device == 0) & (shares > 0.01) & (shares < 0.75)
    is_mostly = kernels.seconds[is_held_up].sum() > kernels.seconds[runs.device == 0].sum() / 2
    if not (contended.any() and is_mostly) or usage.mean(usage.queued, contended) > 0.75:
        return
    if (waited := float(np.median(usage.late_s[contended]))) < GIL_WAIT_NS / 1e9:
        return
    at_once = np.minimum(usage.cpu_runs, max(1, analysis.trace.header.cores))[contended]
    worst = int(np.argmax(is_held_up * kernels.seconds))
    yield Finding(
        "gil-bound",
        float((usage.seconds[contended] * (1 - 1 / at_once)).sum()),
        f"{usage.mean(usage.cpu_runs, contended):.1f} tasks at a time,"
        f" such as {analysis.name(worst)}, used {usage.mean(usage.cores, contended):.1f} cores"
        f" between them, and a thread that woke waited {seconds(waited)} for the GIL.",
        "Move the loop into NumPy, PyTorch or compiled code that releases the GIL, or run the same"
        " tasks in processes with `tt.Cluster`.",
        explains=("unstable-kernel", "slow-device"),
    )


def oversubscription(analysis: Analysis) -> Iterator[Finding]:
    usage, cores = analysis.usage, analysis.trace.header.cores
    wanted = usage.cores + usage.queued
    crowded = (usage.queued > _CROWDED * wanted) & (usage.seconds > 0)
    if not crowded.any():
        return
    # While a GPU has kernels or copies to get on with, only the CPU's own tasks are held up.
    copies, breakdown = analysis.trace.copies, analysis.breakdown
    covered = (usage.gpu_use + spans.mean_active(copies.start, copies.end, usage.edges)).clip(0, 1)
    on_gpus = 1.0 if breakdown is None else 1 - breakdown.weights.get(0, 0.0)
    waiting = usage.queued / np.maximum(wanted, 1) * (1 - covered * on_gpus)
    others, own = usage.mean(usage.others, crowded), usage.mean(wanted, crowded)
    if others > usage.mean(usage.queued, crowded) / 3:
        cause = f"other programs used {others:.1f} of the same cores"
        advice = "Start each program with `trimtab run --cpus N`, which gives it cores of its own."
    else:
        cause = f"it had {own:.1f} threads ready to run, on {counted(cores, 'core')}"
        advice = (
            "Its thread pools multiply, which costs up to this much. Use fewer workers, or limit"
            " the pools: `trimtab run --cpus N` does, as does `OMP_NUM_THREADS`."
        )
    yield Finding(
        "cpu-oversubscribed",
        float((usage.seconds * waiting)[crowded].sum()),
        f"For {seconds(usage.seconds[crowded].sum())}, its threads waited for a core"
        f" {usage.mean(usage.queued, crowded) / own:.0%} of the time: {cause}.",
        advice,
        explains=("unstable-kernel",),
    )


def spinning(analysis: Analysis) -> Iterator[Finding]:
    """A thread that launches kernels is busy too, but then the card has gaps."""
    usage, runs, header = analysis.usage, analysis.trace.runs, analysis.trace.header
    spun, where = 0.0, "one thread"
    for card in usage.cards:
        # The driver's figure counts other programs' kernels too.
        is_full = (card.driver_use > _FLAT_OUT) & (card.outside_bytes <= card.held_bytes)
        if header.source == "job":
            spun = max(spun, usage.seconds[is_full & (usage.busiest > _FLAT_OUT)].sum())
            continue
        lengths = runs.end - runs.start
        during = usage.edges[1:].searchsorted(runs.end).clip(max=len(is_full) - 1)
        spins = (runs.device == card.device) & (lengths > _LONG_KERNEL_S) & is_full[during]
        spins &= runs.cpu / 1e9 > lengths / 2
        if spins.any():
            spun += np.minimum(runs.cpu / 1e9, lengths)[spins].sum()
            where = analysis.name(int(np.argmax(spins * lengths)))
    yield Finding(
        "spin-wait",
        spun / max(1, header.cores),
        f"For {seconds(spun)}, {where} kept a core busy while the GPU was busy without a gap.",
        "CUDA's waits spin unless told otherwise, and so does a loop on `query()`. Wait with"
        " `tt.synchronize()` or a blocking event, or call"
        " `cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync)` at the start.",
        lasted_s=spun / 2,
    )


def retention(analysis: Analysis) -> Iterator[Finding]:
    usage = analysis.usage
    for card in usage.cards:
        is_seen, idle = (card.cached_bytes >= 0).all(), card.use < _IDLE
        kept = card.cached_bytes if is_seen else card.held_bytes
        # From outside, a pool looks like data, so only what is kept after the last kernel counts.
        idle &= True if is_seen else np.cumsum(~idle[::-1])[::-1] == 0
        idle &= kept > _MUCH_MEMORY * card.memory
        if not (card.memory and idle.any()):
            continue
        lasted, nbytes = float(usage.seconds[idle].sum()), usage.mean(kept, idle)
        what = (
            f"PyTorch's cache kept {format_size(int(nbytes))} beyond the"
            f" {format_size(int(usage.mean(card.live_bytes, idle)))} in tensors"
            if is_seen
            else f"the program kept {format_size(int(nbytes))}, in a pool or in arrays"
        )
        yield Finding(
            "pool-retention",
            lasted * nbytes / card.memory,
            f"For {seconds(lasted)} in which {device_name(card.device)} was idle, {what}.",
            "Give it back when the GPU phase ends, rather than turning the pool off:"
            " `torch.cuda.empty_cache()`, or `free_all_blocks()` on CuPy's pool.",
            lasted_s=lasted / 2,
        )


def churn(analysis: Analysis) -> Iterator[Finding]:
    usage, runs = analysis.usage, analysis.trace.runs
    for card in usage.cards:
        if (frees := int(card.frees.sum())) < _MANY_FREES:
            continue
        idle = usage.seconds * (1 - np.nan_to_num(card.driver_use))
        if is_counted := (card.cached_bytes >= 0).all():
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
            f" idle for {seconds(lost)}.",
            "Each allocation from the driver is slow, and each free waits for the card. Keep the"
            " pool on, take `empty_cache()` out of the loop, and reuse buffers. If the cache is"
            " fragmented, set `PYTORCH_ALLOC_CONF=expandable_segments:True`.",
            explains=tuple(symptoms),
        )


def alternation(analysis: Analysis) -> Iterator[Finding]:
    usage = analysis.usage
    # A core or so may be only waiting for the card.
    on_gpu = (usage.gpu_use > 0.6) & (usage.cores < 1.5) & (usage.cpu_runs < _IDLE)
    on_cpu = (usage.gpu_use < _IDLE) & (usage.cores + usage.queued > 0.5)
    phases = 1 + np.count_nonzero(np.diff(on_gpu[on_gpu | on_cpu]))
    if phases < _LEAST_PHASES:
        return
    first, last = np.flatnonzero(on_gpu)[[0, -1]]
    # The driver's figure lags, so a gap is timed from where that falls past a half to where it
    # rises past it. Starting up and ending overlap with nothing.
    in_gap = usage.gpu_use < 0.5
    in_gap[:first] = in_gap[last:] = False
    computing = usage.mean(on_cpu, in_gap & (usage.gpu_use < _IDLE))
    gpu_s, cpu_s = float(usage.seconds[on_gpu].sum()), float(usage.seconds @ in_gap) * computing
    yield Finding(
        "alternating-phases",
        min(gpu_s, cpu_s),
        f"The CPU and the GPU took turns, in {phases} phases: {seconds(cpu_s)} with the GPU idle,"
        f" and {seconds(gpu_s)} with the CPU waiting for it.",
        "Prepare the next step while the GPU does this one, with `submit` or `map`. Or run two"
        " such jobs together, each with `tt.reserve` around its GPU phase.",
        explains=("submission-starved", "pool-retention", "critical-path"),
    )
