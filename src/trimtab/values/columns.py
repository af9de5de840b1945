"""The kinds of column other than arrays and lists, and how to take some rows of each.

They are known by the names of their classes, so no library is imported before the program has.
"""

import functools
import operator
import sys
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from trimtab.errors import UsageError
from trimtab.values import files, tree
from trimtab.values.usage import Usage

#: What `Window` offers, and so what a class's own version of need not be feared.
_PROTOCOL = frozenset({"index", "count"})
#: An index of these kinds may be looked up by position, and in the whole that may even work.
_NUMERIC_LABELS = frozenset({"integer", "floating", "mixed-integer", "mixed-integer-float"})
#: Ways to look up a label, or to make a new index from 0, which pandas would align with the old.
_BY_LABEL = frozenset(
    {"loc", "at", "get", "xs", "reindex", "reset_index", "Series", "DataFrame"}
    | {"from_dict", "from_records", "json_normalize", "get_dummies", "merge", "to_pandas"}
    | {"concat", "join", "align", "combine_first"}
)


class Kind(NamedTuple):
    #: Given a column, an axis that it has, and some rows.
    take: Callable[[Any, int, slice], Any]
    shape: Callable[[Any], tuple[int, ...]] = lambda node: (len(node),)
    #: Why a piece would not behave as those rows of the whole do, as words that follow its name.
    obstacle: Callable[[Any, int, Usage], str | None] = lambda node, axis, usage: None
    #: Its items, if they are Python objects that it holds, and so may be arrays.
    items: Callable[[Any], Any] | None = None
    #: Given a piece that is a copy, makes a test of whether it has been changed since.
    watch: Callable[[Any], Callable[[], bool]] | None = None
    #: Given pieces in order and an axis, concatenates them. The rest is for results that have this.
    join: Callable[[Sequence[Any], int], Any] | None = None
    #: Given a result, an axis, and the first row of its piece: the result as part of the whole.
    place: Callable[[Any, int, int], Any] = lambda node, axis, start: node
    #: Waits until a result has been computed, so that its errors are its own run's.
    wait: Callable[[Any], object] | None = None


def kind_of(node: Any) -> Kind | None:
    cls: Any = type(node)
    return _kind(cls, tree.base_names(node))


def joinable(node: Any, kind: str) -> Kind | None:
    """Its kind, if it is a result that can be concatenated with others of its class."""
    found = kind_of(node) if kind is tree.OPAQUE else None
    return found if found is not None and found.join is not None else None


def wait(results: Iterable[Any]) -> None:
    for node in results:
        if (kind := kind_of(node)) is not None and kind.wait is not None:
            kind.wait(node)


def watch(pieces: Iterable[Any]) -> list[Callable[[], bool]]:
    """A change to the whole reaches the caller, and one to such a piece would be lost."""
    kinds = ((piece, kind_of(piece)) for piece in pieces)
    return [kind.watch(piece) for piece, kind in kinds if kind and kind.watch]


def axis_of(shape: tuple[int, ...], axis: int) -> int | None:
    """Like a list, a column with one dimension is cut along that, whatever the arrays' axis."""
    if len(shape) == 1:
        return 0
    return axis % len(shape) if -len(shape) <= axis < len(shape) else None


@functools.lru_cache(maxsize=4096)
def _kind(cls: Any, names: tuple[str, ...]) -> Kind | None:
    short = list(map(tree.short_name, names))
    if kind := _EXACT.get(short[0]):
        return kind
    if kind := next((_INHERITED[name] for name in short if name in _INHERITED), None):
        return kind
    is_dataset = "torch.Dataset" in short and not hasattr(cls, "__iter__")
    is_indexed = hasattr(cls, "__len__") and (is_dataset or issubclass(cls, Sequence))
    return _SEQUENCE if is_indexed else None


