"""The core's records: data, tasks, and runs of tasks.

A *datum* is what a handle stands for, and a *replica* is its copy on a GPU. A *task* is one call.
A *run* is one attempt at a task on one device. A call that is split has a run for each *piece*,
which is a range of its rows. A *fence* is a task with no body: it waits for earlier tasks on its
data, and has the data copied to the host. `handle.get()` submits one. A run is *paged* if it needs
more than its card has, and the rest waits in host memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Final, NamedTuple

if TYPE_CHECKING:
    from trimtab.core.costs import Family
    from trimtab.core.task_groups import TaskGroup

HOST: Final = 0
ON_HOST: Final = 1 << HOST

#: A program that is this far ahead of its tasks waits to submit more.
MAX_UNFINISHED: Final = 65_536

# A task's states.
WAITING: Final = "waiting"  # for earlier tasks
READY: Final = "ready"  # in some queue, or running
DONE: Final = "done"

# A run's states. A run on the CPU is only ever RUNNING.
QUEUED: Final = "queued"  # bound to a GPU, with no memory yet
FETCHING: Final = "fetching"  # memory reserved; replicas on their way
STAGING: Final = "staging"  # plain arguments on their way
STAGED: Final = "staged"
RUNNING: Final = "running"  # the body is executing
DRAINING: Final = "draining"  # the body has returned; kernels and the results' copy have not
OVER: Final = "over"

# Why a run is on its device.
ONLY: Final = "only"  # no other was allowed
FASTEST: Final = "fastest"  # it is about as fast at this as any
RELIEF: Final = "relief"  # faster ones were busy or far from the data, and the graph could wait
SOONEST: Final = "soonest"  # it was expected to finish first, copies and queues included
TRIAL: Final = "trial"  # its time there was unknown
NO_ROOM: Final = "no-room"  # no GPU had the memory
CARD_LOST: Final = "card-lost"
JOIN: Final = "join"  # it joins a call's pieces


@dataclass(slots=True, eq=False)
class Datum:
    """Something that can have replicas. Its "host" copy is the caller's own object.

    It is valid either on the host and any number of GPUs, or on exactly one GPU. In the second
    case, other GPUs may have *forwarded* copies of that one's, which serve only for reading.
    """

    size: int = 0
    #: Bytes of the caller's object that already live on a GPU, and so need no replica there.
    native: dict[int, int] = field(default_factory=dict)
    valid: int = ON_HOST
    #: Devices that a copy is on its way to.
    arriving: int = 0
    #: The driver can copy it from one GPU to another. The GPUs that have such a copy while the
    #: host has none, and those of `arriving` that are getting one.
    can_forward: bool = False
    forwarded: int = 0
    forwarding: int = 0
    writer: Task | None = None
    #: Unfinished tasks that read it since `writer`. A dict, for its order.
    readers: dict[Task, None] = field(default_factory=dict)
    #: The unfinished fences that count as its writers, each mapped to the writer before it.
    fences: dict[Task, Task | None] = field(default_factory=dict)
    #: The ready tasks of a graph that use it, and have no device yet.
    wanted_by: dict[Task, TaskGroup] = field(default_factory=dict)
    #: Unfinished tasks that use it.
    pending: int = 0
    #: Those of them that update it.
    updates: int = 0
    #: Tasks that have finished with it since it was last copied.
    uses_since_move: int = 0
    #: The error that made it miss an update, if any. Every later task on it fails with this.
    cause: BaseException | None = None
    #: It is a task's result, which has stayed on a GPU. It ends with the last task that takes it.
    is_result: bool = False
    #: The latest unfinished sum of contributions to it.
    sum: Sum | None = None
    #: Its name in a trace.
    number: int = field(default_factory=count(1).__next__)

    def reach_host(self) -> None:
        """The host's copy counts as valid, so forwarded copies are replicas like any other."""
        self.valid |= ON_HOST | self.forwarded
        self.forwarded = 0

    def size_on(self, device: int) -> int:
        return max(0, self.size - self.native.get(device, 0)) if self.native else self.size


