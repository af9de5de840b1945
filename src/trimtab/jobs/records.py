"""A job's own folder, which only its owner can read, and the record in it."""

import hashlib
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Final, Literal

import msgspec

from trimtab import documents
from trimtab.devices import slurm, system
from trimtab.errors import TrimtabError
from trimtab.history import home
from trimtab.jobs.each import MOST_VALUES
from trimtab.jobs.limits import Limits
from trimtab.ledger.entries import JobId, Seconds
from trimtab.ledger.paging import Paging
from trimtab.units import brief

#: Format 1 is written where that says it all, so that older versions can go on reading it.
FORMAT: Final = 2
_FILE = "job.json"
#: A command line and an environment together cannot come near this.
_MAX_BYTES = 32 << 20
#: Past this many records, the oldest half of those that have ended are removed.
_MAX_RECORDS = 1000
_KEEP_LOGS_S = 30 * 24 * 3600

#: An open job is queued, running, or cut off. Only the ledger can tell which.
State = Literal["open", "finished", "failed", "cancelled"]


class Record(msgspec.Struct, kw_only=True):
    format: int = 1
    id: str
    name: str
    #: The name was given, rather than taken from the program's.
    named: bool
    command: list[str]
    cwd: str
    limits: Limits
    #: Emptied once the job can be neither resumed nor retried.
    environment: dict[str, str]
    #: Variables that look like secrets. Their values are not kept.
    withheld: list[str]
    #: The ledger that it was last in.
    ledger: str
    #: It was started inside another job or Slurm's, or as one of several ranks, and cannot go on
    #: alone.
    nested: bool = False
    #: The Slurm job that it is part of, such as "81" or in an array "81_3".
    slurm_job: Annotated[str, msgspec.Meta(pattern=r"\A[0-9_]{0,21}\Z")] = ""
    #: The absolute path of its trace.
    trace: str | None = None
    state: State
    submitted: Seconds
    ended: Seconds | None = None
    #: How long its command ran, the last time that it was queued.
    seconds: Seconds | None = None
    resumes: Annotated[int, msgspec.Meta(ge=0)] = 0
    #: Negative for a signal.
    exit_status: int | None = None
    #: That of its last attempt.
    paging: Paging | None = None
    #: The jobs that have yet to finish before it is queued.
    after: list[JobId] = []
    #: For a sweep, how many jobs it has.
    count: Annotated[int, msgspec.Meta(ge=0, le=MOST_VALUES)] = 0

    @property
    def title(self) -> str:
        return self.name

    @property
    def folder(self) -> Path:
        return root() / self.id

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def cancel_file(self) -> Path:
        return self.folder / "cancel"

    @property
    def pause_file(self) -> Path:
        return self.folder / "pause"

    @property
    def retry_file(self) -> Path:
        """It tells a sweep's runner that jobs have been queued again."""
        return self.folder / "retry"

    @property
    def order_files(self) -> list[Path]:
        """Those that would cancel or pause it."""
        return [self.cancel_file, self.pause_file]

    @property
    def is_cancelled(self) -> bool:
        return self.cancel_file.exists()

    @property
    def is_paused(self) -> bool:
        return self.pause_file.exists()

    @property
    def is_resumable(self) -> bool:
        return self.state == "open" and not (self.nested or self.is_cancelled)

    @property
    def key(self) -> str:
        """What makes two runs the same job, for the history."""
        same = [self.name] if self.named else [self.cwd, *self.command]
        return hashlib.sha256(json.dumps(same).encode()).hexdigest()[:32]

    def reloaded(self) -> "Record":
        return load(self.id)

    def close(self) -> None:
        """Save it as its launcher leaves."""
        if self.state != "open":
            self.ended = time.time()
            self.pause_file.unlink(missing_ok=True)
        if self.state == "finished" or (self.state == "cancelled" and not self.count):
            self.environment = {}
        self.save()

    def save(self) -> None:
        """Atomic and durable, since a power cut is what it is for."""
        is_newer = self.after or self.count or self.limits.time or self.limits.intercept
        self.format = FORMAT if is_newer else 1
        draft = self.folder / f"{_FILE}.new"
        try:
            with open(draft, "w", opener=private) as file:
                # Unlike msgspec, json keeps arguments that are not valid UTF-8.
                json.dump(msgspec.to_builtins(self), file)
                file.flush()
                os.fsync(file.fileno())
            system.when_not_in_use(draft.replace, self.folder / _FILE)
            system.sync_folder(self.folder)
        except OSError as error:
            if self.state == "open" or not self._overwrite():
                raise unwritable(error) from None

    def _overwrite(self) -> bool:
        """Note its end on a full disk, or it would look cut off and be run again."""
        path = self.folder / _FILE
        # With no environment it is sure to be smaller, though it cannot then be retried.
        for record in (self, msgspec.structs.replace(self, environment={})):
            with suppress(OSError), open(path, "r+") as file:
                json.dump(msgspec.to_builtins(record), file)
                file.truncate()
                os.fsync(file.fileno())
                return True
        with suppress(OSError):
            path.unlink()  # Some file systems need room even to overwrite.
        return False


