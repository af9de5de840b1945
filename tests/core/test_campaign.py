"""The first seeds of the fault campaign. `make soak` plays a hundred times as many."""

import os
import subprocess
import sys

import campaign
import pytest
from machine import FAULTS
from programs import Program

from trimtab.core import dispatch, model, reuse
from trimtab.core.scheduler import Scheduler

SEEDS = 1000
#: The methods that the machine calls within other events, and so does not count.
UNCOUNTED = {"abort", "add_gpu", "decide", "leased", "lose", "resize"}


@pytest.fixture(autouse=True)
def isolated():
    """In place of the usual one, since the campaign validates the core itself."""


def test_no_deadlock_leak_or_lost_or_doubled_update():
    seen, reports = campaign.play_all(range(SEEDS), most_failures=3)
    assert not reports, "\n\n".join(reports)
    # A campaign that no longer reached something would pass all the same.
    events = {name for name in dir(Scheduler) if not name.startswith("_")} - UNCOUNTED
    reasons = (model.FASTEST, model.RELIEF, model.SOONEST, model.NO_ROOM, model.CARD_LOST)
    expected = [
        *events,
        *(f"fault: {fault}" for fault in FAULTS),
        *(f"why: {reason}" for reason in (*reasons, model.JOIN)),
        *("handed over", "parked", "held back", "nested", "eviction", "lease", "refuse"),
        *(
            "piece in place",
            "paged piece",
            "detour: page",
            "forwarded",
            "result on a card",
            "partial sum",
        ),
    ]
    assert [name for name in expected if not seen[name]] == []


def test_nor_in_graphs_that_prefetch_and_keep_order_whenever_they_can(monkeypatch):
    def graphs_only(program, machine, plain=Program.__init__):
        plain(program, machine)
        program._kinds = [program._tile] * 12 + program._kinds

    monkeypatch.setattr(Program, "__init__", graphs_only)
    monkeypatch.setattr(dispatch, "_PREFETCHED", 0.0)
    monkeypatch.setattr(reuse, "_GAIN", 100.0)
    seen, reports = campaign.play_all(range(SEEDS), most_failures=3)
    assert not reports, "\n\n".join(reports)
    assert seen["prefetch"] and seen["in program order"]


def test_nor_in_graphs_that_forward_and_accumulate(monkeypatch):
    def on_handles(program, machine, plain=Program.__init__):
        plain(program, machine)
        program._kinds = [program._tile] * 3 + [program._general] * 3 + program._kinds
        program._adding = program.random.choice([0, 1])

    monkeypatch.setattr(Program, "__init__", on_handles)
    seen, reports = campaign.play_all(range(SEEDS), most_failures=3)
    assert not reports, "\n\n".join(reports)
    assert seen["forwarded"] > 50 and seen["partial sum"] > 100


def test_a_seed_replays_alike_whatever_the_hashes_and_addresses():
    source = "import campaign\nfor seed in range(60): campaign.play(seed, print)"
    logs = [
        subprocess.check_output(
            [sys.executable, "-c", source],
            cwd=os.path.dirname(campaign.__file__),
            env={**os.environ, "PYTHONHASHSEED": hashes, "PYTHONMALLOC": allocator},
        )
        for hashes, allocator in (("1", "pymalloc"), ("2", "malloc"))
    ]
    assert logs[0] == logs[1] and logs[0].count(b"\n") > 3000


def test_a_failure_gives_the_command_that_replays_it(monkeypatch):
    monkeypatch.setattr(Scheduler, "finished", lambda *_: None)
    _, (report, *_) = campaign.play_all(range(10), most_failures=1)
    assert "deadlock" in report
    seed = int(report.split()[-1])
    events = []
    assert campaign.failure(seed, events.append)[1] == report and events
    monkeypatch.undo()
    replay = subprocess.check_output(report.partition("To see it: ")[2].split(), text=True)
    assert replay.splitlines()[0] == events[0]
