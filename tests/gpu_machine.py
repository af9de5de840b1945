"""Readies a machine for `make test-gpu` and `make bench-gpu`. It needs only the standard library.

check            Says what is missing here, or else what will be tested.
fetch [VERSION]  Puts the small packages in .gpu-packages, for that version of Python.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"{sys.executable} is older than Python 3.11; name another with PYTHON=")

import tomllib

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".gpu-packages"
#: These are large, and built for each other, so the machine's own are used.
ITS_OWN = ["torch>=2.11", "numpy>=1.26"]
#: These would bring another torch, so they are fetched without what they depend on.
ON_TORCH = ["torchmetrics>=1.9", "lightning-utilities>=0.15.3", "peft>=0.22"]
#: These are large too. Where they are missing, the tests that need them are skipped.
OPTIONAL = ["transformers>=5", "accelerate>=1"]
#: The tests' small card, the contexts of three processes, and room to spare.
LEAST_FREE = 5 << 30


def small_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [*project["dependencies"], "pytest>=8", "pytest-timeout>=2.3", "expecttest>=0.2"]
    return [each for each in needed if not each.startswith("numpy")]


def lacking(requirements):
    """Each that is not met, in words."""

    def numbers(version):
        return [int(number) for number in re.findall(r"\d+", version)]

    for requirement in requirements:
        name, _, least = requirement.partition(">=")
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield requirement
        else:
            if numbers(version) < numbers(least):
                yield f"{requirement} (it has {version})"


def check():
    problems = []
    if small := ", ".join(lacking(small_packages() + ON_TORCH)):
        version = "{}.{}".format(*sys.version_info)
        problems.append(
            f"{sys.executable} lacks {small}. Run `make gpu-packages FOR_PYTHON={version}` where"
            f" there is a network, and bring the folder {FOLDER.name} along."
        )
    if large := ", ".join(lacking(ITS_OWN)):
        problems.append(f"{sys.executable} lacks {large}. Name another Python with PYTHON=.")
    elif problem := card_problem():
        problems.append(problem)
    if optional := ", ".join(lacking(OPTIONAL)):
        print(f"{sys.executable} lacks {optional}, which some tests of real models need.")
    sys.exit("\n".join(problems) or None)


def card_problem():
    import torch

    try:
        torch.cuda.init()
        for gpu in range(min(2, torch.cuda.device_count())):
            free, name = torch.cuda.mem_get_info(gpu)[0], torch.cuda.get_device_name(gpu)
            print(f"cuda:{gpu}: {name}, {free >> 20} MiB free; torch {torch.__version__}")
            if free < LEAST_FREE:
                return f"cuda:{gpu} needs {LEAST_FREE >> 30} GiB free. See CUDA_VISIBLE_DEVICES."
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} has no card to use: {error}"
    return None


def fetch(version=None):
    shutil.rmtree(FOLDER, ignore_errors=True)
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--target={FOLDER}"]
    options += [f"--python-version={version}"] if version else []
    install = [sys.executable, "-m", "pip", "install", *options]
    sys.exit(
        subprocess.call([*install, *small_packages()])
        or subprocess.call([*install, "--no-deps", *ON_TORCH])
    )


if __name__ == "__main__":
    {"check": check, "fetch": fetch}[sys.argv[1]](*sys.argv[2:])