def root() -> Path:
    # By host, since a home folder may be shared and a job is resumed where it ran.
    return home() / f"jobs-{socket.gethostname()}"


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def new_id() -> str:
    """Makes the job's folder too."""
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        root().mkdir(mode=0o700, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (root() / (name := os.urandom(4).hex())).mkdir(mode=0o700)
                system.sync_folder(root())
                return name
    except OSError as error:
        raise unwritable(error) from None


def exists(job: str) -> bool:
    return bool(re.fullmatch("[0-9a-z]{1,32}", job)) and os.path.lexists(root() / job / _FILE)


def load(job: str) -> Record:
    with explained(path := root() / job / _FILE):
        data = system.when_not_in_use(documents.parse, path, _MAX_BYTES)
        is_older = isinstance(data, dict) and data.get("format") in (1, "1")
        record = documents.convert(data, Record, 1 if is_older else FORMAT)
        if record.id != job:
            raise documents.Unusable("it is not this job's")
        _check_can_start(record)
    record.nested |= slurm.NODE_VARIABLE in record.environment  # All that an older record shows.
    return record


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, documents.Unusable) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        is_damaged = type(error) is documents.Unusable
        raise TrimtabError(
            f"cannot read the job record {str(path)!r}: {cause}"
            + "; delete its folder to forget the job" * is_damaged
        ) from None


def check_texts(texts: Iterable[str]) -> None:
    for text in texts:
        try:
            is_possible = b"\0" not in os.fsencode(text)
        except UnicodeEncodeError:
            is_possible = False
        if not is_possible:
            raise documents.Unusable(f"no process can be given {brief(text)!r}")


def _check_can_start(record: Record) -> None:
    """No process can have been started with these, so the record has been damaged."""
    if not record.command:
        raise documents.Unusable("it has no command")
    variables = record.environment
    paths = (record.cwd, record.ledger, record.trace or "")
    check_texts((*record.command, *paths, *variables, *variables.values()))
    for name in variables:
        if "=" in (name[1:] if os.name == "nt" else name):  # Windows has ones such as "=C:".
            raise documents.Unusable(f"no variable can be named {name!r}")


def ids() -> list[str]:
    """Every recorded job, the most recently changed first."""
    found = []
    with suppress(OSError):
        for name in os.listdir(root()):
            with suppress(OSError):
                found.append((os.stat(os.path.join(root(), name, _FILE)).st_mtime, name))
    return [name for _, name in sorted(found, reverse=True)]


def readable() -> Iterator[Record]:
    for job in ids():
        with suppress(TrimtabError):
            yield load(job)


def prune() -> None:
    with suppress(OSError):
        # One run in sixteen is enough, and spares the rest the listing.
        if os.urandom(1)[0] < 16 and len(os.listdir(root())) > _MAX_RECORDS:
            everything = list(readable())
            awaited = {job for r in everything if r.state != "finished" for job in r.after}
            for record in everything[_MAX_RECORDS // 2 :]:
                if not (record.is_resumable or record.id in awaited or _is_worth_keeping(record)):
                    shutil.rmtree(record.folder)


def _is_worth_keeping(record: Record) -> bool:
    if record.count and record.state != "finished":
        return True
    log = record.folder if record.count else record.log
    return log.exists() and time.time() - log.stat().st_mtime < _KEEP_LOGS_S


def unwritable(error: OSError) -> TrimtabError:
    return TrimtabError(
        f"cannot record the job in {str(home())!r}: {error.strerror};"
        " set TRIMTAB_HOME to a folder that you can write to"
    )
