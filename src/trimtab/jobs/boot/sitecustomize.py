"""Prepares a job's Python, then gives way to the `sitecustomize` that this one hides."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036 - a job may start any Python
    _parts = (__import__("_trimtab_" + name) for name in ("limit", "paging", "cards", "bars"))
    __import__("_trimtab_child").install(*_parts)
    if sys.platform == "win32":
        try:  # noqa: SIM105 - contextlib is slow to import
            __import__("_trimtab_sigterm").listen()
        except ImportError:
            pass  # With no ctypes it is killed, as any other program is.

# With this folder off the path, an ordinary import finds whatever would have been found.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_self = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _self)