class Window(Sequence[Any]):
    """Some rows of a sequence, which are fetched only when they are asked for."""

    def __init__(self, whole: Any, axis: int, rows: slice) -> None:
        self._whole, self._positions = whole, range(len(whole))[rows]

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Any]:
        return (self._whole[position] for position in self._positions)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            span = self._positions[key] or range(0)
            stop = None if span.stop < 0 else span.stop
            return self._whole[span.start : stop : None if span.step == 1 else span.step]
        if isinstance(key, list):
            return self._whole[[self._positions[each] for each in key]]
        return self._whole[self._positions[key]]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a piece of a split sequence has its items, but no `{name}`; pass a list or arrays"
        )


def _why_no_window(node: Any, axis: int, usage: Usage) -> str | None:
    if hasattr(node, "__array__"):
        return "converts itself to an array, which a piece of it could not"
    own = {name for name in dir(node) if not name.endswith("__")} - _PROTOCOL
    if used := sorted(own & usage.names):
        return f"has `{used[0]}`, which the body may use, and a piece would have only its items"
    return None


def _slice(node: Any, axis: int, rows: slice) -> Any:
    return node[(slice(None),) * axis + (rows,)] if axis else node[rows]


def _some(items: Any, rows: slice) -> Iterator[Any]:
    return islice(items, rows.start, rows.stop)


def _labelled(node: Any, axis: int, rows: slice) -> Any:
    piece = _slice(node.iloc, axis, rows).copy()  # Before pandas 3, some writes reach the whole.
    if rows.start and _counts_from_zero(labels := piece.axes[axis]):
        # Or they would be taken for labels that the body has made.
        return piece.set_axis(
            sys.modules["pandas"].Index(labels.array, name=labels.name), axis=axis
        )
    return piece


def _counts_from_zero(labels: Any) -> bool:
    return type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)


def _renumbered(node: Any, axis: int, start: int) -> Any:
    """A new frame's labels count from 0 in each piece, where the whole's would count on."""
    if not (start and _counts_from_zero(labels := node.axes[axis])):
        return node
    if labels.name is not None:  # `set_index` makes such a range from a column of 0, 1, 2.
        raise UsageError(
            f"a piece returned labels named {labels.name!r} that count from 0, and may be either"
            " positions or values; call set_index() or rename_axis() on the task's result instead"
        )
    return node.set_axis(labels + start, axis=axis)


def _join_labelled(parts: Sequence[Any], axis: int) -> Any:
    """`concat` would fill in missing columns, and turn differing types into objects."""
    first = parts[0]
    for part in parts[1:]:
        if first.ndim > 1 and not part.axes[1 - axis].equals(first.axes[1 - axis]):
            raise UsageError(
                "the pieces returned frames with different labels off the split axis; reindex them"
                " inside the task"
            )
        for ours, theirs in () if axis else zip(_dtypes(first), _dtypes(part), strict=True):
            if ours != theirs and not {ours.kind, theirs.kind} <= set("iufc"):
                raise UsageError(
                    f"the pieces returned columns of differing types, {ours!r} and {theirs!r};"
                    " give them one with astype() inside the task"
                )
    return sys.modules["pandas"].concat(parts, axis=axis)


def _dtypes(node: Any) -> list[Any]:
    return list(node.dtypes) if node.ndim > 1 else [node.dtype]


def _join_xarray(parts: Sequence[Any], axis: int) -> Any:
    if any(part.dims != parts[0].dims for part in parts):
        raise UsageError("the pieces returned DataArrays with different dimensions")
    try:
        return sys.modules["xarray"].concat(
            parts, parts[0].dims[axis], coords="minimal", compat="equals", join="exact"
        )
    except ValueError as error:
        raise UsageError(f"the pieces returned different coordinates: {error}") from error


def _join_jax(parts: Sequence[Any], axis: int) -> Any:
    return sys.modules["jax"].numpy.concatenate(parts, axis).block_until_ready()


def _watch_labelled(piece: Any) -> Callable[[], bool]:
    before = piece.copy()
    return lambda: not piece.equals(before)


def _watch_bytes(piece: Any) -> Callable[[], bool]:
    before = bytes(piece)
    return lambda: bytes(piece) != before


