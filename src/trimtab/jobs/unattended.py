"""The supervisor of a job that has no terminal. Its arguments are "start" or "resume", and an id.

It answers on standard output, once. From then on, that is the job's log.
"""

import os
import sys
import time
from contextlib import suppress

from trimtab.errors import TrimtabError
from trimtab.jobs import launching, records
from trimtab.jobs.records import Record
from trimtab.jobs.signals import Inbox
from trimtab.jobs.supervisor import Supervisor
from trimtab.ledger.claim import Claim
from trimtab.units import printable

_MOST_COLLISIONS = 10


def main(how: str, job: str) -> None:
    inbox = Inbox()
    answers = [os.dup(1)]
    os.dup2(2, 1)

    def answer(text: str = launching.IN_LINE) -> None:
        for fd in answers:
            with suppress(OSError):
                os.write(fd, f"{printable(text)}\n".encode())
            os.close(fd)
        answers.clear()

    try:
        record = records.load(job)
        claim = Claim("job", record.name, job=job)
        is_alone, record = _is_alone(record, claim), records.load(job)
        if not is_alone or record.state != "open" or record.cancel_file.exists():
            answer(launching.TAKEN)
            return
        launching.check_program(record.command[0])
        supervisor = Supervisor(record, claim, dict(os.environ))
        record.resumes += how == "resume"
        record.ledger, record.exit_status = str(claim.folder), None
        record.save()
    except TrimtabError as error:
        answer(str(error))
        return
    # Without a terminal, Python would keep a job's output from its log until a buffer fills.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    supervisor.run(inbox, answer)
    answer()


def _is_alone(record: Record, claim: Claim) -> bool:
    """Enter the ledger as this job, unless another has. Of two that race, one sees the other."""
    for _ in range(_MOST_COLLISIONS):
        if launching.live_entries(record):
            time.sleep(os.urandom(1)[0] / 5000)
            continue
        claim.publish()
        if all(entry.file == claim.entry.file for entry in launching.live_entries(record)):
            return True
        claim.release()
        time.sleep(os.urandom(1)[0] / 5000)
    return False


if __name__ == "__main__":
    main(*sys.argv[1:])
