"""Predictions from measurements."""

import pytest

from trimtab.core.costs import Curve, Family, Link


def curve_of(values):
    curve = Curve()
    for size, value in values.items():
        curve.add(str(size), size, value)
    return curve


def test_times_follow_a_power_law_between_and_near_measurements():
    curve = curve_of({100: 1.0, 400: 8.0})
    assert curve.seconds("new", 200) == pytest.approx(2**1.5)
    assert curve.seconds("new", 1600) == pytest.approx(64)
    assert curve.seconds("new", 25) == pytest.approx(1 / 8)


def test_a_size_far_from_any_measurement_is_unknown():
    curve = curve_of({100: 1.0})
    assert curve.seconds("new", 300) == pytest.approx(3)
    assert curve.seconds("new", 1000) is None
    assert curve.seconds("new", 10) is None
    assert Curve().seconds("new", 0) is None


def test_shapes_of_one_size_keep_their_own_times():
    curve = Curve()
    curve.add("(100, 1)", 100, 1.0)
    curve.add("(10, 10)", 100, 5.0)
    assert (curve.seconds("(100, 1)", 100), curve.seconds("(10, 10)", 100)) == (1, 5)


def test_outliers_are_shrugged_off_and_a_lasting_change_is_not():
    curve = Curve()
    for seconds in (1.0, 90.0, 1.0, 1.0, 50.0):
        curve.add("s", 1, seconds)
        assert curve.seconds("s", 1) == 1
    for _ in range(4):
        curve.add("s", 1, 3.0)
    assert curve.seconds("s", 1) == 3


def test_each_devices_first_call_is_left_out():
    family = Family()
    family.record(1, "card", "s", 1, 30.0)
    family.record(2, "card", "s", 1, 20.0)
    assert family.curve("card").seconds("s", 1) is None
    family.record(1, "card", "s", 1, 0.5)
    assert family.curve("card").seconds("s", 1) == 0.5


def test_peaks_are_a_fixed_part_and_a_part_that_grows():
    assert Curve().peak("new", 5) is None
    assert curve_of({10: 1100}).peak("new", 100) == 11_000  # With one point, on the safe side.
    assert curve_of({10: 1100, 20: 1200}).peak("new", 100) == 2000


def test_a_link_learns_its_rate():
    link = Link(Curve())
    assert link.seconds(1 << 20) < 0.001
    for seconds in (9.0, 0.1, 0.1):
        link.record(1_000_000, seconds)
    assert link.seconds(3_000_000) == pytest.approx(0.3)
