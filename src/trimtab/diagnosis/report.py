"""`trimtab explain`: from the files to the verdict, as JSON and in words."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final

import msgspec
import numpy as np

from trimtab.backends.base import device_name
from trimtab.diagnosis import paging
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.breakdown import USES
from trimtab.diagnosis.checks import diagnose
from trimtab.diagnosis.checks.finding import Finding, counted, listed, seconds
from trimtab.diagnosis.comparison import Comparison
from trimtab.ledger.paging import Paging
from trimtab.trace import reading
from trimtab.trace.schema import WAIT
from trimtab.units import format_size, printable

Json = dict[str, Any]

#: What a run's time goes on. The last five are for a trace with no tasks.
PARTS: Final = USES | {
    "before": "before the first task",
    "after": "after the last task",
    "queued": "waiting in the queue",
    "gpu": "with a GPU busy",
    "cpu": "computing on the host alone",
    "crowded": "waiting for a core",
    "idle": "idle, or waiting for the disk or the network",
}
#: More traces than this are summed up.
FEW: Final = 4
_WIDTH = 100


def analyse_all(paths: Sequence[str]) -> list[Analysis]:
    """Each trace once. A job's is followed by those of its own runtimes."""
    analyses: dict[str, Analysis] = {}
    waiting = list(paths)
    while waiting:
        if (key := os.path.realpath(path := waiting.pop(0))) not in analyses:
            analyses[key] = Analysis(reading.read(path))
            waiting[:0] = reading.companions(analyses[key].trace)
    alike: dict[tuple[str, str], list[Analysis]] = defaultdict(list)
    for analysis in analyses.values():
        alike[analysis.trace.header.source, analysis.trace.header.job].append(analysis)
    for outer in analyses.values():
        if outer.trace.header.source == "job":
            outer.runtimes = alike["runtime", outer.trace.header.job]
            for inner in outer.runtimes:
                inner.job = outer.job
    return list(analyses.values())


def explain(analyses: Sequence[Analysis]) -> Json:
    findings: dict[Analysis, list[Finding]] = {}
    differences = []
    for source in dict.fromkeys(analysis.trace.header.source for analysis in analyses):
        alike = [analysis for analysis in analyses if analysis.trace.header.source == source]
        comparison = Comparison(alike)
        differences += comparison.differences()
        findings |= {
            analysis: diagnose(analysis, comparison.findings(analysis)) for analysis in alike
        }
    shown = [
        {
            "code": finding.code,
            "lost_s": finding.lost_s,
            "trace": analysis.trace.path,
            "evidence": finding.evidence,
            "advice": finding.advice,
        }
        for analysis, found in findings.items()
        for finding in found
        if not _is_told_inside(finding, {inner: findings[inner] for inner in analysis.runtimes})
    ]
    return {
        "traces": [_summary(analysis) for analysis in analyses],
        "findings": sorted(shown, key=lambda finding: -finding["lost_s"]),
        "differences": differences,
    }


def verdict(summary: Json) -> str:
    """One trace's time, and how far that is from its bound."""
    run, whole = f"The {'simulated ' * (summary['source'] == 'simulation')}run", summary["seconds"]
    if summary["job_failed"]:
        cause = "ran out of GPU memory, and " if summary["out_of_memory"] else ""
        return f"The job {cause}failed after {seconds(whole)}."
    if not (bound := summary["lower_bound_s"]):
        return f"{run} took {seconds(whole)}."
    tasks, took = counted(summary["tasks"], "task"), summary["tasks_s"]
    subject = f"{run}'s" if took > 0.95 * whole else f"{run} took {seconds(whole)}. Its"
    return (
        f"{subject} {tasks} took {seconds(took)}, {took / bound:.2f} times"
        f" {'its' if summary['tasks'] == 1 else 'their'} lower bound of {seconds(bound)}."
    )


def shares(summary: Json) -> list[tuple[str, float, float]]:
    """Each part of the run that is large enough to show, with its seconds and its share."""
    total = sum(summary["whole_s"].values())
    ranked = sorted(summary["whole_s"].items(), key=lambda item: -item[1])
    return [(part, spent, spent / total) for part, spent in ranked if spent > total / 200]


