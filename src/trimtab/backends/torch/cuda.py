"""A CUDA card: its streams, its memory, and waits that sleep."""

import ctypes
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch

from trimtab.backends.base import Usage
from trimtab.backends.torch.arrays import alive
from trimtab.backends.torch.staging import Channel
from trimtab.backends.torch.timing import StreamClock
from trimtab.devices import errors, nvml, system
from trimtab.logs import log

_BLOCKING_SYNC = 4  # cudaDeviceScheduleBlockingSync


@dataclass(frozen=True, slots=True)
class Streams:
    compute: torch.cuda.Stream
    copy_in: Channel
    copy_out: Channel


class Card:
    """One for each device in the process. It has no CUDA context until `streams` is called."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.number = index, index + 1
        self.device = torch.device("cuda", index)
        self.name: str = properties.name
        self.uuid = f"GPU-{properties.uuid}"
        self.total: int = properties.total_memory
        #: The error that broke its context. That lasts for the life of the process.
        self.lost: BaseException | None = None
        self._lock = threading.Lock()
        self._streams: Streams | None = None
        #: The caps that runtimes have asked for, as shares of the card, and the program's own.
        self._caps: dict[object, float] = {}
        self._own_cap = 1.0
        #: Shares that keep the allocator out of what others have reserved.
        self._fences: dict[object, float] = {}
        self._capped = False
        self._is_only = torch.cuda.device_count() == 1
        #: The threads that have run a body on it, but for its lane's first.
        self._borrowed = threading.local()
        self._recorded = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    def streams(self) -> Streams:
        if self._streams is None:
            try:
                with self._lock, torch.cuda.device(self.index):
                    if self._streams is None:
                        _make_waits_sleep()
                        # Extensions, CuPy and Numba launch on the default stream, whichever is
                        # current, and nothing orders PyTorch's other streams with it.
                        compute = torch.cuda.default_stream()
                        ways = (Channel(torch.cuda.Stream(), self._note) for _ in range(2))
                        self._streams = Streams(compute, *ways)
                        self._apply_caps()
            except RuntimeError as error:
                if not self.ran_out(error):
                    self.lost = error  # Such as a card in exclusive mode that has its one user.
                raise
        return self._streams

    def enter(self, stream: Literal["compute", "upload", "download"]) -> None:
        streams = self.streams()
        if stream == "compute":
            adopt(streams.compute)
            # Or a backward pass would run on PyTorch's own thread, with a workspace of its own.
            torch.autograd.set_multithreading_enabled(False)
        else:
            adopt((streams.copy_in if stream == "upload" else streams.copy_out).stream)

    def mark(self) -> torch.cuda.Event:
        return mark(torch.cuda.current_stream(self.index), timed=True)

    def follow(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self.index).wait_event(event)

    def borrow_thread(self, *, backward: bool) -> AbstractContextManager[None]:
        if not vars(self._borrowed):
            self.admit_thread()
        return _AS_IT_IS if self._is_only and not backward else _Borrowed(self.index)

    def admit_thread(self) -> None:
        if not vars(self._borrowed):
            with torch.cuda.device(self.index):
                self._take_workspace()
            self._borrowed.event, self._borrowed.streams = torch.cuda.Event(blocking=True), {}

    def wait_inline(self) -> None:
        # Making a stream object or an event takes longer than a tiny call's kernel.
        key = torch._C._cuda_getCurrentStream(self.index)  # type: ignore[attr-defined, unused-ignore]
        event, streams = self._borrowed.event, self._borrowed.streams
        if key not in streams:
            streams[key] = torch.cuda.current_stream(self.index)
        event.record(streams[key])
        event.synchronize()

    def peers(self) -> int:
        others = (index for index in range(torch.cuda.device_count()) if index != self.index)
        return sum(2 << i for i in others if torch.cuda.can_device_access_peer(self.index, i))

    def start_libraries(self) -> None:
        """Take this thread's cuBLAS workspace now, which PyTorch would at the first product.

        It is up to 32 MiB, and is never freed. Taken later, it would count as that body's own
        memory, and could be cut from a big cached segment, which could then never be given back.
        """
        self.enter("compute")
        torch.cuda.current_blas_handle()

    def _take_workspace(self) -> None:
        """The same for any other thread that runs bodies. Caps are raised by as much."""
        with self._lock:
            caps, self._caps = self._caps, {}
            before = self.usage().allocated
            try:
                self._apply_caps()
                torch.cuda.current_blas_handle()
            finally:
                taken = max(0, self.usage().allocated - before) / self.total
                self._caps = {owner: share + taken for owner, share in caps.items()}
                self._apply_caps()

    def clock(self) -> StreamClock:
        return StreamClock()

    def record(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """Keep a tensor's memory from being reused while `stream` may still need it."""
        if self.lost is None:
            self._note(tensor)
            tensor.record_stream(stream)

    def _note(self, tensor: torch.Tensor) -> None:
        """Freeing it will record an event, which must not happen once the card is broken."""
        storage = tensor.untyped_storage()
        self._recorded[id(storage)] = storage

    def ran_out(self, error: BaseException) -> bool:
        """Whether `error` is for lack of this card's memory. Ask before any is freed."""
        if errors.is_gpu_out_of_memory(error):
            return True
        free = nvml.free_bytes(self.uuid) if errors.is_library_failure(error) else None
        return free is not None and free < nvml.context_bytes(self.total)

    def settle(self, error: BaseException) -> None:
        """After `error`, wait for the kernels and uploads so far, and see if the card works."""
        if self.lost is None and self._streams is not None:
            try:
                for stream in (self._streams.compute, self._streams.copy_in.stream):
                    mark(stream).synchronize()
                finish(self.index)
            except RuntimeError as second:
                if not errors.is_gpu_out_of_memory(second):  # Even an event takes some.
                    self.lost = error
                    errors.never_free(list(map(alive, self._recorded.valuerefs())))

    def usage(self) -> Usage:
        stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        if not stats:
            return Usage(0, 0, 0)
        allocated = stats["allocated_bytes"]["all"]
        reserved = stats["reserved_bytes"]["all"]
        counts = stats["num_device_free"], stats["num_ooms"], stats["num_alloc_retries"], _releases
        return Usage(allocated["current"], allocated["peak"], reserved["current"], *counts)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.index)

    def reach(self) -> int:
        """The most that this process's allocator could hold now, what it has included."""
        # Another thread may allocate between the readings. This order errs on the high side.
        before = self.usage().reserved
        if self.has_context():
            free: int | None = torch.cuda.mem_get_info(self.index)[0]
        else:
            free = nvml.free_bytes(self.uuid)
        reserved = max(before, self.usage().reserved)
        return min(self.limit(), self.total if free is None else free + reserved)

    def limit(self) -> int:
        """The cap on this process's allocator, fences aside."""
        if self._capped:
            return int(self.total * min([self._own_cap, *self._caps.values()]))
        if not self.has_context():
            return self.total  # Asking would create a context.
        with torch.cuda.device(self.index):  # Some versions leave the card current.
            return int(self.total * self._fraction())

    def other_holders(self) -> list[nvml.Holder]:
        return nvml.other_holders(self.uuid, self.usage().reserved)

    def set_cap(self, owner: object, nbytes: int | None, *, in_all: bool = False) -> None:
        """Hold the allocator to `nbytes` more than it has now, or `in_all`. None lifts the cap."""
        with self._lock, torch.cuda.device(self.index):
            if nbytes is None:
                del self._caps[owner]
            else:
                # The cap is only checked when the allocator grows. It is on whole segments, and
                # what is free in the program's own is of no use to other streams.
                release_cache()
                self._caps[owner] = self._share(nbytes + (0 if in_all else self.usage().reserved))
            self._apply_caps()

    def set_fence(self, owner: object, nbytes: int | None) -> None:
        """Keep the allocator from growing beyond `nbytes`. None lifts `owner`'s fence."""
        share = None if nbytes is None else self._share(nbytes)
        if share != self._fences.get(owner):
            with self._lock:
                if share is None:
                    del self._fences[owner]
                else:
                    self._fences[owner] = share
                if self._streams is not None and self.lost is None:
                    self._apply_caps()

    def _fraction(self) -> float:
        """With backend:cudaMallocAsync, no cap reads as a huge one, which cannot be set again."""
        return min(1.0, torch.cuda.get_per_process_memory_fraction(self.index))

    def _share(self, nbytes: int) -> float:
        """PyTorch multiplies this by the total and rounds down, which must give `nbytes`."""
        return (nbytes + 0.5) / self.total

    def _apply_caps(self) -> None:
        shares = [*self._caps.values(), *self._fences.values()]
        if shares or self._capped:
            with torch.cuda.device(self.index):
                if not self._capped:
                    self._own_cap = self._fraction()
                self._capped = True
                share = float(min([self._own_cap, *shares]))
                torch.cuda.set_per_process_memory_fraction(share, self.index)
                self._capped = bool(shares)

    def has_context(self) -> bool:
        if self._streams is not None:
            return True
        return bool(torch._C._cuda_hasPrimaryContext(self.index))  # type: ignore[attr-defined, unused-ignore]


