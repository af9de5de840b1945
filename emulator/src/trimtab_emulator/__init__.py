"""Emulated CUDA devices for a CPU-only PyTorch.

Start a program with `trimtab-emulate`. Inside it, these functions inspect the cards and inject
faults. None of them needs torch.
"""

from .errors import EmulatorError
from .machine import (
    clear_faults,
    fail_allocations,
    fail_kernels,
    occupy,
    reset_peak,
    set_allocation_latency,
    set_bandwidth,
    set_latencies,
    set_link,
    set_lost,
    set_pinning_latency,
    set_registering_rate,
    set_spilling,
    set_throttle,
    stats,
    violations,
)

__all__ = [
    "EmulatorError",
    "clear_faults",
    "fail_allocations",
    "fail_kernels",
    "occupy",
    "reset_peak",
    "set_allocation_latency",
    "set_bandwidth",
    "set_latencies",
    "set_link",
    "set_lost",
    "set_pinning_latency",
    "set_registering_rate",
    "set_spilling",
    "set_throttle",
    "stats",
    "violations",
]
