"""One run of a call's body: its arguments going in, and its results and updates coming out."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from contextvars import Context
from typing import TYPE_CHECKING, Any

from trimtab.calls.call import Argument, Call
from trimtab.calls.context import RUNNING, reset_grad_mode
from trimtab.calls.definition import Function
from trimtab.calls.future import Future
from trimtab.calls.handles import Handle, Store
from trimtab.core.model import HOST, Run
from trimtab.devices.errors import is_gpu_out_of_memory, is_host_out_of_memory
from trimtab.errors import DoesNotFit
from trimtab.lanes import guards
from trimtab.values import reachable, tree
from trimtab.values import split as pieces
from trimtab.values.contents import NOTHING, Contents, is_dense

if TYPE_CHECKING:
    from trimtab.backends.torch.gradients import Share
    from trimtab.backends.torch.replica import Mirror, Rules


def run_body(call: Call, run: Run, function: Function, values: Any) -> Any:
    RUNNING.call, RUNNING.run = call, run
    try:
        # Pieces run side by side, and a context can be entered only once at a time.
        context = Context() if call.context is None else call.context.copy()
        if call.modes is None:
            return context.run(call.invoke, function, values)
        with call.modes.applied():
            return context.run(call.invoke, function, values)
    finally:
        if RUNNING.made is not None:
            made, RUNNING.made = RUNNING.made, None
            for store in list(made):
                store.end_scope()
        RUNNING.call = RUNNING.run = None
        reset_grad_mode()


def run_simple(call: Call, run: Run) -> int:
    """A CPU run whose arguments are scalars, futures of scalars, and simple handles."""
    values: Any = call.values
    if call.layout is None:
        if run.task.inputs:
            values = [value._result if type(value) is Future else value for value in values]
        return publish(call, run_body(call, run, call.function, values))
    stores = call.layout.stores
    values = [
        v if type(v) is not Handle else v._object if stores[v._store] else v._store.read_only
        for v in values
    ]
    try:
        result = run_body(call, run, call.function, values)
    except ValueError as error:
        roles = call.definition.roles(len(values), call.keywords)
        pairs = zip(roles, call.values, strict=True)
        read = [role.name for role, value in pairs if type(value) is Handle and not role.updates]
        guards.explain_frozen(error, call.definition.code.name, read)
        raise
    finally:
        _note_changes(stores)
    return publish(call, _detached(result, stores))


def _note_changes(stores: dict[Store, bool]) -> None:
    for store, writes in stores.items():
        if writes:
            store.changed()


def _detached(result: Any, stores: Iterable[Store]) -> Any:
    if type(result) in tree.SCALAR_TYPES:
        return result
    held = [s.current(root, HOST)[1] for s in stores if not s.private for root in s.roots]
    return guards.detach_from_handles(result, held) if held else result


def publish(call: Call, result: Any) -> int:
    """Make `result` available to the tasks that take it. Returns its size for the core."""
    call.future._result = result
    cls = type(result)
    if cls in tree.SCALAR_TYPES:
        return len(result) if (cls is bytes or cls is str) and len(result) > 4096 else 0
    try:
        survey = Contents(result)
    except RecursionError:
        return 1  # Too deep to look into, but a result all the same.
    if call.definition.checked:
        guards.check_no_autograd(call.definition.code.name, survey)
    return max(survey.size, survey.tensor_bytes) + sys.getsizeof(result, 1)


def join(call: Call, run: Run) -> int:
    """The last run of a call that was cut."""
    assert call.parts is not None and call.layout is not None
    if call.layout.accumulates:
        from trimtab.backends.torch import gradients

        gradients.apply(call)
        _note_changes(call.layout.stores)
    return _publish_combined(call, run, call.parts.result())


def _publish_combined(call: Call, run: Run, result: Any) -> int:
    combine = call.definition.options.combine
    if callable(combine):
        # Even for one part, since it may give something of another sort.
        result = run_body(call, run, lambda *_, **__: combine(result), call.values)
        _settle(call, result)
    return publish(call, result)


def _settle(call: Call, made: Any) -> None:
    """Finish with tensors that this thread has made on the caller's GPU."""
    if call.layout is not None and call.layout.destination is not None:
        from trimtab.backends.torch.streams import settle

        settle(Contents(made).tensors, call.layout.handoff)


def _axis(call: Call) -> int:
    return next(iter(call.definition.options.split.values()))


