"""What calls and lanes need of a library that runs on GPUs. `torch/backend.py` provides it.

Devices are the core's numbers: 0 is the host, and `cuda:N` is N + 1.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from trimtab.devices import nvml
from trimtab.values.contents import Contents
from trimtab.values.tracked import Tracked

#: How copies are ordered with the calling thread's stream. "wait": they have arrived when the call
#: returns. "queue": uploads are left on that stream, which is the card's stream for them.
#: "inline": all is done on that stream, as in a plain program, with nothing to overlap.
Order = Literal["wait", "queue", "inline"]


def device_name(device: int) -> str:
    return f"cuda:{device - 1}" if device else "cpu"


def device_number(name: str) -> int:
    return 0 if name == "cpu" else int(name.removeprefix("cuda:")) + 1


class NotSplittable(Exception):
    """A piece has shown that its call must run whole. The text says why."""


class TiedToReplica(Exception):
    """A body has left something in a replica that refers to it, and so is of no use at home."""


@dataclass(frozen=True, slots=True)
class Usage:
    """This process's tensors on a card, in bytes."""

    allocated: int
    peak: int
    reserved: int
    #: How often the allocator has given memory back to the driver.
    frees: int = 0
    #: How often it has run out, whether or not the pager made up for it.
    failures: int = 0
    #: How often it has emptied its cache for lack of room, and trimtab has had it do so.
    shortages: int = 0
    releases: int = 0


class Paged(NamedTuple):
    """What the pager has done, in bytes."""

    uploaded: int
    downloaded: int
    seconds_lost: float
    #: What is off the cards now, the most that has been, and the GPU memory that would end that.
    out: int
    peak_out: int
    needed: int
    #: The operators that were too big for a card.
    on_cpu: tuple[str, ...]


class Event(Protocol):
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class StreamClock(Protocol):
    def span(self, marks: tuple[Any, Any], queued: int) -> tuple[int, int]:
        """When the work between two events happened, by the host's clock."""


class Card(Protocol):
    """One GPU. Kernels go on its default stream, and uploads and downloads on one each."""

    number: int
    index: int
    name: str
    uuid: str
    total: int
    #: The error that broke it.
    lost: BaseException | None

    def enter(self, stream: Literal["compute", "upload", "download"]) -> None:
        """Put this thread on that stream, for good. The first call makes the context."""

    def mark(self) -> Event:
        """A timed event after all that this thread's stream has been given."""

    def follow(self, event: Any) -> None:
        """Have this thread's stream wait for `event`."""

    def borrow_thread(self, *, backward: bool) -> AbstractContextManager[None]:
        """Around a run on one of the program's threads and streams. It may go `backward`."""

    def wait_inline(self) -> None:
        """Within that, sleep until the run's kernels have ended."""

    def admit_thread(self) -> None:
        """Before another thread's first body, so that what its libraries keep is outside caps."""

    def peers(self) -> int:
        """The mask of the devices that it can copy to directly."""

    def start_libraries(self) -> None: ...
    def clock(self) -> StreamClock: ...
    def ran_out(self, error: BaseException) -> bool: ...
    def settle(self, error: BaseException) -> None: ...
    def usage(self) -> Usage: ...
    def reset_peak(self) -> None: ...
    def reach(self) -> int: ...
    def limit(self) -> int: ...
    def has_context(self) -> bool: ...
    def other_holders(self) -> list[nvml.Holder]: ...
    def set_cap(self, owner: object, nbytes: int | None) -> None: ...
    def set_fence(self, owner: object, nbytes: int | None) -> None: ...


class Handoff(Protocol):
    """The caller's streams, at the moment that it gave tensors on a GPU to the runtime."""

    def wait(self) -> None: ...
    def give(self, tensor: Any) -> None: ...


class Home(NamedTuple):
    """Where the tensors go that a run has made."""

    device: int
    #: Loose ones become NumPy arrays.
    numpy: bool = False
    handoff: Handoff | None = None


class Buffers(Protocol):
    """Copies of arrays' elements on one device. A replica or a move is made from them."""

    def load(self, contents: Iterable[Contents]) -> None: ...

    def protect(self) -> None:
        """Let a body free them while its kernels still read them."""

    def storages(self) -> list[Any]: ...


