"""`tiles()` gives a grid of handles, which are ordered with the whole array's."""

import errno
import io
import random
import time

import h5py
import numpy as np
import pytest
import torch
import xarray
import zarr
from graph_tasks import Gate, either, on
from support import UNIT, Counters, floats

import trimtab as tt


def _affine(x, shift=1, gate=None):
    x[...] = (x[...] * 3 + shift) % 1009


affine = either(_affine, updates="x")
total = either(lambda x: float(x[...].sum()))
kinds = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["array", "tensor"])


@pytest.fixture(params=["hdf5", "zarr", "xarray"])
def stored(request, tmp_path):
    """Puts an array's values in another library's kind of array."""
    if request.param == "hdf5":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            yield lambda values: file.create_dataset("a", data=values)
    elif request.param == "zarr":  # Tiles share its chunks.
        yield lambda values: zarr.create_array(tmp_path / "a", data=values, chunks=(5, 5))
    else:
        yield xarray.DataArray


class TestTheGrid:
    def test_covers_the_array_with_shorter_tiles_at_its_ends(self):
        array = np.arange(5 * 7 * 2).reshape(5, 7, 2)
        grid = tt.data(array).tiles((2, 3, 9))
        assert grid.shape == (3, 3, 1) and len(grid) == 3
        assert grid[-1, -1, 0] is grid[2][2][0] and grid[2, 2, 0].get().shape == (1, 1, 2)
        rows = [[[tile.get() for tile in line] for line in plane] for plane in grid]
        np.testing.assert_array_equal(np.block(rows), array)
        assert np.shares_memory(rows[1][1][0], array)

    def test_and_its_slices_are_arguments_that_a_body_indexes_alike(self):
        array = np.arange(36.0).reshape(6, 6)
        grid = tt.data(array).tiles(2)
        assert grid[1:, :2].shape == (2, 2) and grid[:, 1] == tuple(row[1] for row in grid)
        assert tt.task(lambda part: part[1, 0].sum())(grid[1:, 1:]) == array[4:, 2:4].sum()
        tt.task(lambda column: [t.fill(0) for t in column], updates="column")(grid[:, 1])
        assert not array[:, 2:4].any() and array[:, 4:].all()

    @pytest.mark.parametrize("key", [3, (0, 3), (0, 0, 0), (slice(None), 0, 0)])
    def test_refuses_an_index_outside_it(self, key):
        with pytest.raises(IndexError, match=r"outside|more indices"):
            tt.data(np.zeros((6, 6))).tiles(2)[key]

    @pytest.mark.parametrize(
        ("obj", "shape", "words"),
        [
            ([1, 2], 1, "an array with axes"),
            (np.zeros(()), 1, "an array with axes"),
            (np.zeros((4, 4)), (2,), "along each axis"),
            (np.zeros((4, 4)), (2, 0), "at least 1"),
            (np.zeros((4, 4)), 2.5, "whole number"),
            (torch.zeros(4, requires_grad=True), 2, "requires grad"),
            (torch.eye(4).to_sparse(), 2, "cannot slice"),
        ],
    )
    def test_is_refused_with_the_cause(self, obj, shape, words):
        with pytest.raises(tt.TrimtabError, match=words):
            tt.data(obj).tiles(shape)


def play(seed, array, expected, places):
    """Updates and reads through the whole, two grids and the tiles of a tile, in a random order."""
    rng, whole = random.Random(seed), tt.data(array)
    parts = [(whole, expected)] * 2
    for rows, columns in ((4, 6), (5, 12)):
        for i, line in enumerate(whole.tiles((rows, columns))):
            views = expected[i * rows :][:rows]
            parts += [(h, views[:, j * columns :][:, :columns]) for j, h in enumerate(line)]
    handle, view = parts[3]
    parts += [(h, view[2 * i :][:2]) for i, h in enumerate(handle.tiles((2, 6))[:, 0])]
    sums = []
    for step in range(60):
        (handle, view), draw = rng.choice(parts), rng.random()
        where = rng.choice(places)
        if draw < 0.55:
            affine.options(on=where).submit(handle, step)
            _affine(view, step)
        elif draw < 0.8:
            sums.append((total.options(on=where).submit(handle), view.sum()))
        else:
            np.testing.assert_array_equal(handle.get(keep=draw < 0.95)[...], view)
    np.testing.assert_array_equal(whole.get()[...], expected)
    assert [future.result() for future, _ in sums] == [plain for _, plain in sums]


