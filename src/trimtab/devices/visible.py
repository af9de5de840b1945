"""Which cards `CUDA_VISIBLE_DEVICES` leaves a process, without starting CUDA."""

import re
from collections.abc import Collection
from typing import Final

from msgspec import Struct

from trimtab.devices import slurm
from trimtab.devices.nvml import Card

VARIABLE: Final = "CUDA_VISIBLE_DEVICES"


class Visible(Struct, frozen=True):
    #: In CUDA's order.
    cards: list[Card]
    #: What is wrong with the setting, if anything.
    problem: str = ""
    #: It names MIG slices, which are isolated by the hardware and have no place in the ledger.
    slices: bool = False
    #: CUDA would show cards that Slurm has not allocated, so none may be used.
    is_forbidden: bool = False


def parse(setting: str | None, cards: Collection[Card]) -> Visible:
    seen, own = _as_in_cuda(setting, cards), slurm.cards(len(cards))
    if own is None or own.issuperset(card.index for card in seen.cards):
        return seen
    problem = f"Slurm job {slurm.job()} has no GPU here; ask for one with --gres=gpu:1"
    if numbers := ",".join(map(str, sorted(own))):
        problem = (
            f"Slurm job {slurm.job()} has only GPU {numbers}, but {VARIABLE} shows others;"
            " leave it as Slurm set it"
        )
    return Visible([], problem, is_forbidden=True)


def _as_in_cuda(setting: str | None, cards: Collection[Card]) -> Visible:
    """The list ends before its first bad item, and a repeated card empties it."""
    if setting is None:
        return Visible(list(cards))
    found: list[Card] = []
    subject = f"{VARIABLE}={setting!r}"
    for item in (item.strip() for item in setting.split(",")):
        if item.startswith("MIG-"):
            return Visible([], f"{subject} names a MIG slice, which cannot be reserved", True)
        if item in ("", "-1", "NoDevFiles"):  # The usual ways to say none. The last is Slurm's.
            break
        if re.fullmatch(r"[0-9]{1,9}", item):
            matches = [card for card in cards if card.index == int(item)]
        else:
            matches = [c for c in cards if item.startswith("GPU-") and c.uuid.startswith(item)]
        if len(matches) != 1:
            what = "matches several cards" if matches else "is no card of this machine"
            return Visible(found, f"in {subject}, {item!r} {what}, so the list ends before it")
        if matches[0] in found:
            return Visible([], f"{subject} names a card twice, so CUDA uses none")
        found.append(matches[0])
    return Visible(found)
