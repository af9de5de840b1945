"""Copies pages to and from one card, in order with the program's streams. The host never waits.

A copy starts after all that the program has queued so far, and the program's streams wait for it
before the page changes its address. So even a kernel that the pager never saw finds valid data.
"""

from collections import deque

import torch

from trimtab.pager.host import Arena, Buffer, HostRoom
from trimtab.pager.pages import Page, as_bytes, over_host, swap_memory

#: Host memory grows only while it is under this many times the bytes that are out.
_HOST_PER_BYTE_OUT = 1.14
#: Of the pages that are arriving, all but so many have probably arrived.
_IN_FLIGHT = 3


class Mover:
    def __init__(self, device: int, limits: list[HostRoom]) -> None:
        self.device = device
        self.arena = Arena(device, limits)
        #: The pages that take the card's memory, those arriving included, and the others.
        self.resident: dict[Page, None] = {}
        self.out: dict[Page, None] = {}
        self.resident_bytes = self.out_bytes = self.peak_out = 0
        self.uploaded = self.downloaded = 0
        self.seconds_lost = 0.0
        #: Resident pages that still have the host copy that they came from, oldest first.
        self._clean: dict[Page, None] = {}
        self._arriving: dict[Page, None] = {}
        self._writing: deque[Page] = deque()
        self._streams: dict[object, torch.cuda.Stream] = {}
        self._copy_streams: list[torch.cuda.Stream] = []
        self._queued = torch.cuda.Event()
        self._waits: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def add(self, page: Page) -> None:
        if page.is_out and page.block is None:
            self.out[page] = None
            self.out_bytes += page.nbytes
            self.peak_out = max(self.peak_out, self.out_bytes)
        else:
            self.resident[page] = None
            self.resident_bytes += page.nbytes

    def remove(self, page: Page) -> None:
        if page in self.out:
            del self.out[page]
            self.out_bytes -= page.nbytes
        else:
            del self.resident[page]
            self.resident_bytes -= page.nbytes

    def bury(self, page: Page) -> None:
        self.remove(page)
        self._wait_for(page)
        page.block = None
        self._arriving.pop(page, None)
        self._release_host(page)

    def note_stream(self) -> None:
        """Include this thread's stream in the order of every later move."""
        key = torch._C._cuda_getCurrentStream(self.device)  # type: ignore[attr-defined, unused-ignore]
        if key not in self._streams:
            stream = torch.cuda.current_stream(self.device)
            for other in self._streams.values():
                stream.wait_stream(other)
            self._streams[key] = stream
            if self.uploaded:
                for page in self.resident:
                    if (storage := page.block or page.ref()) is not None:
                        as_bytes(storage).record_stream(stream)

    def fetch(self, page: Page) -> None:
        """Start to bring in a page that is out. It may raise for lack of the card's memory."""
        assert page.host is not None
        block = torch.empty(page.nbytes, dtype=torch.uint8, device=self.device)
        self._share(block)
        page.copy = self._copy(0, block, page.host.bytes(page.nbytes))
        self.remove(page)
        page.block, page.is_stream_known = block.untyped_storage(), True
        self.add(page)
        self._arriving[page] = None
        self.uploaded += page.nbytes

    def settle(self, page: Page, storage: torch.UntypedStorage) -> None:
        """Make a page that is being copied ready for any use."""
        self._wait_for(page)
        if page.block is not None:
            swap_memory(storage, page.block)
            page.block, page.is_out = None, False
            del self._arriving[page]
            self._clean[page] = None

    def soil(self, page: Page, storage: torch.UntypedStorage) -> None:
        """It is about to be written, so a resident page's host copy will be stale."""
        if page.host is not None:
            self.settle(page, storage)
            if not page.is_out:
                self._release_host(page)

    def settle_all(self) -> None:
        """End all copies, and drop the host copies of the pages that are resident."""
        self.note_stream()
        for page in list(self.resident):
            if (storage := page.ref()) is not None:
                self.soil(page, storage)

    def write_back(self, page: Page, storage: torch.UntypedStorage) -> None:
        """Start to make a resident page clean."""
        host = self.host_buffer(page.nbytes)
        page.copy = self._copy(1, host.bytes(page.nbytes), as_bytes(storage))
        page.host, page.kept = host, storage
        if not page.is_stream_known:  # For the others this would only delay the memory's reuse.
            as_bytes(storage).record_stream(self._copy_streams[1])
        self._writing.append(page)
        page.copy_number = self.downloaded = self.downloaded + page.nbytes

    def evict(self, page: Page, storage: torch.UntypedStorage) -> None:
        if page.host is None:
            self.write_back(page, storage)
        assert page.host is not None
        self.settle(page, storage)
        swap_memory(storage, over_host(page.host, page.nbytes, self.device))
        self.remove(page)
        page.is_out = True
        self.add(page)
        self._clean.pop(page, None)

    def host_buffer(self, nbytes: int) -> Buffer:
        arena = self.arena
        while (buffer := arena.take(nbytes)) is None:
            is_ample = arena.pinned > _HOST_PER_BYTE_OUT * max(
                self.peak_out, self.out_bytes + nbytes
            )
            if is_ample and self._release_a_copy():
                continue
            try:
                self.trim(while_over=2 * self.out_bytes)
                arena.grow(nbytes)
            except torch.OutOfMemoryError:
                if not (self._clean or arena.idle_chunks()):
                    raise
                self.release_copies()
        return buffer

    def _release_a_copy(self) -> bool:
        if not self._clean and len(self._arriving) > _IN_FLIGHT:
            page = next(iter(self._arriving))
            if (storage := page.ref()) is not None:
                self.settle(page, storage)
        if self._clean:
            self._release_host(next(iter(self._clean)))
            return True
        return False

    def release_copies(self) -> None:
        """Give back all host memory that no page is out in."""
        for page in list(self._clean):
            self._release_host(page)
        self.trim(while_over=0)

    def trim(self, *, while_over: int) -> None:
        if self.arena.pinned > while_over and (chunks := self.arena.idle_chunks()):
            self.synchronize()
            self.arena.release(chunks)

    def collect(self) -> None:
        """Take note of the copies and waits that are over."""
        writing, waits = self._writing, self._waits
        while writing and (writing[0].kept is None or _is_over(writing[0].copy)):
            if (page := writing.popleft()).kept is not None:
                self._end_writing(page)
                self._clean[page] = None
        while waits and waits[0][0].query() and waits[0][1].query():
            began, copied = waits.popleft()
            self.seconds_lost += max(0.0, began.elapsed_time(copied)) / 1e3

    def note_delay(self, seconds: float) -> None:
        """The pager has held up a launch. That is time lost if the card has nothing to do."""
        if self._current_stream().query():
            self.seconds_lost += seconds

    def synchronize(self) -> None:
        for stream in (*self._streams.values(), *self._copy_streams):
            event = torch.cuda.Event(blocking=True)
            event.record(stream)
            event.synchronize()

    def _copy(self, direction: int, to: torch.Tensor, of: torch.Tensor) -> torch.cuda.Event:
        if not self._copy_streams:
            self._copy_streams = [torch.cuda.Stream(self.device) for _ in range(2)]
        stream = self._copy_streams[direction]
        for other in self._streams.values():
            self._queued.record(other)
            self._queued.wait(stream)
        # `torch.cuda.stream` would take longer than all the rest.
        device, current = torch.cuda._exchange_device(self.device), self._current_stream()
        try:
            torch.cuda.set_stream(stream)
            to.copy_(of, non_blocking=True)
        finally:
            torch.cuda.set_stream(current)
            torch.cuda._maybe_exchange_device(device)
        done = torch.cuda.Event(enable_timing=True)
        done.record(stream)
        return done

    def _current_stream(self) -> torch.cuda.Stream:
        key = torch._C._cuda_getCurrentStream(self.device)  # type: ignore[attr-defined, unused-ignore]
        return self._streams.get(key) or torch.cuda.current_stream(self.device)

    def _wait_for(self, page: Page) -> None:
        if page.copy is not None:
            began = torch.cuda.Event(enable_timing=True)
            began.record(self._current_stream())
            self._waits.append((began, page.copy))
            for stream in self._streams.values():
                stream.wait_event(page.copy)
            self._end_writing(page)

    def _end_writing(self, page: Page) -> None:
        if page.kept is not None and (len(self._streams) > 1 or not page.is_stream_known):
            self._record(as_bytes(page.kept))
        page.copy = page.kept = None

    def _share(self, block: torch.Tensor) -> None:
        """The program frees a storage by the rules of the stream that it made it on."""
        if len(self._streams) > 1:
            self._record(block)

    def _record(self, tensor: torch.Tensor) -> None:
        for stream in self._streams.values():
            tensor.record_stream(stream)

    def _release_host(self, page: Page) -> None:
        if page.host is not None:
            host, page.host = page.host, None
            self._clean.pop(page, None)
            self.arena.give(host)


def _is_over(event: torch.cuda.Event | None) -> bool:
    return event is None or event.query()
