"""Runs inside a job's Python processes: prepares PyTorch for the job, and reports back.

It does nothing until the program itself starts CUDA, and imports little until then.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: In the job's folder: each process's last words.
REPORT_PREFIX = "gpu-report-"

#: These start CUDA without a hook to wait in, so a job waits before it imports them.
_EAGER = ("cupy", "jax", "pycuda", "numba.cuda", "tensorflow")
#: A rank's place on its node, and the count of ranks there, as in `ranks/launchers.py`.
_LOCAL_RANKS = {
    "torchrun": ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "MVAPICH": ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    "Hydra": ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_BLOCKING_SYNC = 4  # cudaDeviceScheduleBlockingSync

_folder = os.environ.get("TRIMTAB_JOB", "")
#: The size of the context on each device that is in use.
_contexts: dict[int, int] = {}
#: The modules beside this one, which have their names only while this folder is on the path.
_limit: Any = None
_paging: Any = None
_bars: Any = None
#: It is there if the limit can change.
_follower: Any = None


class _Watcher:
    """An import hook that sees what is imported, and finds only the pager."""

    is_waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name == _paging.PAGER:
            return _paging.watched_spec(path, _folder, _contexts)
        _bars.watch_imported()
        if name.rpartition(".")[0] in _EAGER:
            _limit.current(_folder)
        elif self.is_waiting and name.startswith("torch."):
            lazy_call = getattr(sys.modules.get("torch.cuda"), "_lazy_call", None)
            if lazy_call is not None:
                self.is_waiting = False
                lazy_call(_prepare_torch)
        return None


def install(limit: Any, paging: Any, cards: Any, bars: Any) -> None:
    global _limit, _paging, _bars
    _limit, _paging, _bars = limit, paging, bars
    if _folder:
        cards.install(_folder)
        sys.meta_path.insert(0, _Watcher())
        if _limit.LIMIT_VARIABLE in os.environ:
            atexit.register(_report, os.getpid())


def _prepare_torch() -> None:
    """PyTorch calls this as it starts CUDA, before its first allocation."""
    global _follower
    # Otherwise trimtab's library has taken over, and makes a context only under a lease.
    limit = _limit.current(_folder) if _limit.LIMIT_VARIABLE in os.environ else None
    caps = {} if limit is None else _prepare_cards(sys.modules["torch"], limit)
    pager = _paging.start(_folder)
    if caps and _limit.numbers(_folder, _limit.LIMIT_PREFIX):
        _follower = _limit.Follower(_folder, limit, caps, _context, pager)


def _prepare_cards(torch: Any, limit: int) -> dict[int, Any]:
    caps = {}
    for device in _own_devices(torch.cuda.device_count()):
        with torch.cuda.device(device):
            _make_waits_sleep(torch)
            total = torch.cuda.mem_get_info(device)[1]  # Now there is a context to measure.
            # As `nvml.context_bytes`, which this Python may not be able to import.
            guess = min(1 << 30, total // 16, (limit or total) // 2)
            context = _contexts[device] = _own_bytes(torch, device, guess)
            if limit:
                caps[device] = _limit.Cap(torch, device, total, limit - context)
    return caps


def _context(device: int) -> int:
    """It grows, as libraries start and kernels are first used."""
    torch = sys.modules["torch"]
    # Another thread may allocate or free between the readings.
    before, own = torch.cuda.memory_reserved(device), _own_bytes(torch, device, 0)
    if torch.cuda.memory_reserved(device) == before:
        _contexts[device] = max(_contexts[device], own - before)
    return _contexts[device]


def _own_devices(count: int) -> range:
    """Preparing a card makes a context on it, so each rank of a job prepares only its share."""
    for launcher, names in _LOCAL_RANKS.items():
        rank, ranks = (os.environ.get(name, "") for name in names)
        if count and rank.isdecimal() and os.environ.get("TRIMTAB_CARDS_DEALT") != launcher:
            return range(int(rank) % count, count, (ranks.isdecimal() and int(ranks)) or count)
    return range(count)


def _make_waits_sleep(torch: Any) -> None:
    import ctypes

    major = (torch.version.cuda or "").partition(".")[0]
    if os.name == "nt":
        name = "cudart64_110.dll" if major == "11" else f"cudart64_{major}.dll"
    else:
        name = "libcudart.so.11.0" if major == "11" else f"libcudart.so.{major}"
    try:
        runtime = ctypes.CDLL(name)
    except OSError:
        return  # It will spin, which the launcher sees and says.
    if runtime.cudaSetDeviceFlags(_BLOCKING_SYNC):
        runtime.cudaGetLastError()  # Or it would be reported against the next kernel.


def _own_bytes(torch: Any, device: int, guess: int) -> int:
    """What the driver says that this process has on a card."""
    import ctypes

    uuid = f"GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', '')}"

    class Process(ctypes.Structure):
        _fields_ = (("pid", ctypes.c_uint), ("nbytes", ctypes.c_int64), ("mig", ctypes.c_uint * 2))

    handle, listed, count = ctypes.c_void_p(), (Process * 1024)(), ctypes.c_uint(1024)
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        failed = (
            nvml.nvmlInit_v2()
            or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))
            or nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), listed)
        )
    except (OSError, AttributeError):
        return guess
    own = [p.nbytes for p in listed[: 0 if failed else count.value] if p.pid == os.getpid()]
    return int(own[0]) if own and own[0] >= 0 else guess


def _in_words(error: BaseException) -> str:
    """With the errors that it wraps, as `devices/errors.py` finds them."""
    chain = [error]
    for each in chain:  # It grows on the way.
        if isinstance(each, Exception) and type(each).__module__ != "trimtab.errors":
            members = getattr(each, "exceptions", None)
            members = members if isinstance(members, tuple) else ()
            for other in (each.__cause__, each.__context__, *members):
                if isinstance(other, BaseException) and all(other is not seen for seen in chain):
                    chain.append(other)
    shown = chain[:1] + chain[1:][-4:]  # The innermost say the most.
    return "\n".join(f"{type(each).__name__}: {str(each)[-4000:]}" for each in shown)


def _report(pid: int) -> None:
    error = getattr(sys, "last_value", None)
    knows_of_gpus = any(name in sys.modules for name in ("torch", *_EAGER))
    if pid != os.getpid() or not (knows_of_gpus or error):
        return
    import contextlib
    import json

    peak = ooms = failed_at = 0
    with contextlib.suppress(RuntimeError):  # A broken card may not answer.
        for device in _contexts:
            stats = sys.modules["torch"].cuda.memory_stats(device)
            peak = max(peak, _context(device) + stats.get("reserved_bytes.all.peak", 0))
            ooms += stats.get("num_ooms", 0)
        failed_at = 0 if _follower is None else _follower.failed_at()
    text = "" if error is None else _in_words(error)
    path = os.path.join(_folder, f"{REPORT_PREFIX}{pid}")
    if _paging.finish():
        ooms = 0  # PyTorch counts those that the pager recovered from.
    words = {"peak": peak, "ooms": ooms, "error": text, "torch": bool(_contexts)}
    words.update(knows_of_gpus=knows_of_gpus, failed_at=failed_at)
    words["pageable"] = bool(_contexts) and not _paging.obstacle()
    with contextlib.suppress(OSError), open(path, "w") as file:
        json.dump(words, file)
