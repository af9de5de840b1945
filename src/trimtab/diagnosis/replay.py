"""`trimtab simulate TRACE`: a recorded run as a workload, to try on another machine."""

from typing import Any

import numpy as np

from trimtab.backends.base import device_name
from trimtab.core.task_groups import CPU_SLOWDOWN
from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.checks.finding import listed
from trimtab.errors import UsageError
from trimtab.simulator import files
from trimtab.simulator.driver import Simulation
from trimtab.simulator.files import ANY_GPU, CPU, Machine, Route, Step, Workload
from trimtab.trace.reading import Trace
from trimtab.units import brief, format_size

#: A link and a card that the trace tells nothing of: PCIe 3.0 x16, and a common size.
_BYTES_PER_S, _MEMORY = 10e9, 16 << 30
#: A cost that is left out is mentioned from this share of the run.
_NOTABLE = 0.05


def replay(
    analysis: Analysis, gpus: int | None, cpus: int | None, gpu_memory: int | None
) -> tuple[Simulation, list[str]]:
    """What is None stays as it was. Also says what stands in for costs that the trace lacks."""
    trace, guesses = analysis.trace, list[str]()
    if analysis.breakdown is None or not analysis.kernels.is_ok.any():
        tasks = "finished tasks" + " outside its damaged lines" * bool(trace.damaged_lines)
        raise UsageError(f"{trace.path!r} holds no {tasks}, so there is nothing to simulate")
    sizes, steps, runs, pauses = _steps(analysis, guesses)
    count = len(trace.gpus) if gpus is None else gpus
    if count > files.MAX_GPUS:
        raise UsageError(f"{trace.path!r} has {count} GPUs; give --gpus, up to {files.MAX_GPUS}")
    if gpu_memory is None:
        needs = [sum(sizes[name] for name in step.uses) for step in steps]
        gpu_memory = _room(analysis, runs, needs, guesses) if count else 0
    machine = _machine(trace, count, cpus, gpu_memory, guesses)
    seconds, factors, warm_ups = _times(analysis, machine, guesses)
    workload = Workload(sizes, seconds, steps)
    for step in {(step.kind, sum(sizes[n] for n in step.uses)): step for step in steps}.values():
        if not files.places(workload, machine, step):
            name = brief(step.kind.rpartition(" #")[0])
            raise UsageError(f"in {trace.path!r}, {name}() could run nowhere on that machine")
    if trace.dropped or trace.damaged_lines or not trace.is_closed:
        guesses.append("The trace is incomplete, and only what it holds is simulated.")
    if trace.tasks.parent.any():
        guesses.append("Tasks that other tasks submitted are taken not to depend on those.")
    copies = trace.copies
    fetching = (copies.end - copies.start)[(copies.datum == 0) & (copies.target == 0)].sum()
    if count and fetching > _NOTABLE * analysis.breakdown.seconds:
        guesses.append(f"Fetching results, which took {fetching:.3g} s, is taken to delay no task.")
    if trace.header.source != "simulation":
        guesses.append(
            "Starting a task is taken to cost nothing, and devices not to slow each other."
        )
    own, extras = factors[runs].tolist(), warm_ups[runs].tolist()
    return Simulation(workload, machine, factors=own, extras=extras, pauses=pauses), guesses


def _room(analysis: Analysis, runs: list[int], needs: list[int], guesses: list[str]) -> int:
    """What the runtime had of a card, which its cap and its neighbours may have kept small."""
    trace, events = analysis.trace, analysis.trace.events
    told = np.flatnonzero(events.kind == trace.number("room"))
    on_gpu = trace.runs.device[runs] > 0
    if not (len(told) and on_gpu.any()):
        recorded = [gpu.memory for gpu in trace.gpus.values() if gpu.memory > 0]
        if not recorded:
            guesses.append(f"A GPU is taken to have {_MEMORY >> 30} GiB.")
        return min(recorded, default=_MEMORY)
    told = told[np.argsort(events.start[told])]
    latest = events.start[told].searchsorted(trace.runs.end[runs][on_gpu]) - 1
    rooms = events.room_bytes[told[latest.clip(0)]]
    # Whatever did run on a card must still fit.
    working = (trace.runs.working_bytes + trace.runs.upload_bytes)[runs]
    room = max(int(np.median(rooms)), int(np.maximum(needs, working)[on_gpu].max()))
    if np.ptp(rooms) > room / 4:
        least, most = format_size(int(rooms.min())), format_size(int(rooms.max()))
        guesses.append(f"A GPU had from {least} to {most}, and is given {format_size(room)}.")
    return room


