"""What is enough for a finding, and which advice applies.

The traces are made up, so that the delays of a busy host are the same in every run of the tests.
"""

import itertools
import random

import pytest
from explaining import codes, explain
from support import MiB

from trimtab.diagnosis import replay, report
from trimtab.simulator.report import simulate
from trimtab.trace.recorder import Recorder
from trimtab.trace.schema import UNKNOWN, Header, Setup

MS = 10**6


class Made(Recorder):
    """Two like cards of 64 MiB, and two cores. Times are in milliseconds."""

    def __init__(self, path, source="runtime", program="train", job="", **setup):
        header = Header(source=source, cores=2, program=program, job=job, setup=Setup(**setup))
        super().__init__(path, header, began=1)
        self.tasks, self.end = 0, 0.0
        for device in (1, 2):
            self.add_gpu(device, "card", 64 * MiB)

    def runs(self, device, times, cpu=0.0, uploads=None, outcome="ok", pause=0):
        """One after another. With `uploads`, each follows one of that length."""
        now = 0.0
        for index, length in enumerate(times):
            self.tasks += 1
            [submitted] = ns(now := now + pause) if pause else [1]
            self.add("tasks", self.tasks, self.text("step"), submitted, 0)
            if uploads:
                self.add("copies", 0, 0, device, *ns(now, now := now + uploads[index]), MiB)
            span, words = ns(now, now := now + length), (self.text(outcome), self.text("fastest"))
            rest = (1, 1, round(cpu * MS), self.text("shape"), 1, MiB, 0, 0, 0)
            self.add("runs", self.tasks, 0, *span, device, *words, *rest)
        self.end = max(self.end, now)
        return self

    def done(self, ran=0.1, queued=0.0, others=0.0, percent=0, held=8, outside=0, since=0):
        """The first three are in cores. Threads wait for one from `since` on."""
        for time in range(0, round(self.end) + 80, 40):
            totals = ran * time, queued * max(0, time - since), (ran + others) * time
            used, waited, busy = (round(total * MS) for total in totals)
            self.add("cpu_samples", *ns(time), used, 0, waited, busy, 0, 1, MiB)
            use, theirs = (each(time) if callable(each) else each for each in (percent, outside))
            sizes = UNKNOWN, UNKNOWN, held * MiB, theirs * MiB
            self.add("gpu_samples", 1, *ns(time), use, *sizes, UNKNOWN)
        self.close(*ns(self.end))
        return self.path

    def lasting(self, milliseconds):
        self.end = milliseconds
        return self


def ns(*milliseconds):
    return [1 + round(each * MS) for each in milliseconds]


def delayed(seed, count, length, share):
    """A busy host holds up this share of them by a time slice or several."""
    rng = random.Random(seed)
    return [length + (rng.random() < share) * rng.uniform(3, 40) for _ in range(count)]


def found(code, *paths):
    return [finding for finding in explain(*paths)["findings"] if finding["code"] == code]


@pytest.mark.parametrize("seed", range(20))
def test_a_card_whose_work_is_often_held_up_is_not_slow(path, seed, any_cost):
    trace = Made(path).runs(1, delayed(seed, 300, 1, 0.3), uploads=delayed(-seed, 300, 1, 0.3))
    trace.runs(2, delayed(seed + 99, 20, 1, 0.7), uploads=delayed(seed + 50, 20, 1, 0.7))
    assert "slow-device" not in codes(trace.done())


@pytest.mark.parametrize(
    ("slow", "samples", "is_found"),
    [
        ({"times": [12] * 40}, {}, True),
        ({"times": [12] * 7}, {}, False),
        ({"times": [12] * 40, "cpu": 11}, {}, False),
        ({"times": [12] * 40}, {"queued": 1, "others": 1.9}, False),
        ({"times": [200] * 12}, {"queued": 0.1, "others": 1.9}, True),
        ({"times": [3] * 40, "uploads": [9] * 40}, {}, True),
        ({"times": [3] * 7, "uploads": [9] * 7}, {}, False),
        ({"times": [3] * 2, "uploads": [80] * 2}, {}, True),
        ({"times": [3] * 2, "uploads": [200, 1]}, {}, False),
    ],
    ids=[
        "slow",
        "few runs",
        "host's work",
        "crowded",
        "beyond crowding",
        "link",
        "few",
        "long",
        "once",
    ],
)
def test_what_it_takes_to_call_a_card_slow(path, any_cost, slow, samples, is_found):
    trace = Made(path).runs(1, [3] * 200, uploads=[1] * 200).runs(2, **slow)
    assert ("slow-device" in codes(trace.done(**samples))) == is_found


def test_a_slow_card_with_a_neighbour_is_cured_by_its_leaving(follow):
    def run(path, outside):
        trace = Made(path).runs(1, [12] * 50 if outside else [3] * 200).runs(2, [3] * 200)
        trace.done(outside=outside)

    assert "doctor" not in follow("slow-device", "again without them", run, 30, 0)["advice"]


