"""These tests judge live runs, so `make test` gives them the machine to themselves."""

import pytest
from explaining import codes, explain

from trimtab.diagnosis import report


@pytest.fixture(autouse=True)
def unvalidated(monkeypatch):
    """Validating the core would show in the traces, as overhead."""
    monkeypatch.setattr("tests.conftest.MOST_VALIDATED", -1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.trace"


@pytest.fixture
def any_cost(monkeypatch):
    """Findings are listed however little they cost, so those that rest on counts need no timing."""
    monkeypatch.setattr("trimtab.diagnosis.checks._LEAST_SHARE", 0)
    monkeypatch.setattr("trimtab.diagnosis.checks._LEAST_S", 1e-9)


@pytest.fixture
def follow(tmp_path):
    """`run(path, before)` must get the finding with this advice, and `run(path, after)` must not."""

    def follow(code, advice, run, before=False, after=True):
        run(path := tmp_path / "before.trace", before)
        explained = explain(path)
        found = [f for f in explained["findings"] if f["code"] == code and advice in f["advice"]]
        assert found, report.in_words(explained)
        run(path := tmp_path / "after.trace", after)
        assert code not in codes(path), report.in_words(explain(path))
        return found[0] | {"rank": explained["findings"].index(found[0]) + 1}

    return follow
