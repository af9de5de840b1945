"""What is left to Slurm: starting a job again, and running anything in the background."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import psutil

from trimtab.devices import slurm
from trimtab.errors import UsageError
from trimtab.jobs.records import Record

_SRUN = "srun"
ABOUT_SRUN: Final = (
    "the tasks of srun are Slurm's children, which trimtab can neither measure nor limit;"
    " put srun first, as in `srun trimtab run -- COMMAND`"
)


def has_srun(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with suppress(psutil.Error, OSError):
            if process.name() == _SRUN:
                return True
    return False


def check_can_detach() -> None:
    if job := slurm.job():
        raise UsageError(
            f"--detach would outlive Slurm job {job}, or be killed with it; leave it out, and"
            " run jobs side by side with the shell's `&` and `wait`, or submit them with sbatch"
        )


def check_can_restart(record: Record) -> None:
    if record.slurm_job:
        raise UsageError(whose(record))
    if job := slurm.job():
        raise UsageError(f"it would outlive Slurm job {job}; give this command outside that job")


def whose(record: Record) -> str:
    job = record.slurm_job
    return f"it belongs to Slurm job {job}; use `scontrol requeue {job}`, or submit it again"


def remark() -> str:
    """For a job that is about to start where its user may not expect."""
    if (job := slurm.job()) and slurm.allocation() is None:
        return f"it runs here, not in Slurm job {job}; `srun trimtab run ...` would run it there"
    return ""