@pytest.mark.parametrize("is_crowded", [False, True])
def test_cores_do_not_turn_slow_or_unstable_when_neighbours_come(path, is_crowded):
    trace = Made(path).runs(0, [20] * 30 + [70] * 30)
    trace.done(ran=0.3, queued=0.7 * is_crowded, others=1.7 * is_crowded, since=600)
    assert codes(path) == ["cpu-oversubscribed" if is_crowded else "slow-device"]


@pytest.mark.parametrize("is_crowded", [False, True])
def test_copies_that_waited_for_a_core_are_not_blamed_on_the_link(path, is_crowded):
    trace = Made(path).runs(1, [5] * 200, uploads=delayed(0, 200, 0.1, 0.6))
    trace.done(ran=0.3, queued=1.0 * is_crowded, others=1.7 * is_crowded)
    assert codes(path) == ["cpu-oversubscribed" if is_crowded else "transfer-bound"]


def test_a_cache_is_not_kept_in_vain_while_another_card_works(path):
    def run(path, length):
        trace = Made(path).runs(2, [length] * 100)
        for time in range(0, 2000, 40):
            trace.add("cpu_samples", *ns(time), 0, 0, 0, 0, 0, 1, MiB)
            trace.add("gpu_samples", 1, *ns(time), 0, 0, 40 * MiB, 40 * MiB, 0, 0)
        trace.close(*ns(2000))
        return codes(path)

    assert "pool-retention" in run(path, 1) and "pool-retention" not in run(path, 20)


@pytest.mark.parametrize(("percent", "is_found"), [(0, True), (UNKNOWN, False)])
def test_a_card_whose_use_is_unknown_is_not_idle(path, percent, is_found):
    Made(path, "job").lasting(2000).done(percent=percent, held=40)
    assert ("pool-retention" in codes(path)) == is_found


@pytest.mark.parametrize(
    ("setup", "samples", "says", "omits"),
    [
        ({}, {"ran": 2, "queued": 6}, "`--cpus 2` limits", "other programs"),
        ({"cpus": 2, "most_cpus": 8}, {"ran": 2, "queued": 6}, "`--cpus` is 2, of 8", "limits"),
        ({"cpus": 2, "most_cpus": 2}, {"ran": 2, "queued": 6}, "at most 2", "--cpus"),
        ({}, {"ran": 2, "queued": 0.8}, "at most 2", "other programs"),
        ({}, {"queued": 0.9, "others": 1.9}, "`trimtab run --cpus N`", "at most"),
        ({"cpus": 2}, {"queued": 0.9, "others": 1.9}, "Its cores were reserved", "--cpus N"),
        ({"sweep": "a1"}, {"queued": 0.9, "others": 1.9}, "`--max-concurrent`", "at most"),
        ({"sweep": "a1", "max_concurrent": 1}, {"queued": 0.9, "others": 1.9}, "--cpus N", "sweep"),
    ],
)
def test_advice_on_cores_fits_the_job(path, setup, samples, says, omits):
    [finding] = found(
        "cpu-oversubscribed", Made(path, "job", **setup).lasting(2000).done(**samples)
    )
    assert says in finding["advice"] and omits not in finding["advice"]


@pytest.mark.parametrize(("inside_ms", "told"), [(1900, ["inner"]), (300, ["outer", "inner"])])
def test_a_jobs_crowding_is_told_unless_its_runtime_saw_most_of_it(tmp_path, inside_ms, told):
    outer = Made(tmp_path / "outer", "job", job="a1").lasting(2000).done(ran=2, queued=6)
    inner = Made(tmp_path / "inner", job="a1").lasting(inside_ms).done(ran=2, queued=6)
    traces = [finding["trace"] for finding in found("cpu-oversubscribed", outer, inner)]
    assert traces == [str(tmp_path / name) for name in told]


def test_waiting_with_no_visible_cause_is_blamed_on_nothing(path):
    assert codes(Made(path, "job").lasting(2000).done(ran=0.5, queued=0.5)) == []


@pytest.mark.parametrize(
    ("own", "job", "samples", "needed", "says"),
    [
        (16, 0, {}, 40, "Raise `gpu_memory=`, which holds it to 16 MiB of the card's 64 MiB. S"),
        (0, 24, {}, 40, "end it. Raise `--gpu-memory`, which holds it to 24 MiB of the card's"),
        (0, 0, {"outside": 40}, 40, "end it. Run it without the other programs, which held 40"),
        (16, 24, {}, 90, "end it. It needs more than the card's 64 MiB, so no setting"),
        (0, 0, {"held": 60}, 63, "only a bigger card"),
        (0, 0, {}, 40, "Look for a limit"),
    ],
)
def test_advice_on_memory_names_what_held_it_back(tmp_path, own, job, samples, needed, says):
    outer = Made(tmp_path / "job", "job", job="a1", gpu_memory=job * MiB).lasting(1000).done()
    trace = Made(tmp_path / "tasks", job="a1", gpu_memory=own * MiB).lasting(1000)
    moved = {"uploaded": MiB, "downloaded": MiB, "peak_out": MiB}
    trace.paged(*ns(0, 1000), **moved, seconds_lost=0.5, needed=needed * MiB)
    [finding] = found("paging", outer, trace.done(**samples))
    assert says in finding["advice"]


