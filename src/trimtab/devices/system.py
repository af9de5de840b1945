"""What the operating system allows this process."""

import math
import mmap
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import psutil

from trimtab.devices import slurm

#: Touching a page of a file may map this much around it, also what was taken out before.
_MAPPED_TOGETHER = 2 << 20
#: How long a file may be kept open by one who is only looking at it.
_IN_USE_S = 2.0

T = TypeVar("T")


def cores(pid: int | None = None) -> list[int]:
    """The cores that a process may run on; by default, this one."""
    process = psutil.Process(pid)
    # macOS has no affinity.
    if hasattr(process, "cpu_affinity"):
        return sorted(process.cpu_affinity())
    return list(range(os.cpu_count() or 1))


def cpu_budget(root: Path = Path("/")) -> int:
    """The least of the cores that this process may run on and its allowance."""
    return min(len(cores()), cpu_allowance(root))


def cpu_allowance(root: Path = Path("/")) -> int:
    """How many cores' worth of time this process's cgroups and Slurm allow, if they set a limit."""
    quotas = [cpu_quota(folder) for folder in cgroup_folders("cpu", root)]
    if (allocation := slurm.allocation()) and allocation.cpus:
        quotas.append(allocation.cpus)
    # Rounded down: threads that exceed a quota are stalled for the rest of its period.
    return max(1, math.floor(min([*quotas, sys.maxsize])))


def memory_headroom(root: Path = Path("/")) -> int:
    """Bytes that this process can take before the machine, a cgroup or its allocation runs out."""
    headrooms = [_headroom(folder) for folder in cgroup_folders("memory", root)]
    if slurm.allocation() and (allocated := _allocated_memory(root)) < math.inf:
        headrooms.append(allocated - slurm.used_memory())
    return int(max(0, min(psutil.virtual_memory().available, *headrooms, math.inf)))


def memory_limit(root: Path = Path("/")) -> int:
    """The most that this process could ever have, if it were alone."""
    limits = (_memory_limit(folder) for folder in cgroup_folders("memory", root))
    return int(min(psutil.virtual_memory().total, *limits, _allocated_memory(root)))


def thread_times(process: psutil.Process) -> dict[int, tuple[int, int]]:
    """Nanoseconds that each thread has run, and waited for a core. Only Linux tells the second."""
    if sys.platform != "linux":
        return {t.id: (int((t.user_time + t.system_time) * 1e9), 0) for t in process.threads()}
    times = {}
    with suppress(OSError):
        for thread in os.listdir(folder := f"/proc/{process.pid}/task"):
            with suppress(OSError), open(f"{folder}/{thread}/schedstat", "rb", 0) as file:
                ran, queued, _ = file.read(64).split()
                times[int(thread)] = int(ran), int(queued)
    return times


def busy_seconds(among: Iterable[int]) -> float:
    """How long these cores have been in use, by anyone."""
    times = psutil.cpu_times(percpu=True)
    kinds = ("user", "nice", "system", "steal")
    return math.fsum(getattr(times[c], kind, 0) for c in among if c < len(times) for kind in kinds)


def sync_folder(folder: Path) -> None:
    """Make the names in it survive a power cut."""
    if os.name != "nt":  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def when_not_in_use(action: Callable[..., T], *arguments: object) -> T:
    """Replace, remove or open a file.

    Windows refuses the first two while a reader or a virus scanner has it open, and the third
    while it is being replaced.
    """
    deadline = time.monotonic() + _IN_USE_S
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return action(*arguments)
        time.sleep(0.005)
    return action(*arguments)


def unmap_pages(mapping: mmap.mmap, start: int, stop: int) -> None:
    """Take part of a shared file mapping out of this process's memory. The file keeps its data."""
    if hasattr(mmap, "MADV_DONTNEED"):
        # On both sides, since pieces end in any order. What is still in use is mapped again.
        start = max(0, start - start % mmap.PAGESIZE - _MAPPED_TOGETHER)
        mapping.madvise(mmap.MADV_DONTNEED, start, stop + _MAPPED_TOGETHER - start)


def disk_shortfall(path: str | Path, nbytes: int) -> int:
    """The least that the disk lacks for so many bytes of a sparse file to be written."""
    if not hasattr(os, "SEEK_HOLE"):
        return 0
    try:
        if (unstored := nbytes - 512 * os.stat(path).st_blocks) <= 0:
            return 0
        with open(path, "rb", buffering=0) as file:
            # A compressed file takes few blocks too.
            has_holes = file.seek(0, os.SEEK_HOLE) < file.seek(0, os.SEEK_END)
        disk = os.statvfs(path)
    except OSError:
        return 0
    # Some file systems give no size.
    return max(0, unstored - disk.f_bfree * disk.f_frsize) if has_holes and disk.f_blocks else 0


def allocate(file: BinaryIO, nbytes: int) -> None:
    """Give a file its space now. A write through a map that finds none kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)
    else:
        file.truncate(nbytes)


def cpu_name() -> str:
    for line in read_setting(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cuda_runtime_library(version: str) -> str:
    """The file name of the CUDA runtime, for a version such as "12.8"."""
    major = version.partition(".")[0]
    if os.name == "nt":
        return "cudart64_110.dll" if major == "11" else f"cudart64_{major}.dll"
    return "libcudart.so.11.0" if major == "11" else f"libcudart.so.{major}"


def clear_cuda_error(version: str) -> None:
    """After a failed call of the CUDA runtime, which PyTorch would blame on its next kernel."""
    import ctypes  # `trimtab run` loads this module, and has no other use for it.

    ctypes.CDLL(cuda_runtime_library(version)).cudaGetLastError()


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors, whose limits all apply.

    A container sees its own cgroup at the top of the mount, whatever path it is told.
    """
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def cpu_quota(folder: Path) -> float:
    fields = read_setting(folder / "cpu.max").split() or [
        read_setting(folder / "cpu.cfs_quota_us").strip(),
        read_setting(folder / "cpu.cfs_period_us").strip(),
    ]
    # No limit is "max" in version 2, and -1 in version 1.
    return int(fields[0]) / int(fields[1]) if fields[0].isdigit() else math.inf


def _memory_limit(folder: Path) -> float:
    limit = (
        read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")
    ).strip()
    return int(limit) if limit.isdigit() else math.inf


def _allocated_memory(root: Path) -> float:
    """What Slurm has allocated, unless it has made that a cgroup's limit."""
    own = (f for f in cgroup_folders("memory", root) if f.name.startswith(("job_", "step_")))
    is_enforced = any(_memory_limit(folder) < psutil.virtual_memory().total for folder in own)
    return math.inf if is_enforced else slurm.memory() or math.inf


def _headroom(folder: Path) -> float:
    if (limit := _memory_limit(folder)) == math.inf:
        return math.inf
    used = read_setting(folder / "memory.current") or read_setting(folder / "memory.usage_in_bytes")
    stats = dict(line.split() for line in read_setting(folder / "memory.stat").splitlines())
    # Cached files count as used, but the kernel drops them before it kills anything.
    cached = (stats.get(f"total_{k}", stats.get(k, 0)) for k in ("active_file", "inactive_file"))
    return int(limit) - int(used or 0) + sum(map(int, cached))


def read_setting(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
