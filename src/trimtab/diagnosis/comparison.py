"""What differs between traces: of two runs, two nodes, or the ranks of one program."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.breakdown import USES
from trimtab.diagnosis.checks.finding import Finding, seconds
from trimtab.diagnosis.checks.speed import CHECK_THE_DEVICE, SLOWER, SLOWER_COPIES, copy_rates
from trimtab.units import format_size

#: Figures differ if one is this many times another, and the gap is this share of the longest run.
_RATIO, _SHARE = 1.25, 0.05
_MOST_KERNELS, _ENOUGH_RUNS = 10, 3

#: A kernel's name and shape, and the model of the device that ran it.
Kernel = tuple[str, str, str]


class Comparison:
    """Of traces from one kind of source."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self._studies = analyses
        self._kernels = [_kernels(analysis) if len(analyses) > 1 else {} for analysis in analyses]
        self._rates = [min(copy_rates(s.trace).values(), default=None) for s in analyses]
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
        own, theirs = self._kernels[index], self._kernels[other]
        where = f"as in {peer.trace.path}"
        for model in {kernel[2] for kernel in own}:
            shared = [kernel for kernel in own if kernel[2] == model and kernel in theirs]
            took = sum(own[kernel][0] * own[kernel][1] for kernel in shared)
            could = sum(theirs[kernel][0] * own[kernel][1] for kernel in shared)
            if took > SLOWER * could > 0:
                evidence = (
                    f"The same tasks take {took / could:.1f} times as long on its {model} {where}."
                )
                yield Finding("slow-device", took - could, evidence, CHECK_THE_DEVICE)
        if _models(analysis) != _models(peer):
            return
        rate, best = self._rates[index], self._rates[other]
        if analysis.breakdown and rate and best and best > SLOWER_COPIES * rate:
            yield Finding(
                "slow-device",
                analysis.breakdown.overall["copies"] * (1 - rate / best),
                f"Uploads run at {rate / 1e9:.2g} GB/s, not {best / 1e9:.2g} {where}.",
                CHECK_THE_DEVICE,
                explains=("transfer-bound",),
            )
        took, could = _gpu_seconds(analysis), _gpu_seconds(peer)
        is_same_job = analysis.trace.header.program == peer.trace.header.program
        if analysis.trace.header.source == "job" and is_same_job and took > SLOWER * could > 0:
            evidence = (
                f"The same command keeps its GPU busy {took / could:.1f} times as long {where}."
            )
            yield Finding("slow-device", took - could, evidence, CHECK_THE_DEVICE)

    def _settings(self) -> Iterator[tuple[str, list[Any]]]:
        headers = [analysis.trace.header for analysis in self._studies]
        settings: dict[str, list[Any]] = {
            "host": [header.host for header in headers],
            "program": [header.program for header in headers],
            "CPU": [header.cpu for header in headers],
            "cores": [str(header.cores) for header in headers],
            "GPUs": [", ".join(_models(analysis)) or "none" for analysis in self._studies],
            "tasks": [str(analysis.graph.count) for analysis in self._studies],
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
        if _differ(rates := self._rates, 0):
            yield "slowest upload rate", [rate and f"{rate / 1e9:.2g} GB/s" for rate in rates]
        traces = [analysis.trace for analysis in analyses]
        sizes = {
            "copied": [trace.copies.nbytes.sum() for trace in traces],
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
            times = [time for time, _ in known]
            at_stake = max((time - min(times)) * count for time, count in known)
            if _differ(times, 0) and at_stake > _SHARE * self._longest:
                found.append((at_stake, kernel, [entry and seconds(entry[0]) for entry in entries]))
        for _, (name, _, model), values in sorted(found, reverse=True)[:_MOST_KERNELS]:
            yield f"{name}() on {model}", values


def _kernels(analysis: Analysis) -> dict[Kernel, tuple[float, float]]:
    """Each kernel's usual time, and how many times that was waited for, one after another."""
    trace, kernels, runs = analysis.trace, analysis.kernels, analysis.trace.runs
    rows = np.flatnonzero(kernels.is_ok & (kernels.peers >= _ENOUGH_RUNS))
    # Where numbers recur they may be sizes, and then a run is like only those with the same.
    alike = spans.numbered(kernels.group[rows], runs.numbers[rows])
    recurs = np.bincount(alike)[alike] >= _ENOUGH_RUNS
    numbers = np.where(recurs, runs.numbers[rows], -1)
    sets = spans.numbered(kernels.group[rows], numbers)
    usual = spans.quantiles(sets, kernels.warm[rows], 0.5)
    found: dict[Kernel, tuple[float, float]] = {}
    for first, count in zip(
        *np.unique(sets, return_index=True, return_counts=True)[1:], strict=True
    ):
        run = rows[first]
        device = int(runs.device[run])
        model = trace.gpus[device].name if device else trace.header.cpu or "CPU"
        shape = f"{trace.texts[runs.shape[run]]} {numbers[first]}"
        kernel = trace.texts[kernels.name[run]], shape, model
        waits = int(count) / analysis.width(device)
        time, before = found.get(kernel, (0.0, 0.0))
        found[kernel] = (
            (time * before + float(usual[first]) * waits) / (before + waits),
            before + waits,
        )
    return found


def _models(analysis: Analysis) -> list[str]:
    return [gpu.name for gpu in analysis.trace.gpus.values()]


def _gpu_seconds(analysis: Analysis) -> float:
    return float(analysis.usage.gpu_use @ analysis.usage.seconds)


def _differ(values: Sequence[float | None], least: float) -> bool:
    known = [value for value in values if value is not None]
    return bool(known) and max(known) > max(_RATIO * min(known), min(known) + least)
