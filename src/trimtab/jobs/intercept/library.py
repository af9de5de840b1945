"""Finds the library: the one that was built with the package, or else one built on first use."""

import functools
import hashlib
import os
import platform
import sys
import tempfile
from pathlib import Path

import platformdirs

from trimtab.errors import UsageError
from trimtab.jobs.intercept import LIBRARY_NAME, compiling
from trimtab.units import brief


@functools.cache
def path() -> Path:
    """Raises UsageError if there can be none."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc" or sys.maxsize < 1 << 32:
        raise UsageError("--intercept needs 64-bit Linux with glibc")
    found = Path(__file__).with_name(LIBRARY_NAME)
    if not found.is_file():
        found = platformdirs.user_cache_path("trimtab") / _fingerprint() / LIBRARY_NAME
    if ":" in str(found):
        raise UsageError(f"--intercept cannot load {str(found)!r}, since its path has a colon")
    if not found.is_file():
        _build(found)
    return found.absolute()


def _fingerprint() -> str:
    # Nodes of several kinds may share a home folder.
    settings = (compiling.FLAGS, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(compiling.SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _build(target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # It gets its name only when complete, so launchers may build at once, or be killed.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            compiling.compile_to(draft := Path(folder, target.name))
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except compiling.CompileError as error:
        raise UsageError(
            f"--intercept needs a C compiler to build its library, but {brief(str(error))};"
            " install gcc, or name a compiler in CC"
        ) from None
    except OSError as error:
        raise UsageError(
            f"--intercept cannot build its library in {str(target.parent)!r}: {error.strerror};"
            " set XDG_CACHE_HOME to a folder that you can write to"
        ) from None