def _machine(
    trace: Trace, count: int, cpus: int | None, memory: int, guesses: list[str]
) -> Machine:
    copies, rates = trace.copies, {}
    for way, own in (("Uploads", copies.target > 0), ("Downloads", copies.target == 0)):
        if (spent := (copies.end - copies.start)[own].sum()) and copies.nbytes[own].sum() > 0:
            rates[way] = max(1.0, float(copies.nbytes[own].sum() / spent))
    for way in ("Uploads", "Downloads") if count else ():
        if way not in rates:
            rates[way] = min(rates.values(), default=_BYTES_PER_S)
            guesses.append(
                f"{way} were not timed, and are taken to run at {rates[way] / 1e9:.2g} GB/s."
            )
    if count > len(trace.gpus) > 0:
        guesses.append("Each GPU is taken to be like those recorded, with a link of its own.")
    names = [device_name(device) for device in range(1, count + 1)]
    routes = [Route(CPU, name, rates["Uploads"]) for name in names]
    routes += [Route(name, CPU, rates["Downloads"]) for name in names]
    cores = trace.header.cores if cpus is None else cpus
    return Machine(cores, dict.fromkeys(names, memory), routes=routes)


def _times(
    analysis: Analysis, machine: Machine, guesses: list[str]
) -> tuple[dict[str, dict[str, float | None]], Any, Any]:
    """Each kind's times; how each run's compared with that; and what a first call added to it."""
    trace, kernels, runs = analysis.trace, analysis.kernels, analysis.trace.runs
    on_gpu, count = runs.device > 0, int(kernels.kind.max()) + 1
    sides = 2 * kernels.kind + on_gpu
    usual = spans.quantiles(sides, kernels.warm, 0.5) + 1e-9
    table = spans.least(sides, usual, 2 * count).reshape(count, 2)
    timed = np.isfinite(table).all(axis=1)
    gain = float(np.median(table[timed, 0] / table[timed, 1])) if timed.any() else CPU_SLOWDOWN
    movable = spans.most(kernels.kind, runs.movable, count) > 0
    # A task that a GPU had only because nothing else was allowed has on="gpu".
    is_bound = (runs.why == trace.number("only")) & on_gpu
    may_use_cpu = spans.least(kernels.kind, is_bound * 1, count) == 0
    working = spans.most(kernels.kind, runs.working_bytes + runs.upload_bytes, count)
    room = min(machine.gpu_memory_bytes.values(), default=0)
    seconds, untimed = {}, {"a GPU": set[str](), "the CPU": set[str]()}
    for run in np.flatnonzero(kernels.is_ok)[np.unique(kernels.kind[kernels.is_ok], True)[1]]:
        kind, name = int(kernels.kind[run]), trace.texts[kernels.name[run]]
        cpu, gpu = table[kind].tolist()
        times: dict[str, float | None] = {}
        if machine.gpu_memory_bytes and movable[kind] and working[kind] <= room:
            times[ANY_GPU] = min(gpu, cpu / gain) if gpu == np.inf else gpu
            untimed["a GPU"] |= {name} if gpu == np.inf else set()
        if may_use_cpu[kind]:
            times[CPU] = gpu * gain if cpu == np.inf else cpu
            untimed["the CPU"] |= {name} if cpu == np.inf else set()
        seconds[_kind(analysis, run)] = times
    for where, names in untimed.items():
        if names:
            basis = "as for the tasks that ran on both" if timed.any() else "with nothing to go by"
            guesses.append(
                f"Not timed on {where}: {listed(names)}. A GPU is taken to be {gain:.3g} times as"
                f" fast as a core, {basis}."
            )
    if (kernels.width[kernels.is_ok] > 1.2).any():
        guesses.append("Tasks that used several cores are taken to be as fast on one.")
    # Loading or compiling is no larger a task, which would take still longer on a slower device.
    work = np.minimum(kernels.seconds, usual * kernels.warm / (kernels.usual + 1e-12))
    work = np.where(kernels.is_first, work, kernels.seconds)
    is_paid = ~on_gpu | bool(machine.gpu_memory_bytes)
    return seconds, work / usual, (kernels.seconds - work) * is_paid


