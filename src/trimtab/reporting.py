"""How a program tells its launcher how far it has come. Outside a job, this does nothing."""

import os
import time
from contextlib import suppress
from typing import Final, Literal

#: Names the file that a program in any language may write `DONE TOTAL` to.
VARIABLE: Final = "TRIMTAB_PROGRESS"

#: Who reports: the program itself, a resumable loop, or a `map` or split call.
Source = Literal["program", "loop", "call"]
#: Each has a file of its own. The first that exists speaks for the job.
SUFFIXES: Final[dict[Source, str]] = {"program": "", "loop": ".loop", "call": ".call"}

_EVERY_S = 0.05
_written: dict[Source, float] = {}


def report(source: Source, done: float, total: float | None) -> None:
    """Cheap enough to call at every step. `total` is None if it is unknown."""
    now = time.monotonic()
    if now - _written.get(source, -_EVERY_S) < _EVERY_S and done != total:
        return
    _written[source] = now
    if path := os.environ.get(VARIABLE):
        # A full disk is no reason to stop the work that is being reported.
        with suppress(OSError), open(path + SUFFIXES[source], "w") as file:
            file.write(f"{done}\n" if total is None else f"{done} {total}\n")
