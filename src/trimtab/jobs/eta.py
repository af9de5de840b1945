"""How long a job has left, from its progress so far, or else from its earlier runs."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trimtab.jobs.progress import Reading

Point = tuple[float, float]

_MOST_POINTS = 256
#: A speed counts as changed if it differs by this factor, for at least this many reports.
_CHANGE, _LEAST_REPORTS = 1.15, 3
#: Even a steady job's range allows for these. Jobs are slowed more often than they speed up.
_SOONER, _LATER = 0.93, 1.15
#: For what a job does after its last report, and for the time between the launcher's looks.
_TAIL_S = 0.5


class Forecast(NamedTuple):
    """Seconds from now."""

    expected: float
    least: float
    most: float


class Estimator:
    def __init__(self, durations: Sequence[float], began: float) -> None:
        """`durations` are those of the job's earlier whole runs."""
        self.latest: Reading | None = None
        self._durations, self._began = durations, began
        #: (when, done), from the first report of this run on. What was done before is no speed.
        self._points: list[Point] = []
        #: The job has made several `map` or split calls, so none of them speaks for it.
        self._has_many_calls = False

    @property
    def fraction(self) -> float | None:
        latest = self.latest
        if latest is None:
            return None
        is_over = latest.fraction == 1 or (latest.source == "call" and self._has_many_calls)
        return None if is_over and not latest.is_of_whole else latest.fraction

    @property
    def began_midway(self) -> bool:
        """Whether more was done by its first report than this run can have done."""
        if len(self._points) < 2 or self.latest is None or self.latest.source == "call":
            return False
        when, done = self._points[0]
        return done * _pace(self._points) > 2 * (when - self._began) + _TAIL_S

    def note(self, when: float, reading: Reading) -> None:
        last, self.latest = self.latest, reading
        if last is not None:
            is_new_call = reading.done < last.done or reading.total != last.total
            if reading.source == last.source == "call" and is_new_call:
                self._has_many_calls = True
            is_new_bar = reading.source == "bar" and is_new_call
            if reading.source != last.source or reading.done < last.done or is_new_bar:
                self._points.clear()
        if not self._points or (reading.done > self._points[-1][1] and when > self._points[-1][0]):
            self._points.append((when, reading.done))
        if len(self._points) > _MOST_POINTS:
            del self._points[1 : _MOST_POINTS * 3 // 4 : 2]

    def end_bar(self) -> None:
        if self.latest is not None and self.latest.source == "bar":
            self.latest, self._points = None, []

    def skip(self, seconds: float) -> None:
        """The job has been paused for so long, which says nothing of its speed."""
        self._began += seconds
        self._points = [(when + seconds, done) for when, done in self._points]

    def forecast(self, now: float) -> Forecast | None:
        fraction = self.fraction
        if self.latest is None or fraction is None:
            return self._from_history(now - self._began, 1.0)
        when = self._points[-1][0]
        if fraction == 1:
            # What follows the last report is not covered by it.
            is_recent = now - when < 4 * _TAIL_S
            return (
                Forecast(0, 0, _TAIL_S) if is_recent else self._from_history(now - self._began, 1)
            )
        if len(self._points) < 2:
            return self._from_history(now - when, 1 - fraction)
        return _from_progress(self._points, self.latest.total, now)

    def _from_history(self, elapsed: float, share: float) -> Forecast | None:
        if not self._durations:
            return None
        least, most = min(self._durations) * _SOONER, max(self._durations) * _LATER + _TAIL_S
        if elapsed > most * share:
            return None  # This run is not like them.
        times = (median(self._durations), least, most)
        return Forecast(*(max(0.0, seconds * share - elapsed) for seconds in times))


def _from_progress(points: Sequence[Point], total: float, now: float) -> Forecast:
    recent = _since_last_change(points)
    (start, first), (when, done) = recent[0], recent[-1]
    pace, left, quiet = _pace(recent), total - done, now - when
    # How far the job has run ahead of its mean pace and behind it, as phases make it do.
    lags = [(t - start) - (d - first) * pace for t, d in recent]
    doubt = (max(lags) - min(lags)) * (1 + left * pace / (when - start))
    longest_gap = max(b[0] - a[0] for a, b in pairwise(recent))
    # A silence longer than any before is time lost, not time served.
    expected = max(0.0, left * pace - min(quiet, longest_gap))
    overdue = max(0.0, quiet - 2 * longest_gap)
    # With few reports, little is known of how much they vary.
    few = 1 + 1 / (len(recent) - 1) ** 2
    least = expected * _SOONER / few - doubt
    most = expected * _LATER * few * (1 + overdue / (when - start)) + doubt + overdue + _TAIL_S
    if len(recent) < len(points):
        # Whatever changed its speed may go again.
        overall = max(0.0, left * _pace(points) - quiet)
        least, most = min(least, overall), max(most, overall)
    return Forecast(expected, max(0.0, least), most)


def _pace(points: Sequence[Point]) -> float:
    """Seconds for each unit."""
    return (points[-1][0] - points[0][0]) / (points[-1][1] - points[0][1])


def _since_last_change(points: Sequence[Point]) -> Sequence[Point]:
    """Drop what came before a lasting change of speed. Phases that recur are no such change."""
    while len(points) > _LEAST_REPORTS + 1:
        (start, first), pace = points[0], _pace(points)
        lags = [abs((t - start) - (d - first) * pace) for t, d in points[:-_LEAST_REPORTS]]
        cut = max(range(1, len(lags)), key=lags.__getitem__)
        before, after = points[: cut + 1], points[cut:]
        window = min(before[-1][0] - start, after[-1][0] - after[0][0])
        earlier, later = _speeds(before, window), _speeds(after, window)
        if min(later) < max(earlier) * _CHANGE and min(earlier) < max(later) * _CHANGE:
            break
        points = after
    return points


def _speeds(points: Sequence[Point], window: float) -> list[float]:
    """The speed over each stretch of `window` seconds that begins or ends at a report."""
    times = [when for when, _ in points]

    def done_at(when: float) -> float:
        index = min(max(bisect_right(times, when), 1), len(points) - 1)
        (t0, d0), (t1, d1) = points[index - 1], points[index]
        return d0 + (d1 - d0) * (when - t0) / (t1 - t0)

    starts = [times[0], *(when for when in times if when + window <= times[-1])]
    starts += [when - window for when in times if when - window >= times[0]]
    return [(done_at(start + window) - done_at(start)) / window for start in starts]
