"""The command line. It is argparse's, since importing typer takes most of a launch's time."""

import argparse
from typing import Any, NoReturn

from trimtab.errors import UsageError

#: The options of `run` that can also stand in `trimtab.toml`, with their values and meanings.
LIMITS = {
    "cpus": ("N", "reserve cores, and keep the job on them"),
    "memory": ("SIZE", "reserve host memory; paging takes no more"),
    "gpus": ("N", "how many cards; 0 hides them all"),
    "gpu_memory": ("SIZE", "reserve this on each card, the CUDA context included"),
    "max_concurrent": ("N", "wait while N jobs of this name run"),
    "wait": ("TIME", "the longest wait in the queue"),
    "fallback": ("cpu", "run without a GPU if none is to be had"),
    "retries": ("N", "try again up to N times after running out of GPU memory"),
    "priority": ("N", "go ahead of your waiting jobs of lower priority; the default is 0"),
    "time": ("DURATION", "end the job once it has run for so long"),
}

#: For `--help`, by command: a description, and examples with what each does.
ABOUT = {
    "": (
        "Run programs on whatever CPUs and GPUs are free, as good neighbours.\n"
        "`trimtab COMMAND --help` tells more of each command.",
        {
            "run --gpu-memory 6GiB -- python train.py": "wait for room on a card, then run",
            "status": "see who holds what, and when it will end",
            "explain run.trace": "find out why a run was slow",
            "doctor": "find out why this machine is slow",
        },
    ),
    "run": (
        "Run a command, in any language, once the cores and memory that it needs are\n"
        "free. What it took is remembered for its next run. The exit status is its own.",
        {
            "run --cpus 4 -- python train.py": "keep a job to four cores",
            "run --page -- python train.py": "finish on a card that is too small for it",
            "run --gpu-memory 6GiB --wait 10min --fallback cpu -- python embed.py": (
                "wait for room on a card, but use the CPU after ten minutes"
            ),
            "run --intercept --gpu-memory 6GiB -- ./model": "hold any program to its reservation",
            "run --each 1-50 -- python trial.py --seed {}": "a sweep: one job for each value",
            "run --detach --after train -- python report.py": "once the job named train succeeds",
            "run --trace run.trace -- ./model": "record what it uses, for `trimtab explain`",
        },
    ),
    "status": (
        "Show what is reserved and used on each card and on the host, and every user's\n"
        "jobs, with their progress and what they wait for.",
        {"status --watch": "follow the queue", "status --json": "the same facts, for a script"},
    ),
    "wait": (
        "Wait until jobs of yours have ended. The exit status is 1 unless all succeeded.",
        {"wait sweep": "by name", "wait 0a1b2c3d --json": "by id, and say how each ended"},
    ),
    "logs": (
        "Show what a job in the background, or each job of a sweep, has written.",
        {"logs train --follow": "as it comes", "logs 0a1b2c3dn7": "the seventh job of a sweep"},
    ),
    "retry": (
        "Queue again, in the background, jobs of yours that failed. Of a sweep, that is\n"
        "every job that failed or was cancelled.",
        {"retry sweep": "by name", "retry 0a1b2c3dn7": "the seventh job of a sweep"},
    ),
    "pause": (
        "Stop jobs of yours, and lend out their cores. A paged job lends its GPU memory too.",
        {"pause train": "until `trimtab resume train`"},
    ),
    "cancel": (
        "End jobs of yours, queued or running, with all their processes.",
        {"cancel 0a1b2c3d": "by the id that `trimtab status` shows", "cancel sweep": "by name"},
    ),
    "resume": (
        "Queue again, in the background, your jobs that were cut off, as by a reboot.\n"
        "A job goes on from its checkpoint if it keeps one. A paused job must be named,\n"
        "and goes on once it has back what it lent out.",
        {"resume": "after a reboot", "resume train": "after `trimtab pause train`"},
    ),
    "simulate": (
        "Predict how a graph of tasks would run on some machine, by running trimtab's\n"
        "own scheduler on a virtual clock. It needs no GPU.",
        {
            "simulate work.json --machine server": "on a machine that comes with trimtab",
            "simulate work.json --machine mine.json --schedule out.json": (
                "on your own, and keep the schedule"
            ),
            "simulate run.trace --gpus 4 --gpu-memory 24GiB": "a recorded run, with other cards",
        },
    ),
    "explain": (
        "Say where a run's time went, how far it was from its lower bound, and what to\n"
        "do about it. Record one with `trimtab run --trace` or TRIMTAB_TRACE=FILE.",
        {
            "explain run.trace": "the verdict, and findings by time lost",
            "explain fast.trace slow.trace": "what differs between two runs, nodes or ranks",
            "explain run.trace --html run.html": "a page to zoom into, which works offline",
            "explain run.trace --perfetto run.json": "a file for Perfetto's viewer",
        },
    ),
    "doctor": (
        "Measure this machine's cards and CPU in under 15 s, and read their state and\n"
        "limits. Say what is wrong, what has drifted from its own history, and what\n"
        "differs from another node, with likely causes and what to do.",
        {
            "doctor": "check this machine, and add to its history",
            "doctor --save good.json": "on a node that runs well",
            "doctor --compare good.json": "on the node that does not",
        },
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):
            message += "; a value that starts with '-' goes after '=', as in --each=-1,0"
        raise UsageError(f"{message}; see `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # It is slow to import.

        print(f"trimtab {version('trimtab')}")
        parser.exit()


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="trimtab", **_manner(""))
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="action", metavar="COMMAND", required=True)

    def add(name: str, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, usage=usage, **_manner(name))

    run = add("run", "run a command once what it needs is free", "%(prog)s [options] -- CMD...")
    run.add_argument("--name", metavar="TEXT", help="runs of one name share history and defaults")
    for name, (value, text) in LIMITS.items():
        run.add_argument(f"--{name.replace('_', '-')}", metavar=value, help=text)
    run.add_argument(
        "--page",
        action=argparse.BooleanOptionalAction,
        help="let PyTorch use host memory when its share of the card is full; by default, only"
        " after the job has run out",
    )
    run.add_argument(
        "--intercept",
        action=argparse.BooleanOptionalAction,
        help="in any language, make waits for the GPU sleep, and hold the job to its GPU memory",
    )
    many: dict[str, Any] = {"action": "append", "default": []}
    each = "one job for each of 1-50, a,b,c or the lines of @FILE; the value replaces {}"
    run.add_argument("--each", metavar="VALUES", help=each, **many)
    run.add_argument(
        "--after", metavar="JOB", help="start once it has succeeded; repeatable", **many
    )
    run.add_argument("--trace", metavar="PATH", help="record it, for `trimtab explain`")
    run.add_argument("--detach", action="store_true", help="run in the background; print the id")
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    status = add("status", "show the cards, the cores and every job")
    status.add_argument("--watch", action="store_true", help="show it anew every second")
    status.add_argument("--all", action="store_true", help="list every job, and each of a sweep")
    wait = add("wait", "wait until jobs have ended")
    logs = add("logs", "show a job's output")
    logs.add_argument("job", metavar="JOB", help="an id, or a name")
    logs.add_argument("--follow", action="store_true", help="go on until it has ended")
    retry = add("retry", "queue failed jobs again")
    cancel = add("cancel", "end jobs, with all their processes")
    pause = add("pause", "stop jobs, and lend out what they hold")
    resume = add("resume", "go on with jobs that were cut off or paused")
    for each_of in (wait, retry, cancel, pause, resume):
        count = "*" if each_of is resume else "+"
        each_of.add_argument("jobs", nargs=count, metavar="JOB", help="an id, or a name")
    simulate = add("simulate", "predict how a graph of tasks would run on some machine")
    simulate.add_argument("workload", metavar="WORKLOAD", help="a JSON file, or a trace")
    simulate.add_argument("--machine", help="a JSON file, or mirage, laptop, workstation or server")
    simulate.add_argument("--gpus", metavar="N", type=int, help="for a trace: this many cards")
    simulate.add_argument("--cpus", metavar="N", type=int, help="for a trace: this many cores")
    simulate.add_argument("--gpu-memory", metavar="SIZE", help="for a trace: this on each card")
    simulate.add_argument("--trace", metavar="OUT", help="write a trace, for `trimtab explain`")
    simulate.add_argument("--schedule", metavar="OUT", help="write the schedule to this file")
    explain = add("explain", "say where a recorded run's time went, and what to do")
    explain.add_argument("traces", nargs="+", metavar="TRACE")
    explain.add_argument("--html", metavar="FILE", help="also write a report, with a timeline")
    explain.add_argument("--perfetto", metavar="FILE", help="also export the traces for Perfetto")
    doctor = add("doctor", "measure this machine, and say what is wrong with it")
    doctor.add_argument("--save", metavar="FILE", help="also write the result to this file")
    doctor.add_argument("--compare", metavar="FILE", help="compare with a saved result")
    for report in (status, wait, retry, resume, simulate, explain, doctor):
        report.add_argument("--json", action="store_true", help="print JSON")

    options, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown:
        commands.choices[options.action].error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.action == "run" and options.command[:1] == ["--"]:
        del options.command[0]
    return options


def _manner(command: str) -> dict[str, Any]:
    description, examples = ABOUT[command]
    lines = (f"  trimtab {example}\n      {meaning}" for example, meaning in examples.items())
    return {
        "description": description,
        "epilog": "\n".join(["examples:", *lines]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
