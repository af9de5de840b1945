"""The command line. It is argparse's, since importing typer takes most of a launch's time."""

import argparse
from typing import NoReturn

from trimtab.errors import UsageError

#: The options of `run` that can also stand in `trimtab.toml`, with their values and meanings.
LIMITS = {
    "cpus": ("N", "reserve cores, and keep the job on them"),
    "memory": ("SIZE", "reserve host memory"),
    "gpus": ("N", "how many cards; 0 hides them all"),
    "gpu_memory": ("SIZE", "reserve this on each card, the CUDA context included"),
    "max_concurrent": ("N", "wait while N jobs of this name run"),
    "wait": ("TIME", "the longest wait in the queue"),
    "fallback": ("cpu", "run without a GPU if none is to be had"),
    "retries": ("N", "try again up to N times after running out of GPU memory"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="trimtab",
        description="Run programs on whatever CPUs and GPUs are free, as good neighbours.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="action", metavar="COMMAND", required=True)

    def add(name: str, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, usage=usage, allow_abbrev=False)

    run = add("run", "run a command once what it needs is free", "%(prog)s [options] -- CMD...")
    run.add_argument("--name", metavar="TEXT", help="runs of one name share history and defaults")
    for name, (value, text) in LIMITS.items():
        run.add_argument(f"--{name.replace('_', '-')}", metavar=value, help=text)
    run.add_argument("--detach", action="store_true", help="run in the background; print the id")
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    status = add("status", "show the cards, the cores and every job")
    status.add_argument("--watch", action="store_true", help="show it anew every second")
    cancel = add("cancel", "end jobs, with all their processes")
    cancel.add_argument("jobs", nargs="+", metavar="JOB", help="an id, or a name")
    resume = add("resume", "queue again your jobs that were cut off")
    simulate = add("simulate", "predict how a graph of tasks would run on some machine")
    simulate.add_argument("workload", metavar="WORKLOAD", help="a JSON file")
    simulate.add_argument(
        "--machine", required=True, help="a JSON file, or mirage, laptop, workstation or server"
    )
    simulate.add_argument("--schedule", metavar="OUT", help="write the schedule to this file")
    for report in (status, resume, simulate):
        report.add_argument("--json", action="store_true", help="print JSON")

    options = parser.parse_args(arguments or ["--help"])
    if options.action == "run" and options.command[:1] == ["--"]:
        del options.command[0]
    return options
