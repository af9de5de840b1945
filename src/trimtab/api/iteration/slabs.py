"""Steps on arrays that stay on the cards, cut into *slabs* that exchange only their edges.

A slab is a copy of some rows and their halo, behind handles. In each *round* one task for each slab
takes its neighbours' edges into its halo, does some steps, and returns its own edges. The caller's
arrays are written only at the end, so a run that fails has changed nothing.
"""

import concurrent.futures
import itertools
import math
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from trimtab.api import mapping
from trimtab.api.iteration.costs import Card, Costs
from trimtab.api.iteration.job import Job
from trimtab.calls import failures
from trimtab.calls.blocks import Blocks
from trimtab.calls.call import Call
from trimtab.calls.context import new_handle
from trimtab.calls.definition import PLAIN, Definition, Function
from trimtab.calls.handles import Handle
from trimtab.devices import system
from trimtab.devices.errors import is_mixed_devices, wants_host_tensor
from trimtab.devices.kernels import kernel_limit
from trimtab.errors import TrimtabError
from trimtab.logs import log
from trimtab.runtime.submission import Submitter
from trimtab.units import brief
from trimtab.values import arrays, halos, split, tree
from trimtab.values.files import index
from trimtab.values.halos import Halo

#: Smaller arrays are left to placement, since the CPU may be faster. No card gets fewer bytes.
LEAST_BYTES = 1 << 20
#: On a fuller card, the runtime would save each slab to the host before each round.
_FILL = 0.75
#: The most that halos add to a slab, and the most slabs on a card.
_WITH_HALOS, _MOST_SLABS = 1.125, 16
#: So that one computes while the next arrives, a card has this many, if each has this many bytes.
_USUAL_SLABS, _SLAB_BYTES = 4, 4 << 20
#: Rounds that are submitted and not finished.
_AHEAD = 3

#: For each updated array, a slab's first own rows; and its last.
Edges = tuple[list[Any], list[Any]]


@dataclass
class _Slab:
    own: slice
    card: str
    #: One for each of the distinct split arrays, of which the updated come first.
    handles: list[Handle[Any]]
    #: After its latest round.
    edges: Future[Edges] | None = None


def run(submitter: Submitter, job: Job, call: Call, costs: Costs, most: int) -> None:
    """Do all the steps, or none if the arrays cannot stay on the cards. `call` is one step."""
    if not (_all_move(call) and (places := _divide(costs, job.definition.options.halo))):
        return
    options, shortest = job.definition.options, min(own.stop - own.start for own, _ in places)
    has_edges = len(places) > 1 or options.periodic
    depth = min(most, job.steps, costs.steps_for_a_round(shortest, has_edges=has_edges))
    halo = Halo(depth * options.halo if has_edges else 0, costs.rows, options.periodic)
    values = [a.unwrapped() if a.role.axis is not None else a.value for a in call.arguments]
    blocks = Blocks(job.definition.code.name, halo, job.roles, values)
    try:
        try:
            slabs = _Rounds(submitter, job, costs, blocks, values).run(places, depth)
        except Exception as error:
            if not _is_of_placement(error, submitter):
                raise
            name, cause = job.definition.code.name, brief(str(error))
            log.warning("%s() starts again in pieces, since its slabs failed: %s", name, cause)
            job.show(0)
            return
        for slab in slabs:
            updated = [handle.get() for handle in slab.handles[: len(blocks.updated)]]
            blocks.finish(slab.own, blocks.own_rows(updated, slab.own))
        job.done = job.steps
    except BaseException as error:
        blocks.close(error)
        error.add_note(f"iterate() writes rows back only once they have had all {job.steps} steps.")
        raise
    finally:
        blocks.close(None)


def _all_move(call: Call) -> bool:
    """Whether the split arguments are arrays on the host, of one kind that a card can take."""
    cut = [a.unwrapped() for a in call.arguments if a.role.axis is not None and a.value is not None]
    kinds = {tree.kind_of(value) for value in cut}
    has_variant = call.definition.code.cuda is not None
    if not (kinds == {tree.TENSOR} or (kinds == {tree.ARRAY} and has_variant)):
        return False
    return all(
        value.ndim and not (arrays.of(value).info(value).device or arrays.wants_gradient(value))
        for value in cut
    )


