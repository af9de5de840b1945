"""What becomes of the global random generators when a body begins and ends.

See `backends/generators`. Most bodies never come here.
"""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Literal

from trimtab.backends import registry
from trimtab.backends.base import NotSplittable
from trimtab.backends.generators import scopes
from trimtab.backends.generators.base import SOURCES, Source
from trimtab.backends.generators.scopes import BODIES, HERE, MAIN, OTHER, PROCESS, Scope
from trimtab.calls.call import Call
from trimtab.core.model import HOST, Run
from trimtab.errors import TrimtabError

Ending = Literal["returned", "failed", "retried"]

#: Set for the calls that a cluster's worker makes: whether it is a piece of the program's.
IS_REMOTE_PIECE: ContextVar[bool] = ContextVar("trimtab.is_remote_piece")

_REASON = "it seeds a random generator, so each piece would draw the same numbers"


class RepeatedDraws(TrimtabError):
    """A piece has drawn from its own seed, and its lane cannot start the call again whole."""


def may_undo(run: Run) -> bool:
    """Whether its draws are taken back if it runs out of memory. An inline run has no time."""
    return run.device != HOST and not run.plan.inline and run.task.awaited and run.whole


def begin(call: Call, run: Run) -> None:
    future = call.future
    # A thread may outlive the body that started it.
    origin = future._origin if future._number < future._origin.closed_at else OTHER
    scope = HERE.scope = Scope(run, origin)
    lineage = list(scope.lineage())
    with PROCESS.lock:
        for watcher in PROCESS.watchers.difference(lineage):
            watcher.before = []
        scope.is_apart = PROCESS.holder is not None and PROCESS.holder not in lineage
    if PROCESS.carrier is not None and (scope.parent is not None or scope.is_apart):
        PROCESS.carrier.carry(scope)
    inherited = [
        source
        for each in lineage
        for source, stream in list(each.streams.items())
        if stream.own is not None
    ]
    if scope.is_apart or inherited or any(each.deferred for each in lineage):
        scopes.route(scope, inherited if inherited and not scope.is_apart else list(SOURCES))
    if may_undo(run):
        registry.gpu().find_generators()  # The cards' are not known until something asks.
        _remember(scope, lineage)


def end(call: Call, run: Run, ending: Ending) -> None:
    """Call it once the run has left `BODIES`. Raises if it was a piece, and should not be."""
    scope = HERE.scope
    HERE.scope = HERE.origin if HERE.origin.is_task else None
    if scope is None or scope.run is not run:
        _apply_pending(MAIN)
        return
    caller = next((each for each in scope.lineage() if each is not scope and each.run), MAIN)
    try:
        for source in list(scope.streams):
            with source.lock:
                scopes.note_draws(scope, source)
        if ending == "retried":
            _undo(scope)
        elif ending == "returned" and scope.repeats and (obstacle := _obstacle(call, run, scope)):
            _undo(scope)
            raise obstacle
        else:
            _hand_back(scope, caller, call)
    finally:
        for source in SOURCES if run.device != HOST else ():
            if source.device == run.device:
                source.vacate()
        scopes.close(scope)
        if PROCESS.carrier is not None:
            PROCESS.carrier.carry(None)
        _apply_pending(caller)
        _apply_pending(MAIN)


def _remember(scope: Scope, lineage: list[Scope]) -> None:
    """Of the streams that nothing else is drawing from, since its callers are waiting."""
    with PROCESS.lock:
        PROCESS.watchers.add(scope)
        others = BODIES.copy().keys() - {each.run for each in lineage}
        is_alone = not others and lineage[-1].is_mains
        is_alone &= all(each.run is not None and each.run.task.awaited for each in lineage)
        if not is_alone:
            PROCESS.watchers.discard(scope)
    is_only_child = scope.parent is not None and _count_tasks(scope.parent) == 1
    before = scope.before
    for source in list(SOURCES):
        with source.lock:
            own = scopes.find_for(scope.parent, source)
            if is_alone or (is_only_child and own is not None):
                before.append((source, own, source.get(own)))


def _undo(scope: Scope) -> None:
    """The body will run again, and should draw what it did."""
    for source, stream in list(scope.streams.items()):
        with source.lock:
            if stream.own is None:
                source.exchange(None, stream.taken)
            else:
                _give_back(scope, source, stream.taken)
    for source, own, state in scope.before:
        with source.lock:
            source.exchange(own, state)


def _hand_back(scope: Scope, caller: Scope, call: Call) -> None:
    """The caller goes on from where the body ended, as after a plain call."""
    caller.repeats |= scope.repeats
    if not (scope.streams or scope.deferred):
        return
    number = call.future._number
    # Its caller has asked for the seed there and then, whatever other tasks are running.
    is_direct = call.task.awaited and (scope.is_mains or scope.parent is caller)
    # Workers that had run like tasks would all go on with the same numbers.
    keeps_seeds = caller is not MAIN or IS_REMOTE_PIECE not in (call.context or ())
    for source, stream in list(scope.streams.items()):
        if stream.own is None:
            continue
        with source.lock:
            state = source.get(stream.own)
            if stream.seed is None:
                _give_back(scope, source, state)
            elif keeps_seeds and number > caller.set_at.get(source, 0):
                caller.set_at[source], caller.pending[source] = number, state
                if is_direct:
                    _apply(caller, source)
    if scope.deferred and keeps_seeds and (is_direct or not _count_tasks(caller)):
        if caller is MAIN:
            for function in scope.deferred:
                function()
        else:
            scopes.route(caller, list(SOURCES))
            caller.deferred += scope.deferred


def _give_back(scope: Scope, source: Source, state: Hashable) -> None:
    """If it took its caller's stream, and nothing has used the one that it left there."""
    left = scope.streams[source].left
    if left is not None:
        callers = scopes.find_for(scope.parent, source)
        if source.get(callers) == left:
            source.exchange(callers, state)


def _apply_pending(scope: Scope) -> None:
    """Not while its tasks are running: seeded alike twice, they would repeat their draws."""
    for source in list(scope.pending):
        with source.lock:
            if source in scope.pending and not _count_tasks(scope):
                _apply(scope, source)


def _apply(scope: Scope, source: Source) -> None:
    state = scope.pending.pop(source)
    if scope is MAIN:
        source.exchange(None, state)
    else:
        stream = scopes.stream_of(scope, source, goes_on=False)
        source.exchange(stream.own, state)
        stream.seed = None if stream.own is None else hash(state)


def _count_tasks(scope: Scope) -> int:
    """Of the running bodies that it has called. All are the main thread's."""
    return sum(scope is MAIN or each._origin is scope for each in BODIES.copy().values())


def _obstacle(call: Call, run: Run, scope: Scope) -> Exception | None:
    """For a run that has drawn from its own seed. None if it is no piece."""
    options = call.definition.options
    is_remote = scope.parent is None and call.context and call.context.get(IS_REMOTE_PIECE)
    if not is_remote:
        if run.whole or not run.rows:
            return None
        if (blocks := call.layout.blocks) is not None:
            has_effects = not blocks.give_up()
        else:  # On the CPU, rows are updated in place.
            has_effects = run.device == HOST or bool(run.task.track().rows_done)
        if not has_effects or options.updates.isdisjoint(options.split):
            return NotSplittable(_REASON)
    return RepeatedDraws(
        f"{call.definition.code.name}() cannot be run in pieces, because {_REASON}. Nor can it"
        " start again whole, since some of its rows are updated already. Seed outside the task."
    )
