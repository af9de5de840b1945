"""Inspects and disturbs the emulated machine, from any process under the launcher.

`gpu` is always a card's index in the machine, as in NVML, whatever CUDA_VISIBLE_DEVICES says.
"""

import ctypes
import functools
import operator
import os
from ctypes import c_double, c_int64

from .errors import EmulatorError
from .layout import DRIVER_LIBRARY, LIBRARIES_VARIABLE, MACHINE_VARIABLE
from .units import parse_rate, parse_size

_MFD_CLOEXEC = 1
# In the order of Counter and KernelError in machine.h.
COUNTERS = (
    "kernels",
    "h2d_bytes",
    "d2h_bytes",
    "peak_bytes",
    "ooms",
    "spin_waits",
    "allocations",
    "copies",
)
KERNEL_ERRORS = ("cublas", "cudnn", "illegal_address", "configuration", "not_implemented")
# NVML's bits for why a card's clocks are held down.
THROTTLE_REASONS = {
    "idle": 0x1,
    "applications_clocks": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
}


def violations() -> list[str]:
    """Return every race seen so far, by any process under this launcher, oldest first."""
    log: bytes = _driver().emulator_violations()
    return log.decode(errors="replace").splitlines()


def stats(gpu: int = 0) -> dict[str, int]:
    """Return the card's counters, cumulative over all processes."""
    index = _card(gpu)
    return {name: _driver().emulator_counter(index, i) for i, name in enumerate(COUNTERS)}


def reset_peak(gpu: int = 0) -> None:
    """Lower the card's `peak_bytes` to what its processes hold now."""
    _driver().emulator_reset_peak(_card(gpu))


def occupy(gpu: int, nbytes: int | str) -> None:
    """Set how much of the card an outside program holds; 0 gives it all back.

    If less than that is free, the program takes the rest as others return it to the driver.
    """
    size, capacity = parse_size(nbytes), _driver().emulator_memory()
    if size > capacity:
        raise ValueError(f"cannot occupy {size} bytes of a card that has {capacity}")
    _driver().emulator_occupy(_card(gpu), c_int64(size))


def set_bandwidth(gpu: int, rate: float | str) -> None:
    """Set the bytes per second of copies queued from now on, in each direction."""
    _driver().emulator_set_bandwidth(_card(gpu), c_double(parse_rate(rate)))


def set_allocation_latency(gpu: int, seconds: float) -> None:
    """Make every allocation that misses PyTorch's cache take this long."""
    _driver().emulator_set_allocation_latency(_card(gpu), _latency(seconds))


def set_pinning_latency(seconds: float) -> None:
    """Make every allocation of pinned host memory that misses PyTorch's cache take this long."""
    _driver().emulator_set_pinning_latency(_latency(seconds))


def set_latencies(gpu: int, *, copy: float = 0, kernel: float = 0) -> None:
    """Make each copy hold its engine, and each operator its stream, for this many more seconds."""
    _driver().emulator_set_latencies(_card(gpu), _latency(copy), _latency(kernel))


def set_registering_rate(rate: float | str | None) -> None:
    """Set the bytes per second at which `cudaHostRegister` pins memory. With None it is free."""
    _driver().emulator_set_registering_rate(c_double(0 if rate is None else parse_rate(rate)))


def set_throttle(gpu: int, *reasons: str, power_share: float = 1.0) -> None:
    """Set why NVML says that the clocks are held down, and the power limit over its default."""
    if unknown := set(reasons) - THROTTLE_REASONS.keys():
        known = ", ".join(THROTTLE_REASONS)
        raise ValueError(f"a reason must be one of {known}, not {unknown.pop()!r}")
    if not 0 < power_share <= 1:
        raise ValueError(f"power_share must be above 0 and at most 1, not {power_share!r}")
    mask = sum(THROTTLE_REASONS[reason] for reason in set(reasons))
    _driver().emulator_set_throttle(_card(gpu), c_int64(mask), c_double(power_share))


def set_link(
    gpu: int, *, generation: int | None = None, width: int | None = None, replays_per_s: float = 0
) -> None:
    """Set the PCIe link that NVML reports. What is left out goes back to its best."""
    if generation not in (None, 1, 2, 3, 4, 5) or width not in (None, 1, 2, 4, 8, 16):
        raise ValueError(f"there is no PCIe link of generation {generation} and width {width}")
    if not 0 <= replays_per_s <= 1e6:
        raise ValueError(f"replays_per_s must be between 0 and a million, not {replays_per_s!r}")
    link = generation or 0, width or 0, c_double(replays_per_s)
    if not _driver().emulator_set_link(_card(gpu), *link):
        raise ValueError("that link is better than the card's best, which follows --bandwidth")