class Attempt:
    """Call `stage`, `execute` and `deliver` in turn. Until the last, the caller's objects are
    untouched by a GPU run, but for those that already lived on that GPU.
    """

    def __init__(self, call: Call, run: Run) -> None:
        assert call.arguments is not None and call.layout is not None
        self.call, self.run = call, run
        self.arguments, self.layout = call.arguments, call.layout
        code = call.definition.code
        self.variant = run.device != HOST and code.cuda is not None
        self.function = code.cuda if self.variant and code.cuda else call.function
        resident = {use.datum for use in run.plan.resident}
        #: The stores whose replicas it works on. The objects of the others are treated as plain.
        self.resident = [store for store in self.layout.stores if store.datum in resident]
        #: A piece computes its gradients on a copy of the model, even on the CPU.
        self._accumulates = () if run.whole else self.layout.accumulates
        self._mirrors = bool(run.device or self.layout.handoff or self._accumulates)
        self.mirror: Mirror | None = None
        self.gradients: Share | None = None
        self.values: list[Any] | None = None
        self.result: Any = None
        #: The caller's objects have had some of its updates, so it cannot be run again.
        self.committed = False
        #: Stores that the body wrote to without saying so.
        self.spoiled: list[Store] = []

    def stage(self) -> None:
        """Cut the plain arguments, and bring them to the run's device."""
        self.values = values = [self._plain(argument) for argument in self.arguments]
        if not self._mirrors:
            return
        from trimtab.backends.torch.replica import Mirror
        from trimtab.lanes import devices as strays

        strays.watch_optimizers()
        for store in self.layout.stores:
            if store.handoff is not None:
                store.handoff.wait()
        moving = [index for index, a in enumerate(self.arguments) if self._moves(a)]
        self.mirror = Mirror(
            [values[index] for index in moving],
            self._rules_in(),
            self._rules_out(alias=True),
            self.layout.handoff,
        )
        for index, twin in zip(moving, self.mirror.twins, strict=True):
            values[index] = twin

    def execute(self) -> Contents:
        """Run the body, and check what it did. On a GPU, its kernels may still be running."""
        call, name = self.call, self.call.definition.code.name
        options = call.definition.options
        if self._accumulates:
            from trimtab.backends.torch.gradients import Share

            assert self.mirror is not None and self.values is not None
            twins = [self.values[index] for index in self._accumulates]
            self.gradients = Share(call, self.run.rows, self.mirror, twins, self.strangers())
        guard = guards.Guard(name, self.writable())
        values = self._arguments(guard)
        _note_changes(self.layout.stores)  # Or their surveys would hold on to old gradients.
        try:
            with nullcontext() if self.gradients is None else self.gradients:
                result = run_body(call, self.run, self.function, values)
        except BaseException as error:
            self.spoiled = [store for store in guard.written() if store is not None]
            guards.explain_frozen(error, name, guard.frozen)
            if not (self.run.whole or is_gpu_out_of_memory(error)):
                whole = self.run.task.work.rows
                pieces.explain_mismatch(error, name, self.run.rows, whole, list(options.split))
            if self.run.device != HOST:
                from trimtab.lanes import devices as strays

                strays.explain(error, call, self.run)
            raise
        finally:
            _note_changes(self.layout.stores)
        if written := guard.written():
            self.spoiled = [store for store in written if store is not None]
            raise guard.complaint(next(iter(written.values())))
        if self.gradients is not None:
            self.gradients.check()
        self.result = result = guard.release(result)
        survey = NOTHING if type(result) in tree.SCALAR_TYPES else Contents(result)
        if call.definition.checked:
            guards.check_no_autograd(name, survey)
        if self.layout.rows is not None and isinstance(combine := options.combine, str):
            if combine == "concat":
                rows = self.layout.rows if self.run.whole else self.run.rows
                pieces.check_result(result, _axis(call), rows, name)
            else:
                pieces.check_addable(result, combine, name)
        return survey

    def deliver(self) -> int:
        """Hand over the result, then apply the updates. Returns the result's size."""
        result, self.result = self.result, None
        if self.mirror is not None:
            from trimtab.backends.torch.replica import deliver

            shares_replica = any(not store.private for store in self.resident)
            rules = self._rules_out(alias=not shares_replica, results=True)
            result = deliver(result, rules, self.mirror, self.layout.handoff)
            if self.gradients is None:
                self._write_back(self._updated())
        result = _detached(result, [s for s in self.layout.stores if s not in self.resident])
        call, run = self.call, self.run
        if not run.whole:
            self._add_piece(result)
            return 0
        if self.layout.rows is None:
            return publish(call, result)
        is_custom = callable(call.definition.options.combine)
        return _publish_combined(call, run, [result] if is_custom else result)

    def update_bytes(self) -> int:
        """After `execute` on a GPU: how much `deliver` will fetch to the host for its updates."""
        if self.gradients is not None:
            return self.gradients.nbytes
        assert self.mirror is not None
        pairs = self.mirror.originals().values()
        on_cards = {id(twin) for twin, original in pairs if getattr(original, "is_cuda", False)}
        tensors = Contents(self._updated()).tensors
        return sum(t.nbytes for t in tensors if t.is_cuda and is_dense(t) and id(t) not in on_cards)

    def _updated(self) -> list[Any]:
        assert self.values is not None
        return [v for a, v in zip(self.arguments, self.values, strict=True) if a.role.updates]

    def _write_back(self, updated: list[Any]) -> None:
        from trimtab.backends.torch.staging import ARRIVED

        assert self.mirror is not None
        if not updated:
            return
        before, self.committed = ARRIVED.parts, True
        try:
            self.mirror.write_back(updated)
        except Exception:
            only_arrays = all(tree.kind_of(value) is tree.TENSOR for value in updated)
            self.committed = ARRIVED.parts != before or not only_arrays
            raise

    def _add_piece(self, result: Any) -> None:
        call, run = self.call, self.run
        assert call.parts is not None
        try:
            with call.parts.lock, nullcontext() if call.modes is None else call.modes.applied():
                if self.gradients is not None:
                    self.gradients.collect()
                call.parts.add(run.start, run.rows, result)
                _settle(call, call.parts.total)
        except (MemoryError, RuntimeError) as error:
            if is_gpu_out_of_memory(error) or is_host_out_of_memory(error):
                name = call.definition.code.name  # Smaller pieces would not help.
                raise DoesNotFit(
                    f"the result of {name}() does not fit where it goes: {error}"
                ) from error
            raise
        for argument in self.arguments:
            if argument.role.axis is not None:
                pieces.forget_pages(self._plain(argument))

    def _plain(self, argument: Argument) -> Any:
        axis, run = argument.role.axis, self.run
        if axis is not None and not run.whole:
            return pieces.cut(argument.unwrapped(), axis, slice(run.start, run.start + run.rows))
        if argument.survey.handles and self._mirrors:
            return tree.substitute(argument.value, self._unless_resident)
        return argument.value

    def _unless_resident(self, leaf: Any, kind: str) -> Any:
        return leaf._object if kind is tree.HANDLE and leaf._store not in self.resident else leaf

    def _moves(self, argument: Argument) -> bool:
        survey = argument.survey
        if argument.role.updates or survey.tensors or survey.handles:
            return True
        return self.variant and bool(survey.arrays)

    def _survey(self, argument: Argument, value: Any) -> Contents:
        """Of what `stage` made of the argument."""
        return argument.survey if value is argument.value else Contents(value)

    def strangers(self) -> reachable.Snapshot:
        """Of what updated modules hold that their twins share with them."""
        surveys = (s for a in self.arguments if a.role.updates for s in a.surveys())
        found = (stranger for survey in surveys for stranger in survey.strangers)
        parts = self.call.parts
        if not self._accumulates or parts is None:
            return reachable.Snapshot(found)
        with parts.lock:  # One for all pieces, from before any has run.
            if parts.strangers is None:
                parts.strangers = reachable.Snapshot(found)
            return parts.strangers

    def writable(self) -> set[int]:
        """The ids of all that the updated arguments hold."""
        assert self.values is not None
        writable: set[int] = set()
        for argument, value in zip(self.arguments, self.values, strict=True):
            if argument.role.updates:
                survey = self._survey(argument, value)
                writable.update(survey.seen)
                for handle in survey.handles:
                    writable.update(handle._store.current(handle._object, self.run.device)[1].seen)
        return writable

    def _arguments(self, guard: guards.Guard) -> list[Any]:
        assert self.values is not None
        device, checked = self.run.device, self.call.definition.checked
        values = []
        for argument, value in zip(self.arguments, self.values, strict=True):
            name = argument.role.name
            watched = not (argument.role.updates or self.layout.aliased)

            def held(leaf: Any, kind: str, name: str = name, watched: bool = watched) -> Any:
                if kind is not tree.HANDLE:
                    return leaf
                twin, survey = leaf._store.current(leaf._object, device)
                return guard.protect(name, twin, survey, leaf._store) if watched else twin

            if watched and checked and type(value) is not Handle and argument.survey is not NOTHING:
                value = guard.protect(name, value, self._survey(argument, value))
            values.append(tree.substitute(value, held) if argument.survey.handles else value)
        return values

    def _rules_in(self) -> Rules:
        from trimtab.backends.torch.replica import Rules, device_of

        on_gpu = self.run.device != HOST
        updates = (on_gpu or bool(self._accumulates)) and bool(self.call.definition.options.updates)
        device = device_of(self.run.device)
        arrays: Any = "move" if self.variant else "copy" if updates else "share"
        if not self._accumulates:
            return Rules(device, arrays, await_uploads=False)
        weights = self.layout.weights
        lender = weights.replicas[self.run.device] if on_gpu and weights is not None else None
        return Rules(
            device, arrays, alias=False, await_uploads=False, gradients=False, lender=lender
        )

    def _rules_out(self, *, alias: bool, results: bool = False) -> Rules:
        from trimtab.backends.torch.replica import Rules, device_of

        destination = self.layout.destination
        return Rules(
            device_of(HOST if destination is None else destination + 1),
            lift=results,
            alias=alias,
            to_numpy=self.variant and self.layout.numpy,
            results=results,
        )
