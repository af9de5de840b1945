"""The words for the detours that a call takes, and for its refusal."""

from trimtab.backends.base import device_name
from trimtab.calls.call import Call
from trimtab.core.commands import Detour, Refuse
from trimtab.devices.errors import allocator_error, hidden_cause
from trimtab.errors import DoesNotFit
from trimtab.logs import log
from trimtab.runtime.lease import Lease
from trimtab.units import format_size


class Warnings:
    """Logs something about a task once for each topic."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    def is_new(self, call: Call, topic: str) -> bool:
        return (call.definition.code.fingerprint, topic) not in self._logged

    def log(self, call: Call, topic: str, text: str) -> None:
        if self.is_new(call, topic):
            self._logged.add((call.definition.code.fingerprint, topic))
            log.warning("%s() %s", call.definition.code.name, text)


def moved(device: int, reason: str) -> str:
    return f"runs on {device_name(device) if device else 'the CPU'}, because {reason}."


def split(call: Call, reason: str) -> str:
    return f"split its {call.task.work.rows} rows into pieces: {reason}."


def detour(detour: Detour, call: Call, lease: Lease | None) -> str:
    what = {
        "split": f"split its {call.task.work.rows} rows into pieces",
        "cpu": "runs on the CPU",
        "wait": "is waiting for GPU memory",
        "page": "is paged to host memory",
    }[detour.how]
    sentences = [f"{what}: {_shortage(detour, call, lease)}."]
    if detour.how != "split":
        sentences += _unsplit(call, detour.room)
    return " ".join(sentences)


def refusal(refuse: Refuse, call: Call, lease: Lease) -> BaseException:
    card = lease.card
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
    sentences = [f"{call.definition.code.name}() does not fit: {_shortage(refuse, call, lease)}."]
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
    sentences += _unpaged(call)
    sentences.append(f"on={options.on!r} rules out the CPU.")
    if progress.first_error is not None:
        if cause := hidden_cause(str(allocator_error(progress.first_error))):
            sentences.append(f"The card was not full: {cause}.")
        sentences.append(f"The first error: {progress.first_error}")
    error = DoesNotFit(" ".join(sentences))
    error.__cause__ = progress.first_error
    return error


def _shortage(event: Detour | Refuse, call: Call, lease: Lease | None) -> str:
    device, progress = f"cuda:{lease.card.index}" if lease else "the host", call.task.progress
    room = f"{device} has room for {format_size(event.room)}"
    if isinstance(event, Detour) and event.how == "split":
        if call.task.work.most_rows and event.needed <= event.room:
            return f"the host is to hold only {call.task.work.most_rows} of them in each"
        failed = not event.needed or bool(lease and progress and progress.failures)
        cause = (
            "ran out of memory" if failed else f"needs about {format_size(event.needed)} of memory"
        )
        text = f"the whole call {cause}, and {room}"
    elif isinstance(event, Detour) and event.how == "page" and not event.needed:
        text = f"it ran out of memory, and {room}"
    else:
        subject = "even one row" if call.task.work.rows > 1 else "it"
        text = f"{subject} needs at least {format_size(event.needed)} of memory, and {room}"
    if holders := lease.holders() if lease else []:
        text += f" ({', '.join(holders)})"
    return text


def _unpaged(call: Call) -> list[str]:
    work = call.task.work
    if not call.definition.options.page:
        return ["page=False rules out paging."]
    if not work.pages:
        return []
    if call.task.track().paged_floor:
        return ["Paging does not help."]
    largest = max(work.largest_bytes, work.row_bytes * (work.rows > 1))
    return [f"Paging does not help, since one tensor takes {format_size(largest)}."]


def _unsplit(call: Call, room: int) -> list[str]:
    reason = call.layout.unsplittable
    if reason:
        return [f"It is not split, because {reason}."]
    options = call.definition.options
    if options.split or options.updates or call.definition.adapt:  # The last is Dask's function.
        return []
    parts = [(a.role.name, contents) for a in call.arguments for contents in a.all_contents()]
    batches = [name for name, c in parts if any(x.ndim and len(x) > 1 for x in c.loose)]
    models = sum(contents.tensor_bytes for _, contents in parts if not contents.loose)
    if len(set(batches)) != 1 or models > room:
        return []
    return [f"If its rows are independent, split={batches[0]!r} lets it run in pieces."]
