"""The policy in the simulator: beside StarPU on mirage, and beside HEFT on a family of machines.

StarPU's makespans are the best of eight of its policies for each case, with its examples' hand-set
priorities, from StarPU 1.4.99 under SimGrid 3.32.
"""

import csv
from functools import partial
from itertools import pairwise
from statistics import geometric_mean, mean

import family
import graphs
import heft
from harness import Result, alternate
from msgspec.structs import replace

from trimtab.simulator.bounds import lower_bound
from trimtab.simulator.driver import Simulation, noisy_times
from trimtab.simulator.files import Machine, Workload

#: For an added GPU: how many times longer its kernels take, and its link's bytes a second.
POOR_GPUS = {"5 times slower": (5, 6e9), "20 times slower": (20, 6e9), "on 200 MB/s": (1, 2e8)}
FAMILY = range(family.FIRST_UNSEEN, family.FIRST_UNSEEN + 180)


def makespan(workload: Workload, machine: Machine, **options: object) -> float:
    return Simulation(workload, machine, **options).run().makespan


def cases() -> list[tuple[dict[str, str], Workload, Machine]]:
    with (graphs.DATA / "starpu-on-mirage.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        (
            row,
            getattr(graphs, row["workload"])(int(row["tiles"])),
            graphs.mirage(int(row["cpus"]), int(row["gpus"]), int(row["gpu_tiles"])),
        )
        for row in rows
    ]


def core_microseconds(workload: Workload, machine: Machine, rounds: int) -> float:
    simulations = [Simulation(workload, machine) for _ in range(rounds)]
    for simulation in simulations:
        simulation.run()
    return min(simulation.core_seconds for simulation in simulations) / len(workload.tasks) * 1e6


def beside_starpu() -> list[Result]:
    ratios, losses, costs = [], [], {True: [], False: []}
    for row, workload, machine in cases():
        seconds = makespan(workload, machine)
        ratios.append(seconds / float(row["starpu_best_s"]))
        losses.append(makespan(workload, machine, actual_time=noisy_times(0.2, seed=0)) / seconds)
        if row["gpus"] == "3":
            costs[row["gpu_tiles"] == "1359"].append(core_microseconds(workload, machine, 3))
    name, noisy = f"{len(ratios)} cases beside StarPU (simulated)", "times scattered by 20%"
    results = [
        Result(name, "geometric mean", "", geometric_mean(ratios), at_most=0.9),
        Result(name, "worst case", "", max(ratios), at_most=1.0),
        Result(f"{noisy} (simulated)", "geometric mean", "", geometric_mean(losses), at_most=1.05),
        Result(f"{noisy} (simulated)", "worst case", "", max(losses), at_most=1.05),
    ]
    for fits, found in costs.items():
        name = f"the core, µs a task, {'in memory' if fits else 'evicting'} (real)"
        results.append(Result(name, "worst 9+3 case", f"best: {min(found):.0f}", max(found), 100))
    roomy = graphs.mirage(9, 3, 5000)
    timers = (partial(core_microseconds, graphs.cholesky(n), roomy, 1) for n in (32, 70))
    few, many = alternate(*timers, rounds=7)
    sizes = f"59,640: {many:.0f} µs", f"5,984: {few:.0f} µs"
    return [
        *results,
        Result("the core, by number of tasks (real)", *sizes, many / few, at_most=1.1),
    ]


def beside_heft(seeds: range = FAMILY) -> list[Result]:
    ratios: dict[str, list[tuple[float, str]]] = {"all": []}
    for seed in seeds:
        workload, machine, graph, about = family.case(seed)
        ratio = makespan(workload, machine) / heft.best(workload, machine).makespan
        for key in ("all", graph):
            ratios.setdefault(key, []).append((ratio, f"seed {seed}: {about}"))
    results = []
    for graph, found in ratios.items():
        name, (worst, where) = f"beside HEFT: {graph} (simulated)", max(found)
        over = f"{sum(ratio > 1.1 for ratio, _ in found)} of {len(found)} over 1.1"
        results.append(Result(name, "mean", over, mean(ratio for ratio, _ in found), at_most=1.0))
        results.append(Result(name, "worst case", where, worst, at_most=1.1))
    return results


def more_is_no_slower(*, warm: bool) -> list[Result]:
    worst: dict[str, list[tuple[float, str]]] = {}
    for name, build in graphs.OTHERS.items():
        workload = build()
        times = [makespan(workload, graphs.mirage(12 - n, n), warm=warm) for n in range(4)]
        trades = [(after / before, name) for before, after in pairwise(times)]
        worst.setdefault("a GPU for a core", []).extend(trades)
        for how, (factor, rate) in POOR_GPUS.items():
            for gpus in (0, 1):
                slower = graphs.slowed(workload, {f"cuda:{gpus}": factor})
                machine = graphs.with_card(graphs.mirage(12 - gpus, gpus), rate)
                ratio = makespan(slower, machine, warm=warm) / times[gpus]
                worst.setdefault(f"a GPU {how}", []).append((ratio, name))
    history = "with a history" if warm else "with none"
    return [
        Result(f"{change} (simulated)", history, f"worst: {max(found)[1]}", max(found)[0], 1.05)
        for change, found in worst.items()
    ]


def other_machines() -> None:
    """Each makespan is given over the lower bound, which ignores copies."""
    print(f"{'over the bound (simulated)':28} 9+3   24 tiles  unequal  fast on a slow bus")
    one = graphs.mirage(11, 1)
    slow_bus = replace(one, bus_bytes_per_s={"host": one.bus_bytes_per_s["host"] / 3})
    for name, build in graphs.OTHERS.items():
        workload = build()
        setups = (
            (workload, graphs.mirage(9, 3)),
            (workload, graphs.mirage(9, 3, 24)),
            (graphs.slowed(workload, {"cuda:1": 3, "cuda:2": 8}), graphs.mirage(9, 3)),
            (graphs.slowed(workload, {"cuda:0": 0.2}), slow_bus),
        )
        ratios = (makespan(*setup) / lower_bound(*setup) for setup in setups)
        print(f"{name:28}", *(f"{ratio:<8.2f}" for ratio in ratios))


if __name__ == "__main__":
    print(*beside_starpu(), sep="\n")
    print(*beside_heft(), sep="\n")
    for warm in (True, False):
        print(*more_is_no_slower(warm=warm), sep="\n")
    other_machines()
