"""These tests judge live runs, so `make test` gives them the machine to themselves.

Most programs here sleep rather than compute, so that the speed of the cores matters little.
"""

import pytest
from explaining import explain

from trimtab.diagnosis import report


@pytest.fixture(autouse=True)
def unvalidated(monkeypatch):
    """Validating the core would show in the traces, as overhead."""
    monkeypatch.setattr("tests.conftest.MOST_VALIDATED", -1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.trace"


@pytest.fixture
def least_cost(monkeypatch):
    """Lists findings from so many seconds, however long the rest of the run takes."""

    def least_cost(seconds):
        monkeypatch.setattr("trimtab.diagnosis.checks._LEAST_SHARE", 0)
        monkeypatch.setattr("trimtab.diagnosis.checks._LEAST_S", seconds)

    return least_cost


@pytest.fixture
def any_cost(least_cost):
    """Findings that rest on counts then need no timing."""
    least_cost(1e-9)


@pytest.fixture
def follow(tmp_path):
    """`run(path, before)` must get the finding with this advice, and `run(path, after)` lose it.

    With `sign`, a finding of that code counts only if its evidence has those words.
    """

    def follow(code, advice, run, before=False, after=True, sign=""):
        def findings(name, setting):
            run(path := tmp_path / name, setting)
            explained = explain(path)
            found = [f for f in explained["findings"] if f["code"] == code]
            return [f for f in found if sign in f["evidence"]], report.in_words(explained)

        found, words = findings("before.trace", before)
        assert found and advice in found[0]["advice"], words
        left, words = findings("after.trace", after)
        assert not left, words
        return found[0]

    return follow
