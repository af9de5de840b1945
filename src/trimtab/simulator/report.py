"""`trimtab simulate`: from the files to the figures."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from trimtab.errors import UsageError
from trimtab.simulator import bounds, files, recording
from trimtab.simulator.driver import Simulation
from trimtab.units import format_size, printable


def load(workload_file: str, machine_file: str) -> Simulation:
    machine = files.load_machine(machine_file)
    return Simulation(files.load_workload(workload_file, machine), machine)


def simulate(
    simulation: Simulation, schedule_file: Path | None, trace_file: Path | None
) -> dict[str, Any]:
    workload, machine, schedule = simulation.workload, simulation.machine, simulation.run()
    if trace_file is not None:
        recording.write(trace_file, simulation)
    if schedule_file is not None:
        document = {"format": files.FORMAT, **msgspec.structs.asdict(schedule)}
        try:
            schedule_file.write_text(json.dumps(document))
        except OSError as error:
            raise UsageError(f"cannot write {str(schedule_file)!r}: {error.strerror}") from None
    makespan, busy = schedule.makespan, dict.fromkeys(machine.devices, 0.0)
    for run in schedule.tasks:
        busy[run["device"]] += run["end"] - run["start"]
    counts = Counter(run["device"] for run in schedule.tasks)
    received: Counter[str] = Counter()
    for copy in schedule.copies:
        received[copy["dst"]] += workload.data_bytes[copy["data"]]
    widths = {name: machine.cpu_workers if name == files.CPU else 1 for name in machine.devices}
    return {
        "makespan_s": makespan,
        "lower_bound_s": bounds.lower_bound(workload, machine, simulation.factors),
        "devices": [
            {
                "device": name,
                "tasks": counts[name],
                "use": busy[name] / (width * makespan) if makespan else 0.0,
                "received_bytes": received[name],
            }
            for name, width in widths.items()
            if width
        ],
    }


def in_words(outcome: dict[str, Any]) -> str:
    lines = [
        f"makespan     {outcome['makespan_s']:.4g} s (simulated)",
        f"lower bound  {outcome['lower_bound_s']:.4g} s, ignoring copies",
    ]
    lines += [
        f"{printable(device['device']):12} {device['use']:4.0%} busy, {device['tasks']}"
        f" task{'s' * (device['tasks'] != 1)},"
        f" {format_size(device['received_bytes'])} copied in"
        for device in outcome["devices"]
    ]
    if "recorded_s" in outcome:
        lines.insert(1, f"recorded     {outcome['recorded_s']:.4g} s")
        lines += [f"guessed      {printable(guess)}" for guess in outcome["guesses"]]
    return "\n".join(lines)
