"""What a program tells the launcher of its job. Outside a job, nothing happens."""

import os
import re
import time
from contextlib import suppress
from typing import Final, Literal

#: Names the job's own folder, whose name is the job's id.
JOB_VARIABLE: Final = "TRIMTAB_JOB"

#: Names the file that a program in any language may write `DONE TOTAL` to.
VARIABLE: Final = "TRIMTAB_PROGRESS"

#: Names the file that every runtime writes its trace to.
TRACE_VARIABLE: Final = "TRIMTAB_TRACE"

#: Who reports: the program itself, a resumable loop, a progress bar, or a `map` or split call.
Source = Literal["program", "loop", "bar", "call"]
#: Each has a file of its own. The first that exists speaks for the job.
SUFFIXES: Final[dict[Source, str]] = {
    "program": "",
    "loop": ".loop",
    "bar": ".bar",
    "call": ".call",
}

_EVERY_S = 0.05
#: Every report is as long as this, so that it covers the one before.
_LINE_BYTES = 64
_written: dict[Source, float] = {}
#: Whether `leases_for_itself` has been called.
is_leasing = False


def job_id() -> str:
    name = os.path.basename(os.environ.get(JOB_VARIABLE, ""))
    return name if re.fullmatch("[0-9a-z]{1,32}", name) else ""


def report(source: Source, done: float, total: float | None) -> None:
    """Cheap enough to call at every step. `total` is None if it is unknown."""
    now = time.monotonic()
    if now - _written.get(source, -_EVERY_S) < _EVERY_S and done != total:
        return
    _written[source] = now
    if path := os.environ.get(VARIABLE):
        _write(path + SUFFIXES[source], f"{done}\n" if total is None else f"{done} {total}\n")


def leases_for_itself() -> None:
    """Spare this process the wait for a card to itself that a job with no reservation has."""
    global is_leasing
    is_leasing = True
    # Spelt out, as in `jobs/boot`, which runs in Pythons that cannot import trimtab.
    if os.environ.get("TRIMTAB_GPU_LIMIT") == "ask":
        del os.environ["TRIMTAB_GPU_LIMIT"]


def _write(path: str, text: str) -> None:
    """Over the last report, since a kill just after emptying the file would lose that too."""
    # A full disk is no reason to stop the work that is being reported.
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", 0) as file:
        file.write(text.rjust(_LINE_BYTES).encode())
        file.truncate()
