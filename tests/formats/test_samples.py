"""Files that earlier versions wrote, which every later one must open with the same values.

A sample is never edited or made anew. A new format gets a new sample, beside the old one.
"""

import json
import re
import shutil
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import msgspec
import numpy as np
import pytest
import torch
from formats import loops
from referee import check
from resumable.helpers import run_until
from spoiling import SAMPLES, command

import trimtab as tt
from trimtab import history
from trimtab.checkpoints import file as checkpoint
from trimtab.devices import locks
from trimtab.doctor import baseline
from trimtab.doctor import files as doctor
from trimtab.doctor import model as checkups
from trimtab.history import History, Measurement, Usage
from trimtab.jobs import limits, records, sweeps
from trimtab.jobs.limits import Limits
from trimtab.ledger import entries
from trimtab.ledger import files as ledger
from trimtab.ledger.entries import Grant, Report, Request
from trimtab.simulator import files as simulator
from trimtab.simulator.driver import Schedule
from trimtab.simulator.files import Route, Step
from trimtab.trace import reading, schema

MiB, GiB = 1 << 20, 1 << 30
Best = namedtuple("Best", "loss step")
VERSIONS = {
    "checkpoint": checkpoint.VERSION,
    "checkpoint-values": checkpoint.VERSION,
    "doctor": checkups.FORMAT,
    "doctor-history": checkups.FORMAT,
    "history": history.store.FORMAT,
    "job": records.FORMAT,
    "job-trace": schema.FORMAT,
    "ledger": entries.FORMAT,
    "machine": simulator.FORMAT,
    "runtime": schema.FORMAT,
    "schedule": simulator.FORMAT,
    "settings": limits.FORMAT,
    "workload": simulator.FORMAT,
}


def placed(name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / name, path)
    return path


@pytest.mark.parametrize("kind", VERSIONS)
def test_every_version_has_a_sample_that_tells_of_no_real_machine(kind):
    for version in range(1, VERSIONS[kind] + 1):
        [path] = SAMPLES.glob(f"{kind}-{version}.*")
        assert not re.search(rb'/(home|root|tmp|Users)/|"host": ?"(?!node1")', path.read_bytes())


