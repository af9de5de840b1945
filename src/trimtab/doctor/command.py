"""One run of `trimtab doctor`."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from trimtab.doctor import baseline, files, host, report, supervision, verdict
from trimtab.doctor.model import FORMAT, Checkup, Finding
from trimtab.errors import TrimtabError, UsageError
from trimtab.trace.files import is_trace
from trimtab.units import parse_path


def run(*, as_json: bool, save: str | None, compare: str | None) -> None:
    limit = time.monotonic() + supervision.BUDGET_S
    theirs = None if compare is None else Path(parse_path(compare, "--compare"))
    other = None if theirs is None else files.read(theirs, "doctor", Checkup)
    target = None if save is None else Path(parse_path(save, "--save"))
    if target is not None and (why := _why_not_replace(target)):
        raise UsageError(f"cannot save to {save!r}: {why}")
    taken = datetime.now().astimezone().isoformat(timespec="seconds")
    checkup = Checkup(format=FORMAT, kind="doctor", taken=taken, host=host.describe(), gpus=[])
    try:
        known, is_usable = baseline.load(), True
    except UsageError as error:
        known, is_usable = baseline.empty(), False
        advice = "" if isinstance(error, files.NewerFormat) else "; delete it to start anew"
        checkup.skip("using this machine's history", f"{error}{advice}")

    checkup = supervision.examine(checkup, known, other, limit)
    outcome = verdict.reach(checkup, known, other)
    checkup.skipped += outcome.skipped
    if is_usable:
        _remember(checkup, outcome.findings)

    conclusions = {"findings": outcome.findings, "differences": outcome.differences}
    content = msgspec.structs.asdict(checkup) | conclusions
    # Each is tried even if the other fails, as when the output goes to `head`.
    try:
        if target is not None:
            files.write(target, content)
    except OSError as error:
        raise UsageError(f"cannot save to {save!r}: {error.strerror}") from None
    finally:
        text = files.as_text(content) if as_json else report.in_words(checkup, outcome, other)
        print(text.rstrip())
    if checkup.crash:
        raise TrimtabError(checkup.crash)


def _why_not_replace(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return "its folder does not exist"
    if not path.is_file():
        return None
    with suppress(OSError):
        if is_trace(path):
            return "it is a trace"
    try:
        files.read(path, "doctor", Checkup)
    except UsageError as error:
        return "it is from a newer trimtab" if isinstance(error, files.NewerFormat) else None
    return None


def _remember(checkup: Checkup, findings: list[Finding]) -> None:
    try:
        known = baseline.load()  # Afresh, since another checkup may have ended meanwhile.
        known.learn(checkup, findings)
        baseline.save(known)
    except (OSError, UsageError) as error:
        checkup.skip("adding to this machine's history", str(error))
