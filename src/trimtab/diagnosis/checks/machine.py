"""Checks for problems that show in samples of the CPU and the cards. Most need no tasks."""

import re
from collections.abc import Iterator

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import Finding, counted, seconds
from trimtab.diagnosis.usage import IDLE
from trimtab.trace.schema import GIL_WAIT_NS

#: A card or a thread is flat out if it works for more than this share of the time.
_FLAT_OUT = 0.85
#: A program crowds itself if it has this many threads ready to run for each core.
_TOO_MANY = 1.5
_LEAST_PHASES, _LONG_KERNEL_S = 6, 5e-3
#: A command in which the launcher makes PyTorch's waits sleep.
_PYTHON = re.compile(r"(\S*[/\\])?python[\d.]*(\.exe)?'? (?!(-\w+ )*-[a-zA-Z]*[IES])")


def gil(analysis: Analysis) -> Iterator[Finding]:
    usage, runs, kernels = analysis.usage, analysis.trace.runs, analysis.kernels
    shares = runs.cpu / 1e9 / np.maximum(runs.end - runs.start, 1e-9)
    # A task that computes beside one that sleeps has the GIL to itself, even if not a whole core.
    computes = (runs.device == 0) & ((shares > 0.01) | (runs.cpu < 0))
    contended = spans.mean_active(runs.start[computes], runs.end[computes], usage.edges) > 1.5
    contended &= (usage.cores + usage.queued > 0.7) & (usage.cores < 1.35)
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
    usage, cores = analysis.usage, max(1, analysis.trace.header.cores)
    wanted, crowded = usage.cores + usage.queued, usage.is_crowded & (usage.seconds > 0)
    if not crowded.any():
        return
    # While a GPU has kernels or copies to get on with, only the CPU's own tasks are held up.
    copies, breakdown = analysis.trace.copies, analysis.breakdown
    moving = spans.mean_active(copies.start, copies.start + analysis.copy_seconds, usage.edges)
    covered = (usage.gpu_use + moving).clip(0, 1)
    on_gpus = 1.0 if breakdown is None else 1 - breakdown.weights.get(0, 0.0)
    waiting = usage.queued / np.maximum(wanted, 1) * (1 - covered * on_gpus)
    others, own = usage.mean(usage.others, crowded), usage.mean(wanted, crowded)
    causes, advice = [], []
    has_neighbours = others > min(usage.mean(usage.queued, crowded), cores) / 3
    # Among neighbours, threads that would have taken turns pile up, as a runtime's own do.
    # Samples miss the waits of short-lived threads, but not that they filled the cores.
    fills_cores = usage.mean(usage.cores, crowded) > _FLAT_OUT * cores
    if fills_cores or own > _TOO_MANY * cores * (2 if has_neighbours else 1):
        causes.append(f"it had {own:.1f} threads ready to run, on {counted(cores, 'core')}")
        advice.append(_against_own_threads(analysis))
    if has_neighbours:
        causes.append(f"other programs used {others:.1f} of the same cores")
        advice.append(_against_neighbours(analysis))
    if causes:
        yield Finding(
            "cpu-oversubscribed",
            float((usage.seconds * waiting)[crowded].sum()),
            f"For {seconds(usage.seconds[crowded].sum())}, its threads waited for a core"
            f" {usage.mean(usage.queued, crowded) / own:.0%} of the time: {', and '.join(causes)}.",
            " ".join(advice),
            explains=("unstable-kernel",),
        )


def _against_own_threads(analysis: Analysis) -> str:
    header, job = analysis.trace.header, analysis.job
    most = max(1, header.cores)
    if header.source == "runtime":
        fewer = (
            "The runtime already runs a task on each core, so leave out the threads that tasks or"
            " the program start themselves, or submit their work as tasks."
        )
    else:
        fewer = f"Run at most {most} of its busy threads or processes at a time."
    if job is None or (header.source == "runtime" and not job.cpus):
        return fewer
    if not job.cpus:
        return f"{fewer} If they are libraries' thread pools, `--cpus {most}` limits those."
    if job.cpus < job.most_cpus:
        return f"{fewer} Or give it more cores: `--cpus` is {job.cpus}, of {job.most_cpus} here."
    return fewer


