"""The HTML report, in headless Chromium. Any request, error or dialog fails a test."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from trimtab.diagnosis import page as html
from trimtab.diagnosis import report
from trimtab.diagnosis.page import data
from trimtab.trace.schema import UNKNOWN, WAIT, Setup

FLAGS = [
    "--disable-gpu",
    "--disable-3d-apis",
    "--disable-background-networking",
    "--disable-component-update",
]
NASTY = [
    "</script><script>alert(1)</script>",
    "<!--<script>",
    "<img src=x onerror=alert(1)>",
    '<a href="x">a</a><b>b</b><br>',
    "&lt; &amp; %{x} $x^2$ \"'é",
    "__proto__",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 1600}, offline=True, has_touch=True)
    path, faults = tmp_path / "report.html", []
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
    page.on("pageerror", faults.append)
    # A request that the page's own policy stops is told of here.
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

    def show(*traces):
        analyses = report.analyse_all(list(map(str, traces)))
        with path.open("wb") as file:
            html.write(file, analyses, report.explain(analyses), html.plotly_source())
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-shown]")
        return page

    yield show
    page.close()
    assert faults == []


def lanes(page):
    return page.locator("#timeline-plot .ytick text").all_text_contents()


def ranges(page):
    """Of the lanes' axis and the panels', once any zoom is drawn."""
    return page.evaluate("""async () => {
        await timeline.drawing;
        return ["xaxis", "xaxis2"].map((axis) => timeline.plot._fullLayout[axis].range);
    }""")


def place(page, seconds, y="y", value=0):
    """Where plotly has put a point, by its own account."""
    return page.evaluate(
        """([seconds, name, value]) => {
            const { left, top } = timeline.plot.getBoundingClientRect();
            const { xaxis2: x, [name.replace("y", "yaxis")]: y } = timeline.plot._fullLayout;
            return [left + x._offset + x.d2p(seconds), top + y._offset + y.d2p(value)];
        }""",
        [seconds, y, value],
    )


def tip(page, lane, seconds):
    page.mouse.move(*place(page, seconds, value=lanes(page).index(lane)))
    return page.locator("#tip div").all_text_contents() if page.is_visible("#tip") else None


def drag(page, start, end, y="y"):
    page.mouse.move(*place(page, start, y, 0.2))
    page.mouse.down()
    page.mouse.move(*place(page, end, y, 0.2), steps=3)
    page.mouse.up()


def test_the_verdict_and_findings_come_first_then_every_worker_and_engine(show, simulated):
    path, _ = simulated(tiles=4)
    page, said = show(path), report.explain(report.analyse_all([str(path)]))
    sections = page.locator("section:visible").evaluate_all("all => all.map((s) => s.id)")
    assert sections == ["verdict", "findings", "timeline", "kernels"]
    assert page.text_content("h1") == report.verdict(said["traces"][0])
    codes = page.locator("#findings h3 code").all_text_contents()
    assert codes == [finding["code"] for finding in said["findings"]] != []
    card = ["", " uploads", " downloads", " evictions"]
    workers = [f"cpu worker {n}" for n in range(3)]
    assert lanes(page) == ["critical path", *workers, *(f"cuda:{n}{c}" for n in "01" for c in card)]


def test_hovering_tells_what_ran_and_why_there(show, made):
    trace = made()
    first = trace.task("load", 0, 1)
    trace.task("aside", 0, 0.5, worker=1)
    trace.task("infer", 2, 4, device=1, why="trial", nbytes=3 << 20, after=[first])
    page = show(trace.done())
    assert tip(page, "cuda:0", 3) == [
        "infer, task 3",
        "2 s, at 2.000 s, on cuda:0",
        "Why there: trial (its time here was unknown)",
        "Arrays: 3 MiB",
        "On the critical path",
    ]
    assert "On the critical path" not in tip(page, "cpu worker 1", 0.2)
    assert tip(page, "critical path", 0.5)[:2] == ["load, task 1", "1 s, at 0.000 s, on cpu"]
    assert tip(page, "critical path", 3)[1] == "2 s, at 2.000 s, on cuda:0"
    assert tip(page, "cuda:0", 1) is None


def test_all_charts_zoom_together(show, made):
    trace = made()
    trace.task("long", 0, 8)
    page = show(trace.done())
    for y, wanted in (("y", [2, 6]), ("y2", [3, 5])):
        drag(page, *wanted, y)
        page.wait_for_function(f"() => Math.abs(timeline.range[0] - {wanted[0]}) < 0.05")
        assert ranges(page) == [pytest.approx(wanted, abs=0.05)] * 2
    page.keyboard.press("w")
    page.click("button[data-key=d]")
    assert ranges(page) == [pytest.approx([3.8, 4.8], abs=0.05)] * 2
    page.mouse.dblclick(*place(page, 4))
    page.wait_for_function("() => timeline.range[0] === 0")
    assert ranges(page) == [[0, 8]] * 2


def test_many_tasks_are_bundled_until_they_can_be_seen(show, made):
    trace = made()
    for n in range(100_000):
        trace.task(f"step{n % 3}", n // 4 / 1000, (n // 4 + 0.5) / 1000, worker=n % 4)
    page = show(trace.done())
    assert page.text_content("#detail").startswith("100,000 runs in view. Narrow")
    assert page.evaluate("timeline.plot.data.reduce((n, plot) => n + plot.x.length, 0)") < 30_000
    assert tip(page, "cpu worker 1", 12)[0].startswith("run \N{MULTIPLICATION SIGN} ")
    page.mouse.move(*place(page, 12, "y2", 1))
    assert float(page.text_content("#tip").split()[-2]) == pytest.approx(2, abs=0.03)
    page.evaluate("timeline.zoom([12.0001, 12.0099])")
    assert page.text_content("#detail") == "40 runs in view, each drawn by itself."
    assert tip(page, "cpu worker 1", 12.0052)[0] == "step0, task 48022"


def test_past_the_limits_it_says_so_and_loses_no_time(show, made, monkeypatch):
    monkeypatch.setattr(data, "MOST_SPANS", 500)
    monkeypatch.setattr(data, "MOST_LANES", 3)
    trace = made()
    for n in range(6000):
        trace.task("step", n // 3 / 1000, (n // 3 + 0.25) / 1000, worker=n % 3)
    page = show(trace.done())
    notes = page.text_content("#notes")
    assert "at most 500 runs" in notes and "first 3 lanes are drawn, of 4" in notes
    assert page.text_content("#detail").startswith("4,000 runs in view")
    busy = page.evaluate("[...traces[0].spans.busy]")
    assert 250 < len(busy) <= 500 and sum(busy) == pytest.approx(4001 * 0.00025)


def test_names_stay_text(show, made):
    paths = []
    for file, slowness in (("<b>a&amp;.trace", 1), ("<img src=x>.trace", 2)):
        trace = made(file, program=NASTY[0] * slowness)
        trace.add_gpu(1, NASTY[2], 1 << 30)
        for worker, name in enumerate(NASTY):
            trace.task(name, 0, slowness, worker=worker, why=name)
        trace.task("plain", 0, 0.001, device=1)
        paths.append(trace.done())
    page = show(*paths)
    assert set(NASTY) <= set(page.locator("#timeline-plot .textpoint").all_text_contents())
    assert set(NASTY) <= set(page.locator("#timeline-key li").all_text_contents())
    assert set(NASTY) <= set(page.locator("figcaption b").all_text_contents())
    assert f"□cuda:0 {NASTY[2]}" in page.locator("#kernel-key li").all_text_contents()
    assert NASTY[0] in page.locator("#differences td").all_text_contents()
    for where in ("#overview-plot .ytick text", "#trace-choice option"):
        assert page.locator(where).all_text_contents() == [path.name for path in paths]
    page.locator("#timeline-plot").scroll_into_view_if_needed()
    for worker, name in enumerate(NASTY):
        lines = tip(page, f"cpu worker {worker}", 1)
        assert (lines[0], lines[2]) == (f"{name}, task {worker + 1}", f"Why there: {name}")
    assert page.locator("main img, main a, main script").count() == 0


def test_each_kernel_has_its_median_time_by_size_and_device(show, made):
    trace = made()
    for device, nbytes, seconds in ((0, 1024, 1), (0, 4096, 4), (1, 4096, 2)):
        for factor in (0.5, 0.75, 1.25, 3):
            start = 20 * trace.count
            trace.task("scale", start, start + seconds * factor, device=device, nbytes=nbytes)
    page = show(trace.done())
    plots = page.eval_on_selector("figure div", "plot => plot.data.map((d) => d.y)")
    assert [[round(10**y, 6) for y in plot] for plot in plots] == [[1, 4], [2]]
    page.locator("figure .point").last.hover(force=True)
    expect(page.locator("#tip")).to_contain_text("2 s on cuda:04 runs of 4 KiB")
    sizes = page.eval_on_selector("figure div", "plot => plot.data.map((d) => d.x)")
    assert sizes == [[10, 12], [12]]
    titles = page.locator("figure :is(.xtitle, .ytitle)").all_text_contents()
    assert titles == ["size of its arrays (log scale)", "time of a run (log scale)"]


def test_a_functions_colour_is_its_own_throughout(show, simulated):
    page = show(simulated(tiles=4)[0])
    chips = """(all) => Object.fromEntries(all.map((chip) => [
        (chip.nextElementSibling ?? chip.parentNode).textContent,
        getComputedStyle(chip).backgroundColor]))"""
    bar, timeline, kernels = (
        page.locator(f"{where} i").evaluate_all(chips)
        for where in ("#verdict .key", "#timeline-key", "figcaption")
    )
    assert len(set(kernels.values())) == len(kernels) > 2 and kernels.items() <= timeline.items()
    lines = page.locator("figure").evaluate_all(
        "(all) => all.map((f) => [...new Set([...f.querySelectorAll('.yerror')].map("
        "(line) => line.style.stroke))])"
    )
    assert lines == [[colour] for colour in kernels.values()]
    gauges = page.locator(".annotation-text tspan[style*=fill]").evaluate_all(
        "(all) => all.map((chip) => chip.style.fill)"
    )
    assert gauges and {*bar.values(), *gauges}.isdisjoint(kernels.values())
    assert [c for words, c in bar.items() if "copies" in words] == [timeline["copies"]]


def tip_lines(page):
    return page.locator("#tip:visible div").all_text_contents()


@pytest.fixture
def two_traces(show, made):
    first, second = made("first.trace"), made("second.trace")
    first.task("load", 0, 1, nbytes=1024)
    first.task("load", 2, 4, nbytes=4096)
    first.task("infer", 2, 3, device=1)
    second.task("load", 0, 1)
    return show(first.done(), second.done())


def test_every_tip_can_be_reached_by_keyboard(two_traces):
    page = two_traces

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return tip_lines(page)[:1]

    assert press("Tab") == ["first.trace"] and press("ArrowDown") == ["second.trace"]
    page.focus("button[data-key='0']")
    assert press("Tab") == ["load, task 2"] and page.is_visible("#ring")
    assert press("ArrowDown", "ArrowLeft") == ["load, task 1"]
    assert press("ArrowRight") == ["load, task 2"] and press("ArrowDown") == ["infer, task 3"]
    assert press("ArrowDown") == ["CPU use, at 2.5 s"] and press("Escape") == []
    assert press("Tab") == ["1 s on cpu"] and press("ArrowRight") == ["2 s on cpu"]
    page.focus("#overview-plot")
    press("Enter")
    page.wait_for_selector("body[data-shown='1']")


def test_every_tip_can_be_reached_by_touch(two_traces):
    page = two_traces
    page.touchscreen.tap(*place(page, 2.5, value=lanes(page).index("cuda:0")))
    assert tip_lines(page)[0] == "infer, task 3"
    page.touchscreen.tap(*place(page, 0.5, "y2", 1))
    assert tip_lines(page)[1] == "running tasks: 1 core"
    page.locator("figure .point").first.tap(force=True)
    assert tip_lines(page)[0] == "1 s on cpu"
    page.locator("#overview-plot .nsewdrag").tap(position={"x": 9, "y": 9}, force=True)
    assert tip_lines(page)[0] == "first.trace"
    page.tap("header")
    assert tip_lines(page) == []


def test_the_bar_covers_the_whole_run(show, made):
    trace = made()
    trace.event("context", 10**9, 6 * 10**9, device=1)
    trace.task("quick", 6, 8, device=1, submitted=6)
    trace.close(10 * 10**9)
    assert show(trace.path).locator("#verdict li").all_text_contents() == [
        "50% starting CUDA, 5 s",
        "20% running tasks, 2 s",
        "20% after the last task, 2 s",
        "10% before the first task, 1 s",
    ]


def test_what_differs_has_the_cards_sizes_and_counts_tasks_as_the_verdict_does(show, made):
    paths = []
    for count in (2, 3):
        trace = made(f"{count}.trace")
        trace.add_gpu(1, "card", count << 30)
        for start in range(count):
            trace.task("step", start, start + 1)
        trace.add("tasks", count + 1, trace.text(WAIT), 0, 0)
        paths.append(trace.done())
    page = show(*paths)
    rows = page.locator("#differences tr").all_inner_texts()
    assert {"GPU memory\t2 GiB\t3 GiB", "tasks\t2\t3"} <= set(rows)
    assert "2 tasks took" in page.text_content("#verdict")


def test_a_jobs_gauges_and_its_one_figure_of_cpu_use(show, sampled):
    page = show(sampled(Setup(gpu_memory=16 << 20)))
    verdict = page.text_content("#verdict")
    assert "cpu: 0.25 of 8 cores in use" in verdict and verdict.lower().count("cpu") == 1
    assert "25% computing on the host alone" in verdict and "50% waiting for a core" in verdict
    headings = page.locator(".annotation-text").all_text_contents()
    assert headings[2].startswith("cuda:0 memory, of the 16 MiB reserved")
    assert page.evaluate("timeline.panels[2].top") == 16 << 20
    assert show(sampled(Setup())).evaluate("timeline.panels[2].top") == 64 << 20


def test_an_unknown_sample_is_a_gap(show, sampled):
    page = show(sampled(Setup()))
    outline = page.evaluate("timeline.plot.data.at(-1).x")
    assert outline.count(None) == 2 and not any(4 < x < 6 for x in outline if x)
    for seconds, words in ((2.5, "resident, with libraries: 5 MiB"), (5, "No sample")):
        page.mouse.move(*place(page, seconds, "y5", 1 << 20))
        assert tip_lines(page)[1] == words


def test_a_cards_memory_is_not_drawn_as_zero_where_it_is_unknown(show, sampled):
    page = show(sampled(Setup(), card_from=3))
    for seconds, words in (
        (2.5, ["No sample"]),
        (3.5, ["this job: 2 MiB", "other programs: 0 bytes"]),
    ):
        page.mouse.move(*place(page, seconds, "y4", 1 << 20))
        assert tip_lines(page)[1:] == words
    page = show(sampled(Setup(), outside=UNKNOWN))
    page.mouse.move(*place(page, 3.5, "y4", 1 << 20))
    assert tip_lines(page)[1:] == ["this job: 2 MiB"]


def test_a_jobs_bar_has_the_colours_of_its_gauges(show, sampled):
    page = show(sampled(Setup(), percent=50))
    for part, title in (("cpu", "CPU use"), ("gpu", "cuda:0 use")):
        chip = page.locator(".annotation-text", has_text=title).locator("tspan[style*=fill]").first
        colour = chip.evaluate("(chip) => chip.style.fill")
        expect(page.locator(f".bar .use-{part}")).to_have_css("background-color", colour)


def test_on_a_phone_each_gauge_still_says_what_it_is_scaled_to(show, sampled):
    page = show(sampled(Setup(gpu_memory=16 << 20), ends=["oom"]))
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => timeline.plot._fullLayout.width < 390")
    chart = page.locator("#timeline-plot").bounding_box()
    boxes = [heading.bounding_box() for heading in page.locator(".annotation-text").all()]
    assert len(boxes) == 4
    assert all(0 <= box["x"] - chart["x"] <= chart["width"] - box["width"] for box in boxes)


def test_a_job_that_crashed_does_not_look_healthy(show, sampled):
    crashed = sampled(Setup(), "crashed.trace", ends=["job-failed", "oom"])
    page = show(crashed)
    assert page.text_content("h1") == "The job ran out of GPU memory, and failed after 10 s."
    assert page.locator(".healthy").count() == 0
    assert "when the job ended" in tip(page, "out of memory", 9.99)[-1]
    page = show(sampled(Setup(), ends=["job-failed"]))
    assert page.text_content("h1") == "The job failed after 10 s."
    page = show(crashed, sampled(Setup(), paged=8 << 20))
    assert page.locator("#differences tr").all_inner_texts()[1:] == [
        "failed\tyes\tno",
        "out of memory\t1 time\t0 times",
        "paged in\t0 bytes\t8 MiB",
    ]


def test_shortages_of_memory_are_shown(show, short_of_memory):
    page = show(short_of_memory)
    events = page.evaluate("""Object.fromEntries(traces[0].lanes.map(
        ({ label, first }) => [label, traces[0].spans.start[first]]))""")
    wait, oom = "cuda:0 waiting for memory", "cuda:0 out of memory"
    lines = tip(page, oom, events[oom])
    assert "hungry, task 1" in lines and not any("room for" in line for line in lines)
    assert re.fullmatch(r"Asked for 19\d.* MiB, with [56]\d.* MiB free on the card", lines[3])
    assert tip(page, wait, events[wait] + 0.01)[-1].startswith("Needed 24 MiB")
    heading = page.locator(".annotation-text", has_text="cuda:0 memory").text_content()
    assert all(word in heading for word in ("card's 64 MiB", "tensors", "cached", "other programs"))
    outside = "traces[0].gauges.find((gauge) => gauge.series.outside).series.outside"
    assert page.evaluate(f"Math.max(...{outside}.filter(Number.isFinite))") == 50 << 20


def test_a_job_has_only_its_sampled_use(show, job):
    page = show(job)
    titles = page.locator(".annotation-text").all_text_contents()
    assert [title.split("■")[0].strip() for title in titles] == [
        "CPU use",
        "host memory, up to its peak",
    ]
    assert "No task ran" in page.text_content("#detail") and not page.is_visible("#kernels")
    drag(page, 0.1, 0.3, "y2")
    page.wait_for_function("() => Math.abs(timeline.range[1] - 0.3) < 0.02")


def test_empty_and_cut_off_traces(show, made, simulated):
    page = show(made().done())
    assert "no tasks and too few samples" in page.text_content("#detail")
    path, _ = simulated()
    path.write_bytes(path.read_bytes()[:-40])
    assert "cut off" in show(path).text_content("#verdict")
    trace = made("crashed.trace")
    trace.task("survivor", 0, 1)
    trace.flush()
    trace.task("lost", 1, 2)
    trace.done().write_bytes(trace.path.read_bytes()[:-20])
    page = show(trace.path, path)
    assert page.locator("figcaption b").all_text_contents() == ["survivor"]
    page.select_option("#trace-choice", path.name)
    expect(page.locator("#timeline-plot")).to_be_hidden()


def test_the_slow_one_of_64_ranks_stands_out(show, simulated):
    paths = [simulated(f"rank{n}.trace", 7, 6 if n == 37 else 1, 100)[0] for n in range(64)]
    page = show(*paths)
    assert page.text_content("h1").endswith("The slowest is rank37.trace.")
    assert page.locator("#findings li").count() <= 3
    odd = page.locator("#differences tr:has(.odd) th").all_text_contents()
    assert odd == ["rank37.trace"] and page.input_value("#trace-choice") == "37"
    assert page.locator("#timeline").bounding_box()["y"] < 1600
    box = page.locator("#overview-plot .nsewdrag").bounding_box()
    page.mouse.click(box["x"] + 20, box["y"] + box["height"] * 5.5 / 64, delay=100)
    page.wait_for_selector("body[data-shown='5']")
