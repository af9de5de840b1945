"""`--perfetto`. Perfetto's parser is not on PyPI, so `Imported` holds the export to its rules.

They are those of Perfetto's "Visualizing external trace formats", and of its JSON importer.
"""

import json
import os
import tracemalloc
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from launch import output

import trimtab as tt
from trimtab.diagnosis import perfetto, report


class Imported:
    def __init__(self, *traces):
        path = traces[0].with_name("export.json")
        output("explain", *traces, "--perfetto", path)
        events = json.loads(path.read_bytes(), parse_constant=pytest.fail)["traceEvents"]
        self.processes, self.threads, self.flows = {}, {}, []
        self.tracks, self.counters, owners, begun = defaultdict(list), defaultdict(list), {}, {}
        for event in events:
            assert event["ph"] in "MXiCsf" and 0 < event["pid"] < 1 << 32 and event["name"]
            # Threads are known by their number alone.
            assert owners.setdefault(event.get("tid", event["pid"]), event["pid"]) == event["pid"]
            if event["ph"] == "M" and event["name"].endswith("_name"):
                names = self.processes if event["name"] == "process_name" else self.threads
                names[event["tid"]] = event["args"]["name"]
        for event in sorted((e for e in events if e["ph"] != "M"), key=lambda e: e["ts"]):
            # Microseconds are cut down to whole nanoseconds.
            start, length = int(event["ts"] * 1000), int(event.get("dur", 0) * 1000)
            assert start >= 0 and length >= 0
            if event["ph"] == "C":
                for series, value in event["args"].items():
                    self.counters[f"{event['name']} {series}"].append(float(value))
                continue
            assert event["tid"] in self.threads
            track = self.tracks[event["tid"]]
            if event["ph"] in "Xi":
                assert not track or track[-1]["end"] <= start, "slices overlap"
                track.append(event | {"end": start + length})
                continue
            assert start < track[-1]["end"], "a flow has no slice around it"
            flow = event["id"], event["cat"], event["name"]
            if event["ph"] == "s":
                assert flow not in begun
                begun[flow] = track[-1]
            else:
                assert event["bp"] == "e"
                self.flows.append((begun[flow]["args"]["task"], track[-1]["args"]["task"]))
        assert len(self.flows) == len(begun)

    def on(self, prefix):
        tids = (tid for tid, name in self.threads.items() if name.startswith(prefix))
        return [event for tid in tids for event in self.tracks[tid]]

    def of(self, category):
        return [event for event in self.on("") if event["cat"] == category]


def test_a_simulation_has_every_run_copy_eviction_and_dependency(simulated):
    path, simulation = simulated()
    imported, schedule, steps = Imported(path), simulation.schedule, simulation.workload.tasks
    runs = {event["args"]["task"] - 1: event for event in imported.of("run")}
    assert len(imported.of("run")) == len(steps)
    for run in schedule.tasks:
        event = runs[run["task"]]
        assert event["name"] == steps[run["task"]].kind
        assert imported.threads[event["tid"]].split()[0] == run["device"]
        span = [event["ts"], event["ts"] + event["dur"]]
        assert span == pytest.approx([run["start"] * 1e6, run["end"] * 1e6], abs=0.003)
    assert len({event["tid"] for event in imported.on("cpu worker")}) == 3
    copies = Counter(copy["dst"] for copy in schedule.copies)
    assert len(imported.on("cuda:1 uploads")) == copies["cuda:1"] > 0
    assert len(imported.of("copy")) == len(schedule.copies)
    assert len(imported.of("mark")) == sum(simulation.evictions) > 0
    writers, edges = {}, set()
    for task, step in enumerate(steps, 1):
        edges |= {(writers[name], task) for name in step.uses if name in writers}
        writers |= dict.fromkeys(step.updates, task)
    assert sorted(imported.flows) == sorted(edges)
    live = imported.counters["cuda:0 memory (bytes) live"]
    assert 0 <= min(live) < max(live) <= simulation.machine.gpu_memory_bytes["cuda:0"]


def test_runs_that_overlap_or_touch_or_take_no_time(made):
    trace, name = made(), '"\\</script>é'
    for start, end in ((0, 2), (1, 3), (1.5, 1.5), (2, 2), (2, 4)):
        trace.task(name, start, end, after=[1] if start else [])
    for start, end in pairwise(5 + n * 1.001e-6 for n in range(2000)):
        trace.task("touching", start, end)
    imported = Imported(trace.done())
    assert Counter(event["name"] for event in imported.of("run")) == {name: 5, "touching": 1999}
    assert list(imported.threads.values()) == [f"cpu worker 0{n}" for n in ("", " (2)", " (3)")]


def test_traces_are_processes_on_one_clock(tmp_path, job):
    paths = [tmp_path / "first.trace", tmp_path / "second.trace"]
    for path in paths:
        with tt.Runtime(trace=path, gpus=0):
            double = tt.task(lambda x: 2 * x)
            assert double.submit(double.submit(1)).result() == 4
    imported = Imported(*reversed(paths), job)
    assert [name.split(" on ")[0] for name in imported.processes.values()] == [
        str(path) for path in (*reversed(paths), job)
    ]
    runs = sorted(imported.of("run"), key=lambda event: event["ts"])
    assert [event["pid"] for event in runs] == [2, 2, 1, 1]
    assert runs[0]["ts"] > 0.5e6  # The job came first, and took this long.
    assert max(imported.counters["host memory (bytes) resident"]) > 1 << 20


def test_a_long_gap_between_traces_is_shortened(made):
    paths = []
    for name, began in (("old", 1.0e9), ("peer", 1.0e9 + 0.25), ("new", 1.8e9)):
        trace = made(name)
        trace.task(name, 0, 1)
        text = trace.done().read_text().replace('"unix_time":0.0', f'"unix_time":{began}')
        trace.path.write_text(text)
        paths.append(trace.path)
    starts = {event["name"]: event["ts"] / 1e6 for event in Imported(*paths).of("run")}
    assert starts == {"old": 0, "peer": 0.25, "new": 3601.25}


def test_shortages_of_memory_are_instants_slices_and_counters(short_of_memory):
    imported = Imported(short_of_memory)
    oom = imported.on("cuda:0 out of memory")[0]
    assert (oom["ph"], oom["args"]["function"]) == ("i", "hungry")
    [wait] = imported.on("cuda:0 waiting for memory")
    [run] = (event for event in imported.of("run") if event["name"] == "patient")
    assert wait["ts"] + wait["dur"] == pytest.approx(run["ts"], abs=0.003) and wait["dur"] > 1e5
    assert max(imported.counters["cuda:0 memory (bytes) outside"]) == 50 << 20


def test_an_empty_trace_is_a_process_with_nothing_in_it(made):
    imported = Imported(made().done())
    assert (len(imported.processes), imported.threads) == (1, {})


def test_events_are_not_held_in_memory(made):
    trace = made()
    for n in range(40_000):
        trace.task("step", n, n + 0.5, after=range(max(1, n - 1), n + 1))
    [analysis] = report.analyse_all([str(trace.done())])
    assert analysis.critical_path[0] > 0
    tracemalloc.start()
    with open(os.devnull, "wb") as file:
        perfetto.write(file, [analysis])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # As text they come to 24 MB, and as objects to four times that.