def _against_neighbours(analysis: Analysis) -> str:
    if (job := analysis.job) and job.cpus:
        return (
            "Its cores were reserved, but that keeps off only jobs which reserve theirs too. Start"
            " the other programs with `--cpus` as well, or wait until they have ended."
        )
    if job and job.sweep and job.max_concurrent != 1:
        return (
            "If those are the sweep's other jobs, give each job cores of its own with `--cpus N`,"
            " or lower `--max-concurrent`."
        )
    if job is None and analysis.trace.header.job:  # It may have had `--cpus`.
        return "Keep the other programs off its cores, or wait until they have ended."
    return "Start each program with `trimtab run --cpus N`, which gives it cores of its own."


def spinning(analysis: Analysis) -> Iterator[Finding]:
    """A thread that launches kernels is busy too, but then the card has gaps."""
    usage, runs, header = analysis.usage, analysis.trace.runs, analysis.trace.header
    spun, where = 0.0, "one thread"
    for card in usage.cards:
        # The driver's figure counts other programs' kernels too.
        is_full = (card.driver_use > _FLAT_OUT) & (not card.neighbours_bytes)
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
        _against_spinning(analysis),
        lasted_s=spun / 2,
    )


def _against_spinning(analysis: Analysis) -> str:
    header = analysis.trace.header
    if header.source == "runtime":
        return "If it polls, as with a loop on `query()`, wait with `tt.synchronize()` instead."
    if header.setup is not None and header.setup.intercept:
        return (
            "`--intercept` already makes waits sleep, so the program polls or has asked to spin."
            " Have it wait with a call that synchronises, and leave CUDA's flags alone."
        )
    flag = (
        "run it with `--intercept` on Linux, or call"
        " `cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync)` at the start"
    )
    if _PYTHON.match(header.program):
        return (
            "PyTorch's waits already sleep in this job. If it polls, as with a loop on `query()`,"
            f" call `torch.cuda.synchronize()` instead. With another library, {flag}."
        )
    return f"CUDA's waits spin unless told otherwise: {flag}. A loop that polls spins even then."


def alternation(analysis: Analysis) -> Iterator[Finding]:
    usage, is_job = analysis.usage, analysis.trace.header.source == "job"
    if is_job and any(card.neighbours_bytes for card in usage.cards):
        return  # The phases of the card may be another program's.
    if analysis.driver is not None:
        return  # The program has no say in the order.
    # A core or so may be only waiting for the card.
    on_gpu = (usage.gpu_use > 0.6) & (usage.cores < 1.5) & (usage.cpu_runs < IDLE)
    on_cpu = (usage.gpu_use < IDLE) & (usage.cores + usage.queued > 0.5)
    phases = 1 + np.count_nonzero(np.diff(on_gpu[on_gpu | on_cpu]))
    if phases < _LEAST_PHASES:
        return
    first, last = np.flatnonzero(on_gpu)[[0, -1]]
    # The driver's figure lags, so a gap is timed from where that falls past a half to where it
    # rises past it. Starting up and ending overlap with nothing.
    in_gap = usage.gpu_use < 0.5
    in_gap[:first] = in_gap[last:] = False
    computing = usage.mean(on_cpu, in_gap & (usage.gpu_use < IDLE))
    gpu_s, cpu_s = float(usage.seconds[on_gpu].sum()), float(usage.seconds @ in_gap) * computing
    advice = (
        "Prepare the next step before waiting for this one, or in a thread or a loader's workers."
    )
    # A second job would wait in the queue for the cores that this one has reserved.
    leaves_cores = not (job := analysis.job) or 2 * job.cpus <= job.most_cpus
    if leaves_cores and all(2 * c.held_bytes.max(initial=0) < c.memory for c in usage.cards):
        advice += " Or run two such jobs at once, each with half of the card as its `--gpu-memory`."
    devices = {} if analysis.breakdown is None else analysis.breakdown.devices
    if cards := [uses for device, uses in devices.items() if device]:
        # A card that idles with tasks ready is not waiting for the CPU's turn to end.
        unsubmitted, blocked = (
            min(u[use] for u in cards) for use in ("submission", "dependencies")
        )
        cpu_s = min(cpu_s, unsubmitted + blocked)
        advice = (
            "Prepare the next step while the GPU does this one, with `submit` or `map`."
            if unsubmitted > blocked
            else "Its tasks wait for each other. Submit a second, independent series beside them."
        )
    yield Finding(
        "alternating-phases",
        min(gpu_s, cpu_s),
        f"The CPU and the GPU took turns, in {phases} phases: {seconds(cpu_s)} with the GPU idle,"
        f" and {seconds(gpu_s)} with the CPU waiting for it.",
        advice,
        explains=("submission-starved", "pool-retention", "critical-path"),
    )
