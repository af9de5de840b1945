"""Compiles the library. It needs only the standard library, since `hatch_build.py` runs it too."""

import os
import shlex
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")


class CompileError(ValueError):
    """Its text says why, in one line."""


def compile_to(output: Path) -> None:
    sources = map(str, sorted(SOURCES.glob("*.c")))
    chosen = os.environ.get("CC", "").strip() or "cc"
    try:
        command = [*shlex.split(chosen), *FLAGS, *sources, "-o", str(output), "-pthread"]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"{chosen!r} cannot be run: {cause}") from None
    if done.returncode or not output.is_file():
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise CompileError(f"{chosen!r} failed" + (f": {errors[0]}" if errors else ""))