def _watch_items(piece: Any) -> Callable[[], bool]:
    before = list(piece)
    return lambda: len(piece) != len(before) or any(map(operator.is_not, piece, before))


def _watch_variables(piece: Any) -> Callable[[], bool]:
    """Their elements are views."""
    return _watch_items(piece.variables.values())


def _why_no_labels(node: Any, axis: int, usage: Usage) -> str | None:
    """A piece keeps its labels, so they no longer count from 0 as its positions do."""
    if node.axes[axis].get_level_values(0).inferred_type not in _NUMERIC_LABELS:
        return None
    if used := sorted(_BY_LABEL & usage.names):
        how = f"uses `{used[0]}`"
    elif usage.subscripts:
        how = "has a subscript"
    else:
        return None
    return (
        f"has numbers for labels, and the body {how} that may take them for positions, which in a"
        " piece they are not; pass its .to_numpy() or .tolist()"
    )


def _variables_shape(dataset: Any) -> tuple[int, ...]:
    return tuple(_widest(dataset).shape) if dataset.data_vars else ()


def _widest(dataset: Any) -> Any:
    return max(dataset.data_vars.values(), key=operator.attrgetter("ndim"))


def _why_no_dimension(dataset: Any, axis: int, usage: Usage) -> str | None:
    """An xarray `Dataset` has no order of dimensions, so its variables must agree on one."""
    dimension = _widest(dataset).dims[axis]
    for variable in dataset.data_vars.values():
        if variable.dims and variable.dims.count(dimension) != 1:
            return f"has the variable {variable.name!r}, which lacks or repeats {dimension!r}"
        if variable.ndim > 1 and variable.dims[axis : axis + 1] != (dimension,):
            return f"has the variable {variable.name!r}, with {dimension!r} on another axis"
    return None


def _why_repeated(node: Any, axis: int, usage: Usage) -> str | None:
    return "has that dimension twice" if node.dims.count(node.dims[axis]) > 1 else None


def _arrow(node: Any, axis: int, rows: slice) -> Any:
    return _rebased(node[rows])


def _rebased(node: Any) -> Any:
    """A slice of a list array still has all of the whole's `values`, until it is copied."""
    arrow = sys.modules["pyarrow"]
    if isinstance(node, arrow.Table | arrow.RecordBatch):
        columns = list(map(_rebased, node.columns))
        return type(node).from_arrays(columns, schema=node.schema) if columns else node
    if not getattr(node.type, "storage_type", node.type).num_fields:
        return node
    if isinstance(node, arrow.ChunkedArray):
        return arrow.chunked_array(list(map(_rebased, node.chunks)), node.type)
    return arrow.concat_arrays([node])


def _why_only_rows(node: Any, axis: int, usage: Usage) -> str | None:
    return "can be cut only along axis 0" if axis else None


def _why_no_slices(node: Any, axis: int, usage: Usage) -> str | None:
    is_sliced = node.format in ("csr", "csc", "lil", "dok")
    return None if is_sliced else f"is in {node.format} format; pass its .tocsr()"


def _stored(node: Any, axis: int, rows: slice) -> Any:
    file = files.of(node)
    assert file is not None
    return file.piece(file.read(axis, rows), axis, rows, writable=False)


def _why_no_hdf5(node: Any, axis: int, usage: Usage) -> str | None:
    h5py = sys.modules["h5py"]
    uses_scales = files.SCALES & {*node.attrs} and {"dims", "attrs"} & usage.names
    if h5py.check_ref_dtype(node.dtype) or uses_scales:
        return "refers to other objects in its file"
    if used := sorted({"file", "parent"} & usage.names):
        return f"has `{used[0]}`, which the body may use, and a piece is not in that file"
    return _why_attributes(node, axis, usage)


def _why_no_zarr(node: Any, axis: int, usage: Usage) -> str | None:
    if not hasattr(node, "metadata"):
        return "is from a Zarr older than 3"
    return _why_attributes(node, axis, usage)


