"""Steps as a series of split calls, each of which takes every row through several."""

import time

from trimtab.api.iteration.costs import Costs
from trimtab.api.iteration.job import Job
from trimtab.calls.blocks import REFUSED
from trimtab.calls.definition import Definition
from trimtab.runtime.submission import Submitter


def run(submitter: Submitter, job: Job, costs: Costs, most: int) -> None:
    """`most`: the steps that a visit may have."""
    known: dict[int, Definition] = {}
    while job.done < job.steps:
        steps = costs.steps_for_a_pass(job.steps - job.done, most)
        if is_new := steps not in known:
            known[steps] = job.repeated(steps)
            known[steps].meter = costs.meter
        start = time.perf_counter()
        try:
            job.call(submitter, known[steps])
        except BaseException as error:
            if steps > 1 and REFUSED in vars(error):
                most = steps // 2  # A narrower halo may fit.
                continue
            error.add_note(
                f"iterate() had done {job.done} of {job.steps} steps, and this was in a call that"
                f" does the next {steps}."
            )
            raise
        costs.learn_from_pass(steps, time.perf_counter() - start)
        if is_new and costs.cards:
            call = submitter.examine(known[steps], tuple(job.values), job.keywords)
            costs.learn_memory(call.task)
        job.done += steps
        job.show(job.done)
