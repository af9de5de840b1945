"""Draws docs/speed.png: simulated speed against problem size, on mirage's 9 cores and 3 GPUs."""

from pathlib import Path

import graphs
from matplotlib.figure import Figure
from scheduling import cases, makespan

from trimtab.simulator.bounds import lower_bound

TILES = range(6, 41, 2)
SIDE = 960
#: A factorisation of order n takes this many times n³ operations.
FLOPS = {"cholesky": 1 / 3, "lu": 2 / 3}
TITLES = {"cholesky": "Cholesky", "lu": "LU"}


def speed(name: str, tiles: int, seconds: float) -> float:
    return FLOPS[name] * (tiles * SIDE) ** 3 / seconds / 1e9


if __name__ == "__main__":
    figure, machine = Figure(figsize=(9, 3.6), layout="constrained"), graphs.mirage(9, 3, 5000)
    peers = [row for row, _, _ in cases() if (row["gpus"], row["gpu_tiles"]) == ("3", "1359")]
    for name, axes in zip(FLOPS, figure.subplots(1, 2, sharey=True), strict=True):
        workloads = {tiles: getattr(graphs, name)(tiles) for tiles in TILES}
        for label, style, seconds in (("bound", "k:", lower_bound), ("trimtab", "-", makespan)):
            speeds = [speed(name, n, seconds(work, machine)) for n, work in workloads.items()]
            axes.plot([n * SIDE for n in TILES], speeds, style, label=label)
        best = {int(r["tiles"]): float(r["starpu_best_s"]) for r in peers if r["workload"] == name}
        speeds = [speed(name, *each) for each in best.items()]
        axes.plot([n * SIDE for n in best], speeds, "o", color="C1", label="StarPU's best")
        axes.set(title=f"{TITLES[name]} (simulated)", xlabel="order of the matrix", ylim=(0, 2300))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("GFlop/s")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(Path(__file__).parent.parent / "docs" / "speed.png", dpi=100)
