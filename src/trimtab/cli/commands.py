"""The subcommands and their options."""

import json
import logging
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from trimtab.errors import TrimtabError
from trimtab.units import printable

app = typer.Typer(
    help="Run programs on whatever CPUs and GPUs are free, without trampling each other.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    cpus: Annotated[str | None, _option("N", "Reserve cores, and keep the job on them.")] = None,
    memory: Annotated[str | None, _option("SIZE", "Reserve host memory.")] = None,
    gpus: Annotated[str | None, _option("N", "How many cards; 0 hides them all.")] = None,
    gpu_memory: Annotated[
        str | None, _option("SIZE", "Reserve this on each card, CUDA context included.")
    ] = None,
    name: Annotated[
        str | None, _option("TEXT", "Runs of one name share their history and defaults.")
    ] = None,
    max_concurrent: Annotated[
        str | None, _option("N", "Wait while N jobs of this name run.")
    ] = None,
    wait: Annotated[str | None, _option("TIME", "The longest wait in the queue.")] = None,
    fallback: Annotated[
        str | None, _option("cpu", "Run without a GPU if none is to be had.")
    ] = None,
    retries: Annotated[
        str | None, _option("N", "Try again up to N times after running out of GPU memory.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, and print the job's id.")
    ] = False,
) -> None:
    """Run a command once what it needs is free."""
    from trimtab.jobs import launching, signals

    flags = {
        "cpus": cpus,
        "memory": memory,
        "gpus": gpus,
        "gpu_memory": gpu_memory,
        "max_concurrent": max_concurrent,
        "wait": wait,
        "fallback": fallback,
        "retries": retries,
    }
    try:
        record = launching.describe(command or [], name, flags)
    except launching.CannotRun as error:
        _fail(str(error), error.status)
    if detach:
        launching.detach(record)
        print(record.id)
        _say(f"job {record.id} writes to {record.log}")
        return
    status = launching.run(record)
    if status < 0:
        signals.die_of(-status)
    raise typer.Exit(status)


@app.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew every second.")] = False,
    as_json: Json = False,
) -> None:
    """Show the cards, the cores and every job."""
    from trimtab.cli import display

    display.show(watch=watch, as_json=as_json)


@app.command()
def cancel(jobs: Annotated[list[str], typer.Argument(metavar="ID-OR-NAME...")]) -> None:
    """End jobs, with all their processes."""
    from trimtab.jobs import cancelling

    found = [cancelling.find(text) for text in jobs]
    cancelling.cancel(found)
    for record in found:
        print(printable(f"cancelled {record.id} ({record.name})"))


@app.command()
def resume(as_json: Json = False) -> None:
    """Queue again your jobs that were cut off."""
    from trimtab.jobs import launching

    resumed, failed = [], []
    for job, record, problem in launching.resume():
        if problem or record is None:
            failed.append({"id": job, "reason": problem})
            _say(f"job {job} is not resumed: {problem}")
            continue
        resumed.append({"id": job, "name": record.name, "log": str(record.log)})
        if not as_json:
            print(printable(f"resumed {job} ({record.name}); it writes to {record.log}"))
        if missing := [name for name in record.withheld if name not in os.environ]:
            _say(f"job {job} goes without {', '.join(missing)}, since secrets are not recorded")
    if as_json:
        print(json.dumps({"resumed": resumed, "failed": failed}, indent=2))
    elif not resumed and not failed:
        print("nothing to resume")
    raise typer.Exit(1 if failed else 0)


def main() -> NoReturn:
    logging.basicConfig(format="trimtab: %(message)s")
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="trimtab", standalone_mode=False)
    except TrimtabError as error:
        _fail(str(error), 2)
    except Exception as error:
        # Not every version of typer exports the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), 2)
    sys.exit(status)


def _say(text: str) -> None:
    print(f"trimtab: {printable(text)}", file=sys.stderr)


def _fail(text: str, status: int) -> NoReturn:
    _say(text)
    sys.exit(status)
