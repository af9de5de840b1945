"""The subcommands that start and steer jobs. Each returns its exit status."""

import json
from argparse import Namespace
from collections.abc import Iterable

from trimtab.cli import options
from trimtab.cli.messages import say
from trimtab.errors import UsageError
from trimtab.jobs import each, launching, logs, outcomes, presence, requeueing, steering, sweeps
from trimtab.jobs.finding import Finder
from trimtab.jobs.records import Record
from trimtab.units import printable

#: More jobs of one sweep than this are counted rather than listed.
_MOST_LISTED = 10


def run(given: Namespace) -> int:
    flags = {name: getattr(given, name) for name in (*options.LIMITS, "page", "intercept")}
    if given.each[1:]:
        raise UsageError("--each can be given only once; put the combinations in a file")
    values = each.parse(given.each[0]) if given.each else []
    record = launching.describe(given.command, given.name, flags, given.trace, given.after, values)
    if values and not any(each.MARK in argument for argument in given.command):
        say(f"the command has no {each.MARK} for the value, so all of its jobs are the same")
    if not given.detach:
        return launching.run(record, values)
    launching.detach(record, values)
    print(record.id)
    if values:
        say(f"sweep {record.id} is queued; `trimtab logs {record.id}` shows what its jobs write")
    else:
        say(f"job {record.id} writes to {record.log}")
    return 0


def cancel(given: Namespace) -> int:
    steering.cancel(found := Finder().unfinished(given.jobs))
    _list("cancelled", found)
    return 0


def pause(given: Namespace) -> int:
    steering.pause(found := Finder().unfinished(given.jobs))
    _list("paused", found)
    return 0


def resume(given: Namespace) -> int:
    if not given.jobs:
        return _report("resumed", requeueing.resume(), as_json=given.json)
    found = Finder().unfinished(given.jobs)
    paused = [record for record in found if record.is_paused]
    steering.unpause(paused)
    results = list(requeueing.resume(found))
    restarted = {job for job, _, _ in results}
    results += [(r.id, r, "") for r in paused if r.id not in restarted]
    if not results:
        entry = presence.launcher(found[0])
        why = "neither paused nor interrupted"
        if entry is not None and presence.is_stopped(entry):
            why = "stopped by a signal; continue it with `fg`, or with SIGCONT"
        raise UsageError(f"{outcomes.label(found[0])} is {why}")
    return _report("resumed", results, as_json=given.json)


def retry(given: Namespace) -> int:
    return _report("retried", requeueing.retry(Finder().latest(given.jobs)), as_json=given.json)


def wait(given: Namespace) -> int:
    found = outcomes.wait(
        Finder().latest(given.jobs), lambda found: all(ended != "under way" for _, ended in found)
    )
    if given.json:
        from trimtab.jobs import overview

        print(json.dumps({"jobs": [overview.outcome(*each) for each in found]}, indent=2))
    else:
        for record, ended in found:
            for line in outcomes.lines(record, ended):
                print(printable(line))
    return int(any(ended != "finished" for _, ended in found))


def show_logs(given: Namespace) -> int:
    logs.show(Finder().latest([given.job]), follow=given.follow)
    return 0


def _list(verb: str, found: Iterable[Record]) -> None:
    for record in found:
        print(printable(f"{verb} {record.id} ({record.title})"))


def _report(verb: str, results: Iterable[requeueing.Requeued], *, as_json: bool) -> int:
    queued: list[dict[str, str]] = []
    failed: list[dict[str, str]] = []
    missing = set()
    for job, record, problem in results:
        is_listed = (
            not isinstance(record, sweeps.Member) or len(queued) + len(failed) < _MOST_LISTED
        )
        if problem or record is None:
            failed.append({"id": job, "reason": problem})
            if is_listed:
                say(f"job {job} is not {verb}: {problem}")
            continue
        queued.append({"id": job, "name": record.name, "log": str(record.log)})
        if is_listed and not as_json:
            where = f"; it writes to {record.log}" * (
                record.log.exists() and type(record) is Record and not record.count
            )
            print(printable(f"{verb} {job} ({record.title}){where}"))
        owner = record.sweep if isinstance(record, sweeps.Member) else record
        if owner.id not in missing and (names := requeueing.missing_secrets(owner)):
            say(f"job {owner.id} goes without {', '.join(names)}, since secrets are not recorded")
        missing.add(owner.id)
    if as_json:
        print(json.dumps({verb: queued, "failed": failed}, indent=2))
    elif len(queued) > _MOST_LISTED:
        print(f"{verb} {len(queued):,} jobs in all")
    elif not queued and not failed:
        print("nothing to resume")
    return 1 if failed else 0
