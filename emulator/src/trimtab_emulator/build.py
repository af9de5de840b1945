"""Compiles the three native libraries on first use, and keeps them in the user's cache.

The driver library holds the shared machine and answers for NVML and libcudart. libcuda gives
CUDA's driver API on it. The back end library links against both and against PyTorch, and fills in
the `cuda` device type.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from .errors import EmulatorError
from .layout import BACKEND_LIBRARY, CUDA_LIBRARY, DRIVER_LIBRARY, TORCH_RELEASES, fits

SOURCES = Path(__file__).parent / "native"
FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-pthread")
# Links to the one driver library, so that a process has one copy of its state under any name.
DRIVER_ALIASES = (
    "libnvidia-ml.so.1",
    "libnvidia-ml.so",
    "libcudart.so.13",
    "libcudart.so.12",
    "libcudart.so",
)


def ensure_built() -> Path:
    """Return the folder that holds the libraries, compiling them if need be."""
    torch, version = find_torch()
    cache = os.environ.get("TRIMTAB_EMULATOR_CACHE") or platformdirs.user_cache_dir(
        "trimtab-emulator"
    )
    folder = Path(cache).absolute() / _fingerprint(version)
    if not folder.is_dir():
        try:
            _build_once(folder, torch)
        except OSError as error:
            raise EmulatorError(
                f"cannot build in {cache}: {error.strerror}; "
                "set TRIMTAB_EMULATOR_CACHE to a writable folder"
            ) from error
    return folder


def find_torch() -> tuple[Path, str]:
    """Return the folder and version of the installed PyTorch, without importing it, if it fits."""
    spec = importlib.util.find_spec("torch")
    found = "no torch is installed"
    if spec is not None and spec.origin is not None:
        folder = Path(spec.origin).parent
        version = _read_setting(folder, "__version__") or "an unknown version"
        if fits(version, cuda := _read_setting(folder, "cuda")):
            return folder, version
        found = f"this environment has {version}{f' for CUDA {cuda}' if cuda else ''}"
    raise EmulatorError(
        f"needs a CPU-only torch {' or '.join(TORCH_RELEASES)}, but {found}; get one with: pip"
        f" install torch=={TORCH_RELEASES[0]}+cpu --index-url https://download.pytorch.org/whl/cpu"
    )


def _read_setting(torch: Path, name: str) -> str | None:
    path = torch / "version.py"
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    match = re.search(rf"""^{name}\b.* = ['"](.+)['"]""", text, re.MULTILINE)
    return match[1] if match else None


def _fingerprint(torch_version: str) -> str:
    settings = (torch_version, FLAGS, DRIVER_ALIASES, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted([*SOURCES.glob("*/*.h"), *SOURCES.glob("*/*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={chosen[0]} was not found" if chosen else "none was found"
    raise EmulatorError(
        f"needs a C++20 compiler, but {missing}; install one "
        "(apt install g++, or dnf install gcc-c++), or name one in CXX"
    )


def _build_once(folder: Path, torch: Path) -> None:
    from filelock import FileLock  # slow to import, and most launches build nothing

    compiler = _find_compiler()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():
            return
        print("trimtab-emulate: compiling for first use, about a minute", file=sys.stderr)
        # The folder gets its name only when complete, so a killed build is never taken as done.
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            _build_libraries(compiler, draft, torch)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _build_libraries(compiler: list[str], folder: Path, torch: Path) -> None:
    driver = folder / DRIVER_LIBRARY
    _compile(compiler, "driver", driver, [f"-Wl,-soname,{DRIVER_LIBRARY}"])
    for alias in DRIVER_ALIASES:
        (folder / alias).symlink_to(DRIVER_LIBRARY)
    against_driver = [f"-L{folder}", f"-l:{DRIVER_LIBRARY}", "-Wl,-rpath,$ORIGIN"]
    # A file of its own, since tools know the driver by that name. Its calls to itself stay inside.
    naming = [f"-Wl,-soname,{CUDA_LIBRARY}", "-Wl,-Bsymbolic-functions"]
    _compile(compiler, "libcuda", folder / CUDA_LIBRARY, naming + against_driver)
    (folder / "libcuda.so").symlink_to(CUDA_LIBRARY)
    # No path to torch is built in: the importing process loads its own copy first.
    against_torch = ["-isystem", f"{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    # conda keeps the headers with those of its other packages.
    against_torch += ["-idirafter", f"{sys.base_prefix}/include"]
    against_driver.append(f"-l:{CUDA_LIBRARY}")
    _compile(compiler, "backend", folder / BACKEND_LIBRARY, against_torch + against_driver)


def _compile(compiler: list[str], part: str, output: Path, options: list[str]) -> None:
    # One translation unit, because parsing PyTorch's headers is most of the work.
    unit = "".join(f'#include "{path.name}"\n' for path in sorted((SOURCES / part).glob("*.cpp")))
    command = [*compiler, *FLAGS, f"-I{SOURCES / part}", "-x", "c++", "-", "-o", str(output)]
    result = subprocess.run(
        command + options, input=unit, capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode != 0:
        raise EmulatorError(
            f"{compiler[0]} could not build the emulator, which needs C++20 (g++ 11 or later):\n"
            + result.stderr[-4000:]
        )
