"""What a trace holds, and what recording it must never cost."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import dask
import numpy as np
import pytest
import torch
import trimtab_emulator as emulator
from explaining import bandwidth, compute, explain
from launch import output, python, refusal
from support import Counters, MiB, busy, eventually, floats, run, scratch, script

import trimtab as tt
import trimtab.dask
from trimtab.diagnosis.graph import Graph
from trimtab.lanes.paging import Paging
from trimtab.runtime import recording
from trimtab.trace import reading, recorder

gpu = pytest.mark.gpu


def read(path):
    return reading.read(str(path))


def texts(trace, column):
    return [trace.texts[number] for number in column]


def edges(trace):
    graph = Graph(trace)
    return set(zip(graph.earlier.tolist(), graph.later.tolist(), strict=True))


def test_tasks_have_their_names_times_and_dependencies(path):
    @tt.task(updates="c")
    def add(a, c):
        c += a

    a, c = tt.data(np.ones(3)), tt.data(np.zeros(3))
    with tt.Runtime(trace=path) as runtime:
        nap = runtime.submit(time.sleep, 0.05)
        runtime.submit(repr, nap)
        add.submit(a, c), add.submit(a, c), add.submit(c, a)
    trace = read(path)
    assert texts(trace, trace.tasks.name) == ["sleep", "repr", "add", "add", "add"]
    assert edges(trace) == {(0, 1), (2, 3), (3, 4), (2, 4)}
    runs = reading.select(trace.runs, np.argsort(trace.runs.task))
    assert runs.end[0] - runs.start[0] >= 0.05 and runs.end[0] <= runs.start[1]
    assert set(trace.uses.nbytes) == {24} and trace.is_closed


def test_failures_cancellations_and_outside_futures_do_not_look_like_waiting_tasks(path):
    outside = Future()
    with tt.Runtime(cpus=1, trace=path) as runtime:
        failed = runtime.submit(divmod, 1, 0)
        runtime.submit(repr, failed)
        runtime.submit(repr, outside)
        runtime.submit(compute, 0.2)
        runtime.submit(repr, 0).cancel()
        time.sleep(0.4)
        outside.set_result(1)
    trace = read(path)
    assert sorted(texts(trace, trace.runs.outcome)) == ["failed", "ok", "ok"]
    [summary] = explain(path)["traces"]
    assert summary["time_s"]["scheduling"] < 0.1
    assert (summary["failed"], summary["unfinished"]) == ({"divmod": 1}, {})


def test_dask_tasks_have_their_own_names(path):
    with tt.Runtime(trace=path):
        dask.delayed(repr)(dask.delayed(abs)(-1)).compute(scheduler=trimtab.dask.get)
    trace = read(path)
    assert texts(trace, trace.tasks.name) == ["abs", "repr"] and edges(trace) == {(0, 1)}


def test_recording_runs_whatever_runs_without_it(path, monkeypatch):
    class Settings(dict):
        __getattr__ = dict.__getitem__

        def __call__(self, *values):
            time.sleep(0.002)
            return len(values)

    monkeypatch.setattr("sys.argv", [path])
    values = "\ud800", 10**5000, float("nan"), signal.SIGINT, None
    with tt.Runtime(trace=path) as runtime:
        assert runtime.submit(Settings(), *values).result() == 5
    trace = read(path)
    assert texts(trace, trace.tasks.name) == ["Settings"]


def test_the_same_arguments_have_the_same_digest_in_any_process(tmp_path):
    source = """
        import time, trimtab as tt
        for value in (None, "train", "eval", float("nan")):
            tt.task(lambda value: time.sleep(0.002))(value)
    """
    for seed in "12":
        env = {**os.environ, "TRIMTAB_TRACE": str(tmp_path / seed), "PYTHONHASHSEED": seed}
        subprocess.run(python(source), env=env, check=True)
    first, second = (read(tmp_path / seed).runs.numbers.tolist() for seed in "12")
    assert first == second and len(set(first[:3])) == 3


def test_the_verdict_names_what_failed_and_what_a_crash_cut_short(path):
    source = """
        import os, time, trimtab as tt
        tt.task(divmod).submit(1, 0).exception()
        tt.task(time.sleep).submit(100)
        while b'"sleep"' not in open(os.environ["TRIMTAB_TRACE"], "rb").read(): time.sleep(0.05)
        os._exit(0)
    """
    subprocess.run(python(source), env={**os.environ, "TRIMTAB_TRACE": str(path)}, check=True)
    words = " ".join(output("explain", path).split())
    assert "1 task raised an error: divmod(). 1 task had not ended: sleep()." in words


def test_samples_tell_the_cpu_time(path):
    with tt.Runtime(trace=path):
        compute(0.3)
        time.sleep(0.3)
    samples = read(path).cpu_samples
    assert np.ptp(samples.ran) / 1e9 == pytest.approx(0.3, abs=0.1) and len(samples.time) > 5
    assert samples.resident_bytes.max() > 10 * MiB


@gpu
def test_work_that_was_queued_early_starts_after_what_it_waited_for(path):
    @tt.task(on="gpu")
    def launch(x):
        busy(0.05)
        return x + 1

    with bandwidth("100MB/s"), tt.Runtime(gpus=1, trace=path):
        for _ in range(5):
            launch(floats(4))
    runs, copies = (trace := read(path)).runs, trace.copies
    assert (copies.end[copies.target == 1] <= runs.start + 1e-6).all()
    assert (runs.end <= copies.start[copies.target == 0] + 1e-6).all()


@gpu
def test_gpu_times_are_the_kernels_and_not_the_launches(path):
    @tt.task(on="gpu")
    def launch(x):
        busy(0.1)
        return x + 1

    counters = Counters()
    with tt.Runtime(gpus=1, trace=path):
        for _ in range(5):
            launch.submit(floats(1))
    trace = read(path)
    runs, copies = trace.runs, trace.copies
    assert runs.end - runs.start == pytest.approx([0.1] * 5, abs=0.03)
    assert (runs.start[1:] > runs.end[:-1] - 1e-3).all() and (runs.cpu < 5e7).all()
    assert copies.nbytes[copies.target == 1].sum() == counters.h2d_bytes == 5 * MiB
    assert copies.nbytes[copies.target == 0].sum() == counters.d2h_bytes == 5 * MiB
    assert (np.sort(copies.end[copies.target == 1]) <= runs.start + 1e-3).all()
    assert trace.gpus[1].memory == 64 * MiB and trace.gpu_samples.percent.max() > 80


@gpu
@pytest.mark.parametrize("make", [floats, lambda mib: floats(mib).numpy()])
def test_updates_to_plain_arguments_are_copies_too(path, make):
    @tt.task(on="gpu", updates="x")
    def add(x, y):
        x += y

    add.variant("cuda")(lambda x, y: x.add_(y).sum())
    counters = Counters()
    with tt.Runtime(gpus=1, trace=path):
        add(make(2), make(2))
    copies = read(path).copies
    assert copies.nbytes[copies.target == 0].sum() == counters.d2h_bytes == 2 * MiB + 4


@gpu
def test_the_gradients_of_pieces_are_copies_too(path):
    @tt.task(on="gpu", updates="model", split="x", combine="sum")
    def backward(model, x):
        model(x).sum().backward()

    model, counters = torch.nn.Linear(1024, 64), Counters()
    with tt.Runtime(gpus=1, gpu_memory="8MiB", trace=path):
        backward(model, torch.ones(4096, 1024))
    copies = read(path).copies
    assert copies.nbytes[copies.target == 0].sum() == pytest.approx(counters.d2h_bytes, rel=0.01)
    assert counters.d2h_bytes > 2 * model.weight.nbytes


@gpu
def test_evictions_and_write_backs(path):
    @tt.task(on="gpu", updates="x")
    def double(x):
        x *= 2

    tiles, counters = [tt.data(floats(4)) for _ in range(5)], Counters()
    with tt.Runtime(gpus=1, gpu_memory="10MiB", trace=path):
        for tile in tiles:
            double.submit(tile)
    trace = read(path)
    assert trace.drops.evicted.sum() == 3 and len(trace.drops.datum) == 5
    assert trace.copies.nbytes.sum() == counters.h2d_bytes + counters.d2h_bytes == 40 * MiB


@gpu
def test_running_out_of_memory_and_its_detours(path):
    @tt.task(split="x")
    def wide(x):
        scratch(len(x), x.device)
        return x

    @tt.task
    def huge(x):
        scratch(100, x.device)

    with tt.Runtime(gpus=1, trace=path):
        wide(torch.zeros(200))
        huge(torch.zeros(1))
    trace = read(path)
    assert {"oom", "split", "cpu"} <= set(texts(trace, trace.events.kind))
    assert {"trial", "join", "no-room"} <= set(texts(trace, trace.runs.why))
    assert explain(path)["traces"][0]["out_of_memory"] == texts(trace, trace.runs.outcome).count(
        "oom"
    )


@gpu
def test_a_wait_for_memory_and_who_holds_it(path):
    emulator.occupy(0, 60 * MiB)
    scratch(1, "cuda")
    with tt.Runtime(gpus=1, trace=path):
        future = tt.task(torch.neg, on="gpu").submit(floats(8))
        time.sleep(0.5)
        emulator.occupy(0, 0)
        future.result()
    assert explain(path)["traces"][0]["time_s"]["memory"] > 0.4
    assert read(path).gpu_samples.outside_bytes.max() == 60 * MiB


@gpu
def test_live_and_cached_memory(path):
    with tt.Runtime(trace=path):
        kept = scratch(8, "cuda:1")
        scratch(16, "cuda:1")
        time.sleep(0.1)
    last = reading.select(read(path).gpu_samples, -1)
    assert (last.device, last.live_bytes, last.cached_bytes) == (2, kept.nbytes, 16 * MiB)


def test_a_stalled_disk_stalls_no_task_and_every_dropped_row_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_CELLS", 20_000)
    monkeypatch.setattr(recording, "MOST_CELLS", 20_000)
    monkeypatch.setattr(recording, "FLUSH_S", 0.01)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader, True)
    with open(reader, "rb") as source, tt.Runtime(trace=pipe) as runtime:
        assert sum(runtime.map(abs, [1] * 40_000)) == 40_000
        held = runtime._submitter.engine.recording.tables
        assert max(map(len, held.values())) < 20_100
        copier = threading.Thread(target=lambda: (tmp_path / "copy").write_bytes(source.read()))
        copier.start()
        runtime.shutdown()
        copier.join()
    trace = read(tmp_path / "copy")
    assert (
        trace.dropped > 0 and len(trace.tasks.task) + len(trace.runs.task) + trace.dropped == 80_000
    )
    assert f"{trace.dropped:,} rows were dropped" in " ".join(output("explain", trace.path).split())


def test_a_full_disk_is_told_once_and_stops_nothing(caplog):
    with caplog.at_level(logging.WARNING, "trimtab"), tt.Runtime(trace="/dev/full") as runtime:
        assert runtime.submit(abs, -1).result() == 1
    assert ["No space left" in record.getMessage() for record in caplog.records] == [True]


def test_a_killed_program_leaves_a_trace_that_opens(path, start):
    source = """
        import time, trimtab as tt
        while True: tt.task(time.sleep)(0.005)
    """
    program = start(python(source), env={"TRIMTAB_TRACE": str(path)})
    eventually(lambda: path.exists() and path.read_bytes().count(b'"runs":[') > 2)
    program.send_signal(signal.SIGKILL)
    [summary] = json.loads(output("explain", "--json", path))["traces"]
    assert summary["tasks"] > 10 and not summary["complete"]


def test_an_earlier_trace_is_kept(path):
    for count in (1, 2, 3):
        with tt.Runtime(trace=path) as runtime:
            list(runtime.map(abs, range(count)))
    names = ("run.1.trace", "run.2.trace", "run.trace")
    assert [len(read(path.with_name(name)).tasks.task) for name in names] == [1, 2, 3]


def test_processes_that_share_a_path_lose_nothing(path, start):
    source = "import trimtab as tt\nfor _ in range(10):\n with tt.Runtime(): tt.task(abs)(1)"
    programs = [start(python(source), env={"TRIMTAB_TRACE": str(path)}) for _ in range(3)]
    assert [program.wait() for program in programs] == [0] * 3
    assert [len(read(each).runs.task) for each in path.parent.glob("run*")] == [1] * 30


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_leave_their_parent_its_trace(path, method):
    (program := path.with_name("program.py")).write_text(
        "import multiprocessing, trimtab as tt\n"
        "def work(count): list(tt.task(abs).map(range(count)))\n"
        "if __name__ == '__main__':\n"
        "    work(2)\n"
        f"    child = multiprocessing.get_context({method!r}).Process(target=work, args=[3])\n"
        "    child.start(); child.join(); print(child.pid)\n"
    )
    env = {**os.environ, "TRIMTAB_TRACE": str(path)}
    pid = int(subprocess.check_output([sys.executable, program], env=env))
    counts = {each.name: len(read(each).runs.task) for each in path.parent.glob("run*")}
    assert counts == {"run.trace": 2, f"run.pid{pid}.trace": 3}


@pytest.mark.parametrize("name", ["train.py", "missing/run.trace", "."])
def test_a_bad_path_is_refused_before_any_work(tmp_path, name):
    (tmp_path / "train.py").write_text("print('precious')")
    with pytest.raises(tt.TrimtabError, match="trace"):
        tt.Runtime(trace=tmp_path / name)
    assert "trace" in refusal("run", "--trace", tmp_path / name, "--", "echo", "ran")
    assert (tmp_path / "train.py").read_text() == "print('precious')"


@pytest.mark.parametrize("value", [True, 3, "", "a\0b"])
def test_what_is_no_path_is_refused(value):
    with pytest.raises(tt.TrimtabError, match="name of a file"):
        tt.Runtime(trace=value)


def test_a_job_is_explained_with_its_own_runtimes_and_no_other(tmp_path):
    folder = tmp_path / "été [1]"
    folder.mkdir()
    for count in (3, 5):
        source = f"import os, trimtab as tt\nos.chdir('/')\nlist(tt.task(abs).map(range({count})))"
        output("run", "--trace", "my run.trace", "--", *python(source), cwd=folder)
    for name, count in (("my run.1.trace", 3), ("my run.trace", 5)):
        summaries = explain(folder / name)["traces"]
        assert [(s["source"], s["tasks"]) for s in summaries] == [("job", 0), ("runtime", count)]


def test_a_job_counts_processes_that_come_and_go(path):
    # Without `site`, so that starting and ending add little even on a slow machine.
    burn = sys.executable, "-I", "-S", "-c", "import time\nwhile time.process_time() < 0.1: pass"
    output(
        "run",
        "--trace",
        path,
        "--",
        "sh",
        "-c",
        'for n in 1 2 3 4 5; do "$@"; done; sleep 1.2',
        "sh",
        *burn,
    )
    assert np.ptp(read(path).cpu_samples.ran) / 1e9 == pytest.approx(0.5, abs=0.15)


def test_loading_torch_between_two_submits_is_not_blamed_on_the_program(tmp_path):
    source = f"""
        import trimtab as tt
        with tt.Runtime(trace="{tmp_path}/run.trace"):
            tt.task(abs)(-1)
            tt.task(abs, on="gpu")(-1)
    """
    run(script(tmp_path, source, card="8MiB"))
    [summary] = json.loads(output("explain", tmp_path / "run.trace", "--json"))["traces"]
    assert summary["time_s"]["startup"] > summary["time_s"]["submission"]


@gpu
@pytest.mark.parametrize("wrap", [lambda x: x, tt.data], ids=["argument", "handle"])
def test_the_pagers_start_is_not_timed_as_an_upload(path, monkeypatch, wrap):
    def slow(around):
        def start_slowly(*args, **kwargs):
            if "-in-" in threading.current_thread().name:
                time.sleep(1)
            return around(*args, **kwargs)

        return start_slowly

    for name in ("around", "around_upload"):
        monkeypatch.setattr(Paging, name, slow(getattr(Paging, name)))
    with tt.Runtime(gpus=1, trace=path) as runtime:
        runtime.submit(tt.task(lambda x: None, on="gpu"), wrap(floats(1))).result()
    trace = read(path)
    assert trace.seconds > 1 > (trace.copies.end - trace.copies.start).max()
