"""What one card has updated goes straight to another that reads it."""

import numpy as np
import pytest
import torch
from graph_tasks import either, on
from support import UNIT, Counters, floats

import trimtab as tt

pytestmark = [pytest.mark.gpu, pytest.mark.two_gpus]


def _bump(x):
    x += 1


bump = either(_bump, updates="x")
total = either(lambda x: float(x.sum() / (x * 0 + 1).sum()))
kinds = pytest.mark.parametrize(
    "make",
    [
        lambda: floats(1, 0.0),
        lambda: floats(1, 0.0).view(256, -1).T,
        lambda: floats(1, 0.0).numpy(),
        lambda: floats(1, 0.0).view(256, -1).numpy().T,
    ],
    ids=["tensor", "transposed", "array", "fortran"],
)


@kinds
@pytest.mark.emulator
def test_each_update_is_read_without_the_host(make):
    cards, handle, seen = (Counters(0), Counters(1)), tt.data(make()), []
    for _ in range(5):
        on(bump, 0).submit(handle)
        seen += [on(total, 1).submit(handle) for _ in range(2)]
    assert [future.result() for future in seen] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert cards[0].d2h_bytes == cards[1].h2d_bytes == 0
    # The host catches up, and the reader's copy is still good.
    assert total.options(on="cpu").submit(handle).result() == 5
    assert on(total, 1).submit(handle).result() == 5
    on(bump, 1).submit(handle)
    assert (handle.get() == 6).all()
    assert cards[1].h2d_bytes == 0


def test_an_update_has_arrived_even_if_an_axis_of_one_has_another_stride():
    x = torch.ones(10, device="cuda:0").as_strided((5, 1, 2), (1, 7, 5))
    on(bump, 1)(x)
    assert (x.cpu() == 2).all()


@kinds
def test_a_reader_that_fails_leaves_the_next_the_latest_values(make):
    handle = tt.data(make())
    on(bump, 0).submit(handle)
    with pytest.raises(ZeroDivisionError):
        on(either(lambda x: 1 / 0), 1).submit(handle).result()
    assert on(total, 1).submit(handle).result() == 1
    assert (handle.get() == 1).all()


def test_the_programs_unseen_writes_between_blocking_calls_are_read():
    x = floats(1, 0.0)
    handle = tt.data(x)
    on(bump, 0).submit(handle)
    assert on(total, 1).submit(handle).result() == 1
    for expected in (3, 5):
        assert on(total, 1)(handle) == expected - 2
        x.data += 2
        assert on(total, 1)(handle) == expected


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_slabs_that_exchange_edges_under_eviction_give_the_plain_answer(wrap):
    def smooth(slab, left, right):
        slab += (left - right) / 4

    count, rng = 8, np.random.default_rng(0)
    expected = [rng.random(UNIT // 4) for _ in range(count)]
    task = either(smooth, updates="slab")
    with tt.Runtime(gpu_memory=13 * UNIT):
        slabs = [tt.data(wrap(slab.copy())) for slab in expected]
        for step in range(3 * count):
            places = [(3 * step + offset) % count for offset in (0, -1, 1)]
            on(task, places[0] % 2).submit(*(slabs[place] for place in places))
            smooth(*(expected[place] for place in places))
        for slab, plain in zip(slabs, expected, strict=True):
            np.testing.assert_array_equal(slab.get(), plain)
