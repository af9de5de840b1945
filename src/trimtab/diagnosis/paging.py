"""What a trace's rows of paging come to."""

from trimtab.ledger.paging import MOST_OPERATORS, Paging
from trimtab.trace.reading import Trace


def total(trace: Trace) -> Paging | None:
    rows = trace.paging
    if not len(rows.task):
        return None
    names = {name for text in set(rows.operators) for name in trace.texts[text].split()}
    return Paging(
        uploaded_bytes=int(rows.upload_bytes.sum(dtype=float)),
        downloaded_bytes=int(rows.download_bytes.sum(dtype=float)),
        out_bytes=int(rows.out_bytes.max()),
        lost_s=float(rows.lost.clip(0).sum(dtype=float)) / 1e9,
        needed_bytes=int(rows.needed_bytes.max()),
        cpu_operators=tuple(sorted(names)[:MOST_OPERATORS]),
    )
