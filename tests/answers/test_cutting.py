"""What is named in `split` is cut in step, or the call is not cut."""

import collections
import datetime
import pathlib

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
import zarr
from answers import column_kinds, cutting
from cards import UNIT
from support import run, scratch, script
from torch.nn.utils import rnn

import trimtab as tt
from trimtab.values import split

pytestmark = pytest.mark.gpu
ROWS = 12
NUMBERS = np.arange(ROWS) * 3.0 + 5


@pytest.fixture(autouse=True)
def one_gpu(clean_cards):
    with tt.Runtime(gpus=1):
        yield


def crowd(rows):
    """No card holds more than half the rows."""
    scratch(100 * (rows > ROWS // 2), tt.device())


def reading(read, **options):
    def body(x, column):
        crowd(len(x))
        return x + x.new_tensor(list(read(column))[: len(x)])

    return tt.task(body, **{"split": ("x", "column"), "page": False} | options)


def assert_cut(column, read, **options):
    got = reading(read, on="gpu", **options)(torch.zeros(ROWS), column)
    assert got.tolist() == NUMBERS.tolist()


def assert_not_cut(column, read, reason):
    assert reading(read)(torch.zeros(ROWS), column).tolist() == NUMBERS.tolist()
    with pytest.raises(tt.DoesNotFit, match=f"It is not split, because .*{reason}"):
        reading(read, on="gpu")(torch.zeros(ROWS), column)


@pytest.mark.emulator
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_seeded_programs(first, tmp_path):
    for seed in range(first, first + 50):
        cutting.check(seed, tmp_path)


@pytest.mark.parametrize("name", column_kinds.CUT)
def test_kinds_that_are_cut(name, tmp_path):
    assert_cut(*column_kinds.CUT[name](NUMBERS, tmp_path / "file"))


@pytest.mark.parametrize("name", column_kinds.WHOLE)
def test_kinds_that_keep_a_call_whole(name, tmp_path):
    assert_not_cut(*column_kinds.WHOLE[name](NUMBERS, tmp_path / "file"), "column")


def test_an_iterator_is_not_shared_among_pieces():
    assert reading(list, page=True)(torch.zeros(ROWS), iter(NUMBERS)).tolist() == NUMBERS.tolist()
    with pytest.raises(tt.TrimtabError, match="iterator"):
        reading(list, on="gpu")(torch.zeros(ROWS), iter(NUMBERS))
    assert tt.task(lambda rows: list(rows), split="rows")(iter("abc")) == ["a", "b", "c"]
    count = tt.task(lambda rows: len(rows), split="rows", combine=lambda parts: parts)
    assert count({1, 2, 3}) == [3]


def test_a_call_that_cannot_be_cut_is_paged(caplog):
    @tt.task(split=("x", "ids"), on="gpu")
    def work(x, ids):
        parts = [torch.ones(len(x) * UNIT // 8, device=x.device) for _ in range(16)]  # 96 units
        return x + sum(part[0] for part in parts) + x.new_tensor(sorted(ids))

    assert work(torch.zeros(ROWS), set(NUMBERS)).tolist() == (NUMBERS + 16).tolist()
    assert "is paged" in caplog.text and "`ids`, a set, has no order" in caplog.text


@pytest.mark.parametrize(
    "single",
    [None, 3, "x" * ROWS, np.float32(1), torch.tensor(1.0), torch.float16, np.dtype("f4"), pd.NA],
    ids=repr,
)
def test_single_values_go_whole_to_each_piece(single):
    batch = {"rows": NUMBERS, "single": single, "settings": {"day": datetime.date.max}}
    batch["folder"] = pathlib.Path("data")
    assert_cut(batch, lambda batch: batch["rows"])


class TestPandas:
    @pytest.mark.parametrize(
        "index",
        [None, np.arange(ROWS)[::-1], np.arange(ROWS) * 0.5, [7] * ROWS, list("abcdefghijkl")],
    )
    def test_rows_go_by_position_and_keep_their_labels(self, index):
        @tt.task(split="frame", on="gpu", page=False, combine=pd.concat)
        def doubled(frame):
            crowd(len(frame))
            last = [frame["n"].iloc[i] for i in range(len(frame))]
            return frame.assign(twice=frame["n"] * 2, label=frame.index, last=last)

        frame = pd.DataFrame({"n": NUMBERS}, index)
        expected = frame.assign(twice=NUMBERS * 2, label=frame.index, last=NUMBERS)
        pd.testing.assert_frame_equal(doubled(frame), expected)

    def test_labels_that_a_method_takes_for_positions(self):
        class Rows:
            def __init__(self, series):
                self.series = series

            def at_position(self, position):
                return self.series[position]

        def read(series):
            return list(map(Rows(series).at_position, range(len(series))))

        assert_not_cut(pd.Series(NUMBERS), read, "for positions")

    def test_a_change_to_the_frame_reaches_the_caller(self):
        @tt.task(split=("x", "frame"), page=False)
        def label(x, frame):
            crowd(len(x))
            frame["twice"] = 2 * frame["n"].to_numpy()
            return x

        label(torch.zeros(ROWS), frame := pd.DataFrame({"n": NUMBERS}))
        assert frame["twice"].tolist() == (2 * NUMBERS).tolist()

    def test_a_result_names_the_way_to_join_it(self):
        with pytest.raises(tt.TrimtabError, match=r"is a Index.*a function of the list"):
            tt.task(lambda rows: rows * 2, split="rows")(pd.Index(NUMBERS))

    def test_a_list_of_frames_has_a_row_for_each(self):
        frames = [pd.DataFrame({"n": [n, 0]}) for n in NUMBERS]
        assert_cut(frames, lambda frames: [frame["n"].sum() for frame in frames])

    def test_a_pair_of_series_could_be_either(self):
        pair = pd.Series(NUMBERS), pd.Series(NUMBERS)
        assert_not_cut(pair, lambda pair: pair[0], "may be samples")
        assert tt.task(lambda pair: pair[0].tolist(), split="pair")(pair) == NUMBERS.tolist()
        assert tt.task(lambda pair: list(map(len, pair)), split="pair")(pair) == [ROWS] * 2


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("name", ["DataFrame", "DataArray", "Dataset", "csr", "hdf5", "zarr"])
def test_other_axes(name, axis, tmp_path):
    block = column_kinds.wide(NUMBERS).T
    column = {
        "DataFrame": lambda: pd.DataFrame(block),
        "DataArray": lambda: xr.DataArray(block),
        "Dataset": lambda: xr.Dataset({"a": (("c", "t"), block)}),
        "csr": lambda: scipy.sparse.csr_array(block),
        "hdf5": lambda: column_kinds.hdf5(block, tmp_path / "file"),
        "zarr": lambda: column_kinds.zarr_array(block, None),
    }[name]()

    def read(column):
        column = column["a"] if name == "Dataset" else column
        return np.asarray(column.toarray() if name == "csr" else column).sum(0)

    assert_cut(column, read, split={"x": 0, "column": axis})


def test_variables_that_differ_on_the_axis():
    mixed = xr.Dataset({"a": ("t", NUMBERS), "b": ("other", NUMBERS)})
    assert_not_cut(mixed, lambda d: (d.a.data + d.b.data) / 2, "lacks or repeats")


class TestFiles:
    def test_only_the_piece_is_read(self, tmp_path):
        with h5py.File(tmp_path / "file", "w") as file:
            huge = [
                file.create_dataset("a", (1 << 40, 4), "f4", chunks=(8, 4), fillvalue=3),
                zarr.create_array({}, shape=(1 << 40, 4), dtype="f4", chunks=(8, 4), fill_value=3),
            ]
            for whole in huge:
                whole[1001] = 5
                piece = split.cut(whole, 0, slice(1000, 1003))
                assert type(piece) is type(whole) and piece[:, 0].tolist() == [3, 5, 3]
                with pytest.raises((OSError, ValueError)):
                    piece[0] = 1

    def test_texts_and_records(self, tmp_path):
        words = [str(n) for n in NUMBERS]
        records = np.rec.fromarrays([NUMBERS, NUMBERS * 0], names="n,zero").view(np.ndarray)
        with h5py.File(tmp_path / "file", "w") as file:
            file["words"], file["records"] = words, records
            file["words"].attrs.update(unit="m", empty=h5py.Empty("f"))
            assert_cut(file["words"], lambda c: map(float, c.asstr()[:]))
            assert_cut(file["records"], lambda c: c.fields("n")[:])
            assert_not_cut(file, lambda file: file["records"]["n"], "File")
        for version in (2, 3):
            group = zarr.create_group({}, zarr_format=version, attributes={"of": [1, 2]})
            group.create_array("deep/words", shape=ROWS, dtype=str)[:] = words
            assert_cut(group["deep/words"], lambda c: map(float, c[:]))
        assert_not_cut(group, lambda group: map(float, group["deep/words"][:]), "Group")

    def test_an_attribute_with_rows(self, tmp_path):
        column = column_kinds.hdf5(NUMBERS * 0, tmp_path / "file")
        column.file.close()
        with h5py.File(tmp_path / "file", "r+") as file:
            file["group/rows"].attrs["times"] = NUMBERS
            assert_not_cut(file["group/rows"], lambda c: c.attrs["times"], "'times'")


def test_a_dataset_keeps_its_order_and_format():
    data = datasets.Dataset(pa.table({"n": NUMBERS[::-1]})).select(range(ROWS)[::-1])
    assert_cut(data.with_format("torch"), lambda data: data[:]["n"].tolist())


def test_a_sequence_is_indexed_as_its_rows_are():
    class Texts(collections.UserList):
        pass

    piece, rows = split.cut(Texts("abcdefgh"), 0, slice(0, 4)), Texts("abcd")
    for key in (-1, slice(None), slice(None, None, -1), slice(-9, 9, 2), slice(-9, -9, -1)):
        assert piece[key] == rows[key]
    with pytest.raises(IndexError):
        piece[4]


def test_a_tokenizers_encodings_are_cut_with_its_batch():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    encodings = words.encode_batch(["a" * int(n) for n in NUMBERS])
    batch = transformers.BatchEncoding({"ids": torch.zeros(ROWS, 1)}, encodings)
    assert_cut(batch, lambda b: [b.token_to_chars(i, 0).end for i in range(len(b["ids"]))])


@pytest.mark.parametrize("lengths", [[ROWS], [ROWS, 3]])
def test_a_packed_sequence_is_not_cut(lengths):
    @tt.task(split="packed", page=False)
    def last(packed):
        crowd(len(packed.data))
        return rnn.pad_packed_sequence(packed)[0].cumsum(0)

    packed = rnn.pack_sequence([torch.ones(length) for length in lengths])
    assert torch.equal(last(packed), rnn.pad_packed_sequence(packed)[0].cumsum(0))
    with pytest.raises(tt.DoesNotFit, match="pack them inside the task"):
        last.options(on="gpu")(packed)


class TestStructureOrSamples:
    A, B = torch.tensor(NUMBERS), torch.ones(ROWS, dtype=torch.float64)

    def task(self, parts, combine):
        def body(batch, other=None):
            a, b = parts(batch)
            crowd(len(a))
            return a * b if combine == "concat" else (a * b).sum()

        return tt.task(body, split=("batch", "other"), combine=combine, on="gpu", page=False)

    @pytest.mark.parametrize(
        ("batch", "parts", "combine"),
        [
            ([A, B], tuple, "concat"),
            ((A, B), tuple, "concat"),
            ({"x1": A, "x2": B}, dict.values, "concat"),
            ({"x": A, "y": B}, dict.values, "sum"),
            (cutting.Pair(A, B), tuple, "sum"),
            ((A, B.long()), tuple, "sum"),
        ],
    )
    def test_structures(self, batch, parts, combine):
        assert self.task(parts, combine)(batch).sum() == NUMBERS.sum()

    @pytest.mark.parametrize(
        ("batch", "parts", "combine"),
        [
            ((A, B), tuple, "sum"),
            ({0: A, 1: B}, dict.values, "sum"),
            ({"x1": A, "x2": B}, dict.values, "sum"),
            ([{"x": A}, {"x": B}], lambda batch: [each["x"] for each in batch], "concat"),
        ],
    )
    def test_either_unless_another_column_tells(self, batch, parts, combine):
        task = self.task(parts, combine)
        with pytest.raises(tt.DoesNotFit, match="may be samples"):
            task(batch)
        assert task(batch, torch.ones(ROWS)).sum() == NUMBERS.sum()

    def test_or_the_body_takes_it_apart(self):
        def unpacking(batch):
            a, b = batch
            crowd(len(a))
            return (a * b).sum()

        def naming(batch):
            crowd(len(batch["view1"]))
            return (batch["view1"] * batch["view2"]).sum()

        views = {"view1": self.A, "view2": self.B}
        wide = views | {"k" * n: self.B for n in range(1, 20)}
        for body, batch in [(unpacking, (self.A, self.B)), (naming, views), (naming, wide)]:
            task = tt.task(body, split="batch", combine="sum", on="gpu", page=False)
            assert task(batch) == NUMBERS.sum()


@pytest.mark.parametrize("name", ["deque", "array", "Series", "hdf5", "zarr"])
def test_an_updated_column_is_updated_itself(name, tmp_path):
    @tt.task(split=("x", "out"), updates="out", combine="sum")
    def fill(x, out):
        crowd(len(x))
        for i, value in enumerate(x.tolist()):
            (out.iloc if name == "Series" else out)[i] = value

    with h5py.File(tmp_path / "out", "w") as file:
        out = {"hdf5": file.create_dataset("out", ROWS, "f8"), "zarr": zarr.zeros(ROWS)}.get(name)
        out = column_kinds.CUT[name](NUMBERS * 0, None)[0] if out is None else out
        fill(torch.tensor(NUMBERS), out)
        assert list(np.asarray(out)) == list(NUMBERS)
        on_gpu = fill.options(on="gpu", page=False)
        if name in ("hdf5", "zarr"):
            on_gpu(torch.tensor(2 * NUMBERS), out)
            assert list(out[:]) == list(2 * NUMBERS)
        else:
            with pytest.raises(tt.TrimtabError):
                on_gpu(torch.tensor(NUMBERS), out)


def test_a_handles_column_is_cut():
    assert_cut(tt.data(collections.deque(NUMBERS)), list)


def test_no_library_is_imported_for_it(tmp_path):
    source = """
        import collections, sys, trimtab as tt
        total = tt.task(lambda a, b: sum(a) + len(b), split=("a", "b"), combine="sum")
        assert total(collections.deque([1, 2]), {3, 4}) == 5
        libraries = {"pandas", "pyarrow", "h5py", "zarr", "xarray", "datasets", "scipy", "torch"}
        assert libraries.isdisjoint(sys.modules)
    """
    run(script(tmp_path, source))
