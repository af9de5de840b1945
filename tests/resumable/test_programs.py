"""The examples that resume, and the manual's code."""

import re
import runpy
import signal
import tempfile

import numpy as np
import pytest
from resumable.helpers import finish
from support import ROOT, Counters

import trimtab as tt

CHOLESKY = ROOT / "examples" / "cholesky.py"

KILLED_IN_A_TASK = f"""
    import itertools, runpy

    names = runpy.run_path({str(CHOLESKY)!r})
    calls, cholesky = itertools.count(), np.linalg.cholesky

    def dying(tile):
        if next(calls) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return cholesky(tile)

    np.linalg.cholesky = dying
    with tt.Runtime(gpus=0):
        names["cholesky"](names["positive_definite"](400), 60, folder, "0")
"""


@pytest.mark.gpu
def test_a_killed_factorisation_resumes_on_a_gpu(folder):
    assert finish(folder, KILLED_IN_A_TASK).returncode == -signal.SIGKILL
    names, card = runpy.run_path(str(CHOLESKY)), Counters()
    expected = np.linalg.cholesky(names["positive_definite"](400))
    for name in ("potrf", "trsm", "syrk", "gemm"):
        names["cholesky"].__globals__[name] = names[name].options(on="cuda:0")
    for skipped in ({2, 3}, {7}):  # The second time, it has finished.
        matrix = names["positive_definite"](400)
        assert names["cholesky"](matrix, 60, str(folder), "0") in skipped
        np.testing.assert_allclose(np.tril(matrix), expected, atol=1e-12)
    assert card.kernels > 0


def test_cartpole_learns(folder, capsys):
    train = runpy.run_path(str(ROOT / "examples" / "cartpole.py"))["train"]
    with tt.Runtime(cpus=1):
        returns = train(str(folder), 6, "1h")
        assert train(str(folder), 6, "1h") == returns
    assert max(returns) > 2 * returns[0]
    assert capsys.readouterr().out.count("learned on") == 6


def test_the_code_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    page = (ROOT / "docs" / "checkpoints.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert len(list(tmp_path.glob("*/*.trimtab"))) == 4
