"""`reserve`: GPU memory for a block of code that is no task."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from trimtab import ranks, reporting, units
from trimtab.devices import nvml, visible
from trimtab.errors import DoesNotFit, UsageError
from trimtab.ledger.claim import RETURN_S, Claim
from trimtab.ledger.entries import Request
from trimtab.logs import log
from trimtab.units import format_duration, format_size

_said: set[tuple[int, str]] = set()


@dataclass(frozen=True, slots=True)
class Lease:
    #: "cuda:N", or "cpu" after a fallback.
    device: str


@contextmanager
def reserve(
    gpu_memory: int | str,
    *,
    wait: float | str | None = None,
    fallback: Literal["cpu"] | None = None,
) -> Iterator[Lease]:
    """Wait for memory on some card, and keep other users of trimtab out of it within the block.

    Args:
        gpu_memory: How much, beyond what the process holds already. It is not enforced.
        wait: The longest wait for memory that others hold. By default there is no limit,
            or half a second if there is a fallback.
        fallback: With "cpu", the lease is on the CPU where `DoesNotFit` would be raised.
    """
    nbytes = units.parse_size(gpu_memory, "gpu_memory")
    seconds = None if wait is None else units.parse_duration(wait, "wait")
    if fallback not in (None, "cpu"):
        raise UsageError(f"fallback={fallback!r} must be 'cpu' or None")
    if fallback and seconds is None:
        seconds = RETURN_S
    reporting.leases_for_itself()
    claim = Claim("reserve", os.path.basename(sys.argv[0]) or "python")
    try:
        try:
            device = _take(claim, nbytes, seconds)
        except DoesNotFit as error:
            if fallback is None:
                raise
            claim.release()
            device = "cpu"
            _say_once(nbytes, "cpu", f"reserve() falls back to the CPU: {error}")
        yield Lease(device)
    finally:
        try:
            if claim.entry.grant.cards:
                _empty_cache()  # Or the next holder would find the memory still taken.
            claim.release()
        except BaseException:  # A program that catches Ctrl-C would hold the memory for good.
            claim.release()
            raise


def _take(claim: Claim, nbytes: int, seconds: float | None) -> str:
    seen = visible.parse(os.environ.get(visible.VARIABLE), nvml.cards().values())
    if seen.slices:
        return "cuda:0"
    uuids = _in_cuda_order(seen.cards)
    if not uuids:
        why = "no GPU is visible" if nvml.has_driver() else "no NVIDIA driver was found"
        raise DoesNotFit(f"cannot reserve {format_size(nbytes)}: {seen.problem or why}")
    if (rank := ranks.current()) and (share := ranks.cards(rank)):
        uuids = {uuid: index for uuid, index in uuids.items() if index in share} or uuids
    _empty_cache()
    books = claim.look(uuids)
    # What this process holds stays for as long as it waits.
    most = max(
        account.total - account.claim(claim.entry.holder) + account.spare(claim.entry)
        for uuid, account in books.accounts.items()
        if uuid in uuids
    )
    if nbytes > most:
        where = "this job's reservation" if any(books.card_jobs.values()) else "the biggest card"
        raise DoesNotFit(
            f"cannot reserve {format_size(nbytes)}: {where} has {format_size(max(0, most))}"
            " beside what this process holds"
        )
    grant = claim.wait(
        Request(gpus=1, cards=tuple(uuids), gpu_memory=nbytes),
        seconds,
        lambda reason: _say_once(nbytes, "wait", f"reserve() is waiting for {reason}"),
    )
    if grant is None:
        raise DoesNotFit(f"waited {format_duration(seconds or 0)} for {claim.entry.reason}")
    return f"cuda:{uuids[next(iter(grant.cards))]}"


def _in_cuda_order(cards: list[nvml.Card]) -> dict[str, int]:
    """Each card's index in CUDA, which puts faster cards first, and so is asked if it can be."""
    if not cards or "torch" not in sys.modules:
        return {card.uuid: index for index, card in enumerate(cards)}
    from trimtab.backends.torch import cuda

    found = {cuda.card(index).uuid: index for index in range(cuda.count())}
    return {uuid: index for uuid, index in found.items() if uuid in nvml.cards()}


def _empty_cache() -> None:
    if "torch" in sys.modules:
        from trimtab.backends.torch import cuda

        cuda.release_cache()


def _say_once(nbytes: int, topic: str, text: str) -> None:
    if (nbytes, topic) not in _said:
        _said.add((nbytes, topic))
        log.warning("%s", text)
