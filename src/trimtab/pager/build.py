"""Compiles guard.cpp against the PyTorch in use, once for each user and version."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from trimtab.logs import log
from trimtab.units import brief

_SOURCE = Path(__file__).with_name("guard.cpp")


def load_guard() -> ctypes.PyDLL | None:
    """The compiled guard, or None, with a warning, if it cannot be built here."""
    try:
        return ctypes.PyDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        output = getattr(error, "stderr", None) or str(error)
        cause = next((line for line in output.splitlines() if "error" in line), output)
        log.warning(
            "paging slows each GPU operator even while there is room, since its C++ part could"
            " not be built (%s); install g++, or name a compiler in CXX",
            brief(cause),
        )
        return None


def _built() -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    made_from = (torch.__version__, torch.version.git_version, compiler, flags, platform.machine())
    digest = hashlib.sha256(repr((made_from, platform.libc_ver())).encode() + _SOURCE.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trimtab"
    library = cache / f"guard-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "guard.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A job's ranks all start at once.
        if not library.exists():
            folder, draft = Path(torch.__file__).parent, library.with_suffix(".draft")
            # conda keeps PyTorch's headers with those of its other packages.
            flags += ["-isystem", f"{folder}/include", "-idirafter", f"{sys.base_prefix}/include"]
            linked = [f"-L{folder}/lib", "-lc10", "-ltorch_cpu"]
            log.info("compiling the pager's C++ part for torch %s", torch.__version__)
            command = [*compiler, *flags, str(_SOURCE), "-o", str(draft), *linked]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            draft.rename(library)
    return library
