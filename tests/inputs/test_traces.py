"""Spoilt traces, through `explain` in all its forms and through `simulate`."""

import json
import os
import random
import re
import threading
import tracemalloc

import graphs
import launch
import pytest
import spoiling
from explaining import simulated
from spoiling import SAMPLES, assert_clear, command, seeded, strict_json

from trimtab.errors import UsageError
from trimtab.trace import reading

RUNTIME = SAMPLES / "runtime-1.trace"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "simulation.trace"
    simulated(path, graphs.cholesky(4), graphs.mirage(2, 2, 4))
    return {"runtime": RUNTIME, "job": SAMPLES / "job-trace-1.trace", "simulation": path}


@pytest.fixture
def path(folder):
    return folder / "été 1.trace"


def parsed(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def save(path, lines):
    path.write_bytes(b"".join(spoiling.encoded(line) + b"\n" for line in lines))
    return path


def summary(path):
    return strict_json(command("explain", path, "--json"))["traces"][0] | {"path": ""}


def spoil_cells(rng, lines):
    """Change one cell of a column, or several, or all. Every column is as likely."""
    name = rng.choice(sorted({name for line in lines for name in line.get("tables", ())}))
    width = len(lines[0]["columns"][name])
    column, share = rng.randrange(width), rng.choice([0, 0, 0.3, 1])
    tables = [line["tables"][name] for line in lines if name in line.get("tables", ())]
    cells = [(table, at) for table in tables for at in range(column, len(table), width)]
    pool = [table[at] for table, at in cells]
    value = rng.choice([spoiling.odd_value(rng, 0), rng.choice(pool), pool[0], 2**49, 0])
    for table, at in rng.sample(cells, max(1, int(share * len(cells)))):
        table[at] = value


def spoil_tables(rng, lines):
    """Leave a table with few of its rows, or with none."""
    name = rng.choice(sorted(lines[0]["columns"]))
    left = rng.choice([0, 1, 2, 3]) * len(lines[0]["columns"][name])
    for line in lines[1:]:
        if cells := line.get("tables", {}).get(name):
            line["tables"][name], left = cells[:left], max(0, left - len(cells))


def spoil_facts(rng, lines):
    """Edit mostly what is in no table: the header, the texts, the cards and the end."""
    line = rng.choice([lines[0], lines[0], lines[1], lines[-1]])
    kept = {
        key: line.pop(key) for key in ("tables", "columns") if key in line and rng.random() < 0.9
    }
    if line:
        spoiling.edit(rng, line)
    line |= kept


def spoil_order(rng, lines):
    lines[1:] = rng.choices(lines[1:], k=len(lines))


def spoilt(rng, original):
    if rng.random() < 0.1:
        return spoiling.damaged(rng, original.read_bytes())
    lines = parsed(original)
    for _ in range(rng.choice([0, 1, 1, 1, 3])):
        spoil_cells(rng, lines)
    rng.choice([spoil_cells, spoil_tables, spoil_facts, spoil_order])(rng, lines)
    return b"\n".join(map(spoiling.encoded, lines))


def check_explained(path, original):
    html, export = path.with_suffix(".html"), path.with_suffix(".json")
    outputs = ("--html", html, "--perfetto", export)
    explained = strict_json(command("explain", path, original, "--json", *outputs))
    own = explained["traces"][0]
    assert min(own["time_s"].values()) >= -1e-6 and own["dropped_rows"] >= 0
    assert all(d["use"] >= -1e-6 and d["received_bytes"] >= 0 for d in own["devices"])
    if own["tasks"]:
        assert 0 <= own["lower_bound_s"] <= own["tasks_s"] <= own["seconds"]
        assert sum(own["time_s"].values()) == pytest.approx(own["tasks_s"], abs=1e-6)
    longest = max(trace["seconds"] for trace in explained["traces"])
    assert all(0 <= finding["lost_s"] <= longest for finding in explained["findings"])
    for drawn in re.findall(r'class="trace">(.*?)</script>', html.read_text(), re.DOTALL):
        assert strict_json(drawn)["seconds"] <= longest
    for event in strict_json(export.read_text())["traceEvents"]:
        assert min(event.get("ts", 0), event.get("dur", 0)) >= 0
        assert None not in event.get("args", {}).values()
    words = command("explain", path)
    assert words.replace("\n", "").isprintable()
    assert not re.search(r"\b(nan|inf)\b| -\d", words), words


def check_simulated(path, flags):
    again = path.with_suffix(".again")
    outcome = strict_json(command("simulate", path, "--json", "--trace", again, *flags))
    assert 0 <= outcome["lower_bound_s"] <= outcome["makespan_s"] * (1 + 1e-9) + 1e-6
    assert reading.read(str(again)).damaged_lines == 0


@pytest.mark.parametrize("source", ["runtime", "job", "simulation"])
@seeded(40)
def test_a_spoilt_trace_gives_sane_figures_or_one_line(seed, source, originals, path):
    rng = random.Random(seed)
    path.write_bytes(data := spoilt(rng, originals[source]))
    try:
        check_explained(path, originals[source])
        check_simulated(path, rng.choice([(), ("--gpus", 0), ("--gpus", 3, "--cpus", 1)]))
    except UsageError as error:
        assert_clear(error, path.with_suffix(""))  # Or the trace that `simulate` was to write.
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("runs", "end", 2**62),
        ("runs", "start", 0),
        ("runs", "device", 1025),
        ("copies", "nbytes", 2**50 + 1),
        ("cpu_samples", "ran", -2),
        ("gpu_samples", "percent", 101),
        ("tasks", "task", 2**63),
        ("uses", "writes", "yes"),
    ],
)
def test_an_impossible_cell_costs_the_rows_of_its_line_and_no_more(table, column, value, path):
    lines = parsed(RUNTIME)
    line = next(line for line in reversed(lines) if table in line.get("tables", ()))
    lines[1]["texts"] |= line.pop("texts", {})
    tables = line.pop("tables")
    expected = summary(save(path, lines)) | {"damaged_lines": 1}
    tables[table][lines[0]["columns"][table].index(column)] = value
    lines.insert(2, {"tables": tables})
    assert summary(save(path, lines)) == expected


