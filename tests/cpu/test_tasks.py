"""Calls, futures and options, on the CPU."""

import asyncio
import concurrent.futures as cf
import contextvars
import dataclasses
import gc
import inspect
import pickle
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import torch
from support import eventually

import trimtab as tt
from trimtab.runtime import submission


@tt.task
def add(a, b=1):
    """Adds."""
    return a + b


@tt.task
def hold(event):
    assert event.wait(20)


@tt.task
def fail(error):
    raise error


def test_a_call_returns_an_ordinary_value():
    assert add(2, b=3) == 5
    assert add.__doc__ == "Adds."
    assert list(inspect.signature(add).parameters) == ["a", "b"]


def test_futures_are_arguments_at_any_depth():
    @dataclasses.dataclass(frozen=True)
    class Box:
        item: object

    @tt.task
    def total(items, *, extra):
        return items[0] + items[1]["x"][0] + extra.item

    one = add.submit(0)
    assert isinstance(one, cf.Future)
    assert total([one, {"x": (add.submit(one),)}], extra=Box(add.submit(one, one))) == 5


def test_a_container_without_futures_arrives_as_itself():
    items = [1, {"a": [2]}, object()]
    assert tt.task(lambda x: x)(items) is items


def test_futures_of_other_executors_are_awaited():
    outside, failing = cf.Future(), cf.Future()
    with tt.Runtime(cpus=1):
        good, bad = add.submit(outside), add.submit(failing)
        assert add(1) == 2  # They do not hold the only worker.
        outside.set_result(np.ones(2))
        failing.set_exception(KeyError("outside"))
    assert good.result().tolist() == [2, 2]
    assert isinstance(bad.exception(), KeyError)
    assert add(good).tolist() == [3, 3]  # And those of a runtime that has closed.


def test_an_exception_keeps_its_type_and_traceback():
    with pytest.raises(KeyError) as caught:
        fail(KeyError("k"))
    assert "raise error" in "".join(traceback.format_tb(caught.tb))


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()])
def test_a_task_that_exits_does_not_take_its_worker_along(error):
    with tt.Runtime(cpus=1):
        assert fail.submit(error).exception() is error
        assert add(1) == 2


def test_dependents_fail_with_the_cause_and_others_go_on():
    error = ValueError("first")
    with tt.Runtime(cpus=1):
        dependent = add.submit(add.submit(fail.submit(error)))
        other = add.submit(1)
    assert dependent.exception() is error
    assert other.result() == 2


def test_a_cancelled_task_never_runs_and_its_dependents_fail():
    gate, ran = threading.Event(), []
    with tt.Runtime(cpus=1) as rt:
        first = hold.submit(gate)
        eventually(first.running)
        queued, waiting = rt.submit(ran.append, 1), rt.submit(ran.append, first)
        dependent = add.submit(queued)
        assert not first.cancel()
        assert queued.cancel() and waiting.cancel()
        assert cf.wait([queued, waiting], timeout=5).done == {queued, waiting}
        gate.set()
    assert ran == []
    assert isinstance(dependent.exception(), cf.CancelledError)


