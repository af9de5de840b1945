"""Keeps a memory-mapped file's pages from adding up in this process's memory."""

import mmap
from typing import Any

import numpy as np

from trimtab.devices import system
from trimtab.values.overlap import extent

#: Copy-on-write pages are the only place where their changes are kept, and a view with no mode may
#: have those too.
_SHARED = ("r", "r+", "w+")


def forget_pages(array: Any) -> None:
    """Unmap those of `array`, if it is a view of a file. The file keeps their data."""
    is_shared = isinstance(array, np.memmap) and array.mode in _SHARED
    if not is_shared or not (where := extent(array)):
        return
    mapping: Any = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if isinstance(mapping, mmap.mmap):
        origin = np.frombuffer(mapping, np.uint8).ctypes.data
        system.unmap_pages(mapping, where.low - origin, where.high - origin)
