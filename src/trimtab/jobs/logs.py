"""Shows what jobs have written to their logs."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from trimtab.errors import UsageError
from trimtab.jobs import outcomes, sweeps
from trimtab.jobs.records import Record
from trimtab.units import printable

_FOLLOW_S = 0.2
_CHUNK_BYTES = 1 << 16


class Logs:
    """One job's. A job of a sweep has two, so that its errors stay apart from its results."""

    def __init__(self, job: Record, *, from_end: bool = False) -> None:
        # A sweep's own has only what its runner says.
        self._streams = {job.log: sys.stderr if job.count else sys.stdout}
        if isinstance(job, sweeps.Member):
            self._streams[job.error_log] = sys.stderr
        self._offsets = dict.fromkeys(self._streams, 0)
        for path in self._streams if from_end else ():
            with suppress(OSError):
                self._offsets[path] = os.path.getsize(path)

    def show(self) -> None:
        """What has come since the last time."""
        for path, stream in self._streams.items():
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._offsets[path])
                while stream is not None and (data := file.read(_CHUNK_BYTES)):
                    self._offsets[path] += len(data)
                    # Python would try again at exit to write what its buffer could not.
                    while data:
                        data = data[os.write(stream.fileno(), data) :]


def show(jobs: Sequence[Record], *, follow: bool) -> None:
    """One job after another. With `follow`, each until it has ended."""
    with_logs = [job for job in jobs if job.count or job.log.exists() or _is_member(job)]
    if not with_logs:
        raise UsageError(
            f"{outcomes.label(jobs[-1])} has no log, since its output went where it was started;"
            " --detach and --each keep one"
        )
    for job in _singly(with_logs):
        if follow or job.log.exists():
            if len(with_logs) > 1 or with_logs[0].count:
                print(printable(f"==> {outcomes.label(job)} <=="), file=sys.stderr, flush=True)
            logs = Logs(job)
            while follow and job.state == "open" and outcomes.now([job])[0][1] == "under way":
                logs.show()
                time.sleep(_FOLLOW_S)
            logs.show()


def _is_member(job: Record) -> bool:
    return isinstance(job, sweeps.Member)


def _singly(jobs: Sequence[Record]) -> Iterator[Record]:
    for job in jobs:
        yield from sweeps.members(job) if job.count else ()
        if not job.count or job.log.exists():
            yield job
