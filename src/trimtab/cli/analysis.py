"""`trimtab explain` and `trimtab simulate`, whose imports are too slow for the other commands."""

import json
import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab import units
from trimtab.cli.outputs import Output
from trimtab.diagnosis import page, perfetto, replay, report
from trimtab.errors import UsageError
from trimtab.simulator import report as simulated
from trimtab.simulator.driver import Simulation
from trimtab.simulator.files import MAX_CORES, MAX_GPUS
from trimtab.trace import files


def explain(given: Namespace) -> None:
    plotly = "" if given.html is None else page.plotly_source()
    html = None if given.html is None else Output(given.html, "--html")
    export = None if given.perfetto is None else Output(given.perfetto, "--perfetto")
    _keep_apart(given.traces, html=given.html, perfetto=given.perfetto)
    analyses = report.analyse_all(given.traces)
    explained = report.explain(analyses)
    if html is not None:
        html.write(lambda file: page.write(file, analyses, explained, plotly))
    if export is not None:
        export.write(lambda file: perfetto.write(file, analyses))
    print(json.dumps(explained, indent=2) if given.json else report.in_words(explained))


def simulate(given: Namespace) -> None:
    _keep_apart([given.workload, given.machine], schedule=given.schedule, trace=given.trace)
    schedule = None if given.schedule is None else Output(given.schedule, "--schedule").path
    trace = None if given.trace is None else Path(units.parse_path(given.trace, "--trace"))
    if trace is not None:
        files.check(trace)
    simulation, more = _replay(given) if _is_trace(given) else (_load(given), {})
    outcome = simulated.simulate(simulation, schedule, trace) | more
    print(json.dumps(outcome, indent=2) if given.json else simulated.in_words(outcome))


def _load(given: Namespace) -> Simulation:
    if given.machine is None or (given.gpus, given.cpus, given.gpu_memory) != (None, None, None):
        what = "is not a trace" if Path(given.workload).exists() else "does not exist"
        raise UsageError(
            f"{given.workload!r} {what}. A workload needs --machine; --gpus, --cpus and"
            " --gpu-memory are for a trace"
        )
    return simulated.load(given.workload, given.machine)


def _replay(given: Namespace) -> tuple[Simulation, dict[str, Any]]:
    if given.machine is not None:
        raise UsageError("a trace takes --gpus, --cpus and --gpu-memory, not --machine")
    for flag, count, least, most in (
        ("--gpus", given.gpus, 0, MAX_GPUS),
        ("--cpus", given.cpus, 1, MAX_CORES),
    ):
        if count is not None and not least <= count <= most:
            raise UsageError(f"{flag} must be from {least} to {most}")
    memory = given.gpu_memory
    if memory is not None:
        memory = units.parse_size(memory, "--gpu-memory", typed=True)
    # A job's own trace has no tasks, but those of its runtimes do.
    analyses = report.analyse_all([given.workload])
    analysis = max(analyses, key=lambda each: each.breakdown.seconds if each.breakdown else 0)
    simulation, guesses = replay.replay(analysis, given.gpus, given.cpus, memory)
    return simulation, {
        "recorded_s": analysis.breakdown and analysis.breakdown.seconds,
        "guesses": guesses,
    }


def _is_trace(given: Namespace) -> bool:
    with suppress(OSError):
        if (path := Path(given.workload)).is_fifo():
            return given.machine is None  # A pipe can be read only once.
        return path.is_file() and files.is_trace(path)
    return False


def _keep_apart(inputs: Iterable[str | None], **outputs: str | None) -> None:
    taken = {os.path.realpath(path): path for path in inputs if path is not None}
    for flag, path in outputs.items():
        if path is not None:
            if (place := os.path.realpath(path)) in taken:
                raise UsageError(f"--{flag} would overwrite {taken[place]!r}")
            taken[place] = path
