"""The engine's side of `accumulates=`: the calls around a sum, and its partial sums.

`core/sums.py` says who adds to what, and when.
"""

import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from trimtab.backends import registry
from trimtab.calls.call import SIMPLE, Argument, Call, Layout
from trimtab.calls.definition import Code, Definition
from trimtab.calls.handles import Handle
from trimtab.calls.store import Store
from trimtab.core.commands import Redirect
from trimtab.core.model import BARRIER, ON_HOST, Datum, Sum, Task, Work
from trimtab.devices import system
from trimtab.values import arrays, overlap, tree

#: A partial sum may take one part in this many of the host's spare memory.
_SHARE = 4
#: Below this, the host's memory is not looked at.
_SMALL_BYTES = 16 << 20


def add_partial_sums(total: Any, partials: list[Store]) -> None:
    for partial in partials:
        [part] = partial.roots.values()
        if tree.kind_of(total) is tree.TENSOR:
            registry.gpu().add(total, part)
        else:
            total += part


_MERGE = Definition(Code(add_partial_sums), {"on": "cpu"}, checked=False)


def join_sums(
    call: Call, stores: MutableMapping[int, Store], accept: Callable[[Call], None]
) -> None:
    """Before the core has `call`, make it a contribution to each handle that it only adds to."""
    task, sums = call.task, []
    for store in _added_to(call):
        total = store.datum.sum
        if total is None or not total.is_open or total.merge.parent is not task.parent:
            total = _start(call, store, stores, accept)
        sums.append(total)
    task.sums = tuple(sums)


def redirect(call: Call, command: Redirect, partial: Store) -> None:
    """Give a call a partial sum in place of a handle. It is alike, so the description holds."""
    [zeros] = partial.roots.values()
    handle = Handle(zeros, partial)

    def swap(leaf: Any, kind: str) -> Any:
        return handle if kind is tree.HANDLE and leaf._store.datum is command.datum else leaf

    def swapped(argument: Argument) -> Argument:
        if all(each._store.datum is not command.datum for each in argument.contents.handles):
            return argument
        return Argument.of(argument.role, tree.substitute(argument.value, swap))

    arguments = list(map(swapped, call.arguments or call.scan(call.values)))
    call.values = tuple(argument.value for argument in arguments)
    if call.arguments is not SIMPLE:
        call.arguments = arguments
    stores = call.layout.stores.items()
    call.layout = dataclasses.replace(
        call.layout, stores={partial if s.datum is command.datum else s: w for s, w in stores}
    )


def _added_to(call: Call) -> list[Store]:
    """A call that blocks, is split, or also reads the handle, updates it like any other."""
    options, layout = call.definition.options, call.layout
    if call.task.awaited or options.split or layout.aliased:
        return []
    found: dict[Store, bool] = {}
    for argument in call.arguments or call.scan(call.values):
        for handle in argument.contents.handles:
            only_adds = argument.role.name in options.accumulates
            found[handle._store] = only_adds and found.get(handle._store, True)
    return [s for s, adds in found.items() if adds and found.keys().isdisjoint(s.neighbours())]


def _start(
    call: Call, store: Store, stores: MutableMapping[int, Store], accept: Callable[[Call], None]
) -> Sum:
    total, partials = next(iter(store.roots.values())), list[Store]()

    def make() -> Datum | None:
        size = store.datum.size
        if size > _SMALL_BYTES and _SHARE * size * (1 + len(partials)) > system.memory_headroom():
            return None
        try:
            partial = Store([_zeros_like(total)])
        except MemoryError:
            return None
        partial.take()
        partials.append(partial)
        stores[id(partial.datum)] = partial
        return partial.datum

    def follow(work: Work) -> Call:
        task = Task(work, (), (store.uses[True],), call.task.parent)
        own = Call(call.future._owner, task, _MERGE, merge, (), (), None)
        own.layout = Layout({store: True})
        own.future._start()  # So that it cannot be cancelled, with contributions that have run.
        return own

    def merge() -> None:
        add_partial_sums(total, partials)

    head, last = follow(BARRIER), follow(Work(ON_HOST, cpus=1))
    found = Sum(store.datum, head.task, last.task, make if _has_zeros(store, total) else None)
    found.free.append(store.datum)
    last.task.sums = (found,)
    accept(head)
    accept(last)
    return found


def _has_zeros(store: Store, obj: Any) -> bool:
    """Whether it is one array of numbers. Contributions to anything else take turns."""
    whole = store.whole
    if len(store.roots) > 1 or not arrays.is_array(tree.kind_of(obj)) or len(whole.seen) > 1:
        return False
    if whole.immovable or whole.unconvertible or whole.native or arrays.wants_gradient(obj):
        return False
    is_writable = tree.kind_of(obj) is tree.TENSOR or obj.flags.writeable
    return is_writable and not overlap.is_broadcast(obj) and arrays.of(obj).gradient(obj) is None


def _zeros_like(array: Any) -> Any:
    """On the host, with its axes in the same order. It takes no memory until it is used."""
    if tree.kind_of(array) is tree.TENSOR:
        return registry.gpu().zeros_like(array)
    order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
    return np.zeros([array.shape[axis] for axis in order], array.dtype).transpose(np.argsort(order))
