"""Whether a graph is large enough for a GPU to be considered. This must cost small ones nothing."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask._expr import Expr
from dask.highlevelgraph import HighLevelGraph

from trimtab.backends import registry

#: For tests: every operation goes to a card if it can, whatever its size and cost.
prefers_card = False

#: A smaller chunk takes less time than a task on a card does, and a smaller graph is soon over.
_LEAST_CHUNK, _LEAST_GRAPH = 256 << 10, 16 << 20
#: Importing PyTorch and starting CUDA take about this long; as does a CPU for this many bytes.
_START_S, _START_BYTES = 3.0, 4 << 30

#: The time that this process has spent on large graphs without a GPU.
_spent = 0.0


def size_of(source: Any, tasks: int) -> float:
    """The bytes of all the arrays that a graph makes in large chunks. Zero if that is little.

    It has so many `tasks` once it is culled, which are few for a corner of a vast array.
    """
    if prefers_card:
        return math.inf
    total = 0.0
    for graph in _graphs(source):
        for layer in graph.layers.values():
            notes = getattr(layer, "collection_annotations", None)
            if notes and notes.get("chunk_type") == "numpy.ndarray" and "chunksize" in notes:
                item = notes["dtype"].itemsize
                chunk = math.prod(notes["chunksize"]) * item
                if chunk >= _LEAST_CHUNK:  # An unknown size is NaN.
                    total += min(tasks * chunk, math.prod(notes["shape"]) * item)
    return total if total >= _LEAST_GRAPH else 0.0


def _graphs(source: Any) -> Iterator[HighLevelGraph]:
    if isinstance(source, HighLevelGraph):
        yield source
    elif isinstance(source, Expr) and type(source).__module__ == Expr.__module__:
        for operand in source.operands:
            yield from _graphs(operand)


def repays_start(size: float) -> bool:
    """A program of many middling graphs starts CUDA once it has run for as long as that takes."""
    return size >= _START_BYTES or _spent >= _START_S or registry.cuda_has_started()


@contextmanager
def counted() -> Iterator[None]:
    global _spent
    start = time.perf_counter()
    yield
    _spent += time.perf_counter() - start
