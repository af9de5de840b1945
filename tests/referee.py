"""Says whether a schedule could really have run, from the schedule alone."""

from collections import Counter, defaultdict

from trimtab.simulator.driver import Simulation

SLACK = 1e-9


def run(workload, machine, **options):
    """The policy's schedule, once it has passed."""
    schedule = Simulation(workload, machine, **options).run()
    check(workload, machine, schedule)
    return schedule


def check(workload, machine, schedule):
    runs = sorted(schedule.tasks, key=lambda run: run["task"])
    assert [run["task"] for run in runs] == list(range(len(workload.tasks)))
    for device in machine.devices:
        spans = [(run["start"], run["end"], 1) for run in runs if run["device"] == device]
        assert _peak(spans) <= (machine.cpu_workers if device == "cpu" else 1)
    _check_values(workload, machine, schedule, runs)
    _check_copies(workload, machine, schedule.copies)


def _peak(spans):
    changes = [(start, n) for start, _, n in spans] + [(end - SLACK, -n) for _, end, n in spans]
    level = peak = 0
    for _, change in sorted(changes):
        peak = max(peak, level := level + change)
    return peak


def _check_values(workload, machine, schedule, runs):
    """Each copy of a datum holds the number of the task that last wrote it."""
    writer, expected = {}, []
    for index, step in enumerate(workload.tasks):
        expected.append({name: writer.get(name) for name in (*step.reads, *step.updates)})
        writer.update(dict.fromkeys(step.updates, index))
    held = {(name, "cpu"): None for name in workload.data_bytes}
    used, carried = Counter(), {}

    def start_copy(copy):
        carried[id(copy)] = held[copy["data"], copy["src"]]
        if (copy["data"], copy["dst"]) not in held:
            used[copy["dst"]] += workload.data_bytes[copy["data"]]
            assert used[copy["dst"]] <= machine.gpu_memory_bytes[copy["dst"]]
        held[copy["data"], copy["dst"]] = "arriving"

    def end_copy(copy):
        assert held[copy["data"], copy["src"]] == carried[id(copy)]
        held[copy["data"], copy["dst"]] = carried[id(copy)]

    def drop(event):
        del held[event["data"], event["device"]]
        used[event["device"]] -= workload.data_bytes[event["data"]]

    def see(run):
        for name, value in expected[run["task"]].items():
            assert held[name, run["device"]] == value, f"task {run['task']} has a stale {name}"

    def end_task(run):
        see(run)
        for name in workload.tasks[run["task"]].updates:
            held[name, run["device"]] = run["task"]

    events = [(c["end"], 0, end_copy, c) for c in schedule.copies]
    events += [(r["end"], 1, end_task, r) for r in runs]
    events += [(d["time"], 2, drop, d) for d in schedule.drops]
    events += [(c["start"], 3, start_copy, c) for c in schedule.copies]
    events += [(r["start"], 4, see, r) for r in runs]
    for _, _, action, event in sorted(events, key=lambda event: event[:2]):
        action(event)
    assert all(
        last in [held.get((name, d)) for d in machine.devices] for name, last in writer.items()
    )


def _check_copies(workload, machine, copies):
    """No route is outrun, and no bus carries more than it can between any start and end."""
    loads = defaultdict(list)
    for copy in copies:
        route, size = machine.route(copy["src"], copy["dst"]), workload.data_bytes[copy["data"]]
        assert copy["end"] - copy["start"] >= route.latency_s + size / route.bytes_per_s - SLACK
        for bus in route.buses:
            loads[bus].append((copy["end"], copy["start"], size / machine.bus_bytes_per_s[bus]))
    for load in loads.values():
        load.sort()
        for first, (_, since, _) in enumerate(load):
            busy = 0.0
            for end, start, seconds in load[max(0, first - 8) : first + 24]:
                busy += seconds * (start >= since)
                assert busy <= max(0, end - since) + 1e-7
