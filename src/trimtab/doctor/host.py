"""What the operating system says of the host. All but the sizes comes from Linux's files."""

import math
import mmap
import os
import platform
import re
import socket
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.devices import system
from trimtab.devices.processes import UNREADABLE
from trimtab.devices.system import cgroup_folders, cpu_quota, read_setting
from trimtab.doctor.model import Host, Node

_HUGE_PAGE = 2 << 20
#: Fewer periods than this say nothing about how often a quota bites.
_LEAST_PERIODS = 100


def describe(root: Path = Path("/")) -> Host:
    total, limit = psutil.virtual_memory().total, system.memory_limit(root)
    quota, throttled = _cpu_quota(root)
    allowed = re.search(r"Mems_allowed_list:[ \t]*(\S+)", read_setting(root / "proc/self/status"))
    return Host(
        name=socket.gethostname(),
        cpu=system.cpu_name(),
        cores=len(system.cores()),
        memory_bytes=total,
        available_bytes=system.memory_headroom(root),
        cpu_quota=quota,
        cpu_throttled_share=throttled,
        memory_limit_bytes=limit if limit < total else None,
        locked_limit_bytes=_locked_limit(),
        infiniband=any((root / "sys/class/infiniband").glob("*")),
        nodes=_nodes(root),
        allowed_nodes=_numbers(allowed[1]) if allowed else [],
        settings=_settings(root),
    )


def node_of(bus_id: str, root: Path = Path("/")) -> int | None:
    """The NUMA node of a PCI device. NVML writes its domain with eight digits, Linux with four."""
    address = re.sub(r"^0000(?=\w{4}:)", "", bus_id.lower())
    text = read_setting(root / "sys/bus/pci/devices" / address / "numa_node").strip()
    return int(text) if text.isdigit() else None


def keep_to(cores: Collection[int]) -> None:
    with suppress(*UNREADABLE):  # A cpuset may have shrunk meanwhile.
        if sys.platform == "win32":
            psutil.Process().cpu_affinity(list(cores))
        elif hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cores)


def _cpu_quota(root: Path) -> tuple[float | None, float | None]:
    tightest = min(cgroup_folders("cpu", root), key=cpu_quota, default=None)
    if tightest is None or (quota := cpu_quota(tightest)) == math.inf:
        return None, None
    counts = dict(re.findall(r"(\w+) (\d+)", read_setting(tightest / "cpu.stat")))
    periods, stalled = (int(counts.get(name, 0)) for name in ("nr_periods", "nr_throttled"))
    return quota, min(1.0, stalled / periods) if periods >= _LEAST_PERIODS else None


def _locked_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return limit if 0 <= limit < 1 << 62 else None


def _nodes(root: Path) -> list[Node]:
    """A line of buddyinfo counts one zone's free blocks of 1, 2, 4 and more pages."""
    free: Counter[int] = Counter()
    unbroken: Counter[int] = Counter()
    lines = re.findall(r"Node (\d+), zone +\w+ +([\d ]+)", read_setting(root / "proc/buddyinfo"))
    for node, counts in lines:
        for order, count in enumerate(map(int, counts.split())):
            size = mmap.PAGESIZE << order
            free[int(node)] += count * size
            unbroken[int(node)] += count * size * (size >= _HUGE_PAGE)
    return [Node(node, size, unbroken[node] / max(size, 1)) for node, size in sorted(free.items())]


def _numbers(text: str) -> list[int]:
    """Those in a list such as 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]


def _settings(root: Path) -> dict[str, str]:
    def chosen(path: str) -> str:
        text = read_setting(root / path).strip()
        return match[1] if (match := re.search(r"\[(.+)\]", text)) else text

    found = {
        "kernel": platform.release(),
        "Python": platform.python_version(),
        "CPU governor": chosen("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        "huge pages": chosen("sys/kernel/mm/transparent_hugepage/enabled"),
        "huge page defrag": chosen("sys/kernel/mm/transparent_hugepage/defrag"),
        "NUMA balancing": chosen("proc/sys/kernel/numa_balancing"),
        "IOMMU": "on" if any((root / "sys/class/iommu").glob("*")) else "",
        "CUDA_LAUNCH_BLOCKING": os.environ.get("CUDA_LAUNCH_BLOCKING", ""),
    }
    return {name: value for name, value in found.items() if value}
