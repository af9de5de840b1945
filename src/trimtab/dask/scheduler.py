"""What Dask calls: takes its graph, options and callbacks, and gives results nested as asked."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from dask import config
from dask.callbacks import Callback, local_callbacks, normalize_callback
from dask.core import flatten
from dask.local import nested_get

from trimtab import units
from trimtab.api import current
from trimtab.dask import collector, worth
from trimtab.dask.computation import Computation
from trimtab.dask.graphs import nodes_of
from trimtab.dask.plan import Plan
from trimtab.dask.results import Cells, Observed, Results
from trimtab.errors import UsageError
from trimtab.trace.recorder import during


def get(
    dsk: Any,
    keys: Any,
    *,
    num_workers: int | None = None,
    callbacks: Iterable[Any] | None = None,
    cache: MutableMapping[Any, Any] | None = None,
    rerun_exceptions_locally: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Run a Dask graph on the current runtime. Give this function to Dask as `scheduler=`.

    Args:
        dsk: A graph, or an expression that has one.
        keys: The key whose value is wanted, or nested lists of keys.
        num_workers: The most of the graph's tasks that run at once. By default, one for each of
            the runtime's cores.
        callbacks: To call in place of those that are active.
        cache: Where to keep results while they are needed.
        rerun_exceptions_locally: Run a task that fails again in this thread, for a debugger.
        kwargs: Options of other schedulers. As Dask's own do, it ignores them.
    """
    if kwargs.get("pool") is not None:
        raise UsageError(
            "trimtab.dask.get runs tasks on its runtime's threads, and cannot use pool=;"
            " give num_workers=, or compute inside `with tt.Runtime(cpus=...)`"
        )
    workers = units.parse_count(
        num_workers or config.get("num_workers", None) or 0, "num_workers", least=0
    )
    cache = config.get("cache", None) if cache is None else cache
    if rerun_exceptions_locally is None:
        rerun_exceptions_locally = config.get("rerun_exceptions_locally", False)
    wanted = list(flatten(keys)) if isinstance(keys, list) else [keys]
    with collector.paused():
        graph = nodes_of(dsk, culled=bool(Callback.active if callbacks is None else callbacks))
        collector.age()

    with local_callbacks(callbacks) as active:
        hooks = [normalize_callback(callback) for callback in active]
        results: Results = Observed(graph, hooks, cache) if hooks or cache is not None else Cells()
        failed = True
        try:
            results.start()
            with collector.paused():
                if hooks:  # They may have edited the graph, as `dask.cache.Cache` does.
                    graph = nodes_of(graph, culled=True)
                plan = Plan(graph, wanted, {} if cache is None else cache)
            size = worth.size_of(dsk, len(plan.keys))
            with during(current.get().engine.recording, "dask"):
                found = _compute(plan, results, workers, size, rerun=rerun_exceptions_locally)
            values = nested_get(keys, found)
            failed = False
        finally:
            results.finish(failed=failed)
    return values


def _compute(
    plan: Plan, results: Results, workers: int, size: float, *, rerun: bool
) -> Mapping[Any, Any]:
    submitter = current.get()

    def on_host() -> Mapping[Any, Any]:
        results.prepare(plan)
        Computation(submitter, plan, results, workers).run(rerun=rerun)
        return results.wanted()

    if not size or not submitter.engine.fleet.may_have_gpus():
        return on_host()
    if not worth.repays_start(size):
        with worth.counted():
            return on_host()
    from trimtab.dask.card import choice  # It imports `dask.array`.

    option = "num_workers=" if workers else None
    if isinstance(results, Observed):
        option = "callbacks or cache="  # They are shown every chunk.
    return choice.compute(submitter, plan, on_host, option, rerun=rerun)
