"""The HTML report: one file, with its data, scripts and style inside it.

`summary.py` writes the verdict, which needs no script. `data.py` gives what the scripts draw.
"""

import base64
import zlib
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any, BinaryIO

import msgspec

from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.page import data, summary
from trimtab.diagnosis.report import Json
from trimtab.errors import UsageError, missing_extra

_SCRIPTS = ("common.js", "tips.js", "lanes.js", "gauges.js", "timeline.js", "kernels.js", "main.js")
#: The browser itself keeps the page off the network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"


def plotly_source() -> str:
    try:
        from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(missing_extra("--html", "plotly", "report")) from None
    return str(get_plotlyjs())


def write(file: BinaryIO, analyses: Sequence[Analysis], report: Json, plotly: str) -> None:
    names = summary.short_names([analysis.trace.path for analysis in analyses])
    title = next(iter(names.values())) if len(names) == 1 else f"{len(names)} traces"
    head = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>{escape(title)} · trimtab</title>\n'
        f"<style>{_asset('style.css')}</style></head><body><main>\n"
        f"<header><b>trimtab explain</b> {escape(title)}</header>\n"
        f"{summary.sections(report, names)}{_asset('charts.html')}</main>\n"
    )
    file.write(head.encode())
    for drawn in data.traces(analyses, list(names.values())):
        # With no "<", nothing in a trace can end the element or start a comment.
        text = msgspec.json.encode(drawn, enc_hook=_packed).replace(b"<", rb"\u003c")
        file.writelines([b'<script type="application/json" class="trace">', text, b"</script>\n"])
    for script in (plotly, *map(_asset, _SCRIPTS)):
        file.write(f"<script>{script}</script>\n".encode())
    file.write(b"</body></html>\n")


def _packed(array: Any) -> Json:
    """`unpacked` in common.js reads this."""
    kind = "<f8" if array.dtype.itemsize == 8 else "<f4" if array.dtype.kind == "f" else "<i4"
    packed = zlib.compress(array.astype(kind).tobytes(), 1)
    return {"array": kind[1:], "deflated": base64.b64encode(packed).decode()}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
