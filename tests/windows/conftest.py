"""These tests need only trimtab and pytest. Run them with `--confcutdir tests/windows`."""

import sys

import pytest

if sys.platform != "win32":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one, with a history and a ledger of its own."""
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRIMTAB_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def start(folder):
    from launch import Started

    started = Started()
    yield started
    started.close()