def test_time_in_the_queue_hides_no_finding(path):
    trace = Made(path, "job").lasting(20_000)
    trace.event("queued", *ns(0, 19_000))
    moved = {"uploaded": MiB, "downloaded": MiB, "peak_out": MiB, "needed": 90 * MiB}
    trace.paged(*ns(19_000, 20_000), **moved, seconds_lost=0.5)
    assert codes(trace.done()) == ["paging"]


@pytest.mark.parametrize(("sweep", "is_found"), [("", True), ("a1", False)])
def test_a_sweeps_values_are_not_taken_for_slow_cards(tmp_path, sweep, is_found):
    paths = []
    for value in (10, 40):
        given = {"program": f"train {value}", "job": f"a1n{value}"}
        paths.append(Made(tmp_path / f"job{value}", "job", **given, sweep=sweep).done())
        paths.append(Made(tmp_path / f"tasks{value}", **given).runs(1, [value] * 30).done())
    assert ("slow-device" in codes(*paths)) == is_found


@pytest.mark.parametrize("why", ["", "neighbour", "failed", "crowded", "brief"])
def test_what_it_takes_to_call_a_jobs_card_slow(tmp_path, why):
    quick = Made(tmp_path / "quick", "job").lasting(100 if why == "brief" else 1000)
    if why == "failed":
        quick.event("job-failed", *ns(1000, 1000))
    samples = {"neighbour": {"outside": 30}, "crowded": {"queued": 0.8}}.get(why, {})
    slow = Made(tmp_path / "slow", "job").lasting(3000).done(percent=100, **samples)
    assert ("slow-device" in codes(quick.done(percent=100), slow)) == (not why)


