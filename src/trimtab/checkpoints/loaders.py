"""The positions of data loaders, which their `state_dict` and `load_state_dict` get wrong for us.

Those are made to go on with a pass. Between passes they do harm: torchdata's `state_dict` starts a
pass, which draws random numbers, and after loading, the next pass starts where the last one ended.
So a loader's epoch and generators are saved as attributes, and its position only if the program is
in the middle of a pass of its own. A resumable loop's pass is replayed instead.
"""

import gc
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trimtab.checkpoints.libraries import (
    ACCELERATE_LOADER,
    ITERABLE_DATASET,
    LOADER,
    LOADER_ITERATOR,
    LOADERS,
    NODES_ITERATOR,
    NODES_LOADER,
    STREAM,
    is_a,
    is_constant,
)
from trimtab.values import tree

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader"
_TORCH = ("torch.", "torchdata.")
_LIBRARIES = (*_TORCH, "accelerate.", "datasets.")
#: Loading a position in the middle of these gives other items.
_INEXACT = (
    ACCELERATE_LOADER,
    "torch.utils.data.sampler.RandomSampler",
    "torch.utils.data.sampler.SubsetRandomSampler",
    "torch.utils.data.sampler.WeightedRandomSampler",
    "datasets.iterable_dataset.BufferShuffledExamplesIterable",
)


