"""What a lane is told, and what it reports."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from trimtab.backends.base import Paged
from trimtab.calls.call import Call
from trimtab.calls.references import Reference
from trimtab.calls.store import Store
from trimtab.core.commands import Copy
from trimtab.core.model import Datum, Run

#: A start and an end, as `time.perf_counter_ns` gives them.
Span = tuple[int, int]


class Timing(NamedTuple):
    """For a trace: what a GPU run did, and when."""

    upload: Span | None
    kernels: Span
    download: Span | None
    download_bytes: int
    #: The body's CPU time, and its memory.
    cpu: int
    working_bytes: int
    paged: Paged | None = None


@dataclass(slots=True)
class Staged:
    run: Run


@dataclass(slots=True)
class Launched:
    """A GPU body has returned. Its kernels may still be running."""

    run: Run
    result_bytes: int
    peak: int | None
    #: What the pager did meanwhile; and whether that was because this run was short of memory.
    paged: Paged | None = None
    overflowed: bool = False


@dataclass(slots=True)
class Finished:
    run: Run
    seconds: float
    result_bytes: int
    upload_seconds: float | None = None
    #: On a GPU: the share of the kernels' time for which the body kept a core busy.
    host_share: float | None = None
    timing: Timing | None = None
    #: That of its result, if that has stayed on the card.
    kept: Store | None = None


@dataclass(slots=True)
class Setback:
    """A run that did not finish. All but `Failed` have had no effect, and are placed again."""

    run: Run
    #: On a GPU, from when its body began, if it did, until it failed.
    span: Span


@dataclass(slots=True)
class Failed(Setback):
    error: BaseException


@dataclass(slots=True)
class OutOfMemory(Setback):
    error: BaseException
    #: The working memory that it is known to need.
    wanted: int
    #: One of its operators needs more than the card has.
    oversize: bool = False


@dataclass(slots=True)
class TooBigForHost(Setback):
    """The host has room for only `rows` of its rows."""

    rows: int
    needed: int
    room: int


@dataclass(slots=True)
class TooManyRows(Setback):
    """For one of its kernels, whatever the memory."""

    reason: str


@dataclass(slots=True)
class Displaced(Setback):
    """Its card has broken."""

    error: BaseException


@dataclass(slots=True)
class RunElsewhere(Setback):
    device: int
    #: For a warning; None if there is nothing to say.
    reason: str | None


@dataclass(slots=True)
class RunWhole(Setback):
    pass


@dataclass(slots=True)
class Copied:
    copy: Copy
    seconds: float
    span: Span | None


@dataclass(slots=True)
class CopyFailed:
    copy: Copy
    error: BaseException
    no_memory: bool


@dataclass(slots=True)
class Resized:
    datum: Datum
    nbytes: int
    device: int


@dataclass(slots=True)
class Damaged:
    datum: Datum
    cause: BaseException


@dataclass(slots=True)
class ContextMade:
    """A card has its context, which took this long."""

    device: int
    span: Span


@dataclass(slots=True)
class Warn:
    call: Call
    topic: str
    text: str


Outcome = (
    Staged
    | Launched
    | Finished
    | Setback
    | Copied
    | CopyFailed
    | Resized
    | Damaged
    | ContextMade
    | Warn
)


class Outbox(Protocol):
    """All that a lane needs of its runtime."""

    def post(self, outcome: Outcome) -> None:
        """Leave it for the next decision."""

    def report(self, outcome: Outcome | None, device: int | None = None) -> tuple[Run, Call] | None:
        """Have all acted on now. Returns the next run on `device`, for the calling thread."""

    def is_alone(self, call: Call) -> bool:
        """Whether no other call is unfinished."""

    def consumers(self, call: Call) -> list[Call]:
        """The calls that take the result of one that has not ended."""

    def refer_to(self, call: Call, consumers: list[Call]) -> Reference:
        """What stands for its future in those calls, from now on."""

    def crash(self, error: BaseException) -> None:
        """A fault in trimtab itself."""


class MustRunOn(Exception):
    """The body needs something that is on one device, and does not move. Only lanes see this."""

    def __init__(self, device: int, reason: str) -> None:
        super().__init__(reason)
        self.device = device
