"""A page is one CUDA storage. Only the memory under it moves, so its tensors never notice."""

import ctypes
import struct
import weakref
from collections import deque
from typing import Any

import torch

from trimtab.pager.host import Buffer

#: In torch 2.11's `c10::StorageImpl`: the `DataPtr`, the size, and whether it can be resized.
_FIELDS_AT, _FIELDS = 16, struct.Struct("=Q24xqx?")


class Page:
    """It is resident, arriving, or out. Out and arriving, its address is that of `host`."""

    __slots__ = (
        *("block", "born", "copy", "device", "fixed_by", "heir", "holds", "host", "is_out", "kept"),
        *(
            "key",
            "last",
            "made_at",
            "nbytes",
            "ref",
            "twin",
            "uses",
            "written",
            "due",
            "due_since",
            "copy_number",
            "share",
            "is_stream_known",
        ),
    )

    def __init__(self, storage: torch.UntypedStorage, dead: "deque[Page]", made_at: int) -> None:
        # A storage may die on any thread, at any point of the pager's own work.
        self.ref = weakref.ref(storage, lambda _: dead.append(self))
        self.key: int = storage._cdata
        self.nbytes: int = storage.nbytes()
        self.device: int = storage.device.index
        #: The `time.monotonic_ns` of its birth, or 0 if that was not seen.
        self.made_at = made_at
        self.is_out = False
        #: Its one copy in host memory. A resident page that has one is clean.
        self.host: Buffer | None = None
        #: The end of a copy that the program's streams have yet to wait for.
        self.copy: torch.cuda.Event | None = None
        #: Write-backs end in the order of this.
        self.copy_number = 0
        #: While it arrives, the card's memory that it is being copied to.
        self.block: torch.UntypedStorage | None = None
        #: While it is written back, its storage, which must not be freed under the copy.
        self.kept: torch.UntypedStorage | None = None
        #: Whether the stream whose pool its memory is from is among those that the mover knows.
        self.is_stream_known = False
        #: How many holders of its address there are, and who has that address for good.
        self.holds = 0
        self.fixed_by: str | None = None
        # The rest is the forecast's, in steps.
        self.born = self.last = self.written = -1
        #: Its next use as last worked out, and the count of jumps then.
        self.due = self.due_since = -1
        #: The planner's, for a page that is only read.
        self.share: float | None = None
        self.uses: list[int] = []
        #: The page that had its role one period earlier, and the one that has it a period later.
        self.twin: Page | None = None
        self.heir: Page | None = None


class Holding:
    """Keeps pages where they are during a block. With `count` -1, it lets them go instead."""

    __slots__ = ("_count", "_pages")

    def __init__(self, pages: list[Page], count: int = 1) -> None:
        self._pages, self._count = pages, count

    def __enter__(self) -> None:
        for page in self._pages:
            page.holds += self._count

    def __exit__(self, *_: object) -> None:
        for page in self._pages:
            page.holds -= self._count


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def address_of(storage: torch.UntypedStorage) -> int:
    return torch._C.StorageBase.data_ptr(storage)  # type: ignore[attr-defined, no-any-return]


def can_move(storage: torch.UntypedStorage) -> bool:
    """Whether its memory is the allocator's, and not another library's or process's, or none."""
    try:
        return storage.is_cuda and storage.resizable() and address_of(storage) != 0
    except RuntimeError:  # A subclass that wraps other tensors has no data.
        return False


def over_host(buffer: Buffer, nbytes: int, device: int) -> torch.UntypedStorage:
    """A CUDA storage over pinned host memory, which a card reaches at the same address."""
    construct: Any = torch._C._construct_storage_from_data_pointer
    return construct(buffer.address, torch.device("cuda", device), nbytes)  # type: ignore[no-any-return]


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size."""
    if hasattr(a, "_swap_data_ptr_"):
        a._swap_data_ptr_(b)
    else:
        swap_pointers(a, b)


def swap_pointers(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """The same for torch 2.11, whose only call for this, `resize_(0)`, leaves no valid address."""
    found = []
    for storage in (a, b):
        address = address_of(storage)  # This ends any copy-on-write, so it comes first.
        fields = ctypes.string_at(storage._cdata + _FIELDS_AT, _FIELDS.size)
        if _FIELDS.unpack(fields) != (address, storage.nbytes(), storage.resizable()):
            raise RuntimeError(f"trimtab cannot page the storages of torch {torch.__version__}")
        found.append(fields)
    for storage, fields in zip((b, a), found, strict=True):
        (ctypes.c_char * _FIELDS.size).from_address(storage._cdata + _FIELDS_AT).raw = fields
