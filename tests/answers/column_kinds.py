"""Each kind of column that a split argument may hold, with a way to read it that is usual for it.

A maker takes the rows' numbers and a path that is free. It gives the column, and its reader.
"""

import array
import collections
import collections.abc

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
import torch
import xarray as xr
import zarr


class Lines(collections.abc.Sequence):
    """It takes no slices."""

    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, position):
        return self.numbers[position.__index__()]


class Examples(torch.utils.data.Dataset):
    def __init__(self, numbers):
        self.targets = list(numbers)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, position):
        return {"label": self.targets[position]}


class Holder:
    def __init__(self, numbers):
        self.numbers = list(numbers)


class Scaled(list):
    """Its unit is no row."""

    unit = 1


class Tagged(dict):
    pass


def floats(items):
    return [float(item) for item in items]


def by_position(column):
    return [float(column[i]) for i in range(len(column))]


def labels(examples):
    return floats(example["label"] for example in torch.utils.data.DataLoader(examples))


def hdf5(numbers, path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/rows", data=numbers, **options).attrs["unit"] = 2.0
    return h5py.File(path)["group/rows"]


def zarr_array(numbers, path, **options):
    return zarr.create_array({}, data=numbers, attributes={"unit": 2.0}, **options)


def in_place(column):
    """What is read from a file is the reader's to change."""
    block = column[...]
    block *= column.attrs["unit"]
    return floats(block.reshape(len(block), -1).sum(1) / 2)


def scaled(numbers):
    column = Scaled(numbers / 4)
    column.unit = 4
    return column


def tagged(numbers):
    batch = Tagged(ones=[1] * len(numbers))
    batch.tags = numbers.tolist()
    return batch


def shuffled(numbers):
    return np.random.default_rng(len(numbers)).permutation(len(numbers))


def texts(numbers):
    return [f"row {i}" for i in range(len(numbers))]


def wide(numbers):
    return np.stack([numbers - 1, np.ones_like(numbers)], 1)


def sums(matrix):
    return floats(np.asarray(matrix.sum(1)).ravel())


def kind(make, read=floats):
    return lambda numbers, path: (make(numbers), read)


#: A call is cut if it holds only these.
CUT = {
    "list": kind(np.ndarray.tolist),
    "tuple": kind(lambda v: tuple(v.tolist())),
    "list subclass": kind(scaled, lambda c: [item * c.unit for item in c]),
    "records": kind(lambda v: [{"n": n} for n in v.tolist()], lambda c: [r["n"] for r in c]),
    "deque": kind(collections.deque),
    "array": kind(lambda v: array.array("d", v), lambda c: c.tolist()),
    "bytearray": kind(lambda v: bytearray(v.astype("u1"))),
    "memoryview": kind(lambda v: memoryview(v.copy()), lambda c: c.tolist()),
    "UserList": kind(lambda v: collections.UserList(v.tolist()), lambda c: c.data),
    "Sequence": kind(Lines),
    "keys": kind(lambda v: dict.fromkeys(enumerate(v)).keys(), lambda c: [n for _, n in c]),
    "values": kind(lambda v: dict(enumerate(v)).values()),
    "items": kind(lambda v: dict(enumerate(v)).items(), lambda c: [n for _, n in c]),
    "Series": kind(lambda v: pd.Series(v, texts(v)), lambda c: floats(c.to_numpy())),
    "Index": kind(pd.Index),
    "MultiIndex": kind(lambda v: pd.MultiIndex.from_arrays([v, v]), lambda c: [a for a, _ in c]),
    "Categorical": kind(pd.Categorical),
    "nullable": kind(lambda v: pd.array(v, "Float64")),
    "DataFrame": kind(lambda v: pd.DataFrame(wide(v), texts(v)), lambda c: floats(c.sum(axis=1))),
    "DataArray": kind(lambda v: xr.DataArray(wide(v), dims=("t", "c")), lambda c: c.sum("c").data),
    "coordinate": kind(lambda v: xr.DataArray(v * 0, {"t": v}), lambda c: c.t.data),
    "xarray Dataset": kind(
        lambda v: xr.Dataset({"a": ("t", v), "b": 1}), lambda c: (c.a * c.b).data
    ),
    "arrow": kind(pa.array, lambda c: c.to_pylist()),
    "arrow chunks": kind(lambda v: pa.chunked_array([v[:1], v[1:]]), lambda c: c.to_pylist()),
    "arrow lists": kind(lambda v: pa.array(v[:, None].tolist()), lambda c: c.values.to_pylist()),
    "Table": kind(lambda v: pa.table({"a": v}), lambda c: c["a"].to_pylist()),
    "RecordBatch": kind(
        lambda v: pa.record_batch({"a": pa.FixedSizeListArray.from_arrays(pa.array(v), 1)}),
        lambda c: c["a"].values.to_pylist(),
    ),
    "csr": kind(lambda v: scipy.sparse.csr_array(wide(v)), sums),
    "csc": kind(lambda v: scipy.sparse.csc_matrix(wide(v)), sums),
    "dok": kind(lambda v: scipy.sparse.dok_array(wide(v)), sums),
    "hdf5": lambda v, path: (hdf5(v, path), by_position),
    "hdf5 chunks": lambda v, path: (hdf5(wide(v), path, chunks=(2, 1)), in_place),
    "zarr": lambda v, path: (zarr_array(wide(v), path), in_place),
    "TensorDataset": kind(
        lambda v: torch.utils.data.TensorDataset(torch.tensor(v)), lambda c: c.tensors[0].tolist()
    ),
    "Subset": kind(
        lambda v: torch.utils.data.Subset(Lines(v[::-1]), range(len(v))[::-1]), by_position
    ),
    "torch Dataset": kind(Examples, labels),
    "datasets": kind(
        lambda v: datasets.Dataset(pa.table({"a": v}), fingerprint="0"), lambda c: floats(c["a"])
    ),
    "datasets Column": kind(lambda v: datasets.Dataset(pa.table({"a": v}), fingerprint="0")["a"]),
}
#: These are cut unless the body may take their labels for positions.
NUMBERED = {
    "default index": kind(pd.Series),
    "shuffled index": kind(lambda v: pd.Series(v, shuffled(v)), lambda c: floats(c.iloc[:])),
    "labels": kind(lambda v: pd.Series(0, v), lambda c: floats(c.index)),
}
#: With one of these, a call runs whole.
WHOLE = {
    "labels as positions": kind(pd.Series, by_position),
    "aligned": kind(pd.Series, lambda c: floats((c * pd.Series(np.ones(len(c)))).dropna())),
    "longer Series": kind(lambda v: pd.Series([*v, 0.0]), lambda c: floats(c)[:-1]),
    "longer deque": kind(lambda v: collections.deque([0.0, *v]), lambda c: floats(c)[1:]),
    "set": kind(lambda v: set(enumerate(v)), lambda c: [n for _, n in sorted(c)]),
    "frozenset": kind(lambda v: frozenset(enumerate(v)), lambda c: [n for _, n in sorted(c)]),
    "bytes": kind(lambda v: bytes(v.astype("u1"))),
    "holder": kind(Holder, lambda c: c.numbers),
    "function": kind(lambda v: v.tolist, lambda c: c()),
    "Dataset's attribute": kind(Examples, lambda c: c.targets),
    "dict's attribute": kind(tagged, lambda c: c.tags),
    "by number": kind(lambda v: dict(enumerate(v)), lambda c: floats(c.values())),
    "by name": kind(
        lambda v: {"k" * (i + 1): n for i, n in enumerate(v)}, lambda c: floats(c.values())
    ),
    "scalar tensors": kind(lambda v: list(torch.tensor(v))),
    "square list": kind(lambda v: list(np.diag(v)), lambda c: [float(row.sum()) for row in c]),
    "square deque": kind(
        lambda v: collections.deque(np.diag(v)), lambda c: floats(sum(c, np.zeros(1)))
    ),
    "coo": kind(lambda v: scipy.sparse.coo_matrix(wide(v)), sums),
}
