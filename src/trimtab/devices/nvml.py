"""The cards as the driver sees them. Unlike CUDA, asking takes none of their memory."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml
from msgspec import Struct

T = TypeVar("T")

_MASK_BITS = 64


class Card(Struct, frozen=True):
    #: As nvidia-smi numbers it.
    index: int
    uuid: str
    name: str
    total: int
    #: The cores of its NUMA node.
    near: frozenset[int]


class Holder(Struct, frozen=True):
    pid: int
    #: Zero on Windows and WSL, which give no figure for a process.
    nbytes: int


@functools.cache
def has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


@functools.cache
def cards() -> dict[str, Card]:
    """By UUID. One that cannot be asked, such as one kept from this container, is left out."""
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    found = (_ask(functools.partial(_describe, index)) for index in range(count))
    return {card.uuid: card for card in found if card is not None}


def free_bytes(uuid: str) -> int | None:
    """None if NVML cannot say, as for a MIG slice."""
    return _ask(lambda: int(pynvml.nvmlDeviceGetMemoryInfo(_handle(uuid)).free))


def utilisation(uuid: str) -> float | None:
    """The share of the last moment in which the card ran a kernel, whoever's it was."""
    return _ask(lambda: float(pynvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu) / 100)


def holders(uuid: str) -> list[Holder]:
    processes = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid)))
    return [Holder(process.pid, process.usedGpuMemory or 0) for process in processes or ()]


def other_holders(uuid: str, own_bytes: int) -> list[Holder]:
    """The other processes that hold memory on a card, of which this one holds `own_bytes`."""
    everyone = holders(uuid)
    others = [holder for holder in everyone if holder.pid != os.getpid()]
    if own_bytes and len(others) == len(everyone):
        # In a container the pids are the host's. The nearest in size is taken to be this one,
        # since waiting for its own memory would be waiting for ever.
        candidates = [holder for holder in others if holder.nbytes >= own_bytes]
        if candidates:
            others.remove(min(candidates, key=lambda holder: holder.nbytes))
    return [holder for holder in others if holder.nbytes]


def _ask(question: Callable[[], T]) -> T | None:
    try:
        return question() if has_driver() else None
    except pynvml.NVMLError:
        return None


def _handle(uuid: str) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _describe(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    words = -(-(os.cpu_count() or 1) // _MASK_BITS)
    masks = _ask(lambda: list(pynvml.nvmlDeviceGetCpuAffinity(handle, words))) or []
    bits = range(len(masks) * _MASK_BITS)
    # The first version of this call counts what the driver keeps for itself as used.
    memory = _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2))
    total = (
        memory.total - memory.reserved if memory else pynvml.nvmlDeviceGetMemoryInfo(handle).total
    )
    return Card(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetName(handle),
        int(total),
        frozenset(bit for bit in bits if masks[bit // _MASK_BITS] >> bit % _MASK_BITS & 1),
    )