class _Borrowed:
    """Makes a card current on the program's thread for one run, and keeps backward there.

    It uses PyTorch's accessors without their wrappers, which take several microseconds each.
    """

    __slots__ = ("_device", "_index", "_threaded")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        self._device = torch.cuda._exchange_device(self._index)
        self._threaded = torch._C._is_multithreading_enabled()
        torch._C._set_multithreading_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_multithreading_enabled(self._threaded)
        if self._device != self._index:
            torch.cuda._maybe_exchange_device(self._device)


_AS_IT_IS = nullcontext()
#: Whether every card that is in use has taken the flag that makes all waits sleep.
waits_sleep = True
_releases = 0
_cards: dict[int, Card] = {}


def card(index: int) -> Card:
    return _cards.get(index) or _cards.setdefault(index, Card(index))


def count() -> int:
    """The cards that can be used. PyTorch counts through NVML, even if CUDA cannot start."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError as error:  # The driver is too old, or the process was forked.
        log.warning("no GPU is used, because CUDA does not start: %s", error)
        return 0
    return torch.cuda.device_count()


def release_cache() -> None:
    global _releases
    _releases += 1
    try:
        torch.cuda.empty_cache()
    except RuntimeError as error:  # It covers every card, and one of them is broken.
        log.debug("could not release cached GPU memory: %s", error)


def adopt(stream: torch.cuda.Stream) -> None:
    """Make `stream` and its device this thread's, for good.

    `torch.cuda.stream` would go back to device 0 afterwards, and could create a context there.
    """
    torch.cuda.set_device(stream.device)
    torch.cuda.set_stream(stream)


def mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    """An event after all that `stream` has been given. Waiting for it sleeps."""
    event = torch.cuda.Event(blocking=True, enable_timing=timed)
    event.record(stream)
    return event


def finish(index: int | None = None) -> None:
    """Sleep until this thread's stream on a card has done all that it has been given."""
    mark(torch.cuda.current_stream(index)).synchronize()


def _make_waits_sleep() -> None:
    """Make `.item()`, `.cpu()` and the like sleep on the current device; by default they spin."""
    global waits_sleep
    try:
        runtime = ctypes.CDLL(system.cuda_runtime_library(torch.version.cuda or ""))
        status = runtime.cudaSetDeviceFlags(_BLOCKING_SYNC)
    except OSError as error:
        log.info("waits inside GPU tasks will spin: %s", error)
        waits_sleep = False
        return
    if status:
        # Left set, the error would be reported against PyTorch's next kernel.
        runtime.cudaGetLastError()
        waits_sleep = False
        log.info("waits inside GPU tasks will spin: cudaSetDeviceFlags returned %d", status)
