"""Builds the programs in `programs/`, each once."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent / "programs"


@pytest.fixture(autouse=True)
def one_card(request, monkeypatch):
    if request.node.get_closest_marker("emulator"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture(scope="session")
def needs():
    """Skips a test for what is missing, or fails it under `make test-languages`."""

    def needs(is_there, what):
        if not is_there:
            end = pytest.fail if os.getenv("TRIMTAB_TEST_LANGUAGES") else pytest.skip
            end(f"needs {what}, which `make test-languages` installs")

    return needs


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def build(compiler, source, *options, name=None):
        if not shutil.which(compiler):
            pytest.skip(f"needs {compiler}")
        program = tmp_path_factory.mktemp("built") / (name or Path(source).stem)
        command = [compiler, SOURCES / source, "-o", program, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return str(program)

    return build


@pytest.fixture(scope="session")
def client(build):
    """Makes the command for some steps of `client.c`."""
    program = build("cc", "client.c", "-pthread", "-ldl")
    return lambda steps, way="lookup": [program, way, *steps.split()]