class Replica(Protocol):
    """Copies of some objects, with their tensors on another device."""

    twins: list[Any]
    #: What stands for each part, by its id.
    seen: dict[int, Any]

    def originals(self) -> dict[int, Any]:
        """By the ids of their twins."""

    def write_back(self, home: Home, *, arrays: bool) -> None: ...


class Move(Protocol):
    """The caller's own objects, with their tensors' memory on another device."""

    tracked: Tracked
    #: Told of each optimiser that `adopt` takes, as `adopted` lists them.
    on_adoption: Callable[[list[Any], Any], None] | None

    def start(self) -> None: ...

    def adopt(self, optimizer: Any) -> None:
        """Bring along the state that an optimiser, which is not among them, has for them."""

    def adopted(self) -> list[tuple[list[Any], Any]]:
        """For each such optimiser, that state and itself."""

    def memory_left_by(self, tensor: Any) -> Any: ...

    def finish(self) -> None:
        """Bring the new values home, into the memory that the tensors had."""

    def undo(self) -> None:
        """Give the tensors that memory back as it is."""


class Checkpoint(Protocol):
    def restore(self) -> None: ...


class OnGpus(Protocol):
    """Carries out the core's copies of a datum, and gives runs their view of it."""

    def upload(self, device: int) -> None: ...
    def download(self, device: int, *, has_tasks: bool) -> None: ...
    def drop(self, device: int) -> None: ...
    @property
    def pins(self) -> "Pins": ...
    def nbytes(self, device: int) -> int: ...
    def open(self, device: int, *, in_place: bool, order: Order) -> "Opened": ...


class Kept(OnGpus, Protocol):
    """A result that has stayed on its card."""

    #: In the caller's terms. Its arrays are unfilled until it is downloaded.
    result: Any

    def take_memory(self) -> bool:
        """Copy the tensors that something else still refers to. False if there is no room."""


class Resident(OnGpus, Protocol):
    """A handle's objects on the GPUs: moved to one, or replicated on any number."""

    move: Any

    def buffers_on(self, device: int) -> Buffers: ...

    def latest(self, root: Any) -> Any:
        """What has the latest values of one of the objects: itself, or a twin."""

    def forget_copies(self) -> None: ...
    def expose(self) -> None: ...
    def abandon(self) -> None: ...
    def hand_over(self, *, to_update: bool) -> None: ...


class Opened(Protocol):
    """One run's use of a `Resident`."""

    #: The objects that the body gets: the caller's own, or their twins.
    tracked: Tracked
    #: None for twins.
    move: Any
    #: The objects were at home until this run.
    is_new: bool

    def twin(self, original: Any) -> Any: ...

    def after_body(self, *, wrote: bool) -> bool:
        """Its kernels may still be running. True if it has changed the state of what it read."""

    def after_failure(self) -> None:
        """In place of that, if a body that updates the objects has raised."""

    def close(self, *, home: bool) -> None: ...

    def undo(self) -> None:
        """The run has failed. Twins are discarded, and what it moved goes back as it was."""


class Gradients(Protocol):
    """The sum of the gradients of a call's pieces."""

    def piece(self, rows: int, replica: Any, twins: list[Any], model: Contents) -> "Piece": ...
    def apply(self, handoff: Any) -> None: ...

    def sample(self, rows: int, scaled_for: int) -> "Gradients":
        """Another sum, for that many of the call's rows, which keeps only `sketches`.

        Its backward passes are scaled as those of a call of `scaled_for` rows.
        """

    def sketches(self) -> dict[int, Any]:
        """A small linear digest of each gradient, by its weight's id."""


class Pins(Protocol):
    """Host arrays that are pinned in place, for as long as tasks have them."""

    def offer(self, array: Any, crossings: int = 1) -> None:
        """It is about to cross the bus that many times."""

    def release(self) -> None: ...


class Neutral(AbstractContextManager[Any], Protocol):
    """While it is entered, this thread's random operators give fixed values."""

    #: The rounding error of the least precise float that an operator has given.
    epsilon: float


class Piece(AbstractContextManager[Any], Protocol):
    @property
    def nbytes(self) -> int: ...
    def check(self) -> None: ...
    def collect(self) -> None: ...


