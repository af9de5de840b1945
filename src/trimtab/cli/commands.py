"""What each subcommand does. Each returns its exit status, negative to end by that signal."""

import io
import os
import signal
import sys
from argparse import Namespace

import psutil

from trimtab.cli import jobs, options
from trimtab.cli.messages import say
from trimtab.errors import TrimtabError
from trimtab.jobs import launching, signals


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        given = options.parse(sys.argv[1:])
        actions = {
            "run": jobs.run,
            "status": _status,
            "wait": jobs.wait,
            "logs": jobs.show_logs,
            "retry": jobs.retry,
            "cancel": jobs.cancel,
            "pause": jobs.pause,
            "resume": jobs.resume,
            "simulate": _simulate,
            "explain": _explain,
            "doctor": _doctor,
        }
        _undo_locale_coercion()
        status = actions[given.action](given)
        if sys.stdout is not None:
            sys.stdout.flush()
    except TrimtabError as error:
        say(str(error))
        return error.status if isinstance(error, launching.CannotRun) else 2
    except KeyboardInterrupt:
        status = -signal.SIGINT
    except OSError as error:
        if signals.is_broken_pipe(error):
            signals.die_of(signals.BROKEN_PIPE)
        say(str(error))
        os._exit(2)  # Python would try again to write what it could not.
    if status < 0:
        signals.die_of(-status)
    return signals.for_exit(status)


def _status(given: Namespace) -> int:
    from trimtab.cli import display  # rich is slow to import.

    display.show(watch=given.watch, as_json=given.json, in_full=given.all)
    return 0


def _simulate(given: Namespace) -> int:
    from trimtab.cli import analysis

    analysis.simulate(given)
    return 0


def _explain(given: Namespace) -> int:
    from trimtab.cli import analysis

    analysis.explain(given)
    return 0


def _doctor(given: Namespace) -> int:
    from trimtab.doctor import command

    command.run(as_json=given.json, save=given.save, compare=given.compare)
    return 0


def _undo_locale_coercion() -> None:
    """In the C locale, Python sets a variable for itself that the command should not inherit."""
    if "LC_CTYPE" in os.environ and "LC_CTYPE" not in psutil.Process().environ():
        del os.environ["LC_CTYPE"]
