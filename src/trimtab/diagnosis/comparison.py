"""What differs between traces: of two runs, two nodes, or the ranks of one program."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.backends.base import device_name
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.breakdown import USES
from trimtab.diagnosis.checks import evidence
from trimtab.diagnosis.checks.advice import check_the_device
from trimtab.diagnosis.checks.evidence import ENOUGH, SLOWER, SLOWER_COPIES
from trimtab.diagnosis.checks.finding import Finding, counted, seconds
from trimtab.units import format_size

#: Figures differ if one is this many times another, and the gap is this share of the longest run.
_RATIO, _SHARE = 1.25, 0.05
_MOST_KERNELS, _ENOUGH_RUNS = 10, 3

#: A kernel's name and shape, and the model of the device that ran it.
Kernel = tuple[str, str, str]


class _Times(NamedTuple):
    usual: float
    #: How many times that was waited for, one after another.
    waits: float
    rows: spans.Array


class _Uploads(NamedTuple):
    rate: float
    device: int
    timings: evidence.Timings


class Comparison:
    """Of traces from one kind of source."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self._studies = analyses
        self._kernels = [_kernels(analysis) if len(analyses) > 1 else {} for analysis in analyses]
        self._uploads = [_slowest_uploads(analysis) for analysis in analyses]
        self._longest = max(analysis.trace.seconds for analysis in analyses)

    def differences(self) -> list[dict[str, Any]]:
        found = [*self._settings(), *self._figures(), *self._kernel_times()]
        paths = [analysis.trace.path for analysis in self._studies]
        return [
            {"what": what, "values": dict(zip(paths, values, strict=True))}
            for what, values in found
        ]

    def findings(self, analysis: Analysis) -> Iterator[Finding]:
        """Where another trace shows that the same hardware can do the same work faster."""
        index = self._studies.index(analysis)
        others = [i for i in range(len(self._studies)) if i != index]
        found = [f for other in others for f in self._beside(index, other)]
        if found:
            yield max(found, key=lambda finding: finding.lost_s)

    def _beside(self, index: int, other: int) -> Iterator[Finding]:
        analysis, peer = self._studies[index], self._studies[other]
        where = f"as in {peer.trace.path}"
        # The values of a sweep may set how much work the same tasks are.
        if not (analysis.job and analysis.job.sweep) or _is_same_command(analysis, peer):
            yield from self._slower_tasks(index, other, where)
        if _models(analysis) != _models(peer):
            return
        own, theirs = self._uploads[index], self._uploads[other]
        if (
            analysis.breakdown
            and own
            and theirs
            and own.rate < theirs.rate
            and (factor := evidence.slowdown(own.timings, theirs.timings, SLOWER_COPIES))
        ):
            yield Finding(
                "slow-device",
                analysis.breakdown.overall["copies"] * (1 - 1 / factor),
                f"{len(own.timings.key):,} uploads to {device_name(own.device)} took"
                f" {factor:.1f} times as long {where}, at up to {own.rate / 1e9:.2g} GB/s.",
                check_the_device(analysis, own.device),
                explains=("transfer-bound",),
            )
        if not (_shows_its_card(analysis) and _shows_its_card(peer)):
            return
        took, could = _gpu_seconds(analysis), _gpu_seconds(peer)
        least = took - float(
            analysis.usage.queued * analysis.usage.gpu_use @ analysis.usage.seconds
        )
        if _is_same_command(analysis, peer) and least > SLOWER * could:
            yield Finding(
                "slow-device",
                took - could,
                f"The same command kept its GPU busy {took / could:.1f} times as long {where}."
                " The traces cannot show whether both had the same input.",
                check_the_device(analysis, analysis.usage.cards[0].device),
            )

    def _slower_tasks(self, index: int, other: int, where: str) -> Iterator[Finding]:
        analysis, own, theirs = self._studies[index], self._kernels[index], self._kernels[other]
        for model in {kernel[2] for kernel in own}:
            shared = [kernel for kernel in own if kernel[2] == model and kernel in theirs]
            took = sum(own[kernel].usual * own[kernel].waits for kernel in shared)
            could = sum(theirs[kernel].usual * own[kernel].waits for kernel in shared)
            if took <= SLOWER * could:
                continue
            slow, quick = self._timings(index, shared), self._timings(other, shared)
            if factor := evidence.slowdown(slow, quick, SLOWER):
                device = int(analysis.trace.runs.device[own[shared[0]].rows[0]])
                yield Finding(
                    "slow-device",
                    took - could,
                    f"On its {model}, {len(slow.key):,} runs of the same tasks took {factor:.1f}"
                    f" times as long {where}.",
                    check_the_device(analysis, device),
                )

    def _timings(self, index: int, kernels: Sequence[Kernel]) -> evidence.Timings:
        rows = [self._kernels[index][kernel].rows for kernel in kernels]
        keys = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return evidence.of_runs(self._studies[index], np.concatenate(rows), keys)

    def _settings(self) -> Iterator[tuple[str, list[Any]]]:
        headers = [analysis.trace.header for analysis in self._studies]
        settings: dict[str, list[Any]] = {
            "host": [header.host for header in headers],
            "program": [header.program for header in headers],
            "CPU": [header.cpu for header in headers],
            "cores": [str(header.cores) for header in headers],
            "GPUs": [", ".join(_models(analysis)) or "none" for analysis in self._studies],
            "GPU memory": [
                ", ".join(format_size(gpu.memory) for gpu in analysis.trace.gpus.values()) or "none"
                for analysis in self._studies
            ],
            "limit on GPU memory": [
                format_size(limit) if (limit := h.setup and h.setup.gpu_memory) else "none"
                for h in headers
            ],
            "failed": ["yes" if analysis.job_failed else "no" for analysis in self._studies],
            "tasks": [f"{analysis.tasks:,}" for analysis in self._studies],
        }
        return ((what, values) for what, values in settings.items() if len(set(values)) > 1)

    def _figures(self) -> Iterator[tuple[str, list[Any]]]:
        analyses, least_s = self._studies, _SHARE * self._longest
        times = {"whole run": [analysis.trace.seconds for analysis in analyses]}
        for use, words in USES.items():
            times[words] = [s.breakdown.overall[use] if s.breakdown else 0.0 for s in analyses]
        times["GPU busy"] = [_gpu_seconds(analysis) for analysis in analyses]
        times["CPU time"] = [float(s.usage.cores @ s.usage.seconds) for s in analyses]
        times["threads waiting for a core"] = [
            float(s.usage.queued @ s.usage.seconds) for s in analyses
        ]
        for what, values in times.items():
            if _differ(values, least_s):
                yield what, [seconds(max(value, 0)) for value in values]
        rates = [None if uploads is None else uploads.rate for uploads in self._uploads]
        if _differ(rates, 0):
            yield "slowest upload rate", [rate and f"{rate / 1e9:.2g} GB/s" for rate in rates]
        shortages = [analysis.times_out_of_memory for analysis in analyses]
        if _differ(shortages, 0):
            yield "out of memory", [counted(count, "time") for count in shortages]
        traces = [analysis.trace for analysis in analyses]
        sizes = {
            "copied": [trace.copies.nbytes.sum() for trace in traces],
            "paged in": [trace.paging.upload_bytes.sum(dtype=float) for trace in traces],
            "most GPU memory": [t.gpu_samples.held_bytes.max(initial=0) for t in traces],
            "most held by others": [t.gpu_samples.outside_bytes.max(initial=0) for t in traces],
            "most host memory": [t.cpu_samples.resident_bytes.max(initial=0) for t in traces],
        }
        for what, amounts in sizes.items():
            if _differ(amounts, 1 << 20):
                yield what, [format_size(int(amount)) for amount in amounts]

    def _kernel_times(self) -> Iterator[tuple[str, list[Any]]]:
        found = []
        for kernel in {kernel for kernels in self._kernels for kernel in kernels}:
            entries = [kernels.get(kernel) for kernels in self._kernels]
            known = [entry for entry in entries if entry is not None]
            times = [entry.usual for entry in known]
            at_stake = max((time - min(times)) * waits for time, waits, _ in known)
            if _differ(times, 0) and at_stake > _SHARE * self._longest:
                found.append(
                    (at_stake, kernel, [entry and seconds(entry.usual) for entry in entries])
                )
        for _, (name, _, model), values in sorted(found, reverse=True)[:_MOST_KERNELS]:
            yield f"{name}() on {model}", values


