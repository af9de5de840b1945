"""A `DataArray` that xarray has opened lazily is updated in parts, with xarray's own answer."""

import errno
import itertools
import os
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from support import MiB

import trimtab as tt
from trimtab.calls import streaming
from trimtab.devices import system
from trimtab.values import lazy

VALUES = np.arange(600.0).reshape(60, 10)
anywhere = pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
ZARR = {"engine": "zarr", "consolidated": False}
PACKED = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
#: How the file is encoded, and how it is opened.
FILES = {
    "zarr": ({"chunks": (4, 5)}, ZARR),
    "uncached": ({"chunks": (16, 1024)}, {**ZARR, "cache": False}),
    "dask": ({"chunks": (4, 5)}, {**ZARR, "chunks": {}}),
    "packed netCDF": (PACKED, {"engine": "scipy"}),
}


@pytest.fixture(autouse=True, params=[7 * 80, MiB], ids=["on disk", "in memory"])
def part_bytes(request, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", 7 * 80)
    monkeypatch.setattr(lazy, "PART_BYTES", request.param)
    return request.param


def opener(path, kind, values=VALUES):
    encoding, options = FILES[kind]
    whole = xr.Dataset({"u": (("t", "c"), values)}, {"t": np.arange(len(values))})
    if options["engine"] == "zarr":
        whole.to_zarr(path, encoding={"u": encoding}, consolidated=False)
    else:
        whole.to_netcdf(path, encoding={"u": encoding}, engine="scipy")
    return lambda: xr.open_dataset(path, **options)


@pytest.fixture(params=FILES)
def reopen(request, tmp_path):
    return opener(tmp_path / "u", request.param)


def shifting(on):
    @tt.task(split="u", updates="u", halo=1, periodic=True, on=on)
    def shift(u):
        u.values = np.roll(u.values, 1, 0) + 0.25

    @shift.variant("cuda")
    def _(u):
        u.copy_(u.roll(1, 0) + 0.25)

    return shift


@anywhere
def test_steps_change_it_and_neither_its_file_nor_its_copies(reopen, on):
    whole = reopen()
    before = whole.u.copy()
    shifting(on)(whole.u)
    shifting(on).iterate(3, whole.u)
    xr.testing.assert_identical(whole.u, before.copy(data=np.roll(VALUES, 4, 0) + 1))
    assert np.array_equal(before, VALUES) and np.array_equal(reopen().u, VALUES)


@anywhere
def test_its_tiles_are_updated(reopen, on):
    @tt.task(updates="tile", on=on)
    def add(tile, number):
        tile += number

    add.variant("cuda")(add.__wrapped__)
    u = reopen().u
    grid = (handle := tt.data(u)).tiles((30, 5))
    for _, (row, column) in itertools.product(range(2), np.ndindex(2, 2)):
        add.submit(grid[row, column], 2 * row + column)
    handle.get()
    assert np.array_equal(u, VALUES + 2 * np.kron([[0, 1], [2, 3]], np.ones((30, 5))))
    assert np.array_equal(reopen().u, VALUES)


@pytest.mark.parametrize("is_cached", [False, True])
def test_its_relatives_see_what_they_would_without_trimtab(reopen, is_cached):
    def double(u):
        u[...] = 2 * u

    def relatives(update):
        u = reopen().u
        assert not is_cached or u.values.any()
        found = [u, u.rename("v"), u[:5], u.T]
        update(u)
        update(found[1])
        return found

    pairs = zip(relatives(tt.task(double, split="u", updates="u")), relatives(double), strict=True)
    for ours, plain in pairs:
        xr.testing.assert_identical(ours, plain)
        assert ours.chunks == plain.chunks


def test_a_call_that_also_reads_it_whole_is_not_cut(reopen):
    @tt.task(split="u", updates="u")
    def centre(u, all_of_it):
        u += 1
        u -= all_of_it.values.mean()

    whole = reopen()
    centre(whole.u, whole.u)
    assert np.array_equal(whole.u, VALUES - VALUES.mean())


@pytest.mark.parametrize("is_captured", [False, True])
def test_nor_is_one_that_reads_it_through_its_dataset(reopen, is_captured):
    def given(u, dataset):
        u -= dataset.u.values.mean()

    def captured(u, _):
        u -= whole.u.values.mean()

    whole = reopen()
    task = tt.task(captured if is_captured else given, split="u", updates="u")
    task(whole.u, None if is_captured else whole)
    assert np.array_equal(whole.u, VALUES - VALUES.mean())


@pytest.fixture
def edited(tmp_path):
    """xarray has loaded it for a boundary condition, and keeps it inside its wrappers."""
    u = opener(tmp_path / "u", "zarr")().u
    u[0] = 0
    return u, np.vstack([np.zeros(10), VALUES[1:]])


@pytest.mark.parametrize("way", ["whole", "stencil", "tiles"])
def test_an_update_of_a_slice_reaches_one_that_was_edited(edited, way):
    @tt.task(split="u", updates="u", halo=int(way == "stencil"))
    def double(u):
        u[...] = 2 * u

    u, expected = edited
    if way == "tiles":
        double(tt.data(u[1:-1]).tiles((58, 10))[0, 0])
    else:
        double(u[1:-1])
    expected[1:-1] *= 2
    assert np.array_equal(u, expected)


def test_a_stencil_on_a_copy_leaves_one_that_was_edited(edited):
    u, expected = edited
    shifting("cpu")(other := u.copy())
    assert np.array_equal(u, expected) and np.array_equal(other, np.roll(expected, 1, 0) + 0.25)


def test_a_snapshot_of_one_that_was_edited_stays_as_it_was(edited):
    u, expected = edited
    snapshot = tt.data(u).get(keep=True)
    u += 1
    assert np.array_equal(snapshot, expected)


def test_a_tile_of_one_that_was_edited_is_a_copy(edited):
    u, expected = edited
    row = tt.task(lambda tile: tile[1])(tt.data(u).tiles((30, 10))[0, 0])
    u += 1
    assert np.array_equal(row, expected[1])


def test_a_loop_that_updates_it_resumes(reopen, tmp_path):
    def run(stop):
        u = reopen().u
        for step in tt.resumable(range(4), tmp_path / "saved", 0, {"u": u}):
            if step == stop:
                raise KeyError
            steps.append(step)
            shifting("cpu")(u)
        return u

    steps = []
    with pytest.raises(KeyError):
        run(2)
    assert np.array_equal(run(None), np.roll(VALUES, 4, 0) + 1)
    assert steps == [0, 1, 2, 3]


@pytest.mark.parametrize("part_bytes", [MiB], indirect=True)
@pytest.mark.parametrize("kind", ["uncached", "packed netCDF"])
def test_it_is_never_in_memory_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", MiB // 2)
    u, shift = opener(tmp_path / "u", kind, np.ones((8192, 1024)))().u, shifting("cpu")
    tracemalloc.start()
    try:
        with tt.Runtime(cpus=2):
            shift(u)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < u.nbytes / 2 and (u == 1.25).all()


@pytest.mark.parametrize("part_bytes", [80], indirect=True)
def test_no_room_for_its_copy(reopen, monkeypatch):
    def full(file, nbytes):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(system, "allocate", full)
    u = reopen().u
    with pytest.raises(tt.TrimtabError, match=r"could not write rows .*TMPDIR.*No space left"):
        shifting("cpu")(u)
    assert np.array_equal(u, VALUES)


@pytest.mark.parametrize("is_viewed_again", [False, True])
def test_updates_of_a_copy_on_write_map_are_kept(tmp_path, is_viewed_again):
    @tt.task(updates="x")
    def increment(x):
        x += 1

    np.zeros((512, 1024)).tofile(path := tmp_path / "zeros")
    mapped = np.memmap(path, "f8", "c", shape=(512, 1024))
    array = xr.DataArray(np.asarray(mapped).view(np.memmap) if is_viewed_again else mapped)
    tiles = tt.data(array).tiles((256, 1024))
    for row in range(2):
        increment.submit(tiles[row, 0]).result()
    assert (array == 1).all() and not np.fromfile(path).any()
