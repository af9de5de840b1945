"""The words for what a shortage of memory did to a call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trimtab.calls.call import Call
from trimtab.core.commands import Detour, Refuse
from trimtab.devices.errors import hidden_cause
from trimtab.errors import DoesNotFit
from trimtab.logs import log as log
from trimtab.units import format_size

if TYPE_CHECKING:
    from trimtab.lanes.gpu import GpuLane


def detour(detour: Detour, call: Call, lane: GpuLane | None) -> str:
    what = {
        "split": f"split its {call.task.work.rows} rows into pieces",
        "cpu": "runs on the CPU",
        "wait": "is waiting for GPU memory",
    }[detour.how]
    sentences = [f"{what}: {_shortage(detour, call, lane)}."]
    if detour.how != "split":
        sentences += _unsplit(call, detour.room)
    return " ".join(sentences)


def refusal(refuse: Refuse, call: Call, lane: GpuLane) -> BaseException:
    card = lane.card
    if card.lost is not None:
        if call.task.track().losses:
            return card.lost  # It was running when that happened.
        broken = DoesNotFit(
            f"{call.definition.code.name}() has no working GPU left: cuda:{card.index} failed with"
            f" {card.lost}, and cannot be used again by this process"
        )
        broken.__cause__ = card.lost
        return broken
    progress, options = call.task.track(), call.definition.options
    sentences = [f"{call.definition.code.name}() does not fit: {_shortage(refuse, call, lane)}."]
    if call.task.work.rows > 1 and progress.failures:
        sentences.append(f"Tried pieces of {', '.join(map(str, progress.failures))} rows.")
    elif progress.failures:
        times = "once" if len(progress.failures) == 1 else f"{len(progress.failures)} times"
        sentences.append(f"Tried {times}.")
    elif refuse.waited and not options.gpu_memory:
        sentences.append("Nothing was tried.")
    else:
        counted = "arguments and declared gpu_memory" if options.gpu_memory else "arguments"
        sentences.append(f"Nothing was tried, since its {counted} alone need that much.")
    if refuse.waited:
        sentences.append(f"Waited {refuse.waited:.1f} s.")
    sentences += _unsplit(call, refuse.room)
    sentences.append(f"on={options.on!r} rules out the CPU.")
    if progress.first_error is not None:
        if cause := hidden_cause(str(progress.first_error)):
            sentences.append(f"The card was not full: {cause}.")
        sentences.append(f"The first error: {progress.first_error}")
    error = DoesNotFit(" ".join(sentences))
    error.__cause__ = progress.first_error
    return error


def _shortage(event: Detour | Refuse, call: Call, lane: GpuLane | None) -> str:
    device, progress = f"cuda:{lane.card.index}" if lane else "the host", call.task.progress
    room = f"{device} has room for {format_size(event.room)}"
    if isinstance(event, Detour) and event.how == "split":
        failed = not event.needed or bool(lane and progress and progress.failures)
        cause = (
            "ran out of memory" if failed else f"needs about {format_size(event.needed)} of memory"
        )
        text = f"the whole call {cause}, and {room}"
    else:
        subject = "even one row" if call.task.work.rows > 1 else "it"
        text = f"{subject} needs at least {format_size(event.needed)} of memory, and {room}"
    if holders := lane.lease.holders() if lane else []:
        text += f" ({', '.join(holders)})"
    return text


def _unsplit(call: Call, room: int) -> list[str]:
    reason = call.layout.uncuttable if call.layout is not None else None
    if reason:
        return [f"It is not split, because {reason}."]
    options = call.definition.options
    if options.split or options.updates:
        return []
    surveys = [(a.role.name, survey) for a in call.arguments or () for survey in a.surveys()]
    batches = [name for name, s in surveys if any(x.ndim and len(x) > 1 for x in s.loose)]
    models = sum(survey.tensor_bytes for _, survey in surveys if not survey.loose)
    if len(set(batches)) != 1 or models > room:
        return []
    return [f"If its rows are independent, split={batches[0]!r} lets it run in pieces."]
