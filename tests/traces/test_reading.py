"""Traces as they reach `explain`: cut off, mangled, from other versions, or no traces at all."""

import json
import random

import graphs
import numpy as np
import pytest
from explaining import explain, simulated
from graphs import Program, mirage
from launch import output, refusal
from spoiling import SAMPLES

from trimtab.diagnosis import report, spans
from trimtab.diagnosis.analysis import Analysis
from trimtab.simulator import bounds
from trimtab.trace import reading

SAMPLE = SAMPLES / "runtime-1.trace"


def without_paths(explained):
    return json.dumps(explained).replace(json.dumps(explained["traces"][0]["path"]), "")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n\n").rstrip(),
        lambda text: b"\n".join(json.dumps(json.loads(x)).encode() for x in text.splitlines()),
        lambda text: text.replace(b'"tables":{', b'"later":1,"tables":{"new":[1],'),
    ],
    ids=["BOM", "CRLF", "blank lines", "spaces", "additions"],
)
def test_a_trace_that_was_saved_again_reads_the_same(path, change):
    path.write_bytes(change(SAMPLE.read_bytes()))
    assert without_paths(explain(path)) == without_paths(explain(SAMPLE))


def test_a_trace_cut_anywhere_opens_with_all_its_whole_lines(path):
    whole = SAMPLE.read_bytes()
    header, rng = whole.index(b"\n"), random.Random(0)
    for length in [header, *(rng.randrange(header, len(whole) - 2) for _ in range(40))]:
        path.write_bytes(whole[:length])
        lines = [json.loads(x) for x in whole[: length + 1].split(b"\n")[1:-1]]
        cells = sum(len(line.get("tables", {}).get("tasks", ())) for line in lines)
        assert len(reading.read(str(path)).tasks.task) == cells // 4
        assert "cut off" in " ".join(report.in_words(explain(path)).split())


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a trimtab trace"),
        (b"\x89PNG\0" * 9, "not a trimtab trace"),
        (b'{"traceEvents": []}', "not a trimtab trace"),
        (b'{"trimtab_trace": 2, "all": "different"}\n', "format 2, from a newer trimtab"),
        (b'{"trimtab_trace": 1, "source": "runt', "damaged"),
        (b'{"trimtab_trace": 1, "x": ' + b"[" * 100_000, "damaged"),
        (SAMPLE.read_bytes() * 2, "several traces"),
        (None, "No such file"),
    ],
    ids=range(8),
)
def test_what_is_no_trace_gets_one_line(path, content, complaint):
    if content is not None:
        path.write_bytes(content)
    assert complaint in refusal("explain", path)


def test_names_reach_the_terminal_as_text(path):
    path.write_bytes(SAMPLE.read_bytes().replace(b'"program":"', b'"program":"\\u001b[2J\\n'))
    assert "\\x1b[2J\\n" in output("explain", path)


@pytest.mark.parametrize("seed", range(30))
def test_the_time_adds_up_and_the_critical_path_is_the_simulators(path, seed):
    rng, program = random.Random(seed), Program()
    for _ in range(rng.randint(1, 80)):
        names = rng.sample(range(8), 3)
        program.call(rng.choice("ab"), names[: rng.randint(0, 2)], names[2:] * rng.randint(0, 1))
    workload = program.timed(a=(10, 1), b=(3, 7))
    analysis = Analysis(reading.read(str(simulated(path, workload, mirage(3, 0)))))
    assert analysis.critical_path[0] == pytest.approx(
        bounds._critical_path(workload, {"a": 0.01, "b": 0.003})
    )
    analysis = Analysis(reading.read(str(simulated(path, workload, mirage(2, 2, 4)))))
    for uses in analysis.breakdown.devices.values():
        assert sum(uses.values()) == pytest.approx(analysis.breakdown.seconds)
    assert max(analysis.critical_path[0], analysis.area) <= analysis.breakdown.seconds + 1e-6


def test_a_gpus_wait_for_its_first_copy_is_counted_exactly(path):
    [summary] = explain(simulated(path, graphs.batch(1), mirage(0, 1)))["traces"]
    assert summary["time_s"]["work"] == pytest.approx(0.003)
    assert summary["time_s"]["copies"] == pytest.approx(summary["tasks_s"] - 0.003)


def test_spans_agree_with_counting():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 50, 40) * 1.0
    ends, times = starts + rng.integers(0, 20, 40), np.arange(71.0)
    counts = [((starts <= time) & (time < ends)).sum() for time in times]
    assert spans.active(starts, ends, times).tolist() == counts
    assert spans.active(starts, ends, times, np.full(40, 2.0)).tolist() == [2 * c for c in counts]
    means = np.reshape(counts[:70], (7, 10)).mean(axis=1)
    assert spans.mean_active(starts, ends, times[::10]) == pytest.approx(means)