def _kind(analysis: Analysis, run: int) -> str:
    return f"{analysis.trace.texts[analysis.kernels.name[run]]} #{analysis.kernels.kind[run]}"


def _steps(
    analysis: Analysis, guesses: list[str]
) -> tuple[dict[str, int], list[Step], list[int], dict[int, float]]:
    """The data's sizes; the steps, with the run of each; and the program's pauses before some."""
    trace, graph, kernels = analysis.trace, analysis.graph, analysis.kernels
    runs_of = _by_task(kernels.task, kernels.is_ok, graph.count)
    uses_of = _by_task(
        graph.rows(trace.uses.task), np.ones(len(trace.uses.task), bool), graph.count
    )
    # Pieces run side by side on one datum, so they are put in order as futures are, not by it.
    is_split = np.array([len(own) > 1 for own in runs_of], bool)
    of_pieces = is_split[graph.earlier] | is_split[graph.later]
    producers = np.concatenate([graph.rows(trace.inputs.producer), graph.earlier[of_pieces]])
    consumers = np.concatenate([graph.rows(trace.inputs.task), graph.later[of_pieces]])
    inputs_of = _by_task(consumers, producers < graph.count, graph.count)
    is_needed = np.isin(np.arange(graph.count), producers)
    is_copied = np.isin(trace.uses.datum, trace.copies.datum)
    # When a task came with all earlier ones done, the program is taken to have waited for them.
    all_done = np.maximum.accumulate(np.where(graph.last_start >= 0, graph.ended, 0.0))
    sizes: dict[str, int] = {}
    steps: list[Step] = []
    runs: list[int] = []
    pauses: dict[int, float] = {}
    results: dict[int, list[str]] = {}
    for task, own in enumerate(runs_of):
        reads = [name for row in inputs_of[task] for name in results.get(int(producers[row]), ())]
        updates: list[str] = []
        for row in uses_of[task]:
            if is_split[task] and (trace.uses.writes[row] or not is_copied[row]):
                continue  # Each piece is sent its own rows.
            sizes[name := f"datum {trace.uses.datum[row]}"] = max(0, int(trace.uses.nbytes[row]))
            (updates if trace.uses.writes[row] else reads).append(name)
        if len(own) and steps and (pause := trace.tasks.time[task] - all_done[task - 1]) >= 0:
            pauses[len(steps)] = float(pause)
        held = sum(sizes[name] for name in (*reads, *updates))
        for run in own.tolist():
            made, sent = [f"result {run}"] * bool(is_needed[task]), []
            sizes |= dict.fromkeys(made, 0)
            results.setdefault(task, []).extend(made)
            upload = (
                trace.runs.upload_bytes[run]
                if trace.runs.device[run]
                else trace.runs.nbytes[run] - held
            )
            if upload > 0 and trace.runs.movable[run]:
                sizes[name := f"arguments {run}"] = int(upload)
                sent = [name]
            steps.append(Step(_kind(analysis, run), (*reads, *sent), (*updates, *made)))
            runs.append(run)
    if is_split.any():
        guesses.append("Calls that were split keep the pieces that they had.")
    if pauses:
        guesses.append(
            f"The program is taken to wait for all its tasks wherever none was left"
            f" ({len(pauses):,} in all), and then to pause as long as it did."
        )
    return sizes, steps, runs, pauses


def _by_task(tasks: spans.Array, chosen: spans.Array, count: int) -> list[spans.Array]:
    """For each task, its rows of some table."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(tasks[rows], kind="stable")]
    return np.split(rows, tasks[rows].searchsorted(np.arange(1, count + 1)))[:count]
