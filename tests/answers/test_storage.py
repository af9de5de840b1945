"""Split arguments in HDF5, Zarr, xarray, pandas and JAX."""

import collections
import errno
import io
import os
import pickle
import re
import signal
import threading
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zarr
from support import scratch

import trimtab as tt
from trimtab.calls import streaming
from trimtab.devices import errors
from trimtab.values import files, reading

gpu = pytest.mark.gpu
VALUES = np.arange(600.0).reshape(60, 10)
ROW = VALUES[0].nbytes


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Of seven rows, which no chunk has."""
    monkeypatch.setattr(streaming, "PIECE_BYTES", 7 * ROW)
    monkeypatch.setattr(streaming, "_HALOS", 0)
    monkeypatch.setattr(reading, "BAND_BYTES", ROW)


@pytest.fixture(params=["hdf5", "zarr"])
def stored(request, tmp_path):
    if request.param == "zarr":
        yield zarr.create_array(tmp_path / "x", data=VALUES, chunks=(2, 10), shards=(4, 10))
        return
    with h5py.File(tmp_path / "x", "w") as file:
        yield file.create_dataset("x", data=VALUES, chunks=(4, 5), compression="gzip")


@pytest.fixture
def traffic(monkeypatch):
    """The reads and writes of files, in order."""
    found = []

    def spy(name):
        method = getattr(files.FileArray, name)

        def spying(file, axis, rows, *block):
            found.append((name, rows.start, rows.stop))
            return method(file, axis, rows, *block)

        monkeypatch.setattr(files.FileArray, name, spying)

    spy("read"), spy("write")
    return found


def double(x):
    x *= 2


def both(body, **options):
    task = tt.task(body, **{"split": "x", "updates": "x"} | options)
    task.variant("cuda")(body)
    return task


@pytest.mark.parametrize("halo", [0, 3])
@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=gpu)])
def test_each_chunk_is_read_once_and_written_once(stored, traffic, on, halo):
    both(double, on=on, halo=halo)(stored)
    assert np.array_equal(stored[...], 2 * VALUES)
    for verb in ("read", "write"):
        spans = sorted((start, stop) for name, start, stop in traffic if name == verb)
        assert [row for span in spans for row in range(*span)] == list(range(60))
        assert all(start % 4 == 0 for start, _ in spans)


def test_few_rows_are_held_at_once(stored, traffic):
    both(double, on="cpu", halo=1)(stored)
    changes = [(stop - start) * (1 if name == "read" else -1) for name, start, stop in traffic]
    assert np.cumsum(changes).max() <= 36


def test_the_next_rows_are_read_while_the_body_runs(stored, monkeypatch):
    read, ahead = files.FileArray.read, threading.Event()

    def reading_ahead(file, axis, rows):
        if rows.start >= 12:
            ahead.set()
        return read(file, axis, rows)

    monkeypatch.setattr(files.FileArray, "read", reading_ahead)
    assert all(tt.task(lambda x: [ahead.wait(30)] * x.shape[0], split="x")(stored))
    assert not [thread for thread in threading.enumerate() if "trimtab-read" in thread.name]


def test_a_reduction_gets_pieces_of_the_same_class(stored, caplog):
    def total(x):
        assert isinstance(x, type(stored)) and x.shape[0] <= 7
        return x.sum(axis=0) + (x * 0)[0]

    assert np.array_equal(tt.task(total, split="x", combine="sum")(stored), VALUES.sum(0))
    assert "the host is to hold only 7" in caplog.text


def test_what_is_read_from_a_file_is_a_copy(stored):
    def swap(x, y):
        old = x[...]
        x[...] = y
        y[...] = old

    tt.task(swap, split=("x", "y"), updates=("x", "y"))(stored, y := -VALUES)
    assert np.array_equal(y, VALUES) and np.array_equal(stored[...], -VALUES)


def test_a_body_that_takes_a_slice_for_a_view_is_refused(stored):
    def through_a_view(x):
        inner = x[:, 1:]
        inner += 1

    with pytest.raises(tt.TrimtabError, match="of a file it is a copy"):
        both(through_a_view, on="cpu")(stored)


def test_a_write_by_another_method_is_kept(stored):
    def direct(x):
        doubled = 2 * x[...]
        x.write_direct(doubled) if isinstance(x, h5py.Dataset) else x.set_basic_selection(
            (), doubled
        )

    both(direct, on="cpu")(stored)
    assert np.array_equal(stored[...], 2 * VALUES)


def test_a_file_that_is_only_read_cannot_be_written(stored):
    with pytest.raises((OSError, ValueError)):
        tt.task(double, split="x")(stored)
    assert np.array_equal(stored[...], VALUES)


def test_attributes(stored):
    def labelling(x):
        x.attrs["rows"] = x.shape[0]

    def scaling(x):
        x[...] *= x.attrs["rows"]

    tt.task(labelling, split="x", updates="x")(stored)
    tt.task(scaling, split="x", updates="x", halo=1)(stored)
    assert np.array_equal(stored[...], 60 * VALUES)
    with pytest.raises(tt.TrimtabError, match="more of `x` than its elements"):
        tt.task(labelling, split="x", updates="x", halo=1)(stored)


def test_a_file_that_is_opened_twice_is_one_array(stored):
    def body(x, y):
        x[...] += 1
        x[...] += y[...]

    is_zarr = isinstance(stored, zarr.Array)
    again = zarr.open_array(stored.store_path, mode="r") if is_zarr else stored.file["x"]
    tt.task(body, split=("y", "x"), updates="x")(y=again, x=stored)
    assert np.array_equal(stored[...], 2 * (VALUES + 1))

    def shifted(x, whole):
        x[...] += 1
        x[...] -= whole[0]

    tt.task(shifted, split="x", updates="x")(stored, again)
    assert not stored[0].any()


def test_stores_that_print_alike_are_two_arrays():
    class Remote(zarr.storage.WrapperStore):
        def __str__(self):
            return "remote"

    def add(x, y):
        x[...] += y[...]

    x, y = (zarr.create_array(Remote(zarr.storage.MemoryStore()), data=n * VALUES) for n in (1, 3))
    assert np.array_equal(tt.task(lambda x, y: y - x, split=("x", "y"))(x, y), 2 * VALUES)
    tt.task(add, split=("x", "y"), updates="x")(x, y)
    assert np.array_equal(x[...], 4 * VALUES) and np.array_equal(y[...], 3 * VALUES)


def test_a_piece_has_the_fill_value_and_attributes_in_any_encoding(tmp_path):
    def missing(x):
        assert x.shape[0] <= 7 and repr(dict(x.attrs)) == attributes
        return x[:, 0] == x.fillvalue

    with h5py.File(tmp_path / "file", "w") as file:
        x, ascii = (
            file.create_dataset("x", (60, 10), "f8", fillvalue=-999),
            h5py.string_dtype("ascii"),
        )
        x.attrs.create("unit", b"\xb0C", dtype=ascii)
        x.attrs.create("units", [b"K", "°C".encode()], dtype=ascii)
        x.attrs.update(none=h5py.Empty("f4"), text="°C", texts=["a", "é"])
        attributes = repr(dict(x.attrs))
        assert tt.task(missing, split="x")(x).all()


def test_a_piece_of_a_zarr_array_can_be_pickled():
    task = tt.task(lambda x: pickle.loads(pickle.dumps(x))[...], split="x")
    assert np.array_equal(task(zarr.create_array({}, data=VALUES)), VALUES)


@gpu
def test_submit_map_and_estimate(stored):
    task, handle = both(double, on="gpu"), tt.data(stored)
    assert task.estimate(stored).device.startswith("cuda")
    assert task.estimate(stored).how == "pieces"
    assert task.estimate(tt.data(stored).tiles(4)[0, 0]).how == "whole"
    task.submit(handle)
    assert list(task.map([handle, handle])) == [None, None]
    assert np.array_equal(handle.get()[...], 8 * VALUES)


@gpu
def test_an_updated_file_that_is_returned_is_up_to_date(stored):
    assert np.array_equal(both(lambda x: x.mul_(2), on="gpu")(stored), 2 * VALUES)


def test_a_variable_with_dimension_scales(tmp_path, traffic):
    with h5py.File(tmp_path / "file", "w") as file:
        file["x"], file["t"] = VALUES, np.arange(60)
        file["t"].make_scale()
        file["x"].dims[0].attach_scale(file["t"])
        both(double, on="cpu")(file["x"])
        assert np.array_equal(file["x"], 2 * VALUES) and len(traffic) > 10


class TestWhatPiecesCannotDo:
    """Such a call runs whole, on the file itself."""

    @pytest.mark.parametrize("halo", [0, 1])
    def test_seeding(self, stored, traffic, halo):
        def noise(x):
            np.random.seed(1)
            x[...] += np.random.rand(*x.shape)

        tt.task(noise, split="x", updates="x", halo=halo)(stored)
        assert np.array_equal(stored[...], VALUES + np.random.RandomState(1).rand(60, 10))
        assert all(name == "read" and stop - start < 60 for name, start, stop in traffic)

    @gpu
    @pytest.mark.parametrize("variant", [False, True])
    def test_seeding_on_a_card(self, stored, variant):
        def noise(x, t):
            torch.manual_seed(1)
            drawn = torch.rand(len(t), 10, dtype=t.dtype) + t.cpu()[:, None]
            x[...] += drawn.to(x.device) if variant else drawn.numpy()

        options = {"split": ("x", "t"), "updates": "x", "on": "gpu"}
        (both if variant else tt.task)(noise, **options)(stored, torch.zeros(60).double())
        drawn = torch.rand(60, 10, dtype=torch.double, generator=torch.Generator().manual_seed(1))
        assert np.array_equal(stored[...], VALUES + drawn.numpy())

    def test_seeding_after_rows_were_written_is_an_error(self, stored):
        def late(x):
            if x[0, 0] > 200:
                np.random.seed(1)
            x[...] += np.random.rand()

        with pytest.raises(tt.TrimtabError, match=r"(?s)updated already.*Rows 0:20 of `x`"):
            tt.task(late, split="x", updates="x")(stored)

    def test_an_error_after_starting_again_claims_no_old_rows(self, monkeypatch):
        def failing(x):
            np.random.seed(1)
            x += 1 + np.random.rand()
            assert len(x) < 60

        monkeypatch.setattr(streaming, "most_rows", lambda *_: 7)
        with pytest.raises(AssertionError) as caught:
            tt.task(failing, split="x", updates="x", halo=1)(x := VALUES.copy())
        assert (x > VALUES).all() and "No row" not in str(getattr(caught.value, "__notes__", ""))

    def test_making_a_generator(self, stored):
        def noise(x):
            x[...] = np.random.default_rng(1).random(x.shape)

        tt.task(noise, split="x", updates="x")(stored)
        assert np.array_equal(stored[...], np.random.default_rng(1).random((60, 10)))

    def test_using_rows_that_are_not_split(self, stored):
        def fill(x, y):
            x[...] = y

        tt.task(fill, split="x", updates="x")(stored, -VALUES)
        assert np.array_equal(stored[...], -VALUES)

    @pytest.mark.parametrize("updates", [(), "x"])
    def test_changing_a_frame(self, stored, updates):
        def note(x, frame):
            frame["first"] = x[:, 0].tolist()

        frame = pd.DataFrame(index=list(map(str, range(60))))
        both(note, split=("x", "frame"), updates=updates)(stored, frame)
        assert np.array_equal(frame["first"], VALUES[:, 0])

    def test_changing_labels(self, tmp_path):
        def rename(x):
            x += 1
            x.name = "new"

        np.save(tmp_path / "x.npy", VALUES)
        x = xr.DataArray(np.load(tmp_path / "x.npy", "r+"))
        tt.task(rename, split="x", updates="x")(x)
        assert x.name == "new" and np.array_equal(x, VALUES + 1)

    def test_a_periodic_call_is_refused(self, stored):
        def note(x, frame):
            frame["first"] = 1

        task = tt.task(note, split=("x", "frame"), halo=1, periodic=True)
        with pytest.raises(tt.TrimtabError, match="changes `frame`"):
            task(stored, pd.DataFrame(index=list(map(str, range(60)))))


def test_a_small_file_is_updated_itself(stored, monkeypatch):
    def body(x):
        x += 1
        x[...] += stored[...]

    monkeypatch.setattr(streaming, "PIECE_BYTES", VALUES.nbytes)
    tt.task(body, split="x", updates="x")(stored)
    assert np.array_equal(stored[...], 2 * (VALUES + 1))


class TestFailures:
    def test_read_only(self, tmp_path):
        with h5py.File(tmp_path / "h5", "w") as file:
            file["x"] = VALUES
        zarr.create_array(tmp_path / "zarr", data=VALUES)
        np.save(tmp_path / "x.npy", VALUES)
        with h5py.File(tmp_path / "h5") as file:
            mapped = np.load(tmp_path / "x.npy", "r")
            for x in (file["x"], zarr.open_array(tmp_path / "zarr", mode="r"), mapped):
                with pytest.raises(tt.TrimtabError, match=r"`x`.*read-only.*No row of it"):
                    both(double, halo=1)(x)

    def test_closed(self, tmp_path):
        with h5py.File(tmp_path / "h5", "w") as file:
            x = file.create_dataset("x", data=VALUES)
        with pytest.raises(tt.TrimtabError, match=r"`x` from a closed file\. No row"):
            both(double)(x)

    def test_closed_midway(self, tmp_path):
        file = h5py.File(tmp_path / "h5", "w")

        def closing(x):
            x *= 2
            if x[0, 0] == 2 * VALUES[14, 0]:
                file.close()

        with pytest.raises(tt.TrimtabError, match=r"has been closed\. Rows 0:14 of `x` were"):
            both(closing, on="cpu")(file.create_dataset("x", data=VALUES))
        with h5py.File(tmp_path / "h5") as again:
            assert np.array_equal(again["x"], np.r_[2 * VALUES[:14], VALUES[14:]])

    @pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=gpu)])
    def test_a_full_zarr_store(self, on):
        class Full(collections.UserDict):
            room = 1000

            def __setitem__(self, key, value):
                if self.room <= 0:
                    raise OSError(errno.ENOSPC, "No space left on device")
                self.room -= 1
                super().__setitem__(key, value)

        entries = Full()
        x = zarr.create_array(zarr.storage.MemoryStore(entries), data=VALUES, chunks=(4, 10))
        entries.room = 6
        with pytest.raises(tt.TrimtabError, match=r"could not write rows.*No space") as caught:
            both(double, on=on)(x)
        assert isinstance(caught.value.__cause__, OSError)
        written, rest = str(caught.value).split("Rows ")[1].split(" of `x` were written, and ")
        state = np.zeros(60)
        for text, mark in [(written, 2), (rest.split(" may be partly")[0], np.nan)]:
            for span in text.split(", "):
                state[slice(*map(int, span.split(":")))] = mark
        assert np.array_equal(x[...][state == 2], 2 * VALUES[state == 2])
        assert np.array_equal(x[...][state == 0], VALUES[state == 0])

    def test_a_full_disk_under_hdf5(self):
        class Full(io.BytesIO):
            limit = 1 << 30

            def write(self, data):
                if self.tell() + len(data) > self.limit:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return super().write(data)

        with h5py.File(disk := Full(), "w") as file:
            x = file.create_dataset("x", VALUES.shape, "f8", chunks=(7, 10), fillvalue=1)
            x[0] = 1
            file.flush()
            disk.limit = len(disk.getvalue()) + 15 * ROW
            with pytest.raises(
                tt.TrimtabError, match=r"No space.*Rows 0:21 .* 21:28 may be partly"
            ):
                both(double, on="cpu")(x)
            disk.limit = 1 << 30

    def test_a_full_disk_under_a_memmap(self, tmp_path, monkeypatch, caplog):
        x = np.memmap(tmp_path / "x", "f8", "w+", shape=(1 << 10, 1 << 8))
        full = SimpleNamespace(f_blocks=1 << 20, f_bfree=1, f_frsize=4096)
        monkeypatch.setattr(os, "statvfs", lambda path: full)
        with pytest.raises(tt.TrimtabError, match=r"`x`, but the disk .* short of room.*No row"):
            both(double, halo=1, on="cpu")(x)
        both(lambda x: x.fill(1), on="cpu")(x)
        assert "short of room" in caplog.text
        x.flush()
        both(double, halo=1, on="cpu")(x)  # It has its space now.
        assert (x == 2).all()

    def test_a_damaged_chunk(self, tmp_path):
        x = zarr.create_array(tmp_path / "x", data=VALUES, chunks=(7, 10))
        (tmp_path / "x" / "c" / "2" / "0").write_bytes(b"damaged")
        with pytest.raises(tt.TrimtabError, match=r"could not read rows 14:21.*Rows 0:14 of `x`"):
            both(double, on="cpu")(x)

    def test_ctrl_c(self, stored, caplog):
        interrupted = threading.Event()

        def interrupting(x):
            x *= 2
            if x[0, 0] == 2 * VALUES[14, 0]:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(30)

        with tt.Runtime():
            with pytest.raises(KeyboardInterrupt):
                both(interrupting, on="cpu")(stored)
            interrupted.set()
        written = int(
            re.search(r"was cancelled\. Rows 0:(\d+) of `x` were written", caplog.text)[1]
        )
        assert np.array_equal(stored[...], np.r_[2 * VALUES[:written], VALUES[written:]])

    def test_the_bodys_own_error_keeps_its_type(self, stored):
        def failing(x):
            x *= 1 // int(x[0, 0] < 100)

        with pytest.raises(ZeroDivisionError, match="Rows 0:12 of `x` were written; the others"):
            both(failing, on="cpu")(stored)


class TestXarray:
    @pytest.fixture
    def labelled(self):
        coords = {"t": np.arange(60) * 0.5, "c": list("abcdefghij"), "height": 2}
        return xr.DataArray(VALUES.copy(), coords, ("t", "c"), "x", {"unit": "K"})

    @pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
    def test_a_file_is_streamed_and_its_results_joined(self, labelled, chunks, tmp_path):
        def body(x):
            assert len(x) <= 9
            return x.rolling(t=3, center=True).mean() * x.t

        labelled = labelled.drop_vars("c")
        encoding = {"x": {"chunks": (4, 10)}}
        labelled.to_dataset().to_zarr(tmp_path / "x", encoding=encoding, consolidated=False)
        lazy = xr.open_zarr(tmp_path / "x", chunks=chunks, consolidated=False).x
        expected = labelled.rolling(t=3, center=True).mean() * labelled.t
        xr.testing.assert_identical(tt.task(body, split="x", halo=1)(lazy), expected)
        assert not lazy.variable._in_memory

    @pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=gpu)])
    def test_a_memmap_is_updated(self, labelled, on, tmp_path):
        np.save(tmp_path / "x.npy", VALUES)
        both(double, on=on)(labelled.copy(data=np.load(tmp_path / "x.npy", "r+")))
        assert np.array_equal(np.load(tmp_path / "x.npy"), 2 * VALUES)

    def test_new_values_are_an_update(self, labelled):
        def rolling(x):
            x.values = x.roll(t=1).values

        tt.task(rolling, split="x", updates="x", halo=1, periodic=True)(labelled)
        assert np.array_equal(labelled, np.roll(VALUES, 1, 0))

    @gpu
    def test_a_variant_does_not_cost_a_result_its_labels(self, labelled):
        xr.testing.assert_identical(both(lambda x: x * 2, updates=())(labelled), labelled * 2)

    def test_a_view_of_it_keeps_the_call_whole(self, labelled):
        def body(x, first):
            x += 1
            x -= first.values.copy()

        tt.task(body, split="x", updates="x")(labelled, labelled[0])
        assert np.array_equal(labelled, VALUES - VALUES[0])


def cut(body, *arguments, **options):
    """A call that no card holds more than seven rows of."""

    def crowded(marks, rows):
        scratch(100 * (len(marks) > 7), tt.device())
        return body(marks, rows)

    task = tt.task(crowded, **{"split": ("marks", "rows"), "on": "gpu", "page": False} | options)
    return task(torch.arange(60), *arguments)


@gpu
class TestPandas:
    @pytest.mark.parametrize(
        "index", [None, range(-14, 46), range(59, -1, -1), [0, 1] * 30, list(map(str, range(60)))]
    )
    def test_labels_are_kept(self, index):
        frame = pd.DataFrame(
            {"n": VALUES[:, 0], "k": pd.Categorical(["a"] * 30 + ["b"] * 30)}, index
        )
        doubled, column = cut(lambda _, f: (f.assign(m=f.n * 2), f.k), frame)
        pd.testing.assert_frame_equal(doubled, frame.assign(m=frame.n * 2))
        pd.testing.assert_series_equal(column, frame.k)

    def test_labels_that_may_be_values_are_not_renumbered(self):
        def body(marks, _):
            return pd.DataFrame({"n": 1}, pd.RangeIndex(len(marks), name="step"))

        with pytest.raises(tt.TrimtabError, match="either positions or values"):
            cut(body, None)

    def test_a_new_frame_counts_on(self):
        frame = cut(lambda marks, _: pd.DataFrame({"n": marks.tolist()}), None)
        pd.testing.assert_frame_equal(frame, pd.DataFrame({"n": range(60)}))

    @pytest.mark.parametrize(
        ("make", "words"),
        [(pd.get_dummies, "different labels"), (lambda s: s.astype("category"), "differing types")],
    )
    def test_columns_that_depend_on_the_rows_are_refused(self, make, words):
        with pytest.raises(tt.TrimtabError, match=words):
            cut(lambda marks, _: make(pd.Series(marks.tolist())), None)


def out_of_memory(module, name, base, text):
    return type(name, (base,), {"__module__": module})(text)


CUPY = [
    ("cupy.cuda.memory", "OutOfMemoryError", MemoryError, "Out of memory allocating 8,192 bytes"),
    (
        "cupy_backends.cuda.api.runtime",
        "CUDARuntimeError",
        RuntimeError,
        "cudaErrorMemoryAllocation: out of memory",
    ),
]


class TestJaxAndCupy:
    @pytest.mark.parametrize("axis", [0, 1])
    @pytest.mark.parametrize("periodic", [False, True])
    def test_a_call_is_cut_when_jax_runs_out(self, axis, periodic):
        def body(x):
            jnp.zeros(1 << 42 if x.shape[axis] > 8 else 1).block_until_ready()
            return {"y": jnp.roll(x, periodic * 1, axis) * 2}

        task = tt.task(body, split={"x": axis}, halo=periodic * 1, periodic=periodic)
        y = task(jnp.asarray(VALUES))["y"]
        assert isinstance(y, jax.Array)
        assert np.array_equal(y, np.roll(VALUES, periodic * 1, axis) * 2)

    @pytest.mark.parametrize("error", CUPY)
    def test_or_when_cupy_does(self, error):
        def body(x):
            if len(x) > 8:
                raise out_of_memory(*error)
            return x.sum(0)

        assert np.array_equal(tt.task(body, split="x", combine="sum")(VALUES), VALUES.sum(0))
        assert errors.is_gpu_out_of_memory(out_of_memory(*error))
        assert not errors.is_host_out_of_memory(out_of_memory(*error))

    def test_a_quota_is_no_lack_of_memory(self):
        quota = out_of_memory("grpc._channel", "RpcError", RuntimeError, "RESOURCE_EXHAUSTED")
        assert not errors.is_gpu_out_of_memory(quota)
