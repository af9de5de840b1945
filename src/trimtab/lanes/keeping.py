"""Leaves a run's result on its card, for the submitted tasks that take it.

The result gets a store, whose objects are the host's arrays for it. Those stay unfilled unless the
program holds the future, or the core orders a download.
"""

from trimtab.backends import registry
from trimtab.calls.call import Call
from trimtab.calls.handles import Loan
from trimtab.calls.references import Reference
from trimtab.calls.store import Store
from trimtab.core.model import HOST, ON_HOST
from trimtab.lanes import body
from trimtab.lanes.attempt import Attempt
from trimtab.values import arrays
from trimtab.values.contents import Contents


def can_keep(attempt: Attempt, consumers: list[Call]) -> bool:
    """Ask once its kernels have ended, so that as many consumers as possible are known."""
    run, layout, definition = attempt.run, attempt.layout, attempt.call.definition
    if not run.whole or run.plan.paged or layout.destination != HOST:
        return False
    if layout.rows is not None and callable(definition.options.combine):
        return False
    # A function that is no task may write to the result, for later tasks to see.
    if not all(call.definition.checked for call in consumers):
        return False
    if all(call.definition.options.on == "cpu" for call in consumers):
        return False
    made = Contents(attempt.result)
    if not made.tensor_bytes or made.has_host_tensors or [*made.native] != [run.device]:
        return False
    if made.immovable or made.all_arrays or made.modules or made.optimizers or made.foreign:
        return False
    if made.functions or made.handles or made.futures or made.host_bound:
        return False
    for tensor in made.tensors:
        # As NumPy's, a single number is no array, so its value is needed at once.
        is_number = not tensor.ndim and _gives_numpy(attempt)
        if is_number or vars(tensor) or arrays.of(tensor).gradient(tensor) is not None:
            return False
    # An argument that is returned comes back as itself.
    return attempt.originals(attempt.lent()).keys().isdisjoint(made.seen)


def deliver(attempt: Attempt, reference: Reference) -> tuple[int, Store | None]:
    """In place of `attempt.deliver`. Returns the result's size, and its store if it has stayed."""
    call, is_numpy = attempt.call, _gives_numpy(attempt)
    kept = registry.gpu().keep(attempt.take_result(), attempt.run.device, numpy=is_numpy)
    stays, is_held = kept.take_memory(), reference.is_held()
    if is_held or not stays:
        kept.download(attempt.run.device, has_tasks=True)
    attempt.deliver()
    size = body.publish(call, kept.result)
    if not stays:
        return size, None
    if not is_held:
        call.future._result = None
    store = Store([kept.result])
    store.take(moves_arrays=is_numpy)
    store.kept, datum = kept, store.datum
    datum.is_result = datum.can_forward = True
    datum.valid = ON_HOST if is_held else 0
    reference.loan = Loan(kept.result, store)
    return size, store


def _gives_numpy(attempt: Attempt) -> bool:
    return attempt.layout.numpy and attempt.call.definition.code.cuda is not None
