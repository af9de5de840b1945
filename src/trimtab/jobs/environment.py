"""The variables that a job starts with, and those that are kept for resuming it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from trimtab import ranks, reporting
from trimtab.devices import nvml, system, visible
from trimtab.history import home
from trimtab.jobs.boot import _trimtab_limit as child
from trimtab.jobs.boot._trimtab_cards import CARDS_VARIABLE
from trimtab.jobs.boot._trimtab_paging import PACKAGES_VARIABLE, PAGE_VARIABLE
from trimtab.jobs.intercept import ACCOUNT_VARIABLE, LIBRARY_NAME
from trimtab.jobs.planning import Plan
from trimtab.jobs.reporter import MEMORY_VARIABLE
from trimtab.ledger import files
from trimtab.ledger.entries import Grant

if TYPE_CHECKING:
    from trimtab.jobs.intercept.account import Account

#: Each sizes a pool of threads or processes that would otherwise have one for every core.
_POOLS = (
    "ACC_NUM_CORES",
    "BLIS_NUM_THREADS",
    "GOMAXPROCS",
    "JULIA_CPU_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "PYTHON_CPU_COUNT",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
#: Each takes bytes. OpenACC's bounds only the pool of NVIDIA's compilers.
_GPU_LIMITS = ("CUPY_GPU_MEMORY_LIMIT", "JULIA_CUDA_HARD_MEMORY_LIMIT", "NVCOMPILER_ACC_POOL_SIZE")

#: These belong to one login or one launch, and would be wrong after a reboot.
_PASSING = re.compile(
    r"(TRIMTAB|SSH|XDG_SESSION|SLURM|TMUX|DBUS)(_.*)?|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|STY|_"
)
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY)(_|$)"
    r"|PASSWORD$",
    re.IGNORECASE,
)


def to_keep(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables to record, and the names of those that are left out as secrets."""
    lasting = {name: value for name, value in environment.items() if not _PASSING.fullmatch(name)}
    withheld = sorted(name for name in lasting if _SECRET.search(name))
    return {name: value for name, value in lasting.items() if name not in withheld}, withheld


def for_resuming(kept: Mapping[str, str]) -> dict[str, str]:
    environment = {**os.environ, **kept}
    chosen = os.environ.get(visible.VARIABLE)
    if chosen is not None:
        environment[visible.VARIABLE] = chosen
    elif visible.VARIABLE in kept:
        seen = visible.parse(kept[visible.VARIABLE], nvml.cards().values())
        if seen.problem and not (seen.cards or seen.slices):
            del environment[visible.VARIABLE]  # Its cards have gone, so any other will do.
    return anchored(environment)


def anchored(environment: Mapping[str, str]) -> dict[str, str]:
    """With trimtab's folders as absolute paths, for a process that works somewhere else."""
    folders = {"TRIMTAB_HOME": home(), files.VARIABLE: files.location()}
    return {**environment, **{name: str(path) for name, path in folders.items() if os.getenv(name)}}


def for_job(
    plan: Plan,
    grant: Grant,
    folder: Path,
    memory: int | None = None,
    limit: int = 0,
    account: "Account | None" = None,
) -> dict[str, str]:
    """`memory` is the job's `--memory`, and `limit` what it may take of each card.

    It has an `account` if it is intercepted.
    """
    environment = anchored(os.environ)
    _set_auditors(environment, account)
    environment[reporting.JOB_VARIABLE] = str(folder)
    environment[reporting.VARIABLE] = str(folder / "progress")
    environment.pop(child.LIMIT_VARIABLE, None)
    environment.pop(PAGE_VARIABLE, None)
    if memory:  # Otherwise that of a job around this one stands.
        environment[MEMORY_VARIABLE] = f"{memory} {os.getpid()}"
    if plan.pages(grant):
        folders = [str(Path(module.__file__ or "").parents[1]) for module in (reporting, psutil)]
        environment |= {PAGE_VARIABLE: "1", PACKAGES_VARIABLE: os.pathsep.join(folders)}
    boot, path = os.path.dirname(child.__file__), environment.get("PYTHONPATH")
    rest = [entry for entry in path.split(os.pathsep) if entry != boot] if path else []
    environment["PYTHONPATH"] = os.pathsep.join([boot, *rest])
    if grant.cores:
        _limit_pools(environment, len(grant.cores))
    elif (budget := system.cpu_budget()) < len(system.cores()):
        _limit_pools(environment, budget)  # Libraries see a container's cores, but not its quota.
    if grant.cards or plan.hides_cards:
        # UUIDs, since CUDA's indices need not be the driver's.
        environment[visible.VARIABLE] = environment[CARDS_VARIABLE] = ",".join(grant.cards)
    if grant.cards:
        if (rank := ranks.current()) is not None:
            environment[ranks.DEALT_VARIABLE] = rank.launcher
        environment[child.LIMIT_VARIABLE] = child.ASK if plan.gated else str(limit)
        # JAX would take most of the card at once, and its true peak could not be learned.
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if limit and account is not None:
            # A library that refused for itself would hide that failure from the account.
            _limit_jax(environment, limit, account.total)
        elif limit:
            for name in _GPU_LIMITS:
                _lower(environment, name, limit)
            _limit_jax(environment, limit, max(nvml.cards()[uuid].total for uuid in grant.cards))
    return environment


def _set_auditors(environment: dict[str, str], account: "Account | None") -> None:
    """The user's own stay. The library and account of a job around this one do not."""
    environment.pop(ACCOUNT_VARIABLE, None)
    given = environment.pop("LD_AUDIT", "").split(":")
    auditors = [path for path in given if path and os.path.basename(path) != LIBRARY_NAME]
    if account is not None:
        environment[ACCOUNT_VARIABLE] = account.address
        auditors.append(str(account.library))
    if auditors:
        environment["LD_AUDIT"] = ":".join(auditors)


def _limit_pools(environment: dict[str, str], cores: int) -> None:
    for name in _POOLS:
        _lower(environment, name, cores)


def _limit_jax(environment: dict[str, str], nbytes: int, total: int) -> None:
    """`total` is the size of the card, as the job's programs see it."""
    # JAX has two names for this, and refuses to start with both.
    has_newer = "XLA_CLIENT_MEM_FRACTION" in environment
    name = "XLA_CLIENT_MEM_FRACTION" if has_newer else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    _lower(environment, name, int(nbytes / total * 10_000) / 10_000)


def _lower(environment: dict[str, str], name: str, most: float) -> None:
    given = environment.get(name, "")
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", given) and 0 < float(given) <= most):
        environment[name] = str(most)
