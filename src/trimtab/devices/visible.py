"""Which cards `CUDA_VISIBLE_DEVICES` leaves a process, without starting CUDA."""

import re
from collections.abc import Collection
from typing import Final

from msgspec import Struct

from trimtab.devices.nvml import Card

VARIABLE: Final = "CUDA_VISIBLE_DEVICES"


class Visible(Struct, frozen=True):
    #: In CUDA's order.
    cards: list[Card]
    #: What is wrong with the setting, if anything.
    problem: str = ""
    #: It names MIG slices, which are isolated by the hardware and have no place in the ledger.
    slices: bool = False


def parse(setting: str | None, cards: Collection[Card]) -> Visible:
    """As in CUDA, the list ends before its first bad item, and a repeated card empties it."""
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