class _Once(dict[str, Any]):
    """A position for datasets, which would start every later pass of the epoch there too."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key == "examples_iterable":
            self.clear()
        return value


class _Fetcher:
    """Stands in a loader's iterator for what makes a batch from its indices."""

    def __init__(self, fetcher: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
        self._fetcher, self._around = fetcher, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        return self._around(partial(self._fetcher.fetch, indices))


def is_loader(obj: Any) -> bool:
    return is_a(obj, *LOADERS)


def is_known(obj: Any) -> bool:
    """A loader whose `state_dict`, if it has one, is its library's."""
    method = getattr(type(obj), "state_dict", None)
    return is_loader(obj) and (method is None or method.__module__.startswith(_LIBRARIES))


def makers(sources: list[Any], candidates: Iterable[Any]) -> list[Any]:
    """The loaders whose iterators are among `sources`, as in `enumerate(loader)`.

    An iterator refers to its loader's sampler, but not to the loader and its generator.
    """
    samplers = {id(each._index_sampler) for each in sources if is_a(each, LOADER_ITERATOR)}
    found = {id(c): c for c in candidates if is_a(c, LOADER) and id(c._index_sampler) in samplers}
    iterators = [each for each in sources if is_a(each, NODES_ITERATOR)]
    return [*found.values(), *(each.loader for each in iterators)]


def parts_of(obj: Any) -> list[Any]:
    """What a loader iterates over by itself. Its own position stands for theirs."""
    if is_a(obj, ACCELERATE_LOADER):
        return [obj.base_dataloader, *parts_of(obj.base_dataloader)]
    return [obj.dataset, obj.sampler, obj.batch_sampler] if is_a(obj, LOADER) else []


def is_under_way(obj: Any) -> bool:
    """Whether the program holds an unfinished iterator over it, or has a restored one to take."""
    if is_a(obj, _STATEFUL):
        if obj._iterator is None or obj._iterator._finished:
            return False
        if obj._initial_iter_for_state_dict:
            return bool(obj._iterator._num_yielded)
        return has_other_holders(vars(obj), "_iterator")
    if is_a(obj, LOADER):
        name = "sampler" if obj.batch_sampler is None else "batch_sampler"
        if obj._iterator is not None:
            return has_other_holders(vars(obj), "_iterator") and _is_unfinished(obj._iterator)
        # Each iterator refers to it, and so does the survey that is asking.
        if not has_other_holders(vars(obj), name, besides=not is_constant(vars(obj)[name])):
            return False
        holders = gc.get_referrers(vars(obj)[name])
        holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
        return any(is_a(each, LOADER_ITERATOR) and _is_unfinished(each) for each in holders)
    if is_a(obj, NODES_LOADER):
        return obj._it is not None and has_other_holders(vars(obj), "_it")
    if is_a(obj, STREAM) and type(start := obj._starting_state_dict) is _Once and start:
        return True
    owner: Any = next((vars(c) for c in type(obj).__mro__ if "__iter__" in vars(c)), {})
    # Each generator refers to its function, which spares most saves a search of the whole heap.
    if not (
        inspect.isgeneratorfunction(owner.get("__iter__")) and has_other_holders(owner, "__iter__")
    ):
        return False
    code = owner["__iter__"].__code__
    return any(
        type(each) is types.GeneratorType and each.gi_code is code and each.gi_suspended
        for each in gc.get_referrers(obj)
    )


def has_other_holders(holder: Any, key: str, besides: int = 0) -> bool:
    """Whether anything refers to `holder[key]` but `holder`, and `besides` others."""
    alone = {key: object()}
    return sys.getrefcount(holder[key]) > sys.getrefcount(alone[key]) + besides


def position(loader: Any, *, under_way: bool, is_replayed: bool) -> dict[str, Any]:
    """What its attributes do not tell."""
    # The program has itself loaded a position, for a pass that is yet to start.
    saved: dict[str, Any] = {"loaded": True} if vars(loader).get(_next_start(loader)) else {}
    if saved and is_a(loader, STREAM) and type(loader._starting_state_dict) is dict:
        saved["loaded"] = loader._starting_state_dict
    if is_replayed:
        return saved
    if is_a(loader, NODES_LOADER):
        return (
            {} if loader._it is None else {"state": loader.state_dict(), "resting": not under_way}
        )
    if is_a(loader, LOADER) and loader._iterator is not None:
        saved["persistent"] = bool(loader.persistent_workers)
        saved["primed"] = getattr(loader, "_initial_iter_for_state_dict", False)
    if under_way and is_a(loader, STREAM):
        pending = type(start := loader._starting_state_dict) is _Once and dict(start)
        saved["state"] = pending or loader.state_dict()
    elif under_way and is_a(getattr(loader, "base_dataloader", loader), _STATEFUL):
        saved["state"] = loader.state_dict()
    return saved


def is_exact(loader: Any, inside: Iterable[Any]) -> bool:
    """Whether loading its position in the middle of a pass gives the items that were to come."""
    has_position = is_a(loader, _STATEFUL, STREAM, NODES_LOADER)
    return has_position and not any(is_a(each, *_INEXACT) for each in inside)


def loses_workers(loader: Any, *, under_way: bool) -> bool:
    """Whether it has workers that outlast the save, and may draw numbers or keep state."""
    if not (is_a(loader, LOADER) and loader.num_workers and loader._iterator is not None):
        return False
    has_own_collate = not str(getattr(loader.collate_fn, "__module__", "")).startswith("torch.")
    may_draw = has_own_collate or not _is_plain(loader.dataset)
    return may_draw and bool(loader.persistent_workers or under_way)


def _is_plain(dataset: Any) -> bool:
    """Whether reading it runs none of the program's code."""
    match tree.base_names(dataset)[0]:
        case "torch.utils.data.dataset.Subset":
            return _is_plain(dataset.dataset)
        case "torch.utils.data.dataset.ConcatDataset":
            return all(map(_is_plain, dataset.datasets))
        case "torch.utils.data.dataset.TensorDataset":
            return True
        case "datasets.arrow_dataset.Dataset":
            return bool(dataset.format["type"] != "custom")
    is_array = tree.kind_of(dataset) in (tree.ARRAY, tree.TENSOR)
    return is_array or type(dataset) in (list, tuple, range)


def prepare(loader: Any, saved: dict[str, Any]) -> None:
    """The step before its attributes are restored, since it changes them."""
    # A (get, set) pair may just have set it to where the last pass ended.
    if _next_start(loader) in vars(loader) and saved.get("loaded") is not True:
        setattr(loader, _next_start(loader), saved.get("loaded"))
    if "resting" in saved:  # Only a loader of nodes has it.
        if loader._it is None:
            loader._it = sys.modules["torchdata.nodes.loader"].LoaderIterator(loader)
            loader._iter_for_state_dict = not saved["resting"]
        loader._it.reset(saved["state"])
    if not is_a(loader, LOADER) or "state" in saved:
        return
    # Starting the workers draws a seed for them, which later passes do not.
    if loader._iterator is None and (saved.get("primed") or saved.get("persistent")):
        loader._iterator = loader._get_iterator()
    if is_a(loader, _STATEFUL) and "primed" in saved:
        loader._initial_iter_for_state_dict = saved["primed"]


def seek(loader: Any, saved: dict[str, Any], inside: Iterable[Any]) -> None:
    """The step after. Iterators are made now, so that their draws are undone with the others."""
    if (state := saved.get("state")) is None or "resting" in saved:
        return
    if not is_a(loader, _STATEFUL):
        loader.load_state_dict(state)
    elif loader._iterator is not None and has_other_holders(vars(loader), "_iterator"):
        # The program took its iterator before the loop, so that one must go on from here.
        if loader.num_workers:
            loader._iterator._shutdown_workers()
        loader._iterator.__init__(loader, state)
    else:
        loader.load_state_dict(state)
        loader._iterator, loader._initial_iter_for_state_dict = loader._get_iterator(), True
    for each in inside:
        if is_a(each, STREAM) and each._starting_state_dict:
            each._starting_state_dict = _Once(each._starting_state_dict)


@contextmanager
def next_pass_kept(replayed: Iterable[Any]) -> Iterator[None]:
    """Around loading a state. A (get, set) pair in it would move the start of the pass after."""
    starts = [(each, vars(each).get(_next_start(each))) for each in filter(is_loader, replayed)]
    yield
    for loader, start in starts:
        if _next_start(loader) in vars(loader):
            setattr(loader, _next_start(loader), start)


def shuffles_up_front(iterable: Any) -> bool:
    """Whether its order is settled by its first item, and it makes no batch ahead of its turn."""
    if not is_a(iterable, LOADER) or not type(iterable).__iter__.__module__.startswith(_TORCH):
        return False
    if is_a(iterable.dataset, ITERABLE_DATASET):
        return False
    sampler = iterable._index_sampler
    while sampler is not None:
        # With a generator that it was given, a sampler may draw from it as it goes.
        is_lazy = getattr(sampler, "generator", None) is not None
        if is_lazy or not type(sampler).__module__.startswith(_TORCH):
            return False
        sampler = getattr(sampler, "sampler", None)
    return True


def wrap_fetching(iterators: list[Any], around: Callable[[Callable[[], Any]], Any]) -> None:
    """Have each of them that reads an indexed dataset make its batches by `around(fetch)`."""
    if any(type(each) is itertools.cycle for each in iterators):
        return  # It keeps every batch.
    for each in iterators:
        fetcher = vars(each).get("_dataset_fetcher") if is_a(each, LOADER_ITERATOR) else None
        if is_a(fetcher, "torch.utils.data._utils.fetch._MapDatasetFetcher"):
            each._dataset_fetcher = _Fetcher(fetcher, around)


def _next_start(loader: Any) -> str:
    """The attribute in which `load_state_dict` leaves a position."""
    return "_starting_state_dict" if is_a(loader, STREAM) else "next_iter_state"


def _is_unfinished(iterator: Any) -> bool:
    try:
        return bool(0 < iterator._num_yielded < len(iterator))
    except TypeError:  # A stream has no length.
        return bool(iterator._num_yielded)
