"""What only a whole process shows: importing, idling, exiting, Ctrl-C and fork."""

import signal
import subprocess

import pytest
from support import run, script


def test_import_and_cpu_work_load_no_torch(tmp_path):
    source = """
        import sys
        import trimtab as tt
        assert "numpy" not in sys.modules
        import numpy as np
        assert tt.task(np.sum)(tt.data(np.ones(3))) == 3
        assert "torch" not in sys.modules
    """
    run(script(tmp_path, source))


def test_importing_loads_nothing_but_the_standard_library(tmp_path):
    source = """
        import sys
        before = set(sys.modules)
        import trimtab
        loaded = set(sys.modules) - before
        print(*sorted(n for n in loaded if n.split(".")[0] not in sys.stdlib_module_names))
    """
    assert run(script(tmp_path, source)).stdout.split() == ["trimtab", "trimtab.errors"]


def test_affinity_caps_the_budget(tmp_path):
    source = """
        import psutil, threadpoolctl, numpy, trimtab as tt
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
        with tt.Runtime(cpus=8):
            print(tt.task(lambda: threadpoolctl.threadpool_info()[0]["num_threads"])())
    """
    assert run(script(tmp_path, source)).stdout == "1\n"


@pytest.mark.quiet
@pytest.mark.posix
def test_an_idle_runtime_does_not_wake(tmp_path):
    source = """
        import resource, time, trimtab as tt
        tt.task(abs)(1)
        time.sleep(0.3)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(1)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
    """
    assert int(run(script(tmp_path, source)).stdout) <= 3


def test_pending_tasks_finish_at_exit(tmp_path):
    source = """
        import time, trimtab as tt
        slow = tt.task(lambda _: time.sleep(0.1))
        tt.task(lambda _: print("done")).submit(slow.submit(slow.submit(None)))
    """
    assert run(script(tmp_path, source)).stdout == "done\n"


@pytest.mark.parametrize(
    "ending",
    [
        "work(0)",
        "try: work(0)\n        except KeyboardInterrupt: raise SystemExit('KeyboardInterrupt')",
        "[work.submit(i) for i in range(100)]",
        "with tt.Runtime(cpus=1): [work.submit(i) for i in range(100)]",
        "with tt.Runtime(cpus=1): [work.submit(i) for i in range(100)][-1].result()",
        "with tt.Runtime(cpus=1): [work.submit(i) for i in range(100_000)]",
        "h = tt.data([]); work.submit(h); h.get()",
    ],
)
@pytest.mark.posix
def test_ctrl_c_ends_the_program_promptly(tmp_path, ending):
    source = f"""
        import signal, time, trimtab as tt
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @tt.task
        def work(_):
            time.sleep(0.3)
            print("running", flush=True)
            time.sleep(600)

        {ending}
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(script(tmp_path, source), **pipes) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=15)[1]
        finally:
            child.kill()
    assert "KeyboardInterrupt" in errors
    assert "trimtab failed" not in errors


@pytest.mark.parametrize("arguments", ["1", "_=1"])
def test_a_running_body_gets_the_ctrl_c_that_ends_the_program(tmp_path, arguments):
    source = f"""
        import threading, time, trimtab as tt
        running = threading.Event()

        @tt.task
        def work(_):
            try:
                running.set()
                while True:
                    time.sleep(0.01)
            except KeyboardInterrupt:
                print("interrupted", flush=True)

        work.submit({arguments})
        running.wait()
        raise KeyboardInterrupt
    """
    done = subprocess.run(script(tmp_path, source), capture_output=True, text=True, timeout=60)
    assert done.stdout == "interrupted\n"


@pytest.mark.posix
def test_a_forked_child_starts_its_own_runtime(tmp_path):
    source = """
        import multiprocessing, trimtab as tt
        double = tt.task(lambda x: 2 * x)

        def in_child(x):
            return double(x)

        assert double(1) == 2
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(in_child, (4,)).get(20))
    """
    assert run(script(tmp_path, source)).stdout == "8\n"
