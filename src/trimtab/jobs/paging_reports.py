"""Adds up what a job's processes report of their paging."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trimtab import documents
from trimtab.jobs.reporter import REPORT_PREFIX
from trimtab.ledger.entries import Bytes, Seconds
from trimtab.ledger.paging import LONGEST_OPERATOR, MOST_OPERATORS, Paging
from trimtab.units import MOST_BYTES, MOST_SECONDS, printable

_MOST_REPORT_BYTES = 1 << 20


class _Report(Struct, frozen=True):
    began: Seconds
    written: Seconds
    #: None if the library started CUDA, so that the job's hook measured nothing.
    context: Bytes | None
    uploaded: Bytes
    downloaded: Bytes
    seconds_lost: Seconds
    peak_out: Bytes
    needed: Bytes
    on_cpu: tuple[str, ...]


def total(folder: Path, cards: int, usual_context: int) -> Paging | None:
    """Processes that run together wait at the same time, and each needs room of its own."""
    if not (reports := sorted(_read(folder), key=lambda report: report.began)):
        return None
    lost, out, needed = 0.0, 0, 0
    for group in _overlapping(reports):
        needs = [r.needed + (usual_context if r.context is None else r.context) for r in group]
        lost += max(report.seconds_lost for report in group)
        out = max(out, sum(report.peak_out for report in group))
        needed = max(needed, *needs, sum(needs) // max(1, cards))
    names = {printable(name)[:LONGEST_OPERATOR] for report in reports for name in report.on_cpu}
    return Paging(
        uploaded_bytes=min(sum(report.uploaded for report in reports), MOST_BYTES),
        downloaded_bytes=min(sum(report.downloaded for report in reports), MOST_BYTES),
        out_bytes=min(out, MOST_BYTES),
        lost_s=round(min(lost, MOST_SECONDS), 6),
        needed_bytes=min(needed, MOST_BYTES),
        cpu_operators=tuple(sorted(names)[:MOST_OPERATORS]),
    )


def _read(folder: Path) -> list[_Report]:
    reports = []
    for path in folder.glob(f"{REPORT_PREFIX}*"):
        with suppress(OSError, documents.Unusable):
            if path.is_file():
                report = documents.parse(path, _MOST_REPORT_BYTES)
                reports.append(documents.convert(report, _Report, 1))
    return reports


def _overlapping(reports: list[_Report]) -> list[list[_Report]]:
    groups: list[list[_Report]] = []
    ends = -1.0
    for report in reports:
        if report.began > ends:
            groups.append([])
        groups[-1].append(report)
        ends = max(ends, report.written)
    return groups