def test_later_lines_keep_the_texts_of_one_whose_rows_are_skipped(path):
    lines = parsed(RUNTIME)
    lines[1]["tables"]["runs"][lines[0]["columns"]["runs"].index("device")] = -1
    trace = reading.read(str(save(path, lines)))
    assert trace.damaged_lines == 1 and trace.gpus[1].name == "Emulated GPU"
    assert "" not in {trace.texts[outcome] for outcome in trace.runs.outcome}


def test_the_many_short_lines_of_a_long_job_take_little_memory(path, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_BYTES", 20_000)
    header, count = parsed(RUNTIME)[0], 10_000
    rows = ([header["began"] + n * 10**8, n, 0, 0, 0, 0, 1, 0] for n in range(count))
    save(path, [header, *({"tables": {"cpu_samples": row}} for row in rows)])
    tracemalloc.start()
    try:
        samples, peak = reading.read(str(path)).cpu_samples, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert samples.ran.tolist() == list(range(count))
    assert peak < 5 * sum(column.nbytes for column in samples)


@pytest.mark.posix  # On Windows, a file that is made longer is filled with zeros.
def test_a_line_past_the_limit_is_refused(path):
    path.write_bytes(RUNTIME.read_bytes())
    os.truncate(path, 1 << 40)
    with pytest.raises(UsageError, match="a line of over 256 MiB"):
        command("explain", path)


def test_more_cards_than_can_be_simulated_are_explained(path):
    lines = parsed(RUNTIME)
    lines[1]["gpus"] = [{"device": n, "name": "", "memory": 1 << 30} for n in range(1, 66)]
    assert len(summary(save(path, lines))["devices"]) == 66
    with pytest.raises(UsageError, match="has 65 GPUs; give --gpus"):
        command("simulate", path)
    assert "cuda:1 " in command("simulate", path, "--gpus", 2)


@pytest.mark.parametrize("name", ["été 1.trace", "latin-\udce9.trace", "<b>&'.trace"], ids=range(3))
def test_a_trace_from_windows_gives_the_same_in_every_form(name, folder):
    def results(path):
        check_explained(path, path)
        events = strict_json(path.with_suffix(".json").read_text())["traceEvents"]
        return summary(path), events[1:], command("simulate", path, "--gpus", 2)

    (clean := folder / "clean.trace").write_bytes(RUNTIME.read_bytes())
    (path := folder / name).write_bytes(spoiling.as_windows_saves(RUNTIME.read_bytes()))
    assert results(path) == results(clean)


@pytest.mark.parametrize("action", ["explain", "simulate"])
@pytest.mark.posix
def test_a_trace_may_come_through_a_pipe(action, path):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[RUNTIME.read_bytes()], daemon=True).start()
    assert command(action, path).splitlines()[1:] == command(action, RUNTIME).splitlines()[1:]


def test_a_replay_is_never_below_its_lower_bound(path):
    """Most runs are as long as their kind's median, but not the first."""
    lines, runs = parsed(RUNTIME)[:1], []
    began, columns = lines[0]["began"], lines[0]["columns"]["runs"]
    for task, (start, end) in enumerate([(0, 1), (1, 11), (11, 21)], 1):
        known = {"task": task, "start": began + start * 10**9, "end": began + end * 10**9}
        runs += [(known | {"outcome": 1}).get(column, 0) for column in columns]
    tasks = [cell for task in (1, 2, 3) for cell in (task, 0, began, 0)]
    save(path, [*lines, {"texts": {1: "ok"}, "tables": {"runs": runs, "tasks": tasks}}])
    outcome = strict_json(command("simulate", path, "--cpus", 1, "--json"))
    assert (outcome["lower_bound_s"], outcome["makespan_s"]) == pytest.approx((21, 21))


def test_a_name_that_the_terminal_cannot_show(folder):
    (path := folder / "\N{SNOWMAN}.trace").write_bytes((SAMPLES / "runtime-1.trace").read_bytes())
    assert "\\u2603.trace" in launch.output("explain", path, env={"PYTHONIOENCODING": "ascii"})