@kinds
@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.parametrize("seed", range(8))
def test_seeded_programs_give_the_plain_answer(wrap, seed):
    values = np.arange(144.0).reshape(12, 12)
    play(seed, wrap(values.copy()), values, ["cpu", "cuda:0", "cuda:1"])


@pytest.mark.parametrize("seed", range(2))
def test_so_they_do_on_arrays_whose_slices_are_copies(stored, seed):
    values = np.arange(144.0).reshape(12, 12)
    play(seed, stored(values.copy()), values, ["cpu"])


@kinds
@pytest.mark.gpu
@pytest.mark.emulator
def test_reading_the_whole_leaves_the_tiles_on_their_card(wrap):
    whole, counters = tt.data(wrap(floats(4, 0.0).numpy())), Counters()
    grid = whole.tiles(UNIT // 4)
    for expected in (1, 4, 13):
        for tile in grid:
            on(affine, 0).submit(tile)
        assert (whole.get(keep=True) == expected).all()
    assert counters.h2d_bytes == 4 * UNIT


@kinds
@pytest.mark.gpu
def test_an_edit_after_get_reaches_what_had_only_been_read(wrap):
    whole = tt.data(wrap(np.ones(8)))
    tile = whole.tiles(4)[0]
    before = on(total, 0).submit(tile)
    whole.get()[...] = 2
    assert (before.result(), on(total, 0)(tile)) == (4, 8)
    whole.get()
    assert on(total, 0).submit(whole).result() == 16
    tile.get()
    tile.get()[...] = 3
    assert on(total, 0).submit(whole).result() == 20


@pytest.mark.gpu
def test_a_tensor_that_is_on_a_card_can_be_tiled():
    whole = tt.data(torch.zeros(8))
    on(affine, 0)(whole)
    on(affine, 0).submit(whole.tiles(4)[1])
    assert whole.get().tolist() == [1] * 4 + [4] * 4


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("how", ["raises", "cancelled"])
def test_the_whole_reports_an_update_that_a_dropped_tile_has_missed(keep, how):
    whole = tt.data(np.zeros((4, 4)))
    with tt.Runtime(gpus=0), Gate() as gate:
        future = affine.submit(whole.tiles(2)[0, 1].tiles(1)[1, 1], "text", gate)
        if how == "cancelled":
            future.cancel()
    del future
    with pytest.raises(Exception, match=r"ufunc|^$"):
        whole.get(keep=keep)
    assert not tt.data(whole._object).get().any()


def test_a_task_that_makes_tiles_ends_after_their_tasks():
    @tt.task(updates="x")
    def nest(x):
        for tile in tt.data(x).tiles(2):
            tt.task(lambda x: time.sleep(0.01) or x.fill(1), updates="x").submit(tile)

    x = np.zeros(8)
    nest(x)
    assert x.all()


class TestTilesOfAFile:
    @pytest.mark.gpu
    def test_reach_a_variant_beside_other_handles_and_futures(self, tmp_path):
        def gemm(a, b, scale, c):
            c += a @ b * scale

        values, out = np.arange(36.0).reshape(6, 6), np.zeros((6, 6))
        task, scale = either(gemm, updates="c", on="gpu"), tt.task(lambda: 2).submit()
        with h5py.File(tmp_path / "a.h5", "w") as file:
            a, c = tt.data(file.create_dataset("a", data=values)).tiles(3), tt.data(out)
            grid = c.tiles(3)
            for i, j, k in np.ndindex(2, 2, 2):
                task.submit(a[i, k], a[k, j], scale, c=grid[i, j])
            np.testing.assert_array_equal(c.get(), 2 * values @ values)

    def test_are_read_only_as_their_tasks_run(self):
        class Source:
            shape, out, most = (200,), 0, 0

            def __getitem__(self, index):
                self.out += index[0].stop > 0
                self.most = max(self.most, self.out)
                return np.zeros(index[0].stop - index[0].start)

            def __setitem__(self, index, values):
                self.out -= 1

        with tt.Runtime(cpus=2, gpus=0):
            for tile in tt.data(source := Source()).tiles(1):
                affine.submit(tile)
        assert source.out == 0 and 0 < source.most <= 4

    def test_that_is_read_only_fail_their_update_and_the_whole(self, tmp_path):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["a"] = np.zeros(4)
        with h5py.File(tmp_path / "a.h5") as file:
            whole = tt.data(file["a"])
            affine.options(on="cpu").submit(whole.tiles(2)[0])
            with pytest.raises(tt.TrimtabError, match=r"tile \[0:2\] .*read-only.*as it was"):
                whole.get()

    def test_that_is_closed_or_full_say_which_failed(self):
        class Disk(io.BytesIO):
            is_full = False

            def write(self, data):
                if self.is_full:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return super().write(data)

        with h5py.File(disk := Disk(), "w") as file:
            grid = tt.data(array := file.create_dataset("a", (4, 4), "f8", chunks=(2, 2))).tiles(2)
            disk.is_full = True
            with pytest.raises(tt.TrimtabError, match=r"write the tile \[2:4, 0:2\].*No space"):
                affine.options(on="cpu")(grid[1, 0])
            disk.is_full = False
        with pytest.raises(tt.TrimtabError, match=r"read the tile \[0:2, 0:2\].*been closed"):
            total(grid[0, 0])
        with pytest.raises(tt.TrimtabError, match="closed file"):
            tt.data(array).tiles(2)

    @pytest.mark.gpu
    def test_are_updated_on_a_card_and_iterated(self, stored):
        def shift(x):
            x[1:] = x[:-1] + 1

        values = np.arange(144.0).reshape(12, 12)
        whole = tt.data(stored(values.copy()))
        grid = whole.tiles(6)
        affine.options(on="gpu").submit(grid[0, 1])
        task = either(shift, split="x", updates="x", halo=1, periodic=True, on="gpu")
        task.iterate(3, grid[0, 1])
        _affine(view := values[:6, 6:])
        view[...] = np.roll(view, 3, 0) + 3
        np.testing.assert_array_equal(whole.get()[...], values)

    @pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
    @pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
    def test_that_xarray_has_opened_never_load_it(self, chunks, where, tmp_path):
        values = np.arange(36.0).reshape(6, 6)
        xarray.Dataset({"a": (("x", "y"), values)}).to_zarr(tmp_path / "a", consolidated=False)
        lazy = xarray.open_zarr(tmp_path / "a", chunks=chunks, consolidated=False).a
        grid = tt.data(lazy).tiles(3)
        assert total.options(on=where)(grid[1, 0]) == values[3:, :3].sum()
        assert not lazy.variable._in_memory

    def test_may_not_overlap_in_a_call_that_updates_one(self, stored):
        whole = tt.data(stored(np.zeros((6, 6))))
        task = tt.task(lambda a, b: None, updates="a")
        with pytest.raises(tt.TrimtabError, match="overlaps another"):
            task.submit(whole.tiles(2)[0, 0], whole.tiles(3)[0, 0])


def test_a_grid_is_state_that_a_loop_saves_and_restores(tmp_path):
    def run(stop):
        whole = tt.data(np.zeros((4, 4)))
        state = {"grid": (grid := whole.tiles(2))}
        for step in tt.resumable(range(4), tmp_path / "saved", "0", state=state):
            if step == stop:
                raise KeyError(step)
            steps.append(step)
            affine.options(on="cpu").submit(grid[step % 2, 0], step + 1)
        assert state["grid"] is grid
        return whole.get()

    steps = []
    with pytest.raises(KeyError):
        run(stop=2)
    assert run(stop=None)[::2, 0].tolist() == [6, 10] and steps == [0, 1, 2, 3]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("whole_first", [False, True])
def test_every_tile_misses_a_failed_update_of_the_whole(keep, whole_first):
    whole = tt.data(np.zeros(6))
    *tiles, last = whole.tiles(2)
    tt.task(lambda x: 1 / 0, updates="x").submit(whole)
    for handle in [whole] * whole_first + tiles:
        with pytest.raises(ZeroDivisionError):
            handle.get(keep=keep)
    assert type(affine.submit(last).exception()) is ZeroDivisionError


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("edge", [lambda x: x[-1:], lambda x: x.values[-1:]])
def test_a_result_shares_nothing_with_a_data_array(is_tiled, edge):
    whole = tt.data(xarray.DataArray(np.zeros(4)))
    handle = whole.tiles(2)[0] if is_tiled else whole
    before = tt.task(edge).submit(handle)
    affine.submit(handle)
    assert whole.get()[0] == 1 and before.result()[0] == 0


def test_a_checkpoint_refuses_the_tiles_of_a_file_before_any_step(tmp_path):
    grid = tt.data(zarr.zeros(4)).tiles(2)
    with pytest.raises(tt.TrimtabError, match="put the array itself"):
        next(iter(tt.resumable(range(2), tmp_path / "saved", state={"grid": grid})))