def checkpoint_in(folder, name):
    return placed(f"{name}.trimtab", folder / "checkpoint-000001.trimtab").parent


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint(tmp_path, version):
    folder = checkpoint_in(tmp_path / "loop", f"checkpoint-{version}")
    model = torch.nn.Linear(2, 1, bias=False)
    state = {
        "model": model,
        "opt": torch.optim.SGD(model.parameters(), momentum=0.5),
        "grid": np.zeros((2, 3), order="F"),
        "rng": np.random.default_rng(),
        "best": None,
    }
    assert run_until(1, folder, state) == [3]
    assert model.weight.tolist() == [[-0.5, -2.0]]
    assert state["opt"].state[model.weight]["momentum_buffer"].tolist() == [[1.5, 4.0]]
    assert state["grid"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state["rng"].random() == np.random.default_rng(7).random()
    assert state["best"] == {(1, "a"): 0.25, 2: {b"x"}, "big": 1 << 70}


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_the_rarer_values(tmp_path, version):
    folder = checkpoint_in(tmp_path / "loop", f"checkpoint-values-{version}")
    state = {"handle": tt.data(np.zeros(2)), "best": Best(0, 0), "plain": None, "tensors": None}
    assert run_until(1, folder, state) == [1]
    assert state["handle"].get().tolist() == [1, 2] and state["best"] == Best(0.5, 3)
    expected = [np.float16(1.5), 1 + 2j, bytearray(b"ab"), b"x" * 300, deque([1, 2], maxlen=3)]
    expected += [frozenset({1}), Counter(a=2), defaultdict(list, a=[1]), OrderedDict(b=1, a=2)]
    expected += [torch.Size([2, 3]), torch.bfloat16]
    assert list(map(repr, state["plain"])) == list(map(repr, expected))
    sparse, weight = state["tensors"]
    assert sparse.is_sparse and sparse.to_dense().tolist() == [[0, 3], [0, 0]]
    assert (weight.dtype, weight.tolist(), weight.grad.tolist()) == (torch.bfloat16, [2], [4])


def test_checkpoints_of_nested_loops_with_a_loaders_position(tmp_path, caplog):
    folder = checkpoint_in(tmp_path / "loop", "checkpoint-epochs-1")
    checkpoint_in(folder / "batches", "checkpoint-batches-1")
    assert loops.epochs(folder, stop=5) == ([0, 2, 4, 6] * 3, 12, 12)
    assert not caplog.records


def test_a_checkpoint_of_attributes_views_and_draws(tmp_path, caplog):
    folder = checkpoint_in(tmp_path / "loop", "checkpoint-changes-2")
    assert loops.changes(folder, stop=2) == loops.changes(None)
    assert not caplog.records


def test_a_history(caplog):
    placed("history-1.sqlite", (known := History()).path)
    code, family = "0f1e2d3c", "torch.float32/1"
    assert sorted(known.load(code)) == [
        Measurement(code, family, "cpu/1", "(1024,)", 4096, [0.5, 0.25, 0.75], 2.0),
        Measurement(
            code, family, "memory on Emulated GPU", "(1024,) of 4096 bytes", 4096, [8192], None
        ),
    ]
    assert known.load("copies") == [
        Measurement("copies", "GPU-0", "in", "1048576", MiB, [1e-4], 3e-4)
    ]
    runs = [
        Usage(600.0, 1150.0, 2 * GiB, 1, 5 * GiB, True, from_start=False, leases=True),
        Usage(61.5, 120.0, GiB, 1, 3 * GiB, False, ran_out_at=3 * GiB),
    ]
    known.save_run("4b5a6978", runs[1])
    assert known.load_runs("4b5a6978", 5) == [runs[1], *runs] and not caplog.records


def test_a_job_record():
    placed("job-1.json", records.root() / "0a1b2c3d" / "job.json")
    record = records.load("0a1b2c3d")
    assert record.is_resumable and record.command == ["python", "train.py", "caf\udce9"]
    assert record.limits == Limits(cpus=1, gpu_memory=6 * GiB, fallback="cpu")
    assert (record.name, record.cwd, record.submitted) == ("train", "/srv/train", 1798200000)
    assert (record.environment, record.withheld) == ({"PATH": "/usr/bin"}, ["HF_TOKEN"])


def test_a_sweeps_record():
    folder = records.root() / "1b2c3d4e"
    placed("job-2.json", folder / "job.json")
    placed("sweep-values-2.json", folder / "values.json")
    placed("sweep-jobs-2.txt", folder / "jobs.txt")
    sweep = records.load("1b2c3d4e")
    assert (sweep.after, sweep.limits) == (["0a1b2c3d"], Limits(priority=-2, time=3600))
    assert [
        (job.id, job.command[-1], job.state, job.exit_status, job.seconds)
        for job in sweeps.members(sweep)
    ] == [
        ("1b2c3d4en1", "--rate=0.1", "finished", 0, 61.5),
        ("1b2c3d4en2", "--rate=très vite", "failed", -9, 2),
        ("1b2c3d4en3", "--rate=1e-3", "open", None, None),
    ]


def test_a_ledger_entry():
    with placed("ledger-1.entry", ledger.location() / "a.entry").open("rb+") as file:
        locks.hold(file.fileno())
        [entry] = ledger.read_all(ledger.location())
    name = "entraîner"
    assert (entry.kind, entry.name, entry.pid, entry.since) == ("job", name, 4242, 100.5)
    assert (entry.job, entry.parent, entry.pid_space) == ("0a1b2c3d", "9f8e7d6c", 4026531836)
    assert entry.grant == Grant(cores=(2, 3), memory=GiB, cards={"GPU-0": 6 * GiB}, slot=name)
    assert (entry.base, entry.outside) == ({"GPU-0": MiB}, {"GPU-0": 2 * MiB})
    assert entry.request == Request(1, (0, 1), MiB, 1, ("GPU-1",), None, GiB, name, 2)
    assert (entry.asked, entry.beat, entry.short) == (160, 161, {"gpu"})
    assert entry.report == Report(101, 1.5, GiB // 2, True, 0.25, (400, 380, 450), 300)


def test_settings(tmp_path):
    placed("settings-1.toml", tmp_path / "trimtab.toml")
    assert limits.resolve({}, "train", tmp_path) == Limits(1, 2 * GiB, 1, 6 * GiB, 3, 90, "cpu", 2)
    assert limits.resolve({}, "embed.py", tmp_path) == Limits(gpu_memory=2 * 10**9, wait=30)


def test_a_runtimes_trace():
    trace = reading.read(str(SAMPLES / "runtime-1.trace"))
    tables = (trace.tasks, trace.inputs, trace.uses, trace.runs, trace.copies, trace.drops)
    assert [len(table[0]) for table in tables] == [33, 11, 20, 34, 36, 14]
    assert (trace.is_closed, trace.damaged_lines, trace.seconds) == (True, 0, 1.08734156)
    assert trace.gpus == {1: schema.Gpu(1, "Emulated GPU", 64 * MiB)}
    assert {"double", "wide", "abs"} <= {trace.texts[name] for name in trace.tasks.name}
    run = reading.select(trace.runs, -1)
    assert (run.task, run.start, run.end, run.result_bytes) == (30, 0.777115996, 0.777242733, 176)
    assert (trace.texts[run.why], trace.texts[run.outcome]) == ("join", "ok")
    assert reading.select(trace.inputs, -1) == (28, 27)
    assert reading.select(trace.uses, -1) == (33, 8, 1, 4 * MiB)
    assert reading.select(trace.copies, -1) == (0, 1, 0, 0.776596171, 0.776799653, 28)
    assert reading.select(trace.drops, -1) == (8, 1, 0.771492691, 4 * MiB, 1)
    assert np.count_nonzero(trace.events.kind == trace.number("oom")) == 1
    assert (trace.cpu_samples.ran[-1], trace.gpu_samples.frees[-1]) == (2479963864, 12)


def test_a_jobs_trace():
    trace = reading.read(str(SAMPLES / "job-trace-1.trace"))
    assert (trace.header.source, trace.header.program) == ("job", "python sample.py")
    assert (trace.is_closed, trace.damaged_lines, trace.seconds) == (True, 0, 7.292630861)
    assert (len(trace.cpu_samples.time), trace.gpu_samples.held_bytes.max()) == (161, 32 * MiB)
    [summary] = json.loads(command("explain", trace.path, "--json"))["traces"]
    assert summary["time_s"]["gpu"] == pytest.approx(0.984, abs=1e-3)


def test_a_machine_a_workload_and_their_schedule(tmp_path):
    paths = [str(SAMPLES / f"{kind}-1.json") for kind in ("workload", "machine")]
    machine = simulator.load_machine(paths[1])
    assert (machine.cpu_workers, machine.bus_bytes_per_s) == (2, {"host": 1e8})
    assert machine.gpu_memory_bytes == {"cuda:0": 2_500_000, "cuda:1": 8_000_000}
    assert machine.routes[0] == Route("cpu", "cuda:0", 1e9, 0.001, ("host",))
    assert machine.routes[3] == Route("cuda:1", "cpu", 2e7, 0, ())
    workload = simulator.load_workload(paths[0], machine)
    assert workload.data_bytes == dict.fromkeys("ébc", 10**6)
    assert [workload.time("scale", device) for device in machine.devices] == [9, 0.1, None]
    assert workload.tasks[1:] == [Step("scale", ("c",), ("é",)), Step("log", ("é",))]

    # Only other programs read a schedule, so what is written must keep its keys.
    old = (SAMPLES / "schedule-1.json").read_bytes()
    check(workload, machine, schedule := msgspec.json.decode(old, type=Schedule))
    assert schedule.makespan == 0.753
    command("simulate", paths[0], "--machine", paths[1], "--schedule", tmp_path / "new.json")
    old, new = json.loads(old), json.loads((tmp_path / "new.json").read_bytes())
    assert new.pop("format") == old.pop("format")
    assert all(new[table][0].keys() >= rows[0].keys() for table, rows in old.items())


def test_the_doctors_files():
    checkup = doctor.read(SAMPLES / "doctor-1.json", "doctor", checkups.Checkup)
    host, gpu = checkup.host, checkup.gpus[1]
    assert (checkup.taken, host.name, host.cores) == ("2026-12-25T17:42:44+00:00", "node1", 2)
    assert (host.locked_limit_bytes, host.settings["driver"]) == (8 * MiB, "580.0")
    assert (gpu.index, str(gpu.link), gpu.power_limit_w) == (1, "PCIe 3.0 x16", 250)
    assert gpu.figures["matrix_flops"] == 55639399845.415855
    placed("doctor-history-1.json", baseline.path())
    known = baseline.load()
    for subject in checkup.subjects:
        assert known.of(subject).readings == {k: [v] for k, v in subject.figures.items()}
    assert known.of(gpu).settings["power limit"] == "250 W"
