"""What a trace holds. It is a header line, and then lines of JSON that add rows to tables.

Every cell is an integer, which is what makes recording cheap. Times are nanoseconds of one clock,
texts are numbers of the trace's `texts`, and -1 is unknown. Once read, a table is one of the tuples
below with an array in each field, and its times are seconds from the trace's beginning.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, NamedTuple

from msgspec import Meta, Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Column = NDArray[Any]

FORMAT: Final = 1
UNKNOWN: Final = -1
#: A sample that is this late has waited for the GIL, which changes hands every 5 ms.
GIL_WAIT_NS: Final = 500_000
#: The name of a task that only stands for a wait, such as a handle's `get()`.
WAIT: Final = "(wait)"
#: Begins the kind of an event in which Dask's work was on the CPU. The rest says why.
OFF_CARD: Final = "off-card "
#: Ten years from its beginning, and a pebibyte. More is damage, and sums of it would overflow.
LONGEST_NS: Final = 3653 * 86_400 * 10**9
MOST_BYTES: Final = 1 << 50
MOST_GPUS: Final = 1024

Cell = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Amount = Annotated[int, Meta(ge=0, le=1 << 62)]


class Setup(Struct, frozen=True, omit_defaults=True):
    """What the work was given, so that it is not advised to do what it did. 0 is no limit."""

    #: For a job, the cores that it is kept on.
    cpus: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    #: The most that it could have been given.
    most_cpus: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    memory: Amount = 0
    #: On each card: `--gpu-memory` or `gpu_memory=`.
    gpu_memory: Amount = 0
    #: The id of the sweep that a job belongs to.
    sweep: str = ""
    max_concurrent: Amount = 0
    intercept: bool = False


class Header(Struct, kw_only=True):
    trimtab_trace: int = FORMAT
    source: Literal["runtime", "job", "simulation"]
    #: The clock's reading as the trace began, and the Unix time of that.
    began: Amount = 0
    unix_time: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    host: str = ""
    pid: int = 0
    cpu: str = ""
    #: How many the work could use.
    cores: Annotated[int, Meta(ge=0, le=1 << 16)]
    program: str = ""
    #: The id of the job that it is of, or was made in.
    job: str = ""
    #: For a job: the name that the traces of its own runtimes are given, in the same folder.
    companion: str = ""
    #: None in a simulation, and in the first traces of this format.
    setup: Setup | None = None
    #: Each table's columns, in order.
    columns: dict[str, list[str]] = {}


class Gpu(Struct, frozen=True):
    #: Its index plus one. The CPU is device 0.
    device: Annotated[int, Meta(ge=1, le=MOST_GPUS)]
    name: str
    memory: Amount


class Line(Struct, omit_defaults=True):
    texts: dict[Cell, str] = {}
    gpus: list[Gpu] = []
    #: Rows, one after another in a flat list.
    tables: dict[str, list[Cell]] = {}
    #: Rows that have been dropped so far.
    dropped: Amount = 0
    #: Only in the last line of a trace that was closed.
    ended: Amount | None = None


class Tasks(NamedTuple):
    #: Its place in the program, from 1.
    task: Column
    name: Column
    time: Column
    #: The task that submitted it, or 0.
    parent: Column


class Inputs(NamedTuple):
    task: Column
    #: The task whose result it takes.
    producer: Column


class Uses(NamedTuple):
    task: Column
    datum: Column
    writes: Column
    nbytes: Column


class BriefRuns(NamedTuple):
    """Runs on the CPU that finished too quickly for more to be worth recording."""

    task: Column
    worker: Column
    start: Column
    end: Column
    shape: Column


class Runs(NamedTuple):
    task: Column
    worker: Column
    start: Column
    end: Column
    device: Column
    outcome: Column
    why: Column
    #: Whether the task could have used a GPU, had there been one.
    movable: Column
    threads: Column
    #: The CPU time of the thread that ran the body, in nanoseconds.
    cpu: Column
    #: Runs of one name and shape have the same types and sizes of arrays.
    shape: Column
    #: A digest of its other arguments: numbers, flags, texts, and the lengths of containers.
    #: 0 is unknown.
    numbers: Column
    #: The size of its arrays; of those that a GPU is sent for this run alone; of its working
    #: memory on a GPU; and of its result.
    nbytes: Column
    upload_bytes: Column
    working_bytes: Column
    result_bytes: Column


class Copies(NamedTuple):
    #: 0 for a run's plain arguments or its result.
    datum: Column
    source: Column
    target: Column
    start: Column
    end: Column
    nbytes: Column


class Drops(NamedTuple):
    datum: Column
    device: Column
    time: Column
    nbytes: Column
    #: 1 if it made room, and 0 if it was stale or no longer wanted.
    evicted: Column


class Events(NamedTuple):
    kind: Column
    task: Column
    device: Column
    start: Column
    end: Column
    needed_bytes: Column
    room_bytes: Column


class Paging(NamedTuple):
    """What the pager did between two times. The copies and the loss of rows add up."""

    #: 0 if it was for no one task.
    task: Column
    device: Column
    start: Column
    end: Column
    upload_bytes: Column
    download_bytes: Column
    #: How long kernels waited for pages, in nanoseconds.
    lost: Column
    #: The most that was off the card; and the GPU memory that would end paging, with the context.
    out_bytes: Column
    needed_bytes: Column
    #: Those that ran on the CPU, with spaces between their names.
    operators: Column


class Pieces(NamedTuple):
    """Runs on a GPU, of calls that have a halo or that update the arrays which they split."""

    task: Column
    device: Column
    start: Column
    end: Column
    #: Its own rows; and those of its neighbours that it was sent and computed too.
    rows: Column
    halo_rows: Column
    #: 1 if `iterate` would take the task.
    iterable: Column


class CpuSamples(NamedTuple):
    """The durations are in nanoseconds. `ran`, `queued` and `busy` are running totals."""

    time: Column
    #: The CPU time of the work's threads.
    ran: Column
    #: How late this sample was, which is mostly its wait for the GIL.
    late: Column
    #: How long the threads have waited for a core, and their cores have been in use by anyone.
    queued: Column
    busy: Column
    #: Since the last sample: the most that one thread ran or waited for a core.
    busiest: Column
    threads: Column
    resident_bytes: Column


class GpuSamples(NamedTuple):
    device: Column
    time: Column
    #: The share of the last moment in which the card ran a kernel, whoever's it was.
    percent: Column
    #: In tensors; in PyTorch's cache; all that the work holds, its context too; held by others.
    live_bytes: Column
    cached_bytes: Column
    held_bytes: Column
    outside_bytes: Column
    #: How often PyTorch has given memory back to the driver.
    frees: Column


TABLES: Final[dict[str, Any]] = {
    # A table comes before those that it refers to, since they are emptied in this order.
    "runs": Runs,
    "brief_runs": BriefRuns,
    "events": Events,
    "paging": Paging,
    "pieces": Pieces,
    "copies": Copies,
    "drops": Drops,
    "inputs": Inputs,
    "uses": Uses,
    "tasks": Tasks,
    "cpu_samples": CpuSamples,
    "gpu_samples": GpuSamples,
}
#: The first traces of this format do not have these.
OPTIONAL_TABLES: Final = ("paging", "pieces")
TIMES: Final = ("time", "start", "end")
