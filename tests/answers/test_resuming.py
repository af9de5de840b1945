"""A quick share of the seeded programs that are cut off and resumed. `make soak` runs many more."""

import pytest
from answers import resuming


@pytest.mark.parametrize("seed", range(60))
def test_a_resumed_program_gives_the_plain_answer(seed, tmp_path):
    resuming.check(seed, tmp_path)


@pytest.mark.parametrize(
    ("iterable", "wrapper", "cuts"),
    [("stateful_sampler", "zip", [7]), ("stream_through_a_pair", "bare", [5, 9])],
)
def test_the_pass_after_a_finished_one_has_its_items(iterable, wrapper, cuts, tmp_path):
    program = resuming.Program(0, ("metric",), iterable, wrapper, listed=True, epochs=2)
    resuming.compare(program, program.run(), [(cut, False) for cut in cuts], tmp_path)