@pytest.mark.parametrize(("held", "outside"), [(8, 0), (8, 30), (2, 2)])
def test_a_neighbours_kernels_are_not_the_jobs_phases(path, held, outside):
    trace = Made(path, "job").lasting(4000)
    trace.done(ran=1, percent=lambda time: time // 400 % 2 * 100, held=held, outside=outside)
    assert codes(path) == ["alternating-phases"] * (not outside)


@pytest.mark.parametrize(
    ("uploads", "is_found"), [([1, 3000, 1], False), ([300] * 8, True), ([100] * 3, True)]
)
def test_one_stalled_copy_does_not_make_a_run_transfer_bound(path, uploads, is_found):
    trace = Made(path).runs(1, [20] * len(uploads), uploads=uploads)
    assert ("transfer-bound" in codes(trace.done())) == is_found


@pytest.mark.parametrize("outcome", ["ok", "error"])
def test_tasks_that_all_failed_are_not_said_to_come_too_slowly(path, outcome):
    trace = Made(path).runs(1, [5] * 20, outcome=outcome, pause=50)
    assert codes(trace.done()) == ["submission-starved"] * (outcome == "ok")


@pytest.mark.parametrize(("first", "second"), [([400] + [2] * 20, []), ([2] * 20, [400])])
def test_a_replay_takes_a_first_call_for_a_delay_and_not_for_work(path, first, second):
    Made(path).runs(0, [20] * 10).runs(1, first).runs(2, second).done()
    [analysis] = report.analyse_all([str(path)])
    more, none = (simulate(replay.replay(analysis, n, None, None)[0], None, None) for n in (3, 0))
    assert more["lower_bound_s"] < analysis.lower_bound and 0.39 < more["makespan_s"] < 0.45
    assert none["makespan_s"] == pytest.approx(31 * 0.02 / 2, rel=0.05)


@pytest.mark.parametrize(
    ("held", "cpus", "is_advised"), [(8, 1, True), (40, 1, False), (8, 2, False)]
)
def test_sharing_the_card_is_advised_only_if_two_would_fit(path, held, cpus, is_advised):
    trace = Made(path, "job", cpus=cpus, most_cpus=2).lasting(4000)
    trace.done(ran=1, percent=lambda t: t // 400 % 2 * 100, held=held)
    [finding] = found("alternating-phases", path)
    assert ("two such jobs" in finding["advice"]) == is_advised


@pytest.mark.parametrize(
    ("frees", "causes", "advice"),
    [
        ([0] * 12 + [35], {12: "cache-returned"}, None),
        ([0] * 6 + [35] + [0] * 6, {}, None),
        (
            [2] * 12 + [35],
            dict.fromkeys(range(12), "cache-flushed") | {12: "cache-returned"},
            "room",
        ),
    ],
    ids=["as the runtime closes", "once by the program", "after a shortage"],
)
def test_a_last_clean_up_is_neither_churn_nor_its_cause(path, any_cost, frees, causes, advice):
    trace = Made(path)
    for sample, total in enumerate(itertools.accumulate(frees, initial=0)):
        if cause := causes.get(sample):
            trace.event(cause, *ns(40 * sample + 20, 40 * sample + 20), device=1)
        trace.add("cpu_samples", *ns(40 * sample), 0, 0, 0, 0, 0, 1, MiB)
        trace.add("gpu_samples", 1, *ns(40 * sample), 0, MiB, MiB, 2 * MiB, 0, total)
    trace.close(*ns(40 * len(frees)))
    given = [finding["advice"] for finding in found("allocation-churn", path)]
    assert [f"for lack of {advice}" in each for each in given] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("events", "advice"),
    [
        (["job-failed", "oom", "could-page"], ["Run it with `--page`"]),
        (["job-failed", "oom"], ["Smaller batches or types need less."]),
        (["job-failed"], []),
    ],
)
def test_paging_is_advised_only_to_a_crashed_job_that_could_use_it(path, events, advice):
    trace = Made(path, "job").lasting(1000)
    for kind in events:
        trace.event(kind, *ns(1000, 1000))
    assert [f["advice"].split(",")[0] for f in explain(trace.done())["findings"]] == advice


def crashed(path, *events, **setup):
    trace = Made(path, "job", job="a1", **setup).lasting(1000)
    for kind in ("job-failed", "oom", *events):
        trace.event(kind, *ns(1000, 1000))
    return trace


@pytest.mark.parametrize(
    ("events", "setup", "outside", "says", "is_said"),
    [
        ([], {"gpu_memory": 50 * MiB}, 0, "Raise `--gpu-memory`", True),
        ([], {"gpu_memory": 63 * MiB}, 0, "Raise `--gpu-memory`", False),
        ([], {}, lambda time: 40 * (time > 800), "other programs, which held 40 MiB", True),
        ([], {}, lambda time: 40 * (time < 800), "other programs", False),
        ([], {"memory": 8 * MiB}, 0, "raise `--memory` from 8 MiB", True),
        (["could-page"], {"memory": 8 * MiB}, 0, "`--memory`", False),
    ],
    ids=["most of the card", "all of it", "late neighbour", "early one", "paged", "unpaged"],
)
def test_advice_on_a_crash_names_what_held_it_back(path, events, setup, outside, says, is_said):
    [finding] = found("out-of-memory", crashed(path, *events, **setup).done(outside=outside))
    assert (says in finding["advice"]) == is_said


def test_what_a_paged_job_needed_before_it_ran_out_is_not_called_enough(path):
    trace = crashed(path)
    moved = {"uploaded": MiB, "downloaded": MiB, "peak_out": MiB, "needed": 90 * MiB}
    trace.paged(*ns(0, 1000), **moved, seconds_lost=0.5)
    words = report.in_words(explain(trace.done()))
    assert "It paged 1 MiB out" in words and "90 MiB" not in words


def test_a_job_whose_task_did_not_fit_is_not_told_to_page(tmp_path):
    tasks = Made(tmp_path / "tasks", job="a1", gpu_memory=16 * MiB).runs(1, [5], outcome="oom")
    for kind in ("refused", "failed"):
        tasks.event(kind, *ns(5, 5), task=1)
    explained = explain(crashed(tmp_path / "job", "could-page").done(), tasks.done())
    [advice] = [f["advice"] for f in explained["findings"] if f["code"] == "out-of-memory"]
    assert "`--page`" not in advice and "Raise `gpu_memory=`" in advice and "step()" in advice
    assert explained["traces"][1]["failed"] == {"step": 1}


@pytest.mark.parametrize("device", [0, 1])
def test_the_cpu_is_advised_only_to_steps_that_ran_on_a_card(path, device):
    trace = Made(path).runs(device, [0.05] * 2000, pause=0.15)
    trace.event("iterate", *ns(0, 400))
    [finding] = found("tasks-too-small", trace.done())
    assert ("on='cpu'" in finding["advice"]) == bool(device)


def test_a_first_call_and_another_cards_start_are_lost_only_once(path):
    trace = Made(path).runs(1, [1010] + [10] * 10).runs(2, [1000], pause=1000).lasting(4000)
    trace.event("context", *ns(0, 1000), device=2)
    [finding] = found("first-call-cost", trace.done())
    assert finding["lost_s"] == pytest.approx(1, rel=0.02)
