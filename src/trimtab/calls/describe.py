"""Works out from a call's arguments where it can run, what it would move, and how it can be cut."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trimtab.calls import splittable
from trimtab.calls.call import Argument, Call, Layout
from trimtab.calls.handles import Handle, Store
from trimtab.core.model import ON_HOST, Datum, Use, Work
from trimtab.errors import DoesNotFit, UsageError
from trimtab.values import introspect, overlap, reachable, tree
from trimtab.values.contents import NOTHING, Contents
from trimtab.values.join import Joiner

if TYPE_CHECKING:
    from trimtab.backends.torch.streams import Handoff
    from trimtab.runtime.engine import Engine


def scan(call: Call) -> list[Argument]:
    roles = call.definition.roles(len(call.values), call.keywords)
    return [
        Argument(role, value, NOTHING if type(value) in tree.SCALAR_TYPES else Contents(value))
        for role, value in zip(roles, call.values, strict=True)
    ]


def stores_of(arguments: list[Argument]) -> dict[Store, bool]:
    stores: dict[Store, bool] = {}
    for argument in arguments:
        for handle in argument.survey.handles:
            stores[handle._store] = argument.role.updates or stores.get(handle._store, False)
    return stores


def with_results(call: Call) -> None:
    """Put the results of the futures among a call's arguments in their places."""

    def result(leaf: Any, kind: str) -> Any:
        return leaf._result if kind is tree.FUTURE else leaf

    call.values = tuple(tree.substitute(value, result) for value in call.values)
    call.arguments = scan(call)
    call.layout = call.layout or Layout({})
    if stores_of(call.arguments) != call.layout.stores:
        raise UsageError(
            "a task returned a handle, which cannot be passed on through its future;"
            " pass future.result() instead"
        )


def describe(call: Call, engine: Engine) -> tuple[Work, tuple[Use, ...]]:
    """Also fills in the call's layout. Its stores are taken, and its futures resolved."""
    arguments, layout, options = call.arguments, call.layout, call.definition.options
    assert arguments is not None and layout is not None
    contents = [(a, survey) for a in arguments for survey in a.surveys()]
    work = Work(ON_HOST, cpus=options.cpus)
    if not call.definition.checked:
        return work, host_uses(layout.stores)
    _find_home(layout, contents)
    if options.updates:
        check_updates(layout, contents)
    if options.split:
        layout.rows = splittable.count_rows(call)
    has_tensors = any(survey.tensors for _, survey in contents)
    work.movable = options.on != "cpu" and (call.definition.wants_gpu or has_tensors)
    work.devices = _devices(call, engine, contents, movable=work.movable)
    if options.on != "cpu" and not has_tensors:
        _warn_of_wrapped_model(call, engine, contents)
    _find_family(call, engine, work, contents)
    if layout.rows is not None and layout.rows > 1:
        layout.uncuttable = splittable.why_not(call)
        if layout.uncuttable is None:
            layout.accumulates = splittable.accumulating(call)
            axis = next(iter(options.split.values()))
            work.rows, call.parts = layout.rows, Joiner(options.combine, axis, layout.rows)
    if work.devices == ON_HOST:
        return work, host_uses(layout.stores)
    work.declared_bytes, work.wait = options.gpu_memory, options.wait
    work.numbers = {i: value for i, value in enumerate(call.values) if type(value) in (int, float)}
    if work.rows > 1:
        _share_unsplit(call, engine)
    return work, _weigh(call, work) + _share_weights(call, engine)


def host_uses(stores: dict[Store, bool]) -> tuple[Use, ...]:
    return tuple([store.uses[writes] for store, writes in stores.items()])


def is_resident(store: Store, *, variant: bool) -> bool:
    """Whether a GPU run can work on the store's replica."""
    whole = store.whole
    moves = bool(whole.tensors or (variant and whole.array_bytes))
    return moves and (store.moves_arrays == variant or not whole.array_bytes)


def handoff(arguments: list[Argument]) -> Handoff | None:
    """Marks the calling thread's streams, if any of the arguments live on a GPU."""
    indices = {i for argument in arguments for survey in argument.surveys() for i in survey.native}
    if not indices:
        return None
    from trimtab.backends.torch.streams import Handoff

    return Handoff(indices)


Inspected = list[tuple[Argument, Contents]]