def use_in_words(summary: Json, device: Json) -> str:
    """Sampled CPU use is in cores, since a share of them would look like a share of the time."""
    if device["runs"] or device["device"] != "cpu":
        return f"{device['use']:.0%} busy{' with tasks' * (device['device'] == 'cpu')}"
    cores = max(1, summary["cores"])
    return f"{round(device['use'] * cores, 2):g} of {counted(cores, 'core')} in use"


def by_problem(report: Json) -> list[list[Json]]:
    """The findings. Ranks, or a sweep's jobs, tend to share a problem, which is then told once."""
    found: dict[object, list[Json]] = {}
    for rank, finding in enumerate(report["findings"]):
        found.setdefault(finding["code"] if len(report["traces"]) > FEW else rank, []).append(
            finding
        )
    return list(found.values())


def caveats(summary: Json) -> list[str]:
    notes = {
        "The trace was cut off, or is still being written.": not summary["complete"],
        f"{summary['dropped_rows']:,} rows were dropped in recording.": summary["dropped_rows"],
        f"Damaged lines were skipped: {summary['damaged_lines']}.": summary["damaged_lines"],
    }
    return [note for note, holds in notes.items() if holds]


def incomplete_tasks(summary: Json) -> list[str]:
    """The tasks that failed, or that the trace ends in the middle of."""
    notes = []
    for key, what in (("failed", "raised an error"), ("unfinished", "had not ended")):
        if counts := summary[key]:
            notes.append(f"{counted(sum(counts.values()), 'task')} {what}: {listed(counts)}.")
    return notes


def paging_notes(summary: Json) -> list[str]:
    """Paging is told of even where it lost too little to be a finding."""
    if not (total := summary["paging"]):
        return []
    if summary["job_failed"] and summary["out_of_memory"]:
        total = total | {"needed_bytes": 0}  # What it needed until then would not be enough.
    return [f"It {Paging(**total).in_words()}."]


def in_words(report: Json) -> str:
    several = len(report["traces"]) > 1
    lines = [line for summary in report["traces"] for line in (*_summary_lines(summary), "")]
    if report["differences"]:
        lines.append("What differs")
        for difference in report["differences"]:
            values = (f"{value} in {path}" for path, value in difference["values"].items() if value)
            lines += _wrapped(f"{difference['what']}: {'; '.join(values)}", "  ", "    ")
        lines.append("")
    elif len({summary["source"] for summary in report["traces"]}) < len(report["traces"]):
        lines += ["The traces differ in nothing that matters.", ""]
    for rank, (finding, *rest) in enumerate(by_problem(report), 1):
        where = f", in {finding['trace']}" if several else ""
        where += f", and less in {len(rest)} more" if rest else ""
        lines.append(f"{rank}. {finding['code']}: about {seconds(finding['lost_s'])} lost{where}")
        lines += [*_wrapped(finding["evidence"], "   "), *_wrapped(finding["advice"], "   "), ""]
    if not report["findings"]:
        lines.append("No findings.")
    return "\n".join(map(printable, lines)).rstrip()


def _is_told_inside(finding: Finding, runtimes: dict[Analysis, list[Finding]]) -> bool:
    """A job's runtimes see from inside what its own trace sees from outside."""
    inside = [each for found in runtimes.values() for each in found]
    if finding.code == "cpu-oversubscribed":  # Its cores can be crowded while none of them runs.
        return sum(each.lost_s for each in inside if each.code == finding.code) > finding.lost_s / 2
    if finding.code == "allocation-churn" and any(runtime.usage.cards for runtime in runtimes):
        return True  # They count each free, and know its cause.
    return any(finding.code in (each.code, *each.explains) for each in inside)


