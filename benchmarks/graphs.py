"""Workloads and machines for the simulator.

The times of the Cholesky and LU kernels, and mirage's links, are the StarPU team's measurements,
which they publish with StarPU. All other times are made up.
"""

import csv
import random
from collections.abc import Callable
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from trimtab.simulator.files import CPU, Machine, Route, Step, Workload, load_machine

DATA = Path(__file__).parent / "data"
TILE = 960 * 960 * 4


class Program:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sizes: dict[str, int] = {}

    def call(self, kind: str, reads: list, updates: list, nbytes: int = TILE) -> None:
        self.steps.append(Step(kind, tuple(map(str, reads)), tuple(map(str, updates))))
        for name in (*self.steps[-1].reads, *self.steps[-1].updates):
            self.sizes.setdefault(name, nbytes)

    def timed(self, **kinds: tuple[float, float]) -> Workload:
        """Each kind has milliseconds on a core, and on any GPU."""
        seconds = {kind: {CPU: cpu / 1e3, "cuda": gpu / 1e3} for kind, (cpu, gpu) in kinds.items()}
        return Workload(self.sizes, seconds, self.steps)

    def on_mirage(self, name: str) -> Workload:
        with (DATA / "kernels-on-mirage.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row.pop("workload") == name]
        kinds = [row.pop("kind") for row in rows]
        times = [{device: float(text) for device, text in row.items()} for row in rows]
        seconds = {kind: t | {"cuda": t["cuda:0"]} for kind, t in zip(kinds, times, strict=True)}
        return Workload(self.sizes, seconds, self.steps)


def cholesky(n: int) -> Workload:
    program = Program()
    for step in range(n):
        rest = range(step + 1, n)
        program.call("potrf", [], [(step, step)])
        for row in rest:
            program.call("trsm", [(step, step)], [(row, step)])
        for column in rest:
            for row in range(column, n):
                panel = dict.fromkeys([(row, step), (column, step)])
                program.call("gemm" if row > column else "syrk", list(panel), [(row, column)])
    return program.on_mirage("cholesky")


def lu(n: int) -> Workload:
    program = Program()
    for step in range(n):
        rest, pivot = range(step + 1, n), (step, step)
        program.call("getrf", [], [pivot])
        for other in rest:
            program.call("trsm_ll", [pivot], [(step, other)])
            program.call("trsm_ru", [pivot], [(other, step)])
        for row, column in ((row, column) for row in rest for column in rest):
            program.call("gemm", [(row, step), (step, column)], [(row, column)])
    return program.on_mirage("lu")


def qr(n: int) -> Workload:
    """Its panel is a chain, and is hardly faster on a GPU."""
    program = Program()
    for step in range(n):
        rest = range(step + 1, n)
        program.call("geqrt", [], [(step, step), ("t", step, step)])
        for column in rest:
            program.call("ormqr", [("t", step, step)], [(step, column)])
        for row in rest:
            program.call("tsqrt", [], [(step, step), (row, step), ("t", row, step)])
            for column in rest:
                reflectors = [(row, step), ("t", row, step)]
                program.call("tsmqr", reflectors, [(step, column), (row, column)])
    return program.timed(geqrt=(70, 45), ormqr=(100, 6), tsqrt=(130, 60), tsmqr=(185, 7))


def stencil(n: int, sweeps: int = 20) -> Workload:
    """Big blocks that exchange thin edges, with kernels that take about as long as a copy."""
    program = Program()
    cells = [(row, column) for row in range(n) for column in range(n)]
    for row, column in cells:
        program.sizes[str((row, column))] = 4 * TILE
    for sweep in range(sweeps):
        for row, column in cells:
            near = [(row + i, column + j) for i, j in ((0, 1), (1, 0), (0, -1), (-1, 0))]
            edges = [("edge", sweep % 2, *cell) for cell in near if cell in cells]
            own = [(row, column), ("edge", 1 - sweep % 2, row, column)]
            program.call("relax", edges, own, TILE // 64)
    return program.timed(relax=(24, 2))


def sparse_tree(leaves: int, seed: int = 0) -> Workload:
    """Fronts of all sizes that merge at random. Small ones are quicker on a core."""
    rng, program, kinds = random.Random(seed), Program(), {}

    def factor(name: int, children: list, size: float) -> tuple[list, float]:
        blocks = [(name, block) for block in range(1 + int(size))]
        scale = round(size / len(blocks), 2) or 0.01
        kinds[f"panel {scale}"] = (12 * scale**1.5, 0.4 + 3 * scale**1.5)
        kinds[f"update {scale}"] = (80 * scale**1.5, 0.3 + 3 * scale**1.5)
        for index, block in enumerate(blocks):
            program.call(
                f"panel {scale}", children[index :: len(blocks)], [block], int(scale * TILE)
            )
            for later in blocks[index + 1 :]:
                program.call(f"update {scale}", [block], [later], int(scale * TILE))
        return blocks, size

    fronts = [factor(leaf, [], rng.lognormvariate(-2, 1)) for leaf in range(leaves)]
    while len(fronts) > 1:
        first = rng.randrange(len(fronts) - 1)
        (left, a), (right, b) = fronts[first : first + 2]
        fronts[first : first + 2] = [
            factor(len(program.steps), left + right, (a**1.3 + b**1.3) ** (1 / 1.3))
        ]
    return program.timed(**kinds)


def batch(count: int) -> Workload:
    """Independent tasks that share one model."""
    program = Program()
    program.sizes["model"] = 20 * TILE
    for item in range(count):
        program.call("infer", ["model"], [item])
    return program.timed(infer=(40, 3))


def wavefront(slabs: int, steps: int) -> Workload:
    """A stencil in one dimension, ordered so that a slab has all its steps while it is resident."""
    program = Program()
    program.sizes = {str(slab): TILE for slab in range(slabs)}
    for step, slab in sorted(product(range(steps), range(slabs)), key=sum):
        edges = [("top", step % 2, slab + 1), ("bottom", step % 2, slab - 1)]
        own = [slab, ("top", 1 - step % 2, slab), ("bottom", 1 - step % 2, slab)]
        program.call("relax", edges, own, TILE // 256)
    return program.timed(relax=(24, 1))


def blocked_product(n: int, block: int) -> Workload:
    """A product of matrices of n by n tiles, which finishes one square block of them at a time."""
    program = Program()
    for top, left, k in product(range(0, n, block), range(0, n, block), range(n)):
        for row, column in product(range(top, top + block), range(left, left + block)):
            program.call("gemm", [("a", row, k), ("b", k, column)], [("c", row, column)])
    return program.timed(gemm=(88, 3))


def chains(count: int, length: int) -> Workload:
    """Independent items, each taken through all its stages before the next."""
    program = Program()
    for item, _ in product(range(count), range(length)):
        program.call("stage", [], [item])
    return program.timed(stage=(24, 1))


OTHERS: dict[str, Callable[[], Workload]] = {
    "Cholesky": lambda: cholesky(18),
    "LU": lambda: lu(14),
    "QR": lambda: qr(14),
    "stencil": lambda: stencil(8),
    "sparse tree": lambda: sparse_tree(400),
    "batch": lambda: batch(1000),
}


def mirage(cpus: int, gpus: int, tiles: float = 1359) -> Machine:
    whole = load_machine("mirage")
    memory = dict.fromkeys(whole.devices[1 : gpus + 1], int(tiles * TILE))
    routes = [route for route in whole.routes if {route.src, route.dst} - {CPU} <= set(memory)]
    return Machine(cpus, memory, whole.bus_bytes_per_s, routes)


def with_card(machine: Machine, bytes_per_s: float) -> Machine:
    """With one more GPU, on the same bus."""
    name = f"cuda:{len(machine.gpu_memory_bytes)}"
    routes = [Route(*ends, bytes_per_s, 1e-5, ("host",)) for ends in ((CPU, name), (name, CPU))]
    memory = machine.gpu_memory_bytes | {name: 1359 * TILE}
    return replace(machine, gpu_memory_bytes=memory, routes=machine.routes + routes)


def slowed(workload: Workload, factors: dict[str, float]) -> Workload:
    """With these GPUs' times multiplied."""
    seconds = {
        kind: times | {gpu: factor * workload.time(kind, gpu) for gpu, factor in factors.items()}
        for kind, times in workload.seconds.items()
    }
    return replace(workload, seconds=seconds)