class Use(NamedTuple):
    """How a task uses a datum."""

    datum: Datum
    writes: bool
    #: A GPU run works on a replica. Otherwise it starts from the host copy.
    moves: bool = False
    #: It is a split argument, so a piece takes its rows from the host copy.
    cut: bool = False
    #: It stands for plain arguments, so its replicas end with the task.
    private: bool = False
    #: It is a copy of a model's weights, for the pieces of a call that accumulates gradients.
    #: A whole run does not use it.
    for_pieces: bool = False
    #: The task only reads it, but cannot use a replica. So it `writes`, as far as order and copies
    #: go, and yet its failure leaves the datum whole.
    reads_in_place: bool = False

    def is_resident(self, *, whole: bool) -> bool:
        """Whether a GPU run of all the rows, or of some, works on a replica."""
        return self.moves if whole else self.for_pieces or (self.moves and not self.cut)


@dataclass(slots=True, eq=False)
class Sum:
    """Tasks that only add to a datum, with no other use of it between them. See `sums.py`."""

    datum: Datum
    #: Both count as updates of the datum. The first is a barrier, which the contributions follow.
    #: The second follows them, and adds the partial sums to the datum.
    head: Task
    merge: Task
    #: Makes a partial sum, or gives None. It is None if there can be no more.
    make: Callable[[], Datum | None] | None
    partials: list[Datum] = field(default_factory=list)
    #: The terms that no task has; and a heap, by priority, of the ready tasks that wait for one.
    free: list[Datum] = field(default_factory=list)
    waiting: list[tuple[int, Task]] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        """Whether a new task can still contribute."""
        datum = self.datum
        return datum.writer is self.merge and not datum.readers and self.merge.blockers > 0


