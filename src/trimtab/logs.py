"""The `trimtab` logger, which every module logs through.

Its messages quote names and errors that come from the user's program, from other processes and
from files. A filter spells out whatever a terminal might act on, so that no call site has to.
Python applies a logger's filters only to its own records, so do not log through a child of it.

Importing `logging` takes milliseconds. Code that `trimtab run` loads imports this only to log.
"""

import logging
from typing import Final

from trimtab.units import printable

log: Final = logging.getLogger("trimtab")


def _make_printable(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except Exception:  # An argument's `__str__` has failed. Logging must not raise.
        message = str(record.msg)
    record.msg, record.args = printable(message), ()
    if record.exc_info:
        # Formatters use this text, if it is there, in place of making their own.
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(map(printable, lines))
    return True


log.addFilter(_make_printable)
