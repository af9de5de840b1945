"""Saves the first card's latencies, rates and error texts, for `trimtab-emulate --like FILE`.

Usage: card_profile.py FILE
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import timed_kernel
import torch

from trimtab.devices import nvml

MiB = 1 << 20
CALLS = 200


def on_host(work: Callable[[], object], between: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(7):
        between()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def on_card(work: Callable[[], object], calls: int) -> float:
    """Queued behind a kernel, so that the host's pace does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    timed_kernel.busy(0.2)
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def context_bytes() -> int:
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    before = nvml.free_bytes(uuid)
    free = torch.cuda.mem_get_info(0)[0]
    return 0 if before is None else max(0, before - free)


def figures() -> dict[str, float]:
    context = context_bytes()
    pinned = torch.zeros(8 * MiB, dtype=torch.uint8, pin_memory=True)
    there, pageable, kept = pinned.cuda(), torch.ones(64 * MiB, dtype=torch.uint8), []
    runtime, one = torch.cuda.cudart(), there[:1]

    def register() -> None:
        torch.cuda.check_error(runtime.cudaHostRegister(pageable.data_ptr(), pageable.nbytes, 0))
        torch.cuda.check_error(runtime.cudaHostUnregister(pageable.data_ptr()))

    copy = on_card(lambda: one.copy_(pinned[:1], non_blocking=True), CALLS)
    upload = on_card(lambda: there.copy_(pinned, non_blocking=True), 8)
    return {
        "memory": torch.cuda.get_device_properties(0).total_memory,
        "context_memory": context,
        "bandwidth": pinned.nbytes / (upload - copy),
        "registering_rate": pageable.nbytes / on_host(register),
        "copy_latency": copy,
        "kernel_latency": on_card(one.zero_, CALLS),
        "allocation_latency": on_host(lambda: there.new_empty(20 * MiB), torch.cuda.empty_cache),
        "pinning_latency": on_host(lambda: kept.append(torch.empty(MiB, pin_memory=True))),
    }


def errors() -> dict[str, str]:
    """Those that leave the card usable. A kind is left out if this version does not fail."""
    integers, rows = torch.ones(2, 2, dtype=torch.int64).cuda(), torch.ones(1 << 17, 1, 2).cuda()
    works = {
        "out_of_memory": lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda"),
        "not_implemented": lambda: integers @ integers,
        "configuration": lambda: torch.nn.functional.pad(rows, (1, 1), "replicate"),
    }
    texts = {}
    for kind, work in works.items():
        try:
            work()
        except RuntimeError as error:
            texts[kind] = str(error)
    return texts


if __name__ == "__main__":
    profile = {"format": 1, "name": torch.cuda.get_device_name(0), **figures(), "errors": errors()}
    Path(sys.argv[1]).write_text(text := json.dumps(profile, indent=2) + "\n", encoding="utf-8")
    print(f"Saved in {sys.argv[1]}:\n{text}")
