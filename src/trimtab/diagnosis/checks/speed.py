"""Checks for the same work taking longer: at first, at times, or on some device."""

from collections.abc import Iterator

import numpy as np

from trimtab.backends.base import device_name
from trimtab.core.task_groups import CPU_SLOWDOWN
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks import evidence
from trimtab.diagnosis.checks.advice import check_the_device, more_room
from trimtab.diagnosis.checks.evidence import ENOUGH, LARGE_COPY, SLOWER, SLOWER_COPIES
from trimtab.diagnosis.checks.finding import Finding, counted, seconds
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import select
from trimtab.units import format_size

#: A kernel is unstable if this share of its runs take this many times as long as its quick ones.
_OFTEN, _MUCH_LONGER = 0.1, 2.5
#: A change of speed is a step if it leaves at most this share of the variance. A ramp leaves 0.25.
_STEP = 0.15


def are_copies_small(analysis: Analysis) -> bool:
    """Then their time goes on starting them, and the link is not to blame."""
    copied = analysis.trace.copies.nbytes
    return bool(copied.sum() < LARGE_COPY * len(copied))


def first_calls(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs, breakdown = analysis.kernels, analysis.trace.runs, analysis.breakdown
    if breakdown is None:
        return
    # Where the later calls vary as much, the first is nothing special.
    slow = kernels.is_slow_first & (
        analysis.undisturbed > 2 * spans.quantiles(kernels.group, kernels.warm, 0.9)
    )
    extra = (kernels.seconds - kernels.warm)[slow]
    excess = spans.covered(runs.start[slow], runs.start[slow] + extra)
    startup = breakdown.overall["startup"] + analysis.early_startup
    signs = [f"Starting CUDA took {seconds(startup)}."] if startup > excess / 10 else []
    if analysis.job and analysis.job.sweep:
        advice = "Each job of the sweep pays that again. Give each job several values to work on."
    else:
        advice = "A process pays that once. Leave it out of timings, and do more in each process."
    if excess > startup / 10:
        worst = int(np.flatnonzero(slow)[extra.argmax()])
        signs.append(
            f"The first call of {analysis.name(worst)} on {device_name(runs.device[worst])} took"
            f" {seconds(kernels.seconds[worst])}, and later ones {seconds(kernels.warm[worst])}."
        )
        advice += " If the task compiles or tunes, keep the compiler's cache between runs."
        places = spans.numbered(kernels.name, runs.device)
        if (shapes := len(np.unique(kernels.group[slow & (places == places[worst])]))) > 1:
            signs.append(f"That happened for {shapes} shapes of its arrays.")
            advice += " Pad its inputs to fewer shapes."
    # One card's first call may run while another card is still starting.
    events = analysis.trace.events
    starting = events.kind == analysis.trace.number("context")
    either = spans.covered(
        np.append(runs.start[slow], events.start[starting]),
        np.append(runs.start[slow] + extra, events.end[starting]),
    )
    yield Finding("first-call-cost", min(excess + startup, either), " ".join(signs), advice)


def unstable_kernels(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs = analysis.kernels, analysis.trace.runs
    rows, groups = _alike(analysis)
    times = kernels.seconds[rows]
    quick, counts = spans.quantiles(groups, times, 0.25), np.bincount(groups)[groups]
    is_slow = analysis.undisturbed[rows] > _MUCH_LONGER * quick
    often = np.bincount(groups, is_slow)[groups] >= np.maximum(3, _OFTEN * counts)
    is_slow &= often & (counts >= ENOUGH)
    if not is_slow.any():
        return
    widths = np.array([analysis.width(device) for device in range(runs.device.max() + 1)])
    lost = np.bincount(groups, is_slow * (times - quick) / widths[runs.device[rows]])
    its = groups == lost.argmax()
    device = int(runs.device[run := int(rows[its][0])])
    yield Finding(
        "unstable-kernel",
        float(lost.sum()),
        f"On {device_name(device)}, with the same shapes, {analysis.name(run)} takes"
        f" {seconds(quick[its][0])} at times, but {is_slow[its].sum()} of its {its.sum()} runs took"
        f" about {seconds(float(np.median(times[its & is_slow])))}.",
        check_the_device(analysis, device)
        if any(card.device == device and card.neighbours_bytes for card in analysis.usage.cards)
        else "Look in the task for work that depends on the values, recompiling, garbage"
        " collection, or disk access.",
    )


def slowed_midway(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs = analysis.kernels, analysis.trace.runs
    rows, groups = _alike(analysis)
    times = kernels.seconds[rows] + 1e-9
    ratios = np.log(times / spans.quantiles(groups, times, 0.0))
    is_compared = np.bincount(groups)[groups] >= ENOUGH
    for device in np.unique(runs.device[rows]):
        own = is_compared & (runs.device[rows] == device)
        if (first := _step(ratios[own])) is None:
            continue
        timings = evidence.of_runs(analysis, rows[own], groups[own])
        before, after = select(timings, slice(first)), select(timings, slice(first, None))
        if factor := evidence.slowdown(after, before, SLOWER):
            yield Finding(
                "slow-device",
                float(after.seconds.sum()) * (1 - 1 / factor) / analysis.width(device),
                f"{seconds(runs.start[rows[own][first]])} into the run, {device_name(device)}"
                f" became {factor:.1f} times slower at the same tasks, and stayed so for"
                f" {len(after.key):,} runs.",
                check_the_device(analysis, device),
                explains=("unstable-kernel",),
            )


def slower_than_its_peers(analysis: Analysis) -> Iterator[Finding]:
    """A card that is slow gets less work, so the loss is the work that it did not do."""
    trace, kernels, breakdown = analysis.trace, analysis.kernels, analysis.breakdown
    if breakdown is None:
        return
    weights, keys = breakdown.weights, spans.numbered(kernels.kind, kernels.setting)

    def runs_on(device: int) -> evidence.Timings:
        rows = np.flatnonzero(kernels.is_ok & ~kernels.is_first & (trace.runs.device == device))
        return evidence.of_runs(analysis, rows, keys[rows])

    for device in filter(None, weights):
        model = trace.gpus[device].name
        peers = [d for d in weights if d and trace.gpus[d].name == model]
        best = max(peers, key=weights.__getitem__)
        if best == device:
            continue
        signs, runs = [], runs_on(device)
        if factor := evidence.slowdown(runs, runs_on(best), SLOWER):
            signs.append(f"took {factor:.1f} times as long over {len(runs.key):,} like runs")
        uploads, theirs = (evidence.of_uploads(analysis, each) for each in (device, best))
        if link := evidence.slowdown(uploads, theirs, SLOWER_COPIES):
            signs.append(f"took {link:.1f} times as long over {len(uploads.key):,} uploads")
        if signs:
            missing = weights[best] - weights[device]
            busy = sum(breakdown.devices[best][use] for use in ("work", "copies"))
            yield Finding(
                "slow-device",
                busy * missing / (1 + missing),
                f"Beside {device_name(best)}, which is of the same model, {device_name(device)}"
                f" {' and '.join(signs)}. It did {weights[device]:.0%} of the work, against"
                f" {weights[best]:.0%}.",
                check_the_device(analysis, device),
                lasted_s=busy * missing / weights[best],
                explains=("transfer-bound",) if link else (),
            )


def cpu_fallback(analysis: Analysis) -> Iterator[Finding]:
    trace, kernels, runs, events = (
        analysis.trace,
        analysis.kernels,
        analysis.trace.runs,
        analysis.trace.events,
    )
    detours = np.flatnonzero(events.kind == trace.number("cpu"))
    guess = f" A GPU is taken to be {CPU_SLOWDOWN} times as fast."
    if trace.header.source == "job" and len(detours):
        yield Finding(
            "cpu-fallback",
            (trace.seconds - events.start[detours[0]]) * (1 - 1 / CPU_SLOWDOWN),
            f"The job wanted a GPU, got none, and ran on the CPU by `--fallback cpu`.{guess}",
            "If the cards were taken, let it wait longer with `--wait`"
            + (
                f", or ask for less than {format_size(asked)} with `--gpu-memory`."
                if (asked := analysis.job and analysis.job.gpu_memory)
                else "."
            )
            + " If it needs more than a card has, PyTorch programs can use `--page`.",
        )
    is_lost = runs.why == trace.number("card-lost")
    fell = (runs.device == 0) & kernels.is_ok & (is_lost | (runs.why == trace.number("no-room")))
    if not fell.any():
        return
    on_gpu = spans.most(kernels.kind, runs.device, len(fell))[kernels.kind] > 0
    instead = np.where(on_gpu, kernels.ideal, kernels.seconds / CPU_SLOWDOWN)
    lasted = spans.covered(kernels.starts[fell[kernels.of_run]], kernels.ends[fell[kernels.of_run]])
    longest = int(np.argmax(fell * kernels.seconds))
    cause = "their GPU had failed"
    advice = "See the log for the card's error. A new process can use the card again."
    if not is_lost[fell].all():
        cause = "no GPU had room"
        needed = 0
        for last in detours[-1:]:
            needed, room = int(events.needed_bytes[last]), int(events.room_bytes[last])
            cause += f": one needed {format_size(needed)}, and there was {format_size(room)}"
        advice = more_room(analysis, needed)
        if any(card.neighbours_bytes and needed < card.memory for card in analysis.usage.cards):
            advice += " With `wait=`, the task waits for them."
        is_cut = np.isin(runs.task[longest], events.task[events.kind == trace.number("split")])
        advice += f" Smaller types need less{'' if is_cut else ', as do the pieces of `split=`'}."
    yield Finding(
        "cpu-fallback",
        float(lasted * (1 - instead[fell].sum() / (kernels.seconds[fell].sum() + 1e-9))),
        f"{counted(fell.sum(), 'run')}, such as of {analysis.name(longest)}, took"
        f" {seconds(kernels.seconds[fell].sum())} on the CPU because {cause}."
        f"{'' if on_gpu[fell].all() else guess}",
        advice,
        explains=("submission-starved", "critical-path"),
    )


def _alike(analysis: Analysis) -> tuple[Array, Array]:
    """The runs that can be expected to take as long as others, and a number for each such set."""
    kernels, runs = analysis.kernels, analysis.trace.runs
    # With no arrays, what looks like an index may as well be what sets the work.
    is_known = (runs.nbytes > 0) | ((runs.device > 0) & (kernels.setting == runs.numbers))
    rows = np.flatnonzero(kernels.is_ok & ~kernels.is_first & is_known)
    return rows, spans.numbered(kernels.group[rows], runs.threads[rows], kernels.setting[rows])


def _step(values: Array) -> int | None:
    """Where logarithms of times step from one level to another."""
    count, margin = len(values), ENOUGH
    if count < 2 * ENOUGH or not (variance := values.var()):
        return None
    before = np.arange(margin, count - margin + 1)
    sums = np.cumsum(values)[before - 1]
    rises = (values.sum() - sums) / (count - before) - sums / before
    explained = rises**2 * before * (count - before) / count**2
    best = int(explained.argmax())
    if explained[best] < (1 - _STEP) * variance:
        return None
    return int(before[best])
