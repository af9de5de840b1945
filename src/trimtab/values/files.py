"""Arrays that are read and written by slices: those of HDF5, Zarr and xarray.

They are known by the names of their classes, so no library is imported before the program has.
"""

import functools
import io
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from trimtab.errors import TrimtabError
from trimtab.units import brief
from trimtab.values import lazy, mapping, tree

#: HDF5's links between a dataset and its dimension scales, as in every netCDF-4 file.
SCALES = frozenset({"DIMENSION_LIST", "REFERENCE_LIST"})
#: Methods of NumPy's arrays that change nothing.
_READING = frozenset(
    {"all", "any", "argmax", "argmin", "clip", "copy", "cumsum", "max", "mean", "min", "prod"}
    | {"round", "std", "sum", "var"}
)


class FileError(TrimtabError):
    """Some elements could not be read or written."""


class FileArray:
    """Stands for such an array in a call, so that it is sized and placed as NumPy's are."""

    #: What keeps it from a "cuda" variant, as words for a message.
    obstacle: str | None = None
    #: The NumPy array that holds its elements, if they are not in a file.
    memory: Any = None
    flags = SimpleNamespace(writeable=True)

    def __init__(self, node: Any) -> None:
        self.node = node
        self.shape: tuple[int, ...] = tuple(node.shape or ())
        self.dtype: np.dtype[Any] = node.dtype
        self.ndim = len(self.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def can_stream(self) -> bool:
        return bool(self.ndim and self.nbytes) and self.dtype.kind in "biufc"

    def identity(self) -> object:
        """Equal for two objects that are the same array of one file."""
        return id(self.node)

    def overlaps(self, other: "FileArray") -> bool:
        return self.identity() == other.identity()

    def is_held_by(self, node: Any) -> bool:
        """Whether `node`, which is no such array itself, has its elements."""
        return False

    def chunk_rows(self, axis: int) -> int:
        """The rows that are stored together, and so are best read and written together."""
        raise NotImplementedError

    def why_read_only(self) -> str | None:
        raise NotImplementedError

    def read(self, axis: int, rows: slice) -> Any:
        """As a NumPy array, which is new unless it has `memory`."""
        return self.node[index(axis, rows)]

    def write(self, axis: int, rows: slice, block: Any) -> None:
        self.store(index(axis, rows), block)

    def store(self, key: Any, values: Any) -> None:
        self.node[key] = values
        self.flush()

    def flush(self) -> None:
        """Or a full disk would show only as the file is closed."""

    def piece(self, block: Any, axis: int, rows: Any, *, writable: bool) -> Any:
        """An object of its own class in memory, with `block` for the elements of those rows.

        NumPy's array would not do, since it has other methods, and its slices are views.
        """
        raise NotImplementedError

    def for_body(self, piece: Any) -> Any:
        """`piece`, with arithmetic, so that one body serves arrays and files."""
        return piece

    def elements(self, piece: Any) -> Any:
        return piece[...]

    def metadata(self, piece: Any) -> str:
        """Differs once a body has changed more of `piece` than its elements."""
        return repr((piece.shape, dict(piece.attrs)))


class _Hdf5(FileArray):
    def identity(self) -> object:
        return self.node.id

    def chunk_rows(self, axis: int) -> int:
        return int(self.node.chunks[axis]) if self.node.chunks else 1

    def why_read_only(self) -> str | None:
        file = self.node.file
        return f"{file.filename} is open read-only; use mode 'r+'" if file.mode == "r" else None

    def flush(self) -> None:
        if self.node.id.valid:
            self.node.flush()

    def piece(self, block: Any, axis: int, rows: Any, *, writable: bool) -> Any:
        h5py, node, image = sys.modules["h5py"], self.node, io.BytesIO()
        name = node.name or "rows"
        chunks = _chunks(node.chunks, block.shape) if node.chunks and block.size else None
        with h5py.File(image, "w", libver="latest") as file:
            fill = node.fillvalue if node.dtype.kind in "biufcS" else None
            piece = file.create_dataset(
                name, block.shape, node.dtype, chunks=chunks, fillvalue=fill
            )
            piece[...] = block
            for key in node.attrs.keys() - SCALES:
                value, dtype = _encoded(node.attrs[key]), node.attrs.get_id(key).dtype
                piece.attrs.create(key, value, dtype=dtype)
        # A write to a copy must fail, and not be lost.
        return h5py.File(image, "r+" if writable else "r")[name]

    def for_body(self, piece: Any) -> Any:
        cls: Any = type(piece)
        return _with_arithmetic(cls)(piece.id)


class _Zarr(FileArray):
    def identity(self) -> object:
        # Stores in memory compare equal by their contents, and unrelated ones may print alike.
        store = self.node.store
        place = id(getattr(store, "_store_dict", store))
        is_local = isinstance(store, sys.modules["zarr"].storage.LocalStore)
        return (store.root / self.node.path).resolve() if is_local else (place, self.node.path)

    def overlaps(self, other: FileArray) -> bool:
        is_alike = type(other) is _Zarr and str(self.node.store_path) == str(other.node.store_path)
        return is_alike or super().overlaps(other)

    def chunk_rows(self, axis: int) -> int:
        return int((self.node.shards or self.node.chunks)[axis])

    def why_read_only(self) -> str | None:
        node = self.node
        return f"{node.store_path} is open read-only; use mode 'r+'" if node.read_only else None

    def piece(self, block: Any, axis: int, rows: Any, *, writable: bool) -> Any:
        zarr, node, entries = sys.modules["zarr"], self.node, dict[str, Any]()
        piece = zarr.create_array(
            zarr.storage.MemoryStore(entries),
            name=node.path or None,
            shape=block.shape,
            dtype=node.metadata.dtype,
            chunks=_chunks(node.chunks, block.shape),
            compressors=None,
            fill_value=node.fill_value,
            attributes=dict(node.attrs),
            zarr_format=node.metadata.zarr_format,
            config={"write_empty_chunks": True},  # Or -0.0 could be taken for the fill value.
        )
        piece[...] = block
        if writable:
            return piece
        store = zarr.storage.MemoryStore(entries, read_only=True)
        return zarr.open_array(store, path=node.path, mode="r")

    def for_body(self, piece: Any) -> Any:
        cls: Any = type(piece)
        return _with_arithmetic(cls)(piece._async_array)


class _Labelled(FileArray):
    """xarray's `DataArray`."""

    def __init__(self, node: Any) -> None:
        super().__init__(node)
        self._data = node.variable._data  # Its public `data` would load it.
        self.memory = lazy.memory_of(node.variable)

    def overlaps(self, other: FileArray) -> bool:
        is_alike = type(other) is _Labelled and self._shares(other._data, other.memory)
        return is_alike or super().overlaps(other)

    def is_held_by(self, node: Any) -> bool:
        # A `Dataset` keeps its arrays as `Variable` objects.
        is_variable = isinstance(node, type(self.node.variable))
        return is_variable and self._shares(node._data, lazy.memory_of(node))

    def _shares(self, data: Any, memory: Any) -> bool:
        if self.memory is None or memory is None:
            return data is self._data
        return bool(np.may_share_memory(self.memory, memory))

    @property
    def can_stream(self) -> bool:
        # Other arrays inside it, such as those with units, would lose something in NumPy's.
        is_known = type(self._data).__module__.partition(".")[0] in ("xarray", "dask")
        return super().can_stream and (is_known or self.memory is not None)

    def chunk_rows(self, axis: int) -> int:
        if self.node.chunks:
            return int(self.node.chunks[axis][0])
        preferred = self.node.encoding.get("preferred_chunks", {}) if self.memory is None else {}
        return int(preferred.get(self.node.dims[axis], 1))

    def why_read_only(self) -> str | None:
        is_writable = self.memory is None or self.memory.flags.writeable
        return None if is_writable else "its array is read-only"

    def read(self, axis: int, rows: slice) -> Any:
        block = self.node.variable[index(axis, rows)].to_numpy()
        is_view = self.memory is None and lazy.is_loaded(self.node.variable)
        return np.array(block) if is_view else block

    def store(self, key: Any, values: Any) -> None:
        if self.can_stream:
            lazy.make_writable(self.node.variable, list(map(self.chunk_rows, range(self.ndim))))
        super().store(key, values)

    def flush(self) -> None:
        mapping.forget_pages(lazy.memory_of(self.node.variable))

    def piece(self, block: Any, axis: int, rows: Any, *, writable: bool) -> Any:
        node, dimension = self.node, self.node.dims[axis]
        # Only the coordinates are indexed, since rows that wrap around would be gathered again.
        labels = node.coords.to_dataset().isel({dimension: rows}, missing_dims="ignore").coords
        piece = type(node)(block, labels, node.dims, node.name, dict(node.attrs))
        piece.encoding = node.encoding
        return piece

    def elements(self, piece: Any) -> Any:
        return piece.to_numpy()

    def metadata(self, piece: Any) -> str:
        labels = {name: variable.to_numpy() for name, variable in piece.coords.variables.items()}
        return repr((piece.shape, piece.dtype, piece.name, piece.attrs, labels))


_FORMATS: dict[str, type[FileArray]] = {
    "h5py.Dataset": _Hdf5,
    "zarr.Array": _Zarr,
    "xarray.DataArray": _Labelled,
}


def of(node: Any) -> FileArray | None:
    """None for any other object, a subclass included, and for a file that is closed."""
    cls = _FORMATS.get(tree.short_name(tree.base_names(node)[0]))
    if cls is None or is_closed(node) or (cls is _Zarr and not hasattr(node, "metadata")):
        return None
    return cls(node)


def memory_of(node: Any) -> Any:
    """The NumPy array inside a `DataArray`, or None."""
    file = of(node)
    return None if file is None else file.memory


def unshared(node: Any) -> Any:
    """A true copy of a `DataArray` whose `deepcopy` would share its memory, or else `node`."""
    if isinstance(of(node), _Labelled) and lazy.has_false_copies(node.variable):
        return node.copy(data=np.array(node.variable[...].to_numpy()))
    return node


def is_closed(node: Any) -> bool:
    """Only HDF5 tells. Zarr and xarray open their files again."""
    return tree.short_name(tree.base_names(node)[0]) == "h5py.Dataset" and not node.id.valid


def why_failed(node: Any, cause: Exception) -> str:
    why = "its file has been closed" if is_closed(node) else brief(str(cause))
    return why.rstrip(".") or type(cause).__name__


def is_labelled(file: FileArray) -> bool:
    return isinstance(file, _Labelled)


def is_lazy(file: FileArray) -> bool:
    return is_labelled(file) and file.memory is None


def index(axis: int, rows: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (rows,)


def has_lost_update(piece: Any, before: Any) -> bool:
    """Whether a body only changed slices of it, as if they were views."""
    slices = list(piece._slices or ()) if isinstance(piece, _Arithmetic) else []
    is_same = functools.partial(np.array_equal, equal_nan=True)
    return any(not is_same(piece[key], read) for key, read in slices) and is_same(piece, before)


def watch_slices(piece: Any) -> None:
    if isinstance(piece, _Arithmetic):
        piece._slices = []


class _Arithmetic(np.lib.mixins.NDArrayOperatorsMixin):
    """What a NumPy array can do, and one in a file raises an error for, such as `x += 1`."""

    #: If it is watched, and until it is first written: what has been read from it, with the keys.
    _slices: list[tuple[Any, Any]] | None = None

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        if targets:
            options["out"] = tuple(map(_loaded, targets))
        if method == "at" and isinstance(inputs[0], _Arithmetic):
            return NotImplemented
        result = getattr(ufunc, method)(*map(_loaded, inputs), **options)
        for target, values in zip(targets, options.get("out", ()), strict=True):
            if target is not values:
                target[...] = values
        return targets[0] if len(targets) == 1 else result

    def __getattr__(self, name: str) -> Any:
        if name not in _READING:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(_loaded(self), name)


def _loaded(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _Arithmetic) else value


@functools.cache
def _with_arithmetic(base: Any) -> Callable[[Any], Any]:
    def getitem(self: Any, key: Any, **options: Any) -> Any:
        read = base.__getitem__(self, key, **options)
        if self._slices is not None and isinstance(read, np.ndarray):
            self._slices.append((key, read))
        return read

    def setitem(self: Any, key: Any, value: Any) -> None:
        self._slices, value = None, _loaded(value)
        _check_length(self.shape, key, value)
        base.__setitem__(self, key, value)

    def reduce(self: Any, protocol: int) -> Any:
        return base, (self._async_array if hasattr(self, "_async_array") else self.id,)

    # The library's class comes first, so all that it can do stays as it is.
    members = {"__getitem__": getitem, "__setitem__": setitem, "__reduce_ex__": reduce}
    return type(base.__name__, (base, _Arithmetic), members)


def _check_length(shape: tuple[int, ...], key: Any, value: Any) -> None:
    """Zarr would take the first rows of an array that is too long, in every piece."""
    keys = key if type(key) is tuple else (key,)
    if isinstance(value, np.ndarray) and all(k is ... or type(k) is slice for k in keys):
        shape = np.broadcast_to(0, shape)[key].shape
        if any(a > max(b, 1) for a, b in zip(value.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"could not broadcast shape {value.shape} into shape {shape}")


def _encoded(value: Any) -> Any:
    """An HDF5 attribute's texts as they are stored. Many are not the ASCII that they claim."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return np.frompyfunc(_encoded, 1, 1)(value)
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _chunks(chunks: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(max(1, min(pair)) for pair in zip(chunks, shape, strict=True))