def set_spilling(gpu: int, spills: bool = True) -> None:
    """Make the driver grant more memory than the card has, as it does on Windows and WSL."""
    _driver().emulator_set_spilling(_card(gpu), ctypes.c_bool(spills))


def set_lost(gpu: int, lost: bool = True) -> None:
    """Make NVML answer every question about the card as if it had fallen off the bus."""
    _driver().emulator_set_lost(_card(gpu), ctypes.c_bool(lost))


def fail_allocations(gpu: int, count: int = 1, *, after: int = 0) -> None:
    """Let `after` allocations pass, then fail `count` with `torch.OutOfMemoryError`.

    Allocations count whichever process makes them, and whether or not the cache could serve them.
    """
    _driver().emulator_fail_allocations(_card(gpu), _count("after", after), _count("count", count))


def fail_kernels(gpu: int, error: str = "cublas", count: int = 1, *, after: int = 0) -> None:
    """Let `after` kernels pass, then fail `count` before they write anything.

    "cublas" and "cudnn" raise that library's allocation failure, a plain `RuntimeError`.
    "configuration" raises `torch.AcceleratorError` with code 9, as too large a grid does.
    "not_implemented" raises `NotImplementedError`, as a product of integer matrices does.
    "illegal_address" raises `torch.AcceleratorError` with code 700, and so does every later use
    of the card by the process that launched the kernel.
    """
    if error not in KERNEL_ERRORS:
        raise ValueError(f"error must be one of {', '.join(KERNEL_ERRORS)}, not {error!r}")
    _driver().emulator_fail_kernels(
        _card(gpu), KERNEL_ERRORS.index(error), _count("after", after), _count("count", count)
    )


def clear_faults(gpu: int) -> None:
    """Cancel the failures that have not happened yet. A poisoned process stays poisoned."""
    fail_allocations(gpu, 0)
    for error in KERNEL_ERRORS:
        fail_kernels(gpu, error, 0)


def create(libraries: str, gpus: int, memory: int, bandwidth: int, context_memory: int) -> None:
    """Make a new machine that lasts as long as this process, and name it in the environment."""
    # An anonymous file: nothing is left to clean up, even after SIGKILL.
    # Pythons built for old systems, such as conda's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"trimtab-emulator", _MFD_CLOEXEC)
    os.environ[MACHINE_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"
    os.environ[LIBRARIES_VARIABLE] = libraries
    settings = gpus, c_int64(memory), c_double(bandwidth), c_int64(context_memory)
    if not _load_driver().emulator_create(*settings):
        raise EmulatorError("cannot share memory between processes; is /proc mounted?")


def _load_driver() -> ctypes.CDLL:
    library = ctypes.CDLL(os.path.join(os.environ[LIBRARIES_VARIABLE], DRIVER_LIBRARY))
    library.emulator_create.restype = ctypes.c_bool
    library.emulator_set_link.restype = ctypes.c_bool
    library.emulator_counter.restype = c_int64
    library.emulator_memory.restype = c_int64
    library.emulator_violations.restype = ctypes.c_char_p
    return library


@functools.cache
def _driver() -> ctypes.CDLL:
    if not (os.environ.get(MACHINE_VARIABLE) and os.environ.get(LIBRARIES_VARIABLE)):
        raise EmulatorError(
            "no emulator is running; start this program with "
            "`trimtab-emulate --gpus N --memory SIZE -- COMMAND`"
        )
    library = _load_driver()
    if library.emulator_gpus() < 0:
        raise EmulatorError("the trimtab-emulate that started this program has ended")
    return library


def _card(gpu: int) -> int:
    index, gpus = operator.index(gpu), _driver().emulator_gpus()
    if not 0 <= index < gpus:
        raise ValueError(f"there is no GPU {index}: the emulated machine has {gpus}")
    return index


def _latency(seconds: float) -> c_int64:
    if not 0 <= seconds <= 3600:
        raise ValueError(f"the latency must be between 0 and 3600 seconds, not {seconds!r}")
    return c_int64(round(seconds * 1e9))


def _count(name: str, value: int) -> c_int64:
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be a count from 0 up, not {value}")
    return c_int64(value)
