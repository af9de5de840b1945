"""Paging: CUDA storages leave the card when room is needed, and come back before they are used.

`runner.py` runs each operator that `hooks.py` intercepts. For each card, `planner.py` decides what
moves, from `forecast.py` and `room.py`, and `moves.py` moves it. See docs/paging.md.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trimtab.errors import TrimtabError
from trimtab.pager.host import HostRoom, tightest
from trimtab.pager.policy import LEAST_BYTES as LEAST_BYTES
from trimtab.pager.policy import Policy, following
from trimtab.pager.policy import TooBig as TooBig

if TYPE_CHECKING:
    from trimtab.pager.pager import MoreRoom, Pager

#: Seconds between reports.
_REPORTS = 1.0


@dataclass(frozen=True, slots=True)
class Figures:
    """Totals for the process, in bytes."""

    uploaded: int = 0
    downloaded: int = 0
    #: How long kernels have waited for pages.
    seconds_lost: float = 0.0
    out: int = 0
    peak_out: int = 0
    #: The most host memory that was pinned.
    host: int = 0
    #: What the allocator would need on the fullest card for nothing to be paged; 0 if nothing was.
    needed: int = 0
    #: The operators that ran on the CPU.
    on_cpu: tuple[str, ...] = ()


_lock = threading.Lock()
_pager: "Pager | None" = None
_limits: list[HostRoom] = []
_report: Callable[[Figures], None] | None = None
_reported_at = 0.0


def unsupported() -> str | None:
    """Why paging cannot work here, or None if it can."""
    if sys.platform != "linux":
        return "paging needs Linux"
    if torch.__version__ < "2.11":
        return f"paging needs torch 2.11 or later, and this is {torch.__version__}"
    if torch.version.hip:
        return "paging needs an NVIDIA card"
    return None


def watch(
    *,
    host_room: HostRoom | None = None,
    report: Callable[[Figures], None] | None = None,
    more_room: "MoreRoom | None" = None,
) -> None:
    """Set a further limit on host memory, what to tell of the figures, and whom to ask for room."""
    global _report
    if more_room is not None:
        _get().more_room = more_room
    if host_room is not None:
        _limits[:] = [host_room]
    _report = report or _report


def start(
    owner: object,
    *,
    host_room: HostRoom | None = None,
    report: Callable[[Figures], None] | None = None,
) -> None:
    """Page every thread until `stop(owner)`."""
    watch(host_room=host_room, report=report)
    if torch.backends.cuda.is_built():
        _get().add_owner(owner, all_threads=True)


def stop(owner: object) -> None:
    """After the last owner, bring back what fits. The rest stays usable."""
    if _pager is not None:
        _pager.remove_owner(owner, bring_back=True)


@contextmanager
def on_thread(gpu_only: bool = False) -> Iterator[None]:
    """Page this thread's operators. With `gpu_only`, one that is too big raises `TooBig`."""
    pager, owner = _get(), object()
    pager.add_owner(owner, all_threads=False)
    try:
        with following(Policy.PAGE_ON_GPU if gpu_only else Policy.PAGE):
            yield
    finally:
        pager.remove_owner(owner, bring_back=False)


@contextmanager
def never() -> Iterator[None]:
    """Let running out of memory raise on this thread."""
    with following(Policy.NEVER):
        yield


def empty_out(nbytes: int, device: torch.device) -> tuple[torch.UntypedStorage, torch.Tensor]:
    """A storage that starts out evicted, and its bytes, to fill before any operator runs."""
    with (pager := _get()).section():
        return pager.empty_out(nbytes, device)


def evict(storages: Iterable[torch.UntypedStorage]) -> None:
    """Evict those of them that can be."""
    storages = list(storages)
    with (pager := _get()).section():
        for storage in storages:
            if (page := pager.table.page(storage)) is not None:
                pager.evict(page, storage)


def shrink(device: int) -> bool:
    """Give the driver what the allocator holds beyond its cap. True once nothing is."""
    with (pager := _get()).section():
        is_within = pager.shrink(device)
    if _report is not None:
        _report(figures())
    return is_within


def has_started() -> bool:
    """Whether any storage of this process may have changed its address."""
    return _pager is not None


def lock() -> AbstractContextManager[Any]:
    """To take before any lock that an operator may wait for while it holds this one."""
    return nullcontext() if _pager is None else _pager.lock


def pages_process() -> bool:
    """Whether `start` is in force."""
    return _pager is not None and any(list(_pager.owners.values()))


def host_room() -> int:
    """How much more host memory pages may take."""
    return max(0, tightest(_limits)[0])


def is_out(storage: torch.UntypedStorage) -> bool:
    page = _pager.table.find(storage) if _pager is not None else None
    return page is not None and page.is_out


def figures() -> Figures:
    if _pager is None:
        return Figures()
    with _pager.section():
        cards = list(_pager.table.cards.values())
        movers = [card.mover for card in cards]
        for card in cards:
            with _pager.table.unless_broken(card):
                card.mover.collect()
        return Figures(
            uploaded=sum(mover.uploaded for mover in movers),
            downloaded=sum(mover.downloaded for mover in movers),
            seconds_lost=sum(mover.seconds_lost for mover in movers),
            out=sum(mover.out_bytes for mover in movers),
            peak_out=sum(mover.peak_out for mover in movers),
            host=sum(mover.arena.peak for mover in movers),
            needed=max((card.needed for card in cards), default=0),
            on_cpu=tuple(_pager.on_cpu),
        )


def _get() -> "Pager":
    global _pager
    if _pager is not None:
        return _pager
    with _lock:
        if _pager is None:
            if why := unsupported():
                raise TrimtabError(why)
            from trimtab.pager import hooks
            from trimtab.pager.outside import Wrappers
            from trimtab.pager.pager import Pager
            from trimtab.pager.runner import Runner

            pager = Pager(hooks.install(), _limits)
            pager.hooks.handler = Runner(pager, _tell).handle
            Wrappers(pager).install()
            os.register_at_fork(after_in_child=pager.after_fork)
            _pager = pager
        return _pager


def _tell() -> None:
    global _reported_at
    if _report is not None and time.monotonic() - _reported_at >= _REPORTS:
        _reported_at = time.monotonic()
        _report(figures())
