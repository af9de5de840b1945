"""The launcher of a job that has no terminal. Its arguments are how it begins, and an id.

It answers on standard output, once. From then on, that is the job's log.
"""

import os
import sys
from contextlib import suppress

from trimtab.errors import TrimtabError
from trimtab.jobs import launching, presence, records
from trimtab.jobs.records import Record
from trimtab.jobs.signals import Inbox
from trimtab.ledger.claim import Claim
from trimtab.units import printable


def main(how: str, job: str) -> None:
    inbox = Inbox()
    answers = [os.dup(1)]
    os.dup2(2, 1)

    def answer(text: str) -> None:
        for fd in answers:
            with suppress(OSError):
                os.write(fd, f"{printable(text)}\n".encode())
        forget()

    def forget() -> None:
        while answers:
            os.close(answers.pop())

    if hasattr(os, "register_at_fork"):  # Whoever asked reads until every copy is closed.
        os.register_at_fork(after_in_child=forget)

    try:
        record = records.load(job)
        claim = Claim("job", record.name, job=job)
        is_alone, record = presence.take_over(record, claim), records.load(job)
        if is_alone and how == "retry":
            _reopen(record)
        if not is_alone or record.state != "open" or record.is_cancelled:
            answer(launching.TAKEN)
            return
        launcher = launching.launcher_of(record, claim)
        record.resumes += how == "resume"
        record.ledger, record.exit_status = str(claim.folder), None
        record.save()
    except TrimtabError as error:
        answer(str(error))
        return
    # Without a terminal, Python would keep a job's output from its log until a buffer fills.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    launcher.run(inbox, lambda reason: answer(launching.IN_LINE))
    answer(launching.IN_LINE)


def _reopen(record: Record) -> None:
    if record.count or record.state == "failed":
        record.state, record.resumes, record.ended = "open", 0, None
        record.cancel_file.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
