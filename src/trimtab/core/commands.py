"""What the core asks its driver to do, each with the event that answers it."""

from dataclasses import dataclass
from typing import Literal

from trimtab.core.model import Datum, Run, Task


@dataclass(slots=True)
class Copy:
    """Copy to or from a GPU. Answer with `copied` or `copy_failed`."""

    datum: Datum
    source: int
    target: int
    #: How often it has run out of memory.
    failures: int = 0
    #: It is for a paged run, so the card need not have room for it.
    paged: bool = False


@dataclass(slots=True)
class Drop:
    """Free a replica, before carrying out any later command."""

    datum: Datum
    device: int
    #: To make room, rather than because it is stale or unwanted.
    evicted: bool = False


@dataclass(slots=True)
class Stage:
    """Upload a run's plain arguments. Answer with `staged` or a kind of failure."""

    run: Run


@dataclass(slots=True)
class Unstage:
    """Free what was uploaded for a run that will not happen, before any later command."""

    run: Run


@dataclass(slots=True)
class Redirect:
    """Have a task add to a partial sum in place of a datum, before any later command."""

    task: Task
    datum: Datum
    partial: Datum


@dataclass(slots=True)
class Lease:
    """Make sure of this much of a GPU's capacity in all. Answer with `leased`."""

    device: int
    nbytes: int


@dataclass(slots=True)
class Refuse:
    """Nothing can hold the task. Answer with `abort`, and an error that explains."""

    task: Task
    device: int
    needed: int
    room: int
    waited: float


@dataclass(slots=True)
class Detour:
    """Tell the user that a shortage of memory changed how a task runs."""

    task: Task
    how: Literal["split", "cpu", "wait", "page"]
    device: int
    needed: int
    room: int


#: A `Run` is answered with `finished` or a kind of failure, and on a GPU first with
#: `launched`. A `Task` says that the task is over; its `cause` says whether it failed.
Command = Run | Task | Copy | Drop | Stage | Unstage | Redirect | Lease | Refuse | Detour
