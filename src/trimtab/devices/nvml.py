"""The cards as the driver sees them. Unlike CUDA, asking takes none of their memory."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import pynvml
from msgspec import Struct

T = TypeVar("T")

_MASK_BITS = 64
#: Why clocks may be held down, by NVML's bits. Being idle, which is bit 0, is left out.
_THROTTLES = {
    0x2: "applications_clocks",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "hw_power_brake",
    0x100: "display_clocks",
}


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


class Health(Struct, frozen=True):
    """What a card or its driver does not tell is None, or empty."""

    bus_id: str
    #: The PCIe generation and width: now, and the best that the card and its slot allow.
    link: tuple[int, int] | None
    best_link: tuple[int, int] | None
    #: PCIe packets that have had to be sent again.
    replays: int | None
    throttling: list[str]
    power_limit_w: int | None
    default_power_limit_w: int | None


@functools.cache
def has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def close() -> None:
    """Before a fork whose child will ask. The next question opens the driver again."""
    if has_driver():
        pynvml.nvmlShutdown()
        has_driver.cache_clear()


@functools.cache
def cards() -> dict[str, Card]:
    """By UUID. One that cannot be asked, such as one kept from this container, is left out."""
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    found = (_ask(functools.partial(_describe, index)) for index in range(count))
    return {card.uuid: card for card in found if card is not None}


def context_bytes(total: int) -> int:
    """What to allow for a process's context and libraries on a card of this size, until known.

    It grows with the card's processors, which its memory roughly follows.
    """
    return min(1 << 30, total // 16)


def free_bytes(uuid: str) -> int | None:
    """None if NVML cannot say, as for a MIG slice."""
    return _ask(lambda: _memory(_handle(uuid))[1])


def spills(uuid: str) -> bool:
    """Whether a full card's driver uses host memory and does not fail, as on Windows and WSL."""
    model = _ask(lambda: pynvml.nvmlDeviceGetCurrentDriverModel(_handle(uuid)))
    return bool(model == pynvml.NVML_DRIVER_WDDM)


def utilisation(uuid: str) -> float | None:
    """The share of the last moment in which the card ran a kernel, whoever's it was."""
    return _ask(lambda: float(pynvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu) / 100)


def traffic(uuid: str) -> float | None:
    """Bytes a second over PCIe, both ways together. The driver watches each way for 20 ms."""
    ways = pynvml.NVML_PCIE_UTIL_TX_BYTES, pynvml.NVML_PCIE_UTIL_RX_BYTES
    return _ask(
        lambda: 1e3 * sum(int(pynvml.nvmlDeviceGetPcieThroughput(_handle(uuid), w)) for w in ways)
    )


def health(uuid: str) -> Health:
    def get(name: str) -> Any:
        return _ask(lambda: getattr(pynvml, f"nvmlDeviceGet{name}")(_handle(uuid)))

    def link(which: str) -> tuple[int, int] | None:
        generation, width = get(f"{which}PcieLinkGeneration"), get(f"{which}PcieLinkWidth")
        return (generation, width) if generation and width else None

    def watts(name: str) -> int | None:
        return round(milliwatts / 1000) if (milliwatts := get(name)) else None

    # Old drivers have only the second name, which NVIDIA means to remove.
    names = "CurrentClocksEventReasons", "CurrentClocksThrottleReasons"
    masks = (get(name) for name in names if hasattr(pynvml, f"nvmlDeviceGet{name}"))
    mask = next((mask for mask in masks if mask is not None), 0)
    return Health(
        info.busId if (info := get("PciInfo")) is not None else "",
        link("Curr"),
        link("Max"),
        get("PcieReplayCounter"),
        [reason for bit, reason in _THROTTLES.items() if mask & bit],
        watts("EnforcedPowerLimit"),
        watts("PowerManagementDefaultLimit"),
    )


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion)


def driver_error() -> str:
    """Why a driver that is there does not start. Empty if it does, or if there is none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        return "" if error.value in absent else str(error)
    return ""


def failing_cards() -> dict[int, str]:
    """By index, the errors of those that `cards` leaves out, unless they are merely forbidden."""
    found = {}
    for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        try:
            _describe(index)
        except pynvml.NVMLError as error:
            if error.value not in (
                pynvml.NVML_ERROR_NO_PERMISSION,
                pynvml.NVML_ERROR_NOT_SUPPORTED,
            ):
                found[index] = str(error)
    return found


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


def unattributed(uuid: str, own_bytes: int) -> int:
    """What neighbours hold that the driver does not list, as in a container or on Windows.

    This process's allocator holds `own_bytes`. Less than a context's worth is the driver's own.
    """
    card, free, listed = cards().get(uuid), free_bytes(uuid), holders(uuid)
    if card is None or free is None:
        return 0
    context = context_bytes(card.total)
    rest = card.total - free - sum(holder.nbytes for holder in listed)
    if not any(holder.nbytes >= max(1, own_bytes) for holder in listed):
        rest -= own_bytes + context * bool(own_bytes)
    return rest if rest > context else 0


def _ask(question: Callable[[], T]) -> T | None:
    try:
        return question() if has_driver() else None
    except pynvml.NVMLError:
        return None


def _handle(uuid: str) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _memory(handle: Any) -> tuple[int, int]:
    """In all, and free. A card with no figures, such as a GB10, shares the host's memory."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        host = psutil.virtual_memory()
        return host.total, host.available
    return int(memory.total), int(memory.free)


def _describe(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    words = -(-(os.cpu_count() or 1) // _MASK_BITS)
    masks = _ask(lambda: list(pynvml.nvmlDeviceGetCpuAffinity(handle, words))) or []
    bits = range(len(masks) * _MASK_BITS)
    # The first version of this call counts what the driver keeps for itself as used.
    memory = _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2))
    total = memory.total - memory.reserved if memory else _memory(handle)[0]
    return Card(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetName(handle),
        int(total),
        frozenset(bit for bit in bits if masks[bit // _MASK_BITS] >> bit % _MASK_BITS & 1),
    )
