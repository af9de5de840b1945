"""Copies within host memory. One core fills buffers at a fraction of a fast bus's rate."""

import functools
import itertools
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from trimtab.devices import system
from trimtab.devices.pool import Pool
from trimtab.devices.threads import LIMITS
from trimtab.logs import log

Array = torch.Tensor | np.ndarray[Any, Any]

#: More would only share the memory's bandwidth.
_MOST_THREADS = 4
#: A smaller share takes less time to copy than a thread takes to wake.
_LEAST_SHARE_BYTES = 512 << 10
# Not OpenMP's threads, which spin between copies.
_pool = Pool("copy", log.error)


@functools.cache
def threads() -> int:
    """Both directions may be busy at once."""
    return max(1, min(_MOST_THREADS, system.cpu_budget() // 2))


def copy(target: Array, source: Array) -> None:
    """With several threads, if it is big. The two must not overlap."""
    count = min(threads(), target.nbytes // _LEAST_SHARE_BYTES, *target.shape[:1])
    if count < 2 or target.shape != source.shape:
        return copy_alone(target, source)
    edges = [len(target) * share // count for share in range(count + 1)]
    own, *others = (slice(*pair) for pair in itertools.pairwise(edges))
    futures = [Future[None]() for _ in others]
    for rows, future in zip(others, futures, strict=True):
        _pool.run(_copy_share, target[rows], source[rows], future)
    try:
        copy_alone(target[own], source[own])
    finally:
        errors = [future.exception() for future in futures]
    for error in filter(None, errors):
        raise error


def copy_alone(target: Array, source: Array) -> None:
    if isinstance(target, torch.Tensor) and isinstance(source, torch.Tensor):
        target.copy_(source)
    else:
        # NumPy copes with negative strides, foreign byte orders and read-only sources.
        np.copyto(_as_numpy(target), _as_numpy(source))


def _copy_share(target: Array, source: Array, done: Future[None]) -> None:
    LIMITS.limit_this_thread(1)
    try:
        with torch.inference_mode():
            copy_alone(target, source)
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)


def _as_numpy(array: Array) -> np.ndarray[Any, Any]:
    return array.numpy() if isinstance(array, torch.Tensor) else array
