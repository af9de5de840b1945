"""Which values are state, and which attributes of other libraries' classes hold it.

Classes are known by name, so that none of these libraries is imported.
"""

import enum
import functools
import io
import sys
import types
import weakref
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import PurePath
from typing import Any, Final

import numpy as np

from trimtab.checkpoints.arrays import Unsupported
from trimtab.values import tree

MODULE: Final = "torch.nn.modules.module.Module"
OPTIMIZER: Final = "torch.optim.optimizer.Optimizer"
PARAMETER: Final = "torch.nn.parameter.Parameter"
SCALER: Final = "torch.amp.grad_scaler.GradScaler"
ACCELERATOR: Final = "accelerate.accelerator.Accelerator"
LOADER: Final = "torch.utils.data.dataloader.DataLoader"
LOADER_ITERATOR: Final = "torch.utils.data.dataloader._BaseDataLoaderIter"
ACCELERATE_LOADER: Final = "accelerate.data_loader.DataLoaderAdapter"
NODES_LOADER: Final = "torchdata.nodes.loader.Loader"
NODES_ITERATOR: Final = "torchdata.nodes.loader.LoaderIterator"
STREAM: Final = "datasets.iterable_dataset.IterableDataset"
FRAME: Final = "pandas.core.generic.NDFrame"
DATASET: Final = "torch.utils.data.dataset.Dataset"
ITERABLE_DATASET: Final = "torch.utils.data.dataset.IterableDataset"
LOADERS: Final = frozenset({LOADER, ACCELERATE_LOADER, NODES_LOADER, STREAM})
DATA: Final = LOADERS | {DATASET, "torch.utils.data.sampler.Sampler"}

#: The dicts in which a module keeps the attributes that `state_dict` goes through.
REGISTRIES: Final = ("_parameters", "_buffers", "_modules")
#: The hooks that change what a module computes.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_CONSTANTS = (*tree.SCALAR_TYPES, np.generic, enum.Enum, range, PurePath, date, timedelta)
#: Their objects belong to one process or one machine, or never change.
_INERT_PACKAGES = (
    *("_thread", "threading", "_queue", "queue", "multiprocessing", "concurrent", "asyncio"),
    *("socket", "subprocess", "logging", "warnings", "inspect", "tqdm", "trimtab", "pyarrow"),
    *("torch.cuda", "torch.distributed", "torch._C._distributed_c10d", "torch.device"),
    *("torch.amp.grad_scaler", "accelerate.state", "datasets.arrow_dataset", "datasets.table"),
)
_FILE_PACKAGES = ("h5py", "lmdb", "mmap", "sqlite3", "tarfile", "zarr", "zipfile")
#: Wrappers whose own attributes say how far they have set themselves up in this process.
_WRAPPER_PACKAGES = ("torch.nn.parallel", "torch.distributed", "torch._dynamo", "torch.jit")


def _only(*names: str) -> Callable[[str], bool]:
    return frozenset(names).__contains__


def _all_but(*names: str) -> Callable[[str], bool]:
    return lambda name: name not in names


def _not_bookkeeping(name: str) -> bool:
    return not (name.startswith("_") and name.endswith(_BOOKKEEPING))


_BOOKKEEPING = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called", "_full_backward_hook")
#: Whether an attribute may be state, by class. `loaders.py` takes care of the loaders' iterators.
_FILTERS: dict[str, Callable[[str], bool]] = {
    MODULE: _not_bookkeeping,
    OPTIMIZER: _not_bookkeeping,
    "torch.nn.modules.rnn.RNNBase": _all_but("_flat_weights", "_flat_weight_refs"),
    "lightning.pytorch.core.module.LightningModule": _all_but("_trainer", "_fabric"),
    "pytorch_lightning.core.module.LightningModule": _all_but("_trainer", "_fabric"),
    "transformers.modeling_utils.PreTrainedModel": _all_but("_output_capturing_hooks_installed"),
    LOADER: _all_but(
        "_iterator",
        "_IterableDataset_len_called",
        "next_iter_state",
        "_initial_iter_for_state_dict",
    ),
    LOADER_ITERATOR: _only("_dataset", "_index_sampler"),
    ACCELERATOR: _only("step"),
    ACCELERATE_LOADER: _all_but("dl_state_dict"),
    NODES_LOADER: _only("root"),
    "torchdata.nodes.base_node.BaseNode": lambda name: name[0] != "_" or name == "_started",
    STREAM: _only("_epoch", "_ex_iterable"),
    "datasets.iterable_dataset._BaseExamplesIterable": _only(
        "ex_iterable", "ex_iterables", "generator"
    ),
}


