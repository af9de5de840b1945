"""Mistakes in a call that show before it runs."""

from collections.abc import Sequence

from trimtab.calls.call import Argument, Call
from trimtab.calls.context import RUNNING
from trimtab.calls.handles import Loan
from trimtab.calls.store import Store
from trimtab.core.model import HOST
from trimtab.errors import UsageError
from trimtab.values import arrays, overlap


def check_updated(call: Call, argument: Argument) -> None:
    name, contents = argument.role.name, argument.contents
    task_name = call.definition.code.name
    if contents.futures:
        raise UsageError(
            f"{task_name}() updates `{name}`, which is a future that other tasks may read;"
            " pass tt.data(future.result()) instead"
        )
    plain = not contents.handles or contents.leaves or contents.opaque
    if plain and argument.value is not None and not call.task.awaited:
        raise UsageError(
            f"{task_name}() updates `{name}`, so submit and map need a handle for it, which orders"
            f" the tasks that use it: pass h = tt.data({name}), and read the result with h.get()."
            f" Or call {task_name}(...) directly, which takes plain values."
        )


def check_nested_use(outer: Call, store: Store, *, writes: bool) -> None:
    """A task's place in the program is fixed when it is submitted, and so is what it may see."""
    if store.scope is RUNNING.run:
        return
    # Its place among the tasks of the program, or of the enclosing run, that the handle is from.
    since = next((n for scope, n in outer.lineage() if scope is store.scope), 0)
    if writes or (store.owner is not None and store.last_write >= since):
        raise UsageError(
            f"{outer.definition.code.name}() uses a handle that was made outside it, which would"
            " put tasks out of order; pass the handle to it as an argument, and use the object"
            " that it receives"
        )


def is_aliased(arguments: Sequence[Argument], stores: dict[Store, bool]) -> bool:
    """Whether an updated array shares memory with another of the call's, as copies would not."""
    written = [leaf for a in arguments if a.role.updates for leaf in a.contents.leaves]
    read = [leaf for a in arguments if not a.role.updates for leaf in a.contents.leaves]
    # The arguments that a `map` has in common are plain too, though they are in a store.
    handles = [handle for a in arguments for handle in a.contents.handles]
    held = {handle._store for handle in handles if type(handle) is not Loan}
    read += [leaf for store in stores if store not in held for leaf in store.whole.leaves]
    plain, stores = written + read, {store: stores[store] for store in held}
    twice = [(store, leaf) for store in stores for leaf in plain if id(leaf) in store.whole.seen]
    if any(store.shares_memory(leaf) or not overlap.extent(leaf) for store, leaf in twice):
        raise UsageError(
            "this call gets the same array both through a handle and as a plain argument, and"
            " could not move it as one; pass each object through tt.data, or neither"
        )
    # The rest were left there by a body, as a metric keeps its targets, which is no mistake.
    if any(arrays.of(leaf).info(leaf).device == HOST for _, leaf in twice):
        return True
    for store, writes in stores.items():
        if any(map(store.shares_memory, plain if writes else written)):
            return True
        # The registry already knows how handles overlap.
        if writes and (store.self_overlapping or not stores.keys().isdisjoint(store.neighbours())):
            return True
    updated = (c for a in arguments if a.role.updates for c in a.all_contents())
    if any(overlap.is_broadcast(leaf) for contents in updated for leaf in contents.loose):
        return True
    return bool(written) and overlap.written_overlap(written, read)
