"""`progress`: how far the program has come."""

import math
from typing import SupportsFloat

from trimtab import reporting
from trimtab.errors import UsageError


def progress(done: SupportsFloat, total: SupportsFloat) -> None:
    """Report progress to `trimtab status`, in any unit. Outside a job, this does nothing."""
    try:
        numbers = float(done), float(total)
    except (TypeError, ValueError):
        numbers = math.nan, math.nan
    if not all(0 <= number < math.inf for number in numbers):
        raise UsageError(f"progress({done!r}, {total!r}) needs two numbers, neither below zero")
    reporting.report("program", *numbers)
