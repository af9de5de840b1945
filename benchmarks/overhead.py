"""The cost of an empty task, submission included, beside Dask's threaded scheduler."""

import time
from collections.abc import Callable
from functools import partial

import dask.threaded
import numpy as np
from harness import WORKERS, Result, alternate

import trimtab as tt

TASKS = 20_000
WIDTH = 8
TARGETS = {"futures": 0.1, "handles": 0.2}

#: For each task, the earlier tasks whose results it takes.
Graph = list[tuple[int, ...]]


def independent() -> Graph:
    return [() for _ in range(TASKS)]


def chain() -> Graph:
    return [(i - 1,) if i else () for i in range(TASKS)]


def stencil() -> Graph:
    """Each task takes the results of its three neighbours in the row before."""
    graph: Graph = [() for _ in range(WIDTH)]
    for i in range(WIDTH, TASKS):
        row, column = divmod(i, WIDTH)
        near = range(max(0, column - 1), min(WIDTH, column + 2))
        graph.append(tuple((row - 1) * WIDTH + other for other in near))
    return graph


def nothing(*inputs: None) -> None:
    pass


def nothing_in_place(out: object, *inputs: object) -> None:
    pass


def with_futures(graph: Graph, kernel: Callable[..., None] = nothing, **options: object) -> float:
    task = tt.task(kernel)
    start = time.perf_counter()
    with tt.Runtime(cpus=WORKERS, **options):
        futures = []
        for inputs in graph:
            futures.append(task.submit(*[futures[i] for i in inputs]))
        for future in futures:
            future.result()
    return time.perf_counter() - start


def with_handles(graph: Graph, **options: object) -> float:
    """The same dependencies, inferred from which arrays each task reads and updates."""
    task = tt.task(nothing_in_place, updates="out")
    start = time.perf_counter()
    with tt.Runtime(cpus=WORKERS, **options):
        # Two rows of the stencil's cells, used in turn.
        cells = [tt.data(np.zeros(1)) for _ in range(2 * WIDTH)]
        for n, inputs in enumerate(graph):
            task.submit(cells[n % len(cells)], *[cells[i % len(cells)] for i in inputs])
    return time.perf_counter() - start


def with_dask(graph: Graph, kernel: Callable[..., None] = nothing) -> float:
    """Dask's cheapest way in: a plain dict, with no `delayed` and no optimiser."""
    start = time.perf_counter()
    tasks = {("t", n): (kernel, *[("t", i) for i in inputs]) for n, inputs in enumerate(graph)}
    dask.threaded.get(tasks, list(tasks), num_workers=WORKERS)
    return time.perf_counter() - start


if __name__ == "__main__":
    for shape in (independent, chain, stencil):
        ways = (with_futures, with_handles, with_dask)
        *ours, dask_s = alternate(*(partial(way, shape()) for way in ways), rounds=5)
        for way, seconds in zip(TARGETS, ours, strict=True):
            costs = f"{seconds / TASKS * 1e6:.1f} µs a task", f"Dask: {dask_s / TASKS * 1e6:.1f} µs"
            name = f"empty tasks, {shape.__name__}, {way}"
            print(Result(name, *costs, figure=seconds / dask_s, at_most=TARGETS[way]))
