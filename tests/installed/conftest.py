"""Clean environments outside the checkout. pip fetches the dependencies, so these need an index."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from support import ROOT


def call(*command, cwd, status=0, **more):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=variables | more, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder, requirement, cwd=None):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        venv.create(folder / "venv", symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        # With no C compiler, so that only the wheel has a compiled core.
        call(*pip, "install", "--no-compile", requirement, cwd=cwd or folder, CC="false")

    def trimtab(self, *arguments, status=0, **variables):
        return call(self.bin / "trimtab", *arguments, cwd=self.folder, status=status, **variables)

    def python(self, source, status=0):
        return call(self.bin / "python", "-c", source, cwd=self.folder, status=status)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def on_wheel(tmp_path_factory, wheel):
    """Runs a command of the development environment, with the wheel in place of the source."""
    folder = tmp_path_factory.mktemp("unpacked")
    shutil.unpack_archive(wheel, folder, "zip")
    return lambda *command: call(*command, cwd=ROOT, PYTHONPATH=str(folder))


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone") / "trimtab"
    ignored = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignored)
    settings = ["user.name=Test", "user.email=test@example.org", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for step in ("init", "add --all", "commit --no-verify --message Test"):
        call(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="session")
def from_wheel(tmp_path_factory, wheel):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="session")
def from_git(tmp_path_factory, clone):
    return Environment(tmp_path_factory.mktemp("git"), f"git+{clone.as_uri()}")


@pytest.fixture(scope="session")
def with_extras(tmp_path_factory, clone):
    """Installed as the messages about missing extras say."""
    return Environment(tmp_path_factory.mktemp("extras"), ".[dask,report]", cwd=clone)
