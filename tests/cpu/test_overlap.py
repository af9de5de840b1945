"""The index of arrays' memory: exact, and near linear however the views of one array interleave."""

import itertools
import math
import random
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

from trimtab.values import overlap


def random_slice(rng, length):
    start = rng.randrange(length)
    stop = rng.choice([start + 1, start + 2, start + 3, length])
    return rng.choice([start, slice(start, stop), slice(start, stop, rng.randint(2, 7))])


def view_maker(rng, memory):
    """Makes views of one layout of `memory`. Many have the same strides, as a program's do."""
    dtype = rng.choice([np.uint8, np.int16, np.float64])
    shape = [rng.randint(3, 13) for _ in range(rng.randint(1, 3))]
    order, offset = rng.choice("CF"), rng.randrange(300)
    array = np.ndarray(shape, dtype, memory, offset, order=order)
    steps = [rng.choice([1, 1, 2, 3, 5, -1, -2]) for _ in shape]
    odd_strides = [rng.choice([0, 1, 3, 8, 20, 24, 50, 120]) for _ in shape]

    def any_slices():
        return array[(*(random_slice(rng, length) for length in shape), ...)]

    def tile():
        corner = array[tuple(slice(rng.randrange(length - 1), None) for length in shape)]
        spaced = corner[tuple(slice(None, None, step) for step in steps)]
        return spaced[tuple(slice(rng.randint(2, 4)) for _ in shape)].T

    def any_strides():
        first = np.ndarray(1, dtype, memory, rng.randrange(2000))
        return as_strided(first, [rng.randint(2, 3) for _ in shape], odd_strides)

    return rng.choice([any_slices, tile, tile, any_strides])


@pytest.mark.parametrize("few", [0, overlap._FEW])
@pytest.mark.parametrize("seed", range(20))
def test_it_finds_just_what_numpy_does(seed, few, monkeypatch):
    monkeypatch.setattr(overlap, "_FEW", few)
    rng, memory = random.Random(seed), np.zeros(20_000, np.uint8)
    makers = [view_maker(rng, memory) for _ in range(rng.randint(1, 4))]
    index, held = overlap.Index(), {}
    for number in range(150):
        view = rng.choice(makers)()
        where = overlap.extent(view)
        expected = [key for key, (other, _) in held.items() if np.shares_memory(view, other)]
        assert list(index.overlapping(where)) == expected
        held[number] = (view, index.add(where, number))
        if rng.random() < 0.3:
            index.remove(*held.pop(rng.choice(list(held)))[1])
    for _, ticket in held.values():
        index.remove(*ticket)
    assert not index._regions and not index._entries


def tiles(array, *sides):
    starts = itertools.product(*map(range, [0] * len(sides), array.shape, sides))
    return [array[tuple(map(slice, start, np.add(start, sides)))] for start in starts]


def uneven_blocks(zeros, n):
    edges = np.cumsum([1 + i % 7 for i in range(n + 1)])
    matrix = zeros(5, edges[-1])
    return [matrix[:, start:stop] for start, stop in itertools.pairwise(edges)]


def interleaved(array, axis, n):
    return [array[(slice(None),) * axis + (slice(i, None, n),)] for i in range(n)]


def lattices(zeros, n):
    side = math.isqrt(n)
    matrix = zeros(3 * side + 1, 3 * side + 2)
    return [matrix[i::side, j::side] for i in range(side) for j in range(side)]


def columns_beside_rows(zeros, n):
    matrix = zeros(n // 2, n // 2 + 4)
    return [*matrix[:, 4:].T, *matrix[:, :4]]


#: Each makes about `n` disjoint views.
DIVISIONS = {
    "columns": lambda zeros, n: list(zeros(8, n).T),
    "rows": lambda zeros, n: list(zeros(n, 8)),
    "uneven column blocks": uneven_blocks,
    "tiles": lambda zeros, n: tiles(zeros(3 * math.isqrt(n), 5 * math.isqrt(n) - 1), 3, 5),
    "bricks": lambda zeros, n: tiles(zeros(8, math.isqrt(n), math.isqrt(n)), 2, 2, 2),
    "planes of the middle axis": lambda zeros, n: tiles(zeros(3, n, 4), 3, 1, 4),
    "every nth element": lambda zeros, n: interleaved(zeros(5 * n), 0, n),
    "every nth row": lambda zeros, n: interleaved(zeros(3 * n + 1, 4), 0, n),
    "every nth column": lambda zeros, n: interleaved(zeros(4, 3 * n + 7), 1, n),
    "one or two columns each": lambda zeros, n: interleaved(zeros(4, 3 * n // 2), 1, n),
    "every nth plane": lambda zeros, n: interleaved(zeros(3, 2 * n + 1, 4), 1, n),
    "lattices": lattices,
    "columns beside rows": columns_beside_rows,
    "matrices of all widths": lambda zeros, n: [zeros(2, 3 + i)[:, :2] for i in range(n)],
}
LAYOUTS = {
    "C": lambda *shape: np.zeros(shape),
    "Fortran": lambda *shape: np.zeros(shape, order="F"),
    "torch": lambda *shape: torch.zeros(shape),
}


def work_for_each(views):
    """The exact comparisons, and the Python calls of any kind, that indexing one view takes."""
    random.Random(0).shuffle(views)
    exact = calls = 0

    def count(frame, event, _):
        nonlocal exact, calls
        calls += event == "call"
        exact += event == "call" and frame.f_code is overlap.Extent.overlaps.__code__

    sys.setprofile(count)
    try:
        is_found = overlap.written_overlap(views, [])
    finally:
        sys.setprofile(None)
    assert not is_found
    return exact / len(views), calls / len(views)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("division", DIVISIONS)
def test_four_times_the_views_take_at_most_five_times_the_work(division, layout):
    few, many = (DIVISIONS[division](LAYOUTS[layout], n) for n in (144, 576))
    (_, calls), (exact, more_calls) = work_for_each(few), work_for_each(many)
    assert exact < overlap._FEW
    assert more_calls <= 5 / 4 * calls
    assert overlap.written_overlap(many, [many[-1][...]])