def _why_attributes(node: Any, axis: int, usage: Usage) -> str | None:
    for name, value in node.attrs.items() if "attrs" in usage.names else ():
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None)
        if node.shape[axis] in (shape or ()):
            return f"has the attribute {name!r}, which may have an item for each row"
    return None


def _examples(node: Any, axis: int, rows: slice) -> Any:
    """Of a Hugging Face `Dataset`, or of one of its columns."""
    if hasattr(node, "column_name"):
        return type(node)(_examples(node.source, axis, rows), node.column_name)
    return node.select(range(len(node))[rows])


def _why_no_examples(node: Any, axis: int, usage: Usage) -> str | None:
    while hasattr(node, "column_name"):
        node = node.source
    return "has a search index, which a piece would lack" if node.list_indexes() else None


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(node.shape or ())


def _itself(node: Any) -> Any:
    return node


_SEQUENCE = Kind(Window, obstacle=_why_no_window)
_KEYS = Kind(lambda node, _, rows: dict.fromkeys(_some(node, rows)).keys())
_VALUES = Kind(lambda node, _, rows: dict(enumerate(_some(node, rows))).values(), items=_itself)
_ITEMS = Kind(lambda node, _, rows: dict(_some(node, rows)).items(), items=_itself)
_PANDAS = Kind(
    _labelled, _shape, _why_no_labels, watch=_watch_labelled, join=_join_labelled, place=_renumbered
)
_XARRAY = Kind(lambda node, axis, rows: node.isel({node.dims[axis]: rows}), _shape, _why_repeated)

#: A subclass of one of these may hold more than a slice would keep.
_EXACT = {
    "builtins.bytearray": Kind(_slice, watch=_watch_bytes),
    "array.array": Kind(_slice, watch=_watch_bytes),
    "collections.deque": Kind(
        lambda node, _, rows: deque(_some(node, rows), node.maxlen),
        items=_itself,
        watch=_watch_items,
    ),
    "collections.UserList": Kind(
        lambda node, _, rows: UserList(node.data[rows]), items=_itself, watch=_watch_items
    ),
    "builtins.memoryview": Kind(_slice, _shape, _why_only_rows),
    "torch.TensorDataset": Kind(lambda node, _, rows: type(node)(*node[rows])),
    "torch.Subset": Kind(lambda node, _, rows: type(node)(node.dataset, node.indices[rows])),
    "h5py.Dataset": Kind(_stored, _shape, _why_no_hdf5),
    "zarr.Array": Kind(_stored, _shape, _why_no_zarr),
    "datasets.Dataset": Kind(_examples, obstacle=_why_no_examples),
    "datasets.Column": Kind(_examples, obstacle=_why_no_examples),
}
#: These libraries see to their own subclasses.
_INHERITED = {
    "builtins.dict_keys": _KEYS,
    "builtins.dict_values": _VALUES,
    "builtins.dict_items": _ITEMS,
    "pandas.Series": _PANDAS,
    "pandas.DataFrame": _PANDAS,
    "pandas.Index": Kind(_slice),
    "pandas.ExtensionArray": Kind(_slice),
    "jax.Array": Kind(_slice, _shape, join=_join_jax, wait=lambda node: node.block_until_ready()),
    "xarray.DataArray": _XARRAY._replace(join=_join_xarray),
    "xarray.Variable": _XARRAY,
    "xarray.Dataset": Kind(
        lambda node, axis, rows: node.isel({_widest(node).dims[axis]: rows}),
        _variables_shape,
        _why_no_dimension,
        watch=_watch_variables,
    ),
    "pyarrow.Array": Kind(_arrow),
    "pyarrow.ChunkedArray": Kind(_arrow),
    "pyarrow.Table": Kind(_arrow, _shape, _why_only_rows),
    "pyarrow.RecordBatch": Kind(_arrow, _shape, _why_only_rows),
    "scipy._spbase": Kind(_slice, _shape, _why_no_slices),
}
