import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps the options of a process's first `Accelerator`, and refuses others."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
