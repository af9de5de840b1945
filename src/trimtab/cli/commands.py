"""What each subcommand does. Each returns its exit status, negative to end by that signal."""

import io
import json
import os
import signal
import sys
from argparse import Namespace

import psutil

from trimtab.cli import options
from trimtab.errors import TrimtabError
from trimtab.jobs import cancelling, launching, signals
from trimtab.units import printable


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        given = options.parse(sys.argv[1:])
        actions = {
            "run": _run,
            "status": _status,
            "cancel": _cancel,
            "resume": _resume,
            "simulate": _simulate,
            "explain": _explain,
            "doctor": _doctor,
        }
        _undo_locale_coercion()
        status = actions[given.action](given)
        if sys.stdout is not None:
            sys.stdout.flush()
    except TrimtabError as error:
        _say(str(error))
        return error.status if isinstance(error, launching.CannotRun) else 2
    except KeyboardInterrupt:
        status = -signal.SIGINT
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except OSError as error:
        _say(str(error))
        os._exit(2)  # Python would try again to write what it could not.
    if status < 0:
        signals.die_of(-status)
    return status


def _run(given: Namespace) -> int:
    flags = {name: getattr(given, name) for name in (*options.LIMITS, "page")}
    record = launching.describe(given.command, given.name, flags, given.trace)
    if not given.detach:
        return launching.run(record)
    launching.detach(record)
    print(record.id)
    _say(f"job {record.id} writes to {record.log}")
    return 0


def _status(given: Namespace) -> int:
    from trimtab.cli import display  # rich is slow to import.

    display.show(watch=given.watch, as_json=given.json)
    return 0


def _cancel(given: Namespace) -> int:
    found = [cancelling.find(text) for text in given.jobs]
    cancelling.cancel(found)
    for record in found:
        print(printable(f"cancelled {record.id} ({record.name})"))
    return 0


def _resume(given: Namespace) -> int:
    resumed, failed = [], []
    for job, record, problem in launching.resume():
        if problem or record is None:
            failed.append({"id": job, "reason": problem})
            _say(f"job {job} is not resumed: {problem}")
            continue
        resumed.append({"id": job, "name": record.name, "log": str(record.log)})
        if not given.json:
            print(printable(f"resumed {job} ({record.name}); it writes to {record.log}"))
        if missing := [name for name in record.withheld if name not in os.environ]:
            _say(f"job {job} goes without {', '.join(missing)}, since secrets are not recorded")
    if given.json:
        print(json.dumps({"resumed": resumed, "failed": failed}, indent=2))
    elif not resumed and not failed:
        print("nothing to resume")
    return 1 if failed else 0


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


def _say(text: str) -> None:
    print(f"trimtab: {printable(text)}", file=sys.stderr)