def _find_home(layout: Layout, contents: Inspected) -> None:
    """Results go where the first tensor lives, and a module's count only if there is no other."""
    loose = [leaf for _, survey in contents for leaf in survey.loose]
    layout.numpy = bool(loose) and tree.kind_of(loose[0]) is tree.ARRAY
    if not any(survey.native for _, survey in contents):
        return
    tensors = [leaf for leaf in loose if tree.kind_of(leaf) is tree.TENSOR]
    first = (tensors or [tensor for _, survey in contents for tensor in survey.tensors])[0]
    if first.is_cuda:
        layout.destination, layout.numpy = first.device.index, False
    layout.handoff = layout.handoff or handoff([argument for argument, _ in contents])


def check_updates(layout: Layout, contents: Inspected) -> None:
    stores = layout.stores
    for argument, survey in contents:
        if argument.role.updates and survey.opaque:
            layout.irreversible = f"`{argument.role.name}` holds {survey.opaque}"
    # The registry already knows how handles overlap.
    layout.aliased = any(
        store.self_overlapping or (store.overlaps and not stores.keys().isdisjoint(store.overlaps))
        for store, writes in stores.items()
        if writes
    )
    updated = (leaf for a, survey in contents if a.role.updates for leaf in survey.loose)
    layout.aliased |= any(map(overlap.is_broadcast, updated))
    if any(a.survey.tensors or a.survey.arrays for a, _ in contents):
        written = [leaf for a, survey in contents if a.role.updates for leaf in survey.leaves]
        others = [leaf for a, survey in contents if not a.role.updates for leaf in survey.leaves]
        layout.aliased |= overlap.written_overlap(written, others)
        plain = {id(leaf) for argument, _ in contents for leaf in argument.survey.leaves}
        if any(not plain.isdisjoint(store.whole.seen) for store in stores):
            raise UsageError(
                "this call gets the same array both through a handle and as a plain argument, and"
                " a GPU would have two copies of it; pass each object through tt.data, or neither"
            )


def _devices(call: Call, engine: Engine, contents: Inspected, *, movable: bool) -> int:
    definition, name = call.definition, call.definition.code.name
    on = definition.options.on
    assert call.layout is not None
    if call.layout.aliased and call.layout.handoff is not None:
        return _in_place(call, engine, contents)
    if not movable:
        return ON_HOST
    gpus = engine.fleet.mask(on)
    if not gpus:
        if on == "any":
            return ON_HOST
        raise DoesNotFit(f"{name}() has on={on!r}, but {engine.fleet.describe()}")
    if definition.options.updates:
        check_captured(call, contents)
    obstacle = _obstacle(call, contents)
    if obstacle and on != "any":
        raise UsageError(f"{name}() cannot run on a GPU, because {obstacle}; use on='any'")
    if on != "any":
        return gpus
    # An attempt on a GPU may fail halfway, so it needs updates that can be undone.
    return ON_HOST if obstacle or call.layout.irreversible else ON_HOST | gpus


def _warn_of_wrapped_model(call: Call, engine: Engine, contents: Inspected) -> None:
    """With no tensor of the call's on a GPU, no error would show that a model has stayed behind."""
    for argument, survey in contents:
        for holder in survey.strangers:
            if reachable.holds_host_model(holder) and engine.fleet.mask("any"):
                text = (
                    f"leaves a model on the CPU: it is inside the {type(holder).__name__} in"
                    f" `{argument.role.name}`, which does not move. Pass the model as an argument"
                    " of its own, or use on='cpu'."
                )
                engine.post(engine.warn, call, "wrapped", text)


def _in_place(call: Call, engine: Engine, contents: Inspected) -> int:
    """Copies of overlapping views would not overlap, so the call must go to where they are."""
    on = call.definition.options.on
    places = {str(leaf.device) for _, survey in contents for leaf in survey.tensors}
    place = min(places - {"cpu"})
    if len(places) == 1 and on in ("any", "gpu", place) and (mask := engine.fleet.mask(place)):
        return mask
    raise UsageError(
        f"{call.definition.code.name}() updates an array that shares memory with another of its"
        f" arguments, so it can run only where they live; put all its tensors on {place} and allow"
        " that device, or pass a copy"
    )


def _obstacle(call: Call, contents: Inspected) -> str | None:
    assert call.layout is not None
    if call.layout.aliased:
        return "an array that it updates shares memory with another of its arguments"
    for argument, survey in contents:
        if survey.immovable:
            return f"`{argument.role.name}` holds {survey.immovable}"
        if argument.role.updates and not all(array.flags.writeable for array in survey.arrays):
            return f"`{argument.role.name}` is to be updated, but holds a read-only array"
        if call.definition.code.cuda and any(
            type(a).__name__ == "MaskedArray" for a in survey.arrays
        ):
            return f"`{argument.role.name}` holds a masked array"
    return None


