"""Advice that several checks give, and that depends on how the run was set up."""

import numpy as np

from trimtab.diagnosis.analysis import Analysis
from trimtab.diagnosis.usage import CardUsage
from trimtab.units import format_size

#: A run that had this share of a card had as good as all of it, given the context.
_WHOLE_CARD = 0.7


def more_room(analysis: Analysis, needed: int = 0) -> str:
    """Names what kept the run from more GPU memory. `needed` is how much it takes, if known."""
    trace = analysis.trace
    if trace.header.source == "simulation":
        return "`trimtab simulate` with `--gpu-memory` shows what a bigger card would gain."
    memory, card = analysis.card_memory, _the_card(analysis.card_memory)
    if needed > memory > 0:
        return f"It needs more than {card}, so no setting gives it enough."
    if steps := lifting_limits(analysis, needed, analysis.usage.cards):
        return " ".join(steps)
    rooms = trace.events.room_bytes[trace.events.kind == trace.number("room")]
    had = max(rooms.max(initial=0), trace.gpu_samples.held_bytes.max(initial=0))
    if had >= _WHOLE_CARD * memory > 0:
        return f"It had nearly all of {card}, so only a bigger card would give it more."
    return (
        f"It did not get all of {card}. Look for a limit, such as `gpu_memory=` or `--gpu-memory`,"
        " and for others' reservations in `trimtab status`."
    )


def lifting_limits(analysis: Analysis, needed: int, cards: list[CardUsage]) -> list[str]:
    """A step for each limit or neighbour that is known to have kept GPU memory from the run."""
    trace, job = analysis.trace, analysis.job
    memory, card = analysis.card_memory, _the_card(analysis.card_memory)
    setup = trace.header.setup if trace.header.source == "runtime" else None
    steps = [
        f"Raise `{name}`, which holds it to {format_size(given.gpu_memory)} of {card}."
        for name, given in (("gpu_memory=", setup), ("--gpu-memory", job))
        if given and 0 < given.gpu_memory < max(needed, _WHOLE_CARD * memory or np.inf)
    ]
    if held := max((each.neighbours_bytes for each in cards), default=0):
        steps.append(f"Run it without the other programs, which held {format_size(held)} there.")
    return steps


def _the_card(memory: int) -> str:
    return f"the card's {format_size(memory)}" if memory else "the card"


def check_the_device(analysis: Analysis, device: int) -> str:
    held = sum(each.neighbours_bytes for each in analysis.usage.cards if each.device == device)
    if held:
        return (
            f"Other programs held {format_size(held)} of that card, and their work would explain"
            " this. Run it again without them."
        )
    if not device:
        return (
            "Run `trimtab doctor` there, with `--compare` against a healthy node. Cores slow down"
            " when they are hot, or share a cache or memory with other busy programs."
        )
    return (
        "Run `trimtab doctor` there, with `--compare` against a healthy node. It looks for"
        " throttling, a narrowed PCIe link, other users and fragmented memory."
    )
