"""`trimtab status` for people. Every cell is plain text, whoever chose what it says."""

import json
import shlex
import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from trimtab.jobs.outcomes import verdict
from trimtab.jobs.overview import Json, overview
from trimtab.ledger.paging import Paging
from trimtab.units import brief, format_duration, format_size, printable

_WATCH_S = 1.0
_MOST_FAILURES = 10
_COMMAND_CHARACTERS = 200
_HINTS = {"orphaned": "its launcher was killed; `trimtab resume` ends it and starts it anew"}


def show(*, watch: bool, as_json: bool, in_full: bool = False) -> None:
    def render() -> RenderableType:
        return _render(overview(in_full=in_full), in_full)

    # Lines are wrapped only for a terminal, so that they can be searched.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    if watch and not as_json and console.is_terminal:
        with Live(render(), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_S)
                live.update(render(), refresh=True)
    while True:
        if as_json:
            print(json.dumps(overview(in_full=in_full), indent=None if watch else 2), flush=True)
        else:
            console.print(_render(state := overview(in_full=in_full), in_full))
            # Line by line, since a table of 100,000 rows takes a minute to lay out.
            for sweep in state["sweeps"]:
                if sweep["jobs"]:
                    print(f"\nJobs of sweep {sweep['id']}, with their times and values:")
                    sys.stdout.writelines(f"{_member_line(job)}\n" for job in sweep["jobs"])
        if not watch:
            return
        time.sleep(_WATCH_S)


def _render(state: Json, in_full: bool) -> RenderableType:
    cores, memory = state["cores"], state["memory"]
    parts: list[RenderableType] = []
    if state["cards"]:
        sizes = ("total", "reserved", "used", "outside", "available")
        rows = (
            [card["index"], card["name"], *(format_size(card[f"{size}_bytes"]) for size in sizes)]
            for card in state["cards"]
        )
        headings = ["GPU", "Name", "Total", "Reserved", "Used", "By outsiders", "Available"]
        parts.append(_table(headings, rows))
    parts.append(
        _text(
            f"{len(cores['reserved'])} of {cores['total']} cores reserved;"
            f" {format_size(memory['reserved_bytes'])} of {format_size(memory['total_bytes'])}"
            f" of host memory reserved, {format_size(memory['used_bytes'])} used"
        )
    )
    parts.append(Text())
    sweeps = {sweep["id"] for sweep in state["sweeps"]}
    if jobs := [job for job in state["jobs"] if in_full or job["sweep"] not in sweeps]:
        headings = ["Job", "Name", "User", "State", "For", "Cores", "GPU", "Done", "Remaining"]
        parts.append(_table(headings, map(_job_row, jobs)))
        parts += [line for job in jobs for line in _details(job)]
    elif not state["jobs"] and not any(sweep["reason"] for sweep in state["sweeps"]):
        parts.append(Text("No jobs are queued or running."))
    parts += [_text(_sweep_line(sweep)) for sweep in state["sweeps"]]
    for lease in state["leases"]:
        what = lease["reason"] or f"holds {_cards(lease) or 'part of the host'}"
        parts.append(_text(f"process {lease['pid']} ({lease['name']}) of {lease['user']}: {what}"))
    if state["ended"]:
        rows = (
            [job["id"], job["name"], _ending(job), _percent(job), job["log"] or ""]
            for job in state["ended"]
        )
        parts += [Text(), _table(["Ended", "Name", "State", "Done", "Log"], rows)]
        parts += [_text(f"{job['id']}  {_paging(job)}") for job in state["ended"] if job["paging"]]
    if more := state["not_shown"]["total"]:
        failed = state["not_shown"]["failed"]
        of_which = f", of which {failed:,} failed" * bool(failed)
        parts.append(Text(f"`trimtab status --all` lists {more:,} more{of_which}."))
    if any(job["state"] == "interrupted" for job in state["ended"] + state["sweeps"]):
        parts.append(Text("`trimtab resume` queues the interrupted jobs again."))
    return Group(*parts)


def _ending(job: Json) -> str:
    return f"{job['state']}" + f" (job {job['slurm_job']})" * bool(job["slurm_job"])


def _sweep_line(sweep: Json) -> str:
    counts = sweep["counts"]
    parts = [f"{counts['finished']:,} of {counts['total']:,} finished"]
    parts += [
        f"{counts[key]:,} {key}" for key in ("running", "waiting", "cancelled") if counts[key]
    ]
    if counts["failed"]:
        values = [brief(job["value"]) for job in (sweep["failures"] or ())[:_MOST_FAILURES]]
        rest = ["..."] * (len(values) < counts["failed"])
        parts.append(
            f"{counts['failed']:,} failed" + f" ({', '.join(values + rest)})" * bool(values)
        )
    last = sweep["reason"] if sweep["eta_s"] is None else f"{format_duration(sweep['eta_s'])} left"
    whose = f"sweep {sweep['id']} ({sweep['name']}) of {sweep['user']}"
    return f"{whose}, {_ending(sweep)}: {', '.join(parts)}" + f"; {last}" * bool(last)


def _member_line(job: Json) -> str:
    state = verdict(job["state"], job["exit_status"])
    took = "" if job["elapsed_s"] is None else format_duration(job["elapsed_s"])
    return printable(f"{job['id']:<15}  {state:<22}  {took:>10}  {job['value']}")


def _job_row(job: Json) -> list[object]:
    remaining = "unknown"
    if job["eta_s"] is not None:
        least, most = map(format_duration, job["eta_range_s"])
        remaining = f"{format_duration(job['eta_s'])} ({least} to {most})"
    elif job["state"] == "queued":
        start = job["start_in_s"]
        remaining = "start unknown" if start is None else f"starts in {format_duration(start)}"
    cores = f"{job['cores_used']:.1f}" + (f" of {len(job['cores'])}" if job["cores"] else "")
    identity = [job[key] for key in ("id", "name", "user", "state")]
    return [
        *identity,
        format_duration(job["elapsed_s"]),
        cores,
        _cards(job),
        _percent(job),
        remaining,
    ]


def _details(job: Json) -> list[Text]:
    command = job["command"] and shlex.join(job["command"])
    if command and len(command) > _COMMAND_CHARACTERS:
        command = command[:_COMMAND_CHARACTERS] + "..."
    log = job["log"] and f"log: {job['log']}"
    hint = f"in Slurm job {job['slurm_job']}" if job["slurm_job"] else _HINTS.get(job["state"])
    lines = (command and f"$ {command}", job["reason"], hint, _paging(job), log)
    return [_text(f"{job['id']}  {line}") for line in lines if line]


def _paging(job: Json) -> str:
    return Paging(**job["paging"]).in_words() if job["paging"] else ""


def _cards(holder: Json) -> str:
    return ", ".join(
        f"{gpu['index']}: {format_size(gpu['used_bytes'])} of {format_size(gpu['reserved_bytes'])}"
        for gpu in holder["gpus"]
    )


def _percent(job: Json) -> str:
    return "" if job["progress"] is None else f"{int(job['progress'] * 100 + 1e-9)}%"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(_text(str(cell)) for cell in row))
    return table


def _text(text: str) -> Text:
    return Text(printable(text))
