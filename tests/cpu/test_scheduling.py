"""Nested tasks, the budget of threads, and bounded memory."""

import concurrent.futures as cf
import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import threadpoolctl
import torch
from support import MiB, eventually

import trimtab as tt
from trimtab.core.model import Task
from trimtab.core.scheduler import Scheduler
from trimtab.devices import system


class TestNested:
    def test_recursion_on_one_worker_uses_few_threads(self):
        peak = [0]

        @tt.task
        def fib(n):
            peak[0] = max(peak[0], threading.active_count())
            if n < 2:
                return n
            first = fib.submit(n - 1)
            return fib(n - 2) + first.result()

        with tt.Runtime(cpus=1):
            assert fib(11) == 89
        assert peak[0] < 30

    def test_any_way_of_waiting_for_children_works(self):
        child = tt.task(abs)

        @tt.task
        def parent():
            futures = [child.submit(-i) for i in range(4)]
            return sum(f.result() for f in cf.as_completed(futures)) + sum(child.map([-1, -2]))

        with tt.Runtime(cpus=1):
            assert [f.result(20) for f in [parent.submit() for _ in range(20)]] == [9] * 20

    def test_waiting_for_a_task_that_is_no_child(self):
        later = cf.Future()
        with tt.Runtime(cpus=1) as rt:
            waiter = rt.submit(lambda: later.result(10).result(10))
            later.set_result(rt.submit(abs, -3))
        assert waiter.result() == 3

    def test_a_task_may_call_tasks_from_threads_of_its_own(self):
        @tt.task
        def parent():
            with cf.ThreadPoolExecutor(2) as pool:
                return list(pool.map(tt.task(abs), range(-6, 0)))

        with tt.Runtime(cpus=1):
            assert parent.submit().result(30) == [6, 5, 4, 3, 2, 1]

    def test_a_task_may_use_handles_of_its_own_and_read_others(self):
        table = tt.data(np.ones(2))
        add = tt.task(lambda x, y: np.add(x, y, out=x).size, updates="x")

        @tt.task
        def parent():
            mine = tt.data(np.zeros(2))
            add.submit(mine, table)
            return mine.get().sum()

        with tt.Runtime(cpus=1):
            assert parent() == 2

    @pytest.mark.parametrize("use", ["read", "update", "get"])
    def test_a_captured_handle_is_refused_where_it_would_deadlock(self, use):
        handle = tt.data(np.ones(1))
        uses = {
            "read": lambda: tt.task(len)(handle),
            "update": lambda: tt.task(lambda x: None, updates="x")(handle),
            "get": handle.get,
        }
        with pytest.raises(tt.TrimtabError, match="as an argument"):
            tt.task(lambda x: uses[use](), updates="x")(handle)

    def test_a_captured_handle_can_be_read_while_the_program_waits_to_get_it(self):
        handle = tt.data(np.ones(3))

        @tt.task
        def outer(x):
            eventually(lambda: handle._store.datum.fences)
            return tt.task(np.sum)(handle)

        future = outer.submit(handle)
        assert handle.get().tolist() == [1, 1, 1]
        assert future.result() == 3


def limits():
    # On Windows PyTorch also loads a stub of OpenMP, which has no threads.
    pools = [
        p["num_threads"] for p in threadpoolctl.threadpool_info() if "stubs" not in p["filepath"]
    ]
    return max(*pools, torch.get_num_threads()), min(*pools, torch.get_num_threads())


@pytest.mark.usefixtures("many_cores")
class TestThreads:
    def test_a_lone_task_gets_the_whole_budget(self):
        for cpus in (1, 2):
            with tt.Runtime(cpus=cpus):
                assert tt.task(limits)() == (cpus, cpus)

    def test_tasks_that_run_together_get_one_thread_each(self):
        barrier = threading.Barrier(2)

        @tt.task
        def together(_):
            barrier.wait(10)
            seen = limits()
            barrier.wait(10)
            return seen

        with tt.Runtime(cpus=2):
            gate = cf.Future()
            futures = [together.submit(gate) for _ in range(6)]
            gate.set_result(None)
        assert [future.result() for future in futures] == [(1, 1)] * 6

    def test_the_cpus_hint_is_counted_against_the_budget(self):
        lock, running, most = threading.Lock(), [0], [0]

        @tt.task(cpus=2)
        def wide():
            with lock:
                running[0] += 1
                most[0] = max(most[0], running[0])
            time.sleep(0.08)
            with lock:
                running[0] -= 1
            return torch.get_num_threads()

        with tt.Runtime(cpus=5):
            futures = [wide.submit() for _ in range(5)]
        assert most[0] == 2
        assert {future.result() for future in futures} == {2}

    def test_a_lone_task_that_leaves_its_cores_idle_does_not_keep_them(self):
        started, released = threading.Event(), threading.Event()
        with tt.Runtime(cpus=2) as rt:
            first = rt.submit(lambda: started.set() or released.wait(10))
            started.wait(10)
            rt.submit(released.set)
        assert first.result()

    def test_the_programs_own_limits_come_back(self):
        with threadpoolctl.threadpool_limits(2):
            torch.set_num_threads(2)
            with tt.Runtime(cpus=1):
                tt.task(limits)()
                assert limits() == (2, 2)
                with cf.ThreadPoolExecutor(1) as pool:
                    assert pool.submit(torch.get_num_threads).result() == 2