def _summary(analysis: Analysis) -> Json:
    trace, breakdown, usage = analysis.trace, analysis.breakdown, analysis.usage
    copies, runs = trace.copies, trace.runs
    use = {card.device: usage.mean(card.use) for card in usage.cards}
    use[0] = usage.mean(usage.cores) / max(1, trace.header.cores)
    if breakdown is not None:
        use |= {d: uses["work"] / (breakdown.seconds or 1) for d, uses in breakdown.devices.items()}
    failed = np.isin(trace.tasks.task, runs.task[runs.outcome == trace.number("failed")])
    failed |= np.isin(trace.tasks.task, analysis.unfit)
    unfinished = (analysis.graph.ended < 0) & (trace.tasks.name != trace.number(WAIT))
    unfinished &= not trace.dropped  # Else it may be only their runs' rows that are missing.
    return {
        "path": trace.path,
        "source": trace.header.source,
        "host": trace.header.host,
        "program": trace.header.program,
        "seconds": trace.seconds,
        "tasks": analysis.tasks,
        "tasks_s": breakdown and breakdown.seconds,
        "lower_bound_s": breakdown and analysis.lower_bound,
        "time_s": _phases(analysis) if breakdown is None else breakdown.overall,
        "whole_s": _whole(analysis),
        "cores": trace.header.cores,
        "devices": [
            {
                "device": device_name(device),
                "name": trace.gpus[device].name if device else trace.header.cpu,
                "use": use.get(device, 0.0),
                "runs": int((runs.device == device).sum()),
                "why": _counts(analysis, runs.why[runs.device == device]),
                "received_bytes": int(copies.nbytes[copies.target == device].sum()),
            }
            for device in (0, *trace.gpus)
        ],
        "out_of_memory": analysis.times_out_of_memory,
        "evictions": int(np.count_nonzero(trace.drops.evicted)),
        "paging": msgspec.to_builtins(paging.total(trace)),
        "job_failed": analysis.job_failed,
        "failed": _counts(analysis, trace.tasks.name[failed]),
        "unfinished": _counts(analysis, trace.tasks.name[unfinished]),
        "complete": trace.is_closed,
        "dropped_rows": trace.dropped,
        "damaged_lines": trace.damaged_lines,
    }


def _counts(analysis: Analysis, texts: Any) -> dict[str, int]:
    numbers, counts = np.unique(texts, return_counts=True)
    return {analysis.trace.texts[n]: int(count) for n, count in zip(numbers, counts, strict=True)}


def _phases(analysis: Analysis) -> dict[str, float]:
    trace, usage = analysis.trace, analysis.usage
    waits = trace.events.kind == trace.number("queued")
    queued = float((trace.events.end - trace.events.start)[waits].sum())
    gpu = float(usage.gpu_use @ usage.seconds)
    cpu = float(((usage.cores + usage.queued).clip(0, 1) * (1 - usage.gpu_use)) @ usage.seconds)
    idle = max(0.0, trace.seconds - queued - gpu - cpu)
    return {"queued": queued, "gpu": gpu, "cpu": cpu, "idle": idle}


def _whole(analysis: Analysis) -> dict[str, float]:
    """Where all of the trace's time went, in the parts that `PARTS` names."""
    breakdown, usage = analysis.breakdown, analysis.usage
    if breakdown is None:
        phases = _phases(analysis)
        computing = float((usage.cores.clip(0, 1) * (1 - usage.gpu_use)) @ usage.seconds)
        return phases | {"cpu": computing, "crowded": max(0.0, phases["cpu"] - computing)}
    return breakdown.overall | {
        "startup": breakdown.overall["startup"] + analysis.early_startup,
        "before": breakdown.start - analysis.early_startup,
        "after": analysis.trace.seconds - breakdown.end,
    }


def _summary_lines(summary: Json) -> Iterator[str]:
    yield f"{summary['path']}: {summary['program']}".rstrip(": ")
    yield from _wrapped(
        " ".join([verdict(summary), *caveats(summary), *incomplete_tasks(summary)]), "  "
    )
    for part, spent, share in shares(summary):
        yield f"  {seconds(spent):>9} {share:4.0%}  {PARTS[part]}"
    for device in summary["devices"]:
        facts = [use_in_words(summary, device)]
        if device["runs"]:
            whys = ", ".join(f"{count:,} {why}" for why, count in device["why"].items())
            facts.append(f"{counted(device['runs'], 'run')} ({whys})")
        if device["received_bytes"]:
            facts.append(f"{format_size(device['received_bytes'])} copied in")
        yield f"  {device['device']:>9} {', '.join(facts)}"
    if summary["out_of_memory"] or summary["evictions"]:
        yield f"  Out of memory: {summary['out_of_memory']}. Evictions: {summary['evictions']:,}."
    for note in paging_notes(summary):
        yield from _wrapped(note, "  ")


def _wrapped(text: str, first: str, rest: str | None = None) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest or first,
        break_on_hyphens=False,
        break_long_words=False,
    )
