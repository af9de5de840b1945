"""The `trimtab-emulate` command."""

import argparse
import collections
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from . import launcher, machine, profiles
from .errors import EmulatorError
from .layout import MAX_GPUS
from .units import parse_rate, parse_size

_VIOLATIONS_SHOWN = 50
_FROM_PROFILE = ("memory", "context_memory", "bandwidth")


def main() -> int:
    """Run the command on a new emulated machine, and return the exit status."""
    options = _parse_arguments()
    try:
        launcher.start_machine(
            options.gpus,
            options.memory,
            options.bandwidth,
            options.context_memory,
            realistic=options.realistic,
        )
        if options.like is not None:
            options.like.apply(options.gpus)
    except EmulatorError as error:
        _say(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    try:
        status = launcher.run(options.command)
    except OSError as error:
        _say(f"cannot run {options.command[0]!r}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    violations = machine.violations()
    if violations:
        _list_violations(violations)
    return status or int(bool(violations))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _explained(parse: Callable[[str], int]) -> Callable[[str], int]:
    """Keep the parser's own message, which argparse would replace with "invalid value"."""

    def convert(text: str) -> int:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _profile(path: str) -> profiles.Profile:
    try:
        return profiles.read(path)
    except EmulatorError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parse_arguments() -> argparse.Namespace:
    parser = _Parser(
        prog="trimtab-emulate",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT ...]",
        description="Give a command and all its children emulated CUDA devices. Exits with the "
        "command's status, or with 1 if that was 0 and the emulator saw a race.",
    )
    add, size, rate = parser.add_argument, _explained(parse_size), _explained(parse_rate)
    add("--gpus", type=int, default=1, metavar="N", help="number of cards (default: 1)")
    add("--memory", type=size, default="1GiB", metavar="SIZE", help="per card (default: 1GiB)")
    add(
        "--bandwidth",
        type=rate,
        default="12GB/s",
        metavar="RATE",
        help="of copies, per card and direction (default: 12GB/s)",
    )
    add(
        "--context-memory",
        type=size,
        default=0,
        metavar="SIZE",
        help="what each process pays for its context on a card (default: 0)",
    )
    add(
        "--realistic",
        action="store_true",
        help="PyTorch's own segment sizes, cuBLAS workspaces, a 2 GHz clock and late errors",
    )
    add(
        "--like",
        type=_profile,
        metavar="FILE",
        help="imitate the real card that this file describes; other options override it",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (like := options.like) is not None:
        figures = {name: int(getattr(like, name)) for name in _FROM_PROFILE}
        parser.set_defaults(realistic=True, **figures)
        options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("no command given; try: trimtab-emulate --memory 160MiB -- python train.py")
    if not 0 <= options.gpus <= MAX_GPUS:
        parser.error(f"--gpus must be between 0 and {MAX_GPUS}, not {options.gpus}")
    if options.memory <= options.context_memory:
        parser.error(f"--memory must be more than {options.context_memory} bytes")
    return options


def _list_violations(violations: list[str]) -> None:
    _say(f"{len(violations)} violation{'s' if len(violations) > 1 else ''}:")
    distinct = list(collections.Counter(violations).items())
    for message, count in distinct[:_VIOLATIONS_SHOWN]:
        print(f"  {message}" + (f" [{count} times]" if count > 1 else ""), file=sys.stderr)
    if len(distinct) > _VIOLATIONS_SHOWN:
        print(f"  and {len(distinct) - _VIOLATIONS_SHOWN} others", file=sys.stderr)


def _say(message: str) -> None:
    print(f"trimtab-emulate: {message}", file=sys.stderr)
