"""The cost of an empty task, submission included, beside Dask's threaded scheduler."""

import time
from collections.abc import Callable

import dask.threaded
from harness import WORKERS, Result, alternate

import trimtab as tt

TASKS = 20_000
WIDTH = 8
TARGET = 0.5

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


def with_trimtab(graph: Graph) -> float:
    task = tt.task(nothing)
    start = time.perf_counter()
    with tt.Runtime(cpus=WORKERS):
        futures = []
        for inputs in graph:
            futures.append(task.submit(*[futures[i] for i in inputs]))
        for future in futures:
            future.result()
    return time.perf_counter() - start


def with_dask(graph: Graph) -> float:
    """Dask's cheapest way in: a plain dict, with no `delayed` and no optimiser."""
    start = time.perf_counter()
    tasks = {("t", n): (nothing, *[("t", i) for i in inputs]) for n, inputs in enumerate(graph)}
    dask.threaded.get(tasks, list(tasks), num_workers=WORKERS)
    return time.perf_counter() - start


def compare(make: Callable[[], Graph]) -> Result:
    graph = make()
    ours, theirs = alternate(lambda: with_trimtab(graph), lambda: with_dask(graph), rounds=5)
    return Result(
        f"empty tasks, {make.__name__}",
        ours=f"{ours / TASKS * 1e6:.1f} µs a task",
        peer=f"Dask: {theirs / TASKS * 1e6:.1f} µs",
        figure=ours / theirs,
        at_most=TARGET,
    )


if __name__ == "__main__":
    for shape in (independent, chain, stencil):
        print(compare(shape))
