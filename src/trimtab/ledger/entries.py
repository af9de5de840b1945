"""What an entry says. Any user may have written it, so every field has a type and bounds."""

from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Struct, field

from trimtab.ledger.paging import Paging

FORMAT: Final = 1
MAX_NAME: Final = 100
MAX_REASON: Final = 1000
MOST_PRIORITY: Final = 1_000_000
MOST_PROCESSES: Final = 64

Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
Count = Annotated[int, Meta(ge=0, le=1 << 32)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Name = Annotated[str, Meta(max_length=MAX_NAME)]
JobId = Annotated[str, Meta(pattern=r"\A[0-9a-z]{0,32}\Z")]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Priority = Annotated[int, Meta(ge=-MOST_PRIORITY, le=MOST_PRIORITY)]

Kind = Literal["job", "reserve", "runtime"]
Resource = Literal["gpu", "cores", "memory", "slot"]


class Request(Struct, frozen=True, omit_defaults=True):
    #: How many cores, and from among which.
    cpus: Count = 0
    cores: tuple[Count, ...] = ()
    memory: Bytes = 0
    #: How many cards, from among which, and how much of each. None asks for a card to itself.
    gpus: Count = 0
    cards: tuple[Name, ...] = ()
    gpu_memory: Bytes | None = 0
    #: If that is a guess: the least that will do, where outsiders leave no room for all of it.
    gpu_least: Bytes | None = None
    #: It waits while this many hold a slot of the same name. Zero is no limit.
    slot: Name = ""
    max_concurrent: Count = 0


class Grant(Struct, frozen=True, omit_defaults=True):
    cores: tuple[Count, ...] = ()
    memory: Bytes = 0
    #: By UUID. A job or a runtime has this much in all; a `reserve` has it on top of its base.
    cards: dict[Name, Bytes] = field(default_factory=dict)
    slot: Name = ""

    @property
    def is_empty(self) -> bool:
        return not (self.cores or self.memory or any(self.cards.values()) or self.slot)


class Allocation(Struct, frozen=True):
    """A batch system's part of the machine, which its entries share. Zero is no limit."""

    name: Name = ""
    cpus: Count = 0
    memory: Bytes = 0


class Range(Struct, frozen=True):
    """The GPU memory that a paged job can work with, on each card."""

    least: Bytes
    #: Below this it pages.
    need: Bytes
    most: Bytes


class Tally(Struct, frozen=True):
    """How many of a sweep's jobs there are, and how many have ended in each way."""

    total: Count
    finished: Count = 0
    failed: Count = 0
    cancelled: Count = 0
    #: The mean time of those that ran.
    mean_s: Seconds | None = None


class Report(Struct, frozen=True, omit_defaults=True):
    """How a job is doing."""

    started: Seconds | None = None
    cores: Seconds = 0.0
    memory: Bytes = 0
    stalled: bool = False
    progress: Fraction | None = None
    #: When it is expected to end, and the earliest and latest.
    ends: tuple[Seconds, Seconds, Seconds] | None = None
    #: How long its earlier runs took.
    lasts: Seconds | None = None
    paging: Paging | None = None
    paused: bool = False
    #: The share of its time in which its cards were busy.
    gpu_busy: Fraction = 0.0
    #: Its processes, by which it is found if its launcher and keeper are killed.
    processes: Annotated[tuple[Count, ...], Meta(max_length=MOST_PROCESSES)] = ()
    #: For a sweep's runner.
    tally: Tally | None = None


class Entry(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Times are on the machine's monotonic clock."""

    format: Literal[1]
    kind: Kind
    name: Name
    #: Only for telling whose memory is whose. Nothing is ever sent to it.
    pid: Count
    pid_space: Bytes
    #: The job that it is, and the job that it is inside.
    job: JobId = ""
    parent: JobId = ""
    sweep: JobId = ""
    allocation: Allocation | None = None
    #: When it first asked for anything.
    since: Seconds
    grant: Grant = Grant()
    #: For a paged job that waits, or that holds memory and can give it back.
    gpu_range: Range | None = None
    #: For a job whose size is a guess, what it may grow to on each card now.
    ceiling: Bytes = 0
    #: By card, what its process and what outsiders were using when it got its grant.
    base: dict[Name, Bytes] = field(default_factory=dict)
    outside: dict[Name, Bytes] = field(default_factory=dict)
    #: What it waits for, since when, and when it last looked.
    request: Request | None = None
    asked: Seconds = 0.0
    beat: Seconds = 0.0
    #: Among its user's own waiting jobs, the higher goes first.
    priority: Priority = 0
    #: Everything that it has been short of while waiting, and the latest in words.
    short: frozenset[Resource] = frozenset()
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""
    report: Report = Report()
    #: The reader fills in the rest, whatever the file says. These are the file's name and owner.
    file: Name = ""
    uid: Count = 0
    #: Its launcher and keeper are dead, and `report.processes` are what is left of it.
    orphaned: bool = False

    @property
    def place_in_line(self) -> tuple[float, int, float, str]:
        return self.asked, -self.priority, self.since, self.file

    @property
    def holder(self) -> str:
        """The entries of one process share its memory, so they are counted together."""
        return self.file if self.kind == "job" else f"{self.uid} {self.pid_space} {self.pid}"


class _AnyEntry(Struct):
    """What the entries of every version have."""

    format: Count


def format_of(data: bytes) -> int:
    return msgspec.json.decode(data, type=_AnyEntry).format


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Entry).decode
