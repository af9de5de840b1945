"""Checks a call of `iterate`, and chooses its way."""

from typing import Any

from trimtab import units
from trimtab.api.iteration import passes, slabs
from trimtab.api.iteration.costs import Costs
from trimtab.api.iteration.job import Job, progress
from trimtab.api.remote import Remote
from trimtab.calls import checks, streaming
from trimtab.calls.call import Argument, Call
from trimtab.calls.context import RUNNING
from trimtab.calls.definition import Definition
from trimtab.errors import UsageError
from trimtab.runtime.submission import Submitter
from trimtab.runtime.windows import has_windows
from trimtab.trace.recorder import during
from trimtab.values import tree
from trimtab.values.contents import Contents
from trimtab.values.usage import Usage

#: Names through which a body draws random numbers.
_DRAWING = frozenset(
    {"random", "rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"}
    | {"normal", "normal_", "uniform", "uniform_", "standard_normal", "integers", "choice"}
    | {"bernoulli", "bernoulli_", "poisson", "multinomial", "exponential_", "dropout", "sample"}
)
#: Each slab is a call of its own, and so would draw the same numbers from such a body's seed.
_SEEDING = streaming.GENERATORS | frozenset(
    {"seed", "manual_seed", "manual_seed_all", "set_seed", "seed_everything"}
    | {"set_state", "setstate", "set_rng_state"}
)


def iterate(
    target: Submitter | Remote,
    definition: Definition,
    steps: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    options, name = definition.options, definition.code.name
    job = Job(definition, [*args, *kwargs.values()], tuple(kwargs), 0)
    job.steps = units.parse_count(steps, f"{name}.iterate(): steps", least=0)
    if options.updates.isdisjoint(options.split):
        raise UsageError(
            f"{name}.iterate() needs a task that changes its rows in place, with a parameter in"
            " both split= and updates="
        )
    if not job.steps:
        return
    recording = target.engine.recording if isinstance(target, Submitter) else None
    with progress(target, job), during(recording, "iterate"):
        arguments = list(map(Argument.of, job.roles, job.values))
        if isinstance(target, Submitter) and not has_windows(arguments):
            _shorten(target, job)
        while job.done < job.steps:
            try:
                job.call(target, definition)
            except BaseException as error:
                error.add_note(f"iterate() had done {job.done} of {job.steps} steps.")
                raise
            job.done += 1
            job.show(job.done)


def _shorten(submitter: Submitter, job: Job) -> None:
    """Do all the steps, if there is a faster way than one call for each."""
    call = _examine(submitter, job)
    work, layout = call.task.work, call.layout
    if work.rows == 1 or layout.takes_turns or layout.accumulates or call.task.cause is not None:
        return
    costs = Costs(submitter, call)
    # Neighbours would draw different numbers for the rows that both compute.
    body = Usage(call.function, job.definition.code.cuda)
    draws = layout.holdings.draws or not _DRAWING.isdisjoint(body.names)
    most = 1 if draws and job.definition.options.halo else job.steps
    if RUNNING.call is None and _SEEDING.isdisjoint(body.names) and not _stays_whole(job, costs):
        for role, value in zip(job.roles, job.values, strict=True):
            for handle in Contents(value).handles if role.axis is not None else ():
                handle.get()
        slabs.run(submitter, job, call, costs, most)
    passes.run(submitter, job, costs, most)


def _examine(submitter: Submitter, job: Job) -> Call:
    def result(leaf: Any, kind: str) -> Any:
        return leaf.result() if kind is tree.FUTURE else leaf

    for place, role in enumerate(job.roles):
        if not role.updates:
            job.values[place] = tree.substitute(job.values[place], result)
    arguments = list(map(Argument.of, job.roles, job.values))
    submitter.bring_home(arguments)
    call = submitter.examine(job.definition, tuple(job.values), job.keywords)
    call.task.awaited = True
    for argument in arguments:
        if argument.role.updates:
            checks.check_updated(call, argument)
    return call


def _stays_whole(job: Job, costs: Costs) -> bool:
    """Whether it has handles that one card can keep, from this call of `iterate` to the next."""
    updated = [value for role, value in zip(job.roles, job.values, strict=True) if role.updates]
    if job.definition.options.periodic or tree.HANDLE not in map(tree.kind_of, updated):
        return False
    return any((1 + costs.working) * costs.nbytes <= card.room for card in costs.cards)
