"""A quick share of the seeded programs that are cut off and resumed. `make soak` runs many more."""

import pytest
from answers import resuming


@pytest.mark.parametrize("seed", range(60))
def test_a_resumed_program_gives_the_plain_answer(seed, tmp_path):
    resuming.check(seed, tmp_path)