@pytest.mark.parametrize(
    ("files", "budget"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/elsewhere", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 6),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "900000 100000"}, 6),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n1:cpu,cpuacct:/job\n0::/",
                "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        ({}, 6),
    ],
)
def test_the_budget_is_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, files, budget):
    monkeypatch.setattr(system.psutil.Process, "cpu_affinity", lambda self: list(range(6)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_budget(tmp_path) == budget


@pytest.mark.usefixtures("many_cores")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("producers_first", [False, True])
def test_producers_do_not_run_ahead_of_a_slow_consumer(producers_first, nested):
    alive, peak = weakref.WeakValueDictionary(), [0]

    @tt.task
    def produce(index):
        alive[index] = block = np.empty(4 * MiB, np.uint8)
        peak[0] = max(peak[0], len(alive))
        return block

    @tt.task(updates="total")
    def consume(total, block):
        time.sleep(0.002)
        total += block.size

    def program():
        total, gate = tt.data(np.zeros(1)), threading.Event()
        tt.task(lambda: gate.wait(10), cpus=2).submit()  # Until everything is submitted.
        blocks = (produce.submit(index) for index in range(120))
        for block in list(blocks) if producers_first else blocks:
            consume.submit(total, block)
        del block
        gate.set()
        return total.get()[0]

    with tt.Runtime(cpus=2):
        assert (tt.task(program) if nested else program)() == 120 * 4 * MiB
    assert peak[0] <= 16


@pytest.mark.usefixtures("many_cores")
def test_producers_for_one_gather_still_run_together():
    barrier = threading.Barrier(2)

    @tt.task
    def produce(_):
        barrier.wait(10)
        return np.empty(4 * MiB, np.uint8)

    with tt.Runtime(cpus=2):
        gate = cf.Future()
        gathered = tt.task(len).submit([produce.submit(gate) for _ in range(40)])
        gate.set_result(None)
    assert gathered.result() == 40


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/memory.current": "900",
            "sys/fs/cgroup/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "4:memory:/job",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
        },
    ],
)
def test_headroom_follows_the_cgroup_and_counts_cached_files_as_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.memory_headroom(tmp_path) == 400


@pytest.mark.parametrize("traced", [False, True])
def test_a_long_program_runs_in_flat_memory(monkeypatch, tmp_path, traced):
    """Anything that was kept for each task would come to 9,000 blocks."""
    monkeypatch.setattr("trimtab.runtime.submission.MAX_UNFINISHED", 50)
    for name in ("submit", "decide"):  # Validation keeps a list of its own.
        monkeypatch.setattr(Scheduler, name, getattr(Scheduler, name).__wrapped__)
    plain, bump = tt.task(lambda x: None), tt.task(lambda x: x.fill(1), updates="x")
    blocks = []
    with tt.Runtime(cpus=2, trace=tmp_path / "run.trace" if traced else None) as runtime:
        last, handle, constant = None, tt.data(np.zeros(1)), tt.data(np.zeros(1))
        for rounds in (1000, 3000):
            for _ in range(rounds):
                last = plain.submit(last)
                bump.submit(handle)
                plain.submit(constant)
            if traced:
                tables = runtime._submitter.engine.recording.tables
                eventually(lambda tables=tables: max(map(len, tables.values())) < 100)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        assert sum(type(thing) is Task for thing in gc.get_objects()) < 1000
    assert blocks[1] - blocks[0] < 2000


def test_a_graph_does_not_go_ahead_of_earlier_tasks():
    order, go = [], threading.Event()
    step = tt.task(lambda x: order.append(time.sleep(0.001)), updates="x")
    with tt.Runtime(cpus=1) as runtime:
        runtime.submit(go.wait)
        runtime.submit(order.append, "earlier")
        handle = tt.data(np.zeros(1))
        for _ in range(30):
            step.submit(handle)
        go.set()
    assert order[0] == "earlier"
