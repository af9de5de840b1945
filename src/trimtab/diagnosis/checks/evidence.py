"""Tells a slow device from one whose work was only held up now and then.

A busy host delays some runs and copies by many times their length, so means and medians mislead. It
never makes one quicker. A device is therefore slow only if even its quickest work is.
"""

from typing import NamedTuple

import numpy as np

from trimtab.diagnosis import spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.spans import Array
from trimtab.trace.reading import select

#: A device is slow if it takes this many times as long. Copies vary more.
SLOWER, SLOWER_COPIES = 1.5, 2.0
#: A verdict rests on at least this many timings.
ENOUGH = 8
#: Placement soon stops using a slow link. So two uploads are enough, if each is this many times as
#: slow and they lose this long, which is many of the host's time slices.
_MUCH_SLOWER, _LONG_S = 4.0, 0.1
#: Smaller copies say more of latency than of the link.
LARGE_COPY = 256 << 10


class Timings(NamedTuple):
    #: Those with the same key did the same work.
    key: Array
    seconds: Array
    #: Without all that the host may have added.
    least: Array
    #: For uploads, whose times are for each byte, the bytes. For runs, 0.
    nbytes: Array


def of_runs(analysis: Analysis, rows: Array, keys: Array) -> Timings:
    runs = analysis.trace.runs
    # A GPU's time also covers the launching of its kernels, which is the host's work.
    launching = np.where(runs.device[rows] > 0, runs.cpu[rows].clip(0) / 1e9, 0.0)
    least = analysis.undisturbed[rows] - launching
    return Timings(keys, analysis.kernels.seconds[rows], least, np.zeros(len(rows)))


def of_uploads(analysis: Analysis, device: int) -> Timings:
    """The large ones from the host, in seconds for each byte."""
    copies = analysis.trace.copies
    is_own = (copies.source == 0) & (copies.target == device) & (copies.end > copies.start)
    own = select(copies, is_own & (copies.nbytes >= LARGE_COPY))
    seconds = own.end - own.start
    least = seconds - analysis.usage.waited(own.start, own.end)
    return Timings(
        np.log2(own.nbytes).round(), seconds / own.nbytes, least / own.nbytes, own.nbytes
    )


def upload_rate(uploads: Timings) -> float | None:
    """The bytes a second of the quicker ones, if there are enough to tell."""
    return 1 / float(np.quantile(uploads.seconds, 0.1)) if len(uploads.key) >= ENOUGH else None


def slowdown(own: Timings, theirs: Timings, factor: float) -> float | None:
    """How many times as long `own` takes, if nine tenths of it take at least `factor` as long.

    They must also be slower than nine tenths of `theirs`, which shows how much timings vary here.
    """
    own = select(own, np.isin(own.key, theirs.key))
    theirs = select(theirs, np.isin(theirs.key, own.key))
    if len(own.key) < 2 or len(theirs.key) < ENOUGH:
        return None
    keys, firsts, groups = np.unique(theirs.key, return_index=True, return_inverse=True)
    their_usual = spans.quantiles(groups, theirs.seconds, 0.5) + 1e-15
    usual = their_usual[firsts][keys.searchsorted(own.key)]
    ratios = own.least / usual
    bar = max(factor, _quantile(theirs.seconds / their_usual, their_usual, 0.9))
    are_many = np.count_nonzero(ratios >= bar) >= ENOUGH and _quantile(ratios, usual, 0.1) >= bar
    are_long = (
        ratios.min() >= max(bar, _MUCH_SLOWER) and (own.least - usual) @ own.nbytes >= _LONG_S
    )
    return _quantile(own.seconds / usual, usual, 0.5) if are_many or are_long else None


def _quantile(values: Array, weights: Array, share: float) -> float:
    order = np.argsort(values)
    sums = np.cumsum(weights[order])
    return float(values[order][sums.searchsorted(share * sums[-1])])
