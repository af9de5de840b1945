"""What `explain` says of a trace's rows of paging. tests/sharing has jobs that write them."""

import re

import pytest
from explaining import codes, explain, ranked_first
from launch import output
from support import MiB

from trimtab.trace.recorder import Recorder, clock
from trimtab.trace.schema import Header

SECOND = 10**9


def record(path, *losses):
    """A runtime's trace of ten seconds, with a paged task for each loss."""
    recorder = Recorder(path, Header(source="runtime", cores=1), began := clock())
    recorder.add_gpu(1, "card", 64 * MiB)
    for task, lost in enumerate(losses, 1):
        recorder.add("tasks", task, recorder.text("generate"), began, 0)
        recorder.paged(
            began,
            began + task * SECOND,
            task,
            1,
            uploaded=30 * MiB,
            downloaded=10 * MiB,
            seconds_lost=lost,
            peak_out=20 * MiB // task,
            needed=90 * MiB // task,
            on_cpu=["aten::mm", "aten::add"][:task],
        )
    recorder.close(began + 10 * SECOND)


def test_copies_and_losses_add_up_and_the_greatest_need_counts(path):
    record(path, 1.5, 2.5)
    finding = ranked_first("paging", path)
    assert finding["lost_s"] == pytest.approx(4)
    assert finding["evidence"].startswith("generate() did not fit")
    assert finding["advice"].startswith("90 MiB of GPU memory would end it. It needs more than the")
    assert explain(path)["traces"][0]["paging"] == {
        "uploaded_bytes": 60 * MiB,
        "downloaded_bytes": 20 * MiB,
        "out_bytes": 20 * MiB,
        "lost_s": pytest.approx(4),
        "needed_bytes": 90 * MiB,
        "cpu_operators": ("aten::add", "aten::mm"),
    }


def test_a_small_loss_is_shown_but_is_no_finding(path):
    record(path, 0.5)
    assert codes(path) == []
    told = (
        "It paged 10 MiB out and 30 MiB in, which lost 0.5 s; ran aten::mm on the CPU;"
        " 90 MiB of GPU memory would end it."
    )
    page = path.with_suffix(".html")
    assert told in re.sub(r"\s+", " ", output("explain", path, "--html", page))
    assert told in page.read_text(encoding="utf-8")


def test_a_run_that_was_not_paged_says_nothing_of_it(path):
    record(path)
    assert explain(path)["traces"][0]["paging"] is None
    assert "paged" not in output("explain", path).removeprefix(str(path))