def _divide(costs: Costs, halo: int) -> list[tuple[slice, str]]:
    """Each slab's own rows and card, or none if they do not fit."""
    cards: list[Card] = sorted(costs.cards, key=lambda card: -card.room)
    cards = cards[: min(costs.nbytes // LEAST_BYTES, costs.rows // max(1, 16 * halo) or 1)]
    if not cards or 2 * costs.nbytes > system.memory_headroom():
        return []
    rooms = list(itertools.accumulate((card.room for card in cards), initial=0))
    ends = [costs.rows * room // rooms[-1] for room in rooms]
    places = []
    for card, (start, stop) in zip(cards, itertools.pairwise(ends), strict=True):
        stored = _WITH_HALOS * costs.nbytes * (stop - start) / costs.rows
        # Slabs take turns, so with more of them the body needs less room.
        if (spare := _FILL * card.room - stored) <= 0:
            return []
        worth = min(_USUAL_SLABS, int(stored) // _SLAB_BYTES, (stop - start) // max(1, 64 * halo))
        count = max(1, worth, math.ceil(costs.working * stored / spare))
        if count > _MOST_SLABS or (stop - start) // count < max(1, 2 * halo):
            return []
        edges = [start + (stop - start) * number // count for number in range(count + 1)]
        places += [(slice(*pair), card.name) for pair in itertools.pairwise(edges)]
    return places


def _is_of_placement(error: Exception, submitter: Submitter) -> bool:
    """Whether a call that may be cut, wait or go elsewhere might get past it."""
    is_broken = any(lane.card.lost is not None for lane in submitter.engine.fleet.lanes.values())
    is_misplaced = is_mixed_devices(error) or wants_host_tensor(error)
    return is_broken or is_misplaced or isinstance(error, TrimtabError) or bool(kernel_limit(error))


class _Rounds:
    def __init__(
        self, submitter: Submitter, job: Job, costs: Costs, blocks: Blocks, values: list[Any]
    ) -> None:
        self._submitter, self._job, self._costs = submitter, job, costs
        self._blocks, self._values, roles = blocks, values, job.roles
        #: Each split argument's array and axis, by its place. An array may be passed twice.
        keys = {
            place: (id(value), role.axis % value.ndim)
            for place, (role, value) in enumerate(zip(roles, values, strict=True))
            if role.axis is not None and value is not None
        }
        firsts = {keys[place]: place for place in (*keys, *blocks.updated)}
        self._places = list(dict.fromkeys([*blocks.updated, *firsts.values()]))
        #: For each split argument, which of a slab's handles it is.
        self._slots = {place: self._places.index(firsts[key]) for place, key in keys.items()}
        self._axes = [keys[place][1] for place in blocks.updated]
        rest = [None if place in keys else value for place, value in enumerate(job.values)]
        self._rest = mapping.share(submitter, job.definition, rest, job.keywords)
        self._pending: deque[tuple[int, list[Future[Any]]]] = deque()
        self._slabs: list[_Slab] = []

    def run(self, places: list[tuple[slice, str]], depth: int) -> list[_Slab]:
        """Returns the slabs, at home."""
        job, code = self._job, self._job.derived(self._advancing, "in slabs")
        options = {"updates": "updated", "page": False, "wait": 0}
        tasks = {card: Definition(code, options | {"on": card}) for _, card in places}
        try:
            self._begin(tasks, places, depth)
            timed = [(0, time.perf_counter())]
            for done in range(depth, job.steps, depth):
                self._next_round(tasks, done, min(depth, job.steps - done))
                if len(self._pending) >= _AHEAD:
                    timed[2:] = [self._finish_round()]
            for slab in self._slabs:  # So that each comes home as soon as its last round ends.
                home = self._submitter.submit(PLAIN, _nothing, tuple(slab.handles), {})
                failures.dismiss(home)
            last: Any = self._pending[-1][1][0]
            while self._pending:
                timed[2:] = [self._finish_round()]
            for slab in self._slabs:
                for handle in slab.handles:
                    handle.get()
        except BaseException as error:
            self._give_up(wait=isinstance(error, Exception))
            raise
        # Without the first round, which has the uploads, unless it is the only one.
        (before, began), (after, ended) = timed[-2:]
        self._costs.learn_from_round(after - before, ended - began, len(tasks))
        self._costs.learn_memory(last._task)
        return self._slabs

    def _begin(
        self, tasks: dict[str, Definition], places: list[tuple[slice, str]], steps: int
    ) -> None:
        """The first round. Each card starts on one slab while the next is copied."""
        halo, count, axes = self._blocks.halo, len(self._axes), self._axes
        self._pending.append((steps, []))
        turns = {card: itertools.count() for card in tasks}
        for own, card in sorted(places, key=lambda place: next(turns[place[1]])):
            taken, inner = self._blocks.take(self._values, own), halo.inner(own)
            copies = [taken[place] for place in self._places]
            # Rows that are only read may be views, whose handles would be ordered with each other.
            copies[count:] = [halos.concatenate([view], 0) for view in copies[count:]]
            # Its halo is up to date, but a round with no edges would be measured apart.
            outer = slice(0, inner.stop + halo.width)
            first, last = _edges(copies, axes, outer, halo.width)
            before = (first, [*map(_copy, first)]) if inner.start else None
            after = (last, [*map(_copy, last)]) if halo.window(own).stop > own.stop else None
            self._slabs.append(slab := _Slab(own, card, list(map(new_handle, copies))))
            self._submit(tasks[card], slab, before, after, steps)
        self._slabs.sort(key=lambda slab: slab.own.start)
        self._blocks.close(None)  # What it has read ahead is in the slabs now.

    def _next_round(self, tasks: dict[str, Definition], done: int, steps: int) -> None:
        halo = self._blocks.halo
        edges = [slab.edges if halo.width else None for slab in self._slabs]
        edges = [edges[-1], *edges, edges[0]] if halo.periodic else [None, *edges, None]
        self._pending.append((done + steps, []))
        for slab, before, after in zip(self._slabs, edges, edges[2:], strict=False):
            self._submit(tasks[slab.card], slab, before, after, steps)

    def _submit(self, task: Definition, slab: _Slab, before: Any, after: Any, steps: int) -> None:
        count, inner = len(self._axes), self._blocks.halo.inner(slab.own)
        args = (slab.handles[:count], slab.handles[count:], before, after, inner, steps)
        slab.edges = self._submitter.submit(task, task.code.cpu, (*args, *self._rest), {})
        self._pending[-1][1].append(slab.edges)

    def _finish_round(self) -> tuple[int, float]:
        done, futures = self._pending[0]
        for future in futures:
            future.result()
        self._pending.popleft()
        self._job.show(done)
        return done, time.perf_counter()

    def _give_up(self, *, wait: bool) -> None:
        futures = [future for _, futures in self._pending for future in futures]
        for future in reversed(futures):
            if not future.cancel():
                failures.dismiss(future)
        if wait:  # The cards are then free for the next try.
            concurrent.futures.wait(futures)
            for handle in (handle for slab in self._slabs for handle in slab.handles):
                self._submitter.reclaim(handle._store)
        self._slabs = []

    def _advancing(self, function: Function) -> Function:
        slots, axes, width = self._slots, self._axes, self._blocks.halo.width
        invoke = Job(self._job.definition, [], self._job.keywords, 0).invoke

        def advance(
            updated: list[Any],
            read: list[Any],
            before: Edges | None,
            after: Edges | None,
            inner: slice,
            steps: int,
            *rest: Any,
        ) -> Edges:
            for number, (array, axis) in enumerate(zip(updated, axes, strict=True)):
                if before is not None:
                    array[index(axis, slice(inner.start))] = before[1][number]
                if after is not None:
                    array[index(axis, slice(inner.stop, None))] = after[0][number]
            own = [*updated, *read]
            values = [own[slots[i]] if i in slots else value for i, value in enumerate(rest)]
            for _ in range(steps):
                invoke(function, values)
            return _edges(updated, axes, inner, width)

        return advance


def _edges(slabs: list[Any], axes: list[int], inner: slice, width: int) -> Edges:
    def copies(rows: slice) -> list[Any]:
        views = (split.cut(slab, axis, rows) for slab, axis in zip(slabs, axes, strict=False))
        return list(map(_copy, views)) if width else []

    first, last = slice(inner.start, inner.start + width), slice(inner.stop - width, inner.stop)
    return copies(first), copies(last)


def _copy(array: Any) -> Any:
    return arrays.of(array).copy(array)


def _nothing(*handles: Any) -> None:
    """As a task on the CPU, this brings its handles' data home."""
