"""Finding and starting programs, where Windows and POSIX differ."""

import errno
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trimtab.units import brief


def find(program: str) -> str | None:
    """As a shell would. On Windows, `train` and `.\\train` may be `train.bat`."""
    if sys.platform == "win32" and os.path.dirname(program):
        suffixes = os.environ.get("PATHEXT", ".EXE").split(os.pathsep)
        return next(filter(os.path.isfile, (program + s for s in (*suffixes, ""))), None)
    return shutil.which(program)


def batch_line(script: str, arguments: Sequence[str]) -> str:
    """What cmd.exe is to be given so that a batch file gets these arguments as text.

    Raises OSError for one that no quoting protects.
    """
    words = [script, *arguments]
    # A variable's name is whatever lies between two percent signs, even of different words.
    unsafe = '["\r\n%]' if "".join(words).count("%") > 1 else '["\r\n]'
    for word in words:
        if re.search(unsafe, word):
            raise OSError(errno.EINVAL, f"cmd.exe would read {brief(word)!r} as code")
    return f'/d /v:off /s /c "{" ".join(map(_quoted, words))}"'


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w+:./\\-]+", word):
        return word
    # To a program that it is passed on to, a last backslash would escape the quote.
    return '"' + re.sub(r"\\+\Z", r"\g<0>\g<0>", word) + '"'


def start_module(
    name: str, *arguments: str, env: Mapping[str, str], detached: bool = False, **options: Any
) -> "subprocess.Popen[bytes]":
    """In this Python. One that is `detached` outlives the terminal."""
    command = [sys.executable, "-P", "-m", name, *arguments]
    if sys.platform == "win32":
        # A virtual environment's python.exe only starts the real one, and keeps its pipes open.
        if (real := getattr(sys, "_base_executable", sys.executable)) != sys.executable:
            command[0], env = real, {**env, "__PYVENV_LAUNCHER__": sys.executable}
        if detached:
            # With no console at all, each program that it started would open a window.
            hidden = subprocess.CREATE_NO_WINDOW
            # An SSH session's Job object, for one, ends what stays in it. Some let nothing leave.
            with suppress(PermissionError):
                free = hidden | subprocess.CREATE_BREAKAWAY_FROM_JOB
                return subprocess.Popen(command, env=env, creationflags=free, **options)
            return subprocess.Popen(command, env=env, creationflags=hidden, **options)
    return subprocess.Popen(command, env=env, start_new_session=detached, **options)