def test_it_is_an_executor():
    array = np.zeros(2)
    with tt.Runtime() as rt:
        assert isinstance(rt, cf.Executor)
        assert list(rt.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert rt.submit(add, 1, b=5).result() == 6
        rt.submit(array.fill, 1).result()
        rt.submit(np.negative, array, out=array).result()  # No task, so it may write.
        assert {f.result() for f in cf.as_completed([add.submit(i) for i in range(3)])} == {1, 2, 3}

        async def main():
            return await asyncio.get_running_loop().run_in_executor(rt, abs, -4)

        assert asyncio.run(main()) == 4
    assert array.tolist() == [-1, -1]
    with pytest.raises(RuntimeError, match="after shutdown"):
        rt.submit(abs, 1)


def test_shutdown_can_cancel_what_has_not_started():
    gate = threading.Event()
    rt = tt.Runtime(cpus=1)
    first = rt.submit(hold, gate)
    eventually(first.running)
    rest = [rt.submit(add, i) for i in range(5)]
    rt.shutdown(wait=False, cancel_futures=True)
    eventually(lambda: all(future.cancelled() for future in rest))
    gate.set()
    rt.shutdown()
    assert first.result() is None


def test_leaving_waits_and_leaves_no_thread():
    before = set(threading.enumerate())
    with tt.Runtime():
        futures = [tt.task(time.sleep).submit(0.02) for _ in range(4)]
    assert all(future.done() for future in futures)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_threads_started_inside_with_use_that_runtime():
    with tt.Runtime() as rt, cf.ThreadPoolExecutor(1) as pool:
        assert pool.submit(add.submit, 1).result()._owner is rt._submitter


def test_a_callback_may_call_a_task():
    gate, seen = threading.Event(), cf.Future()
    with tt.Runtime(cpus=1):
        first = hold.submit(gate)
        add.submit(first is None)
        first.add_done_callback(lambda _: seen.set_result(add(4)))
        gate.set()
        assert seen.result(10) == 5


def test_a_finished_task_keeps_no_argument_alive():
    array = np.ones(3)
    alive = weakref.ref(array)
    future = add.submit(array)
    future.result()
    del array
    gc.disable()
    try:
        eventually(lambda: alive() is None)
    finally:
        gc.enable()


def test_submit_blocks_only_past_the_limit_and_never_inside_a_task(monkeypatch):
    assert submission.MAX_UNFINISHED == 65_536
    monkeypatch.setattr(submission, "MAX_UNFINISHED", 10)
    gate, submitted = threading.Event(), []

    def flood():
        for i in range(30):
            submitted.append(add.submit(i))

    with tt.Runtime(cpus=1):
        hold.submit(gate)
        thread = threading.Thread(target=flood)
        thread.start()
        eventually(lambda: len(submitted) == 9)
        time.sleep(0.05)
        assert len(submitted) == 9
        gate.set()
        thread.join()
        assert tt.task(lambda: len([hold.submit(gate) for _ in range(50)]))() == 50


def test_modes_and_context_reach_the_task():
    variable = contextvars.ContextVar("variable", default=0)

    @tt.task
    def modes():
        product = torch.ones(2, 2) @ torch.ones(2, 2)
        return torch.is_grad_enabled(), product.is_inference(), product.dtype, variable.get()

    with torch.no_grad():
        assert modes() == (False, False, torch.float32, 0)
    with torch.inference_mode():
        assert modes() == (False, True, torch.float32, 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert modes() == (True, False, torch.bfloat16, 0)
    variable.set(7)
    assert modes() == (True, False, torch.float32, 7)


def test_a_task_works_as_a_method():
    class Scale:
        factor = 3

        @tt.task
        def apply(self, x):
            return self.factor * x

    assert Scale().apply(2) == 6
    assert list(Scale().apply.map([1, 2])) == [3, 6]


def test_options_and_variants():
    @tt.task(on="gpu")
    def where():
        return "base", tt.device()

    on_cpu = where.options(on="cpu")
    assert on_cpu() == ("base", "cpu")
    where.variant("cpu")(lambda: "variant")
    assert on_cpu() == "variant"
    with tt.Runtime(gpus=0), pytest.raises(tt.DoesNotFit, match="given no GPU"):
        where()


class TestMap:
    def test_it_is_ordered(self):
        @tt.task
        def slow(delay, item):
            time.sleep(delay * (item % 3 == 0))
            return item

        assert list(slow.map(range(20), delay=0.005)) == list(range(20))

    def test_it_is_lazy_on_an_endless_iterator(self):
        taken = []

        def endless():
            while True:
                taken.append(None)
                yield len(taken)

        with tt.Runtime(cpus=1, gpus=0):
            results = add.map(endless(), b=10)
            assert taken == []
            assert [next(results) for _ in range(5)] == [11, 12, 13, 14, 15]
            assert len(taken) <= 7
            results.close()

    def test_errors_come_in_their_place(self):
        def items():
            yield from (1, 2)
            raise OSError("source")

        results = add.map(items())
        assert [next(results), next(results)] == [2, 3]
        with pytest.raises(OSError, match="source"):
            next(results)
        results = add.map([1, "x", 3])
        assert next(results) == 2
        with pytest.raises(TypeError):
            next(results)

    def test_it_updates_a_handle_in_order(self):
        log = tt.data([])
        list(tt.task(lambda item, log: log.append(item), updates="log").map(range(9), log=log))
        assert log.get() == list(range(9))


def test_tasks_can_be_pickled():
    assert pickle.loads(pickle.dumps(tt.task(abs)))(-1) == 1
    assert pickle.loads(pickle.dumps(tt.task(abs).options(on="cpu")))(-2) == 2


def test_a_mode_that_a_body_sets_does_not_outlast_it():
    with tt.Runtime(cpus=1):
        tt.task(lambda: torch.set_grad_enabled(False) and None)()
        assert all(tt.task(torch.is_grad_enabled)() for _ in range(5))


def test_a_dropped_runtime_ends_its_threads():
    before = set(threading.enumerate())
    assert tt.Runtime().submit(abs, -1).result() == 1
    eventually(lambda: set(threading.enumerate()) <= before)