@dataclass(slots=True, eq=False)
class Quota:
    """Bounds how many of a set of CPU tasks have started and not ended, waiting ones included.

    A run that waits for its children gives up its core. With no bound, every ready task of the
    set would start at once, each with a thread and its memory.
    """

    #: A limit above the number of cores oversubscribes them. Zero means twice the cores and GPUs.
    limit: int = 0
    running: int = 0
    #: A heap, by priority, of the ready tasks that wait because the limit was reached.
    parked: list[tuple[int, Task]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Work:
    """What placement needs to know of a call. Calls that look alike may share one."""

    #: The mask of devices where it may run. Zero makes the task a fence.
    devices: int
    #: The cost model of its function, and the shapes and size to look up in it.
    family: Family | None = None
    shape: str = ""
    size: int = 0
    #: Arguments that are uploaded for one run, when the call runs whole.
    plain_bytes: int = 0
    #: Of those, the bytes that already live on each GPU.
    plain_native: dict[int, int] = field(default_factory=dict)
    #: A call of more than one row can be cut. A piece uploads `piece_bytes`, and `row_bytes` for
    #: each of its rows.
    rows: int = 1
    row_bytes: int = 0
    piece_bytes: int = 0
    #: A piece also gets this many rows on each side, which `piece_bytes` counts.
    halo: int = 0
    #: The most rows of a run, if the host is not to hold them all.
    most_rows: int = 0
    declared_bytes: int = 0
    #: Its numeric arguments, by position. Any of them might set a size. Compiled, a table of
    #: `float` would convert the integers.
    numbers: dict[int, int | float] = field(default_factory=dict)
    cpus: int = 0
    wait: float | None = None
    #: It could use a GPU, whether or not there is one.
    movable: bool = False
    #: It has no tensors, so the plain program runs it on the CPU, and trying that loses nothing.
    is_host_code: bool = False
    quota: Quota | None = None
    #: Its pieces take turns, since they use an object in place.
    serial: bool = False
    #: Its body may run beside others on one card.
    shares_card: bool = False
    #: It may be paged; and the biggest tensor that each of its runs has whole.
    pages: bool = False
    largest_bytes: int = 0
    #: It updates some argument; it changes objects that could not be put back safely; and a run
    #: that has started cannot be repeated at all.
    updates: bool = False
    has_effects: bool = False
    irreversible: bool = False

    def point(self, rows: int) -> tuple[str, int]:
        """Where a run over this many rows lies on the cost curves."""
        if rows == self.rows:
            return self.shape, self.size
        return f"{rows} rows of {self.shape}", self.size * rows // self.rows


FENCE: Final = Work(devices=0)
#: A fence that only waits, and leaves its data where it is.
BARRIER: Final = Work(devices=0)


@dataclass(slots=True, eq=False)
class Progress:
    """What is kept for a task that was cut, or that met a shortage of memory or a broken card."""

    #: Ranges of rows that no run has taken.
    todo: list[tuple[int, int]]
    rows_done: int = 0
    #: The rows of the last piece on each GPU.
    sizes: dict[int, int] = field(default_factory=dict)
    #: Sizes of the runs that ran out of GPU memory, and the pieces finished since the last.
    failures: list[int] = field(default_factory=list)
    successes: int = 0
    #: The next run gets a card to itself.
    sole: bool = False
    #: How often it has run out of memory, even because another process took some.
    setbacks: int = 0
    #: The memory that the last failed run had, and the working memory that it is known to need.
    failed_room: int = 0
    failed_wanted: int = 0
    #: Failures have shown that even the smallest run needs this much.
    floor: int = 0
    #: The same for a paged run; and the most rows that one may have, after one that failed.
    paged_floor: int = 0
    paged_rows: int | None = None
    #: Its latest run on a GPU was planned as paged.
    is_paging: bool = False
    first_error: BaseException | None = None
    waiting_since: float | None = None
    #: A piece for the CPU to run beside the GPUs' pieces, as (first row, rows, threads), while it
    #: is queued; and whether there is one, queued or running.
    for_cpu: tuple[int, int, int] | None = None
    has_cpu_piece: bool = False
    #: The most rows that the CPU takes at a time, if it has no room for all.
    cpu_rows: int | None = None
    #: The same for a GPU, whose kernels have refused more.
    gpu_rows: int | None = None
    #: For a task that no GPU had room for: the working memory that any run is known to need, and
    #: what the whole call is expected to.
    cpu_fallback: tuple[int, int | None] | None = None
    #: The cards that broke while running it.
    losses: int = 0
    #: A piece has shown that the call must run whole. It starts again once its runs have ended.
    needs_whole: bool = False

    @property
    def probing(self) -> bool:
        """No run has succeeded since the last failure."""
        return bool(self.failures) and not self.successes

    @property
    def rows_left(self) -> int:
        return sum(stop - start for start, stop in self.todo)

    def take(self, rows: int) -> int:
        """Take rows from the first range, and return the first of them."""
        start, stop = self.todo.pop(0)
        if start + rows < stop:
            self.todo.insert(0, (start + rows, stop))
        return start


class Task:
    """One call, from its submission until its result is known."""

    __slots__ = (
        "awaited",
        "blockers",
        "cause",
        "consumers",
        "group",
        "inputs",
        "lead",
        "level",
        "opaque",
        "order",
        "parent",
        "path",
        "priority",
        "progress",
        "result",
        "result_bytes",
        "runs",
        "state",
        "successors",
        "sums",
        "tail",
        "terms",
        "uses",
        "why",
        "work",
    )

    def __init__(
        self,
        work: Work,
        inputs: tuple[Task, ...] = (),
        uses: tuple[Use, ...] = (),
        parent: Run | None = None,
    ) -> None:
        self.work = work
        #: The tasks whose results it takes, each once.
        self.inputs = inputs
        self.uses = uses
        #: The sums that it contributes to, or the one that it merges; and its term of each.
        self.sums: tuple[Sum, ...] = ()
        self.terms: tuple[Datum, ...] = ()
        #: The run that submitted it.
        self.parent = parent
        self.state = WAITING
        #: Its place in the program, and its place in queues, where lower goes first.
        self.order = 0
        self.priority = 0
        #: Only for a task that uses handles. `path` is the seconds of the longest chain of tasks
        #: that begins with it (HEFT's upward rank), each on its fastest device. `level` is its
        #: urgency: the same, unless program order is kept. Other tasks have a negative level.
        #: `lead` is `path`, or more if the devices cannot do all the work after it in that time.
        self.group: TaskGroup | None = None
        #: `tail` is the area bound of the tasks of lower levels.
        self.level, self.path, self.lead, self.tail = -1.0, 0.0, 0.0, 0.0
        self.blockers = 0
        self.successors: list[Task] = []
        #: Unfinished tasks that take its result.
        self.consumers = 0
        #: The size of its result. Anything but a plain scalar counts at least one byte.
        self.result_bytes = 0
        #: Its result's datum, if it has one, while it has consumers.
        self.result: Datum | None = None
        #: It cannot be described until its inputs are known, whatever they turn out to be.
        self.opaque = False
        #: Its caller waits for it, and so sees a failure in program order. Later tasks on the
        #: data that it updates then have no need to fail.
        self.awaited = False
        #: Runs that have been made for it and are not over.
        self.runs = 0
        self.progress: Progress | None = None
        #: Why it was last sent to the CPU.
        self.why = ONLY
        #: Why it failed or will fail.
        self.cause: BaseException | None = None

    def __lt__(self, other: Task) -> bool:
        """Breaks ties in queues."""
        return self.order < other.order

    def track(self) -> Progress:
        """Its `progress`, which is made on first use since most tasks need none."""
        if self.progress is None:
            self.progress = Progress([(0, self.work.rows)])
        return self.progress


class Run:
    """One attempt at a task, or at some of its rows, on one device.

    It is also the command to execute the body. A run of no rows joins the pieces.
    """

    __slots__ = ("children", "device", "lent", "plan", "rows", "start", "state", "task", "threads")

    def __init__(self, task: Task, device: int, start: int, rows: int) -> None:
        self.task = task
        self.device = device
        self.start = start
        self.rows = rows
        self.state = RUNNING
        #: Threads that a CPU run may use. `lent` of them are spare cores, which it has only
        #: because no other task wanted them.
        self.threads = self.lent = 0
        #: Unfinished tasks that it submitted. While it has any it is taken to be waiting for
        #: them, and others may use its core or its turn on the GPU.
        self.children = 0
        self.plan: Plan = NO_PLAN

    @property
    def whole(self) -> bool:
        return self.rows == self.task.work.rows

    @property
    def why(self) -> str:
        if not self.rows:
            return JOIN
        why = self.plan.why if self.device else self.task.why
        return ONLY if self.task.work.devices.bit_count() == 1 and why is not CARD_LOST else why


@dataclass(slots=True, eq=False)
class Plan:
    """A GPU run's needs. Replicas, arguments and working memory are reserved together."""

    #: The uses that work on replicas, and those that start from the host copy.
    resident: tuple[Use, ...] = ()
    from_host: tuple[Use, ...] = ()
    upload_bytes: int = 0
    #: The body's own memory, results included; once it has returned, the results alone.
    working_bytes: int = 0
    #: How long it is expected to occupy the card; None if that is unmeasured.
    seconds: float | None = None
    why: str = ONLY
    #: How often its task had run out of memory when it was planned.
    setbacks: int = 0
    #: Its place on the curve of peaks.
    point: tuple[str, int] = ("", 0)
    #: Its peak memory is to be measured.
    measure: bool = False
    #: Its peak cannot be guessed, so nothing else allocates on the card while it runs.
    alone: bool = False
    #: Its body runs beside others that are so planned, each with working memory of its own.
    shared: bool = False
    #: Everything else is evicted for it.
    sole: bool = False
    #: Running out of memory is plausible.
    risky: bool = False
    #: It runs under the pager, which acts only if it runs out of memory.
    guarded: bool = False
    #: A like call has got to its end on this kind of card, paged or not.
    familiar: bool = False
    #: It does not fit, and relies on the pager. A guarded run may turn out so.
    paged: bool = False
    #: The pager moved memory while it ran, so its time and peak are not those of a run that fits.
    disturbed: bool = False
    #: The memory that it could have had, and when its body started.
    room: int = 0
    started: float = 0.0
    #: The data that, as the body starts, are valid on this GPU only.
    only_copies: tuple[Datum, ...] = ()
    #: The driver started it by itself, on the thread that made the call.
    inline: bool = False


NO_PLAN: Final = Plan()
