"""The estimator, on progress that is made up."""

import random
import statistics
from collections import Counter

import pytest
from launch import python
from support import eventually

import trimtab as tt
from trimtab.jobs import progress
from trimtab.jobs.eta import Estimator
from trimtab.jobs.progress import Reading


def fed(points, total, durations=(), source="loop"):
    estimator = Estimator(durations, began=0)
    for when, done in points:
        estimator.note(when, Reading(source, done, total, when))
    return estimator


def test_restored_steps_are_no_speed():
    estimator = fed([(5 + 6 * step, 900 + step) for step in range(11)], 1000, durations=[100])
    assert estimator.fraction == 0.91 and estimator.began_midway
    assert estimator.forecast(65).expected == pytest.approx(540)


def test_a_jump_to_the_checkpoint_is_no_speed_either():
    points = [(0, 0), *((0.5 + 6 * step, 900 + step) for step in range(11))]
    assert fed(points, 1000).forecast(60.5).expected == pytest.approx(540)


def test_observed_progress_takes_over_from_history():
    day = 86400
    estimator = fed([(step * day / 25, step) for step in range(51)], 100, durations=[72 * day])
    assert estimator.forecast(2 * day).expected == pytest.approx(2 * day)
    assert not estimator.began_midway


def test_history_speaks_until_the_run_has_outlasted_it():
    expected, least, most = fed([], 1, durations=[90, 100, 120]).forecast(30)
    assert expected == 70 and least < 60 and most > 90
    assert fed([], 1, durations=[100]).forecast(200) is None
    assert fed([(10, 75)], 100, durations=[100]).forecast(10).expected == 25


def test_with_no_basis_it_is_unknown():
    assert fed([], 1).forecast(10) is None
    assert fed([(1, 50)], 100).forecast(10) is None
    assert fed([(1, 50), (2, 100)], 100).forecast(60) is None


def test_one_of_many_calls_does_not_speak_for_the_job():
    assert fed([(0, 0), (1, 5)], 10, source="call").forecast(1).expected == 1
    assert fed([(0, 0), (1, 10)], 10, source="call").fraction is None
    later = fed([(0, 0), (1, 10), (2, 0), (3, 5)], 10, source="call")
    assert later.fraction is None and later.forecast(3) is None


def test_a_silence_is_not_counted_as_work_done():
    estimator = fed([(step, step) for step in range(51)], 100)
    assert estimator.forecast(70).expected == 49 and estimator.forecast(70).most > 75


STEP_SECONDS = {
    "steady": lambda step, rng: 1,
    "slow start": lambda step, rng: 60 if step == 0 else 1,
    "phases": lambda step, rng: 3 if step // rng.phase % 2 else 0.3,
    "pauses": lambda step, rng: 15 if step % (2 * rng.phase) == 5 else 0.5,
    "slowed": lambda step, rng: 2.2 if step > 20 * rng.phase else 1,
    "freed": lambda step, rng: 2 if step < 4 * rng.phase else 1,
}


@pytest.mark.parametrize("kind", STEP_SECONDS)
def test_errors_are_small_and_the_range_holds_the_truth(kind):
    errors, held = [], []
    for seed in range(4):
        rng, times = random.Random(seed), [0.0]
        rng.phase = rng.randint(6, 14)
        for step in range(800):
            times.append(times[-1] + STEP_SECONDS[kind](step, rng) * rng.lognormvariate(0, 0.2))
        estimator = Estimator((), began=0)
        for step, when in enumerate(times[:-1]):
            estimator.note(when, Reading("loop", step, 800, when))
            if when > times[-1] / 10 and step % 17 == 0:
                (expected, least, most), truth = estimator.forecast(when), times[-1] - when
                errors.append(abs(expected - truth) / truth)
                held.append(least <= truth <= most)
    assert statistics.median(errors) < 0.1 and statistics.mean(held) >= 0.8


@pytest.mark.parametrize(
    ("data", "fraction"),
    [
        (b"3 12", 0.25),
        (b"\xef\xbb\xbf 3 / 12 \r\n", 0.25),
        (b"1 12\n" * 500 + b"3 of 12\n\n", 0.25),
        (b"2.5e1%", 0.25),
        (b"13\t12", 1),
        (b"3", None),
        (b"", None),
        (b"3 0", None),
        (b"-3 12", None),
        (b"1e999 12", None),
        (b"1,200 4,800", None),
        (b"\xff" * 999, None),
    ],
    ids=range(12),
)
def test_the_file_as_programs_write_it(data, fraction, tmp_path):
    (tmp_path / "progress").write_bytes(data)
    reading = progress.read(tmp_path)
    assert (reading and reading.fraction) == fraction


def test_progress_takes_only_numbers():
    with pytest.raises(tt.TrimtabError, match="two numbers"):
        tt.progress(1, None)


def test_a_report_is_never_missing_while_the_next_is_written(tmp_path, start):
    program = """
        import itertools, trimtab as tt
        for n in itertools.cycle((10**9, 1)):
            tt.progress(n, n)
    """
    start(python(program), env={"TRIMTAB_PROGRESS": str(tmp_path / "progress")})
    eventually(lambda: progress.read(tmp_path), 30)
    seen = Counter()
    while len(seen) < 2 or seen.total() < 5000:
        seen[progress.read(tmp_path).done] += 1
    assert {1, 10**9} <= set(seen)
