"""A card's memory as the driver sees it. Unlike CUDA, asking takes none of that memory."""

import functools
import os
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True, slots=True)
class Holder:
    pid: int
    nbytes: int


@functools.cache
def has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def free_bytes(uuid: str) -> int | None:
    """None if NVML cannot say, as for a MIG slice."""
    if not has_driver():
        return None
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free)
    except pynvml.NVMLError:
        return None


def other_holders(uuid: str, own_bytes: int) -> list[Holder]:
    """The other processes that hold memory on a card, of which this one holds `own_bytes`."""
    if not has_driver():
        return []
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return []
    # Windows and WSL give no figure for a process.
    holders = [Holder(process.pid, process.usedGpuMemory or 0) for process in processes]
    others = [holder for holder in holders if holder.pid != os.getpid()]
    if own_bytes and len(others) == len(holders):
        # In a container the pids are the host's. The nearest in size is taken to be this one,
        # since waiting for its own memory would be waiting for ever.
        candidates = [holder for holder in others if holder.nbytes >= own_bytes]
        if candidates:
            others.remove(min(candidates, key=lambda holder: holder.nbytes))
    return [holder for holder in others if holder.nbytes]
