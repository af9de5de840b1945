"""The top of the page: the verdict, the findings, and what differs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from trimtab.diagnosis.checks.finding import seconds
from trimtab.diagnosis.report import (
    FEW,
    PARTS,
    Json,
    by_problem,
    caveats,
    incomplete_tasks,
    paging_notes,
    shares,
    use_in_words,
    verdict,
)
from trimtab.units import printable

_CODE = re.compile(r"`([^`<]+)`")

Names = dict[str, str]


def short_names(paths: Sequence[str]) -> Names:
    """By path, without the folders that all share."""
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath([os.path.dirname(path) for path in whole])
    names = (printable(os.path.relpath(path, shared)) for path in whole)
    return dict(zip(paths, names, strict=True))


def sections(report: Json, names: Names) -> str:
    parts = {
        "verdict": _verdicts(report["traces"], names),
        "findings": _findings(report, names),
        "differences": _differences(report, names),
    }
    return "".join(f'<section id="{key}">{part}</section>\n' for key, part in parts.items() if part)


def _verdicts(summaries: list[Json], names: Names) -> str:
    if len(summaries) <= FEW:
        return "".join(_verdict(summary, names) for summary in summaries)
    slowest, *rest = sorted(summaries, key=lambda summary: -summary["seconds"])
    headline = (
        f"{len(summaries)} traces took from {seconds(rest[-1]['seconds'])} to"
        f" {seconds(slowest['seconds'])}. The slowest is {names[slowest['path']]}."
    )
    others = f"The other {len(rest)}"
    if flawed := sum(bool(caveats(summary)) for summary in rest):
        others += f", with {flawed} incomplete"
    return (
        _text("h1", headline)
        + _verdict(slowest, names)
        + _folded(others, (_verdict(summary, names) for summary in rest))
    )


def _verdict(summary: Json, names: Names) -> str:
    about = [summary["program"], summary["host"] and f"on {summary['host']}"]
    parts = [_text("h1", verdict(summary))]
    if len(names) > 1:
        parts = [_text("h3", f"{names[summary['path']]}: {verdict(summary)}")]
    if any(about):
        parts.append(_text("p", " ".join(filter(None, about)), "quiet"))
    parts += [
        _text("p", note, "caveat") for note in (*caveats(summary), *incomplete_tasks(summary))
    ]
    bar, legend = [], []
    for part, spent, share in shares(summary):
        words = f"{share:.0%} {PARTS[part]}, {seconds(spent)}"
        bar.append(f'<i class="use-{part}" style="flex:{share * 100:.2f}"></i>')
        legend.append(f'<li><i class="use-{part}"></i>{escape(words)}</li>')
    if bar:
        parts.append(f'<div class="bar">{"".join(bar)}</div><ul class="key">{"".join(legend)}</ul>')
    facts = [
        f"{device['device']}: {use_in_words(summary, device)}" for device in summary["devices"]
    ]
    for what, count in (("out of memory", "out_of_memory"), ("evictions", "evictions")):
        if summary[count]:
            facts.append(f"{what}: {summary[count]:,}")
    parts.append(_text("p", " · ".join(facts), "quiet"))
    parts += [_text("p", note, "quiet") for note in paging_notes(summary)]
    return f"<article>{''.join(parts)}</article>"


def _findings(report: Json, names: Names) -> str:
    items = []
    for worst, *rest in by_problem(report):
        more = f"Also in {len(rest)} more" if rest else ""
        items.append(
            f"<li><h3>{_text('code', worst['code'])} {escape(_loss(worst, names))}</h3>"
            + _text("p", worst["evidence"])
            + _CODE.sub(r"<code>\1</code>", _text("p", worst["advice"], "advice"))
            + _folded(more, (_text("p", f"{_loss(f, names)}. {f['evidence']}") for f in rest))
            + "</li>"
        )
    has_failed = any(summary["job_failed"] for summary in report["traces"])
    nothing = _text("p", "No findings.", "quiet" if has_failed else "healthy")
    listed = f"<ol>{''.join(items)}</ol>" if items else nothing
    return f"<h2>Findings</h2>{listed}"


def _loss(finding: Json, names: Names) -> str:
    where = f", in {names[finding['trace']]}" if len(names) > 1 else ""
    return f"about {seconds(finding['lost_s'])} lost{where}"


def _differences(report: Json, names: Names) -> str:
    summaries, differences = report["traces"], report["differences"]
    if len({summary["source"] for summary in summaries}) == len(summaries):
        return ""
    if not differences:
        return "<h2>What differs</h2><p>The traces differ in nothing that matters.</p>"
    if len(names) > FEW:
        summaries = sorted(summaries, key=lambda summary: -summary["seconds"])
    paths = [s["path"] for s in summaries if any(s["path"] in d["values"] for d in differences)]
    grid = [["<th></th>", *(_text("th", names[path]) for path in paths)]]
    for difference in differences:
        values = [difference["values"].get(path) or "" for path in paths]
        usual, count = Counter(values).most_common(1)[0]
        kinds = ("odd" if value != usual and 2 * count > len(values) else "" for value in values)
        cells = (_text("td", value, kind) for value, kind in zip(values, kinds, strict=True))
        grid.append([_text("th", difference["what"]), *cells])
    rows = zip(*grid, strict=True) if len(names) > FEW else grid
    table = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<h2>What differs</h2><div class="scrolls"><table>{table}</table></div>'


def _folded(summary: str, parts: Iterable[str]) -> str:
    return summary and f"<details>{_text('summary', summary)}{''.join(parts)}</details>"


def _text(tag: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{tag}{attribute}>{escape(printable(text))}</{tag}>"