class Pager(Protocol):
    """Moves memory between the cards and the host, beneath tensors. Only `on_thread` starts it."""

    def is_supported(self) -> bool: ...
    def has_started(self) -> bool: ...

    def pages_process(self) -> bool:
        """Whether the program has asked for all its threads to be paged."""

    def on_thread(self, *, gpu_only: bool, starts_out: bool) -> AbstractContextManager[None]:
        """Page this thread's operators. With `starts_out`, its uploads wait on the host until used.

        With `gpu_only`, an operator that is too big for the card fails, and does not use the CPU.
        """

    def is_too_big(self, error: BaseException) -> bool:
        """Whether `error` is that failure."""

    def never(self) -> AbstractContextManager[None]:
        """Let this thread run out of memory, even if the process is paged."""

    def settle(self) -> None:
        """Free what was being fetched for tensors that have since died."""

    def release(self) -> None:
        """If nothing is out, give back the pinned memory, and leave operators alone again."""

    def host_room(self) -> int: ...
    def totals(self) -> Paged: ...


@dataclass(slots=True)
class Overwrite:
    """Copies into the caller's own arrays."""

    #: If not, one that has failed has left them untouched.
    has_begun: bool = False


class Backend(Protocol):
    #: What a card's buffers for downloads hold at once.
    buffered_bytes: int

    @property
    def pager(self) -> Pager: ...
    def count(self) -> int: ...
    def card(self, index: int) -> Card: ...
    def release_cache(self) -> None: ...

    def finish(self, device: int | None = None) -> None:
        """Sleep until this thread's stream on a card has done all that it has been given."""

    def handoff(self, devices: Iterable[int]) -> Handoff: ...
    def pins(self) -> Pins: ...

    def settle(self, tensors: list[Any], handoff: Any) -> None:
        """Finish this thread's kernels for `tensors`, and give them to the caller."""

    def devices_in(self, nodes: Iterable[Any]) -> set[int]:
        """Where those of them are that an operator would need to have beside its other inputs."""

    def buffers(
        self, device: int, order: Order, *, arrays: bool, weights: Any = None, piece: bool = False
    ) -> Buffers: ...

    def replicate(self, roots: list[Any], buffers: Any, keep: dict[int, Any]) -> Replica: ...
    def move(self, tracked: Tracked, buffers: Any, home: Home) -> Move: ...

    def resident(
        self, tracked: Tracked | Callable[[], Tracked], home: Home, *, weights_only: bool
    ) -> Resident: ...

    def fetch(
        self, result: Any, home: Home, order: Order, *, alias: bool, known: dict[int, Any]
    ) -> Any:
        """A result in the caller's terms. `known` has what stands for some of its parts, by id."""

    def copy_tensors(self, tensors: list[Any], home: Home) -> dict[int, Any]:
        """On the program's thread: a copy of each at `home`, by id."""

    def keep(self, result: Any, device: int, *, numpy: bool) -> Kept: ...

    def lend(self, tensor: Any, device: int) -> tuple[Any, Callable[[], object]]:
        """For an inline run: a bare host tensor on `device`, and what reads the writes to that."""

    def download(self, result: Any, device: int) -> Any:
        """For an inline run: a host copy of a bare tensor on `device`, waited for; else None."""

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Copy each (target, source), wherever they are, and wait."""

    def zeros_like(self, tensor: Any) -> Any:
        """On the host, wherever `tensor` is now."""

    def add(self, total: Any, part: Any) -> None:
        """In place, whatever the thread's modes."""

    def compact(self, tensor: Any) -> Any: ...
    def give_own_memory(self, tensor: Any) -> None: ...
    def find_generators(self) -> object: ...
    def overwriting(self) -> AbstractContextManager[Overwrite]: ...

    def checkpoint(
        self,
        tensors: Sequence[Any],
        safe: Callable[[Any], Any] | None,
        *,
        to_host: bool,
        reuse: Any,
    ) -> Checkpoint:
        """`safe` gives the memory where a tensor's elements are safe. None has them saved."""

    def gradients(self, rows: int, *, mean: bool) -> Gradients: ...
    def neutral(self) -> Neutral: ...

    def peak(
        self, body: Callable[[list[Any]], Any], values: list[Any], device: int, *, arrays: bool
    ) -> int | None: ...