def check_captured(call: Call, contents: Inspected) -> None:
    """An optimiser in a closure would step the originals while the GPU trains their copies."""
    weights = {id(t) for a, survey in contents if a.role.updates for t in survey.tensors}
    code = call.definition.code
    for name, value in introspect.captured(code.cuda or code.cpu) if weights else ():
        if tree.kind_of(value) is tree.STATEFUL and not weights.isdisjoint(Contents(value).seen):
            raise UsageError(
                f"{code.name}() updates parameters that it also reaches through the"
                f" {type(value).__name__} `{name}`, which is no argument and so would not move"
                f" with them; pass `{name}` as an argument, and name it in updates="
            )


def _share_unsplit(call: Call, engine: Engine) -> None:
    """Put the plain arguments that every piece needs in a store, so that they move only once."""
    assert call.arguments is not None and call.layout is not None
    variant = call.definition.code.cuda is not None
    shared = [
        argument
        for argument in call.arguments
        if argument.role.axis is None
        and not (argument.role.updates or argument.survey.handles or argument.survey.futures)
        and argument.survey.movable_bytes(arrays=variant)
    ]
    if not shared:
        return
    store = Store([argument.value for argument in shared], private=True)
    store.take(None, moves_arrays=variant, surveys=[argument.survey for argument in shared])
    engine.stores[id(store.datum)] = store
    call.layout.stores[store] = False
    for argument in shared:
        argument.value = Handle(argument.value, store)
        argument.survey = Contents(argument.value)


def _share_weights(call: Call, engine: Engine) -> tuple[Use, ...]:
    """The same for a model that pieces add gradients to. A whole run has no use for this copy."""
    assert call.arguments is not None and call.layout is not None
    updated = [call.arguments[index] for index in call.layout.accumulates]
    if not updated:
        return ()
    surveys = [survey for argument in updated for survey in argument.surveys()]
    sizes = {id(t): t.nbytes for s in surveys for t in s.tensors if id(t) not in s.gradients}
    # It is not taken, since earlier tasks may still be changing a handle's object.
    store = call.layout.weights = Store([a.unwrapped() for a in updated], private=True)
    store.weights_only, store.handoff = True, call.layout.handoff
    store.datum = Datum(sum(sizes.values()))
    engine.stores[id(store.datum)] = store
    return (Use(store.datum, writes=False, private=True, for_pieces=True),)


def _weigh(call: Call, work: Work) -> tuple[Use, ...]:
    """Count the bytes that a GPU run moves, and say which stores it uses through replicas."""
    assert call.arguments is not None and call.layout is not None
    variant = call.definition.code.cuda is not None
    resident = {store for store in call.layout.stores if is_resident(store, variant=variant)}
    # A piece starts from the host's copy of what it cuts, and of what it adds gradients to.
    cut = {
        handle._store
        for index, argument in enumerate(call.arguments)
        for handle in argument.survey.handles
        if argument.role.axis is not None or index in call.layout.accumulates
    }
    counted: set[tuple[int, bool]] = set()
    split_bytes = 0
    for index, argument in enumerate(call.arguments):
        is_split = argument.role.axis is not None
        for store, survey in argument.parts():
            if store in resident and store not in cut:
                continue
            for leaf in survey.tensors + (survey.arrays if variant else []):
                if (id(leaf), is_split) in counted:
                    continue
                counted.add((id(leaf), is_split))
                if is_split:
                    split_bytes += leaf.nbytes
                elif index not in call.layout.accumulates:
                    work.piece_bytes += leaf.nbytes
                if store not in resident:
                    work.plain_bytes += leaf.nbytes
                    if getattr(leaf, "is_cuda", False):
                        device = leaf.device.index + 1
                        work.plain_native[device] = work.plain_native.get(device, 0) + leaf.nbytes
    work.row_bytes = math.ceil(split_bytes / work.rows)
    return tuple(
        Use(store.datum, writes, store in resident, store in cut, store.private)
        for store, writes in call.layout.stores.items()
    )


def _find_family(call: Call, engine: Engine, work: Work, contents: Inspected) -> None:
    """Calls of one family differ only in the sizes of their arrays, or of their split arguments."""
    assert call.layout is not None
    family = "" if call.modes is None else f"{call.modes} "
    for argument, survey in contents:
        family += survey.dtypes
        if call.layout.rows is not None and argument.role.axis is None:
            family += survey.shapes
        else:
            work.shape += survey.shapes
            work.size += survey.size
    if family or work.devices != ON_HOST or call.definition.code.cuda is not None:
        work.family = engine.learning.family(call.definition.code.fingerprint, family)
