"""What Slurm has allocated to this process, from the variables that it sets.

Where a cluster confines jobs with cgroups, the system says the same. Elsewhere a job can take all
of its node, and only these tell it not to. A job that another job submits inherits that one's
variables, and Slurm replaces only some. The pager loads this, so it imports no package but psutil.
"""

import functools
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

#: Set for whatever Slurm starts on a node, but not for the shell of `salloc` on a login node.
NODE_VARIABLE = "SLURMD_NODENAME"

_NUMBER = re.compile(r"[0-9]{1,10}")
#: Each component of a heterogeneous job has its own, and the plain name may be another's.
_MEMORY = re.compile(r"SLURM_MEM_PER_(NODE|CPU|GPU)(?:_HET_GROUP_[0-9]+)?")
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ANSWER_S = 10.0
_MIB = {"": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}
#: A share of a card, which may come without the card's number.
_SHARES = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
#: The step's other processes are measured this seldom, and for at most this share of a core.
_RECOUNT_S, _RECOUNT_COST = 1.0, 0.01


class Allocation(NamedTuple):
    """What one step has on this node. The batch script is a step, and so is each `srun`."""

    step: str
    #: 0 if Slurm does not say.
    cpus: int


def job() -> str:
    """The Slurm job that this process is part of, as its commands name it. Empty for none."""
    own, array, task = (_text(f"SLURM_{n}_ID") for n in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
    # One task of an array has the array's own id, which alone would name them all.
    return f"{own}_{task}" if own and own == array and task else own


def allocation() -> Allocation | None:
    if NODE_VARIABLE not in os.environ or not (own := _text("SLURM_JOB_ID")):
        return None
    step = _text("SLURM_STEP_ID") or "batch"
    return Allocation(f"{own}.{step}", min(_number("SLURM_CPUS_ON_NODE"), 1 << 20))


def memory() -> int:
    """The allocation's bytes, or 0 if it has all of the node's or there is no telling."""
    if (own := allocation()) is None:
        return 0
    counts = {"NODE": 1, "CPU": own.cpus, "GPU": _number("SLURM_GPUS_ON_NODE")}
    names = filter(None, map(_MEMORY.fullmatch, list(os.environ)))
    sizes = [(name[1], int(mib)) for name in names if (mib := _text(name[0]))]
    # A batch job has a variable if it has a limit, so its many tasks need not all ask.
    if not sizes and _text("SLURM_STEP_ID") and os.environ.get("ENVIRONMENT") != "BATCH":
        sizes = list(_ask_for_sizes(_text("SLURM_JOB_ID")).items())
    # 0 asks for the whole node, and 1 is all that Slurm counts for a node with no RealMemory.
    if any(mib <= 1 for _, mib in sizes):
        return 0
    # All but one are inherited, and too low a guess would refuse what fits.
    return max((mib * counts[per] for per, mib in sizes), default=0) << 20


@functools.cache
def _ask_for_sizes(job: str) -> dict[str, int]:
    """An `srun` that makes its own allocation sets no variable for memory."""
    try:
        command = ["scontrol", "--oneliner", "show", "job", job]
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_S
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return {}
    found = re.findall(r" MinMemory(Node|CPU)=([0-9]+(?:\.[0-9]+)?)([MGT]?)\s", answer)
    sizes = {per.upper(): int(float(number) * _MIB[unit]) for per, number, unit in found}
    if per_card := re.search(r" MemPerTres=\S*gpu[:=]([0-9]+)", answer):
        # The other size then shows as 0, which here does not mean the whole node.
        return {per: mib for per, mib in sizes.items() if mib} | {"GPU": int(per_card[1])}
    return sizes


def cards(count: int) -> set[int] | None:
    """Which of the `count` cards that the driver lists are the job's. None if all may be used."""
    if not count or (step := allocation()) is None:
        return None
    listed = ",".join(os.environ.get(f"SLURM_{name}_GPUS", "") for name in ("STEP", "JOB"))
    own = {int(item) for item in listed.split(",") if _NUMBER.fullmatch(item)}
    # An old Slurm gives no count. Numbers with neither that nor CUDA's list are inherited.
    how_many = _number("SLURM_GPUS_ON_NODE") or len(own) * (_VISIBLE in os.environ)
    if not how_many:
        has_share = any(name in os.environ for name in _SHARES)
        # A cluster that gives out whole nodes may not know of their cards.
        has_node = step.cpus == psutil.cpu_count()
        return None if has_share or has_node or not _allocates_cards() else set()
    # Under cgroups the driver lists only the job's cards, and numbers them anew.
    return own if own and count > how_many and max(own) < count else None


def _allocates_cards() -> bool:
    """Some clusters leave a node's cards to whoever has the node.

    False if there is no telling, as in a container, since a wrong guess would refuse a job's own.
    """
    path = Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
    settings = _read(path)
    included = (_read(path.parent / n) for n in re.findall(r"(?im)^\s*include\s+(\S+)", settings))
    pattern = r"(?im)^[^#\n]*\bGresTypes\s*=[^#\n]*\bgpu\b"
    return any(re.search(pattern, text) for text in (settings, *included))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


class _Usage:
    def __init__(self) -> None:
        self._pid, self._due, self._rest = 0, 0.0, 0

    def __call__(self) -> int:
        """The memory of the step's processes, without cached files. This one's is up to date."""
        pid = os.getpid()
        own = _anonymous(pid, "status", "Rss")
        if pid != self._pid or time.monotonic() >= self._due:
            began = time.thread_time()
            # Forked workers share their parent's pages, which must count once.
            total = sum(
                _anonymous(member, "smaps_rollup", "Pss_") or _anonymous(member, "status", "Rss")
                for member in _members()
            )
            wait = max(_RECOUNT_S, (time.thread_time() - began) / _RECOUNT_COST)
            self._pid, self._due, self._rest = pid, time.monotonic() + wait, total - own
        return max(0, own + self._rest)


used_memory = _Usage()


def _members() -> list[int]:
    """The descendants of the step's daemon, or if that cannot be seen, this process and its own."""
    own = psutil.Process()
    with suppress(psutil.Error):
        top = next((p for p in own.parents() if p.name() == "slurmstepd"), own)
        return list({own.pid, *(process.pid for process in top.children(recursive=True))})
    return [own.pid]


def _anonymous(pid: int, file: str, prefix: str) -> int:
    text = _read(Path(f"/proc/{pid}/{file}"))
    return sum(map(int, re.findall(rf"(?m)^{prefix}(?:Anon|Shmem):\s*(\d+)", text))) << 10


def _text(name: str) -> str:
    value = os.environ.get(name, "")
    return value if _NUMBER.fullmatch(value) else ""


def _number(name: str) -> int:
    return int(_text(name) or 0)
