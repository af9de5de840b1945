"""Updates an xarray `Variable` that was opened lazily, without loading it whole.

xarray never writes to the file that it has opened: the first write gives the variable a copy of
its own, in memory. Other objects rely on that, such as a `.copy()` that still reads the file. So a
copy is made here too, but a large one is a temporary file that is mapped into memory.
"""

import itertools
import math
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trimtab.devices import system
from trimtab.units import format_size
from trimtab.values import mapping

#: A copy of up to this many bytes is kept in memory. A larger one is made in parts of this size.
PART_BYTES = 64 << 20
#: xarray's wrappers that leave the elements inside them as they are.
_WRAPPERS = ("MemoryCachedArray", "CopyOnWriteArray", "NumpyIndexingAdapter")

_copying = threading.Lock()


def memory_of(variable: Any) -> Any:
    """The NumPy array that an update of it changes, or None if it needs a copy first."""
    *wrappers, data = _layers(variable)
    if type(data) not in (np.ndarray, np.memmap):
        return None
    # A slice of a variable that has been written is cached as a view, once anything reads it.
    is_slice = data.base is not None and type(variable._data).__name__ == "MemoryCachedArray"
    return data if is_slice or all(getattr(each, "_copied", True) for each in wrappers) else None


def is_loaded(variable: Any) -> bool:
    """Whether reading it gives views of a NumPy array, which need not be its own."""
    return type(_layers(variable)[-1]) in (np.ndarray, np.memmap)


def has_false_copies(variable: Any) -> bool:
    """Once a lazily opened variable has been written, even its deep copies share its memory."""
    return is_loaded(variable) and any(hasattr(each, "_copied") for each in _layers(variable))


def _layers(variable: Any) -> list[Any]:
    layers = [variable._data]  # Its public `data` would load it.
    while type(layers[-1]).__name__ in _WRAPPERS:
        layers.append(layers[-1].array)
    return layers


def make_writable(variable: Any, chunks: Sequence[int]) -> None:
    """If it must be copied, it is read in whole `chunks`."""
    with _copying:
        if (memory := memory_of(variable)) is None:
            _replace_data(variable, _copy(variable, chunks))
        elif memory is not variable._data:
            _replace_data(variable, memory)


def _copy(variable: Any, chunks: Sequence[int]) -> Any:
    if variable.nbytes <= PART_BYTES:
        return np.array(variable[...].to_numpy())
    # The file goes with the last view of it, even if the process is killed.
    with tempfile.TemporaryFile() as file:
        try:
            system.allocate(file, variable.nbytes)
        except OSError as error:
            raise OSError(
                f"its copy needs {format_size(variable.nbytes)} in {tempfile.gettempdir()}, and"
                f" TMPDIR can name another folder: {error.strerror}"
            ) from error
        copy = np.memmap(file, variable.dtype, "r+", shape=variable.shape)
    for part in _parts(variable.shape, chunks, PART_BYTES // variable.dtype.itemsize):
        copy[part] = variable[part].to_numpy()
        mapping.forget_pages(copy[part])
    return copy


def _parts(shape: Sequence[int], chunks: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Blocks of whole chunks, each of at most `most` elements unless one chunk has more."""
    steps = list(map(min, chunks, shape))
    for axis in reversed(range(len(shape))):
        steps[axis] = min(shape[axis], steps[axis] * max(1, most // math.prod(steps)))
    pairs = zip(shape, steps, strict=True)
    return itertools.product(*([slice(a, a + n) for a in range(0, end, n)] for end, n in pairs))


def _replace_data(variable: Any, copy: Any) -> None:
    """Shallow copies, such as those of `rename`, share its wrapper and so see the update."""
    wrapper = variable._data
    if type(wrapper).__name__ in ("MemoryCachedArray", "CopyOnWriteArray"):
        wrapper.array = sys.modules["xarray"].core.indexing.as_indexable(copy)
        if hasattr(wrapper, "_copied"):
            wrapper._copied = True
    variable.data = copy
