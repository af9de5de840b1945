"""Which of the user's jobs an id or a name stands for."""

import functools
from collections.abc import Callable, Iterable

from trimtab.devices import processes
from trimtab.errors import UsageError
from trimtab.jobs import batch, presence, records, sweeps
from trimtab.jobs.records import Record
from trimtab.ledger import files

#: Jobs that a script submits one after another are at most this far apart.
_BURST_S = 5.0


class Finder:
    """It reads the records once, and only if it is given a name."""

    def latest(self, texts: Iterable[str]) -> list[Record]:
        """A name stands for its latest batch, oldest first."""
        return self._each(texts, lambda text, known: _latest_batch(known))

    def unfinished(self, texts: Iterable[str]) -> list[Record]:
        def choose(text: str, known: list[Record]) -> list[Record]:
            live = presence.entries(known)
            found = [r for r in known if r.is_resumable or (r.state == "open" and r.id in live)]
            if not found:
                whose = f"; {batch.whose(known[-1])}" * bool(known[-1].slurm_job)
                raise UsageError(f"job {text!r} has ended already{whose}")
            return found

        return self._each(texts, choose)

    @functools.cached_property
    def _everything(self) -> list[Record]:
        return list(records.readable())

    def _each(
        self, texts: Iterable[str], choose: Callable[[str, list[Record]], list[Record]]
    ) -> list[Record]:
        found = {r.id: r for text in texts for r in choose(text, self._known(text))}
        return list(found.values())

    def _known(self, text: str) -> list[Record]:
        if (record := sweeps.load(text)) is not None:
            return [record]
        if named := [record for record in self._everything if record.name == text]:
            return sorted(named, key=lambda record: record.submitted)
        for entry in files.read_all(files.location()):
            if entry.kind == "job" and text in (entry.job, entry.name):
                is_own = entry.uid == processes.own_uid()
                whose = "has another TRIMTAB_HOME" if is_own else "belongs to another user"
                raise UsageError(f"job {text!r} {whose}")
        raise UsageError(f"there is no job {text!r}")


def _latest_batch(known: list[Record]) -> list[Record]:
    """The last, and those that overlap with the batch, unless they have been run again since."""
    live, began = presence.entries(known), known[-1].submitted
    batch: list[Record] = []
    for record in reversed(known):
        is_open = record.is_resumable or (record.state == "open" and record.id in live)
        ended = record.ended or record.submitted
        is_redone = any(
            (later.command, later.cwd, later.count) == (record.command, record.cwd, record.count)
            and later.submitted > ended
            for later in batch
        )
        if is_open or not batch or (ended > began - _BURST_S and not is_redone):
            batch.append(record)
            began = min(began, record.submitted)
    return batch[::-1]
