"""Cuts a blocking call with `split` into calls for several workers, which may cut theirs again."""

from __future__ import annotations

import itertools
import math
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from trimtab import reporting
from trimtab.calls import splittable
from trimtab.calls.call import Call
from trimtab.calls.definition import Definition
from trimtab.cluster import generators
from trimtab.lanes import guards
from trimtab.lanes.draws import RepeatedDraws
from trimtab.values import split as pieces
from trimtab.values.contents import Contents
from trimtab.values.join import Joiner

if TYPE_CHECKING:
    from trimtab.cluster.dispatcher import Dispatcher

#: Several, so that a slow or lost worker holds up little.
_PER_WORKER = 3
#: Only a window of pieces is in flight, so data bigger than memory can pass through.
_MOST_BYTES = 32 << 20


class MustRunWhole(Exception):
    """Its pieces would all draw the same numbers. None has had any effect."""


def plan(call: Call, workers: int, updated: bool) -> list[slice]:
    """The pieces, or none if it goes whole. `updated`: a handle's object here is out of date."""
    arguments = call.arguments
    split = [argument for argument in arguments if argument.role.axis is not None]
    if (
        updated
        or call.definition.options.halo  # One worker cuts it, since neighbours share their rows.
        or any(a.contents.futures for a in arguments)
        or any(a.contents.handles for a in split)
    ):
        return []
    rows = splittable.count_rows(call, arguments) or 0
    size = sum(argument.contents.size for argument in split)
    count = min(rows, max(_PER_WORKER * workers * (workers > 1), math.ceil(size / _MOST_BYTES)))
    if (
        count < 2
        or splittable.accumulating(arguments)
        or splittable.why_not(call, arguments, aliased=False)
        or generators.may_draw_from_own(call)
    ):
        return []
    edges = (rows * index // count for index in range(count + 1))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def run(dispatcher: Dispatcher, call: Call, cuts: list[slice]) -> Any:
    definition, rows = call.definition, cuts[-1].stop
    options, code = definition.options, definition.code
    changes: dict[str, Any] = {"gpu_memory": -(-options.gpu_memory // len(cuts)) or None}
    if callable(options.combine):
        changes["combine"] = list  # The function must see all the parts at once.
    part = Definition(code, definition.given | changes)
    axes = [argument.role.axis for argument in call.arguments]
    values = dispatcher.share(definition, list(call.values), call.keywords)
    joiner = Joiner(options.combine, next(iter(options.split.values())), rows)
    window: deque[tuple[slice, list[Any], Future[Any]]] = deque()

    def collect() -> None:
        cut, used, future = window[0]
        joiner.add(cut.start, cut.stop - cut.start, future.result())
        window.popleft()
        pieces.forget_pages([v for v, axis in zip(used, axes, strict=True) if axis is not None])
        reporting.report("call", cut.stop, rows)

    try:
        for cut in cuts:
            piece = pieces.cut_all(values, axes, cut)
            window.append((cut, piece, dispatcher.send_piece(part, piece, call.keywords)))
            while len(window) >= dispatcher.window():
                collect()
        while window:
            collect()
    except BaseException as error:
        started = [future for _, _, future in window if not future.cancel()]
        for future in started if options.updates and isinstance(error, Exception) else ():
            future.exception()  # Nothing may write to the caller's array after the call.
        if isinstance(error, RepeatedDraws):
            refused = (isinstance(future.exception(), RepeatedDraws) for future in started)
            if not options.updates or (window[0][0].start == 0 and all(refused)):
                raise MustRunWhole from None
        raise
    if not callable(options.combine):
        return joiner.result()
    result = options.combine([result for results in joiner.result() for result in results])
    guards.check_no_autograd(code.name, Contents(result))
    return result