def _kernels(analysis: Analysis) -> dict[Kernel, _Times]:
    trace, kernels, runs = analysis.trace, analysis.kernels, analysis.trace.runs
    rows = np.flatnonzero(kernels.is_ok & (kernels.peers >= _ENOUGH_RUNS))
    # Where numbers recur they may be sizes, and then a run is like only those with the same.
    alike = spans.numbered(kernels.group[rows], runs.numbers[rows])
    recurs = np.bincount(alike)[alike] >= _ENOUGH_RUNS
    numbers = np.where(recurs, runs.numbers[rows], -1)
    sets = spans.numbered(kernels.group[rows], numbers)
    usual = spans.quantiles(sets, kernels.warm[rows], 0.5)
    found: dict[Kernel, _Times] = {}
    for members in np.split(np.argsort(sets, kind="stable"), np.cumsum(np.bincount(sets)))[:-1]:
        run = rows[first := members[0]]
        device = int(runs.device[run])
        model = trace.gpus[device].name if device else trace.header.cpu or "CPU"
        shape = f"{trace.texts[runs.shape[run]]} {numbers[first]}"
        kernel = trace.texts[kernels.name[run]], shape, model
        waits = len(members) / analysis.width(device)
        time, before, known = found.get(kernel, _Times(0.0, 0.0, rows[:0]))
        found[kernel] = _Times(
            (time * before + float(usual[first]) * waits) / (before + waits),
            before + waits,
            np.concatenate([known, rows[members]]),
        )
    return found


def _slowest_uploads(analysis: Analysis) -> _Uploads | None:
    timed = {device: evidence.of_uploads(analysis, device) for device in analysis.trace.gpus}
    found = (
        _Uploads(rate, device, timings)
        for device, timings in timed.items()
        if (rate := evidence.upload_rate(timings))
    )
    return min(found, key=lambda uploads: uploads.rate, default=None)


def _is_same_command(analysis: Analysis, peer: Analysis) -> bool:
    return analysis.trace.header.program == peer.trace.header.program


def _shows_its_card(analysis: Analysis) -> bool:
    """Whether it is of a job whose time on the GPU was all its own, and that of all its work."""
    trace, usage = analysis.trace, analysis.usage
    is_cut_short = not trace.is_closed or analysis.job_failed
    return (
        trace.header.source == "job"
        and not (is_cut_short or len(trace.paging.task))
        and not any(card.neighbours_bytes for card in usage.cards)
        and int(np.count_nonzero(usage.gpu_use)) >= ENOUGH
    )


def _models(analysis: Analysis) -> list[str]:
    return [gpu.name for gpu in analysis.trace.gpus.values()]


def _gpu_seconds(analysis: Analysis) -> float:
    return float(analysis.usage.gpu_use @ analysis.usage.seconds)


def _differ(values: Sequence[float | None], least: float) -> bool:
    known = [value for value in values if value is not None]
    return bool(known) and max(known) > max(_RATIO * min(known), min(known) + least)
