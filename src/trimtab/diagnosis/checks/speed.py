"""Checks for the same work taking longer: at first, at times, or on some device."""

from collections.abc import Iterator

import numpy as np

from trimtab.core.task_groups import CPU_SLOWDOWN
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, counted, seconds
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import Trace, device_name
from trimtab.units import format_size

#: A device is slow if it takes this many times as long. Copies vary more.
SLOWER, SLOWER_COPIES = 1.5, 2.0
CHECK_THE_DEVICE = (
    "Run `trimtab doctor` there, with `--compare` against a healthy node. It looks for throttling,"
    " a narrowed PCIe link, other users and fragmented memory."
)
_ENOUGH_RUNS = 8
#: A kernel is unstable if this share of its runs take this many times as long as its quick ones.
_OFTEN, _MUCH_LONGER = 0.1, 2.5
#: A change of speed is a step if it leaves at most this share of the variance. A ramp leaves 0.25.
_STEP = 0.15
#: Smaller copies say more of latency than of the link.
_LARGE_COPY = 256 << 10


def are_copies_small(analysis: Analysis) -> bool:
    """Then their time goes on starting them, and the link is not to blame."""
    copied = analysis.trace.copies.nbytes
    return bool(copied.sum() < _LARGE_COPY * len(copied))


def first_calls(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs, breakdown = analysis.kernels, analysis.trace.runs, analysis.breakdown
    if breakdown is None:
        return
    # Where the later calls vary as much, the first is nothing special.
    slow = kernels.is_slow_first & (
        kernels.seconds > 2 * spans.quantiles(kernels.group, kernels.warm, 0.9)
    )
    extra = (kernels.seconds - kernels.warm)[slow]
    excess = spans.covered(runs.start[slow], runs.start[slow] + extra)
    startup = breakdown.overall["startup"]
    evidence = [f"Starting CUDA took {seconds(startup)}."] if startup > excess / 10 else []
    if slow.any():
        worst = int(np.flatnonzero(slow)[extra.argmax()])
        evidence.append(
            f"The first call of {analysis.name(worst)} on {device_name(runs.device[worst])} took"
            f" {seconds(kernels.seconds[worst])}, and later ones {seconds(kernels.warm[worst])}."
        )
    if (count := len(np.unique(kernels.group[slow]))) > 1:
        evidence.append(f"That happened for {count} pairs of a device and a task's shapes.")
    yield Finding(
        "first-call-cost",
        excess + startup,
        " ".join(evidence),
        "That is compiling, tuning or loading, which a longer run pays only once. Leave it out of"
        " timings, keep the compiler's cache between runs, and pad inputs to a few shapes.",
    )


def unstable_kernels(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs = analysis.kernels, analysis.trace.runs
    rows, groups = _alike(analysis)
    times = kernels.seconds[rows]
    quick, counts = spans.quantiles(groups, times, 0.25), np.bincount(groups)[groups]
    is_slow = times > _MUCH_LONGER * quick
    often = np.bincount(groups, is_slow)[groups] >= np.maximum(3, _OFTEN * counts)
    is_slow &= often & (counts >= _ENOUGH_RUNS)
    if not is_slow.any():
        return
    widths = np.array([analysis.width(device) for device in range(runs.device.max() + 1)])
    lost = np.bincount(groups, is_slow * (times - quick) / widths[runs.device[rows]])
    its = groups == lost.argmax()
    run = int(rows[its][0])
    yield Finding(
        "unstable-kernel",
        float(lost.sum()),
        f"On {device_name(runs.device[run])}, with the same shapes, {analysis.name(run)} takes"
        f" {seconds(quick[its][0])} at times, but {is_slow[its].sum()} of its {its.sum()} runs took"
        f" about {seconds(float(np.median(times[its & is_slow])))}.",
        "Look for work that depends on the values, recompiling, garbage collection, disk access"
        " inside the task, or another program on the device.",
    )


def slowed_midway(analysis: Analysis) -> Iterator[Finding]:
    kernels, runs = analysis.kernels, analysis.trace.runs
    rows, groups = _alike(analysis)
    times = kernels.seconds[rows] + 1e-9
    ratios = np.log(times / spans.quantiles(groups, times, 0.0))
    is_compared = np.bincount(groups)[groups] >= _ENOUGH_RUNS
    for device in np.unique(runs.device[rows]):
        own = is_compared & (runs.device[rows] == device)
        if (step := _step(ratios[own])) is not None and step[1] >= SLOWER:
            first, factor = step
            yield Finding(
                "slow-device",
                float(times[own][first:].sum()) * (1 - 1 / factor) / analysis.width(device),
                f"{seconds(runs.start[rows[own][first]])} into the run, {device_name(device)}"
                f" became {factor:.1f} times slower at the same tasks, and stayed so.",
                CHECK_THE_DEVICE,
                explains=("unstable-kernel",),
            )


def slower_than_its_peers(analysis: Analysis) -> Iterator[Finding]:
    """A card that is slow gets less work, so the loss is the work that it did not do."""
    trace, kernels, breakdown = analysis.trace, analysis.kernels, analysis.breakdown
    if breakdown is None:
        return
    runs, weights, rates = trace.runs, breakdown.weights, copy_rates(trace)
    timed = kernels.is_ok & ~kernels.is_first
    for device in filter(None, weights):
        model = trace.gpus[device].name
        peers = [d for d in weights if d and trace.gpus[d].name == model]
        best = max(peers, key=weights.__getitem__)
        if best == device:
            continue
        on_best = timed & (runs.device == best)
        theirs = spans.least(kernels.kind[on_best], kernels.usual[on_best], len(timed))[
            kernels.kind
        ]
        own = timed & (runs.device == device) & np.isfinite(theirs)
        signs = []
        if (
            own.any()
            and (factor := kernels.usual[own].sum() / (theirs[own].sum() + 1e-9)) >= SLOWER
        ):
            signs.append(f"takes {factor:.1f} times as long over the same tasks")
        if device in rates and (factor := rates.get(best, 0.0) / rates[device]) >= SLOWER_COPIES:
            signs.append(f"uploads {factor:.1f} times slower, at {rates[device] / 1e9:.2g} GB/s,")
        if signs:
            missing = weights[best] - weights[device]
            busy = sum(breakdown.devices[best][use] for use in ("work", "copies"))
            yield Finding(
                "slow-device",
                busy * missing / (1 + missing),
                f"Beside {device_name(best)}, which is of the same model, {device_name(device)}"
                f" {' and '.join(signs).rstrip(',')}. It did {weights[device]:.0%} of the work,"
                f" against {weights[best]:.0%}.",
                CHECK_THE_DEVICE,
                lasted_s=busy * missing / weights[best],
                explains=("transfer-bound",) if "uploads" in signs[-1] else (),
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
            "Let it wait longer with `--wait`, or ask for less with `--gpu-memory`.",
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
        advice = (
            "Free the card, or let the task wait for it with `wait=`. If it could never fit,"
            " declare `split=`, or use smaller types."
        )
        for last in detours[-1:]:
            needed, room = int(events.needed_bytes[last]), int(events.room_bytes[last])
            cause += f": one needed {format_size(needed)}, and there was {format_size(room)}"
    yield Finding(
        "cpu-fallback",
        float(lasted * (1 - instead[fell].sum() / (kernels.seconds[fell].sum() + 1e-9))),
        f"{counted(fell.sum(), 'run')}, such as of {analysis.name(longest)}, took"
        f" {seconds(kernels.seconds[fell].sum())} on the CPU because {cause}."
        f"{'' if on_gpu[fell].all() else guess}",
        advice,
        explains=("submission-starved", "critical-path"),
    )


def copy_rates(trace: Trace) -> dict[int, float]:
    """Each GPU's usual bytes a second in large uploads, where it has had a few."""
    copies = trace.copies
    large = (copies.nbytes >= _LARGE_COPY) & (copies.end > copies.start)
    found = {device: large & (copies.target == device) for device in trace.gpus}
    return {
        device: float(np.median(copies.nbytes[own] / (copies.end - copies.start)[own]))
        for device, own in found.items()
        if own.sum() >= 2
    }


def _alike(analysis: Analysis) -> tuple[Array, Array]:
    """The runs that can be expected to take as long as others, and a number for each such set."""
    kernels, runs = analysis.kernels, analysis.trace.runs
    # With no arrays, what looks like an index may as well be what sets the work.
    is_known = (runs.nbytes > 0) | ((runs.device > 0) & (kernels.setting == runs.numbers))
    rows = np.flatnonzero(kernels.is_ok & ~kernels.is_first & is_known)
    return rows, spans.numbered(kernels.group[rows], runs.threads[rows], kernels.setting[rows])


def _step(values: Array) -> tuple[int, float] | None:
    """Where logarithms of times step from one level to another, and by what factor."""
    count, margin = len(values), _ENOUGH_RUNS // 2
    if count < 2 * _ENOUGH_RUNS or not (variance := values.var()):
        return None
    before = np.arange(margin, count - margin + 1)
    sums = np.cumsum(values)[before - 1]
    rises = (values.sum() - sums) / (count - before) - sums / before
    explained = rises**2 * before * (count - before) / count**2
    best = int(explained.argmax())
    if explained[best] < (1 - _STEP) * variance:
        return None
    return int(before[best]), float(np.exp(rises[best]))