def attributes(obj: Any) -> dict[str, Any]:
    """Those that may be state, apart from a module's `REGISTRIES`."""
    found = dict(tree.attributes(obj))  # Another thread may be changing it.
    cls: Any = type(obj)
    return {name: found[name] for name in _state_names(cls, tree.base_names(obj), tuple(found))}


@functools.lru_cache(maxsize=4096)
def _state_names(cls: Any, bases: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    if MODULE in bases:
        if cls.__module__.startswith(_WRAPPER_PACKAGES):
            return []
        names = tuple(name for name in names if name not in REGISTRIES)
    names = tuple(n for n in names if isinstance(n, str) and not n.startswith("_trimtab"))
    filters = [_FILTERS[base] for base in bases if base in _FILTERS]
    return [name for name in names if all(f(name) for f in filters)]


def count_hooks(module: Any) -> int:
    """Without those that a library adds by itself whenever it needs them."""
    found = [hook for name in _HOOKS if (d := vars(module).get(name)) for hook in d.values()]
    packages = (str(getattr(hook, "__module__", "")).partition(".")[0] for hook in found)
    return sum(package not in ("transformers", "trimtab") for package in packages)


def is_a(obj: Any, *names: str) -> bool:
    return not set(names).isdisjoint(tree.base_names(obj))


def is_constant(value: Any) -> bool:
    """It cannot change, and `==` compares it."""
    cls: Any = type(value)
    if cls in tree.SCALAR_TYPES:
        return True
    if issubclass(cls, tuple | frozenset):
        return tree.only_scalars(value)
    return issubclass(cls, _CONSTANTS) or tree.base_names(value)[0] == "torch.dtype"


def is_plain_array(value: Any) -> bool:
    """A dense array or tensor that a checkpoint can hold."""
    if tree.kind_of(value) is not tree.TENSOR:
        return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
    from trimtab.checkpoints import tensors

    try:
        tensors.check(value)
    except Unsupported:
        return False
    return not value.is_sparse


def is_standard(value: Any) -> bool:
    """Of a class from Python's own library."""
    package = str(type(value).__module__).partition(".")[0]
    return package in sys.stdlib_module_names and package != "__main__"


def is_inert(value: Any) -> bool:
    """A lock, a log, a device or the like: no part of what the program computes."""
    cls: Any = type(value)
    if _is_inert_class(cls, tree.base_names(value)):
        return True
    if issubclass(cls, io.IOBase):
        return cls not in (io.BytesIO, io.StringIO) and (value.closed or not value.readable())
    return False


def is_file(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return issubclass(type(value), io.IOBase) or package in _FILE_PACKAGES


def is_out_of_scope(value: Any) -> bool:
    """What a helper refers to, but does not own."""
    return is_inert(value) or is_a(value, MODULE, OPTIMIZER)


def runs_a_thread(obj: Any) -> bool:
    """Its attributes are the thread's, as in a background writer of logs."""
    kinds = "threading.Thread", "socket.socket", "multiprocessing.process.BaseProcess"
    return any(is_a(value, *kinds) for value in tree.attributes(obj).values())


@functools.lru_cache(maxsize=4096)
def _is_inert_class(cls: Any, bases: tuple[str, ...]) -> bool:
    if issubclass(cls, (types.ModuleType, weakref.ref, *weakref.ProxyTypes, types.FrameType)):
        return True
    if MODULE in bases or OPTIMIZER in bases or not DATA.isdisjoint(bases):
        return False
    prefixes = tuple(f"{package}." for package in _INERT_PACKAGES)
    return issubclass(cls, type | types.CodeType) or any(
        f"{b}.".startswith(prefixes) for b in bases
    )
