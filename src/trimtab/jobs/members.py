"""The process that supervises one job of a sweep, from its runner's side and from its own."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from trimtab.errors import TrimtabError
from trimtab.jobs import presence, records
from trimtab.jobs.launcher import News
from trimtab.jobs.signals import Inbox
from trimtab.jobs.supervisor import Supervisor
from trimtab.jobs.sweeps import Member
from trimtab.ledger.claim import Claim
from trimtab.units import printable


class MemberProcess(Protocol):
    """It says why its job waits, a line at a time, and gives an empty line as that starts."""

    #: For `select`.
    news: int

    def read(self) -> bytes:
        """Nothing once it has ended."""

    def send(self, number: int, *, is_waiting: bool) -> None:
        """Pass on a signal that the runner has had."""

    def close(self) -> None:
        """After it has ended."""


def supervise(load: Callable[[], Member], inbox: Inbox, news: int) -> None:
    def tell(reason: str) -> None:
        with suppress(OSError):
            os.write(news, f"{printable(reason)}\n".encode())

    try:
        _run(load(), inbox, tell)
    except OSError as error:
        tell(str(records.unwritable(error)))
    except TrimtabError as error:
        tell(str(error))


def _run(job: Member, inbox: Inbox, tell: News) -> None:
    claim = Claim("job", job.name, job=job.id)
    claim.entry = replace(claim.entry, sweep=job.sweep.id)
    # A launcher from before the runner was killed may still be ending it.
    while not presence.take_over(job, claim):
        if inbox.take() or job.is_cancelled:
            return
    job = job.reloaded()
    if job.state == "open":
        job.resumes = int(job.folder.exists())
        job.folder.mkdir(mode=0o700, exist_ok=True)
        for fd, path in enumerate((Path(os.devnull), job.log, job.error_log)):
            with open(path, "ab" if fd else "rb", opener=records.private) as file:
                os.dup2(file.fileno(), fd)
        Supervisor(job, claim, dict(os.environ)).run(inbox, tell)
    claim.release()
