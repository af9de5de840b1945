"""The objects behind handles, and what a runtime knows of them."""

from __future__ import annotations

import math
import weakref
from collections.abc import KeysView
from functools import cached_property
from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import Home, Kept, OnGpus, Resident
from trimtab.calls.future import Owner
from trimtab.core.model import HOST, Datum, Run, Use
from trimtab.errors import UsageError
from trimtab.values import arrays, overlap, tree
from trimtab.values.contents import Contents
from trimtab.values.tracked import Tracked

_UNTAKEN = Tracked([None])


class Store:
    """The objects that move as one: usually a single handle's, or a model's and its optimiser's."""

    def __init__(self, roots: list[Any], *, private: bool = False) -> None:
        #: By id.
        self.roots = {id(root): root for root in roots}
        #: It holds one call's plain arguments, so that all its pieces share an upload.
        self.private = private
        #: Its handles, by id. A finaliser removes them, which a weak set could not take.
        self.handles: dict[int, weakref.ref[Any]] = {}
        #: Who has it, from a submit until `get`.
        self.owner: Owner | None = None
        self.datum = Datum()
        #: Reading and updating it on the host. Made once, since every such task has the same.
        self.uses: tuple[Use, ...] = ()
        #: For a lone NumPy array, or an object with no arrays: its type and shape, and what a task
        #: that only reads it is given.
        self.signature: str | None = None
        self.read_only: Any = None
        #: Its objects and their contents. It is set when a runtime takes them.
        self.tracked = _UNTAKEN
        #: What it has on the GPUs, once a call could use one.
        self.resident: Resident | None = None
        #: In place of that, if its object is a result that has stayed on its card.
        self.kept: Kept | None = None
        #: It held tensors when it was taken; and if not, its NumPy arrays go to a GPU as tensors.
        self.has_tensors = self.moves_arrays = False
        self.home = Home(HOST)
        #: Some of its arrays share memory with each other, which their copies would not.
        self.self_overlapping = False
        #: The numbers of the calls that last used it and last wrote to it.
        self.last_use = self.last_write = 0
        #: `overlaps` has not always been empty. Most stores never need to make it.
        self.has_overlapped = False
        #: The run that made it, while that lasts. Its memory may be part of that run's arguments,
        #: whose handles are already ordered against everything outside.
        self.scope: Run | None = None
        #: All that the run has made, which it waits for as it ends.
        self.scope_stores: weakref.WeakSet[Store] | None = None
        #: If it is a tile: the store that it was cut from, and so on outwards; and where from.
        self.wholes: tuple[weakref.ref[Store], ...] = ()
        self.index: tuple[slice, ...] = ()
        #: For a `Window`, the store of its whole array, through which it meets the other windows.
        self.source: Store | None = None
        self.failure: BaseException | None = None
        #: What `parts` gives until a runtime takes it, and once the registry has forgotten it.
        self.listed: dict[int, Any] | None = {}
        #: For the registry: where its memory was when that last looked.
        self.extents: list[overlap.Extent] = []
        self.index_entries: list[tuple[int, int, int]] = []
        self._index: overlap.Index[None] | None = None

    @cached_property
    def overlaps(self) -> weakref.WeakKeyDictionary[Store, int]:
        """The stores with some of the same memory, each with the number of the last fence."""
        return weakref.WeakKeyDictionary()

    def neighbours(self) -> list[Store]:
        return list(self.overlaps) if self.has_overlapped else []

    def newer_neighbours(self, owner: object) -> tuple[list[Store], list[Store]]:
        """Those that `owner` has updated since it last saw them: its own tiles, and the others."""
        found = [s for s in self.neighbours() if s.last_write > self.overlaps.get(s, math.inf)]
        found = sorted((s for s in found if s.owner is owner), key=lambda s: s.last_write)
        return (
            [other for other in found if self._has_tile(other)],
            [other for other in found if not self._has_tile(other)],
        )

    def _has_tile(self, other: Store) -> bool:
        is_view = other.source is None and bool(other.wholes) and other.wholes[0]() is self
        return is_view and len(self.roots) == 1

    def note_overlap(self, other: Store) -> None:
        self.has_overlapped = other.has_overlapped = True
        self.overlaps[other] = other.overlaps[self] = 0

    @property
    def whole(self) -> Contents:
        return self.tracked.found.whole

    @property
    def parts(self) -> KeysView[int]:
        """The ids of all that it holds. Those objects are kept alive, so no other has their id."""
        return (self.whole.seen if self.listed is None else self.listed).keys()

    def contents(self, root: Any) -> Contents:
        """As last seen, so it is safe to ask while a task is changing `root`."""
        return self.tracked.found.roots[id(root)]

    def take(self, *, moves_arrays: bool | None = None, whole: Contents | None = None) -> None:
        """Look at the objects afresh, since the caller may have edited them."""
        roots = list(self.roots.values())
        tracked = Tracked(roots, whole)
        whole = tracked.whole
        if whole.handles or whole.futures:
            raise UsageError("the object of a handle cannot contain handles or futures")
        self.unpin()
        self.tracked, self.resident, self._index = tracked, None, None
        self.has_tensors = bool(whole.tensors)
        self.moves_arrays = not whole.tensors if moves_arrays is None else moves_arrays
        size = whole.movable_bytes(arrays=self.moves_arrays)
        self.datum = Datum(size, dict(whole.native), cause=self.failure)
        self.uses = (Use(self.datum, False), Use(self.datum, True))
        self.signature, self.read_only = None, roots[0]
        is_one_array = len(roots) == 1 and tree.kind_of(roots[0]) is tree.ARRAY
        if is_one_array or not (whole.leaves or whole.opaque or whole.modules or len(roots) > 1):
            self.signature = f"{type(self.read_only).__name__} {whole.dtypes}{whole.shapes}"
            if is_one_array:
                self.read_only = arrays.of(self.read_only).read_only(self.read_only)
        has_more = whole.modules or whole.optimizers or whole.foreign or whole.all_arrays
        self.datum.can_forward = is_one_array or not (has_more or whole.native)
        handoff = registry.gpu().handoff(whole.native) if whole.native else None
        is_numpy = self.moves_arrays and bool(whole.array_bytes)
        self.home = Home(whole.first_device or HOST, is_numpy, handoff)
        self.last_use = self.last_write = 0
        for other in self.neighbours():
            self.overlaps[other] = other.overlaps[self] = 0

    def on_gpus(self) -> OnGpus:
        return self.kept or self.as_resident()

    def as_resident(self) -> Resident:
        with self.tracked.lock:
            if self.resident is None:
                self.resident = registry.gpu().resident(self.tracked, self.home, weights_only=False)
        return self.resident

    def unpin(self) -> None:
        if self.resident is not None:
            self.resident.pins.release()

    def can_stay(self, *, variant: bool) -> bool:
        """Whether it can stay on a GPU between runs of a body, or of a variant."""
        has_arrays = bool(self.whole.array_bytes)
        moves = self.has_tensors or (variant and has_arrays)
        return moves and (self.moves_arrays == variant or not has_arrays)

    @property
    def is_away(self) -> bool:
        """The caller's objects themselves are on a GPU."""
        return self.tracked.is_away

    def wait_for_caller(self) -> None:
        """For the kernels that the caller had started on those of its tensors that are native."""
        if self.home.handoff is not None:
            self.home.handoff.wait()

    def shares_memory(self, leaf: Any) -> bool:
        """With its arrays as they are at home, wherever they are now."""
        if self._index is None:
            index: overlap.Index[None] = overlap.Index()
            for where in self.extents or overlap.extents(self.whole.leaves):
                index.add(where, None)
            self._index = index
        return overlap.is_in(self._index, leaf)

    def fail(self, cause: BaseException) -> None:
        """It misses an update that was made through another handle."""
        self.failure = self.datum.cause = self.failure or self.datum.cause or cause

    def give_back(self) -> None:
        self.failure = self.failure or self.datum.cause
        if self.failure is not None and self.last_write:
            for other in self.neighbours():
                other.fail(self.failure)
        self.owner = None
