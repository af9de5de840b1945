"""PyTorch's own operator samples, with each operand evicted and an allocation failing."""

import sys
from pathlib import Path

import pytest
from cards import REAL
from support import emulate, run

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(400)
def test_operator_samples():
    """`make soak` takes more samples of each."""
    pytest.importorskip("expecttest")  # PyTorch's samples import it.
    program = [sys.executable, str(Path(__file__).with_name("operator_samples.py"))]
    command = [*program, "1", "12"] if REAL else [*emulate("256MiB"), *program, "1"]
    differing, _, compared, _ = run(command, timeout=400).stdout.split()[-4:]
    assert differing == "0" and int(compared) > (50 if REAL else 1000)
